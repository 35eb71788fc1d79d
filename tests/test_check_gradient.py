import numpy as np
import pytest
from problems import Watched, affine, barrier, distance_to, rosenbrock, value_only

import thalweg as tw


@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (rosenbrock, [-1.2, 1]),
        (rosenbrock, [1, 1]),
        (rosenbrock, [1000, -1000, 0]),
        (rosenbrock, np.array([-1.2, 1], "f4")),
        (affine(rosenbrock, 1e-12, 0), [0.5, 0]),
        (affine(rosenbrock, 1, 1e9), [0.5, 1e-20]),
        (barrier, [1e-9, 5]),
        (distance_to(1 - 2j), np.ones((2, 2), complex)),
        (lambda x: (np.sum(x**3), 3 * x**2), [0.0]),
    ],
)
def test_a_right_gradient_passes(fun, x):
    assert tw.check_gradient(fun, x)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("factor", [1.01, -1, 0, np.nan])
def test_a_wrong_component_is_found(factor, scale):
    fun, x = affine(distance_to(0), scale, 0), np.arange(1.0, 7).reshape(2, 3)

    def jac(x):
        g = fun(x)[1]
        g[1, 0] *= factor
        return g

    check = tw.check_gradient(value_only(fun), x, jac)
    assert not check
    assert np.argwhere(check.wrong).tolist() == [[1, 0]]
    assert "[1, 0]" in str(check)
    np.testing.assert_allclose(check.estimate, fun(x)[1], rtol=1e-7)


def test_it_stays_within_bounds():
    fun = Watched(rosenbrock)
    assert tw.check_gradient(fun, [0, 2, 1], bounds=[(0, 1), (0, 2), (1, 1)])
    assert np.min(fun.points) == 0
    assert np.max(fun.points) == 2
