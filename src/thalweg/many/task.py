"""What is to be done with each of many problems."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.drivers.loop import Limits
from thalweg.drivers.result import Result
from thalweg.fitting.losses import LevenbergMarquardt
from thalweg.many.batch import Batch
from thalweg.many.results import Outline


class Task(NamedTuple):
    """`solve` runs one problem, from its objective, its start, `jac` and `bounds`. `fit` is the
    method if the function returns residuals."""

    solve: Callable[..., Result]
    description: str
    limits: Limits
    errors: str | None
    fit: LevenbergMarquardt | None = None

    @property
    def is_plain_fit(self) -> bool:
        """Whether the pool knows all of its settings."""
        has_goal = self.limits.gtol is not None or self.limits.target > -math.inf
        return self.fit is not None and self.fit.loss == "linear" and not has_goal

    @np.errstate(all="ignore")
    def objective(self, rows: NDArray[Any]) -> NDArray[Any]:
        """What is minimised, from the rows of `Function.values`."""
        if self.fit is None:
            return rows[:, 0]
        if self.fit.loss != "linear":
            rows = self.fit.softened(rows.ravel()).reshape(rows.shape)
        return np.square(rows, dtype=float).sum(1).astype(rows.dtype)

    def outline(self, batch: Batch) -> Outline:
        return Outline(batch.size, batch.dtype, batch.names, self.limits, bool(self.errors))
