"""`Optimizer`: a first-order method, stepped from the user's own loop."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg.kernels.native.binder import Binder, binder, can_bind
from thalweg.kernels.records import QueuedJob
from thalweg.optimizer.engine import Engine
from thalweg.optimizer.formula import AVERAGE, Formula, has_phases
from thalweg.optimizer.group import Group
from thalweg.optimizer.interpreted import InterpretedUpdate
from thalweg.optimizer.nonfinite import Skips, describe
from thalweg.optimizer.overlap import Footprint
from thalweg.optimizer.parameter import Parameter
from thalweg.optimizer.saved import checked_state, require_like
from thalweg.optimizer.sparse import log_kept
from thalweg.optimizer.tree import Tree
from thalweg.rules import RULES, Rule
from thalweg.schedules import Hyper
from thalweg.settings import by_name
from thalweg.snapshot import on_host
from thalweg.storage import file, lock
from thalweg.storage.schedule_values import ScheduleValues

_SECONDS_FOR_ANOTHER_SAVE = 60


class Optimizer:
    """Changes `params` in place, one step for each gradient that it is given.

    `params` is a NumPy array, or a list, tuple or dict of them, which may be nested. The arrays
    may be real or complex, single or double precision, in any layout. An item of a list or dict may
    be replaced between steps by an array of the same shape and dtype.

    `method` is a rule such as `Adam(1e-3)`, or the name of one.
    """

    def __init__(self, params: Any, method: Rule | str) -> None:
        rule = by_name(method, RULES)
        if not isinstance(rule, Rule):
            raise TypeError(
                f"Optimizer takes a first-order method such as Adam(1e-3), not {method!r}"
            )
        self._params, self._tree = params, Tree(params)
        arrays = self._tree.leaves(params, "params")
        if not arrays:
            raise ValueError("params holds no arrays")
        self._parameters = list(map(Parameter, arrays, self._tree.paths))
        self._engine = engine = Engine(rule)
        kinds: dict[Any, tuple[Rule, list[Parameter]]] = {}
        for p in sorted(self._parameters, key=lambda p: p.precision):
            own = rule.suited_to(p.shape, p.name)
            kind = p.precision, id(own), has_phases(own) and p.shape
            kinds.setdefault(kind, (own, []))[1].append(p)
        engine.groups += (_group(engine, *each) for each in kinds.values())
        self._binder: Binder | None = None
        self._queue: list[QueuedJob] = []
        self._footprint: Footprint | None = None
        self._follow_params()
        self._averages = rule.average is not None
        if self._averages:
            for parameter in self._parameters:
                parameter.state[AVERAGE][...] = parameter.array
        self._leaves = self._tree.quick_leaves()
        self._skips, self._schedules = Skips(rule.nonfinite), ScheduleValues([(rule, None)])
        self._clock = 0.0  # the sum of `log_kept` over the steps since all averages were current
        self._lagging = False
        self._lock = threading.Lock()

    @property
    def params(self) -> Any:
        """The parameters, as they were given."""
        return self._params

    @property
    def method(self) -> Rule:
        return self._engine.rule

    @property
    def steps(self) -> int:
        """The steps taken. Schedules are evaluated at this number."""
        return self._engine.steps

    @property
    def skipped(self) -> int:
        """The steps that were skipped for a non-finite gradient."""
        return self._skips.total

    @property
    def lr(self) -> float:
        """The rate of the next step. Assign a number or a schedule to replace the method's."""
        return self._engine.coefficients.rate_at(self.steps)

    @lr.setter
    def lr(self, rate: Hyper) -> None:
        self._engine.coefficients.replace_rate(rate)

    @property
    def averaged(self) -> Any:
        """A copy of the average of the iterates, arranged as `params` is."""
        if not self._averages:
            raise AttributeError('no average is kept: give the method average=0.999 or "mean"')
        with self._lock:
            return self._tree.build(p.average(self._clock) for p in self._parameters)

    def step(self, grads: Any) -> bool:
        """Take a step. Returns False if it was skipped for a non-finite gradient.

        `grads` is arranged as `params` is. Each gradient is an array; or `(indices, rows)` or a
        SciPy sparse array, to update only those rows; or None, to leave that parameter alone.
        """
        with self._lock:
            engine, bind = self._engine, self._binder
            arrays = self._leaves(self._params) + self._leaves(grads)
            if bind and self._queue:
                if engine.coefficients.scheduled:
                    engine.coefficients.evaluate_at(engine.steps)
                engine.steps += 1  # first, since Ctrl-C is heard as the kernel returns
                if bind(arrays):
                    self._skips.in_a_row = 0
                    return True
                engine.steps -= 1
            elif bind and not self._lagging and bind(arrays):
                if engine.needs_measure:
                    engine.measure()
                if engine.admit():
                    engine.update()
                    self._skips.in_a_row = 0
                    return True
            try:
                return self._step_with_care(grads)
            finally:
                for parameter in self._parameters:
                    parameter.release()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that later steps depend on, but for the parameters and the method."""
        with self._lock:
            return on_host(self._state(), np.copy)  # type: ignore[no-any-return]

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Copy a state in. Arrays are matched by name; if anything misfits, nothing changes."""
        with self._lock:
            self._restore(saved)

    def save(self, path: file.FilePath, **user: Any) -> None:
        """Write the parameters, the state and any values of your own to a checkpoint.

        Of files that exist, only an empty one or another optimizer's checkpoint is replaced.
        """
        path, made_for = file.checked_path("path", path), self._made_for()
        file.require_replaceable(path, made_for["function"])
        with self._lock, lock.writing(path, _SECONDS_FOR_ANOTHER_SAVE):
            self._follow_params()
            params = {p.name: p.array for p in self._parameters}
            content = {"params": params, "optimizer": self._state(), "user": user}
            schedules = self._schedules.up_to(self.steps)
            file.write(path, {"made_for": made_for, "schedules": schedules, **content})

    def load(self, path: file.FilePath) -> dict[str, Any]:
        """Set the parameters, in place, and the state from a checkpoint of the same method.

        Returns the values that `save` was given. If anything misfits, nothing changes.
        """
        saved = file.read_checkpoint(path)
        with self._lock:
            self._follow_params()
            file.require_same(path, saved, self._made_for())
            with file.blaming(path):
                self._schedules.require_same(path, saved, saved["optimizer"]["steps"])
                params, user = saved["params"], dict(saved["user"])
                require_like(params, {p.name: p.array for p in self._parameters}, "it")
                self._restore(saved["optimizer"])
            for parameter in self._parameters:
                parameter.array[...] = params[parameter.name]
        return user

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must build its own tables, which hold addresses.
        return type(self), (self._params, self.method), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        values = sum(p.array.size for p in self._parameters)
        return f"<Optimizer {self.method!r} over {values:,} values, at step {self.steps:,}>"

    def _step_with_care(self, grads: Any) -> bool:
        """Any step, at a few microseconds for each array. This is where errors are explained."""
        engine, parameters = self._engine, self._parameters
        footprint = self._follow_params()
        for parameter, gradient in zip(parameters, self._tree.leaves(grads, "grads"), strict=True):
            parameter.take(gradient, footprint.meets)
        if engine.needs_measure:
            engine.measure()
        if not engine.admit():
            self._skips.refuse(self._describe_refusal(), stacklevel=3)
            return False
        for parameter in parameters:
            parameter.before_update(self._clock)
        engine.update()
        self._skips.in_a_row = 0
        self._lagging = any(p.stamps is not None for p in parameters)
        self._clock = (
            self._clock + log_kept(engine.coefficients[".share"]) if self._lagging else 0.0
        )
        for parameter in parameters:
            parameter.after_update(self._clock)
        return True

    def _follow_params(self) -> Footprint:
        arrays, parameters = self._tree.leaves(self._params, "params"), self._parameters
        # The binder stays away until the new places have passed every check.
        bind, footprint = self._binder, self._footprint
        self._binder = self._footprint = None
        moved = [parameter.follow(a) for parameter, a in zip(parameters, arrays, strict=True)]
        if footprint is None or any(moved):
            bind, footprint = None, Footprint({p.name: p.array for p in parameters})
        if bind is None and can_bind():
            xs, gradients = zip(*(p.expected() for p in parameters), strict=True)
            self._queue = self._engine.as_queue()
            bind = binder(xs + gradients, footprint.spans, self._queue)
        self._binder, self._footprint = bind, footprint
        return footprint

    def _describe_refusal(self) -> str:
        sizes = [p.largest_gradient() for p in self._parameters]
        worst = int(np.argmax(np.divide(sizes, [p.group.limit for p in self._parameters])))
        return describe(f"at step {self.steps}, grads{self._parameters[worst].path}", sizes[worst])

    def _made_for(self) -> dict[str, str]:
        shapes = sorted(f"{p.name} {p.dtype} {p.shape}" for p in self._parameters)
        method = file.described(self.method)
        return {"function": "Optimizer.save", "method": method, "shape": ", ".join(shapes)}

    def _state(self) -> dict[str, Any]:
        return {
            "method": type(self.method).__name__,
            "steps": self.steps,
            "lr": self._engine.coefficients.replaced_rate,
            "skipped": self._skips.total,
            "skipped_in_a_row": self._skips.in_a_row,
            "average_total": self._engine.average_total,
            "average_clock": self._clock,
            "state": {p.name: p.saved() for p in self._parameters},
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        numbers = checked_state(saved, self.method, self._parameters)
        engine, skips = self._engine, self._skips
        engine.coefficients.replace_rate(saved["lr"])
        engine.steps, skips.total, skips.in_a_row, engine.average_total, self._clock = numbers
        for parameter in self._parameters:
            parameter.restore(saved["state"][parameter.name])
        self._lagging = any(p.stamps is not None for p in self._parameters)


def _group(engine: Engine, rule: Rule, members: list[Parameter]) -> Group:
    first, coefficients = members[0], engine.coefficients
    formula = Formula(rule, coefficients.names, first.precision)
    group = Group(formula, coefficients, [p.size for p in members])
    if isinstance(group.update, InterpretedUpdate):
        for name, shape in rule.slots(first.shape).items():
            group.update.slots[name] = np.zeros((len(members), *shape), first.precision)
    for row, parameter in enumerate(members):
        parameter.join(group, row)
    return group
