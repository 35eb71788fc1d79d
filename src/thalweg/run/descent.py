"""What a first-order stage makes of its steps, wherever they are computed."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.optimizer.engine import Engine
from thalweg.run.migration import migrate_objective
from thalweg.run.objective import SINGLE, Objective
from thalweg.run.result import Ending, Reason
from thalweg.run.stationarity import Stationarity
from thalweg.run.stepper import Point, Stepper
from thalweg.run.trend import Trend
from thalweg.schedules import Hyper
from thalweg.snapshot import Snapshot, put_back

PATIENCE = 50
"""Steps that leave x as it is, before the run is given up."""

OVERFLOW = "The square of the gradient overflows"
UNBOUNDED = "The step gave variables that are not finite"


class Descent(Stepper):
    """`engine` has the rule, its dials and the count of steps."""

    _kept = "fun lr grad_norm _settled _unexplained _still _tiny_fall _next_note probe_below _level"
    _parts = "_trend", "_test", "_objective"

    def __init__(
        self,
        engine: Engine,
        start: Point,
        objective: Objective,
        test: Stationarity,
        max_steps: float,
    ) -> None:
        self._engine, self._objective, self._test = engine, objective, test
        self._max_steps = max_steps
        self.fun, self.lr, self._size = start.fun, engine.dials["lr"], start.x.size
        self._trend = Trend(self.fun)
        self._settled, self._unexplained, self._still = False, False, 0
        self._tiny_fall, self._next_note, self.probe_below = 0.0, 1, math.inf
        self._level = 0
        """The steps in a row that have ended at a gradient of zero."""
        objective.tolerate(False)
        objective.start_from(self.fun)
        test.restart(1e-16)

    @property
    def replaced_rate(self) -> Hyper | None:
        return self._engine.dials.replaced_rate

    def snapshot(self) -> Snapshot:
        saved = super().snapshot()
        saved["replaced_rate"] = self._engine.dials.replaced_rate
        return saved

    def restore(self, saved: Mapping[str, Any]) -> None:
        if "level" in saved:
            super().restore(saved)
        else:
            put_back(self, "fun lr grad_norm _unexplained _still _next_note", saved)
            self._trend.restore(saved["trend"])
            migrate_objective(self._objective, saved)
            self._tiny_fall = self._fall_to_probe_at()
        self._engine.dials.replace_rate(saved["replaced_rate"])
        self._engine.steps = self._trend.steps

    def revise(self, fun: float, jac: Vector) -> None:
        self.fun, self._settled, self._unexplained, self._still = fun, False, False, 0
        self.probe_below = math.inf
        self._objective.start_from(fun)
        self.take_gradient(jac)

    def replace_rate(self, rate: Hyper) -> None:
        self._engine.dials.replace_rate(rate)
        if callable(rate) or rate != self.lr:
            self._still = 0

    def verdict(self) -> Ending | None:
        test, differences = self._test, self._objective.differences
        if ending := test.meets_gtol(self):
            return (self._unexplained and test.wrong_gradient(self, self._last_move())) or ending
        # One batch may have no gradient while others do, so a zero must last.
        is_doubtful = 0 < self._level < max(PATIENCE, self._engine.steps / 2)
        is_still = self._still >= PATIENCE and not is_doubtful
        is_due = (self._settled or self.grad_norm == 0) and self.grad_norm <= self.probe_below
        if differences and is_due and not differences.is_central:
            differences.is_central = True
        is_judged = test.is_relative or (is_due and test.is_unresolved(self))
        if not (is_still or (is_due and is_judged and not is_doubtful)):
            return None
        if is_still:
            self._still = 0
            if self.grad_norm and self._rate_will_rise():
                return None
        if differences and is_still and not differences.is_central:
            differences.is_central, is_still = True, False
        finding = test.examine(self, None, 0.0)
        if ending := test.judge(self, finding):
            return ending
        if not is_still:
            excess = math.sqrt(finding.fall / (test.tolerance(self.fun) or math.inf))
            self.probe_below = self.grad_norm / min(max(excess, 2), 1e3) if self.grad_norm else -1.0
            return None
        if test.is_within_rounding(finding, self.fun):
            return test.precision(self, finding)
        return Ending(
            Reason.STALLED,
            f"At a rate of {self.lr:.3g} the steps no longer change x, though the gradient is "
            f"{self.grad_norm:.2g}. Raise the rate, or let it decay more slowly."
            + self._about_decay(),
        )

    def advice(self) -> str:
        return self._trend.advice(self.lr) + self._about_decay()

    @abstractmethod
    def _last_move(self) -> Vector:
        """Or another direction that leads back uphill."""

    def _took(self, fun: float, grad_norm: float, promise: float, move: float, rate: float) -> None:
        """Take in a step, by its product with the gradient and its largest change of a variable."""
        most = self._size * move * max(grad_norm, self.grad_norm)
        self._unexplained = abs(fun - self.fun) > 2 * most + 100 * self._objective.rounding(fun)
        self.fun, self.grad_norm, self.lr = fun, grad_norm, rate
        self._trend.add(fun, grad_norm, promise)
        self._still = 0 if move else self._still + 1
        if self._engine.steps == self._next_note:
            self._next_note *= 2
            self._tiny_fall = self._fall_to_probe_at()
        self._settled = abs(promise) <= self._tiny_fall
        self._level = 0 if grad_norm else self._level + 1

    def _fall_to_probe_at(self) -> float:
        """A step that promises no more than this may be near a minimum."""
        objective = self._objective
        share = 1e-8 if objective.eps == SINGLE else 1e-14
        least = 100 * objective.rounding(self.fun) if objective.differences else 0.0
        return max(share * objective.gain(self.fun), least)

    def _rate_will_rise(self) -> bool:
        dials, now = self._engine.dials, self._trend.steps
        ahead = np.geomspace(1, min(max(self._max_steps - now, 1), 1e6), 200).astype(int)
        try:
            return any(dials.rate_at(now + int(steps) - 1) > self.lr for steps in ahead)
        except OverflowError:
            return True

    def _about_decay(self) -> str:
        if not getattr(self._engine.rule, "weight_decay", 0):
            return ""
        return " Weight decay holds x away from the minimum of the objective itself."

    def _non_finite(self, what: str) -> Ending:
        if self._engine.rule.nonfinite == "raise":
            raise FloatingPointError(f"{what}, at step {self._engine.steps}")
        return Ending(
            Reason.NON_FINITE,
            f"{what}; x is the last good point. Lower the rate (it was "
            f"{self._engine.dials['lr']:.3g}), set max_grad_norm, or set bounds that keep x where "
            "the objective is defined.",
        )

    def _undefined(self, fun: float) -> Ending:
        is_finite = math.isfinite(fun)
        return self._non_finite(
            "The gradient was not finite" if is_finite else f"The objective was {fun}"
        )
