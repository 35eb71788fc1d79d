"""A rule's functions of whole arrays, in JAX: each on a stack of one parameter."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from thalweg.ops import Real
from thalweg.rules.whole import Whole


class ArrayWhole(Whole):
    xp = jnp

    def __init__(self, shape: tuple[int, ...], dtype: Any, slots: Mapping[str, Array]) -> None:
        stacks = {name: slot[None] for name, slot in slots.items()}
        super().__init__(shape, float(jnp.finfo(dtype).eps), stacks)
        self._dtype = dtype

    def call(self, function: Callable[..., Any], are_arrays: list[bool], *operands: Real) -> Real:
        pairs = zip(operands, are_arrays, strict=True)
        given = (jnp.broadcast_to(a, (1, *self.shape)) if is_array else a for a, is_array in pairs)
        found = function(self, *given)
        return found[0].astype(self._dtype) if jnp.ndim(found) else float(found)

    def capped(self, x: Array, most: float) -> Array:
        return jnp.minimum(x, most)

    def narrowed(self, x: Array, dtype: str | None) -> Array:
        if dtype is None and x.dtype != jnp.float64 and jax.default_backend() != "cpu":
            dtype = "bfloat16"
        return x if dtype is None else x.astype(dtype)

    def when(self, condition: Real, change: Callable[..., Real], *values: Real) -> Real:
        return jax.lax.cond(condition, change, lambda *same: same, *values)
