"""Residuals over a pytree or a module, and their Jacobian in pieces of bounded size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thalweg.backends.base import Backend
from thalweg.backends.jax.loss import Loss
from thalweg.backends.rows import ByRowsIfSound
from thalweg.given import Layout
from thalweg.kernels.memory import Vector
from thalweg.problem.residuals import require_room

_PIECE = 1 << 20
"""Entries of the Jacobian that are computed at a time."""
_MOST_COPIES = 32
"""Of the function's own intermediate values, in one piece."""


def flat_residuals(tree: Any) -> Array:
    parts = list(map(jnp.asarray, jax.tree.leaves(tree)))
    if not parts:
        raise ValueError("the function returned no residuals")
    reals = [jnp.stack([p.real, p.imag], -1) if jnp.iscomplexobj(p) else p for p in parts]
    return jnp.concatenate([part.reshape(-1) for part in reals])


class ResidualFunction(Backend):
    def __init__(self, problem: Loss) -> None:
        self._problem, self._evaluate = problem, jax.jit(self._flat)
        self._last: tuple[bytes, Vector] | None = None

    def __call__(self, x: Vector) -> Vector:
        self._last = x.tobytes(), np.asarray(self._evaluate(x, self._problem.inputs))
        return self._last[1]

    def jacobian(self, x: Vector) -> Any:
        residuals = self._last[1] if self._last and self._last[0] == x.tobytes() else self(x)
        require_room(len(residuals), len(x))
        return self._source.jacobian(x, residuals)

    def present(self, x: Vector) -> Any:
        return self._problem.present(x)

    def layout(self) -> Layout:
        return self._problem.names()

    def made_for(self) -> dict[str, str]:
        return {"function": "thalweg.jax.least_squares", "shape": self._problem.layout()}

    @functools.cached_property
    def _source(self) -> ByRowsIfSound:
        assert self._last is not None
        inputs, rows, size = self._problem.inputs, len(self._last[1]), self._problem.start.size

        def on_host(function: Callable[..., Any]) -> Callable[[Vector], Any]:
            compiled = jax.jit(function)
            return lambda x: jax.tree.map(np.asarray, compiled(x, inputs))

        lengths = [
            len(each) for each in inputs if each.ndim and len(each) and rows % len(each) == 0
        ]
        length = max(lengths, default=0)
        by_rows = on_host(functools.partial(self._by_rows, length, rows))
        pays = length > 1 and 4 * rows // length < size
        return ByRowsIfSound(
            by_rows if pays else None, on_host(functools.partial(self._whole, rows))
        )

    def _flat(self, x: Array, inputs: list[Array]) -> Array:
        return flat_residuals(self._problem.call(x, inputs))

    def _whole(self, rows: int, x: Array, inputs: list[Array]) -> Array:
        function, size = functools.partial(self._flat, inputs=inputs), len(x)
        copies = min(max(_PIECE // max(rows, size), 1), _MOST_COPIES)
        if size <= rows:
            _, along = jax.linearize(function, x)
            units = functools.partial(jax.nn.one_hot, num_classes=size, dtype=x.dtype)
            return lax.map(lambda i: along(units(i)), jnp.arange(size), batch_size=copies).T
        found, back = jax.vjp(function, x)
        units = functools.partial(jax.nn.one_hot, num_classes=rows, dtype=found.dtype)
        return lax.map(lambda i: back(units(i))[0], jnp.arange(rows), batch_size=copies)

    def _by_rows(
        self, length: int, rows: int, x: Array, inputs: list[Array]
    ) -> tuple[Array, Array]:
        data = {i: each for i, each in enumerate(inputs) if each.ndim and len(each) == length}

        def of_row(row: dict[int, Array]) -> tuple[Array, Array]:
            own = [row[i][None] if i in row else each for i, each in enumerate(inputs)]
            return jax.jacrev(lambda x: (self._flat(x, own),) * 2, has_aux=True)(x)

        at_once = min(max(_PIECE * length // (rows * len(x)), 1), length)
        jacobian, found = lax.map(of_row, data, batch_size=at_once)
        return found.reshape(rows), jacobian.reshape(rows, len(x))
