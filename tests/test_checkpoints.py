"""A resumed run is the unbroken one, wherever and however it was broken."""

import itertools

import numpy as np
import pytest
from problems import Watched, affine, barrier, bowl, distance_to, rosenbrock, value_only
from resuming import Fault, Minibatches, assert_same, failing

import thalweg as tw
from thalweg.rules import ELEMENTWISE

START = np.array([-1.2, 1.0, 0.3, -0.5, 0.8, 2.0])
BOX = tw.Bounds([-2, -2, 0.2, -1, 0.5, 0.1], [0.7, 2, 0.4, 2, 2, 2])
COSINE = tw.schedules.warmup(tw.schedules.cosine(2e-3, 30), 5)


def halve_the_rate(run):
    if run.step % 7 == 6:
        run.lr = run.lr / 2
    if run.step == 20:
        run.lr = tw.schedules.step_decay(1e-3, 4, 0.9)


def count(run):
    run.user["calls"] = run.user.get("calls", 0) + 1
    run.user.setdefault("sum", np.zeros(run.x.shape))[...] += run.x.real
    if run.step % 3 == 0:
        run.record(calls=run.user["calls"], total=run.user["sum"].sum())


def noisy(x):
    value, gradient = rosenbrock(x)
    return value + 1e-7 * np.sin(1e9 * x).sum(), gradient


def mistaken(x):
    value, gradient = rosenbrock(x)
    return value, gradient + 0.3


RUNS = {
    **{rule.__name__: {"method": rule(1e-3 / 2), "max_steps": 12} for rule in ELEMENTWISE},
    "options": {
        "method": tw.NAdam(COSINE, max_grad_norm=50, average=0.9, state_dtype="bfloat16"),
        "max_steps": 40,
        "bounds": BOX,
    },
    "mean": {"method": tw.SGD(lambda k: 1e-3 / (1 + k), 0.5, average="mean"), "max_steps": 15},
    "rate": {"method": tw.Adam(0.01), "max_steps": 30, "callback": [halve_the_rate, count]},
    "plateau": {
        "method": tw.Adam(1.0),
        "max_steps": 60,
        "callback": tw.ReduceOnPlateau(patience=3),
    },
    "settles": {"fun": bowl, "x0": [0, 0], "method": tw.SGD(0.2)},
    "stalls": {"fun": bowl, "x0": [1, 1], "method": tw.SGD(tw.schedules.linear(0.01, 5))},
    "diverges": {"fun": barrier, "x0": [3.0], "method": tw.Adam(1.0)},
    "complex": {"fun": distance_to(1j), "x0": [[1 + 2j]], "method": "adam", "max_steps": 9},
    "L-BFGS": {"method": tw.LBFGS(3), "callback": count},
    "float32": {"x0": START.astype(np.float32)},
    "box": {"method": tw.LBFGS(4), "bounds": BOX},
    "BFGS": {"method": "BFGS"},
    "precision": {
        "fun": affine(rosenbrock, 1, 1e6),
        "x0": START[:3],
        "gtol": 0,
        "bounds": (0, 0.9),
    },
    "noise": {"fun": noisy, "x0": START[:2]},
    "wrong gradient": {"fun": mistaken, "x0": START[:2]},
    "differences": {"fun": value_only(rosenbrock), "x0": START[:2], "jac": None, "bounds": (-2, 2)},
    "Adam on differences": {
        "fun": value_only(bowl),
        "x0": [0, 0],
        "jac": None,
        "method": tw.SGD(0.2),
    },
    "stages": {
        "method": [
            tw.Stage(tw.Adam(COSINE), 8),
            tw.Stage(tw.LBFGS(), 6),
            tw.Stage(tw.SGD(), 0),
            tw.Stage(tw.RMSprop(1e-3), 4),
            tw.BFGS(),
        ],
        "x0": START[:3],
        "callback": count,
    },
}
every_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def settings(name):
    return {"fun": rosenbrock, "x0": START, "jac": True} | RUNS[name]


@every_run
def test_a_run_stopped_after_every_step_is_the_unbroken_one(name, path):
    unbroken = tw.minimize(**settings(name))
    for steps in range(unbroken.nit):
        assert tw.minimize(**settings(name) | {"max_steps": steps}, checkpoint=path).nit == steps
    for _ in range(2):
        assert_same(tw.minimize(**settings(name), checkpoint=path), unbroken)


@every_run
def test_the_objective_may_raise_at_any_call(name, path):
    given = settings(name)
    unbroken = tw.minimize(**given)
    for call in range(1, unbroken.nfev, 1 + unbroken.nfev // 100):
        with pytest.raises(Fault) as raised:
            tw.minimize(**given | {"fun": failing(given["fun"], call)}, checkpoint=path)
        if path.exists():
            so_far, saved = tw.result_so_far(raised.value), tw.read_checkpoint(path)
            assert (saved["step"], saved["fun"]) == (so_far.nit, so_far.fun)
        assert_same(tw.minimize(**given, checkpoint=path), unbroken)
        path.unlink()


@every_run
def test_a_budget_of_evaluations_can_be_raised_bit_by_bit(name, path):
    unbroken = tw.minimize(**settings(name))
    for most in range(1, unbroken.nfev, 3):
        assert tw.minimize(**settings(name), max_evals=most, checkpoint=path).nfev <= most
    assert_same(tw.minimize(**settings(name), checkpoint=path), unbroken)


@every_run
def test_saving_at_every_step_changes_nothing(name, path):
    saving = tw.minimize(**settings(name), checkpoint=tw.Checkpoint(path, seconds=0))
    assert_same(saving, tw.minimize(**settings(name)))


@pytest.mark.parametrize("name", ["rate", "stages"])
def test_a_callback_that_raises_is_called_again_as_it_was(name, path):
    given = settings(name)
    unbroken = tw.minimize(**given)
    for step in range(unbroken.nit + 1):

        def fail(run, step=step):
            if run.step == step:
                raise Fault

        with pytest.raises(Fault):
            tw.minimize(
                **given | {"callback": [*np.ravel(given["callback"]), fail]}, checkpoint=path
            )
        assert tw.read_checkpoint(path)["step"] == step
    assert_same(tw.minimize(**given, checkpoint=path), unbroken)


def test_a_large_run_in_a_box_resumes_on_other_threads(path, set_threads):
    rng = np.random.default_rng(0)
    weights, target = rng.uniform(1, 100, 60_000), rng.normal(size=60_000)

    def fun(x):
        return (weights * (x - target) ** 2).sum(), 2 * weights * (x - target)

    given = {"x0": np.zeros(60_000), "jac": True, "bounds": (-1, 1), "max_steps": 15}
    unbroken = tw.minimize(fun, **given)
    for threads in (1, 3):
        set_threads(threads)
        with pytest.raises(Fault):
            tw.minimize(failing(fun, 6), **given, checkpoint=path)
    assert_same(tw.minimize(fun, **given, checkpoint=path), unbroken)


def test_a_history_that_has_been_thinned_resumes(path):
    given = {"x0": [0, 0], "method": tw.SGD(1e-6), "jac": True, "callback": count}
    for steps in (9_999, 10_000, 10_003, 12_000):
        resumed = tw.minimize(bowl, **given, max_steps=steps, checkpoint=path)
    assert_same(resumed, tw.minimize(bowl, **given, max_steps=12_000))


def test_minibatches_resume_and_a_finished_run_is_known_again(path):
    def run(call=-1, **more):
        data = Minibatches()
        fun = failing(data.loss, call)
        return tw.minimize(fun, np.zeros(5), "adam", jac=True, callback=data, max_steps=30, **more)

    for call in (1, 7, 1, 12):
        with pytest.raises(Fault):
            run(call, checkpoint=path)
    for _ in range(2):
        assert_same(run(checkpoint=path), run())


def test_a_callback_may_draw_the_batch(path):
    def run(steps, **more):
        target = np.zeros(3)

        def draw(run):
            rng = np.random.default_rng(0)
            rng.bit_generator.state = run.user.get("rng", rng.bit_generator.state)
            target[:] = rng.normal(size=3)
            run.user["rng"] = rng.bit_generator.state

        fun = distance_to(target)
        return tw.minimize(fun, np.ones(3), "sgd", jac=True, callback=draw, max_steps=steps, **more)

    for steps in (3, 8, 8):
        resumed = run(steps, checkpoint=path)
    assert_same(resumed, run(8))


@pytest.mark.parametrize("method", [tw.LBFGS(), tw.BFGS(), tw.SGD(0.3), [tw.SGD(0.3), "L-BFGS"]])
@pytest.mark.parametrize("gtol", [None, 1e-7])
@pytest.mark.parametrize("jac", [True, None])
def test_changed_data_gets_a_new_answer(method, gtol, jac, path):
    for target in ([1.0, 2.0], [1.0, 2.001], [-4.0, 2.0], [-4.0, 2.0]):
        fun = distance_to(np.array(target))
        given = {"jac": jac, "gtol": gtol, "checkpoint": path}
        result = tw.minimize(fun if jac else value_only(fun), [0, 0], method, **given)
        assert result.success
        np.testing.assert_allclose(result.x, target, rtol=1e-5)
        assert result.fun == fun(result.x)[0]


@pytest.mark.parametrize("jac", [True, None])
def test_a_change_that_leaves_the_value_alone_is_seen(jac, path):
    for slope, answer in ((1, 0), (-1, 0.5)):

        def fun(x, slope=slope):
            return x @ x + slope * x.sum(), 2 * x + slope

        given = {"jac": jac, "bounds": (0, 9), "checkpoint": path}
        result = tw.minimize(fun if jac else value_only(fun), [1.0], **given)
        assert result.x == pytest.approx([answer], abs=1e-6)


@pytest.mark.parametrize("method", ["adam", "lbfgs"])
def test_changed_data_and_no_budget_is_refused(method, path):
    given = {"x0": START, "method": method, "jac": True, "max_steps": 5, "checkpoint": path}
    first, content = tw.minimize(rosenbrock, **given), path.read_bytes()
    with pytest.raises(tw.CheckpointError, match="the objective gives other numbers"):
        tw.minimize(affine(rosenbrock, 1.001, 0), **given)
    rounded_otherwise = tw.minimize(affine(rosenbrock, 1 + 1e-15, 0), **given)
    assert np.array_equal(rounded_otherwise.x, first.x)
    assert path.read_bytes() == content


def test_a_point_that_is_no_longer_defined_is_refused(path):
    tw.minimize(distance_to(-1), [1.0], jac=True, checkpoint=path)
    with pytest.raises(tw.CheckpointError, match="not finite at the point"):
        tw.minimize(barrier, [1.0], jac=True, checkpoint=path)


def test_a_finished_run_costs_a_few_calls_and_says_if_it_began_elsewhere(path):
    first, fun = tw.minimize(rosenbrock, START, jac=True, checkpoint=path), Watched(rosenbrock)
    assert_same(tw.minimize(fun, first.x, jac=True, checkpoint=path), first)
    assert 1 <= len(fun.points) <= 4 + len(START)
    with pytest.warns(UserWarning, match="from another start") as caught:
        tw.minimize(rosenbrock, -START, jac=True, checkpoint=path)
    assert caught[0].filename == __file__


def test_each_call_has_its_own_max_time(path, monkeypatch):
    clock = itertools.count()
    for module in (
        "drivers.minimize",
        "problem.objective",
        "drivers.loop",
        "drivers.resumable_loop",
    ):
        monkeypatch.setattr(f"thalweg.{module}.perf_counter", clock.__next__)
    given = {"x0": START, "method": "adam", "jac": True, "max_time": 100, "checkpoint": path}
    first, second = (tw.minimize(rosenbrock, **given) for _ in range(2))
    assert first.reason == second.reason == "max_time"
    assert second.nit >= 2 * first.nit - 2 > 10
    assert (np.diff(second.history["time"]) > 0).all()


def test_a_trace_is_taken_back_to_the_checkpoint(path, tmp_path):
    trace, given = tmp_path / "run.jsonl", settings("rate")
    unbroken = tw.minimize(**given)
    for steps in (0, 4, 9):
        tw.minimize(**given | {"max_steps": steps}, checkpoint=path, trace=trace)
        earlier = path.read_bytes()
        tw.minimize(**given | {"max_steps": steps + 3}, checkpoint=path, trace=trace)
        path.write_bytes(earlier)  # as if the process had been killed
        trace.write_bytes(trace.read_bytes()[:-9])
    tw.minimize(**given, checkpoint=path, trace=trace)
    columns = tw.read_trace(trace)
    for name in unbroken.history.keys() - {"time"}:
        np.testing.assert_array_equal(columns[name], unbroken.history[name])


def test_a_resumed_run_may_start_a_trace_but_takes_no_other(path, tmp_path):
    given, other = settings("Adam") | {"checkpoint": path}, tmp_path / "other.jsonl"
    tw.minimize(**given | {"max_steps": 3})
    for steps in (5, 8):
        tw.minimize(**given | {"max_steps": steps}, trace=tmp_path / "run.jsonl")
    assert tw.read_trace(tmp_path / "run.jsonl")["step"].tolist() == [3, 4, 5, 6, 7, 8]
    tw.minimize(**settings("SGD"), trace=other)
    content = other.read_bytes()
    with pytest.raises(FileExistsError, match="another run"):
        tw.minimize(**given, trace=other)
    assert other.read_bytes() == content
    with pytest.raises(ValueError, match="must be two files"):
        tw.minimize(**given, trace=path)
