"""Load a `state_dict`: checked first, matched by name, copied, and in its own precision."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thalweg.backends.torch.groups import ParamGroup

type Entries = dict[Tensor, dict[str, Any]]
type Check = Callable[[ParamGroup, ParamGroup, Entries], ParamGroup]
"""From a group as it is, as it was saved, and the saved state of its parameters, to its new
settings. Raises if they do not fit."""


def load(optimizer: torch.optim.Optimizer, saved: dict[str, Any], check: Check) -> None:
    """torch would share the saved tensors, and cast them to the dtype of their parameters. So its
    loader is given the groups alone, after the user's hooks, and the state is put in behind it."""
    state: dict[Any, Any] = {}

    def set_aside(_: Any, given: dict[str, Any]) -> dict[str, Any]:
        ours, theirs = optimizer.param_groups, given["param_groups"]
        if (sizes := _sizes(ours)) != _sizes(theirs):
            raise ValueError(
                f"the saved groups have {_sizes(theirs)} parameters, and these have {sizes}"
            )
        groups, others = [], dict(given["state"])
        for group, old in zip(ours, theirs, strict=True):
            keys = _keys_in_order(group, old)
            found = zip(group["params"], (others.pop(key, None) for key in keys), strict=True)
            entries = {param: entry for param, entry in found if entry}
            settings = check(group, old, entries)
            settings.pop("param_names", None)
            groups.append(settings | {"params": keys})
            state.update((param, _copied(entry, param)) for param, entry in entries.items())
        return {"state": others, "param_groups": groups}

    with (
        optimizer.register_load_state_dict_pre_hook(set_aside),
        optimizer.register_load_state_dict_post_hook(lambda o: o.state.update(state), prepend=True),
    ):
        torch.optim.Optimizer.load_state_dict(optimizer, saved)


def _sizes(groups: Sequence[ParamGroup]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _keys_in_order(group: ParamGroup, old: ParamGroup) -> list[Any]:
    keys, names, old_names = list(old["params"]), group.get("param_names"), old.get("param_names")
    # torch.distributed.checkpoint's keys are names, which it has already put in order.
    if not (names and old_names) or isinstance(keys[0], str) or names == old_names:
        return keys
    by_name = dict(zip(old_names, keys, strict=True))
    if by_name.keys() == set(names) and len(by_name) == len(keys):
        return [by_name[name] for name in names]
    for name, old_name in zip(names, old_names, strict=True):
        if name != old_name and name in by_name:
            raise ValueError(f"the saved group has {old_name} where this one has {name}")
    return keys  # renamed, as by a wrapper's prefix


def _copied(entry: dict[str, Any], param: Tensor) -> dict[str, Any]:
    return {
        key: value.detach().to(param.device if value.ndim else value.device, copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for key, value in entry.items()
    }
