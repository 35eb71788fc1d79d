"""L-BFGS-B and BFGS as methods of `minimize`: what to try when a search fails, and when to end."""

import math
from typing import Any

import numpy as np

from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.limited import LimitedMemory
from thalweg.quasi_newton.line_search import surplus
from thalweg.quasi_newton.space import Failure, Space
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
_SETTLED_DISTANCE = 100
"""In units of the default test's tolerance."""
_FIRST_REVIEW, _LAST_REVIEW = 20, 640
"""Steps without a better value or gradient, after which the run is looked at, and given up."""


class QuasiNewton(Stepper):
    has_rate = False

    def __init__(
        self, method: LBFGS | BFGS, start: Point, objective: Objective, test: Stationarity
    ) -> None:
        self._objective, self._test = objective, test
        self._space: Space
        if isinstance(method, LBFGS):
            self._space = LimitedMemory(*start, objective.box, objective, method.memory)
        else:
            self._space = Dense(*start, objective, method.self_scaling)
        self.x, self.fun, self.jac, self.grad_norm = *start, self._space.grad_norm
        self._restart()
        self._noise = self._last_noise = self._surplus = self._drop = 0.0
        self._small_steps, self._size = 0, max(float(np.abs(self.x).max()), 1.0)
        self._best_fun, self._best_grad_norm = self.fun, self.grad_norm
        self._idle, self._next_review = 0, _FIRST_REVIEW

    def take_gradient(self, jac: Vector) -> None:
        self._space.take_gradient(jac)
        self.jac, self.grad_norm = jac, self._space.grad_norm
        self._small_steps, self._best_grad_norm = 0, self.grad_norm

    def replace_rate(self, rate: Hyper) -> None:
        raise ValueError("a quasi-Newton method has no rate to set: a line search sizes its steps")

    def step(self) -> Ending | None:
        space = self._space
        noise = _ROUNDINGS * self._objective.eps * abs(self.fun) + self._noise
        if failure := space.step(noise):
            return self._recover(failure) or self.step()
        self._drop, self._last_noise = self.fun - space.value, noise
        self.x, self.jac, self.grad_norm = space.x, space.g, space.grad_norm
        self.fun = fun = space.value
        self.lr, move, self._surplus, flatness = space.last_step()
        if fun < self._best_fun - noise or self.grad_norm < self._best_grad_norm:
            self._best_fun, self._best_grad_norm = fun, min(self.grad_norm, self._best_grad_norm)
            self._idle, self._next_review = 0, _FIRST_REVIEW
        else:
            self._idle += 1
        if self._test.gtol is None:
            is_small = self._is_settling(move, self.grad_norm * flatness)
            self._small_steps = self._small_steps + 1 if is_small else 0
        return None

    def verdict(self) -> Ending | None:
        test = self._test
        ending = test.verdict(self, self._small_steps >= _SETTLED_STEPS)
        # Over a short step, a gradient that is right accounts for the change of the value.
        if ending and abs(self._surplus) > 10 * self._last_noise + abs(self._drop) / 4:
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
        return self._stalled(
            f"{self._idle} steps have improved neither the objective nor its gradient"
        )

    def advice(self) -> str:
        return "Allow it more; or scale the variables alike, raise the memory, or try BFGS."

    def extras(self) -> dict[str, Any]:
        return {"hess_inv": self._space.inverse_hessian()}

    def _restart(self) -> None:
        """With a first step of length 1, whatever the scale of the objective."""
        scale = 1.0
        if self.grad_norm > 0:
            g = self._test.free_gradient(self) / self.grad_norm
            scale = min(1 / self.grad_norm / math.sqrt(np.square(g, out=g).sum()), 1e290)
        self._space.restart(scale)

    def _is_settling(self, move: float, distance: float) -> bool:
        """`distance` is how far the minimum may be, if the gradient lies along a flat valley."""
        space, small = self._space, _SETTLED_MOVE * self._test.tolerance
        self._size += move  # an upper bound on the scale, which spares most steps the arrays
        if (
            move > small * self._size
            or distance > _SETTLED_DISTANCE * self._test.tolerance * self._size
        ):
            return False
        self._test.note(self.x)
        scale = self._test.scale(self.x)
        self._size = max(float(scale.max()), 1.0)
        return bool(
            np.abs(np.divide(space.d, scale, out=scale), out=scale).max() * self.lr <= small
        )

    def _recover(self, failure: Failure) -> Ending | None:
        """After a failed search: change something so that another may succeed, or end."""
        space, test, refused = self._space, self._test, failure.trials
        if test.refine(self):
            return test.verdict(self, False)
        if ending := test.verdict(self, True):
            return ending
        if refused and (ending := test.wrong_gradient(self, space.d)):
            return ending
        noise = self._noise_seen(failure)
        if noise > self._noise + _ROUNDINGS * self._objective.rounding(self.fun):
            self._noise = 4 * noise
            return None
        if space.has_curvature:
            self._restart()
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

    def _noise_seen(self, failure: Failure) -> float:
        """The largest change of value that the slopes do not explain, among the tiniest trials."""
        if self._objective.differences:
            return 0.0
        slope, refused = failure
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
