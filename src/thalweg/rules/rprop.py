"""Rprop: a length of step for each variable, set by the signs of its gradients."""

from collections.abc import Mapping

from thalweg.ops import Real, clip, sign, where
from thalweg.rules.base import AMOUNT, Names, Rule, Scheduled
from thalweg.schedules import Hyper
from thalweg.settings import NON_NEGATIVE, POSITIVE, setting


class Rprop(Rule):
    """Lengthens a step while the gradient keeps its sign (Riedmiller and Braun, 1993).

    `lr` is the first length, `etas` shrink and grow it, and `step_sizes` bound it.
    """

    lr: Hyper = setting(AMOUNT, default=1e-2)
    etas: tuple[Hyper, Hyper] = setting(Scheduled(POSITIVE, 2), default=(0.5, 1.2))
    step_sizes: tuple[Hyper, Hyper] = setting(Scheduled(NON_NEGATIVE, 2), default=(1e-6, 50))

    def __post_init__(self) -> None:
        super().__post_init__()
        down, up = (eta(0) if callable(eta) else eta for eta in self.etas)
        if not down < 1 < up:
            raise ValueError(f"Rprop's etas must be below 1 and above 1, not {down} and {up}")
        least, most = (size(0) if callable(size) else size for size in self.step_sizes)
        if least > most:
            raise ValueError(f"Rprop's step_sizes must be in order, not {least} and {most}")

    def initial_state(self) -> Mapping[str, float]:
        return {"prev": 0.0, "step_size": 0.0}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        turn = g * s.prev
        factor = where(turn > 0, h.etas[1], where(turn < 0, h.etas[0], 1))
        s.step_size = clip(where(h.t == 1, h.lr, s.step_size) * factor, *h.step_sizes)
        s.prev = where(turn < 0, 0, g)
        return -sign(s.prev) * s.step_size
