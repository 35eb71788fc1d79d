"""The record of a run, in bounded memory."""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.record.peaks import Measure, Peaks
from thalweg.settings import COUNT, POSITIVE_COUNT
from thalweg.snapshot import Snapshot

MAX_ROWS = 10_000
COLUMNS = ("step", "fun", "grad_norm", "lr", "nfev", "time")

Row = tuple[int, float, float, float, int, float]
Recorded = tuple[Row, dict[str, float]]
Place = tuple[list[Any], int, int, int, list[Any], int]
Mark = tuple[Place, Place, tuple[tuple[int, int], ...]]

_WITH_PEAKS = COLUMNS.index("fun"), COLUMNS.index("grad_norm")


class _Sample:
    """Evenly spaced items of a sequence, from the first; at most `MAX_ROWS` of them. Once it
    leaves items out, it keeps their peaks apart."""

    __slots__ = ("_countdown", "_measure", "_peaks", "_stride", "items")

    def __init__(self, measure: Measure) -> None:
        self.items: list[Any] = []
        self._measure = measure
        self._peaks: Peaks | None = None
        self._stride = self._countdown = 1

    def add(self, item: Any) -> None:
        if self._peaks:
            self._peaks.add(item)
        self._countdown -= 1
        if not self._countdown:
            if len(self.items) == MAX_ROWS:
                self._peaks = self._peaks or Peaks([*self.items, item], self._measure)
                self.items = self.items[::2]
                self._stride *= 2
            self.items.append(item)
            self._countdown = self._stride

    def extend(self, columns: Sequence[NDArray[Any]]) -> None:
        """Add each row of a table. Only those that are kept become Python's numbers."""
        whole = columns
        while len(columns[0]) >= self._countdown:
            room = MAX_ROWS - len(self.items)
            picked = slice(self._countdown - 1, None, self._stride)
            rows = list(zip(*(c[picked][: room or 1].tolist() for c in columns), strict=True))
            used = self._countdown + (len(rows) - 1) * self._stride
            self.items += rows[:-1]
            self._countdown, columns = 1, [column[used:] for column in columns]
            self.add(rows[-1])
        self._countdown -= len(columns[0])
        if self._peaks and len(whole[0]):
            at = np.array([[whole[i].argmin(), whole[i].argmax()] for i in _WITH_PEAKS]).ravel()
            near = np.concatenate([at - 1, at, at + 1])
            for row in zip(*(c.take(near, mode="clip").tolist() for c in whole), strict=True):
                self._peaks.add(row)

    def peaks(self) -> list[Any]:
        return self._peaks.sifted() if self._peaks else []

    def place(self) -> Place:
        """A list, how much of it is the sample now, the pace, and the same two of the peaks. Later
        items leave this true."""
        peaks = self._peaks.items if self._peaks else []
        return self.items, len(self.items), self._stride, self._countdown, peaks, len(peaks)

    def go_on_from(self, items: list[Any], pace: list[int], peaks: list[Any]) -> None:
        self.items = items
        self._stride, self._countdown = (POSITIVE_COUNT("the history's pace", n) for n in pace)
        self._peaks = Peaks(peaks or [*items], self._measure) if self._stride > 1 else None


class History:
    """Steps at which a callback recorded values are sampled apart, so that rare ones survive."""

    def __init__(self) -> None:
        self._plain, self._recorded = _Sample(_measure_rows), _Sample(_measure_recorded)
        self.add, self.extend = self._plain.add, self._plain.extend
        self.stages: tuple[tuple[int, int], ...] = ()
        """For each stage but the first, the step at which it took over, and its number."""

    def add_recorded(self, row: Row, values: dict[str, float]) -> None:
        self._recorded.add((row, values))

    def first_value(self, otherwise: float) -> float:
        return self._plain.items[0][1] if self._plain.items else otherwise

    def mark(self) -> Mark:
        """The present moment, at no cost."""
        return self._plain.place(), self._recorded.place(), self.stages

    @staticmethod
    def snapshot(mark: Mark) -> Snapshot:
        plain, recorded, stages = mark
        rows, pairs = (items[:count] for items, count, *_ in (plain, recorded))
        peaks, peak_pairs = (
            Peaks(items[:count], measure).sifted()
            for (*_, items, count), measure in (
                (plain, _measure_rows),
                (recorded, _measure_recorded),
            )
        )
        return {
            "rows": _table(rows),
            "pace": list(plain[2:4]),
            "recorded_rows": _table([row for row, _ in pairs]),
            "recorded": [values for _, values in pairs],
            "recorded_pace": list(recorded[2:4]),
            "peak_rows": _table(peaks),
            "recorded_peak_rows": _table([row for row, _ in peak_pairs]),
            "recorded_peaks": [values for _, values in peak_pairs],
            "stages": [list(stage) for stage in stages],
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        none = _table([])  # earlier releases saved neither peaks nor stages
        peaks = _rows(saved.get("peak_rows", none))
        self._plain.go_on_from(_rows(saved["rows"]), saved["pace"], peaks)
        pairs = _pairs(saved["recorded_rows"], saved["recorded"])
        peak_pairs = _pairs(saved.get("recorded_peak_rows", none), saved.get("recorded_peaks", []))
        self._recorded.go_on_from(pairs, saved["recorded_pace"], peak_pairs)
        self.stages = tuple(
            (COUNT("a stage's start", step), COUNT("stage", stage))
            for step, stage in saved.get("stages", ())
        )

    def columns(self, last: Row, last_values: dict[str, float]) -> dict[str, NDArray[Any]]:
        """The sample as a table that ends with the last row. A value not recorded is NaN."""
        rows, recorded = self._plain.items, self._recorded.items
        if recorded:
            rows = sorted({row[0]: row for row in (*rows, *(r for r, _ in recorded))}.values())
        rows = [*rows[: len(rows) - (rows[-1][0] == last[0])], last]
        return _columns(rows, [*recorded, (last, last_values)])

    def landmarks(self, last: Row, last_values: dict[str, float]) -> dict[str, NDArray[Any]]:
        """The rows that a chart needs besides `columns`: the peaks that the sample left out, and
        those with a recorded value that is not finite, which is infinite here."""
        recorded = self._recorded.peaks() + [
            (row, values)
            for row, values in (*self._recorded.items, (last, last_values))
            if not all(map(math.isfinite, values.values()))
        ]
        rows = {row[0]: row for row in (*self._plain.peaks(), *(row for row, _ in recorded))}
        if not rows:
            return {}
        marked = [(row, {n: _or_infinite(v) for n, v in each.items()}) for row, each in recorded]
        return _columns(sorted(rows.values()), marked)


def _columns(rows: list[Row], recorded: list[Recorded]) -> dict[str, NDArray[Any]]:
    table = {n: np.array(c) for n, c in zip(COLUMNS, zip(*rows, strict=True), strict=True)}
    by_step = {row[0]: values for row, values in recorded}
    for name in dict.fromkeys(name for values in by_step.values() for name in values):
        table[name] = np.array([by_step.get(row[0], {}).get(name, np.nan) for row in rows])
    return table


def _or_infinite(value: float) -> float:
    return value if math.isfinite(value) else math.inf


def _measure_rows(rows: list[Row]) -> tuple[NDArray[Any], list[NDArray[Any]]]:
    steps, *columns = (np.fromiter(map(itemgetter(i), rows), float) for i in (0, *_WITH_PEAKS))
    return steps, columns


def _measure_recorded(pairs: list[Recorded]) -> tuple[NDArray[Any], list[NDArray[Any]]]:
    recorded = [values for _, values in pairs]
    columns = [
        np.array([_or_infinite(each[name]) if name in each else np.nan for each in recorded])
        for name in set().union(*recorded)
    ]
    return np.array([row[0] for row, _ in pairs]), columns


def _pairs(table: NDArray[np.float64], recorded: list[Any]) -> list[Recorded]:
    return list(zip(_rows(table), map(dict, recorded), strict=True))


def _table(rows: list[Row]) -> NDArray[np.float64]:
    return np.array(rows, float).reshape(-1, len(COLUMNS))


def _rows(table: NDArray[np.float64]) -> list[Row]:
    return [(int(step), f, g, lr, int(nfev), time) for step, f, g, lr, nfev, time in table.tolist()]
