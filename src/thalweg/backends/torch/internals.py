"""Every private name of torch's that this package uses, each with a slower public way around it."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer

TESTED_RELEASES = ("2.16",)
"""Those whose C++ functions and layout of a tensor have been tested. Nothing else can show that a
mangled name still means what it did."""
IS_TESTED = ".".join(torch.__version__.split(".")[:2]) in TESTED_RELEASES

missing: set[str] = set()
"""The names that were looked for in vain."""

_AS_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _find(path: str, otherwise: Any = None, within: Any = torch) -> Any:
    try:
        return attrgetter(path)(within)
    except AttributeError:
        missing.add(path)
        return otherwise


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _split_like(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """As `unflatten`, which loses the shapes of empty tensors."""
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


flatten: Callable[[Sequence[Tensor]], Tensor] = _find("_utils._flatten_dense_tensors", _flatten)
"""Tensors end to end. It may share memory with a lone one."""
unflatten: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] = _find(
    "_utils._unflatten_dense_tensors", _split_like
)
"""Views of a flat tensor, in the shapes of others."""

LIBRARY = ctypes.CDLL(file) if (file := _find("_C.__file__")) else None
"""A lookup here also searches the libraries that it loads, but not on Windows."""


@functools.cache
def foreach(name: str) -> Callable[..., Any]:
    """`torch._foreach_<name>`."""

    def one_by_one(tensors: Sequence[Tensor], *operands: Any, **options: Any) -> list[Tensor]:
        stem = name.rstrip("_")
        method = _AS_METHODS.get(stem, stem) + name.removeprefix(stem)
        columns = [each if isinstance(each, Sequence) else repeat(each) for each in operands]
        rows = zip(tensors, *columns, strict=False)
        return [getattr(tensor, method)(*others, **options) for tensor, *others in rows]

    return _find(f"_foreach_{name}", one_by_one)  # type: ignore[no-any-return]


def local_part(distributed: Any) -> Tensor:
    """Of a DTensor."""
    if (part := _find("_local_tensor", within=distributed)) is None:
        with torch.no_grad():
            part = distributed.to_local()
    return part  # type: ignore[no-any-return]


_INDICES, _VALUES = _find("Tensor._indices"), _find("Tensor._values")


def entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, in which an index may repeat."""
    if _INDICES and _VALUES:
        return _INDICES(sparse), _VALUES(sparse)
    sparse = sparse.coalesce()
    return sparse.indices(), sparse.values()


def implementation(tensor: Tensor) -> int | None:
    """The address of its C++ object."""
    return _find("_cdata", within=tensor)  # type: ignore[no-any-return]


def version_of(tensor: Tensor) -> int | None:
    """The count of its changes in place."""
    return _find("_version", within=tensor)  # type: ignore[no-any-return]


_is_profiling = _find("_C._autograd._profiler_enabled", lambda: True)
_BEFORE_ALL, _AFTER_ALL = (
    _find(f"_global_optimizer_{when}_hooks", True, torch_optimizer) for when in ("pre", "post")
)


def is_watched(optimizer: Any) -> bool:
    """Whether a hook or the profiler may be waiting for a step."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    except AttributeError:
        missing.add("_optimizer_step_pre_hooks")
        return True
    return bool(own or _BEFORE_ALL or _AFTER_ALL or _is_profiling())
