"""SciPy's robust losses, as changes to the residuals, after which a fit is one of plain squares."""

from collections.abc import Callable
from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.settings import POSITIVE, Settings, one_of, setting

Rho = Callable[[Vector], Any]
"""From z, the square of a residual over `f_scale`, to ρ(z) and its first two derivatives."""


def _huber(z: Vector) -> Any:
    root, is_far = np.sqrt(np.maximum(z, 1)), z > 1
    return np.where(is_far, 2 * root - 1, z), 1 / root, np.where(is_far, -0.5 / root**3, 0)


def _soft_l1(z: Vector) -> Any:
    root = np.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, -0.5 / root**3


def _cauchy(z: Vector) -> Any:
    return np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2


def _arctan(z: Vector) -> Any:
    return np.arctan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2


LOSSES: dict[str, Rho] = {
    "huber": _huber,
    "soft_l1": _soft_l1,
    "cauchy": _cauchy,
    "arctan": _arctan,
}


def _loss(_: str, given: Any) -> Any:
    return given if callable(given) else one_of("linear", *LOSSES)("loss", given)


class LevenbergMarquardt(Settings):
    """The method of `least_squares`, which minimises Σ f_scale² ρ(r² / f_scale²)."""

    loss: str | Rho = setting(_loss, default="linear")
    f_scale: float = setting(lambda _, given: POSITIVE("f_scale", given), default=1.0)

    @np.errstate(all="ignore")
    def rho(self, residuals: Vector) -> Any:
        function = self.loss if callable(self.loss) else LOSSES[self.loss]
        return function(np.square(residuals / self.f_scale))

    @np.errstate(all="ignore")
    def softened(self, residuals: Vector) -> Vector:
        """Residuals whose squares are the loss."""
        return np.asarray(np.copysign(self.f_scale * np.sqrt(self.rho(residuals)[0]), residuals))

    @np.errstate(all="ignore")
    def slopes(self, residuals: Vector) -> Any:
        """Of those, by the residuals."""
        value, slope, _ = self.rho(residuals)
        found = slope * np.abs(residuals / self.f_scale) / np.sqrt(value)
        return np.where(value > 0, found, np.sqrt(slope))

    def variance(self, residuals: Vector, rank: int) -> float:
        """What (JᵀJ)⁻¹ is multiplied by, for the covariance of a robust fit (Huber, 1981, 7.6)."""
        _, slope, bend = self.rho(residuals)
        pulls, bends = slope * residuals, slope + 2 * bend * np.square(residuals / self.f_scale)
        if not bends.mean() > 0:
            return np.inf
        correction = 1 + rank / len(residuals) * bends.var() / bends.mean() ** 2
        return float(correction**2 * (pulls @ pulls) / (len(pulls) - rank) / bends.mean() ** 2)
