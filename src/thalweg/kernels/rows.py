"""A row-sparse gradient as the kernels need it: with each row once, and inside its array."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels.memory import address
from thalweg.kernels.native.tiers import Routines

ROUTINES = Routines("kernels.native.routines.rows", number=5, add=6)


class Rows(NamedTuple):
    """Distinct indices along the first axis, and the gradient of each of those rows."""

    indices: NDArray[np.int64]
    values: NDArray[Any]


def summed(indices: NDArray[Any], values: NDArray[Any], length: int, name: str) -> Rows:
    """`values` has a row for each of the `indices`, which may repeat, and count from either end."""
    compiled = ROUTINES.compiled()
    rows, count = indices.astype(np.int64).ravel(), indices.size  # a copy, which nobody can change
    assert len(values) == count
    if compiled:
        bits = (2 * count).bit_length()
        slots = np.zeros(count + (1 << bits), np.int64)
        distinct = compiled.number(address(rows), count, length, address(slots), bits)
    else:
        distinct, slots = _number(rows, length)
    if distinct < 0 or (indices.dtype.kind == "u" and count and indices.max() >= length):
        index = indices.flat[-1 - distinct] if distinct < 0 else indices.max()
        raise IndexError(f"{name} has the row index {index}, but there are {length} rows")
    if distinct == count:
        return Rows(rows, values)
    kind = values.dtype.char
    values = np.require(values, kind if kind in "fFD" else "D" if kind == "G" else "d", ["C", "A"])
    sums = np.empty((distinct, *values.shape[1:]), values.dtype)
    if compiled:
        sizes = values.nbytes // count, values.real.itemsize
        compiled.add(address(values), address(sums), address(slots), count, *sizes)
    else:
        _add(values, sums, slots)
    return Rows(rows[:distinct], sums)


def _number(rows: NDArray[np.int64], length: int) -> tuple[int, NDArray[np.int64]]:
    """As the routine of this name, by sorting. Returns the slots too."""
    if (is_outside := (rows < -length) | (rows >= length)).any():
        return -1 - int(is_outside.argmax()), rows
    rows[rows < 0] += length
    distinct, firsts, ranks = np.unique(rows, return_index=True, return_inverse=True)
    order = firsts.argsort()
    rows[: len(order)] = distinct[order]
    return len(order), order.argsort()[ranks]


def _add(values: NDArray[Any], sums: NDArray[Any], slots: NDArray[np.int64]) -> None:
    width = values[0].size
    sums[...] = -np.zeros((), sums.dtype)  # which, unlike +0, changes nothing that it is added to
    with np.errstate(all="ignore"):  # `at` is many times faster on flat arrays
        np.add.at(
            sums.ravel(), np.add.outer(slots * width, np.arange(width)).ravel(), values.ravel()
        )
