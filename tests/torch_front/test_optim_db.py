"""torch's own catalogue of configurations and errors."""

import copy
import inspect
import re
import warnings

import pytest
import torch
from helpers import assert_close, parameters, twins

import thalweg.torch as optim

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_optimizers as catalogue

INFOS = [info for info in catalogue.optim_db if info.name in vars(optim)]

ACCEPTED = {
    # Limits of torch's implementation, which the kernels do not have.
    "lr as a Tensor is not supported for capturable=False and foreach=True",
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True",
    "betas must be either both floats or both Tensors",
    "SparseAdam does not support complex parameters",
    "Muon only supports 2D parameters",
}
REWORDED = {
    "Invalid (learning rate|step size values): .*nan.*": "not nan",
    "SparseAdam requires dense parameter tensors": "must be dense",
    "epsilon1 should be.*": "eps.0. must be",
    "Clipping threshold d should be.*": "d must be",
    "beta2_decay should be.*": "beta2_decay must be",
    "Adjust learning rate function.*": "adjust_lr_fn must be",
    "Invalid eta values.*": "etas must be",
    "Invalid step size values.*": "step_sizes.* must be",
}


def ours(info):
    return getattr(optim, info.optim_cls.__name__)


def configurations():
    for info in INFOS:
        inputs = catalogue._get_optim_inputs_including_global_cliquey_kwargs("cpu", None, info)
        inputs += [i for i in info.optim_inputs_func("cuda") if i.kwargs.get("capturable")]
        inputs += [
            catalogue.OptimizerInput(None, i.kwargs | {"foreach": True, "fused": False}, i.desc)
            for i in info.optim_inputs_func("cpu")
            if "foreach" in info.supported_impls
        ]
        for given in inputs:
            yield pytest.param(info, given.kwargs, id=f"{info.name}: {given.desc}")


def errors():
    for info in INFOS:
        for case in info.optim_error_inputs_func("cpu", torch.float32):
            yield pytest.param(info, case, id=f"{info.name}: {case.optimizer_error_input.desc}")


def test_every_class_of_torchs_has_a_twin():
    assert len(INFOS) == len(catalogue.optim_db)
    assert not hasattr(optim, "Adamant")


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_signatures_are_torchs(info):
    theirs, own = (inspect.signature(c).parameters for c in (info.optim_cls, ours(info)))
    positional = [n for n, p in theirs.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(own)[: len(positional)] == positional
    defaults = ours(info)(parameters((2, 2))).defaults
    differing = {n for n, p in list(theirs.items())[1:] if defaults[n] != p.default}
    deliberate = {"tolerance_grad", "tolerance_change"}
    assert differing == (deliberate if info.name == "LBFGS" else set())


@pytest.mark.usefixtures("double")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("info", "kwargs"), list(configurations()))
def test_configuration(info, kwargs, dtype):
    if info.name == "LBFGS":  # whose path is its own, so only the answer can be compared
        (x,) = parameters((4,), dtype=dtype)
        optimizer = optim.LBFGS([x], **kwargs)

        def closure():
            optimizer.zero_grad()
            loss = ((x - 2).abs() ** 2 * torch.arange(1, 5)).sum()
            loss = -loss if kwargs.get("maximize") else loss
            loss.backward()
            return loss

        before, rate = x.detach().clone(), float(kwargs.get("lr", 1))
        optimizer.step(closure)
        if rate < 1:
            assert 0 < 1 - (x - 2).norm() / (before - 2).norm() < 30 * rate
        else:
            assert_close(x.detach(), torch.full_like(x, 2), 1e-5)
        return
    dtype = dtype if info.supports_complex else torch.float64
    plain = {k: v for k, v in kwargs.items() if k not in ("foreach", "fused", "capturable")}
    plain = copy.deepcopy(plain | {"differentiable": False} if "differentiable" in plain else plain)
    a = parameters((5, 3), (7, 2) if info.name == "Muon" else (7,), dtype=dtype)
    b = twins(a)
    if kwargs.get("differentiable"):
        a = [p.clone() for p in a]
        for p in a:
            p.retain_grad()
    pair = ours(info)(a, **copy.deepcopy(kwargs)), info.optim_cls(b, **plain)
    generator = torch.Generator().manual_seed(1)
    for _ in range(8):
        for p, q in zip(a, b, strict=True):
            grad = torch.randn(p.shape, generator=generator, dtype=dtype)
            if info.only_supports_sparse_grads:
                grad = grad.relu().to_sparse()
            p.grad, q.grad = grad, grad.clone()
        for optimizer in pair:
            optimizer.step()
    # torch computes with a float32 tensor's precision when a setting is one.
    has_tensors = "tensor(" in repr(kwargs)
    tolerance = 1e-3 if info.name == "Muon" else 1e-5 if has_tensors else 1e-12  # it has bfloat16
    assert_close(a, b, tolerance)
    for p, q in zip(a, b, strict=True):
        for key, value in pair[1].state[q].items():
            expected = torch.as_tensor(value, dtype=pair[0].state[p][key].dtype)
            assert_close(pair[0].state[p][key], expected, tolerance)


@pytest.mark.parametrize(("info", "case"), list(errors()))
def test_error(info, case):
    given = case.optimizer_error_input
    params = given.params if given.params is not None else parameters()
    if case.error_regex in ACCEPTED:
        assert isinstance(ours(info)(params, **given.kwargs), torch.optim.Optimizer)
        return
    # Our messages name the setting and give its range, in our own words.
    pattern = case.error_regex
    if setting := re.match(r"Invalid (\w+) (?:value|parameter at index (\d)): (.*)", pattern):
        name = rf"betas\[{setting[2]}\]" if setting[2] else setting[1]
        pattern = f"{name} must be .* not {setting[3]}"
    for theirs, own in REWORDED.items():
        pattern = re.sub(theirs, own, pattern)
    if "does not support complex" in pattern:
        with pytest.raises(ValueError, match="is for real parameters"):
            ours(info)(params, **given.kwargs).step()
        return
    with pytest.raises(case.error_type, match=pattern):
        ours(info)(params, **given.kwargs)
