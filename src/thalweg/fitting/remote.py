"""The residuals and the Jacobian of a fit that is not tiny. See `routines.tiny` for each method."""

from typing import Any

import numpy as np

from thalweg.asking import Asking, ResidualRequest
from thalweg.fitting.frame import (
    AHEAD,
    ASKED,
    BEHIND,
    DAMPING,
    FIRST,
    FREE,
    GRADIENT,
    NORM,
    SECOND,
    X,
    sum_of_squares,
)
from thalweg.fitting.models import Model
from thalweg.fitting.pattern import Pattern
from thalweg.kernels.memory import Vector
from thalweg.kernels.native.routines.portable import REMOTE
from thalweg.probes.falls import parabola

_ENTRIES_AT_ONCE = 1 << 21


class Remote:
    model: Model

    def __init__(self, vectors: Any, residuals: Vector, pattern: Pattern | None) -> None:
        self._v, self.trial, self._pattern = vectors, residuals, pattern
        self._columns: Any = None
        self._best = residuals
        self.jacobian: Any = None
        REMOTE[id(self)] = self

    def differences(self) -> Asking[None]:
        """Ask for the points of each group of variables, and set their columns."""
        v, pattern, rows = self._v, self._pattern, len(self.residuals)
        asked = np.flatnonzero(v[ASKED])
        if self._columns is None:
            self._columns = np.zeros(pattern.entries if pattern else (v.shape[1], rows))
        groups = pattern.grouped(asked) if pattern else list(asked[:, None])
        at_once = max(1, _ENTRIES_AT_ONCE // (rows + v.shape[1]))
        for start in range(0, len(groups), at_once):
            some = groups[start : start + at_once]
            sides = [(AHEAD, BEHIND)[: 1 + int((v[BEHIND, g] != v[X, g]).any())] for g in some]
            places = [(g, side) for g, own in zip(some, sides, strict=True) for side in own]
            points = np.tile(v[X], (len(places), 1))
            for point, (group, side) in zip(points, places, strict=True):
                point[group] = v[side, group]
            yield ResidualRequest(points, rises := np.empty((len(places), rows)))
            with np.errstate(all="ignore"):
                rises -= self.residuals
                each = iter(rises)
                for group, own in zip(some, sides, strict=True):
                    self._take(group, *(next(each) for _ in own))
        self.jacobian = pattern.matrix(self._columns) if pattern else self._columns.T

    def _take(self, group: Vector, ahead: Vector, behind: Vector | None = None) -> None:
        v, pattern = self._v, self._pattern
        places, rows, owners = pattern.entries_of(group) if pattern else (group[0], ..., 0)
        a, b = ((v[side, group] - v[X, group])[owners] for side in (AHEAD, BEHIND))

        def lengths(entries: Vector) -> Any:
            if pattern is None:
                return np.sqrt(sum_of_squares(entries))
            return np.sqrt(np.bincount(owners, entries * entries, len(group)))

        slope, v[SECOND, group] = ahead[rows], 0.0
        if behind is not None:
            fitted, bend = parabola(slope, behind[rows], b / a)
            if pattern:  # some of a group may have only a forward difference
                fitted, bend = np.where(b != 0, fitted, slope), np.where(b != 0, bend, 0)
            slope, v[SECOND, group] = fitted, lengths(bend)
        v[FIRST, group] = lengths(slope)
        self._columns[places] = np.divide(slope, a, out=slope)

    def list_trial(self) -> None:
        """The machine asks for points itself."""

    list_differences = take_differences = list_trial

    def trial_value(self) -> Any:
        return sum_of_squares(self.trial)

    def keep_trial(self) -> None:
        self.residuals = self.trial

    def swap_trial(self) -> None:
        self.trial, self._best = self._best, self.trial

    def linearise(self) -> None:
        self.model = model = Model.of(self.jacobian)
        self._v[NORM], self._v[GRADIENT] = model.norms, model.pull(self.residuals)

    def factor(self) -> None:
        self._free = np.flatnonzero(self._v[FREE])
        if len(self._free):
            self.model.factor(self._free, self._v[DAMPING, self._free])

    def solve(self, pull: Vector, out: Vector) -> None:
        norms, out[:] = self._v[NORM, self._free], 0
        if len(norms):
            out[self._free] = self.model.solve(pull[self._free] / -norms) / norms

    def leverage(self) -> float:
        return self.model.leverage() if len(self._free) else 0.0

    def gram_times(self, step: Vector, out: Vector) -> None:
        out[:] = self.model.gram_times(step)

    def pull_of_trial(self, out: Vector) -> None:
        out[:] = self.model.pull(self.trial)

    def miss(self, step: Vector) -> Any:
        rest = self.model.times(step) - self.trial
        rest += self.residuals
        return np.sqrt(sum_of_squares(rest))
