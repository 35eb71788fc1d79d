"""Chains: several traced programs that make one pass over the same vectors.

A chain holds no addresses, only offsets into a frame, so one chain serves any number of runs.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from thalweg.kernels.records import CHAIN_BLOCK, LINK_COLUMNS, LINK_SCRATCH, Chain, Link
from thalweg.loading import LOADING
from thalweg.program.trace import Program


class Step(NamedTuple):
    """A program, and where in the frame its addresses, settings and totals are, in bytes.

    A step is left out while its `rank` is not below the frame's `ranks`.
    """

    program: Program
    registers: Mapping[str, int]
    settings: int
    totals: int
    rank: int = -1


class Loops(NamedTuple):
    """How a back end makes a program's loop, and the elements that one takes at a time."""

    kernel: Callable[[Program], dict[str, int]]
    block_size: int
    is_native: bool

    @classmethod
    def native(cls) -> Loops:
        with LOADING:
            from thalweg.kernels.native.jit import kernel

        return cls(kernel, CHAIN_BLOCK, True)

    @classmethod
    def plain(cls) -> Loops:
        """Only interpreted routines can call these."""
        with LOADING:
            from thalweg.kernels.numpy import links, loop

        return cls(links.kernel, loop.STRETCH_BYTES // 8, False)


class BuiltChain:
    """`address` is what the `run` routine takes."""

    def __init__(self, steps: Sequence[Step], loops: Loops) -> None:
        links, totals = [], 0
        for program, registers, *places in steps:
            assert len(program.columns) <= LINK_COLUMNS
            assert len(program.shared_terms()) <= LINK_SCRATCH - LINK_COLUMNS
            code, sums, peaks = loops.kernel(program), len(program.sums), len(program.peaks)
            columns = [registers[column.name] for column in program.columns]
            counts = totals, sums, peaks, len(columns)
            links.append(Link(code["prepare"], code["loop"], *places, *counts, *columns))
            totals += sums + peaks
        self.totals = totals
        content = b"".join(map(bytes, [Chain(len(links), totals), *links]))
        self._memory = (ctypes.c_int64 * (len(content) // 8)).from_buffer_copy(content)
        self.address = ctypes.addressof(self._memory)
