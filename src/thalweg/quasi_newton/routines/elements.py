"""Single elements of a run's vectors for compiled loops, and whole ones for their NumPy twins."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from thalweg.kernels.native.routines.portable import (
    doubles,
    integers,
    interpreted_as,
    singles,
    words,
)
from thalweg.quasi_newton.frame import State

_BATCH = 1 << 18  # numbers


def item(address: int, i: int, itemsize: int) -> float:
    return doubles(address)[i] if itemsize == 8 else singles(address)[i]


def whole(state: State, address: int) -> Any:
    return _view(address, state.itemsize, state.size)


@functools.lru_cache(maxsize=256)
def _view(address: int, itemsize: int, size: int) -> Any:
    return np.frombuffer(doubles(address), f"f{itemsize}", size)


@interpreted_as(lambda state, address, out: np.copyto(out, whole(state, address)))
def load(state: State, address: int, out: Any) -> None:
    """One of the run's vectors, into an array of float64."""
    for i in range(state.size):
        out[i] = item(address, i, state.itemsize)


@interpreted_as(lambda state, address, values: np.copyto(whole(state, address), values))
def store(state: State, address: int, values: Any) -> None:
    for i in range(state.size):
        if state.itemsize == 8:
            doubles(address)[i] = values[i]
        else:
            singles(address)[i] = values[i]


def of_history(state: State, vectors: Any, variables: Any) -> Any:
    """A row for each of these vectors of the history, and a column for each variable."""
    return np.array([whole(state, words(state.history)[k])[variables] for k in vectors], float)


def list_in_heap(state: State, is_chosen: Any) -> int:
    chosen = np.flatnonzero(is_chosen)
    listed(state, len(chosen))[:] = chosen
    return len(chosen)


def listed(state: State, count: int) -> Any:
    return np.frombuffer(integers(state.heap), np.int32, count)


def batches(variables: Any, numbers_each: int) -> Iterator[Any]:
    size = max(1, _BATCH // numbers_each)
    return (variables[start : start + size] for start in range(0, len(variables), size))


def subtracted_in_turn(start: Any, terms: Any) -> Any:
    """`start`, and what is left of it after each term along the last axis."""
    return np.subtract.accumulate(np.concatenate([np.expand_dims(start, -1), terms], -1), -1)
