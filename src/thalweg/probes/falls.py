"""Formulas that probes and compiled routines share: a parabola, and the falls that do not count.

`gained` is the fall so far. `size` and `travel` are sums Σ cᵢ vᵢ² over the curvatures c: of x
itself, and of x − x0.
"""

from thalweg.ops import Real

DOUBLE, SINGLE = 2.0**-52, 2.0**-23
_SHARE_IN_SINGLE = 1e-14**0.6


def parabola(rise: Real, other_rise: Real, u: Real) -> tuple[Real, Real]:
    """The slope and the bend at 0, from the rises at 1 and at u."""
    half_bend = (other_rise / u - rise) / (u - 1)
    return rise - half_bend, 2 * half_bend


def unreachable(eps: float, gained: float, size: float, travel: float) -> float:
    """Nothing can be had below the rounding of x; and at an origin that has none, the way left must
    be tiny beside the way that x has come."""
    return max(16 * eps * eps * size, min(eps * eps * gained, eps * travel))


def negligible(eps: float, value: float, gained: float, resolved: float) -> float:
    """A tiny share of the fall so far. But a start far away must not excuse anything, so it is no
    more than what is `resolved`: some roundings of the value."""
    share = _SHARE_IN_SINGLE if eps == SINGLE else 1e-14
    return min(max(share * gained, 1e-6 * (eps * abs(value))), resolved)


def hidden_by_x(eps: float, gained: float, size: float, travel: float) -> float:
    """What the rounding of x may account for, at a point that no step improves."""
    depth = min((1e2 if eps == SINGLE else 1e8) * eps * gained, travel)
    return eps * (1e4 * eps * size + depth)


def hidden_by_noise(eps: float, value: float, gained: float, noise: float) -> float:
    """The same for the noise of the values, which must be slight beside the fall so far."""
    return 16 * max(min(noise, 1e-5 * gained), eps * abs(value))
