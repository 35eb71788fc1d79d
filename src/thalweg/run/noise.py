"""How noisy an objective is, from its values alone (after Moré and Wild, 2011)."""

import numpy as np

from thalweg.run.objective import Objective
from thalweg.run.variables import Vector

_POINTS = 10
_SPACING = 1e-4
_THIRD_DIFFERENCE = 3.0
"""The median size of a third difference of normal noise, in standard deviations."""


def measure_noise(objective: Objective, x: Vector, scale: Vector) -> float:
    """Third differences of closely spaced values hold little but noise. Their median ignores a
    kink, and those of a smooth function keep one sign."""
    step = scale * x.dtype.type(_SPACING)
    if box := objective.box:
        step = np.where(box.upper - x >= x - box.lower, step, -step)
        step = (box.clip(x + _POINTS * step) - x) / _POINTS
    objective.reserve(_POINTS)
    values = [objective.value(x + k * step) for k in range(_POINTS)]
    with np.errstate(all="ignore"):
        differences = np.diff(values, 3)
    if not np.isfinite(differences).all() or not differences.min() < 0 < differences.max():
        return 0.0
    return float(np.median(np.abs(differences))) / _THIRD_DIFFERENCE
