"""Runs as they are drawn: named, thinned, and with a panel for each column."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thalweg.record.history import COLUMNS
from thalweg.record.trace import Columns, Trace, load

MAX_RUNS, MAX_PANELS = 24, 24
TITLES = {"fun": "loss", "lr": "rate", "grad_norm": "largest gradient"}
CLOCKS = {"step": "step", "nfev": "evaluations", "time": "seconds"}

_WHOLE_UP_TO = 5000
_EVEN_STRETCHES, _GROWING_STRETCHES = 800, 200


def named(runs: Any) -> dict[str, Trace]:
    """From a result or the path of a trace, a list of them, or a dict of them by name."""
    if not isinstance(runs, Mapping):
        items = list(runs) if isinstance(runs, list | tuple) else [runs]
        runs = dict(zip(_names(items), items, strict=True))
    if not 1 <= len(runs) <= MAX_RUNS:
        raise ValueError(f"give from 1 to {MAX_RUNS} runs, not {len(runs)}")
    return {str(name): _trace(run) for name, run in runs.items()}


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
    """The least loss, and whether a log axis would hide the progress unless that is taken off."""
    losses = np.concatenate([run.columns["fun"] for run in runs.values()])
    losses = losses[np.isfinite(losses)]
    if not losses.size:
        return 0.0, False
    least, most = float(losses.min()), float(losses.max())
    return least, least < most and (least < 0 or most < 10 * least)


def thinned(columns: Columns) -> Columns:
    """The rows at which some column is highest or lowest in its stretch, so every spike stays.

    Stretches also grow from the start, for a logarithmic axis of steps.
    """
    size = len(columns["step"])
    if size <= _WHOLE_UP_TO:
        return columns
    even, growing = np.linspace(0, size, _EVEN_STRETCHES), np.geomspace(1, size, _GROWING_STRETCHES)
    starts = np.unique(np.concatenate([even, growing]).astype(int))
    starts = starts[starts < size]
    lengths, kept = np.diff(starts, append=size), [np.array([0, size - 1])]
    for values in (column for name, column in columns.items() if name not in CLOCKS):
        for extreme in (np.fmin, np.fmax):
            hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), lengths))
            kept.append(hits[np.unique(np.searchsorted(starts, hits, "right"), True)[1]])
    rows = np.unique(np.concatenate(kept))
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
        return Trace(run.history, "")
    if not isinstance(run, str | os.PathLike):
        raise TypeError(f"a run is a result or the path of a trace, not {type(run).__name__}")
    return load(run)
