"""The interface between a quasi-Newton run and its vectors."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from thalweg.asking import Asking
from thalweg.quasi_newton.line_search import Sample


class Failure(NamedTuple):
    """A search that found nothing: the slope that it started with, and the trials that it made."""

    slope: float
    trials: list[Sample]


Report: TypeAlias = tuple[float, int, float, float, float]
"""Of a step: its length along d; the trials that were refused; the `surplus` over what the slopes
promised; and the value and the size of the projected gradient at its end."""


class Space(Protocol):
    """A point and a model of the curvature, wherever their vectors live.

    An implementation supplies four operations on vectors, and leaves the rest to `line_search` and
    `recursion`: x + step · d; the slope g · d, with the largest component of g; the history's
    products with three vectors; and a weighted sum of the history.
    """

    is_dense: bool
    """Whether the model is a whole matrix."""
    grad_norm: float
    """As of the last `take_gradient`; a step reports its own."""

    @property
    def position(self) -> Any:
        """The point, where it lives. `x`, `g` and `d` are NumPy vectors, and may be fetched."""

    @property
    def x(self) -> Any: ...

    @property
    def g(self) -> Any: ...

    @property
    def d(self) -> Any:
        """The direction of the last search."""

    @property
    def has_curvature(self) -> bool:
        """Whether the direction rests on any earlier step."""

    def step(self, noise: float) -> Asking[Report | Failure]:
        """Learn from the last step, choose a direction, search along it and move there.

        `noise` is the rounding error of the objective's values.
        """

    @property
    def widths(self) -> Any:
        """The model's 1 / √curvature: a NumPy vector, or one number for all variables."""

    def restart(self, scale: float, widths: Any = None) -> None:
        """Drop all that is known of the curvature. The next direction is −scale · widths² · g,
        projected. The widths stay as they were unless new ones are given."""

    def doubts_widths(self) -> bool:
        """Whether the last steps suggest that the variables' scales should be measured."""

    def assume(self, inverse: Any) -> None:
        """For a dense model: go on from this inverse Hessian."""

    def promise(self) -> float:
        """For a dense model: the fall that it expects of its next step."""

    def aim_along(self, d: Any) -> None:
        """Search along a NumPy vector next."""

    def jump(self, x: Any, value: float, g: Any) -> None:
        """Move to a point in NumPy vectors, as a step does."""

    def take_gradient(self, g: Any) -> None:
        """Replace the gradient at x."""

    def relocate(self, x: Any, value: float, g: Any) -> None:
        """Keep the curvature, and go on from NumPy vectors or ones like `position`."""

    def snapshot(self) -> dict[str, Any]:
        """All but the point. It may be taken in the middle of a search, which then starts again."""

    def restore(self, saved: Mapping[str, Any]) -> None: ...

    def inverse_hessian(self) -> Any: ...
