"""The ranks that an optimizer is told of, and those that a `ZeroRedundancyOptimizer` implies.

That gives each rank some of the parameters, and does not say so to the class that it wraps. But its
step comes before that one's, so a hook on all steps sees it in time. The hook is there only while
some optimizer of a distributed job has yet to take its first step.
"""

import sys
import weakref
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from thalweg.backends.torch.ranks import Spread

_groups: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
_hooks: list[RemovableHandle] = []


class Borrowed:
    """A process group or None, which a deep copy shares with its original."""

    def __init__(self, group: Any) -> None:
        self.spread: Spread = () if group is None else (group,)

    def __deepcopy__(self, _: Any) -> Borrowed:
        return self


def watch(optimizer: Optimizer) -> bool:
    """Look out for a wrapper of this new optimizer. False if there can be none."""
    if not ("torch.distributed.optim" in sys.modules and dist.is_available()):
        return False
    if not dist.is_initialized():
        return False
    _groups[optimizer] = None
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_notice))
    return True


def group_of(optimizer: Optimizer) -> Any:
    """At the first step of one that is watched: the process group of its wrapper, or None."""
    group = _groups.pop(optimizer, None)
    if _hooks and not _groups:
        _hooks.pop().remove()
    return group


def _notice(outer: Any, *_: Any) -> None:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if isinstance(outer, ZeroRedundancyOptimizer):
        try:
            inner, group = outer.optim, outer.process_group
        except AttributeError as error:
            raise RuntimeError(
                "this torch's ZeroRedundancyOptimizer does not show what it wraps, or over which "
                "ranks; have it wrap functools.partial(<class>, process_group=...)"
            ) from error
        if inner in _groups:
            _groups[inner] = group
