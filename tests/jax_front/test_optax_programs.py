"""Programs that work with optax work here, and end no worse."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_transformations import CASES, COMPOSED, assert_close, draw, run, steady

import thalweg as tw
import thalweg.jax as twx


def test_optaxs_modules_and_names_are_found(python):
    script = """
        import optax, thalweg.jax.tree_utils, thalweg.jax.schedules as schedules
        from thalweg.jax.contrib import muon
        from thalweg.jax import *
        print(thalweg.jax.tree_utils is optax.tree_utils, chain is optax.chain, adam.__module__)
    """
    assert python(script) == "True True thalweg.jax.aliases"


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "make",
    [lambda m: m.adam(-0.1), lambda m: optax.chain(m.adadelta(), optax.scale(-0.5))],
    ids=["ascent", "no rate"],
)
def test_rates_of_either_sign(make):
    assert_close(run(make(twx))[0], run(make(optax))[0])


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_an_integer_leaf_and_a_rate_for_each_element(wrap):
    def train(module):
        made = module.adamw(np.array([0.1, 0.2, 0.0], "float32"))
        params = {"w": jnp.ones(3), "n": jnp.arange(3)}
        grads, state = {"w": jnp.ones(3), "n": jnp.zeros(3, int)}, made.init(params)
        for _ in range(3):
            updates, state = wrap(made.update)(grads, state, params)
            params = optax.apply_updates(params, updates)
        return params

    assert_close(train(twx), train(optax), 1e-5)


def test_an_element_that_is_always_nan_does_not_stop_the_others():
    def train(module, steps):
        made = optax.chain(module.adam(0.1), optax.zero_nans())
        return steady(made, jnp.zeros(3), jnp.array([1, np.nan, -1]), steps)[0]

    assert_close(train(twx, 50), train(optax, 41), 1e-4)


def test_outside_jit_those_steps_go_on_too():
    made, g = twx.sgd(1.0), jnp.array([1, np.nan])
    state = made.init(g)
    for _ in range(9):
        with pytest.warns(tw.SkippedStepWarning):
            state = made.update(g, state)[1]
    np.testing.assert_array_equal(made.update(g, state)[0], -g)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_injected_settings_in_half_precision(dtype):
    x, g = jnp.ones(2000, dtype), jnp.ones(2000, dtype).at[0].set(0)
    found, _ = steady(optax.inject_hyperparams(twx.adam)(2.0**-8), x, g, 64)
    assert found[0] == 1
    assert found[1:].astype(float).mean() == pytest.approx(0.75, abs=0.004)


def test_shards_agree_on_the_norm_and_on_skipping(python):
    script = """
        import jax, jax.numpy as jnp, numpy as np, thalweg.jax as twx
        from jax.sharding import AxisType, PartitionSpec as P

        made, x = twx.sgd(0.1, 0.9, max_grad_norm=1.0), {"w": jnp.arange(8.0), "b": jnp.ones(())}
        specs = jax.tree.map(lambda a: P("i") if a.ndim else P(), (x, made.init(x)))
        mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
        step = jax.jit(jax.shard_map(made.update, mesh=mesh, in_specs=specs, out_specs=specs))
        for g in (x, x | {"w": x["w"].at[7].set(np.nan)}):
            found, whole = step(g, made.init(x)), jax.jit(made.update)(g, made.init(x))
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), found, whole)
            print(found[1].count)
    """
    assert python(script, JAX_NUM_CPU_DEVICES=4).split() == ["1", "0"]


RATE = optax.linear_schedule(0.1, 0.01, 8)
MAKERS = [lambda m, n=name, s=settings: getattr(m, n)(RATE, **s) for name, settings in CASES]
MAKERS += [COMPOSED[name] for name in ("chain", "MultiSteps", "partition", "injected schedules")]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("make", [*MAKERS, lambda m: m.sgd(0.1, 0.9)])
def test_switching_in_mid_run(make):
    theirs, ours, g = make(optax), make(twx), draw(2)
    params, state = run(theirs, 5)
    converted = twx.from_optax(state, like=ours.init(params))
    found = jax.jit(ours.update)(g, converted, params)[0]
    assert_close(found, jax.jit(theirs.update)(g, state, params)[0], 1e-8)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (optax.sgd(0.1, 0.9).init(jnp.ones(2)), r"\['trace'\], where like has \['mu', 'nu'\]"),
        (optax.adam(0.1).init(jnp.ones(3)), "shape"),
        ({"mu": 1}, "dict"),
    ],
)
def test_another_state_is_refused(state, words):
    with pytest.raises(ValueError, match=words):
        twx.from_optax(state, like=twx.adam(0.1).init(jnp.ones(2)))
