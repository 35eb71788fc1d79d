"""The point that a probe measures around."""

from typing import NamedTuple

from thalweg.box import Box
from thalweg.kernels.memory import Vector


class Site(NamedTuple):
    """`jac` is None unless the user supplies the gradient."""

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
