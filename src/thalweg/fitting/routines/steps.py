"""The step that minimises the linear model within a trust region and the box.

The damping is found as by Moré (1978). A step that falls short is corrected for what the residuals
did beyond their linear model: the geodesic acceleration of Transtrum and Sethna (2012), measured
over the step itself, so that it costs a call only when it is needed.
"""

import math
from typing import Any

from thalweg.box import is_held
from thalweg.fitting.frame import (
    CORRECTION,
    DAMPING,
    ERROR,
    FREE,
    GOAL,
    GRADIENT,
    HIGH,
    IMAGE,
    LOW,
    LOWER,
    NEWTON,
    NORM,
    POINT,
    PRESSED,
    PULL,
    ROWS,
    SCALE,
    SPARE,
    STEP,
    UPPER,
    Fit,
    X,
)
from thalweg.fitting.routines.differences import representable
from thalweg.fitting.routines.tiny import factor, gram_times, leverage, pull_of_trial, solve
from thalweg.kernels.native.routines.portable import each, matrix, real
from thalweg.ops import clip, maximum, where
from thalweg.quasi_newton.routines.linear import add, dot, largest, scale

_FIRST_REACH = 0.9
"""Of the way to a bound. Models often degenerate there, so only a second step lands on it."""
_BOX_ROUNDS = 6


def set_free(fit: Fit) -> bool:
    """Those that no bound holds, and that have a column. Returns whether any other lacks one."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        is_still = is_held(v[X, i], v[GRADIENT, i], v[LOWER, i], v[UPPER, i])
        is_blank = (v[NORM, i] == 0) | (v[ERROR, i] >= 0.5)
        v[FREE, i] = where(is_still | is_blank, 0.0, 1.0)
        v[SPARE, i] = where(is_blank & (v[LOWER, i] < v[UPPER, i]), 1.0, 0.0)
    fit.factored = -1.0
    return largest(v[SPARE]) > 0


def find_newton(fit: Fit) -> None:
    """The undamped step, the `fall` that it promises, and whether J has lost rank."""
    v = matrix(fit.vectors, ROWS, fit.size)
    fit.is_deficient = 0
    _factor(fit, 0.0)
    fit.leverage = leverage(fit)
    if not fit.leverage * fit.error * fit.error < 1e-3:
        fit.is_deficient, fit.factored = 1, -1.0
        _factor(fit, 0.0)
    solve(fit, v[GRADIENT], v[NEWTON])
    fit.fall, fit.has_newton = abs(dot(v[GRADIENT], v[NEWTON])), 1


def aim(fit: Fit) -> bool:
    """Set the `STEP`, its `POINT` and what it is `predicted` to gain. False if it goes nowhere."""
    v = matrix(fit.vectors, ROWS, fit.size)
    if fit.factored == -2:
        set_free(fit)
    _fit_to_radius(fit)
    for i in each(fit.size):
        reach = where(v[PRESSED, i] != 0, 1.0, _FIRST_REACH)
        v[LOW, i], v[HIGH, i] = reach * (v[LOWER, i] - v[X, i]), reach * (v[UPPER, i] - v[X, i])
        v[SPARE, i] = where((v[GOAL, i] < v[LOW, i]) | (v[GOAL, i] > v[HIGH, i]), 1.0, 0.0)
        v[STEP, i], v[CORRECTION, i] = v[GOAL, i], 0.0
    if largest(v[SPARE]) > 0:
        _stay_in_box(fit)
    _set_point(fit, v[STEP])
    fit.length, fit.predicted = length(fit, v[STEP]), _gain(fit, v[STEP])
    return fit.length > 0 and 0 < fit.predicted < math.inf


def correct(fit: Fit) -> bool:
    """Move the trial, if that promises to recover much of what it fell short by."""
    v = matrix(fit.vectors, ROWS, fit.size)
    pull_of_trial(fit, v[PULL])
    for i in each(fit.size):
        v[GOAL, i] = v[POINT, i] - v[X, i]
    gram_times(fit, v[GOAL], v[IMAGE])
    for i in each(fit.size):
        v[IMAGE, i] = v[PULL, i] - v[GRADIENT, i] - v[IMAGE, i]
    solve(fit, v[IMAGE], v[GOAL])
    if not length(fit, v[GOAL]) <= 0.5 * fit.length:
        return False
    for i in each(fit.size):
        v[CORRECTION, i] = v[GOAL, i] - v[CORRECTION, i]
    gram_times(fit, v[CORRECTION], v[IMAGE])
    recovered = -2 * dot(v[PULL], v[CORRECTION]) - dot(v[CORRECTION], v[IMAGE])
    if not recovered > 0.7 * min(fit.trial_value - fit.value + fit.predicted, fit.trial_value):
        return False
    scale(v[CORRECTION], 1.0, v[GOAL])
    add(v[GOAL], 1.0, v[STEP])
    _set_point(fit, v[GOAL])
    return True


def length(fit: Fit, step: Any) -> Any:
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        v[SPARE, i] = v[SCALE, i] * step[i]
    return real(math.sqrt(dot(v[SPARE], v[SPARE])))


def _factor(fit: Fit, damping: float) -> None:
    """However little is asked for, no step follows a direction that J's own error accounts for."""
    if fit.factored == damping:
        return
    v = matrix(fit.vectors, ROWS, fit.size)
    least = min(fit.error, 1e-2) * fit.error * 1e-3
    if fit.is_deficient:
        least = max(least, min(fit.error, 1e-4) / fit.relief)
    for i in each(fit.size):
        ratio = where(v[FREE, i] != 0, v[SCALE, i] / v[NORM, i], 0.0)
        v[DAMPING, i] = clip(damping * ratio * ratio, least, 1e100)
    factor(fit)
    fit.factored = damping


def _fit_to_radius(fit: Fit) -> None:
    """Set `GOAL`, by Newton's method on 1 / length as a function of the damping."""
    v, radius, damping = matrix(fit.vectors, ROWS, fit.size), real(fit.radius), real(fit.damping)
    for i in each(fit.size):
        v[SPARE, i] = where(v[FREE, i] != 0, v[GRADIENT, i] / v[SCALE, i], 0.0)
    low, high = real(0.0), math.sqrt(dot(v[SPARE], v[SPARE])) / radius
    damping = min(damping, high)
    for _ in range(10):
        if damping == 0 and not fit.has_newton:
            find_newton(fit)
        if fit.has_newton and length(fit, v[NEWTON]) <= 1.25 * radius:
            damping = real(0.0)
        _factor(fit, damping)
        if damping == 0:
            scale(v[GOAL], 1.0, v[NEWTON])
        else:
            solve(fit, v[GRADIENT], v[GOAL])
        fit.damping, found = damping, length(fit, v[GOAL])
        if found <= 1.25 * radius and (found >= 0.7 * radius or damping == 0):
            return
        low, high = (damping, high) if found > radius else (low, damping)
        for i in each(fit.size):
            v[PULL, i] = v[SCALE, i] * (v[SCALE, i] * v[GOAL, i] / found)
        solve(fit, v[PULL], v[IMAGE])
        damping += (1 - found / radius) / dot(v[PULL], v[IMAGE])
        if damping <= 0 and not fit.has_newton:
            damping = real(0.0)
        elif not low < damping < high:
            damping = real(max(math.sqrt(low) * math.sqrt(high), 1e-3 * high))
    scale(v[GOAL], min(radius / length(fit, v[GOAL]), 1.0), v[GOAL])


def _stay_in_box(fit: Fit) -> None:
    """Go toward the goal, hold the variables that meet a bound, and solve again for the rest."""
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        v[STEP, i] = 0.0
    for _ in range(_BOX_ROUNDS):
        for i in each(fit.size):
            v[PULL, i] = clip(v[GOAL, i], v[LOW, i], v[HIGH, i])
            excess = abs((v[GOAL, i] - v[STEP, i]) / (v[PULL, i] - v[STEP, i]))
            v[POINT, i] = where(v[PULL, i] != v[GOAL, i], excess, 0.0)
        most = largest(v[POINT])
        if not most > 0:
            scale(v[STEP], 1.0, v[GOAL])
            break
        for i in each(fit.size):
            partway = v[STEP, i] + (v[GOAL, i] - v[STEP, i]) / most
            v[STEP, i] = where(v[POINT, i] == most, v[PULL, i], partway)
        # With many variables, cutting each at its own bound often gains more than stopping all.
        if _gain(fit, v[PULL]) > _gain(fit, v[STEP]):
            most = real(1.0)
            scale(v[STEP], 1.0, v[PULL])
        for i in each(fit.size):
            v[FREE, i] = where(v[POINT, i] >= most, 0.0, v[FREE, i])
            v[GOAL, i] = where(v[FREE, i] != 0, 0.0, v[STEP, i])
        fit.factored = -1.0
        _factor(fit, fit.damping)
        gram_times(fit, v[GOAL], v[PULL])
        add(v[PULL], 1.0, v[GRADIENT])
        solve(fit, v[PULL], v[IMAGE])
        add(v[GOAL], 1.0, v[IMAGE])
    fit.factored = -2.0


def _set_point(fit: Fit, step: Any) -> None:
    v = matrix(fit.vectors, ROWS, fit.size)
    for i in each(fit.size):
        x, lower, upper = v[X, i], v[LOWER, i], v[UPPER, i]
        point = clip(representable(fit, x + step[i]), lower, upper)
        v[POINT, i] = where(step[i] <= lower - x, lower, where(step[i] >= upper - x, upper, point))
        step[i] = v[POINT, i] - x


def _gain(fit: Fit, step: Any) -> Any:
    v = matrix(fit.vectors, ROWS, fit.size)
    gram_times(fit, step, v[IMAGE])
    return -2 * dot(v[GRADIENT], step) - maximum(dot(step, v[IMAGE]), 0.0)
