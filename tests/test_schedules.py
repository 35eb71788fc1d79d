import pickle

import jax
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import thalweg as tw
from thalweg import schedules as s

WITH_A_PEER = [
    (s.step_decay(0.5, every=7, factor=0.3), lambda o: lr_scheduler.StepLR(o, 7, 0.3)),
    (s.exponential(0.5, 1, 0.9), lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
    (s.cosine(0.5, 99, 0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 99, 0.1)),
    (s.linear(0.5, 40, 0.05), lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 40)),
    (s.polynomial(0.5, 60, power=3), lambda o: lr_scheduler.PolynomialLR(o, 60, 3)),
    (s.piecewise([0.5, 0.05, 0.005], [3, 50]), lambda o: lr_scheduler.MultiStepLR(o, [3, 50])),
    (s.cosine_restarts(0.5, 9), lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 9)),
    (
        s.cosine_restarts(0.5, 1, growth=3, end=0.1),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 1, 3, 0.1),
    ),
    (s.one_cycle(0.5, 99, rise=29 / 99), lambda o: lr_scheduler.OneCycleLR(o, 0.5, 100)),
]
WITH_KNOWN_VALUES = [
    (s.constant(3), {0: 3, 99: 3}),
    (s.exponential(1, 10, 0.25, end=0.1), {5: 0.5, 10: 0.25, 99: 0.1}),
    (s.inverse_sqrt(6), {0: 6, 3: 3, 8: 2}),
    (s.inverse_sqrt(6, timescale=10), {30: 3}),
    (s.cosine(1, 10), {5: 0.5, 10: 0, 15: 0, 20: 0}),
    (s.cosine(1, 0, end=0.2), {0: 0.2}),
    (s.cosine_restarts(1, 10, factor=0.5), {10: 0.5, 25: 0.125}),
    (s.one_cycle(1, 10, rise=0), {0: 1, 99: 4e-6}),
    (s.warmup(2, 4), {0: 0, 1: 0.5, 4: 2, 9: 2}),
    (s.warmup(s.cosine(1, 15), 5, start=0.5), {0: 0.5, 5: 1, 10: 0.75, 50: 0}),
    (s.warmup(s.cosine(1, 10), 0), {0: 1, 5: 0.5}),
    (s.join([1, s.linear(4, 4), 7, s.linear(9, 1)], [2, 5, 5]), {1: 1, 2: 4, 4: 2, 5: 9, 6: 0}),
]


@pytest.mark.parametrize(
    ("schedule", "make_peer"), WITH_A_PEER, ids=[str(c[0]) for c in WITH_A_PEER]
)
def test_agrees_with_torch(schedule, make_peer):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    peer = make_peer(optimizer)
    for step in range(100):
        assert schedule(step) == pytest.approx(peer.get_last_lr()[0], abs=1e-13), step
        optimizer.step()
        peer.step()


@pytest.mark.parametrize(("schedule", "values"), WITH_KNOWN_VALUES, ids=str)
def test_known_values(schedule, values):
    assert {step: schedule(step) for step in values} == pytest.approx(values)


@pytest.mark.parametrize("schedule", [case[0] for case in WITH_A_PEER + WITH_KNOWN_VALUES], ids=str)
def test_takes_arrays_is_traced_by_jax_and_pickles(schedule):
    steps = np.arange(100)
    expected = [schedule(int(step)) for step in steps]
    np.testing.assert_allclose(schedule(steps), expected, atol=1e-14)
    np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(steps), expected, atol=1e-6)
    assert pickle.loads(pickle.dumps(schedule)) == schedule


def test_a_joined_schedule_is_only_asked_for_its_own_steps():
    schedule = s.join([[5.0, 6.0].__getitem__, lambda step: 1 / (1 + step)], [2])
    assert [schedule(step) for step in range(4)] == [5, 6, 1, 0.5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.step_decay(1, every=0, factor=0.5), "step_decay's every"),
        (lambda: s.cosine(1, 2.5), "cosine's steps"),
        (lambda: s.piecewise([1, 2], [1, 2]), "2 boundaries need 3 values"),
        (lambda: s.join([1, 2, 3], [5, 2]), "rising order"),
        (lambda: s.one_cycle(1, 10, rise=2), "rise"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_schedule_that_leaves_its_range_is_caught_before_the_step():
    x = np.zeros(1)
    optimizer = tw.Optimizer(x, tw.SGD(lambda step: 1.0 - 2 * step))
    optimizer.step(np.ones(1))
    with pytest.raises(ValueError, match="lr at step 1"):
        optimizer.step(np.ones(1))
    assert x == -1
