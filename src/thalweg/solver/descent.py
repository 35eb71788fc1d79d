"""What a first-order stage makes of its steps, wherever they are computed."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from thalweg.asking import Asking
from thalweg.kernels.memory import Vector
from thalweg.optimizer.engine import Engine
from thalweg.probes.falls import SINGLE
from thalweg.schedules import Hyper
from thalweg.snapshot import Keys, Snapshot
from thalweg.solver.base import Point, Solver
from thalweg.solver.endings import Ending, Remark, Status
from thalweg.solver.landscape import Landscape
from thalweg.solver.stationarity import Stationarity
from thalweg.solver.trend import Trend

PATIENCE = 50
"""Steps that leave x as it is, before the run is given up."""


class Descent(Solver):
    """`engine` has the rule, its coefficients and the count of steps."""

    _keys: ClassVar[Keys] = {
        "fun": "fun",
        "lr": "lr",
        "grad_norm": "grad_norm",
        "settled": "_settled",
        "unexplained": "_unexplained",
        "still": "_still",
        "tiny_fall": "_tiny_fall",
        "next_note": "_next_note",
        "probe_below": "probe_below",
        "level": "_level",
    }
    _signed = "fun probe_below"
    _parts: ClassVar[Keys] = {"trend": "_trend", "test": "_test", "landscape": "landscape"}

    def __init__(
        self,
        engine: Engine,
        start: Point,
        landscape: Landscape,
        test: Stationarity,
        max_steps: float,
    ) -> None:
        self._engine, self.landscape, self._test = engine, landscape, test
        self._max_steps = max_steps
        self.fun, self.lr, self._size = start.fun, engine.coefficients["lr"], start.x.size
        self._trend = Trend(self.fun)
        self._settled, self._unexplained, self._still = False, False, 0
        self._tiny_fall, self._next_note, self.probe_below = 0.0, 1, math.inf
        self._level = 0
        """The steps in a row that have ended at a gradient of zero."""
        landscape.start_from(self.fun)
        test.restart(1e-16)

    @property
    def replaced_rate(self) -> Hyper | None:
        return self._engine.coefficients.replaced_rate

    def snapshot(self) -> Snapshot:
        saved = super().snapshot()
        saved["replaced_rate"] = self._engine.coefficients.replaced_rate
        return saved

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._engine.coefficients.replace_rate(saved["replaced_rate"])
        self._engine.steps = self._trend.steps

    def revise(self, fun: float, jac: Vector) -> None:
        self.fun, self._settled, self._unexplained, self._still = fun, False, False, 0
        self.probe_below = math.inf
        self.landscape.start_from(fun)
        self.take_gradient(jac)

    def replace_rate(self, rate: Hyper) -> None:
        self._engine.coefficients.replace_rate(rate)
        if callable(rate) or rate != self.lr:
            self._still = 0

    def verdict(self) -> Asking[Ending | None]:
        test, differences = self._test, self.landscape.differences
        if test.is_below_gtol(self) and (ending := (yield from test.meets_gtol(self))):
            if self._unexplained:
                return (yield from test.wrong_gradient(self, self._last_move())) or ending
            return ending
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
        finding = yield from test.examine(self, None, 0.0, self._engine.steps)
        if ending := (yield from test.judge(self, finding, is_still)):
            return ending
        if not is_still:
            excess = math.sqrt(finding.fall / (test.tolerance(self.fun) or math.inf))
            self.probe_below = self.grad_norm / min(max(excess, 2), 1e3) if self.grad_norm else -1.0
            return None
        figures = {"lr": self.lr, "grad_norm": self.grad_norm}
        return Ending(Status.STILL, figures, self._about_decay())

    def advised(self, ending: Ending) -> Ending:
        return ending.adding(self._trend.advice(), *self._about_decay(), lr=self.lr)

    @abstractmethod
    def _last_move(self) -> Vector:
        """A vector that leads back uphill from x: the last step reversed, if that is known."""

    def _took(self, fun: float, grad_norm: float, promise: float, move: float, rate: float) -> None:
        """Take in a step, by its product with the gradient and its largest change of a variable."""
        most = self._size * move * max(grad_norm, self.grad_norm)
        self._unexplained = abs(fun - self.fun) > 2 * most + 100 * self.landscape.rounding(fun)
        self.fun, self.grad_norm, self.lr = fun, grad_norm, rate
        self._trend.add(fun, grad_norm, promise)
        self._still = 0 if move else self._still + 1
        if self._engine.steps == self._next_note:
            self._next_note *= 2
            self._tiny_fall = self.fall_to_probe_at()
        self._settled = abs(promise) <= self._tiny_fall
        self._level = 0 if grad_norm else self._level + 1

    def fall_to_probe_at(self) -> float:
        """A step that promises no more than this may be near a minimum."""
        landscape = self.landscape
        share = 1e-8 if landscape.eps == SINGLE else 1e-14
        least = 100 * landscape.rounding(self.fun) if landscape.differences else 0.0
        return max(share * landscape.gain(self.fun), least)

    def _rate_will_rise(self) -> bool:
        coefficients, now = self._engine.coefficients, self._trend.steps
        ahead = np.geomspace(1, min(max(self._max_steps - now, 1), 1e6), 200).astype(int)
        try:
            return any(coefficients.rate_at(now + int(steps) - 1) > self.lr for steps in ahead)
        except OverflowError:
            return True

    def _about_decay(self) -> tuple[Remark, ...]:
        return (Remark.WEIGHT_DECAY,) if getattr(self._engine.rule, "weight_decay", 0) else ()

    def _non_finite(self, cause: Status, **figures: float) -> Ending:
        ending = Ending(cause, figures | {"step": self._engine.steps})
        if self._engine.rule.nonfinite == "raise":
            raise FloatingPointError(ending.message)
        return ending.adding(Remark.LAST_GOOD_POINT, lr=self._engine.coefficients["lr"])

    def _undefined(self, fun: float) -> Ending:
        cause = Status.BAD_GRADIENT if math.isfinite(fun) else Status.BAD_VALUE
        return self._non_finite(cause, fun=fun)
