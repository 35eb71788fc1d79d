"""Where a Jacobian may not be zero, and the columns that one difference can measure together."""

from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from thalweg.kernels.memory import Vector


class Pattern:
    """Columns that share no row get one colour, greedily (Curtis, Powell and Reid, 1974)."""

    def __init__(self, given: Any, shape: tuple[int, int]) -> None:
        found = scipy.sparse.csc_array(
            given if scipy.sparse.issparse(given) else np.atleast_2d(given)
        )
        if found.shape != shape:
            raise ValueError(
                f"jac_sparsity has shape {found.shape}, and should have {shape}: "
                "a row for each residual, and a column for each variable"
            )
        found = (found != 0).tocsc()
        self._rows, self._starts, self._shape = found.indices, found.indptr, shape
        self.entries = found.nnz
        taken, colours = [0] * shape[0], []  # for each row, its colours as bits
        rows, starts = self._rows.tolist(), self._starts.tolist()
        for start, end in pairwise(starts):
            used = 0
            for row in rows[start:end]:
                used |= taken[row]
            bit = ~used & (used + 1)
            for row in rows[start:end]:
                taken[row] |= bit
            colours.append(bit.bit_length())
        self._colours = np.array(colours)

    def grouped(self, variables: Vector) -> list[Vector]:
        variables = variables[np.argsort(self._colours[variables], stable=True)]
        groups = np.split(variables, np.flatnonzero(np.diff(self._colours[variables])) + 1)
        return [group for group in groups if len(group)]

    def entries_of(self, group: Vector) -> tuple[Vector, Vector, Vector]:
        """For each entry of these columns: its place, its row, and its column's in `group`."""
        counts = self._starts[group + 1] - self._starts[group]
        owners = np.repeat(np.arange(len(group)), counts)
        places = np.arange(len(owners)) + (self._starts[group] - counts.cumsum() + counts)[owners]
        return places, self._rows[places], owners

    def matrix(self, values: Vector) -> Any:
        return scipy.sparse.csc_array((values, self._rows, self._starts), self._shape)
