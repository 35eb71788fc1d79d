"""The covariance of a tiny fit, where the data determine every variable that no bound holds."""

import math

from thalweg.fitting.frame import DAMPING, ERROR, FREE, LOWER, NORM, PULL, ROWS, UPPER, Fit, X
from thalweg.fitting.routines.tiny import factor, leverage, solve
from thalweg.kernels.native.routines.portable import each, matrix
from thalweg.ops import where
from thalweg.quasi_newton.routines.linear import dot

_fit = Fit.from_address


def invert(address: int, out: int, by_scatter: int) -> int:
    """Write (JᵀJ)⁻¹, times the residuals' variance if `by_scatter`. Returns 0 if that won't do."""
    fit = _fit(address)
    v, covariance = matrix(fit.vectors, ROWS, fit.size), matrix(out, fit.size, fit.size)
    for i in each(fit.size):
        is_inside = (v[LOWER, i] < v[X, i]) & (v[X, i] < v[UPPER, i])
        v[FREE, i], v[DAMPING, i] = where(is_inside, 1.0, 0.0), 0.0
        v[PULL, i] = where((v[NORM, i] > 0) & (v[ERROR, i] < 0.5), 0.0, 1.0)
    rank, fit.factored = dot(v[FREE], v[FREE]), -2.0
    if dot(v[FREE], v[PULL]) > 0 or (by_scatter and rank >= fit.rows):
        return 0
    factor(fit)
    if not leverage(fit) * fit.error * fit.error < 1e-3:
        return 0
    for i in range(fit.size):
        for j in each(fit.size):
            v[PULL, j] = 0.0
        v[PULL, i] = -fit.value / (fit.rows - rank) if by_scatter else -1.0
        solve(fit, v[PULL], covariance[i])
        for j in range(i + 1):
            is_measured = v[FREE, i] != 0 and v[FREE, j] != 0
            covariance[i, j] = covariance[j, i] = covariance[i, j] if is_measured else math.nan
    return 1
