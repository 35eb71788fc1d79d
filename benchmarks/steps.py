"""One Adam step through `Optimizer`, beside torch, optax and the speed of memory."""

import numpy as np

from benchmarks.timing import BLAS, duration, in_turn, row, seconds_a_call, table

SMALL = {"10": [10], "1e3": [1000], "1e4": [10_000], "1e5": [100_000], "200 × 1e3": [1000] * 200}
LARGE = {"1e6": [10**6], "1e7": [10**7], "1e8": [10**8]}


def arrays(sizes, dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(size, dtype) for size in sizes]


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


def torch_fused(cases, dtype):
    import torch

    def make_step(params, grads):
        tensors = [torch.from_numpy(p) for p in params]
        for tensor, g in zip(tensors, grads, strict=True):
            tensor.grad = torch.from_numpy(g)
        return torch.optim.Adam(tensors, fused=True).step

    return _each(make_step, cases, dtype)


def optax_jitted(cases, dtype):
    import jax
    import optax

    jax.config.update("jax_enable_x64", dtype == "float64")
    adam = optax.adam(1e-3)

    def update(carry, grads):
        updates, state = adam.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    def make_step(params, grads):
        params, grads = jax.tree.map(jax.numpy.array, (params, grads))
        carry, jitted = (params, adam.init(params)), jax.jit(update, donate_argnums=0)

        def step():
            nonlocal carry
            carry = jitted(carry, grads)
            carry[0][0].block_until_ready()

        return step

    return _each(make_step, cases, dtype)


def streaming(cases, dtype):
    """Reads four arrays and writes three, as Adam must, on all cores and with no real work."""
    import numba

    @numba.njit(parallel=True)
    def stream(x, g, m, v):
        for i in numba.prange(x.size):
            x[i] += g[i]
            m[i] += g[i]
            v[i] += g[i]

    def make_step(params, grads):
        operands = params[0], grads[0], params[0].copy(), params[0].copy()
        return lambda: stream(*operands)

    return _each(make_step, cases, dtype)


def main():
    header = ("BLAS threads", "Type", "Values", "Thalweg", "torch, fused", "optax, jitted", "Ratio")
    table("A small Adam step", *header)
    for blas, env in BLAS.items():
        for dtype in ("float32", "float64"):
            contenders = {f.__name__: (f, SMALL, dtype) for f in (ours, torch_fused, optax_jitted)}
            results = in_turn(contenders, env=env).values()
            for name in SMALL:
                own, *peers = times = [result[name] for result in results]
                row(blas, dtype, name, *map(duration, times), f"{min(peers) / own:.1f}")

    header = ("Thalweg", "without the check", "streaming", "torch, fused")
    table("A large Adam step", "Type", "Values", *header, "Of streaming", "Without the check")
    for dtype in ("float32", "float64"):
        contenders = {
            "ours": (ours, LARGE, dtype),
            "unchecked": (ours, LARGE, dtype, "allow"),
            "stream": (streaming, LARGE, dtype),
            "torch": (torch_fused, LARGE, dtype),
        }
        results = in_turn(contenders).values()
        for name in LARGE:
            own, unchecked, limit, _ = times = [result[name] for result in results]
            row(
                dtype, name, *map(duration, times), f"{limit / own:.0%}", f"{limit / unchecked:.0%}"
            )
