"""Keep the ring of pairs and their inner products, and find the direction that ignores bounds.

In a box, products are kept in two parts: `gram` over the free variables and `fixed_gram` over the
rest. `projections` are the history's products with the projected gradient.
"""

import math
from typing import Any

from thalweg.kernels.native.routines.chain import run
from thalweg.kernels.native.routines.portable import doubles, matrix, real, vector, words
from thalweg.quasi_newton.frame import BY_FIXED_S, BY_FIXED_Y, BY_G, BY_S, BY_Y, PRODUCTS, State
from thalweg.quasi_newton.recursion import is_sound, next_slot, weights

_state = State.from_address


def learn(address: int) -> int:
    """Store the last step if it is new, and take the history's products with the gradient."""
    state = _state(address)
    in_box, slot = _is_in_box(state), next_slot(state.newest, state.memory)
    if state.pending:
        state.s, state.y = words(state.history)[2 * slot], words(state.history)[2 * slot + 1]
        if slot >= state.ranks:
            state.ranks = slot + 1
        run(address, state.learn_in_box if in_box else state.learn)
    else:
        run(address, state.review_in_box if in_box else state.review)

    products = matrix(state.products, state.memory, PRODUCTS)
    projections = vector(state.projections, 2 * state.memory)
    for k in range(2 * state.ranks):
        projections[k] = _product(products, k, BY_G)
    if state.pending:
        _admit(state, 2 * slot, in_box)
    state.pending, state.has_products = 0, 1
    return 0


def _is_in_box(state: State) -> bool:
    return state.held > 0 or state.fixed_count > 0


def _product(products: Any, k: int, by: int) -> Any:
    """Of vector k of the history."""
    return products[k >> 1, 2 * by + (k & 1)]


def _admit(state: State, s: int, in_box: bool) -> None:
    """The pair whose vectors have the numbers s and s + 1."""
    width, products = 2 * state.memory, matrix(state.products, state.memory, PRODUCTS)
    curvature, change = _product(products, s, BY_Y), _product(products, s + 1, BY_Y)
    if in_box:
        curvature += _product(products, s, BY_FIXED_Y)
        change += _product(products, s + 1, BY_FIXED_Y)
    is_kept = is_sound(curvature / change) and _product(products, s, BY_S) < math.inf

    gram, fixed_gram = matrix(state.gram, width, width), matrix(state.fixed_gram, width, width)
    for which in range(2):
        new = s + which
        for k in range(2 * state.ranks):
            gram[new, k] = gram[k, new] = _product(products, k, BY_S + which) if is_kept else 0.0
            if state.fixed:
                part = _product(products, k, BY_FIXED_S + which) if in_box and is_kept else 0.0
                fixed_gram[new, k] = fixed_gram[k, new] = part
    if is_kept:
        state.newest, state.scale = s >> 1, curvature / change
        if state.count < state.memory:
            state.count += 1
    elif state.count == state.memory:  # the pair took the place of the oldest
        state.count -= 1


def aim(address: int) -> bool:
    """Learn, and find the direction. False if a bound has a say in it: the rates are then set."""
    state = _state(address)
    if not state.has_products:
        learn(address)
    state.has_products = 0
    if state.count == 0:
        state.scale = state.first_scale
    if _is_in_box(state):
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
