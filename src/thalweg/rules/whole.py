"""What a function of whole arrays is given, when a rule calls it through `ops.whole`."""

from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from thalweg.ops import Real


class Whole:
    """This one is NumPy's. Every array has a first axis for the parameters of one `shape`.

    `xp` is NumPy, torch or `jax.numpy`. `slots` has the arrays that the rule's `slots` declares.
    """

    xp: Any = np

    def __init__(
        self, shape: tuple[int, ...], eps: float, slots: MutableMapping[str, Real]
    ) -> None:
        self.shape, self.eps, self.slots = shape, eps, slots

    def mean(self, x: Real) -> Real:
        """Over each parameter."""
        return x.reshape(len(x), -1).mean(axis=1).reshape(-1, *[1] * (x.ndim - 1))

    def mean_square(self, x: Real, axis: int | None = None) -> Real:
        """Over each parameter, or along one axis."""
        if axis is None:  # by rows, which threads can share
            return self.mean(self.mean_square(x, -1)) if x.ndim > 1 else x * x
        return self._sum_of_squares(x, axis) / x.shape[axis]

    def capped(self, x: Real, most: float) -> Real:
        """It may overwrite x."""
        return np.minimum(x, most, out=x)

    def narrowed(self, x: Real, dtype: str | None) -> Real:
        """In `dtype`, where there is one. None is that whose products are fastest on the device,
        unless x has double precision."""
        return x if dtype in (None, "bfloat16") else x.astype(dtype)

    def add_product(self, weight: float, x: Real, factor: float, a: Real, b: Real) -> Real:
        """weight · x + factor · a b."""
        return weight * x + factor * (a @ b)

    def gram(self, x: Real) -> Real:
        return x @ x.mT

    def principal_axes(self, gram: Real) -> Real:
        """Largest first. The shift changes none, and keeps LAPACK from underflow at low rank."""
        trace = self.xp.einsum("kii->k", gram)[:, None, None]
        shifted = gram / self.xp.where(trace > 0, trace, 1) + self.eps * self._identity(gram)
        return self.xp.flip(self.xp.linalg.eigh(shifted)[1], (-1,))

    def taken(self, x: Real, order: Real, axis: int) -> Real:
        """With each parameter's entries along an axis in its own `order`."""
        others = [-1 if i == axis else 1 for i in range(1, x.ndim)]
        return self._take_along(x, order.reshape(len(x), *others), axis)

    def when(self, condition: Real, change: Callable[..., Real], *values: Real) -> Real:
        """`change(*values)` if a number says so, and otherwise the values, at no cost."""
        return change(*values) if condition else values

    def _sum_of_squares(self, x: Real, axis: int) -> Real:
        return (x * x).sum(axis=axis, keepdims=True)

    def _identity(self, like: Real) -> Real:
        return self.xp.eye(like.shape[-1], dtype=like.dtype)

    def _take_along(self, x: Real, order: Real, axis: int) -> Real:
        return self.xp.take_along_axis(x, order, axis)
