"""Levenberg–Marquardt as a state machine. `advance` takes in what was asked for, and asks again.

It succeeds only where its linear model is evidence: J has full rank within its own error, the
undamped step promises a negligible fall, and the steps have borne J out. Any other end is a
`DOUBT`, which probes of the sum of squares then settle.
"""

import math
from typing import Any

from thalweg.box import projected
from thalweg.fitting.frame import (
    AHEAD,
    ASKED,
    BEST,
    DIFFERENCES,
    DOUBT,
    ERROR,
    FREE,
    GOING,
    GRADIENT,
    HEAD,
    HIDDEN,
    JACOBIAN,
    LENGTH,
    LOWER,
    MINIMUM,
    NORM,
    ORIGIN,
    POINT,
    PRESSED,
    READY,
    ROWS,
    SCALE,
    SPARE,
    START,
    STEP,
    TRIAL,
    UNDEFINED,
    UPPER,
    Fit,
    X,
)
from thalweg.fitting.routines.differences import embolden, is_stale, measure_blur, plan, resize
from thalweg.fitting.routines.errors import invert
from thalweg.fitting.routines.steps import aim, correct, find_newton, set_free
from thalweg.fitting.routines.tiny import (
    keep_trial,
    linearise,
    list_differences,
    list_trial,
    miss,
    swap_trial,
    take_differences,
    trial_value,
)
from thalweg.kernels.native.routines.portable import each, matrix, real
from thalweg.ops import maximum, where
from thalweg.probes.falls import hidden_by_noise, hidden_by_x, negligible, unreachable
from thalweg.quasi_newton.routines.linear import dot, largest, scale

__all__ = ["advance", "invert", "lay_out"]

_fit = Fit.from_address

_FIRST_RADIUS = 2.0
"""In lengths of the first residuals."""
_FADE = 0.7
"""What a variable keeps of its scale from step to step, while its column is shorter than that."""
_CORRECTIONS, _REJECTIONS = 3, 30
_MOST_RELIEF = 1e8
_CHORD = 0.1
"""What a correction must leave of the value, at most, for another to follow it near a root."""
_MOST_HANDED_OVER = 200
"""Variables for which BFGS does better, once large residuals have slowed the steps."""


def lay_out(address: int, size: int, rows: int) -> int:
    """In a block of zeros, of `words_for` this problem."""
    fit = _fit(address)
    fit.size, fit.rows, fit.vectors = size, rows, address + 8 * HEAD
    fit.points = fit.vectors + 8 * ROWS * size
    fit.work = fit.points + 16 * size * size
    fit.factor = fit.work + 16 * size * size
    fit.damped = fit.factor + 8 * size * size
    fit.residuals = fit.damped + 8 * size * size
    fit.best = fit.residuals + 8 * rows
    fit.columns = fit.best + 8 * rows
    fit.answers = fit.columns + 8 * size * rows
    return 0


def advance(address: int) -> int:
    """Returns the next request."""
    fit = _fit(address)
    if fit.request == START:
        request = _start(fit)
    elif fit.request == TRIAL:
        request = _take_trial(fit)
    elif fit.request == DIFFERENCES:
        take_differences(fit)
        request = DIFFERENCES if not fit.is_replay and resize(fit) else _arrive(fit)
    elif fit.request == JACOBIAN:
        request = _arrive(fit)
    else:
        fit.rejections, fit.last_miss = 0, 0.0
        request = _propose(fit)
    if request == TRIAL:
        list_trial(fit)
    elif request == DIFFERENCES:
        list_differences(fit)
    elif request == READY and fit.verdict == DOUBT and fit.value <= _floor(fit):
        fit.fall, fit.verdict = fit.value, HIDDEN
    fit.request = request
    return request


def _start(fit: Fit) -> int:
    """A replay only asks again for the Jacobian of a saved point, and so changes no number."""
    v, value = matrix(fit.vectors, ROWS, fit.size), trial_value(fit)
    keep_trial(fit)
    if fit.is_replay:
        for i in each(fit.size):
            v[ASKED, i] = where(v[AHEAD, i] != v[X, i], 1.0, 0.0)
        return JACOBIAN if fit.has_jacobian else DIFFERENCES
    fit.value = fit.first_value = value
    fit.radius, fit.least_fall, fit.relief = _FIRST_RADIUS * math.sqrt(value), math.inf, 1.0
    scale(v[ORIGIN], 1.0, v[X])
    if not value < math.inf:
        fit.verdict = UNDEFINED
        return READY
    return _ask_jacobian(fit)


def _ask_jacobian(fit: Fit) -> int:
    if fit.has_jacobian:
        return JACOBIAN
    plan(fit)
    return DIFFERENCES


def _arrive(fit: Fit) -> int:
    """At a point whose Jacobian has come."""
    v = matrix(fit.vectors, ROWS, fit.size)
    linearise(fit)
    if fit.is_replay:
        fit.is_replay = 0
        set_free(fit)
        if fit.has_newton:
            find_newton(fit)
        return READY
    fit.jacobians, fit.has_newton = fit.jacobians + 1, 0
    if not largest(v[NORM]) + largest(v[GRADIENT]) < math.inf:
        fit.verdict = UNDEFINED
        return READY
    measure_blur(fit)
    lacks_a_column = set_free(fit)
    for i in each(fit.size):
        v[SCALE, i] = maximum(v[NORM, i], _FADE * v[SCALE, i])
        v[SPARE, i] = v[FREE, i] * v[ERROR, i]
    fit.error = max(largest(v[SPARE]), 8 * fit.eps)
    for i in each(fit.size):
        v[SPARE, i] = projected(v[X, i], v[GRADIENT, i], v[LOWER, i], v[UPPER, i])
    fit.grad_norm = 2 * largest(v[SPARE])
    return _judge(fit, lacks_a_column)


def _judge(fit: Fit, lacks_a_column: bool) -> int:
    v, value, eps = matrix(fit.vectors, ROWS, fit.size), fit.value, fit.eps
    gained, (size, travel) = max(fit.first_value - value, 0.0), _extent(fit)
    least = unreachable(eps, gained, size, travel)
    tolerance = max(negligible(eps, value, gained, _roundings(fit) * eps * value), eps * value)
    tolerance = least if fit.is_strict else max(tolerance, least)
    fit.verdict = GOING
    if value <= least:  # no sum of squares is less than zero
        fit.fall, fit.verdict = value, MINIMUM
        return READY
    if fit.slow >= 4 + fit.size // 2 and fit.size <= _MOST_HANDED_OVER:
        fit.verdict = DOUBT
        return READY
    for i in each(fit.size):
        v[SPARE, i] = where(v[FREE, i] != 0, v[GRADIENT, i] / v[NORM, i], 0.0)
    fit.fall = largest(v[SPARE]) * largest(v[SPARE])  # one variable alone can gain this much
    if fit.damping > 0 and fit.fall > 1e3 * (tolerance + fit.error * value) + _noise(fit):
        return READY

    find_newton(fit)
    if fit.is_deficient and not fit.has_jacobian and embolden(fit):
        return _ask_jacobian(fit)
    if fit.fall < fit.least_fall / 2 or fit.fall > 100 * _noise(fit):
        fit.least_fall, fit.idle = min(fit.fall, fit.least_fall), 0
    else:
        fit.idle += 1
    if not (fit.has_jacobian or fit.was_central) and (_bias(fit) > tolerance or is_stale(fit)):
        if fit.fall <= tolerance:
            fit.is_central = 1
            return _ask_jacobian(fit)
        fit.is_central |= fit.fall <= 10 * _bias(fit)
    if fit.fall <= tolerance:
        fit.verdict = DOUBT if lacks_a_column or _is_suspect(fit) else MINIMUM
    return _settle(fit) if fit.verdict == GOING and fit.idle >= 2 else READY


def _propose(fit: Fit) -> int:
    fit.corrections = 0
    return TRIAL if fit.rejections < _REJECTIONS and aim(fit) else _settle(fit)


def _take_trial(fit: Fit) -> int:
    v = matrix(fit.vectors, ROWS, fit.size)
    fit.trial_value, noise = trial_value(fit), _noise(fit)
    if not fit.corrections:
        fit.first_misfit = abs(
            1 - (fit.value - fit.trial_value + noise) / real(fit.predicted + noise)
        )
    if fit.corrections and not fit.trial_value < fit.best_value:
        swap_trial(fit)
        scale(v[POINT], 1.0, v[BEST])
        fit.trial_value = fit.best_value
    elif _is_worth_correcting(fit, noise):
        scale(v[BEST], 1.0, v[POINT])
        if correct(fit):
            swap_trial(fit)
            fit.best_value, fit.corrections = fit.trial_value, fit.corrections + 1
            return TRIAL
    fall = fit.value - fit.trial_value if fit.trial_value < math.inf else -math.inf
    agreement = (fall + noise) / real(fit.predicted + noise)
    for i in each(fit.size):
        v[STEP, i] = v[POINT, i] - v[X, i]
    # The first radius is only a guess, and a poor step from it may leap into another valley.
    is_fair = agreement > (0.25 if fit.steps == 0 and fit.rejections < 3 else 1e-3)
    # A given J knows more than values within their noise do. Differences of those values do not.
    if is_fair and fall > -(noise if fit.has_jacobian else _rounding_of_sum(fit)):
        _move(fit, fall, agreement)
        return _ask_jacobian(fit)

    fit.rejections += 1
    fit.radius = fit.length * (0.3 if agreement > -10 else 0.1)
    if fit.predicted <= noise:
        return _settle(fit)
    missed = miss(fit, v[STEP]) if agreement > -math.inf else 0.0
    # What does not shrink with the step is noise, if it is slight.
    is_noise = fit.last_miss / 1.5 < missed < 1.5 * fit.last_miss and missed > 4 * fit.blur
    fit.last_miss = missed
    if is_noise and missed < 1e-2 * math.sqrt(fit.value) + 1e-5 * math.sqrt(fit.first_value):
        fit.noise = missed
        return _measure_afresh(fit)
    return _propose(fit)


def _is_worth_correcting(fit: Fit, noise: float) -> bool:
    """If the trial fell well short; or if most of its value is what it fell short by, as near a
    root, where a correction gains almost as much as a step with a new Jacobian."""
    shortfall = fit.trial_value - (fit.value - fit.predicted)
    shortfall += 4 * fit.eps * fit.value  # which the difference cannot resolve
    if not 0 < shortfall < math.inf or fit.trial_value <= fit.blur * fit.blur:
        return False
    if shortfall > 0.4 * (fit.predicted + noise):
        return fit.corrections < _CORRECTIONS
    is_fast = fit.corrections == 0 or fit.trial_value < _CHORD * fit.best_value
    return (
        is_fast and shortfall > 0.5 * fit.trial_value and fit.corrections < _CORRECTIONS + fit.size
    )


def _move(fit: Fit, fall: float, agreement: float) -> None:
    v = matrix(fit.vectors, ROWS, fit.size)
    if agreement < 0.25:
        fit.radius = 0.5 * fit.length
    elif agreement > 0.75:
        growth = math.sqrt(0.1 / (fit.first_misfit + 1e-5))
        fit.radius = max(fit.radius, fit.length * max(growth, 2.0))
    fit.slow += (abs(1 - agreement) > 0.2 or fit.rejections > 0) and fall < 0.02 * fit.value
    # Steps that keep their promise, and yet creep, are held back by the least damping alone.
    is_held_back = fit.is_deficient and fit.damping == 0 and abs(1 - agreement) < 0.25
    if is_held_back and fall > 0.3 * fit.gain and fall > 10 * _noise(fit):
        fit.slow += fit.relief >= _MOST_RELIEF and fall < 0.02 * fit.value
        fit.relief = min(10 * fit.relief, _MOST_RELIEF)
    fit.gain = fall
    if fit.is_checked and fit.length > 1e3 * fit.blur:
        share = miss(fit, v[STEP]) / real(fit.length)
        fit.mismatch = min(share, 3 * fit.mismatch) if fit.mismatch else share
        fit.is_mismatched = fit.mismatch > 0.02
    for i in each(fit.size):
        x, step = v[X, i], v[STEP, i]
        room = where(step < 0, v[LOWER, i] - x, v[UPPER, i] - x)
        v[PRESSED, i] = where(abs(step) > 0.8 * abs(room), 1.0, v[PRESSED, i])
        v[X, i] = v[POINT, i]
    keep_trial(fit)
    fit.value, fit.steps = fit.trial_value, fit.steps + 1


def _settle(fit: Fit) -> int:
    """At a point from which no step gains."""
    if not (fit.has_jacobian or fit.was_central):
        return _measure_afresh(fit)
    lacks_a_column = set_free(fit)
    find_newton(fit)
    gained = max(fit.first_value - fit.value, 0.0)
    hidden = _floor(fit) + hidden_by_noise(fit.eps, fit.value, gained, _noise(fit) + _bias(fit))
    is_sound = fit.fall <= hidden and not (lacks_a_column or _is_suspect(fit))
    fit.verdict = HIDDEN if is_sound else DOUBT
    return READY


def _measure_afresh(fit: Fit) -> int:
    """By central differences, and with the trust that a failure of forward ones took away."""
    v = matrix(fit.vectors, ROWS, fit.size)
    if fit.noise:  # which passed for curvature
        for i in each(fit.size):
            v[LENGTH, i] = 0.0
    fit.is_central, fit.idle, fit.least_fall = 1, 0, math.inf
    fit.radius = max(fit.radius, math.sqrt(fit.value))
    return _ask_jacobian(fit)


def _is_suspect(fit: Fit) -> bool:
    """A variable that has never moved may rest on a ridge, which no linear model shows."""
    v = matrix(fit.vectors, ROWS, fit.size)
    travel = math.sqrt(_extent(fit)[1])
    for i in each(fit.size):
        has_stayed = v[NORM, i] * abs(v[X, i] - v[ORIGIN, i]) <= 30 * fit.error * travel
        v[SPARE, i] = where(has_stayed, v[FREE, i], 0.0)
    is_vague = _bias(fit) > math.sqrt(fit.eps) * fit.value + _noise(fit)
    return fit.is_deficient != 0 or fit.is_mismatched != 0 or is_vague or largest(v[SPARE]) > 0


def _extent(fit: Fit) -> tuple[Any, Any]:
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        v[SPARE, i] = v[NORM, i] * v[X, i]
    size = 2 * dot(v[SPARE], v[SPARE])
    for i in each(fit.size):
        v[SPARE, i] = v[NORM, i] * (v[X, i] - v[ORIGIN, i])
    return size if size < math.inf else 0.0, 2 * dot(v[SPARE], v[SPARE])


def _floor(fit: Fit) -> float:
    """The value that the rounding of x may account for."""
    size, travel = _extent(fit)
    return hidden_by_x(fit.eps, max(fit.first_value - fit.value, 0.0), size, travel)


def _roundings(fit: Fit) -> float:
    """Of the value, within which a fall is not worth another Jacobian."""
    return 16.0 if fit.eps > 1e-9 else 1e4


def _noise(fit: Fit) -> Any:
    """Of the sum of squares."""
    return _rounding_of_sum(fit) + fit.blur * (fit.blur + 4 * math.sqrt(fit.value / fit.rows))


def _rounding_of_sum(fit: Fit) -> Any:
    return fit.eps * (4 + math.sqrt(min(fit.rows, 1e4))) * fit.value


def _bias(fit: Fit) -> Any:
    """The fall that J's error may promise at a minimum, or hide elsewhere."""
    share = fit.error if fit.is_deficient else fit.error * fit.error * fit.leverage
    return share * fit.value / math.sqrt(fit.rows)
