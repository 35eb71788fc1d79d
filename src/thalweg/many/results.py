"""What a call for many problems returns."""

import math
import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.drivers.errors import about_unmeasured
from thalweg.drivers.loop import Limits
from thalweg.drivers.result import Result
from thalweg.fitting import pool_frame as columns
from thalweg.fitting.pool_frame import ENDING, FUN, OTHER, SCALARS
from thalweg.given import Layout, labels
from thalweg.probes.covariance import FIXED, ON_A_BOUND, UNDETERMINED
from thalweg.record.history import COLUMNS
from thalweg.solver.endings import Ending, Reason, Remark, Status

_OUT_OF_BUDGET = Remark.GRADIENT, Remark.ALLOW_MORE
_USUAL = {
    columns.PENDING: Ending(Status.STOPPED),
    columns.CONVERGED: Ending(Status.MINIMUM),
    columns.ROUNDED: Ending(Status.ROUNDING_HIDES),
    columns.NOISY: Ending(Status.NOISE_HIDES),
    columns.NO_STEPS: Ending(Status.MAX_STEPS, {}, _OUT_OF_BUDGET),
    columns.NO_EVALS: Ending(Status.MAX_EVALS, {}, _OUT_OF_BUDGET),
    columns.NO_TIME: Ending(Status.MAX_TIME),
    columns.NOT_FINITE: Ending(Status.UNDEFINED_AT_START),
}


class Outline(NamedTuple):
    """What the rows of a table mean. `names` are those of a dict as x0."""

    size: int
    dtype: np.dtype[Any]
    names: list[Any] | None
    limits: Limits
    has_errors: bool

    @property
    def width(self) -> int:
        return SCALARS + self.size * (2 + self.size * self.has_errors)

    @property
    def layout(self) -> Layout:
        return {"x": (self.size,)} if self.names is None else {str(k): () for k in self.names}


class Columns:
    """The arrays of a table with a row for each problem, which may be NumPy's or Dask's."""

    def __init__(self, table: Any, outline: Outline) -> None:
        self.table, self._outline = table, outline

    def __len__(self) -> int:
        return len(self.table)

    @property
    def x(self) -> Any:
        """(B, n); or for a dict as x0, a dict of B numbers for each name."""
        return self._shaped(self._vectors(0))

    @property
    def jac(self) -> Any:
        return self._shaped(self._vectors(1))

    @property
    def fun(self) -> Any:
        return self.table[:, FUN]

    @property
    def grad_norm(self) -> Any:
        return self.table[:, columns.GRAD_NORM]

    @property
    def nit(self) -> Any:
        return self.table[:, columns.NIT].astype(np.int64)

    @property
    def nfev(self) -> Any:
        return self.table[:, columns.NFEV].astype(np.int64)

    @property
    def covariance(self) -> Any:
        """(B, n, n), and NaN where a problem failed. None without `errors`."""
        size, has_errors = self._outline.size, self._outline.has_errors
        return self.table[:, SCALARS + 2 * size :].reshape(-1, size, size) if has_errors else None

    @property
    def stderr(self) -> Any:
        size, has_errors = self._outline.size, self._outline.has_errors
        variances = self.table[:, SCALARS + 2 * size :: size + 1]
        return self._shaped(np.sqrt(variances)) if has_errors else None

    def _vectors(self, which: int) -> Any:
        first = SCALARS + which * self._outline.size
        return self.table[:, first : first + self._outline.size]

    def _shaped(self, rows: Any) -> Any:
        names, dtype = self._outline.names, self._outline.dtype
        rows = rows if rows.dtype == dtype else rows.astype(dtype)
        return rows if names is None else {name: rows.T[i] for i, name in enumerate(names)}


class Results(Columns):
    """A row for each problem. `results[i]` and `results.best` are a `Result`.

    `endings` has the reason and the message for each code from `OTHER` on.
    """

    def __init__(
        self, table: Any, outline: Outline, endings: list[tuple[str, str]], is_fixed: Any
    ) -> None:
        super().__init__(table, outline)
        self._endings, self._is_fixed = endings, is_fixed
        self._reasons = [_USUAL[code].reason for code in range(OTHER)]
        self._reasons += [Reason(reason) for reason, _ in endings]

    @staticmethod
    def joined(parts: list[Results]) -> Results:
        table, endings = np.concatenate([part.table for part in parts]), list[tuple[str, str]]()
        splits = np.cumsum(list(map(len, parts)))[:-1]
        for part, codes in zip(parts, np.split(table[:, ENDING], splits), strict=True):
            codes[codes >= OTHER] += len(endings)
            endings += part._endings
        is_fixed = np.concatenate([part._is_fixed for part in parts])
        return Results(table, parts[0]._outline, endings, is_fixed)

    @property
    def reason(self) -> NDArray[Any]:
        return np.array(self._reasons, object)[self._codes()]

    @property
    def success(self) -> NDArray[np.bool_]:
        gtol = self._outline.limits.gtol
        return np.array([reason.is_success(gtol) for reason in self._reasons])[self._codes()]

    @property
    def best(self) -> Result:
        """The one of least value. Of those that are level to nine digits, a success comes first."""
        values = np.where(np.isfinite(self.fun), self.fun, math.inf)
        is_level = self.success & (values <= values.min() + 1e-9 * abs(values.min()))
        return self[
            int((np.where(is_level, values, math.inf) if is_level.any() else values).argmin())
        ]

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Result:
        """It has no residuals, and its history is only its last row."""
        row, outline = self.table[operator.index(index)].copy(), self._outline
        code, fun, grad_norm, fall, *counts = row[:SCALARS].tolist()
        (nit, nfev, njev), reason, size = map(int, counts), self._reasons[int(code)], outline.size
        x, jac, covariance = np.split(row[SCALARS:], [size, 2 * size])
        success, found, remark = reason.is_success(outline.limits.gtol), dict[str, Any](), ""
        if success and outline.has_errors:
            covariance = covariance.reshape(size, size)
            stderr = np.sqrt(covariance.diagonal())
            found = {"covariance": covariance, "stderr": self._shaped(stderr), "flat": x}
            names, is_fixed = labels(outline.layout), self._is_fixed[index]
            found["unmeasured"] = {
                names[i]: UNDETERMINED if stderr[i] > 0 else FIXED if is_fixed[i] else ON_A_BOUND
                for i in np.flatnonzero(~np.isfinite(stderr))
            }
            remark = about_unmeasured(found["unmeasured"])
        if code >= OTHER:
            message = self._endings[int(code) - OTHER][1]
        else:
            figures = {"fun": fun, "grad_norm": grad_norm, "fall": fall} | outline.limits._asdict()
            message = _USUAL[int(code)].adding(**figures).message + remark
        last = nit, fun, grad_norm, math.nan, nfev, math.nan
        history = {name: np.array([value]) for name, value in zip(COLUMNS, last, strict=True)}
        point = self._shaped(x), fun, self._shaped(jac), grad_norm
        ending = success, reason, message
        return Result(*point, nit, nfev, njev, *ending, history, layout=outline.layout, **found)

    def to_dataframe(self) -> Any:
        """A column for each variable and for its error; then fun, success, reason, nit and nfev."""
        import pandas as pd

        names, size = labels(self._outline.layout), self._outline.size
        found = list(zip(names, self._vectors(0).T, strict=True))
        if self._outline.has_errors:
            errors = np.sqrt(self.table[:, SCALARS + 2 * size :: size + 1]).T
            found += zip((f"{name} stderr" for name in names), errors, strict=True)
        reasons = np.array([reason.value for reason in self._reasons], object)[self._codes()]
        found += ("fun", self.fun), ("success", self.success), ("reason", pd.Categorical(reasons))
        found += ("nit", self.nit), ("nfev", self.nfev)
        return pd.concat([pd.Series(values, name=name) for name, values in found], axis=1)

    def __repr__(self) -> str:
        counts: Counter[str] = Counter()
        for reason, count in zip(self._reasons, np.bincount(self._codes()).tolist(), strict=False):
            counts[reason.value] += count
        lines = (f"{reason:>11}: {count:,}" for reason, count in (+counts).most_common())
        return "\n".join([f"{len(self):,} problems, {self.success.sum():,} solved", *lines])

    def _codes(self) -> NDArray[np.intp]:
        return self.table[:, ENDING].astype(np.intp)  # type: ignore[no-any-return]
