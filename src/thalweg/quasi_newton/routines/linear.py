"""Sums over float64 arrays, taken in order, so that NumPy gives the compiled loops' bits."""

from typing import Any

import numpy as np

from thalweg.kernels.native.routines.portable import (
    each,
    interpreted_as,
    matrix,
    unless_remote,
    vector,
)
from thalweg.ops import maximum

_AT_ONCE = 256
"""The longest rows for which NumPy's temporary matrices cost less than a call for each row."""


@interpreted_as(lambda a, b: np.add.accumulate(a * b)[-1])
def dot(a: Any, b: Any) -> Any:
    total = a[0] * b[0]
    for i in range(1, len(a)):
        total += a[i] * b[i]
    return total


@interpreted_as(lambda v: np.abs(v).max())
def largest(v: Any) -> Any:
    """Of the magnitudes, or NaN if any is."""
    most = 0.0
    for i in range(len(v)):
        most = maximum(most, abs(v[i]))
    return most


def scale(out: Any, factor: float, v: Any) -> None:
    """out ← factor · v."""
    for i in each(len(out)):
        out[i] = factor * v[i]


def add(out: Any, factor: float, v: Any) -> None:
    """out ← out + factor · v."""
    for i in each(len(out)):
        out[i] += factor * v[i]


def _combine_at_once(out: Any, weights: Any, rows: Any) -> None:
    if 1 < len(out) <= _AT_ONCE:  # NumPy would add a single column in pairs
        np.add.reduce(weights[:, None] * rows[: len(weights)], 0, out=out)
    else:
        combine.__wrapped__(out, weights, rows)  # type: ignore[attr-defined]


@interpreted_as(_combine_at_once)
def combine(out: Any, weights: Any, rows: Any) -> None:
    """out ← Σ weights[j] · rows[j]. For a symmetric matrix, that is its product with a vector."""
    scale(out, weights[0], rows[0])
    for j in range(1, len(weights)):
        add(out, weights[j], rows[j])


@unless_remote
def multiply(model: Any, v: Any, out: Any) -> None:
    """out ← H v, for the inverse Hessian H of a dense model."""
    combine(out, v, matrix(model.inverse, model.size, model.size))


@unless_remote
def set_diagonal(model: Any, diagonal: Any) -> None:
    """H ← diag(diagonal)."""
    size, flat = model.size, vector(model.inverse, model.size * model.size)
    for i in each(len(flat)):
        flat[i] = 0.0
    for j in range(size):
        flat[j * size + j] = diagonal[j]


@unless_remote
def update(model: Any, factor: float, a: Any, b: Any) -> None:
    """H ← factor · H + a bᵀ + b aᵀ."""
    _add_outer(matrix(model.inverse, model.size, model.size), factor, a, b)


def _add_outer_at_once(square: Any, factor: float, a: Any, b: Any) -> None:
    if len(a) > _AT_ONCE:
        return _add_outer.__wrapped__(square, factor, a, b)  # type: ignore[attr-defined]
    outer = a[:, None] * b
    if factor != 1:
        square *= factor
    square += outer + outer.T


@interpreted_as(_add_outer_at_once)
def _add_outer(square: Any, factor: float, a: Any, b: Any) -> None:
    for j in range(len(a)):
        row, of_b, of_a = square[j], a[j], b[j]
        for i in each(len(a)):
            row[i] = factor * row[i] + (of_b * b[i] + of_a * a[i])
