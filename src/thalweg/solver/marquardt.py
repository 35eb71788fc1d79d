"""Levenberg–Marquardt as a solver. The method itself is in `fitting`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from thalweg.asking import Asking
from thalweg.fitting import frame
from thalweg.fitting.frame import GOING, GRADIENT, HIDDEN, MINIMUM, NORM, UNDEFINED, X
from thalweg.fitting.machine import Machine
from thalweg.kernels.memory import Vector
from thalweg.schedules import Hyper
from thalweg.snapshot import Keys, Snapshot
from thalweg.solver.base import Point, Solver
from thalweg.solver.endings import Ending, Remark, Status
from thalweg.solver.landscape import Landscape

Starter = Callable[[Vector, Mapping[str, Any] | None], Machine]
"""Gives a machine that has judged a point: afresh, or from its snapshot."""


class Marquardt(Solver):
    """It ends in `Status.DOUBT` where a quasi-Newton stage should take over. `lr` is the damping
    of the last step."""

    _keys: ClassVar[Keys] = {"lr": "lr"}
    _parts: ClassVar[Keys] = {"landscape": "landscape"}
    has_rate = False
    machine: Machine

    def __init__(
        self,
        start: Point,
        machine: Machine | None,
        starter: Starter,
        landscape: Landscape,
        gtol: float | None,
    ) -> None:
        """Without a `machine`, this is to be restored."""
        self.x, self.fun, self.jac = start
        self._starter, self.landscape, self._gtol = starter, landscape, gtol
        if machine is not None:
            self._adopt(machine)

    def verdict(self) -> Asking[Ending | None]:
        fit, gtol = self.machine.fit, self._gtol
        if fit.verdict == GOING and gtol is None:
            return None
        figures = {"fall": fit.fall, "grad_norm": self.grad_norm, "gtol": gtol}
        if fit.verdict != UNDEFINED and gtol is not None and self._meets(gtol):
            return Ending(Status.GTOL, figures)
        if fit.verdict == GOING:
            return None
        if fit.verdict == MINIMUM and gtol is None:
            return Ending(Status.MINIMUM, figures)
        if fit.verdict in (MINIMUM, HIDDEN):
            status = Status.NOISE_HIDES if fit.noise else Status.ROUNDING_HIDES
            return Ending(status, figures, () if gtol is None else (Remark.GTOL_UNMET,))
        return (yield from self._doubt())

    def step(self) -> Asking[Ending | None]:
        fit, steps = self.machine.fit, self.machine.fit.steps
        while True:
            yield from self.machine.run()
            if fit.verdict == UNDEFINED:
                return (yield from self._doubt())
            self._take_point()
            if fit.steps > steps:
                self.lr = fit.damping
                return None
            if ending := (yield from self.verdict()):
                return ending

    def curvatures(self) -> Vector:
        """Of the sum of squares along each variable, by the last Jacobian; 0 if not known."""
        with np.errstate(over="ignore"):
            found = 2 * np.square(self.machine.vectors[NORM])
        return np.where((found < math.inf) & (self.machine.vectors[frame.ERROR] < 1e-2), found, 0)

    def advised(self, ending: Ending) -> Ending:
        return ending.adding(Remark.ALLOW_MORE)

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {
            "x": self.x,
            "jac": self.jac,
            "fun": self.fun,
            "fit": self.machine.snapshot(),
        }

    def completed(self, snapshot: Snapshot) -> Snapshot:
        """Its snapshots are whole copies."""
        return snapshot

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self.machine = self._starter(self.x, saved["fit"])
        self.grad_norm = self.machine.fit.grad_norm

    def revise(self, fun: float, jac: Vector) -> None:
        self._adopt(self._starter(self.x, None))

    def take_gradient(self, jac: Vector) -> None:
        self.jac, self.grad_norm = jac, float(np.abs(self.landscape.projected(self.x, jac)).max())

    def replace_rate(self, rate: Hyper) -> None:
        raise ValueError("least_squares has no rate to set: a trust region sizes its steps")

    def _adopt(self, machine: Machine) -> None:
        self.machine = machine
        if machine.fit.verdict == UNDEFINED:
            self.take_gradient(self.jac)
        else:
            self._take_point()

    def _take_point(self) -> None:
        fit, v, dtype = self.machine.fit, self.machine.vectors, self.x.dtype
        self.x, self.jac = v[X].astype(dtype), (v[GRADIENT] + v[GRADIENT]).astype(dtype, copy=False)
        self.fun, self.grad_norm = fit.value, fit.grad_norm

    def _meets(self, gtol: float) -> bool:
        """Whatever error the differences may have."""
        if not self.grad_norm <= gtol:
            return False
        fit, v = self.machine.fit, self.machine.vectors
        errors = 2 * v[frame.ERROR] * v[NORM] * math.sqrt(self.fun / fit.rows)
        is_seen = fit.has_jacobian or v[NORM].any() or not self.fun
        return bool(is_seen and self.grad_norm + errors.max() <= gtol and not fit.is_mismatched)

    def _doubt(self) -> Asking[Ending]:
        """The next stage needs its own differences to have measured this point."""
        if differences := self.landscape.differences:
            differences.curvatures = self.curvatures()
            jac = yield from self.landscape.gradient(self.x, self.fun)
            if np.isfinite(jac).all():
                self.take_gradient(jac)
        return Ending(Status.DOUBT)
