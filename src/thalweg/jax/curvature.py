"""What L-BFGS and BFGS know of the curvature, as JAX arrays over flat, real vectors.

Users save these arrays, so their shapes are fixed, and the variables' widths are derived from them.
`rounding` is the least step that each variable can take, or None for the textbook method. Each step
counts as at least that long, so that a variable whose steps are rounded away still shows a width.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from thalweg.quasi_newton import BFGS, LBFGS, SHORT_MEMORY, recursion, scales
from thalweg.quasi_newton.inverse import growth_of, partner_of_step
from thalweg.quasi_newton.recursion import weigh_change, weigh_step

_FADE = 0.9
"""How much of the sums behind BFGS's widths is kept from one step to the next."""
_WITH_SUMS = 2
"""`Matrix.pairs` of a matrix that holds those sums. One that holds none has 1."""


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

    def learn(self, s: Array, y: Array, promise: Array, method: Any, rounding: Any) -> Ring:
        """A pair without positive curvature changes nothing."""
        curvature, change, memory = dot(s, y), dot(y, y), len(self.gram) // 2
        # Where units are far apart, yᵀy may overflow, and `from_widths` does without it.
        is_sound = recursion.is_sound(curvature / change if rounding is None else curvature)
        newest = jnp.where(is_sound, recursion.next_slot(self.newest, memory), self.newest)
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

    def direction(self, g: Array, fallback: Array, is_scaled: bool, rounding: Any) -> Array:
        """`fallback` scales the gradient while nothing is known."""
        products = dot(self.history, g)

        def from_identity() -> Array:
            scale = jnp.where(self.pairs > 0, self.scale if is_scaled else 1, fallback)
            out = self._first_loop(self.gram, products, scale)
            return dot(self._second_loop(self.gram, products, scale, out), self.history) - scale * g

        def from_widths() -> Array:
            s, y = 2 * self.newest, 2 * self.newest + 1
            widths = self._widths(rounding, 1)
            diagonal = _diagonal(widths, centre, trust, self.history[y], self.gram[s, y])
            # The products among the y ignore the diagonal. Those with `middle` take their place.
            gram = self.gram.at[1::2, 1::2].set(0)
            out = self._first_loop(gram, products, 1.0)
            middle = diagonal * (g - _combined(self.history, out, 1))
            out = self._second_loop(gram, dot(self.history, middle), 1.0, out)
            return _combined(self.history, out, 0) - middle

        if rounding is None:
            return from_identity()
        # A sample decides, so that variables of like scales pay for no further pass.
        sample = self._widths(rounding, len(g) // scales.SAMPLE | 1)
        centre, trust = _centre_and_trust(sample, 1 + (3 / jnp.maximum(self.pairs, 1)) ** 2)
        is_in_range = jnp.isfinite(self.gram).all() & recursion.is_sound(self.scale)
        needs_widths = (self.pairs > 0) & ((trust > 0) | ~is_in_range)
        return lax.cond(needs_widths, from_widths, from_identity)

    def _first_loop(self, gram: Array, products: Array, scale: Any) -> Any:
        known, out = (gram, products, self.newest, self.pairs, scale), jnp.zeros_like(products)
        return lax.fori_loop(0, len(out) // 2, lambda age, out: weigh_change(age, *known, out), out)

    def _second_loop(self, gram: Array, products: Array, scale: Any, out: Array) -> Any:
        known, memory = (gram, products, self.newest, self.pairs, scale), len(out) // 2
        return lax.fori_loop(0, memory, lambda k, out: weigh_step(memory - 1 - k, *known, out), out)

    def _widths(self, rounding: Array, stride: int) -> Any:
        memory = len(self.gram) // 2
        is_used = (self.newest - jnp.arange(memory)) % memory < self.pairs
        units = jnp.where(is_used, lax.rsqrt(jnp.diagonal(self.gram, 1)[::2]), 0)
        history, units = self.history[:, ::stride], jnp.repeat(units, 2)
        moved, turned = (_combined(history, units, which, 2) for which in (0, 1))
        lost = rounding[::stride] * jnp.linalg.norm(units[::2])
        return scales.from_sums(jnp, moved + lost**2, turned)


def _combined(history: Array, weights: Array, which: int, power: int = 1) -> Array:
    """The sum of a power of every weighted s (0) or y (1), in one pass over them. XLA would copy
    them for a matrix product, and is slow to reduce along the first axis."""

    def add(slot: Any, total: Array) -> Array:
        return total + (weights[2 * slot + which] * history[2 * slot + which]) ** power

    return lax.fori_loop(0, len(weights) // 2, add, jnp.zeros_like(history[0]), unroll=SHORT_MEMORY)


class Matrix(NamedTuple):
    """BFGS's inverse Hessian, whose diagonal is never less than the widths call for.

    Updates soon mend a variable's entry that is too large, but not one that is too small. The sums
    behind the widths are kept in entries of `inverse` that its symmetry leaves spare.
    """

    inverse: Array
    pairs: Array

    def learn(self, s: Array, y: Array, promise: Array, method: Any, rounding: Any) -> Matrix:
        curvature = dot(s, y)
        is_sound = recursion.is_sound(curvature)
        is_diagonal = jnp.eye(len(s), dtype=bool)
        first = jnp.where(is_diagonal, curvature / dot(y, y), 0)
        inverse = jnp.where(self.pairs > 0, self._symmetric(), first)
        growth = jnp.where((self.pairs > 0) & method.self_scaling, growth_of(promise, curvature), 1)

        rows, spare = jnp.arange(len(s)), _spare_columns(len(s))
        sums = jnp.square(jnp.stack([jnp.hypot(s, rounding), y]) * lax.rsqrt(curvature))
        if len(spare):
            sums += jnp.where(self.pairs == _WITH_SUMS, _FADE * self.inverse[rows, spare], 0)
        widths = scales.from_sums(jnp, *sums)
        centre, trust = _centre_and_trust(widths)
        least = jnp.where(trust > 0, _diagonal(widths, centre, trust, y, curvature) / growth, 0)
        inverse = jnp.where(is_diagonal, jnp.fmax(inverse, least), inverse)

        image = dot(inverse, y) / curvature
        w = partner_of_step(s, image, dot(y, image), curvature, growth)
        rows = jnp.concatenate([s, w, s]).reshape(3, -1)
        inverse = _with_spare(growth * inverse + dot(rows[:2].T, rows[1:]), sums)
        pairs = jnp.where(is_sound, _WITH_SUMS, self.pairs)
        return Matrix(jnp.where(is_sound, inverse, self.inverse), pairs)

    def direction(self, g: Array, fallback: Array, is_scaled: bool, rounding: Any) -> Array:
        return -jnp.where(self.pairs > 0, dot(self._symmetric(), g), fallback * g)

    def _symmetric(self) -> Array:
        size = len(self.inverse)
        return _with_spare(self.inverse, self.inverse[_spare_columns(size), jnp.arange(size)])


def _spare_columns(size: int) -> Array:
    """The two after the diagonal in each row, cyclically. With fewer than five variables these
    would mirror each other, so there are none, and the widths rest on the last step alone."""
    return (jnp.arange(size) + jnp.arange(1, 3 if size >= 5 else 1)[:, None]) % size


def _with_spare(matrix: Array, values: Array) -> Array:
    """By masks, which XLA fuses with other passes over the matrix, as it does not a scatter."""
    for columns, entries in zip(_spare_columns(len(matrix)), values, strict=False):
        matrix = jnp.where(jnp.arange(len(matrix)) == columns[:, None], entries[:, None], matrix)
    return matrix


def _centre_and_trust(widths: Array, chance: Any = 1) -> tuple[Array, Array]:
    """The mean of their logarithms, and the share of the variance that is not put down to chance.

    That share is positive only if the widths are unlike. Few steps leave more to `chance`.
    """
    logs = jnp.log(widths)
    return jnp.nanmean(logs), jnp.fmax(1 - chance * scales.SPREAD**2 / jnp.nanvar(logs), 0).astype(
        logs.dtype
    )


def _diagonal(widths: Array, centre: Array, trust: Array, y: Array, curvature: Array) -> Array:
    """An inverse Hessian from widths, drawn towards their centre and sized to the last step."""
    drawn = jnp.exp(trust * jnp.nan_to_num(jnp.log(widths) - centre))
    return jnp.square(drawn / jnp.linalg.norm(drawn * y * lax.rsqrt(curvature)))


def blank(method: LBFGS | BFGS, like: Array) -> Ring | Matrix:
    size, dtype = len(like), like.dtype
    if isinstance(method, BFGS):
        method.require_fit(size)
        return Matrix(jnp.zeros((size, size), dtype), jnp.zeros((), jnp.int32))
    width = 2 * (method.memory or SHORT_MEMORY)
    arrays = jnp.zeros((width, size), dtype), jnp.zeros((width, width), dtype)
    return Ring(*arrays, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), jnp.ones((), dtype))
