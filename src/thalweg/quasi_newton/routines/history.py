"""Keep the ring of pairs and their inner products, and find the direction that ignores bounds.

In a box, products are kept in two parts: `gram` over the free variables and `fixed_gram` over the
rest. `projections` are the history's products with the projected gradient.
"""

import math

from thalweg.kernels.native.routines.chain import run
from thalweg.kernels.native.routines.portable import doubles, matrix, real, vector, words
from thalweg.quasi_newton.frame import PRODUCTS, State
from thalweg.quasi_newton.recursion import weights

_state = State.from_address


def learn(address: int) -> int:
    """Store the last step if it is new, and take the history's products with the gradient."""
    state = _state(address)
    memory, in_box = state.memory, state.held > 0 or state.fixed_count > 0
    slot = state.newest + 1 if state.newest + 1 < memory else 0
    if state.pending:
        state.s, state.y = words(state.history)[2 * slot], words(state.history)[2 * slot + 1]
        if slot >= state.ranks:
            state.ranks = slot + 1
        run(address, state.learn_in_box if in_box else state.learn)
    else:
        run(address, state.review_in_box if in_box else state.review)

    products = matrix(state.products, memory, PRODUCTS)
    projections = vector(state.projections, 2 * memory)
    for k in range(2 * state.ranks):
        projections[k] = products[k >> 1, k & 1]
    if state.pending:
        state.pending = 0
        _admit(address, slot, in_box)
    return in_box


def _admit(address: int, slot: int, in_box: bool) -> None:
    state = _state(address)
    memory, s = state.memory, 2 * slot
    products = matrix(state.products, memory, PRODUCTS)
    curvature, change = products[slot, 4], products[slot, 5]
    if in_box:
        curvature, change = curvature + products[slot, 8], change + products[slot, 9]
    scale = curvature / change
    is_sound = 0 < scale < math.inf and products[slot, 2] < math.inf

    gram = matrix(state.gram, 2 * memory, 2 * memory)
    fixed_gram = matrix(state.fixed_gram, 2 * memory, 2 * memory)
    for new in range(s, s + 2):
        for k in range(2 * state.ranks):
            column = 2 + 2 * (new & 1) + (k & 1)
            gram[new, k] = gram[k, new] = products[k >> 1, column] if is_sound else 0.0
            if state.fixed:
                part = products[k >> 1, column + 4] if in_box and is_sound else 0.0
                fixed_gram[new, k] = fixed_gram[k, new] = part
    if is_sound:
        state.newest, state.scale = slot, scale
        if state.count < memory:
            state.count += 1
    elif state.count == memory:  # the pair took the place of the oldest
        state.count -= 1


def aim(address: int) -> bool:
    """Learn, and find the direction. False if a bound has a say in it: the rates are then set."""
    in_box, state = learn(address), _state(address)
    if state.count == 0:
        state.scale = state.first_scale
    if in_box:
        return False
    width = 2 * state.memory
    # A pointer, since no array can be returned without Numba's run time.
    out, projections = doubles(state.weights), vector(state.projections, width)
    for k in range(width):
        out[k] = 0.0
    gram, scale = matrix(state.gram, width, width), real(state.scale)
    weights(gram, projections, state.newest, state.count, scale, out)
    run(address, state.combine)
    if state.clipped == 0:  # the model's own minimum is in the box
        return True
    run(address, state.rates)
    return False
