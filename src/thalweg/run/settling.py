"""When a quasi-Newton run has settled enough for the default test to be trusted.

The test alone would pass on the floor of a narrow valley, where the gradient is small beside the
curvature of the walls. There the steps are short too, until the method finds the way along. So the
gradient must also be small beside the least curvature seen lately, and must still be falling fast.
"""

from thalweg.run.stationarity import Stationarity
from thalweg.run.stepper import Stepper
from thalweg.run.variables import Vector

_STEPS = 2
_MOVE, _DISTANCE = 100, 10
"""Of each variable in a step, and to the minimum, in units of the test's tolerance."""
_FALL = 0.01
"""Of the gradient, over the short steps."""


class Settling:
    def __init__(self, test: Stationarity, start: Stepper) -> None:
        self._test = test
        self._short_steps, self._gradient_before = 0, start.grad_norm
        self._size = float(test.scale(start.x).max())

    def add(self, at: Stepper, direction: Vector, move: float, flatness: float) -> bool:
        """Take in a step that changed no variable by more than `move`; true if all has settled."""
        tolerance = self._test.tolerance
        size = max(move / _MOVE, at.grad_norm * flatness / _DISTANCE) / tolerance
        self._size += move  # a bound on the largest scale, which spares most steps the arrays
        is_short = size <= self._size
        if is_short:
            self._size = float(self._test.scale(at.x).max())
            moved = at.lr * self._test.relative_size(at.x, direction)
            is_short = size <= self._size and moved <= _MOVE * tolerance
        if is_short:
            self._short_steps += 1
        else:
            self._short_steps, self._gradient_before = 0, at.grad_norm
        return self._short_steps >= _STEPS and at.grad_norm <= _FALL * self._gradient_before
