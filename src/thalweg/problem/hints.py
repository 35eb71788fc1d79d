"""What a front end may tell a run, beyond the arguments of `minimize`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thalweg.kernels.native import team
from thalweg.snapshot import Resumable


class Hints(NamedTuple):
    step: ArrayLike | None = None
    """The least step of finite differences."""
    relative_step: ArrayLike | None = None
    """The same, relative to the larger of |x| and 1."""
    has_slowed: Callable[[Any, Any], bool] | None = None
    """Given the points before and after a step: whether to try the default test now, and end if
    it passes, whatever `gtol` is."""
    inverse_hessian: NDArray[Any] | None = None
    """BFGS's first estimate."""
    enlist: team.Enlist = team.enlist
    """The threads that kernels run on."""
    space: Callable[[Any, Any, Any], Any] | None = None
    """From a quasi-Newton method, its start and the box, to a `Space` whose vectors are not
    NumPy's, or None."""
    descent: Callable[..., Any] | None = None
    """From a rule, its start, the objective, the test and the most steps, to a `Descent`."""
    present: Callable[[Any], Any] | None = None
    """From a flat vector to what the user is shown, in the result and in callbacks."""
    terms: Callable[[], dict[str, float]] | None = None
    """Numbers for the history, of the point that was last evaluated."""
    on_exit: Callable[[Any], None] | None = None
    """Takes the `position` of the last accepted point, even if the run raises."""
    is_tidy: bool = False
    """Whether the function leaves x alone and returns a new gradient, so neither needs a copy."""
    made_for: Callable[[], dict[str, str]] = dict
    """What a checkpoint must have been saved with, in words: its "function" and "shape"."""
    tolerable: tuple[type[Exception], ...] = (ArithmeticError, np.linalg.LinAlgError)
    """Errors at a trial point that only shorten the step."""
    kept: Resumable | None = None
    """The front end's own part of a checkpoint."""
