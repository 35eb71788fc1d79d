"""`thalweg.jax` against optax and jaxKAN, in float32."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import thalweg as tw
import thalweg.jax as twx
from benchmarks.timing import duration, in_turn, row, seconds_a_call, table


def stepper(transformation, sizes):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params, state, grads):
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step():
        carry[:] = jax.block_until_ready(update(*carry, grads))

    rng = np.random.default_rng(0)
    params, grads = ([jnp.array(rng.normal(size=n), jnp.float32) for n in sizes] for _ in range(2))
    carry = [params, transformation.init(params)]
    return step


def steps():
    table(
        "A jitted Adam step", "Values", '`nonfinite="allow"`', "Default, beside `apply_if_finite`"
    )
    for size, sizes in {"1e3": [1000], "1e6": [10**6], "100 × 1,000": [1000] * 100}.items():
        made = twx.adam(1e-3, nonfinite="allow"), optax.adam(1e-3), twx.adam(1e-3)
        calls = [stepper(each, sizes) for each in (*made, optax.apply_if_finite(made[1], 10))]
        rounds = [[seconds_a_call(call, 0.1) for call in calls] for _ in range(9)]
        a, b, c, d = map(statistics.median, zip(*rounds, strict=True))
        row(size, f"{duration(a)} ({b / a:.2f}×)", f"{duration(c)} ({d / c:.2f}×)")


def kan_fit(is_ours):
    from jaxkan.models.utils import get_adam

    from examples import kan

    model, data, _ = kan.problem()
    started = time.perf_counter()
    if is_ours:
        twx.minimize(kan.squared_error, model, tw.Adam(), args=data, max_steps=2000)
    else:
        kan.train(model, get_adam(), 2000, *data)
    return {"fit": time.perf_counter() - started}


def kan_fits():
    table("2,000 steps of Adam on the KAN, with compiling", "`minimize`", "jaxKAN's loop", "Ratio")
    ours, theirs = (r["fit"] for r in in_turn({k: (kan_fit, k) for k in (True, False)}).values())
    row(duration(ours), duration(theirs), f"{theirs / ours:.1f}")


def main():
    steps()
    kan_fits()
