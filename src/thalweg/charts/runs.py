"""Runs as they are drawn: named, thinned, and with a panel for each column."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thalweg.record.history import COLUMNS
from thalweg.record.peaks import peak_rows
from thalweg.record.trace import Columns, Trace, load, stage_name

MAX_RUNS, MAX_PANELS = 24, 24
TITLES = {"fun": "loss", "lr": "rate", "grad_norm": "largest gradient"}
CLOCKS = {"step": "step", "nfev": "evaluations", "time": "seconds"}

_WHOLE_UP_TO = 5000
_EVEN_STRETCHES, _GROWING_STRETCHES = 500, 100
_LEVEL, _MOST_OF_A_RUN = 0.01, 0.75
"""A run is level with this share of its fall left, if that comes within this share of its steps."""


def named(runs: Any) -> dict[str, Trace]:
    """From a result or the path of a trace, a list of them, or a dict of them by name."""
    if not isinstance(runs, Mapping):
        items = list(runs) if isinstance(runs, list | tuple) else [runs]
        runs = dict(zip(_names(items), items, strict=True))
    if not 1 <= len(runs) <= MAX_RUNS:
        raise ValueError(f"give from 1 to {MAX_RUNS} runs, not {len(runs)}")
    return {str(name): _timed_from_its_start(_trace(run)) for name, run in runs.items()}


def panels(runs: Mapping[str, Trace]) -> list[str]:
    """The loss, the rate beneath it, the gradient, and then what was recorded."""
    recorded = (name for run in runs.values() for name in run.columns if name not in COLUMNS)
    names = list(dict.fromkeys((*TITLES, *recorded)))
    if len(names) > MAX_PANELS:
        raise ValueError(
            f"the runs have {len(names)} columns to draw, and {MAX_PANELS} is the most"
        )
    return names


def floor_of(runs: Mapping[str, Trace]) -> tuple[float, bool]:
    """The least loss, and whether to take it off: whether the best run levels out at a height that
    would hide its later progress."""
    tables = [run.columns for run in runs.values() if np.isfinite(run.columns["fun"]).any()]
    if not tables:
        return 0.0, False
    best = min(tables, key=lambda table: table["fun"][np.isfinite(table["fun"])].min())
    steps, losses = (best[name][np.isfinite(best["fun"])] for name in ("step", "fun"))
    least, first = float(losses.min()), float(losses[0])
    arrival = steps[np.argmax(losses <= least + _LEVEL * (first - least))]
    is_level = arrival - steps[0] < _MOST_OF_A_RUN * (steps[-1] - steps[0])
    return least, bool(is_level and least < first and (least < 0 or first < 10 * least))


def thinned(columns: Columns, steps: Iterable[int] = ()) -> Columns:
    """The rows at these steps, and those around each column's peaks, so that every spike stays.

    Stretches also grow from the start, for a logarithmic axis of steps.
    """
    step = columns["step"]
    if len(step) <= _WHOLE_UP_TO:
        return columns
    span = step[-1] - step[0] + 1
    even, growing = np.linspace(0, span, _EVEN_STRETCHES), np.geomspace(1, span, _GROWING_STRETCHES)
    starts = np.searchsorted(step, step[0] + np.concatenate([even, growing]))
    peaks = peak_rows((column for name, column in columns.items() if name not in CLOCKS), starts)
    rows = np.union1d(peaks, np.flatnonzero(np.isin(step, [step[0], step[-1], *steps])))
    return {name: column[rows] for name, column in columns.items()}


def _names(runs: Sequence[Any]) -> list[str]:
    for spelled in (lambda path: Path(path).stem, str):
        names = [
            spelled(run) if isinstance(run, str | os.PathLike) else f"run {i}"
            for i, run in enumerate(runs, 1)
        ]
        if len(set(names)) == len(names):
            return names
    raise ValueError("a run is given twice")


def _trace(run: Any) -> Trace:
    if isinstance(getattr(run, "history", None), dict):
        changes = {step: stage_name(stage) for stage, step in run.stage_starts.items()}
        columns = _merged(run.history, run.landmarks)
        return Trace(columns, "", changes, run.reason.value, run.message)
    if not isinstance(run, str | os.PathLike):
        raise TypeError(f"a run is a result or the path of a trace, not {type(run).__name__}")
    return load(run)


def _merged(history: Columns, landmarks: Columns) -> Columns:
    if not landmarks:
        return history
    steps = np.union1d(history["step"], landmarks["step"])
    merged = {name: np.full(len(steps), np.nan) for name in history | landmarks}
    for table in (history, landmarks):
        rows = np.searchsorted(steps, table["step"])
        for name, column in table.items():
            merged[name][rows[~np.isnan(column)]] = column[~np.isnan(column)]
    return merged | {"step": steps, "nfev": merged["nfev"].astype(int)}


def _timed_from_its_start(run: Trace) -> Trace:
    """The first run of a script also pays for imports and compiling, before its step 0."""
    seconds = np.nan_to_num(run.columns["time"])  # one of many problems has no time of its own
    return run._replace(columns=run.columns | {"time": seconds - seconds[0]})
