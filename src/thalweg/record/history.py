"""The record of a run, in bounded memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.settings import POSITIVE_COUNT
from thalweg.snapshot import Snapshot

MAX_ROWS = 10_000
COLUMNS = ("step", "fun", "grad_norm", "lr", "nfev", "time")

Row = tuple[int, float, float, float, int, float]
Mark = tuple[tuple[list[Any], int, int, int], ...]


class _Sample:
    """Evenly spaced items of a sequence, from the first; at most `MAX_ROWS` of them."""

    __slots__ = ("_countdown", "_stride", "items")

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._stride = self._countdown = 1

    def add(self, item: Any) -> None:
        self._countdown -= 1
        if not self._countdown:
            if len(self.items) == MAX_ROWS:
                self.items = self.items[::2]
                self._stride *= 2
            self.items.append(item)
            self._countdown = self._stride

    def extend(self, columns: Sequence[NDArray[Any]]) -> None:
        """Add each row of a table. Only those that are kept become Python's numbers."""
        while len(columns[0]) >= self._countdown:
            room = MAX_ROWS - len(self.items)
            picked = slice(self._countdown - 1, None, self._stride)
            rows = list(zip(*(c[picked][: room or 1].tolist() for c in columns), strict=True))
            used = self._countdown + (len(rows) - 1) * self._stride
            self.items += rows[:-1]
            self._countdown, columns = 1, [column[used:] for column in columns]
            self.add(rows[-1])
        self._countdown -= len(columns[0])

    def place(self) -> tuple[list[Any], int, int, int]:
        """A list, how much of it is the sample now, and the pace. Later items leave this true."""
        return self.items, len(self.items), self._stride, self._countdown

    def go_on_from(self, items: list[Any], pace: list[int]) -> None:
        self.items = items
        self._stride, self._countdown = (POSITIVE_COUNT("the history's pace", n) for n in pace)


class History:
    """Steps at which a callback recorded values are sampled apart, so that rare ones survive."""

    def __init__(self) -> None:
        self._plain, self._recorded = _Sample(), _Sample()
        self.add, self.extend = self._plain.add, self._plain.extend

    def add_recorded(self, row: Row, values: dict[str, float]) -> None:
        self._recorded.add((row, values))

    def first_value(self, otherwise: float) -> float:
        return self._plain.items[0][1] if self._plain.items else otherwise

    def mark(self) -> Mark:
        """The present moment, at no cost."""
        return self._plain.place(), self._recorded.place()

    @staticmethod
    def snapshot(mark: Mark) -> Snapshot:
        rows, pairs = (items[:count] for items, count, *_ in mark)
        return {
            "rows": _table(rows),
            "pace": list(mark[0][2:]),
            "recorded_rows": _table([row for row, _ in pairs]),
            "recorded": [values for _, values in pairs],
            "recorded_pace": list(mark[1][2:]),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._plain.go_on_from(_rows(saved["rows"]), saved["pace"])
        pairs = zip(_rows(saved["recorded_rows"]), map(dict, saved["recorded"]), strict=True)
        self._recorded.go_on_from(list(pairs), saved["recorded_pace"])

    def columns(self, last: Row, last_values: dict[str, float]) -> dict[str, NDArray[Any]]:
        """The sample as a table that ends with the last row. A value not recorded is NaN."""
        rows, recorded = self._plain.items, self._recorded.items
        if recorded:
            rows = sorted({row[0]: row for row in (*rows, *(r for r, _ in recorded))}.values())
        rows = [*rows[: len(rows) - (rows[-1][0] == last[0])], last]
        table = {n: np.array(c) for n, c in zip(COLUMNS, zip(*rows, strict=True), strict=True)}
        by_step = {row[0]: values for row, values in (*recorded, (last, last_values))}
        for name in dict.fromkeys(name for values in by_step.values() for name in values):
            table[name] = np.array([by_step.get(row[0], {}).get(name, np.nan) for row in rows])
        return table


def _table(rows: list[Row]) -> NDArray[np.float64]:
    return np.array(rows, float).reshape(-1, len(COLUMNS))


def _rows(table: NDArray[np.float64]) -> list[Row]:
    return [(int(step), f, g, lr, int(nfev), time) for step, f, g, lr, nfev, time in table.tolist()]
