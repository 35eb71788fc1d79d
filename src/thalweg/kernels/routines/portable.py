"""Primitives for routines that can also run as plain Python, to the same bits.

`build` puts compiled twins in their place. A routine sees a record through its `from_address`.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ENDLESS = 2**40


def _pointer(kind: Any) -> Any:
    return (kind * _ENDLESS).from_address


words, doubles = _pointer(ctypes.c_int64), _pointer(ctypes.c_double)
singles, integers, flags = map(_pointer, (ctypes.c_float, ctypes.c_int32, ctypes.c_int8))


def vector(address: int, size: int) -> NDArray[np.float64]:
    """Its items are NumPy scalars, which divide by zero as compiled code does."""
    return np.frombuffer(doubles(address), np.float64, size)


def matrix(address: int, rows: int, columns: int) -> NDArray[np.float64]:
    return vector(address, rows * columns).reshape(rows, columns)


def call(function: int, *arguments: int) -> None:
    """Call the C function at an address, for its effects."""
    _callable(function, len(arguments))(*arguments)


@functools.cache
def _callable(function: int, arguments: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(function)
