"""A first-order rule as a method of `minimize`, on NumPy vectors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg.asking import Asking, Trial
from thalweg.box import Box, projected
from thalweg.kernels.memory import Vector, address, empty_above_a_gap
from thalweg.kernels.native.team import Enlist
from thalweg.ops import Real, clip
from thalweg.optimizer.engine import Engine
from thalweg.optimizer.formula import AVERAGE, Formula
from thalweg.optimizer.group import Group
from thalweg.program.trace import Column, Program, Tracer
from thalweg.rules import Rule
from thalweg.snapshot import Snapshot, fill
from thalweg.solver.base import Point
from thalweg.solver.descent import Descent
from thalweg.solver.endings import Ending, Status
from thalweg.solver.landscape import Landscape
from thalweg.solver.stationarity import Stationarity


class _Projecting(Formula):
    """The update leaves the last point and its average whole, in case the next one is bad. It
    also projects, writes the copy that the objective gets, and measures the step."""

    def __init__(self, engine: Engine, dtype: str, box: Box | None) -> None:
        super().__init__(engine.rule, engine.coefficients.names, dtype)
        self._box = box
        self.sides = (
            {".lower": box.lower, ".upper": box.upper} if box and not box.is_uniform else {}
        )
        names = ".next", ".copy", ".next_average", *self.sides
        self.columns += [Column(name, dtype) for name in names]

    def _sides(self, tracer: Tracer) -> tuple[Real, Real]:
        source = tracer.setting if self._box and self._box.is_uniform else tracer.load
        return source(".lower"), source(".upper")

    def _trace_measure(self, tracer: Tracer, more_peaks: Any = ()) -> Program:
        g = tracer.load(".g")
        free = projected(tracer.load(".next"), g, *self._sides(tracer)) if self._box else g
        return super()._trace_measure(tracer, [free])

    def _trace_outcome(
        self, tracer: Tracer, delta: Real, stores: dict[str, Real]
    ) -> tuple[list[Real], list[Real]]:
        x = tracer.load(".x") + delta
        stores[".next"] = stores[".copy"] = x = clip(x, *self._sides(tracer)) if self._box else x
        if AVERAGE in stores:  # by the rule itself, which knows nothing of a box
            own = stores.pop(AVERAGE)
            stores[".next_average"] = clip(own, *self._sides(tracer)) if self._box else own
        elif AVERAGE in self.arrays:
            stores[".next_average"] = self._trace_average(tracer, x)
        move = x - tracer.load(".x")
        return [tracer.load(".g") * move], [move]


class ArrayDescent(Descent):
    """A step changes the rule's state in place before it asks for the new point. If that gets no
    answer, the update is kept, as `_ahead`, and a resumed run asks again."""

    def __init__(
        self,
        rule: Rule,
        start: Point,
        landscape: Landscape,
        test: Stationarity,
        max_steps: float,
        enlist: Enlist,
        is_tidy: bool,
    ) -> None:
        self.x, box, self._is_tidy = start.x, landscape.box, is_tidy
        sides = dict(zip((".lower", ".upper"), box.at(0), strict=True)) if box else {}
        engine = Engine(rule, sides)
        super().__init__(engine, start, landscape, test, max_steps)
        formula = _Projecting(engine, self.x.dtype.name, box)
        self._passes = passes = Group(formula, engine.coefficients, [self.x.size], enlist)
        for name, side in formula.sides.items():
            passes.table.point(name, side)
        engine.groups.append(passes)
        self._cells = passes.table.cells
        self._x_cell, self._next_cell, self._copy_cell, self._g_cell = map(
            passes.table.cell, (".x", ".next", ".copy", ".g")
        )
        self._next = empty_above_a_gap(self.x)
        self._ahead: tuple[float, float, float] | None = None
        self._average = passes.state.get(AVERAGE)
        if self._average is not None:
            self._average[:] = self.x
            self._next_average = np.empty_like(self.x)
        self.take_gradient(start.jac)

    def take_gradient(self, jac: Vector) -> None:
        self.jac, self.grad_norm = jac, self._measure(self.x, jac)

    def step(self) -> Asking[Ending | None]:
        engine, cells = self._engine, self._cells
        if self._ahead:
            copy = self._next.copy()
        elif engine.admit():
            copy = self._next if self._is_tidy else np.empty_like(self.x)
            cells[self._x_cell], cells[self._next_cell] = address(self.x), address(self._next)
            cells[self._copy_cell] = address(copy)
            if self._average is not None:
                self._passes.table.point(AVERAGE, self._average)
                self._passes.table.point(".next_average", self._next_average)
            engine.update()
            totals = self._passes.update.totals
            self._ahead = totals[0], totals[1], engine.coefficients["lr"]
        else:
            return self._non_finite(Status.HUGE_GRADIENT)
        promise, move, rate = self._ahead
        if not move < math.inf:
            return self._non_finite(Status.BAD_STEP)
        fun, jac = yield Trial(self._next, copy, math.inf, False)
        del copy
        if self.landscape.differences and math.isfinite(fun):
            jac = yield from self.landscape.gradient(self._next, fun)
        if jac is None or not math.isfinite(fun):
            return self._undefined(fun)
        grad_norm = self._measure(self._next, jac)
        if grad_norm != grad_norm:
            return self._undefined(fun)

        self.x, self._next, self.jac, self._ahead = self._next, self.x, jac, None
        if self._average is not None:
            self._average, self._next_average = self._next_average, self._average
        self._took(fun, grad_norm, promise, move, rate)
        return None

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"x": self.x, "jac": self.jac}

    def completed(self, snapshot: Snapshot) -> Snapshot:
        scalars = zip(self._passes.scalar_names, self._passes.update.carried[0], strict=True)
        rule = {"ahead": self._ahead, "average_total": self._engine.average_total}
        more = {"scalars": dict(scalars), "arrays": self._arrays()}
        return super().completed(snapshot) | {"rule": rule | more}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        rule, engine, passes = saved["rule"], self._engine, self._passes
        engine.average_total = float(rule["average_total"])
        passes.update.carried[0] = [float(rule["scalars"][name]) for name in passes.scalar_names]
        if rule["ahead"]:
            promise, move, rate = map(float, rule["ahead"])
            self._ahead, engine.coefficients["lr"] = (promise, move, rate), rate
            engine.steps += 1
        self._next[:] = self.x
        for name, array in self._arrays().items():
            fill(array, rule["arrays"][name], name)

    def extras(self) -> dict[str, Any]:
        return {"averaged": self._average}

    def _arrays(self) -> dict[str, Vector]:
        arrays = dict(self._passes.state)
        if self._average is not None:
            arrays[AVERAGE] = self._average
            arrays |= {".next_average": self._next_average} if self._ahead else {}
        # Unless it is ahead, this is the point before, which a verdict may ask for.
        return arrays | ({".next": self._next} if self._ahead or self._unexplained else {})

    def _measure(self, x: Vector, jac: Vector) -> float:
        """The size of the gradient once projected, or NaN unless all of it is finite."""
        cells, passes = self._cells, self._passes
        cells[self._next_cell], cells[self._g_cell] = address(x), address(jac)
        passes.measure.run()
        totals, slot = passes.measure.totals, passes.largest_slot
        return totals[slot + 1] if totals[slot] < math.inf else math.nan

    def _last_move(self) -> Vector:
        return np.asarray(self._next - self.x)
