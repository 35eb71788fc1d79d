import dataclasses
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from resuming import Fault, assert_same

import thalweg as tw
import thalweg.jax as twx
from thalweg.backends.jax.descent import Chunked

START = {"w": np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3), "b": np.float32(0.5)}


def loss(params, noise=0.0):
    misfit = (jnp.sin(params["w"] * jnp.arange(1, 4) + params["b"] + noise) ** 2).sum()
    return misfit + (params["b"] - 1) ** 2, {"misfit": misfit}


def on_host(result):
    trees = {name: jax.device_get(getattr(result, name)) for name in ("x", "jac", "averaged")}
    return dataclasses.replace(result, **trees)


def steer(run):
    if run.step == 6:
        run.lr = tw.schedules.cosine(0.05, 30)


RUNS = {
    "batches": {
        "method": [
            tw.Stage(tw.NAdam(tw.schedules.cosine(0.1, 30), state_dtype="bfloat16"), 25),
            tw.LBFGS(),
        ],
        "batch": lambda key, step: 0.1 * jax.random.normal(key, (3,)),
        "key": jax.random.key(0),
    },
    "callback": {"method": tw.Adam(0.01, average=0.9), "callback": steer, "bounds": (-0.8, 0.9)},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_the_unbroken_one(name, tmp_path):
    def run(steps=40, **more):
        return twx.minimize(loss, START, has_aux=True, max_steps=steps, **RUNS[name], **more)

    for steps in (11, 28, 40, 40):
        resumed = run(steps, checkpoint=tmp_path / "run")
    assert_same(on_host(resumed), on_host(run()))


def test_a_signal_waits_for_the_end_of_a_chunk(tmp_path, monkeypatch):
    def pass_over(self, records, real=Chunked._pass_over):
        before = self._trend.steps
        real(self, records)
        if before < 20 <= self._trend.steps + 1:
            signal.raise_signal(signal.SIGALRM)

    def alarmed(*_):
        raise Fault

    given = {"method": "adam", "has_aux": True, "max_steps": 100}
    unbroken, before = twx.minimize(loss, START, **given), signal.signal(signal.SIGALRM, alarmed)
    monkeypatch.setattr(Chunked, "_pass_over", pass_over)
    with pytest.raises(Fault) as raised:
        twx.minimize(loss, START, **given, checkpoint=tmp_path / "run")
    signal.signal(signal.SIGALRM, before)
    so_far = tw.result_so_far(raised.value)
    assert so_far.fun == pytest.approx(float(loss(so_far.x)[0]), rel=1e-6)
    assert 20 <= so_far.nit == tw.read_checkpoint(tmp_path / "run")["step"] <= 32
    resumed = twx.minimize(loss, START, **given, checkpoint=tmp_path / "run")
    assert_same(on_host(resumed), on_host(unbroken))
    with pytest.raises(tw.CheckpointError, match="another shape"):
        twx.minimize(loss, START | {"w": START["w"].T}, **given, checkpoint=tmp_path / "run")
