"""Find the repeats among the rows of a sparse gradient, and add those rows up."""

from typing import Any

from thalweg.kernels.native.routines.portable import call, doubles, integers, singles, words
from thalweg.kernels.records import RowSums

__all__ = ["add_up", "block"]

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROWS = 64
"""The sums that a thread takes at a time."""
_record = RowSums.from_address


def _number(address: int, indices: int, count: int) -> int:
    """Find the distinct rows, and link the terms of each. Returns how many there are, or −1 − i if
    index i is out of range."""
    own = _record(address)
    links, firsts = words(own.links), words(own.firsts)
    for i in range(count):  # each is read once, so that nobody can change it after the check
        index = words(indices)[i]
        if not own.least_index <= index < own.length:
            return -1 - i
        links[i] = index + own.length if index < 0 else index
    if not own.keeps_rows:
        _start_table(own, 0, count)
    elif not own.bits:
        _start_table(own, own.distinct, own.room)
    for i in range(count):
        links[i] = _slot_of(own, links[i])
    for slot in range(own.distinct):
        firsts[slot] = -1
    for i in range(count - 1, -1, -1):
        slot = links[i]
        links[i], firsts[slot] = firsts[slot], i
    return own.distinct


def add_up(address: int, indices: int, values: int, count: int) -> int:
    """As `_number`, and then write the sums, unless they would be the values themselves."""
    own, distinct = _record(address), _number(address, indices, count)
    own.values, blocks = values, (distinct + _ROWS - 1) // _ROWS
    if distinct < 0 or (distinct == count and not own.keeps_rows):
        return distinct
    if own.threads > 1:
        call(own.share, own.board, own.block, address, blocks, own.threads)
    else:
        for which in range(blocks):
            block(address, which)
    return distinct


def block(address: int, which: int) -> int:
    """Each sum is taken in the order of its terms, so threads change no bit."""
    own = _record(address)
    size, links = own.row_bytes, words(own.links)
    for slot in range(which * _ROWS, min((which + 1) * _ROWS, own.distinct)):
        total, first = own.sums + slot * size, words(own.firsts)[slot]
        if first < 0:
            total = own.zeros
        elif links[first] < 0:
            total = own.values + first * size
        else:
            i = first
            while i >= 0:
                term = own.values + i * size
                if own.itemsize == 4:
                    _add(singles(total), singles(term), size >> 2, i == first)
                else:
                    _add(doubles(total), doubles(term), size >> 3, i == first)
                i = links[i]
        if own.packs and total != own.sums + slot * size:
            _add(integers(own.sums + slot * size), integers(total), size >> 2, True)
        words(own.sources)[slot] = (total - own.sums) // own.itemsize
    return 0


def _start_table(own: Any, known: int, room: int) -> None:
    """A hash table that stays under half full."""
    own.bits, own.distinct = 1, 0
    while 1 << own.bits <= 2 * room:
        own.bits += 1
    for at in range(1 << own.bits):
        words(own.table)[at] = 0
    for slot in range(known):
        _slot_of(own, words(own.rows)[slot])


def _slot_of(own: Any, row: int) -> int:
    """A row's place among the distinct ones, which it joins if it is new."""
    rows, table, mask = words(own.rows), words(own.table), (1 << own.bits) - 1
    at = (row * _GOLDEN >> 64 - own.bits) & mask
    while table[at] and rows[table[at] - 1] != row:
        at = (at + 1) & mask
    if not table[at]:
        rows[own.distinct] = row
        table[at] = own.distinct = own.distinct + 1
    return table[at] - 1


def _add(total: Any, row: Any, width: int, is_first: bool) -> None:
    for k in range(width):
        total[k] = row[k] if is_first else total[k] + row[k]
