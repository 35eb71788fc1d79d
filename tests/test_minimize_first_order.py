import numpy as np
import pytest
from problems import ROSENBROCK_START, affine, barrier, bowl, distance_to, rosenbrock
from smoothing import Smoothing

import thalweg as tw
from thalweg.rules import ELEMENTWISE


@pytest.mark.parametrize("rule", ELEMENTWISE)
def test_it_takes_the_steps_that_optimizer_takes(rule):
    method = rule(tw.schedules.cosine(0.1, 30), max_grad_norm=3, average=0.9)
    x = np.zeros(2)
    optimizer = tw.Optimizer(x, method)
    for _ in range(20):
        optimizer.step(bowl(x)[1])
    result = tw.minimize(bowl, [0, 0], method, jac=True, max_steps=20)
    np.testing.assert_array_equal([result.x, result.averaged], [x, optimizer.averaged])


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (2.0**-30, 0), (1, 1e9), (2.0**40, -5)])
def test_the_default_test_ignores_scale_and_offset(scale, offset):
    def solve(scale, offset):
        method = tw.SGD(1e-3 / scale, 0.95)
        return tw.minimize(affine(rosenbrock, scale, offset), ROSENBROCK_START, method, jac=True)

    result = solve(scale, offset)
    assert result.reason == "converged"
    assert result.x == pytest.approx([1, 1], abs=3e-6)
    assert offset or np.array_equal(result.x, solve(1, 0).x)


@pytest.mark.parametrize(
    ("start", "answer"), [(1e6, 1), (1 + 1e-5, 1), (1, 0), (1e-9, 3e-9), (0, 3e-9)]
)
def test_the_default_test_from_far_near_and_at_any_size(start, answer):
    result = tw.minimize(distance_to(answer), [start], tw.SGD(0.3), jac=True)
    assert result.reason == "converged"
    assert result.x == pytest.approx(answer, rel=1e-6, abs=0 if answer else 1e-6)


def test_a_stiff_variable_does_not_hide_a_soft_one():
    def lopsided(x):
        return 1e12 * x[0] ** 2 + (x[1] - 1) ** 2, np.array([2e12 * x[0], 2 * (x[1] - 1)])

    result = tw.minimize(lopsided, [1, 0.5], tw.SGD(4e-13), jac=True, max_steps=500)
    assert not result.success
    assert result.nfev < 510


def test_the_default_test_on_many_variables():
    problem = Smoothing.seeded(20_000)
    result = tw.minimize(problem, np.zeros(20_000), tw.SGD(0.005, 0.9), jac=True)
    assert result.reason == "converged"
    assert problem.distance(result.x) < 1e-5


@pytest.mark.parametrize(
    ("fun", "method"),
    [
        (barrier, tw.SGD(1.5, 0.9, average="mean")),
        (lambda x: (x[0], np.array([1.0 if x[0] > 0 else np.inf])), tw.Adam(1, average="mean")),
        (distance_to(0), tw.SGD(1e10, average="mean")),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_run_that_leaves_the_finite_ends_at_its_last_good_point(fun, method):
    path = []
    result = tw.minimize(fun, [9.5], method, jac=True, callback=lambda run: path.append(run.x))
    assert (result.reason, result.success) == ("non_finite", False)
    np.testing.assert_equal((result.x, (result.fun, result.jac)), (path[-1], fun(path[-1])))
    assert np.isfinite(result.jac).all()
    assert result.averaged == pytest.approx(np.mean(path[1:]))


def test_it_can_raise_instead():
    with pytest.raises(FloatingPointError, match="objective was nan"):
        tw.minimize(barrier, [3], tw.SGD(10, nonfinite="raise"), jac=True)


def test_a_rate_that_has_decayed_to_nothing_is_a_stall():
    result = tw.minimize(bowl, [0, 0], tw.Adam(tw.schedules.cosine(0.01, 20)), jac=True)
    assert (result.reason, result.success) == ("stalled", False)
    assert result.nit < 100


def test_a_pause_in_the_schedule_is_not():
    rate = tw.schedules.piecewise([0, 0.1], [300])
    assert tw.minimize(bowl, [0, 0], tw.SGD(rate), jac=True).reason == "converged"


def test_a_gtol_below_rounding_is_a_failure_for_precision():
    def fun(x):
        return np.sum(x**3 / 3 - 2 * x), x**2 - 2

    result = tw.minimize(fun, [1], tw.SGD(0.1), jac=True, gtol=1e-20)
    assert (result.reason, result.success) == ("precision", False)
    assert result.x == pytest.approx(2**0.5, abs=1e-14)


@pytest.mark.parametrize(
    ("method", "advice"),
    [
        (tw.Adam(1e-4), "raise the rate"),
        (tw.Lion(0.1), "rate is too high"),
        (tw.SGD(0.01, 0.99), "still improving"),
        (tw.AdamW(0.1, weight_decay=0.1), "Weight decay"),
    ],
)
def test_advice(method, advice):
    assert advice in tw.minimize(bowl, [0, 0], method, jac=True, max_steps=900).message


@pytest.mark.parametrize("method", [tw.Adam(0.05), tw.RMSprop(0.05)])
def test_reducing_on_a_plateau_settles_a_run_that_hovers(method):
    problem = Smoothing.seeded(3000)
    assert not problem.solve(method, max_steps=3000).success
    result = problem.solve(method, callback=tw.ReduceOnPlateau(), max_steps=15_000)
    assert problem.distance(result.x) < 1e-8, result
    assert set(np.log2(0.05 / result.history["lr"]) % 1) == {0}


def test_reducing_on_a_plateau_stops_at_its_floor_and_leaves_progress_alone():
    plateau = tw.ReduceOnPlateau(patience=5, min_lr=0.01)
    for rate, last in ((0.3, 0.01), (1e-3, 1e-3)):
        result = tw.minimize(bowl, [0, 0], tw.Lion(rate), jac=True, callback=plateau, max_steps=500)
        assert result.history["lr"][-1] == last
