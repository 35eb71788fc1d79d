"""The L-BFGS-B direction: fix the variables that the Cauchy point has on a bound, take the model's
minimum over the others, and project it into the box.

With `p` and Wᵀa from the Cauchy point, the free part of that minimum is

    −scale · g + W K⁻¹ (Wᵀa − scale · p),

so bounds cost no pass over the history beyond the two that every iteration makes.
"""

from thalweg.kernels.routines.portable import flags, matrix, vector, words
from thalweg.quasi_newton.frame import State
from thalweg.quasi_newton.routines.cauchy import item, walk
from thalweg.quasi_newton.routines.middle import factor, list_columns, solve

_state = State.from_address


def weigh_in_box(address: int) -> int:
    """Set `fixed` and `weights`. The oldest pairs are dropped until the matrices factor."""
    state = _state(address)
    width, order = 2 * state.memory, words(state.work)
    projections, out = vector(state.projections, width), vector(state.weights, width)
    p, landed = vector(state.work + 8 * width, width), vector(state.work + 16 * width, width)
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
    _fix(address, 1 / state.scale)
    return 0


def _fix(address: int, cut: float) -> None:
    """Fix the variables whose rates are at least `cut`, free the rest, and move their products."""
    state = _state(address)
    width, used, itemsize = 2 * state.memory, 2 * state.ranks, state.itemsize
    free, fixed = matrix(state.gram, width, width), matrix(state.fixed_gram, width, width)
    is_fixed, rates, w = flags(state.fixed), state.trial, vector(state.work + 40 * width, width)
    for i in range(state.size):
        change = (item(rates, i, itemsize) >= cut) - is_fixed[i]
        if change:
            is_fixed[i] += change
            state.fixed_count += change
            for k in range(used):
                w[k] = item(words(state.history)[k], i, itemsize)
            for k in range(used):
                weight = change * w[k]
                for j in range(used):
                    free[k, j] -= weight * w[j]
                    fixed[k, j] += weight * w[j]
