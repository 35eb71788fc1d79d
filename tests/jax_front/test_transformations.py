"""The first-order transformations, against optax and among its parts."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import thalweg as tw
import thalweg.jax as twx

MASK = {"w": True, "inner": False}
CASES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("adam", {}),
    ("adam", {"eps_root": 1e-3, "b1": 0.5, "nesterov": True}),
    ("adamw", {}),
    ("adamw", {"weight_decay": 0.1, "mask": MASK}),
    ("adamw", {"weight_decay": 0.1, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}),
    ("amsgrad", {}),
    ("amsgrad", {"bias_correction_mu": False}),
    ("amsgrad", {"bias_correction_nu": False}),
    ("adamax", {}),
    ("nadam", {}),
    ("radam", {}),
    ("radam", {"threshold": 4.5, "nesterov": True, "eps_root": 1e-3}),
    ("adagrad", {}),
    ("adagrad", {"initial_accumulator_value": 0.0}),
    ("rmsprop", {}),
    ("rmsprop", {"centered": True, "momentum": 0.5, "initial_scale": 1.0}),
    ("rmsprop", {"eps_in_sqrt": False, "momentum": 0.5, "nesterov": True}),
    ("rmsprop", {"bias_correction": True, "centered": True, "eps": 0.01}),
    ("adadelta", {}),
    ("adadelta", {"weight_decay": 0.1, "weight_decay_mask": MASK}),
    ("lion", {}),
    ("lion", {"weight_decay": 0.1, "mask": MASK}),
]
NAMES = sorted({name for name, _ in CASES})


def draw(seed, dtype=float, *lead):
    rng = np.random.default_rng(seed)

    def numbers(*shape):
        real, imaginary = rng.normal(size=(2, *lead, *shape))
        return jnp.asarray(real + 1j * imaginary if dtype is complex else real, dtype)

    return {"w": numbers(4, 3), "inner": [numbers(5), numbers()]}


def run(transformation, steps=10, dtype=float, grads=None):
    """Under `scan`, which also insists that the state keeps its types."""

    def step(carry, g):
        updates, state = transformation.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = draw(0, dtype)
    grads = draw(1, dtype, steps) if grads is None else grads
    return jax.lax.scan(step, (params, transformation.init(params)), grads)[0]


def assert_close(ours, theirs, tolerance=1e-12):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), ours, theirs)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_each_rule_agrees_with_optax(name, settings):
    rate = optax.warmup_cosine_decay_schedule(0.0, 0.05, 10, 80, 1e-3)
    ours, theirs = (run(getattr(m, name)(rate, **settings), 100)[0] for m in (twx, optax))
    assert_close(ours, theirs)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"adadelta"}))
def test_complex_parameters_agree_with_optax(name):
    assert_close(*(run(getattr(m, name)(0.05), dtype=complex)[0] for m in (twx, optax)))


@pytest.mark.parametrize("name", [*NAMES, "lbfgs"])
def test_signatures_are_optaxs(name):
    ours, theirs = (
        list(inspect.signature(getattr(m, name)).parameters.values()) for m in (twx, optax)
    )
    for own, their in zip(ours, theirs, strict=False):
        assert (own.name, own.kind) == (their.name, their.kind)
        assert own.default == their.default or own.name == "linesearch"
    assert len(ours) >= len(theirs)


@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_state_and_updates_keep_their_types(dtype, is_double):
    options = {"max_grad_norm": 1.0, "average": 0.9}
    with jax.enable_x64(is_double):
        params = {"a": jnp.ones(3, dtype), "weak": jnp.asarray(1.0), "absent": None}
        rate = tw.schedules.cosine(0.1, 9)
        made = [getattr(twx, name)(rate, **options) for name in NAMES]
        for transformation in [*made, twx.wrap(tw.NAdam()), twx.adam(1, mu_dtype=jnp.bfloat16)]:
            state = transformation.init(params)
            updates, after = jax.eval_shape(transformation.update, params, state, params)
            assert after == jax.eval_shape(lambda s: s, state)
            assert updates["a"].dtype == dtype


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "rule",
    [
        tw.NAdam(tw.schedules.cosine(0.1, 8), weight_decay=0.1, average="mean"),
        tw.SGD(0.1, 0.9, dampening=0.5, max_grad_norm=2.0, average=0.8),
        tw.RAdam(0.1, betas=(tw.schedules.linear(0.5, 8, 0.9), 0.99), average=0.5),
    ],
)
def test_a_wrapped_rule_agrees_with_the_numpy_front_end(rule):
    arrays, grads = jax.tree.map(np.array, draw(0)), draw(1, float, 10)
    reference = tw.Optimizer(arrays, rule)
    for step in range(10):
        reference.step(jax.tree.map(lambda g: np.asarray(g[step]), grads))  # noqa: B023
    params, state = run(optax.chain(optax.identity(), twx.wrap(rule)))
    assert_close((params, twx.averaged(state)), (arrays, reference.averaged))


class Cautious(tw.Rule):
    lr: float = 0.1

    def initial_state(self):
        return {"m": 0.0, "flag": 0.0}

    def update(self, x, g, s, h):
        s.m, s.flag = 0.9 * s.m + g, h.t % 2
        return -h.lr * s.m * ((s.m * g > 0) | (h.t == 3))


def test_a_users_rule():
    arrays, grads = jax.tree.map(np.array, draw(0)), draw(1, float, 10)
    reference = tw.Optimizer(arrays, Cautious())
    for step in range(10):
        reference.step(jax.tree.map(lambda g: np.asarray(g[step]), grads))  # noqa: B023
    assert_close(run(twx.wrap(Cautious()))[0], arrays, 1e-5)


COMPOSED = {
    "chain": lambda m: optax.chain(optax.clip_by_global_norm(1), m.adam(0.1), optax.scale(0.5)),
    "MultiSteps": lambda m: optax.MultiSteps(m.adamw(0.1), 3),
    "partition": lambda m: optax.partition(
        {"a": m.adam(0.1), "b": m.sgd(0.1, 0.9)}, {"w": "a", "inner": "b"}
    ),
    "injected schedules": lambda m: optax.inject_hyperparams(m.adamw)(
        lambda k: 0.1 * 0.9**k, b1=lambda k: 0.5 + 0.04 * k, weight_decay=0.0
    ),
    "injected zero momentum": lambda m: optax.inject_hyperparams(m.sgd)(0.1, momentum=0.0),
    **{f"injected {n}": lambda m, n=n: optax.inject_hyperparams(getattr(m, n))(0.1) for n in NAMES},
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("make", COMPOSED.values(), ids=COMPOSED)
def test_among_optaxs_parts(make):
    assert_close(run(make(twx))[0], run(make(optax))[0], 1e-11)


def test_optaxs_names_reach_the_state_and_its_other_functions():
    ours, theirs = (run(m.amsgrad(0.1))[1] for m in (twx, optax))
    for name in ("count", "mu", "nu", "nu_max"):
        assert_close(optax.tree.get(ours, name), optax.tree.get(theirs, name), 1e-4)
    assert twx.apply_updates is optax.apply_updates


@pytest.mark.usefixtures("x64")
def test_vmap_and_grad_over_hyperparameters():
    def final(module):
        def loss(rate, b1):
            return jnp.sum(run(module.adam(rate, b1))[0]["w"] ** 2)

        return jax.vmap(jax.value_and_grad(loss, (0, 1)))(
            jnp.array([0.01, 0.1]), jnp.array([0.5, 0.9])
        )

    assert_close(final(twx), final(optax), 1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_a_derivative_through_a_zero_gradient_is_finite(name):
    transformation, x = getattr(twx, name)(0.1, max_grad_norm=1.0), jnp.ones(2)
    slope = jax.grad(lambda g: transformation.update(g, transformation.init(x), x)[0].sum())
    assert np.isfinite(jax.jit(slope)(jnp.zeros(2))).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e21])
def test_a_bad_gradient_changes_nothing(bad):
    transformation, grads = twx.adam(tw.schedules.cosine(0.1, 9), average=0.5), draw(1, float, 5)
    spoilt = grads | {"w": grads["w"].at[2, 0, 0].set(bad)}
    params, state = run(transformation, grads=spoilt)
    expected, clean = run(transformation, grads=jax.tree.map(lambda g: jnp.delete(g, 2, 0), grads))
    assert state.skipped == 1
    assert_close((params, state._replace(skipped=0)), (expected, clean), 0)


@pytest.mark.parametrize(("policy", "patience"), [("skip", 10), ("raise", 1), ("allow", 1)])
def test_a_failure_shows_under_jit(policy, patience):
    def after(steps):
        grads = jax.tree.map(lambda g: g * np.nan, draw(1, float, steps))
        return run(twx.sgd(0.1, nonfinite=policy), grads=grads)[0]["w"]

    assert np.isfinite(after(patience - 1)).all()
    assert np.isnan(after(patience)).all()


def test_outside_jit_it_warns_or_raises():
    x, g = jnp.ones(2), jnp.array([1, np.nan])
    with pytest.warns(tw.SkippedStepWarning) as seen:
        twx.adam(0.1).update(g, twx.adam(0.1).init(x))
    assert seen[0].filename == __file__
    with pytest.raises(FloatingPointError):
        twx.adam(0.1, nonfinite="raise").update(g, twx.adam(0.1).init(x))


def test_a_huge_gradient_is_clipped():
    transformation, g = twx.sgd(1.0, max_grad_norm=1.0), jnp.full(4, 1e30)
    assert_close(transformation.update(g, transformation.init(g))[0], jnp.full(4, -0.5), 1e-6)


def steady(transformation, x, g, steps):
    def step(_, carry):
        updates, state = transformation.update(g, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (x, transformation.init(x)))


def test_half_precision():
    w, _ = steady(twx.adam(1e-3), jnp.ones(3, "float16"), jnp.array([0, 1e-4, 1], "float16"), 1)
    assert_close(w.astype(float), np.array([1, 0.999, 0.999]), 2.5e-4)
    ones = jnp.ones(2000, "bfloat16")
    assert steady(twx.adam(1e-3), ones, ones, 500)[0].astype(float).mean() == pytest.approx(
        0.5, abs=0.004
    )
    ones = jnp.ones(500)
    v = steady(twx.adam(1e-3, state_dtype=jnp.bfloat16), ones, ones, 1500)[1].moments["nu"]
    assert v.dtype == jnp.bfloat16
    assert v.astype(float).mean() == pytest.approx(1 - 0.999**1500, rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: twx.adam(np.inf), "learning_rate must be"),
        (lambda: twx.adam(jnp.array([1, np.nan])), "learning_rate must be"),
        (lambda: twx.adam(0.1, b1=1.5), "^b1 must be"),
        (lambda: twx.adam(0.1, clip=1), "clip"),
        (lambda: twx.adagrad(0.1, -1.0), "sum_of_squares"),
        (lambda: twx.adamw(0.1).update(1.0, twx.adamw(0.1).init(1.0)), "need the parameters"),
        (lambda: twx.adam(0.1).update(jnp.ones(3), twx.adam(0.1).init(jnp.ones(1))), "shape"),
        (lambda: twx.averaged(twx.adam(0.1).init(1.0)), "one average"),
        (lambda: twx.lbfgs(memory_size=0), "memory"),
        (lambda: twx.get_adam(decay_step=5), "no argument 'decay_step'"),
        (lambda: twx.get_adam(schedule_type="linear"), "schedule_type"),
        (lambda: twx.get_adam(end_value=1e-5), "floor of a decay"),
        (lambda: twx.get_adam(values=[1, 2], boundaries=[3]), "piecewise_constant"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")


def test_flax():
    def train(transformation):
        model = nnx.Sequential(
            nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        )
        optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: jnp.mean((m(X) - X[:, :1]) ** 2))(model))

        for _ in range(5):
            step(model, optimizer)
        return model, optimizer

    model, optimizer = train(twx.adamw(0.1, eps=1e-3, average="mean"))
    assert_close(model(X), train(optax.adamw(0.1, eps=1e-3))[0](X), 1e-4)
    last = model.layers[0].kernel[...]
    nnx.update(model, twx.averaged(optimizer.opt_state))
    assert type(model.layers[0].kernel) is nnx.Param
    assert 0.1 < abs(model.layers[0].kernel[...] - last).max() < 0.25


def test_equinox():
    def train(module):
        model = eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))
        arrays = eqx.filter(model, eqx.is_array)
        mask = jax.tree.map(lambda w: w.ndim > 1, arrays)
        transformation = module.adamw(0.1, weight_decay=0.5, mask=mask)

        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(lambda m: jnp.mean(jax.vmap(m)(X) ** 2))(model)
            updates, state = transformation.update(grads, state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state

        state = transformation.init(arrays)
        for _ in range(5):
            model, state = step(model, state)
        return jax.vmap(model)(X)

    assert_close(train(twx), train(optax), 1e-4)


def test_sharded_arrays(python):
    script = """
        import jax, jax.numpy as jnp, numpy as np, thalweg as tw, thalweg.jax as twx
        from jax.sharding import AxisType, NamedSharding, PartitionSpec

        start = np.linspace(-1, 1, 32, dtype="float32").reshape(8, 4)
        def loss(p):
            return jnp.sum((p["w"] ** 2 - 0.3) ** 2) + (p["b"] - 1) ** 2

        def train(made, w):
            @jax.jit
            def step(p, state):
                value, g = jax.value_and_grad(loss)(p)
                updates, state = made.update(g, state, p, value=value, value_fn=loss)
                return twx.apply_updates(p, updates), state

            p = {"w": w, "b": jnp.zeros(())}
            state = made.init(p)
            for _ in range(4):
                p, state = step(p, state)
            return p["w"], state

        adam = twx.adamw(0.1, max_grad_norm=1.0, average=0.9, mu_dtype=jnp.bfloat16)
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind))
            sharding = NamedSharding(mesh, PartitionSpec("rows", "columns"))
            for made in (twx.lbfgs(), twx.get_lbfgs(), adam):
                expected, _ = train(made, jnp.asarray(start))
                with jax.set_mesh(mesh):
                    w, state = train(made, jax.device_put(start, sharding))
                np.testing.assert_allclose(w, expected, atol=1e-3)
                assert w.sharding == sharding, (kind, w.sharding)
            with jax.set_mesh(mesh):
                p = {"w": jax.device_put(start, sharding), "b": 0.0}
                assert twx.minimize(loss, p, [tw.Stage("adam", 9), "lbfgs"]).fun < 1e-8
            print(state.moments["nu"]["w"].sharding == sharding)
    """
    assert python(script, JAX_NUM_CPU_DEVICES=4).split() == ["True", "True"]


def test_outside_jit_with_a_schedule_that_branches_and_a_whole_model():
    def train(module):
        model = eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))
        transformation = module.adamw(lambda step: 0.1 if step < 2 else 0.01, weight_decay=0.5)
        state = transformation.init(eqx.filter(model, eqx.is_array))
        for _ in range(4):
            grads = eqx.filter_grad(lambda m: jnp.mean(jax.vmap(m)(X) ** 2))(model)
            updates, state = transformation.update(grads, state, model)
            model = eqx.apply_updates(model, updates)
        return jax.vmap(model)(X)

    assert_close(train(twx), train(optax), 1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam", "rmsprop"])
def test_the_check_needs_no_copy_of_a_gradient(name):
    def step(x, state, g):
        updates, state = solver.update(g, state, x)
        return x + updates, state

    solver, x = getattr(twx, name)(0.1), jnp.ones((500, 400))
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(x, solver.init(x), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 100
