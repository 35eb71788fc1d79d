"""Dense BFGS: learn from a step, and choose the next.

An update makes the model exact along its own step and spoils it along the earlier ones, unless the
steps are conjugate. So the last few are made conjugate to the new one, and are learned again with
it. On a quadratic the model is then exact after n steps of any length, as under exact searches.

A pair is one row: s, and then y, both divided by √(sᵀy).
"""

import math
from typing import Any

from thalweg.kernels.native.routines.portable import each, matrix, vector
from thalweg.ops import where
from thalweg.quasi_newton.frame import GRADIENT, HIGH, KEPT, LOW, ROWS, STEP, Model, State
from thalweg.quasi_newton.inverse import first_scale, growth_of, partner_of_step
from thalweg.quasi_newton.recursion import is_sound
from thalweg.quasi_newton.routines.active_set import step_in_box
from thalweg.quasi_newton.routines.elements import load, store
from thalweg.quasi_newton.routines.linear import add, dot, multiply, scale, set_diagonal, update

__all__ = ["aim", "learn", "relearn", "step_in_box"]

_state, _model = State.from_address, Model.from_address

_ASYMMETRY = 0.3
"""Between two pairs, beyond which they are not of one quadratic."""
_NEWS = 0.05
"""The share of an old pair's curvature that must be left once it is conjugate to the newer."""


def learn(address: int, model_address: int) -> int:
    """From the last step. Returns whether that had a curvature to learn."""
    state, model = _state(address), _model(model_address)
    size, state.pending = model.size, 0
    pair, before = vector(model.recent, 2 * size), matrix(model.rows, ROWS, size)[STEP]
    s, y = pair[:size], pair[size:]
    load(state, state.x, s)
    load(state, state.trial, before)
    add(s, -1.0, before)
    load(state, state.g, y)
    load(state, state.trial_g, before)
    for i in each(size):
        y[i] = (y[i] - before[i]) * state.y_scale
    if state.held:  # the model is of the variables that are free to move
        for i in each(size):
            y[i] = where(s[i] == 0, 0.0, y[i])
    curvature = dot(s, y)
    if not is_sound(curvature):
        return 0

    growth = 1.0
    if model.is_known and model.self_scaling:
        growth = growth_of(-state.step * dot(s, before), curvature)
    scale(matrix(model.pairs, KEPT, 2 * size)[model.count % KEPT], 1 / math.sqrt(curvature), pair)
    model.count += 1
    if not model.is_known:
        _begin(model, True)
    _learn_recent(model, growth)
    return 1


def relearn(model_address: int) -> int:
    """All pairs, from new widths."""
    model = _model(model_address)
    _begin(model, False)
    for k in range(model.count - 1):
        _update(model, matrix(model.pairs, KEPT, 2 * model.size)[k], 1.0)
    _learn_recent(model, 1.0)
    return 0


def aim(address: int, model_address: int) -> int:
    """Set the direction and its slope."""
    state, model = _state(address), _model(model_address)
    size, rows = model.size, matrix(model.rows, ROWS, model.size)
    g, low, high, step = rows[GRADIENT], rows[LOW], rows[HIGH], rows[STEP]
    load(state, state.g, g)
    is_limited = model.sides != 0
    if is_limited:
        sides = matrix(model.sides, 2, size)
        load(state, state.x, step)
        for i in each(size):
            low[i], high[i] = sides[0, i] - step[i], sides[1, i] - step[i]
    if not model.is_known:
        widths = vector(model.widths, size)
        for i in each(size):
            step[i] = -state.first_scale * widths[i] * (widths[i] * g[i])
    elif model.sides:
        is_limited = step_in_box(model_address) != 0
    else:
        multiply(model, g, step)
        scale(step, -1.0, step)
    if is_limited:  # a hair beyond a bound that it reaches, so that clipping lands on it
        for i in each(size):
            step[i] = where(step[i] <= low[i], low[i] * model.beyond, step[i])
            step[i] = where(step[i] >= high[i], high[i] * model.beyond, step[i])
    state.slope = dot(step, g)
    store(state, state.d, step)
    return 0


def _begin(model: Any, is_cautious: bool) -> None:
    """As a multiple of the squares of the widths, which the last pair sizes."""
    size, rows = model.size, matrix(model.rows, ROWS, model.size)
    pair = matrix(model.pairs, KEPT, 2 * size)[(model.count - 1) % KEPT]
    widths = vector(model.widths, size)
    s, y = rows[LOW], rows[HIGH]
    for i in each(size):
        s[i], y[i] = pair[:size][i] / widths[i], pair[size:][i] * widths[i]
    multiple = first_scale(dot(s, s), dot(y, y), is_cautious)
    for i in each(size):
        s[i] = widths[i] * widths[i] * multiple
    set_diagonal(model, s)
    model.is_known = 1


def _learn_recent(model: Any, growth: float) -> None:
    size, pairs = model.size, matrix(model.pairs, KEPT, 2 * model.size)
    recent, count = matrix(model.recent, model.revisits + 1, 2 * size), 1
    scale(recent[0], 1.0, pairs[(model.count - 1) % KEPT])
    for age in range(1, min(model.count - 1, model.revisits) + 1):
        old = pairs[(model.count - 1 - age) % KEPT]
        if count == size or not _make_conjugate(old, recent, count):
            break
        curvature = dot(recent[count, :size], recent[count, size:])
        if curvature > _NEWS:
            scale(recent[count], 1 / math.sqrt(curvature), recent[count])
            count += 1
    for k in range(count - 1, -1, -1):
        _update(model, recent[k], growth if k == count - 1 else 1.0)


def _make_conjugate(old: Any, recent: Any, count: int) -> bool:
    """To the first `count` recent pairs, as the next of them. False if it does not fit them."""
    size = len(old) // 2
    scale(recent[count], 1.0, old)
    for k in range(count):
        overlap = dot(old[:size], recent[k, size:])
        if not abs(overlap - dot(old[size:], recent[k, :size])) <= _ASYMMETRY:
            return False
        add(recent[count], -overlap, recent[k])
    return True


def _update(model: Any, pair: Any, growth: float) -> None:
    size = model.size
    s, y, w = pair[:size], pair[size:], matrix(model.rows, ROWS, size)[STEP]
    multiply(model, y, w)
    y_image = dot(y, w)
    for i in each(size):
        w[i] = partner_of_step(s[i], w[i], y_image, 1.0, growth)
    update(model, growth, s, w)
