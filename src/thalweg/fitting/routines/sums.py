"""The inner product of long vectors, in eight partial sums that a processor takes at once."""

from typing import Any

import numpy as np

from thalweg.kernels.native.routines.portable import interpreted_as


def _by_numpy(a: Any, b: Any) -> Any:
    products, whole = a * b, len(a) & ~7
    s = np.add.reduce(products[:whole].reshape(-1, 8), 0, initial=0.0).tolist()
    total = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]))
    for product in products[whole:].tolist():
        total += product
    return np.float64(total)


@interpreted_as(_by_numpy)
def long_dot(a: Any, b: Any) -> Any:
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = 0.0
    for block in range(len(a) >> 3):
        i = 8 * block
        s0, s1 = s0 + a[i] * b[i], s1 + a[i + 1] * b[i + 1]
        s2, s3 = s2 + a[i + 2] * b[i + 2], s3 + a[i + 3] * b[i + 3]
        s4, s5 = s4 + a[i + 4] * b[i + 4], s5 + a[i + 5] * b[i + 5]
        s6, s7 = s6 + a[i + 6] * b[i + 6], s7 + a[i + 7] * b[i + 7]
    total = ((s0 + s4) + (s2 + s6)) + ((s1 + s5) + (s3 + s7))
    for i in range(len(a) & ~7, len(a)):
        total += a[i] * b[i]
    return total
