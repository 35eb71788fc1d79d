"""The interface between a quasi-Newton run and its vectors."""

from typing import Any, NamedTuple, Protocol

from thalweg.quasi_newton.line_search import Sample


class Failure(NamedTuple):
    """A search that found nothing: the slope that it started with, and the trials that it made."""

    slope: float
    trials: list[Sample]


class Space(Protocol):
    """A point and a model of the curvature, wherever their vectors live.

    An implementation supplies four operations on vectors, and leaves the rest to `line_search` and
    `recursion`: x + step · d; the slope g · d, with the largest component of g; the history's
    products with three vectors; and a weighted sum of the history.
    """

    x: Any
    g: Any
    d: Any
    """The direction of the last search."""
    value: float
    grad_norm: float

    @property
    def has_curvature(self) -> bool:
        """Whether the direction rests on any earlier step."""

    def step(self, noise: float) -> Failure | None:
        """Learn from the last step, choose a direction, search along it and move there.

        `noise` is the rounding error of the objective's values.
        """

    def last_step(self) -> tuple[float, float, float, float]:
        """Its length along d; the largest change of a variable; the `surplus` over what the
        slopes promised; and the inverse of the least curvature along the recent steps."""

    def restart(self, scale: float) -> None:
        """Drop all that is known of the curvature. The next direction is −scale · g, projected."""

    def take_gradient(self, g: Any) -> None:
        """Replace the gradient at x."""

    def inverse_hessian(self) -> Any: ...
