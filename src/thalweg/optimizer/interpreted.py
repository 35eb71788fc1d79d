"""An update that no kernel can run, as NumPy operations on whole arrays.

That is one with functions of whole arrays, or with 8-bit state where there is no compiler.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels.table import Table
from thalweg.optimizer.formula import Formula
from thalweg.program import encoding
from thalweg.program.interpret import compute, evaluate
from thalweg.program.rounding import rounded, uniform
from thalweg.rules.whole import Whole

_XP = SimpleNamespace(
    where=np.where,
    block_max=lambda x: x.max(-1, keepdims=True),
    bits=lambda x: np.asarray(x, np.float32).view(np.int32),
    real=lambda word: word.view(np.float32),
)


class InterpretedUpdate:
    """A `Sweep`. For each row, `shapers` give its flat memory the parameter's shape, and each of
    the `slots` has an item."""

    def __init__(self, formula: Formula, table: Table, settings: NDArray[np.float64]) -> None:
        self._formula, self._table, self._settings = formula, table, settings
        self._program = formula.update(rounds=False)
        self.carried = np.zeros((len(table.sizes), len(formula.scalars)))
        self.totals: Sequence[float] = ()
        self.shapers: list[Callable[[Any], Any]] = [lambda flat: flat] * len(table.sizes)
        self.slots: dict[str, NDArray[Any]] = {}

    def as_queued(self, limit: float) -> None:
        return None

    @np.errstate(all="ignore")
    def run(self) -> None:
        cohorts: dict[Any, list[int]] = {}
        for row, carried in enumerate(self.carried.tolist()):
            if self._table.words[row, 0] > 0:
                cohorts.setdefault(tuple(carried) if self._program.functions else row, []).append(
                    row
                )
        for rows in cohorts.values():
            self._step(rows)

    def _step(self, rows: list[int]) -> None:
        program, dtype = self._program, np.dtype(self._formula.dtype)
        sources: Any = {"setting": self._settings, "carried": self.carried[rows[0]]}
        shared = evaluate(program, functools.partial(compute, np), np.float64, sources)
        read = (int(node.source) for node in program.nodes if node.op == "load")
        loads = {i: np.stack([self.shapers[row](self._load(row, i)) for row in rows]) for i in read}
        slots = {name: slot[rows] for name, slot in self.slots.items()}
        w = Whole(loads[0].shape[1:], float(np.finfo(dtype).eps), slots)

        def ready(function: Any) -> Any:
            return lambda *operands: np.asarray(function(w, *operands), dtype)

        sources = {"load": loads, "whole": list(map(ready, program.functions))}
        known = {i: dtype.type(value) for i, value in shared.items()}
        values = evaluate(program, functools.partial(compute, np), dtype.type, sources, known)
        self.carried[rows] = carries = [shared[i] for i in program.carries]
        for column, i in program.stores:
            for row, value in zip(rows, np.broadcast_to(values[i], loads[0].shape), strict=True):
                self.shapers[row](flat := np.empty(value.size, dtype))[...] = value
                self._store(row, column, flat, carries[0])
        for name, slot in slots.items():
            self.slots[name][rows] = slot
        sums = [values[i].sum(dtype=float) for i in program.sums]
        self.totals = [*map(float, sums), *(float(values[i].max()) for i in program.peaks)]

    def _load(self, row: int, column: int) -> Any:
        name, stored, *_ = self._program.columns[column]
        found = self._memory(row, name)
        if stored == "bfloat16":
            found = (found.astype(np.uint32) << 16).view(np.float32)
        elif stored == "int8":
            scales = self._memory(row, self._formula.block_scales[name])[:, None]
            codes = encoding.in_blocks(found.astype(self._formula.dtype), np.pad)
            found = encoding.decoded(_XP, codes, scales).ravel()[: len(found)]
        return found.astype(self._formula.dtype, copy=False)

    def _store(self, row: int, column: int, flat: Any, step: float) -> None:
        name, stored, *_ = self._program.columns[column]
        if stored == "bfloat16":
            places = np.arange(len(flat), dtype=np.int32)
            flat = _XP.bits(rounded(_XP, flat, stored, places, step, column)) >> 16
        elif stored == "int8":
            blocks = encoding.in_blocks(flat, np.pad)
            noise = uniform(_XP, np.arange(blocks.size, dtype=np.int32), step, column)
            codes, scales = encoding.encoded(_XP, blocks, noise.reshape(blocks.shape))
            self._memory(row, self._formula.block_scales[name])[:] = scales[:, 0]
            flat = codes.ravel()[: len(flat)]
        self._memory(row, name)[:] = flat

    def _memory(self, row: int, name: str) -> NDArray[Any]:
        column = next(each for each in self._program.columns if each.name == name)
        dtype, size = np.dtype(column.dtype.replace("bfloat", "uint")), self._table.sizes[row]
        length = dtype.itemsize * (encoding.blocks_for(size) if column.per_block else size)
        start = int(self._table.addresses(name)[row])
        return np.frombuffer((ctypes.c_char * length).from_address(start), dtype)
