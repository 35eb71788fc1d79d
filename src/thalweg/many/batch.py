"""The starts, bounds and data of many problems, as the user gave them."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.box import Bounds, make_box
from thalweg.given import as_array

_ROWS_AT_ONCE = 1 << 16


class Batch:
    """`starts`, `lowers` and `uppers` have a row for each problem, and may only seem to.
    `names` are those of the variables, if x0 was a dict."""

    def __init__(self, x0: Any, data: Any, bounds: Any) -> None:
        given = data if isinstance(data, tuple) else (data,)
        self.data = tuple(a if _is_read_in_parts(a) else as_array(a) for a in given)
        self.names = list(x0) if isinstance(x0, Mapping) else None
        starts = as_array(x0) if self.names is None else _side_by_side(x0.values(), "x0")
        if starts.dtype.kind not in "fiub" or starts.ndim > 2 or not (starts.size or len(starts.T)):
            raise ValueError(
                "x0 must be real: a row for each problem, one row for all, or a dict by name; "
                f"it is {starts.dtype} {starts.shape}"
            )
        self.dtype = np.dtype("f" if starts.dtype.char in "ef" else "d")
        self.shape = self.count, self.size = (
            _count(starts, self.data),
            np.atleast_1d(starts).shape[-1],
        )
        self.starts = np.broadcast_to(starts, self.shape)
        self.lowers, self.uppers = (np.broadcast_to(s, self.shape) for s in self._sides(bounds))

    def starts_at(self, places: NDArray[np.intp]) -> NDArray[Any]:
        """Moved into their boxes. One that is not finite stays so."""
        starts = self.starts[places].astype(self.dtype)
        inside = np.clip(starts, self.lowers[places], self.uppers[places], dtype=self.dtype)
        return np.where(np.isfinite(starts), inside, starts)

    def rows_at(self, places: NDArray[np.intp]) -> tuple[Any, ...]:
        """In memory, for rising places."""
        span, offsets = slice(places[0], places[-1] + 1), places - places[0]
        rows = (a[span] if hasattr(a, "__dlpack__") else as_array(a[span]) for a in self.data)
        rows = (as_array(a) if isinstance(a, np.ndarray) else a for a in rows)
        return tuple(a if len(a) == len(places) else a[offsets] for a in rows)

    def shaped(self, points: Any) -> Any:
        """Points, a row each, as the user knows them."""
        return (
            points if self.names is None else {k: points[..., i] for i, k in enumerate(self.names)}
        )

    def describe(self) -> str:
        """All but the data, for a checkpoint to match."""
        checksum = 0
        for first in range(0, self.count, _ROWS_AT_ONCE):
            for array in (self.starts, self.lowers, self.uppers):
                part = np.ascontiguousarray(array[first : first + _ROWS_AT_ONCE], float)
                checksum = zlib.crc32(part.data, checksum)
        return f"{self.dtype} {self.shape}, whose starts and bounds have the CRC-32 {checksum:08x}"

    def _sides(self, bounds: Any) -> tuple[Any, Any]:
        if self.names is not None and isinstance(bounds, Mapping):
            if strays := [key for key in bounds if key not in self.names]:
                raise ValueError(f"{strays[0]!r} is in bounds, but x0 has only {self.names}")
            pairs = [bounds.get(name, (None, None)) for name in self.names]
            lowers = (-math.inf if low is None else low for low, _ in pairs)
            uppers = (math.inf if high is None else high for _, high in pairs)
            bounds = Bounds(_side_by_side(lowers, "bounds"), _side_by_side(uppers, "bounds"))
        elif hasattr(bounds, "lb"):
            bounds = Bounds(bounds.lb, bounds.ub)
        is_own = isinstance(bounds, Bounds) and any(as_array(side).ndim == 2 for side in bounds)
        shape = self.shape if is_own or getattr(bounds, "ndim", 0) == 3 else self.shape[1:]
        if (box := make_box(bounds, shape, self.dtype)) is None:
            return -math.inf, math.inf
        lower, upper = (s.reshape(shape) if s.ndim else s for s in (box.lower, box.upper))
        return lower, upper


def _is_read_in_parts(array: Any) -> bool:
    """As a memory map, an HDF5 data set or a tensor is. pandas would index by its labels."""
    return hasattr(array, "shape") and not hasattr(array, "iloc")


def _side_by_side(values: Any, name: str) -> NDArray[Any]:
    columns = [as_array(value) for value in values]
    if any(column.ndim > 1 for column in columns) or len({c.size for c in columns} - {1}) > 1:
        raise ValueError(f"in a dict, {name} has one number for a name, or one for each problem")
    return np.stack(np.broadcast_arrays(*columns), -1) if columns else np.empty(0)


def _count(starts: NDArray[Any], data: tuple[Any, ...]) -> int:
    counts = {"x0": len(starts)} if starts.ndim == 2 else {}
    for i, array in enumerate(data):
        if not array.shape:
            raise ValueError(f"data[{i}] has no rows; give what all problems share in args")
        counts[f"data[{i}]"] = array.shape[0]
    if not counts:
        raise ValueError("give x0 a row for each problem, or give data that has")
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise ValueError(
            f"x0 and each array of data must have a row for each problem, but {found}. Give what "
            "all problems share in args"
        )
    return int(next(iter(counts.values())))
