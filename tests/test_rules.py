import dataclasses
import math

import numpy as np
import pytest

import thalweg as tw
from thalweg.ops import exp, log, maximum, sqrt, where

TORCH_RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "alpha": 0.9}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.9), "weight_decay": 0.1, "eps": 1e-3}),
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "weight_decay": 0.3}),
    ("Adamax", {}),
    ("Adamax", {"weight_decay": 0.1, "eps": 1e-2}),
    ("NAdam", {}),
    ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {}),
    ("RAdam", {"weight_decay": 0.1, "betas": (0.9, 0.5)}),
    ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    # torch keeps NAdam's product of momenta in its default dtype.
    torch.set_default_dtype(torch.float64)
    yield torch
    torch.set_default_dtype(torch.float32)


def path(method, gradients, start=0.0):
    gradients = np.asarray(gradients, float)
    x = np.full(gradients.shape[1:], start)
    optimizer = tw.Optimizer(x, method)
    return np.array([x.copy()] + [optimizer.step(g) and x.copy() for g in gradients])


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-12), ("c16", 1e-12), ("f4", 2e-5)])
@pytest.mark.parametrize(("name", "options"), TORCH_RULES, ids=str)
def test_agrees_with_torch_under_a_changing_rate(name, options, dtype, tolerance, torch):
    rng, rate = np.random.default_rng(1), tw.schedules.cosine(0.02, 80, end=1e-3)

    def draw():
        real, imaginary = rng.standard_normal((2, 37))
        return (real + 1j * imaginary if dtype == "c16" else real).astype(dtype)

    x = draw()
    tensor = torch.tensor(x)
    ours = tw.Optimizer(x, getattr(tw, name)(rate, **options))
    theirs = getattr(torch.optim, name)([tensor], **options)
    for step in range(100):
        pull = draw()
        ours.step(x + pull)
        theirs.param_groups[0]["lr"], tensor.grad = rate(step), tensor + torch.tensor(pull)
        theirs.step()
    np.testing.assert_allclose(x, tensor.numpy(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", sorted({name for name, _ in TORCH_RULES}))
def test_defaults_are_torchs(name, torch):
    theirs = getattr(torch.optim, name)([torch.zeros(1)]).defaults
    ours = dataclasses.asdict(getattr(tw, name)())
    assert {key: ours[key] for key in ours.keys() & theirs.keys()}.items() <= theirs.items()
    assert theirs.keys() - ours.keys() <= {
        "maximize",
        "foreach",
        "fused",
        "capturable",
        "differentiable",
    }


def test_lion_follows_its_paper():
    gradients, x, m = noise(50, 9), np.ones(9), 0
    for g in gradients:
        x = x - 0.01 * (np.sign(0.9 * m + 0.1 * g) + 0.5 * x)
        m = 0.99 * m + 0.01 * g
    np.testing.assert_allclose(path(tw.Lion(0.01, weight_decay=0.5), gradients, 1.0)[-1], x)


def test_centered_rmsprop_survives_a_steady_gradient():
    steady = np.tile(noise(64), (400, 1))
    assert np.isfinite(path(tw.RMSprop(alpha=0.9, centered=True), steady)).all()


class TestPropertiesOfAdam:
    def test_the_first_step_is_the_rate_whatever_the_gradient(self):
        g = np.array([1.0, 100.0, -1e-3])
        np.testing.assert_allclose(path(tw.Adam(), [g])[1], -1e-3 * g / (abs(g) + 1e-8), rtol=1e-13)

    def test_without_correction_the_first_step_is_too_long(self):
        step = path(tw.Adam(eps=0, bias_correction=False), [[5.0]])[1]
        assert step == pytest.approx(-1e-3 * 0.1 / math.sqrt(0.001))

    def test_rescaling_the_gradient_changes_no_step(self):
        g, adam = noise(100, 5), tw.Adam(eps=0)
        np.testing.assert_allclose(path(adam, 1e6 * g), path(adam, g), atol=1e-15)

    def test_steps_are_usually_below_the_rate(self):
        assert np.mean(abs(np.diff(path(tw.Adam(), noise(500, 20)), axis=0)) <= 1e-3) > 0.999

    def test_a_lone_spike_gives_the_longest_step(self):
        spike = np.zeros((20_000, 1))
        spike[-1] = 1
        assert -path(tw.Adam(), spike)[-1] == pytest.approx(1e-3 * 0.1 / math.sqrt(0.001), 1e-5)

    def test_steps_shrink_with_the_signal_to_noise_ratio(self):
        signals = np.array([10.0, 1.0, 0.1])
        speeds = -path(tw.Adam(), signals[:, None] + noise(2000, 3, 50))[-1].mean(axis=1) / 2000
        np.testing.assert_allclose(speeds, 1e-3 * signals / np.hypot(signals, 1), rtol=0.05)

    def test_adagrad_is_a_limit(self):
        g, adam = noise(100, 5), tw.Adam(tw.schedules.inverse_sqrt(0.1), (0, 1 - 1e-9), eps=0)
        np.testing.assert_allclose(path(adam, g), path(tw.Adagrad(0.1, eps=0), g), atol=1e-6)

    def test_adamax_never_steps_far_beyond_its_rate(self):
        spiky = noise(500, 20) ** 5
        assert abs(np.diff(path(tw.Adamax(), spiky), axis=0)).max() <= 2e-3 * 1.01

    @pytest.mark.parametrize(("amsgrad", "end"), [(False, 1.0), (True, -0.999)])
    def test_amsgrad_mends_the_counterexample(self, amsgrad, end):
        x, rate = np.ones(1), tw.schedules.inverse_sqrt(0.5)
        optimizer = tw.Optimizer(x, tw.Adam(rate, (0, 1 / 17), amsgrad=amsgrad))
        for t in range(1, 30_001):
            optimizer.step(np.array([4.0 if t % 3 == 1 else -1.0]))
            x.clip(-1, 1, out=x)
        assert x[0] == pytest.approx(end, abs=2e-3)


class Cautious(tw.Rule):
    lr: float = 0.1
    betas: tuple = (0.9, 0.99)
    power: int = 3
    masked: bool = True

    def initial_state(self):
        return {"m": 0.0, "v": 1.0, "fade": tw.Scalar(1.0)}

    def update(self, x, g, s, h):
        s.m = h.betas[0] * s.m + (1 - h.betas[0]) * g
        s.v = maximum(h.betas[1] * s.v, abs(g) ** h.power)
        s.fade = s.fade * exp(-1 / h.t**2)
        agrees = ((s.m * g > 0) & ~(x >= 9)) | (g == 0) if self.masked else 1
        return -h.lr * s.fade * agrees * where(x < 0, s.m, s.m / 2) / sqrt(log(1 + s.v**2))


class TestOwnRule:
    def test_its_kernel_equals_the_same_lines_run_by_numpy(self):
        rule = Cautious(betas=(tw.schedules.linear(0.5, 20, 0.9), 0.99))
        gradients, x = noise(30, 41), np.zeros(41)
        s = type("State", (), {"m": 0.0, "v": np.ones(41), "fade": 1.0})
        for t, g in enumerate(gradients, 1):
            values = {"lr": 0.1, "betas": (rule.betas[0](t - 1), 0.99), "power": 3, "t": t}
            x = x + rule.update(x, g, s, type("Hyper", (), values))
        np.testing.assert_allclose(path(rule, gradients)[-1], x, rtol=1e-12)

    def test_a_changed_global_gets_a_new_kernel(self):
        class Scaled(tw.Rule):
            lr: float = 1.0

            def update(self, x, g, s, h):
                return -h.lr * factor * g

        for factor in (2.0, 3.0):
            assert path(Scaled(), [[1.0]])[-1] == -factor

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            (lambda self, x, g, s, h: -h.lr * g if g > 0 else g, "cannot branch"),
            (lambda self, x, g, s, h: -h.lr * math.sqrt(g), "thalweg.ops"),
            (lambda self, x, g, s, h: -self.lr * g, "h.lr"),
            (lambda self, x, g, s, h: None, "must return the change"),
            (lambda self, x, g, s, h: h.lr * np.ones(3) * g, "plain numbers"),
            (lambda self, x, g, s, h: setattr(s, "typo", g) or h.lr * g, "s.typo"),
            (lambda self, x, g, s, h: setattr(s, "count", g) or h.lr * g, "count is a Scalar"),
        ],
    )
    def test_mistakes_are_named(self, body, message):
        class Mistaken(tw.Rule):
            lr: float = 1.0
            update = body

            def initial_state(self):
                return {"count": tw.Scalar(0)}

        with pytest.raises(TypeError, match=message):
            tw.Optimizer(np.zeros(3), Mistaken())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.Adam(-1), "Adam's lr .* not -1"),
        (lambda: tw.Adam(math.nan), "lr"),
        (lambda: tw.Adam("0.1"), "lr"),
        (lambda: tw.Adam(betas=(1.5, 0.9)), r"betas\[0\] .* not 1.5"),
        (lambda: tw.Adam(betas=0.9), "betas must be 2 numbers"),
        (lambda: tw.Adam(eps=-1), "eps"),
        (lambda: tw.Adam(lambda step: -1.0), "lr"),
        (lambda: tw.SGD(0.1, nesterov=True), "nesterov needs a momentum"),
        (lambda: tw.SGD(max_grad_norm=0), "max_grad_norm"),
        (lambda: tw.SGD(average=1), "average"),
        (lambda: tw.SGD(average="median"), "average"),
        (lambda: tw.SGD(nonfinite="ignore"), "nonfinite"),
        (lambda: tw.SGD(state_dtype=np.int16), "state_dtype"),
        (lambda: Cautious(lr=-1), "Cautious's lr"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_methods_are_immutable_values():
    adam = tw.Adam(np.float32(0.5), [0.5, 0.75])
    assert adam == tw.Adam(0.5, (0.5, 0.75)) != tw.AdamW(0.5, (0.5, 0.75))
    assert hash(adam) == hash(tw.Adam(0.5, (0.5, 0.75)))
    assert repr(adam) == "Adam(lr=0.5, betas=(0.5, 0.75))"
    with pytest.raises(AttributeError):
        adam.lr = 1
