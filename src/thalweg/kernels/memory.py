"""NumPy arrays as raw memory."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from thalweg.kernels.records import OBJECT_HEADER, Binding, Bindings

_CACHE_LINE = 64
_word_at = ctypes.c_ssize_t.from_address


def address(array: NDArray[Any]) -> int:
    """Where an array's data starts. Five times faster than `array.ctypes.data`."""
    return _word_at(id(array) + OBJECT_HEADER).value


def aligned_zeros(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """A vector that starts on a cache line, so that no load straddles two."""
    itemsize = np.dtype(dtype).itemsize
    padded = np.zeros(size + _CACHE_LINE // itemsize, dtype)
    start = -address(padded) % _CACHE_LINE // itemsize
    return padded[start : start + size]


class Expected(NamedTuple):
    """An array that a binder takes: one like `template`, for the table cell at address `cell`."""

    template: NDArray[Any]
    cell: int
    pinned: bool


class Binder:
    """Checks a tuple of arrays and writes their addresses into tables, in one native call.

    `bind(arrays)` is true if all were as expected. See `records.Binding` for what that means.
    """

    def __init__(self, expected: Sequence[Expected], spans: NDArray[np.int64]) -> None:
        from thalweg.kernels.native import routines

        rows = [Binding(id(e.template), e.cell, e.pinned, e.template.nbytes) for e in expected]
        bindings = (Binding * len(rows))(*rows)
        self._record = Bindings(
            first=ctypes.addressof(bindings),
            count=len(rows),
            spans=address(spans),
            span_count=len(spans),
            array_type=id(np.ndarray),
            items_offset=tuple.__basicsize__,
        )
        self._kept = expected, bindings, spans
        self._address = ctypes.c_void_p(ctypes.addressof(self._record))
        code = routines("thalweg.kernels.routines.bind", "bind")["bind"]
        self._bind: Callable[[Any, Any], int] = ctypes.PYFUNCTYPE(
            ctypes.c_int64, ctypes.c_void_p, ctypes.py_object
        )(code)

    def bind(self, arrays: tuple[Any, ...]) -> int:
        return self._bind(self._address, arrays)
