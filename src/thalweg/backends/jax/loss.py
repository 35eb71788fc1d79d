"""A loss over a pytree or a module, as a function of one vector."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from thalweg.backends.jax.flat import FlatTree, named_leaves
from thalweg.box import Bounds, joined
from thalweg.given import Layout
from thalweg.kernels.memory import Vector
from thalweg.record.history import COLUMNS

Tree = Any


class Parted:
    """A pytree's leaves that pass a test, and the way to put others in their places."""

    def __init__(self, tree: Tree, test: Callable[[Any], bool]) -> None:
        self._leaves, self._layout = jax.tree.flatten(tree)
        self.is_chosen = list(map(test, self._leaves))
        self.chosen = [leaf for leaf in self._leaves if test(leaf)]

    def whole(self, chosen: list[Any]) -> Tree:
        given, pairs = iter(chosen), zip(self._leaves, self.is_chosen, strict=True)
        return self._layout.unflatten(
            [next(given) if is_chosen else leaf for leaf, is_chosen in pairs]
        )

    def alike(self, prefix: Tree) -> list[Any]:
        """For each chosen leaf, its value in a tree that may stop short of the leaves."""
        whole = jax.tree.broadcast(prefix, self.whole(self.chosen), is_leaf=lambda x: x is None)
        pairs = zip(self._layout.flatten_up_to(whole), self.is_chosen, strict=True)
        return [leaf for leaf, is_chosen in pairs if is_chosen]


class Loss:
    """Arrays that the loss needs, other than the variables, are arguments of what is compiled, as
    `inputs`, so that they are not copied into its code."""

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Tree,
        args: tuple[Any, ...],
        has_aux: bool = False,
        batch: Callable[..., Any] | None = None,
        key: Any = None,
    ) -> None:
        self._loss, self._has_aux, self.batch = loss, has_aux, batch
        self._graph, fixed = None, None
        self._nnx = sys.modules.get("flax.nnx")
        if self._nnx and any(_holds(params, self._nnx.Module)):
            self._graph, params, fixed = self._nnx.split(params, self._nnx.Param, ...)
        # An Equinox module has settings and counters among its leaves.
        equinox = sys.modules.get("equinox")
        is_mixed = equinox is not None and any(_holds(params, equinox.Module))
        self._params = Parted(params, _is_inexact_array if is_mixed else lambda _: True)
        leaves = [float(x) if type(x) is int else x for x in self._params.chosen]
        self.flat = FlatTree(leaves)
        self.start: Vector = self.flat.join(leaves, np)
        self._fixed, self._inputs = fixed, Parted((args, fixed, key), is_array)
        self.inputs = jax.device_put(self._inputs.chosen)
        self.terms: list[str] = []
        """The names of the terms of the loss, once it has been traced."""

    def evaluate(
        self, x: Array, step: Array, inputs: list[Array]
    ) -> tuple[Array, Array, list[Array]]:
        """The loss, its gradient and its terms."""
        args, fixed, key = self._inputs.whole(inputs)
        if self.batch is not None:
            drawn = self.batch(jax.random.fold_in(key, step), step, *args)
            args = drawn if isinstance(drawn, tuple) else (drawn,)

        def loss(leaves: list[Array]) -> tuple[Array, list[Array]]:
            result = self._loss(self._assembled(leaves, fixed), *args)
            if self._has_aux != (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    "loss must return a pair (loss, terms) if and only if has_aux is set"
                )
            value, aux = result if self._has_aux else (result, None)
            return _number(value, "the loss").astype(float), self._named_terms(aux)

        (value, terms), grads = jax.value_and_grad(loss, has_aux=True)(self.flat.split(x))
        return value, self.flat.join(grads, is_gradient=True), terms

    def call(self, x: Array, inputs: list[Array]) -> Any:
        """What the function returns, as it is."""
        args, fixed, _ = self._inputs.whole(inputs)
        return self._loss(self._assembled(self.flat.split(x), fixed), *args)

    def names(self) -> Layout:
        params = self._params
        return {
            name or "x": (*jnp.shape(leaf), 2) if jnp.iscomplexobj(leaf) else jnp.shape(leaf)
            for (name, leaf), is_chosen in zip(
                named_leaves(params.whole(params.chosen)), params.is_chosen, strict=True
            )
            if is_chosen
        }

    def present(self, x: Vector) -> Tree:
        """A vector as the user's kind of parameters."""
        return self._assembled(jax.device_put(self.flat.split(x, np)), self._fixed)

    def layout(self) -> str:
        return f"{self.flat.dtype} {', '.join(map(str, self.flat.shapes))}"

    def bounds(self, given: Any) -> Bounds | None:
        if given is None:
            return None
        if jax.tree_util.all_leaves([self._params.whole(self._params.chosen)]):
            each = [given]  # one array, which takes every form that `thalweg.minimize` does
        elif isinstance(given, tuple | list) and len(given) == 2:
            each = list(map(Bounds, *map(self._params.alike, given)))
        else:
            raise ValueError("bounds must be (lower, upper), each None, a number or a pytree")
        dtypes = (
            np.dtype(complex) if jnp.iscomplexobj(x) else self.flat.dtype
            for x in self._params.chosen
        )
        return joined(zip(each, self.flat.shapes, dtypes, strict=True))

    def _assembled(self, leaves: list[Array], fixed: Tree) -> Tree:
        params = self._params.whole(leaves)
        if self._nnx is None or self._graph is None:
            return params
        return self._nnx.merge(self._graph, params, fixed, copy=True)

    def _named_terms(self, aux: Tree) -> list[Array]:
        found = named_leaves(aux)
        self.terms = [name if name[:1].isalpha() else f"aux{name}" for name, _ in found]
        if taken := set(self.terms) & set(COLUMNS):
            raise ValueError(f"the history has its own column {min(taken)!r}; rename that term")
        return [
            _number(term, f"the term {name}")
            for name, (_, term) in zip(self.terms, found, strict=True)
        ]


def _holds(tree: Tree, kind: type) -> list[bool]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [isinstance(node, kind) for node in nodes]


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    )


def _is_inexact_array(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _number(value: Any, name: str) -> Array:
    if (
        not isinstance(value, jax.Array | float | int)
        or jnp.size(value) != 1
        or jnp.iscomplexobj(value)
    ):
        raise TypeError(f"{name} must be one real number, not {value!r}")
    return jnp.reshape(value, ())
