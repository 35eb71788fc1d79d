"""The messages between a measurement and whoever evaluates the objective for it."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from thalweg.box import Box
from thalweg.kernels.memory import Vector

Found = TypeVar("Found")


class Request(NamedTuple):
    """`size` points, which may be made as they are needed, and evaluated in any order."""

    points: Iterable[Vector]
    size: int
    with_gradients: bool = False


Sample: TypeAlias = tuple[float, Any]
"""A value, which may be NaN, and the gradient if it was asked for and there is one."""

Asking: TypeAlias = Generator[Request, list[Sample], Found]


class Site(NamedTuple):
    """The point that is measured. `jac` is None unless the user supplies the gradient."""

    x: Vector
    value: float
    jac: Vector | None
    box: Box | None
    eps: float
    """The precision of the objective's arithmetic."""
    noise: float
    """About how far its values here are off."""
    energy: float
    """The second difference that a probe should make: clear of the noise, and still local."""
