"""`step` with torch's hooks and profiler, at no cost while none is in use."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from thalweg.backends.torch.internals import is_watched


def hooked[Step: Callable[..., Any]](step: Step) -> Step:
    """torch's own wrapper takes longer than a small step does. `torch.compile` is kept out, since
    it cannot trace the kernels."""
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(watched)(self, *args, **kwargs)
        return (watched if is_watched(self) else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]
