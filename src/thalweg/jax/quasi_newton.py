"""L-BFGS and BFGS as optax transformations, in three ways of sizing their steps."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thalweg.backends.jax.flat import FlatTree
from thalweg.jax.curvature import Matrix, Ring, blank, dot
from thalweg.quasi_newton import BFGS, LBFGS, line_search
from thalweg.quasi_newton.line_search import ROUNDINGS, Sample, Search, Wolfe
from thalweg.schedules import value_at

Tree = Any

_SEARCH = jax.tree.structure(line_search.begin(Wolfe(), 0.0, 0.0, 0.0))


class Anchor(NamedTuple):
    """The point that the last search began at, and what that search learnt of its line."""

    point: Tree
    gradient: Array
    y_scale: Array
    """Zero if there is nothing to learn."""
    promise: Array


class SearchState(NamedTuple):
    """`value` and `grad` are at the end of the step, for `optax.value_and_grad_from_state`."""

    count: Array
    model: Ring | Matrix
    anchor: Anchor
    value: Array
    grad: Tree
    learning_rate: Array
    """The length of the last step along its direction. Zero if the search found nothing."""
    num_linesearch_steps: Array


class TrialState(NamedTuple):
    count: Array
    model: Ring | Matrix
    anchor: Anchor
    direction: Array
    search: Array


class DirectionState(NamedTuple):
    count: Array
    model: Ring | Matrix
    anchor: Anchor


@dataclasses.dataclass(frozen=True, eq=False)
class Directions:
    """Steps of the size `rate`, with no search."""

    method: LBFGS | BFGS
    rate: Any = 1.0
    is_scaled: bool = True

    def init(self, params: Tree) -> Any:
        flat = FlatTree(params)
        zeros = jnp.zeros(sum(flat.sizes), flat.dtype)
        point = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), params)
        anchor = Anchor(point, zeros, jnp.zeros((), flat.dtype), jnp.zeros((), flat.dtype))
        return DirectionState(jnp.zeros((), jnp.int32), blank(self.method, zeros), anchor)

    def update(self, updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        flat = _flat(params)
        g = flat.join(updates)
        model, d = self._aim(state.model, state.anchor, flat, flat.join(params), g)
        step = self._first_step(state.count, flat)
        anchor = Anchor(
            _like(state.anchor.point, params), g, jnp.ones_like(step), -(step**2) * dot(g, d)
        )
        return flat.split(step * d), DirectionState(state.count + 1, model, anchor)

    def _aim(
        self, model: Any, anchor: Anchor, flat: FlatTree, x: Array, g: Array, rounding: Any = None
    ) -> tuple[Any, Array]:
        """Given the `rounding` of x, the model learns the variables' scales."""
        s, y = x - flat.join(anchor.point), (g - anchor.gradient) * anchor.y_scale
        model = model.learn(s, y, anchor.promise, self.method, rounding)
        fallback = lax.cond(model.pairs > 0, lambda g: jnp.ones((), g.dtype), _unit_step, g)
        return model, model.direction(g, fallback, self.is_scaled, rounding)

    def _first_step(self, count: Array, flat: FlatTree) -> Array:
        return jnp.asarray(value_at(self.rate, count), flat.dtype)

    def _begin(self, value: Array, slope: Array, step: Array) -> Array:
        noise = ROUNDINGS * jnp.finfo(slope.dtype).eps * abs(value)
        wolfe = Wolfe(self.method.c1, self.method.c2)
        return _packed(line_search.begin(wolfe, value, slope, noise, step), slope.dtype)


class Searches(Directions):
    """Each update is a whole search along the direction, which calls `value_fn`."""

    def init(self, params: Tree) -> SearchState:
        count, model, anchor = super().init(params)
        grad, dtype = jax.tree.map(jnp.zeros_like, anchor.point), anchor.gradient.dtype
        value, step = jnp.full((), jnp.inf, dtype), jnp.zeros((), dtype)
        return SearchState(count, model, anchor, value, grad, step, jnp.zeros_like(count))

    def update(  # type: ignore[override]
        self,
        updates: Tree,
        state: SearchState,
        params: Tree = None,
        *,
        value: Any,
        value_fn: Callable[..., Any],
        grad: Tree = None,
        **extra: Any,
    ) -> tuple[Tree, SearchState]:
        flat, keywords = _flat(params), _accepted_by(value_fn, extra)
        x, g, value = flat.join(params), flat.join(updates), jnp.asarray(value, flat.dtype)
        rounding = _rounding(flat, params) if self.is_scaled else None
        model, d = self._aim(state.model, state.anchor, flat, x, g, rounding)
        first_g = g if grad is None else flat.join(grad)
        evaluate = jax.value_and_grad(lambda point: value_fn(point, **keywords))

        def try_step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            search = _unpacked(carry[0])
            trial_value, trial_grad = evaluate(flat.split(x + search.step * d))
            trial_value, trial_g = trial_value.astype(flat.dtype), flat.join(trial_grad, jnp, True)
            slope = dot(trial_g, d)
            is_accepted = line_search.accepts(search, trial_value, slope)
            onward = _packed(line_search.advance(search, trial_value, slope), flat.dtype)
            return (
                jnp.where(is_accepted, carry[0], onward),
                is_accepted,
                trial_value,
                slope,
                trial_g,
            )

        slope = dot(first_g, d)
        start = self._begin(value, slope, self._first_step(state.count, flat))
        packed, is_accepted, end_value, end_slope, end_g = lax.while_loop(
            lambda carry: ~carry[1] & line_search.is_open(_unpacked(carry[0])),
            try_step,
            (start, jnp.array(False), value, slope, first_g),
        )
        search = _unpacked(packed)
        step = jnp.where(is_accepted, search.step, 0)
        *_, y_scale = line_search.lessons(search, Sample(search.step, end_value, end_slope))
        y_scale = jnp.where(is_accepted, y_scale, 0)
        # A gradient that is not finite gives a step that shows it, since nothing can be raised.
        move = jnp.where(is_accepted, step * d, 0 * first_g + 0 * value)
        return flat.split(move), SearchState(
            state.count + 1,
            model._replace(pairs=model.pairs * is_accepted),
            Anchor(_like(state.anchor.point, params), g, y_scale, -(step**2) * slope),
            jnp.where(is_accepted, end_value, value),
            _downhill_is_negative(flat, jnp.where(is_accepted, end_g, first_g)),
            step,
            search.trials.astype(jnp.int32) + is_accepted,
        )


class Trials(Directions):
    """L-BFGS alone. An update takes in one trial, and moves the parameters to the next."""

    def init(self, params: Tree) -> TrialState:
        count, model, anchor = super().init(params)
        zeros = jnp.zeros_like(anchor.gradient)
        return TrialState(count, model, anchor, zeros, jnp.zeros(_SEARCH.num_leaves, zeros.dtype))

    def update(  # type: ignore[override]
        self, updates: Tree, state: TrialState, params: Tree = None, *, value: Any, **_: Any
    ) -> tuple[Tree, TrialState]:
        flat, search, anchor = _flat(params), _unpacked(state.search), state.anchor
        x, g, value = flat.join(params), flat.join(updates), jnp.asarray(value, flat.dtype)
        slope = dot(g, state.direction)
        is_trial = line_search.is_open(search)
        is_accepted = is_trial & line_search.accepts(search, value, slope)
        moves = is_accepted | ~is_trial
        # y is not scaled, so that this follows the textbook method, as jaxKAN's published fits do.
        lesson = anchor._replace(y_scale=is_accepted.astype(flat.dtype))
        model, d = self._aim(state.model, lesson, flat, x, g)

        begun = self._begin(value, dot(g, d), self._first_step(state.count, flat))
        onward = _packed(line_search.advance(search, value, slope), flat.dtype)
        here = anchor._replace(point=_like(anchor.point, params), gradient=g)
        anchor, d, packed = jax.tree.map(
            lambda new, old: jnp.where(moves, new, old),
            (here, d, begun),
            (anchor, state.direction, onward),
        )
        # A search that has failed goes back to its start, where the next begins without a model.
        search = _unpacked(packed)
        goes_on = line_search.is_open(search)
        nowhere = 0 * anchor.gradient + 0 * search.value
        move = flat.join(anchor.point) - x + jnp.where(goes_on, search.step * d, nowhere)
        model = model._replace(pairs=model.pairs * goes_on)
        return flat.split(move), TrialState(state.count + 1, model, anchor, d, packed)


def _flat(params: Tree) -> FlatTree:
    if params is None:
        raise ValueError("a quasi-Newton method needs the parameters: pass them to update")
    return FlatTree(params)


def _like(old: Tree, new: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype), old, new)


def _rounding(flat: FlatTree, params: Tree) -> Any:
    """About a unit in the last place of each variable, in the precision of its own leaf."""
    return abs(flat.join(jax.tree.map(lambda x: jnp.finfo(jnp.result_type(x)).eps * x, params)))


def _downhill_is_negative(flat: FlatTree, g: Array) -> Tree:
    """As `jax.grad` would give it, for the user to conjugate as they do any other."""
    return jax.tree.map(jnp.conj, flat.split(g))


def _unit_step(g: Array) -> Array:
    largest = abs(g).max()
    return line_search.unit_scale(largest, jnp.linalg.norm(g / largest))


def _packed(search: Search, dtype: Any) -> Array:
    """One array compiles to one kernel, where its numbers would take one each."""
    return jnp.stack([jnp.asarray(leaf, dtype) for leaf in jax.tree.leaves(search)])


def _unpacked(packed: Array) -> Search:
    return _SEARCH.unflatten(list(packed))


def _accepted_by(function: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    """The rest are meant for other members of a chain."""
    parameters = inspect.signature(function).parameters if extra else {}
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return extra
    return {name: value for name, value in extra.items() if name in parameters}
