"""A step that the host decides on, once it has read the gradient's size."""

import math

import torch
from torch import Tensor

from thalweg.backends.torch.groups import AVERAGE_TOTAL, STEPS, GroupSettings, ParamGroup, name_of
from thalweg.backends.torch.ranks import combined
from thalweg.backends.torch.steps.lane import Conventions, LaneKind, Variant
from thalweg.backends.torch.steps.plan import Plan, Scaling
from thalweg.backends.torch.steps.table_lane import KernelLane
from thalweg.backends.torch.steps.tensor_lane import DifferentiableLane, TensorLane
from thalweg.backends.torch.steps.transfers import is_capturing
from thalweg.backends.torch.tensors import has_own_memory, local, reals
from thalweg.kernels.sweep import has_kernel
from thalweg.ops import larger
from thalweg.optimizer.decision import clip_and_admit, limit
from thalweg.optimizer.nonfinite import Skips, describe


class HostPlan(Plan[KernelLane | TensorLane]):
    def step(self, skips: Skips, scaling: Scaling) -> bool:
        if self._is_on_cuda and is_capturing(self._device):
            raise RuntimeError(
                "only the GPU kernel can be captured in a CUDA graph: set capturable=True in every "
                "group, and keep all parameters on the device"
            )
        if not self._admit():
            self._refuse(skips, f"at step {self.tunings[0].group[STEPS]}, {self._cause()}")
            return False
        for tuning in self._averaged:
            group = tuning.group
            group[AVERAGE_TOTAL] = tuning.coefficients.weigh_newest(float(group[AVERAGE_TOTAL]))
        for lane in self.lanes:
            lane.update()
        skips.in_a_row = 0
        return True

    def _path(
        self, group: ParamGroup, param: Tensor, conventions: Conventions, variant: Variant
    ) -> type[KernelLane | TensorLane]:
        is_coded = variant.rule.state_dtype == "int8"
        if group["differentiable"]:
            if is_coded or variant.shape is not None:
                raise ValueError("a differentiable step has no 8-bit state, and is elementwise")
            return DifferentiableLane
        if variant.shape is not None:
            return TensorLane
        x, grad = local(param), local(param.grad)
        if group["foreach"] and group["fused"] is False:
            return TensorLane
        if not has_own_memory(x) or (grad is not None and not has_own_memory(grad)):
            return TensorLane
        has_rows = grad is not None and grad.layout != torch.strided and conventions.visits_rows
        return KernelLane if x.is_cpu and (x.is_contiguous() or not has_rows) else TensorLane

    def _confirmed(
        self, path: type[KernelLane | TensorLane], tuning: GroupSettings, kind: LaneKind
    ) -> type[KernelLane | TensorLane]:
        """Only machine code takes 8-bit state as it lies."""
        is_coded = path is KernelLane and kind.variant.rule.state_dtype == "int8"
        return TensorLane if is_coded and not has_kernel(kind.formula(tuning).update()) else path

    def _admit(self) -> bool:
        """Set the clipping factors, and say whether the gradient may be applied."""
        if not (self._clipped or self._spreads):
            for lane in self._measured:  # noqa: SIM110
                if not lane.measure()[1] <= lane.limit:
                    return False
            return True
        if not (self._clipped or self._checked):
            return True
        groups = [tuning.coefficients for tuning in self.tunings]
        return clip_and_admit(groups, self._read, limit(is_double=False))

    def _read(self, unit: float) -> list[float]:
        """Over all ranks: the sum of squares and the largest element of what is clipped, and for
        each group, its largest element as a share of the most that it can take."""
        total = [0.0] * (2 + len(self.tunings))
        parts = {spread: total.copy() for spread in self._spreads}
        for lane in self._measured:
            lane.tuning.coefficients[".norm_unit"] = unit
            (squares, largest), part = lane.measure(), parts.get(lane.kind.spread, total)
            if lane.tuning in self._clipped:
                part[0], part[1] = part[0] + squares, larger(part[1], largest)
            slot = 2 + self.tunings.index(lane.tuning)
            part[slot] = larger(part[slot], largest / lane.limit)
        for spread, part in parts.items():
            own = torch.tensor(part, dtype=torch.float64, device=self._device)
            squares, *peaks = combined(own, 1, spread).tolist()
            total = [total[0] + squares, *map(larger, total[1:], peaks)]
        return total

    def _cause(self) -> str:
        cause, worst = "a gradient on another rank is not finite, or its square overflows", 1.0
        for lane in self.lanes:
            for param in lane.params:
                size = _largest(param.grad)
                if not (size / lane.limit <= worst or math.isnan(worst)):
                    name = name_of(lane.tuning.group, param)
                    cause, worst = describe(f"the gradient of {name}", size), size / lane.limit
        return cause


def _largest(grad: Tensor | None) -> float:
    if grad is None:
        return 0.0
    values = local(grad).detach()
    values = (
        values if values.layout == torch.strided else values.to_sparse_coo().coalesce().values()
    )
    return reals(values.resolve_conj()).abs().max().item() if values.numel() else 0.0
