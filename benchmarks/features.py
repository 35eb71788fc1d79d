"""The quasi-Newton methods through every front end, and what bounds, finite differences, sparse
gradients, callbacks and checkpoints cost, on the problem of `everything`."""

import functools
import importlib
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.everything import by_turns, compare, loss_of, outside, stepping, warm
from benchmarks.timing import duration, in_turn, row, table

SIZES = {"small": 37, "large": 400_003}
FEWER = {"small": 11, "large": 701}
"""For a dense matrix, and for differences."""
STEPS = 40
SPARSE = "SparseAdam", "Adagrad", "SGD", "SGD with momentum"
TABLES = {"small": (997, 31, 12), "medium": (50_021, 1031, 64), "large": (500_009, 20_011, 96)}
"""The rows of a table, those of its gradient, and their width."""
CASES = {
    "L-BFGS-B": {},
    "with bounds": {"bounds": (-0.7, 1.1)},
    "with finite differences": {"jac": None},
    "with a callback": {"callback": True},
    "with a checkpoint": {"checkpoint": True},
    "BFGS": {"method": "BFGS"},
}


def ours(fun, x0, method="L-BFGS-B", callback=None, checkpoint=None, **rest):
    import thalweg as tw

    watch = callback and (lambda run: run.x)
    tw.minimize(fun, x0, method, max_steps=STEPS, callback=watch, checkpoint=checkpoint, **rest)


def scipy(fun, x0, method="L-BFGS-B", bounds=None, callback=None, checkpoint=None, **rest):
    """Its checkpoint is x alone, written at the end and not flushed."""
    from scipy.optimize import Bounds, minimize

    options = {"maxiter": STEPS, "gtol": 0}
    options |= {} if method == "BFGS" else {"ftol": 0, "maxfun": 10**6}
    box, watch = bounds and Bounds(*bounds), callback and (lambda x: x)
    if rest.pop("is_ours", False):
        module = importlib.import_module("thalweg.scipy")
        method = module.bfgs if method == "BFGS" else module.lbfgsb
    result = minimize(fun, x0, method=method, bounds=box, callback=watch, options=options, **rest)
    if checkpoint:
        np.save(checkpoint, result.x)


def genoxide(fun, x0, jac, bounds=None):
    import genoxide as gx

    space = gx.Real(bounds or (-1e9, 1e9), length=x0.size)
    unlimited = {"gradient_tolerance": 0, "function_tolerance": 0}
    method = gx.Lbfgsb(space, initial_genome=x0, objective="minimize", **unlimited)
    method.run(fun, gradient=jac, generations=STEPS)


SOLVERS = {
    "`minimize`": (ours, list(CASES)),
    "`thalweg.scipy`": (
        functools.partial(scipy, is_ours=True),
        [case for case in CASES if "checkpoint" not in case],
    ),
    "SciPy": (scipy, list(CASES)),
    "genoxide": (genoxide, list(CASES)[:2]),
}


def numpy_runs(solver):
    solve, cases = SOLVERS[solver]

    def measure(case, size):
        options = {"jac": True} | CASES[case]
        count = (SIZES if options["jac"] and case != "BFGS" else FEWER)[size]
        both = loss_of(count)
        with tempfile.TemporaryDirectory() as folder:
            options |= {"checkpoint": Path(folder, "run")} if "checkpoint" in options else {}
            run = functools.partial(solve, x0=np.zeros(count), **options)
            return outside(both if options["jac"] else lambda x: both(x)[0], run)

    # Large first, which compiles what a small problem would interpret for a while.
    return {
        f"{case} {size}": warm(size, functools.partial(measure, case, size))
        for size in reversed(SIZES)
        for case in cases
    }


def torch_runs(kind):
    import torch

    import thalweg.torch as optim

    def measure(size):
        loss = loss_of(SIZES[size], torch)
        x, calls = torch.zeros(SIZES[size], dtype=torch.float64, requires_grad=True), 0

        def closure():
            nonlocal calls
            calls, x.grad = calls + 1, None
            (value := loss(x)).backward()
            return value

        settings = {"max_iter": STEPS, "history_size": 10, "line_search_fn": "strong_wolfe"}
        started = time.perf_counter()
        if kind == "minimize":
            calls = optim.minimize(lambda: loss(x), x, max_steps=STEPS).nfev
        else:
            (optim if kind == "class" else torch.optim).LBFGS([x], **settings).step(closure)
        return (time.perf_counter() - started) / calls

    return {size: warm(size, functools.partial(measure, size)) for size in reversed(SIZES)}


def jax_runs(kind):
    import jax
    import jax.numpy as jnp
    import optax

    import thalweg.jax as twx

    def measure(size):
        loss, x = loss_of(SIZES[size], jnp), jnp.zeros(SIZES[size])
        if kind == "minimize":
            times = twx.minimize(loss, x, max_steps=STEPS).history["time"]
            return (times[-1] - times[1]) / (len(times) - 2)
        solver = (twx if kind == "class" else optax).lbfgs()

        @functools.partial(jax.jit, donate_argnums=1)
        def step(x, state):
            value, grad = optax.value_and_grad_from_state(loss)(x, state=state)
            update, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=loss)
            return x + update, state

        carry = x, jax.tree.map(lambda leaf: jnp.array(np.asarray(leaf)), solver.init(x))
        carry, started = jax.block_until_ready(step(*carry)), time.perf_counter()
        for _ in range(STEPS - 1):
            carry = step(*carry)
        jax.block_until_ready(carry)
        return (time.perf_counter() - started) / (STEPS - 1)

    jax.config.update("jax_enable_x64", True)
    return {size: min(measure(size) for _ in range(2)) for size in reversed(SIZES)}


def sparse_steps(front):
    """Under torch, ours and the peer take turns on the same tensors."""
    import torch

    import thalweg as tw
    import thalweg.torch as optim

    def measure(name, rows, touched, width):
        rng = np.random.default_rng(0)
        x, values = (rng.standard_normal((n, width), "float32") for n in (rows, touched))
        indices = rng.zipf(1.1, touched) % rows
        name, options = name.split()[0], {"momentum": 0.9} if "momentum" in name else {}
        if front == "NumPy":
            step = tw.Optimizer(x, getattr(tw, name.removeprefix("Sparse"))(**options)).step
            return by_turns({"ours": stepping(lambda: step((indices, values)))})
        x = torch.from_numpy(x)
        x.grad = torch.sparse_coo_tensor(indices[None], values, x.shape)
        modules = {"ours": optim, "peer": torch.optim}.items()
        return by_turns(
            {who: stepping(getattr(m, name)([x], **options).step) for who, m in modules}
        )

    torch.sparse.check_sparse_tensor_invariants.disable()
    return {
        f"{who} {name} {size}": seconds
        for name in SPARSE
        for size, shape in TABLES.items()
        for who, seconds in measure(name, *shape).items()
    }


def against(times, key, ours, *peers):
    if key not in times[ours]:
        return ""
    own, best = times[ours][key], min(times[peer][key] for peer in peers if key in times[peer])
    return f"{duration(own)} ({best / own:.2f}×)"


def main():
    own, peers = list(SOLVERS)[:2], list(SOLVERS)[2:]
    times = in_turn({solver: (numpy_runs, solver) for solver in SOLVERS}, 1)
    columns = [(name, size) for name in own for size in SIZES]
    table("An evaluation, outside the objective", "Method", *map(", ".join, columns))
    for case in CASES:
        row(case, *(against(times, f"{case} {size}", name, *peers) for name, size in columns))

    table("L-BFGS, objective included", "Through", *SIZES)
    for module, function, name in (("torch", torch_runs, "LBFGS"), ("jax", jax_runs, "lbfgs")):
        times = in_turn({kind: (function, kind) for kind in ("class", "minimize", "peer")}, 1)
        for kind, label in (("class", name), ("minimize", "minimize")):
            row(f"`thalweg.{module}.{label}`", *(against(times, s, kind, "peer") for s in SIZES))

    times = in_turn({front: (sparse_steps, front) for front in ("NumPy", "torch")})
    peers = dict.fromkeys(times, ("torch",))
    compare("A step on a sparse gradient", times, peers, SPARSE, TABLES)
