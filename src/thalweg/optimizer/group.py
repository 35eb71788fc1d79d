"""Arrays of one precision: their state, and the two passes of a step over them."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels.memory import aligned_zeros
from thalweg.kernels.sweep import Sweep, Table
from thalweg.kernels.trace import Column, Program, Tracer
from thalweg.ops import Real
from thalweg.optimizer.dials import Dials
from thalweg.rules.base import Rule, Scalar
from thalweg.rules.options import toward

AVERAGE, STAMPS, STEP = "average", "average_stamps", "step"
_RESERVED = frozenset({AVERAGE, STAMPS, STEP})


class Group:
    """The first pass reads the gradient, for its largest element and its norm. The second clips
    it, applies the rule and averages the result, in place.

    The owner points the table's ".x" and ".g" columns at the parameters and gradients.
    """

    def __init__(
        self,
        rule: Rule,
        dials: Dials,
        dtype: str,
        sizes: Sequence[int],
        extra_columns: Sequence[str] = (),
    ) -> None:
        self.rule, self.dtype, self._dials = rule, dtype, dials
        initial = dict(rule.initial_state())
        if taken := _RESERVED & initial.keys():
            raise ValueError(f"{type(rule).__name__} cannot name a piece of state {min(taken)!r}")
        scalars = {name: v for name, v in initial.items() if isinstance(v, Scalar)}
        self.scalar_names = (STEP, *scalars)
        self._state_names = tuple(initial)

        state_dtype = rule.state_dtype or dtype
        self.limit = math.sqrt(min(float(np.finfo(kind).max) for kind in (dtype, state_dtype)))
        """The largest gradient whose square is finite."""
        dtypes = {name: state_dtype for name in initial if name not in scalars}
        if rule.average is not None:
            dtypes[AVERAGE] = dtype
        self._starts = [0, *accumulate(sizes)]
        self.state = {name: aligned_zeros(self._starts[-1], kind) for name, kind in dtypes.items()}

        columns = [Column(".x", dtype), Column(".g", dtype, packed=True)]
        columns += [Column(name, kind) for name, kind in dtypes.items()]
        self.table = Table([*columns, *(Column(name, dtype) for name in extra_columns)], sizes)
        for name, flat in self.state.items():
            if initial.get(name):
                flat.fill(initial[name])
            for row in range(len(sizes)):
                self.table.point(name, self.state_of(row, name), row)

        self.measure = self._sweep(self._trace_measure, (), flush=False)
        self.update = self._sweep(self._trace_update, self.scalar_names, flush=True)
        self.update.carried[:] = 0, *scalars.values()
        self.largest_slot = int(rule.max_grad_norm is not None)
        """Where `measure.totals` has the largest element. The sum of squares comes before it."""

    def state_of(self, row: int, name: str) -> NDArray[Any]:
        """One array's part of a piece of state, flat."""
        return self.state[name][self._starts[row] : self._starts[row + 1]]

    def _sweep(
        self, trace: Callable[[Tracer], Program], carried: Sequence[str], flush: bool
    ) -> Sweep:
        tracer = Tracer(self.dtype, self.table.columns, self._dials.names, carried)
        return Sweep(trace(tracer), self.table, self._dials.array, flush)

    def _trace_measure(self, tracer: Tracer, more_peaks: Sequence[Real] = ()) -> Program:
        g, sums = tracer.load(".g"), []
        if self.rule.max_grad_norm is not None:
            scaled = g * tracer.setting(".norm_unit")
            sums.append(scaled * scaled)
        return tracer.program(sums=sums, peaks=[g, *more_peaks])

    def _trace_update(self, tracer: Tracer) -> Program:
        x, stores, carries = self._trace_rule(tracer)
        stores[".x"] = x
        if AVERAGE in self.state:
            stores[AVERAGE] = self._trace_average(tracer, x)
        return tracer.program(stores, carries)

    def _trace_rule(self, tracer: Tracer) -> tuple[Real, dict[str, Real], dict[str, Real]]:
        """The new parameter, the new arrays of state, and the new scalars."""
        rule, name = self.rule, type(self.rule).__name__
        x, g, t = tracer.load(".x"), tracer.load(".g"), tracer.carried(STEP) + 1
        if rule.max_grad_norm is not None:
            g = g * tracer.setting(".clip")
        s = SimpleNamespace()
        for key in self._state_names:
            setattr(s, key, tracer.load(key) if key in self.state else tracer.carried(key))
        delta = rule.update(x, g, s, rule.named(t, tracer.setting))
        if not tracer.depends(delta, tracer.setting("lr")):
            raise TypeError(f"{name}.update must return the change to x, with h.lr as its rate")
        if unknown := vars(s).keys() - set(self._state_names):
            raise TypeError(f"{name}.update sets s.{min(unknown)}, which initial_state lacks")
        stores = {key: value for key, value in vars(s).items() if key in self.state}
        return x + delta, stores, {**vars(s), STEP: t}

    def _trace_average(self, tracer: Tracer, x: Real) -> Real:
        return toward(tracer.load(AVERAGE), x, tracer.setting(".share"))
