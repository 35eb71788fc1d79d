"""NumPy arrays as raw memory."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from thalweg.kernels.native.layout import IS_AS_ASSUMED, OBJECT_HEADER

type Vector = NDArray[Any]
"""A flat, contiguous array of float32 or float64."""

_CACHE_LINE = 64
_GAP = 10  # vectors
_HEAP_SIZES = range(1 << 14, 1 << 25)  # bytes; larger blocks never come from the heap
_word_at = ctypes.c_ssize_t.from_address


def address(array: NDArray[Any]) -> int:
    """Where an array's data starts. Five times faster than `array.ctypes.data`."""
    return _word_at(id(array) + OBJECT_HEADER).value if IS_AS_ASSUMED else array.ctypes.data


def function_address(function: Any) -> int:
    """Of a function that ctypes has found."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def aligned_zeros(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """A vector that starts on a cache line, so that no load straddles two."""
    itemsize = np.dtype(dtype).itemsize
    padded = np.zeros(size + _CACHE_LINE // itemsize, dtype)
    start = -address(padded) % _CACHE_LINE // itemsize
    return padded[start : start + size]


def empty_above_a_gap(like: NDArray[Any]) -> NDArray[Any]:
    """A vector to keep for a whole run, allocated so that free heap lies below it.

    glibc gives the top of its heap back to the system whenever it is free. An objective whose
    temporaries lie there faults them in again on every call, which can triple its time. They
    settle in the gap instead, which takes no memory until it is used.
    """
    gap = [np.empty_like(like) for _ in range(_GAP)] if like.nbytes in _HEAP_SIZES else []
    kept = np.empty_like(like)
    del gap
    return kept
