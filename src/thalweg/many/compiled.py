"""A function that Numba has compiled for one problem, and the compiled loop around it."""

from typing import Any

import numba
import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from thalweg.fitting.pool_frame import ENDING, REFERRED, Pool, Slot
from thalweg.kernels.native.routines.machine import array, ask, atomic_read, view, words
from thalweg.many.batch import Batch
from thalweg.many.functions import Function, Owners

_pool, _slot = view(Pool), view(Slot)


class CompiledFunction(Function):
    may_mix_rows = False

    def __init__(self, fun: Any, jac: Any, args: Any, batch: Batch) -> None:
        if batch.names is not None:
            raise TypeError("a function that Numba compiles takes an array as x0, not a dict")
        super().__init__(fun, jac, args, batch)
        self.is_all_compiled = not callable(jac) or numba.extending.is_jitted(jac)

    def load(self, places: NDArray[np.intp]) -> None:
        self.rows = tuple(map(np.ascontiguousarray, self.batch.rows_at(places)))

    def drive(self, pool: int, turn: int, stop: int) -> None:
        """A pool of one slot, until no problem is left or the word at `stop` is set."""
        jac, point = self.jac if callable(self.jac) else None, np.empty(0, self.batch.dtype)
        _drive(pool, turn, stop, self.fun, jac, point, self.rows, self.args)

    def _call(self, function: Any, points: Any, owners: Owners) -> Any:
        found = [
            function(point, *(rows[owner] for rows in self.rows), *self.args)
            for point, owner in zip(points, owners, strict=True)
        ]
        if self.jac is True:
            return tuple(zip(*found, strict=True))
        if len({np.shape(each) for each in found}) > 1:
            raise ValueError("the function must give as many numbers for every problem and point")
        return found


def _rows_of(data: Any, owner: int) -> Any:
    """The row of each array, in compiled code."""


@overload(_rows_of, strict=False)
def _(data: Any, owner: int) -> Any:
    if not len(data):
        return lambda data, owner: ()
    return lambda data, owner: (data[0][owner], *_rows_of(data[1:], owner))


def _reals(found: Any) -> Any:
    """What a function returned, as a flat real array, in compiled code."""


@overload(_reals, strict=False)
def _(found: Any) -> Any:
    if not isinstance(found, numba.types.Array):
        return lambda found: _reals(np.asarray(found).ravel())
    if isinstance(found.dtype, numba.types.Complex):
        return lambda found: found.ravel().astype(np.complex128).view(np.float64)
    return (lambda found: found) if found.ndim == 1 else lambda found: found.ravel()


@numba.njit(nogil=True)
def _answer(function: Any, point: Any, given: Any, rest: Any, out: Any) -> bool:
    for i in range(len(point)):
        point[i] = given[i]
    found = _reals(function(point, *rest))
    for i in range(min(len(found), len(out))):
        out[i] = found[i]
    return len(found) == len(out)


@numba.njit(nogil=True)
def _answer_all(pool: Any, fun: Any, jac: Any, point: Any, data: Any, args: Any) -> bool:
    size, rows = pool.size, pool.rows
    rest = _rows_of(data, _slot(pool.slots).problem) + args
    if jac is not None and pool.jacobian_count:
        out = array(pool.jacobians, rows * size)
        return _answer(jac, point, array(pool.jacobian_points, size), rest, out)
    points, answers = array(pool.points, pool.count, size), array(pool.answers, pool.count, rows)
    is_sound = True
    for k in range(pool.count):
        is_sound &= _answer(fun, point, points[k], rest, answers[k])
    return is_sound


@numba.njit(nogil=True)
def _try_to_answer(pool: Any, fun: Any, jac: Any, point: Any, data: Any, args: Any) -> bool:
    """Apart, since Numba misses a `try` that opens the body of a loop."""
    try:
        return _answer_all(pool, fun, jac, point, data, args)
    except Exception:
        return False


@numba.njit(nogil=True)
def _drive(
    address: int, turn: int, stop: int, fun: Any, jac: Any, like: Any, data: Any, args: Any
) -> None:
    pool = _pool(address)
    point = np.empty(pool.size, like.dtype)
    while not atomic_read(stop) and ask(turn, address):
        # After a failure, a run of its own meets the error, in Python.
        if not _try_to_answer(pool, fun, jac, point, data, args):
            slot = _slot(pool.slots)
            array(pool.table + 8 * pool.width * words(pool.places)[slot.problem], 1)[ENDING] = (
                REFERRED
            )
            slot.is_used = 0
