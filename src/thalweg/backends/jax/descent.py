"""The stages of a run of `minimize`, over a loss that JAX compiles."""

import math
from collections.abc import Mapping
from time import perf_counter
from typing import Any, ClassVar

import jax
import numpy as np

from thalweg.asking import Asking
from thalweg.backends.base import Backend
from thalweg.backends.jax.chunks import (
    FUN,
    GRAD_NORM,
    MOST_STEPS,
    MOVE,
    PROMISE,
    RATE,
    TERMS,
    Chunk,
    Fault,
    Orders,
)
from thalweg.backends.jax.flat import named_leaves
from thalweg.backends.jax.loss import Loss
from thalweg.box import make_box
from thalweg.given import Layout
from thalweg.kernels.memory import Vector
from thalweg.ops import clip
from thalweg.optimizer.engine import Engine
from thalweg.problem.objective import Exhausted, Objective
from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.quasi_newton.space import Space
from thalweg.rules import Rule
from thalweg.snapshot import Keys, Snapshot, fill
from thalweg.solver.base import Passed, Point
from thalweg.solver.descent import Descent
from thalweg.solver.endings import Ending, Status
from thalweg.solver.landscape import Landscape
from thalweg.solver.stationarity import Stationarity

_SECONDS = 1.0
"""Of a chunk, so that the progress bar moves and Ctrl-C is heard. Each copies the whole state."""


class Stages(Backend):
    """What the stages of one run share. `step` numbers the batch of the present point."""

    _keys: ClassVar[Keys] = {"step": "step"}

    def __init__(self, problem: Loss, first: Any, bounds: Any, target: Any, is_watched: bool):
        self._problem, self._evaluate = problem, jax.jit(problem.evaluate)
        self._chunk = Chunk(problem, first) if isinstance(first, Rule) else None
        box = make_box(bounds, problem.start.shape, problem.start.dtype)
        self.sides = jax.device_put((box.lower, box.upper)) if box else None
        self.target = -math.inf if target is None else target
        self.is_watched, self.is_sampled = is_watched, problem.batch is not None
        self.step, self.last_terms = 0, list[float]()

    def evaluate(self, x: Vector) -> tuple[float, Vector]:
        if self._chunk is not None:
            value, g, self.last_terms = self._chunk.evaluate(x, self.step, self.sides)
            return value, g
        value, g, self.last_terms = self._evaluate(x, np.int32(self.step), self._problem.inputs)
        return float(value), np.asarray(g)

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"terms": self.terms()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._problem.terms, self.last_terms = list(saved["terms"]), list(saved["terms"].values())

    def terms(self) -> dict[str, float]:
        return dict(zip(self._problem.terms, map(float, self.last_terms), strict=True))

    def descent(self, rule: Rule, *rest: Any) -> Chunked:
        if self._chunk is None or self._chunk.rule != rule:
            self._chunk = Chunk(self._problem, rule)
        return Chunked(self, self._chunk, *rest)

    def present(self, x: Vector) -> Any:
        return self._problem.present(x)

    def layout(self) -> Layout:
        return self._problem.names()

    def made_for(self) -> dict[str, str]:
        return {"function": "thalweg.jax.minimize", "shape": self._problem.layout()}

    def space(self, method: LBFGS | BFGS, start: Point, landscape: Landscape) -> Space:
        """A quasi-Newton stage keeps its vectors on the host, and needs the loss alone."""
        self._chunk = None
        return super().space(method, start, landscape)


class Chunked(Descent):
    """Each step is a whole chunk, which goes past no point that the run needs to see."""

    takes_many = True

    def __init__(
        self,
        run: Stages,
        chunk: Chunk,
        start: Point,
        objective: Objective,
        test: Stationarity,
        max_steps: float,
    ) -> None:
        super().__init__(Engine(chunk.rule), start, objective.landscape, test, max_steps)
        self._objective = objective
        self._run, self._chunk, self._state = run, chunk, chunk.init(start.x)
        self._pace, self._x = 1, start.x
        self.take_gradient(start.jac)

    @property
    def x(self) -> Vector:  # type: ignore[override]
        return np.asarray(self._x)

    @property
    def jac(self) -> Vector:  # type: ignore[override]
        return np.asarray(self._g)

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"x": self._x, "jac": self._g, "rule": self._state}

    def completed(self, snapshot: Snapshot) -> Snapshot:
        """JAX's arrays never change, so the snapshot holds wherever the run has got to."""
        rule = {name: _on_host(leaf) for name, leaf in named_leaves(snapshot["rule"])}
        return snapshot | {key: np.asarray(snapshot[key]) for key in ("x", "jac")} | {"rule": rule}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        leaves = [
            fill(_on_host(leaf).copy(), saved["rule"][name], name).view(leaf.dtype)
            for name, leaf in named_leaves(self._state)
        ]
        self._state = jax.tree.structure(self._state).unflatten(jax.device_put(leaves))

    def take_gradient(self, jac: Vector) -> None:
        self._g = jac
        self.grad_norm = float(np.abs(self._test.free_gradient(self)).max())

    def step(self) -> Asking[Ending | None]:
        yield from ()  # a chunk makes its own evaluations
        records = self._run_ahead()
        if len(records) > 1:
            self._pass_over(records[:-1])
        fault, fun, grad_norm, move, promise, rate, *terms = records[-1].tolist()
        self._engine.coefficients["lr"] = rate
        if fault in (Fault.OVERFLOW, Fault.UNBOUNDED):
            return self._non_finite(
                Status.HUGE_GRADIENT if fault == Fault.OVERFLOW else Status.BAD_STEP
            )
        self._objective.count([fun])
        if fault:
            return self._undefined(fun)
        self._engine.steps += 1
        self._run.step += 1
        self._run.last_terms = terms
        self._took(fun, grad_norm, promise, move, rate)
        return None

    def verdict(self) -> Asking[Ending | None]:
        # One batch cannot show that a point is a minimum.
        if self._run.is_sampled and self._test.gtol is None:
            return None
        return (yield from super().verdict())

    def extras(self) -> dict[str, Any]:
        average = self._state.average
        return {"averaged": None if average is None else np.asarray(average)}

    def _last_move(self) -> Vector:
        return self.jac

    def _pass_over(self, records: Any) -> None:
        """Take in steps at none of which the run could have ended."""
        count, (funs, grad_norms, rates) = len(records), records[:, [FUN, GRAD_NORM, RATE]].T
        self._trend.extend(funs, grad_norms, records[:, PROMISE])
        moved = np.flatnonzero(records[:, MOVE])
        self._still = count - 1 - int(moved[-1]) if len(moved) else self._still + count
        _, self.fun, self.grad_norm, _, _, self.lr, *terms = records[-1].tolist()
        self._engine.steps += count
        self._run.step, self._run.last_terms, self._level = self._run.step + count, terms, 0
        self._objective.count(funs)
        named = dict(zip(self._run.terms(), records[:, TERMS:].T, strict=True))
        self.passed = Passed(funs, grad_norms, rates, named)

    def _run_ahead(self) -> Any:
        run, objective, engine, test = self._run, self._objective, self._engine, self._test
        started, steps = perf_counter(), engine.steps
        if started >= objective.deadline:
            raise Exhausted(Status.MAX_TIME)
        most = min(self._max_steps - steps, objective.max_evals - objective.nfev)
        most = 1 if run.is_watched else min(most, self._next_note - steps, self._pace)
        rate = math.nan
        if engine.coefficients.replaced_rate is not None:
            engine.coefficients.evaluate_at(steps)
            rate = engine.coefficients["lr"]
        is_judged = test.gtol is None and not run.is_sampled
        tiny_fall = self._tiny_fall if is_judged else -1
        limits = map(_raised, (run.target, test.gtol or 0, tiny_fall, self.probe_below))
        orders = Orders(most, rate, self._still, False, *limits)
        self._x, self._g, self._state, records = self._chunk.run(
            self._x, self._g, self._state, run.step, run.sides, orders
        )
        seconds = min(_SECONDS, objective.deadline - perf_counter())
        self._pace = int(clip(len(records) * seconds / (perf_counter() - started), 1, MOST_STEPS))
        return records


def _on_host(leaf: Any) -> Vector:
    """NumPy has no bfloat16 of its own."""
    return np.asarray(leaf).view(np.uint16) if leaf.dtype.itemsize == 2 else np.asarray(leaf)


def _raised(limit: float) -> float:
    """So that after rounding, a chunk ends wherever the host's own comparison would hold."""
    return limit + abs(limit) * 1e-6 if limit > -math.inf else limit
