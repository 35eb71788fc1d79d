"""Published runs, and runs that can be checked by hand."""

from pathlib import Path

import numpy as np
import pytest
import smoothing
from problems import bowl

import thalweg as tw

PUBLISHED_NOISE = Path(__file__).parents[2] / "shared" / "data" / "smoothing_noise.npy"


@pytest.fixture(scope="module")
def published():
    if not PUBLISHED_NOISE.exists():
        pytest.skip("the published noise is not beside the checkout")
    return smoothing.Smoothing(np.load(PUBLISHED_NOISE))


def halve(run):
    run.lr = 0.05 * 0.5 ** (run.step // 500)


def test_published_adam_by_a_schedule_and_by_a_callback(published):
    def measure(run):
        if run.step % 100 == 0:
            run.record(distance=published.distance(run.x))

    scheduled = published.solve(tw.Adam(smoothing.HALVING), callback=measure)
    assert (scheduled.nit, scheduled.nfev, scheduled.reason) == (925, 926, "converged")
    assert published.distance(scheduled.x) == pytest.approx(2.5e-12, rel=0.03)
    assert scheduled.history["fun"][[0, -1]] == pytest.approx([105_448.90, 50_609.073], abs=5e-3)
    distances = scheduled.history["distance"][[0, 100, 600, 700, 800, 900]]
    assert distances == pytest.approx([1.3, 2.4e-2, 5.8e-5, 3.3e-7, 1.8e-9, 1.0e-11], rel=0.05)

    steered = published.solve(tw.Adam(), callback=halve)
    assert steered.nit == 925
    np.testing.assert_array_equal(steered.x, scheduled.x)


@pytest.mark.parametrize(
    ("method", "steps"),
    [(tw.SGD(0.0049), 2202), (tw.SGD(0.005, 0.9), 433), (tw.SGD(0.003, 0.9, nesterov=True), 367)],
)
def test_published_other_rules(published, method, steps):
    assert published.solve(method).nit == steps


def test_published_constant_rate_hovers(published):
    result = published.solve(tw.Adam(0.05), max_steps=925)
    assert 1e-2 < published.distance(result.x) < 2e-2
    assert (result.success, result.reason) == (False, "max_steps")
    assert "rate is too high" in result.message


def test_the_demo_converges_on_its_own_noise(capsys):
    smoothing.main()
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.endswith(" converged") for line in lines) == 5
    assert any("hovers" in line for line in lines)


def test_two_steps_of_momentum_by_hand():
    w = np.zeros(2)
    optimizer = tw.Optimizer(w, tw.SGD(0.1, momentum=0.9))
    for v, expected, loss in [((-6, 8), (0.6, -0.8), 5.92), ((-10.2, 8.8), (1.62, -1.68), 3.754)]:
        optimizer.step(bowl(w)[1])
        assert optimizer.state_dict()["state"]["params"]["v"] == pytest.approx(v)
        assert (*w, bowl(w)[0]) == pytest.approx((*expected, loss))


@pytest.mark.parametrize(
    ("method", "steps"),
    [
        (tw.SGD(0.2), 8),
        (tw.SGD(0.1), 16),
        (tw.SGD(0.1, 0.9), 44),
        (tw.SGD(0.13, 0.3), 6),
        (tw.Adam(0.001), 4731),
    ],
)
def test_steps_to_a_loss_of_one_hundredth(method, steps):
    result = tw.minimize(bowl, [0, 0], method, jac=True, target=0.01)
    assert (result.nit, result.reason, result.success) == (steps, "target", True)


def test_descent_at_its_limit_of_stability_never_arrives():
    result = tw.minimize(bowl, [0, 0], tw.SGD(0.25), jac=True, target=0.01)
    assert result.reason == "max_steps"
    assert "rate is too high" in result.message
