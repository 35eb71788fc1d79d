"""The generalised Cauchy point: the model's first minimum along the projected gradient's path.

At time t the variables still moving are at −t g, and the others have made the steps `a` to their
bounds. With p = Wᵀg over those still moving, the model's minimum along that piece is at

    t = (scale · gᵀg − pᵀ N⁻¹ Wᵀa) / (gᵀg − pᵀ N⁻¹ p).

Few bounds are met before it, so only the nearer ones are ever put in order.
"""

import math
from typing import Any

import numpy as np

from thalweg.kernels.native.routines.portable import (
    integers,
    interpreted_as,
    matrix,
    real,
    vector,
    words,
)
from thalweg.ops import Real, where
from thalweg.quasi_newton.frame import State
from thalweg.quasi_newton.routines import elements
from thalweg.quasi_newton.routines.elements import item, subtracted_in_turn
from thalweg.quasi_newton.routines.middle import solve_lower

_state = State.from_address
_EPS = 2.0**-52
_FEW = 16
"""Bounds that Python passes sooner one by one than NumPy does together."""

Progress = tuple[float, float, float]
"""gᵀg over the variables still moving, the time of the last bound met, and its variable's rate."""


def walk(address: int, size: int, p: Any, landed: Any) -> float:
    """Bring `p` and `landed`, which is Wᵀa, to the Cauchy point. N must be factored.

    Returns the least rate among the variables that end on a bound. `trial` holds the rates.
    """
    state = _state(address)
    width = 2 * state.memory
    # The same vectors times U⁻¹.
    p_hat, landed_hat = vector(state.p_hat, size), vector(state.landed_hat, size)
    for k in range(size):
        p_hat[k], landed_hat[k] = p[k], 0.0
    solve_lower(matrix(state.factor, width, width), size, p_hat)

    progress: Progress = real(state.free_square), 0.0, math.inf
    goes_on, listed_above = True, math.inf
    while True:
        best, count = _least_time(address, p_hat, landed_hat, progress[0], progress[1]), 0
        if goes_on and best * listed_above > 1 and best * state.fastest >= 1:
            count = _list_between(address, 0.5 / best, listed_above)
            listed_above = 0.5 / best
        if count == 0:
            state.cauchy_time = best
            return progress[2]
        progress, goes_on = _pass_bounds(address, count, p, landed, p_hat, landed_hat, progress)


def _least_time(address: int, p_hat: Any, landed_hat: Any, square: Real, time: Real) -> Real:
    """Of the model's minimum along the piece that starts at `time`, were there no more bounds."""
    state = _state(address)
    factors = matrix(state.factor, 2 * state.memory, 2 * state.memory)
    fall, bend = state.scale * square, square
    for k in range(len(p_hat)):
        weighted = p_hat[k] / factors[k, k]
        fall, bend = fall - weighted * landed_hat[k], bend - weighted * p_hat[k]
    bend = where(bend < _EPS * state.free_square, _EPS * state.free_square, bend)
    return where((square > 0) & (fall > time * bend), fall / bend, time)


def _is_met(rate: Real, least_time: Real, last_rate: Real) -> Real:
    return (rate * least_time >= 1) | (rate == last_rate)


def _list_at_once(address: int, least: float, below: float) -> int:
    state = _state(address)
    rates = elements.whole(state, state.trial)
    return elements.list_in_heap(state, (rates >= real(least)) & (rates < real(below)))


@interpreted_as(_list_at_once)
def _list_between(address: int, least: float, below: float) -> int:
    """Put the variables whose rates are in [least, below) in `heap`, and count them."""
    state = _state(address)
    heap, rates, itemsize, count = integers(state.heap), state.trial, state.itemsize, 0
    for i in range(state.size):
        rate = item(rates, i, itemsize)
        heap[count] = i
        count += (rate >= least) & (rate < below)  # no branch to mispredict
    return count


def _pass_at_once(address: int, count: int, *rest: Any) -> tuple[Progress, bool]:
    """Work out every piece of a batch, and keep those up to the first bound that is not met."""
    if count < _FEW:
        return _pass_bounds.__wrapped__(address, count, *rest)  # type: ignore[attr-defined]
    state, (*sums, (square, time, cut)) = _state(address), rest
    size, width = len(sums[2]), 2 * state.memory
    all_rates, variables = elements.whole(state, state.trial), elements.listed(state, count)
    variables = variables[np.argsort(-all_rates[variables], stable=True)]
    for batch in elements.batches(variables, 4 * size):
        rates, g = np.array([all_rates[batch], elements.whole(state, state.g)[batch]], float)
        times, cuts = np.r_[time, 1 / rates], np.r_[cut, rates]
        g = g * elements.whole(state, state.width)[batch] if state.width else g
        w = elements.of_history(state, words(state.order)[:size], batch)
        solve_lower(matrix(state.factor, width, width), size, w_hat := w.copy())
        terms = g * w, times[1:] * g * w, g * w_hat, times[1:] * g * w_hat
        paths = [subtracted_in_turn(s[:size], t) for s, t in zip(sums, terms, strict=True)]
        squares = subtracted_in_turn(square, g * g)
        least_times = _least_time(address, paths[2], paths[3], squares, times)
        met = np.r_[_is_met(rates, least_times[:-1], cuts[:-1]), False].argmin()
        for total, path in zip(sums, paths, strict=True):
            total[:size] = path[:, met]
        square, time, cut = squares[met], times[met], cuts[met]
        if met < len(batch):
            return (square, time, cut), False
    return (square, time, cut), True


@interpreted_as(_pass_at_once)
def _pass_bounds(
    address: int, count: int, p: Any, landed: Any, p_hat: Any, landed_hat: Any, progress: Progress
) -> tuple[Progress, bool]:
    """Meet the bounds of the listed variables, the fastest first. False if the walk ends first."""
    state, size = _state(address), len(p_hat)
    width, itemsize, heap = 2 * state.memory, state.itemsize, integers(state.heap)
    factors, order = matrix(state.factor, width, width), words(state.order)
    w = vector(state.row, size)  # one row of W
    square, time, cut = progress
    for place in range(count // 2 - 1, -1, -1):
        _sift(address, heap[place], place, count)
    for left in range(count - 1, -1, -1):
        i = heap[0]
        rate, g = real(item(state.trial, i, itemsize)), item(state.g, i, itemsize)
        g = g * item(state.width, i, itemsize) if state.width else g
        if not _is_met(rate, _least_time(address, p_hat, landed_hat, square, time), cut):
            return (square, time, cut), False
        _sift(address, heap[left], 0, left)
        square, time, cut = square - g * g, 1 / rate, rate
        for k in range(size):
            w[k] = item(words(state.history)[order[k]], i, itemsize)
            p[k] -= g * w[k]
            landed[k] -= time * g * w[k]
        solve_lower(factors, size, w)
        for k in range(size):
            p_hat[k] -= g * w[k]
            landed_hat[k] -= time * g * w[k]
    return (square, time, cut), True


def _sift(address: int, i: int, place: int, count: int) -> None:
    """Put variable i at `place` in the heap, or as far below it as it belongs."""
    state = _state(address)
    heap, rates, itemsize = integers(state.heap), state.trial, state.itemsize
    while 2 * place + 1 < count:
        left = 2 * place + 1
        right = left + (left + 1 < count)
        child = left + _is_sooner(rates, heap[right], heap[left], itemsize)
        if not _is_sooner(rates, heap[child], i, itemsize):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = i


def _is_sooner(rates: int, i: int, j: int, itemsize: int) -> bool:
    """Ties go by number, as in a stable sort."""
    first, second = item(rates, i, itemsize), item(rates, j, itemsize)
    return (first > second) | ((first == second) & (i < j))
