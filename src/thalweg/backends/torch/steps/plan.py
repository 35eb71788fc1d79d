"""All of an optimizer's parameters, sorted into lanes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from thalweg.backends.torch.groups import GroupSettings, ParamGroup
from thalweg.backends.torch.ranks import Spread, device_of, shards_of
from thalweg.backends.torch.steps.lane import Conventions, Lane, LaneKind, Variant
from thalweg.backends.torch.tensors import dtype_name, has_own_memory, local, span
from thalweg.optimizer.formula import has_phases
from thalweg.optimizer.nonfinite import Skips
from thalweg.rules import Rule

type Scaling = tuple[Tensor | None, Tensor | None]
"""From a `GradScaler`: what the gradients are still multiplied by, and whether they overflowed."""

_DTYPES = ("bfloat16", "float16", "float32", "float64")


class Plan[AnyLane: Lane](ABC):
    """Good until a group, a parameter or a piece of state is replaced.

    `partition` has the ranks that hold the other parameters of the model, if there are any. With
    `eager`, parameters get their state before they have a gradient.
    """

    is_in_a_graph = False

    def __init__(
        self,
        tunings: list[GroupSettings],
        state: MutableMapping[Tensor, Any],
        conventions: Callable[[Rule], Conventions],
        partition: Spread,
        eager: bool = False,
    ) -> None:
        self.tunings, self.lanes = tunings, list[AnyLane]()
        self._params = [list(tuning.group["params"]) for tuning in tunings]
        everything = [param for params in self._params for param in params]
        self._device = device_of(everything, partition)
        self._is_on_cuda = self._device.type == "cuda"
        is_stepped = {p: eager or p.grad is not None or bool(state.get(p)) for p in everything}
        self._stepped = [p for p, stepped in is_stepped.items() if stepped]
        self._dormant = [p for p, stepped in is_stepped.items() if not stepped]
        for param in self._stepped:
            require_steppable(param)
        self._layers = layers = _layers(self._stepped)
        for tuning, params in zip(tunings, self._params, strict=True):
            rules, variants = conventions(tuning.rule), dict[Any, Variant]()
            names = dict(zip(params, tuning.group.get("param_names", ()), strict=False))
            members: dict[tuple[type[AnyLane], LaneKind], list[Tensor]] = {}
            for p in filter(is_stepped.get, dict.fromkeys(params)):
                dtypes = dtype_name(p), dtype_name(p if p.grad is None else p.grad)
                rule = tuning.rule.suited_to(shape := tuple(p.shape), names.get(p, ""))
                own = shape if has_phases(rule) else None
                variant = variants.setdefault((id(rule), own), Variant(rule, own))
                kind = LaneKind(
                    p.device, *dtypes, partition + shards_of(p), layers.get(p, 0), variant
                )
                members.setdefault((self._path(tuning.group, p, rules, variant), kind), []).append(
                    p
                )
            for (path, kind), ps in members.items():
                lane = self._confirmed(path, tuning, kind)
                self.lanes.append(lane(tuning, kind, rules, ps, [state[p] for p in ps]))
        self._entries = [state[param] for param in self._stepped]
        self._keys, self._values = list(state), list(state.values())

        # Every rank must come to the same list, whichever gradients it has.
        spreads = dict.fromkeys([partition, *(partition + shards_of(p) for p in everything)])
        self._spreads = list(filter(None, spreads))
        self._clipped = [t for t in tunings if t.rule.max_grad_norm is not None]
        self._checked = [t for t in tunings if t.rule.nonfinite != "allow"]
        self._averaged = [t for t in tunings if t.rule.average is not None]
        self._measured = [
            lane for lane in self.lanes if lane.tuning in self._clipped + self._checked
        ]

    def take(self, groups: Sequence[ParamGroup], state: Mapping[Tensor, Any]) -> bool:
        """Read the settings and find the gradients. False if this plan is out of date."""
        if len(groups) != len(self.tunings):
            return False
        for group, tuning, params in zip(groups, self.tunings, self._params, strict=True):
            if group is not tuning.group or not tuning.follow():
                return False
            if not _are(group["params"], params):
                return False
        has_moved = False
        for lane in self.lanes:
            if not lane.take():
                return False
            has_moved |= lane.has_moved
        if has_moved:
            if _layers(self._stepped) != self._layers:
                return False
            for lane in self.lanes:
                lane.has_moved = False
        # Looking a tensor up is slow, and needless while the whole dict is as it was.
        if not (_are(state, self._keys) and _are(state.values(), self._values)):
            if not _are(list(map(state.get, self._stepped)), self._entries):
                return False
            self._keys, self._values = list(state), list(state.values())
        for param in self._dormant:  # noqa: SIM110 (a generator costs a microsecond)
            if param.grad is not None:
                return False
        return True

    @abstractmethod
    def step(self, skips: Skips, scaling: Scaling) -> bool:
        """Apply the gradients that were taken, or refuse them. Returns whether the step counts."""

    def catch_up(self, skips: Skips) -> None:  # noqa: B027 (only a device is ever behind)
        """Wait for any news of skipped steps."""

    def release(self) -> None:
        for lane in self.lanes:
            lane.release()

    @abstractmethod
    def _path(
        self, group: ParamGroup, param: Tensor, conventions: Conventions, variant: Variant
    ) -> type[AnyLane]: ...

    def _confirmed(
        self, path: type[AnyLane], tuning: GroupSettings, kind: LaneKind
    ) -> type[AnyLane]:
        """`path`, or another if it turns out not to serve."""
        return path

    def _refuse(self, skips: Skips, cause: str, depth: int = 0) -> None:
        skips.raises = any(tuning.rule.nonfinite == "raise" for tuning in self.tunings)
        skips.refuse(cause, stacklevel=5 + depth)


def require_steppable(param: Tensor) -> None:
    if param.layout != torch.strided or param.is_nested:
        raise ValueError(f"parameters must be dense tensors, and one is {param.layout}")
    if dtype_name(param) not in _DTYPES:
        raise TypeError(f"parameters must be {', '.join(_DTYPES)} or complex, not {param.dtype}")


def _are(these: Collection[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def _layers(params: Sequence[Tensor]) -> dict[Tensor, int]:
    """A number for each parameter, which no other whose memory it may share has. Zeros are left
    out."""
    spans = []
    for param in params:
        if has_own_memory(x := local(param)) and x.numel() and (start := x.data_ptr()):
            spans.append((start, start + span(x), param))
    layers, ends = {}, list[int]()
    for start, end, param in sorted(spans, key=lambda item: item[0]):
        layers[param] = layer = next((i for i, e in enumerate(ends) if e <= start), len(ends))
        ends[layer : layer + 1] = [end]
    return {param: layer for param, layer in layers.items() if layer}
