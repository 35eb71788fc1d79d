"""Where the vectors of a quasi-Newton run live."""

from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector, address, empty_above_a_gap
from thalweg.kernels.native.team import Enlist
from thalweg.quasi_newton.passes import Passes, VectorKind


class Home:
    """This one is NumPy's memory, and `enlist` has the threads that pass over it.

    Without bounds, the routines know a vector only by its address, which they hand to a pass. So
    a home with passes of its own may keep its vectors anywhere.
    """

    address = staticmethod(address)

    def __init__(self, enlist: Enlist) -> None:
        self.enlist = enlist

    def passes(self, kind: VectorKind) -> Passes:
        return Passes.of(kind)

    def trial_and_direction(self, x: Any) -> tuple[Any, Any]:
        return empty_above_a_gap(x), np.zeros(x.size, x.dtype)

    def history(self, rows: int, x: Any) -> tuple[Any, Any]:
        """A matrix with rows like x, and the address of each."""
        matrix = np.empty((rows, x.size), x.dtype)
        return matrix, np.arange(address(matrix), address(matrix) + matrix.nbytes, x.nbytes)

    def sample(self, history: Any, rows: Any, stride: int) -> Any:
        """Evenly spaced elements of some rows, as a NumPy matrix."""
        return history[:, ::stride][rows]

    def to_give_away(self, trial: Any) -> Any:
        """A vector for the copy of a trial that the objective gets."""
        return np.empty(trial.size, trial.dtype)

    def copy(self, vector: Any) -> Any:
        return vector.copy()

    def adopt(self, vector: Any) -> Any:
        """From NumPy's vector, or from one that lives here."""
        return vector

    def fetch(self, vector: Any) -> Vector:
        return vector  # type: ignore[no-any-return]
