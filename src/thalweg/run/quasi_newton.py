"""L-BFGS-B and BFGS as methods of `minimize`: what to try when a search fails, and when to end."""

import math
from typing import Any

import numpy as np

from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.limited import LimitedMemory
from thalweg.quasi_newton.line_search import Sample, curvature_ratio, surplus
from thalweg.quasi_newton.space import search
from thalweg.run.objective import Objective
from thalweg.run.result import Ending, Reason
from thalweg.run.stationarity import Stationarity
from thalweg.run.stepper import Point, Stepper
from thalweg.run.variables import Vector
from thalweg.schedules import Hyper

_ROUNDINGS = 16
"""The noise that values are taken to have, in units of their last place, until more is seen."""
_SETTLED_STEPS = 2
_SETTLED_MOVE = 100
"""In units of the default test's tolerance."""
_FIRST_REVIEW, _LAST_REVIEW = 20, 640
"""Steps without a better value or gradient, after which the run is looked at, and given up."""


class QuasiNewton(Stepper):
    has_rate = False

    def __init__(
        self, method: LBFGS | BFGS, start: Point, objective: Objective, test: Stationarity
    ) -> None:
        self._objective, self._test = objective, test
        self._space: LimitedMemory | Dense
        if isinstance(method, LBFGS):
            self._space = LimitedMemory(start.x, start.jac, objective.box, objective, method.memory)
        else:
            self._space = Dense(start.x, start.jac, objective, method.self_scaling)
        self.x, self.fun, self.jac, self.grad_norm = *start, self._space.grad_norm
        self._first_scale = self._scale_of_first_step()
        self._noise, self._unexplained = 0.0, False
        self._small_steps, self._size = 0, math.inf
        self._best_fun, self._best_grad_norm = self.fun, self.grad_norm
        self._idle, self._next_review = 0, _FIRST_REVIEW

    def take_gradient(self, jac: Vector) -> None:
        self._space.take_gradient(jac)
        self.jac, self.grad_norm = jac, self._space.grad_norm
        self._small_steps, self._best_grad_norm = 0, self.grad_norm

    def replace_rate(self, rate: Hyper) -> None:
        raise ValueError("a quasi-Newton method has no rate to set: a line search sizes its steps")

    def step(self) -> Ending | None:
        space, refused = self._space, []  # type: ignore[var-annotated]
        while True:
            slope = space.aim(self._first_scale)
            noise = _ROUNDINGS * self._objective.eps * abs(self.fun) + self._noise
            found = -math.inf < slope < 0 and search(space, self.fun, slope, noise, refused)
            if found:
                break
            if ending := self._recover(slope, refused):
                return ending
            refused = []
        step, fun, last_slope = found
        extra = surplus(self.fun, slope, found)
        space.accept(curvature_ratio(extra, step * (last_slope - slope), noise))
        # A gradient that is right accounts for the change of the value, once steps are short.
        self._unexplained = abs(extra) > 10 * noise - step * slope
        self.x, self.fun, self.jac, self.grad_norm = space.x, fun, space.g, space.grad_norm
        self.lr = step
        if last_slope <= slope:  # no curvature to learn, so only bounds can size the next step
            self._first_scale = min(10 * step * self._first_scale, 1e300)
        if fun < self._best_fun - noise or self.grad_norm < self._best_grad_norm:
            self._best_fun, self._best_grad_norm = fun, min(self.grad_norm, self._best_grad_norm)
            self._idle, self._next_review = 0, _FIRST_REVIEW
        else:
            self._idle += 1
        if self._test.gtol is None:
            self._small_steps = self._small_steps + 1 if self._was_small_step() else 0
        return None

    def verdict(self) -> Ending | None:
        test = self._test
        ending = test.verdict(self, self._small_steps >= _SETTLED_STEPS)
        if ending and self._unexplained:
            return test.wrong_gradient(self, -self._space.d) or ending
        if ending or self._idle < self._next_review:
            return ending
        self._next_review *= 2
        if test.refine(self):
            return None
        if test.is_within_rounding(self):
            return test.precision(self, "the objective and its gradient")
        if self._idle < _LAST_REVIEW:
            return None
        return self._stalled(f"{self._idle} steps have improved neither the objective nor its gradient")

    def advice(self) -> str:
        return "Allow it more; or scale the variables alike, raise the memory, or try BFGS."

    def extras(self) -> dict[str, Any]:
        return {"hess_inv": self._space.inverse_hessian()}

    def _scale_of_first_step(self) -> float:
        """For a first step of length 1, whatever the scale of the objective."""
        if not self.grad_norm > 0:
            return 1.0
        g = self._test.free_gradient(self) / self.grad_norm
        return min(1 / self.grad_norm / math.sqrt(np.square(g, out=g).sum()), 1e300)

    def _was_small_step(self) -> bool:
        space, small = self._space, _SETTLED_MOVE * self._test.tolerance
        self._size += space.move  # an upper bound on the scale, which spares most steps the arrays
        if space.move > small * self._size:
            return False
        self._test.note(self.x)
        scale = self._test.scale(self.x)
        self._size = max(float(scale.max()), 1.0)
        return bool(np.abs(np.divide(space.d, scale, out=scale), out=scale).max() * self.lr <= small)

    def _recover(self, slope: float, refused: list[Sample]) -> Ending | None:
        """After a failed search: change something so that another may succeed, or end."""
        space, test = self._space, self._test
        if test.refine(self):
            return test.verdict(self, False)
        if ending := test.verdict(self, True):
            return ending
        if refused and (ending := test.wrong_gradient(self, space.d)):
            return ending
        noise = self._noise_seen(slope, refused)
        if noise > self._noise + _ROUNDINGS * self._objective.rounding(self.fun):
            self._noise = 4 * noise
            return None
        if space.has_curvature:
            self._first_scale = self._scale_of_first_step()
            space.forget()
            return None
        if test.is_within_rounding(self):
            return test.precision(self, "the objective and its gradient")
        if refused and not any(abs(trial.value) < math.inf for trial in refused):
            return Ending(
                Reason.NON_FINITE,
                "The objective is not finite at any step downhill from x. Set bounds that keep x "
                "where it is defined, or check that it has a minimum.",
            )
        return self._stalled("No step downhill lowers the objective")

    def _noise_seen(self, slope: float, refused: list[Sample]) -> float:
        """The largest change of value that the slopes do not explain, among the tiniest trials."""
        if self._objective.differences:
            return 0.0
        reach = np.abs(self._space.d / self._test.scale(self.x)).max()
        misses = [
            abs(surplus(self.fun, slope, trial))
            for trial in refused
            if trial.step * reach <= 10 * self._test.tolerance and trial.slope < -slope
        ]
        return max((miss for miss in misses if miss < math.inf), default=0.0)

    def _stalled(self, what: str) -> Ending:
        return Ending(
            Reason.STALLED,
            f"{what}, though the gradient is {self.grad_norm:.2g}. The objective may be noisy, "
            "have a kink or an edge here, or have no minimum. For noise, try Adam with a decaying "
            "rate; for an edge, set bounds.",
        )
