"""The rows of a table that momentum keeps moving, though a sparse gradient has few of them."""

import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch.internals import version_of


class CoastingRows:
    """All that have ever had a gradient, found at first from the momentum itself."""

    def __init__(self, momentum: Tensor, lengths: torch.Size, like: Tensor) -> None:
        """`lengths` are those of the gradient's sparse axes, and its values are `like` these."""
        self.lengths, length = lengths, lengths.numel()
        self._momentum, self._version = weakref.ref(momentum), version_of(momentum)
        self._places = np.full(length, -1)
        self._rows, self._count = np.empty(length, np.int64), 0
        self._values = like.new_zeros(0, *like.shape[1:])
        self._filled = torch.zeros(0, dtype=torch.int64)
        self._add(np.flatnonzero(momentum.reshape(length, -1).any(1)))

    def is_of(self, momentum: Tensor) -> bool:
        """False once anything but a step may have changed it."""
        return momentum is self._momentum() and version_of(momentum) == self._version is not None

    def spread(self, rows: NDArray[np.int64], values: Tensor) -> tuple[NDArray[Any], Tensor]:
        """All the moving rows, and a gradient for each, from one for these distinct rows."""
        self._values.index_fill_(0, self._filled, 0)
        self._add(rows[self._places[rows] < 0])
        self._filled = torch.from_numpy(self._places[rows])
        return self._rows[: self._count], self._values.index_copy_(0, self._filled, values)

    def _add(self, rows: NDArray[np.int64]) -> None:
        first, self._count = self._count, self._count + len(rows)
        self._rows[first : self._count] = rows = np.sort(rows)
        self._places[rows] = np.arange(first, self._count)
        if self._count > len(self._values):
            room = min(2 * self._count, len(self._rows))
            self._values = self._values.new_zeros(room, *self._values.shape[1:])
