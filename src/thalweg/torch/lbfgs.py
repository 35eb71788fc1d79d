"""L-BFGS-B behind torch's closure interface."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from thalweg import quasi_newton
from thalweg.backends.torch.closure import Closure
from thalweg.backends.torch.flat import FlatParameters, checked_bounds
from thalweg.backends.torch.groups import ParamGroup, plain
from thalweg.backends.torch.projection import Projection
from thalweg.box import make_box
from thalweg.drivers.follower import Follower
from thalweg.drivers.stages import begin_search
from thalweg.problem.objective import Objective
from thalweg.problem.variables import Variables
from thalweg.quasi_newton.methods import MAX_MEMORY
from thalweg.record import migration
from thalweg.settings import COUNT, FINITE, NON_NEGATIVE, POSITIVE_COUNT, SWITCH, Check, one_of
from thalweg.snapshot import Snapshot, on_host
from thalweg.solver.base import Point, Solver
from thalweg.solver.endings import Ending, Reason, Remark, Status
from thalweg.solver.landscape import is_usable
from thalweg.solver.quasi_newton import QuasiNewton
from thalweg.solver.stationarity import Stationarity
from thalweg.storage.file import VERSION
from thalweg.torch import saved
from thalweg.torch.ranks import Borrowed
from thalweg.torch.stepping import hooked

_SHARED: dict[str, Check] = {
    "max_iter": COUNT,
    "max_eval": POSITIVE_COUNT.or_none,
    "tolerance_grad": NON_NEGATIVE.or_none,
    "tolerance_change": NON_NEGATIVE.or_none,
    "history_size": POSITIVE_COUNT,
    "maximize": SWITCH,
    "line_search_fn": one_of(None, "strong_wolfe"),
}
_MODEL = "model"
_FLAT = 1e-7
"""The gradient at which torch's own LBFGS stops counting iterations."""


class LBFGS(torch.optim.LBFGS):
    """Each `step` evaluates the closure afresh, and then takes up to `max_iter` iterations.

    A line search always sizes the steps. Unless `line_search_fn` asks for one, an `lr` below 1
    limits them. `max_eval` is 1.25 `max_iter` by default, as in torch. With no `tolerance_grad`,
    the test of convergence does not depend on the scale of the loss. A step ends
    early once an iteration changes the loss by less than `tolerance_change`, if that is set.

    `bounds` is `(lower, upper)`, each None, a number or a tensor, and is all that groups may differ
    in. `process_group` has ranks whose losses and gradients are to be averaged; DDP and DTensors
    need none.
    """

    reason: Reason | None
    """Why the last step ended. It is "max_steps" if `max_iter` ended it."""
    message: str
    _search: _Search | None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
        bounds: Any = None,
        process_group: Any = None,
    ) -> None:
        shared = max_iter, max_eval, tolerance_grad, tolerance_change, history_size, maximize
        settings = dict(zip(_SHARED, (*shared, line_search_fn), strict=True))
        self._ranks = Borrowed(process_group)
        self._forget()
        Optimizer.__init__(self, params, {"lr": lr, "bounds": bounds, **settings})

    @property
    def success(self) -> bool:
        """Whether the last step ended at a minimum."""
        return self.reason is not None and self.reason.is_success(self._setting("tolerance_grad"))

    def reset(self) -> None:
        """Drop the history, as after a change of the loss that the old curvature would mislead."""
        self._counts().pop(_MODEL, None)
        self._forget()

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        NON_NEGATIVE("LBFGS's lr", plain("lr", group["lr"]))
        for name, check in _SHARED.items():
            group[name] = check(f"LBFGS's {name}", group[name])
            if self.param_groups and group[name] != self.param_groups[0][name]:
                raise ValueError(f"LBFGS searches over all groups at once, so they share {name}")
        group["bounds"] = checked_bounds(group["bounds"], group["params"])
        self.param_groups.append(group)
        if self.state:
            self.reset()

    @hooked
    @torch.enable_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Returns the closure's first result. If it raises, the last accepted point is back."""
        if not callable(closure):
            raise TypeError("LBFGS needs a closure that computes the loss and calls backward")
        if not self._params():
            return closure()
        if self._search is None or self._search.made_for != self._circumstances():
            self._search = _Search(self)
        search, counts = self._search, self._counts()
        self.reason, self.message = None, ""
        counts.setdefault("n_iter", 0)
        search.begin(closure)
        try:
            is_finite = search.locate(counts.get(_MODEL))
            loss = search.problem.loss
            if is_finite:
                counts.pop(_MODEL, None)
                ending = search.iterate(*self._limits())
                self.reason, self.message = ending.reason, ending.message
            else:
                self.reason = Reason.NON_FINITE
                self.message = "The loss or its gradient is not finite, so no step was taken."
        finally:
            counts["func_evals"] = counts.get("func_evals", 0) + search.end()
        return loss

    def state_dict(self) -> dict[str, Any]:
        state, self.state = self.state, self._whole_state()
        try:
            return super().state_dict()
        finally:
            self.state = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a state of this class. From torch's, it takes all but the history."""
        saved.load(self, state_dict, self._check_saved)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"state": self._whole_state(), "_ranks": self._ranks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("maximize", False)
        self._forget()

    def _forget(self) -> None:
        self._search = None
        self.reason, self.message = None, ""

    def _setting(self, name: str) -> Any:
        return _SHARED[name](f"LBFGS's {name}", self.param_groups[0][name])

    def _limits(self) -> tuple[int, int, float, float]:
        """The most iterations and evaluations, the least change, and the longest step."""
        max_iter, rate = self._setting("max_iter"), plain("lr", self.param_groups[0]["lr"])
        is_limited = FINITE("LBFGS's lr", rate) < 1 and self._setting("line_search_fn") is None
        max_eval = self._setting("max_eval") or max_iter * 5 // 4
        least_change = self._setting("tolerance_change") or 0
        return max_iter * (rate > 0), max_eval, least_change, rate if is_limited else math.inf

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _counts(self) -> dict[str, Any]:
        return self.state[self._params()[0]]  # type: ignore[no-any-return]

    def _circumstances(self) -> list[Any]:
        """All that the history rests on."""
        return [
            id(self._counts()),  # clearing `state` resets torch's LBFGS
            self._setting("history_size"),
            self._setting("tolerance_grad"),
            self._setting("maximize"),
            *(id(group["bounds"]) for group in self.param_groups),
            *((id(p), p.dtype, p.device, p.shape) for p in self._params()),
        ]

    def _whole_state(self) -> Any:
        state = self.state.copy()
        model: Snapshot | None
        if self._search is not None and self._search.solver is not None:
            model = self._search.solver.model() | {"format": VERSION}
        else:
            model = next((entry.get(_MODEL) for entry in state.values()), None)
        if model is not None:
            state[self._params()[0]] = self._counts() | {_MODEL: on_host(model, torch.from_numpy)}
        return state

    def _check_saved(self, group: ParamGroup, old: ParamGroup, state: saved.Entries) -> ParamGroup:
        if "history_size" not in old:
            raise ValueError("the state was not saved by LBFGS")
        names, old_names = group.get("param_names", []), old.get("param_names", [])
        if names != old_names and sorted(names) == sorted(old_names):
            raise ValueError("LBFGS needs its parameters in the order that they were saved in")
        for param, entry in state.items():
            state[param] = {k: entry[k] for k in ("n_iter", "func_evals", _MODEL) if k in entry}
            if _MODEL in entry:
                state[param][_MODEL] = on_host(entry[_MODEL])  # which no library moves to a device
                size, wanted = (
                    len(entry[_MODEL]["space"]["d"]),
                    FlatParameters(self._params()).sizes(),
                )
                if size not in wanted:
                    raise ValueError(f"the saved history has {size} variables, not {wanted[0]}")
        return group | old


class _Search(Follower):
    """A run that outlives each call of `step`."""

    def __init__(self, optimizer: LBFGS) -> None:
        groups, flat = optimizer.param_groups, FlatParameters(optimizer._params())
        for group in groups:
            group["bounds"] = checked_bounds(group["bounds"], group["params"])
        self.made_for, self._counts = optimizer._circumstances(), optimizer._counts()
        self._kept_alive = [group["bounds"] for group in groups]  # for their ids
        self._method = quasi_newton.LBFGS(min(optimizer._setting("history_size"), MAX_MEMORY))
        self.problem = problem = Closure(flat, optimizer._ranks.spread)
        problem.maximize = optimizer._setting("maximize")
        problem.projection = self._projection = Projection()
        variables = Variables(problem.start(), "params")
        box = make_box(flat.bounds(groups), variables.shape, variables.dtype)
        self._objective = objective = Objective(problem, True, (), variables, box)
        objective.trust(False, problem.tolerable, problem.foresee)
        objective.limits_probes = False
        self._test = Stationarity(objective.landscape, optimizer._setting("tolerance_grad"), None)
        self.solver: QuasiNewton | None = None
        self._is_under_way = self._has_idled = False
        self._rest: tuple[Ending, float, Tensor] | None = None
        """The last step's ending, value and point, if it could go no further."""

    def begin(self, closure: Callable[[], Any]) -> None:
        self.problem.closure = closure
        self._projection.release()
        self._objective.nfev, self._objective.max_evals = 0, math.inf

    def locate(self, model: Snapshot | None) -> bool:
        """Evaluate the closure where the parameters are. False unless all is finite there."""
        objective, at = self._objective, self.solver
        if at is not None and isinstance(at.position, Tensor):
            part = self.problem.flat.point()
            value, g = objective.evaluate(part, part)
            part, g = self._as_left(part, g)
            at.relocate(part, value, g)
        else:
            x = self.problem.start()
            x = box.clip(x) if (box := objective.landscape.box) else x
            value, g = objective.evaluate(x, x)
            if not is_usable((value, g)):
                return False
            x, g = self._as_left(x, g)
            if at is None:
                start = Point(x, value, g)
                at = begin_search(
                    self._method, start, objective.landscape, self._test, self.problem
                )
                if model is not None:
                    migration.restore(at, on_host(model))
            if self.solver or model:
                at.relocate(x, value, g)
            self.solver = at
        self._is_under_way = math.isfinite(at.fun) and math.isfinite(at.grad_norm)
        return self._is_under_way

    def iterate(self, max_iter: int, max_eval: int, least_change: float, longest: float) -> Ending:
        """The first iteration is never cut short. A final ending stands while nothing changes."""
        at, rest, point = self.solver, self._rest, self.problem.flat.point
        assert at is not None
        self._step, self._least_change, self._max_eval = 0, least_change, max_eval
        self._fun, self._change, self._rest = at.fun, math.inf, None
        if rest and rest[1] == at.fun and torch.equal(rest[2], point()):
            ending, self._rest = rest[0], rest
        else:
            at.space.limit_steps(longest)
            ending = self._follow(at, max_iter)
            is_final = ending.reason in (Reason.CONVERGED, Reason.PRECISION, Reason.STALLED)
            if is_final and ending.status is not Status.SMALL_CHANGE:
                self.problem.leave_at(at.position)
                self._rest = ending, at.fun, point()
        # Some loops end when a step adds one iteration, as torch's do that find no way down, and
        # others when it adds none. So the first idle step adds one, and later ones as torch's do.
        if max_iter and not self._step:
            is_first = self._counts["n_iter"] and not self._has_idled
            self._counts["n_iter"] += int(is_first or at.grad_norm > (self._test.gtol or _FLAT))
        self._has_idled = not self._step
        return ending

    def end(self) -> int:
        """Put the parameters at the last accepted point. Returns the calls of the closure."""
        if self._is_under_way and self.solver is not None:
            self.problem.leave_at(self.solver.position)
        self._is_under_way, self.problem.loss = False, None
        del self.problem.closure
        return self._objective.nfev

    def _as_left(self, x: Any, g: Any) -> tuple[Any, Any]:
        """A point that has just been evaluated and accepted, as the closure left it."""
        found = self._projection.moved, self._projection.settle()
        convert = torch.as_tensor if isinstance(x, Tensor) else self.problem.flat.to_host
        x, g = (
            old if new is None else convert(new) for old, new in zip((x, g), found, strict=True)
        )
        return x, g

    def _observe(self, solver: Solver) -> None:
        self._counts["n_iter"] += 1
        self._objective.max_evals = self._max_eval
        assert self.solver is not None
        before = solver.position, self.solver.space.gradient
        x, g = self._as_left(*before)
        if x is not before[0] or g is not before[1]:
            self.solver.relocate(x, solver.fun, g)
        self._fun, self._change = solver.fun, abs(self._fun - solver.fun)

    def _intervene(self, solver: Solver) -> Ending | None:
        if not self._change < self._least_change:
            return None
        finding = self._objective.answer(self._test.examine(solver, None, 0.0, 0))
        figures = {"change": self._least_change, "grad_norm": solver.grad_norm}
        ending = self._objective.answer(self._test.judge(solver, finding))
        return ending or Ending(Status.SMALL_CHANGE, figures)

    def _cut_short(self, solver: Solver, budget: Status) -> Ending:
        figures = {"max_iter": self._step, "max_eval": self._objective.max_evals}
        ending = Ending(Status.MAX_ITER if budget is Status.MAX_STEPS else Status.MAX_EVAL, figures)
        return ending.adding(Remark.GRADIENT, grad_norm=solver.grad_norm)
