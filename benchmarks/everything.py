"""Every method through every front end, beside the best peer, on shapes and a problem that no
other part uses and that nothing was tuned to."""

import functools
import itertools
import math
import statistics
import time

import numpy as np

from benchmarks.timing import Timed, duration, in_turn, row, seconds_a_call, table

RULES = "SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Lion"
IN_MINIMIZE = "SGD", "RMSprop", "Adam"
FUSED_IN_TORCH = "SGD", "Adagrad", "Adam", "AdamW"
SHAPES = {
    "small": [(7, 13), (13,), (13, 3), (3,)],
    "large": [(1531, 1201), (1201,), (1201, 977), (977,)],
}
SIZES = {name: sum(map(math.prod, shapes)) for name, shapes in SHAPES.items()}
STEPS = {"small": 512, "large": 32}
IN_TORCH = [name for name in RULES if name != "Lion"]


def loss_of(size, xp=np, dtype="float64"):
    """A smoothed hinge loss with a ridge, where each variable meets its two neighbours."""
    rng = np.random.default_rng(1)
    a, b = (xp.asarray((rng.normal(size=size - 1) * s).astype(dtype)) for s in (9, 5))

    def parts(x):
        margin = a * x[1:] + b * x[:-1] + 1
        root = xp.sqrt(1 + margin * margin)
        return (root + margin).sum() + 1e-3 * (x * x).sum(), margin, root

    def loss(x):
        return parts(x)[0]

    def with_gradient(x):
        (value, margin, root), g = parts(x), 2e-3 * x
        push = 1 + margin / root
        g[1:] += a * push
        g[:-1] += b * push
        return value, g

    return with_gradient if xp is np else loss


def made(module, name, *params, **options):
    """A rule of `module`, at a rate that no run here converges with."""
    options |= {"momentum": 0.9} if name == "SGD" else {}
    is_optax = hasattr(module, "chain")
    return getattr(module, name.lower() if is_optax else name)(*params, 1e-4, **options)


def outside(fun, run):
    """The seconds a call that `run(fun)` spends outside `fun`."""
    timed, started = Timed(fun), time.perf_counter()
    run(timed)
    return (time.perf_counter() - started - timed.seconds) / timed.calls


def warm(size, measure):
    first = measure()
    return (
        statistics.median(measure() for _ in range(5)) if size == "small" else min(first, measure())
    )


def each(measure, names=RULES):
    """`measure` gives the times of a rule at a size, by contender."""
    return {
        f"{who} {name} {size}": seconds
        for name in names
        for size in SHAPES
        for who, seconds in measure(name, size).items()
    }


def by_turns(contenders, rounds=5):
    """The median of each function's seconds, after a first call. Of the peers, the fastest."""
    times = [{who: measure() for who, measure in contenders.items()} for _ in range(rounds + 1)]
    medians = {who: statistics.median(turn[who] for turn in times[1:]) for who in contenders}
    peers = [seconds for who, seconds in medians.items() if who != "ours"]
    return {"ours": medians["ours"]} | ({"peer": min(peers)} if peers else {})


def stepping(step):
    return functools.partial(seconds_a_call, step, 0.01)


def arrays(size):
    return [np.random.default_rng(0).standard_normal(shape, "float32") for shape in SHAPES[size]]


def numpy_steps():
    import thalweg as tw

    def measure(name, size):
        step = tw.Optimizer(arrays(size), made(tw, name)).step
        return by_turns({"ours": stepping(functools.partial(step, arrays(size)))})

    return each(measure)


def torch_steps():
    import torch

    import thalweg.torch

    def measure(name, size):
        params = list(map(torch.from_numpy, arrays(size)))
        for param in params:
            param.grad = param.clone()
        modes = [{}, {"foreach": True}] + [{"fused": True}] * (name in FUSED_IN_TORCH)
        peers = [made(torch.optim, name, params, **m) for m in modes if name in IN_TORCH]
        optimizers = {"ours": made(thalweg.torch, name, params), **dict(enumerate(peers))}
        return by_turns({who: stepping(each.step) for who, each in optimizers.items()}, 3)

    return each(measure)


def jax_steps():
    import optax

    import thalweg.jax
    from benchmarks.jitted import stepper

    def measure(name, size):
        modules = {"ours": thalweg.jax, "peer": optax}.items()
        return by_turns({w: stepping(stepper(made(m, name), SHAPES[size])) for w, m in modules})

    return each(measure)


def numpy_runs(who):
    """The peer is what a NumPy user can do today: have torch step the same memory."""

    def ours(name, size, fun):
        import thalweg as tw

        start = np.zeros(SIZES[size], "float32")
        tw.minimize(fun, start, made(tw, name), jac=True, max_steps=STEPS[size])

    def peer(name, size, fun):
        import torch

        x = torch.zeros(SIZES[size])
        optimizer = made(
            torch.optim, name, [x], **({"fused": True} if name in FUSED_IN_TORCH else {})
        )
        for _ in range(STEPS[size]):
            x.grad = torch.from_numpy(fun(x.numpy())[1])
            optimizer.step()

    def measure(name, size):
        fun, run = loss_of(SIZES[size], np, "float32"), ours if who == "ours" else peer
        return {who: warm(size, lambda: outside(fun, functools.partial(run, name, size)))}

    return each(measure, IN_MINIMIZE)


def torch_runs():
    """Whole steps, since `minimize` makes the backward pass itself."""
    import torch

    import thalweg as tw
    import thalweg.torch

    def run(is_ours, name, size):
        x, loss = torch.zeros(SIZES[size], requires_grad=True), losses[size]
        steps, started = STEPS[size], time.perf_counter()
        if is_ours:
            thalweg.torch.minimize(lambda: loss(x), x, made(tw, name), max_steps=steps)
            return (time.perf_counter() - started) / (steps + 1)
        optimizer = made(
            torch.optim, name, [x], **({"fused": True} if name in FUSED_IN_TORCH else {})
        )
        for _ in range(steps):
            optimizer.zero_grad()
            loss(x).backward()
            optimizer.step()
        return (time.perf_counter() - started) / steps

    def measure(name, size):
        runs = {who: functools.partial(run, who == "ours", name, size) for who in ("ours", "peer")}
        return by_turns(runs, 5 if size == "small" else 1)

    losses = {size: loss_of(count, torch, "float32") for size, count in SIZES.items()}
    return each(measure, IN_MINIMIZE)


def jax_runs():
    """Whole steps, once compiled. The peer is optax under `lax.scan`, which stops for nothing."""
    import jax
    import jax.numpy as jnp
    import optax

    import thalweg as tw
    import thalweg.jax

    def measure(name, size):
        loss, start = loss_of(SIZES[size], jnp, "float32"), jnp.zeros(SIZES[size])
        steps, rule = STEPS[size] * (16 if size == "small" else 1), made(optax, name)
        result = thalweg.jax.minimize(loss, start, made(tw, name), max_steps=2 * steps)
        times = np.interp([steps, 2 * steps], result.history["step"], result.history["time"])

        def step(carry, _):
            value, g = jax.value_and_grad(loss)(carry[0])
            update, state = rule.update(g, carry[1], carry[0])
            return (carry[0] + update, state), value

        scan = jax.jit(lambda x: jax.lax.scan(step, (x, rule.init(x)), length=steps))
        compiled, started = scan.lower(start).compile(), time.perf_counter()
        jax.block_until_ready(compiled(start))
        return {"ours": np.ptp(times) / steps, "peer": (time.perf_counter() - started) / steps}

    return each(measure, IN_MINIMIZE)


def compare(title, times, peers, names, sizes=SHAPES):
    """`peers` has, for each front end, the keys of `times` where its peers are."""
    table(title, "Rule", *(f"{front}, {size}" for front in peers for size in sizes))
    for name in names:
        cells = []
        for front, size in itertools.product(peers, sizes):
            own, key = times[front][f"ours {name} {size}"], f"peer {name} {size}"
            best = min((times[peer][key] for peer in peers[front] if key in times[peer]), default=0)
            cells.append(duration(own) + (f" ({best / own:.2f}×)" if best else ""))
        row(name, *cells)


def main():
    steps = {"NumPy": (numpy_steps,), "torch": (torch_steps,), "JAX": (jax_steps,)}
    peers = {"NumPy": ["torch", "JAX"], "torch": ["torch"], "JAX": ["JAX"]}
    compare("A step in the user's loop", in_turn(steps, 1), peers, RULES)
    runs = {"NumPy": (numpy_runs, "ours"), "by hand": (numpy_runs, "peer")}
    runs |= {"torch": (torch_runs,), "JAX": (jax_runs,)}
    compare("A step of `minimize`", in_turn(runs, 1), peers | {"NumPy": ["by hand"]}, IN_MINIMIZE)
