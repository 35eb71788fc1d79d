"""The L-BFGS direction, from inner products alone (Chen, Wang and Zhou, 2014).

The history is a ring of `memory` pairs. Its vectors are numbered w[2j] = s[j], the step, and
w[2j + 1] = y[j], the change of the gradient. The two-loop recursion then runs on the weights of
those vectors, and never touches the vectors themselves. So an iteration reads the history twice,
once for the products and once for the sum, and sharded vectors need one all-reduce.

No turn of either loop branches on a value, so JAX can trace them as they stand.
"""

import math

from thalweg.ops import Real, put, row_dot, where


def next_slot(newest: Real, memory: int) -> Real:
    return where(newest + 1 < memory, newest + 1, 0)


def is_sound(curvature: Real) -> Real:
    """Whether a pair with this sᵀy, or this sᵀy / yᵀy, may join a model."""
    return (curvature > 0) & (curvature < math.inf)


def weights(gram: Real, products: Real, newest: Real, count: Real, scale: Real, out: Real) -> Real:
    """Weights c such that the direction is −scale · g + Σ c[k] w[k].

    `gram[k, l]` is w[k] · w[l] and `products[k]` is w[k] · g; they must be finite even for slots
    that are not in use. The last `count` pairs up to slot `newest` are in use, and the estimate of
    the inverse Hessian starts from `scale` times the identity. `out` must hold zeros.
    """
    for age in range(count):
        out = weigh_change(age, gram, products, newest, count, scale, out)
    for age in range(count - 1, -1, -1):
        out = weigh_step(age, gram, products, newest, count, scale, out)
    return out


def weigh_change(
    age: Real, gram: Real, products: Real, newest: Real, count: Real, scale: Real, out: Real
) -> Real:
    """A turn of the first loop, which sets the weight of one y."""
    s = 2 * where(age <= newest, newest - age, newest - age + len(products) // 2)
    curvature = where(age < count, gram[s, s + 1], 1.0)
    alpha = (scale * products[s] - row_dot(gram, s, out)) / curvature
    return put(out, s + 1, where(age < count, alpha, 0.0))


def weigh_step(
    age: Real, gram: Real, products: Real, newest: Real, count: Real, scale: Real, out: Real
) -> Real:
    """A turn of the second loop, which sets the weight of one s."""
    s = 2 * where(age <= newest, newest - age, newest - age + len(products) // 2)
    curvature = where(age < count, gram[s, s + 1], 1.0)
    beta = (scale * products[s + 1] - row_dot(gram, s + 1, out)) / curvature
    return put(out, s, where(age < count, beta - out[s + 1] / scale, 0.0))
