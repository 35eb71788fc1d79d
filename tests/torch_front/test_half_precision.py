import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, drive, parameters

import thalweg as tw
import thalweg.torch as optim

HALVES = [torch.bfloat16, torch.float16]


def test_float16_adam_with_tiny_and_zero_gradients(path):
    w = torch.ones(3, dtype=torch.float16)
    w.grad = torch.tensor([0, 1e-4, 1], dtype=torch.float16)
    optimizer = optim.Adam([w], **path)
    optimizer.step()
    assert w[0] == 1
    assert_close(w.float(), torch.tensor([1, 0.999, 0.999]), 2.5e-4)
    assert optimizer.state[w]["exp_avg_sq"].dtype == torch.float32


def test_small_updates_add_up_in_bfloat16(path):
    w = torch.ones(2000, dtype=torch.bfloat16)
    w.grad = torch.ones_like(w)
    optimizer = optim.Adam([w], **path)
    for _ in range(500):
        optimizer.step()
    # Each step is a coin that comes up 0.256 of the time, and moves w by 1/256.
    assert w.float().mean() == pytest.approx(0.5, abs=0.004)
    assert w.float().std() == pytest.approx((500 * 0.256 * 0.744) ** 0.5 / 256, rel=0.15)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0, 2.0**-14, -(2.0**-20), 1024.0])
@pytest.mark.parametrize("share", [0.03, 0.5, -0.8])
def test_rounding_goes_to_a_neighbour_without_bias(dtype, start, share, path):
    w = torch.full((40_000,), start, dtype=dtype)
    if start == 0 and dtype == torch.bfloat16:
        w += 1e-30  # its subnormal numbers are flushed, as float32's are
    first = w[0].item()
    neighbour = torch.nextafter(w[0], torch.tensor(share * 1e9, dtype=dtype)).item()
    w.grad = torch.full_like(w, -1 if share > 0 else 1)
    optim.SGD([w], lr=abs(share * (neighbour - first)), **path).step()
    assert set(w.unique().tolist()) == {first, neighbour}
    assert (w == neighbour).double().mean() == pytest.approx(abs(share), abs=0.01)


@pytest.mark.parametrize("dtype", HALVES)
def test_values_that_need_no_rounding_stay(dtype, path):
    w = torch.arange(-(2**15), 2**15).short().view(dtype)
    w = w[(w.float().abs() > 1e-37) | w.isnan()]
    before = w.clone()
    w.grad = torch.zeros_like(w)
    optim.SGD([w], **path).step()
    torch.testing.assert_close(w, before, rtol=0, atol=0, equal_nan=True)


def test_bfloat16_state_does_not_stick(path):
    w = torch.zeros(500)
    w.grad = torch.ones_like(w)
    optimizer = optim.Adam([w], state_dtype=torch.bfloat16, **path)
    for _ in range(1500):
        optimizer.step()
    v = optimizer.state[w]["exp_avg_sq"]
    assert v.dtype == torch.bfloat16
    assert v.float().mean() == pytest.approx(1 - 0.999**1500, rel=0.01)
    assert w.mean() == pytest.approx(-1.5, rel=0.01)


def test_bfloat16_state_is_the_same_in_numpy():
    (p,) = parameters((100,), dtype=torch.float32)
    x, rule = p.detach().numpy().copy(), tw.Adagrad(0.1, 0, 0, 0.5, state_dtype="bfloat16")
    ours, reference = optim.RuleOptimizer([p], rule), tw.Optimizer(x, rule)
    for step in range(5):
        drive(ours, [step])
        reference.step(p.grad.numpy())
    np.testing.assert_array_equal(x, p.detach())
    with pytest.raises(ValueError, match="complex"):
        tw.Optimizer(np.zeros(2, complex), rule)


def test_replicas_agree_however_their_parameters_are_grouped(path):
    a, b = (parameters((50,), (60,), dtype=torch.bfloat16) for _ in range(2))
    drive(optim.Adam(a, **path), 5)
    drive(optim.Adam([{"params": b[1]}, {"params": b[0]}], **path), 5, b)
    assert_equal(a, b)


def test_gradients_may_be_wider_than_their_parameters(path):
    w = torch.ones(4, dtype=torch.float16, requires_grad=True)
    w.grad_dtype = torch.float32
    optimizer = optim.Adam([w], **path)
    w.grad = torch.full((4,), 1e6)
    optimizer.step()
    assert_close(optimizer.state[w]["exp_avg"], w.grad / 10, 1e-6)
