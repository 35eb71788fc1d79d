"""The user's array of variables, and the flat real vector that the methods work on."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.box import Bounds, Box, joined, make_box
from thalweg.given import Layout, as_array
from thalweg.kernels.memory import Vector

_WORKING_TYPES = {"e": "f", "f": "f", "d": "d", "F": "F", "D": "D"}


class Variables:
    """`start` is a private copy of x0, flat and real."""

    def __init__(self, x0: Any, name: str = "x0") -> None:
        try:
            given = as_array(x0)
        except ValueError:
            raise ValueError(f"{name} must be one array, but its rows differ in length") from None
        code = "d" if given.dtype.kind in "biu" else _WORKING_TYPES.get(given.dtype.char)
        if code is None:
            raise TypeError(
                f"{name} must hold numbers of at most double precision, not {reprlib.repr(x0)}"
            )
        if not given.size:
            raise ValueError(f"{name} is empty")
        self.shape, self.dtype = given.shape, np.dtype(code)
        self.real_dtype = np.dtype(code.lower())
        self.is_flat = given.ndim == 1 and self.dtype.kind == "f"
        self.start: Vector = self._flatten(given)
        finite = np.isfinite(given)
        if not finite.all():
            at = [int(i) for i in np.unravel_index(finite.argmin(), self.shape)]
            raise ValueError(f"{name} must be finite, but {name}{at or ''} is {given[tuple(at)]}")

    @staticmethod
    def of(x0: Any, name: str = "x0") -> Variables:
        return NamedVariables(x0, name) if isinstance(x0, Mapping) else Variables(x0, name)

    @property
    def layout(self) -> Layout:
        return {"x": self.shape if self.dtype.kind == "f" else (*self.shape, 2)}

    def describe(self) -> str:
        return f"{self.dtype} {self.shape}"

    def box(self, bounds: Any) -> Box | None:
        return make_box(bounds, self.shape, self.dtype)

    def jacobian(self, given: Any, rows: int) -> NDArray[np.float64]:
        """A matrix with a column for each variable, if what the user returned has that many."""
        matrix, size = as_array(given), self.start.size
        if matrix.dtype.kind not in "fiu":
            raise TypeError(f"the Jacobian must hold real numbers, not {reprlib.repr(given)}")
        is_plain = matrix.ndim == 2 and 1 not in (rows, size)
        fits = matrix.size == rows * size and not is_plain
        return np.asarray(matrix.reshape(rows, size) if fits else matrix, float)

    def shaped(self, x: Vector) -> Any:
        """A view of a flat vector, as the user knows it."""
        return x if self.is_flat else x.view(self.dtype).reshape(self.shape)

    def gradient(self, given: Any) -> Vector:
        """A flat copy of a gradient that the user returned."""
        try:
            g = as_array(given.toarray() if hasattr(given, "toarray") else given)
        except ValueError:
            raise ValueError("the gradient must be one array, of the shape of x0") from None
        if g.dtype.kind not in "fiu" + self.dtype.kind:
            raise TypeError(
                f"the gradient must be an array that fits {self.dtype}, not {reprlib.repr(given)}"
            )
        if g.shape != self.shape and _squeezed(g.shape) not in (
            _squeezed(self.shape),
            (int(np.prod(self.shape)),),
        ):
            raise ValueError(f"the gradient has shape {g.shape}, and x0 has shape {self.shape}")
        if g.dtype == self.dtype:
            return self._flatten(g)
        with np.errstate(over="ignore"):
            return self._flatten(g)

    def _flatten(self, array: NDArray[Any]) -> Vector:
        flat = np.array(array, self.dtype, order="C").reshape(-1)
        return flat.view(self.real_dtype) if self.dtype.kind == "c" else flat


class NamedVariables(Variables):
    """A dict of real numbers and arrays, laid end to end."""

    def __init__(self, x0: Mapping[Any, Any], name: str) -> None:
        self._parts = {key: Variables(value, f"{name}[{key!r}]") for key, value in x0.items()}
        if any(part.dtype.kind == "c" for part in self._parts.values()):
            raise TypeError(
                f"in a dict, {name} must be real: name the two parts of a complex number"
            )
        starts = [part.start for part in self._parts.values()]
        super().__init__(np.concatenate(starts) if starts else [], name)
        self.is_flat, ends = False, np.cumsum(list(map(len, starts))).tolist()
        self._places = [
            (key, slice(end - part.start.size, end) if part.shape else end - 1, part.shape)
            for (key, part), end in zip(self._parts.items(), ends, strict=True)
        ]

    @property
    def layout(self) -> Layout:
        return {str(key): part.shape for key, part in self._parts.items()}

    def describe(self) -> str:
        return f"{self.dtype} {self.layout}"

    def box(self, bounds: Any) -> Box | None:
        if bounds is None:
            return None
        if isinstance(bounds, Mapping):
            self._require_known(bounds, "bounds")
            bounds = joined(
                (bounds.get(k), part.shape, self.dtype) for k, part in self._parts.items()
            )
        elif not (
            isinstance(bounds, tuple | list | Bounds) and all(np.ndim(s) == 0 for s in bounds)
        ):
            raise ValueError(
                "with a dict as x0, bounds must be a dict by name, or one pair for all"
            )
        return super().box(bounds)

    def shaped(self, x: Vector) -> Any:
        return {key: x[at].reshape(shape) if shape else x[at] for key, at, shape in self._places}

    def gradient(self, given: Any) -> Vector:
        if not isinstance(given, Mapping):
            return super().gradient(given)
        parts = [part.gradient(each) for part, each in self._matched(given, "the gradient")]
        return np.concatenate(parts, dtype=self.dtype)

    def jacobian(self, given: Any, rows: int) -> NDArray[np.float64]:
        if not isinstance(given, Mapping):
            return super().jacobian(given, rows)
        blocks = [
            np.full((rows, 1), each, float) if np.ndim(each) == 0 else part.jacobian(each, rows)
            for part, each in self._matched(given, "the Jacobian")
        ]
        if shapes := [b.shape for b in blocks if b.ndim != 2 or len(b) != rows]:
            raise ValueError(f"a part of the Jacobian has shape {shapes[0]}, for {rows} residuals")
        return np.hstack(blocks)

    def _matched(self, given: Mapping[Any, Any], what: str) -> list[tuple[Variables, Any]]:
        self._require_known(given, what)
        if missing := [key for key in self._parts if key not in given]:
            raise ValueError(f"{what} lacks {missing[0]!r}")
        return [(part, given[key]) for key, part in self._parts.items()]

    def _require_known(self, given: Mapping[Any, Any], what: str) -> None:
        if strays := [key for key in given if key not in self._parts]:
            raise ValueError(f"{strays[0]!r} is in {what}, but x0 has only {list(self._parts)}")


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
