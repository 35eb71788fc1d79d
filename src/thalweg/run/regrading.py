"""Second opinions on a finite-difference gradient, for a run that is about to end on it.

Each is false at once if the user gave the gradient.
"""

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.run.objective import Objective
from thalweg.run.stepper import Stepper

_POINTS = 10
_SPACING = 1e-4
_THIRD_DIFFERENCE = 3.0
"""The median size of a third difference of normal noise, in standard deviations."""


def refine(objective: Objective, at: Stepper) -> bool:
    """Change from forward to central differences, unless that has been done."""
    if not (objective.differences and objective.differences.refine()):
        return False
    _regrade(objective, at)
    return True


def widen(objective: Objective, at: Stepper, scale: Vector) -> bool:
    """Change to longer steps, if the objective is noisier than was assumed."""
    if not objective.differences:
        return False
    noise = _measure_noise(objective, at.x, scale)
    if noise <= 4 * objective.rounding(at.fun):
        return False
    objective.allow_for(2 * noise, at.fun)
    _regrade(objective, at)
    return True


def is_truncation(objective: Objective, at: Stepper, free: Vector) -> bool:
    """Whether the projected gradient `free` shrinks with the steps that give it."""
    if not objective.differences:
        return False
    objective.differences.shorten()
    finer = objective.gradient(at.x, at.fun)
    return bool(((np.abs(finer) <= np.abs(free) / 2) | (free == 0)).all())


def _regrade(objective: Objective, at: Stepper) -> None:
    jac = objective.gradient(at.x, at.fun)
    if np.isfinite(jac).all():
        at.take_gradient(jac)


def _measure_noise(objective: Objective, x: Vector, scale: Vector) -> float:
    """Third differences of closely spaced values hold little but noise (Moré and Wild, 2011).
    Their median ignores a kink, and those of a smooth function keep one sign."""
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
