"""The four kernels of a step: measure, decide, prepare and update.

They work on a copy of a `Table`. `blocks` has two numbers for each block of elements: its row of
the table, and its place in that row. Nothing here checks an address.
"""

import triton
import triton.language as tl

from thalweg.kernels.table import HEAD
from thalweg.kernels.triton.arithmetic import CODED, evaluate, real

BLOCK = tl.constexpr(1024)
_PIECE = tl.constexpr(256)
"""A block that is short or misaligned is updated in pieces, which need fewer registers."""
ROWS = tl.constexpr(128)

DECIDED = (".clip", ".share", ".go", ".is_mean", ".checks", "max_grad_norm", "average")
"""The first settings of every group. `decide` writes three, from the others."""
GIVEN = (*DECIDED[3:], "load", "squares", "tiny squares", "scale")
OUTCOME = ("total", "clip", "share", "admits")
"""The settings and the carried numbers of the program that `decide` runs."""
TALLY = ("total", "in_a_row", "alarms")
"""The steps skipped, those in a row, and those at which the row was too long."""

_HEAD, _GO, _DECIDED = tl.constexpr(HEAD), tl.constexpr(2), tl.constexpr(len(DECIDED))


@triton.jit
def _pointer(
    address: tl.tensor,
    start: tl.tensor,
    lanes: tl.tensor,
    STORED: tl.constexpr,
    IS_WHOLE: tl.constexpr,
) -> tl.tensor:
    if STORED == "per block":
        first, lanes = address.to(tl.pointer_type(tl.float32)) + start // CODED, lanes // CODED
    elif STORED == "int8":
        first = address.to(tl.pointer_type(tl.int8)) + start
    elif STORED == "float64":
        first = address.to(tl.pointer_type(tl.float64)) + start
    elif STORED == "float32":
        first = address.to(tl.pointer_type(tl.float32)) + start
    elif STORED == "float16":
        first = address.to(tl.pointer_type(tl.float16)) + start
    else:
        first = address.to(tl.pointer_type(tl.int16)) + start
    if IS_WHOLE and STORED != "per block":  # which lets each thread move 16 bytes at a time
        first = tl.multiple_of(first, 16)
    return first + lanes


@triton.jit
def _load(
    address: tl.tensor,
    start: tl.tensor,
    lanes: tl.tensor,
    count: tl.tensor,
    STORED: tl.constexpr,
    DTYPE: tl.constexpr,
    IS_WHOLE: tl.constexpr,
) -> tl.tensor:
    pointer = _pointer(address, start, lanes, STORED, IS_WHOLE)
    value = tl.load(pointer) if IS_WHOLE else tl.load(pointer, lanes < count, 0)
    if STORED == "bfloat16":
        value = (value.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return value.to(real(0.0, DTYPE).dtype)


@triton.jit
def _locate(
    table: tl.tensor, blocks: tl.tensor, block: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A block's row, that row's addresses, and the first and the number of its elements."""
    row = tl.load(blocks + 2 * block).to(tl.int64)
    start = tl.load(blocks + 2 * block + 1).to(tl.int64) * BLOCK
    entry = table + row * (_HEAD + COLUMNS)
    count = tl.maximum(tl.minimum(tl.load(entry) - start, BLOCK), 0).to(tl.int32)
    return row, entry + _HEAD, start, count


@triton.jit(do_not_specialize=["block_count", "partials", "load"])
def measure(
    table: tl.tensor,
    blocks: tl.tensor,
    block_count: tl.tensor,
    partials: tl.tensor,
    load: tl.tensor,
    LIMIT: tl.constexpr,
    TINY: tl.constexpr,
    CLIPS: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """Raise `load` to the gradient's largest element over `LIMIT`, taking NaN as infinite. If it
    `CLIPS`, each program leaves two sums of squares in `partials`, to be added in order: the plain
    one, and for float64, one at the scale `TINY`."""
    peak = tl.zeros([BLOCK], real(0.0, LOOP.dtype).dtype)
    squares = tl.zeros([BLOCK], tl.float64)
    tiny_squares = tl.zeros([BLOCK], tl.float64)
    block = tl.program_id(0)
    while block < block_count:
        _, addresses, start, count = _locate(table, blocks, block, len(LOOP.stored))
        address = tl.load(addresses + 1)
        if (count == BLOCK) & (address % 16 == 0):
            g = _load(address, start, tl.arange(0, BLOCK), count, LOOP.stored[1], LOOP.dtype, True)
        else:
            g = _load(address, start, tl.arange(0, BLOCK), count, LOOP.stored[1], LOOP.dtype, False)
        peak = tl.maximum(peak, tl.where(g == g, tl.abs(g), float("inf")))
        if CLIPS:
            wide = g.to(tl.float64)
            squares += wide * wide
            if LOOP.dtype == "float64":
                tiny = wide * real(TINY, "float64")
                tiny_squares += tiny * tiny
        block += tl.num_programs(0)
    share = tl.max(peak, 0).to(tl.float64) / real(LIMIT, "float64")
    tl.atomic_max(load.to(tl.pointer_type(tl.int64)), share.to(tl.int64, bitcast=True))
    if CLIPS:
        tl.store(partials + 2 * tl.program_id(0), tl.sum(squares, 0))
        tl.store(partials + 2 * tl.program_id(0) + 1, tl.sum(tiny_squares, 0))


@triton.jit(do_not_specialize=["width", "groups", "partials", "partial_count", "loads"])
def decide(
    settings: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    partials: tl.tensor,
    partial_count: tl.tensor,
    loads: tl.tensor,
    totals: tl.tensor,
    tally: tl.tensor,
    scale: tl.tensor,
    overflowed: tl.tensor,
    GROUPS: tl.constexpr,
    DECISION: tl.constexpr,
    COUNTING: tl.constexpr,
) -> None:
    """One program for all groups, which sets their first settings and clears `loads`.

    `totals` has the weight of each average. `scale` and `overflowed` are a `GradScaler`'s.
    """
    squares = tl.zeros([BLOCK], tl.float64)
    tiny_squares = tl.zeros([BLOCK], tl.float64)
    first = tl.program_id(0)
    while first < partial_count:
        at = first + tl.arange(0, BLOCK)
        squares += tl.load(partials + 2 * at, at < partial_count, 0)
        tiny_squares += tl.load(partials + 2 * at + 1, at < partial_count, 0)
        first += BLOCK

    group = tl.arange(0, GROUPS)
    is_group, own = group < groups, settings + group * width
    leaves = ()
    for slot in tl.static_range(_GO + 1, _DECIDED):
        leaves = leaves + (tl.load(own + slot, is_group, 0),)
    load, total = tl.load(loads + group, is_group, 0), tl.load(totals + group, is_group, 0)
    leaves = leaves + (
        load,
        tl.sum(squares, 0),
        tl.sum(tiny_squares, 0),
        tl.load(scale).to(tl.float64),
    )
    values = evaluate(leaves + (total, total, total, total), DECISION)

    is_sound = tl.min(tl.where(is_group, values[DECISION.results[3]], 1), 0) != 0
    is_scaled_well = tl.load(overflowed) == 0
    go, is_skipped = is_sound & is_scaled_well, is_scaled_well & (is_sound == 0)
    counts = (go.to(tl.float64), is_skipped.to(tl.float64))
    for slot in tl.static_range(3):
        counts = counts + (tl.load(tally + slot).to(tl.float64),)
    counts = evaluate(counts, COUNTING)
    tl.debug_barrier()  # every thread has read what one of them now overwrites
    tl.store(own, values[DECISION.results[1]], is_group)
    tl.store(own + 1, tl.where(go, values[DECISION.results[2]], 0), is_group)
    tl.store(own + _GO, go.to(tl.float64), is_group)
    tl.store(totals + group, tl.where(go, values[DECISION.results[0]], total), is_group)
    tl.store(loads + group, 0, is_group)
    for slot in tl.static_range(3):
        tl.store(tally + slot, counts[COUNTING.results[slot]].to(tl.int64))


@triton.jit(do_not_specialize=["rows", "settings"])
def prepare(
    table: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    carried: tl.tensor,
    shared: tl.tensor,
    ONCE: tl.constexpr,
) -> None:
    """Count the step of each array that has a gradient, and compute its shared terms."""
    CARRIED: tl.constexpr = ONCE.counts[1]
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    size = tl.load(table + row * (_HEAD + len(ONCE.stored)), row < rows, -1)
    moves = (size >= 0) & (tl.load(settings + _GO + 0 * row) != 0)
    leaves = ()
    for slot in tl.static_range(ONCE.counts[0]):
        leaves = leaves + (tl.load(settings + slot),)
    for slot in tl.static_range(CARRIED):
        leaves = leaves + (tl.load(carried + row * CARRIED + slot, moves, 0),)
    values = evaluate(leaves, ONCE)
    for slot in tl.static_range(CARRIED):
        tl.store(carried + row * CARRIED + slot, values[ONCE.results[slot]], moves)
    for slot in tl.static_range(ONCE.counts[2]):
        tl.store(shared + row * ONCE.counts[2] + slot, values[ONCE.results[CARRIED + slot]], moves)


@triton.jit(do_not_specialize=["settings"])
def update(
    table: tl.tensor, blocks: tl.tensor, settings: tl.tensor, shared: tl.tensor, LOOP: tl.constexpr
) -> None:
    """One program for each block."""
    row, addresses, start, count = _locate(table, blocks, tl.program_id(0), len(LOOP.stored))
    if (count > 0) & (tl.load(settings + _GO) != 0):
        columns, low_bits = (), 0 * start
        for column in tl.static_range(len(LOOP.stored)):
            columns = columns + (tl.load(addresses + column),)
            low_bits |= columns[column]
        terms = shared + row * LOOP.counts[2]
        if (count == BLOCK) & (low_bits % 16 == 0):
            _update_block(columns, start, count, terms, LOOP, True)
        else:
            while count > 0:
                _update_block(columns, start, count, terms, LOOP, False)
                start += _PIECE
                count -= _PIECE


@triton.jit
def _update_block(
    columns: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    terms: tl.tensor,
    LOOP: tl.constexpr,
    IS_WHOLE: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK if IS_WHOLE else _PIECE)
    leaves = (start.to(tl.int32) + lanes,)
    for i in tl.static_range(len(LOOP.stored)):
        leaves = leaves + (
            _load(columns[i], start, lanes, count, LOOP.stored[i], LOOP.dtype, IS_WHOLE),
        )
    for i in tl.static_range(LOOP.counts[2]):
        leaves = leaves + (tl.load(terms + i).to(leaves[1].dtype),)
    values = evaluate(leaves + (lanes < count,), LOOP)
    for i in tl.static_range(len(LOOP.targets)):
        value = values[LOOP.results[i]]
        if LOOP.stored[LOOP.targets[i]] == "bfloat16":
            value = value.to(tl.float32).to(tl.int32, bitcast=True) >> 16
        pointer = _pointer(
            columns[LOOP.targets[i]], start, lanes, LOOP.stored[LOOP.targets[i]], IS_WHOLE
        )
        mask = None if IS_WHOLE else lanes < count
        if LOOP.stored[LOOP.targets[i]] == "per block":
            mask = (lanes < count) & (lanes % CODED == 0)
        tl.store(pointer, value.to(pointer.dtype.element_ty), mask)
