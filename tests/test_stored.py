"""What the first release stored through torch and JAX still opens."""

import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from stored.front_ends import METHODS, in_jax, in_torch, step_torch, torch_optimizer

import thalweg as tw
from thalweg.backends.torch.flat import FlatParameters

STORED = Path(__file__).parent / "stored"
RUNS = [(place, name) for place in ("torch", "jax") for name in METHODS]


@pytest.mark.parametrize(("place", "name"), [*RUNS, ("device", "lbfgs"), ("device", "bfgs")])
def test_a_run_goes_on(place, name, tmp_path, monkeypatch):
    if place == "device":
        monkeypatch.setattr(FlatParameters, "is_at_hand", False)
    path = shutil.copy(STORED / f"checkpoint-1-{place}-{name}.safetensors", tmp_path)
    run, saved = in_jax if place == "jax" else in_torch, tw.read_checkpoint(path)
    resumed = run(name, max_steps=30 if name == "adam" else 200, checkpoint=path)
    assert resumed.history["step"].tolist() == list(range(resumed.nit + 1))
    assert resumed.history["fun"][10] == saved["fun"]
    if name == "adam":
        unbroken = run(name, max_steps=30)
        np.testing.assert_allclose(resumed.averaged, unbroken.averaged, rtol=1e-9)
        assert resumed.history.keys() == unbroken.history.keys()
    else:
        assert resumed.history["nfev"][11] <= saved["nfev"] + 2  # so the model has carried over
        assert resumed.success


def test_a_state_of_torch_goes_on():
    saved = torch.load(STORED / "torch-nadam-1.pt", weights_only=True)
    resumed, unbroken = torch_optimizer(), torch_optimizer()
    for param, value in zip(resumed.param_groups[0]["params"], saved["params"], strict=True):
        param.copy_(value)
    resumed.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(step_torch(resumed, 4), step_torch(unbroken, 9))
    torch.testing.assert_close(resumed.state_dict()["state"], unbroken.state_dict()["state"])


@pytest.mark.parametrize(
    "name",
    [
        "jax.curvature:Matrix",
        "jax.curvature:Ring",
        "jax.first_order:RuleState",
        "jax.quasi_newton:Anchor",
        "jax.quasi_newton:DirectionState",
        "jax.quasi_newton:SearchState",
        "jax.quasi_newton:TrialState",
        "optimizer.nonfinite:Skips",
        "optimizer.optimizer:Optimizer",
        "rules.adam:Adam",
        "schedules:cosine",
        "torch.lbfgs:LBFGS",
        "torch.optimizers:Adam",
        "torch.ranks:Borrowed",
        "torch.tuning:Schedules",
    ],
)
def test_the_classes_that_users_pickles_name_stay_where_they_are(name):
    assert isinstance(pkgutil.resolve_name(f"thalweg.{name}"), type)
