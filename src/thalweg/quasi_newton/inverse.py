"""The formulas of BFGS's dense estimate H of the inverse Hessian, on any kind of array."""

from thalweg.ops import Real, sqrt, where


def first_scale(s_square: Real, y_square: Real, is_cautious: bool) -> Real:
    """The multiple of the identity to begin from, by a pair with sᵀy = 1. The larger one suits a
    model that is about to learn from many steps."""
    return 1 / y_square if is_cautious else sqrt(s_square) / sqrt(y_square)


def growth_of(promise: Real, curvature: Real) -> Real:
    """The σ of self-scaling. `promise` is sᵀH⁻¹s, the model's own curvature along the step."""
    return where(promise > curvature, promise / curvature, 1.0)


def partner_of_step(s: Real, image: Real, y_image: Real, curvature: Real, growth: Real) -> Real:
    """The w for which σH + s wᵀ + w sᵀ is the update σ (I − ρ s yᵀ) H (I − ρ y sᵀ) + ρ s sᵀ.

    ρ is 1 / `curvature`, `image` is ρHy, and `y_image` its product with y.
    """
    return (growth * y_image + 1) / (2 * curvature) * s - growth * image
