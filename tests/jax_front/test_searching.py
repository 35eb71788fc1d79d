"""`lbfgs`, `get_lbfgs` and BFGS as transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import thalweg as tw
import thalweg.jax as twx

pytestmark = pytest.mark.usefixtures("x64")

METHODS = {"lbfgs": twx.lbfgs, "get_lbfgs": twx.get_lbfgs, "BFGS": lambda: twx.wrap(tw.BFGS())}


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def solve(solver, loss, x, steps):
    def step(_, carry):
        x, state = carry
        value, grad = jax.value_and_grad(loss)(x)
        grad = jax.tree.map(jnp.conj, grad)
        updates, state = solver.update(grad, state, x, value=value, value_fn=loss)
        return optax.apply_updates(x, updates), state

    return jax.lax.fori_loop(0, steps, step, (x, solver.init(x)))


CASES = {
    "Rosenbrock": (rosenbrock, [-1.2, 1.0] * 4, 1),
    "scaled": (lambda x: 1e-8 * rosenbrock(x), [-1.2, 1.0], 1),
    "offset": (lambda x: 1e9 + rosenbrock(x), [-1.2, 1.0], 1),
    "at the minimum": (rosenbrock, [1.0, 1.0], 1),
    "log cosh": (lambda x: jnp.log(jnp.cosh(x)).sum(), [5.0], 0),
    "hyperbola": (lambda x: jnp.sqrt(1 + x * x).sum(), [10.0], 0),
    "NaN below zero": (lambda x: (x - jnp.log(x)).sum(), [3.0], 1),
    "complex": (lambda z: jnp.sum(abs(z * z - 2j) ** 2), [2 + 0.5j], 1 + 1j),
}


@pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize(("loss", "start", "answer"), CASES.values(), ids=CASES)
def test_it_reaches_the_minimum_and_stays(make, loss, start, answer):
    x, _ = solve(make(), loss, jnp.array(start), 400)
    np.testing.assert_allclose(x, answer, rtol=0, atol=1e-7)


@pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
def test_single_precision_under_vmap(make):
    starts = jnp.array([[-1.2, 1], [2, 2], [0, 0]], "float32")
    xs = jax.vmap(lambda x: solve(make(), rosenbrock, x, 300)[0])(starts)
    assert xs.dtype == np.float32
    np.testing.assert_allclose(xs, 1, atol=1e-4)


@pytest.mark.parametrize("method", [tw.LBFGS(3), tw.BFGS()])
def test_the_steps_are_those_of_minimize(method, monkeypatch):
    monkeypatch.setattr("thalweg.quasi_newton.scales.SPREAD", np.inf)  # their scales would differ
    monkeypatch.setattr(
        "thalweg.quasi_newton.dense.MOST_REVISITS", 0
    )  # a state has no room for them
    start = np.array([-1.2, 1, 0.5, 0.3])
    expected = twx.minimize(rosenbrock, start, method, max_steps=15).x
    np.testing.assert_allclose(
        solve(twx.wrap(method), rosenbrock, start, 15)[0], expected, rtol=1e-8
    )


@pytest.mark.parametrize("make", [twx.lbfgs, twx.get_lbfgs])
def test_a_jitted_step_is_traced_once(make):
    solver, traces = make(), []

    @jax.jit
    def step(p, state):
        traces.append(1)
        value, grad = jax.value_and_grad(lambda p: rosenbrock(p["x"]))(p)
        updates, state = solver.update(
            grad, state, p, value=value, value_fn=lambda p: rosenbrock(p["x"])
        )
        return optax.apply_updates(p, updates), state

    p = {"x": jnp.array([-1.2, 1.0], "float32")}
    state = solver.init(p)
    for _ in range(3):
        p, state = step(p, state)
    assert len(traces) == 1


def test_it_is_called_as_optaxs_is():
    calls = []

    def loss(x, centre):
        jax.debug.callback(lambda: calls.append(1))
        return rosenbrock(x - centre)

    solver = optax.chain(optax.identity(), twx.lbfgs())
    value_and_grad = optax.value_and_grad_from_state(loss)

    @jax.jit
    def step(x, state):
        value, grad = value_and_grad(x, centre=2.0, state=state)
        updates, state = solver.update(
            grad, state, x, value=value, grad=grad, value_fn=loss, centre=2.0, other=1
        )
        return x + updates, state

    x = jnp.array([0.8, 3.0])
    state, trials = solver.init(x), 0
    while optax.tree.get(state, "value") > 1e-20:
        x, state = step(x, state)
        trials += optax.tree.get(state, "num_linesearch_steps")
    jax.effects_barrier()
    np.testing.assert_allclose(x, 3, atol=1e-8)
    assert len(calls) == trials + 1 < 70


def test_without_a_search_or_with_optaxs():
    def bowl(x):
        return jnp.sum(jnp.arange(1, 6) * (x - 1) ** 2)

    start = jnp.zeros(5)
    ours, theirs = (
        solve(m.lbfgs(0.5, 3, linesearch=None), bowl, start, 8)[0] for m in (twx, optax)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)
    search = optax.scale_by_backtracking_linesearch(20, store_grad=True)
    solver, x = twx.lbfgs(linesearch=search), start
    state = solver.init(x)
    update = jax.jit(lambda g, s, x: solver.update(g, s, x, value=bowl(x), grad=g, value_fn=bowl))
    for _ in range(15):
        updates, state = update(jax.grad(bowl)(x), state, x)
        x += updates
    np.testing.assert_allclose(x, 1, atol=1e-6)


@pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
def test_a_start_that_is_not_finite_shows(make):
    x, _ = solve(make(), lambda x: jnp.log(x).sum(), jnp.array([-1.0]), 2)
    assert np.isnan(x).all()


def test_get_lbfgs_in_the_published_loop():
    class Point(nnx.Module):
        def __init__(self):
            self.x = nnx.Param(jnp.array(10.0, "float32"))

    def loss_fn(model):
        return jnp.sqrt(1 + model.x[...] ** 2)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads, value=loss, value_fn=loss_fn)

    model, best = Point(), Point()
    optimizer, losses = nnx.Optimizer(model, twx.get_lbfgs(), wrt=nnx.Param), []
    for _ in range(30):
        step(model, optimizer)
        nnx.update(best, twx.accepted(optimizer.opt_state))
        losses.append(loss_fn(best))
    assert abs(model.x[...]) < 1e-6
    assert (np.diff(losses) <= 0).all()
