"""The minimum of a dense quadratic model within a box, from the inverse of its Hessian."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.box import Box, is_held
from thalweg.kernels.memory import Vector

_TURNS = 12


def box_step(inverse: NDArray[Any], g: Vector, x: Vector, box: Box) -> tuple[Vector, float]:
    """A step that stays in the box, and the fall that the model promises for it.

    The step is −H (g − μ), where μ is the model's gradient at its end, and is zero but for the
    variables on a bound. This is the primal method of active sets: each turn lowers the model, so
    it may stop at any. If bounds change too often, the rest are met by shortening the step.
    """
    lower, upper = np.subtract(box.lower, x, dtype=float), np.subtract(box.upper, x, dtype=float)
    newton, step, pull = -(inverse @ g), np.zeros(x.size), np.array(g, float)
    is_bound = is_held(x, g, box.lower, box.upper)
    if not is_bound.any() and ((lower <= newton) & (newton <= upper)).all():
        return newton, -float(newton @ g) / 2
    for _ in range(_TURNS + x.size):
        bound = np.flatnonzero(is_bound)
        goal, push = newton, np.zeros(x.size)
        if len(bound):
            push[bound] = _solve(inverse[np.ix_(bound, bound)], step[bound] - newton[bound])
            goal = newton + inverse @ push
            goal[bound] = step[bound]
        move = goal - step
        room = np.where(move < 0, lower, upper) - step
        shares = np.where(move != 0, room / move, np.inf)
        if (share := shares.min()) < 1:
            met = shares <= share
            step, pull = step + share * move, pull + share * (push - pull)
            step[met], is_bound = np.where(move < 0, lower, upper)[met], is_bound | met
            continue
        step, pull = goal, push
        # Free the variable whose bound holds the model back the most.
        inward = is_bound & (lower < upper) & np.where(step == lower, push < 0, push > 0)
        if not inward.any():
            break
        is_bound = is_bound.copy()
        is_bound[np.argmax(inward * np.square(push) * inverse.diagonal())] = False
    return step, -float(step @ (g + pull)) / 2


def _solve(matrix: NDArray[Any], right: Vector) -> Vector:
    """A variable that the model cannot move has a row of zeros."""
    units = np.sqrt(matrix.diagonal())
    units = np.where(units > 0, units, 1.0)
    scaled = matrix / units / units[:, None]
    scaled.flat[:: len(right) + 1] = 1 + 1e-15
    try:
        return np.linalg.solve(scaled, right / units) / units
    except np.linalg.LinAlgError:
        return right / units / units
