"""Primitives for routines that can also run as plain Python, to the same bits.

`build` puts compiled twins in their place. A routine sees a record through its `from_address`.
"""

import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ENDLESS = sys.maxsize // 16
_ALL = (slice(None),)
_stand_ins = itertools.count(-1, -1)
_functions: dict[int, Callable[..., Any]] = {}

REMOTE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Objects that hold the large arrays of a record, by what it has as its `remote`."""


def _pointer(kind: Any) -> Any:
    return (kind * _ENDLESS).from_address


words, doubles = _pointer(ctypes.c_int64), _pointer(ctypes.c_double)
singles, integers, flags = map(_pointer, (ctypes.c_float, ctypes.c_int32, ctypes.c_int8))


real = np.float64
"""A number that divides by zero as compiled code does, where a Python float would raise."""


@functools.lru_cache(maxsize=256)
def vector(address: int, size: int) -> NDArray[np.float64]:
    """Its items are `real`."""
    return np.frombuffer(doubles(address), np.float64, size)


@functools.lru_cache(maxsize=256)
def matrix(address: int, rows: int, columns: int) -> NDArray[np.float64]:
    return vector(address, rows * columns).reshape(rows, columns)


def each(size: int) -> Any:
    """For a loop whose turns are independent: `range` once compiled, and all at once in NumPy."""
    return _ALL


def call(function: int, *arguments: int) -> None:
    """Call the C function at an address, for its effects."""
    if function not in _functions:
        _functions[function] = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(function)
    _functions[function](*arguments)


def prefetch(address: int) -> None:
    """Once compiled, ask for a line of memory that is about to be written."""


def stand_in(function: Callable[..., Any]) -> int:
    """An address at which `call` finds a Python function. No compiled routine may be given it."""
    address = next(_stand_ins)
    _functions[address] = function
    return address


def interpreted_as[Routine: Callable[..., Any]](
    vectorised: Callable[..., Any],
) -> Callable[[Routine], Routine]:
    """For a loop that would be too slow in Python: NumPy's way to the same bits."""
    return lambda loop: functools.wraps(loop)(vectorised)  # type: ignore[return-value]


def unless_remote[Routine: Callable[..., Any]](routine: Routine) -> Routine:
    """For a routine of a record. If that has a `remote`, which only interpreted routines may be
    given, then that object does the work, by its method of the same name."""

    def dispatch(record: Any, *rest: Any) -> Any:
        if record.remote:
            return getattr(REMOTE[record.remote], routine.__name__)(*rest)
        return routine(record, *rest)

    return interpreted_as(dispatch)(routine)
