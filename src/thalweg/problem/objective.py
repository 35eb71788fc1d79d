"""The user's function: called within its budget, checked, and kept apart from the run's arrays."""

import math
import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from thalweg.asking import Answer, Asking, Trial
from thalweg.box import Box
from thalweg.given import as_array
from thalweg.kernels.memory import Vector
from thalweg.probes.differences import Differences
from thalweg.probes.falls import DOUBLE
from thalweg.problem.variables import Variables
from thalweg.problem.workers import Call, Workers
from thalweg.snapshot import Keys, Resumable
from thalweg.solver.endings import Ending, Reason, Status
from thalweg.solver.landscape import Landscape

RAISED = object()
"""What a call gives in place of an error that is tolerated."""
TOLERABLE: tuple[type[Exception], ...] = (ArithmeticError, np.linalg.LinAlgError)


class Exhausted(Exception):
    """The budget allows no more evaluations."""

    def __init__(self, status: Status) -> None:
        self.status = status


class Objective(Resumable):
    """It answers a solver. Each call hands the user an array that is theirs to keep or change, and
    returns a gradient that no later call can change."""

    _keys: ClassVar[Keys] = {"errors": "errors", "steps_since_error": "_steps_since_error"}
    differenced = 0
    """The Jacobians that finite differences have made."""
    limits_probes = True
    """False where `max_evals` is for one of many calls, none of which might fit a measurement."""

    def __init__(
        self,
        fun: Callable[..., Any],
        jac: Any,
        args: Any,
        variables: Variables,
        box: Box | None = None,
        max_evals: float = math.inf,
        deadline: float = math.inf,
        workers: Workers | None = None,
        least_steps: tuple[Any, Any] = (None, None),
    ) -> None:
        if not callable(fun):
            raise TypeError(f"fun must be a function, not {reprlib.repr(fun)}")
        self._fun, self._args = fun, args if isinstance(args, tuple) else (args,)
        self.variables, self._workers = variables, workers
        self.max_evals, self.deadline = max_evals, deadline
        self.nfev = self._njev = 0
        self._jac, self._returns_pair = jac if callable(jac) else None, jac is True
        differences = None
        if jac is None or jac is False or (isinstance(jac, str) and jac in ("2-point", "3-point")):
            differences = Differences(variables.start.size, box, jac == "3-point", *least_steps)
        elif not (self._jac or self._returns_pair):
            raise ValueError(
                f'jac must be True, a function, None, "2-point" or "3-point", '
                f"not {reprlib.repr(jac)}"
            )
        self.landscape = Landscape(variables.start, box, differences)
        self.errors, self._steps_since_error = 0, 2
        """The calls that raised one of the `_tolerated`, each of which counted as NaN."""
        self._is_tidy, self._tolerable, self._last_error = False, TOLERABLE, list[Exception]()
        self._foresee: Callable[[Any], Any] = iter
        self._tolerated: tuple[type[Exception], ...] = ()
        self._plain = (variables.dtype, variables.shape) if variables.is_flat else None

    def trust(
        self, is_tidy: bool, tolerable: tuple[type[Exception], ...], foresee: Callable[[Any], Any]
    ) -> None:
        """Take in what a back end knows of the function."""
        self._is_tidy, self._tolerable, self._foresee = is_tidy, tolerable, foresee

    @property
    def repeats_gradient(self) -> bool:
        """Whether one call at a solver's point gives that solver's gradient, to the bit."""
        return self.landscape.differences is None

    @property
    def njev(self) -> int:
        return differences.count if (differences := self.landscape.differences) else self._njev

    @njev.setter
    def njev(self, count: int) -> None:
        self._njev = count
        if differences := self.landscape.differences:
            differences.count = count

    def answer[Found](self, asking: Asking[Found]) -> Found:
        """Tell a solver all that it asks, and return what it finds."""
        message: Any = None  # in turn the question and the answer, so that neither is kept
        while True:
            try:
                message = asking.send(message)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            if type(message) is Trial:
                self._tolerated = self._tolerable if message.can_retreat else ()
                message = self._evaluate(message.x, message.copy, message.ceiling)
            else:
                message = self._measure(message)

    def step(self, asking: Asking[Ending | None]) -> Ending | None:
        """As `answer`. A step that fails where the objective raises does so with that error."""
        if (ending := self.answer(asking)) is None:
            self._steps_since_error += 1
            return None
        return self.raise_if_blocked(ending)

    def raise_if_blocked(self, ending: Ending) -> Ending:
        is_failure = ending.reason in (Reason.STALLED, Reason.NON_FINITE)
        if is_failure and self._last_error and self._steps_since_error < 2:
            raise self._last_error.pop()
        return ending

    def start_at(self, x: Vector) -> Answer:
        """The first call of a run. It has no gradient if that takes more calls."""
        return self.evaluate(x, with_differences=False)

    def first_gradient(self, x: Vector, value: float) -> Vector:
        return self.answer(self.landscape.gradient(x, value))

    def evaluate(self, x: Any, copy: Any = None, with_differences: bool = True) -> Answer:
        """The value and the gradient at a point from which a run starts, so that errors propagate.
        `copy` is a copy of x to give away, if one is at hand."""
        self._tolerated = ()
        value, g = self._evaluate(x, x.copy() if copy is None else copy, math.inf)
        if with_differences and self.landscape.differences and math.isfinite(value):
            g = self.answer(self.landscape.gradient(x, value))
        return value, g

    def value(self, copy: Vector) -> float:
        """As `evaluate`, for the value alone, at a point that is given away."""
        self._tolerated = ()
        return self._value(copy)

    def count(self, values: Any) -> None:
        """Take in evaluations that were made elsewhere."""
        self.nfev, self._njev = self.nfev + len(values), self._njev + len(values)
        self._number(values[-1])

    @contextmanager
    def off_the_books(self, keeps_lessons: bool = False) -> Iterator[None]:
        """Calls within this are under no budget, and leave no count; nor by default a lesson."""
        books = self.nfev, self.njev, self.max_evals, self.deadline, self.errors
        eps, self.max_evals, self.deadline = self.landscape.eps, math.inf, math.inf
        try:
            yield
        finally:
            self.nfev, self.njev, self.max_evals, self.deadline, self.errors = books
            if not keeps_lessons:
                self.landscape.eps = eps

    def _measure(self, request: Any) -> Any:
        self._tolerated, most = self._tolerable, self.max_evals
        if not self.limits_probes:
            self.max_evals = math.inf
        self._require_budget(request.size)
        points = self._foresee(request.points)
        try:
            if request.with_gradients:
                return list(map(self._at_spare, points))
            if self._workers is None or self._returns_pair:
                return [(self._value(point), None) for point in points]
            results = self._map(self._workers, points, request.size)
            return [(math.nan if r is RAISED else self._number(r), None) for r in results]
        finally:
            self.max_evals = most

    def _require_budget(self, calls: int) -> None:
        """Now, and not halfway through them."""
        if self.nfev + calls > self.max_evals:
            raise Exhausted(Status.MAX_EVALS)

    def _evaluate(self, x: Any, copy: Any, ceiling: float) -> Answer:
        """A back end's own vectors go to its function, and come back unchecked."""
        if not self._returns_pair:
            value = self._value(copy)
            is_wanted = self._jac and -math.inf < value <= ceiling
            return value, self._gradient(x) if is_wanted else None
        pair, is_own = self._call(copy), type(x) is not np.ndarray
        if type(pair) is not tuple or len(pair) != 2:
            if pair is RAISED:
                return math.nan, x * math.nan if is_own else None
            _require_pair(pair)
        value, *held = pair
        del pair
        self._njev += 1
        return self._number(value), held[0] if is_own else self._vector(held)

    def _at_spare(self, x: Vector) -> Answer:
        """For an x that the solver has no more use for."""
        if not np.isfinite(x).all():
            return math.nan, None
        return self._evaluate(x, x if self._returns_pair else x.copy(), math.inf)

    def _value(self, copy: Vector) -> float:
        value = self._call(copy)
        if value is RAISED:
            return math.nan
        return self._number(value[0] if self._returns_pair else value)

    def _gradient(self, x: Vector) -> Vector:
        assert self._jac is not None
        try:
            held = [self._call_jac(self._jac, x)]
        except self._tolerated as error:
            self._note(error)
            return np.full_like(x, math.nan)
        return self._vector(held)

    def _call_jac(self, jac: Callable[..., Any], x: Vector) -> Any:
        given = jac(self.variables.shaped(x.copy()), *self._args)
        self._njev += 1
        return given

    def _call(self, copy: Vector) -> Any:
        if self.nfev >= self.max_evals:
            raise Exhausted(Status.MAX_EVALS)
        if self.deadline < math.inf and self.nfev and perf_counter() >= self.deadline:
            raise Exhausted(Status.MAX_TIME)
        self.nfev += 1
        variables = self.variables
        try:
            return self._fun(copy if variables.is_flat else variables.shaped(copy), *self._args)
        except self._tolerated as error:
            self._note(error)
            return RAISED

    def _note(self, error: Exception) -> None:
        self.errors, self._steps_since_error, self._last_error = self.errors + 1, 0, [error]

    def _map(self, workers: Workers, points: Any, count: int) -> list[Any]:
        """What `_call` would give for each."""
        if perf_counter() >= self.deadline:
            raise Exhausted(Status.MAX_TIME)
        self.nfev += count
        call, variables = Call(self._fun, self._args, self._tolerated), self.variables
        results = workers.map(call, map(variables.shaped, points), variables.start.nbytes)
        for error in (result for result in results if isinstance(result, Exception)):
            self._note(error)
        return [RAISED if isinstance(result, Exception) else result for result in results]

    def _number(self, value: Any) -> float:
        number = float(value) if isinstance(value, float) else self._convert(value)
        if self.landscape.eps != DOUBLE:
            self.landscape.notice(number)
        return number

    def _convert(self, value: Any) -> float:
        if isinstance(value, tuple) and len(value) == 2 and not self._returns_pair:
            raise TypeError("fun returned a pair; if it is (value, gradient), pass jac=True")
        try:
            array = as_array(value)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "fiu":
            raise TypeError(f"fun must return a real number, not {reprlib.repr(value)}")
        if array.size != 1:
            raise ValueError(
                f"fun must return one number, not an array of shape {array.shape}; "
                "for residuals, return the sum of their squares"
            )
        return float(array.item())

    def _vector(self, held: list[Any]) -> Vector:
        """The gradient in a list. It is copied if the function might still reach it."""
        is_alone = sys.getrefcount(held[0]) == 2  # the list, and the argument
        if type(g := held[0]) is not np.ndarray or (g.dtype, g.shape) != self._plain:
            return self.variables.gradient(g)
        return (
            g if (self._is_tidy or (is_alone and g.flags.owndata)) and g.flags.carray else g.copy()
        )


def _require_pair(pair: Any) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"with jac=True, fun must return (value, gradient), not {reprlib.repr(pair)}"
        )
