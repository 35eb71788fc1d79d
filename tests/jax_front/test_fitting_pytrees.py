import jax
import jax.numpy as jnp
import kan
import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_least_squares import AT, SEEN, START, peak

import thalweg as tw
import thalweg.jax as twx
from thalweg.backends.jax.loss import Loss
from thalweg.backends.jax.residuals import ResidualFunction


def misses(p, x, y):
    return p["a"] * jnp.exp(-(((x - p["shape"][0]) / p["shape"][1]) ** 2) / 2) + p["b"] - y


@pytest.mark.parametrize("is_double", [True, False])
def test_numpys_fit(is_double):
    plain = tw.least_squares(peak, START)
    with jax.enable_x64(is_double):
        start = {"a": 1.5, "shape": jnp.array([0.0, 1.0]), "b": 0.3}
        fit = twx.least_squares(misses, start, args=(AT, SEEN))
        variance = fit.fun / (AT.size - 4)
        least = twx.minimize(
            lambda p: jnp.sum(misses(p, AT, SEEN) ** 2) / variance, start, errors="chi2"
        )
    for result, tolerance in ((fit, 1e-3), (least, 0.03)):
        assert result.success
        assert_allclose(result.x["shape"], plain.x[1:3], atol=1e-7 if is_double else 1e-3)
        assert_allclose(result.stderr["shape"], plain.stderr[1:3], rtol=tolerance)
        assert "shape" in repr(result)


@pytest.mark.parametrize("rows", [10, 100])
@pytest.mark.parametrize("mix", [lambda r: r, lambda r: r / len(r), lambda r: r - r.mean()])
def test_the_jacobian_is_jaxs_however_rows_mix(mix, rows):
    def residuals(w, x):
        return mix(jnp.tanh(x @ w))

    with jax.enable_x64(True):
        rng = np.random.default_rng(0)
        w, x = rng.normal(size=30), rng.normal(size=(rows, 30)) / 5
        found = ResidualFunction(Loss(residuals, w, (x,))).jacobian(w)
        assert_allclose(found, jax.jacfwd(residuals)(w, x), atol=1e-12)


def test_the_kan_needs_no_adam():
    _, test_loss = kan.fit_by_least_squares(steps=50)
    assert test_loss < 1e-8
