"""How a first-order run has been going lately, for the advice at its end."""

import math
from dataclasses import dataclass

_SHORTEST_WINDOW = 10


@dataclass(slots=True)
class _Window:
    first_fun: float
    steps_left: int
    last_fun: float = math.nan
    least_gradient: float = math.inf
    promised: float = 0.0


class Trend:
    """Compares what the gradients promised over a window of steps with what the objective did.

    Steps that are short for the curvature keep nearly all of the promise. Steps that overshoot
    keep none of it. Windows grow with the run, to about an eighth of it.
    """

    def __init__(self, fun: float) -> None:
        self._steps = 0
        self._open = _Window(fun, _SHORTEST_WINDOW)
        self._closed: list[_Window] = []

    def add(self, fun: float, grad_norm: float, predicted_change: float) -> None:
        window = self._open
        window.promised -= predicted_change
        if grad_norm < window.least_gradient:
            window.least_gradient = grad_norm
        window.steps_left -= 1
        self._steps += 1
        if not window.steps_left:
            window.last_fun = fun
            self._closed = [*self._closed[-2:], window]
            self._open = _Window(fun, max(_SHORTEST_WINDOW, self._steps // 8))

    def advice(self, lr: float) -> str:
        if len(self._closed) < 3:
            return "Allow it more steps."
        earliest, *recent = self._closed
        promised = sum(window.promised for window in recent)
        gained = recent[0].first_fun - recent[-1].last_fun
        is_closing_in = recent[-1].least_gradient < earliest.least_gradient / 2
        if gained > 0.7 * promised > 0 and not is_closing_in:
            return f"It is still falling steadily: allow more steps, or raise the rate ({lr:.3g})."
        if gained < 0.02 * promised and not is_closing_in:
            return (
                f"It hovers: at a rate of {lr:.3g} the steps overshoot, so the rate is too high to "
                "settle. Lower it, or let it decay with a schedule or ReduceOnPlateau."
            )
        return "It is still improving: allow more steps."
