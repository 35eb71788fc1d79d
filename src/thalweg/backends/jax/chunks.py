"""First-order steps of `minimize`, many at a time in one compiled loop."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thalweg.backends.jax.loss import Loss
from thalweg.backends.jax.step import FirstOrder, RuleState
from thalweg.box import projected
from thalweg.kernels.memory import Vector
from thalweg.ops import clip
from thalweg.rules import Rule
from thalweg.solver.descent import PATIENCE

MOST_STEPS = 512
_FIELDS = 6  # the columns of a record, before the terms of the loss


class Fault(IntEnum):
    NONE, OVERFLOW, UNBOUNDED, UNDEFINED = range(4)


class Orders(NamedTuple):
    """How far a chunk may go. It also ends wherever the host might end the run."""

    steps: Any
    rate: Any = math.nan
    """Replaces the rule's, unless it is NaN."""
    still: Any = 0
    """Steps so far that left x as it was."""
    stands: Any = False
    """Evaluate at x itself."""
    target: Any = -math.inf
    small_gradient: Any = 0.0
    tiny_fall: Any = -1.0
    probe_below: Any = 0.0


class Chunk:
    """The loop for one rule. It also evaluates single points, so the loss is compiled once."""

    def __init__(self, problem: Loss, rule: Rule) -> None:
        self.rule, self._problem, self._solver = rule, problem, FirstOrder(rule)
        self._run = jax.jit(self._trace)
        self._idle_state = self.init(problem.start)

    def init(self, x: Vector) -> RuleState:
        return jax.jit(self._solver.init)(x)

    def run(self, x: Any, g: Any, state: RuleState, step: int, sides: Any, orders: Orders) -> Any:
        """The last sound point, its gradient and its state, and a record of each step."""
        dtype = jnp.result_type(float)
        with np.errstate(over="ignore"):
            numbers = np.array(orders, dtype)
        inputs = self._problem.inputs
        *ends, count, records = self._run(x, g, state, np.int32(step), sides, numbers, inputs)
        return *ends, np.asarray(records)[: int(count)].tolist()

    def evaluate(self, x: Vector, step: int, sides: Any) -> tuple[float, Vector, list[float]]:
        zeros = np.zeros_like(x)
        _, g, _, (record,) = self.run(
            x, zeros, self._idle_state, step - 1, sides, Orders(1, stands=True)
        )
        return (
            record[1],
            np.asarray(g) if record[0] == Fault.NONE else zeros + np.nan,
            record[_FIELDS:],
        )

    def _trace(
        self,
        x: Array,
        g: Array,
        state: RuleState,
        first: Array,
        sides: Any,
        numbers: Array,
        inputs: Any,
    ) -> Any:
        orders, solver, evaluate = Orders(*numbers), self._solver, jax.jit(self._problem.evaluate)

        def advance(carry: Any) -> Any:
            x, g, state, count, records, still, _ = carry
            settings = solver.settings(state.count)
            settings["lr"] = rate = jnp.where(jnp.isnan(orders.rate), settings["lr"], orders.rate)
            delta, new_state = solver.step(g, state, x, settings)
            new_x = x + delta if sides is None else clip(x + delta, *sides)
            new_x = jnp.where(orders.stands, x, new_x)
            if state.average is not None:  # of the points inside the bounds
                new_state = solver.with_average(new_state, state, new_x, settings)
            fun, new_g, terms = evaluate(new_x, first + count + 1, inputs)
            grad_norm = _largest(new_g if sides is None else projected(new_x, new_g, *sides), new_g)
            move = _largest(new_x - x, new_x)
            is_defined = jnp.isfinite(fun) & (grad_norm < math.inf)
            fault = jnp.where(is_defined, Fault.NONE, Fault.UNDEFINED)
            fault = jnp.where(move < math.inf, fault, Fault.UNBOUNDED)
            fault = jnp.where(new_state.count == state.count, Fault.OVERFLOW, fault)
            promise = g @ (new_x - x)
            record = jnp.array([fault, fun, grad_norm, move, promise, rate, *terms], float)
            still = jnp.where(move == 0, still + 1, 0)
            is_due = (abs(promise) <= orders.tiny_fall) & (grad_norm <= orders.probe_below)
            ends = (
                (fault != Fault.NONE)
                | (fun <= orders.target)
                | (grad_norm <= orders.small_gradient)
            )
            # No step follows a fault, so the moments need not go back.
            x, g, average = jax.tree.map(
                lambda new, old: jnp.where(fault == Fault.NONE, new, old),
                (new_x, new_g, new_state.average),
                (x, g, state.average),
            )
            kept = x, g, new_state._replace(average=average)
            goes_on = ~(ends | is_due | (still == PATIENCE)) & (count + 1 < orders.steps)
            return *kept, count + 1, records.at[count].set(record), still, goes_on

        terms = jax.eval_shape(evaluate, x, first, inputs)[2]
        records = jnp.zeros((MOST_STEPS, _FIELDS + len(terms)), float)
        start = x, g, state, jnp.int32(0), records, orders.still, jnp.array(True)
        return lax.while_loop(lambda carry: carry[-1], advance, start)[:5]


def _largest(values: Array, source: Array) -> Array:
    """Of the magnitudes, or infinity unless all of `source` is finite. One reduction does both."""
    return jnp.where(jnp.isfinite(source), abs(values), math.inf).max()
