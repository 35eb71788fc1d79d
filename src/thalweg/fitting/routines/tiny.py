"""All that a fit does with vectors as long as its residuals. For a problem that is not tiny, a
model does each of these in its own way.

J is kept by columns. `factor` is the R of its QR factorisation, with the columns scaled to length
1, and `damped` that of the free ones above the roots of `DAMPING`. Both are kept by columns too. A
step from RᵀR errs as one from Q and R does, in all that the objective can show.
"""

import math
from typing import Any

from thalweg.fitting.frame import (
    AHEAD,
    ASKED,
    BEHIND,
    DAMPING,
    FIRST,
    FREE,
    GRADIENT,
    NORM,
    POINT,
    ROWS,
    SECOND,
    Fit,
    X,
)
from thalweg.fitting.routines.sums import long_dot
from thalweg.kernels.native.routines.portable import each, matrix, unless_remote, vector
from thalweg.probes.falls import parabola
from thalweg.quasi_newton.routines.linear import add, dot, scale


@unless_remote
def list_trial(fit: Fit) -> None:
    scale(vector(fit.points, fit.size), 1.0, matrix(fit.vectors, ROWS, fit.size)[POINT])
    fit.count = 1


@unless_remote
def trial_value(fit: Fit) -> Any:
    return long_dot(vector(fit.answers, fit.rows), vector(fit.answers, fit.rows))


@unless_remote
def keep_trial(fit: Fit) -> None:
    scale(vector(fit.residuals, fit.rows), 1.0, vector(fit.answers, fit.rows))


@unless_remote
def swap_trial(fit: Fit) -> None:
    """With the one that was put aside."""
    trial, best = vector(fit.answers, fit.rows), vector(fit.best, fit.rows)
    for j in each(fit.rows):
        trial[j], best[j] = 1.0 * best[j], 1.0 * trial[j]


@unless_remote
def list_differences(fit: Fit) -> None:
    v, points = matrix(fit.vectors, ROWS, fit.size), matrix(fit.points, 2 * fit.size, fit.size)
    fit.count = 0
    for i in range(fit.size):
        for side in range(AHEAD, BEHIND + 1):
            if v[ASKED, i] and v[side, i] != v[X, i]:
                scale(points[fit.count], 1.0, v[X])
                points[fit.count, i] = v[side, i]
                fit.count += 1


@unless_remote
def take_differences(fit: Fit) -> None:
    """Set the columns that were asked for, with their `FIRST` and `SECOND`."""
    v, r = matrix(fit.vectors, ROWS, fit.size), vector(fit.residuals, fit.rows)
    answers, k = matrix(fit.answers, 2 * fit.size, fit.rows), 0
    for i in range(fit.size):
        if not v[ASKED, i]:
            continue
        ahead, a, b = answers[k], v[AHEAD, i] - v[X, i], v[BEHIND, i] - v[X, i]
        add(ahead, -1.0, r)
        v[SECOND, i], k = 0.0, k + 1
        if b:
            behind = answers[k]
            for j in each(fit.rows):
                ahead[j], behind[j] = parabola(ahead[j], behind[j] - r[j], b / a)
            v[SECOND, i], k = math.sqrt(long_dot(behind, behind)), k + 1
        v[FIRST, i] = math.sqrt(long_dot(ahead, ahead))
        scale(matrix(fit.columns, fit.size, fit.rows)[i], 1 / a, ahead)


@unless_remote
def linearise(fit: Fit) -> None:
    """Set `NORM` and `GRADIENT` from a new Jacobian, and factor it."""
    v, columns = matrix(fit.vectors, ROWS, fit.size), matrix(fit.columns, fit.size, fit.rows)
    units = matrix(fit.answers, fit.size, fit.rows)
    for i in range(fit.size):
        v[NORM, i] = math.sqrt(long_dot(columns[i], columns[i]))
        v[GRADIENT, i] = long_dot(columns[i], vector(fit.residuals, fit.rows))
        scale(units[i], 1 / v[NORM, i] if v[NORM, i] > 0 else 0.0, columns[i])
    _triangulate(units, matrix(fit.factor, fit.size, fit.size))


@unless_remote
def factor(fit: Fit) -> None:
    """For the present `FREE` and `DAMPING`."""
    size, v = fit.size, matrix(fit.vectors, ROWS, fit.size)
    stacked, own = matrix(fit.work, size, 2 * size), matrix(fit.factor, size, size)
    for i in range(size):
        for j in each(size):
            stacked[i, :size][j], stacked[i, size:][j] = v[FREE, i] * own[i, j], 0.0
        stacked[i, size + i] = math.sqrt(v[DAMPING, i]) if v[FREE, i] else 1.0
    _triangulate(stacked, matrix(fit.damped, size, size))


@unless_remote
def solve(fit: Fit, pull: Any, out: Any) -> None:
    """out ← −(JᵀJ + damping)⁻¹ pull over the free variables, and 0 for the others."""
    size, v = fit.size, matrix(fit.vectors, ROWS, fit.size)
    damped = matrix(fit.damped, size, size)
    for i in range(size):
        out[i] = -pull[i] / v[NORM, i] if v[FREE, i] else 0.0
    _solve_lower(damped, out, 0)
    for i in range(size - 1, -1, -1):
        out[i] /= damped[i, i]
        for j in range(i):
            out[j] -= damped[i, j] * out[i]
        out[i] = out[i] / v[NORM, i] if v[FREE, i] else 0.0


@unless_remote
def leverage(fit: Fit) -> Any:
    """The trace of that inverse, for columns of length 1: about the square of J's condition."""
    size, v = fit.size, matrix(fit.vectors, ROWS, fit.size)
    unit, total = vector(fit.work, size), 0.0
    for i in range(size):
        for j in each(size):
            unit[j] = 0.0
        unit[i] = v[FREE, i]
        _solve_lower(matrix(fit.damped, size, size), unit, i)
        total += dot(unit, unit)
    return total


@unless_remote
def gram_times(fit: Fit, step: Any, out: Any) -> None:
    """out ← JᵀJ step."""
    size, norms = fit.size, matrix(fit.vectors, ROWS, fit.size)[NORM]
    own, image = matrix(fit.factor, size, size), vector(fit.work, size)
    scale(image, norms[0] * step[0], own[0])
    for i in range(1, size):
        add(image, norms[i] * step[i], own[i])
    for i in range(size):
        out[i] = norms[i] * dot(own[i], image)


@unless_remote
def pull_of_trial(fit: Fit, out: Any) -> None:
    """out ← Jᵀ times the trial's residuals."""
    for i in range(fit.size):
        out[i] = long_dot(matrix(fit.columns, fit.size, fit.rows)[i], vector(fit.answers, fit.rows))


@unless_remote
def miss(fit: Fit, step: Any) -> Any:
    """How far the trial's residuals are from those that J predicts for its step."""
    rest = matrix(fit.answers, 2, fit.rows)[1]
    scale(rest, 1.0, vector(fit.answers, fit.rows))
    add(rest, -1.0, vector(fit.residuals, fit.rows))
    for i in range(fit.size):
        add(rest, -step[i], matrix(fit.columns, fit.size, fit.rows)[i])
    return math.sqrt(long_dot(rest, rest))


def _triangulate(columns: Any, out: Any) -> None:
    """By modified Gram–Schmidt, whose R is as accurate as Householder's. It spoils `columns`."""
    for i in range(len(columns)):
        square = long_dot(columns[i], columns[i])
        out[i, i] = length = math.sqrt(square)
        for j in range(i + 1, len(columns)):
            share = long_dot(columns[i], columns[j]) / square if square > 0 else 0.0
            add(columns[j], -share, columns[i])
            out[j, i], out[i, j] = share * length, 0.0


def _solve_lower(triangle: Any, v: Any, first: int) -> None:
    """For a v that is zero before its `first`."""
    for i in range(first, len(v)):
        rest = v[i]
        for j in range(first, i):
            rest -= triangle[i, j] * v[j]
        v[i] = rest * (1 / triangle[i, i])
