"""Check a tuple of arrays and write their addresses into tables, in one native call."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels.memory import address
from thalweg.kernels.native.layout import may_borrow
from thalweg.kernels.native.tiers import Routines
from thalweg.kernels.records import Binding, Bindings, QueuedJob

ROUTINES = Routines("kernels.native.routines.bind", bind=2)
_MAY_BORROW = may_borrow()


class Expected(NamedTuple):
    """An array like `template`, for the table cell at address `cell`. See `records.Binding`."""

    template: NDArray[Any]
    cell: int
    pinned: bool


Binder = Callable[[tuple[Any, ...]], int]


def can_bind() -> bool:
    """Whether `binder` may be called yet."""
    return _MAY_BORROW and ROUTINES.compiled() is not None


def binder(
    expected: Sequence[Expected], spans: NDArray[np.int64], queue: Sequence[QueuedJob]
) -> Binder:
    """A function that is true if all arrays were as expected, and all `queue` then passed."""
    rows = [Binding(id(e.template), e.cell, e.pinned, e.template.nbytes) for e in expected]
    bindings, jobs = (Binding * len(rows))(*rows), (QueuedJob * len(queue))(*queue)
    record = Bindings(
        first=ctypes.addressof(bindings),
        count=len(rows),
        spans=address(spans),
        span_count=len(spans),
        array_type=id(np.ndarray),
        queue=ctypes.addressof(jobs),
        queue_length=len(queue),
    )
    code = ROUTINES.addresses["bind"]  # called with the GIL, since it reads the objects
    bind = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(code)
    bound = functools.partial(bind, ctypes.c_void_p(ctypes.addressof(record)))
    vars(bound)["kept"] = record, bindings, jobs, expected, spans
    return bound
