"""Sums over float64 arrays, taken in order, so that NumPy gives the compiled loops' bits."""

from typing import Any

import numpy as np

from thalweg.kernels.native.routines.portable import each, interpreted_as

_AT_ONCE = 256
"""The longest rows for which NumPy's temporary matrices cost less than a call for each row."""


@interpreted_as(lambda a, b: np.add.accumulate(a * b)[-1])
def dot(a: Any, b: Any) -> Any:
    total = a[0] * b[0]
    for i in range(1, len(a)):
        total += a[i] * b[i]
    return total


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


def _update_at_once(matrix: Any, factor: float, a: Any, b: Any) -> None:
    if len(a) > _AT_ONCE:
        return update.__wrapped__(matrix, factor, a, b)  # type: ignore[attr-defined]
    outer = a[:, None] * b
    if factor != 1:
        matrix *= factor
    matrix += outer + outer.T


@interpreted_as(_update_at_once)
def update(matrix: Any, factor: float, a: Any, b: Any) -> None:
    """matrix ← factor · matrix + a bᵀ + b aᵀ."""
    for j in range(len(a)):
        row, of_b, of_a = matrix[j], a[j], b[j]
        for i in each(len(a)):
            row[i] = factor * row[i] + (of_b * b[i] + of_a * a[i])
