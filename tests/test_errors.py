"""Standard errors, against statsmodels, exact formulas and simulation."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from test_least_squares import AT, BEST, SEEN, START, peak

import thalweg as tw
import thalweg.scipy
from benchmarks.physical import gaussian


def regression(name):
    api = pytest.importorskip("statsmodels.api")
    data = {"Poisson": api.datasets.cpunish, "Probit": api.datasets.spector}
    loaded = data.get(name, api.datasets.anes96).load_pandas()
    outcome = loaded.data["vote"] if name == "Logit" else loaded.endog
    columns = loaded.data[["popul", "age", "income", "PID"]] if name == "Logit" else loaded.exog
    return getattr(api, name)(outcome.to_numpy(), api.add_constant(columns.to_numpy(float)))


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("name", ["Logit", "Probit", "Poisson"])
def test_likelihoods_with_raw_columns(name, has_gradient):
    model = regression(name)
    theirs = model.fit(disp=False, maxiter=200)
    with np.errstate(all="ignore"):
        result = tw.minimize(
            lambda w: -model.loglike(w),
            np.zeros(len(theirs.params)),
            jac=(lambda w: -model.score(w)) if has_gradient else None,
            errors="likelihood",
        )
    assert result.success
    assert_allclose(result.x, theirs.params, rtol=1e-3)
    assert_allclose(result.stderr, theirs.bse, rtol=1e-3)
    assert_allclose(
        result.correlation, theirs.cov_params() / np.outer(*[theirs.bse] * 2), atol=1e-3
    )


def test_a_robust_fit_has_hubers_errors():
    api = pytest.importorskip("statsmodels.api")
    data = api.datasets.stackloss.load_pandas()
    columns, y = api.add_constant(data.exog.to_numpy()), data.endog.to_numpy()
    theirs = api.RLM(y, columns).fit()
    result = tw.least_squares(
        lambda w: columns @ w - y, np.zeros(4), loss="huber", f_scale=1.345 * theirs.scale
    )
    assert_allclose(result.x, theirs.params, rtol=1e-4)
    assert_allclose(result.stderr, theirs.bse, rtol=1e-3)


@pytest.mark.parametrize("kind", ["scatter", "chi2"])
def test_the_covariance_is_curve_fits(kind):
    sigma = np.linspace(0.03, 0.08, AT.size)
    _, theirs = scipy.optimize.curve_fit(gaussian, AT, SEEN, START, sigma, kind == "chi2")
    result = tw.least_squares(lambda p: peak(p) / sigma, START, errors=kind)
    assert_allclose(result.covariance, theirs, rtol=1e-3, atol=1e-8)


def test_chi2_by_minimize():
    columns = np.vander(AT + 100, 3)
    result = tw.minimize(
        lambda w: np.square((columns @ w - SEEN) / 0.05).sum(), np.zeros(3), errors="chi2"
    )
    assert_allclose(result.stderr, 0.05 * np.linalg.norm(np.linalg.pinv(columns), axis=1), 1e-2)


@pytest.mark.native
def test_intervals_hold_the_truth_as_often_as_they_should():
    rng, truth, holds = np.random.default_rng(0), np.array([2, 0.3, 0.8, 0.5]), []
    for _ in range(2000):
        seen = gaussian(AT, *truth) + rng.normal(0, 0.05, AT.size)
        result = tw.least_squares(peak, START, args=(seen,))
        holds.append(abs(result.x - truth) < result.stderr)
    assert_allclose(np.mean(holds, 0), 0.68, atol=0.03)


def by_minimize(residuals, x0, **options):
    return tw.minimize(lambda p: np.square(residuals(p)).sum(), x0, errors="chi2", **options)


def by_least_squares(residuals, x0, **options):
    return tw.least_squares(residuals, x0, errors="chi2", **options)


@pytest.mark.parametrize("fit", [by_minimize, by_least_squares])
def test_variables_without_an_error_are_named(fit):
    def residuals(p):
        return peak([p["a"] * p["gain"], p["c"], p["w"], p["b"]]) / 0.05

    start = {"a": 1.5, "gain": 1, "c": 0.1, "w": 1, "b": 0.5, "unused": 3}
    result = fit(residuals, start, bounds={"b": (0.5, 0.5), "w": (0.85, 2)})
    assert result.success
    lost = dict.fromkeys(["a", "gain", "unused"], "undetermined")
    assert result.unmeasured == lost | {"w": "on a bound", "b": "fixed"}
    assert [name for name, error in result.stderr.items() if np.isfinite(error)] == ["c"]
    rest = tw.least_squares(lambda p: peak([*p, 0.85, 0.5]) / 0.05, [1.5, 0], errors="chi2")
    assert result.stderr["c"] == pytest.approx(rest.stderr[1], rel=0.05)
    assert "a is undetermined" in result.message
    assert "on a bound" in repr(result)


@pytest.mark.parametrize("fit", [by_minimize, by_least_squares])
def test_a_failed_fit_has_no_errors(fit):
    result = fit(peak, START, max_steps=1)
    assert (result.stderr, result.covariance, result.correlation) == (None, None, None)


def test_a_result_prints_as_a_table():
    start = dict(zip(["<b>a", "c", "w", "b"], START, strict=True))
    result = tw.least_squares(lambda p: peak(p.values()), start)
    assert f"{BEST.x[2]:.4f}" in repr(result)
    assert f"± {result.stderr['w']:.2g}" in repr(result)
    assert "&lt;b&gt;a" in result._repr_html_()


def test_the_band_of_a_plot():
    pytest.importorskip("matplotlib")
    from thalweg.view import plot_fit

    def line(p, x):
        return p["slope"] * x + p["level"]

    result = tw.least_squares(lambda p: line(p, AT) - SEEN, {"slope": 0, "level": 0})
    above, below = plot_fit(result, line, list(AT), SEEN).axes
    x, y = above.collections[-1].get_paths()[0].vertices.T
    exact = np.hypot(x * result.stderr["slope"], result.stderr["level"])
    assert_allclose(abs(y - line(result.x, x)), exact, rtol=1e-5)
    assert_allclose(below.lines[-1].get_ydata(), -result.residuals)


def test_curve_fit_warns_of_a_parameter_without_an_error():
    with pytest.warns(scipy.optimize.OptimizeWarning, match=r"x\[1\] is undetermined"):
        _, covariance = thalweg.scipy.curve_fit(lambda x, a, b: a * x, AT, SEEN)
    assert np.isfinite(covariance).tolist() == [[True, False], [False, False]]
