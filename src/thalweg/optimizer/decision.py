"""Whether a step is taken, and with how much of its gradient: on the host, on a GPU and in JAX.

A gradient's load is its largest element over the `limit`. NaN is too great a load.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from thalweg.ops import Real, where
from thalweg.optimizer.coefficients import Coefficients
from thalweg.rules.options import clip_factor, norm_unit


def limit(is_double: bool) -> float:
    """The largest gradient whose square is finite."""
    return math.sqrt(np.finfo(np.float64 if is_double else np.float32).max)


def is_bearable(load: Real, clip: Real) -> Real:
    return load * clip <= 1


def counted(total: Real, in_a_row: Real, is_taken: Real, is_skipped: Real) -> tuple[Real, Real]:
    """The skipped steps, after one more step. One that a `GradScaler` drops is neither."""
    return total + is_skipped, where(is_taken, 0, in_a_row + is_skipped)


def clip_and_admit(
    groups: Sequence[Coefficients], read: Callable[[float], Sequence[float]], least_limit: float
) -> bool:
    """Set the groups' clipping factors, and say whether the gradient may be applied.

    `read(unit)` gives the sum of the squares of unit · g and the largest element of g, over all
    that is clipped; and then each group's load.
    """
    squares, largest, *loads = read(1.0)
    if (unit := norm_unit(largest, least_limit)) != 1:
        squares = read(unit)[0]
    is_admitted = True
    for group, load in zip(groups, loads, strict=True):
        if group.clips:
            group[".clip"] = clip_factor(math.sqrt(squares), group["max_grad_norm"] * unit)
        is_admitted &= not group.checks or is_bearable(load, group[".clip"])
    return is_admitted
