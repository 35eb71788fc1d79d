"""A step that a GPU decides on, so that the host never waits for it."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.backends.torch.groups import AVERAGE_TOTAL, SCHEDULES, STEPS, ParamGroup
from thalweg.backends.torch.ranks import Spread, combined, folded
from thalweg.backends.torch.steps.device_lane import LAUNCH, DeviceLane, setting_names
from thalweg.backends.torch.steps.lane import Conventions, Variant
from thalweg.backends.torch.steps.plan import Plan, Scaling
from thalweg.backends.torch.steps.transfers import Mirror, Watch, is_capturing
from thalweg.kernels.triton import listing, passes
from thalweg.ops import where
from thalweg.optimizer.decision import counted, is_bearable
from thalweg.optimizer.nonfinite import MAX_SKIPS_IN_A_ROW, Skips
from thalweg.program.trace import Tracer
from thalweg.rules.options import TINY, clip_factor_of_squares, weigh_newest


class _Reading:
    """Where the lanes of one device and one spread leave what they measure."""

    def __init__(
        self, device: torch.device, spread: Spread, lanes: list[DeviceLane], groups: list[Any]
    ):
        self.spread = spread
        rows = [lane.programs * (lane.tuning.rule.max_grad_norm is not None) for lane in lanes]
        self.partials = torch.zeros(sum(rows) + 1, 2, dtype=torch.float64, device=device)
        self.loads = self.partials.new_zeros(len(groups))
        starts = np.cumsum([0, *rows]).tolist()
        self.targets = {
            lane: (self.partials[start:], self.loads[groups.index(lane.tuning) :])
            for lane, start in zip(lanes, starts, strict=False)
        }

    def take(self) -> Tensor:
        """The two sums of squares and each group's load."""
        own = torch.cat([self.partials.sum(0), self.loads])
        self.loads.zero_()
        return own


class DevicePlan(Plan[DeviceLane]):
    """A skipped step is reported at a later one. It still counts for schedules, which the host
    evaluates: replicas hear of it at different times, and must keep the same rate."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        device, tunings = self._device, self.tunings
        names = list(map(setting_names, tunings))
        self._settings = np.zeros((len(tunings), max(map(len, names))))
        self._slots = [
            list(map(n.index, t.coefficients.names)) for n, t in zip(names, tunings, strict=True)
        ]
        self._mirror = Mirror(self._settings, device)
        self._live: list[tuple[Any, str, Tensor]] = []
        for tuning, own, row, cells in zip(
            tunings, names, self._settings, self._mirror.tensor, strict=True
        ):
            rule = tuning.rule
            row[own.index(".is_mean")] = rule.average == "mean"
            row[own.index(".checks")] = rule.nonfinite != "allow"
            row[own.index("max_grad_norm")] = math.inf
            self._live += [(tuning, key, cells[own.index(key)]) for key in tuning.leave_on(device)]

        totals = [float(tuning.group[AVERAGE_TOTAL]) for tuning in tunings]
        self._totals = torch.tensor(totals, dtype=torch.float64, device=device)
        for tuning in self._averaged:
            tuning.group[AVERAGE_TOTAL] = self._totals[tunings.index(tuning)]
        self._unscaled = torch.ones((), dtype=torch.float32, device=device)
        self._no_overflow = torch.zeros_like(self._unscaled)
        self._tally, self._reported, self._alarms = Watch(3, device), 0, 0

        self._copies = {device: self._mirror.tensor}
        members = {(device, spread): list[DeviceLane]() for spread in self._spreads or [()]}
        for lane in self.lanes:
            there = lane.kind.device
            if there not in self._copies:
                self._copies[there] = self._mirror.tensor.to(there)
            lane.settings = self._copies[there][tunings.index(lane.tuning)]
        for lane in self._measured:
            members.setdefault((lane.kind.device, lane.kind.spread), []).append(lane)
        self._readings = [_Reading(*key, lanes, tunings) for key, lanes in members.items()]

    def step(self, skips: Skips, scaling: Scaling) -> bool:
        capturing = is_capturing(self._device)
        if capturing:
            self._enter_graph()
        elif (tally := self._tally.arrived()) is not None:
            self._report(skips, *tally)
        self._send_settings(capturing)
        for lane in self.lanes:
            lane.mirror.send(capturing)
        for reading in self._readings:
            for lane, targets in reading.targets.items():
                with _on(lane.kind.device):
                    lane.measure(*targets)
        with _on(self._device):
            self._decide(scaling)
        for copy in self._copies.values():
            if copy is not self._mirror.tensor:
                copy.copy_(self._mirror.tensor)
        for lane in self.lanes:
            with _on(lane.kind.device):
                lane.update()
        if self._checked and not capturing:
            self._tally.ask()
        return True

    def catch_up(self, skips: Skips) -> None:
        self._report(skips, *self._tally.tensor.tolist())

    def _path(
        self, group: ParamGroup, param: Tensor, conventions: Conventions, variant: Variant
    ) -> type[DeviceLane]:
        return DeviceLane

    def _enter_graph(self) -> None:
        if any(SCHEDULES in tuning.group for tuning in self.tunings):
            raise RuntimeError(
                "a CUDA graph would freeze a schedule at its present value; give the setting as a "
                "tensor on the device, and change that between replays"
            )
        self.is_in_a_graph = True

    def _send_settings(self, capturing: bool) -> None:
        before = self._settings.tobytes()
        for row, slots, tuning in zip(self._settings, self._slots, self.tunings, strict=True):
            row[slots] = tuning.coefficients.array
        self._mirror.is_stale |= self._settings.tobytes() != before
        self._mirror.send(capturing)
        for tuning, key, cell in self._live:
            cell.copy_(tuning.given(key).detach().reshape(()))

    def _decide(self, scaling: Scaling) -> None:
        device, first = self._device, self._readings[0]
        partials, loads = first.partials, first.loads
        if (len(self._readings) > 1 or first.spread) and (self._clipped or self._checked):
            parts: dict[Spread, list[Tensor]] = {}
            for reading in self._readings:
                parts.setdefault(reading.spread, []).append(reading.take().to(device))
            rows = [combined(folded(torch.stack(part), 2), 2, s) for s, part in parts.items()]
            whole = folded(torch.stack(rows), 2)
            partials, loads = whole[None, :2], whole[2:]
        scale, overflowed = (
            given.to(device, non_blocking=True) if isinstance(given, Tensor) else default
            for given, default in zip(scaling, (self._unscaled, self._no_overflow), strict=True)
        )
        groups, width = self._settings.shape
        passes.decide[(1,)](
            *(self._mirror.tensor, width, groups, partials, len(partials), loads),
            *(self._totals, self._tally.tensor, scale, overflowed),
            *(1 << (groups - 1).bit_length(), _decision(), _counting()),
            **LAUNCH,
        )

    def _report(self, skips: Skips, total: int, _: int, alarms: int) -> None:
        if total > self._reported:
            skips.total += total - self._reported - 1
            skips.in_a_row = MAX_SKIPS_IN_A_ROW - 1 if alarms > self._alarms else 0
            self._reported, self._alarms = total, alarms
            step = self.tunings[0].group[STEPS]
            cause = "a gradient was not finite, or its square overflowed"
            self._refuse(skips, f"shortly before step {step}, {cause}", depth=1)


def _on(device: torch.device) -> Any:
    """Triton launches on the current device. An index of −1 leaves that as it is."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@functools.cache
def _counting() -> listing.Listing:
    t = Tracer("float64", (), ("is_taken", "is_skipped"), passes.TALLY)
    total, in_a_row, alarms = map(t.carried, passes.TALLY)
    total, in_a_row = counted(total, in_a_row, t.setting("is_taken"), t.setting("is_skipped"))
    tally = total, in_a_row, alarms + (t.setting("is_skipped") & (in_a_row >= MAX_SKIPS_IN_A_ROW))
    return listing.once(t.program(carries=dict(zip(passes.TALLY, tally, strict=True))))


@functools.cache
def _decision() -> listing.Listing:
    t = Tracer("float64", (), passes.GIVEN, passes.OUTCOME)
    is_mean, checks, most, decay, load, squares, tiny_squares, scale = map(t.setting, passes.GIVEN)
    factor = clip_factor_of_squares(squares, tiny_squares, TINY["float64"], most * scale)
    clip = where(most < math.inf, factor, 1) / scale
    weights = zip(*(weigh_newest(t.carried("total"), d) for d in (None, decay)), strict=True)
    total, share = (where(is_mean, *pair) for pair in weights)
    outcome = total, clip, share, ~checks | is_bearable(load, clip)
    return listing.once(t.program(carries=dict(zip(passes.OUTCOME, outcome, strict=True))))
