"""Ask the objective whether a saved point's value and gradient still hold.

These calls are off the books, so that a resumed run counts what an unbroken one does.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.problem.objective import Objective
from thalweg.solver.base import Solver
from thalweg.solver.landscape import is_usable


class Evaluation(NamedTuple):
    """What the objective gave at a point. `more` is the gradient; or, in place of finite
    differences, the value at one neighbour; or None if that is not known."""

    fun: float
    more: Any

    def equals(self, other: Evaluation) -> bool:
        if self.fun != other.fun:
            return False
        return (
            self.more is None
            or other.more is None
            or np.array_equal(self.more, other.more, equal_nan=True)
        )

    def is_near(self, other: Evaluation, eps: float) -> bool:
        """Within what another machine's rounding may account for."""
        if not math.isclose(self.fun, other.fun, rel_tol=1000 * eps):
            return False
        if self.more is None or other.more is None:
            return True
        return bool(np.abs(self.more - other.more).max() <= 1e-3 * np.abs(self.more).max())


def as_known(objective: Objective, fun: float, jac: Vector) -> Evaluation:
    return Evaluation(fun, jac if objective.repeats_gradient else None)


def recheck(objective: Objective, x: Vector) -> Evaluation:
    with objective.off_the_books():
        if objective.repeats_gradient:
            return Evaluation(*objective.evaluate(x))
        points = x.copy(), _neighbour(objective, x)
        return Evaluation(*map(objective.value, points))


def _neighbour(objective: Objective, x: Vector) -> Vector:
    box, here = objective.landscape.box, x.astype(float)
    steps = math.sqrt(objective.landscape.eps) * np.where(here != 0, np.abs(here), 1)
    if box is None:
        return np.asarray(here + steps, x.dtype)
    backward = (here + steps > box.upper) & (here - box.lower > box.upper - here)
    return box.clip(np.where(backward, here - steps, here + steps).astype(x.dtype))


def revise(objective: Objective, at: Solver) -> bool:
    """Go on from the objective's present value and gradient. False if they are not finite."""
    objective.landscape.allow_for(0.0, at.fun)  # the change itself may have passed for noise
    with objective.off_the_books():
        fun, jac = objective.evaluate(at.x)
    if not is_usable((fun, jac)):
        return False
    at.revise(fun, jac)
    return True
