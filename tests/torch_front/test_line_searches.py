"""`LBFGS` and `minimize`, with their vectors on the host and as tensors."""

import copy
import io
from pathlib import Path

import burgers
import numpy as np
import pytest
import scipy.optimize
import torch
from helpers import assert_close, assert_equal, parameters
from resuming import Fault, assert_same, failing

import thalweg as tw
import thalweg.torch as optim
from thalweg.backends.torch.flat import FlatParameters

pytestmark = pytest.mark.usefixtures("double")


@pytest.fixture(params=["host", "tensors"])
def vectors(request, monkeypatch):
    """With "tensors", the CPU is treated as any other device would be."""
    if request.param == "tensors":
        monkeypatch.setattr(FlatParameters, "is_at_hand", False)
    return request.param


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def barrier(x):
    return (x - x.log()).sum()


def closure_of(function, optimizer):
    (x,) = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        loss = function(x)
        loss.backward()
        return loss

    return closure


def settle(function, start, calls=100, **settings):
    x = torch.tensor(start, requires_grad=True)
    optimizer = optim.LBFGS([x], **settings)
    for _ in range(calls):
        optimizer.step(closure_of(function, optimizer))
        if optimizer.reason not in ("max_steps", "max_evals"):
            break
    return x.detach(), optimizer


CASES = {
    "Rosenbrock": (rosenbrock, [-1.2, 1.0], 1, {}),
    "scaled": (lambda x: 1e-8 * rosenbrock(x), [-1.2, 1.0], 1, {}),
    "offset": (lambda x: 1e9 + rosenbrock(x), [-1.2, 1.0], 1, {}),
    "far": (rosenbrock, [1000.0, -1000.0], 1, {}),
    "at the minimum": (rosenbrock, [1.0, 1.0], 1, {}),
    "one iteration a call": (rosenbrock, [-1.2, 1.0], 1, {"max_iter": 1}),
    "a low rate": (rosenbrock, [-1.2, 1.0], 1, {"lr": 0.1}),
    "short memory": (rosenbrock, [-1.2, 1.0] * 5, 1, {"history_size": 3}),
    "hyperbola": (lambda x: (1 + x * x).sqrt().sum(), [10.0], 0, {}),
    "log cosh": (lambda x: x.cosh().log().sum(), [5.0], 0, {}),
    "NaN below zero": (barrier, [3.0], 1, {}),
    "a bound at the pole": (barrier, [10.0], 1, {"bounds": (0, None)}),
}


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize(("function", "start", "answer", "settings"), CASES.values(), ids=CASES)
def test_cases_that_others_get_wrong(function, start, answer, settings):
    x, optimizer = settle(function, start, **settings)
    assert_close(x, torch.full_like(x, answer), 1e-6)
    assert optimizer.success, optimizer.message


@pytest.mark.usefixtures("vectors")
def test_no_success_without_a_minimum():
    assert settle(lambda x: 0 * x.sum() + torch.nan, [1.0])[1].reason == "non_finite"
    assert not settle(lambda x: x.sum(), [1.0], calls=5)[1].success
    _, optimizer = settle(lambda x: 1e-8 * rosenbrock(x), [-1.2, 1.0], tolerance_change=1e-9)
    assert (optimizer.reason, optimizer.success) == ("stalled", False)
    _, optimizer = settle(
        lambda x: rosenbrock(x.detach()) + rosenbrock(x - 0.3) - rosenbrock(x - 0.3).detach(),
        [-1.2, 1.0],
    )
    assert "does not match" in optimizer.message


@pytest.mark.usefixtures("vectors")
def test_budgets_and_what_a_step_returns():
    x = torch.tensor([-1.2, 1.0], requires_grad=True)
    optimizer = optim.LBFGS([x], max_iter=0)
    assert optimizer.step(closure_of(rosenbrock, optimizer)).item() == pytest.approx(24.2)
    assert x.tolist() == [-1.2, 1.0]
    optimizer.param_groups[0].update(max_iter=20, max_eval=5)
    assert optimizer.step(closure_of(rosenbrock, optimizer)).item() == pytest.approx(24.2)
    assert (optimizer.reason, optimizer.state[x]["func_evals"]) == ("max_evals", 6)
    assert rosenbrock(x) < 24.2


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize("bounds", [None, (-2, 0.9)])
@pytest.mark.parametrize("resume", ["not at all", "from a file", "from a copy"])
def test_stopping_every_three_iterations_changes_no_bit(resume, bounds):
    start = [-1.2, 1.0, 0.5, -0.4]
    answer, unbroken = settle(rosenbrock, start, max_iter=1000, history_size=4, bounds=bounds)
    x = torch.tensor(start, requires_grad=True)
    optimizer, calls = optim.LBFGS([x], 1, 3, 100, history_size=4, bounds=bounds), 0
    while True:
        optimizer.step(closure_of(rosenbrock, optimizer))
        calls += 1
        if optimizer.reason != "max_steps":
            break
        if resume == "from a file":
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = optim.LBFGS([x])
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        elif resume == "from a copy":
            x, optimizer = copy.deepcopy((x, optimizer))
    (counts,) = unbroken.state.values()
    assert_equal(x.detach(), answer)
    assert optimizer.state[x]["func_evals"] == counts["func_evals"] + calls - 1


@pytest.mark.usefixtures("vectors")
def test_a_state_of_the_first_release_goes_on():
    saved = torch.load(Path(__file__).parents[1] / "stored/torch-lbfgs-1.pt", weights_only=True)
    x = saved["x"].requires_grad_()
    optimizer = optim.LBFGS([x], bounds=(-2, 2))
    optimizer.load_state_dict(saved["optimizer"])
    for _ in range(12):
        optimizer.step(closure_of(rosenbrock, optimizer))
    assert optimizer.success
    assert optimizer.state[x]["n_iter"] > saved["optimizer"]["state"][0]["n_iter"]
    assert_close(x.detach(), torch.ones(2), 1e-6)


def test_states_that_do_not_fit_are_refused():
    _, source = settle(rosenbrock, [-1.2, 1.0], calls=1)
    optimizer = optim.LBFGS(parameters((3,)))
    with pytest.raises(ValueError, match="2 variables, not 3"):
        optimizer.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="not saved by LBFGS"):
        optimizer.load_state_dict(optim.Adam(parameters((3,))).state_dict())


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize("reset", [optim.LBFGS.reset, lambda optimizer: optimizer.state.clear()])
def test_a_new_batch_is_evaluated_afresh_and_keeps_the_curvature(reset):
    x, curvatures = torch.zeros(5, requires_grad=True), torch.logspace(0, 2, 5)
    optimizer, costs = optim.LBFGS([x], max_iter=200, tolerance_grad=1e-6), []
    for centre in (1.0, 2.0, 3.0):
        if centre == 3:
            reset(optimizer)
        before = optimizer.state[x].get("func_evals", 0)
        with torch.no_grad():
            optimizer.step(closure_of(lambda x, c=centre: curvatures @ (x - c) ** 2, optimizer))
        assert_close(x.detach(), torch.full((5,), centre), 1e-6)
        costs.append(optimizer.state[x]["func_evals"] - before)
    first, warm, after_reset = costs
    assert warm < min(first, after_reset)


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize("front", ["step", "minimize"])
def test_an_error_in_a_trial_leaves_the_last_accepted_point(front):
    x, calls = torch.tensor([-1.2, 1.0], requires_grad=True), []

    def failing(x):
        calls.append(x.detach().clone())
        if len(calls) == 8:
            raise KeyboardInterrupt
        return rosenbrock(x)

    optimizer = optim.LBFGS([x], max_iter=100)
    runs = {
        "step": lambda: optimizer.step(closure_of(failing, optimizer)),
        "minimize": lambda: optim.minimize(lambda: failing(x), x),
    }
    with pytest.raises(KeyboardInterrupt):
        runs[front]()
    assert_equal(x.detach(), min(calls[:-1], key=rosenbrock))
    runs[front]()
    assert_close(x.detach(), torch.ones(2), 1e-6)


def test_groups_have_their_own_bounds():
    a, b, c = parameters((2, 2), (3,), ())
    unused = torch.ones(2, requires_grad=True)
    groups = [
        {"params": [a], "bounds": (None, torch.tensor([0.5, 3.0]))},
        {"params": [b, unused]},
        {"params": [c], "bounds": None},
    ]
    optimizer = optim.LBFGS(groups, bounds=tw.Bounds(-1, 1))

    def closure():
        optimizer.zero_grad()
        loss = sum(((p - 2) ** 2).sum() for p in (a, b, c))
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_close([a, b, c], [torch.tensor([[0.5, 2]] * 2), torch.ones(3), torch.tensor(2.0)], 1e-7)
    assert unused.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: optim.LBFGS([p], bounds=(2, 1)), "crossed"),
        (lambda p: optim.LBFGS([p], bounds=[(0, 1), (2, 3)]), r"\(lower, upper\)"),
        (lambda p: optim.LBFGS([p], bounds=(torch.zeros(5), None)), "shape"),
        (lambda p: optim.LBFGS([p], history_size=0), "history_size"),
        (lambda p: optim.LBFGS([p]).add_param_group({"params": p + 0, "max_iter": 3}), "share"),
        (lambda p: optim.LBFGS([p]).step(None), "closure"),
        (lambda p: optim.LBFGS([p]).step(lambda: None), "one real number"),
        (lambda p: optim.LBFGS([p.half()]).step(lambda: 1), "single or double"),
        (lambda p: optim.minimize(lambda: 1, p), "no parameter requires"),
        (lambda p: optim.minimize(lambda: 1.0, p.requires_grad_()), "must return a tensor"),
        (lambda p: optim.minimize(p.sum(), p.requires_grad_()), "must be a function"),
        (lambda p: optim.minimize(p.sum, [{"params": p, "lr": 1}]), "not lr"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(2))


METHODS = {
    "LBFGS": tw.LBFGS(),
    "BFGS": tw.BFGS(),
    "Adam": tw.Adam(0.02, average="mean"),
    "stages": [tw.Stage(tw.Adam(0.02), steps=50), tw.BFGS()],
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_minimize_gives_what_numpy_gives(method, vectors, monkeypatch):
    if vectors != "host":  # as for a matrix that is large enough to stay on a device
        monkeypatch.setattr("thalweg.quasi_newton.dense.MOST_REVISITS", 0)

    def with_gradient(array):
        x = torch.tensor(array, requires_grad=True)
        loss = rosenbrock(x)
        return loss.item(), torch.autograd.grad(loss, x)[0].numpy()

    start = np.array([-1.2, 1, 0.5, 0.3, 0.1, 0.8])
    a, b = torch.tensor(start[:4]).view(2, 2), torch.tensor(start[4:])
    params = a.clone().requires_grad_(), b.requires_grad_()
    ours = optim.minimize(
        lambda: rosenbrock(torch.cat([params[0].flatten(), b])), params, method, max_steps=400
    )
    theirs = tw.minimize(with_gradient, start, method, jac=True, max_steps=400)
    assert ours.reason == theirs.reason
    assert abs(ours.nfev - theirs.nfev) <= (0 if vectors == "host" else 3)
    np.testing.assert_allclose(ours.x, theirs.x, rtol=0, atol=0 if vectors == "host" else 1e-7)
    np.testing.assert_allclose(ours.history["fun"][:20], theirs.history["fun"][:20], rtol=1e-8)
    assert torch.cat([params[0].flatten(), b]).tolist() == ours.x.tolist()


def test_tensors_bring_no_vector_to_the_host_between_reviews_of_the_scales(monkeypatch):
    monkeypatch.setattr(FlatParameters, "is_at_hand", False)
    fetches, seen, to_host = [], [], FlatParameters.to_host
    monkeypatch.setattr(
        FlatParameters, "to_host", lambda *given: fetches.append(1) or to_host(*given)
    )
    x = torch.tensor([-1.2, 1.0] * 160, requires_grad=True)
    optim.minimize(
        lambda: rosenbrock(x),
        x,
        tw.LBFGS(10),
        max_steps=63,
        callback=lambda _: seen.append(len(fetches)),
    )
    assert (len(seen), len(set(seen[33:]))) == (64, 1)


@pytest.mark.parametrize("method", [tw.LBFGS(10), tw.BFGS()])
def test_a_device_takes_the_hosts_steps(method, monkeypatch):
    def losses():
        x = torch.linspace(-1, 1, 320, dtype=torch.float64, requires_grad=True)
        units = torch.logspace(-2, 2, 320, dtype=torch.float64)
        return optim.minimize(lambda: rosenbrock(x * units), x, method, max_steps=20).history["fun"]

    on_host = losses()
    monkeypatch.setattr(FlatParameters, "is_at_hand", False)
    assert losses() == pytest.approx(on_host, rel=1e-6)


def test_minimize_fits_a_module_within_bounds_and_leaves_frozen_parts():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(6, 1), torch.randn(30, 6), torch.randn(30, 1)
    bias = model.bias.requires_grad_(False).item()

    def record(run):
        run.record(check=(model(x) - y).square().sum())

    result = optim.minimize(
        lambda: (model(x) - y).square().sum(), model, bounds=(0, None), callback=record
    )
    expected, _ = scipy.optimize.nnls(x, y[:, 0] - bias)
    assert result.success
    assert (model.bias.item(), model.weight.grad) == (bias, None)
    np.testing.assert_allclose(model.weight.detach()[0], expected, atol=1e-7)
    np.testing.assert_array_equal(result.history["check"], result.history["fun"])


@pytest.mark.usefixtures("vectors")
def test_minimize_resumes_from_a_checkpoint(vectors, tmp_path, monkeypatch):
    monkeypatch.setattr("thalweg.quasi_newton.dense.MOST_REVISITS", 0)  # so tensors hold the matrix

    def run(call=-1, shape=(4,), **more):
        x = torch.linspace(-1, 0.5, 4, dtype=torch.float64).reshape(shape).requires_grad_()
        stages = [tw.Stage(tw.Adam(0.01), 5), tw.Stage(tw.LBFGS(3), 9), tw.BFGS()]
        result = optim.minimize(failing(lambda: rosenbrock(x), call), x, stages, **more)
        assert result.x.tolist() == x.tolist()
        return result

    for call in (3, 5, 4, 6, 5, 7):
        with pytest.raises(Fault):
            run(call, checkpoint=tmp_path / "run")
    for _ in range(2):
        assert_same(run(checkpoint=tmp_path / "run"), run())
    with pytest.raises(tw.CheckpointError, match="another shape"):
        run(shape=(2, 2), checkpoint=tmp_path / "run")


def test_single_precision_converges():
    x = torch.tensor([-1.2, 1.0], dtype=torch.float32, requires_grad=True)
    result = optim.minimize(lambda: rosenbrock(x), x)
    assert (result.success, result.x.dtype) == (True, np.float32)
    assert_close(x.detach().double(), torch.ones(2), 1e-4)


def test_the_example_solves_its_equation():
    stages = [tw.Stage(tw.Adam(1e-2), steps=100), tw.BFGS()]
    assert burgers.solve(stages, points=400, evaluations=600)[1] < 0.01
