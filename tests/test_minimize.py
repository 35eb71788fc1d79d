"""What `minimize` does for every method."""

import io
import itertools
import time

import numpy as np
import pytest
import scipy.optimize
from problems import ROSENBROCK_START, Watched, affine, bowl, distance_to, rosenbrock, value_only

import thalweg as tw
from thalweg.drivers import progress
from thalweg.record import history

METHODS = [tw.SGD(0.1, 0.3), tw.Adam(0.1), tw.LBFGS(10), tw.BFGS()]


@pytest.fixture(params=METHODS, ids=repr)
def method(request):
    return request.param


@pytest.mark.parametrize(
    ("x0", "dtype"),
    [
        (0, "f8"),
        ([0, 0], "f8"),
        (np.zeros((2, 3), "f4"), "f4"),
        (np.zeros((3, 2)).T[:, ::-1], "f8"),
        (np.zeros(700, ">f8"), "f8"),
        (np.zeros((2, 2), complex), "c16"),
    ],
)
@pytest.mark.parametrize("jac", [True, None])
def test_any_start_keeps_its_shape_and_precision(method, x0, dtype, jac):
    if jac is None and np.size(x0) > 100:
        x0 = x0[:5]
    shape = np.shape(x0)
    answer = np.linspace(1, 2, np.size(x0)).reshape(shape) * (1 - 1j if dtype == "c16" else 1)
    fun = Watched(distance_to(answer))
    result = tw.minimize(fun if jac else value_only(fun), x0, method, jac=jac)
    assert result.success, result
    assert {(a.shape, a.dtype) for a in (result.x, result.jac, *fun.points)} == {
        (shape, np.dtype(dtype))
    }
    np.testing.assert_allclose(result.x, answer, atol=1e-4 if dtype == "f4" else 1e-6)
    assert not np.any(x0)


@pytest.mark.parametrize("size", [3, 600])
@pytest.mark.parametrize("separate_jac", [False, True])
def test_an_objective_may_keep_or_spoil_x_and_reuse_its_buffer(method, size, separate_jac):
    weights, buffer, kept = np.linspace(1, 3, size), np.empty(size), []

    def clean(x):
        return weights @ (x - 1) ** 2, 2 * weights * (x - 1)

    def rude(x):
        value, buffer[:] = clean(x)
        x[:] = value
        kept.append((x, value))
        return value, buffer

    def solve(pair):
        fun, jac = (value_only(pair), lambda x: pair(x)[1]) if separate_jac else (pair, True)
        return tw.minimize(fun, np.zeros(size), method, jac=jac, max_steps=30)

    expected, result = solve(clean), solve(rude)
    buffer[:] = np.nan
    np.testing.assert_array_equal([result.x, result.jac], [expected.x, expected.jac])
    assert all((x == value).all() for x, value in kept)


def test_args_and_loose_return_types(method):
    def fun(x, centre):
        return np.array([(x[0] - centre) ** 2]), [2 * (x[0] - centre)]

    for args in ((4,), 4):
        assert tw.minimize(fun, [0], method, jac=True, args=args).x == pytest.approx(4, abs=1e-5)


@pytest.mark.parametrize("name", ["adam", "ADAM", " Adam ", tw.Adam])
def test_a_name_gives_the_defaults(name):
    result = tw.minimize(bowl, [0, 0], name, jac=True, max_steps=1)
    assert result.x == pytest.approx([1e-3, -1e-3])


class TestBounds:
    @pytest.mark.parametrize(
        ("bounds", "answer"),
        [
            ((0, 2), (2, 0)),
            ((None, -2), (-2, -2)),
            ([(0, 1), (2, 5)], (1, 2)),
            (np.array([[0, 1], [2, 5]]), (1, 2)),
            ([(None, None), (0.5, 0.5)], (3, 0.5)),
            ([(1, 1), (2, 2)], (1, 2)),
            (tw.Bounds([0, 1], [2, 5]), (2, 1)),
            (tw.Bounds(upper=[2, None]), (2, -1)),
            (scipy.optimize.Bounds(0, [2, np.inf]), (2, 0)),
            ((-np.inf, None), (3, -1)),
        ],
    )
    @pytest.mark.parametrize("jac", [True, None, "3-point"])
    def test_forms(self, method, bounds, answer, jac):
        fun = bowl if jac is True else value_only(bowl)
        result = tw.minimize(fun, [0, 0], method, jac=jac, bounds=bounds)
        assert result.success, result
        assert result.x == pytest.approx(answer, abs=1e-5)
        assert np.isfinite(result.jac).all()

    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    @pytest.mark.parametrize("jac", [True, None, "3-point"])
    def test_no_call_is_outside(self, method, dtype, jac):
        lower, upper = np.array([0.1, -5, 0.3, 1]), np.array([0.7, 5, 0.3 + 1e-6, 9])
        fun = Watched(distance_to(np.array([2, 1, 0, -1])))
        objective, bounds = fun if jac is True else value_only(fun), tw.Bounds(lower, upper)
        result = tw.minimize(objective, np.full(4, 8, dtype), method, jac=jac, bounds=bounds)
        assert ((lower <= fun.points) & (fun.points <= upper)).all()
        assert result.x == pytest.approx([0.7, 1, 0.3, 1], abs=1e-3)


class TestBudgets:
    def test_no_steps(self, method):
        result = tw.minimize(bowl, [0, 0], method, jac=True, max_steps=0)
        assert (result.reason, result.nit, result.nfev, result.fun) == ("max_steps", 0, 1, 13)

    @pytest.mark.parametrize("jac", [True, None])
    @pytest.mark.parametrize("allowed", [1, 5, 60, 170])
    def test_evaluations(self, method, allowed, jac):
        fun = Watched(affine(rosenbrock, 1e-3, 0))
        objective = fun if jac else value_only(fun)
        result = tw.minimize(objective, np.zeros(50), method, jac=jac, max_evals=allowed)
        assert (result.reason, result.success) == ("max_evals", False)
        assert result.nfev == len(fun.points) <= allowed
        assert result.fun == fun(result.x)[0]
        assert result.jac.shape == (50,)

    def test_time(self, method):
        def slow(x):
            time.sleep(0.02)
            return bowl(x)

        result = tw.minimize(slow, [0, 0], method, jac=True, max_time=0.01)
        assert (result.reason, result.nfev, result.fun) == ("max_time", 1, 13)

    def test_gtol(self, method):
        result = tw.minimize(bowl, [0, 0], method, jac=True, gtol=1e-3)
        assert result.reason == "converged"
        assert abs(bowl(result.x)[1]).max() == result.grad_norm <= 1e-3
        assert (result.history["grad_norm"][:-1] > 1e-3).all()


class TestHonesty:
    @pytest.mark.parametrize("returned", [(np.nan, [0, 0]), (-np.inf, [1, 1]), (1, [0, np.nan])])
    def test_a_start_that_is_not_finite(self, method, returned):
        result = tw.minimize(lambda x: returned, [1, 2], method, jac=True, target=0)
        assert (result.reason, result.success, list(result.x)) == ("non_finite", False, [1, 2])

    def test_a_start_at_the_minimum(self, method):
        result = tw.minimize(rosenbrock, [1, 1], method, jac=True)
        assert (result.reason, result.nit) == ("converged", 0)

    def test_a_wrong_gradient_whose_zero_is_reached(self, method):
        def halved(x):
            return np.sum((x - 1) ** 2 + (x - 3) ** 2), 2 * (x - 1) + (x - 3)

        for gtol in (None, 1e-6):
            result = tw.minimize(halved, [0.0], method, jac=True, gtol=gtol)
            assert not result.success
            assert "gradient does not match the function" in result.message

    def test_an_objective_that_ignores_x_is_no_success(self, method):
        result = tw.minimize(lambda _: 0.1, [3.1], method)
        assert (result.reason, result.success) == ("stalled", False)

    def test_differences_do_not_claim_a_gtol_below_their_error(self, method):
        result = tw.minimize(value_only(affine(bowl, 1, 1e3)), [0, 0], method, gtol=1e-14)
        assert (result.reason, result.success) == ("precision", False)
        assert result.x == pytest.approx([3, -1], abs=1e-6)

    @pytest.mark.parametrize("offset", [1e9, -1e9])
    def test_differences_of_a_large_objective(self, method, offset):
        result = tw.minimize(value_only(affine(bowl, 1, offset)), [0, 0], method)
        assert result.success
        assert result.x == pytest.approx([3, -1], abs=1e-3)

    @pytest.mark.parametrize("cast", [np.float32, float])
    def test_differences_of_an_objective_in_single_precision(self, method, cast):
        result = tw.minimize(lambda x: cast(bowl(x.astype("f4"))[0] + 1), [0.3, 0.4], method)
        assert result.success
        assert result.x == pytest.approx([3, -1], abs=2e-3)

    def test_an_error_in_the_objective_propagates(self, method):
        calls = itertools.count()
        with pytest.raises(ZeroDivisionError):
            tw.minimize(lambda x: (1 / (2 - next(calls)), x), [1.0], method, jac=True)


class TestCallback:
    def test_sees_the_start_and_each_step(self, method):
        seen = []

        def watch(run):
            seen.append((run.step, run.x, run.fun, run.grad_norm))
            run.record(double=2 * run.step)
            if run.step == 3:
                run.stop()

        result = tw.minimize(affine(rosenbrock, 1e-3, 0), [0, 0], method, jac=True, callback=watch)
        assert (result.reason, result.success, result.nit) == ("stopped", False, 3)
        steps, xs, funs, _ = zip(*seen, strict=True)
        assert list(funs) == [1e-3 * rosenbrock(x)[0] for x in xs] == list(result.history["fun"])
        assert list(result.history["double"]) == [2 * step for step in steps] == [0, 2, 4, 6]
        with pytest.raises(ValueError, match="read-only"):
            xs[0][0] = 1

    def test_the_rate_is_that_of_the_step_just_taken(self):
        def steer(run):
            if run.step == 2:
                run.lr = 0.05

        method = tw.SGD(tw.schedules.linear(0.1, 10))
        result = tw.minimize(bowl, [0, 0], method, jac=True, max_steps=4, callback=steer)
        assert result.history["lr"] == pytest.approx([0.1, 0.1, 0.09, 0.05, 0.05])

    @pytest.mark.parametrize("values", [{"fun": 1}, {"note": "text"}, {"x": [1, 2]}])
    def test_bad_records_are_refused(self, values):
        with pytest.raises((TypeError, ValueError), match=next(iter(values))):
            tw.minimize(bowl, [0, 0], "sgd", jac=True, callback=lambda run: run.record(**values))


def test_the_history_is_bounded_and_keeps_its_ends_and_rare_records(monkeypatch):
    def rarely(run):
        if run.step == 333:
            run.record(rare=1)

    monkeypatch.setattr(history, "MAX_ROWS", 100)
    result = tw.minimize(bowl, [0, 0], tw.SGD(1e-6), jac=True, max_steps=1001, callback=rarely)
    steps = result.history["step"]
    assert list(steps) == sorted([*range(0, 1001, 16), 333, 1001])
    assert list(steps[result.history["rare"] == 1]) == [333]


@pytest.mark.parametrize(
    ("wanted", "terminal", "quiet_seconds", "shown"),
    [
        (None, True, 0, True),
        (None, True, 60, False),
        (None, False, 0, False),
        (True, False, 60, True),
        (False, True, 0, False),
    ],
)
def test_progress(monkeypatch, wanted, terminal, quiet_seconds, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    tw.minimize(bowl, [0, 0], "adam", jac=True, max_steps=5, progress=wanted)
    assert ("f=13" in stream.getvalue()) == shown


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x0": [0, np.nan]}, r"x0\[1\] is nan"),
        ({"x0": []}, "x0 is empty"),
        ({"x0": ["a", "b"]}, "x0 must hold numbers"),
        ({"x0": [[1], [2, 3]]}, "x0 must be one array"),
        ({"bounds": [(0, 1), (3, 2)]}, "variable 1 are crossed"),
        ({"bounds": (1, 0)}, "crossed"),
        ({"bounds": [(0, 1)] * 3}, "x0 has 2 variables"),
        ({"bounds": ([0, 0, 0], [1, 1, 1])}, r"Bounds\(lower, upper\)"),
        ({"bounds": tw.Bounds([0, 0, 0])}, r"lower bounds have shape \(3,\)"),
        ({"bounds": (0, np.nan)}, "upper bounds hold NaN"),
        ({"bounds": ("a", None)}, "lower bounds must be real"),
        ({"x0": [1j, 1], "bounds": (0, 1)}, "complex"),
        ({"method": "adm"}, "no method here is called 'adm'"),
        ({"jac": "cs"}, "jac must be"),
        ({"jac": None}, "pass jac=True"),
        ({"fun": value_only(bowl)}, r"must return \(value, gradient\)"),
        ({"fun": lambda x: (None, x)}, "must return a real number, not None"),
        ({"fun": lambda x: (1j, x)}, "must return a real number"),
        ({"fun": lambda x: (x, x)}, r"one number, not an array of shape \(2,\)"),
        ({"fun": lambda x: (1, x[:1])}, r"gradient has shape \(1,\)"),
        ({"fun": lambda x: (1, None)}, "gradient must be an array"),
        ({"fun": lambda x: (1, x.T), "x0": np.ones((2, 3))}, r"shape \(3, 2\)"),
        ({"fun": 3}, "fun must be a function"),
        ({"gtol": -1}, "gtol"),
        ({"max_steps": 1.5}, "max_steps"),
        ({"max_evals": 0}, "max_evals"),
        ({"target": np.nan}, "target"),
        ({"callback": 3}, "callback"),
        ({"progress": "yes"}, "progress"),
    ],
)
def test_bad_input_is_named(changes, message):
    call = {"fun": bowl, "x0": ROSENBROCK_START, "method": "adam", "jac": True} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        tw.minimize(**call)


@pytest.mark.parametrize("method", [tw.Adam(0.1), tw.LBFGS()])
@pytest.mark.parametrize("holder", ["array", "pair", "base"])
def test_a_gradient_that_the_function_can_still_reach_is_copied(method, holder):
    def plain(x):
        return ((x - [1, 2]) ** 4).sum(), 4 * (x - [1, 2]) ** 3

    kept = {"array": np.zeros(2), "pair": [0, np.zeros(2)], "base": np.zeros(3)}[holder]

    def reusing(x):
        if holder == "pair":
            kept[0], kept[1][:] = plain(x)
            return kept
        value, kept[:2] = plain(x)
        return value, kept if holder == "array" else kept[:2]

    expected, got = (
        tw.minimize(f, [0, 0], method, jac=True, max_steps=9) for f in (plain, reusing)
    )
    reusing(np.zeros(2))
    assert (got.x.tolist(), got.jac.tolist()) == (expected.x.tolist(), expected.jac.tolist())
