"""The minimum of a dense quadratic model within a box, from the inverse H of its Hessian.

This is the primal method of active sets. To hold a variable on its bound is to condition on it, as
one would a Gaussian of covariance H: the minimum moves along that variable's column of H, less what
the variables that were held before it explain. That is a Cholesky factorisation, a row at a time.
"""

from typing import Any

import numpy as np

from thalweg.box import is_held
from thalweg.kernels.native.routines.portable import interpreted_as, matrix
from thalweg.quasi_newton.frame import GRADIENT, HIGH, LOW, ROWS, STEP, Model
from thalweg.quasi_newton.routines.linear import add, combine, dot, scale

_model = Model.from_address

_NEWTON, _GOAL, _PUSH, _KINDS, _ORDER, _PIVOTS, _SHIFTS, _WEIGHTS = range(STEP + 1, ROWS)
_FREE, _BOUND, _HELD = range(3)
"""A variable is `_BOUND` from when it meets its bound until it has been conditioned on."""
_SPARE_TURNS = 12


def step_in_box(address: int) -> int:
    """From the model's `GRADIENT`, and the `LOW` and `HIGH` ends of a step: its `STEP` and `fall`.

    Returns whether any bound was near. Each turn lowers the model, so if bounds change too often it
    may stop at any.
    """
    model = _model(address)
    size = model.size
    inverse, rows = matrix(model.inverse, size, size), matrix(model.rows, ROWS, size)
    g, low, high, step = rows[GRADIENT], rows[LOW], rows[HIGH], rows[STEP]
    newton, goal, push, kinds = rows[_NEWTON], rows[_GOAL], rows[_PUSH], rows[_KINDS]
    combine(newton, g, inverse)
    scale(step, -1.0, newton)
    if _is_free(low, high, step):
        model.fall = dot(newton, g) / 2
        return 0

    for i in range(size):
        newton[i], goal[i], step[i], push[i] = step[i], step[i], 0.0, 0.0
        kinds[i] = _BOUND if is_held(0.0, g[i], low[i], high[i]) else _FREE
    columns, count = matrix(model.columns, size, size), 0
    for _ in range(size + _SPARE_TURNS):
        for i in range(size):
            if kinds[i] == _BOUND:
                _hold(inverse, rows, columns, count, i)
                count += 1
        if _meets_a_bound(rows):
            continue
        place = _most_held_back(inverse, rows, columns, count)
        if place < 0:
            break
        _release(rows, columns, count, place)
        count = place
    model.fall = -(dot(step, g) + dot(step, push)) / 2
    return 1


def _is_free_at_once(low: Any, high: Any, step: Any) -> bool:
    return not np.count_nonzero((step <= low) | (step >= high) | (low == 0) | (high == 0))


@interpreted_as(_is_free_at_once)
def _is_free(low: Any, high: Any, step: Any) -> bool:
    """Whether the step neither starts on a bound nor reaches one."""
    for i in range(len(step)):
        if step[i] <= low[i] or step[i] >= high[i] or low[i] == 0 or high[i] == 0:
            return False
    return True


def _hold(inverse: Any, rows: Any, columns: Any, count: int, i: int) -> None:
    """Move the goal to the minimum among the steps that leave variable i where it now is."""
    column, weights, pivots = columns[count], rows[_WEIGHTS], rows[_PIVOTS]
    if count:
        for earlier in range(count):
            weights[earlier] = -columns[earlier, i] / pivots[earlier]
        combine(column, weights[:count], columns)
        add(column, 1.0, inverse[i])
    else:
        scale(column, 1.0, inverse[i])
    # A variable that the model cannot move has a row of zeros.
    pivots[count] = max(column[i], 1e-15 * inverse[i, i]) if inverse[i, i] > 0 else 1.0
    shift = (rows[STEP, i] - rows[_GOAL, i]) / pivots[count]
    add(rows[_GOAL], shift, column)
    rows[_ORDER, count], rows[_SHIFTS, count], rows[_KINDS, i] = i, shift, _HELD


def _meets_a_bound(rows: Any) -> bool:
    """Take the step toward the goal, as far as the box allows."""
    step, goal, kinds, shares = rows[STEP], rows[_GOAL], rows[_KINDS], rows[_WEIGHTS]
    share = 1.0
    for i in range(len(step)):
        move, shares[i] = goal[i] - step[i], 2.0
        if kinds[i] == _FREE and move != 0:
            shares[i] = (rows[LOW if move < 0 else HIGH, i] - step[i]) / move
            share = shares[i] if shares[i] < share else share
    for i in range(len(step)):
        if shares[i] <= share:
            step[i], kinds[i] = rows[LOW if goal[i] < step[i] else HIGH, i], _BOUND
        elif kinds[i] == _FREE:
            step[i] = goal[i] if share == 1 else step[i] + share * (goal[i] - step[i])
    return share < 1


def _most_held_back(inverse: Any, rows: Any, columns: Any, count: int) -> int:
    """Find the model's gradient at the goal. Returns the place of the held variable that it pulls
    off its bound the hardest, or -1."""
    push, found, most = rows[_PUSH], -1, 0.0
    for i in range(len(push)):
        push[i] = 0.0
    for place in range(count - 1, -1, -1):
        i = int(rows[_ORDER, place])
        push[i] = rows[_SHIFTS, place] - dot(columns[place], push) / rows[_PIVOTS, place]
        gain = push[i] * inverse[i, i] * push[i]
        if gain > most and not is_held(rows[STEP, i], push[i], rows[LOW, i], rows[HIGH, i]):
            found, most = place, gain
    return found


def _release(rows: Any, columns: Any, count: int, place: int) -> None:
    """Those that were held after it must be conditioned on again."""
    for later in range(place, count):
        rows[_KINDS, int(rows[_ORDER, later])] = _BOUND if later > place else _FREE
    scale(rows[_GOAL], 1.0, rows[_NEWTON])
    for earlier in range(place):
        add(rows[_GOAL], rows[_SHIFTS, earlier], columns[earlier])
