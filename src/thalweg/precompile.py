"""Wait for the compiler, for an image that is being built or a job that is being timed."""

from thalweg.fitting import machine
from thalweg.kernels import rows, sweep
from thalweg.kernels.native import binder, team
from thalweg.quasi_newton import dense, limited, space


def precompile() -> bool:
    """Have all routines compiled, and link them. False if NumPy serves instead."""
    every = sweep.ROUTINES, team.ROUTINES, binder.ROUTINES, rows.ROUTINES
    searching = space.ROUTINES, dense.ROUTINES, limited.BOX_ROUTINES
    fitting = machine.ROUTINES, machine.POOL_ROUTINES
    return all(routines.wait() for routines in (*every, *searching, *fitting))
