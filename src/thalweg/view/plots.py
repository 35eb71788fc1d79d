"""Plots, with Matplotlib. Each function returns its figure."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from thalweg.box import make_box
from thalweg.charts.figures import as_text, new_figure
from thalweg.drivers.minimize import minimize
from thalweg.problem.objective import Objective
from thalweg.problem.variables import Variables
from thalweg.schedules import Hyper, value_at
from thalweg.settings import POSITIVE_COUNT

_GRID, _LEVELS = 120, 14
_MOST_SCHEDULE_POINTS = 100_000


def plot_schedule(schedule: Hyper | Mapping[str, Hyper], steps: int) -> Any:
    """A schedule's curve, or those of a dict of them, from step 0 to `steps`."""
    steps = POSITIVE_COUNT("steps", steps)
    schedules = schedule if isinstance(schedule, Mapping) else {"": schedule}
    at = np.linspace(0, steps, min(steps + 1, _MOST_SCHEDULE_POINTS)).round().astype(int).tolist()
    figure, (axes,) = new_figure(1, figsize=(7, 3))
    for each in schedules.values():
        axes.plot(at, [float(value_at(each, step)) for step in at])
    axes.set(xlabel="step", ylabel="value")
    if isinstance(schedule, Mapping):
        axes.legend(axes.lines, list(map(as_text, schedules)), frameon=False)
    return figure


def plot_paths(fun: Callable[..., Any], x0: Any, methods: Any, **options: Any) -> Any:
    """The paths of methods from `x0`, over the contours of a function of two variables.

    `methods` is one, or a dict of them by name. `options` go to `minimize`; `max_steps` is 200
    unless given. The contours cover the paths, but for those that end higher than they began.
    """
    if np.shape(x0) != (2,):
        raise ValueError(f"x0 must be two numbers, and has shape {np.shape(x0)}")
    methods = methods if isinstance(methods, Mapping) else {repr(methods): methods}
    paths, framed = [], [np.array([x0], float)]
    for method in methods.values():
        points: list[Any] = []
        watch = {"max_steps": 200, **options, "callback": lambda run, to=points: to.append(run.x)}
        with np.errstate(over="ignore", invalid="ignore"):
            result = minimize(fun, x0, method, **watch)
        paths.append(np.array(points))
        framed.append(paths[-1] if result.fun <= result.history["fun"][0] else paths[-1][:3])
    low, high = np.concatenate(framed).min(0), np.concatenate(framed).max(0)
    margin = 0.15 * np.maximum(high - low, 0.3 * (high - low).max() or 1)
    xs, ys = np.linspace(low - margin, high + margin, _GRID).T

    figure, (axes,) = new_figure(1, figsize=(6.5, 5))
    heights = _heights(fun, xs, ys, options)
    # Evenly spaced levels would crowd on the walls, and leave the valley empty.
    shares = np.linspace(0.05, 0.98, _LEVELS) ** 2
    levels: Any = np.unique(np.quantile(heights.compressed(), shares)) if heights.count() else []
    if len(levels) > 1:
        axes.contour(xs, ys, heights, levels, colors="0.75", linewidths=0.7, linestyles="solid")
    lines = [axes.plot(*path.T, ".-", markersize=4, linewidth=1.2)[0] for path in paths]
    axes.plot(*framed[0].T, "o", color="black")
    axes.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]], xlabel="x[0]", ylabel="x[1]")
    axes.grid(False)
    axes.legend(lines, list(map(as_text, methods)))
    return figure


def _heights(fun: Callable[..., Any], xs: Any, ys: Any, options: Mapping[str, Any]) -> Any:
    box = make_box(options.get("bounds"), (2,), np.dtype(float))
    objective = Objective(fun, options.get("jac"), options.get("args", ()), Variables([0.0, 0.0]))

    def height(*point: float) -> float:
        x = np.array(point)
        return objective.value(x) if not box or (box.clip(x.copy()) == x).all() else np.nan

    with np.errstate(all="ignore"):
        return np.ma.masked_invalid([[height(x, y) for x in xs] for y in ys])
