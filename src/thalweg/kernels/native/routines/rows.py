"""Find the repeats among the rows of a sparse gradient, and add those rows up."""

from typing import Any

from thalweg.kernels.native.routines.portable import doubles, singles, words

__all__ = ["add", "number"]

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def number(rows: int, count: int, length: int, slots: int, bits: int) -> int:
    """Move the distinct rows to the front, in their order, and write each row's place among them
    into `slots`. Returns how many there are, or −1 − i if row i is not one of `length`.

    A hash table of 2^bits zeros, more than `count`, follows the slots.
    """
    indices, table, mask, distinct = words(rows), words(slots + 8 * count), (1 << bits) - 1, 0
    for i in range(count):
        row = indices[i] + length if indices[i] < 0 else indices[i]
        if not 0 <= row < length:
            return -1 - i
        at = (row * _GOLDEN >> 64 - bits) & mask
        while table[at] and indices[table[at] - 1] != row:
            at = (at + 1) & mask
        if not table[at]:
            indices[distinct] = row
            table[at] = distinct = distinct + 1
        words(slots)[i] = table[at] - 1
    return distinct


def add(values: int, sums: int, slots: int, count: int, row_bytes: int, itemsize: int) -> int:
    filled = 0
    for i in range(count):
        slot, row = words(slots)[i], values + i * row_bytes
        total, is_first = sums + slot * row_bytes, slot == filled
        filled += is_first
        if itemsize == 4:
            _add(singles(total), singles(row), row_bytes >> 2, is_first)
        else:
            _add(doubles(total), doubles(row), row_bytes >> 3, is_first)
    return 0


def _add(total: Any, row: Any, width: int, is_first: bool) -> None:
    for k in range(width):
        total[k] = row[k] if is_first else total[k] + row[k]
