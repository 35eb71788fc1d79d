"""Muon, SOAP, Adafactor and schedule-free AdamW, and 8-bit state, through NumPy and torch."""

import copy
import io

import numpy as np
import pytest
import torch
from helpers import PATHS, Everything, assert_close, assert_equal, drive, parameters, twins
from successors import LAMB, RULES, SHAPES, soap_by_hand

import thalweg as tw
import thalweg.torch as optim

pytestmark = pytest.mark.usefixtures("double")


def numpy_twin(params, rule):
    return tw.Optimizer([p.detach().numpy().copy() for p in params], rule)


def drive_both(optimizer, twin, steps):
    for step in range(steps):
        params = drive(optimizer, [step], missing=True)
        twin.step([None if p.grad is None else p.grad.numpy() for p in params])
    return params, list(map(torch.from_numpy, twin.params))


@pytest.mark.parametrize("name", RULES)
def test_numpy_and_torch_agree(name):
    params, rule = parameters(*SHAPES), RULES[name]
    optimizer, twin = optim.RuleOptimizer(params, rule), numpy_twin(params, rule)
    assert_close(*drive_both(optimizer, twin, 12), 1e-7)
    if rule.average is not None:
        with optimizer.averaged():
            assert_close(params, list(map(torch.from_numpy, twin.averaged)), 1e-7)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("name", [*RULES, "AdamW"])
def test_resuming_changes_no_bit(name, state_dtype, tmp_path):
    rule = copy.replace(RULES.get(name, tw.AdamW()), state_dtype=state_dtype)
    params = parameters(*SHAPES, dtype=torch.float32)
    optimizer, twin = optim.RuleOptimizer(params, rule), numpy_twin(params, rule)
    drive_both(optimizer, twin, 4)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin.save(tmp_path / "state")
    later, later_twin = optim.RuleOptimizer(twins(params), rule), numpy_twin(params, rule)
    later.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    later_twin.load(tmp_path / "state")
    assert_equal(drive_both(later, later_twin, 5), drive_both(optimizer, twin, 5))


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_with_torchs_arguments_has_its_results(settings):
    shapes = (16, 48), (16, 48), (40, 8), (1, 9)
    ours, theirs = (
        drive(module.Muon(parameters(*shapes), 0.02, **settings), 5)
        for module in (optim, torch.optim)
    )
    assert_close(ours, theirs, 2e-3)


def test_muon_finds_the_hidden_matrices_of_a_module():
    layers = torch.nn.Embedding(9, 6), torch.nn.Linear(6, 30), torch.nn.Linear(30, 5)
    model = torch.nn.Sequential(*layers)
    twin, before = copy.deepcopy(model), model[1].weight.detach().clone()
    drive(optim.Muon(model, 0.01, weight_decay=0), 1, list(model.parameters()))
    drive(torch.optim.AdamW(twin.parameters(), 0.01, (0.9, 0.95), weight_decay=0), 1)
    for name, param in model.named_parameters():
        assert torch.allclose(param, twin.get_parameter(name)) == (name != "1.weight")
    values = torch.linalg.svdvals(model[1].weight - before) / (0.01 * 0.2 * 30**0.5)
    assert 0.65 < values.min() < values.max() < 1.25


def test_a_mask_names_the_matrices():
    params = {"head": np.zeros((3, 4)), "hidden": np.zeros((3, 4))}
    optimizer = tw.Optimizer(params, tw.Muon(mask=lambda name: "head" not in name))
    states = optimizer.state_dict()["state"].values()
    assert ["v" in state for state in states] == [True, False]


def test_soap_is_its_papers_algorithm():
    (p,), rule = parameters((6, 6)), tw.SOAP(0.01, precondition_frequency=3, weight_decay=0)
    start, optimizer = p.detach().numpy().copy(), optim.RuleOptimizer([p], rule)
    grads = [drive(optimizer, [step])[0].grad.numpy() for step in range(11)]
    np.testing.assert_allclose(p.detach(), soap_by_hand(start, grads, rule), atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_soap_takes_a_gradient_of_low_rank_with_dead_inputs(seed):
    generator, p = torch.Generator().manual_seed(seed), torch.zeros(20, 784, dtype=torch.float32)
    inputs = (torch.randn(3, 784, generator=generator) - 1).relu()
    p.grad = (torch.randn(20, 3, generator=generator) @ inputs).float()
    optimizer = optim.SOAP([p])
    optimizer.step()
    basis = optimizer.state[p]["basis_2"]
    assert (p.grad @ basis[:, 3:]).norm() < 1e-4 * p.grad.norm()


def test_soap_leaves_a_long_side_alone():
    optimizer = optim.SOAP(params := parameters((30, 4)), max_precond_dim=10)
    drive(optimizer, 2)
    assert {key for key in optimizer.state[params[0]] if "basis" in key} == {"basis_2"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_schedule_free_agrees_with_its_authors_package(path):
    import schedulefree

    settings = {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 4}
    ours = optim.ScheduleFreeAdamW(a := parameters(), **settings, **path)
    theirs = schedulefree.AdamWScheduleFree(b := parameters(), **settings)
    theirs.train()
    assert_close(drive(ours, 20), drive(theirs, 20), 1e-11)
    theirs.eval()
    with ours.averaged():
        assert_close(a, b, 1e-11)


def test_schedule_free_in_minimize():
    result = tw.minimize(
        lambda x: (x @ x, 2 * x), np.ones(3), tw.ScheduleFreeAdamW(0.1), jac=True, max_steps=500
    )
    assert abs(result.averaged).max() < 1e-4
    with pytest.raises(TypeError, match="whole arrays"):
        tw.minimize(np.sum, np.ones((2, 2)), LAMB())


@pytest.mark.parametrize("size", [1, 127, 128, 129, 20_000])
@pytest.mark.parametrize(
    "rule", [tw.AdamW(0.01), tw.Adagrad(0.1, 0, 0, 0.5), Everything()], ids=str
)
def test_8_bits_give_the_same_in_a_kernel_and_by_arrays(rule, size, monkeypatch):
    rule = copy.replace(rule, state_dtype="int8")
    params = parameters((size,), (3, 70), dtype=torch.float32)
    by_kernel = drive(optim.RuleOptimizer(twins(params), rule), 4)
    by_tensors = drive(optim.RuleOptimizer(twins(params), rule, **PATHS["foreach"]), 4)
    monkeypatch.setattr("thalweg.optimizer.group.has_kernel", lambda _: False)
    twin = numpy_twin(params, rule)
    for step in range(4):
        twin.step([p.grad.numpy() for p in drive(torch.optim.SGD(params), [step])])
    for found in (by_tensors, map(torch.from_numpy, twin.params)):
        for a, b in zip(by_kernel, found, strict=True):  # a last bit may tip a rare code over
            assert ((a - b).abs() > 1e-5).float().mean() < 0.01


def test_8_bits_follow_a_slow_average_and_take_a_quarter(path):
    w, slopes = torch.zeros(2560, dtype=torch.float32), torch.logspace(-2, 0, 128).repeat(20)
    w.grad = (slopes * (-1) ** torch.arange(2560)).float()
    optimizer = optim.Adam([w], state_dtype=torch.int8, **path)
    for _ in range(400):
        optimizer.step()
    assert_close((w * w.grad.sign()).view(20, 128).mean(0), w.new_full((128,), -0.4), 0.02)
    assert sum(state.nbytes for state in optimizer.state[w].values()) < 2.1 * len(w)


def test_no_second_moment_is_lost_under_a_first_one(path):
    w = torch.zeros(128, dtype=torch.float32)
    optimizer, slopes = (
        optim.Adam([w], eps=0.0, state_dtype="int8", **path),
        torch.logspace(-9, 0, 128),
    )
    for step in range(60):
        w.grad = (slopes * (step < 3) * (-1) ** torch.arange(128)).float()
        before = w.clone()
        optimizer.step()
        assert (w - before).abs().max() < 0.02


def test_a_state_changes_its_precision_and_its_layout():
    (p,) = parameters((20, 30), dtype=torch.float32)
    drive(theirs := torch.optim.Adam([p]), 5)
    turned = p.detach().t().contiguous().t()
    first, second = optim.Adam(twins([p]), state_dtype="int8"), optim.Adam([turned])
    first.load_state_dict(theirs.state_dict())
    drive(first, [5])
    second.load_state_dict(first.state_dict())
    drive(second, [6])
    assert second.state[turned]["exp_avg"].dtype == torch.int8
    second.param_groups[0]["state_dtype"] = None
    drive(second, [7])
    drive(theirs, range(5, 8))
    assert_close(second.state[turned]["exp_avg"], theirs.state[p]["exp_avg"], 0.03)


@pytest.mark.native
def test_8_bit_state_does_without_a_kernel_that_fails_to_compile(monkeypatch):
    def run(**path):
        return drive(optim.Lion(parameters(300), state_dtype=torch.int8, maximize=True, **path), 3)

    monkeypatch.setattr("thalweg.kernels.choice._is_native", True)
    monkeypatch.setattr("thalweg.kernels.sweep._code", None)
    with pytest.warns(RuntimeWarning, match="compiling failed"):
        assert_close(run(), run(foreach=True, fused=False))
