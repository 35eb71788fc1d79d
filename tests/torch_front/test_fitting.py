import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from test_least_squares import AT, SEEN, START, peak

import thalweg as tw
import thalweg.torch as optim
from thalweg.backends.torch.flat import FlatParameters
from thalweg.backends.torch.residuals import ResidualFunction

pytestmark = pytest.mark.usefixtures("double")


@pytest.mark.parametrize("bounds", [None, (0.0, 1.8)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_numpys_fit(dtype, bounds):
    p = torch.tensor(START, dtype=dtype, requires_grad=True)

    def residuals(x, y):
        return p[0] * torch.exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3] - y

    data = torch.tensor(AT, dtype=dtype), torch.tensor(SEEN, dtype=dtype)
    result = optim.least_squares(residuals, p, args=data, bounds=bounds)
    plain = tw.least_squares(peak, START, bounds=bounds)
    assert result.success
    assert_allclose(p.detach(), plain.x, atol=1e-7 if dtype == torch.float64 else 1e-4)
    assert_allclose(result.stderr, plain.stderr, rtol=1e-3)


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 40), torch.nn.Tanh(), torch.nn.Linear(40, 1)
    return torch.nn.Sequential(*layers), torch.linspace(-1, 1, 150)[:, None]


@pytest.mark.parametrize(
    "mix",
    [lambda r: r, lambda r: r / len(r), lambda r: r - r.mean(), lambda r: r.flip(0), torch.t],
    ids=["rows apart", "a mean", "centred", "reversed", "transposed"],
)
def test_the_jacobian_is_autograds_however_rows_mix(mix):
    model, x = network()
    flat = FlatParameters(list(model.parameters()))
    function = ResidualFunction(lambda x: mix(model(x) - x.sin()), flat, (x,), {})
    found = function.jacobian(flat.to_host(flat.point()))
    blocks = torch.func.jacrev(lambda p: mix(torch.func.functional_call(model, p, x)).ravel())(
        dict(model.named_parameters())
    )
    exact = torch.cat([block.flatten(1) for block in blocks.values()], 1)
    assert_allclose(found, exact.detach(), atol=1e-12)


def test_a_module_is_fitted_in_place():
    model, x = network()
    result = optim.least_squares(lambda x: model(x) - (3 * x).sin(), model, args=x, target=1e-6)
    assert result.success
    assert result.nit < 60
    assert (model(x) - (3 * x).sin()).square().sum().item() == pytest.approx(result.fun)


def test_errors_have_the_modules_names():
    model, x = torch.nn.Linear(1, 1), torch.tensor(AT)[:, None]
    y, exact = torch.tensor(SEEN)[:, None], np.polyfit(AT, SEEN, 1, cov="unscaled")[1]
    fit = optim.least_squares(lambda: model(x) - y, model, errors="chi2")
    least = optim.minimize(lambda: (model(x) - y).square().sum(), model, errors="chi2")
    for result in (fit, least):
        assert_allclose(result.covariance, exact, atol=1e-9)
        assert "weight[0, 0]" in repr(result)
    assert_allclose(model.weight.item(), least.x[0], rtol=0)
