"""The arrays that a sweep runs over.

Nothing here checks an address. Whoever fills a table vouches for the arrays, and keeps them alive.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels.memory import address
from thalweg.kernels.records import Entry
from thalweg.program.trace import Column

HEAD = ctypes.sizeof(Entry) // 8


class Table:
    """A row for each parameter array, with the address of each of its columns."""

    def __init__(self, columns: Sequence[Column], sizes: Sequence[int]) -> None:
        self.columns, self.sizes = tuple(columns), tuple(sizes)
        self.words = np.zeros((len(sizes), HEAD + len(columns)), np.int64)
        self.words[:, 0] = sizes
        self.cells = self.words.reshape(-1).data
        self.size = sum(sizes)
        """The elements that the next sweep will visit."""
        self._positions = {column.name: HEAD + i for i, column in enumerate(columns)}

    def cell(self, name: str, row: int = 0) -> int:
        """The position in `cells` of an address."""
        return int(row * self.words.shape[1] + self._positions[name])

    def point(self, name: str, array: NDArray[Any], row: int = 0) -> None:
        self.cells[self.cell(name, row)] = address(array)

    def addresses(self, name: str) -> NDArray[np.int64]:
        """A view of one column."""
        return self.words[:, self._positions[name]]

    def visit_all(self, row: int) -> None:
        self._visit(row, self.sizes[row])

    def visit_none(self, row: int) -> None:
        self._visit(row, -1)

    def visit_rows(
        self, row: int, indices: NDArray[np.int64], width: int, sources: int = 0
    ) -> None:
        """Visit only the runs of `width` elements at `indices`, which must be distinct. Only a
        native sweep takes `sources`; see `Entry`."""
        self._visit(row, len(indices) * width, address(indices), width, sources)

    def _visit(self, row: int, size: int, rows: int = 0, width: int = 0, sources: int = 0) -> None:
        cells, at = self.cells, row * self.words.shape[1]
        self.size += max(size, 0) - max(cells[at], 0)
        cells[at], cells[at + 1], cells[at + 2], cells[at + 3] = size, rows, width, sources
