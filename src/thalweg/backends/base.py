"""What a run needs to know of the library that computes its objective."""

from typing import Any

from thalweg.given import Layout
from thalweg.kernels.memory import Vector
from thalweg.kernels.native import team
from thalweg.problem.objective import TOLERABLE, Objective
from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.home import Home
from thalweg.quasi_newton.limited import LimitedMemory
from thalweg.quasi_newton.space import Space
from thalweg.rules import Rule
from thalweg.snapshot import Resumable
from thalweg.solver.base import Point
from thalweg.solver.descent import Descent
from thalweg.solver.first_order import ArrayDescent
from thalweg.solver.landscape import Landscape
from thalweg.solver.stationarity import Stationarity


class Backend(Resumable):
    """This one is NumPy's. The others replace what they do in another way."""

    home = Home(team.enlist)
    is_tidy = False
    """Whether the function leaves x alone and returns a new gradient, so neither needs a copy."""
    tolerable = TOLERABLE
    """Errors at a trial point that only shorten the step."""
    holds_signals = True
    """Whether Ctrl-C is to wait for the end of a step."""

    def foresee(self, points: Any) -> Any:
        """Hear of points that the function is about to be called at, and hand them back."""
        return points

    def space(self, method: LBFGS | BFGS, start: Point, landscape: Landscape) -> Space:
        """The vectors and the model of a quasi-Newton stage."""
        kind: Any = LimitedMemory if isinstance(method, LBFGS) else Dense
        return kind(*start, landscape.box, landscape.evaluate, method, self.home)  # type: ignore[no-any-return]

    def descent(
        self, rule: Rule, start: Point, objective: Objective, test: Stationarity, max_steps: float
    ) -> Descent:
        """The solver of a first-order stage."""
        landscape, enlist = objective.landscape, self.home.enlist
        return ArrayDescent(rule, start, landscape, test, max_steps, enlist, self.is_tidy)

    def present(self, x: Vector) -> Any:
        """A vector in the shape of x0, as results and callbacks show it."""
        return x

    def layout(self) -> Layout | None:
        """The variables' names, if they are not those of x0."""
        return None

    def terms(self) -> dict[str, float]:
        """Numbers for the history, of the point that was last evaluated."""
        return {}

    def leave_at(self, position: Any) -> None:
        """Take the last accepted point, however the run ends."""

    def made_for(self) -> dict[str, str]:
        """What a checkpoint must have been saved with, in words: its "function" and "shape"."""
        return {}
