"""Run tiny fits natively, around a function that is vectorised or compiled."""

import ctypes
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.fitting import frame, machine, pool_frame
from thalweg.fitting.machine import POOL_ROUTINES, Derivatives
from thalweg.kernels import choice
from thalweg.kernels.memory import address
from thalweg.kernels.native import team
from thalweg.many.functions import Function

_ERRORS = {None: pool_frame.NO_ERRORS, "scatter": pool_frame.BY_SCATTER, "chi2": pool_frame.BY_CHI2}
_SLOTS_A_TASK, _SECONDS_A_LOOK = 16, 0.1


class Fitting(NamedTuple):
    """What all fits of a batch share. `rows` counts the residuals."""

    rows: int
    derivatives: Derivatives
    errors: str | None
    max_steps: float
    max_evals: float


def is_ready() -> bool:
    """Whether the routines have been compiled. If not, the compiler is set to work."""
    return bool(machine.ROUTINES.compiled() and POOL_ROUTINES.compiled())


def is_coming() -> bool:
    return not is_ready() and choice.is_native()


def run_fits(
    function: Function,
    fitting: Fitting,
    table: NDArray[np.float64],
    places: NDArray[np.intp],
    threads: int,
    tick: Callable[[], None],
) -> None:
    """Those at `places`, which the function has loaded. `tick` is called often, and may raise."""
    batch = function.batch
    sides = batch.starts_at(places), batch.lowers[places], batch.uppers[places]
    arrays = [np.ascontiguousarray(each, float) for each in sides]
    taken, own = np.zeros(1, np.int64), places.astype(np.int64)
    shared = dict(zip(("starts", "lowers", "uppers"), map(address, arrays), strict=True))
    shared |= {"next": address(taken), "places": address(own), "problems": len(places)}
    shared |= {"table": address(table), "width": table.shape[1]}
    if getattr(function, "is_all_compiled", False):
        pools = [_Pool(function, fitting, 1, shared) for _ in range(min(threads, len(places)))]
        return _drive_compiled(function, pools, tick)
    # A fit asks for a trial and for a Jacobian in turn.
    entries = fitting.rows * (1 + batch.size) // 2
    slots = min(max(function.entries_a_round // entries, _SLOTS_A_TASK), len(places))
    if threads == 1 or len(places) < 4 * slots:
        pool = _Pool(function, fitting, slots, shared, threads)
        while pool.turn():
            pool.answer()
            tick()
    else:
        _drive_in_turn([_Pool(function, fitting, slots, shared, threads - 1) for _ in "ab"], tick)


class _Pool:
    def __init__(
        self,
        function: Function,
        fitting: Fitting,
        slots: int,
        shared: dict[str, int],
        threads: int = 1,
    ) -> None:
        size, rows, derivatives = function.batch.size, fitting.rows, fitting.derivatives
        self._function, self._rows = function, rows
        self._record = pool = pool_frame.Pool(size=size, rows=rows, slot_count=slots, **shared)
        self.address = ctypes.addressof(pool)
        pool.eps, pool.has_jacobian, pool.is_central = derivatives[:3]
        pool.is_single, pool.errors = function.batch.dtype.itemsize == 4, _ERRORS[fitting.errors]
        pool.max_steps, pool.max_evals = fitting.max_steps, fitting.max_evals
        for name, routine in machine.ROUTINES.addresses.items():
            setattr(pool, name, routine)
        pool.serve, pool.slots_a_task = POOL_ROUTINES.addresses["serve"], _SLOTS_A_TASK
        if (wanted := min(threads, slots // _SLOTS_A_TASK)) > 1:
            pool.threads, pool.share, pool.board = team.enlist(wanted)
        pool.slot_bytes = pool_frame.SLOT_HEAD + 8 * frame.words_for(size, rows)
        self._arrays = {
            "slots": np.zeros(slots * pool.slot_bytes // 8),
            "points": np.empty((2 * size * slots, size)),
            "owners": np.empty(2 * size * slots, np.int64),
            "jacobian_points": np.empty((slots, size)),
            "jacobian_owners": np.empty(slots, np.int64),
            "answers": np.empty((2 * size * slots, rows)),
            "jacobians": np.empty((slots * derivatives.are_given, rows * size)),
        }
        for name, array in self._arrays.items():
            setattr(pool, name, address(array))

    def turn(self) -> int:
        return POOL_ROUTINES.compiled().turn(self.address)  # type: ignore[no-any-return, union-attr]

    def answer(self) -> None:
        pool, function = self._record, self._function
        self._fill("answers", function.values, "points", "owners", pool.count)
        derivatives = function.derivatives, "jacobian_points", "jacobian_owners"
        self._fill("jacobians", *derivatives, pool.jacobian_count)

    def _fill(self, name: str, call: Any, points: str, owners: str, count: int) -> None:
        if not count:
            return
        arrays, dtype = self._arrays, self._function.batch.dtype
        found = call(arrays[points][:count].astype(dtype, copy=False), arrays[owners][:count])
        if found.shape[1] != arrays[name].shape[1]:
            raise ValueError(
                f"each Jacobian has {found.shape[1]:,} entries, and should have a row for each of "
                f"{self._rows:,} residuals"
            )
        arrays[name][:count] = found


def _drive_in_turn(pools: list[_Pool], tick: Callable[[], None]) -> None:
    """While the function answers one pool, other threads work on the other."""
    with futures.ThreadPoolExecutor(1, "thalweg") as worker:
        turns = [(pool, worker.submit(pool.turn)) for pool in pools]
        while turns:
            pool, turn = turns.pop(0)
            if turn.result():
                pool.answer()
                turns.append((pool, worker.submit(pool.turn)))
                tick()


def _drive_compiled(function: Any, pools: list[_Pool], tick: Callable[[], None]) -> None:
    turn, stop = POOL_ROUTINES.addresses["turn"], np.ones(1, np.int64)
    function.drive(pools[0].address, turn, address(stop))  # only to compile, where Ctrl-C works
    stop[0] = 0
    with futures.ThreadPoolExecutor(len(pools), "thalweg") as workers:
        try:
            runs = [workers.submit(function.drive, p.address, turn, address(stop)) for p in pools]
            while futures.wait(runs, _SECONDS_A_LOOK).not_done:
                tick()
        finally:
            stop[0] = 1
    for run in runs:
        run.result()
