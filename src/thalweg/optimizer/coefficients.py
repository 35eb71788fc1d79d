"""The numbers that a step runs with, laid out where the kernels read them."""

from collections.abc import Mapping

import numpy as np

from thalweg.rules.base import AMOUNT, Hyperparameter, Rule
from thalweg.rules.options import weigh_newest
from thalweg.schedules import Hyper, value_at


class Coefficients:
    """A rule's hyperparameters at the present step, and the few numbers derived from them."""

    def __init__(self, rule: Rule, extra: Mapping[str, float]) -> None:
        self._rule, self._hyperparameters = rule, rule.hyperparameters()
        starts = {name: value_at(h.value, 0) for name, h in self._hyperparameters.items()}
        starts |= {".clip": 1.0, ".norm_unit": 1.0, ".share": 0.0, **extra}
        self.names = tuple(starts)
        self.clips, self.checks = rule.max_grad_norm is not None, rule.nonfinite != "allow"
        self.averages = rule.average is not None
        self.array = np.array(list(starts.values()), float)
        self._values, self._slots = self.array.data, {name: i for i, name in enumerate(starts)}
        self._own_rate = self._hyperparameters["lr"].value
        self.replaced_rate: Hyper | None = None
        self.replace_rate(None)

    def __getitem__(self, name: str) -> float:
        return self._values[self._slots[name]]

    def __setitem__(self, name: str, value: float) -> None:
        self._values[self._slots[name]] = value  # type: ignore[call-overload]

    def evaluate_at(self, step: int) -> None:
        """Evaluate the schedules."""
        for slot, name, schedule, allowed in self.scheduled:
            value = schedule(step)
            if type(value) is not float or not allowed.contains(value):
                value = allowed(f"{type(self._rule).__name__}'s {name} at step {step}", value)
            self._values[slot] = value

    def weigh_newest(self, total: float) -> float:
        """Set the next iterate's share of an average with this weight. Returns the new weight."""
        decay = None if self._rule.average == "mean" else self["average"]
        total, share = weigh_newest(total, decay)
        self[".share"] = 0.0 if self._rule.moves_average else share
        return float(total)

    def rate_at(self, step: int) -> float:
        return float(value_at(self._hyperparameters["lr"].value, step))

    def replace_rate(self, rate: Hyper | None) -> None:
        """Use `rate` in place of the rule's own, which None brings back."""
        self.replaced_rate = None if rate is None else AMOUNT("lr", rate)
        chosen = self._own_rate if self.replaced_rate is None else self.replaced_rate
        self._hyperparameters["lr"] = Hyperparameter(chosen, AMOUNT.allowed)
        if not callable(chosen):
            self["lr"] = chosen
        self.scheduled = [
            (self._slots[name], name, value, allowed)
            for name, (value, allowed) in self._hyperparameters.items()
            if callable(value)
        ]
