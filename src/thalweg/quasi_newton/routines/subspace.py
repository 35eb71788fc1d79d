"""The L-BFGS-B direction: fix the variables that the Cauchy point has on a bound, take the model's
minimum over the others, and project it into the box.

With `p` and Wᵀa from the Cauchy point, the free part of that minimum is

    −scale · g + W K⁻¹ (Wᵀa − scale · p),

so bounds cost no pass over the history beyond the two that every iteration makes.
"""

from typing import Any

import numpy as np

from thalweg.kernels.native.routines.portable import (
    flags,
    integers,
    interpreted_as,
    matrix,
    real,
    vector,
    words,
)
from thalweg.quasi_newton.frame import State
from thalweg.quasi_newton.routines import elements
from thalweg.quasi_newton.routines.cauchy import walk
from thalweg.quasi_newton.routines.elements import item
from thalweg.quasi_newton.routines.middle import factor, list_columns, solve

__all__ = ["weigh_in_box"]

_state = State.from_address


def weigh_in_box(address: int) -> int:
    """Set `fixed` and `weights`. The oldest pairs are dropped until the matrices factor."""
    state = _state(address)
    width, order = 2 * state.memory, words(state.order)
    projections, out = vector(state.projections, width), vector(state.weights, width)
    p, landed = vector(state.p, width), vector(state.landed, width)
    for k in range(width):
        out[k] = 0.0
    while state.count:
        size = list_columns(address)
        for k in range(size):
            p[k], landed[k] = projections[order[k]], 0.0
        if factor(address, False):
            _fix(address, walk(address, size, p, landed))
            if factor(address, True):
                for k in range(size):
                    landed[k] -= state.scale * p[k]
                solve(matrix(state.factor, width, width), size, landed)
                for k in range(size):
                    out[order[k]] = landed[k]
                return 0
        state.count -= 1
    state.cauchy_time = state.scale  # with no history, the model's minimum is the Cauchy point
    _fix(address, 1 / real(state.scale))
    return 0


def _fix(address: int, cut: float) -> None:
    """Fix the variables whose rates are at least `cut`, and free the rest."""
    _change_sides(address, _list_changes(address, cut))


def _list_at_once(address: int, cut: float) -> int:
    state = _state(address)
    rates, is_fixed = elements.whole(state, state.trial), _all_flags(state)
    return elements.list_in_heap(state, (rates >= real(cut)) != is_fixed)


@interpreted_as(_list_at_once)
def _list_changes(address: int, cut: float) -> int:
    """Put the variables that change sides in `heap`, and count them."""
    state = _state(address)
    heap, is_fixed, count = integers(state.heap), flags(state.fixed), 0
    rates, itemsize = state.trial, state.itemsize
    for i in range(state.size):
        if (item(rates, i, itemsize) >= cut) != is_fixed[i]:
            heap[count] = i
            count += 1
    return count


def _change_at_once(address: int, count: int) -> None:
    state = _state(address)
    width, used, is_fixed = 2 * state.memory, 2 * state.ranks, _all_flags(state)
    free, fixed = (matrix(at, width, width)[:used, :used] for at in (state.gram, state.fixed_gram))
    for batch in elements.batches(elements.listed(state, count), used * used + 1):
        changes = 1 - 2 * is_fixed[batch]
        is_fixed[batch] += changes
        state.fixed_count += int(changes.sum())
        if used:
            w = elements.of_history(state, range(used), batch).T
            products = (changes[:, None] * w)[:, :, None] * w[:, None, :]
            for gram, terms in ((free, products), (fixed, -products)):
                gram[:] = np.subtract.reduce(np.concatenate([gram[None], terms]))


@interpreted_as(_change_at_once)
def _change_sides(address: int, count: int) -> None:
    """Move the products of the listed variables from one Gram matrix to the other."""
    state = _state(address)
    width, used, itemsize = 2 * state.memory, 2 * state.ranks, state.itemsize
    free, fixed = matrix(state.gram, width, width), matrix(state.fixed_gram, width, width)
    is_fixed, w = flags(state.fixed), vector(state.row, width)
    for place in range(count):
        i = integers(state.heap)[place]
        change = 1 - 2 * is_fixed[i]
        is_fixed[i] += change
        state.fixed_count += change
        for k in range(used):
            w[k] = item(words(state.history)[k], i, itemsize)
        for k in range(used):
            weight = change * w[k]
            for j in range(used):
                free[k, j] -= weight * w[j]
                fixed[k, j] += weight * w[j]


def _all_flags(state: State) -> Any:
    return np.frombuffer(flags(state.fixed), np.int8, state.size)
