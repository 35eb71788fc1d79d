"""A pytree of arrays as one real vector."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp


class FlatTree:
    """Complex numbers count as two. The vector has at least single precision.

    `xp` is NumPy on the host, where JAX would compile each operation, and `jax.numpy` in a trace.
    A leaf whose type is sharded is gathered, and sharded again.
    """

    def __init__(self, like: Any) -> None:
        leaves, self.layout = jax.tree.flatten(like)
        self.shapes, self._dtypes = list(map(jnp.shape, leaves)), list(map(jnp.result_type, leaves))
        for dtype in self._dtypes:
            if not jnp.issubdtype(dtype, jnp.inexact):
                raise TypeError(f"parameters must be floating-point or complex, and one is {dtype}")
        self.dtype = jnp.result_type(jnp.float32, *(jnp.finfo(d).dtype for d in self._dtypes))
        self._shardings = [jax.typeof(leaf).sharding for leaf in leaves]
        reals = [2 if dtype.kind == "c" else 1 for dtype in self._dtypes]
        self.sizes = [math.prod(shape) * n for shape, n in zip(self.shapes, reals, strict=True)]
        if not sum(self.sizes):
            raise ValueError("params holds no floating-point numbers")

    def join(self, tree: Any, xp: Any = jnp, is_gradient: bool = False) -> Any:
        """JAX's gradient for a complex number is the conjugate of the way uphill."""
        parts = []
        for leaf, dtype in zip(self.layout.flatten_up_to(tree), self._dtypes, strict=True):
            part = xp.asarray(leaf)
            if xp is jnp and any((sharding := jax.typeof(part).sharding).spec):
                part = jax.sharding.reshard(part, sharding.update(spec=jax.P()))
            if dtype.kind == "c":
                part = xp.stack([part.real, -part.imag if is_gradient else part.imag], -1)
            parts.append(part.reshape(-1).astype(self.dtype))
        return xp.concatenate(parts)

    def split(self, vector: Any, xp: Any = jnp) -> Any:
        parts: Sequence[Any] = xp.split(vector, list(accumulate(self.sizes))[:-1])
        leaves = [
            (part[::2] + 1j * part[1::2] if dtype.kind == "c" else part)
            .reshape(shape)
            .astype(dtype)
            for part, shape, dtype in zip(parts, self.shapes, self._dtypes, strict=True)
        ]
        for i, sharding in enumerate(self._shardings):
            if xp is jnp and any(sharding.spec):
                leaves[i] = jax.sharding.reshard(leaves[i], sharding)
        return self.layout.unflatten(leaves)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    pairs = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path, simple=True, separator="."), leaf) for path, leaf in pairs]
