"""Run several programs over the same elements, block by block, while each block is in cache."""

import ctypes

from thalweg.kernels.native.routines.portable import call, doubles, words
from thalweg.kernels.records import LINK_COLUMNS, LINK_SCRATCH, Chain, Frame, Link

_frame, _chain, _link = Frame.from_address, Chain.from_address, Link.from_address
_FIRST, _LINK_SIZE, _REGISTERS = ctypes.sizeof(Chain), ctypes.sizeof(Link), Link.register0.offset


def block(address: int, number: int) -> int:
    frame = _frame(address)
    chain, at = _chain(frame.chain), number * frame.block_size
    count = frame.block_size if at + frame.block_size < frame.size else frame.size - at
    partials = frame.partials + number * chain.totals * 8
    for slot in range(chain.totals):
        words(partials)[slot] = 0
    for i in range(chain.links):
        link = _link(frame.chain + _FIRST + i * _LINK_SIZE)
        if link.rank < frame.ranks:
            scratch = frame.scratch + i * LINK_SCRATCH * 8
            shared = scratch + LINK_COLUMNS * 8
            call(link.loop, scratch, at, at, count, shared, partials + link.partials * 8)
    return 0


def run(address: int, chain_address: int) -> int:
    """Run the links of a chain whose rank is below the frame's, and leave their totals there."""
    if chain_address < 0:  # a stand-in, for vectors that are not in this memory
        call(chain_address, address)
        return 0
    frame, chain = _frame(address), _chain(chain_address)
    frame.chain = chain_address
    for i in range(chain.links):
        place = chain_address + _FIRST + i * _LINK_SIZE
        link, scratch = _link(place), frame.scratch + i * LINK_SCRATCH * 8
        if link.rank < frame.ranks:
            for column in range(link.columns):
                words(scratch)[column] = words(address + words(place + _REGISTERS)[column])[0]
            call(link.prepare, address + link.settings, 0, scratch + LINK_COLUMNS * 8)

    blocks = (frame.size + frame.block_size - 1) // frame.block_size
    if frame.threads > 1:
        call(frame.share, frame.board, frame.block, address, blocks, frame.threads)
    else:
        for number in range(blocks):
            block(address, number)

    for i in range(chain.links):
        link = _link(chain_address + _FIRST + i * _LINK_SIZE)
        if link.rank < frame.ranks:
            partials = frame.partials + link.partials * 8
            fold(address + link.totals, partials, link.sums, link.peaks, blocks, chain.totals)
    return 0


def fold(totals: int, partials: int, sums: int, peaks: int, blocks: int, stride: int) -> None:
    """Combine the blocks' sums and peaks, in order. Peaks compare as their bits do."""
    for slot in range(sums + peaks):
        words(totals)[slot] = words(partials)[slot] if blocks else 0
    for number in range(1, blocks):
        for slot in range(sums + peaks):
            at = number * stride + slot
            if slot < sums:
                doubles(totals)[slot] += doubles(partials)[at]
            elif words(partials)[at] > words(totals)[slot]:
                words(totals)[slot] = words(partials)[at]
