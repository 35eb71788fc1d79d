"""L-BFGS-B and BFGS as methods of `minimize`: what to try when a search fails, and when to end."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.limited import LimitedMemory
from thalweg.quasi_newton.line_search import PATIENT_TRIALS, ROUNDINGS, surplus
from thalweg.quasi_newton.promise import Promise
from thalweg.quasi_newton.space import Failure, Space
from thalweg.run.hints import Hints
from thalweg.run.objective import Objective
from thalweg.run.regrading import is_truncation, refine, widen
from thalweg.run.result import Ending, Reason
from thalweg.run.settling import Settling
from thalweg.run.stationarity import WITHIN_ROUNDING, Stationarity
from thalweg.run.stepper import Point, Stepper
from thalweg.schedules import Hyper
from thalweg.snapshot import Later, Snapshot, resolved

_FIRST_REVIEW, _LAST_REVIEW = 20, 640
"""Steps without a better value or gradient, after which the run is looked at, and given up."""
_HARD_SEARCHES = 5
"""Searches that only just succeed, after which the gradient is checked once."""
_UNDERFLOW = 1e-150
"""A gradient whose square is about to be lost."""
_ROUNDED = "the objective and its gradient"


class QuasiNewton(Stepper):
    _kept = (
        "fun lr _noise _is_unexplained _hard_searches _flatness _first_grad_norm _best_fun "
        "_best_grad_norm _idle _is_settled"
    )
    _parts = "_settling", "_test", "_objective"
    has_rate = False
    _best_fun: float
    _best_grad_norm: float
    _idle: int
    _is_settled: bool

    def __init__(
        self,
        method: LBFGS | BFGS,
        start: Point,
        objective: Objective,
        test: Stationarity,
        hints: Hints,
    ) -> None:
        self._objective, self._test = objective, test
        self._promised: Promise | None = None
        # A sum over n terms that is not taken in pairs, as by some BLAS, is off by about √n.
        self._roundings = max(ROUNDINGS, math.sqrt(start.x.size))
        self._space: Space
        if hints.space and (elsewhere := hints.space(method, start, objective)):
            self._space = elsewhere
        elif isinstance(method, LBFGS):
            self._space = LimitedMemory(
                *start, objective.box, objective.evaluate, method, hints.enlist
            )
        else:
            self._space = Dense(*start, objective.evaluate, method, hints.enlist)
        self.fun, self.grad_norm = start.fun, self._space.grad_norm
        self._settling = Settling(test, self) if test.gtol is None else None
        self._noise, self._is_unexplained, self._hard_searches = 0.0, False, 0
        self._flatness, self._plainly_unmet = math.inf, max(test.plainly_unmet, _UNDERFLOW)
        self._look_afresh()
        self._first_grad_norm = self.grad_norm
        self._restart()
        if isinstance(self._space, Dense) and hints.inverse_hessian is not None:
            self._space.assume(hints.inverse_hessian)

    @property
    def x(self) -> Vector:  # type: ignore[override]
        return self._space.x  # type: ignore[no-any-return]

    @property
    def jac(self) -> Vector:  # type: ignore[override]
        return self._space.g  # type: ignore[no-any-return]

    @property
    def position(self) -> Any:
        return self._space.position

    def snapshot(self) -> Snapshot:
        saved, position = super().snapshot(), self._space.position
        self._promised = promised = Promise(self._space)

        def x() -> Vector:
            self._require_at(position)
            return self.x

        saved["x"] = Later(x)
        saved["jac"] = Later(lambda: promised.get()["jac"])
        saved["space"] = Later(lambda: promised.get()["space"])
        return saved

    def model(self) -> Snapshot:
        """A copy of all but the point."""
        return resolved(super().snapshot() | {"space": self._space.snapshot()}, np.copy)  # type: ignore[no-any-return]

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._space.restore(saved["space"])

    def relocate(self, x: Any, value: float, jac: Any) -> None:
        """Go on from a new evaluation, which may be at another point or of another batch."""
        self._space.relocate(x, value, jac)
        self.grad_norm = self._space.grad_norm
        if value != self.fun:
            self._forget_all_but_curvature(value)

    def revise(self, fun: float, jac: Vector) -> None:
        self._keep_promise()
        self._space.relocate(self.position, fun, jac)
        self._forget_all_but_curvature(fun)

    def take_gradient(self, jac: Vector) -> None:
        self._keep_promise()
        self._space.take_gradient(jac)
        self._look_afresh()

    def replace_rate(self, rate: Hyper) -> None:
        raise ValueError("a quasi-Newton method has no rate to set: a line search sizes its steps")

    def step(self) -> Ending | None:
        space, before, calls = self._space, self.fun, self._objective.nfev
        if self._hard_searches == _HARD_SEARCHES:
            self._hard_searches += 1
            self._keep_promise()
            if ending := self._test.wrong_gradient(self, -space.d):
                return ending
        while True:
            noise = self._roundings * self._objective.rounding(before) + self._noise
            outcome = space.step(noise)
            if not isinstance(outcome, Failure):
                break
            self._keep_promise()
            if ending := self._recover(outcome):
                return ending
        self.lr, move, unexplained, self._flatness, fun, grad_norm = outcome
        self.fun, self.grad_norm = fun, grad_norm
        # Over a short step, a gradient that is right accounts for the change of the value.
        self._is_unexplained = abs(unexplained) > 10 * noise + abs(before - fun) / 4
        if self._is_unexplained and self._objective.nfev - calls >= PATIENT_TRIALS:
            self._hard_searches += 1
        if grad_norm < self._best_grad_norm:
            self._best_grad_norm, self._idle = grad_norm, 0
        elif fun < self._best_fun - noise:
            self._best_fun, self._idle = fun, 0
        else:
            self._idle += 1
        if self._settling:
            self._is_settled = self._settling.add(self, space, move, self._flatness)
        return None

    def verdict(self) -> Ending | None:
        if self.grad_norm > self._plainly_unmet and not self._idle and not self._is_settled:
            return None
        test, differences = self._test, self._objective.differences
        if differences and not differences.is_central and self._is_close():
            refine(self._objective, self)
        ending, idle = test.verdict(self, self._is_settled), self._idle
        if ending and self._is_unexplained:
            return test.wrong_gradient(self, -self._space.d) or ending
        if not ending and self.grad_norm < _UNDERFLOW:
            return self._underflow()
        if ending or idle < _FIRST_REVIEW or not math.log2(idle / _FIRST_REVIEW).is_integer():
            return ending
        if self._improve_differences():
            return None
        excess = test.excess(self)
        if idle == _FIRST_REVIEW and not self._is_at_rounding(excess):
            self._restart()  # the model may be at fault, and not the arithmetic
        elif excess <= WITHIN_ROUNDING:
            return test.precision(self, _ROUNDED)
        if idle < _LAST_REVIEW:
            return None
        return self._stalled(f"{idle} steps have improved neither the objective nor its gradient")

    def advice(self) -> str:
        return "Allow it more; or scale the variables alike, raise the memory, or try BFGS."

    def extras(self) -> dict[str, Any]:
        return {"hess_inv": self._space.inverse_hessian()}

    def _keep_promise(self) -> None:
        if self._promised:
            self._promised.keep()

    def _forget_all_but_curvature(self, fun: float) -> None:
        self.fun, self._noise, self._is_unexplained, self._hard_searches = fun, 0.0, False, 0
        self._test.restart()
        self._look_afresh()

    def _look_afresh(self) -> None:
        self.grad_norm = self._space.grad_norm
        self._best_fun, self._best_grad_norm, self._idle = self.fun, self.grad_norm, 0
        self._is_settled = False
        if self._settling:
            self._settling.restart(self)

    def _improve_differences(self) -> bool:
        objective = self._objective
        return refine(objective, self) or widen(objective, self, self._test.scale(self.x))

    def _is_at_rounding(self, excess: float) -> bool:
        """Whether a few roundings of x account for a gradient with this excess."""
        return excess <= min(ROUNDINGS * self._objective.eps / self._test.tolerance, 1)

    def _is_close(self) -> bool:
        """Whether the minimum may lie within a hundred steps of forward differences."""
        reach = 100 * math.sqrt(self._objective.eps) * self._test.largest_scale(self.x)
        return 0 < self.grad_norm * self._flatness <= reach

    def _underflow(self) -> Ending:
        if self.grad_norm < 1e-16 * self._first_grad_norm:
            return self._test.precision(self, "the gradient, which has all but vanished,")
        return Ending(
            Reason.STALLED,
            f"The gradient, {self.grad_norm:.2g}, is too small to compute with. Scale the "
            "objective up, or start where it is less flat.",
        )

    def _restart(self) -> None:
        """With a first step of length 1, whatever the scale of the objective."""
        scale = 1.0
        if self.grad_norm > 0:
            g = self._test.free_gradient(self) / self.grad_norm
            scale = min(1 / self.grad_norm / math.sqrt(np.square(g, out=g).sum()), 1e290)
        self._keep_promise()
        self._space.restart(scale)

    def _recover(self, failure: Failure) -> Ending | None:
        """After a failed search: change something so that another may succeed, or end."""
        test, trials = self._test, failure.trials
        if self._improve_differences():
            return test.verdict(self, False)
        excess = test.excess(self)
        if self._is_at_rounding(excess):
            return test.passed(self)
        if trials and (ending := test.wrong_gradient(self, self._space.d)):
            return ending
        noise = self._noise_seen(failure)
        if noise > self._noise + ROUNDINGS * self._objective.rounding(self.fun):
            self._noise = 4 * noise
            return None
        if self._space.has_curvature:
            self._restart()
            return None
        if excess <= WITHIN_ROUNDING or is_truncation(
            self._objective, self, test.free_gradient(self)
        ):
            return test.precision(self, _ROUNDED)
        if trials and not any(math.isfinite(trial.value) for trial in trials):
            return Ending(
                Reason.NON_FINITE,
                "The objective is not finite at any step downhill from x. Set bounds that keep x "
                "where it is defined, or check that it has a minimum.",
            )
        return self._stalled("No step downhill lowers the objective")

    def _noise_seen(self, failure: Failure) -> float:
        """The largest change of value that the slopes do not explain, among the tiniest trials."""
        slope, trials = failure
        if self._objective.differences or not trials:
            return 0.0
        reach = self._test.relative_size(self.x, self._space.d)
        misses = [
            abs(surplus(self.fun, slope, trial))
            for trial in trials
            if trial.step * reach <= 10 * self._test.tolerance and trial.slope < -slope
        ]
        return max((miss for miss in misses if miss < math.inf), default=0.0)

    def _stalled(self, what: str) -> Ending:
        return Ending(
            Reason.STALLED,
            f"{what}, though the gradient is {self.grad_norm:.2g}. The objective may be noisy, "
            "have a kink, an edge or a plateau here, or have no minimum. For noise, try Adam with "
            "a decaying rate; for an edge, set bounds; for a plateau, start elsewhere.",
        )
