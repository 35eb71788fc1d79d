"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

import dataclasses
import functools
from collections.abc import Mapping

from thalweg.ops import Real, maximum, sqrt, where, whole
from thalweg.rules.base import AMOUNT, BETAS, Names, Rule, mix, weight_decay
from thalweg.rules.whole import Whole
from thalweg.schedules import Hyper
from thalweg.settings import POSITIVE_COUNT, SWITCH, setting


class SOAP(Rule):
    """Adam along the principal axes of each side of an array's gradients (Vyas et al., 2024).

    Vectors, and sides longer than `max_precond_dim`, keep their own axes. The axes are refined
    every `precondition_frequency` steps. The first step only finds them, and moves nothing.
    """

    lr: Hyper = setting(AMOUNT, default=3e-3)
    betas: tuple[Hyper, Hyper] = setting(BETAS, default=(0.95, 0.95))
    eps: Hyper = setting(AMOUNT, default=1e-8)
    weight_decay: Hyper = setting(AMOUNT, default=0.01)
    precondition_frequency: int = setting(POSITIVE_COUNT, default=10)
    max_precond_dim: int = setting(POSITIVE_COUNT, default=4096)
    precondition: bool = setting(SWITCH, default=True, kw_only=True)
    decoupled_weight_decay = True

    def suited_to(self, shape: tuple[int, ...], name: str) -> Rule:
        return self if self._axes(shape) else self._unrotated

    def initial_state(self) -> Mapping[str, float]:
        return {"m": 0.0, "v": 0.0}

    def slots(self, shape: tuple[int, ...]) -> Mapping[str, tuple[int, ...]]:
        sides = [(axis, shape[axis - 1]) for axis in self._axes(shape)]
        return {f"{kind}_{i}": (n, n) for i, n in sides for kind in ("factor", "basis")}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        def turned(function: Real, value: Real, *rest: Real) -> Real:
            return whole(function, value, *rest) if self.precondition else value

        g, shrink = weight_decay(self, x, g, h)
        (b1, b2), t, moves = h.betas, maximum(h.t - 1, 1), h.t > 1
        s.m = mix(s.m, g, where(moves, b1, 1))
        rotated = turned(self._rotated, g)
        v = mix(s.v, rotated * rotated, where(moves, b2, 1))
        step = turned(self._rotated_back, turned(self._rotated, s.m) / (sqrt(v) + h.eps))
        s.v = turned(self._refined, v, g, b2, h.t)
        descent = h.lr * sqrt(1 - b2**t) / (1 - b1**t) * step
        return moves * (shrink - descent)

    @functools.cached_property
    def _unrotated(self) -> SOAP:
        return dataclasses.replace(self, precondition=False)

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        """Counted from 1, as they are in a stack."""
        if len(shape) < 2 or not self.precondition:
            return []
        return [i + 1 for i, length in enumerate(shape) if 1 < length <= self.max_precond_dim]

    def _rotated(self, w: Whole, x: Real, back: bool = False) -> Real:
        for axis in self._axes(w.shape):
            basis, moved = w.slots[f"basis_{axis}"], w.xp.moveaxis(x, axis, -1)
            rows = moved.reshape(len(x), -1, moved.shape[-1]) @ (basis.mT if back else basis)
            x = w.xp.moveaxis(rows.reshape(moved.shape), -1, axis)
        return x

    def _rotated_back(self, w: Whole, x: Real) -> Real:
        return self._rotated(w, x, back=True)

    def _refined(self, w: Whole, v: Real, g: Real, decay: Real, t: Real) -> Real:
        """Take in the gradient. Returns v, in the order of the new axes."""
        xp, is_due = w.xp, (t > 1) & ((t - 1) % self.precondition_frequency == 0)
        for axis in self._axes(w.shape):
            rows = xp.moveaxis(g, axis, -1).reshape(len(g), -1, g.shape[axis])
            factor = mix(w.slots[f"factor_{axis}"], rows.mT @ rows, decay)

            def found(basis: Real, v: Real, factor: Real = factor) -> Real:
                return w.principal_axes(factor), v

            def iterated(basis: Real, v: Real, factor: Real = factor, axis: int = axis) -> Real:
                image = factor @ basis
                order = xp.argsort(-(basis * image).sum(axis=1), stable=True)
                return xp.linalg.qr(w.taken(image, order, 2))[0], w.taken(v, order, axis)

            basis, v = w.when(is_due, iterated, *w.when(t == 1, found, w.slots[f"basis_{axis}"], v))
            w.slots[f"factor_{axis}"], w.slots[f"basis_{axis}"] = factor, basis
        return v
