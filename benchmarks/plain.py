"""The NumPy back end, beside torch's default Adam and SciPy's L-BFGS-B."""

import time

import numpy as np

from benchmarks.quasi_newton import _ours, _scipy, chain, rosenbrock
from benchmarks.timing import Timed, duration, in_turn, row, seconds_a_call, table

NUMPY = {"THALWEG_BACKEND": "numpy"}
SIZES = {f"1e{k}": [10**k] for k in (3, 5, 6, 7)} | {"200 × 1e3": [1000] * 200}


def _gradients(sizes, dtype):
    return [np.random.default_rng(0).standard_normal(size, dtype) for size in sizes]


def our_steps(dtype):
    import thalweg as tw

    def time_one(grads):
        optimizer = tw.Optimizer(list(map(np.zeros_like, grads)), tw.Adam())
        return seconds_a_call(lambda: optimizer.step(grads))

    return {name: time_one(_gradients(sizes, dtype)) for name, sizes in SIZES.items()}


def torch_steps(dtype):
    import torch

    def time_one(grads):
        params = [torch.from_numpy(np.zeros_like(grad)) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.from_numpy(grad)
        return seconds_a_call(torch.optim.Adam(params).step)

    return {name: time_one(_gradients(sizes, dtype)) for name, sizes in SIZES.items()}


def search(is_ours, size, bounded):
    fun, x0, bounds = (rosenbrock if size < 1000 else chain)(size, bounded)
    solve = _ours if is_ours else _scipy
    solve(fun, x0, bounds, 2)
    timed, started = Timed(fun), time.perf_counter()
    solve(timed, x0, bounds, 50)
    return {"outside": (time.perf_counter() - started - timed.seconds) / timed.calls}


def main():
    table("An Adam step on NumPy", "Type", *SIZES)
    own, peer = in_turn(
        {0: (our_steps, "float32"), 1: (torch_steps, "float32")}, env=NUMPY
    ).values()
    row("float32", *(f"{duration(own[n])} ({peer[n] / own[n]:.2f}×)" for n in SIZES))
    sizes = 3, 200, 100_000
    table("L-BFGS-B on NumPy", "Bounds", *(f"{size:,}" for size in sizes))
    for bounded in (False, True):
        cells = []
        for size in sizes:
            both = {is_ours: (search, is_ours, size, bounded) for is_ours in (True, False)}
            own, peer = (times["outside"] for times in in_turn(both, env=NUMPY).values())
            cells.append(f"{duration(own)} ({peer / own:.2f}×)")
        row("some" if bounded else "none", *cells)
