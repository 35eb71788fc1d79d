"""The generalised Cauchy point: the model's first minimum along the projected gradient's path.

At time t the variables still moving are at −t g, and the others have made the steps `a` to their
bounds. With p = Wᵀg over those still moving, the model's minimum along that piece is at

    t = (scale · gᵀg − pᵀ N⁻¹ Wᵀa) / (gᵀg − pᵀ N⁻¹ p).

Few bounds are met before it, so only the nearer ones are ever put in order.
"""

import math
from typing import Any

from thalweg.kernels.routines.portable import doubles, integers, matrix, singles, vector, words
from thalweg.quasi_newton.frame import State
from thalweg.quasi_newton.routines.middle import solve_lower

_state = State.from_address
_EPS = 2.0**-52


def item(address: int, i: int, itemsize: int) -> float:
    return doubles(address)[i] if itemsize == 8 else singles(address)[i]


def walk(address: int, size: int, p: Any, landed: Any) -> float:
    """Bring `p` and `landed`, which is Wᵀa, to the Cauchy point. N must be factored.

    Returns the least rate among the variables that end on a bound. `trial` holds the rates.
    """
    state = _state(address)
    width, itemsize, rates, heap = 2 * state.memory, state.itemsize, state.trial, state.heap
    factors, order = matrix(state.factor, width, width), words(state.work)
    # The same vectors times U⁻¹, and one row of W.
    p_hat, landed_hat = vector(state.work + 24 * width, size), vector(state.work + 32 * width, size)
    w = vector(state.work + 40 * width, size)
    for k in range(size):
        p_hat[k], landed_hat[k] = p[k], 0.0
    solve_lower(factors, size, p_hat)

    square, time, cut = state.free_square, 0.0, math.inf
    queued, queued_above = 0, math.inf
    while True:
        fall, bend = state.scale * square, square
        for k in range(size):
            weighted = p_hat[k] / factors[k, k]
            fall -= weighted * landed_hat[k]
            bend -= weighted * p_hat[k]
        if bend < _EPS * state.free_square:
            bend = _EPS * state.free_square
        best = fall / bend if square > 0 and fall > time * bend else time
        if queued == 0 and best * queued_above > 1 and best * state.fastest >= 1:
            queued = _enqueue(address, 0.5 / best, queued_above)
            queued_above = 0.5 / best
        rate = item(rates, integers(heap)[0], itemsize) if queued else 0.0
        if not (rate * best >= 1 or rate == cut):
            state.cauchy_time = best
            return cut

        i = integers(heap)[0]
        queued -= 1
        _sift(address, integers(heap)[queued], 0, queued)
        cut, time, g = rate, 1 / rate, item(state.g, i, itemsize)
        square -= g * g
        for k in range(size):
            w[k] = item(words(state.history)[order[k]], i, itemsize)
            p[k] -= g * w[k]
            landed[k] -= time * g * w[k]
        solve_lower(factors, size, w)
        for k in range(size):
            p_hat[k] -= g * w[k]
            landed_hat[k] -= time * g * w[k]


def _enqueue(address: int, least: float, below: float) -> int:
    """Make a heap of the variables whose rates are in [least, below), the fastest on top."""
    state = _state(address)
    heap, rates, itemsize, count = integers(state.heap), state.trial, state.itemsize, 0
    for i in range(state.size):
        rate = item(rates, i, itemsize)
        heap[count] = i
        count += (rate >= least) & (rate < below)  # no branch to mispredict
    for place in range(count // 2 - 1, -1, -1):
        _sift(address, heap[place], place, count)
    return count


def _sift(address: int, i: int, place: int, count: int) -> None:
    """Put variable i at `place` in the heap, or as far below it as it belongs."""
    state = _state(address)
    heap, rates, itemsize = integers(state.heap), state.trial, state.itemsize
    while 2 * place + 1 < count:
        left = 2 * place + 1
        right = left + (left + 1 < count)
        child = left + (item(rates, heap[right], itemsize) > item(rates, heap[left], itemsize))
        if item(rates, heap[child], itemsize) <= item(rates, i, itemsize):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = i
