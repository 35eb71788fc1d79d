"""What L-BFGS and BFGS know of the curvature, as JAX arrays over flat, real vectors."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from thalweg.quasi_newton import BFGS, LBFGS, SHORT_MEMORY
from thalweg.quasi_newton.inverse import factors, growth_of
from thalweg.quasi_newton.recursion import weigh_change, weigh_step


def dot(a: Array, b: Array) -> Array:
    """In full precision, which an accelerator does not use unless it is asked to."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


class Ring(NamedTuple):
    """The pairs of L-BFGS. See `recursion`."""

    history: Array
    gram: Array
    newest: Array
    pairs: Array
    scale: Array

    def learn(self, s: Array, y: Array, promise: Array, method: Any) -> "Ring":
        """A pair without positive curvature changes nothing."""
        curvature, change, memory = dot(s, y), dot(y, y), len(self.gram) // 2
        is_sound = (curvature / change > 0) & (curvature / change < math.inf)
        newest = jnp.where(is_sound, (self.newest + 1) % memory, self.newest)
        old = lax.dynamic_slice_in_dim(self.history, 2 * newest, 2)
        pair = jnp.where(is_sound, jnp.stack([s, y]), old)
        history = lax.dynamic_update_slice_in_dim(self.history, pair, 2 * newest, 0)
        # The recursion reads no product of this s with an older vector.
        products = dot(history, y)
        is_y = (jnp.arange(2 * memory) == 2 * newest + 1) & is_sound
        gram = jnp.where(is_y, products[:, None], jnp.where(is_y[:, None], products, self.gram))
        pairs = jnp.minimum(self.pairs + is_sound, memory)
        return Ring(
            history, gram, newest, pairs, jnp.where(is_sound, curvature / change, self.scale)
        )

    def direction(self, g: Array, fallback: Array, is_scaled: bool) -> Array:
        """`fallback` scales the gradient while nothing is known."""
        memory, products = len(self.gram) // 2, dot(self.history, g)
        scale = jnp.where(self.pairs > 0, self.scale if is_scaled else 1, fallback)
        known = self.gram, products, self.newest, self.pairs, scale
        out = jnp.zeros_like(products)
        out = lax.fori_loop(0, memory, lambda age, out: weigh_change(age, *known, out), out)
        out = lax.fori_loop(0, memory, lambda k, out: weigh_step(memory - 1 - k, *known, out), out)
        return dot(out, self.history) - scale * g


class Matrix(NamedTuple):
    """BFGS's inverse Hessian."""

    inverse: Array
    pairs: Array

    def learn(self, s: Array, y: Array, promise: Array, method: Any) -> "Matrix":
        curvature = dot(s, y)
        is_sound = (curvature > 0) & (curvature < math.inf)
        first = curvature / dot(y, y) * jnp.eye(len(s), dtype=s.dtype)
        inverse = jnp.where(self.pairs > 0, self.inverse, first)
        growth = jnp.where((self.pairs > 0) & method.self_scaling, growth_of(promise, curvature), 1)
        left, right = factors(jnp, dot(inverse, y), s, y, curvature, growth)
        inverse = jnp.where(is_sound, growth * inverse + dot(left, right), self.inverse)
        return Matrix(inverse, self.pairs | is_sound)

    def direction(self, g: Array, fallback: Array, is_scaled: bool) -> Array:
        return -jnp.where(self.pairs > 0, dot(self.inverse, g), fallback * g)


def blank(method: LBFGS | BFGS, like: Array) -> Ring | Matrix:
    size, dtype = len(like), like.dtype
    if isinstance(method, BFGS):
        method.require_fit(size)
        return Matrix(jnp.zeros((size, size), dtype), jnp.zeros((), jnp.int32))
    width = 2 * (method.memory or SHORT_MEMORY)
    arrays = jnp.zeros((width, size), dtype), jnp.zeros((width, width), dtype)
    return Ring(*arrays, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), jnp.ones((), dtype))
