"""The small matrices in the middle of the compact form, and solving with them.

With W = [Y S] and θ = 1 / scale, the model's Hessian is θ (I − W N⁻¹ Wᵀ), where

    N = ⎡ −θ D   Lᵀ  ⎤
        ⎣   L   SᵀS ⎦

and D and L are the diagonal and the strict lower triangle of SᵀY, oldest pair first. Over the free
variables alone the same role falls to K = N − W_freeᵀ W_free. Both have a negative definite first
block, so they factor as U D Uᵀ, with U unit lower triangular, without pivoting.
"""

from typing import Any

from thalweg.kernels.native.routines.portable import interpreted_as, matrix, words
from thalweg.quasi_newton.frame import State

_state = State.from_address


def list_columns(address: int) -> int:
    """Number the vectors of the history in the order of W's columns, in `order`."""
    state = _state(address)
    order, count = words(state.order), state.count
    for i in range(count):
        slot = state.newest - count + 1 + i
        if slot < 0:
            slot += state.memory
        order[i], order[count + i] = 2 * slot + 1, 2 * slot
    return 2 * count


def factor(address: int, over_free: bool) -> bool:
    """Factor N, or K, into `factor`. False if rounding has spoilt the signs of the pivots."""
    state = _state(address)
    width, count, order = 2 * state.memory, state.count, words(state.order)
    free, fixed = matrix(state.gram, width, width), matrix(state.fixed_gram, width, width)
    a = matrix(state.factor, width, width)
    for i in range(2 * count):
        row = order[i]
        for j in range(i + 1):
            column = order[j]
            # K is formed from the two parts, which spares it a cancellation.
            is_in_n = j >= count or i - count > j
            entry = fixed[row, column] if is_in_n else 0.0
            if is_in_n != over_free:
                entry += free[row, column] if is_in_n else -free[row, column]
            a[i, j] = entry
        if i < count:
            a[i, i] -= (free[row, row - 1] + fixed[row, row - 1]) / state.scale

    for j in range(2 * count):
        pivot = a[j, j]
        if not (pivot < 0 if j < count else pivot > 0):
            return False
        _eliminate(a, j, 2 * count)
    return True


def _eliminate_at_once(a: Any, j: int, size: int) -> None:
    column, rest = a[j + 1 : size, j], slice(j + 1, size)
    a[j, rest] = row = column / a[j, j]
    a[rest, rest] -= column[:, None] * row  # what this leaves above the diagonal is never read


@interpreted_as(_eliminate_at_once)
def _eliminate(a: Any, j: int, size: int) -> None:
    pivot = a[j, j]
    for i in range(j + 1, size):
        a[j, i] = a[i, j] / pivot  # Uᵀ takes the upper triangle
    for i in range(j + 1, size):
        weight = a[i, j]
        for k in range(j + 1, i + 1):
            a[i, k] -= weight * a[j, k]


def solve_lower(factors: Any, size: int, v: Any) -> None:
    """v ← U⁻¹ v."""
    for j in range(size):
        for i in range(j + 1, size):
            v[i] -= factors[j, i] * v[j]


def solve(factors: Any, size: int, v: Any) -> None:
    """v ← (U D Uᵀ)⁻¹ v."""
    solve_lower(factors, size, v)
    for j in range(size - 1, -1, -1):
        total = v[j] / factors[j, j]
        for i in range(j + 1, size):
            total -= factors[j, i] * v[i]
        v[j] = total
