"""A rule's traced program, run on JAX arrays."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thalweg.backends.jax.whole import ArrayWhole
from thalweg.ops import Real
from thalweg.optimizer.formula import AVERAGE, Formula
from thalweg.program import encoding
from thalweg.program.interpret import compute, evaluate
from thalweg.program.rounding import HALVES, rounded, uniform
from thalweg.program.trace import Tracer
from thalweg.rules import Rule

_WORDS = SimpleNamespace(
    where=jnp.where,
    block_max=lambda x: x.max(-1, keepdims=True),
    bits=lambda x: lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32),
    real=lambda word: lax.bitcast_convert_type(word, jnp.float32),
)


class Elementwise(Formula):
    """Gives the change to x in place of the new x, and leaves a plain average to its caller."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule, (*rule.hyperparameters(), ".clip"), "float32")
        if not rule.moves_average:
            self.arrays.pop(AVERAGE, None)
        self.columns = self.columns[: 2 + len(self.arrays)]
        self._program = self.update(rounds=False)

    def shared(self, settings: Mapping[str, Real], scalars: Sequence[Real]) -> dict[int, Real]:
        """The terms that all elements share. Those of plain numbers are computed in float64."""
        sources = {"setting": [settings[name] for name in self.settings], "carried": scalars}
        return evaluate(self._program, _operate, float, sources)

    def carried(self, shared: Mapping[int, Real]) -> list[Real]:
        return [shared[i] for i in self._program.carries]

    def apply(
        self,
        shared: Mapping[int, Real],
        columns: Sequence[Array],
        admitted: Array | None = None,
        slots: dict[str, Array] | None = None,
    ) -> list[Array]:
        """From x, g and the arrays of state, to the change of x and the new arrays.

        Unless the step is `admitted`, those are the old arrays, and the change means nothing.
        `slots` are replaced in their dict, in any case.
        """
        g, program = columns[1], self._program
        dtype = jnp.finfo(wide(g.dtype)).dtype
        loads = [
            c.astype(jnp.result_type(dtype, 1j) if jnp.iscomplexobj(c) else dtype) for c in columns
        ]
        used = {i: _as(shared[i], dtype) for i in program.shared_terms()}
        stores, nodes = dict(program.stores), [i for _, i in program.stores]
        keep = {
            column: lambda new, old=loads[column]: jnp.where(admitted, new, old)
            for column in stores
            if column and admitted is not None
        }
        # Chosen as soon as it is made, a new array can overwrite the old one in place.
        early = {
            i: keep.pop(column)
            for column, i in stores.items()
            if column in keep
            and nodes.count(i) == 1
            and i not in shared
            and program.nodes[i].operands
        }
        whole = ArrayWhole(g.shape, dtype, slots or {})
        phases = (node.operands for node in program.nodes if node.op == "whole")
        calls = [
            functools.partial(whole.call, function, [program.nodes[i].varying for i in operands])
            for function, operands in zip(program.functions, phases, strict=True)
        ]
        sources: Any = {"load": loads, "whole": calls}
        values = evaluate(program, _operate, float, sources, {**shared, **used}, early)
        if slots:
            slots.update((name, stack[0]) for name, stack in whole.slots.items())
        results = {column: values[i] for column, i in sorted(stores.items())}
        for column, value in results.items():
            value = value + jnp.zeros_like(g, dtype) if np.ndim(value) < g.ndim else value
            results[column] = keep.get(column, jnp.asarray)(value)
        return list(results.values())

    def _trace_outcome(
        self, tracer: Tracer, delta: Real, stores: dict[str, Real]
    ) -> tuple[Sequence[Real], Sequence[Real]]:
        self.reads_x = any(tracer.depends(r, tracer.load(".x")) for r in (delta, *stores.values()))
        stores[".x"] = delta
        return (), ()


def wide(dtype: Any) -> Any:
    """What arithmetic on such numbers is done in."""
    return jnp.dtype(jnp.float32) if jnp.dtype(dtype).name in HALVES else jnp.dtype(dtype)


def stored(value: Array, dtype: Any, step: Real, column: int) -> Array:
    """`value` as `dtype`. Rounding to half precision is stochastic, and has a slope of 1."""
    if (name := jnp.dtype(dtype).name) in HALVES:
        position = jnp.arange(value.size, dtype=jnp.int32).reshape(value.shape)
        fixed = lax.stop_gradient(value)
        value = rounded(_WORDS, fixed, name, position, step, column) + (value - fixed)
    return value.astype(dtype)


def decoded(codes: Array, scales: Array, dtype: Any) -> Array:
    found = encoding.decoded(
        _WORDS, encoding.in_blocks(codes.ravel(), jnp.pad).astype(dtype), scales[:, None]
    )
    return found.reshape(-1)[: codes.size].reshape(codes.shape)


def encoded(value: Array, step: Real, column: int) -> tuple[Array, Array]:
    """The 8-bit codes and their scales."""
    rows = encoding.in_blocks(value.ravel(), jnp.pad)
    places = jnp.arange(rows.size, dtype=jnp.int32).reshape(rows.shape)
    codes, scales = encoding.encoded(_WORDS, rows, uniform(_WORDS, places, step, column))
    codes = codes.reshape(-1)[: value.size].reshape(value.shape)
    return codes.astype(jnp.int8), scales[:, 0].astype(jnp.float32)


def square(x: Array) -> Array:
    """Of the magnitude, as optax has it for complex numbers."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def root(x: Array) -> Array:
    """Its slope at zero is zero, so that a derivative through a zero gradient is finite."""
    return jnp.sqrt(x)


@root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = root(*primals)
    return result, tangents[0] * jnp.where(result == 0, 0, 0.5 / jnp.where(result == 0, 1, result))


def _as(value: Real, dtype: Any) -> Real:
    return value if type(value) is float else value.astype(dtype)


def _operate(op: str, operands: Sequence[Real]) -> Real:
    first, last = operands[0], operands[-1]
    if all(type(operand) is float for operand in operands):
        with np.errstate(all="ignore"):
            return float(compute(np, op, np.array(operands)))  # type: ignore[arg-type]
    if (op == "*" and first is last) or (op == "pow" and type(last) is float and last == 2):
        return square(first)
    return root(first) if op == "sqrt" else compute(jnp, op, operands)
