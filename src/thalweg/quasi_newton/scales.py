"""Each variable's scale, as the steps of a run reveal it.

Over steps s with changes of gradient y, the curvature along variable i is at least Σ yᵢ² / sᵀy, and
its inverse at least Σ sᵢ² / sᵀy, up to the number of steps. The width that lies between the two,
(Σ sᵢ² / sᵀy ÷ Σ yᵢ² / sᵀy)^¼, changes with the variable's units exactly as it should.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector

SPREAD = 0.5
"""Of the logarithms of new widths over old ones, above which a change pays for itself."""
SAMPLE = 1000
"""About the most variables that are looked at, where some can speak for all."""


def is_review_due(steps: int) -> bool:
    """At steps 4, 8, 16 and so on, so that a long run is seldom disturbed."""
    return steps >= 4 and steps.bit_count() == 1


def from_pairs(pairs: Iterable[tuple[Vector, Vector, float]]) -> Vector:
    """Widths, from (s, y, sᵀy); NaN for a variable that has shown none."""
    moved: Any = 0.0
    turned: Any = 0.0
    with np.errstate(all="ignore"):
        for s, y, curvature in pairs:
            unit = s.dtype.type(1 / math.sqrt(curvature))
            moved += np.square(s * unit)
            turned += np.square(y * unit)
        widths: Vector = np.atleast_1d(np.sqrt(np.sqrt(moved) / np.sqrt(turned)))
    widths[(widths == 0) | (widths == math.inf)] = math.nan
    return widths


def reviewed(pairs: Any, widths: Vector | float) -> Vector | None:
    """Better widths, if these are unlike what the pairs show. Each is s and y, over √(sᵀy)."""
    with np.errstate(all="ignore"):
        moved, turned = np.sqrt(np.einsum("kij,kij->ij", pairs, pairs))
        change = np.sqrt(moved / turned) / widths
        change[change == math.inf] = math.nan
        return widths * filled(change) if are_unlike(change) else None


def look_wrong(history: Callable[[int], Vector], gram: Any, slots: list[int]) -> bool:
    """Whether a limited memory's steps cast doubt on its widths. They are too few to give better.

    `history` gives a sample of each of its vectors, in which the s at each slot precedes its y.
    """
    pairs = [(history(k), history(k + 1), gram[k, k + 1]) for k in slots if gram[k, k + 1] > 0]
    return len(pairs) >= 4 and are_unlike(from_pairs(pairs))


def are_unlike(factors: Vector) -> bool:
    """Whether changing widths by these factors does more than change them all alike."""
    logs = np.log(factors[factors > 0])
    return len(logs) > 1 and bool(logs.std() > SPREAD)


def filled(factors: Vector) -> Vector:
    """With the geometric mean of the others in place of each NaN."""
    is_known = (factors > 0) & (factors < math.inf)
    if not is_known.all():
        factors[~is_known] = np.exp(np.log(factors[is_known]).mean()) if is_known.any() else 1
    return factors
