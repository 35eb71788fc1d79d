"""Rules whose answer is an average of their iterates."""

from collections.abc import Mapping
from typing import Any

from thalweg.ops import Real, maximum, minimum, sqrt, where
from thalweg.rules.adam import corrected
from thalweg.rules.base import AMOUNT, BETAS, Names, Rule, Scalar, mix, weight_decay
from thalweg.rules.options import toward
from thalweg.schedules import Hyper
from thalweg.settings import one_of, setting


class ScheduleFreeAdamW(Rule):
    """AdamW that needs no schedule, and so no horizon (Defazio et al., 2024).

    It steps a sequence z, and keeps its average. The parameters lie between the two, a share β₁ of
    the way to the average. Evaluate and save the average, which is read as any other is.
    """

    lr: Hyper = setting(AMOUNT, default=2.5e-3)
    betas: tuple[Hyper, Hyper] = setting(BETAS, default=(0.9, 0.999))
    eps: Hyper = setting(AMOUNT, default=1e-8)
    weight_decay: Hyper = setting(AMOUNT, default=0.0)
    warmup_steps: Hyper = setting(AMOUNT, default=0.0)
    average: Any = setting(one_of("mean"), default="mean", kw_only=True)
    moves_average = True

    def initial_state(self) -> Mapping[str, float]:
        return {"v": 0.0, "lr_max": Scalar(0), "weight_sum": Scalar(0), "beta": Scalar(0)}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        b1, b2 = h.betas
        rate = h.lr * minimum(h.t / maximum(h.warmup_steps, 1), 1)
        s.lr_max = maximum(s.lr_max, rate)
        s.weight_sum = s.weight_sum + s.lr_max**2
        share = s.lr_max**2 / where(s.weight_sum > 0, s.weight_sum, 1)
        s.v = mix(s.v, g * g, b2)
        step = g / (sqrt(corrected(s.v, b2, h.t)) + h.eps)
        step = step + h.weight_decay * x if self.weight_decay else step
        # Both are measured from x, which with the average gives z away.
        lag = s.average - x
        lead = -s.beta / (1 - s.beta) * lag - rate * step
        moved = share * (lead - lag)
        s.average, s.beta = s.average + moved, b1
        return mix(lag + moved, lead, b1)


class ASGD(Rule):
    """Descent at a falling rate; `ax` averages it after `t0` steps (Polyak and Juditsky, 1992)."""

    lr: Hyper = setting(AMOUNT, default=1e-2)
    lambd: Hyper = setting(AMOUNT, default=1e-4)
    alpha: Hyper = setting(AMOUNT, default=0.75)
    t0: Hyper = setting(AMOUNT, default=1e6)
    weight_decay: Hyper = setting(AMOUNT, default=0.0)

    def initial_state(self) -> Mapping[str, float]:
        return {"ax": 0.0, "eta": Scalar(0), "mu": Scalar(1)}

    def update(self, x: Real, g: Real, s: Names, h: Names) -> Real:
        g, _ = weight_decay(self, x, g, h)
        delta = -where(h.t == 1, h.lr, s.eta) * (g + h.lambd * x)
        s.ax = toward(s.ax, x + delta, s.mu)
        s.eta, s.mu = h.lr / (1 + h.lambd * h.lr * h.t) ** h.alpha, 1 / maximum(h.t - h.t0, 1)
        return delta
