"""Each variable's scale, as the steps of a run reveal it.

Over steps s with changes of gradient y, the curvature along variable i is at least Σ yᵢ² / sᵀy, and
its inverse at least Σ sᵢ² / sᵀy, up to the number of steps. The width that lies between the two,
(Σ sᵢ² / sᵀy ÷ Σ yᵢ² / sᵀy)^¼, changes with the variable's units exactly as it should.
"""

import math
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


def from_sums(xp: Any, moved: Any, turned: Any) -> Any:
    """Widths, from Σ s² / sᵀy and Σ y² / sᵀy; NaN for a variable that has shown none."""
    widths = xp.sqrt(xp.sqrt(moved) / xp.sqrt(turned))
    return xp.where((widths == 0) | (widths == math.inf), math.nan, widths)


@np.errstate(all="ignore")
def reviewed(pairs: Any, widths: Vector | float) -> Vector | None:
    """Better widths, if these are unlike what the pairs show. Each is s and y, over √(sᵀy)."""
    change = from_sums(np, *np.add.reduce(pairs * pairs)) / widths
    return widths * filled(change) if are_unlike(change) else None


@np.errstate(all="ignore")
def look_wrong(pairs: Any, curvatures: Vector) -> bool:
    """Whether a limited memory's steps cast doubt on its widths. They are too few to give better.

    `pairs` has a sample of s and y for each, and `curvatures` its sᵀy.
    """
    sums = np.einsum("k,kij,kij->ij", 1 / curvatures, pairs, pairs)
    return are_unlike(from_sums(np, *sums))


def are_unlike(factors: Vector) -> bool:
    """Whether changing widths by these factors does more than change them all alike."""
    logs = np.log(factors[factors > 0])
    if len(logs) < 2:
        return False
    logs -= np.add.reduce(logs) / len(logs)
    return bool(logs.dot(logs) > len(logs) * SPREAD**2)


def filled(factors: Vector) -> Vector:
    """With the geometric mean of the others in place of each NaN."""
    is_known = (factors > 0) & (factors < math.inf)
    if not is_known.all():
        factors[~is_known] = np.exp(np.log(factors[is_known]).mean()) if is_known.any() else 1
    return factors
