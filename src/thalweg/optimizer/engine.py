"""One step of a rule over its groups: measure the gradient, admit or refuse it, and update."""

import math
from collections.abc import Mapping

from thalweg.kernels.records import QueuedJob
from thalweg.ops import larger
from thalweg.optimizer.coefficients import Coefficients
from thalweg.optimizer.decision import clip_and_admit
from thalweg.optimizer.group import Group
from thalweg.rules.base import Rule


class Engine:
    """What `Optimizer` and `minimize` share. The owner adds the groups."""

    def __init__(self, rule: Rule, extra_coefficients: Mapping[str, float] = {}) -> None:
        self.rule, self.coefficients = rule, Coefficients(rule, extra_coefficients)
        self.groups: list[Group] = []
        self.steps = 0
        self.average_total = 0.0
        self.needs_measure = self.coefficients.clips or self.coefficients.checks

    def measure(self) -> None:
        """Read the gradient."""
        for group in self.groups:
            group.measure.run()

    def admit(self) -> bool:
        """Set the coefficients for the gradient just measured, and say if it may be applied."""
        coefficients = self.coefficients
        if coefficients.scheduled:
            coefficients.evaluate_at(self.steps)
        if coefficients.clips:
            return clip_and_admit([coefficients], self._read, min(g.limit for g in self.groups))
        if coefficients.checks:
            for group in self.groups:
                if not group.measure.totals[0] <= group.limit:
                    return False
        return True

    def update(self) -> None:
        """Apply the gradient that was admitted."""
        if self.coefficients.averages:
            self.average_total = self.coefficients.weigh_newest(self.average_total)
        self.steps += 1  # first, since Ctrl-C is heard as the kernel returns
        for group in self.groups:
            group.update.run()

    def as_queue(self) -> list[QueuedJob]:
        """All three parts of a step, for one native call; none if the step needs Python between.

        For a small step, calls cost more than arithmetic. The owner sets the coefficients
        beforehand, and counts the step afterwards.
        """
        groups, coefficients = self.groups, self.coefficients
        if coefficients.clips or coefficients.averages:
            return []
        checks = [group.measure.as_queued(group.limit) for group in groups if coefficients.checks]
        parts = checks + [group.update.as_queued(math.inf) for group in groups]
        queue = [part for part in parts if part is not None]
        return queue if len(queue) == len(parts) else []

    def _read(self, unit: float) -> tuple[float, float, float]:
        if unit != 1:
            self.coefficients[".norm_unit"] = unit
            self.measure()
            self.coefficients[".norm_unit"] = 1.0
        squares = largest = load = 0.0
        for group in self.groups:
            own_squares, own_largest = group.measure.totals[:2]
            squares, largest = squares + own_squares, larger(largest, own_largest)
            load = larger(load, own_largest / group.limit)
        return squares, largest, load
