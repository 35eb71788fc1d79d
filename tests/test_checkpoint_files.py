"""The file itself: what it holds, what is refused, and that old ones still open."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from problems import bowl, rosenbrock, value_only
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from stored.runs import RUNS, fit, optimizer, stepped

import thalweg as tw
from thalweg.storage import file

STORED = Path(__file__).parent / "stored"
RUN = {"fun": bowl, "x0": [0.0, 0.0], "method": tw.Adam(0.1), "jac": True, "max_steps": 5}

arrays = hnp.arrays(
    hnp.boolean_dtypes()
    | hnp.integer_dtypes()
    | hnp.unsigned_integer_dtypes()
    | hnp.floating_dtypes()
    | hnp.complex_number_dtypes(),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
keys = st.sampled_from(["", "a", "a/a", "a/0", "$array", "$float", "__metadata__", "é\0", 1, None])
values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), arrays)
    | arrays.map(np.transpose)
    | arrays.filter(np.size).map(lambda array: array.flat[0]),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def spelled(value):
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return [(key, spelled(item)) for key, item in value.items()]
    return type(value), list(map(spelled, value)) if type(value) in (list, tuple) else repr(value)


@given(values)
def test_values_come_back_with_their_types_and_bits(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "values.safetensors"
    file.write(path, {"user": value})
    assert spelled(tw.read_checkpoint(path)["user"]) == spelled(value)


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_generators_go_on_where_they_were(kind, path):
    rng = np.random.Generator(getattr(np.random, kind)(3))
    rng.integers(9, size=3, dtype=np.uint32)
    file.write(path, {"rng": rng})
    assert np.array_equal(tw.read_checkpoint(path)["rng"].normal(size=9), rng.normal(size=9))


def test_schedules_come_back_equal(path):
    s = tw.schedules
    rate = s.warmup(s.join([0.1, s.step_decay(1, 5, 0.5), s.piecewise([1, 2], [3])], [2, 9]), 4)
    file.write(path, {"rate": rate})
    assert tw.read_checkpoint(path)["rate"] == rate


def test_other_programs_can_read_it(path):
    result = tw.minimize(**RUN, callback=lambda run: run.record(far=math.inf), checkpoint=path)
    assert np.array_equal(load_file(path)["x"], result.x)
    with safe_open(path, "numpy") as opened:
        state = json.loads(opened.metadata()["state"], parse_constant=pytest.fail)
    assert (state["step"], state["fun"]) == (5, result.fun)


def refused(path, match, **changes):
    content = path.read_bytes()
    with pytest.raises(tw.CheckpointError, match=match) as raised:
        tw.minimize(**RUN | changes, checkpoint=path)
    assert str(path) in str(raised.value)
    assert path.read_bytes() == content


def test_any_changed_byte_or_cut_is_refused(path):
    tw.minimize(**RUN, checkpoint=path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in range(len(whole)):
        flipped = whole[place] ^ 1 << rng.integers(8)
        for content in (whole[:place], whole[:place] + bytes([flipped]) + whole[place + 1 :]):
            path.write_bytes(content)
            refused(path, "damaged|not a Thalweg checkpoint|upgrade it")


def test_other_files_are_refused(path):
    save_file({"x": np.zeros(2)}, path)
    refused(path, "not a Thalweg checkpoint")
    save_file({"x": np.zeros(2)}, path, {"thalweg_checkpoint": "3"})
    refused(path, "format 3, and this Thalweg reads formats up to 2; upgrade")
    path.write_text("my notes\n")
    refused(path, "is no checkpoint")
    path.unlink()
    tw.Optimizer(np.zeros(2), tw.Adam(0.1)).save(path)
    refused(path, "another function: Optimizer.save")


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"method": "lbfgs"}, r"another method: Adam\(lr=0.1\), where this is LBFGS\(\)"),
        ({"method": tw.Adam(0.2)}, r"Adam\(lr=0.2\)"),
        ({"method": [tw.Stage(tw.Adam(0.1), 3)]}, "for 3 steps"),
        ({"x0": [0, 0, 0]}, r"another shape: float64 \(2,\), where this is float64 \(3,\)"),
        ({"x0": np.zeros(2, np.float32)}, "float32"),
        ({"bounds": (0, 1)}, r"another box: \(-inf, inf\), where this is \(0.0, 1.0\)"),
        ({"bounds": [(0, 1), (0, 2)]}, "another box"),
        ({"fun": value_only(bowl), "jac": None}, "another gradient"),
    ],
)
def test_another_run_is_refused(changes, match, path):
    tw.minimize(**RUN, checkpoint=path)
    refused(path, match, **changes)


def test_bad_paths_fail_before_any_work(tmp_path):
    run = RUN | {"fun": pytest.fail}
    with pytest.raises(FileNotFoundError, match="no folder"):
        tw.minimize(**run, checkpoint=tmp_path / "absent" / "run")
    with pytest.raises(PermissionError if os.name == "nt" else IsADirectoryError):
        tw.minimize(**run, checkpoint=tmp_path)
    with pytest.raises(TypeError, match="checkpoint must be the path"):
        tw.minimize(**run, checkpoint=True)
    with pytest.raises(ValueError, match="seconds"):
        tw.Checkpoint("run", seconds=-1)


def test_a_link_is_followed_and_odd_names_work(tmp_path):
    link = real = tmp_path / "r [1] é.ckpt"
    if os.name == "posix":  # on Windows, links need a privilege
        (link := tmp_path / "link").symlink_to(real)
    for steps in (2, 4):
        tw.minimize(**RUN | {"max_steps": steps}, checkpoint=str(link))
    assert tw.read_checkpoint(real)["step"] == 4
    assert set(tmp_path.iterdir()) == {link, real}


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda run: run.user.update(seen={1}), "cannot hold user/seen"),
        (lambda run: setattr(run, "lr", lambda k: 0.1), "cannot hold the rate"),
    ],
)
def test_what_cannot_be_saved_is_named_at_once_and_nothing_is_lost(change, match, path):
    with pytest.raises(TypeError, match=match):
        tw.minimize(**RUN, callback=lambda run: run.step == 3 and change(run), checkpoint=path)
    assert tw.read_checkpoint(path)["step"] == 3


def test_too_much_json_is_refused(path, monkeypatch):
    monkeypatch.setattr(file, "MAX_JSON_BYTES", 1000)
    with pytest.raises(ValueError, match="keep long lists as arrays"):
        file.write(path, {"user": list(range(1000))})


def test_an_optimizer_resumes_with_its_parameters_and_the_users_values(path):
    unbroken, first, second = optimizer(), optimizer(), optimizer()
    stepped(unbroken, np.random.default_rng(0), 9)
    stepped(first, rng := np.random.default_rng(0), 5)
    first.save(path, rng=rng, epoch=2)
    own, user = second.params["rows"], second.load(path)
    stepped(second, user["rng"], 4)
    assert user["epoch"] == 2
    assert second.params["rows"] is own
    for part in (lambda opt: opt.params, lambda opt: opt.averaged, tw.Optimizer.state_dict):
        np.testing.assert_equal(part(second), part(unbroken))


def test_an_optimizer_refuses_a_misfit_and_stays_as_it_was(path):
    tw.Optimizer({"a": np.ones(2), "b": np.ones(3)}, "adam").save(path)
    for params, method, match in (
        ({"a": np.zeros(2), "b": np.zeros(3)}, "lion", "another method"),
        ({"a": np.zeros(2), "b": np.zeros(4)}, "adam", r"params\['b'\] float64 \(4,\)"),
    ):
        with pytest.raises(tw.CheckpointError, match=match):
            tw.Optimizer(params, method).load(path)
        assert not params["a"].any()
    reordered = {"b": np.zeros(3), "a": np.zeros(2)}
    tw.Optimizer(reordered, "adam").load(path)
    assert reordered["a"].all()
    with pytest.raises(FileNotFoundError):
        tw.Optimizer(reordered, "adam").load(path.with_name("absent"))


def test_stages_of_format_1_keep_their_history_and_converge(path):
    shutil.copy(STORED / "checkpoint-1-stages.safetensors", path)
    saved, seen = tw.read_checkpoint(path), []
    resumed = tw.minimize(
        **RUNS["stages"], callback=lambda run: seen.append(run.x), checkpoint=path
    )
    np.testing.assert_equal(seen[0], saved["x"])
    assert resumed.history["step"].tolist() == list(range(resumed.nit + 1))
    assert resumed.history["fun"][10] == saved["fun"]
    assert resumed.success
    np.testing.assert_allclose(resumed.x, 1, rtol=1e-6)


@pytest.mark.parametrize("name", ["adam", "lbfgsb"])
def test_runs_of_format_1_resume(name, path):
    shutil.copy(STORED / f"checkpoint-1-{name}.safetensors", path)
    given, steps = {"fun": rosenbrock, "jac": True, "max_steps": 14} | RUNS[name], []
    resumed = tw.minimize(
        **given | {"callback": [lambda run: steps.append(run.step), *given.get("callback", ())]},
        checkpoint=path,
    )
    unbroken = tw.minimize(**given)
    assert steps == list(range(10, 15))
    np.testing.assert_allclose(resumed.x, unbroken.x, rtol=1e-4)
    np.testing.assert_allclose(resumed.history["fun"], unbroken.history["fun"], rtol=1e-3)


def test_the_default_method_of_format_1_goes_on_with_what_it_had_learned(path):
    shutil.copy(STORED / "checkpoint-1-default.safetensors", path)
    saved = tw.read_checkpoint(path)
    resumed = tw.minimize(rosenbrock, **RUNS["default"], jac=True, checkpoint=path)
    assert resumed.history["fun"][10] == saved["fun"] > resumed.history["fun"][11]
    assert resumed.history["nfev"][11] <= saved["nfev"] + 2
    assert resumed.success
    np.testing.assert_allclose(resumed.x, 1, rtol=1e-6)


@pytest.mark.parametrize("name", ["default", "lbfgsb", "stages", "fit"])
def test_runs_of_format_2_resume(name, path):
    def run(**options):
        if name == "fit":
            return fit(**options)
        return tw.minimize(**{"fun": rosenbrock, "jac": True} | RUNS[name], **options)

    saved = tw.read_checkpoint(shutil.copy(STORED / f"checkpoint-2-{name}.safetensors", path))
    resumed = run(checkpoint=path)
    assert saved["fun"] in resumed.history["fun"]
    assert resumed.success
    np.testing.assert_allclose(resumed.x, run().x, rtol=1e-6)


def test_stored_codes_of_8_bits_keep_their_meaning():
    slopes = np.linspace(-1, 2, 150, dtype=np.float32).reshape(3, 50)
    loaded = tw.Optimizer(x := np.zeros_like(slopes), tw.Adam(0.01, state_dtype="int8"))
    loaded.load(STORED / "checkpoint-2-int8.safetensors")
    loaded.step(slopes)
    np.testing.assert_allclose(x, 1 - 0.06 * np.sign(slopes), atol=0.01)


def test_an_optimizer_of_format_1_loads():
    loaded, unbroken = optimizer(), optimizer()
    stepped(loaded, loaded.load(STORED / "checkpoint-1-optimizer.safetensors")["rng"], 4)
    stepped(unbroken, np.random.default_rng(0), 9)
    for name, array in unbroken.averaged.items():
        np.testing.assert_allclose(loaded.averaged[name], array, rtol=1e-6)
