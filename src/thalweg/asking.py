"""The messages between a solver and whoever evaluates the objective for it.

A solver never calls the objective. Its work is a generator, which asks by yielding one of these,
is told the answer through `send`, and returns what it found.
"""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

type Answer = tuple[float, Any]
"""A value, which may be NaN, and the gradient or None."""


class Trial(NamedTuple):
    """A point that the run may move to. It gets an `Answer`."""

    x: Any
    copy: Any
    """Of x, for the objective to keep."""
    ceiling: float
    """No gradient is wanted if the value is above this."""
    can_retreat: bool = True
    """Whether an arithmetic error may count as NaN."""


class Request(NamedTuple):
    """`size` points to measure by, which may be made as they are needed and evaluated in any order.
    It gets a list of `Answer`s."""

    points: Iterable[Any]
    size: int
    with_gradients: bool = False


class ResidualRequest(NamedTuple):
    """Points, a row each, whose residuals are to be written to the first rows of `out`."""

    points: Any
    out: Any
    is_trial: bool = False
    """Whether it is one point, that the run may move to."""


class JacobianRequest(NamedTuple):
    """It gets the user's Jacobian: an array, a sparse matrix or an operator."""

    x: Any


type Asking[Found] = Generator[Trial | Request | ResidualRequest | JacobianRequest, Any, Found]
