"""The page that plays runs side by side."""

import math
from typing import Any

from thalweg.charts.runs import CLOCKS, TITLES, floor_of, named, panels, thinned
from thalweg.record.trace import Columns, Trace
from thalweg.storage.file import FilePath
from thalweg.view.page import literal, write_page

_SCRIPTS = "runs", "axes", "chart", "pointing", "table", "transport", "page"
_NOT_FINITE = "not finite"


def write_playback(runs: Any, path: FilePath) -> None:
    """`runs` is a result or the path of a trace, a list of them, or a dict of them by name."""
    traces = named(runs)
    names, (floor, is_lowered) = panels(traces), floor_of(traces)
    data = {
        "runs": [{"name": name, **_described(run, names)} for name, run in traces.items()],
        "titles": [TITLES.get(name, name) for name in names],
        "floor": floor,
        "isLowered": is_lowered,
    }
    write_page(path, "playback", "Runs, side by side", f"const DATA = {literal(data)};", _SCRIPTS)


def _described(run: Trace, names: list[str]) -> dict[str, Any]:
    table = thinned(run.columns, run.changes)
    return {
        "method": run.method,
        "reason": run.reason,
        "message": run.message,
        "changes": [{"step": step, "name": name} for step, name in sorted(run.changes.items())],
        "isThinned": bool(table["step"][-1] - table["step"][0] >= len(table["step"])),
        **{clock: table[clock].round(6).tolist() for clock in CLOCKS},
        "values": [_values(table, name) if name in table else None for name in names],
    }


def _values(table: Columns, name: str) -> list[float | str | None]:
    """None is a row with no value. Every row has a loss, so there NaN is the value itself."""
    for_nan = _NOT_FINITE if name == "fun" else None
    return [
        value if math.isfinite(value) else for_nan if math.isnan(value) else _NOT_FINITE
        for value in table[name].tolist()
    ]
