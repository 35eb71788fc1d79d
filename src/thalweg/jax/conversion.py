"""A state of optax's, as the state of the same transformations here."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from thalweg.backends.jax.step import RuleState, Tree
from thalweg.jax.quasi_newton import DirectionState, SearchState

_OURS = RuleState, SearchState, DirectionState


def from_optax(state: Any, like: Any) -> Any:
    """`state` came from optax, and `like` from the `init` of the same program with this import.

    Moments and counts carry over, as does all that belongs to optax's other transformations.
    `lbfgs` starts without a history.
    """
    try:
        return jax.tree.map(_converted, like, state, is_leaf=lambda node: isinstance(node, _OURS))
    except ValueError as error:
        raise ValueError(f"the state is not of the same transformations as like: {error}") from None


def _converted(like: Any, state: Any) -> Any:
    if not isinstance(like, RuleState):
        return like if isinstance(like, _OURS) else state
    if isinstance(state, RuleState):
        return state
    found = dict(_fields(state))
    count = found.pop("count", int(bool(found)))  # only its first step tells momentum apart
    if found.keys() != like.moments.keys():
        raise ValueError(f"it has {sorted(found)}, where like has {sorted(like.moments)}")
    moments = jax.tree.map(_conformed, like.moments, found)
    return like._replace(count=jnp.asarray(count, like.count.dtype), moments=moments)


def _fields(state: Any) -> Iterator[tuple[str, Tree]]:
    """Of the links of a chain."""
    if not isinstance(state, tuple):
        raise ValueError(f"it has a {type(state).__name__} in place of an optimizer's state")
    for name, value in zip(getattr(state, "_fields", [None] * len(state)), state, strict=True):
        yield from _fields(value) if name in (None, "inner_state") else [(name, value)]


def _conformed(like: Any, found: Any) -> Any:
    if jnp.shape(found) != like.shape:
        raise ValueError(f"a moment has shape {jnp.shape(found)}, and should have {like.shape}")
    return jnp.asarray(found if jnp.iscomplexobj(like) else jnp.real(found), like.dtype)
