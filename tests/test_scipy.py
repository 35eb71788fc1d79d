import pickle

import numpy as np
import pytest
from problems import ROSENBROCK_START, Watched, bowl, rosenbrock, value_only
from scipy.optimize import (
    Bounds,
    OptimizeResult,
    OptimizeWarning,
    basinhopping,
    minimize,
    rosen,
    rosen_der,
)
from scipy.sparse.linalg import LinearOperator

from thalweg.scipy import adam, bfgs, lbfgsb


@pytest.fixture(params=[lbfgsb, bfgs])
def method(request):
    return request.param


@pytest.mark.parametrize(("method", "peer"), [(lbfgsb, "L-BFGS-B"), (bfgs, "BFGS")])
@pytest.mark.parametrize(
    ("fun", "jac"), [(rosenbrock, True), (rosen, rosen_der), (rosen, None), (rosen, "3-point")]
)
def test_the_result_has_all_that_scipys_has(method, peer, fun, jac):
    ours, theirs = (minimize(fun, ROSENBROCK_START, method=m, jac=jac) for m in (method, peer))
    assert isinstance(ours, OptimizeResult)
    assert ours.keys() >= theirs.keys()
    assert (ours.success, ours.status, ours.fun) == (True, 0, rosen(ours.x))
    assert abs(ours.x - 1).max() <= max(abs(theirs.x - 1).max(), 1e-7)
    assert isinstance(ours.hess_inv, LinearOperator if method is lbfgsb else np.ndarray)
    inverse = pickle.loads(pickle.dumps(ours)).hess_inv
    np.testing.assert_allclose(inverse @ np.eye(2), [[0.5, 1], [1, 2.005]], rtol=0.2)
    assert "success: True" in repr(ours)


@pytest.mark.parametrize(
    "bounds", [[(None, 0.5), (None, 0.5)], [(None, 0.5)], Bounds(ub=0.5), [(0.5, 0.5), (0, 1)]]
)
def test_bounds(bounds):
    result = minimize(rosen, [0, 0], method=lbfgsb, bounds=bounds)
    assert result.x == pytest.approx([0.5, 0.25], abs=1e-6)
    assert np.isfinite(result.jac).all()


def test_args_and_a_scalar_start(method):
    assert minimize(lambda x, a: (x[0] - a) ** 2, 0, (3,), method).x == pytest.approx([3])


def test_both_forms_of_callback(method):
    xs, results = [], []

    def stop_at_three(intermediate_result):
        results.append(intermediate_result)
        if len(results) == 3:
            raise StopIteration

    whole = minimize(rosen, [0, 0], method=method, callback=xs.append, options={"return_all": True})
    np.testing.assert_array_equal(whole.allvecs, [[0, 0], *xs])
    assert len(xs) == whole.nit
    cut = minimize(rosen, [0, 0], method=method, callback=stop_at_three)
    assert (cut.success, cut.status, cut.nit, cut.fun) == (False, 99, 3, results[-1].fun)
    np.testing.assert_array_equal([r.x for r in results], xs[:3])


@pytest.mark.parametrize(("options", "field"), [({"maxiter": 0}, "nit"), ({"maxfun": 5}, "nfev")])
def test_budgets_are_kept(options, field):
    result = minimize(rosen, np.zeros(50), method=lbfgsb, options=options)
    assert (result.success, result.status) == (False, 1)
    assert result[field] <= max(options.values())


def test_tolerances(method):
    def solve(**arguments):
        return minimize(rosenbrock, np.zeros(9), method=method, jac=True, **arguments)

    assert abs(solve(options={"gtol": 1e-11}).jac).max() <= 1e-11
    assert 1e-6 < abs(solve(options={"gtol": 0.1}).jac).max() <= 0.1
    assert abs(solve(options={"gtol": 0.1, "norm": 1}).jac).sum() <= 0.1
    assert solve(tol=1e-2).nit < solve().nit


@pytest.mark.parametrize(("method", "name"), [(lbfgsb, "ftol"), (bfgs, "xrtol")])
def test_slow_progress_ends_a_run_early_but_only_at_a_stationary_point(method, name):
    def solve(**options):
        options["gtol"] = 1e-13
        return minimize(rosenbrock, ROSENBROCK_START, method=method, jac=True, options=options)

    loose = solve(**{name: 0.1})
    assert loose.success
    assert loose.nit < solve().nit
    assert loose.x == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "step"), [({"eps": 1e-3}, 1e-3), ({"finite_diff_rel_step": 1e-3}, 5e-3)]
)
def test_the_step_of_differences(method, options, step):
    fun = Watched(value_only(bowl))
    assert minimize(fun, [5, 5], method=method, options=options).x == pytest.approx([3, -1])
    centre, steps = None, []
    for x in fun.points:
        if centre is None or (x != centre).all():
            centre = x
        elif x[1] == centre[1] and centre[0] > 2:
            steps.append(abs(x[0] - centre[0]) / (centre[0] / 5 if step == 5e-3 else 1))
    assert min(steps) == pytest.approx(step)


def test_a_first_inverse_hessian():
    options = {"hess_inv0": np.diag([1 / 2, 1 / 8])}
    assert minimize(bowl, [0, 0], method=bfgs, jac=True, options=options).nit == 1
    with pytest.raises(ValueError, match="positive definite"):
        minimize(bowl, [0, 0], method=bfgs, jac=True, options={"hess_inv0": -np.eye(2)})


def test_adam():
    options = {"lr": 0.1, "betas": (0.8, 0.99), "gtol": 1e-7}
    result = minimize(
        bowl, [0, 0], method=adam, jac=True, bounds=[(0, 2), (-5, 5)], options=options
    )
    assert result.success
    assert result.x == pytest.approx([2, -1])


def test_what_it_cannot_use_is_named(method, capsys):
    with pytest.warns(OptimizeWarning, match="maxiters"):
        minimize(rosen, [0, 0], method=method, options={"maxiters": 3, "disp": True})
    assert "success: True" in capsys.readouterr().out
    with pytest.raises(ValueError, match="no constraints"):
        minimize(rosen, [0, 0], method=method, constraints={"type": "eq", "fun": sum})


def test_inside_basinhopping(method):
    def wavy(x):
        return np.cos(14.5 * x[0] - 0.3) + (x[0] + 0.2) * x[0]

    result = basinhopping(wavy, [1.0], 100, minimizer_kwargs={"method": method}, rng=0)
    assert result.x == pytest.approx([-0.1951], abs=1e-4)
    assert result.minimization_failures == 0
