"""A rule as an optax transformation."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thalweg.backends.jax.elementwise import Elementwise, decoded, encoded, square, stored, wide
from thalweg.ops import Real
from thalweg.optimizer import decision
from thalweg.optimizer.formula import AVERAGE, has_phases
from thalweg.optimizer.nonfinite import MAX_SKIPS_IN_A_ROW, Skips
from thalweg.program.encoding import SCALE
from thalweg.rules import Rule
from thalweg.rules.options import TINY, clip_factor_of_squares, toward, weigh_newest
from thalweg.settings import Settings

type Tree = Any
type Total = Callable[[Array], Array]

_MOST_STEPS = 2**31 - 1
_TINY_BYTES = 512
_DOUBLE = "float64", "complex128"


class RuleState(NamedTuple):
    count: Array
    """The steps taken."""
    moments: dict[str, Tree]
    """Each array of the rule's state, arranged as the parameters are."""
    scalars: dict[str, Array]
    skipped: Any
    skipped_in_a_row: Any
    """Both are None if `nonfinite` is "allow"."""
    average: Tree
    average_total: Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class FirstOrder:
    """`values` replace hyperparameters of the rule, and `starts` the first values of its state.

    Both may be traced. `names` and `dtypes` are for pieces of state, and `mask` for weight decay.
    """

    rule: Rule
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    starts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    dtypes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    mask: Any = None

    @functools.cached_property
    def _formula(self) -> Elementwise:
        return Elementwise(self.rule)

    @functools.cached_property
    def _variants(self) -> dict[int, Elementwise]:
        return {id(self.rule): self._formula}

    @functools.cached_property
    def _hypers(self) -> dict[str, Any]:
        return {key: h.value for key, h in self.rule.hyperparameters().items()} | dict(self.values)

    @functools.cached_property
    def _compiled(self) -> Any:
        """For calls outside `jit`, where each operation would be dispatched alone."""
        fixed = {key: _number(h) for key, h in self._hypers.items() if not callable(h)}
        return jax.jit(lambda g, state, x, changing: self.step(g, state, x, fixed | changing))

    def init(self, params: Tree) -> RuleState:
        formula, rule = self._formula, self.rule
        starts, layout = {**formula.initial, **self.starts}, jax.tree.structure(params)
        each = [
            self._first(self._suited(path, x), x) for path, x in jax.tree.leaves_with_path(params)
        ]
        keys = dict.fromkeys(key for own in each for key in own)
        keys = keys or {
            self.names.get(name, name): None for name in formula.initial if name in formula.arrays
        }
        # A parameter that lacks a piece of state has an empty array in its place.
        moments = {
            key: layout.unflatten([own[key] if key in own else jnp.zeros(0) for own in each])
            for key in keys
        }
        scalars = {
            name: jnp.array(float(starts[name]), float) for name in list(formula.scalars)[1:]
        }
        skips = [None if rule.nonfinite == "allow" else jnp.zeros((), jnp.int32) for _ in range(2)]
        average = total = None
        if rule.average is not None:
            average = jax.tree.map(lambda x: jnp.array(x, wide(_dtype(x))), params)
            total = jnp.zeros((), float)
        return RuleState(
            jnp.zeros((), jnp.int32), moments, scalars, skips[0], skips[1], average, total
        )

    def update(
        self, updates: Tree, state: RuleState, params: Tree = None, **_: Any
    ) -> tuple[Tree, RuleState]:
        settings = self.settings(state.count)
        # `inject_hyperparams` gives arrays, and builds a transformation anew for each step.
        has_arrays = any(isinstance(value, jax.Array) for value in self.values.values())
        if isinstance(state.count, jax.core.Tracer) or has_arrays:
            updates, new = self.step(updates, state, params, settings)
        else:
            if params is not None:  # which may hold more than arrays where there is no gradient
                params = _map(lambda g, x: None if g is None else x, updates, params)
            changing = {key: settings[key] for key, h in self._hypers.items() if callable(h)}
            updates, new = self._compiled(updates, state, params, changing)
        if isinstance(new.skipped_in_a_row, jax.core.Tracer | None) or not new.skipped_in_a_row:
            return updates, new
        skips = Skips(self.rule.nonfinite)
        skips.total = int(new.skipped) - 1
        if skips.raises or new.skipped_in_a_row < MAX_SKIPS_IN_A_ROW:
            skips.refuse("a gradient is not finite, or its square overflows", stacklevel=2)
        return updates, new

    def settings(self, count: Array) -> dict[str, Real]:
        """The hyperparameters of a step."""
        # optax's schedules expect 32 bits, with which ours would lose precision.
        return {
            key: _number(
                h(count.astype(int) if isinstance(h, Settings) else count) if callable(h) else h
            )
            for key, h in self._hypers.items()
        }

    def step(
        self, updates: Tree, state: RuleState, params: Tree, settings: dict[str, Real]
    ) -> tuple[Tree, RuleState]:
        formula, rule = self._formula, self.rule
        if params is None and (formula.reads_x or rule.average is not None):
            raise ValueError("weight decay and averaging need the parameters: pass them to update")
        leaves, layout = jax.tree.flatten(updates, is_leaf=lambda leaf: leaf is None)
        grads = {i: _inexact(g) for i, g in enumerate(leaves) if g is not None}
        xs = leaves if params is None else layout.flatten_up_to(params)
        paths = [path for path, _ in jax.tree.leaves_with_path(updates, lambda leaf: leaf is None)]
        kept = state.moments | ({AVERAGE: state.average} if rule.moves_average else {})
        moments = {key: layout.flatten_up_to(tree) for key, tree in kept.items()}

        total = functools.partial(_over_shards, like=state.count)
        clip = 1.0 if rule.max_grad_norm is None else _clip(grads, settings["max_grad_norm"], total)
        count = jnp.where(state.count < _MOST_STEPS, state.count + 1, _MOST_STEPS)
        scalars = [
            count.astype(float) - 1,
            *(state.scalars[n] for n in list(formula.scalars)[1:]),
        ]
        shared = functools.cache(
            lambda own, decays: own.shared(
                settings | {".clip": clip} | ({} if decays else {"weight_decay": 0.0}), scalars
            )
        )
        step, *carried = formula.carried(shared(formula, True))
        decays = self._decays(updates if params is None else params, layout)
        admitted = proceeds = self._admits(grads, clip, total)
        if admitted is not None:
            proceeds = admitted | (state.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW - 1)

        deltas, moved = list(leaves), list(xs)
        for i, g in grads.items():
            x, own = _inexact(xs[i]), self._suited(paths[i], g)
            entry = {key: column[i] for key, column in moments.items()}
            delta = self._step_leaf(own, shared(own, decays[i]), x, g, entry, proceeds, step)
            for key, value in entry.items():
                moments[key][i] = value
            moved[i] = x + delta
            if params is not None and wide(x.dtype) != x.dtype:
                delta = stored(x + delta, x.dtype, step, 0).astype(delta.dtype) - x
            if admitted is not None:
                nothing = math.nan if rule.nonfinite == "raise" else 0  # traced code cannot raise
                delta = jnp.where(proceeds, delta + self._overflows(g, clip), nothing)
            deltas[i] = delta.astype(g.dtype)

        new = RuleState(
            count,
            {key: layout.unflatten(moments[key]) for key in state.moments},
            {
                name: jnp.asarray(v, float)
                for name, v in zip(list(formula.scalars)[1:], carried, strict=True)
            },
            *state[3:],
        )
        if rule.moves_average:
            new = new._replace(average=layout.unflatten(moments[AVERAGE]))
        elif rule.average is not None:
            new = self.with_average(new, state, layout.unflatten(moved), settings)
        if admitted is not None:
            new = _unless_refused(admitted, proceeds, new, state)
        return layout.unflatten(deltas), new

    def with_average(
        self, new: RuleState, old: RuleState, point: Tree, settings: dict[str, Real]
    ) -> RuleState:
        """`new`, with the average of `old` after one more iterate."""
        if self.rule.moves_average:
            return new
        total, share = weigh_newest(old.average_total, settings.get("average"))
        average = _map(
            lambda mean, x: (
                mean if mean is None or x is None else toward(mean, x, share).astype(mean.dtype)
            ),
            old.average,
            point,
        )
        return new._replace(average=average, average_total=total.astype(float))

    def limit(self, dtype: Any) -> float:
        kinds = dtype, self.rule.state_dtype, *self.dtypes.values()
        return decision.limit(all(jnp.dtype(k).name in _DOUBLE for k in kinds if k is not None))

    def _suited(self, path: Any, x: Any) -> Elementwise:
        rule = self.rule.suited_to(jnp.shape(x), jax.tree_util.keystr(path))
        if id(rule) not in self._variants:
            self._variants[id(rule)] = Elementwise(rule)
        own = self._variants[id(rule)]
        if jnp.iscomplexobj(x) and (own.block_scales or has_phases(rule)):
            raise ValueError("8-bit state, and methods of whole arrays, are for real parameters")
        return own

    def _first(self, formula: Elementwise, x: Any) -> dict[str, Array]:
        """The state of one parameter."""
        starts, found = {**formula.initial, **self.starts}, {}
        for name, dtype in self._state_dtypes(formula, _dtype(x)).items():
            key = self.names.get(name, name)
            if jnp.dtype(dtype) == jnp.int8:
                found[key], found[key + SCALE] = encoded(
                    jnp.full_like(x, starts[name], float), 0, 0
                )
            else:
                found[key] = jnp.full_like(x, starts[name], dtype)
        slots = formula.rule.slots(jnp.shape(x))
        return found | {name: jnp.zeros(shape, wide(_dtype(x))) for name, shape in slots.items()}

    def _step_leaf(
        self,
        formula: Elementwise,
        shared: Mapping[int, Real],
        x: Array,
        g: Array,
        entry: dict[str, Array],
        proceeds: Array | None,
        step: Real,
    ) -> Array:
        """Returns the change, and replaces the parameter's state in `entry`."""
        keys, before = [self.names.get(name, name) for name in formula.arrays], dict(entry)
        for old in (x, *map(entry.__getitem__, keys)):
            if old.shape != g.shape:
                raise ValueError(f"a gradient has shape {g.shape}, and its parameter {old.shape}")
        coded = [key for key in keys if key + SCALE in entry and entry[key].dtype == jnp.int8]
        olds = [
            decoded(entry[k], entry[k + SCALE], wide(g.dtype)) if k in coded else entry[k]
            for k in keys
        ]
        slots = {name: entry[name] for name in formula.rule.slots(g.shape)}
        delta, *news = formula.apply(shared, [x, g, *olds], proceeds, slots)
        for column, (key, value) in enumerate(zip(keys, news, strict=True), 2):
            if key in coded:
                slots[key], slots[key + SCALE] = encoded(value, step, column)
            else:
                entry[key] = stored(value, entry[key].dtype, step, column)
        for key, value in slots.items():
            value = value.astype(before[key].dtype)
            entry[key] = value if proceeds is None else jnp.where(proceeds, value, before[key])
        return delta

    def _state_dtypes(self, formula: Elementwise, dtype: Any) -> dict[str, Any]:
        """What is computed from the square of a complex gradient is real."""
        real = jnp.finfo(wide(dtype)).dtype
        chosen = self.rule.state_dtype or real
        kinds = {
            name: self.dtypes.get(name) or chosen for name in formula.arrays if name != AVERAGE
        }
        if formula.rule.moves_average or not jnp.issubdtype(dtype, jnp.complexfloating):
            return kinds

        def step(x: Array, state: list[Array]) -> list[Array]:
            shared = formula.shared(
                dict.fromkeys(formula.settings, 0.5), [1.0] * len(formula.scalars)
            )
            return formula.apply(shared, [x, x, *state])[1:]

        state = [jax.ShapeDtypeStruct((), real)] * len(kinds)
        for _ in kinds:
            state = jax.eval_shape(step, jax.ShapeDtypeStruct((), dtype), state)
        return {
            n: s.dtype if s.dtype != real else kinds[n] for n, s in zip(kinds, state, strict=True)
        }

    def _decays(self, params: Tree, layout: Any) -> Sequence[bool]:
        if self.mask is None:
            return [True] * layout.num_leaves
        # An Equinox module of booleans can be called too.
        is_function = callable(self.mask) and all(map(callable, jax.tree.leaves(self.mask)))
        mask = self.mask(params) if is_function else self.mask
        whole = jax.tree.broadcast(mask, params, is_leaf=lambda leaf: leaf is None)
        return list(map(bool, layout.flatten_up_to(whole)))

    def _overflows(self, g: Array, clip: Real) -> Array:
        """Zero, or NaN. XLA sums faster than it compares."""
        g = jax.lax.stop_gradient(g.astype(wide(g.dtype)))
        stretch = float(jnp.finfo(g.dtype).max) / self.limit(g.dtype)
        stretched = g * jax.lax.stop_gradient(jnp.asarray(clip * stretch, g.real.dtype))
        return stretched - stretched

    def _admits(self, grads: Mapping[int, Array], clip: Real, total: Total) -> Array | None:
        if self.rule.nonfinite == "allow":
            return None
        large, small = [], dict[Any, list[Array]]()
        # XLA keeps to one thread while all arrays are tiny, and a concatenation would not be.
        are_tiny = all(g.nbytes <= _TINY_BYTES for g in grads.values())
        for g in map(jax.lax.stop_gradient, grads.values()):
            if _is_small(g) and not are_tiny:
                small.setdefault(g.dtype, []).append(g.reshape(-1))
            else:
                large.append(g)
        # Fused into the sum, a concatenation would search for each element.
        joined = jax.lax.optimization_barrier(list(map(jnp.concatenate, small.values())))
        # The sign keeps XLA from sharing these terms with the update, which would store them.
        return sum((total(self._overflows(g, -clip)) for g in large + joined), jnp.float32(0)) == 0


def _unless_refused(admitted: Array, proceeds: Array, new: RuleState, old: RuleState) -> RuleState:
    """After too many bad gradients in a row, steps proceed as optax's do, with NaN where due."""
    total, in_a_row = decision.counted(old.skipped, old.skipped_in_a_row, admitted, ~admitted)
    rest = new._replace(moments={}), old._replace(moments={})  # those have been chosen already
    chosen: RuleState = jax.tree.map(lambda a, b: jnp.where(proceeds, a, b), *rest)
    return chosen._replace(moments=new.moments, skipped=total, skipped_in_a_row=in_a_row)


def _over_shards(values: Array, like: Array) -> Array:
    """Their sum; under `shard_map`, with that of the other shards that share one state."""
    axes = jax.typeof(values).manual_axis_type.varying - jax.typeof(like).manual_axis_type.varying
    return jax.lax.psum(values.sum(), tuple(sorted(axes))) if axes else values.sum()


def _inexact(x: Any) -> Array:
    """Integers count as floats. JAX's gradient of one, of type float0, is zero."""
    if getattr(x, "dtype", None) == jax.dtypes.float0:
        return jnp.zeros(x.shape)
    return jnp.asarray(x, _dtype(x))


def _map(function: Any, first: Tree, second: Tree) -> Tree:
    """With None in the first tree as a leaf."""
    return jax.tree.map(function, first, second, is_leaf=lambda leaf: leaf is None)


def _is_small(x: Array) -> bool:
    """Whether a reduction of its own would cost more than a copy."""
    return x.size < 1 << 14 and not any(jax.typeof(x).sharding.spec)


def _dtype(x: Any) -> Any:
    dtype = jnp.result_type(x)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(float)


def _number(value: Any) -> Real:
    return jnp.asarray(value, float) if isinstance(value, jax.Array) else float(value)


def _clip(grads: Mapping[int, Array], most: Real, total: Total) -> Real:
    wides = [g.astype(wide(g.dtype)) for g in grads.values()]
    tiny = TINY[jnp.finfo(jnp.result_type(jnp.float32, *wides)).dtype.name]
    squares, tiny_squares = (
        sum((total(square(g * unit)) for g in wides), jnp.float32(0)) for unit in (1.0, tiny)
    )
    return clip_factor_of_squares(squares, tiny_squares, tiny, most)
