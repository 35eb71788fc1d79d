"""Any rule as a `torch.optim.Optimizer`."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from thalweg.backends.torch import tensors
from thalweg.backends.torch.groups import (
    AVERAGE_TOTAL,
    PATHS,
    SCHEDULES,
    STEPS,
    GroupSettings,
    ParamGroup,
    migrated,
    name_of,
    settings_of,
)
from thalweg.backends.torch.ranks import device_of
from thalweg.backends.torch.steps.host_plan import HostPlan
from thalweg.backends.torch.steps.lane import Conventions, require_shape
from thalweg.backends.torch.steps.plan import Plan, require_steppable
from thalweg.backends.torch.steps.transfers import is_capturing
from thalweg.optimizer.formula import AVERAGE, STEP, has_phases
from thalweg.optimizer.nonfinite import Skips
from thalweg.rules import RULES, Rule, Scalar
from thalweg.settings import COUNT, by_name
from thalweg.torch import ranks, saved
from thalweg.torch.ranks import Borrowed
from thalweg.torch.stepping import hooked
from thalweg.torch.tuning import Schedules


class RuleOptimizer(Optimizer):
    """Steps `params` by `rule`, which may be a user's own.

    The rule's settings become the defaults of the parameter groups, and `options` override them.
    Any hyperparameter takes a schedule. Every optimizer here has these options:

    max_grad_norm
        Scale the gradient down to this norm, taken over all the groups that set one.
    average
        Keep an average of the iterates, for `averaged()`: "mean", or a decay.
    state_dtype
        By default that of the parameter, and at least float32. `torch.bfloat16` halves it, and
        `torch.int8` quarters it.
    nonfinite
        For a gradient that is not finite: "skip" the step with a warning, "raise", or "allow" it.
    process_group
        The ranks that hold the rest of the model, which must agree on the norm and on skipping.
        DTensors and `ZeroRedundancyOptimizer` need none.
    maximize, foreach, fused, capturable, differentiable
        As in torch. On the CPU, the compiled kernel is used unless `foreach=True` comes with
        `fused=False`. On a GPU, `fused=True` or `capturable=True` selects the Triton kernel.
    """

    # A subclass also descends from its namesake in torch, for `isinstance` alone. So methods here
    # call those of `Optimizer`, and never `super()`.
    _plan: Plan[Any] | None = None
    _graphed: tuple[Plan[Any], ...] = ()
    _lock: threading.Lock
    _is_showing_average: bool
    _may_be_wrapped = False
    _state_names: ClassVar[Mapping[str, str]] = {}
    _never_loaded: ClassVar[tuple[str, ...]] = (*PATHS, SCHEDULES)

    def __init__(
        self, params: ParamsT, rule: Rule | str, *, process_group: Any = None, **options: Any
    ) -> None:
        self._rule = by_name(rule, RULES)
        if not isinstance(self._rule, Rule):
            raise TypeError(f"rule must be a first-order method such as Adam(1e-3), not {rule!r}")
        defaults = settings_of(self._rule) | {"maximize": False, **PATHS}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        self._schedules, self._skips = Schedules(), Skips("skip")
        self._partition = Borrowed(process_group)
        self._may_be_wrapped = process_group is None and ranks.watch(self)
        self._forget()
        Optimizer.__init__(self, params, defaults | options)

    @property
    def skipped(self) -> int:
        """The steps that were skipped for a non-finite gradient. This waits for a GPU."""
        if self._plan is not None:
            self._plan.catch_up(self._skips)
        return self._skips.total

    def add_param_group(self, param_group: ParamGroup) -> None:
        Optimizer.add_param_group(self, param_group)
        group = self.param_groups.pop()
        group.setdefault(STEPS, self.param_groups[0].get(STEPS, 0) if self.param_groups else 0)
        group.pop(SCHEDULES, None)
        self._settings_of(group, is_new=True)
        for param in group["params"]:
            if param.requires_grad or param.layout != torch.strided:
                require_steppable(param)
        self.param_groups.append(group)

    @hooked
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a step, after calling `closure` if there is one. Returns what that returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock:
            if self._is_showing_average:
                raise RuntimeError("step() was called inside averaged()")
            if self._may_be_wrapped:
                self._may_be_wrapped = False
                if (peers := ranks.group_of(self)) is not None:
                    self._partition, self._plan = Borrowed(peers), None
            plan = self._plan
            try:
                if plan is None or not plan.take(self.param_groups, self.state):
                    plan = self._replan()
                scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
                if not plan.step(self._skips, scaling):
                    return loss
            except FloatingPointError:
                for name in ("grad_scale", "found_inf"):  # as `GradScaler` would have, on return
                    vars(self).pop(name, None)
                raise
            finally:
                if plan is not None:
                    plan.release()
            for group in self.param_groups:
                group[STEPS] += 1
                if SCHEDULES in group:
                    self._schedules.write(group)
        return loss

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this context the parameters hold their averages. Afterwards they are as before."""
        groups = [group for group in self.param_groups if group["average"] is not None]
        if not groups:
            raise RuntimeError('no average is kept: give the optimizer average=0.999 or "mean"')
        params = [
            p for group in groups for p in group["params"] if AVERAGE in self.state.get(p, ())
        ]
        iterates = [param.detach().clone() for param in params]
        before, self._is_showing_average = self._is_showing_average, True
        try:
            _assign(params, [self.state[param][AVERAGE] for param in params])
            yield
        finally:
            _assign(params, iterates)
            self._is_showing_average = before

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a state of this class or of its namesake in torch. A misfit changes nothing."""
        saved.load(self, state_dict, self._check_saved)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_rule", "_schedules", "_skips", "_partition")
        return Optimizer.__getstate__(self) | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        for group in self.param_groups:
            migrated(group)
        self._forget()

    def _conventions(self, rule: Rule) -> Conventions:
        return Conventions(self._state_names, visits_rows=False)

    def _forget(self) -> None:
        self._retire()
        self._lock, self._is_showing_average = threading.Lock(), False

    def _retire(self) -> None:
        """A CUDA graph may be replayed at any time, and relies on the buffers of its plan."""
        old, self._plan = self._plan, None
        if old is not None and old.is_in_a_graph:
            self._graphed += (old,)

    def _settings_of(self, group: ParamGroup, is_new: bool = False) -> GroupSettings:
        group.setdefault(STEPS, 0)
        group.setdefault(AVERAGE_TOTAL, 0.0)
        self._schedules.adopt(group, settings_of(self._rule))
        return GroupSettings(self._rule, group, is_new)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` then sets `grad_scale` and `found_inf` for a step, and does not wait."""
        return self._takes_gpu_kernel()

    def _takes_gpu_kernel(self) -> bool:
        groups = self.param_groups
        is_asked = all((g["fused"] or g["capturable"]) and not g["differentiable"] for g in groups)
        is_asked = is_asked and tensors.has_triton() and not has_phases(self._rule)
        params = [param for group in groups for param in group["params"]] if is_asked else []
        if not params:  # as on one rank of many, which must still do as the others do
            return is_asked and device_of([], self._partition.spread).type == "cuda"
        return all(map(tensors.is_on_gpu, params))

    def _replan(self, eager: bool = False) -> Plan[Any]:
        groups, spread = self.param_groups, self._partition.spread
        if is_capturing(device_of([p for group in groups for p in group["params"]], spread)):
            raise RuntimeError(
                "a step can be captured in a CUDA graph only after one with the same parameters, "
                "gradients and settings, which makes the state and compiles the kernels"
            )
        old = self._plan
        self._retire()
        if old is not None:
            old.release()
            old.catch_up(self._skips)
        kind: type[Plan[Any]] = HostPlan
        if self._takes_gpu_kernel():
            from thalweg.backends.torch.steps.device_plan import DevicePlan

            kind = DevicePlan
        plan = kind(
            list(map(self._settings_of, groups)), self.state, self._conventions, spread, eager
        )
        if not plan.take(groups, self.state):
            raise TypeError("a gradient is a kind of tensor that the GPU kernel cannot read")
        self._plan = plan
        return plan

    def _check_saved(self, group: ParamGroup, old: ParamGroup, state: saved.Entries) -> ParamGroup:
        old = migrated(dict(old))
        new = group | {key: value for key, value in old.items() if key not in self._never_loaded}
        if STEPS not in old:  # from torch, which counts steps for each parameter alone
            new[STEPS] = int(
                max((float(entry.get(STEP, 0)) for entry in state.values()), default=0)
            )
            new[AVERAGE_TOTAL] = 0.0
        new[STEPS] = COUNT("the saved count of steps", new[STEPS])
        if SCHEDULES in new:
            self._schedules.write(new)
        whole = self._settings_of(new).rule
        for param, entry in state.items():
            rule = whole.suited_to(shape := tuple(param.shape), name := name_of(group, param))
            starts = rule.initial_state()
            arrays = {
                self._state_names.get(n, n) for n, v in starts.items() if type(v) is not Scalar
            }
            known = {*self._state_names.values(), *starts, *rule.slots(shape), STEP, AVERAGE}
            if (missing := arrays - entry.keys()) and (foreign := entry.keys() - known):
                raise ValueError(
                    f"the saved state of {name} has {min(foreign)} and lacks {min(missing)}, "
                    f"so {type(self).__name__} did not save it"
                )
            for key in (arrays | {AVERAGE}) & entry.keys():
                if entry[key] is not None:
                    require_shape(entry[key], param, f"the saved {key} of {name}")
        return new


@torch.no_grad()
def _assign(params: list[Tensor], values: list[Tensor]) -> None:
    for param, value in zip(params, values, strict=True):
        param.copy_(value)
