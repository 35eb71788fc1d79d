"""What a callback sees of a run, and a callback that is ready to use."""

from collections.abc import Callable
from typing import Any

import numpy as np

from thalweg.given import as_array
from thalweg.kernels.memory import Vector
from thalweg.problem.objective import Objective
from thalweg.record.history import COLUMNS
from thalweg.schedules import Hyper
from thalweg.settings import DECAY, NON_NEGATIVE, OPEN_FRACTION, POSITIVE_COUNT, Settings, setting
from thalweg.solver.base import Solver


class Run:
    """A run, as a callback sees it at the start and after each step."""

    __slots__ = (
        "_objective",
        "_present",
        "_recorded",
        "_solver",
        "_stage",
        "_step",
        "_stopped",
        "_user",
    )
    _solver: Solver

    def __init__(self, objective: Objective, present: Callable[[Vector], Any]) -> None:
        self._objective, self._present = objective, present
        self._step = self._stage = 0
        self._stopped = False
        self._recorded: dict[str, float] = {}
        self._user: dict[str, Any] = {}

    @property
    def step(self) -> int:
        """The steps taken so far, in all stages."""
        return self._step

    @property
    def stage(self) -> int:
        """The stage that took the last step, counted from 0."""
        return self._stage

    @property
    def x(self) -> Any:
        """A read-only copy, which is safe to keep."""
        return self._snapshot(self._solver.x)

    @property
    def jac(self) -> Any:
        """A read-only copy of the gradient."""
        return self._snapshot(self._solver.jac)

    @property
    def fun(self) -> float:
        return self._solver.fun

    @property
    def grad_norm(self) -> float:
        """The largest component of the projected gradient."""
        return self._solver.grad_norm

    @property
    def nfev(self) -> int:
        return self._objective.nfev

    @property
    def user(self) -> dict[str, Any]:
        """The callback's own state, which a checkpoint keeps."""
        return self._user

    @property
    def lr(self) -> float:
        """The rate of the step just taken. Assign a number or a schedule for the steps to come."""
        return self._solver.lr

    @lr.setter
    def lr(self, rate: Hyper) -> None:
        self._solver.replace_rate(rate)

    def record(self, **values: float) -> None:
        """Add numbers to this step's row of the history."""
        for name, value in values.items():
            if name in COLUMNS:
                raise ValueError(f"the history has its own column {name!r}; choose another name")
            is_foreign = hasattr(value, "tolist") and not isinstance(value, np.ndarray)
            array = as_array(value.tolist() if is_foreign else value)  # type: ignore[attr-defined]
            if array.size != 1 or array.dtype.kind not in "biuf":
                raise TypeError(f"record takes real numbers, but {name} is {value!r}")
            self._recorded[name] = float(array.item())

    def stop(self) -> None:
        """End the run at this point, with the reason "stopped"."""
        self._stopped = True

    def _snapshot(self, vector: Vector) -> Any:
        copy = vector.copy()
        copy.flags.writeable = False
        return self._present(copy)


class ReduceOnPlateau(Settings):
    """A callback that multiplies the rate by `factor` after `patience` steps without progress.

    Progress is a new least gradient, by 1%, or a new least objective, by `threshold` of all that
    was gained at the present rate. So the scale and offset of the objective do not matter, and
    the rate holds while the gradient still falls below what the objective can resolve. The first
    reduction replaces any schedule. Its state is in `run.user`, so one instance serves many runs.
    """

    factor: float = setting(OPEN_FRACTION, default=0.5)
    patience: int = setting(POSITIVE_COUNT, default=50)
    threshold: float = setting(DECAY, default=1e-4)
    min_lr: float = setting(NON_NEGATIVE, default=0.0)

    def __call__(self, run: Run) -> None:
        fun, grad_norm = run.fun, run.grad_norm
        state = run.user.setdefault(
            "reduce_on_plateau", {"top": fun, "fun": fun, "grad_norm": grad_norm, "waited": -1}
        )
        state["waited"] += 1
        if fun < state["fun"] - self.threshold * (state["top"] - state["fun"]):
            state.update(fun=fun, waited=0)
        if grad_norm < 0.99 * state["grad_norm"]:
            state.update(grad_norm=grad_norm, waited=0)
        if state["waited"] >= self.patience and run._solver.has_rate:
            run.lr = max(run.lr * self.factor, min(self.min_lr, run.lr))
            state.update(top=fun, fun=fun, grad_norm=grad_norm, waited=0)
