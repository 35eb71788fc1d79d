"""Lanes whose kernels reach the tensors through a table of addresses."""

from abc import abstractmethod
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from thalweg.backends.torch.steps.binder import ROUTINES, TensorBinder, can_bind
from thalweg.backends.torch.steps.lane import Lane, require_memory, require_shape
from thalweg.backends.torch.steps.sparse import SparseRows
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
from thalweg.kernels.sweep import NativeSweep, make_sweep
from thalweg.kernels.table import Table
from thalweg.optimizer.formula import AVERAGE

_address, _stride, _size = Tensor.data_ptr, Tensor.stride, attrgetter("nbytes")


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, x.shape, x.is_conj(), x.is_neg()


class TableLane(Lane):
    """A kernel sees a tensor as one run of real numbers, in the order of the parameter's memory.

    Every address is read again on every step. A tensor that lies otherwise is staged: copied
    before the step and, for a parameter, back after it.
    """

    takes_rows = False
    _needs_packing = True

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
        self._pinned, self._kinds = self._places(), list(map(_kind, xs))
        self.table.addresses(".x")[:] = [_address(self._staged.get(*x)) for x in enumerate(xs)]
        keys = *self.array_keys, *self.scale_keys.values()
        for (name, *_), key in zip(self.formula.columns[2:], keys, strict=True):
            self.table.addresses(name)[:] = [_address(local(e[key])) for e in self.entries]
        self._gradient_cells = self.table.addresses(".g")
        self._held: list[Any] = []
        self._idle: list[int] = []
        self._sparse: dict[int, SparseRows] = {}
        self._averages = AVERAGE in self.formula.arrays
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
            if (places := self._places()) != self._pinned and not self._follow(places):
                return False
        except TypeError, RuntimeError:  # something there is no dense tensor
            return False
        return self._take_with_care(list(map(local_gradient, self.params)))

    def update(self) -> None:
        if self._averages:
            for row in self._idle:
                self._average_the_rest(row)
            for row in self._sparse.keys() - self._idle:
                self._average_the_rest(row, self._sparse[row].indices())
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

    def _follow(self, places: tuple[list[Any], ...]) -> bool:
        """Go with parameters that have only moved, as by `p.data = p.data.clamp(0, 1)`."""
        count, xs = len(self.params), list(map(local, self.params))
        if self._staged or places[1:] != self._pinned[1:]:
            return False
        if places[0][count:] != self._pinned[0][count:] or list(map(_kind, xs)) != self._kinds:
            return False
        for x in xs:
            require_memory(x)
        self.table.addresses(".x")[:] = places[0][:count]
        self._pinned, self.has_moved = places, True
        if self._binder:
            self._binder.follow(places[0][:count])
        return True

    def _take_with_care(self, grads: list[Tensor | None]) -> bool:
        """At a few microseconds for each tensor."""
        self._idle, self._moving, self._held = [], [], []
        is_as_given = True
        for row, grad in enumerate(grads):
            param, sparse = self.params[row], self._sparse.get(row)
            if grad is None or sparse is None or not sparse.suits(param, grad):
                if not self._fits(param, grad):
                    return False
                if grad is None:
                    self.table.visit_none(row)
                    self._gradient_cells[row] = 0
                    self._idle.append(row)
                    continue
                if grad.layout == torch.strided or not self.visits_rows:
                    is_as_given &= self._take_whole(row, grad)
                    continue
                if not (self.takes_rows and local(param).is_contiguous()):
                    return False
                sparse, grad = self._rows_for(row, grad)
            self._gradient_cells[row], sources, values = sparse.take(grad, self._needs_packing)
            self.table.visit_rows(row, sparse.rows, sparse.width, sources)
            self._held.append(values)
            self._moving.append(param)
        self._table_changed()
        if is_as_given and not self._sparse:
            self._bind_from_now(grads)
        return True

    def _fits(self, param: Tensor, grad: Tensor | None) -> bool:
        """False if they need another lane. An error if none would take them."""
        if dtype_name(param) != self.kind.dtype:
            return False
        if grad is not None:
            require_shape(grad, x := local(param), "a gradient")
            if dtype_name(grad) != self.kind.gradient_dtype or not has_own_memory(grad):
                return False
            if grad.is_complex() != x.is_complex() or grad.device != x.device:
                raise TypeError(
                    f"a gradient is {grad.dtype} on {grad.device}, "
                    f"and its parameter is {x.dtype} on {x.device}"
                )
        return True

    def _take_whole(self, row: int, grad: Tensor) -> bool:
        """Returns whether it needed no staging."""
        require_memory(grad)
        self._sparse.pop(row, None)
        if not (is_as_given := lies_like(grad, self._strides[row])):
            copy = torch.empty_like(local(self.params[row]), dtype=grad.dtype)
            grad = copy.copy_(grad.detach().to_dense())
        self._gradient_cells[row] = _address(grad)
        self.table.visit_all(row)
        self._held.append(grad)
        self._moving.append(self.params[row])
        return is_as_given

    def _rows_for(self, row: int, grad: Tensor) -> tuple[SparseRows, Tensor]:
        """And the gradient in COO."""
        param, sparse, grad = self.params[row], self._sparse.get(row), grad.detach().to_sparse_coo()
        if sparse is None or not sparse.suits(param, grad):
            momentum = self.entries[row][self.array_keys[0]] if self.rows_coast else None
            sparse = self._sparse[row] = SparseRows(param, grad, momentum)
        return sparse, grad

    def _bind_from_now(self, grads: list[Tensor | None]) -> None:
        if self._awaits_binder and ROUTINES.compiled():
            dtype, cells = self.kind.gradient_dtype, self._gradient_cells
            self._binder = TensorBinder(self.params, self.entries, self._keys, dtype, cells)
            self._awaits_binder = False
        if self._binder:
            self._binder.expect(grads)
            self._bind = self._binder.bind


class KernelLane(TableLane):
    """One call of a compiled loop for each pass, on torch's own threads."""

    takes_rows = True

    def _compile(self) -> NDArray[np.float64]:
        coefficients = self.tuning.coefficients.array
        self._measure = make_sweep(self.formula.measure(), self.table, coefficients, enlist)
        self._update = make_sweep(
            self.formula.update(), self.table, coefficients, enlist, flush=True
        )
        self._needs_packing = not {type(self._measure), type(self._update)} <= {NativeSweep}
        self._largest_slot = int(self.formula.scales)
        return self._update.carried

    def measure(self) -> tuple[float, float]:
        """The gradient's sum of squares, if it is clipped, and its largest element."""
        self._measure.run()
        totals = self._measure.totals
        return totals[0], totals[self._largest_slot]

    def _launch(self) -> None:
        self._update.run()
