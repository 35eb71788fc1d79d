"""The user's function: called within its budget, checked, and kept apart from the run's arrays."""

import math
import reprlib
from collections.abc import Callable
from sys import getrefcount
from time import perf_counter
from typing import Any

import numpy as np

from thalweg.box import Box
from thalweg.run.differences import Differences
from thalweg.run.result import Reason
from thalweg.run.variables import Variables, Vector

_DOUBLE, _SINGLE = 2.0**-52, 2.0**-23
_SPLIT_AT_SINGLE = 2.0**29 + 1
_COPY_BELOW = 512  # elements; copying a shorter gradient is cheaper than asking who holds it


class Exhausted(Exception):
    """The budget allows no more evaluations."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Objective:
    """Each call hands the user an array that is theirs to keep or change, and returns a gradient
    that no later call can change."""

    def __init__(
        self,
        fun: Callable[..., Any],
        jac: Any,
        args: Any,
        variables: Variables,
        box: Box | None = None,
        max_evals: float = math.inf,
        deadline: float = math.inf,
    ) -> None:
        if not callable(fun):
            raise TypeError(f"fun must be a function, not {reprlib.repr(fun)}")
        self._fun, self._args = fun, args if isinstance(args, tuple) else (args,)
        self.variables, self.box = variables, box
        self.max_evals, self.deadline = max_evals, deadline
        self.nfev = self.njev = 0
        self._jac, self._returns_pair = jac if callable(jac) else None, jac is True
        self.differences: Differences | None = None
        if jac is None or jac is False or (isinstance(jac, str) and jac in ("2-point", "3-point")):
            self.differences = Differences(self, central=jac == "3-point")
        elif not (self._jac or self._returns_pair):
            raise ValueError(
                f'jac must be True, a function, None, "2-point" or "3-point", '
                f"not {reprlib.repr(jac)}"
            )
        self.eps = _SINGLE
        """The precision of the values: single, until one is seen that needs more digits."""
        self._is_single = variables.real_dtype == np.float32
        self._may_adopt = variables.is_flat and variables.start.size >= _COPY_BELOW

    def __call__(
        self, x: Vector, copy: Vector | None = None, ceiling: float = math.inf
    ) -> tuple[float, Vector | None]:
        """The value and the gradient at x. `copy` is a copy of x to give away, if one is at hand.

        No gradient is asked for, and None may come back, unless the value is below `ceiling`.
        """
        copy = x.copy() if copy is None else copy
        if not self._returns_pair:
            value = self.value(copy)
            return value, self.gradient(x, value) if -math.inf < value < ceiling else None
        pair = self._call(copy)
        if type(pair) not in (tuple, list) or len(pair) != 2:
            _require_pair(pair)
        value, g = pair
        del pair, copy
        self.njev += 1
        unshared = object()
        return self._number(value), self._vector(getrefcount(g) == getrefcount(unshared), g, x)

    def value(self, copy: Vector) -> float:
        """The value alone, at a point that is given away."""
        value = self._call(copy)
        return self._number(value[0] if self._returns_pair else value)

    def gradient(self, x: Vector, value: float) -> Vector:
        """The gradient at a point whose value is known, from `jac` or by differences."""
        if self._jac is None:
            assert self.differences is not None
            g = self.differences.gradient(x, value)
        else:
            g, unshared = self._jac(self.variables.shaped(x.copy()), *self._args), object()
            g = self._vector(getrefcount(g) == getrefcount(unshared), g, x)
        self.njev += 1
        return g

    def reserve(self, evaluations: int) -> None:
        """Raise `Exhausted` now, rather than halfway through work that needs this many calls."""
        if self.nfev + evaluations > self.max_evals:
            raise Exhausted(Reason.MAX_EVALS)

    def rounding(self, value: float) -> float:
        """About the least that a value of this size is off by."""
        return self.eps * abs(value)

    def _call(self, copy: Vector) -> Any:
        if self.nfev >= self.max_evals:
            raise Exhausted(Reason.MAX_EVALS)
        if self.deadline < math.inf and self.nfev and perf_counter() >= self.deadline:
            raise Exhausted(Reason.MAX_TIME)
        self.nfev += 1
        variables = self.variables
        return self._fun(copy if variables.is_flat else variables.shaped(copy), *self._args)

    def _number(self, value: Any) -> float:
        number = float(value) if isinstance(value, float) else self._convert(value)
        if self.eps == _SINGLE and not self._is_single:
            # Veltkamp's split leaves the 24 leading bits.
            spread = number * _SPLIT_AT_SINGLE
            if abs(spread - (spread - number) - number) > 0:
                self.eps = _DOUBLE
        return number

    def _convert(self, value: Any) -> float:
        if isinstance(value, tuple) and len(value) == 2 and not self._returns_pair:
            raise TypeError("fun returned a pair; if it is (value, gradient), pass jac=True")
        try:
            array = np.asarray(value)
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

    def _vector(self, is_unshared: bool, g: Any, x: Vector) -> Vector:
        is_plain = type(g) is np.ndarray and g.dtype is x.dtype and g.shape == x.shape
        if is_plain and self.variables.is_flat:
            # An array that owns its data, and that nothing else refers to, cannot change.
            adopt = self._may_adopt and is_unshared and g.flags.owndata and g.flags.carray
            return g if adopt else g.copy()  # type: ignore[no-any-return]
        return self.variables.gradient(g)


def _require_pair(pair: Any) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"with jac=True, fun must return (value, gradient), not {reprlib.repr(pair)}"
        )
