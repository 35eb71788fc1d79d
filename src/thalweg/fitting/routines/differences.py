"""Size the steps of a Jacobian by finite differences.

As for a gradient, a variable's size is only a first guess. A central difference shows its `LENGTH`,
and each later step balances the error that this implies against the rounding of the residuals.
"""

import math
from typing import Any

import numpy as np

from thalweg.fitting.frame import (
    AHEAD,
    ASKED,
    BEHIND,
    CENTRAL,
    ERROR,
    FIRST,
    LAST_SECOND,
    LENGTH,
    LOWER,
    MEASURED_NORM,
    NORM,
    ROWS,
    SECOND,
    SPAN,
    SPARE,
    TOO_LONG,
    TOO_SHORT,
    UPPER,
    Fit,
    X,
)
from thalweg.kernels.native.routines.portable import each, matrix, real
from thalweg.ops import clip, maximum, minimum, sqrt, where
from thalweg.quasi_newton.routines.linear import dot, largest

_ATTEMPTS, _BLIND_ATTEMPTS = 9, 3
"""For one Jacobian; and of those, for a variable that has no effect at all."""
_BENT = 0.03
"""A second difference of this share of the first shows a step to be too long."""


def measure_blur(fit: Fit) -> None:
    """Residuals are rounded as the model's values are, for which x's own effect stands."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        v[SPARE, i] = v[NORM, i] * v[X, i]
    fit.blur = fit.eps * math.sqrt(fit.value + dot(v[SPARE], v[SPARE])) + fit.noise


def plan(fit: Fit) -> bool:
    """Ask for every variable that can move. False if none can."""
    v = matrix(fit.vectors, ROWS, fit.size)
    fit.attempts, fit.was_central = 0, fit.is_central or not fit.jacobians
    measure_blur(fit)
    for i in each(fit.size):
        is_known = (v[NORM, i] > 0) & (v[LENGTH, i] > 0)
        v[CENTRAL, i] = where(is_known, 1.0 * fit.is_central, 1.0)
        v[SPAN, i] = _span(fit, v[X, i], v[NORM, i], v[LENGTH, i], v[CENTRAL, i])
        v[ASKED, i], v[TOO_SHORT, i], v[TOO_LONG, i], v[LAST_SECOND, i] = 1.0, 0.0, math.inf, 0.0
    return _place(fit)


def resize(fit: Fit) -> bool:
    """Take in the differences, and ask again for those whose steps were wrong. False if none."""
    v = matrix(fit.vectors, ROWS, fit.size)
    fit.attempts += 1
    for i in each(fit.size):
        norm = v[FIRST, i] / abs(v[AHEAD, i] - v[X, i])
        v[NORM, i] = where(v[ASKED, i] != 0, where(norm < math.inf, norm, 0.0), v[NORM, i])
    measure_blur(fit)
    _notice_noise(fit)
    blur, whole = real(fit.blur), real(fit.blur - fit.noise) / fit.eps
    for i in each(fit.size):
        span, first, second = abs(v[AHEAD, i] - v[X, i]), v[FIRST, i], v[SECOND, i]
        is_asked, is_central = v[ASKED, i] != 0, v[CENTRAL, i] != 0
        is_measured = is_asked & is_central
        length = span * first / maximum(second, 4 * blur)
        v[LENGTH, i] = length = where(
            is_measured, where(length < math.inf, length, 0.0), v[LENGTH, i]
        )
        v[MEASURED_NORM, i] = where(is_measured, v[NORM, i], v[MEASURED_NORM, i])
        bent = where(length > 0, span / length, 1.0)
        error = where(is_central, bent * bent / 2, bent / 2) + blur / first
        error = where(error < 1, error, 1.0)
        v[ERROR, i] = where(is_asked, error, v[ERROR, i])

        is_finite = first + second < math.inf
        is_bent = (second > _BENT * first) & (second > 30 * blur)
        is_long = np.logical_not(is_finite) | is_bent | ((first > _BENT * whole) & (whole > 0))
        best = _span(fit, v[X, i], v[NORM, i], length, 1.0)
        blind = span * (1e4 if fit.is_single else 1e6)
        best = where(first > 30 * blur, best, where(first + second > 0, 1e3 * span, blind))
        may_grow = (
            (first + second > 0) | (fit.attempts < _BLIND_ATTEMPTS) | (v[TOO_LONG, i] < math.inf)
        )
        is_short = np.logical_not(is_long) & may_grow & (best > 30 * span)
        is_short &= (error > _root_of_blur(fit, whole)) | (first == 0)
        best = where(is_long, span * where(is_finite & (first > second), 1e-2, 1e-3), best)
        v[TOO_SHORT, i] = short = where(is_measured & is_short, span, v[TOO_SHORT, i])
        v[TOO_LONG, i] = long = where(is_measured & is_long, span, v[TOO_LONG, i])
        is_outside = (short > 0) & (long < math.inf) & ((best < 2 * short) | (best > long / 2))
        best = where(is_outside, sqrt(short) * sqrt(long), best)
        is_due = where(
            is_central,
            (is_long | is_short) & (long > 10 * short),
            error > 1e-3 + 30 * _root_of_blur(fit, whole),
        )
        v[LAST_SECOND, i] = where(is_measured & is_bent, second, 0.0)
        v[ASKED, i] = where(is_asked & is_due & (fit.attempts < _ATTEMPTS), 1.0, 0.0)
        v[SPAN, i] = where(is_central, best, _span(fit, v[X, i], v[NORM, i], length, 1.0))
        v[CENTRAL, i] = maximum(v[CENTRAL, i], v[ASKED, i])
    return _place(fit)


def is_stale(fit: Fit) -> bool:
    """Whether a column has changed so much that its `LENGTH` may have too."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        now, then = v[NORM, i], v[MEASURED_NORM, i]
        v[SPARE, i] = where((now > 30 * then) | (then > 30 * now), 1.0, 0.0)
    return largest(v[SPARE]) > 0


def _root_of_blur(fit: Fit, whole: Any) -> Any:
    """The error of a forward difference at its best."""
    return math.sqrt(fit.blur / whole if whole > 0 else fit.eps)


def _notice_noise(fit: Fit) -> None:
    """A second difference that is slight, and does not shrink with its step, is noise."""
    v, slight = matrix(fit.vectors, ROWS, fit.size), 1e-3 * (fit.blur - fit.noise) / fit.eps
    for i in each(fit.size):
        before = v[LAST_SECOND, i]
        has_stayed = (v[SECOND, i] > before / 10) | (v[FIRST, i] == 0)
        v[SPARE, i] = where((v[ASKED, i] != 0) & has_stayed & (before < slight), before, 0.0)
    if largest(v[SPARE]) > fit.blur:
        fit.noise = largest(v[SPARE])
        measure_blur(fit)
        for i in each(fit.size):
            v[TOO_LONG, i] = math.inf


def _span(fit: Fit, x: Any, norm: Any, length: Any, central: Any) -> Any:
    # As the residuals vanish at the origin, the terms that cancel in them keep their rounding.
    blur = maximum(fit.eps * minimum(norm * length, math.sqrt(fit.first_value)), fit.blur)
    share = blur / (norm * length)
    quarter = sqrt(sqrt(share))  # roots give the same bits compiled or not, as powers may not
    span = length * where(central != 0, quarter * sqrt(sqrt(quarter)), 2 * sqrt(share))
    usual = math.sqrt(math.sqrt(fit.eps))
    # An odd function shows no second difference, and so no limit of its own.
    span = minimum(span, ((fit.blur - fit.noise) / fit.eps * usual + 1e3 * fit.noise) / norm)
    return where((span > 0) & (span < math.inf), span, usual * where(x == 0, 1.0, abs(x)))


def _place(fit: Fit) -> bool:
    """On both sides where there is room, and otherwise on the side that has more."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        x, lower, upper = v[X, i], v[LOWER, i], v[UPPER, i]
        span, is_central = maximum(v[SPAN, i], 4 * fit.eps * abs(x)), v[CENTRAL, i] != 0
        has_both = span <= minimum(x - lower, upper - x)
        span = where(has_both, span, minimum(span, maximum(x - lower, upper - x) / 2))
        span = where(has_both | (upper - x >= x - lower), span, -span)
        ahead = clip(representable(fit, x + span), lower, upper)
        behind = clip(representable(fit, x + where(has_both, -span, 2 * span)), lower, upper)
        is_asked = (v[ASKED, i] != 0) & (ahead != x)
        v[AHEAD, i] = where(is_asked, ahead, v[AHEAD, i])
        v[BEHIND, i] = where(
            is_asked, where(is_central & (behind != ahead), behind, x), v[BEHIND, i]
        )
        v[ASKED, i] = where(is_asked, 1.0, 0.0)
    return largest(v[ASKED]) > 0


def representable(fit: Fit, x: Any) -> Any:
    """In the precision of the variables."""
    return np.float64(np.float32(x)) if fit.is_single else x
