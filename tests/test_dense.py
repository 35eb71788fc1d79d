"""The dense model's update and its step within a box, against linear algebra."""

import numpy as np
import pytest
import scipy.optimize

import thalweg as tw
from thalweg.box import Box
from thalweg.quasi_newton.dense import box_step


def root_of_a_hessian(rng, size, condition):
    axes = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return np.geomspace(1, condition**0.5, size)[:, None] * axes


@pytest.mark.parametrize("seed", range(60))
def test_the_step_in_a_box_is_that_of_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 25)
    root, g = root_of_a_hessian(rng, size, 1e4), 30 * rng.normal(size=size)
    lower, upper = rng.choice([0, 0.03, 0.3, np.inf], (2, size)) * [[-1], [1]]
    free = lower < upper
    expected = np.zeros(size)
    if free.any():
        target, sides = -np.linalg.solve(root.T, g), (lower[free], upper[free])
        expected[free] = scipy.optimize.lsq_linear(root[:, free], target, sides, "bvls", 1e-14).x

    unit = 10 ** rng.uniform(-12, 12, size)
    inverse = np.linalg.inv(root.T @ root) * unit * unit[:, None]
    step, fall = box_step(inverse, g / unit, 0 * unit, Box(lower * unit, upper * unit))
    assert step / unit == pytest.approx(expected, abs=1e-8)
    assert fall == pytest.approx(-g @ expected - np.sum((root @ expected) ** 2) / 2, abs=1e-8)
    assert (step == lower * unit).tolist() == (abs(expected - lower) < 1e-12).tolist()


def quadratic_run(seed, size, method, **more):
    root, points = root_of_a_hessian(np.random.default_rng(seed), size, 30), []
    result = tw.minimize(
        lambda x: ((r := root @ (x - 1)) @ r / 2, r @ root),
        np.zeros(size),
        method,
        jac=True,
        callback=lambda run: points.append(run.x),
        **more,
    )
    return result, np.diff(points, axis=0), root.T @ root


@pytest.mark.parametrize("self_scaling", [True, False])
def test_the_model_stays_exact_along_earlier_steps(self_scaling):
    """The textbook's does so only along the last."""
    misses = []
    for seed in range(20):
        result, steps, hessian = quadratic_run(seed, 8, tw.BFGS(self_scaling), max_steps=3)
        errors = steps @ hessian @ result.hess_inv - steps
        misses.append(np.linalg.norm(errors, axis=1) / np.linalg.norm(steps, axis=1))
    first, second, last = np.median(misses, axis=0)
    assert last < 1e-12
    assert max(first, second) < 1e-12 if self_scaling else min(first, second) > 1e-2


def test_a_quadratic_takes_little_more_than_a_step_for_each_variable():
    steps = [quadratic_run(seed, 8, "lbfgs", gtol=1e-9)[0].nit for seed in range(20)]
    assert np.median(steps) <= 12
