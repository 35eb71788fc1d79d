"""The transformations that search learn each variable's scale, in states of unchanged shapes."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import least_squares

import thalweg as tw
import thalweg.jax as twx

pytestmark = pytest.mark.usefixtures("x64")

LEARNERS = {"lbfgs": twx.lbfgs(), "LBFGS": twx.wrap(tw.LBFGS()), "BFGS": twx.wrap(tw.BFGS())}
each_learner = pytest.mark.parametrize("name", ["lbfgs", "BFGS"])


def run(solver, loss, x, steps, state=None):
    """The last point and state, and every point on the way."""

    def step(carry, _):
        x, state = carry
        value, grad = jax.value_and_grad(loss)(x)
        updates, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        return (optax.apply_updates(x, updates), state), x

    (x, state), path = jax.lax.scan(step, (x, state or solver.init(x)), length=steps)
    return x, state, path


def squares(size, largest, dtype="float64"):
    """Least squares with columns of sizes from 1 to `largest`, and its minimum."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((3 * size, size)) * np.geomspace(1, largest, size)
    b = rng.standard_normal(3 * size)
    best = np.linalg.lstsq(a, b)[0]
    a, b = a.astype(dtype), b.astype(dtype)
    return lambda x: jnp.sum((a @ x - b) ** 2), best


@each_learner
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_columns_in_unlike_units(name, dtype):
    loss, best = squares(60, 1e4, dtype)
    x, *_ = run(LEARNERS[name], loss, jnp.zeros(60, dtype), 70)
    assert loss(x) < loss(best) * (1 + 1e-5)


@each_learner
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_decay_in_its_own_units_under_vmap(name, dtype):
    t, truth = np.linspace(0, 2e-8, 200, dtype=dtype), np.array([1e6, 3e-9, 500])
    noise = np.random.default_rng(0).normal(0, 1e3, 200)
    data = (truth[0] * np.exp(-t / truth[1]) + truth[2] + noise).astype(dtype)

    def residuals(p, xp=jnp):
        return (p[0] * xp.exp(-t / p[1]) + p[2] - data) / 1e3

    def loss(p):
        return jnp.sum(residuals(p) ** 2)

    least = 2 * least_squares(lambda p: residuals(p * truth, np), np.ones(3)).cost
    starts = jnp.array([[8e5, 2e-9, 100], [2e6, 4e-9, 0]], dtype)
    losses = jax.vmap(lambda x: loss(run(LEARNERS[name], loss, x, 40)[0]))(starts)
    np.testing.assert_allclose(losses, least, atol=0.01)


@pytest.mark.parametrize("memory", [3, 25])
def test_many_variables_some_of_which_the_loss_ignores(memory):
    curvatures = np.geomspace(1, 1e8, 5000) * (np.arange(5000) % 7 > 0)
    x, *_ = run(
        twx.lbfgs(memory_size=memory),
        lambda x: jnp.sum(curvatures * (x - 1) ** 2),
        jnp.zeros(5000),
        60,
    )
    np.testing.assert_allclose(x, curvatures > 0, atol=1e-6)


def test_gradients_whose_squares_overflow():
    loss, best = squares(6, 1, "float32")
    x, *_ = run(twx.lbfgs(), lambda x: 1e25 * loss(x), jnp.zeros(6, "float32"), 12)
    np.testing.assert_allclose(x, best, atol=1e-4)


@each_learner
def test_a_rotated_problem_is_not_slowed_by_widths_that_differ_by_chance(name, monkeypatch):
    scaled, best = squares(40, 30)
    rotation = np.linalg.qr(np.random.default_rng(1).standard_normal((40, 40)))[0]

    def steps():
        path = run(LEARNERS[name], lambda x: scaled(rotation @ x), jnp.zeros(40), 400)[2]
        return np.sum(jax.vmap(scaled)(path @ rotation.T) > scaled(best) + 1e-6)

    learning = steps()
    monkeypatch.setattr("thalweg.quasi_newton.scales.SPREAD", np.inf)
    assert learning < 1.1 * steps() < 400


@pytest.mark.parametrize(
    "solver",
    [
        twx.lbfgs(scale_init_precond=False),
        twx.lbfgs(0.5, linesearch=None),
        twx.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(30)),
        twx.get_lbfgs(),
    ],
)
def test_the_forms_that_match_a_host_learn_no_scales(solver, monkeypatch):
    loss, _ = squares(8, 1e3)
    path = run(solver, loss, jnp.zeros(8), 12)[2]
    monkeypatch.setattr("thalweg.quasi_newton.scales.SPREAD", np.inf)
    np.testing.assert_array_equal(path, run(solver, loss, jnp.zeros(8), 12)[2])


@pytest.mark.parametrize("name", [*LEARNERS, "get_lbfgs"])
def test_a_state_saved_by_the_first_release_goes_on(name):
    """The file has the leaves of (x, state) after 12 steps from zero, under each name."""
    solver, (loss, best) = LEARNERS.get(name) or twx.get_lbfgs(), squares(6, 100)
    blank, layout = jax.tree.flatten((jnp.zeros(6), solver.init(jnp.zeros(6))))
    with np.load(Path(__file__).parents[1] / "stored" / "jax-states-1.npz") as stored:
        count = sum(key.startswith(f"{name}.") for key in stored)
        leaves = [stored[f"{name}.{k}"] for k in range(count)]
    assert [(a.shape, a.dtype) for a in leaves] == [(a.shape, a.dtype) for a in blank]
    x, state = layout.unflatten(leaves)
    assert not np.allclose(x, best, atol=1e-3)
    np.testing.assert_allclose(run(solver, loss, x, 60, state)[0], best, atol=1e-7)
