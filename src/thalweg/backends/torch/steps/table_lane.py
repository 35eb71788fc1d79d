"""Lanes whose kernels reach the tensors through a table of addresses."""

from abc import abstractmethod
from collections.abc import Callable
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from thalweg.backends.torch.internals import entries
from thalweg.backends.torch.steps.binder import ROUTINES, TensorBinder, can_bind
from thalweg.backends.torch.steps.coasting import CoastingRows
from thalweg.backends.torch.steps.lane import Lane, outside, require_memory, require_shape
from thalweg.backends.torch.tensors import (
    dense_strides,
    dtype_name,
    enlist,
    has_own_memory,
    is_distributed,
    lies_like,
    local,
    local_gradient,
)
from thalweg.kernels.records import CHANGED
from thalweg.kernels.rows import summed
from thalweg.kernels.sweep import make_sweep
from thalweg.kernels.table import Table

_address, _stride, _size = Tensor.data_ptr, Tensor.stride, attrgetter("nbytes")


class TableLane(Lane):
    """A kernel sees a tensor as one run of real numbers, in the order of the parameter's memory.

    Every address is read again on every step. A tensor that lies otherwise is staged: copied
    before the step and, for a parameter, back after it.
    """

    takes_rows = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_distributed = any(map(is_distributed, self.params))
        xs = list(map(local, self.params))
        self._strides = list(map(dense_strides, xs))
        self._staged = {
            row: torch.empty_like(x)
            for row, x in enumerate(xs)
            if not lies_like(x, self._strides[row])
        }
        self._pinned = self._places()
        self.table.addresses(".x")[:] = [_address(self._staged.get(*x)) for x in enumerate(xs)]
        keys = *self.array_keys, *self.scale_keys.values()
        for (name, *_), key in zip(self.formula.columns[2:], keys, strict=True):
            self.table.addresses(name)[:] = [_address(local(e[key])) for e in self.entries]
        self._gradient_cells = self.table.addresses(".g")
        self._held: list[Any] = []
        self._idle: list[tuple[int, Tensor | None]] = []
        self._coasting: dict[int, CoastingRows] = {}
        self._moving = self.params
        self._binder: TensorBinder | None = None
        is_plain = not (self._is_distributed or self._staged or any(x.is_complex() for x in xs))
        self._awaits_binder = is_plain and can_bind(xs[0])
        self._bind: Callable[[], int] | None = None
        """Set while the last gradients needed no staging."""

    def _prepare(self) -> NDArray[np.float64]:
        sizes = [local(p).numel() * (2 if p.is_complex() else 1) for p in self.params]
        self.table = Table(self.formula.columns, sizes)
        return self._compile()

    @abstractmethod
    def _compile(self) -> NDArray[np.float64]:
        """Make the kernels for `table`, and return `carried`."""

    @abstractmethod
    def _launch(self) -> None:
        """Run the update."""

    def _table_changed(self) -> None:
        """For a lane that keeps a copy."""

    def take(self) -> bool:
        if self._lost:
            return False
        if self._bind and (outcome := self._bind()):
            if outcome == CHANGED:
                self._table_changed()
            return True
        self._bind = None
        try:
            if self._places() != self._pinned:
                return False
        except TypeError, RuntimeError:  # something there is no dense tensor
            return False
        return self._take_with_care(list(map(local_gradient, self.params)))

    def update(self) -> None:
        for row, visited in self._idle:
            self._average_the_rest(row, visited)
        for row, copy in self._staged.items():
            copy.copy_(local(self.params[row]).detach())
        self._launch()
        for row, copy in self._staged.items():
            local(self.params[row]).detach().copy_(copy)
        increment_version(self._moving)  # so that autograd refuses a graph made before the step

    def release(self) -> None:
        self._held = []
        if self._binder:
            self._binder.release()

    def _places(self) -> tuple[list[Any], ...]:
        xs, state = self.params, self._state()
        if self._is_distributed:
            xs, state = list(map(local, xs)), list(map(local, state))
        return list(map(_address, xs + state)), list(map(_stride, xs)), list(map(_size, xs))

    def _take_with_care(self, grads: list[Tensor | None]) -> bool:
        """At a few microseconds for each tensor."""
        self._idle, self._moving = [], []
        table, ready, indices = self.table, list(grads), []
        for row, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
            if dtype_name(param) != self.kind.dtype:
                return False
            if grad is None:
                table.visit_none(row)
                self._idle.append((row, None))
                continue
            x, strides = local(param), self._strides[row]
            require_shape(grad, x, "a gradient")
            if dtype_name(grad) != self.kind.gradient_dtype or not has_own_memory(grad):
                return False
            if grad.is_complex() != x.is_complex() or grad.device != x.device:
                raise TypeError(
                    f"a gradient is {grad.dtype} on {grad.device}, "
                    f"and its parameter is {x.dtype} on {x.device}"
                )
            self._moving.append(param)
            if grad.layout != torch.strided and self.visits_rows:
                if not (self.takes_rows and x.is_contiguous()):
                    return False
                ready[row], visited, rows = self._visit_rows(row, grad)
                indices.append(rows)
                self._idle.append((row, visited))
                continue
            require_memory(grad)
            self._coasting.pop(row, None)
            if not lies_like(grad, strides):
                copy = torch.empty_like(x, dtype=grad.dtype)
                ready[row] = copy.copy_(grad.detach().to_dense())
            table.visit_all(row)
        self._held = [*ready, *indices]
        self._gradient_cells[:] = [0 if g is None else _address(g) for g in ready]
        self._table_changed()
        if self._awaits_binder and ROUTINES.compiled():
            self._awaits_binder, cells, dtype = (
                False,
                self._gradient_cells,
                self.kind.gradient_dtype,
            )
            self._binder = TensorBinder(self.params, self.entries, self._keys, dtype, cells)
        if self._binder and not self._coasting and all(map(is_, ready, grads)):
            self._binder.expect(grads)
            self._bind = self._binder.bind
        return True

    def _visit_rows(self, row: int, grad: Tensor) -> tuple[Tensor, Tensor, NDArray[np.int64]]:
        grad = grad.detach().to_sparse_coo()
        visited, values = entries(grad)
        lengths = grad.shape[: len(visited)]
        try:
            indices = np.ravel_multi_index(tuple(visited.numpy()), lengths)
        except ValueError:  # torch does not check a sparse tensor that it is given
            raise outside(grad) from None
        wide = values.to(torch.promote_types(values.dtype, torch.float32)).numpy(force=True)
        rows, sums = summed(indices, wide, lengths.numel(), "a sparse gradient")
        width = values.shape[1:].numel() * (2 if values.is_complex() else 1)
        values = torch.from_numpy(sums).to(values.dtype).contiguous()
        if self.rows_coast:
            momentum, coasting = self.entries[row][self.array_keys[0]], self._coasting.get(row)
            is_alike = coasting is not None and coasting.lengths == lengths
            if coasting is None or not (is_alike and coasting.is_of(momentum)):
                coasting = self._coasting[row] = CoastingRows(momentum, lengths, values)
            rows, values = coasting.spread(rows, values)
            if self.tuning.rule.average is not None:
                visited = torch.from_numpy(np.array(np.unravel_index(rows, lengths)))
        self.table.visit_rows(row, rows, width)
        return values, visited, rows


class KernelLane(TableLane):
    """One call of a compiled loop for each pass, on torch's own threads."""

    takes_rows = True

    def _compile(self) -> NDArray[np.float64]:
        coefficients = self.tuning.coefficients.array
        self._measure = make_sweep(self.formula.measure(), self.table, coefficients, enlist)
        self._update = make_sweep(
            self.formula.update(), self.table, coefficients, enlist, flush=True
        )
        self._largest_slot = int(self.formula.scales)
        return self._update.carried

    def measure(self) -> tuple[float, float]:
        """The gradient's sum of squares, if it is clipped, and its largest element."""
        self._measure.run()
        totals = self._measure.totals
        return totals[0], totals[self._largest_slot]

    def _launch(self) -> None:
        self._update.run()
