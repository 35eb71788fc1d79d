"""Adafactor: a second moment for each row and each column, in place of each element."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from thalweg.ops import Real, minimum, sqrt, whole
from thalweg.rules.base import AMOUNT, Names, Rule, Scheduled, mix, weight_decay
from thalweg.rules.whole import Whole
from thalweg.schedules import Hyper
from thalweg.settings import NON_NEGATIVE, SWITCH, Range, setting


def _floors(name: str, given: Any) -> tuple[float | None, float]:
    of_gradient, of_size = given
    return NON_NEGATIVE.or_none(f"{name}[0]", of_gradient), NON_NEGATIVE(f"{name}[1]", of_size)


class Adafactor(Rule):
    """Steps in proportion to a parameter's size, with little state (Shazeer and Stern, 2018).

    `eps` has the least root mean square of a gradient, by default its precision, and that of a
    parameter. An update whose root mean square exceeds `d` is scaled down to it.
    """

    lr: Hyper = setting(AMOUNT, default=1e-2)
    beta2_decay: Hyper = setting(
        Scheduled(Range("a finite number of at most 0", lambda v: -math.inf < v <= 0)), default=-0.8
    )
    eps: tuple[float | None, float] = setting(_floors, default=(None, 1e-3))
    d: Hyper = setting(Scheduled(Range("a number of at least 1", lambda v: v >= 1)), default=1.0)
    weight_decay: Hyper = setting(AMOUNT, default=0.0)
    factored: bool = setting(SWITCH, default=True, kw_only=True)
    decoupled_weight_decay = True

    def suited_to(self, shape: tuple[int, ...], name: str) -> Rule:
        return self if len(shape) >= 2 else self._unfactored

    def initial_state(self) -> Mapping[str, float]:
        return {} if self.factored else {"variance": 0.0}

    def slots(self, shape: tuple[int, ...]) -> Mapping[str, tuple[int, ...]]:
        if not self.factored:
            return {}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        g, shrink = weight_decay(self, x, g, h)
        decay = 1 - h.t**h.beta2_decay
        if self.factored:
            step = whole(self._factored_step, x, g, decay, h.d)
        else:
            s.variance = mix(s.variance, g * g, decay)
            step = whole(self._plain_step, x, g, s.variance, h.d)
        return shrink - minimum(h.lr, 1 / sqrt(h.t)) * step

    @functools.cached_property
    def _unfactored(self) -> Adafactor:
        return dataclasses.replace(self, factored=False)

    def _least(self, w: Whole) -> float:
        return w.eps if self.eps[0] is None else self.eps[0]

    def _plain_step(self, w: Whole, x: Real, g: Real, variance: Real, most: Real) -> Real:
        return self._sized(w, x, g / w.xp.sqrt(variance.clip(min=self._least(w) ** 2)), most)

    def _factored_step(self, w: Whole, x: Real, g: Real, decay: Real, most: Real) -> Real:
        """It makes one large array, and works in that."""
        for name, axis in (("row_var", -1), ("col_var", -2)):
            w.slots[name] = mix(w.slots[name], w.mean_square(g, axis), decay)
        rows, least, tiny = w.slots["row_var"], self._least(w), w.xp.finfo(g.dtype).tiny
        shares = rows / rows.mean(axis=-2, keepdims=True).clip(min=least)
        u = shares.clip(min=tiny) ** -0.5 * w.slots["col_var"].clip(min=tiny) ** -0.5
        u = w.capped(u, 1 / max(least, tiny))
        u *= g
        return self._sized(w, x, u, most)

    def _sized(self, w: Whole, x: Real, u: Real, most: Real) -> Real:
        of_x, of_u = (w.xp.sqrt(w.mean_square(each)) for each in (x, u))
        u *= of_x.clip(min=self.eps[1]) / (of_u / most).clip(min=1)
        return u
