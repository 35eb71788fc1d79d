"""A fit beside its data, with Matplotlib."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thalweg.charts.figures import new_figure
from thalweg.drivers.result import Result
from thalweg.given import as_array
from thalweg.problem.variables import Variables

_POINTS, _STEP = 500, 1e-3


def plot_fit(
    result: Result,
    model: Callable[[Any, Any], Any],
    x: ArrayLike,
    y: ArrayLike,
    sigma: ArrayLike | None = None,
) -> Any:
    """The data, the curve `model(result.x, x)` with a band of one standard error, and below them
    the residuals. With `sigma`, the data have error bars, and the residuals are in their units."""
    at, seen = (np.asarray(as_array(each), float) for each in (x, y))
    if at.ndim != 1 or at.shape != seen.shape:
        raise ValueError(f"x and y must be vectors of one length, not {at.shape} and {seen.shape}")
    bars = None if sigma is None else np.broadcast_to(np.asarray(sigma, float), at.shape)
    grid = np.union1d(np.linspace(at.min(), at.max(), _POINTS), at[:: len(at) // _POINTS + 1])
    curve = np.asarray(model(result.x, grid), float)

    figure, (above, below) = new_figure(2, sharex=True, height_ratios=(3, 1), figsize=(7, 5))
    above.errorbar(at, seen, bars, fmt=".", color="0.45", elinewidth=0.6, label="data", zorder=1)
    above.plot(
        grid, curve, color="C0", label="fit" if result.success else f"no fit: {result.reason}"
    )
    if (band := _band(result, model, grid)) is not None:
        above.fill_between(
            grid,
            curve - band,
            curve + band,
            color="C0",
            alpha=0.3,
            linewidth=0,
            label="±1 standard error",
        )
    above.legend(frameon=False)
    misses = seen - np.asarray(model(result.x, at), float)
    below.axhline(0, color="C0", linewidth=1)
    below.plot(at, misses if bars is None else misses / bars, ".", color="0.45")
    below.set_ylabel("data − fit" if bars is None else "(data − fit) / σ")
    return figure


def _band(result: Result, model: Callable[[Any, Any], Any], grid: Any) -> Any:
    """Along the axes of the covariance, so that strong correlations cancel nothing."""
    if result.covariance is None or "undetermined" in result.unmeasured.values():
        return None
    variables, stderr = Variables.of(result.x), np.nan_to_num(np.sqrt(result.covariance.diagonal()))
    values, vectors = np.linalg.eigh(np.nan_to_num(result.correlation))
    axes = (stderr[:, None] * vectors * np.sqrt(np.maximum(values, 0))).T

    def curve(step: Any) -> Any:
        return np.asarray(model(variables.shaped(variables.start + step), grid), float)

    changes = [(curve(_STEP * axis) - curve(-_STEP * axis)) / (2 * _STEP) for axis in axes]
    return np.linalg.norm(changes, axis=0)
