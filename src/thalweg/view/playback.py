"""The page that plays runs side by side."""

from typing import Any

import numpy as np

from thalweg.charts.runs import CLOCKS, TITLES, floor_of, named, panels, thinned
from thalweg.storage.file import FilePath
from thalweg.view.page import literal, write_page


def write_playback(runs: Any, path: FilePath) -> None:
    """`runs` is a result or the path of a trace, a list of them, or a dict of them by name."""
    traces = named(runs)
    names, (floor, is_lowered), shown = panels(traces), floor_of(traces), []
    for name, (columns, method) in traces.items():
        table = {k: np.where(np.isfinite(v), v, None).tolist() for k, v in thinned(columns).items()}  # type: ignore[call-overload]
        clocks, values = {k: table[k] for k in CLOCKS}, [table.get(k) for k in names]
        rows = len(columns["step"])
        shown.append({"name": name, "method": method, "rows": rows, **clocks, "values": values})
    titles = [TITLES.get(name, name) for name in names]
    data = {"runs": shown, "titles": titles, "floor": floor, "isLowered": is_lowered}
    write_page(path, "playback", "Runs, side by side", f"const DATA = {literal(data)};")
