"""Each operation means the same on every back end. test_pages.py has JavaScript's turn."""

import numpy as np
import pytest
from operations import FIRST, RULE, SECOND, disagreements

import thalweg as tw
from thalweg import ops

pytestmark = pytest.mark.filterwarnings("ignore:(divide by zero|invalid value|overflow) enc")
dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


@dtypes
def test_machine_code_or_numpy(dtype):
    optimizer = tw.Optimizer(np.zeros(len(FIRST), dtype), RULE)
    for g in (FIRST, SECOND):
        optimizer.step(g.astype(dtype))
    assert disagreements(*optimizer.state_dict()["state"].values()) == {}


@dtypes
@pytest.mark.parametrize("option", ["foreach", "differentiable", "fused"])
def test_torch_and_triton(option, dtype, monkeypatch):
    torch = pytest.importorskip("torch")
    import thalweg.torch

    if option == "fused":
        pytest.importorskip("triton")
        monkeypatch.setattr("thalweg.backends.torch.tensors.is_on_gpu", lambda _: True)
    p = torch.zeros(len(FIRST), dtype=getattr(torch, dtype))
    optimizer = thalweg.torch.RuleOptimizer([p], RULE, **{"fused": False, option: True})
    for g in (FIRST, SECOND):
        p.grad = p.new_tensor(g)
        optimizer.step()
    assert disagreements(optimizer.state[p]) == {}


def test_jax():
    jax = pytest.importorskip("jax")
    import thalweg.jax

    made, x = thalweg.jax.wrap(RULE), jax.numpy.zeros(len(FIRST))
    state = made.init(x)
    for g in (FIRST, SECOND):
        _, state = jax.jit(made.update)(g.astype("f4"), state, x)
    assert disagreements(state.moments) == {}


@pytest.mark.parametrize("name", ["maximum", "minimum", "sign"])
def test_plain_numbers(name):
    operands = (FIRST, SECOND)[: getattr(np, name).nin]
    got = list(map(getattr(ops, name), *(column.tolist() for column in operands)))
    np.testing.assert_array_equal(got, getattr(np, name)(*operands))
