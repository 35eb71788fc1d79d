"""A Jacobian by rows, for residuals that each depend on one row of the data alone.

That takes a few passes of the function where one by columns takes a pass for each variable. No
signature shows that rows are independent, so each Jacobian is checked by its residuals.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector


class ByRowsIfSound:
    """`by_rows` gives the residuals as it found them, and their Jacobian; `whole` the Jacobian."""

    def __init__(self, by_rows: Callable[[Vector], Any] | None, whole: Callable[[Vector], Any]):
        self._by_rows, self._whole = by_rows, whole
        self._factor: float | None = None
        self._largest = 0.0

    def jacobian(self, x: Vector, residuals: Vector) -> Any:
        if self._by_rows is not None:
            try:
                found, jacobian = self._by_rows(x)
                if factor := self._agreement(found, residuals):
                    return jacobian if factor == 1 else jacobian * factor
            except TypeError, ValueError, IndexError, RuntimeError:  # it needs all of its rows
                pass
            self._by_rows = None
        return self._whole(x)

    def _agreement(self, found: Vector, residuals: Vector) -> float:
        """The constant factor between them, as from a mean over the rows; or 0 if there is none."""
        eps, size = float(np.finfo(found.dtype).eps), float(np.linalg.norm(residuals))
        self._largest = max(self._largest, size)
        allowed = eps**0.5 * size + 1e3 * eps * self._largest
        if self._factor is None:
            is_same = np.linalg.norm(found - residuals) <= allowed
            self._factor = 1.0 if is_same else size / (float(np.linalg.norm(found)) or 1)
        return self._factor if np.linalg.norm(self._factor * found - residuals) <= allowed else 0.0
