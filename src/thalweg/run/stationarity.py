"""The tests that a point must pass to be called a minimum, for every method.

With a `gtol`, the largest component of the projected gradient must not exceed it. Without one,
each component must be smaller than the change that a tiny relative move of x makes in it. That
holds or fails alike for a · f + b, and rests on nothing that was seen far away. Measuring the
change takes one evaluation, the probe, which is made only once the method's own steps are tiny.
"""

import math

import numpy as np

from thalweg.box import projected
from thalweg.run.gradient_check import slopes_disagree
from thalweg.run.objective import Objective
from thalweg.run.result import Ending, Reason
from thalweg.run.stepper import Stepper
from thalweg.run.variables import Vector

_TOLERANCE = {"d": 1e-7, "f": 4e-6}
"""The relative move of x, by its precision."""
_WITHIN_ROUNDING = 300
"""How far a point that rounding will not let the method leave may be from passing."""


class Stationarity:
    """One of these serves a whole run."""

    def __init__(self, objective: Objective, gtol: float | None) -> None:
        self._objective, self.gtol = objective, gtol
        start = objective.variables.start
        self.tolerance = _TOLERANCE[start.dtype.char]
        self._reach = np.minimum(np.abs(start), 1).astype(np.float32)
        self._probe_below = math.inf

    def restart(self) -> None:
        """Another method takes over, whose steps settle at other gradients."""
        self._probe_below = math.inf

    def note(self, x: Vector) -> None:
        """Learn how large each variable gets. Below that, and below 1, it counts as zero."""
        np.maximum(self._reach, np.minimum(np.abs(x), 1), out=self._reach, casting="same_kind")

    def scale(self, x: Vector) -> Vector:
        """The size that changes of each variable are measured against."""
        scale: Vector = np.abs(x)
        largest = min(float(np.maximum(scale, self._reach, out=scale).max()), 1.0)
        # One that is always zero still carries the rounding of the others.
        return np.maximum(scale, self.tolerance * largest or 1.0, out=scale)  # type: ignore[no-any-return]

    def verdict(self, at: Stepper, settled: bool) -> Ending | None:
        """`settled` says that the method's steps have become tiny."""
        differences, gtol = self._objective.differences, self.gtol
        due = at.grad_norm <= (gtol or 0) or (
            gtol is None and settled and at.grad_norm <= self._probe_below
        )
        if differences:
            if due and self.refine(at):
                return self.verdict(at, False)
            if differences.is_central and (ending := self._verdict_on_differences(at)):
                return ending
            due = due and gtol is None
        if not due:
            return None
        if gtol is not None:
            return _met(at, gtol)
        excess = self._probe(at)
        if excess <= 1:
            return Ending(
                Reason.CONVERGED,
                f"The gradient ({at.grad_norm:.2g}) is less than what a relative change of "
                f"{self.tolerance:.0e} in x makes in it.",
            )
        self._probe_below = at.grad_norm / min(max(excess, 2), 30)
        return None

    def refine(self, at: Stepper) -> bool:
        """Get a better gradient at this point, if finite differences have one to give."""
        objective = self._objective
        if not (objective.differences and objective.differences.refine()):
            return False
        jac = objective.gradient(at.x, at.fun)
        if np.isfinite(jac).all():
            at.take_gradient(jac)
        return True

    def is_within_rounding(self, at: Stepper) -> bool:
        """For a point that the method cannot leave: whether it is as good as a minimum."""
        return self._probe(at) <= _WITHIN_ROUNDING

    def precision(self, at: Stepper, of: str) -> Ending:
        """The ending for a point at which rounding hides any further progress."""
        message = (
            f"Rounding of {of} hides any further progress, at a gradient of {at.grad_norm:.2g}."
        )
        if self.gtol is not None:
            gradient = ", or supply the gradient" if self._objective.differences else ""
            message += f" gtol={self.gtol:g} cannot be met: raise it or leave it out{gradient}."
        return Ending(Reason.PRECISION, message)

    def wrong_gradient(self, at: Stepper, direction: Vector) -> Ending | None:
        """The ending for a gradient that is seen, along `direction`, not to be the function's."""
        if self._objective.differences:
            return None
        size = np.abs(direction / self.scale(at.x)).max()
        if not 0 < size < math.inf:
            return None
        line = direction / size * at.x.dtype.type(self.tolerance ** (1 / 3))
        message = slopes_disagree(self._objective, at.x, line)
        return None if message is None else Ending(Reason.STALLED, message)

    def free_gradient(self, at: Stepper) -> Vector:
        box = self._objective.box
        return at.jac if box is None else projected(at.x, at.jac, box.lower, box.upper)

    def _verdict_on_differences(self, at: Stepper) -> Ending | None:
        differences = self._objective.differences
        assert differences is not None
        if not differences.saw_change:
            return Ending(
                Reason.STALLED,
                "The objective has the same value at every point that finite differences tried. "
                "Check that it depends on x, and that it is not rounded.",
            )
        box, error = self._objective.box, differences.error
        free = np.abs(self.free_gradient(at))
        if box is not None:  # an error matters to a held variable only if it could free it
            error = np.maximum(error - (np.abs(at.jac) - free), 0)
        if self.gtol is not None and (free + error).max() <= self.gtol:
            return _met(at, self.gtol)
        if (free <= error).all() and (error.any() or self.gtol is not None):
            return self.precision(at, "the finite differences")
        return None

    def _probe(self, at: Stepper) -> float:
        """By what factor the worst component of the gradient fails the default test."""
        if at.grad_norm == 0:
            return 0.0
        objective, g = self._objective, self.free_gradient(at)
        # Longer than the tolerance, so that the change stands clear of rounding.
        length = math.sqrt(self.tolerance)
        for length in (length, -length, length * 1e-3):  # noqa: B020
            x = self.scale(at.x)
            x *= np.sign(g)
            x *= -length
            x += at.x
            value, change = objective(objective.box.clip(x) if objective.box else x)
            if change is not None and math.isfinite(value) and np.isfinite(change).all():
                change -= at.jac
                with np.errstate(all="ignore"):
                    ratios = np.abs(np.divide(g, change, out=change), out=change)
                return float(np.fmax.reduce(ratios)) * abs(length) / self.tolerance
        return math.inf


def _met(at: Stepper, gtol: float) -> Ending:
    return Ending(
        Reason.CONVERGED,
        f"The largest component of the gradient is {at.grad_norm:.2g}, within gtol={gtol:g}.",
    )
