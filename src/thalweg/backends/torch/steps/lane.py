"""Parameters of one group that can be stepped together, and their state."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch.groups import GroupSettings
from thalweg.backends.torch.ranks import Spread
from thalweg.backends.torch.steps import blocks
from thalweg.backends.torch.tensors import dense_strides, has_own_memory, lies_like, local, span
from thalweg.optimizer.formula import AVERAGE, STEP, Formula
from thalweg.program.encoding import SCALE
from thalweg.rules import Rule
from thalweg.rules.options import toward


class Variant:
    """The rule that suits some parameters. If it has functions of whole arrays, they have one
    `shape`, and otherwise that is None."""

    def __init__(self, rule: Rule, shape: tuple[int, ...] | None) -> None:
        self.rule, self.shape = rule, shape


class LaneKind(NamedTuple):
    """What the parameters of a lane have in common."""

    device: torch.device
    dtype: str
    gradient_dtype: str
    spread: Spread
    layer: int
    """Parameters that share memory are in different layers, so that they are stepped in turn."""
    variant: Variant

    def formula(self, tuning: GroupSettings) -> Formula:
        rule, names = self.variant.rule, tuning.coefficients.names
        return Formula(
            rule, names, self.dtype, gradient_dtype=self.gradient_dtype, maximize=tuning.maximize
        )


class Conventions(NamedTuple):
    """How an optimizer's class differs from its rule."""

    names: Mapping[str, str]
    """torch's name for a piece of state, where it is not the rule's."""
    visits_rows: bool
    """Whether a sparse gradient leaves other rows as they are. If not, it is made dense."""
    rows_coast: bool = False
    """Whether a row, once it has had a gradient, goes on moving without one."""


class Lane(ABC):
    """State lives in `optimizer.state`, where anyone may replace it. A lane conforms what it finds
    there, creates what is missing, and holds no tensor of it alive.

    Counts of steps and other scalars are views of `carried`, which has a row for each parameter.
    """

    carried: NDArray[Any]
    has_moved = False
    """Set when `take` finds a parameter in new memory, which it may now share with another."""

    def __init__(
        self,
        tuning: GroupSettings,
        kind: LaneKind,
        conventions: Conventions,
        params: list[Tensor],
        entries: list[dict[str, Any]],
    ) -> None:
        self.tuning, self.kind, self.params, self.entries = tuning, kind, params, entries
        if kind.variant.shape is not None and any(param.is_complex() for param in params):
            raise ValueError(f"{type(tuning.rule).__name__} is for real parameters")
        self.visits_rows, self.rows_coast = conventions.visits_rows, conventions.rows_coast
        self.formula = formula = self._formula()
        self.limit = formula.limit
        names = {n: conventions.names.get(n, n) for n in (*formula.arrays, *formula.scalars)}
        self.array_keys = [names[name] for name in formula.arrays]
        self.scale_keys = {
            i: names[n] + SCALE
            for i, n in enumerate(formula.arrays, 2)
            if n in formula.block_scales
        }
        """For each column of 8 bits."""
        shape = kind.variant.shape
        slots = {} if shape is None else kind.variant.rule.slots(shape)
        self._keys = [*names.values(), *self.scale_keys.values(), *slots]
        self.visits_rows &= not self.scale_keys
        self.carried = self._prepare()
        for param, entry, carried in zip(params, entries, self.carried, strict=True):
            require_memory(local(param))
            if STEP not in entry and any(entry.get(key) is not None for key in self.array_keys):
                entry[STEP] = 1  # torch's SGD counts no steps, and tells the first by its buffer
            for slot, (name, first) in enumerate(formula.scalars.items()):
                carried[slot] = float(entry.get(names[name], first))
            for name, dtype in formula.arrays.items():
                start = param.detach() if name == AVERAGE else formula.initial[name]
                _conform(entry, names[name], param, dtype, start)
            for name, own in slots.items():
                like = local(param).new_zeros(own, dtype=getattr(torch, formula.dtype))
                _conform(entry, name, like, formula.dtype, 0.0)
        scalars = self._scalars()
        for row, entry in enumerate(entries):
            entry.update((names[name], scalars[row, i]) for i, name in enumerate(formula.scalars))
        self._lost: list[Any] = []
        self._watched = [weakref.ref(tensor, self._lost.append) for tensor in self._state()]

    @abstractmethod
    def _prepare(self) -> NDArray[Any]:
        """Get ready to step, and return `carried`."""

    @abstractmethod
    def take(self) -> bool:
        """Find the gradients. False if they, the parameters or the state no longer fit."""

    @abstractmethod
    def update(self) -> None:
        """Apply the gradients that were taken."""

    @abstractmethod
    def release(self) -> None:
        """Let go of the gradients."""

    def _formula(self) -> Formula:
        return self.kind.formula(self.tuning)

    def _scalars(self) -> Tensor:
        """`carried`, where the steps change it."""
        return torch.from_numpy(self.carried)

    def _share(self) -> Tensor | float:
        """Of the newest iterate in the average."""
        return self.tuning.coefficients[".share"]

    def _state(self) -> list[Any]:
        return [entry.get(key) for key in self._keys for entry in self.entries]

    def _average_the_rest(self, row: int, visited: Tensor | None = None) -> None:
        """Elements that a step leaves alone count in the average all the same."""
        if AVERAGE in self.formula.arrays and not self.formula.rule.moves_average:
            average, x = local(self.entries[row][AVERAGE]), local(self.params[row]).detach()
            moved = toward(average, x, self._share())
            if visited is not None:
                moved[tuple(visited)] = average[tuple(visited)]
            average.copy_(moved)


def coalesced(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct indices of a sparse gradient, a column each, and its values there."""
    grad = grad.detach().to_sparse_coo().coalesce()
    indices = grad.indices()
    for axis, length in zip(indices, grad.shape, strict=False):
        least, most = map(int, axis.aminmax()) if len(axis) else (0, -1)
        if least < 0 or most >= length:  # torch does not check a sparse tensor that it is given
            raise outside(grad)
    return indices, grad.values()


def outside(grad: Tensor) -> IndexError:
    return IndexError(f"a sparse gradient has an index outside its shape, {grad.shape}")


def _conform(entry: dict[str, Any], key: str, param: Tensor, dtype: str, start: Any) -> None:
    """State in 8 bits is decoded, and encoded again, if it is laid out otherwise."""
    found, scales = entry.get(key), entry.pop(key + SCALE, None)
    wanted = blocks.new_scales(param) if dtype == "int8" else None
    if isinstance(found, Tensor) and found.dtype is torch.int8:
        require_shape(found, param, f"the state {key!r} of a parameter")
        like = blocks.new_scales(found)
        require_shape(scales, like, f"the state {key + SCALE!r} of a parameter")
        scales = scales.to(like.device, torch.float32).contiguous()
        if (
            wanted is not None
            and found.device == param.device
            and lies_like(local(found), dense_strides(local(param)))
        ):
            require_memory(local(found))
            entry[key + SCALE] = scales
            return
        codes, found = found, torch.empty_like(found, dtype=torch.float32)
        local(found).copy_(blocks.decoded(local(codes), local(scales), torch.float32))
    if wanted is None:
        entry[key] = _conformed(found, param, dtype, start, key)
        return
    if param.is_complex():
        raise ValueError("the state of a complex parameter cannot be int8")
    entry[key], entry[key + SCALE] = torch.zeros_like(param, dtype=torch.int8), wanted
    if found is not None or start:
        values = local(_conformed(found, param, "float32", start, key))
        blocks.encode(values, local(entry[key]), local(wanted), 0, 0)


def _conformed(found: Any, param: Tensor, dtype: str, start: Tensor | float, name: str) -> Tensor:
    """A piece of state with the shape, device and layout of its parameter."""
    wanted: torch.dtype = getattr(torch, dtype)
    if param.is_complex():
        if dtype == "bfloat16":
            raise ValueError("the state of a complex parameter cannot be bfloat16")
        wanted = wanted.to_complex()
    if found is None:
        if isinstance(start, Tensor):
            return torch.empty_like(param, dtype=wanted).copy_(start)
        return torch.full_like(
            param, start * (1 + 1j) if wanted.is_complex else start, dtype=wanted
        )
    require_shape(found, param, f"the state {name!r} of a parameter")
    part, x = local(found), local(param)
    require_memory(part)
    is_alike = (part.dtype, part.device, part.shape) == (wanted, x.device, x.shape)
    if is_alike and has_own_memory(part) == has_own_memory(x) and lies_like(part, dense_strides(x)):
        return found  # type: ignore[no-any-return]
    return torch.empty_like(param, dtype=wanted).copy_(
        found.to_dense() if found.is_sparse else found
    )


def require_shape(found: Any, param: Tensor, name: str) -> None:
    if not isinstance(found, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(found).__name__}")
    if found.shape != param.shape:
        raise ValueError(
            f"{name} has shape {tuple(found.shape)}, and should have {tuple(param.shape)}"
        )


def require_memory(tensor: Tensor) -> None:
    if has_own_memory(tensor) and tensor.layout == torch.strided and tensor.numel():
        end = int(tensor.storage_offset()) * tensor.element_size() + span(tensor)
        if tensor.untyped_storage().nbytes() < end or not (tensor.is_meta or tensor.data_ptr()):
            raise ValueError("the memory of a parameter, its gradient or its state has been freed")
