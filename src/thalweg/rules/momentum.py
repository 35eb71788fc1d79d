"""Rules that follow the gradient, or a running sum of it."""

from collections.abc import Mapping

from thalweg.ops import Real, sign, where
from thalweg.rules.base import AMOUNT, BETAS, Names, Rule, Scheduled, mix, weight_decay
from thalweg.schedules import Hyper
from thalweg.settings import FRACTION, SWITCH, setting


class SGD(Rule):
    """Gradient descent, with Polyak's or Nesterov's momentum.

    v ← momentum · v + (1 − dampening) · g, where the first v is g; then x ← x − lr · v.
    """

    lr: Hyper = setting(AMOUNT, default=1e-3)
    momentum: Hyper = setting(Scheduled(FRACTION), default=0.0)
    nesterov: bool = setting(SWITCH, default=False)
    dampening: Hyper = setting(Scheduled(FRACTION), default=0.0, kw_only=True)
    weight_decay: Hyper = setting(AMOUNT, default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("SGD's nesterov needs a momentum above 0 and no dampening")

    def initial_state(self) -> Mapping[str, float]:
        return {"v": 0.0} if self.momentum else {}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        g, _ = weight_decay(self, x, g, h)
        if not self.momentum:
            return -h.lr * g
        s.v = h.momentum * s.v + where(h.t == 1, 1, 1 - h.dampening) * g
        return -h.lr * (g + h.momentum * s.v if self.nesterov else s.v)


class Lion(Rule):
    """Steps of one size, along the sign of a mix of gradient and momentum (Chen et al., 2023).

    Its weight decay is decoupled.
    """

    lr: Hyper = setting(AMOUNT, default=1e-4)
    betas: tuple[Hyper, Hyper] = setting(BETAS, default=(0.9, 0.99))
    weight_decay: Hyper = setting(AMOUNT, default=0.0)
    decoupled_weight_decay = True

    def initial_state(self) -> Mapping[str, float]:
        return {"m": 0.0}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        g, shrink = weight_decay(self, x, g, h)
        b1, b2 = h.betas
        direction = sign(mix(s.m, g, b1))
        s.m = mix(s.m, g, b2)
        return shrink - h.lr * direction
