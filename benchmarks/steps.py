"""A large Adam step through `Optimizer`, beside the speed of memory."""

import numpy as np

from benchmarks.timing import duration, in_turn, row, seconds_a_call, table

LARGE = {"1e6": [10**6], "1e7": [10**7], "1e8": [10**8]}


def arrays(sizes, dtype):
    noise = np.random.default_rng(0).standard_normal(100_000, dtype)
    return [np.resize(noise, size) for size in sizes]


def _each(make_step, cases, dtype):
    return {
        name: seconds_a_call(make_step(arrays(sizes, dtype), arrays(sizes, dtype)))
        for name, sizes in cases.items()
    }


def ours(cases, dtype, nonfinite="skip"):
    import thalweg as tw

    def make_step(params, grads):
        optimizer = tw.Optimizer(params, tw.Adam(nonfinite=nonfinite))
        return lambda: optimizer.step(grads)

    return _each(make_step, cases, dtype)


def streaming(cases, dtype, with_check):
    """Moves the bytes that a step moves, on all cores and with no real work: four arrays in and
    three out, after a first read of the gradient if the step checks it."""
    import numba

    @numba.njit(parallel=True)
    def stream(x, g, m, v, bits):
        seen = 0
        for i in numba.prange(bits.size):
            seen += bits[i]
        for i in numba.prange(x.size):
            x[i] += g[i]
            m[i] += g[i]
            v[i] += g[i]
        return seen

    def make_step(params, grads):
        (x,), (g,) = params, grads
        operands = x, g, x.copy(), x.copy(), g.view(np.int64)[: None if with_check else 0]
        return lambda: stream(*operands)

    return _each(make_step, cases, dtype)


def main():
    contenders = {
        "Thalweg": (ours, LARGE, "float32"),
        "A bare loop": (streaming, LARGE, "float32", True),
        '`nonfinite="allow"`': (ours, LARGE, "float32", "allow"),
        "Its bare loop": (streaming, LARGE, "float32", False),
    }
    table("A large Adam step", "Values", *contenders)
    results = in_turn(contenders).values()
    for name in LARGE:
        row(name, *(duration(times[name]) for times in results))
