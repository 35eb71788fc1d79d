"""The record of a run, in bounded memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_ROWS = 10_000
COLUMNS = ("step", "fun", "grad_norm", "lr", "nfev", "time")

Row = tuple[int, float, float, float, int, float]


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
                del self.items[1::2]
                self._stride *= 2
            self.items.append(item)
            self._countdown = self._stride


class History:
    """Steps at which a callback recorded values are sampled apart, so that rare ones survive."""

    def __init__(self) -> None:
        self._plain, self._recorded = _Sample(), _Sample()
        self.add = self._plain.add

    def add_recorded(self, row: Row, values: dict[str, float]) -> None:
        self._recorded.add((row, values))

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
