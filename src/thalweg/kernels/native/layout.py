"""Where CPython and NumPy keep the fields that are read straight from their objects.

Each is checked once against its public twin. If any differs, none is read.
"""

import ctypes
import sys
import sysconfig

import numpy as np

from thalweg.kernels.records import fields

OBJECT_HEADER = object.__basicsize__
"""An object's type is the word before this offset, and a tuple's length the word at it."""
TUPLE_ITEMS = tuple.__basicsize__
ALIGNED, WRITABLE = 0x100, 0x400
LOW_HALF = 0xFFFFFFFF


class ArrayHeader(ctypes.Structure):
    """NumPy's PyArrayObject, after Python's own header.

    `ndim` and `flags` are C ints: only their low halves count.
    """

    _fields_ = fields("data ndim shape strides base dtype flags")


def may_borrow() -> bool:
    """Whether native code may read objects that it holds no reference to. Only the GIL keeps
    another thread from freeing them meanwhile."""
    return IS_AS_ASSUMED and not sysconfig.get_config_var("Py_GIL_DISABLED")


def _words(address: int, count: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * count).from_address(address))


def _is_as_assumed() -> bool:
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return False  # `id` is then no address, or a field no word
    plain = np.zeros((2, 3))[:, ::2]
    unaligned = np.frombuffer(bytes(33), np.float32, 8, offset=1).reshape(4, 2)
    arrays = plain, unaligned
    if _words(id(arrays) + OBJECT_HEADER, 1) != (2,):
        return False
    if _words(id(arrays) + TUPLE_ITEMS, 2) != tuple(map(id, arrays)):
        return False
    for array in arrays:
        header = ArrayHeader.from_address(id(array) + OBJECT_HEADER)
        flags = bool(header.flags & ALIGNED), bool(header.flags & WRITABLE)
        if not (
            _words(id(array) + OBJECT_HEADER - 8, 1) == (id(np.ndarray),)
            and (header.data, header.dtype) == (array.ctypes.data, id(array.dtype))
            and (header.ndim & LOW_HALF, *flags) == (2, array.flags.aligned, array.flags.writeable)
            # Pointers are followed only once the fields around them have proved right.
            and (_words(header.shape, 2), _words(header.strides, 2)) == (array.shape, array.strides)
        ):
            return False
    return True


IS_AS_ASSUMED = _is_as_assumed()
