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
    BOLD,
    CENTRAL,
    ERROR,
    EXTENT,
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

_ATTEMPTS, _BLIND_ATTEMPTS = 10, 3
"""For one Jacobian; and of those, for a variable that has no effect at all."""
_WORST_FORWARD = 1e-2
"""The error beyond which a forward difference is made again."""
_BENT = 0.03
"""A second difference of this share of the first shows a step to be too long."""


def measure_blur(fit: Fit) -> None:
    """Residuals are rounded as the model's values are, for which x's own effect stands."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        v[SPARE, i] = where(v[ERROR, i] < _BENT * _BENT, v[NORM, i] * v[X, i], 0.0)
    fit.blur = fit.eps * math.sqrt(fit.value + dot(v[SPARE], v[SPARE])) + fit.noise
    usual = max(10 * math.sqrt(fit.first_value), fit.blur * (1e3 if fit.eps > 1e-9 else 1e6))
    fit.reach, fit.bold_reach = usual if usual else math.inf, usual + 100 * fit.blur / fit.eps


def plan(fit: Fit) -> None:
    """Ask for every variable that can move."""
    v = matrix(fit.vectors, ROWS, fit.size)
    fit.attempts, fit.was_central = 0, fit.is_central or not fit.jacobians
    measure_blur(fit)
    for i in each(fit.size):
        is_known = (v[NORM, i] > 0) & (v[LENGTH, i] > 0)
        v[CENTRAL, i] = where(is_known, 1.0 * fit.is_central, 1.0)
        v[ASKED, i], v[TOO_SHORT, i], v[TOO_LONG, i], v[LAST_SECOND, i] = 1.0, 0.0, math.inf, 0.0
        v[AHEAD, i], v[BEHIND, i] = v[X, i], v[X, i]
    _set_spans(fit)
    _place(fit)


def resize(fit: Fit) -> bool:
    """Take in the differences, and ask again for those whose steps were wrong. False if none."""
    v = matrix(fit.vectors, ROWS, fit.size)
    fit.attempts += 1
    _take_norms(fit)
    if fit.attempts > 1:
        _notice_noise(fit)
    blur, has_central = real(fit.blur), largest(v[CENTRAL]) > 0
    if has_central:
        _take_lengths(fit)
    for i in each(fit.size):
        span, first = abs(v[AHEAD, i] - v[X, i]), v[FIRST, i]
        bent = maximum(span / v[LENGTH, i], first / _reach(fit, v, i))
        error = where(v[CENTRAL, i] != 0, bent * bent, bent) / 2 + blur / first
        v[ERROR, i] = where(v[ASKED, i] != 0, where(error < 1, error, 1.0), v[ERROR, i])
    return (has_central or largest(v[ERROR]) > _WORST_FORWARD) and _ask_again(fit)


def _take_lengths(fit: Fit) -> None:
    v, blur = matrix(fit.vectors, ROWS, fit.size), real(fit.blur)
    for i in each(fit.size):
        span, first, second = abs(v[AHEAD, i] - v[X, i]), v[FIRST, i], v[SECOND, i]
        is_measured = (v[ASKED, i] != 0) & (v[CENTRAL, i] != 0)
        length = span * first / maximum(second, 4 * blur)
        v[LENGTH, i] = where(is_measured, where(length < math.inf, length, 0.0), v[LENGTH, i])
        v[MEASURED_NORM, i] = where(is_measured, v[NORM, i], v[MEASURED_NORM, i])
        is_curved = is_measured & (second > 30 * blur) & (second <= _BENT * first)
        is_curved &= first <= _BENT * _reach(fit, v, i)
        extent, least = first * first / second, v[EXTENT, i]
        v[EXTENT, i] = where(is_curved & ((least == 0) | (extent < least)), extent, least)


def _ask_again(fit: Fit) -> bool:
    """By central differences, with steps between those found too short and too long."""
    v, blur = matrix(fit.vectors, ROWS, fit.size), real(fit.blur)
    for i in each(fit.size):
        v[SPARE, i], v[CENTRAL, i] = v[CENTRAL, i], 1.0
    _set_spans(fit)
    for i in each(fit.size):
        span, first, second = abs(v[AHEAD, i] - v[X, i]), v[FIRST, i], v[SECOND, i]
        is_asked, is_central, fitting = v[ASKED, i] != 0, v[SPARE, i] != 0, v[SPAN, i]
        is_measured, is_seen = is_asked & is_central, first + second > 0
        is_bent = (second > _BENT * first) & (second > 30 * blur)
        is_long = np.logical_not(first + second < math.inf) | is_bent
        is_long |= (first > _BENT * _reach(fit, v, i)) | (v[BOLD, i] < 0)
        blind = span * where(is_seen, 1e3, 1e4 if fit.is_single else 1e6)
        better = where(first > 30 * blur, fitting, blind)
        may_grow = is_seen | (fit.attempts < _BLIND_ATTEMPTS) | (v[TOO_LONG, i] < math.inf)
        is_short = np.logical_not(is_long) & may_grow & (better > 30 * span)
        is_short &= v[ERROR, i] >= math.sqrt(fit.eps)
        better = where(is_long, span * 1e-3, better)
        better = where(v[BOLD, i] < 0, fitting, better)

        v[TOO_SHORT, i] = short = where(is_measured & is_short, span, v[TOO_SHORT, i])
        v[TOO_LONG, i] = long = where(is_measured & is_long, span, v[TOO_LONG, i])
        is_outside = (short > 0) & (long < math.inf) & ((better < 2 * short) | (better > long / 2))
        better = where(is_outside, sqrt(short) * sqrt(long), better)
        is_missized = (is_long | is_short) & (long > 10 * short)
        is_off = where(is_central, is_missized, v[ERROR, i] > _WORST_FORWARD)
        v[LAST_SECOND, i] = where(is_measured & is_bent, second, 0.0)
        v[ASKED, i] = where(is_asked & is_off & (fit.attempts < _ATTEMPTS), 1.0, 0.0)
        v[SPAN, i], v[BOLD, i] = where(is_central, better, fitting), maximum(v[BOLD, i], 0.0)
    return largest(v[ASKED]) > 0 and _place(fit)


def embolden(fit: Fit) -> bool:
    """Try much longer steps once, if rounding is what limits these. That is for a line through
    Unix times, whose terms are far larger than its values."""
    v = matrix(fit.vectors, ROWS, fit.size)
    if fit.was_bold or fit.blur - fit.noise < 100 * fit.eps * math.sqrt(fit.first_value):
        return False
    for i in each(fit.size):
        is_straight = v[EXTENT, i] == 0
        v[BOLD, i] = where(is_straight, 2.0, 0.0)
        v[LENGTH, i] = where(is_straight & (v[LENGTH, i] > 0), math.inf, v[LENGTH, i])
    fit.is_central, fit.was_bold = 1, 1
    return largest(v[BOLD]) > 0


def is_stale(fit: Fit) -> bool:
    """Whether a column has changed so much that its `LENGTH` may have too."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        now, then = v[NORM, i], v[MEASURED_NORM, i]
        v[SPARE, i] = where((now > 30 * then) | (then > 30 * now), 1.0, 0.0)
    return largest(v[SPARE]) > 0


def _take_norms(fit: Fit) -> None:
    """A step that was far too long makes up a column, which must not count toward the blur."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        span, first, is_asked = abs(v[AHEAD, i] - v[X, i]), v[FIRST, i], v[ASKED, i] != 0
        norm = where(first / span < math.inf, first / span, 0.0)
        agrees = abs(norm - v[NORM, i]) <= 3 * v[ERROR, i] * v[NORM, i]
        v[BOLD, i] = where(is_asked & (v[BOLD, i] == 2), where(agrees, 1.0, -1.0), v[BOLD, i])
        is_new = is_asked & (v[BOLD, i] >= 0)
        is_near = (first <= _BENT * _reach(fit, v, i)) | (span <= 1e4 * fit.eps * abs(v[X, i]))
        is_sound = is_near & (v[SECOND, i] <= _BENT * first)
        v[NORM, i] = where(is_new, norm, v[NORM, i])
        v[ERROR, i] = where(is_new, where(is_sound, 0.0, 1.0), v[ERROR, i])
    measure_blur(fit)


def _reach(fit: Fit, v: Any, i: Any) -> Any:
    """The change of the residuals over which they are taken to be far from linear. No second
    difference shows that of an odd function, so the first residuals stand for it."""
    is_bold = (v[BOLD, i] > 0) & (v[EXTENT, i] == 0)
    return where(is_bold, fit.bold_reach, fit.reach)


def _notice_noise(fit: Fit) -> None:
    """A slight second difference is noise if no step is short enough to shrink it."""
    v, slight = matrix(fit.vectors, ROWS, fit.size), 1e-3 * (fit.blur - fit.noise) / fit.eps
    for i in each(fit.size):
        before = v[LAST_SECOND, i]
        span = abs(v[AHEAD, i] - v[X, i])
        is_least = (span <= 1e3 * fit.eps * abs(v[X, i])) | (fit.attempts >= 6)
        has_stayed = (is_least & (v[SECOND, i] > before / 10)) | (v[FIRST, i] == 0)
        v[SPARE, i] = where((v[ASKED, i] != 0) & has_stayed & (before < slight), before, 0.0)
    if largest(v[SPARE]) > fit.blur:
        fit.noise = largest(v[SPARE])
        measure_blur(fit)
        for i in each(fit.size):
            v[TOO_LONG, i] = math.inf
        fit.attempts = min(fit.attempts, 5)


def _set_spans(fit: Fit) -> None:
    """Near the square root of the share of rounding, or for a central difference its cube root.
    Roots give the same bits compiled or not, as powers may not."""
    v = matrix(fit.vectors, ROWS, fit.size)
    has_central, first_size = largest(v[CENTRAL]) > 0, math.sqrt(fit.first_value)
    first_share = math.sqrt(math.sqrt(fit.eps))
    for i in each(fit.size):
        reach = _reach(fit, v, i)
        # A variable that has bent before, and seems straight, may be at an inflection.
        cautious = where(v[EXTENT, i] > 0, maximum(v[EXTENT, i], reach / 30), reach)
        extent = minimum(v[NORM, i] * v[LENGTH, i], minimum(reach, cautious))
        # As the residuals vanish at the origin, the terms that cancel in them keep their rounding.
        root = sqrt(maximum(fit.eps * minimum(extent, first_size), fit.blur) / extent)
        share = 2 * root
        if has_central:
            third = sqrt(root * sqrt(sqrt(root * sqrt(root))))
            share = where(v[CENTRAL, i] != 0, third, share)
        span = extent / v[NORM, i] * share
        guess = first_share * where(v[X, i] == 0, 1.0, abs(v[X, i]))
        v[SPAN, i] = where((span > 0) & (span < math.inf), span, guess)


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
