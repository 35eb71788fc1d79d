"""The user's function, for points of many problems at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.given import as_array
from thalweg.many.batch import Batch
from thalweg.problem.objective import TOLERABLE

Owners = NDArray[np.int64]
"""For each point, the number of its problem among those that are loaded."""
Call = Callable[[Any, Owners], NDArray[Any]]

_CHECKED_ROUNDS = 3


class Function:
    """This one is vectorised by NumPy. Both `values` and `derivatives` give a flat row for each
    point. With `jac` True, a row of `values` is the value and then the gradient."""

    tolerable = TOLERABLE
    may_mix_rows = True
    entries_a_round = 1 << 15
    """Of the residuals: few enough for the function's temporaries to stay in the cache."""

    def __init__(self, fun: Any, jac: Any, args: Any, batch: Batch) -> None:
        if not callable(fun):
            raise TypeError(f"the objective must be a function, not {fun!r}")
        self.fun, self.jac, self.batch = fun, jac, batch
        self.args = args if isinstance(args, tuple) else (args,)
        self._like: dict[str, NDArray[Any]] = {}
        self._checks_left = _CHECKED_ROUNDS * self.may_mix_rows

    def load(self, places: NDArray[np.intp]) -> None:
        self.rows = self.batch.rows_at(places)

    def values(self, points: Any, owners: Owners) -> NDArray[Any]:
        if not self._checks_left or len(points) < 2:
            return self._isolated(self._values, points, owners)
        found = self._isolated(self._values, points.copy(), owners).copy()
        self._checks_left -= 1
        self._require_rows_apart(points, owners, found)
        return found

    def derivatives(self, points: Any, owners: Owners) -> NDArray[Any]:
        return self._isolated(self._derivatives, points, owners)

    def _values(self, points: Any, owners: Owners) -> NDArray[Any]:
        found = self._call(self.fun, points, owners)
        if self.jac is not True:
            return flat_rows(found, len(points))
        if not (isinstance(found, tuple | list) and len(found) == 2):
            raise TypeError("with jac=True, fun must return (values, gradients)")
        return np.hstack([flat_rows(found[0], len(points)), self._joined(found[1], len(points))])

    def _derivatives(self, points: Any, owners: Owners) -> NDArray[Any]:
        return self._joined(self._call(self.jac, points, owners), len(points))

    def _call(self, function: Any, points: Any, owners: Owners) -> Any:
        rows = (np.asarray(array).take(owners, 0) for array in self.rows)
        return function(self.batch.shaped(points), *rows, *self.args)

    def _joined(self, given: Any, count: int) -> NDArray[Any]:
        """Derivatives, whose last axis must be that of the variables."""
        if isinstance(given, dict) and self.batch.names:
            given = np.stack(np.broadcast_arrays(*(given[k] for k in self.batch.names)), -1)
        shape, size = np.shape(given), self.batch.size
        if size > 1 and shape[-1:] != (size,):
            raise ValueError(
                f"the derivatives have shape {shape}, whose last axis should be for the {size} "
                "variables"
            )
        return flat_rows(given, count)

    def _isolated(self, call: Call, points: Any, owners: Owners) -> NDArray[Any]:
        """With NaN for just those points at which the function raises an arithmetic error."""
        errors: list[Exception] = []

        def parts(first: int, end: int) -> list[Any]:
            try:
                return [call(points[first:end].copy(), owners[first:end])]
            except self.tolerable as error:
                errors.append(error)
                middle = (first + end) // 2
                return parts(first, middle) + parts(middle, end) if middle > first else [None]

        found = parts(0, len(points))
        for part in (part for part in found if part is not None):
            like = self._like.setdefault(call.__name__, np.full_like(part[:1], math.nan))
            if part.shape[1] != like.shape[1]:
                raise ValueError(
                    f"the function gave {like.shape[1]:,} numbers for each problem, and now "
                    f"{part.shape[1]:,}. Their number must not change"
                )
        if not errors:
            return found[0]  # type: ignore[no-any-return]
        if (blank := self._like.get(call.__name__)) is None:
            raise errors[-1]
        return np.concatenate([blank if part is None else part for part in found])

    @np.errstate(all="ignore")
    def _require_rows_apart(self, points: Any, owners: Owners, found: NDArray[Any]) -> None:
        """A row keeps its place, and all others become copies of it."""
        row = len(points) - 1 - int(np.isfinite(found[::-1]).all(1).argmax())
        copies = np.full(len(points), row)
        alone = self._isolated(self._values, points[copies], owners[copies])[row].copy()
        if not _differ(found[row], alone):
            return
        if not _differ(found[row], self._isolated(self._values, points, owners)[row]):  # by noise
            raise ValueError(
                "the function mixes problems: its result for one row changed with the other rows. "
                "Look for a sum, a mean or a maximum without axis=-1, or x[0] in place of x[:, 0]"
            )


def flat_rows(given: Any, count: int) -> NDArray[Any]:
    """Real numbers of single or double precision."""
    array = as_array(given)
    if array.dtype.kind not in "fiuc":
        raise TypeError(f"the function must return numbers, not {type(given).__name__}")
    if array.shape[:1] != (count,) or not array.size:
        raise ValueError(
            f"the function was given {count:,} points, and returned shape {array.shape}. It must "
            "return a row for each; one that is written for a single problem needs numba.njit"
        )
    code = {"e": "f", "f": "f", "F": "F", "D": "D"}.get(array.dtype.char, "d")
    return np.ascontiguousarray(array, code).reshape(count, -1).view(code.lower())


def _differ(a: NDArray[Any], b: NDArray[Any]) -> bool:
    allowed = np.finfo(a.dtype).eps ** 0.5 * np.abs(b[np.isfinite(b)]).max(initial=0)
    return not np.allclose(a, b, 0, allowed, equal_nan=True)
