"""A call for many problems: their blocks, the driver for each, the progress bar and the saving."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.box import Bounds
from thalweg.drivers.progress import Progress
from thalweg.drivers.result import Result
from thalweg.fitting import frame
from thalweg.fitting import pool_frame as columns
from thalweg.fitting.machine import Derivatives
from thalweg.fitting.pool_frame import ENDING, FUN, OTHER, PENDING, SCALARS
from thalweg.many import pool
from thalweg.many.functions import Function
from thalweg.many.lockstep import Member, run_side_by_side
from thalweg.many.results import Results
from thalweg.many.saving import BatchFile
from thalweg.many.task import Task
from thalweg.probes.falls import DOUBLE, SINGLE
from thalweg.record.checkpoint import as_checkpoint
from thalweg.storage import lock

_MOST_ROWS, _MOST_BYTES = 1 << 16, 1 << 25
"""Of a block."""
_ROWS_WHILE_COMPILING, _SAMPLE = 256, 16


class _OutOfTime(Exception):
    pass


class Job:
    def __init__(self, function: Function, task: Task, threads: int, progress: bool | None) -> None:
        self._function, self._task, self._threads = function, task, threads
        self._batch = batch = function.batch
        self._outline = task.outline(batch)
        self._table = np.zeros((batch.count, self._outline.width))
        self._endings: dict[tuple[str, str], int] = {}
        self._file: BatchFile | None = None
        self._progress, self._started = Progress(progress, batch.count, "problems"), perf_counter()

    def run(self, checkpoint: Any) -> Results:
        with contextlib.ExitStack() as stack:
            stack.callback(self._progress.close)
            if checkpoint is not None:
                saving = as_checkpoint(checkpoint)
                stack.enter_context(lock.writing(Path(saving.path)))
                self._resume(BatchFile(saving, self._batch, self._task.description))
                stack.callback(self._save)
            with contextlib.suppress(_OutOfTime):
                self._work()
        for places in self._blocks(lambda: _MOST_ROWS):
            self._clear(places)
            self._table[places, ENDING] = columns.NO_TIME
        batch = self._batch
        is_shared = batch.lowers.strides[0] == batch.uppers.strides[0] == 0
        rows = slice(1 if is_shared else None)
        is_fixed = np.broadcast_to(batch.lowers[rows] == batch.uppers[rows], batch.shape)
        return Results(self._table, self._outline, list(self._endings), is_fixed)

    def _work(self) -> None:
        function, fitting, width = self._function, None, 0
        rows = self._rows_a_block()

        def block_rows() -> int:
            may_switch = self._task.is_plain_fit and pool.is_coming()
            return min(rows, _ROWS_WHILE_COMPILING) if may_switch else rows

        for places in self._blocks(block_rows):
            function.load(places)
            self._clear(places)
            if not width:
                owners = np.arange(min(len(places), _SAMPLE))
                sample = function.values(self._batch.starts_at(places[owners]), owners)
                fitting, width = self._fitting(sample), sample.shape[1]
            if fitting and pool.is_ready():
                pool.run_fits(function, fitting, self._table, places, self._threads, self._tick)
            left = np.flatnonzero(self._table[places, ENDING] <= PENDING)
            if len(left):
                self._run_singly(places, left, width)

    def _run_singly(self, places: NDArray[np.intp], left: NDArray[np.intp], width: int) -> None:
        batch, jac = self._batch, self._function.jac
        self._clear(places[left])
        starts = batch.starts_at(places)

        def run(member: Member, owner: int) -> None:
            row, first = self._table[place := places[owner]], member.peek(start := starts[owner])
            value = self._task.objective(first[None])[0]
            if not (np.isfinite(start).all() and math.isfinite(value)):
                row[FUN], row[columns.NFEV], row[ENDING] = value, 1, columns.NOT_FINITE
                return
            bounds = Bounds(batch.lowers[place], batch.uppers[place])
            own_jac = member.derivative if callable(jac) else jac
            self._record(row, self._task.solve(member, start, jac=own_jac, bounds=bounds))

        run_side_by_side(self._function, left.tolist(), run, width, self._tick)

    def _record(self, row: NDArray[np.float64], result: Result) -> None:
        figures = result.fun, result.grad_norm, math.nan, result.nit, result.nfev, result.njev
        parts = [figures, result.x, result.jac]
        if result.covariance is not None:
            parts.append(result.covariance.ravel())
        numbers = np.concatenate(parts)
        row[FUN : FUN + len(numbers)] = numbers
        message = result.message
        for i, name in enumerate(self._batch.names or () if result.unmeasured else ()):
            message = message.replace(f"x[{i}] is", f"{name} is")
        ending = result.reason.value, message
        row[ENDING] = self._endings.setdefault(ending, OTHER + len(self._endings))

    def _fitting(self, sample: NDArray[Any]) -> pool.Fitting | None:
        task, jac, rows = self._task, self._function.jac, sample.shape[1]
        if not (task.fit or rows == 1 + self._batch.size * (jac is True)):
            raise ValueError(
                "fun must return one number for each problem; for residuals, use least_squares_many"
            )
        if not (task.is_plain_fit and frame.is_tiny(self._batch.size, rows)):
            return None
        eps = SINGLE if 4 in (sample.itemsize, self._batch.dtype.itemsize) else DOUBLE
        derivatives = Derivatives(eps, callable(jac), jac == "3-point")
        limits = task.limits
        return pool.Fitting(rows, derivatives, task.errors, limits.max_steps, limits.max_evals)

    def _rows_a_block(self) -> int:
        entries = sum(math.prod(array.shape[1:]) for array in self._batch.data)
        return min(max(_MOST_BYTES // (8 * (entries + 8 * self._batch.size)), _SAMPLE), _MOST_ROWS)

    def _blocks(self, rows: Callable[[], int], are_done: bool = False) -> Iterator[Any]:
        """The places of the problems that are still to do, or of the others."""
        end = 0
        while (first := end) < len(self._table):
            end += rows()
            is_done = self._table[first:end, ENDING] > PENDING
            if len(places := first + np.flatnonzero(is_done == are_done)):
                yield places

    def _clear(self, places: NDArray[np.intp]) -> None:
        blank = np.full(self._outline.width, math.nan)
        blank[[ENDING, columns.NIT, columns.NFEV, columns.NJEV]] = 0
        self._table[places] = blank
        self._table[places, SCALARS : SCALARS + self._batch.size] = self._batch.starts_at(places)

    def _tick(self) -> None:
        now = perf_counter()
        if self._file and now >= self._file.due:
            self._save()
        if (elapsed := now - self._started) >= self._progress.due:
            self._progress.show(
                int(np.count_nonzero(self._table[:, ENDING] > PENDING)), "", elapsed
            )
        if elapsed >= self._task.limits.max_time:
            raise _OutOfTime

    def _save(self) -> None:
        assert self._file is not None
        self._file.save(self._table, list(self._endings))

    def _resume(self, file: BatchFile) -> None:
        """The function must still give what it gave, which shows a change of it or of the data."""
        endings = file.restore(self._table)
        self._endings = {ending: OTHER + i for i, ending in enumerate(endings)}
        function, batch = self._function, self._batch
        for places in self._blocks(lambda: min(self._rows_a_block(), 4096), are_done=True):
            function.load(places)
            rows, owners = self._table[places], np.arange(len(places))
            ends = rows[:, SCALARS : SCALARS + batch.size].astype(batch.dtype)
            with np.errstate(all="ignore"):
                first, last = (
                    self._task.objective(function.values(x, owners))
                    for x in (batch.starts_at(places), ends)
                )
            file.require_same_values(places, rows[:, FUN], last, first)
        self._file = file
