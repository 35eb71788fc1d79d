"""Row-sparse gradients, and averages that catch up with the steps that a row sat out."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.given import as_array
from thalweg.rules.options import toward

_FORGOTTEN = -800.0  # a logarithm whose exponential is zero


class Rows(NamedTuple):
    """Indices along the first axis, which may repeat, and a gradient for each."""

    indices: NDArray[Any]
    values: NDArray[Any]


def as_rows(gradient: Any, shape: tuple[int, ...], name: str) -> Rows | None:
    """The rows of a sparse gradient for an array of `shape`, or None for a dense gradient."""
    if isinstance(gradient, tuple) and len(gradient) == 2 and shape:
        indices, values = map(as_array, gradient)
        is_dense = shape[0] == 2 and indices.shape == values.shape == shape[1:]
        return None if is_dense else _from_pair(indices, values, shape, name)
    sparse = sys.modules.get("scipy.sparse")
    return _from_matrix(gradient, shape, name) if sparse and sparse.issparse(gradient) else None


def _from_pair(
    indices: NDArray[Any], values: NDArray[Any], shape: tuple[int, ...], name: str
) -> Rows:
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(f"the row indices of {name} must be integers, not {indices.dtype}")
    if values.shape != indices.shape + shape[1:] and (indices.size or values.size):
        raise ValueError(
            f"the rows of {name} must have shape {indices.shape + shape[1:]}, not {values.shape}"
        )
    if values.dtype.kind not in "fiuc":
        raise TypeError(f"{name} must hold numbers, not {values.dtype}")
    return Rows(indices, values)


def _from_matrix(matrix: Any, shape: tuple[int, ...], name: str) -> Rows:
    is_vector = len(shape) == 1 and matrix.shape in ((1, *shape), (*shape, 1))
    if matrix.shape != shape and not is_vector:
        raise ValueError(f"{name} must have shape {shape}, not {matrix.shape}")
    entries = matrix.tocoo()
    coords = (sum(entries.coords),) if is_vector else entries.coords  # one of the two is zero
    rows, packed_rows = np.unique(coords[0], return_inverse=True)
    values = np.zeros((len(rows), *shape[1:]), entries.dtype)
    np.add.at(values, (packed_rows, *coords[1:]), entries.data)
    return _from_pair(rows, values, shape, name)


def log_kept(share: float) -> float:
    """The logarithm of what an average keeps of itself when the newest iterate takes `share`."""
    return math.log1p(-share) if share < 1 else _FORGOTTEN


def caught_up(average: NDArray[Any], x: NDArray[Any], lag: NDArray[np.float64]) -> NDArray[Any]:
    """The average of rows that have stood still at `x`; `lag` sums `log_kept` over those steps."""
    share = -np.expm1(lag).reshape(-1, *[1] * (x.ndim - 1))
    return np.asarray(toward(average, x, share), average.dtype)
