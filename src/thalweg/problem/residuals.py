"""The user's residuals and their Jacobian: as vectors for a fit, and as a sum of squares."""

import math
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from thalweg.asking import Answer, Asking, JacobianRequest, ResidualRequest
from thalweg.fitting import frame
from thalweg.fitting.losses import LevenbergMarquardt
from thalweg.fitting.machine import Derivatives, Machine
from thalweg.fitting.routines.sums import long_dot
from thalweg.given import as_array
from thalweg.kernels.memory import Vector
from thalweg.loading import LOADING
from thalweg.probes.falls import DOUBLE, SINGLE
from thalweg.problem.objective import RAISED, Objective
from thalweg.snapshot import Keys
from thalweg.solver.endings import Ending

MAX_DENSE_ENTRIES, MAX_DENSE_VARIABLES = 2**30, 20_000

_FLOAT64 = np.dtype(float)


class Residuals(Objective):
    """`machine` is the fit that is under way, if it has begun."""

    _keys: ClassVar[Keys] = {
        **Objective._keys,
        "differenced": "differenced",
        "was_mismatched": "was_mismatched",
    }

    def __init__(
        self,
        fun: Any,
        jac: Any,
        *rest: Any,
        method: LevenbergMarquardt,
        sparsity: Any,
        is_strict: bool,
    ) -> None:
        if jac is True:
            raise ValueError("for least squares, jac must be a function that returns the Jacobian")
        if sparsity is not None and callable(jac):
            raise ValueError("jac_sparsity is for finite differences; a jac function needs none")
        self._given_jac = jac if callable(jac) else None
        self._is_central = isinstance(jac, str) and jac == "3-point"
        # With a pattern, even a gradient is cheaper by way of the Jacobian.
        super().__init__(fun, jac if sparsity is None else Machine, *rest)
        self.method, self._sparsity, self._is_strict = method, sparsity, is_strict
        self._is_robust = method.loss != "linear"
        self._shape: tuple[int, ...] = ()
        self._tried = self._earlier = b"", np.empty(0)
        """The last two trials, as bytes, each with its residuals."""
        self._accepted: tuple[tuple[bytes, Vector], ...] = ()
        """Those that the last step chose from."""
        self.machine: Machine | None = None
        self.trials = 1
        """The calls that were for the start or a step, and not for differences."""
        self.was_mismatched = False
        """Whether the steps of a fit that ended in doubt did not bear its Jacobian out."""
        self.is_fitting = False
        """Whether the stage under way is the machine's."""

    @property
    def repeats_gradient(self) -> bool:
        return False

    def start_at(self, x: Vector) -> Answer:
        self._tolerated = ()
        residuals = self.at(x)
        self._accepted = (self._tried,)
        if not (value := self._sum(residuals)) < math.inf:
            _refuse_start(residuals)
        return value, None

    def first_gradient(self, x: Vector, value: float) -> Vector:
        self.machine = machine = self.machine_at(x)
        if machine.fit.verdict == frame.UNDEFINED and self.landscape.differences:
            return super().first_gradient(x, value)
        return np.asarray(2 * machine.vectors[frame.GRADIENT], x.dtype)

    def machine_at(
        self, x: Vector, saved: Mapping[str, Any] | None = None, **changes: Any
    ) -> Machine:
        """A new one, which has judged x."""
        residuals = self._softened(self.at(x))
        derivatives = self._derivatives._replace(**changes) if changes else self._derivatives
        machine = Machine(x, residuals, self.landscape.box, derivatives, self._is_strict)
        if saved is not None:
            machine.restore(saved)
        self.answer(machine.run())
        self.differenced += saved is None and not derivatives.are_given
        return machine

    def step(self, asking: Asking[Ending | None]) -> Ending | None:
        if (ending := super().step(asking)) is None:
            self._accepted = self._tried, self._earlier
            self.differenced += self.is_fitting and self._given_jac is None
        return ending

    def at(self, x: Vector) -> Vector:
        """The residuals as the user gave them. They are at hand for the run's point and trial."""
        key = x.tobytes()
        for point, residuals in (self._tried, self._earlier, *self._accepted):
            if point == key:
                return residuals
        self._tried = key, self._checked(self._call(x.copy())).copy()
        return self._tried[1]

    def jacobian_at(self, x: Vector) -> Any:
        """Without the loss, once a run has ended. Any calls that it takes are not counted."""
        self._workers = None  # which have gone
        with self.off_the_books():
            machine = self.machine
            if machine is None or not np.array_equal(machine.vectors[frame.X], x):
                machine = self.machine_at(x)
            return self.raw_jacobian(machine, self.at(x))

    def raw_jacobian(self, machine: Machine, residuals: Vector) -> Any:
        """A machine's, without the loss."""
        if not self._is_robust:
            return machine.jacobian
        slopes = self.method.slopes(residuals)
        return scaled_rows(machine.jacobian, np.divide(1, slopes, where=slopes > 0, out=0 * slopes))

    def _measure(self, request: Any) -> Any:
        if type(request) is JacobianRequest:
            return self._jacobian(request.x.astype(self.variables.real_dtype, copy=False))
        if type(request) is not ResidualRequest:
            return super()._measure(request)
        points, out, is_trial = request
        self._tolerated = self._tolerable
        self._require_budget(len(points))
        if self.variables.real_dtype != _FLOAT64:
            points = points.astype(self.variables.real_dtype)
        if is_trial:
            point, self.trials = points[0].tobytes(), self.trials + 1
            out[0] = self._checked(self._call(points[0]))
            self._earlier, self._tried = self._tried, (point, out[0].copy())
        elif self._workers:
            out[: len(points)] = [
                self._checked(r) for r in self._map(self._workers, points, len(points))
            ]
        else:
            checked, call = self._checked, self._call
            self._foresee(points)
            for k in range(len(points)):  # an array's iterator ends by a slow error
                out[k] = checked(call(points[k]))
        if self._is_robust:
            for row in out[: len(points)]:
                row[:] = self.method.softened(row)
        return None

    def _evaluate(self, x: Any, copy: Any, ceiling: float) -> Answer:
        point, self.trials = x.copy(), self.trials + 1
        self._tried = point.tobytes(), self._checked(self._call(copy)).copy()
        value = self._sum(self._tried[1])
        is_wanted = self._jac and value <= ceiling and value < math.inf
        return value, self._gradient(point) if is_wanted else None

    def _gradient(self, x: Vector) -> Vector:
        if self._given_jac is None:
            half = self.machine_at(x).vectors[frame.GRADIENT]
        else:
            with np.errstate(all="ignore"):
                half = self._jacobian(x).T @ self._softened(self.at(x))
        with np.errstate(over="ignore"):
            return np.asarray(2 * half, x.dtype)

    def _number(self, value: Any) -> float:
        return self._sum(self._checked(value))

    @np.errstate(all="ignore")
    def _sum(self, residuals: Vector) -> float:
        """To the bits that a machine finds."""
        r = self._softened(residuals)
        is_tiny = frame.is_tiny(self.landscape.size, len(r)) and self._sparsity is None
        return super()._number(float(long_dot(r, r) if is_tiny else frame.sum_of_squares(r)))

    def _softened(self, residuals: Vector) -> Vector:
        return self.method.softened(residuals) if self._is_robust else residuals

    def _checked(self, given: Any) -> Vector:
        """A flat array of float64, which may be the user's own."""
        if type(given) is np.ndarray and given.shape == self._shape and given.dtype is _FLOAT64:
            return given
        if given is RAISED:
            return np.full(self._shape, math.nan)
        try:
            array = as_array(given)
        except ValueError:
            raise ValueError(
                "the residuals must be one array; join parts with np.concatenate"
            ) from None
        if array.dtype.kind not in "fiuc":
            raise TypeError(f"the residuals must be numbers, not {reprlib.repr(given)}")
        is_single = array.dtype.char in "efF"
        flat = (
            np.ascontiguousarray(array, complex if array.dtype.kind == "c" else float)
            .reshape(-1)
            .view(float)
        )
        if not self._shape:
            self._meet(len(flat), is_single)
        elif flat.shape != self._shape:
            raise ValueError(
                f"the function gave {self._shape[0]:,} residuals at x0, and now {len(flat):,}. "
                "Their number must not depend on x: give zeros for any that drop out"
            )
        return flat

    def _meet(self, rows: int, is_single: bool) -> None:
        """The first residuals."""
        if not rows:
            raise ValueError("the function returned no residuals")
        size, pattern, self._shape = self.landscape.size, None, (rows,)
        if self._sparsity is not None:
            with LOADING:
                from thalweg.fitting.pattern import Pattern

            pattern = Pattern(self._sparsity, (rows, size))
        elif self._given_jac is None:
            require_room(rows, size)
        if is_single:
            self.landscape.stay_single()
        eps = SINGLE if is_single or self.variables.start.itemsize == 4 else DOUBLE
        self._derivatives = Derivatives(eps, self._given_jac is not None, self._is_central, pattern)

    def _jacobian(self, x: Vector) -> Any:
        assert self._given_jac is not None
        shape = self._shape[0], x.size
        try:
            given = self._call_jac(self._given_jac, x)
        except self._tolerated as error:
            self._note(error)
            return _as_operator(
                shape, lambda _: np.full(shape[0], math.nan), lambda _: x * math.nan
            )
        sparse = sys.modules.get("scipy.sparse")
        if not (hasattr(given, "matvec") or (sparse and sparse.issparse(given))):
            given = self.variables.jacobian(given, shape[0])
            require_room(*shape)
        if tuple(given.shape) != shape:
            raise ValueError(
                f"the Jacobian has shape {given.shape}, and should have {shape}: a row for each "
                "residual, and a column for each variable"
            )
        if hasattr(given, "matvec"):
            given = _as_operator(shape, given.matvec, given.rmatvec)
        return scaled_rows(given, self.method.slopes(self.at(x))) if self._is_robust else given


def require_room(rows: int, size: int) -> None:
    """For a dense Jacobian."""
    if rows * size > MAX_DENSE_ENTRIES or size > MAX_DENSE_VARIABLES:
        raise ValueError(
            f"a dense fit of {rows:,} residuals and {size:,} variables would need "
            f"{8 * size * (rows + 2 * size) / 1e9:,.0f} GB; the limits are {MAX_DENSE_ENTRIES:,} "
            f"entries and {MAX_DENSE_VARIABLES:,} variables. Give jac_sparsity, or a jac that "
            "returns a sparse matrix or an operator, or use minimize"
        )


def _refuse_start(residuals: Vector) -> None:
    bad = np.flatnonzero(~np.isfinite(residuals))
    if not len(bad):
        raise ValueError("the sum of squares overflows at x0: start nearer, or scale the residuals")
    raise ValueError(
        f"{len(bad):,} of the {len(residuals):,} residuals are not finite at x0, and the first is "
        f"number {bad[0]}, which is {residuals[bad[0]]}. Look for NaN in the data or an error bar "
        "of zero there, or start where the model is defined"
    )


def _as_operator(
    shape: tuple[int, int], times: Callable[..., Any], transposed: Callable[..., Any]
) -> Any:
    with LOADING:
        from scipy.sparse.linalg import LinearOperator

    return LinearOperator(shape, times, transposed, dtype=float)


def scaled_rows(jacobian: Any, factors: Vector) -> Any:
    if isinstance(jacobian, np.ndarray):
        return jacobian * factors[:, None]
    if hasattr(jacobian, "multiply"):
        return jacobian.multiply(factors[:, None])
    return _as_operator(
        jacobian.shape,
        lambda v: factors * (jacobian @ v).ravel(),
        lambda v: jacobian.T @ (factors * v.ravel()),
    )
