"""Muon: momentum, orthogonalised."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from thalweg.ops import Real, whole
from thalweg.rules.adam import AdamW
from thalweg.rules.base import AMOUNT, BETAS, Names, Rule, Scheduled, mix, weight_decay
from thalweg.rules.whole import Whole
from thalweg.schedules import Hyper
from thalweg.settings import COUNT, DECAY, FINITE, POSITIVE, SWITCH, one_of, setting

_GAINS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def _quintic(name: str, given: Any) -> tuple[float, ...]:
    if len(given) != 3:
        raise ValueError(f"{name} must be three numbers, not {given!r}")
    return tuple(FINITE(name, each) for each in given)


def _mask(name: str, given: Any) -> Any:
    if not (given is None or callable(given)):
        raise TypeError(f"{name} must be a function of a parameter's name, not {given!r}")
    return given


class Muon(Rule):
    """Steps a matrix along its momentum, with singular values of about 1 (Jordan et al., 2024).

    Vectors take AdamW's steps, with `betas` and `adam_eps`. So do matrices whose names `mask`
    refuses, as it should those of embeddings and the head. By default a step has the size of
    AdamW's, so the rate and the decay carry over (Liu et al., 2025).
    """

    lr: Hyper = setting(AMOUNT, default=1e-3)
    weight_decay: Hyper = setting(AMOUNT, default=0.1)
    momentum: Hyper = setting(Scheduled(DECAY), default=0.95)
    nesterov: bool = setting(SWITCH, default=True)
    ns_coefficients: tuple[float, ...] = setting(_quintic, default=(3.4445, -4.775, 2.0315))
    eps: float = setting(POSITIVE, default=1e-7)
    ns_steps: int = setting(COUNT, default=5)
    adjust_lr_fn: str | None = setting(one_of(None, *_GAINS), default="match_rms_adamw")
    ns_dtype: str | None = setting(one_of(None, "bfloat16", "float32"), default=None, kw_only=True)
    betas: tuple[Hyper, Hyper] = setting(BETAS, default=(0.9, 0.95), kw_only=True)
    adam_eps: Hyper = setting(AMOUNT, default=1e-8, kw_only=True)
    mask: Callable[[str], bool] | None = setting(_mask, default=None, kw_only=True)
    orthogonalize: bool = setting(SWITCH, default=True, kw_only=True)
    decoupled_weight_decay = True

    def suited_to(self, shape: tuple[int, ...], name: str) -> Rule:
        is_matrix = sum(length > 1 for length in shape) >= 2 or (len(shape) == 2 and self.ns_dtype)
        return self if is_matrix and (self.mask is None or self.mask(name)) else self._as_adamw

    def initial_state(self) -> Mapping[str, float]:
        return {"m": 0.0} if self.orthogonalize else {"m": 0.0, "v": 0.0}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        if not self.orthogonalize:
            h.eps = h.adam_eps
            return AdamW(weight_decay=bool(self.weight_decay) * 1.0).update(x, g, s, h)
        g, shrink = weight_decay(self, x, g, h)
        s.m = mix(s.m, g, h.momentum)
        ahead = mix(s.m, g, h.momentum) if self.nesterov else s.m
        return shrink - h.lr * whole(self._gain) * whole(self._orthogonalised, ahead)

    @functools.cached_property
    def _as_adamw(self) -> Muon:
        return dataclasses.replace(self, orthogonalize=False)

    def _orthogonalised(self, w: Whole, m: Real) -> Real:
        """By Newton–Schulz steps X ← (a + bR + cR²) X, where R = X Xᵀ."""
        (rows, columns), (a, b, c) = _squarest(w.shape), self.ns_coefficients
        x = w.narrowed(m, self.ns_dtype).reshape(len(m), rows, columns)
        x = x.mT if rows > columns else x
        x = x / w.xp.linalg.vector_norm(x, axis=(1, 2), keepdims=True).clip(min=self.eps)
        # Two steps on R alone take fewer products, for a long matrix. More would lose its digits.
        is_long = self.ns_dtype is None and max(rows, columns) >= 2 * min(rows, columns)
        pairs = self.ns_steps // 2 * is_long
        for turn in range(self.ns_steps - pairs):
            r = w.gram(x)
            p, weight = w.add_product(b, r, c, r, r), a
            if turn < pairs:
                r = w.add_product(a, r, 1, p, r)
                r = w.add_product(a, r, 1, r, p)
                q = w.add_product(b, r, c, r, r)
                p, weight = w.add_product(a, p + q, 1, q, p), a * a
            x = w.add_product(weight, x, 1, p, x)
        x = x.mT if rows > columns else x
        return x.reshape(m.shape)

    def _gain(self, w: Whole) -> float:
        return _GAINS[self.adjust_lr_fn or "original"](*_squarest(w.shape))


def _squarest(shape: tuple[int, ...]) -> tuple[int, int]:
    """As a matrix, whichever end of a kernel its outputs are at."""
    splits = ((math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape)))
    return min(splits, key=max)
