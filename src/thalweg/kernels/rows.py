"""A row-sparse gradient as the kernels need it: with each row once, and inside its array."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from thalweg.kernels.memory import address
from thalweg.kernels.native.team import BYTES_FOR_A_THREAD, Enlist
from thalweg.kernels.native.tiers import Routines
from thalweg.kernels.records import RowSums

ROUTINES = Routines("kernels.native.routines.rows", add_up=4, block=2)


class RowAdder:
    """Adds up the repeated rows of one array's gradients, in memory that it uses again.

    The array has `length` rows of `width` numbers of `dtype`, in single or double precision. With
    `wraps`, a negative index counts from the end. Given `kept` rows, every result has those, and
    all that it has had since, with zeros where the gradient lacks them.
    """

    sources = 0
    """After a call that need not pack: zero, or where each sum lies, as in `records.Entry`."""

    def __init__(
        self,
        name: str,
        length: int,
        width: int,
        dtype: DTypeLike,
        enlist: Enlist,
        wraps: bool,
        kept: NDArray[np.int64] | None = None,
    ) -> None:
        self._name, self._enlist, self._sums = name, enlist, np.empty((0, width), dtype)
        self._rows = np.empty(0, np.int64) if kept is None else kept
        self._zeros = np.zeros(width, dtype)
        self._record = RowSums(
            length=length,
            least_index=-length if wraps else 0,
            row_bytes=width * self._sums.itemsize,
            itemsize=self._sums.real.itemsize,
            keeps_rows=kept is not None,
            distinct=len(self._rows),
        )
        self._address = ctypes.c_void_p(ctypes.addressof(self._record))
        self._make_room(0)

    def __call__(
        self, indices: NDArray[np.int64], values: NDArray[Any], packs: bool = True
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """The distinct rows in the order of their coming, and their sums, good until the next
        call. Both arrays are contiguous, and `values` has a row for each of the indices. Unless it
        `packs`, it may leave a lone term where it is."""
        record, count = self._record, indices.size
        assert values.nbytes == count * record.row_bytes
        most = record.distinct + count if record.keeps_rows else count
        if count > len(self._links) or min(most, record.length) > record.room:
            self._make_room(count)
        if compiled := ROUTINES.compiled():
            record.packs, record.threads = packs, values.nbytes // BYTES_FOR_A_THREAD
            if record.threads > 1:
                record.threads, record.share, record.board = self._enlist(record.threads)
                record.block = ROUTINES.addresses["block"]
            distinct = compiled.add_up(self._address, address(indices), address(values), count)
        else:
            distinct = self._add_up(indices.ravel(), values)
        if distinct < 0:
            raise self.outside(indices.flat[-1 - distinct])
        is_summed = record.keeps_rows or distinct < count
        self.sources = record.sources if is_summed and compiled and not packs else 0
        return self._rows[:distinct], self._sums[:distinct] if is_summed else values

    def outside(self, index: int) -> IndexError:
        rows = self._record.length
        return IndexError(f"{self._name} has the row index {index}, but there are {rows} rows")

    def _make_room(self, count: int) -> None:
        record, old = self._record, self._rows
        known = record.distinct if record.keeps_rows else 0
        record.room = room = min(2 * (known + count), record.length)
        self._rows, self._links = np.empty(room, np.int64), np.empty(2 * count, np.int64)
        self._rows[:known] = old[:known]
        self._sums = np.empty((room, self._sums.shape[1]), self._sums.dtype)
        self._sources, self._firsts = np.empty((2, room), np.int64)
        self._table, record.bits = np.empty(4 * max(room, 2 * count) + 2, np.int64), 0
        for name in ("rows", "links", "sums", "zeros", "sources", "firsts", "table"):
            setattr(record, name, address(getattr(self, f"_{name}")))

    def _add_up(self, indices: NDArray[np.int64], values: NDArray[Any]) -> int:
        """As the routine of this name, by sorting."""
        record, sums, count = self._record, self._sums, len(indices)
        known, indices = record.distinct if record.keeps_rows else 0, indices.copy()
        if (is_outside := (indices < record.least_index) | (indices >= record.length)).any():
            return -1 - int(is_outside.argmax())
        indices[indices < 0] += record.length
        every = np.concatenate([self._rows[:known], indices])
        rows, firsts, ranks = np.unique(every, return_index=True, return_inverse=True)
        order, distinct = firsts.argsort(), len(rows)
        self._rows[:distinct] = rows[order]
        slots = order.argsort()[ranks[known:]]
        record.distinct, record.bits = distinct, 0
        if record.keeps_rows or distinct < count:
            sums[:known] = 0
            sums[known:distinct] = -np.zeros((), sums.dtype)  # unlike +0, this changes no term
            places = np.add.outer(slots * sums.shape[1], np.arange(sums.shape[1]))
            with np.errstate(all="ignore"):  # `at` is many times faster on flat arrays
                np.add.at(sums.ravel(), places.ravel(), values.ravel())
        return distinct
