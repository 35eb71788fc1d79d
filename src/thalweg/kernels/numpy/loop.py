"""A program as NumPy runs it, over one stretch of its columns at a time.

The operations are those of the native loop, in the same order. Only sums, the C library's
functions and subnormal numbers may round otherwise. The caller silences NumPy's warnings.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thalweg.kernels.memory import aligned_zeros
from thalweg.kernels.numpy.calls import Array, Call, Calls
from thalweg.program.interpret import operation
from thalweg.program.trace import Program

STRETCH_BYTES = 1 << 18
"""Of a column in one stretch: long beside the cost of a call, and short enough for the cache."""

_bytes_at: Callable[[int], bytes] = (ctypes.c_char * (sys.maxsize // 2)).from_address  # type: ignore[assignment]


@functools.lru_cache(maxsize=4096)
def view(address: int, size: int, dtype: str) -> Array:
    """The memory at an address, which the view does not keep alive. A bfloat16 shows its bits."""
    return np.frombuffer(_bytes_at(address), "int16" if dtype == "bfloat16" else dtype, size)


class _Scratch:
    """Buffers that one thread uses at a time, for any program."""

    def __init__(self) -> None:
        self._whole: list[Array] = []
        self.buffers = functools.lru_cache(maxsize=256)(self._buffers)

    def _buffers(self, count: int, size: int, dtype: str) -> list[Array]:
        self._whole += [aligned_zeros(STRETCH_BYTES, "u1") for _ in range(len(self._whole), count)]
        return [whole.view(dtype)[:size] for whole in self._whole[:count]]


_idle_scratch: list[_Scratch] = []


class UfuncLoop:
    """`of` makes each program's once. `columns` are the places of those that `run` takes."""

    def __init__(self, program: Program) -> None:
        self.program, self._calls = program, Calls(program)
        self.columns = self._calls.columns
        self.stretch = STRETCH_BYTES // np.dtype(program.dtype).itemsize
        self._shared = program.shared_terms()
        self._numbers: list[Any] = [None] * len(program.nodes)
        self._literals: list[Any] = [None] * self._calls.totals.stop
        self._inputs: list[tuple[int, bool, int]] = []
        self._shared_calls: list[Call] = []
        self._position: int | None = None
        for i, (op, operands, source, varying) in enumerate(program.nodes):
            if op == "constant":
                self._numbers[i] = np.float64(float.fromhex(str(source)))
                with np.errstate(over="ignore"):
                    self._literals[i] = np.array(self._numbers[i], program.dtype)
            elif op == "word":
                self._literals[i] = np.array(source, np.int32)
            elif op == "position":
                self._position = i
            elif op in ("setting", "carried"):
                self._inputs.append((i, op == "carried", int(source)))
            elif not varying:
                self._shared_calls.append(Call.of(i, operation(np, op), *operands))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(program: Program) -> UfuncLoop:
        return UfuncLoop(program)

    def prepare(self, settings: Array, carried: Array) -> list[Any]:
        """The terms that all elements share, in float64. `carried` is brought up to date."""
        if not (self._shared or self.program.carries):
            return []
        slots = self._numbers.copy()
        for i, is_carried, source in self._inputs:
            slots[i] = (carried if is_carried else settings)[source]
        for result, function, pick in self._shared_calls:
            slots[result] = function(*pick(slots))
        for place, i in enumerate(self.program.carries):
            carried[place] = slots[i]
        return [slots[i] for i in self._shared]

    def start(self, shared: Sequence[Any]) -> list[Any]:
        """The first slots of `run`, from what `prepare` gave."""
        slots, dtype = self._literals.copy(), self.program.dtype
        for i, term in zip(self._shared, shared, strict=True):
            slots[i] = np.array(term, dtype)  # which a ufunc takes faster than a scalar
        return slots

    def run(self, start: list[Any], columns: list[Array], positions: int | Array) -> list[Any]:
        """Returns the sums, and then the peaks. `positions` are the places of the elements in
        their array, or the first of them."""
        calls, size = self._calls, len(columns[0])
        try:
            scratch = _idle_scratch.pop()
        except IndexError:
            scratch = _Scratch()
        slots = start + columns + scratch.buffers(calls.buffers, size, self.program.dtype)
        if self._position is not None:
            every = positions + np.arange(size) if isinstance(positions, int) else positions
            slots[self._position] = every.astype(np.int32)
        for result, function, pick in calls.calls:
            slots[result] = function(*pick(slots))
        _idle_scratch.append(scratch)
        return slots[calls.totals]

    def fold(self, totals: Any, more: Sequence[Any]) -> None:
        """Take the totals of another stretch into those so far."""
        sums = len(self.program.sums)
        for slot, value in enumerate(more):
            if slot < sums:
                totals[slot] += float(value)
            elif value > totals[slot] or value != value:
                totals[slot] = value
