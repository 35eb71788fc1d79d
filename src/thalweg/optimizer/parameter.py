"""One array of an `Optimizer`, in whatever layout, made fit for the kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.given import as_array
from thalweg.kernels.memory import address
from thalweg.kernels.native.binder import Expected
from thalweg.kernels.native.team import enlist
from thalweg.kernels.rows import RowAdder
from thalweg.optimizer.formula import AVERAGE, STAMPS, STEP
from thalweg.optimizer.group import Group
from thalweg.optimizer.interpreted import InterpretedUpdate
from thalweg.optimizer.sparse import Rows, as_rows, caught_up

ORDER = "memory_order"
"""The axes, outermost first. Blocks of 8-bit state follow them."""
_PRECISIONS = {"f": "float32", "d": "float64", "F": "float32", "D": "float64"}


class Parameter:
    """The kernels see an array as one run of real numbers, in the order of its memory.

    An array that is no such run (it has gaps, runs backwards, or has the other byte order) is
    staged: copied to a buffer before a step, and back after it. So is a gradient whose dtype or
    layout differs from its parameter's. Each buffer is allocated once.
    """

    def __init__(self, array: Any, path: str) -> None:
        self.path, self.name = path, f"params{path}"
        _require_array(array, self.name)
        self.shape, self.dtype = array.shape, np.dtype(array.dtype.char)
        self.precision = _PRECISIONS[array.dtype.char]
        self._reals = 2 if self.dtype.kind == "c" else 1
        self.size = array.size * self._reals
        self._axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        self._unpermute = [self._axes.index(axis) for axis in range(array.ndim)]
        self._in_c_order = array.flags.c_contiguous or self._axes == sorted(self._axes)
        self._gradient_buffer: NDArray[Any] | None = None
        self._adders: dict[str, RowAdder] = {}
        self._seen: tuple[Any, ...] = ()
        self._held: tuple[Any, ...] = ()
        self._touched: Any = ...
        self.stamps: NDArray[np.float64] | None = None
        """For each row, the clock of the average when it was last brought up to date."""

    def join(self, group: Group, row: int) -> None:
        self.group, self.row = group, row
        flats = {name: group.state_of(row, name) for name in group.state}
        self.state = {
            k: v if k in group.block_scales else self._shaped(v) for k, v in flats.items()
        }
        if isinstance(group.update, InterpretedUpdate):
            if self._reals == 2:
                raise ValueError(f"{self.name} is complex, and this method is for real arrays")
            group.update.shapers[row] = self._shaped
            self.state |= {name: slot[row] for name, slot in group.update.slots.items()}

    def follow(self, array: Any) -> bool:
        """Take the array that is now in this place. Returns whether it lies anywhere new."""
        _require_array(array, self.name)
        if array.shape != self.shape or array.dtype.char != self.dtype.char:
            raise ValueError(
                f"{self.name} was {self.dtype} with shape {self.shape}, "
                f"and is now {array.dtype} with shape {array.shape}"
            )
        seen = address(array), array.strides, array.dtype
        if seen == self._seen:
            return False
        self.array: NDArray[Any] = array.view(np.ndarray)
        self._staged = not self._is_one_run(self.array)
        self._x = self._buffer() if self._staged else self.array
        self.group.table.point(".x", self._x, self.row)
        self._seen = seen
        return True

    def expected(self) -> tuple[Expected, Expected]:
        """What the fast path asks of this array and of its gradient."""
        table = self.group.table
        x, g = (address(table.words) + 8 * table.cell(name, self.row) for name in (".x", ".g"))
        return Expected(self._x, x, pinned=True), Expected(self._x.view(self.dtype), g, False)

    def take(self, gradient: Any, is_shared: Any) -> None:
        """Point the table at a gradient, which `is_shared(gradient)` says a step would change."""
        table, name = self.group.table, f"grads{self.path}"
        if gradient is None:
            self._touched = np.empty(0, np.int64)
            table.visit_none(self.row)
            return
        if (rows := as_rows(gradient, self.shape, name)) is not None:
            self._take_rows(rows, name, is_shared)
        else:
            g = self._numbers(gradient, name)
            if g.shape != self.shape:
                raise ValueError(f"{name} must have shape {self.shape}, not {g.shape}")
            if not self._is_one_run(g) or is_shared(g):
                if self._gradient_buffer is None:
                    self._gradient_buffer = self._buffer()
                with np.errstate(over="ignore"):
                    self._gradient_buffer[...] = g
                g = self._gradient_buffer
            self._held = (g,)
            table.point(".g", g, self.row)
        if self._staged:
            self._x[self._touched] = self.array[self._touched]

    def before_update(self, clock: float) -> None:
        """Bring the average of the rows about to change up to date."""
        if AVERAGE not in self.state:
            return
        if self.stamps is not None:
            rows, average, x = self._touched, *np.atleast_1d(self.state[AVERAGE], self.array)
            average[rows] = caught_up(average[rows], x[rows], clock - self.stamps[rows])
        if self._touched is ...:
            self.stamps = None
        elif self.stamps is None:
            self.stamps = np.full(self.shape[:1] or 1, clock)

    def after_update(self, clock: float) -> None:
        if self._staged and self._held:
            self.array[self._touched] = self._x[self._touched]
        if self.stamps is not None:
            self.stamps[self._touched] = clock

    def release(self) -> None:
        """Let go of the gradient, and leave the table ready for the fast path."""
        self._held = ()
        if self._touched is not ...:
            self._touched = ...
            self.group.table.visit_all(self.row)

    def largest_gradient(self) -> float:
        """Of the gradient taken; NaN if it holds one."""
        parts = (self._held[0].real, self._held[0].imag) if self._held else ()
        return float(np.max([0, *(np.abs(part).max(initial=0) for part in parts)]))

    def average(self, clock: float) -> NDArray[Any]:
        if self.stamps is None:
            return self.state[AVERAGE].copy()
        average, x = np.atleast_1d(self.state[AVERAGE], self.array)
        return caught_up(average, x, clock - self.stamps).reshape(self.shape)

    def saved(self) -> dict[str, Any]:
        """Live views of all that this array's next steps depend on."""
        scalars = dict(zip(self.group.scalar_names, self._scalars().tolist(), strict=True))
        stamps = {} if self.stamps is None else {STAMPS: self.stamps}
        order = {ORDER: np.array(self._axes)} if self.group.block_scales else {}
        return {**scalars, STEP: int(scalars[STEP]), **self.state, **stamps, **order}

    def restore(self, saved: dict[str, Any]) -> None:
        self._scalars()[:] = [saved[name] for name in self.group.scalar_names]
        for name, array in self.state.items():
            array[...] = saved[name]
        self.stamps = np.array(saved[STAMPS], float) if STAMPS in saved else None

    def _scalars(self) -> NDArray[np.float64]:
        return self.group.update.carried[self.row]  # type: ignore[no-any-return]

    def _take_rows(self, rows: Rows, name: str, is_shared: Any) -> None:
        if not self.group.takes_rows:
            raise ValueError(f"{name} is sparse, and 8-bit state or whole arrays need a dense one")
        touched, values = self._summed(rows.indices, self._numbers(rows.values, name), name)
        if values.dtype != self.dtype or (len(touched) == rows.indices.size and is_shared(values)):
            with np.errstate(over="ignore"):
                values = values.astype(self.dtype)
        indices, width = touched, math.prod(self.shape[1:]) * self._reals
        if not self._in_c_order:  # a row is scattered, so each element is a row of its own
            steps = [stride // self.dtype.itemsize for stride in self._x.strides]
            indices = indices * steps[0]
            for length, step in zip(self.shape[1:], steps[1:], strict=True):
                indices = np.add.outer(indices, np.arange(length) * step)
            indices, width = indices.ravel(), self._reals
        self._held, self._touched = (values, indices), touched
        self.group.table.point(".g", values, self.row)
        self.group.table.visit_rows(self.row, indices, width)

    def _summed(
        self, indices: NDArray[Any], values: NDArray[Any], name: str
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """In the gradient's own precision, or else in double."""
        kind = values.dtype.char
        kind = kind if kind in "fFD" else "D" if kind == "G" else "d"
        if (add := self._adders.get(kind)) is None:
            length, width = self.shape[0], math.prod(self.shape[1:])
            add = self._adders[kind] = RowAdder(name, length, width, kind, enlist, wraps=True)
        if indices.dtype.kind == "u" and indices.max(initial=0) >= self.shape[0]:
            raise add.outside(indices.max())  # as int64 it might count from the end
        return add(_as_one_run(indices, np.int64), _as_one_run(values, kind))

    def _numbers(self, gradient: Any, name: str) -> NDArray[Any]:
        g = as_array(gradient)
        if g.dtype.kind not in "fiu" + self.dtype.kind:
            raise TypeError(f"{name} must hold numbers that fit {self.dtype}, not {g.dtype}")
        return g

    def _is_one_run(self, array: NDArray[Any]) -> bool:
        flags = array.transpose(self._axes).flags
        return flags.c_contiguous and flags.aligned and array.dtype == self.dtype

    def _buffer(self) -> NDArray[Any]:
        return self._shaped(np.empty(self.size, self.precision))

    def _shaped(self, flat: NDArray[Any]) -> NDArray[Any]:
        if self._reals == 2:
            if flat.dtype.kind != "f":
                raise ValueError(f"{self.name} is complex, so its state cannot be bfloat16 or int8")
            flat = flat.view(np.result_type(flat, np.complex64))
        return flat.reshape([self.shape[axis] for axis in self._axes]).transpose(self._unpermute)


def _as_one_run(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def _require_array(array: Any, name: str) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"{name} must be a NumPy array, since steps change it in place, not "
            f"{type(array).__name__}; np.array(values, dtype=float) makes one"
        )
    if array.dtype.char not in _PRECISIONS:
        raise TypeError(
            f"{name} must be float32, float64, complex64 or complex128, not {array.dtype}"
        )
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only, and steps change it in place")
