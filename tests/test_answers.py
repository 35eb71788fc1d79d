"""Answers and verdicts, on inputs in their own units that are easy to get wrong."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize
import units
from problems import ROSENBROCK_START, Watched, bowl, rosenbrock, value_only
from resuming import assert_same
from scipy.integrate import solve_ivp
from scipy.special import expit, log_ndtr

import thalweg as tw
import thalweg.scipy
from benchmarks import physical, regressions

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid|divide).*:RuntimeWarning:test_")
both = pytest.mark.parametrize("jac", [True, None])


def solve(fun, x0, jac, **more):
    return tw.minimize(fun if jac else value_only(fun), x0, jac=jac, **more)


def squares(residuals):
    """Their sum, with its exact gradient by complex steps."""

    def fun(p):
        steps = 1e-30 * (np.abs(p) + 1e-30)
        slopes = [residuals(p + 1j * step).imag / step.sum() for step in np.diag(steps)]
        return (r := residuals(p)) @ r, 2 * np.array(slopes) @ r

    return fun


def linear(columns, y):
    """The objective, and its least value."""
    table = np.column_stack(columns).astype(float)
    centred = (table[:, 1:] - table[:, 1:].mean(0)) / table[:, 1:].std(0)
    least = np.linalg.lstsq(np.c_[table[:, 0], centred], y)[1][0]
    return squares(lambda p: table @ p - y), least


@both
@pytest.mark.parametrize("seed", range(40))
def test_units_and_origins_change_neither_verdict_nor_answer(seed, jac):
    plain, changed = (units.solve(seed, "plain", each, bool(jac)) for each in (False, True))
    assert units.verdict(plain, "plain") == units.verdict(changed, "plain") == "right"
    assert changed.result.nfev <= 2 * plain.result.nfev


@both
@pytest.mark.parametrize("twist", units.TWISTS[1:])
def test_no_twist_gives_a_false_success(twist, jac):
    verdicts = [units.verdict(units.solve(k, twist, True, bool(jac)), twist) for k in range(8)]
    assert verdicts == ["right"] * 8


@pytest.mark.parametrize(
    "seed",
    [
        *(149, 248, 1940, 2372, 5891, 10283),  # a kink that passes for a steep curvature
        *(299, 1847),  # a soft direction whose curvature differences take to be negative
        *(3819, 12009),  # noise that passes for the curvature of a variable
        *(602, 827, 6227),  # an endless valley that is narrower than the rounding of x
        *(891, 5571),  # differences whose steps are too long
        *(14233, 17113),  # one stair of a rounded function
        2355,  # searches that creep
    ],
)
def test_what_may_pass_for_a_minimum(seed):
    twist = units.TWISTS[seed % len(units.TWISTS)]
    outcome = units.solve(seed, twist, has_gradient=seed % 2 == 0)
    assert units.verdict(outcome, twist) == "right"
    assert outcome.result.nfev < 5000


@pytest.mark.parametrize("seed", [6, 92, 140, 231])
def test_a_zero_at_the_origin_whose_terms_cancel(seed):
    outcome = units.solve(seed, in_units=False, has_gradient=False)
    assert units.verdict(outcome, "plain") == "right"
    assert outcome.result.nfev < 800


@both
@pytest.mark.parametrize("size", [2, 30])
def test_a_level_floor_and_a_high_power_are_no_kinks(size, jac):
    mixing = np.eye(size) + 0.3 * np.eye(size, k=1)

    def penalty(x, power, least):
        excess = np.maximum(mixing @ x - 1, least)
        return (excess**power).sum(), power * excess ** (power - 1) @ mixing

    for shape in ((2, 0), (8, -np.inf))[: 1 + (size == 2)]:
        result = solve(lambda x, s=shape: penalty(x, *s), np.linspace(2, 3, size), jac)
        assert result.success, result
        assert result.fun < 1e-20


@pytest.mark.parametrize("model", physical.TUNED.values(), ids=physical.TUNED)
def test_physical_fits(model):
    for seed in range(3):
        chi2, least = model.chi2(seed)
        result = tw.minimize(chi2, model.start)
        assert result.success, result
        assert result.fun < least + 1e-3
        assert result.nfev < 250


class TestUnlikeSizes:
    def test_a_diode_without_noise(self):
        model = physical.TUNED["Diode"]
        data = model.curve(model.at, *model.truth)
        result = solve(
            squares(lambda p: (model.curve(model.at, *p) - data) / 1e-6), model.start, True
        )
        assert result.success
        assert result.x == pytest.approx(model.truth, rel=1e-8, abs=0)

    @both
    def test_economic_series_that_rise_together(self, jac):
        """Of the sizes and the kind of Longley's."""
        rng, year = np.random.default_rng(0), np.arange(1947, 1963)
        trends = [
            (100, 2.2, 1.5),
            (4e5, 2e4, 9e3),
            (3e3, 130, 700),
            (2.6e3, 60, 600),
            (1.2e5, 1.4e3, 700),
        ]
        columns = [a + b * (year - 1954) + rng.normal(0, c, 16) for a, b, c in trends]
        fun, least = linear(
            [year * 0 + 1, year, *columns], 700 * year - 13e5 + rng.normal(0, 300, 16)
        )
        result = solve(fun, np.zeros(7), jac)
        assert result.success, result
        assert result.fun == pytest.approx(least, rel=1e-8)

    @pytest.mark.parametrize("method", ["lbfgs", "bfgs", tw.LBFGS(10)])
    def test_a_logistic_regression_with_one_huge_column(self, method):
        rng = np.random.default_rng(0)
        table = np.c_[np.ones(500), rng.normal(size=500), rng.uniform(0, 3, 500)]
        y = rng.random(500) < expit(table @ [-1, 1, 1])

        def loss(w, table):
            return np.mean(np.logaddexp(0, z := table @ w) - y * z), (expit(z) - y) @ table / 500

        least = scipy.optimize.minimize(loss, np.zeros(3), (table,), jac=True, tol=1e-12).fun
        result = tw.minimize(loss, np.zeros(3), method, args=(table * [1, 1, 1e6],), jac=True)
        assert result.success, result
        assert result.fun == pytest.approx(least, rel=1e-10)

    def test_an_autoregression_of_tiny_values(self):
        noise = np.random.default_rng(0).normal(0, 2e-4, 500)
        series = np.array(list(itertools.accumulate(noise, lambda a, b: 0.74 * a + b)))

        def loss(p):
            return ((series[1:] - p[0] * series[:-1]) ** 2 / p[1] + np.log(p[1])).sum() / 2

        result = tw.minimize(loss, [0, 1], bounds=[(None, None), (0, None)])
        assert result.success, result
        assert result.x[0] == pytest.approx(series[1:] @ series[:-1] / (series[:-1] @ series[:-1]))

    @pytest.mark.parametrize("size", [50, 3000, 40_000])
    @pytest.mark.parametrize("bounded", [False, True])
    def test_many_variables(self, size, bounded):
        rng = np.random.default_rng(0)
        unit, centre = 10 ** rng.uniform(-12, 12, size), rng.uniform(1, 2, size)

        def fun(x):
            rise = np.diff(u := x / unit - centre)
            return u @ u + rise @ rise + 1, 2 * (u - np.diff(rise, prepend=0, append=0)) / unit

        result = solve(fun, np.zeros(size), True, bounds=(0, None) if bounded else None)
        assert result.success, result
        assert result.x / unit == pytest.approx(centre, abs=1e-4)
        assert result.nfev < 300


class TestAStartThatHidesTheScale:
    @staticmethod
    def tiny(x):
        return ((x / 1e-12 - [1, 2]) ** 2).sum() + 1, 2e12 * (x / 1e-12 - [1, 2])

    @both
    def test_from_zero(self, jac):
        result = solve(self.tiny, [0, 0], jac)
        assert result.success
        assert result.x * 1e12 == pytest.approx([1, 2])

    def test_adam_claims_nothing_where_it_has_only_bounced(self):
        result = solve(self.tiny, [3e-12, 3e-12], True, method="adam")
        assert not result.success or result.fun < 1 + 1e-9

    @both
    def test_a_bound_at_almost_zero(self, jac):
        t = np.linspace(0, 1, 20)
        fun = squares(lambda p: p[0] * t + p[1] - 3 * t - 2)
        result = solve(fun, [0, 1], jac, bounds=[(1e-30, None), (None, None)])
        assert result.success
        assert result.x == pytest.approx([3, 2])

    @both
    def test_a_huge_mean_from_one(self, jac):
        values = np.random.default_rng(0).normal(1e16, 2e15, 30)
        result = solve(squares(lambda p: (p - values) / 2e15), [1], jac)
        assert result.success
        assert result.x == pytest.approx(values.mean())


class TestFarFromZero:
    @pytest.mark.parametrize(
        ("jac", "method"),
        [(None, "lbfgs"), (True, "lbfgs"), (True, tw.Adam(0.3)), (True, tw.SGD(0.1))],
    )
    def test_a_position_from_ranges(self, jac, method):
        rng, origin = np.random.default_rng(0), np.array([5e5, 5.4e6])
        beacons, place = origin + rng.uniform(-20, 20, (5, 2)), origin + np.array([3, -4])

        def ranges(p):
            return np.sqrt(((p - beacons) ** 2).sum(1))

        result = solve(squares(lambda p: ranges(p) - ranges(place)), origin, jac, method=method)
        assert result.success, result
        assert result.x == pytest.approx(place, abs=1e-6, rel=0)

    @pytest.mark.parametrize(("centre", "width", "jac"), [(6563, 0.1, True), (1.7e9, 1, None)])
    def test_a_narrow_peak(self, centre, width, jac):
        t, truth = centre + width * np.linspace(-5, 5, 100), (1, centre, width, 0.1)
        fun = squares(lambda p: physical.gaussian(t, *p) - physical.gaussian(t, *truth))
        result = solve(fun, [0.8, centre + 0.3 * width, 1.3 * width, 0], jac)
        assert result.success, result
        assert result.fun < 1e-10


class TestNearlyDependent:
    @both
    def test_a_line_through_an_hour_of_unix_times(self, jac):
        t = 1.7e9 + np.linspace(0, 3600, 60)
        y = 20 + 2e-4 * (t - t[0]) + np.random.default_rng(0).normal(0, 0.01, 60)
        fun, least = linear([t * 0 + 1, t], y)
        result = solve(fun, [0, 0], jac)
        assert result.success, result
        assert result.fun == pytest.approx(least, rel=1e-6)

    @pytest.mark.parametrize("method", ["lbfgs", tw.LBFGS(10)])
    def test_quadratics_of_condition_1e12(self, method):
        for seed in range(50):
            rng = np.random.default_rng(seed)
            size = rng.integers(2, 13)
            root = (
                np.geomspace(1, 1e6, size)[:, None] * np.linalg.qr(rng.normal(size=(size, size)))[0]
            )
            centre = rng.normal(size=size)
            result = tw.minimize(
                lambda x, a=root, c=centre: ((r := a @ (x - c)) @ r / 2, r @ a),
                np.zeros(size),
                method,
                jac=True,
            )
            assert result.fun < 1e-9 if result.success else method != "lbfgs", (seed, result)

    @both
    def test_an_exponential_from_far_away(self, jac):
        t = np.arange(40, 121, 5)
        fun = squares(lambda p: p[0] * np.exp(p[1] / (t + p[2])) - 0.02 * np.exp(4000 / (t + 250)))
        result = solve(fun, [3, 2e5, 1.5e4], jac)
        assert not result.success or result.fun < 1e-9, result

    @both
    def test_variables_that_are_redundant_or_unused(self, jac):
        t = np.linspace(0, 1, 20)
        result = solve(squares(lambda p: (p[0] + p[1]) * t + p[2] * p[3] - t**2), np.ones(5), jac)
        assert result.success, result
        assert result.fun == pytest.approx(np.polyfit(t, t**2, 1, full=True)[1][0])
        assert np.abs(result.x[[0, 1, 4]]).max() < 10

    @both
    def test_a_saddle_is_left(self, jac):
        result = solve(squares(lambda p: np.r_[p[0] * p[1] - 1, p[0] - p[1]]), [0, 0], jac)
        assert result.success, result
        assert result.fun < 1e-15


@pytest.mark.parametrize(
    ("fun", "x0", "jac"),
    [
        (lambda p: ((p[0] - p[1]) ** 2 - p.sum(), 2 * (p - p[::-1]) - 1), [0, 0], None),
        (lambda p: ((p[0] - p[1]) ** 2 - p.sum(), 2 * (p - p[::-1]) - 1), [0, 1], True),
        (lambda x: (-np.log(x[0]), -1 / x), [1], True),
    ],
)
def test_no_minimum_is_named(fun, x0, jac):
    result = solve(fun, x0, jac)
    assert not result.success
    assert "falls without end" in result.message


def test_a_batch_with_no_gradient_ends_nothing():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(200, 5))
    table *= np.sign(table @ np.arange(5) + rng.normal(size=200))[:, None]

    def hinge(w):
        row = table[rng.integers(200)]
        return max(1 - row @ w, 0), -row * (row @ w < 1)

    assert tw.minimize(hinge, np.zeros(5), tw.Adam(0.05), jac=True, max_steps=3000).nit == 3000


class TestNoise:
    def test_a_fit_through_an_adaptive_solver(self):
        t = np.linspace(0, 15, 60)

        def curves(p, **accuracy):
            def rates(_, y):
                return y[0] * (p[0] - p[1] * y[1]), y[1] * (p[3] * y[0] - p[2])

            return solve_ivp(rates, (0, 15), (10, 5), t_eval=t, **accuracy).y

        truth = np.array([1.1, 0.4, 0.4, 0.1])
        data = curves(truth, rtol=1e-9) + np.random.default_rng(0).normal(0, 0.3, (2, 60))

        def chi2(p):
            # A negative rate can keep the solver busy for hours.
            return ((curves(p) - data) ** 2).sum() / 0.09 if p.min() > 0 else np.inf

        result = tw.minimize(chi2, truth * [1.1, 0.9, 1.1, 1.05])
        best = scipy.optimize.minimize(chi2, result.x, method="Nelder-Mead").fun
        assert result.fun < best + 0.1 if result.success else result.reason == "stalled", result
        assert result.nfev < 2000

    @pytest.mark.parametrize("seed", range(10))
    @pytest.mark.parametrize("spoil", ["rounded", "noisy"])
    def test_an_exact_gradient_leads_through_it(self, spoil, seed):
        rng = np.random.default_rng(seed)

        def fun(x):
            value, gradient = bowl(x)
            return round(value, 4) if spoil == "rounded" else value + 1e-6 * rng.normal(), gradient

        result = solve(fun, rng.normal(size=2), True)
        assert result.success, result
        assert result.x == pytest.approx([3, -1], abs=1e-5)


@both
@pytest.mark.parametrize("seed", range(5))
def test_least_absolute_deviations(seed, jac):
    rng = np.random.default_rng(seed)
    table = np.c_[np.ones(60), rng.uniform(0, 10, 60)]
    y = table @ [2, 3] + rng.laplace(size=60)
    least = -scipy.optimize.linprog(-y, A_eq=table.T, b_eq=[0, 0], bounds=(-1, 1)).fun
    result = solve(lambda p: (abs(r := table @ p - y).sum(), np.sign(r) @ table), [0, 0], jac)
    assert result.fun < least + 1e-6 if result.success else "kink" in result.message, result
    assert result.nfev < 1500


@pytest.mark.parametrize("size", [1, 3, 2000])
def test_a_slope_that_is_infinite_at_a_bound(size):
    start = np.linspace(1, 2, size)
    result = solve(lambda x: (np.sqrt(x).sum(), 0.5 / np.sqrt(x)), start, True, bounds=(0, None))
    assert (result.success, result.fun) == (True, 0)


class TestErrors:
    @staticmethod
    def walled(error, wall=2.0):
        def fun(x):
            if x[0] > wall:
                raise error
            return np.sqrt(1 + (x - 1) @ (x - 1)), (x - 1) / np.sqrt(1 + (x - 1) @ (x - 1))

        return fun

    @both
    @pytest.mark.parametrize("error", [OverflowError, FloatingPointError, np.linalg.LinAlgError])
    def test_one_at_a_trial_shortens_the_step_and_is_counted(self, error, jac):
        result = solve(fun := Watched(self.walled(error)), [-30], jac)
        assert result.success
        assert result.x == pytest.approx([1])
        assert f"error at {sum(x[0] > 2 for x in fun.points)} trial point" in result.message

    @both
    @pytest.mark.parametrize(
        ("error", "wall", "start"),
        [(OverflowError, 2, 3), (OverflowError, 0, -9), (KeyError, 2, -30)],
    )
    def test_it_propagates_at_the_start_at_a_wall_or_of_another_kind(self, error, wall, start, jac):
        with pytest.raises(error):
            solve(self.walled(error, wall), [start], jac)


def test_the_inverse_hessian_outlives_the_last_search():
    rng = np.random.default_rng(0)
    table = np.c_[np.ones(400), rng.normal(50, 10, 400)]
    table *= np.sign(table @ [-5, 0.1] + rng.normal(size=400))[:, None]

    def ratio(z):
        return np.exp(-z * z / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi)

    result = tw.minimize(lambda w: -log_ndtr(table @ w).sum(), [0, 0], "bfgs", gtol=1e-14)
    z = table @ result.x
    assert result.reason == "precision"
    assert result.hess_inv == pytest.approx(
        np.linalg.inv(table.T * (ratio(z) * (ratio(z) + z)) @ table), rel=0.1
    )


def test_a_raw_regression_takes_a_fraction_of_scipys_evaluations():
    pytest.importorskip("sklearn")
    fun, x0 = regressions.poisson()
    ours, theirs = (
        solve(fun, x0, True),
        scipy.optimize.minimize(fun, x0, jac=True, method="L-BFGS-B"),
    )
    assert ours.success
    assert ours.fun <= theirs.fun
    assert ours.nfev < 100


class TestWorkers:
    def test_they_change_no_bit(self):
        batches = []

        def spy(fun, points):
            batches.append(len(points))
            return pool.map(fun, points)

        alone = tw.minimize(scipy.optimize.rosen, np.zeros(5))
        with ThreadPoolExecutor(2) as pool:
            for workers in (spy, 1, 2):
                assert_same(tw.minimize(scipy.optimize.rosen, np.zeros(5), workers=workers), alone)
            assert sum(batches) > 0.7 * alone.nfev
            assert max(batches) >= 10
            batches.clear()
            options = {"method": thalweg.scipy.lbfgsb, "options": {"workers": spy}}
            assert scipy.optimize.minimize(scipy.optimize.rosen, np.zeros(5), **options).success
            assert batches

    def test_the_budget_holds_and_a_bad_count_is_named(self):
        fun = Watched(value_only(rosenbrock))
        assert (
            tw.minimize(fun, ROSENBROCK_START, workers=map, max_evals=20).nfev
            == len(fun.points)
            <= 20
        )
        with pytest.raises(ValueError, match="workers must be"):
            tw.minimize(fun, ROSENBROCK_START, workers=0)


def test_a_valley_that_narrows_for_ever_is_no_minimum():
    """Two exponentials come ever closer to a parabola as they grow taller and slower."""
    t = np.linspace(0, 1, 30)
    fun = squares(lambda p: p[0] + p[1] * np.exp(-p[3] * t) + p[2] * np.exp(-p[4] * t) - t**2)
    results = [solve(fun, [0, 1, -1, a, 2 * a], True) for a in (0.1, 0.3, 1)]
    assert all(not result.success or result.fun < 1e-20 for result in results), results
