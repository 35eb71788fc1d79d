"""What the optimizers need to know of a tensor, and the threads that they run on."""

import functools
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from thalweg.backends.torch.internals import LIBRARY, local_part
from thalweg.kernels.native import team

_PLAIN = (Tensor, torch.nn.Parameter)
enlist = (
    team.openmp(LIBRARY, torch.get_num_threads)
    if LIBRARY and hasattr(LIBRARY, "GOMP_parallel")
    else team.enlist
)


def is_distributed(tensor: Any) -> bool:
    """Whether it is a DTensor, without importing them."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor."""
    if type(tensor) not in _PLAIN and is_distributed(tensor):
        return local_part(tensor)
    return tensor  # type: ignore[no-any-return]


def local_gradient(param: Any) -> Tensor | None:
    """This rank's part of a gradient, divided among the ranks as its parameter is."""
    grad = param.grad
    if type(grad) is Tensor:
        return grad
    if is_distributed(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad)


def has_own_memory(tensor: Tensor) -> bool:
    """False for subclasses, which may keep their values anywhere."""
    return type(tensor) in _PLAIN


def has_values(tensor: Tensor) -> bool:
    """False for meta and fake tensors, which are only traced."""
    return not (tensor.is_meta or hasattr(tensor, "fake_mode"))


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def is_on_gpu(param: Tensor) -> bool:
    """Whether a Triton kernel can reach it."""
    return param.is_cuda and has_own_memory(local(param))


def reals(tensor: Tensor) -> Tensor:
    """A view with each complex number as two real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def dtype_name(tensor: Tensor) -> str:
    """Of its real numbers."""
    return str(tensor.dtype.to_real()).removeprefix("torch.")


def lies_like(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether its memory holds its values as they are, at these strides."""
    if tensor.is_conj() or tensor.is_neg() or tensor.layout != torch.strided:
        return False
    own = tensor.stride()
    return own == strides or all(
        a == b or length < 2 for a, b, length in zip(own, strides, tensor.shape, strict=True)
    )


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Its own strides if it has no gaps or overlaps, and otherwise those of a copy."""
    return torch.empty_like(tensor, device="meta").stride()
