"""Drive the line search over the passes, and return to Python only for the objective.

`copy` and `gradient` are addresses: where to write the next trial point for the objective, and the
gradient that it returned, or 0 if there is none.
"""

import math

from thalweg.kernels.native.routines.chain import block, run
from thalweg.kernels.native.routines.portable import doubles
from thalweg.quasi_newton.frame import AIM, COMBINE, EVALUATE, FAILED, MOVED, NEEDS_BOX, State
from thalweg.quasi_newton.line_search import (
    Sample,
    Search,
    Wolfe,
    accepts,
    advance,
    begin,
    ceiling,
    is_open,
    lessons,
    next_scale,
)
from thalweg.quasi_newton.routines.history import aim, learn

__all__ = ["block", "learn", "respond", "run", "start"]

_state = State.from_address


def start(address: int, direction: int, copy: int) -> int:
    """Begin a search."""
    if direction == AIM and not aim(address):
        return NEEDS_BOX
    state = _state(address)
    if direction == COMBINE:
        run(address, state.combine)
    state.copy, state.longest, state.has_products = copy, state.most_step, 0
    search = begin(
        Wolfe(state.c1, state.c2), state.value, state.slope, state.noise, min(state.most_step, 1.0)
    )
    _keep(address, search)
    return _place(address) if is_open(search) else FAILED


def respond(address: int, gradient: int, copy: int) -> int:
    """Take in `trial_value` and the gradient, and move there or place another trial."""
    state, slope = _state(address), math.nan
    state.copy = copy
    if gradient:
        state.trial_g = gradient
        run(address, state.measure)
        slope = state.trial_slope
    search, trial = _recall(address), Sample(state.step, state.trial_value, slope)
    if not accepts(search, trial.value, slope, state.longest):
        if state.trials == 0 and state.reach_chain and slope < 0:
            _find_longest(address)
        if not accepts(search, trial.value, slope, state.longest):
            return _place(address) if _refuse(address, trial.value, slope) else FAILED

    state.surplus, curvature, state.y_scale = lessons(search, trial)
    state.first_scale = next_scale(trial.step, curvature, state.first_scale)
    state.x, state.trial, state.g, state.trial_g = state.trial, state.x, state.trial_g, state.g
    state.value, state.pending = trial.value, 1
    state.held, state.grad_norm = state.trial_held, state.trial_grad_norm
    return MOVED


def _place(address: int) -> int:
    """Pass over trials that the objective could tell nothing about."""
    state = _state(address)
    while True:
        run(address, state.place)
        if 0 < state.move < math.inf:
            state.ceiling = ceiling(_recall(address))
            return EVALUATE
        if state.move == 0 and state.high_step < math.inf:
            return FAILED
        if state.trials == 0 and state.reach_chain:
            _find_longest(address)
        is_at_x = state.move == 0
        if not _refuse(address, state.value if is_at_x else math.nan, state.slope):
            return FAILED


def _refuse(address: int, value: float, slope: float) -> bool:
    """Returns whether there is another step to try."""
    state = _state(address)
    log, at = doubles(state.refused), 3 * state.trials
    log[at], log[at + 1], log[at + 2] = state.step, value, slope
    search = advance(_recall(address), value, slope, state.longest)
    _keep(address, search)
    return is_open(search)


def _find_longest(address: int) -> None:
    # This takes a pass, which the usual search of one trial is spared.
    state = _state(address)
    run(address, state.reach_chain)
    if state.reach > 0:
        state.longest = min(1 / state.reach if state.reach < 1 else 1.0, state.most_step)


def _keep(address: int, search: Search) -> None:
    state = _state(address)
    state.step, state.trials = search.step, search.trials
    state.low_step, state.low_value, state.low_slope = search.low
    state.high_step, state.high_value, state.high_slope = search.high


def _recall(address: int) -> Search:
    state = _state(address)
    low = Sample(state.low_step, state.low_value, state.low_slope)
    high = Sample(state.high_step, state.high_value, state.high_slope)
    wolfe = Wolfe(state.c1, state.c2)
    return Search(wolfe, state.value, state.slope, state.noise, state.step, state.trials, low, high)
