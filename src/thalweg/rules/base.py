"""What a rule is: settings, a state, and a few lines that update one number."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from thalweg.ops import Real
from thalweg.schedules import Hyper
from thalweg.settings import DECAY, FINITE, NON_NEGATIVE, Check, Range, Settings, one_of, setting

type Names = SimpleNamespace
"""Values by name: a rule's state, or its hyperparameters at one step."""


class Scalar(float):
    """The first value of a piece of state that is one number for a whole array."""


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """The check of a hyperparameter: a number in `allowed`, or a schedule, or a tuple of them."""

    allowed: Range
    length: int | None = None

    def __call__(self, name: str, value: Any) -> Any:
        if self.length is None:
            self.allowed(name, value(0) if callable(value) else value)
            return value if callable(value) else float(value)
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != self.length:
            raise TypeError(f"{name} must be {self.length} numbers or schedules, not {value!r}")
        return tuple(Scheduled(self.allowed)(f"{name}[{i}]", v) for i, v in enumerate(value))


AMOUNT = Scheduled(NON_NEGATIVE)
BETAS = Scheduled(DECAY, 2)
NORM = Scheduled(Range("a number above 0", lambda v: 0 < v <= math.inf))


def _max_grad_norm(name: str, value: Any) -> Any:
    return None if value is None else NORM(name, value)


def _average(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
        return one_of(None, "mean")(f"{name}, if it is no decay,", value)
    return Scheduled(DECAY)(name, value)


def _state_dtype(name: str, value: Any) -> Any:
    if value is None:
        return None
    spelled = np.dtype(value).name if isinstance(value, type) else str(value).removeprefix("torch.")
    return one_of("int8", "bfloat16", "float32", "float64")(name, spelled)


class Hyperparameter(NamedTuple):
    """One number of a rule that may change from step to step."""

    value: Hyper
    allowed: Range


class Rule(Settings):
    """The base of every first-order method, a user's own included.

    A subclass declares its settings as annotated fields, `lr` among them, and defines
    `initial_state` and `update`. Fields with numeric defaults are hyperparameters, and take
    schedules. Every rule has these options, by keyword:

    max_grad_norm
        Scale the gradient down to this Euclidean norm, taken over all arrays, if it is longer.
    average
        Keep an average of the iterates: "mean", or the decay of a moving average.
    state_dtype
        "int8", "bfloat16", "float32" or "float64". By default the state has the precision of the
        parameters, and at least float32.
    nonfinite
        What to do with a gradient that is not finite, or whose square overflows after clipping:
        "skip" the step with a warning (the tenth in a row raises), "raise", or "allow" it.
    """

    max_grad_norm: Hyper | None = setting(_max_grad_norm, default=None, kw_only=True)
    average: Hyper | Literal["mean"] | None = setting(_average, default=None, kw_only=True)
    state_dtype: Any = setting(_state_dtype, default=None, kw_only=True)
    nonfinite: Literal["skip", "raise", "allow"] = setting(
        one_of("skip", "raise", "allow"), default="skip", kw_only=True
    )

    moves_average = False
    """Whether `update` assigns `s.average` itself."""

    def suited_to(self, shape: tuple[int, ...], name: str) -> Rule:
        """The rule for one parameter. It may differ from this one in its switches alone."""
        return self

    def slots(self, shape: tuple[int, ...]) -> Mapping[str, tuple[int, ...]]:
        """The names and shapes of arrays that `ops.whole` keeps for a parameter, at first zero."""
        return {}

    def initial_state(self) -> Mapping[str, float]:
        """The names of the values that the rule keeps for each parameter, and their starts."""
        return {}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        """The change to a parameter `x` whose gradient is `g`.

        Assign the new state to the attributes of `s`. `h` has the hyperparameters as they are at
        this step, and `h.t`, the number of the step, counted from 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update(self, x, g, s, h)")

    def explain(self, s: Names, h: Names) -> Mapping[str, Real]:
        """Values worth showing in a step table, by name, from the state after a step."""
        return {}

    def hyperparameters(self) -> dict[str, Hyperparameter]:
        """Each number that takes a schedule, with tuples spelled out as in "betas[0]"."""
        found = {}
        for field in self._fields():
            check, value = self._check_of(field), getattr(self, field.name)
            if isinstance(check, Scheduled) and check.length is None:
                found[field.name] = Hyperparameter(value, check.allowed)
            elif isinstance(check, Scheduled):
                for i, item in enumerate(value):
                    found[f"{field.name}[{i}]"] = Hyperparameter(item, check.allowed)
        if "lr" not in found:
            raise TypeError(f"{type(self).__name__} must have a field such as `lr: float = 1e-3`")
        if self.max_grad_norm is not None:
            found["max_grad_norm"] = Hyperparameter(self.max_grad_norm, NORM.allowed)
        if self.average is not None and not isinstance(self.average, str):
            found["average"] = Hyperparameter(self.average, DECAY)
        return found

    def named(self, t: Real, value_of: Callable[[str], Real]) -> Names:
        """The `h` of `update`, from a source of the values that `hyperparameters` lists."""
        h: dict[str, Real] = {}
        for key in self.hyperparameters():
            name, is_item, _ = key.partition("[")
            h[name] = (*h.get(name, ()), value_of(key)) if is_item else value_of(key)
        return SimpleNamespace(**h, t=t)

    def _check_of(self, field: dataclasses.Field[Any]) -> Check | None:
        if check := super()._check_of(field):
            return check
        if field.name == "lr":
            return AMOUNT
        has_default = field.default is not dataclasses.MISSING
        example = field.default if has_default else getattr(self, field.name)
        if isinstance(example, tuple | list) and all(map(_is_hyper, example)):
            return Scheduled(FINITE, len(example))
        return Scheduled(FINITE) if _is_hyper(example) else None


def _is_hyper(value: Any) -> bool:
    return callable(value) or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def mix(old: Real, new: Real, decay: Real) -> Real:
    """One step of an exponential moving average."""
    return decay * old + (1 - decay) * new


def weight_decay(rule: Any, x: Real, g: Real, h: Names) -> tuple[Real, Real]:
    """The gradient with coupled decay added, and the change that decoupled decay makes."""
    if not rule.weight_decay:
        return g, 0
    if getattr(rule, "decoupled_weight_decay", False):
        return g, -h.lr * h.weight_decay * x
    return g + h.weight_decay * x, 0
