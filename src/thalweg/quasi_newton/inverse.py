"""The formulas of BFGS's dense estimate H of the inverse Hessian, on any kind of array."""

from typing import Any

from thalweg.ops import Real, sqrt, where


def first_scale(s_square: Real, y_square: Real, is_cautious: bool) -> Real:
    """The multiple of the identity to begin from, by a pair with sᵀy = 1. The larger one suits a
    model that is about to learn from many steps."""
    return 1 / y_square if is_cautious else sqrt(s_square) / sqrt(y_square)


def growth_of(promise: Real, curvature: Real) -> Real:
    """The σ of self-scaling. `promise` is sᵀH⁻¹s, the model's own curvature along the step."""
    return where(promise > curvature, promise / curvature, 1.0)


def weight_of_step(y_image: Real, curvature: Real) -> Real:
    """With ρ = 1 / sᵀy and `y_image` = σρ yᵀHy, let w be this multiple of s, less σρ Hy. Then
    σH + s wᵀ + w sᵀ is the update σ (I − ρ s yᵀ) H (I − ρ y sᵀ) + ρ s sᵀ."""
    return (y_image + 1) / (2 * curvature)


def factors(xp: Any, image: Any, s: Any, y: Any, curvature: Real, growth: Real) -> tuple[Any, Any]:
    """Matrices whose product is s wᵀ + w sᵀ, from the `image` Hy."""
    image = image * (growth / curvature)
    w = weight_of_step(y @ image, curvature) * s - image
    rows = xp.concatenate([s, w, s]).reshape(3, -1)
    return rows[:2].T, rows[1:]
