"""The user's function: called within its budget, checked, and kept apart from the run's arrays."""

import math
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeGuard

import numpy as np

from thalweg.box import Box
from thalweg.given import as_array
from thalweg.kernels.memory import Vector
from thalweg.probes.differences import Differences
from thalweg.probes.requests import Asking, Found, Request, Sample, Site
from thalweg.quasi_newton.scales import SAMPLE
from thalweg.run.hints import Hints
from thalweg.run.result import Ending, Reason
from thalweg.run.variables import Variables
from thalweg.run.workers import Call, Workers
from thalweg.snapshot import Resumable

_DOUBLE, SINGLE = 2.0**-52, 2.0**-23
_SPLIT_AT_SINGLE = 2.0**29 + 1
_RAISED = object()


class Exhausted(Exception):
    """The budget allows no more evaluations."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Objective(Resumable):
    """Each call hands the user an array that is theirs to keep or change, and returns a gradient
    that no later call can change."""

    _kept = "eps _noise _noisy _highest start_sample errors _steps_since_error"
    _parts = ("differences",)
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
        hints: Hints = Hints(),  # noqa: B008 (immutable)
        workers: Workers | None = None,
    ) -> None:
        if not callable(fun):
            raise TypeError(f"fun must be a function, not {reprlib.repr(fun)}")
        self._fun, self._args = fun, args if isinstance(args, tuple) else (args,)
        self.variables, self.box = variables, box
        self.max_evals, self.deadline = max_evals, deadline
        self.nfev = self.njev = 0
        self.present, self.is_tidy = hints.present or variables.shaped, hints.is_tidy
        self._jac, self._returns_pair = jac if callable(jac) else None, jac is True
        self.differences: Differences | None = None
        if jac is None or jac is False or (isinstance(jac, str) and jac in ("2-point", "3-point")):
            self.differences = Differences(
                variables.start.size, box, jac == "3-point", hints.step, hints.relative_step
            )
        elif not (self._jac or self._returns_pair):
            raise ValueError(
                f'jac must be True, a function, None, "2-point" or "3-point", '
                f"not {reprlib.repr(jac)}"
            )
        self.eps = SINGLE
        """The precision of the values: single, until one is seen that needs more digits."""
        self._noise = self._noisy = 0.0
        self._highest, self._workers = -math.inf, workers
        self.start_sample = variables.start[:: variables.start.size // SAMPLE | 1].copy()
        self.errors, self._steps_since_error = 0, 2
        """The calls that raised one of the `_tolerated`, each of which counted as NaN."""
        self._tolerable, self._last_error = hints.tolerable, list[Exception]()
        self._tolerated: tuple[type[Exception], ...] = ()
        self._is_single = variables.real_dtype == np.float32
        self._plain = (variables.dtype, variables.shape) if variables.is_flat else None

    def evaluate(
        self, x: Vector, copy: Vector | None = None, ceiling: float = math.inf, lent: bool = False
    ) -> tuple[float, Vector | None]:
        """The value and the gradient at x. `copy` is a copy of x to give away, if one is at hand.

        No gradient is asked for, and None may come back, if the value is above `ceiling`. One
        that is `lent` may be the user's own array, to be copied before their code runs again.
        """
        if not self._returns_pair:
            value = self.value(x.copy() if copy is None else copy)
            return value, self.gradient(x, value, lent) if -math.inf < value <= ceiling else None
        pair = self._call(x.copy() if copy is None else copy)
        if type(pair) is not tuple or len(pair) != 2:
            if pair is _RAISED:
                return math.nan, None
            _require_pair(pair)
        value, g = pair
        self.njev += 1
        if self.eps != _DOUBLE or not isinstance(value, float):
            value = self._number(value)
        return float(value), self._vector(g, lent)

    def evaluate_trial(
        self, x: Vector, copy: Vector, ceiling: float
    ) -> tuple[float, Vector | None]:
        """As `evaluate`, for a line search. A slope that is infinite against a bound, as that of a
        root at zero, only says that the bound holds."""
        value, g = self.evaluate(x, copy, ceiling)
        if (box := self.box) and g is not None and not math.isfinite(np.einsum("i->", g)):
            steep = ((g == math.inf) & (x <= box.lower)) | ((g == -math.inf) & (x >= box.upper))
            g[steep] = np.sign(g[steep]) * (np.abs(g).max(where=~steep, initial=0) or 1)
        return value, g

    def evaluate_there(self, x: Any) -> tuple[float, Any]:
        """For a front end's own vectors, which its function takes and returns unchecked."""
        if (pair := self._call(x)) is _RAISED:
            return math.nan, x * math.nan
        value, g = pair
        self.njev += 1
        return self._number(value), g

    def count(self, value: float) -> None:
        """Take in an evaluation that was made elsewhere."""
        self.nfev, self.njev = self.nfev + 1, self.njev + 1
        self._number(value)

    def at_spare(self, x: Vector, with_gradient: bool = True) -> tuple[float, Vector | None]:
        """As `evaluate`, for an x that the caller has no more use for."""
        if not np.isfinite(x).all():
            return math.nan, None
        if not with_gradient:
            return self.value(x), None
        value, g = self.evaluate(x, x if self._returns_pair else None, lent=True)
        del x  # so that the copy can take its memory
        return value, None if g is None else g.copy()

    def value(self, copy: Vector) -> float:
        """The value alone, at a point that is given away."""
        value = self._call(copy)
        if value is _RAISED:
            return math.nan
        return self._number(value[0] if self._returns_pair else value)

    def gradient(self, x: Vector, value: float, lent: bool = False) -> Vector:
        """The gradient at a point whose value is known, from `jac` or by differences."""
        if self._jac is None:
            assert self.differences is not None
            eps = self.eps
            g = self.answer(self.differences.gradient(self.site(x, value, None)))
            if self.eps != eps:  # the steps were sized for single precision
                g = self.answer(self.differences.gradient(self.site(x, value, None), again=True))
        else:
            try:
                given = self._jac(self.variables.shaped(x.copy()), *self._args)
            except self._tolerated as error:
                self._note(error)
                return np.full_like(x, math.nan)
            g = self._vector(given, lent)
        self.njev += 1
        return g

    def site(self, x: Vector, value: float, jac: Vector | None) -> Site:
        """For a measurement at x. Its energy is the geometric mean of the noise and of the fall
        over which the curvature may change, for which the fall so far stands."""
        eps, gained, size = self.eps, self.gain(value), abs(value)
        spread, grain, narrowing = 0.0, 0.0, 1.0
        if differences := self.differences:
            spread = float(np.einsum("i,i,i", differences.curvatures, x, x))
            spread = spread if spread < math.inf else 0.0
            grain, narrowing = differences.grain, differences.narrowing
        # A sum of squares is also off by its residuals times the rounding of its data.
        of_data = min(math.sqrt(spread * size), size * (1 if eps == SINGLE else 100))
        noise = self.rounding(value) + eps * (min(grain, math.sqrt(spread * size)) + of_data)
        noise += eps * eps * spread
        reach = min(gained, max(size, 1e-8 * spread)) or size
        clearance = min(max(math.sqrt(reach / noise), 1e3), eps**-0.5) if noise else 0.0
        clearance = max(clearance / narrowing, 30)
        return Site(x, value, jac, self.box, eps, noise, noise * clearance)

    def answer(self, asking: Asking[Found]) -> Found:
        """Carry out a measurement."""
        tolerated, self._tolerated, most = self._tolerated, self._tolerable, self.max_evals
        self.max_evals = most if self.limits_probes else math.inf
        try:
            request = next(asking)
            while True:
                request = asking.send(self._samples(request))
        except StopIteration as end:
            if asking.gi_frame is not None:  # type: ignore[attr-defined]
                raise  # the objective's own
            return end.value  # type: ignore[no-any-return]
        finally:
            self._tolerated, self.max_evals = tolerated, most

    def start_from(self, value: float) -> None:
        """Take in the value at a start, from which gains are counted."""
        self._highest = max(self._highest, value)

    def gain(self, value: float) -> float:
        return max(self._highest - value, 0.0)

    def tolerate(self, is_searching: bool) -> None:
        """Whether an arithmetic error at a step counts as NaN, for a method that can shorten it."""
        self._tolerated = self._tolerable if is_searching else ()

    def moved(self) -> None:
        self._steps_since_error += 1

    def raise_if_blocked(self, ending: Ending) -> Ending:
        """A run that fails where the objective raises does so with that error."""
        is_failure = ending.reason in (Reason.STALLED, Reason.NON_FINITE)
        if is_failure and self._last_error and self._steps_since_error < 2:
            raise self._last_error.pop()
        return ending

    def reserve(self, evaluations: int) -> None:
        """Raise `Exhausted` now, rather than halfway through work that needs this many calls."""
        if self.nfev + evaluations > self.max_evals:
            raise Exhausted(Reason.MAX_EVALS)

    @contextmanager
    def off_the_books(self) -> Iterator[None]:
        """Calls within this are under no budget, and leave no count and no lesson."""
        books = self.nfev, self.njev, self.max_evals, self.deadline, self.eps, self.errors
        self.max_evals = self.deadline = math.inf
        try:
            yield
        finally:
            self.nfev, self.njev, self.max_evals, self.deadline, self.eps, self.errors = books

    def rounding(self, value: float) -> float:
        """About the least that a value of this size is off by."""
        size = abs(value)
        if not self._noise:
            return self.eps * size
        # Noise may shrink with the value. If it has not, it will be measured again.
        return self.eps * size + self._noise * (size / self._noisy if size < self._noisy else 1)

    def allow_for(self, noise: float, value: float) -> None:
        """Take in the noise that was measured near a value."""
        self._noise, self._noisy = noise, abs(value)

    def _call(self, copy: Vector) -> Any:
        if self.nfev >= self.max_evals:
            raise Exhausted(Reason.MAX_EVALS)
        if self.deadline < math.inf and self.nfev and perf_counter() >= self.deadline:
            raise Exhausted(Reason.MAX_TIME)
        self.nfev += 1
        variables = self.variables
        try:
            return self._fun(copy if variables.is_flat else variables.shaped(copy), *self._args)
        except self._tolerated as error:
            self._note(error)
            return _RAISED

    def _note(self, error: Exception) -> None:
        self.errors, self._steps_since_error, self._last_error = self.errors + 1, 0, [error]

    def _samples(self, request: Request) -> list[Sample]:
        self.reserve(request.size)
        if request.with_gradients:
            return list(map(self.at_spare, request.points))
        if self._workers is None or self._returns_pair:
            return [(self.value(point), None) for point in request.points]
        if perf_counter() >= self.deadline:
            raise Exhausted(Reason.MAX_TIME)
        self.nfev += request.size
        call, points = Call(self._fun, self._args, self._tolerated), request.points
        results = self._workers.map(
            call, map(self.variables.shaped, points), self.variables.start.nbytes
        )
        for error in (result for result in results if isinstance(result, Exception)):
            self._note(error)
        return [(math.nan if isinstance(r, Exception) else self._number(r), None) for r in results]

    def _number(self, value: Any) -> float:
        number = float(value) if isinstance(value, float) else self._convert(value)
        if self.eps == SINGLE and not self._is_single:
            # Veltkamp's split leaves the 24 leading bits.
            spread = number * _SPLIT_AT_SINGLE
            if abs(spread - (spread - number) - number) > 0:
                self.eps = _DOUBLE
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

    def _vector(self, g: Any, lent: bool) -> Vector:
        if type(g) is not np.ndarray or (g.dtype, g.shape) != self._plain:
            return self.variables.gradient(g)
        return g if (lent or self.is_tidy) and g.flags.carray else g.copy()


def is_usable(g: Vector | None, value: float) -> TypeGuard[Vector]:
    """Whether an evaluation gave a gradient, and nothing that is not finite."""
    return g is not None and math.isfinite(value) and bool(np.isfinite(g).all())


def _require_pair(pair: Any) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"with jac=True, fun must return (value, gradient), not {reprlib.repr(pair)}"
        )
