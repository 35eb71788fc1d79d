import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from successors import LAMB, RULES, SHAPES
from test_transformations import assert_close

import thalweg as tw
import thalweg.jax as twx

pytestmark = pytest.mark.usefixtures("x64")


def drawn(seed, shapes):
    rng = np.random.default_rng(seed)
    return [np.array(rng.normal(size=shape)) for shape in shapes]


def trained(made, shapes=SHAPES, steps=8, spoilt=None):
    params, update = drawn(0, shapes), jax.jit(made.update)
    state = made.init(params)
    for step in range(1, steps + 1):
        if step == spoilt:
            state = update([np.nan * g for g in params], state, params)[1]
        updates, state = update(drawn(step, shapes), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("name", [*RULES, "8 bits"])
def test_numpys_steps_and_a_skipped_one(name):
    rule = RULES.get(name, tw.AdamW(0.01, state_dtype="int8"))
    twin = tw.Optimizer(drawn(0, SHAPES), rule)
    for step in range(1, 9):
        twin.step(drawn(step, SHAPES))
    params, state = trained(twx.wrap(rule), spoilt=4)
    assert_close(params, twin.params, 1e-7)
    if rule.average is not None:
        assert_close(twx.averaged(state), twin.averaged, 1e-7)


def test_muon_and_lamb_agree_with_optax():
    shapes = (4, 20), (20, 4), (6, 6)
    theirs = optax.chain(optax.contrib.muon(0.02, nesterov=False, eps=1e-30, consistent_rms=0.2))
    ours = twx.wrap(tw.Muon(0.02, weight_decay=0, nesterov=False))
    assert_close(trained(ours, shapes)[0], trained(theirs, shapes)[0], 1e-9)
    assert_close(trained(twx.wrap(LAMB()))[0], trained(optax.lamb(0.01))[0], 1e-9)


@pytest.mark.parametrize("name", RULES)
def test_single_precision_keeps_its_types(name):
    made = twx.wrap(copy.replace(RULES[name], state_dtype="int8"))
    params = [jnp.ones(shape, jnp.bfloat16) for shape in SHAPES]
    state = made.init(params)
    assert jax.eval_shape(made.update, params, state, params) == jax.eval_shape(
        lambda: (params, state)
    )
