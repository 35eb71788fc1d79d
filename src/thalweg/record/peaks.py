"""The rows that thinning must keep, so that a spike stays as high and as narrow as it was."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Measure = Callable[[list[Any]], tuple[NDArray[Any], list[NDArray[Any]]]]
"""From items to their steps, and a column for each of their values."""

_ITEMS_AT_A_TIME = 8192
_STRETCHES = 200
"""For all columns together, so that a run which records many values keeps no more items."""


def peak_rows(columns: Iterable[NDArray[Any]], starts: NDArray[Any]) -> NDArray[Any]:
    """In each stretch, the rows of each column's highest, lowest and first infinite value, and the
    rows on either side of those. NaN is a row with no value, and is passed over."""
    kept = [np.zeros(0, int)]
    for column in columns:
        if not (known := np.flatnonzero(~np.isnan(column))).size:
            continue
        is_infinite = np.isinf(column[known])
        values = np.where(is_infinite, np.nan, column[known])
        firsts = np.unique(np.append(np.searchsorted(known, starts), 0))
        firsts = firsts[firsts < known.size]
        lengths = np.diff(firsts, append=known.size)
        extremes = (np.repeat(f.reduceat(values, firsts), lengths) for f in (np.fmin, np.fmax))
        for is_hit in (is_infinite, *(values == extreme for extreme in extremes)):
            hits = np.flatnonzero(is_hit)
            hits = hits[np.diff(np.searchsorted(firsts, hits, "right"), prepend=0) > 0]
            kept.append(known.take([hits - 1, hits, hits + 1], mode="clip").ravel())
        kept.append(known[-1:])
    return np.unique(np.concatenate(kept))


class Peaks:
    """The peaks of a run that goes on, in bounded memory. Items may come in any order, or twice."""

    __slots__ = ("_limit", "_measure", "items")

    def __init__(self, items: list[Any], measure: Measure) -> None:
        self.items, self._measure, self._limit = items, measure, _ITEMS_AT_A_TIME

    def add(self, item: Any) -> None:
        self.items.append(item)
        if len(self.items) > self._limit:
            self.items = self.sifted()
            self._limit = len(self.items) + _ITEMS_AT_A_TIME

    def sifted(self) -> list[Any]:
        if not self.items:
            return []
        steps, columns = self._measure(self.items)
        steps, order = np.unique(steps, return_index=True)
        count = max(_STRETCHES // len(columns), 1)
        starts = np.searchsorted(steps, np.linspace(0, steps[-1], count, endpoint=False))
        rows = order[peak_rows((column[order] for column in columns), starts)]
        return [self.items[row] for row in rows.tolist()]
