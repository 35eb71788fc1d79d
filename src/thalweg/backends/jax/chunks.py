"""First-order steps of `minimize`, many at a time in one compiled loop."""

import dataclasses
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

MOST_STEPS = 2048
FAULT, FUN, GRAD_NORM, MOVE, PROMISE, RATE, TERMS = range(7)
"""The columns of a step's record. The terms of the loss take the last ones."""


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
        # The loop has the largest element at hand, so only a clipped step makes its own check.
        self._checks = rule.nonfinite != "allow" and rule.max_grad_norm is None
        unchecked = dataclasses.replace(rule, nonfinite="allow") if self._checks else rule
        self.rule, self._problem, self._solver = rule, problem, FirstOrder(unchecked)
        self._run = jax.jit(self._trace)
        self._idle_state = self.init(problem.start)

    def init(self, x: Vector) -> RuleState:
        return jax.jit(self._solver.init)(x)

    def run(self, x: Any, g: Any, state: RuleState, step: int, sides: Any, orders: Orders) -> Any:
        """The last sound point, its gradient and its state, and a record of each step."""
        *ends, records = self._advance(x, g, state, step, sides, orders)
        if records[-1, FAULT]:  # to go over the sound steps again costs less than to keep each
            again = orders._replace(steps=len(records) - 1)
            ends = self._advance(x, g, state, step, sides, again)[:3]
        return *ends, records

    def evaluate(self, x: Vector, step: int, sides: Any) -> tuple[float, Vector, list[float]]:
        _, g, _, (record,) = self._advance(
            x, np.zeros_like(x), self._idle_state, step - 1, sides, Orders(1, stands=True)
        )
        return float(record[FUN]), np.asarray(g), record[TERMS:].tolist()

    def _advance(self, x: Any, g: Any, state: Any, step: int, sides: Any, orders: Orders) -> Any:
        with np.errstate(over="ignore"):
            numbers = np.array(orders, jnp.result_type(float))
        inputs = self._problem.inputs
        *ends, count, records = self._run(x, g, state, np.int32(step), sides, numbers, inputs)
        return *ends, np.asarray(records)[: int(count)].astype(float)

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
        limit = solver.limit(x.dtype) if self._checks else math.inf

        def advance(carry: Any) -> Any:
            x, g, state, count, records, largest, still, _ = carry
            settings = solver.settings(state.count)
            settings["lr"] = rate = jnp.where(jnp.isnan(orders.rate), settings["lr"], orders.rate)
            delta, new_state = solver.step(g, state, x, settings)
            is_refused = (largest > limit) | (new_state.count == state.count)
            new_x = x + delta if sides is None else clip(x + delta, *sides)
            new_x = jnp.where(orders.stands, x, new_x)
            if state.average is not None:  # of the points inside the bounds
                new_state = solver.with_average(new_state, state, new_x, settings)
            move, promise = _largest(new_x - x), g @ (new_x - x)
            fun, g, terms = evaluate(new_x, first + count + 1, inputs)
            grad_norm = largest = _largest(g)
            if sides is not None:
                grad_norm = _largest(projected(new_x, g, *sides))
            fault = jnp.where(jnp.isfinite(fun) & (largest < math.inf), Fault.NONE, Fault.UNDEFINED)
            fault = jnp.where(move < math.inf, fault, Fault.UNBOUNDED)
            fault = jnp.where(is_refused, Fault.OVERFLOW, fault)
            record = jnp.array([fault, fun, grad_norm, move, promise, rate, *terms], float)
            still = jnp.where(move == 0, still + 1, 0)
            is_due = (abs(promise) <= orders.tiny_fall) & (grad_norm <= orders.probe_below)
            is_met = (fun <= orders.target) | (grad_norm <= orders.small_gradient)
            ends = (fault != Fault.NONE) | is_met | is_due | (still == PATIENCE)
            records = lax.dynamic_update_slice(
                records, record[None], (count, jnp.int32(0)), allow_negative_indices=False
            )
            goes_on = ~ends & (count + 1 < orders.steps)
            return new_x, g, new_state, count + 1, records, largest, still, goes_on

        terms = jax.eval_shape(evaluate, x, first, inputs)[2]
        records = jnp.zeros((MOST_STEPS, TERMS + len(terms)), float)
        start = x, g, state, jnp.int32(0), records, _largest(g), orders.still, orders.steps > 0
        return lax.while_loop(lambda carry: carry[-1], advance, start)[:5]


def _largest(values: Array) -> Array:
    """Of the magnitudes, with NaN as infinity."""
    return jnp.where(values == values, abs(values), math.inf).max()
