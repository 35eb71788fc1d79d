"""The rows that a sparse gradient on the CPU moves."""

import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch.internals import entries, version_of
from thalweg.backends.torch.steps.lane import outside
from thalweg.backends.torch.tensors import enlist
from thalweg.kernels.memory import address
from thalweg.kernels.rows import RowAdder


class SparseRows:
    """For COO gradients of `param` that are like `grad`. Given a `momentum`, every row that has
    ever had a gradient goes on moving; the first of those are found from the momentum itself."""

    rows: NDArray[np.int64]
    """The distinct rows that the last gradient moves, counted through all of its sparse axes."""

    def __init__(self, param: Tensor, grad: Tensor, momentum: Tensor | None) -> None:
        self._kind, self._lengths = _kind(param, grad), grad.shape[: grad.sparse_dim()]
        length, numbers = self._lengths.numel(), grad.shape[grad.sparse_dim() :].numel()
        self.width = numbers * (2 if grad.is_complex() else 1)
        wide = torch.promote_types(grad.dtype, torch.float32)
        self._wide = None if wide == grad.dtype else wide
        self._momentum, moving = None, None
        if momentum is not None:
            self._momentum, self._version = weakref.ref(momentum), version_of(momentum)
            moving = np.flatnonzero(momentum.reshape(length, numbers).any(1))
        dtype = str(wide).removeprefix("torch.")
        self._add = RowAdder("a sparse gradient", length, numbers, dtype, enlist, False, moving)

    def suits(self, param: Tensor, grad: Tensor) -> bool:
        """False too once anything but a step may have changed the momentum."""
        if grad.layout is not torch.sparse_coo or _kind(param, grad) != self._kind:
            return False
        if self._momentum is None:
            return True
        momentum = self._momentum()
        return momentum is not None and version_of(momentum) == self._version is not None

    def take(self, grad: Tensor, packs: bool) -> tuple[int, int, Any]:
        """The address of the rows' gradients, their `sources`, and what keeps them alive."""
        indices, values = entries(grad)
        flat = indices.numpy()
        if len(self._lengths) != 1:
            try:
                flat = np.ravel_multi_index(tuple(flat), self._lengths)
            except ValueError:  # torch does not check a sparse tensor that it is given
                raise outside(grad) from None
        wide = values if self._wide is None else values.to(self._wide)
        arrays = np.ascontiguousarray(flat), np.ascontiguousarray(wide.numpy(force=True))
        self.rows, sums = self._add(*arrays, packs or self._wide is not None)
        if self._wide is None:
            return address(sums), self._add.sources, arrays
        narrow = torch.from_numpy(sums).to(grad.dtype)
        return narrow.data_ptr(), 0, narrow

    def indices(self) -> Tensor:
        """Of `rows`, a column each."""
        return torch.from_numpy(np.array(np.unravel_index(self.rows, self._lengths)))


def _kind(param: Tensor, grad: Tensor) -> tuple[Any, ...]:
    return param.dtype, type(grad), grad.dtype, grad.is_cpu, grad.shape, grad.sparse_dim()
