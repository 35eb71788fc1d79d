"""The records that Python and the compiled routines share. Every field has 64 bits."""

import ctypes
from typing import Any

BLOCK = 8192
"""Elements that a thread takes at a time. Sums are taken by block, so threads change no bit."""

TOTALS = 8
"""Sums and peaks that a program may have: one cache line for each block."""

MAX_THREADS = 64

IDLE, OFFERED, TAKEN = range(3)
"""The states of a worker's seat."""


def fields(names: str, kind: Any = ctypes.c_int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Entry(ctypes.Structure):
    """The head of a row of a table. The addresses of the row's arrays follow it.

    `size` counts the gradient's elements, and is -1 if there is no gradient. A row-sparse gradient
    has `rows`, the address of its indices, and `width` elements in each row. Its rows lie end
    to end, unless `sources` has the address of their offsets. `end` is the sum of the sizes so far.
    """

    _fields_ = fields("size rows width sources end")


class Job(ctypes.Structure):
    """One program over one table. Strides are in bytes. `itemsizes` are of the first `columns`,
    and zero for those that a sparse gradient does not scatter."""

    _fields_ = fields(
        "prepare loop block share board threads backwards grain "
        "table arrays table_stride columns itemsizes settings carried carried_stride "
        "shared shared_stride sums peaks partials totals size"
    )


class RowSums(ctypes.Structure):
    """The memory of a `RowAdder`. It has `room` for rows, and holds `distinct` of them. For each,
    `firsts` has the first of its terms among the `values`, and `links` lead on to the others; −1
    ends a list. `table` has 2^bits words, and is to be built anew if `bits` is zero."""

    _fields_ = fields(
        "length least_index row_bytes itemsize keeps_rows packs block share board threads "
        "room distinct rows sums zeros sources firsts links values table bits"
    )


CHAIN_BLOCK = 4096
"""As `BLOCK`, for chains: the vectors that their links share must stay in cache."""

LINK_COLUMNS, LINK_SCRATCH = 8, 16
"""The words of scratch that a link has for its addresses, and for those and its shared terms."""


class Chain(ctypes.Structure):
    """The head of a list of links. `totals` counts the sums and peaks of them all."""

    _fields_ = fields("links totals")


class Link(ctypes.Structure):
    """One program of a chain. See `chain.Step`. `partials` is its place among a block's totals."""

    _fields_ = fields("prepare loop settings totals rank partials sums peaks columns") + fields(
        " ".join(f"register{i}" for i in range(LINK_COLUMNS))
    )


class Frame(ctypes.Structure):
    """The head of the memory in which a chain runs, over vectors of `size` elements."""

    _fields_ = fields("size block_size ranks threads share board block chain scratch partials")


class Board(ctypes.Structure):
    """The task that the team is working on. The seats follow it, the caller's first.

    `acquire` and `release` are Python's functions for its portable locks. A host's OpenMP team has
    no workers of ours, and has the addresses of three other functions.
    """

    _fields_ = fields(
        "busy workers task argument threads acquire release parallel thread_number join"
    )


class Seat(ctypes.Structure):
    """A thread's place in the team: its share of the blocks, and two semaphores."""

    _fields_ = fields("next end board state wake wake_lock done done_lock")


SEAT_STRIDE = 128
"""Bytes between seats, so that no two share a cache line."""


class Binding(ctypes.Structure):
    """What one array must look like, and the cell of a table that takes its address.

    `template` is an array with the right dtype, shape and strides. A `pinned` array must be
    writable, and where it was before. Any other must not overlap a pinned one.
    """

    _fields_ = fields("template cell pinned bytes")


class Bindings(ctypes.Structure):
    """A list of bindings, the sorted byte ranges of the pinned arrays, and a list of queue."""

    _fields_ = fields("first count spans span_count array_type queue queue_length")


class QueuedJob(ctypes.Structure):
    """A job to run once the arrays are bound. It fails if its first total exceeds `limit`."""

    _fields_ = [*fields("run job totals"), ("limit", ctypes.c_double)]


TENSOR_GETTERS = (
    "get_data_ptr get_layout get_dtype get_device_type get_device_index get_dim get_sizes "
    "get_strides get_storage_size get_storage_offset is_defined new_tensor_handle "
    "delete_tensor_object"
)
MISFIT, SAME, CHANGED = range(3)


class TensorBindings(ctypes.Structure):
    """torch's functions, what all tensors of a lane share, and the lists of pins and slots."""

    _fields_ = fields(
        f"{TENSOR_GETTERS} grad is_neg dict_item payload answer "
        "strided dtype gradient_dtype gradient_itemsize device_type device_index "
        "pins pin_count slots slot_count"
    )


class Pin(ctypes.Structure):
    """A tensor that must keep its `data`, and stay at `key` in the dict `owner` if it has one."""

    _fields_ = fields("owner key tensor data")


class Slot(ctypes.Structure):
    """A parameter and its gradient. `axes` has the length and stride of each axis."""

    _fields_ = fields("param cell ndim axes count has_gradient held")
