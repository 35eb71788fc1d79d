"""Check a tuple of NumPy arrays and take their addresses, as NumPy's C macros would.

In Python this costs a microsecond for each array, which is more than a small array's update.
"""

import ctypes

from thalweg.kernels.native.layout import (
    ALIGNED,
    LOW_HALF,
    OBJECT_HEADER,
    TUPLE_ITEMS,
    WRITABLE,
    ArrayHeader,
)
from thalweg.kernels.native.routines.machine import call, doubles, words
from thalweg.kernels.records import Binding, Bindings, QueuedJob

__all__ = ["bind"]

_bindings, _binding, _header = Bindings.from_address, Binding.from_address, ArrayHeader.from_address
_queued = QueuedJob.from_address
_BINDING_SIZE, _QUEUED_SIZE = ctypes.sizeof(Binding), ctypes.sizeof(QueuedJob)


def bind(address: int, arrays: int) -> int:
    """Returns 0 at the first array that is not as expected, or queued that fails; or else 1."""
    bindings = _bindings(address)
    if words(arrays + OBJECT_HEADER)[0] != bindings.count:
        return 0
    spans = words(bindings.spans)
    for i in range(bindings.count):
        binding = _binding(bindings.first + i * _BINDING_SIZE)
        item = words(arrays + TUPLE_ITEMS)[i]
        if words(item + OBJECT_HEADER)[-1] != bindings.array_type:
            return 0
        array, template = _header(item + OBJECT_HEADER), _header(binding.template + OBJECT_HEADER)
        ndim = template.ndim & LOW_HALF
        if array.dtype != template.dtype or array.ndim & LOW_HALF != ndim:
            return 0
        for axis in range(ndim):
            length = words(template.shape)[axis]
            if words(array.shape)[axis] != length:
                return 0
            if length > 1 and words(array.strides)[axis] != words(template.strides)[axis]:
                return 0
        if not array.flags & ALIGNED:
            return 0
        if binding.pinned:
            if array.data != words(binding.cell)[0] or not array.flags & WRITABLE:
                return 0
            continue
        low, high = 0, bindings.span_count
        while low < high:  # to the first span that ends after this array starts
            middle = (low + high) >> 1
            if spans[2 * middle + 1] > array.data:
                high = middle
            else:
                low = middle + 1
        if low < bindings.span_count and spans[2 * low] < array.data + binding.bytes:
            return 0
        words(binding.cell)[0] = array.data
    for i in range(bindings.queue_length):
        queued = _queued(bindings.queue + i * _QUEUED_SIZE)
        call(queued.run, queued.job)
        if not doubles(queued.totals)[0] <= queued.limit:
            return 0
    return 1
