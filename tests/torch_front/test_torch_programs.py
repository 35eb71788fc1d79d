"""Programs that work with torch work here, and end no worse."""

import gc
import weakref

import pytest
import torch
from helpers import NAMES, PATHS, assert_close, assert_equal, drive, parameters, twins
from test_line_searches import closure_of, rosenbrock
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import thalweg as tw
import thalweg.torch as optim
from benchmarks.traffic import Traffic
from thalweg.backends.torch.flat import FlatParameters


def test_torchs_modules_and_names_are_found(python):
    script = """
        import torch
        from thalweg.torch.lr_scheduler import StepLR
        from thalweg.torch.optimizer import Optimizer
        from thalweg.torch import *
        print(StepLR.__module__, swa_utils is torch.optim.swa_utils, LBFGS.__module__)
    """
    assert python(script) == "torch.optim.lr_scheduler True thalweg.torch.lbfgs"


@pytest.mark.parametrize("name", [*NAMES, "SparseAdam", "LBFGS"])
def test_each_is_an_instance_of_its_namesake(name):
    assert isinstance(getattr(optim, name)(parameters()), getattr(torch.optim, name))


@pytest.mark.usefixtures("double")
@pytest.mark.parametrize(
    "make",
    [
        lambda o: optim.lr_scheduler.LinearLR(o, 1.0, end_factor=0, total_iters=10),
        lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, 13, anneal_strategy="linear"),
        lambda o: optim.lr_scheduler.LambdaLR(o, lambda step: 1 - step / 10),
    ],
)
def test_a_rate_that_a_scheduler_takes_below_zero(make, path):
    def run(kind, **options):
        optimizer, later = kind(parameters(), **options), kind(parameters())
        params = drive(optimizer, 13, scheduler=make(optimizer))
        later.load_state_dict(optimizer.state_dict())
        return params, later.param_groups[0]["lr"]

    assert_close(run(optim.AdamW, **path), run(torch.optim.AdamW))


def test_a_users_own_keys_are_left_alone():
    optimizer = optim.Adam([{"params": parameters(), "steps": "mine"}])
    drive(optimizer, 2)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["steps"] == "mine"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_tensors(name, dtype):
    with FakeTensorMode():
        model = torch.nn.Linear(3, 2, dtype=dtype)
        optimizer = getattr(optim, name)(model.parameters(), max_grad_norm=1.0)
        for _ in range(2):
            model(torch.ones(3, dtype=dtype)).sum().backward()
            optimizer.step()
    assert optimizer.param_groups[0]["thalweg_steps"] == 2


@pytest.mark.usefixtures("double")
@pytest.mark.parametrize("settings", [{}, {"nesterov": True}, {"average": 0.9}, {"dampening": 0.5}])
def test_sparse_momentum_is_dense_momentum(settings):
    (sparse,), generator = parameters((50, 3)), torch.Generator().manual_seed(0)
    (dense,) = twins([sparse])
    pair = [optim.SGD([p], 0.1, 0.9, **settings) for p in (sparse, dense)]
    for step in range(12):
        rows = torch.randint(50, (1, 4), generator=generator)
        grad = torch.sparse_coo_tensor(rows, torch.ones(4, 3), (50, 3), check_invariants=True)
        sparse.grad, dense.grad = grad.to_dense() if step == 8 else grad, grad.to_dense()
        for optimizer in pair:
            optimizer.step()
            if step == 4:
                next(iter(optimizer.state.values()))["momentum_buffer"][::7] += 1
        assert_close((sparse, pair[0].state[sparse]), (dense, pair[1].state[dense]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_pieces_bound_the_temporaries_and_grouping_changes_no_bit(dtype, monkeypatch):
    monkeypatch.setattr("thalweg.backends.torch.steps.pieces.PIECE", 1 << 13)
    shapes = (300, 200), (1, 2, 20_000), (7,), (1500,)
    a, b, c = (parameters(*shapes, dtype=dtype) for _ in range(3))
    optimizer = optim.AdamW(a, **PATHS["foreach"])
    drive(optimizer, 3)
    drive(optim.AdamW([{"params": p} for p in b[::-1]], **PATHS["foreach"]), 3, b)
    assert_equal(a, b)
    assert_close(a, drive(optim.AdamW(c), 3), 6 * torch.finfo(dtype).eps)
    with Traffic() as seen:
        optimizer.step()
    assert seen.peak < 2 * sum(p.numel() for p in a)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_nan_is_rounded_away(dtype):
    w = torch.ones(4, dtype=dtype)
    w.grad_dtype = torch.float32
    w.grad = torch.tensor([2**31 - 1, 0x7FC00000, -(2**22), 0]).int().view(torch.float32)
    optim.SGD([w], nonfinite="allow", **PATHS["foreach"]).step()
    assert w.isnan().tolist() == [True, True, True, False]


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        found = function(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs, found)):
            if getattr(tensor, "dtype", None) in (torch.float64, torch.complex128):
                raise TypeError(f"MPS has no float64, which {function} needs")
        return found


@pytest.fixture
def as_on_mps(monkeypatch):
    monkeypatch.setattr("thalweg.backends.torch.tensors.has_float64", lambda _: False)
    monkeypatch.setattr(FlatParameters, "is_at_hand", False)
    with WithoutFloat64():
        yield


@pytest.mark.usefixtures("as_on_mps")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [*NAMES, "Lion", "SparseAdam"])
def test_mps_steps(name, dtype):
    w = torch.ones(4, 2, dtype=dtype)
    w.grad = torch.ones_like(w).to_sparse(1) if name == "SparseAdam" else torch.ones_like(w)
    settings = {"lr": 0.1, "max_grad_norm": 1.0, "average": 0.9, **PATHS["foreach"]}
    optimizer = getattr(optim, name)([w], **settings)
    for _ in range(30):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert w.float().mean() < 1
    assert optimizer.state[w]["step"] == 30


@pytest.mark.usefixtures("as_on_mps")
@pytest.mark.parametrize("how", ["step", "minimize", "least_squares"])
def test_mps_searches(how):
    x = torch.tensor([-1.2, 1.0], requires_grad=True)
    if how == "step":
        optimizer = optim.LBFGS([x], max_iter=200)
        optimizer.step(closure_of(rosenbrock, optimizer))
    elif how == "minimize":
        optim.minimize(lambda: rosenbrock(x), x, [tw.Stage("adam", 3), tw.BFGS()])
    else:
        optim.least_squares(lambda: [10 * (x[1] - x[0] ** 2), 1 - x[0]], x)
    assert x.tolist() == pytest.approx([1, 1], abs=1e-3)


@pytest.fixture
def as_on_cuda(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("thalweg.backends.torch.tensors.is_on_gpu", lambda _: True)


@pytest.mark.usefixtures("as_on_cuda")
def test_fused_without_triton_is_the_default_path(monkeypatch):
    monkeypatch.setattr("thalweg.backends.torch.tensors.has_triton", lambda: False)
    assert_equal(drive(optim.Adam(parameters(), fused=True), 2), drive(optim.Adam(parameters()), 2))


@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.filterwarnings("ignore:.*enc")
def test_a_scaler_with_no_gradient_and_after_a_late_error():
    (p,) = parameters((3,), dtype=torch.float32)
    optimizer, scaler = (
        optim.SGD([p], 1.0, fused=True, nonfinite="raise"),
        torch.amp.GradScaler("cpu"),
    )

    def step(slope):
        optimizer.zero_grad()
        scaler.scale(slope * p.sum()).backward()
        try:
            scaler.step(optimizer)
        finally:
            scaler.update()

    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    scaler.update(2.0**16)
    step(1e25)
    with pytest.raises(FloatingPointError):
        step(1.0)
    before = p.detach().clone()
    step(1.0)
    assert_close(p.detach(), before - 1, 1e-6)


@pytest.mark.usefixtures("as_on_cuda")
def test_a_captured_plan_lives_as_long_as_its_optimizer():
    optimizer = optim.SGD(parameters((2,)), fused=True)
    drive(optimizer, 1)
    optimizer._plan._enter_graph()
    plan = weakref.ref(optimizer._plan)
    optimizer.load_state_dict(optimizer.state_dict())
    gc.collect()
    assert plan() is not None
    del optimizer
    gc.collect()
    assert plan() is None


@pytest.fixture(params=["host", "tensors"])
def vectors(request, monkeypatch):
    if request.param == "tensors":
        monkeypatch.setattr(FlatParameters, "is_at_hand", False)


@pytest.mark.usefixtures("vectors")
def test_lbfgs_keeps_torchs_counts_and_budget():
    x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
    optimizer, counts = optim.LBFGS([x]), [(0, 0)]
    for _ in range(8):
        optimizer.step(closure_of(rosenbrock, optimizer))
        counts.append((optimizer.state[x]["n_iter"], optimizer.state[x]["func_evals"]))
    rises = torch.tensor(counts).diff(dim=0).tolist()
    assert optimizer.success
    assert rises[0][1] <= 25
    assert rises.count([1, 1]) == 1
    assert rises[-1] == [0, 1]
    at_rest = optim.LBFGS([y := torch.ones(2, requires_grad=True)])
    at_rest.step(closure_of(rosenbrock, at_rest))
    assert at_rest.state[y]["n_iter"] == 0


@pytest.mark.usefixtures("vectors")
def test_a_rate_limits_lbfgs_unless_a_search_is_asked_for():
    def after(**settings):
        x = torch.zeros(1, dtype=torch.float64, requires_grad=True)
        optimizer = optim.LBFGS([x], max_iter=10, max_eval=99, maximize=True, **settings)
        optimizer.step(closure_of(lambda x: -((x - 1) ** 2).sum(), optimizer))
        return x.item()

    assert after(lr=0.1) == pytest.approx(1 - 0.9**10)
    assert after(lr=0.1, line_search_fn="strong_wolfe") == pytest.approx(1)
    assert after(lr=0) == 0


@pytest.mark.usefixtures("double", "vectors")
@pytest.mark.parametrize(
    "project", [lambda x: x.clamp_(0, 1), lambda x: x.div_(x.norm())], ids=["clamp", "sphere"]
)
def test_a_closure_that_changes_the_parameters(project):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(300, 200, generator=generator), 20 * torch.randn(300, generator=generator)

    def loss(x):
        project(x.data)
        return (a @ x - b).square().mean()

    def final(kind):
        optimizer = kind([x := torch.full((200,), 0.5, requires_grad=True)])
        for _ in range(5):
            optimizer.step(closure_of(loss, optimizer))
        return loss(x).item()

    x = torch.full((200,), 0.5, requires_grad=True)
    for _ in range(3000):  # projected descent
        x.data -= 0.1 * torch.autograd.grad(loss(x), x)[0]
    assert final(optim.LBFGS) <= loss(x).item() * (1 + 1e-6)
    assert not final(optim.LBFGS) > final(torch.optim.LBFGS)
