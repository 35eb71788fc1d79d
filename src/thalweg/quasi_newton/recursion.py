"""The L-BFGS direction, from inner products alone (Chen, Wang and Zhou, 2014).

The history is a ring of `memory` pairs. Its vectors are numbered w[2j] = s[j], the step, and
w[2j + 1] = y[j], the change of the gradient. The two-loop recursion then runs on the weights of
those vectors, and never touches the vectors themselves. So an iteration reads the history twice,
once for the products and once for the sum, and sharded vectors need one all-reduce.

Loop bounds are fixed and nothing branches on a value, so JAX can trace this as it stands.
"""

from thalweg.ops import Real, put, row_dot, where


def weights(gram: Real, products: Real, newest: Real, count: Real, scale: Real, out: Real) -> Real:
    """Weights c such that the direction is −scale · g + Σ c[k] w[k].

    `gram[k, l]` is w[k] · w[l] and `products[k]` is w[k] · g; they must be finite even for slots
    that are not in use. The last `count` pairs up to slot `newest` are in use, and the estimate of
    the inverse Hessian starts from `scale` times the identity. `out` must hold zeros.
    """
    memory = len(products) // 2
    for age in range(memory):
        s = 2 * where(age <= newest, newest - age, newest - age + memory)
        curvature = where(age < count, gram[s, s + 1], 1.0)
        alpha = (scale * products[s] - row_dot(gram, s, out)) / curvature
        out = put(out, s + 1, where(age < count, alpha, 0.0))
    for age in range(memory - 1, -1, -1):
        s = 2 * where(age <= newest, newest - age, newest - age + memory)
        curvature = where(age < count, gram[s, s + 1], 1.0)
        beta = (scale * products[s + 1] - row_dot(gram, s + 1, out)) / curvature
        out = put(out, s, where(age < count, beta - out[s + 1] / scale, 0.0))
    return out
