"""Whole runs of L-BFGS-B and BFGS, on inputs that other optimizers get wrong."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from problems import ROSENBROCK_START, Watched, affine, barrier, bowl, rosenbrock, value_only
from smoothing import Smoothing

import thalweg as tw


@pytest.fixture(params=[tw.LBFGS(10), tw.BFGS(), tw.BFGS(self_scaling=False)], ids=repr)
def method(request):
    return request.param


def quadratic(size, seed=0, condition=100):
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.standard_normal((size, size)))[0]
    hessian, centre = axes * np.geomspace(1, condition, size) @ axes.T, rng.standard_normal(size)
    return lambda x: ((x - centre) @ hessian @ (x - centre) / 2, hessian @ (x - centre)), hessian


def test_smoothing_goes_past_where_the_objective_stops_resolving():
    problem = Smoothing.seeded()
    result = problem.solve(tw.LBFGS())
    assert result.reason == "converged"
    assert result.nfev <= 200
    assert problem.distance(result.x) <= 1e-9


class TestNoFalseSuccess:
    @pytest.mark.parametrize("jac", [True, None])
    def test_a_bound_at_which_the_objective_is_infinite(self, jac):
        result = tw.minimize(
            barrier if jac else value_only(barrier), [10], jac=jac, bounds=(0, None)
        )
        assert result.success
        assert result.x == pytest.approx(1, abs=1e-6)

    @pytest.mark.parametrize("start", [ROSENBROCK_START, (1000, -1000), (1 + 1e-6, 1)])
    @pytest.mark.parametrize(
        ("scale", "offset"), [(1, 0), (1e-8, 0), (1, 1e9), (1e40, -1e45), (1e-90, 0)]
    )
    def test_any_scale_offset_and_start(self, method, scale, offset, start):
        result = tw.minimize(affine(rosenbrock, scale, offset), start, method, jac=True)
        assert result.success, result
        if offset and start == (1000, -1000):  # its fall is huge, so the values set the limit
            assert rosenbrock(result.x)[0] <= 16 * 2.0**-52 * abs(offset / scale)
        else:
            assert result.x == pytest.approx([1, 1], abs=1e-6)

    @pytest.mark.parametrize("jac", [True, None])
    @pytest.mark.parametrize("unit", [1e-9, 1e6, (1e-5, 1e3)])
    def test_any_units_of_x(self, method, unit, jac):
        def fun(x):
            value, g = rosenbrock(x / unit)
            return value, g / unit

        start = np.multiply(ROSENBROCK_START, unit)
        result = tw.minimize(fun if jac else value_only(fun), start, method, jac=jac)
        assert result.success, result
        assert result.x / unit == pytest.approx([1, 1], abs=1e-4)

    @pytest.mark.parametrize("halved", range(3))
    def test_a_gradient_with_one_term_halved(self, method, halved):
        def fun(p):
            x, y = p
            terms = np.array([-400 * x * (y - x * x), -2 * (1 - x), 200 * (y - x * x)])
            terms[halved] /= 2
            return rosenbrock(p)[0], np.array([terms[0] + terms[1], terms[2]])

        result = tw.minimize(fun, ROSENBROCK_START, method, jac=True)
        if result.success:  # the wrong gradient is zero at the minimum too
            assert result.x == pytest.approx([1, 1], abs=1e-6)
        else:
            assert result.reason == "stalled"
            assert "gradient does not match the function" in result.message
        assert result.fun == fun(result.x)[0]
        assert result.nfev < 1000

    def test_a_gradient_of_the_wrong_sign(self, method):
        result = tw.minimize(lambda x: (bowl(x)[0], -bowl(x)[1]), [0, 0], method, jac=True)
        assert (result.reason, result.fun) == ("stalled", 13)
        assert "gradient does not match the function" in result.message

    @pytest.mark.parametrize("start", [np.array(ROSENBROCK_START), np.float32(ROSENBROCK_START)])
    def test_single_precision_without_a_gradient(self, method, start):
        result = tw.minimize(lambda x: rosenbrock(x.astype("f4"))[0], start, method)
        assert result.success, result
        assert result.x == pytest.approx([1, 1], abs=2e-3)

    def test_a_large_offset_without_a_gradient(self, method):
        result = tw.minimize(value_only(affine(rosenbrock, 1, 1e9)), ROSENBROCK_START, method)
        assert result.x == pytest.approx([1, 1], abs=1e-2)

    def test_the_floor_of_the_valley_far_from_the_minimum(self, method):
        starts = np.random.default_rng(0).uniform(-1e3, 1e3, (5, 2))
        for start in [(1e3, 1e5), *starts]:
            result = tw.minimize(rosenbrock, start, method, jac=True)
            assert result.success, (start, result)
            assert result.fun < 1e-8, (start, result)
        for start in starts * 1e3:  # from where the way is too long
            assert not tw.minimize(rosenbrock, start, method, jac=True, max_steps=200).success

    def test_a_narrow_valley(self, method):
        fun, _ = quadratic(6, condition=1e10)
        result = tw.minimize(fun, np.zeros(6), method, jac=True)
        assert result.success, result
        assert result.fun < 1e-8

    @pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid", "ignore:divide")
    @pytest.mark.parametrize(
        "fun",
        [
            lambda x: (x[0], np.ones(1)),
            lambda x: (-x @ x, -2 * x),
            lambda x: (np.log(x[0]) if x[0] > 0 else np.nan, 1 / x),
            lambda x: (x[0] if x[0] > 0 else np.inf, np.ones(1)),
        ],
    )
    def test_an_objective_with_no_minimum(self, method, fun):
        watched = Watched(fun)
        result = tw.minimize(watched, [1.0], method, jac=True, max_evals=5000)
        assert not result.success, result
        assert np.isfinite([result.fun, *np.ravel(watched.points)]).all()

    def test_a_kink_is_no_fault_of_the_gradient(self, method):
        result = tw.minimize(
            lambda x: (abs(x - 0.1).sum(), np.where(x > 0.1, 1.0, -1.0)),
            [3.0, -1.3],
            method,
            jac=True,
        )
        assert result.fun < 1e-15 if result.success else "kink" in result.message

    def test_precision_is_a_failure_only_for_a_gtol(self, method):
        fun = lambda x: (np.sum(x**3 / 3 - 2 * x), x**2 - 2)  # noqa: E731
        result = tw.minimize(fun, [1, 2], method, jac=True, gtol=1e-20)
        assert (result.reason, result.success) == ("precision", False)
        assert result.x == pytest.approx(2**0.5, abs=1e-14)


class TestWithoutAGradient:
    @pytest.mark.parametrize(("noise", "error"), [(1e-9, 1e-4), (1e-6, 3e-3)])
    def test_differences_widen_for_a_noisy_objective(self, method, noise, error):
        rng = np.random.default_rng(0)
        result = tw.minimize(lambda x: bowl(x)[0] + noise * rng.standard_normal(), [0, 0], method)
        assert result.success, result
        assert result.x == pytest.approx([3, -1], abs=error)

    def test_a_single_precision_model_with_a_double_precision_penalty(self, method):
        result = tw.minimize(
            lambda x: float(bowl(x.astype("f4"))[0]) + 1e-3 * x @ x, [0.1, 0.1], method
        )
        assert result.success, result
        assert result.x == pytest.approx([3 / 1.001, -4 / 4.001], abs=1e-4)

    def test_the_edge_of_a_flat_floor(self, method):
        result = tw.minimize(lambda x: np.sum(np.maximum(x, 0) ** 2), [3, 1], method)
        assert result.success, result
        assert result.fun < 1e-12


@pytest.mark.parametrize("start", [0, 400])
def test_an_infimum_at_infinity_is_a_success_only_once_it_is_reached(method, start):
    result = tw.minimize(lambda x: (np.exp(-x[0]), -np.exp(-x)), [start], method, jac=True)
    assert result.fun < 1e-290 or not result.success
    assert result.nfev < 5000


class TestLineSearch:
    @pytest.mark.filterwarnings("ignore:overflow")
    @pytest.mark.parametrize(
        ("fun", "start", "answer"),
        [
            (lambda x: (np.sqrt(1 + x @ x), x / np.sqrt(1 + x @ x)), 10, 0),
            (lambda x: (np.log(np.cosh(x[0])), np.tanh(x)), 5, 0),
            (lambda x: (np.log(np.cosh(x[0])), np.tanh(x)), 600, 0),
            (lambda x: (np.cosh(x[0]), np.sinh(x)), 100, 0),
            (barrier, 3, 1),
            (barrier, 1e6, 1),
            (barrier, 1e-12, 1),
        ],
    )
    def test_hard_lines(self, method, fun, start, answer):
        result = tw.minimize(fun, [start], method, jac=True)
        assert result.success, result
        assert result.x == pytest.approx(answer, abs=1e-6)

    def test_the_gradient_leads_through_noise_in_the_values(self, method):
        fun, _ = quadratic(8)
        rng = np.random.default_rng(0)

        def noisy(x):
            value, g = fun(x)
            return value + 1e-7 * rng.standard_normal(), g

        assert tw.minimize(noisy, np.zeros(8), method, jac=True, gtol=1e-10).success

    def test_the_objective_never_rises_beyond_rounding(self, method):
        values = tw.minimize(rosenbrock, np.full(8, -3), method, jac=True).history["fun"]
        assert (np.diff(values) <= 1e-14 * values[:-1]).all()


class TestBox:
    @given(
        st.integers(0, 10**6),
        st.integers(1, 40),
        st.none() | st.integers(1, 12),
        st.sampled_from(["f4", "f8"]),
    )
    def test_least_squares_agrees_with_an_active_set_solver(self, seed, size, memory, dtype):
        rng = np.random.default_rng(seed)
        a, b = rng.standard_normal((2 * size + 3, size)), 5 * rng.standard_normal(2 * size + 3)
        lower = np.where(rng.random(size) < 0.8, rng.uniform(-1, 0.3, size), -np.inf)
        upper = np.where(rng.random(size) < 0.8, rng.uniform(0.31, 1, size), np.inf)
        fun = Watched(lambda x: (np.sum((a @ x - b) ** 2) / 2, a.T @ (a @ x - b)))
        start, bounds = rng.standard_normal(size).astype(dtype), tw.Bounds(lower, upper)
        result = tw.minimize(fun, start, tw.LBFGS(memory), jac=True, bounds=bounds)
        exact = scipy.optimize.lsq_linear(a, b, (lower, upper), "bvls", tol=1e-14)
        assert result.success, result
        np.testing.assert_allclose(result.x, exact.x, atol=1e-3 if dtype == "f4" else 1e-5)
        assert ((lower <= fun.points) & (fun.points <= upper)).all()
        if dtype == "f8":
            np.testing.assert_array_equal(result.x == lower, exact.active_mask == -1)

    def test_far_bounds_change_no_bit(self, method):
        free, boxed = (
            tw.minimize(rosenbrock, np.zeros(9), method, jac=True, bounds=b)
            for b in (None, (-1e3, 1e3))
        )
        np.testing.assert_array_equal(free.history["fun"], boxed.history["fun"])

    def test_a_linear_objective_ends_in_a_far_corner(self, method):
        c = np.array([1, -1e-3, 5])
        result = tw.minimize(
            lambda x: (c @ x, c), np.zeros(3), method, jac=True, bounds=(-1e6, 1e6)
        )
        assert (result.reason, list(result.x)) == ("converged", [-1e6, 1e6, -1e6])
        assert result.nfev < 30

    @pytest.mark.parametrize("bounds", [None, (-0.8, 0.8)])
    def test_the_same_bits_for_any_number_of_threads(self, set_threads, bounds):
        problem, answers = Smoothing.seeded(50_000), set()
        for threads in (1, 2, 3):
            set_threads(threads)
            result = tw.minimize(problem, np.zeros(50_000), jac=True, bounds=bounds, max_steps=25)
            answers.add(result.x.tobytes())
        assert len(answers) == 1


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("bounds", [None, "uniform", "each"])
def test_memory_is_twice_the_history_and_twelve_vectors(bounds, dtype):
    size = 200_000
    weights, start = np.linspace(1, 9, size, dtype=dtype), np.zeros(size, dtype)
    high = np.linspace(0.5, 2, size, dtype=dtype)
    bounds = {"uniform": (-1, 0.9), "each": tw.Bounds(-high, high)}.get(bounds)

    def fun(x):  # allocates only the gradient
        x -= 1
        g = weights * x
        return float(g @ x) / 2, g

    tw.minimize(fun, start, jac=True, bounds=bounds, max_steps=3)
    tracemalloc.start()
    result = tw.minimize(fun, start, jac=True, bounds=bounds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.success
    assert peak <= 32 * start.nbytes


class TestInverseHessian:
    @pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
    def test_it_has_the_scale_of_the_true_one(self, method, scale):
        fun, hessian = quadratic(30, condition=3)
        result = tw.minimize(affine(fun, scale, 0), np.zeros(30), method, jac=True)
        ratios = np.linalg.eigvals(np.asarray(result.hess_inv) @ hessian * scale).real
        assert 1 / 4 < ratios.min() <= ratios.max() < 4

    @pytest.mark.parametrize("method", [tw.LBFGS(c2=1e-3), tw.BFGS(False, c2=1e-3)], ids=repr)
    def test_exact_searches_recover_a_quadratic(self, method):
        fun, hessian = quadratic(4)
        result = tw.minimize(fun, np.zeros(4), method, jac=True, max_steps=4)
        np.testing.assert_allclose(result.hess_inv @ hessian, np.eye(4), atol=0.05)

    def test_the_operator_is_scipys_product_with_a_scaled_start(self):
        fun, hessian = quadratic(12)
        path = []
        result = tw.minimize(
            fun,
            np.zeros(12),
            tw.LBFGS(3),
            jac=True,
            max_steps=8,
            callback=lambda r: path.append(r.x),
        )
        s = np.diff(path, axis=0)[-3:]
        y = s @ hessian
        scale = s[-1] @ y[-1] / (y[-1] @ y[-1])
        expected = scale * scipy.optimize.LbfgsInvHessProduct(s, scale * y).todense()
        inverse = pickle.loads(pickle.dumps(result)).hess_inv
        np.testing.assert_allclose(inverse.todense(), expected, atol=1e-12)
        np.testing.assert_allclose(inverse @ s[0], expected @ s[0], atol=1e-12)


def test_self_scaling_pays_on_a_small_network():
    rng = np.random.default_rng(0)
    t = np.linspace(-1, 1, 60)[:, None]

    def loss(p):
        w, b, v = p.reshape(3, -1)
        hidden = np.tanh(t * w + b)
        error = hidden @ v - np.sin(4 * t[:, 0])
        back = np.outer(error, v) * (1 - hidden**2)
        return error @ error / 2, np.concatenate([(back * t).sum(0), back.sum(0), error @ hidden])

    start = rng.standard_normal(36)
    plain, scaled = (
        tw.minimize(loss, start, tw.BFGS(scaling), jac=True, max_evals=1000).fun
        for scaling in (False, True)
    )
    assert scaled < plain / 10


class TestStages:
    def test_one_history_and_each_stage_counts_its_own_steps(self):
        decay, stages = tw.schedules.linear(0.01, 10), []
        method = [tw.Stage(tw.Adam(decay), steps=3), tw.Stage(tw.SGD(decay), steps=2), "L-BFGS-B"]
        fun = Watched(bowl)
        result = tw.minimize(
            fun, [0, 0], method, jac=True, callback=lambda r: stages.append(r.stage)
        )
        assert result.reason == "converged"
        assert list(result.history["step"]) == list(range(result.nit + 1))
        assert result.history["lr"][:6] == pytest.approx([0.01, 0.01, 0.009, 0.008, 0.01, 0.009])
        assert stages[:7] == [0, 0, 0, 0, 1, 1, 2]
        assert len({x.tobytes() for x in fun.points}) == result.nfev

    def test_a_stage_that_stalls_hands_over(self):
        method = [tw.Adam(tw.schedules.cosine(0.01, 5)), tw.BFGS()]
        result = tw.minimize(rosenbrock, ROSENBROCK_START, method, jac=True)
        assert result.x == pytest.approx([1, 1])
        assert result.hess_inv.shape == (2, 2)

    @pytest.mark.parametrize(("budget", "nit"), [({"max_steps": 7}, 7), ({"max_evals": 4}, 3)])
    def test_budgets_are_for_the_whole_run(self, budget, nit):
        method = [tw.Stage("adam", steps=5), tw.LBFGS()]
        result = tw.minimize(rosenbrock, ROSENBROCK_START, method, jac=True, **budget)
        assert (result.reason, result.nit) == (*budget, nit)

    def test_a_plateau_callback_leaves_the_search_alone(self):
        method = [tw.Stage("adam", steps=5), tw.LBFGS()]
        plateau = tw.ReduceOnPlateau(patience=1, threshold=0.5)
        assert tw.minimize(rosenbrock, ROSENBROCK_START, method, jac=True, callback=plateau).success


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": ["adam", "bfgs"], "x0": np.zeros(100_000)}, "80.0 GB for 100,000 variables"),
        ({"method": []}, "empty"),
        ({"method": [3]}, "method must be"),
    ],
)
def test_a_method_that_cannot_run_is_refused_before_any_call(changes, message):
    fun = Watched(bowl)
    with pytest.raises((TypeError, ValueError), match=message):
        tw.minimize(**{"fun": fun, "x0": [0, 0], "jac": True} | changes)
    assert not fun.points


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="LBFGS's memory"):
        tw.LBFGS(0)
    with pytest.raises(ValueError, match="c1 must be less than c2"):
        tw.BFGS(c1=0.5, c2=0.1)
    with pytest.raises(TypeError, match="first-order"):
        tw.Optimizer(np.zeros(1), tw.LBFGS())
    with pytest.raises(ValueError, match="no rate to set"):
        tw.minimize(bowl, [0, 0], jac=True, callback=lambda run: setattr(run, "lr", 1))
