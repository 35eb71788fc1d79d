import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_many import AT, BOX, START, misses, peaks, slopes

import thalweg as tw
import thalweg.jax as twx


@pytest.mark.parametrize("is_double", [True, False])
def test_numpys_fits_from_few_shapes(is_double):
    data, traces = np.delete(peaks(3000), np.s_[5::23], 0), []

    def residuals(p, y, at):
        traces.append(1)
        return p["a"] / (1 + ((at - p["c"]) / p["w"]) ** 2) + p["b"] - y

    start = dict(zip("acwb", START, strict=True))
    box = dict(zip("acwb", zip(*BOX, strict=True), strict=True))
    with jax.enable_x64(is_double):
        many = twx.least_squares_many(residuals, start, jnp.asarray(data), AT, bounds=box)
    plain = tw.least_squares_many(misses, START, data, jac=slopes, bounds=BOX)
    assert many.success.all()
    assert len(traces) <= 4
    assert_allclose(many.x["w"], plain.x[:, 2], atol=1e-7 if is_double else 1e-3)
    assert_allclose(many.stderr["w"], plain.stderr[:, 2], rtol=0.3)


def test_minima():
    centres = np.arange(12.0).reshape(6, 2)
    many = twx.minimize_many(lambda x, c: jnp.cosh(x - c).sum(), centres + 1, data=centres)
    assert many.success.all()
    assert_allclose(many.x, centres, atol=1e-3)
