import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import thalweg as tw
import thalweg.jax as twx
from thalweg.backends.jax.chunks import Chunk

pytestmark = pytest.mark.usefixtures("x64")

START = np.array([-1.2, 1, 0.5])
CURVATURES = np.array([1.0, 3, 10])


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def bowl(x):
    return CURVATURES @ (x - 1) ** 2


def steer(run):
    if run.step == 10:
        run.lr = tw.schedules.exponential(0.05, 10, 0.9)
    run.record(first=run.x[0])
    if run.step == 30:
        run.stop()


RUNS = {
    "L-BFGS": (rosenbrock, {}),
    "in a box": (rosenbrock, {"bounds": (-2, 0.8)}),
    "stages": (
        rosenbrock,
        {"method": [tw.Stage(tw.Adam(0.01), 70), tw.Stage(tw.SGD(1e-4), 9), tw.Stage("bfgs", 12)]},
    ),
    "back to Adam": (rosenbrock, {"method": [tw.Stage(tw.LBFGS(), 5), tw.Stage("adam", 20)]}),
    "the default test": (bowl, {"method": tw.SGD(0.02, 0.5)}),
    "gtol": (bowl, {"method": tw.Adam(0.1), "gtol": 1e-6}),
    "target": (bowl, {"method": tw.Adam(0.01), "target": 0.1}),
    "max_steps": (
        bowl,
        {"method": tw.Adam(tw.schedules.cosine(0.01, 90), average=0.9), "max_steps": 77},
    ),
    "no steps": (bowl, {"method": "adam", "max_steps": 0}),
    "max_evals": (bowl, {"method": tw.NAdam(max_grad_norm=1), "max_evals": 45}),
    "projected": (
        bowl,
        {"method": tw.SGD(0.04, average="mean"), "bounds": [(None, 0.5), (0, 2), (2, 3)]},
    ),
    "stalled": (bowl, {"method": tw.SGD(tw.schedules.linear(0.01, 20))}),
    "overflow": (bowl, {"method": tw.SGD(1.0)}),
    "undefined": (lambda x: jnp.log(x + 2).sum(), {"method": tw.SGD(0.05)}),
    "undefined at the start": (lambda x: jnp.log(x).sum(), {"method": "adam"}),
    "a callback": (bowl, {"method": tw.Adam(0.01), "callback": steer}),
}


@pytest.mark.parametrize(("loss", "settings"), RUNS.values(), ids=RUNS)
def test_the_result_is_that_of_tw_minimize(loss, settings):
    ours = twx.minimize(loss, START, **settings)
    theirs = tw.minimize(jax.jit(jax.value_and_grad(loss)), START, jac=True, **settings)
    assert (ours.reason, ours.nit, ours.nfev) == (theirs.reason, theirs.nit, theirs.nfev)
    assert ours.message[:30] == theirs.message[:30]
    for name in ("x", "fun", "averaged"):
        if getattr(theirs, name) is not None:
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-8, 1e-12)
    for name in theirs.history.keys() - {"time", "lr"}:
        np.testing.assert_allclose(ours.history[name], theirs.history[name], 1e-5, 1e-7)
    np.testing.assert_allclose(ours.fun, loss(ours.x), 1e-12, 1e-25)


def test_python_stays_out_of_the_loop_and_nothing_is_compiled_again(monkeypatch):
    traces, calls, run = [], [], Chunk.run
    monkeypatch.setattr(Chunk, "run", lambda *given: calls.append(1) or run(*given))
    monkeypatch.setattr("thalweg.backends.jax.descent._SECONDS", 1e9)

    def loss(w, x):
        traces.append(1)
        return jnp.mean((x - w) ** 2)

    def batch(key, step, data):
        return jax.random.choice(key, data, (8,))

    data, rate = jnp.linspace(0, 4, 101), optax.cosine_decay_schedule(0.05, 4000)
    settings = {"args": (data,), "batch": batch, "key": jax.random.key(0), "max_steps": 4000}
    result = twx.minimize(loss, 0.0, tw.Adam(rate), **settings)
    assert (result.reason, len(traces)) == ("max_steps", 1)
    assert len(calls) < 20
    assert result.x == pytest.approx(2, abs=0.05)
    watched = twx.minimize(loss, 0.0, tw.Adam(rate), **settings | {"max_steps": 50}, callback=id)
    np.testing.assert_array_equal(watched.history["fun"], result.history["fun"][:51])


def test_each_step_has_its_own_batch_and_a_search_keeps_one():
    def loss(w, step, noise):
        return (w - noise) ** 2, {"batch": step, "noise": noise}

    key, stages = jax.random.key(3), [tw.Stage(tw.SGD(0.1), 5), tw.LBFGS()]
    result = twx.minimize(
        loss, 5.0, stages, has_aux=True, batch=lambda k, step: (step, jax.random.normal(k)), key=key
    )
    assert result.history["batch"].tolist() == [0, 1, 2, 3, 4] + [5] * (result.nit - 4)
    noises = [jax.random.normal(jax.random.fold_in(key, step)) for step in range(6)]
    np.testing.assert_allclose(result.history["noise"][:6], noises)
    assert result.x == pytest.approx(noises[5])


def test_a_batch_with_no_gradient_is_no_success():
    def batch(key, step):
        return step % 2

    result = twx.minimize(
        lambda w, on: on * (w - 9) ** 2,
        0.0,
        "adam",
        batch=batch,
        key=jax.random.key(0),
        max_steps=9,
    )
    assert (result.reason, result.success) == ("max_steps", False)


def test_pytrees_with_terms_bounds_and_every_kind_of_leaf():
    def loss(p, goal, name):
        terms = {
            "fit": jnp.sum((p[name] - goal) ** 2),
            "rest": [abs(p["z"] - 1j) ** 2, (p["n"][0] - 3) ** 2],
        }
        return sum(jax.tree.leaves(terms)), terms

    params = {"w": np.zeros((2, 2)), "z": 1 + 0j, "n": (0, None)}
    bounds = None, {"w": jnp.array([1.0, 5.0]), "z": None, "n": 2}
    seen = []
    result = twx.minimize(
        loss,
        params,
        args=(np.full((2, 2), 2.0), "w"),
        has_aux=True,
        bounds=bounds,
        callback=lambda run: seen.append(run.x["w"].shape),
    )
    assert result.success
    assert not params["w"].any()
    expected = {"w": np.array([[1, 2], [1, 2]]), "z": 1j, "n": (2, None)}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), result.x, expected)
    history = result.history
    np.testing.assert_allclose(
        history["fit"] + history["rest.0"] + history["rest.1"], history["fun"]
    )
    assert (set(seen), "converged" in repr(result)) == ({(2, 2)}, True)


X = np.random.default_rng(0).normal(size=(20, 3))
Y = X @ [[1], [2], [3]] + 4


@pytest.mark.parametrize("method", [tw.LBFGS(), tw.Adam(0.1)])
def test_an_nnx_module(method):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Dropout(1e-9, rngs=rngs), nnx.Linear(3, 1, param_dtype=float, rngs=rngs)
    )
    before = model(X)
    result = twx.minimize(lambda m, x, y: jnp.mean((m(x) - y) ** 2), model, method, args=(X, Y))
    assert result.success
    np.testing.assert_allclose(result.x(X), Y, atol=1e-5)
    np.testing.assert_array_equal(model(X), before)


def test_an_equinox_module():
    layers = eqx.nn.Dropout(0.5, inference=True), eqx.nn.Linear(3, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([*layers, eqx.nn.Lambda(jnp.negative)])
    result = twx.minimize(lambda m: jnp.mean((jax.vmap(m)(X) - Y) ** 2), model)
    np.testing.assert_allclose(jax.vmap(result.x)(X), Y, atol=1e-6)
    assert result.x.layers[0].p == 0.5


@pytest.mark.parametrize("method", [tw.LBFGS(), tw.Adam(tw.schedules.exponential(0.05, 1000, 0.5))])
def test_single_precision(method):
    with jax.enable_x64(False):
        result = twx.minimize(bowl, START, method)
    assert (result.success, result.x.dtype) == (True, np.float32)
    np.testing.assert_allclose(result.x, 1, atol=1e-4)


def test_max_time_ends_a_compiled_loop():
    started = time.perf_counter()
    result = twx.minimize(lambda x: x.sum(), START, "adam", max_steps=None, max_time=1.0)
    assert result.reason == "max_time"
    assert time.perf_counter() - started >= 1
    assert result.fun == pytest.approx(result.x.sum())


@pytest.mark.parametrize(
    ("loss", "params", "settings", "message"),
    [
        (lambda x: x, START, {}, "one real number"),
        (lambda x: (x.sum(), {}), START, {}, "has_aux"),
        (bowl, START, {"has_aux": True}, "has_aux"),
        (lambda x: (x.sum(), {"x": x}), START, {"has_aux": True}, "the term x"),
        (lambda x: (x.sum(), {"fun": 1}), START, {"has_aux": True}, "own column"),
        (bowl, jnp.arange(3), {}, "floating-point"),
        (bowl, {}, {}, "no floating-point"),
        (bowl, START * np.nan, {}, "must be finite"),
        (bowl, START, {"batch": id}, "go together"),
        (bowl, {"a": START}, {"bounds": (2, 1)}, "crossed"),
        (bowl, {"a": START}, {"bounds": {"a": (0, 1)}}, r"\(lower, upper\)"),
    ],
)
def test_bad_input_is_named(loss, params, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        twx.minimize(loss, params, **settings)
