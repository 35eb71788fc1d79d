"""The few operations on vectors that a quasi-Newton iteration needs, and the search that uses them."""

import math
from typing import Protocol

from thalweg.quasi_newton import line_search
from thalweg.quasi_newton.line_search import Sample


class Space(Protocol):
    """A point, its gradient, a direction and a trial point, wherever their vectors live."""

    has_curvature: bool
    """Whether the direction rests on any earlier step."""

    def aim(self, first_scale: float) -> float:
        """Learn from the last step, choose a direction, and return the slope along it.

        With no curvature to go by, the direction is −first_scale · g, projected. The step 1 is
        within the bounds.
        """

    def place(self, step: float) -> float:
        """Put the trial point along the direction. Returns the largest change of a variable."""

    def evaluate(self, ceiling: float) -> tuple[float, float]:
        """The value and the slope at the trial point. Above `ceiling` the slope may be NaN."""

    def longest_step(self) -> float:
        """The longest step that stays within the bounds."""

    def accept(self, y_scale: float) -> None:
        """Move to the trial point. The change of the gradient is learnt times `y_scale`."""

    def forget(self) -> None:
        """Drop all that is known of the curvature."""


def search(
    space: Space, value: float, slope: float, noise: float, refused: list[Sample]
) -> Sample | None:
    """An acceptable trial, if there is one; the trial point is then there.

    The trials that were not acceptable are appended to `refused`.
    """
    state, longest = line_search.begin(value, slope, noise), math.inf
    while not line_search.is_spent(state):
        move = space.place(state.step)
        if move == 0 and state.high.step < math.inf:
            return None
        if move == 0:  # too short to change x, so nothing is learnt by a call
            trial = value, slope
        elif move < math.inf:
            trial = space.evaluate(line_search.ceiling(state))
        else:
            trial = math.nan, math.nan
        if line_search.accepts(state, *trial, longest) and move:
            return Sample(state.step, *trial)
        if state.trials == 0 and trial[1] < 0:
            longest = max(space.longest_step(), 1.0)
            if line_search.accepts(state, *trial, longest) and move:
                return Sample(state.step, *trial)
        refused.append(Sample(state.step, *trial))
        state = line_search.advance(state, *trial, longest)
        if not state.low.step < state.step < state.high.step:
            return None
    return None
