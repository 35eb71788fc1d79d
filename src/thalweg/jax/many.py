"""Many problems at once, from a function that is written for one and differentiated by JAX."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from thalweg.backends.jax.loss import Parted, is_array
from thalweg.backends.jax.residuals import flat_residuals
from thalweg.many.batch import Batch
from thalweg.many.calls import fitting, minimizing, run_all
from thalweg.many.functions import Function, Owners, flat_rows
from thalweg.many.results import Results
from thalweg.many.task import Task
from thalweg.quasi_newton import LBFGS


def minimize_many(
    loss: Callable[..., Any],
    x0: Any,
    method: Any = LBFGS(),  # noqa: B008 (methods are immutable)
    data: Any = (),
    args: Any = (),
    *,
    bounds: Any = None,
    progress: bool | None = None,
    checkpoint: Any = None,
    **options: Any,
) -> Results:
    """As `thalweg.minimize_many`, but `loss(x, *rows, *args)` is for one problem."""
    return _run(loss, args, minimizing(method, **options), x0, data, bounds, progress, checkpoint)


def least_squares_many(
    residuals: Callable[..., Any],
    x0: Any,
    data: Any = (),
    args: Any = (),
    *,
    bounds: Any = None,
    progress: bool | None = None,
    checkpoint: Any = None,
    **options: Any,
) -> Results:
    """As `thalweg.least_squares_many`, but `residuals(x, *rows, *args)` is for one problem."""
    return _run(residuals, args, fitting(**options), x0, data, bounds, progress, checkpoint)


class MappedFunction(Function):
    """Points go in groups of two sizes, so the function is compiled twice at most."""

    may_mix_rows = False
    entries_a_round = 1 << 16
    _GROUP_ENTRIES = 1 << 15

    def __init__(self, fun: Any, is_fit: bool, args: Any, batch: Batch) -> None:
        super().__init__(fun, self._derivatives if is_fit else True, args, batch)
        self._shared = Parted(self.args, is_array)
        self._inputs = jax.device_put(self._shared.chosen)
        first = self._flat if is_fit else self._with_gradient
        mapped = (jax.vmap(each, (0, 0, None)) for each in (first, jax.jacfwd(self._flat)))
        self._compiled_values, self._compiled_derivatives = map(jax.jit, mapped)
        entries = max((array.size // max(len(array), 1) for array in batch.data), default=0)
        large = max(self._GROUP_ENTRIES // max(entries, 32), 64)
        self._large, self._small = large, min(large // 8, batch.count)

    def _values(self, points: Any, owners: Owners) -> NDArray[Any]:
        return self._in_groups(self._compiled_values, points, owners)

    def _derivatives(self, points: Any, owners: Owners) -> NDArray[Any]:
        return self._in_groups(self._compiled_derivatives, points, owners)

    def _in_groups(self, compiled: Any, points: Any, owners: Owners) -> NDArray[Any]:
        count, parts, first = len(points), [], 0
        while first < count:
            size = self._large if count - first > self._large // 2 else self._small
            own = np.minimum(np.arange(first, first := first + size), count - 1)
            rows = [np.asarray(array).take(owners[own], 0) for array in self.rows]
            parts.append(compiled(points[own], rows, self._inputs))
        return flat_rows(
            (np.concatenate(parts) if parts[1:] else np.asarray(parts[0]))[:count], count
        )

    def _flat(self, x: Array, rows: list[Array], inputs: list[Array]) -> Array:
        return flat_residuals(self.fun(self.batch.shaped(x), *rows, *self._shared.whole(inputs)))

    def _with_gradient(self, x: Array, rows: list[Array], inputs: list[Array]) -> Array:
        values, back = jax.vjp(lambda x: self._flat(x, rows, inputs), x)
        return jnp.concatenate([values, back(jnp.ones_like(values))[0]])


def _run(fun: Any, args: Any, task: Task, x0: Any, data: Any, bounds: Any, *rest: Any) -> Results:
    def start(given: Any) -> Any:
        array = given if hasattr(given, "dtype") else np.asarray(given)
        kind = array.dtype if array.dtype.kind in "fc" else float
        return array.astype(jax.dtypes.canonicalize_dtype(kind))

    x0 = {name: start(each) for name, each in x0.items()} if isinstance(x0, Mapping) else start(x0)
    make = functools.partial(MappedFunction, fun, task.fit is not None, args)
    return run_all(make, task, x0, data, bounds, *rest)
