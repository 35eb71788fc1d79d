"""NumPy arrays of one precision: their state, and the two passes of a step over them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels.memory import aligned_zeros
from thalweg.kernels.native import team
from thalweg.kernels.sweep import Sweep, has_kernel, make_sweep
from thalweg.kernels.table import Table
from thalweg.optimizer.coefficients import Coefficients
from thalweg.optimizer.formula import Formula
from thalweg.optimizer.interpreted import InterpretedUpdate
from thalweg.program import encoding


class Group:
    """The owner points the table's ".x" and ".g" columns at the parameters and gradients."""

    def __init__(
        self,
        formula: Formula,
        coefficients: Coefficients,
        sizes: Sequence[int],
        enlist: team.Enlist = team.enlist,
    ) -> None:
        self.limit, self.scalar_names = formula.limit, tuple(formula.scalars)
        self._starts = dict.fromkeys(formula.arrays, [0, *accumulate(sizes)])  # noqa: RUF024
        self.state = {
            name: _filled(sum(sizes), dtype, formula.initial.get(name, 0.0))
            for name, dtype in formula.arrays.items()
        }
        self.block_scales = tuple(formula.block_scales.values())
        for name, scale in formula.block_scales.items():
            self._starts[scale] = starts = [0, *accumulate(map(encoding.blocks_for, sizes))]
            first = encoding.constant(formula.initial[name])[1]
            self.state[scale] = _filled(starts[-1], "float32", first)
        self.table = Table(formula.columns, sizes)
        for name in self.state:
            for row in range(len(sizes)):
                self.table.point(name, self.state_of(row, name), row)

        self.measure = make_sweep(formula.measure(), self.table, coefficients.array, enlist)
        self.update: Sweep
        program = formula.update()
        if program.functions or (program.has_blocks and not has_kernel(program)):
            self.update = InterpretedUpdate(formula, self.table, coefficients.array)
        else:
            self.update = make_sweep(program, self.table, coefficients.array, enlist, flush=True)
        self.takes_rows = not (program.functions or program.has_blocks)
        self.update.carried[:] = list(formula.scalars.values())
        self.largest_slot = int(formula.scales)
        """Where `measure.totals` has the largest element. The sum of squares comes before it."""

    def state_of(self, row: int, name: str) -> NDArray[Any]:
        """One array's part of a piece of state, flat."""
        return self.state[name][self._starts[name][row] : self._starts[name][row + 1]]


def _filled(size: int, dtype: str, value: float) -> NDArray[Any]:
    if dtype == "bfloat16":  # which NumPy lacks: it is the upper half of a float32
        dtype, value = "uint16", int(np.float32(value).view(np.uint32)) >> 16
    elif dtype == "int8":
        value = encoding.constant(value)[0]
    array = aligned_zeros(size, dtype)
    if value:
        array.fill(value)
    return array
