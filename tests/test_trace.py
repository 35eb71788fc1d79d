import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import thalweg as tw
from thalweg.record import history, trace, trace_writer

STORED = Path(__file__).parent / "stored"


def bowl(x):
    return (x - 1) @ (x - 1), 2 * (x - 1)


def fit(path, x0=(3.0, -2.0), **options):
    options = {"max_steps": 20, "callback": record} | options
    return tw.minimize(bowl, x0, tw.Adam(0.1), jac=True, trace=path, **options)


def record(run):
    if run.step % 3 == 0:
        run.record(**{'a "quoted" café': run.x[0]})


def assert_same(table, expected):
    assert list(table) == list(expected)
    for name, column in expected.items():
        rows = slice(-1 if name in ("time", "nfev") else None)  # a history ends after the last test
        np.testing.assert_allclose(table[name][rows], column[rows], 0, 1e-6 * (name == "time"))
        assert table[name].dtype == column.dtype


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def test_a_trace_is_the_history_and_pandas_reads_it(path):
    history = fit(path).history
    assert_same(tw.read_trace(path), history)
    frame = pd.read_json(path, lines=True, precise_float=True)
    assert_same({name: frame[name].to_numpy() for name in history}, history)
    assert (frame["thalweg_trace"][0], frame["thalweg_method"][0]) == (2, "Adam(lr=0.1)")


def test_every_line_is_strict_json(path):
    tw.minimize(bowl, [3.0], jac=True, trace=path, callback=lambda run: run.record(far=np.inf))
    rows = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    assert (rows[0]["lr"], rows[0]["far"]) == (None, None)


def test_it_keeps_the_steps_that_the_history_thins(path):
    tw.minimize(lambda x: (x[0], np.ones(1)), [0.0], "sgd", jac=True, max_steps=60_000, trace=path)
    np.testing.assert_array_equal(tw.read_trace(path)["step"], np.arange(60_001))


def test_every_front_end_writes_one(tmp_path):
    torch, jnp = map(pytest.importorskip, ("torch", "jax.numpy"))
    import thalweg.jax
    import thalweg.torch

    x = torch.ones(2, requires_grad=True)
    results = {
        "torch": thalweg.torch.minimize(lambda: x.cos().sum(), x, trace=tmp_path / "torch"),
        "jax": thalweg.jax.minimize(
            lambda x: (jnp.sum((x - 1) ** 2), {"first": x[0]}), jnp.zeros(2), "adam",
            has_aux=True, max_steps=40, trace=tmp_path / "jax",
        ),
    }  # fmt: skip
    for name, result in results.items():
        assert_same(tw.read_trace(tmp_path / name), result.history)


def test_format_1_stays_readable():
    table = tw.read_trace(STORED / "trace-1.jsonl")
    assert table["step"].tolist() == [0, 1, 2]
    assert table["fun"][0] == 13
    np.testing.assert_array_equal(table["distance"], [3, np.nan, 1.38])


def test_a_file_cut_anywhere_opens_with_its_whole_lines(path):
    fit(path, max_steps=4)
    content = path.read_bytes()
    for end in range(content.index(b"\n"), len(content)):
        path.write_bytes(content[:end])
        assert len(tw.read_trace(path)["step"]) == content[:end].count(b"}")


def test_an_error_leaves_every_step_before_it(path):
    with pytest.raises(ZeroDivisionError):
        fit(path, callback=lambda run: 1 / (7 - run.step))
    assert tw.read_trace(path)["step"].tolist() == list(range(7))


def test_a_killed_run_has_written_its_steps(path, python):
    python(f"""
        import os, time, thalweg as tw
        def slow(run):
            time.sleep(0.25)
            if run.step == 3:
                os._exit(0)
        tw.minimize(lambda x: x @ x, [1.0], "adam", callback=slow, trace={str(path)!r})
    """)
    assert tw.read_trace(path)["step"].tolist() == [0, 1, 2]


RESAVED = {
    "as written": lambda content: content,
    "CRLF": lambda content: content.replace(b"\n", b"\r\n"),
    "a byte-order mark": lambda content: b"\xef\xbb\xbf" + content,
    "no last newline": bytes.rstrip,
    "blank lines": lambda content: content + b"\n\n",
    "cut off": lambda content: content + b'{"step": 21, "fu',
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_run_that_starts_at_the_end_continues_it(path, resave):
    first = fit(path)
    path.write_bytes(resave(path.read_bytes()))
    assert_same(tw.read_trace(path), first.history)
    second, table = fit(path, first.x), tw.read_trace(path)
    assert table["step"].tolist() == list(range(41))
    assert table["fun"].tolist() == [*first.history["fun"], *second.history["fun"][1:]]
    assert table["nfev"][-1] == first.nfev + second.nfev
    assert (np.diff(table["time"]) >= 0).all()


@pytest.mark.parametrize("content", [None, b"my notes\n", b"\x89PNG\xff\x00"])
def test_nothing_else_is_overwritten(path, content):
    fit(path) if content is None else path.write_bytes(content)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="not a Thalweg trace" if content else "another run"):
        fit(path)
    assert path.read_bytes() == before


def test_bad_arguments_leave_no_file(path):
    with pytest.raises(ValueError, match="crossed"):
        fit(path, bounds=(1, 0))
    assert not path.exists()
    with pytest.raises(TypeError, match="path of a file"):
        fit(True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "not a Thalweg trace"),
        (lambda text: "step,fun\n0,1\n", "not a Thalweg trace"),
        (lambda text: '{"step": 0, "fun": 1}\n', "not a Thalweg trace"),
        (lambda text: "[" * 100_000, "not a Thalweg trace"),
        (lambda text: text.replace('trace": 2', 'trace": 3'), "format 3"),
        (lambda text: text.replace('{"step": 4,', "oops"), "line 5"),
        (lambda text: text.replace('"step": 4,', ""), "lacks its step"),
        (lambda text: text.replace('"step": 4,', '"step": 4, "note": "hi",'), "more than numbers"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(path, change, message):
    fit(path)
    path.write_text(change(path.read_text()))
    with pytest.raises(ValueError, match=message):
        tw.read_trace(path)


def test_the_limit_of_size(path, monkeypatch):
    fit(path)
    monkeypatch.setattr(trace, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="may have 100"):
        tw.read_trace(path)


def test_a_history_thins_rows_in_bulk_as_it_does_one_by_one(monkeypatch):
    monkeypatch.setattr(history, "MAX_ROWS", 8)
    singly, in_bulk, done = history.History(), history.History(), 0
    for count in np.random.default_rng(0).integers(1, 40, 30):
        steps, done = np.arange(done, done + count), done + count
        in_bulk.extend([steps] * 6)
        for step in steps.tolist():
            singly.add((step,) * 6)
        assert in_bulk.mark()[0][:4] == singly.mark()[0][:4]


@pytest.mark.parametrize("chunk", [1, 700])
@pytest.mark.parametrize("spike", [3, 10_001, 77_777])
def test_a_history_keeps_a_spike_and_its_neighbours_in_bounded_memory(spike, chunk):
    steps, losses = np.arange(100_000), np.random.default_rng(0).random(100_000)
    losses[spike], record = 9, history.History()
    for start in range(0, len(steps), chunk):
        if chunk == 1:
            record.add((start, losses[start], 1, 1, start, start))
        else:
            record.extend([c[start : start + chunk] for c in (steps, losses, *[steps] * 4)])
    assert record.mark()[0][-1] < 10_000
    resumed = history.History()
    resumed.restore(history.History.snapshot(record.mark()))
    kept = resumed.landmarks((100_000, 0, 0, 0, 0, 0), {})
    assert {spike - 1, spike, spike + 1} <= set(kept["step"])
    np.testing.assert_array_equal(kept["fun"], losses[kept["step"]])


def ending(path):
    loaded = trace.load(path)
    return loaded.reason, loaded.message


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("seconds_unwritten", [0, 60])
def test_the_ending_is_on_the_last_steps_line(path, steps, seconds_unwritten, monkeypatch):
    monkeypatch.setattr(trace_writer, "_SECONDS_UNWRITTEN", seconds_unwritten)
    result = fit(path, max_steps=steps)
    assert ending(path) == ("max_steps", result.message)
    assert len(path.read_text().splitlines()) == steps + 1
    assert_same(tw.read_trace(path), result.history)


def test_an_error_is_an_ending(path):
    with pytest.raises(ZeroDivisionError):
        fit(path, callback=lambda run: 1 / (7 - run.step))
    assert ending(path) == ("stopped", "ZeroDivisionError ended the run.")


def test_a_resumed_run_that_takes_no_step_replaces_the_ending(path, tmp_path):
    fit(path, checkpoint=tmp_path / "run")
    result = fit(path, checkpoint=tmp_path / "run", target=1e9)
    assert ending(path) == ("target", result.message)
    assert tw.read_trace(path)["step"].tolist() == list(range(21))


def test_stages_survive_a_checkpoint_and_a_later_run_is_a_change_too(path, tmp_path):
    stages = [tw.Stage(tw.Adam(0.1), 4), tw.Stage(tw.SGD(1), 0), tw.SGD(0.01)]
    files = {"trace": path, "checkpoint": tmp_path / "run"}
    for steps in (4, 6, 9):
        result = tw.minimize(bowl, [3.0, -2.0], stages, jac=True, max_steps=steps, **files)
    assert result.stage_starts == {2: 4}
    fit(path, result.x)
    assert trace.load(path).changes == {4: "stage 3", 9: "next run: Adam(lr=0.1)"}


def test_a_trace_of_format_1_goes_on_in_format_1(path):
    shutil.copy(STORED / "trace-1.jsonl", path)
    stages = [tw.Stage(tw.SGD(0.1), 2)] * 2
    tw.minimize(lambda w: (w[0] - 3) ** 2 + 4 * (w[1] + 1) ** 2, [1.62, -1.68], stages, trace=path)
    later = [json.loads(line) for line in path.read_text().splitlines()[3:]]
    assert [row["step"] for row in later] == [3, 4, 5, 6]
    assert {key for row in later for key in row} == {*history.COLUMNS, "thalweg_from"}


def test_format_2_stays_readable():
    loaded = trace.load(STORED / "trace-2.jsonl")
    assert (loaded.changes, loaded.reason) == ({2: "stage 2"}, "max_steps")
    distance = tw.read_trace(STORED / "trace-2.jsonl")["distance"]
    np.testing.assert_array_equal(distance, [3, np.nan, np.nan, 0.5])
    np.testing.assert_array_equal(loaded.columns["distance"], [3, np.nan, np.inf, 0.5])
