"""A parameter group's dict, as a rule and its coefficients."""

import dataclasses
import math
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.optimizer.coefficients import Coefficients
from thalweg.rules import Rule
from thalweg.settings import FINITE, SWITCH

type ParamGroup = dict[str, Any]

PATHS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
"""Settings that choose how a step is computed, and not what it gives."""

STEPS, AVERAGE_TOTAL, SCHEDULES = "thalweg_steps", "average_total", "schedules"


def migrated(group: ParamGroup) -> ParamGroup:
    """In place. The first release kept its count under "steps", which users' own keys met."""
    if STEPS not in group and AVERAGE_TOTAL in group and "steps" in group:
        group[STEPS] = group.pop("steps")
    return group


def settings_of(rule: Rule) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in rule._fields()}


class GroupSettings:
    """Checks a group's settings, and follows them as schedulers change them.

    Only a group that `is_new` must have a rate of at least 0: torch's schedulers go below.
    """

    def __init__(self, template: Rule, group: ParamGroup, is_new: bool = False) -> None:
        fields = list(settings_of(template))
        values = {name: plain(name, group[name]) for name in fields}
        rate = values["lr"] if is_new else FINITE(f"{type(template).__name__}'s lr", values["lr"])
        self.rule: Rule = dataclasses.replace(
            template, **values | {"lr": rate if is_new else abs(rate)}
        )
        self.group, self.coefficients = group, Coefficients(self.rule, {})
        self.coefficients["lr"] = float(rate)
        self.maximize = SWITCH("maximize", group["maximize"])
        if group["fused"] and group["foreach"]:
            raise RuntimeError("`fused` and `foreach` cannot be `True` together")
        if group["fused"] and group["differentiable"]:
            raise RuntimeError("`fused` does not support `differentiable`")
        if group["differentiable"] and self.rule.max_grad_norm is not None:
            raise ValueError("a differentiable step cannot have max_grad_norm")

        self._names = (*fields, "maximize", *PATHS)
        self._read = itemgetter(*self._names)
        self._seen = self._read(group)
        self._slots: dict[str, list[tuple[str, Any]]] = {}
        for key, (_, allowed) in self.rule.hyperparameters().items():
            self._slots.setdefault(key.partition("[")[0], []).append((key, allowed.contains))
        self._slots["lr"] = [("lr", math.isfinite)]
        self._unread: list[str] = []
        self._is_mutable = any(
            isinstance(value, list) or any(isinstance(item, Tensor) for item in items_of(value))
            for value in self._seen
        )

    def follow(self) -> bool:
        """Set the coefficients. False if the group now needs other kernels, or has a bad value."""
        values = self._read(self.group)
        if self._is_mutable or values != self._seen:
            for name, new, old in zip(self._names, values, self._seen, strict=True):
                if name in self._slots and (self._is_mutable or new is not old):
                    if not self._set(name, new, old):
                        return False
                elif new is not old and new != old:
                    return False
            self._seen = values
        return True

    def leave_on(self, device: torch.device) -> list[str]:
        """The coefficients that were given as tensors there, which the host now stops reading."""
        given = {key: self.given(key) for key in self.coefficients.names}
        self._unread = [k for k, v in given.items() if isinstance(v, Tensor) and v.device == device]
        return self._unread

    def given(self, key: str) -> Any:
        """A coefficient's value as the user gave it, which may be a tensor."""
        name, is_item, index = key.partition("[")
        if name not in self._slots:
            return self.coefficients[key]
        return self.group[name][int(index[:-1])] if is_item else self.group[name]

    def _set(self, name: str, new: Any, old: Any) -> bool:
        items, slots, coefficients = items_of(new), self._slots[name], self.coefficients
        if len(items) != len(slots) or type(new) is not type(old):
            return False
        for item, (key, is_allowed) in zip(items, slots, strict=True):
            if key in self._unread and isinstance(item, Tensor):
                continue
            if key in self._unread or not isinstance(item, float | int | np.floating | Tensor):
                return False
            number = float(item.item() if isinstance(item, Tensor) else item)
            # A rule leaves out the terms whose setting is zero.
            if not is_allowed(number) or (name != "lr" and bool(number) != bool(coefficients[key])):
                return False
            coefficients[key] = number
        return True


def name_of(group: ParamGroup, param: Tensor) -> str:
    """How a message refers to a parameter."""
    i = next(i for i, other in enumerate(group["params"]) if other is param)
    if "param_names" in group:
        return str(group["param_names"][i])
    return f"parameter {i} of its group, with shape {tuple(param.shape)}"


def items_of(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else (value,)


def plain(name: str, value: Any) -> Any:
    """A setting with numbers in place of tensors."""
    if isinstance(value, tuple | list):
        return tuple(plain(f"{name}[{i}]", item) for i, item in enumerate(value))
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element, and this has {value.numel()}")
    return value.item()
