"""How a first-order run has been going lately, for the advice at its end."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from thalweg.kernels.memory import Vector
from thalweg.snapshot import Keys, Resumable, Snapshot
from thalweg.solver.endings import Remark

_SHORTEST_WINDOW = 10


class _Window(NamedTuple):
    first_fun: float
    last_fun: float
    least_gradient: float
    promised: float


class Trend(Resumable):
    """Compares what the gradients promised over a window of steps with what the objective did.

    Steps that are short for the curvature keep nearly all of the promise. Steps that overshoot
    keep none of it. Windows grow with the run, to about an eighth of it.
    """

    _keys: ClassVar[Keys] = {
        "steps": "steps",
        "window_end": "_window_end",
        "first_fun": "_first_fun",
        "least_gradient": "_least_gradient",
        "promised": "_promised",
    }
    _signed = "first_fun promised"
    _least_gradient: float
    _promised: float

    def __init__(self, fun: float) -> None:
        self.steps = 0
        self._closed: list[list[float]] = []
        self._open(fun)

    def add(self, fun: float, grad_norm: float, predicted_change: float) -> None:
        self._promised -= predicted_change
        if grad_norm < self._least_gradient:
            self._least_gradient = grad_norm
        self.steps += 1
        if self.steps == self._window_end:
            window = [self._first_fun, fun, self._least_gradient, self._promised]
            self._closed = [*self._closed[-2:], window]
            self._open(fun)

    def extend(self, funs: Vector, grad_norms: Vector, predicted_changes: Vector) -> None:
        done = 0
        while done < len(funs):
            end = min(done + self._window_end - self.steps, len(funs))
            self.steps += end - done - 1
            least, change = grad_norms[done:end].min(), predicted_changes[done:end].sum()
            self.add(float(funs[end - 1]), float(least), float(change))
            done = end

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"closed": self._closed}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._closed = [list(map(float, _Window(*window))) for window in saved["closed"]]

    def advice(self) -> Remark:
        if len(self._closed) < 3:
            return Remark.ALLOW_STEPS
        earliest, *recent = map(_Window._make, self._closed)
        promised = sum(window.promised for window in recent)
        gained = recent[0].first_fun - recent[-1].last_fun
        is_closing_in = recent[-1].least_gradient < earliest.least_gradient / 2
        if gained > 0.7 * promised > 0 and not is_closing_in:
            return Remark.FALLING
        if gained < 0.02 * promised and not is_closing_in:
            return Remark.HOVERING
        return Remark.IMPROVING

    def _open(self, fun: float) -> None:
        self._window_end = self.steps + max(_SHORTEST_WINDOW, self.steps // 8)
        self._first_fun = fun
        self._least_gradient, self._promised = math.inf, 0.0
