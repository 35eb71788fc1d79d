"""A sweep that NumPy runs."""

from typing import Any, NamedTuple

import numpy as np

from thalweg.kernels.native.team import get_num_threads
from thalweg.kernels.numpy.calls import Array
from thalweg.kernels.numpy.loop import UfuncLoop, view
from thalweg.kernels.table import HEAD, Table
from thalweg.loading import LOADING
from thalweg.program.trace import Program

_STRETCHES_FOR_A_THREAD = 4
_MOST_THREADS = 4  # more would only queue for the GIL


class _Stretch(NamedTuple):
    """`length` elements from `at`, of those that a row of the table visits."""

    start: list[Any]
    row: list[int]
    at: int
    length: int


class UfuncSweep:
    """A `Sweep`. Totals are folded in the order of the stretches, whichever threads ran them."""

    def __init__(self, program: Program, table: Table, settings: Array) -> None:
        self._loop, self._table, self._settings = UfuncLoop.of(program), table, settings
        self.carried = np.zeros((len(table.sizes), len(program.carried)))
        self.totals = [0.0] * len(program.sums + program.peaks)
        self._rows_of_carried = list(self.carried)
        stored = dict(program.stores)
        self._columns = [(HEAD + i, program.columns[i].dtype) for i in self._loop.columns]
        self._is_packed = [program.columns[i].packed for i in self._loop.columns]
        self._is_stored = [i in stored for i in self._loop.columns]

    def as_queued(self, limit: float) -> None:
        """Native code cannot run this."""

    @np.errstate(all="ignore")
    def run(self) -> None:
        loop, stretches = self._loop, self._prepare()
        self.totals = totals = [0.0] * len(self.totals)
        threads = self._table.size // (loop.stretch * _STRETCHES_FOR_A_THREAD)
        if threads > 1 and (threads := min(threads, get_num_threads(), _MOST_THREADS)) > 1:
            results = self._share(stretches, threads)
        else:
            results = list(map(self._run_stretch, stretches))
        for result in results if totals else ():
            loop.fold(totals, result)

    def _prepare(self) -> list[_Stretch]:
        loop, stretches = self._loop, []
        before: list[float] | None = None
        after, start = self.carried[:0], list[Any]()
        for row, carried in zip(self._table.words.tolist(), self._rows_of_carried, strict=True):
            size = row[0]
            if size < 0:
                continue
            if (numbers := carried.tolist()) != before:  # most arrays have taken the same steps
                before, after, start = (
                    numbers,
                    carried,
                    loop.start(loop.prepare(self._settings, carried)),
                )
            elif numbers:
                carried[:] = after
            for at in range(0, size, loop.stretch):
                stretches.append(_Stretch(start, row, at, min(size - at, loop.stretch)))
        return stretches

    def _share(self, stretches: list[_Stretch], threads: int) -> list[list[Any]]:
        with LOADING:
            from concurrent.futures.thread import ThreadPoolExecutor

        @np.errstate(all="ignore")
        def run_part(k: int) -> list[list[Any]]:
            first, end = (len(stretches) * i // threads for i in (k, k + 1))
            return list(map(self._run_stretch, stretches[first:end]))

        with ThreadPoolExecutor(threads - 1) as pool:
            others = pool.map(run_part, range(1, threads))
            return [result for part in (run_part(0), *others) for result in part]

    def _run_stretch(self, stretch: _Stretch) -> list[Any]:
        start, row, at, count = stretch
        if row[1]:
            return self._run_rows(stretch)
        columns = [view(row[cell], at + count, dtype) for cell, dtype in self._columns]
        return self._loop.run(start, [column[at:] for column in columns] if at else columns, at)

    def _run_rows(self, stretch: _Stretch) -> list[Any]:
        """Gather the elements of the rows that a sparse gradient has, and put them back after."""
        start, row, at, count = stretch
        size, indices, width, *_ = row
        which, within = np.divmod(np.arange(at, at + count), width)
        positions = view(indices, size // width, "int64")[which] * width + within
        reach = int(positions.max()) + 1
        wholes, parts = [], []
        for (cell, dtype), is_packed in zip(self._columns, self._is_packed, strict=True):
            wholes.append(whole := view(row[cell], at + count if is_packed else reach, dtype))
            parts.append(whole[at:] if is_packed else whole[positions])
        totals = self._loop.run(start, parts, positions)
        for whole, part, is_stored in zip(wholes, parts, self._is_stored, strict=True):
            if is_stored:
                whole[positions] = part
        return totals
