"""One Adam step through `Optimizer`, beside torch, optax and the speed of memory."""

import numpy as np

from benchmarks.timing import BLAS, duration, in_turn, row, seconds_a_call, table

SMALL = {"10": [10], "1e3": [1000], "1e4": [10_000], "1e5": [100_000], "200 × 1e3": [1000] * 200}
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
    header = ("BLAS threads", "Type", "Values", "Thalweg", "torch, fused", "optax, jitted", "Ratio")
    table("A small Adam step", *header)
    for blas, env in BLAS.items():
        for dtype in ("float32", "float64"):
            contenders = {f.__name__: (f, SMALL, dtype) for f in (ours, torch_fused, optax_jitted)}
            results = in_turn(contenders, env=env).values()
            for name in SMALL:
                own, *peers = times = [result[name] for result in results]
                row(blas, dtype, name, *map(duration, times), f"{min(peers) / own:.1f}")

    header = (
        "Check",
        "Type",
        "Values",
        "Thalweg",
        "streaming",
        "Share of its speed",
        "torch, fused",
    )
    table("A large Adam step", *header)
    for dtype in ("float32", "float64"):
        contenders = {"torch": (torch_fused, LARGE, dtype)}
        for check in ("skip", "allow"):
            contenders[check] = ours, LARGE, dtype, check
            contenders[f"{check} stream"] = streaming, LARGE, dtype, check == "skip"
        results = in_turn(contenders)
        for check, label in (("skip", "on"), ("allow", "off")):
            for name in LARGE:
                own, limit, peer = (
                    results[key][name] for key in (check, f"{check} stream", "torch")
                )
                share = f"{limit / own:.0%}"
                row(label, dtype, name, duration(own), duration(limit), share, duration(peer))
