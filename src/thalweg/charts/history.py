"""The histories of runs, with Matplotlib."""

from typing import Any

import numpy as np

from thalweg.charts.figures import as_text, new_figure
from thalweg.charts.runs import CLOCKS, TITLES, floor_of, named, panels, thinned
from thalweg.settings import one_of


def plot_runs(runs: Any, against: str = "step") -> Any:
    """The loss, rate, largest gradient and recorded values of runs, in a panel each.

    `runs` is a result or the path of a trace, a list of them, or a dict of them by name. `against`
    is "step", "nfev" or "time".
    """
    clock, traces = one_of(*CLOCKS)("against", against), named(runs)
    names, (floor, is_lowered) = panels(traces), floor_of(traces)
    heights = [1 if name == "lr" else 2 for name in names]
    figure, column = new_figure(
        len(names), sharex=True, height_ratios=heights, figsize=(7, sum(heights) + 1)
    )
    tables = [thinned(trace.columns) for trace in traces.values()]
    for axes, name in zip(column, names, strict=True):
        shift = floor if name == "fun" and is_lowered else 0
        for i, table in enumerate(tables):
            values = table.get(name, np.full(len(table[clock]), np.nan)) - shift
            known = np.isfinite(values)
            axes.plot(
                table[clock][known], values[known], "o" if known.sum() == 1 else "-", color=f"C{i}"
            )
        shown = np.concatenate([line.get_ydata() for line in axes.lines])
        positive = shown[shown > 0]
        if (shown >= 0).all() and positive.size and positive.max() > 20 * positive.min():
            axes.set_yscale("log", nonpositive="mask")
        axes.set_ylabel("loss above the least" if shift else as_text(TITLES.get(name, name)))
    column[-1].set_xlabel(CLOCKS[clock])
    if len(traces) > 1:
        column[0].legend(column[0].lines, list(map(as_text, traces)), frameon=False)
    return figure
