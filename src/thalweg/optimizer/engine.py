"""One step of a rule over its groups: measure the gradient, admit or refuse it, and update."""

import math
from collections.abc import Mapping

from thalweg.kernels.records import QueuedJob
from thalweg.optimizer.coefficients import Coefficients
from thalweg.optimizer.group import Group
from thalweg.rules.base import Rule
from thalweg.rules.options import clip_factor, norm_unit, weigh_newest


class Engine:
    """What `Optimizer` and `minimize` share. The owner adds the groups."""

    def __init__(self, rule: Rule, extra_coefficients: Mapping[str, float] = {}) -> None:
        self.rule, self.coefficients = rule, Coefficients(rule, extra_coefficients)
        self.groups: list[Group] = []
        self.steps = 0
        self.average_total = 0.0
        self._clips, self._averages = rule.max_grad_norm is not None, rule.average is not None
        self._checks = rule.nonfinite != "allow"
        self.needs_measure = self._clips or self._checks

    def measure(self) -> None:
        """Read the gradient."""
        for group in self.groups:
            group.measure.run()

    def admit(self) -> bool:
        """Set the coefficients for the gradient just measured, and say if it may be applied."""
        coefficients, factor = self.coefficients, 1.0
        if coefficients.scheduled:
            coefficients.evaluate_at(self.steps)
        if self._clips:
            norm, unit = self._norm()
            coefficients[".clip"] = factor = clip_factor(norm, coefficients["max_grad_norm"] * unit)
        if self._checks:
            for group in self.groups:
                if not group.measure.totals[group.largest_slot] * factor <= group.limit:
                    return False
        return True

    def update(self) -> None:
        """Apply the gradient that was admitted."""
        if self._averages:
            decay = None if self.rule.average == "mean" else self.coefficients["average"]
            self.average_total, self.coefficients[".share"] = weigh_newest(
                self.average_total, decay
            )
        self.steps += 1  # first, since Ctrl-C is heard as the kernel returns
        for group in self.groups:
            group.update.run()

    def as_queue(self) -> list[QueuedJob]:
        """All three parts of a step, for one native call; none if the step needs Python between.

        For a small step, calls cost more than arithmetic. The owner sets the coefficients
        beforehand, and counts the step afterwards.
        """
        groups = self.groups
        if self._clips or self._averages:
            return []
        checks = [group.measure.as_queued(group.limit) for group in groups if self._checks]
        parts = checks + [group.update.as_queued(math.inf) for group in groups]
        queue = [part for part in parts if part is not None]
        return queue if len(queue) == len(parts) else []

    def _norm(self) -> tuple[float, float]:
        """The gradient's norm times a unit, and that unit."""
        largest = max(group.measure.totals[1] for group in self.groups)
        unit = norm_unit(largest, min(group.limit for group in self.groups))
        if unit != 1:
            self.coefficients[".norm_unit"] = unit
            self.measure()
            self.coefficients[".norm_unit"] = 1.0
        return math.sqrt(sum(group.measure.totals[0] for group in self.groups)), unit
