import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from fit_units import TWISTS, solve, verdict
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator

import thalweg as tw
from benchmarks.physical import HELD_OUT, TUNED, gaussian

AT = np.linspace(-3, 3, 40)
SEEN = gaussian(AT, 2, 0.3, 0.8, 0.5) + np.random.default_rng(0).normal(0, 0.05, AT.size)
START = 1.5, 0.0, 1.0, 0.3
STRICT = {"jac": "3-point", "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def peak(p, seen=SEEN):
    return gaussian(AT, *p) - seen


def peak_jacobian(p, *_):
    a, c, w, _ = p
    u = (AT - c) / w
    bell = np.exp(-u * u / 2)
    return np.c_[bell, a * bell * u / w, a * bell * u * u / w, np.ones_like(u)]


def chain(x):
    return np.r_[10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]]


def chain_jacobian(x):
    shape = len(x) - 1, len(x)
    upper = scipy.sparse.diags_array([-20 * x[:-1], [10.0] * shape[0]], offsets=(0, 1), shape=shape)
    return scipy.sparse.vstack([upper, -scipy.sparse.eye_array(*shape)]).tocsr()


BEST = scipy.optimize.least_squares(peak, START, **STRICT)


@pytest.mark.parametrize("name", TUNED | HELD_OUT)
def test_fits_in_their_own_units(name):
    model = (TUNED | HELD_OUT)[name]
    for seed in range(2):
        chi2, least = model.chi2(seed)
        result = tw.least_squares(
            lambda p, data: model.curve(model.at, *p) - data, model.start, args=(model.data(seed),)
        )
        assert result.success
        assert chi2(result.x) < least + 1e-6
        assert result.nfev < 120


@pytest.mark.parametrize("has_jacobian", [False, True])
@pytest.mark.parametrize("twist", TWISTS)
def test_random_fits_in_random_units(twist, has_jacobian):
    found = [verdict(*solve(seed, twist, has_jacobian=has_jacobian)) for seed in range(6)]
    assert found == ["right"] * 6


@pytest.mark.parametrize("jac", [None, "3-point", peak_jacobian])
def test_a_result(jac):
    result = tw.least_squares(peak, START, jac)
    assert (result.success, result.reason) == (True, "converged")
    assert_allclose(result.x, BEST.x, atol=1e-7)
    assert_array_equal(result.residuals, peak(result.x))
    assert result.fun == pytest.approx(2 * BEST.cost, rel=1e-11)
    assert result.history["fun"][-1] == result.fun


@pytest.mark.parametrize("rows", [30, 30_000])
@pytest.mark.parametrize("has_jacobian", [False, True])
def test_a_line_through_unix_times(rows, has_jacobian):
    for seed in range(4):
        t = 1.7e9 + np.linspace(0, 3600, rows)
        y = 20 + 1e-3 * (t - t[0]) + np.random.default_rng(seed).normal(0, 0.1, rows)
        (slope, _), covariance = np.polyfit(t - t[0], y, 1, cov=True)
        jac = (lambda p, t, y: np.c_[t, np.ones_like(t)]) if has_jacobian else None
        result = tw.least_squares(lambda p, t, y: p[0] * t + p[1] - y, [0, 0], jac, (t, y))
        assert result.success
        assert abs(result.x[0] - slope) < 0.02 * covariance[0, 0] ** 0.5
        assert result.stderr[0] == pytest.approx(covariance[0, 0] ** 0.5, rel=0.01)


@pytest.mark.parametrize("rows", [60, 6000])
def test_the_condition_is_not_squared(rows):
    powers = np.vander(np.linspace(0, 1, rows), 13)
    truth = np.random.default_rng(0).normal(size=13)
    result = tw.least_squares(lambda p: powers @ (p - truth), np.zeros(13), lambda p: powers)
    assert np.linalg.cond(powers) > 1e8
    assert result.success
    assert_allclose(result.x, truth, atol=1e-6)


def test_fewer_residuals_than_variables():
    result = tw.least_squares(lambda x: [x @ x - 1, x[0] - x[1]], [2.0, 1.0, 3.0])
    assert result.success
    assert result.fun < 1e-28
    assert set(result.unmeasured.values()) == {"undetermined"}


def test_large_residuals():
    t = np.arange(1, 21) / 5

    def brown_and_dennis(x):
        return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2

    result = tw.least_squares(brown_and_dennis, [25, 5, -5, -1])
    assert result.success
    assert result.fun == pytest.approx(85822.2016, abs=1e-3)
    assert result.nfev < 600


def test_a_start_on_a_ridge_is_left():
    result = tw.least_squares(lambda x: [x[0] ** 2 - 1, x[1] - 2], [0.0, 0.0])
    assert result.success
    assert_allclose(abs(result.x), [1, 2])


def test_a_start_on_the_edge_of_a_jump():
    def helix(x):
        turn = np.arctan2(x[1], x[0]) / (2 * np.pi)
        return [10 * (x[2] - 10 * turn), 10 * (np.hypot(x[0], x[1]) - 1), x[2]]

    result = tw.least_squares(helix, [-1.0, 0.0, 0.0])
    assert result.success
    assert result.fun < 1e-20


@pytest.mark.parametrize("has_jacobian", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_best_fit_at_infinity_is_no_success(seed, has_jacobian):
    def decay(p):
        return p[0] * np.exp(-t / p[1]) + p[2] - y

    def jacobian(p):
        return np.c_[np.exp(-t / p[1]), p[0] * t / p[1] ** 2 * np.exp(-t / p[1]), np.ones(30)]

    t = np.linspace(0, 5, 30)
    y = 5 - t - 0.03 * t * t + np.random.default_rng(seed).normal(0, 0.05, 30)
    bounds = tw.Bounds([0, 1e-3, -np.inf], None)
    result = tw.least_squares(decay, [1, 1, 0], jacobian if has_jacobian else None, bounds=bounds)
    assert result.fun == pytest.approx(np.polyfit(t, y, 1, full=True)[1][0], rel=1e-3)
    assert not result.success
    assert "may have no minimum" in result.message


@pytest.mark.parametrize("seed", range(3))
def test_a_level_valley_far_from_the_start_is_still_a_success(seed):
    rng = np.random.default_rng(seed)
    data = 1e6 * (np.outer(rng.normal(size=5), rng.normal(size=4)) + rng.normal(0, 0.02, (5, 4)))
    result = tw.least_squares(lambda p: np.outer(p[:5], p[5:]) - data, np.ones(9))
    assert result.success
    assert result.fun == pytest.approx(np.sum(np.linalg.svdvals(data)[1:] ** 2))


def test_a_wrong_jacobian_is_no_false_success():
    result = tw.least_squares(peak, START, lambda p: peak_jacobian(p) + np.c_[AT, AT, AT, AT] ** 2)
    assert not result.success or result.fun == pytest.approx(2 * BEST.cost)


def test_bounds_are_never_crossed():
    lower, upper = np.array([0, 0, 0.9, -1]), np.array([1.8, 1, 2, 1])

    def guarded(p):
        assert ((lower <= p) & (p <= upper)).all()
        return peak(p)

    result = tw.least_squares(guarded, START, bounds=tw.Bounds(lower, upper))
    theirs = scipy.optimize.least_squares(peak, START, bounds=(lower, upper), **STRICT)
    assert_allclose(result.x, theirs.x, atol=1e-6)
    assert result.unmeasured == {"x[0]": "on a bound", "x[2]": "on a bound"}


@pytest.mark.parametrize("jac", [None, peak_jacobian])
@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_losses(loss, jac):
    spoiled = SEEN + 3 * (np.arange(AT.size) % 9 == 0)
    options = {"loss": loss, "f_scale": 0.1, "args": (spoiled,)}
    result = tw.least_squares(peak, START, jac, **options)
    theirs = scipy.optimize.least_squares(peak, result.x, **options, **STRICT)
    assert result.success
    assert result.fun == pytest.approx(2 * theirs.cost, rel=1e-9)
    assert_allclose(result.x, BEST.x, atol=0.1)
    assert_array_equal(result.residuals, peak(result.x, spoiled))


@pytest.mark.parametrize(
    "options",
    [
        {"jac": chain_jacobian},
        {"jac": lambda x: chain_jacobian(x).toarray()},
        {"jac": lambda x: aslinearoperator(chain_jacobian(x))},
        {"jac_sparsity": chain_jacobian(np.ones(60))},
    ],
    ids=["sparse", "dense", "operator", "pattern"],
)
def test_each_kind_of_jacobian(options):
    result = tw.least_squares(chain, np.full(60, 0.5), **options)
    assert result.success
    assert_allclose(result.x, 1, atol=1e-9)
    assert result.nfev < 300


def test_smoothing_takes_five_steps():
    size = 100_000
    data = np.random.default_rng(0).normal(size=size)
    slope = scipy.sparse.diags_array([-1.0, 1.0], offsets=(0, 1), shape=(size - 1, size))
    jacobian = scipy.sparse.vstack([scipy.sparse.eye_array(size), 10 * slope]).tocsr()
    goal = np.r_[data, np.zeros(size - 1)]
    result = tw.least_squares(lambda x: jacobian @ x - goal, 0 * data, lambda x: jacobian)
    assert result.success
    assert result.nit <= 5
    exact = scipy.sparse.linalg.spsolve((jacobian.T @ jacobian).tocsc(), data)
    assert_allclose(result.x, exact, rtol=0, atol=1e-10)


def test_residuals_in_single_precision():
    result = tw.least_squares(lambda p: peak(p).astype(np.float32), START)
    assert result.success
    assert_allclose(result.x, BEST.x, atol=1e-3)


def test_a_fit_through_an_ode_solver():
    times = np.linspace(0, 10, 30)

    def populations(p, **options):
        def rates(_, n):
            return [n[0] * (p[0] - p[1] * n[1]), n[1] * (p[2] * n[0] - p[3])]

        return scipy.integrate.solve_ivp(rates, (0, 10), [10, 5], t_eval=times, **options).y

    truth = np.array([1.1, 0.4, 0.1, 0.4])
    data = populations(truth, rtol=1e-10) + np.random.default_rng(0).normal(0, 0.3, (2, 30))
    result = tw.least_squares(lambda p: populations(p) - data, truth * [1.1, 0.9, 1.1, 0.95])
    assert result.fun <= np.square(populations(truth) - data).sum()
    onward = scipy.optimize.least_squares(lambda p: (populations(p) - data).ravel(), result.x)
    assert not result.success or result.fun < 2 * onward.cost * (1 + 1e-3)


def test_names_lists_and_pandas():
    frame = pd.DataFrame({"x": AT, "y": SEEN}, index=np.arange(AT.size)[::-1])
    start = dict(zip("acwb", START, strict=True))
    result = tw.least_squares(
        lambda p: gaussian(frame.x, **p) - frame.y, start, bounds={"w": (0, None)}
    )
    assert_allclose(list(result.x.values()), BEST.x, atol=1e-7)
    assert result.stderr.keys() == start.keys()
    assert_allclose(tw.least_squares(lambda p: list(peak(p)), START).x, BEST.x, atol=1e-7)


def test_complex_residuals():
    f = np.geomspace(1, 1e4, 30)
    impedance = 5 + 100 / (1 + 2j * np.pi * f * 1e-3)
    result = tw.least_squares(
        lambda p: p[0] + p[1] / (1 + 2j * np.pi * f * p[2]) - impedance, [1, 50, 3e-3]
    )
    assert_allclose(result.x, [5, 100, 1e-3])


@pytest.mark.parametrize("limit", [1, 3, 12, 20])
def test_the_budget_holds(limit):
    calls = []
    result = tw.least_squares(lambda p: calls.append(p) or peak(p), START, max_evals=limit)
    assert result.nfev == len(calls) <= limit
    assert (result.reason, result.stderr, result.covariance) == ("max_evals", None, None)
    assert result.fun == pytest.approx(peak(result.x) @ peak(result.x))


@pytest.mark.parametrize(
    ("fun", "x0", "options"),
    [
        (peak, START, {}),
        (peak, START, {"jac": peak_jacobian, "loss": "cauchy"}),
        (lambda p: peak([p[0] * p[4], *p[1:4]]), (*START, 1), {}),
        (chain, np.full(30, 0.5), {}),
        (chain, np.full(30, 0.5), {"jac": chain_jacobian, "bounds": (0, 0.9)}),
    ],
)
def test_a_fit_resumes_to_the_bit(fun, x0, options, tmp_path):
    whole, files = tw.least_squares(fun, x0, **options), {"trace": tmp_path / "fit.jsonl"}
    files["checkpoint"] = tmp_path / "fit.safetensors"
    for steps in (0, 1, 3, whole.nit - 1, None):
        result = tw.least_squares(fun, x0, max_steps=steps, **options, **files)
    assert_array_equal(result.x, whole.x)
    assert_array_equal(result.stderr, whole.stderr)
    assert (result.nit, result.reason) == (whole.nit, whole.reason)
    assert_array_equal(tw.read_trace(files["trace"])["fun"], whole.history["fun"])


def test_a_callback_sees_each_step_and_can_stop():
    seen = []
    result = tw.least_squares(
        peak, START, callback=lambda run: run.stop() if run.step == 2 else seen.append(run.fun)
    )
    assert result.reason == "stopped"
    assert_array_equal(result.history["fun"], [*seen, result.fun])


def test_workers_change_nothing():
    assert_array_equal(
        tw.least_squares(peak, START, workers=map).x, tw.least_squares(peak, START).x
    )


@pytest.mark.parametrize(
    ("fun", "x0", "options", "words"),
    [
        (lambda p: peak(p, np.where(AT[7] == AT, np.nan, SEEN)), START, {}, "number 7.*NaN"),
        (lambda p: peak(p)[: 40 - (p[0] != 1.5)], START, {}, "40 residuals at x0, and now 39"),
        (peak, START, {"jac": lambda p: peak_jacobian(p).T}, r"shape \(4, 40\).*\(40, 4\)"),
        (lambda x: x, np.ones(100_000), {}, "GB.*jac_sparsity"),
        (lambda x: [], [1], {}, "no residuals"),
        (peak, START, {"loss": "l1"}, "soft_l1"),
        (peak, START, {"errors": "likelihood"}, "scatter"),
        (peak, START, {"jac_sparsity": np.ones((4, 40))}, "jac_sparsity has shape"),
    ],
)
def test_bad_input_is_named(fun, x0, options, words):
    with pytest.raises(ValueError, match=words):
        tw.least_squares(fun, x0, **options)
