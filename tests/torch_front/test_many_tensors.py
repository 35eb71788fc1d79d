import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from test_many import AT, BOX, START, Y, misses, slopes

import thalweg as tw
import thalweg.torch as optim

ROWS = Y[6:26]


def residuals(p, y, at):
    a, c, w, b = p.T[..., None]
    return a / (1 + ((at - c) / w) ** 2) + b - y


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_numpys_fits(dtype):
    start, data, at, *sides = (torch.tensor(a, dtype=dtype) for a in (START, ROWS, AT, *BOX))
    with torch.no_grad():
        many = optim.least_squares_many(residuals, start, data, at, bounds=tuple(sides))
    plain = tw.least_squares_many(misses, START, ROWS, jac=slopes, bounds=BOX)
    assert many.success.all()
    assert_allclose(many.x, plain.x, atol=1e-7 if dtype == torch.float64 else 1e-3)
    assert_allclose(many.stderr, plain.stderr, rtol=1e-2)


def test_many_starts_of_one_loss():
    def loss(x):
        return (torch.sin(3 * x) + x * x / 10).sum(-1)

    starts = torch.linspace(-3, 3, 16, dtype=torch.float64).reshape(8, 2)
    many = optim.minimize_many(loss, starts, bounds=(-3, 3))
    for found, start in zip(many, starts, strict=True):
        x = start.clone().requires_grad_()
        single = optim.minimize(lambda x=x: loss(x), x, bounds=(-3, 3))
        assert_allclose(found.x, single.x, atol=1e-9)
    assert many.best.fun == many.fun.min()


def test_a_function_that_mixes_rows_is_caught():
    starts = torch.tensor(np.random.default_rng(0).normal(size=(5, 2)))
    with pytest.raises(ValueError, match="mixes problems"):
        optim.minimize_many(lambda x: (x - x.mean()).square().sum(-1), starts)
    with pytest.raises(ValueError, match="a row for each"):
        optim.minimize_many(lambda x: x.square().sum(), starts)
