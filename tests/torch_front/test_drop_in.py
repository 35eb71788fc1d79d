"""The optimizers among torch's own parts: groups, schedulers, hooks, scalers and the compiler."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from helpers import (
    NAMES,
    PATHS,
    Everything,
    Operations,
    assert_close,
    assert_equal,
    drive,
    parameters,
    twins,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

import thalweg as tw
import thalweg.torch as optim

pytestmark = pytest.mark.usefixtures("double")


@pytest.mark.parametrize("name", NAMES)
def test_groups_and_missing_gradients(name, path):
    def run(kind, **options):
        a, b, c, late = parameters((5, 3), (7,), (), (0, 2))
        groups = [{"params": [a]}, {"params": [b, late], "lr": 0.05, "weight_decay": 0.1}]
        optimizer = kind(groups, lr=0.01, **options)
        drive(optimizer, 5, missing=True)
        optimizer.add_param_group({"params": c, "maximize": True})
        return drive(optimizer, range(5, 12), missing=True)

    if name != "Adagrad":  # torch's cannot take a group later
        assert_close(run(getattr(optim, name), **path), run(getattr(torch.optim, name)))
    a = parameters()
    b = twins(a)
    drive(getattr(optim, name)(a, **path), 7, missing=True)
    drive(getattr(torch.optim, name)(b), 7, missing=True)
    assert_close(a, b)


SCHEDULERS = {
    "cosine": lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 6),
    "one cycle": lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "from zero": lambda o: optim.lr_scheduler.LambdaLR(o, lambda k: k / 5),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_torchs_schedulers(name, make, rate):
    def run(kind):
        optimizer = kind(parameters(), lr=rate(0.1))
        return drive(optimizer, 10, scheduler=make(optimizer))

    assert_close(run(getattr(optim, name)), run(getattr(torch.optim, name)))


def test_settings_changed_by_hand_take_effect(path):
    def run(kind, **options):
        optimizer = kind(parameters(), lr=0.1, **options)
        changes = {"weight_decay": 0.1}, {"momentum": 0.9}, {"nesterov": True}, {"maximize": True}
        for k, change in enumerate((*changes, {"weight_decay": 0}, {"lr": 1})):
            optimizer.param_groups[0].update(change)
            params = drive(optimizer, range(2 * k, 2 * k + 2))
        return params

    assert_close(run(optim.SGD, **path), run(torch.optim.SGD))


def test_our_schedules_leave_numbers_in_the_groups():
    rate, beta = tw.schedules.cosine(0.1, 10), tw.schedules.linear(0.5, 10, 0.9)
    optimizer = optim.Adam(parameters(), lr=rate, betas=(beta, 0.999))
    reference = torch.optim.Adam(parameters())
    for step in range(12):
        group = optimizer.param_groups[0]
        assert (type(group["lr"]), group["lr"]) == (float, rate(step))
        reference.param_groups[0].update(lr=rate(step), betas=(beta(step), 0.999))
        assert_close(drive(optimizer, [step]), drive(reference, [step]))


def test_a_schedule_can_be_assigned_later_and_a_number_holds_for_one_step():
    optimizer = optim.SGD(parameters())
    group = optimizer.param_groups[0]
    group["lr"] = lambda step: 0.1 * (step + 1)
    before = twins(drive(optimizer, 1))
    assert group["lr"] == 0.2
    group["lr"] = 0.0
    assert_equal(drive(optimizer, 1), before)
    assert group["lr"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optim.Adam([{"params": p, "lr": -1}]), "lr must be"),
        (lambda p: optim.Adam([{"params": p, "betas": (1.5, 0.9)}]), r"betas\[0\] must be"),
        (lambda p: optim.Adam(p, state_dtype=torch.float16), "state_dtype must be"),
        (lambda p: optim.Adam(p, learning_rate=1), "no setting 'learning_rate'"),
        (lambda p: optim.RuleOptimizer(p, tw.LBFGS()), "first-order"),
        (lambda p: optim.Adam(p, differentiable=True, max_grad_norm=1), "differentiable"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(parameters())


def test_a_bad_group_is_not_added_and_a_bad_edit_changes_nothing():
    optimizer = optim.Adam(parameters())
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.add_param_group({"params": parameters(), "lr": -1})
    before = twins(drive(optimizer, 1))
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(ValueError, match="lr must be"):
        drive(optimizer, 1)
    assert_equal([p for group in optimizer.param_groups for p in group["params"]], before)


@pytest.mark.parametrize("options", [*PATHS.values(), {"differentiable": True}])
@pytest.mark.parametrize("rule", [Everything(), tw.Lion(0.01, weight_decay=0.1, average=0.9)])
def test_any_rule_agrees_with_the_numpy_front_end(rule, options):
    params = [p.detach() for p in parameters()]
    arrays = [p.numpy().copy() for p in params]
    optimizer, reference = optim.RuleOptimizer(params, rule, **options), tw.Optimizer(arrays, rule)
    for step in range(8):
        drive(optimizer, [step])
        reference.step([p.grad.numpy() for p in params])
    assert_close(params, list(map(torch.from_numpy, arrays)))
    for p, saved in zip(params, reference.state_dict()["state"].values(), strict=True):
        for name, value in saved.items():
            np.testing.assert_allclose(optimizer.state[p][name], value, rtol=1e-11)


def test_lion_has_its_published_names():
    optimizer = optim.Lion(parameters((3,)), lr=0.5)
    (before,), (after,) = parameters((3,)), drive(optimizer, 1)
    assert_close(after.detach(), before.detach() - 0.5 * after.grad.sign())
    assert_close(optimizer.state[after]["exp_avg"], 0.01 * after.grad)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.1}, {"maximize": True}])
def test_other_devices_take_no_more_launches_than_torch(name, settings):
    def launches(optimizer):
        drive(optimizer, 6)
        with Operations() as seen:
            optimizer.step()
        # Counts of steps stay on the host, so adding to them launches nothing.
        lists = [args[0] for op, args in seen.calls if op.startswith("_foreach")]
        return sum(tensors[0].ndim > 0 for tensors in lists), len(seen.calls)

    shapes = [(3, 2)] * 20
    ours = getattr(optim, name)(parameters(*shapes), **settings, **PATHS["foreach"])
    theirs, _ = launches(getattr(torch.optim, name)(parameters(*shapes), foreach=True, **settings))
    checked = launches(ours)
    ours.param_groups[0]["nonfinite"] = "allow"
    update, everything = launches(ours)
    assert 0 < update == everything <= theirs
    assert checked == (update + 1, update + 2)


def test_a_device_without_kernels_takes_tensor_operations():
    p = torch.zeros(4, 3, device="meta", dtype=torch.bfloat16, requires_grad=True)
    p.grad = torch.zeros_like(p)
    optimizer = optim.AdamW([p], nonfinite="allow")
    optimizer.step()
    assert (optimizer.state[p]["exp_avg"].device.type, optimizer.state[p]["step"]) == ("meta", 1)


def test_closures_and_hooks():
    (p,) = parameters((3,))
    optimizer, seen = optim.SGD([p], lr=0.5), []

    def closure():
        optimizer.zero_grad()
        loss = (p * p).sum()
        loss.backward()
        return loss

    before = optimizer.register_step_pre_hook(lambda o, args, kwargs: seen.append(kwargs))
    after = register_optimizer_step_post_hook(lambda o, *_: seen.append(o))
    with before, after, torch.no_grad():
        assert optimizer.step(closure=closure) > 0
    assert optimizer.step(closure) == 0
    assert seen == [{"closure": closure}, optimizer]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_sees_the_step():
    with torch.profiler.profile() as profile:
        drive(optim.Adam(parameters()), 1)
    assert "Optimizer.step#Adam.step" in {event.name for event in profile.events()}


def test_grad_scaler():
    def run(kind):
        (p,) = parameters((4,), dtype=torch.float32)
        optimizer, scaler = kind([p], lr=0.1), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        for _ in range(30):
            optimizer.zero_grad()
            scaler.scale(((p - 3) ** 2).sum() * 1e3).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 0 < optimizer.state[p]["step"] <= 20
        assert getattr(optimizer, "skipped", 0) == 0
        return p

    assert_close(run(optim.Adam), run(torch.optim.Adam), 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("whole_step", [False, True])
def test_under_torch_compile(whole_step):
    def run(kind, wrap):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
        optimizer = kind(model.parameters(), lr=0.1)
        forward, step = wrap(model), wrap(optimizer.step) if whole_step else optimizer.step
        for _ in range(4):
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            step()
        return list(model.parameters())

    compiled = run(optim.AdamW, lambda f: torch.compile(f, backend="aot_eager"))
    assert_close(compiled, run(torch.optim.AdamW, lambda f: f))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_goes_its_own_way(clone):
    optimizer = optim.NAdam(parameters(), lr=tw.schedules.cosine(0.1, 10), average=0.9)
    drive(optimizer, 3)
    twin = clone(optimizer)
    ahead = drive(twin, range(3, 6))
    assert optimizer.param_groups[0]["thalweg_steps"] == 3
    assert_equal(drive(optimizer, range(3, 6)), ahead)


@pytest.mark.parametrize("name", NAMES)
def test_a_differentiable_step_has_the_right_gradient(name):
    def stepped(x, g, rate):
        x = x.clone()
        optimizer = getattr(optim, name)([x], lr=rate, differentiable=True)
        for factor in (1, 2):
            x.grad = g * factor + x
            optimizer.step()
        return x

    rate = torch.tensor(0.1, requires_grad=True)
    assert torch.autograd.gradcheck(stepped, (*parameters((2,), (2,)), rate))


def test_the_gradient_through_adam_is_finite_at_zero():
    g = torch.zeros(2, requires_grad=True)
    x = torch.ones(2)
    x.grad = g
    optim.Adam([x], differentiable=True).step()
    assert torch.autograd.grad(x.sum(), g)[0].isfinite().all()


def test_threads_change_no_bit():
    def run(threads):
        torch.set_num_threads(threads)
        params = parameters((70_001,), (300, 301), dtype=torch.bfloat16)
        return drive(optim.Adam(params, max_grad_norm=1.0), 3)

    before = torch.get_num_threads()
    try:
        assert_equal(run(1), run(3))
        assert_equal(run(1), run(2))
    finally:
        torch.set_num_threads(before)


def test_optimizers_in_several_threads_get_the_serial_result():
    def run():
        results.append(drive(optim.Adam(parameters((100_000,))), 10))

    results = []
    workers = [threading.Thread(target=run) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    run()
    assert_equal(results[:4], results[4:] * 4)


def test_a_forked_child_steps_and_shares_adagrads_sums(python):
    script = """
        import os, torch, thalweg.torch as optim
        params = [torch.zeros(1000).share_memory_() for _ in range(100)]
        optimizer = optim.Adagrad(params)
        optimizer.share_memory()
        for p in params:
            p.grad = torch.ones(1000)
        optimizer.step()
        if not (child := os.fork()):
            optimizer.step()
            os._exit(0)
        os.waitpid(child, 0)
        print(optimizer.state[params[-1]]["sum"].unique().tolist())
    """
    assert python(script) == "[2.0]"
