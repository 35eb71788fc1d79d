"""What a driver needs of a method that is under way."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from thalweg.asking import Asking
from thalweg.kernels.memory import Vector
from thalweg.schedules import Hyper
from thalweg.snapshot import Resumable, Snapshot
from thalweg.solver.endings import Ending


class Point(NamedTuple):
    """A point that has been evaluated, with a finite value."""

    x: Vector
    fun: float
    jac: Vector


class Passed(NamedTuple):
    """Steps that a solver took on its way, with one evaluation each: a column for each figure."""

    fun: Vector
    grad_norm: Vector
    lr: Vector
    terms: dict[str, Vector]


class Solver(Resumable, ABC):
    """A method at a point, which a driver asks for a `verdict` and a `step` in turn. If it leaves
    either unfinished, the point stays one that was accepted.

    A snapshot holds the point too, and stays true until the next step is accepted.
    """

    x: Vector
    fun: float
    jac: Vector
    grad_norm: float
    lr: float = math.nan
    """The rate, or the length along the search direction, of the step just taken."""
    has_rate = can_be_saved = True
    takes_many = False
    """Whether a `step` may be many. It then leaves all but the last in `passed`."""
    passed: Passed | None = None

    @property
    def replaced_rate(self) -> Hyper | None:
        return None

    @abstractmethod
    def step(self) -> Asking[Ending | None]:
        """Move to the next point, or stay and say why there is none."""

    @abstractmethod
    def verdict(self) -> Asking[Ending | None]:
        """Say whether the present point is an answer."""

    @abstractmethod
    def advised(self, ending: Ending) -> Ending:
        """With what to try, for a run that has used up a budget."""

    @abstractmethod
    def replace_rate(self, rate: Hyper) -> None: ...

    @abstractmethod
    def take_gradient(self, jac: Vector) -> None:
        """Replace the gradient at the present point."""

    @abstractmethod
    def revise(self, fun: float, jac: Vector) -> None:
        """Go on with an objective that has changed, and gives these at the present point."""

    @property
    def position(self) -> Any:
        """x, where it lives."""
        return self.x

    def point(self) -> Point:
        return Point(self.x, self.fun, self.jac)

    def extras(self) -> dict[str, Any]:
        """The fields of the result that only some methods fill."""
        return {}

    def completed(self, snapshot: Snapshot) -> Snapshot:
        """The last snapshot as it is to be saved, with anything that is only read at that time."""
        if self.position is not snapshot["x"]:
            raise RuntimeError("the error came in the middle of a step")
        return snapshot
