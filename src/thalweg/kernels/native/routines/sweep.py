"""Walk a table of arrays in blocks, and call a program's loop on each stretch."""

import ctypes
from typing import Any

from thalweg.kernels.native.routines.chain import fold
from thalweg.kernels.native.routines.portable import call, prefetch, words
from thalweg.kernels.records import BLOCK, TOTALS, Entry, Job

__all__ = ["block", "run"]

_job, _entry = Job.from_address, Entry.from_address
_HEAD = ctypes.sizeof(Entry)
_ROWS_AHEAD, _BYTES_AHEAD = 6, 512


def block(address: int, number: int) -> int:
    """Run one block of the elements of all the arrays, taken end to end."""
    job = _job(address)
    if job.backwards:
        number = (job.size - 1) // BLOCK - number
    position = number * BLOCK
    stop = position + BLOCK if position + BLOCK < job.size else job.size
    partials = job.partials + number * TOTALS * 8
    for slot in range(TOTALS):
        words(partials)[slot] = 0

    array, last = 0, job.arrays - 1
    while array < last:
        middle = (array + last) >> 1
        if _entry(job.table + middle * job.table_stride).end > position:
            last = middle
        else:
            array = middle + 1

    while position < stop:
        head = job.table + array * job.table_stride
        entry = _entry(head)
        count = (entry.end if entry.end < stop else stop) - position
        if count <= 0:
            array += 1
            continue
        at = packed_at = position - (entry.end - entry.size)
        if entry.rows:
            row = packed_at // entry.width
            column = packed_at - row * entry.width
            at = words(entry.rows)[row] * entry.width + column
            if entry.sources:
                packed_at = words(entry.sources)[row] + column
            if (row + _ROWS_AHEAD) * entry.width < entry.size:
                _fetch_row(job, head, words(entry.rows)[row + _ROWS_AHEAD])
            if count > entry.width - column:
                count = entry.width - column
        position += count
        if job.grain:  # each of the program's own blocks goes with the stretch that it begins in
            end = min(at + count + (-at - count) % job.grain, entry.size)
            at = packed_at = at + -at % job.grain
            count = max(end - at, 0)
        shared = job.shared + array * job.shared_stride
        call(job.loop, head + _HEAD, at, packed_at, count, shared, partials)
    return 0


def _fetch_row(job: Any, head: int, row: int) -> None:
    """The processor cannot guess where the rows of a sparse gradient lie."""
    width = _entry(head).width
    for column in range(job.columns):
        size = width * words(job.itemsizes)[column]
        start = words(head + _HEAD)[column] + row * size
        for offset in range(0, min(size, _BYTES_AHEAD), 64):
            prefetch(start + offset)


def run(address: int) -> int:
    """Run a whole job, and leave its sums and peaks in `totals`."""
    job = _job(address)
    size = 0
    for array in range(job.arrays):
        entry = _entry(job.table + array * job.table_stride)
        if entry.size >= 0:
            size += entry.size
            carried = job.carried + array * job.carried_stride
            call(job.prepare, job.settings, carried, job.shared + array * job.shared_stride)
        entry.end = size
    job.size = size

    blocks = (size + BLOCK - 1) // BLOCK
    if job.threads > 1 and blocks > 1:
        call(job.share, job.board, job.block, address, blocks, job.threads)
    else:
        for number in range(blocks):
            block(address, number)

    fold(job.totals, job.partials, job.sums, job.peaks, blocks, TOTALS)
    return 0
