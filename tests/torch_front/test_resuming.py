import io

import pytest
import torch
from helpers import NAMES, assert_close, assert_equal, drive, parameters, twins

import thalweg as tw
import thalweg.torch as optim

EXTRAS = {
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.usefixtures("double")
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_state_moves_from_torch_and_back(name, foreach):
    settings = {"lr": 0.1, "weight_decay": 0.1, "foreach": foreach, **EXTRAS.get(name, {})}
    params = parameters()
    optimizer = getattr(torch.optim, name)(params, **settings)
    for leg, module in enumerate((optim, torch.optim)):
        drive(optimizer, range(3 * leg, 3 * leg + 3), missing=True)
        state = through_a_file(optimizer.state_dict())
        optimizer = getattr(module, name)(params, foreach=foreach)
        optimizer.load_state_dict(state)
    unbroken = getattr(torch.optim, name)(parameters(), **settings)
    assert_close(drive(optimizer, range(6, 9), missing=True), drive(unbroken, 9, missing=True))


def test_sparse_adams_state_moves_from_torch_and_back():
    def run(*modules):
        (p,), state = parameters((4, 3)), None
        for module in modules:
            optimizer = module.SparseAdam([p], lr=0.1)
            if state:
                optimizer.load_state_dict(state)
            p.grad = p.detach().relu().to_sparse()
            optimizer.step()
            state = through_a_file(optimizer.state_dict())
        return p

    assert_close(run(torch.optim, optim, torch.optim), run(*[torch.optim] * 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("state_dtype", [None, torch.float64, torch.bfloat16])
def test_a_resumed_run_has_the_same_bits(dtype, state_dtype, path):
    def make(params):
        rate = tw.schedules.warmup(tw.schedules.cosine(0.1, 20), 4)
        options = {"max_grad_norm": 2.0, "average": 0.9, "state_dtype": state_dtype}
        return optim.NAdam(params, lr=rate, **options, **path)

    unbroken = make(parameters(dtype=dtype))
    if dtype.is_complex and state_dtype == torch.bfloat16:
        with pytest.raises(ValueError, match="complex"):
            drive(unbroken, 1)
        return
    resumed = make(twins(drive(unbroken, 10)))
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert resumed.param_groups[0]["lr"] == unbroken.param_groups[0]["lr"]
    assert_equal(drive(resumed, range(10, 15)), drive(unbroken, range(10, 15)))
    assert_equal(resumed.state_dict()["state"], unbroken.state_dict()["state"])


def test_a_schedule_goes_on_from_torchs_count_of_steps():
    theirs, rate = torch.optim.Adam(parameters()), tw.schedules.cosine(0.1, 20)
    ours = optim.Adam(drive(theirs, 10), lr=rate, max_grad_norm=3.0)
    ours.load_state_dict(theirs.state_dict())
    assert (ours.param_groups[0]["lr"], ours.param_groups[0]["max_grad_norm"]) == (rate(10), 3)


def test_loading_copies():
    first, second = optim.Adam(parameters()), optim.Adam(parameters())
    drive(first, 2)
    before = through_a_file(first.state_dict())
    second.load_state_dict(first.state_dict())
    drive(second, 2)
    assert_equal(first.state_dict()["state"], before["state"])


def test_named_parameters_are_matched_by_name():
    a, b = parameters((3,), (3,))
    first = optim.Adam([("a", a), ("b", b)])
    drive(first, 2)
    for named in ([("b", b), ("a", a)], [("module.a", a), ("module.b", b)]):
        second = optim.Adam(named)
        second.load_state_dict(first.state_dict())
        assert_equal([second.state[a], second.state[b]], [first.state[a], first.state[b]])
        assert second.param_groups[0]["param_names"] == [name for name, _ in named]
    with pytest.raises(ValueError, match="has a where this one has b"):
        optim.Adam([("b", b), ("c", a)]).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: optim.Adam(parameters((3, 5), (7,), ())),
            r"exp_avg\w* of parameter 0.* has shape",
        ),
        (lambda: optim.Adam(parameters((5, 3))), r"groups have \[1\] parameters"),
        (lambda: torch.optim.Adamax(parameters()), "has exp_inf and lacks exp_avg_sq"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_nothing_changes(other, message):
    optimizer, source = optim.Adam(parameters(), lr=0.1), other()
    drive(optimizer, 2)
    drive(source, 1)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(source.state_dict())
    assert_equal(drive(optimizer, range(2, 4)), drive(optim.Adam(parameters(), lr=0.1), 4))


def test_hooks_see_the_whole_state():
    optimizer, seen = optim.Adam(parameters()), []
    drive(optimizer, 1)
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [3, 3]


def test_another_jobs_checkpoint_leaves_the_parameters_alone(tmp_path):
    x = torch.zeros(2, requires_grad=True)
    optim.minimize(lambda: (x - 1).square().sum(), x, checkpoint=tmp_path / "run")
    x = torch.full((2,), 7.0, requires_grad=True)
    with pytest.raises(tw.CheckpointError, match="another job"):
        optim.minimize(lambda: (x - 2).square().sum(), x, checkpoint=tmp_path / "run")
    assert x.tolist() == [7, 7]
