"""Each experiment for a few steps on generated data, and the parts that they share."""

import functools
import gzip
import hashlib
import http.server
import importlib
import io
import json
import lzma
import math
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit

from experiments import NAMES, data, deterministic, regret
from experiments.runner import Lab
from experiments.sfo import SFO

RNG = np.random.default_rng(0)
LABELS = (np.arange(200) % 10).astype(np.uint8)
DIGITS = RNG.integers(256, size=(10, 28, 28), dtype=np.uint8)[LABELS]
PICTURES = np.tile(RNG.integers(256, size=(10, 1, 1, 3), dtype=np.uint8), (2, 32, 32, 1))
REVIEWS = [
    {"split": split, "label": i % 2, "text": f"{('awful', 'lovely')[i % 2]} film<br />number{i}"}
    for split in ("train", "test")
    for i in range(20)
]


def archive(path, files):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Small data in the formats of their public homes."""
    folder = tmp_path_factory.mktemp("published")
    for name, array in zip(data.SOURCES, (DIGITS, LABELS) * 2, strict=False):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
        (folder / name).write_bytes(gzip.compress(header + array.tobytes()))
    reviews = {
        f"aclImdb/{r['split']}/{('neg', 'pos')[r['label']]}/{i}_1.txt": r["text"].encode()
        for i, r in enumerate(REVIEWS)
    }
    archive(folder / "aclImdb_v1.tar.gz", reviews | {"aclImdb/train/unsup/0_0.txt": b"no label"})
    planes = PICTURES.transpose(0, 3, 1, 2).reshape(20, -1)
    records = np.column_stack([LABELS[:20], planes]).tobytes()
    names = "cifar/data_batch_1.bin", "cifar/test_batch.bin"
    archive(folder / "cifar-10-binary.tar.gz", dict.fromkeys(names, records))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_then_resumes_with_no_more_work(name, published, tmp_path, capsys):
    main, printed, times = importlib.import_module(f"experiments.{name}").main, [], []
    for _ in range(2):
        main(Lab(name, "tiny", published, tmp_path))
        printed.append(capsys.readouterr().out)
        times.append({run: run.stat().st_mtime_ns for run in (tmp_path / "runs").iterdir()})
    assert (printed[0], times[0]) == (printed[1], times[1])
    assert "| --- |" in printed[0]
    assert "nan" not in printed[0]
    with Image.open(tmp_path / f"{name}.png") as figure:
        assert figure.width > 500


def test_packed_data_is_read_as_the_published_is(published, tmp_path):
    np.savez(tmp_path / "mnist.npz", x_train=DIGITS, x_test=DIGITS, y_train=LABELS, y_test=LABELS)
    lines = "\n".join(map(json.dumps, reversed(REVIEWS)))
    (tmp_path / "imdb.jsonl.xz").write_bytes(lzma.compress(lines.encode()))
    stream, offsets = io.BytesIO(), [0]
    for picture in PICTURES:
        Image.fromarray(picture).save(jpeg := io.BytesIO(), "JPEG", quality=95)
        offsets.append(offsets[-1] + stream.write(jpeg.getvalue()))
    parts = {
        "jpeg": np.frombuffer(stream.getvalue(), np.uint8),
        "offsets": offsets,
        "y": LABELS[:20],
    }
    np.savez(
        tmp_path / "cifar10_jpeg.npz",
        **{f"{k}_{s}": v for k, v in parts.items() for s in ("train", "test")},
    )
    for source, slack in ((data.mnist, 0), (data.imdb, 0), (data.cifar10, 3)):
        for parts in zip(source(tmp_path), source(published), strict=True):
            dense = (part.toarray() if hasattr(part, "toarray") else part for part in parts)
            np.testing.assert_allclose(*(part.astype(float) for part in dense), atol=slack)
    np.testing.assert_allclose(data.mnist(published).x * 255, DIGITS.reshape(200, -1), atol=1e-4)
    assert data.imdb(published).x.shape == (20, 23)


def test_a_download_is_checked(published, tmp_path, monkeypatch):
    serve = functools.partial(http.server.SimpleHTTPRequestHandler, directory=published)
    name = "aclImdb_v1.tar.gz"
    monkeypatch.setattr(data.pooch, "os_cache", lambda _: tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(data.SOURCES, name, (home, data.SOURCES[name][1]))
        with pytest.raises(OSError, match=r"(?s)does not match.*--data"):
            data.imdb(None)
        checksum = hashlib.md5((published / name).read_bytes()).hexdigest()
        monkeypatch.setitem(data.SOURCES, name, (home, f"md5:{checksum}"))
        assert len(data.imdb(None).y) == 20
        server.shutdown()


def test_a_missing_file_says_where_to_get_it(tmp_path, request):
    command = [sys.executable, "-m", "experiments", "words", "--data", tmp_path, "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert done.returncode == 1
    assert "Get it from https://ai.stanford.edu" in done.stderr


@pytest.mark.parametrize("guess", [1e-5, 0.01, 100])
def test_the_grid_slides_until_its_best_rate_is_inside(guess, tmp_path):
    def train(lab, rate, seed):
        return {"cost": [math.nan if rate > 1 else abs(math.log10(rate) + 2) + seed]}

    best = Lab("grid", "default", None, tmp_path).best(train, guess)
    assert (list(best.grid), best.finals("cost")) == ([0.00316, 0.01, 0.0316], [0, 1, 2])


def test_other_data_gets_no_old_result(published, tmp_path):
    def total(lab):
        return {"sum": lab.data.x.sum()}

    sums = []
    for factor in (1, 2):
        lab = Lab("sum", "tiny", published, tmp_path)
        lab.load(lambda folder, k=factor: data.mnist(folder)._replace(x=np.full(3, k)))
        sums.append(lab.run(total)["sum"])
    assert sums == [3, 6]


def test_sfo_finds_the_exact_minimum_of_a_sum_of_quadratics():
    rng = np.random.default_rng(1)
    rows, goals = rng.normal(size=(6, 60, 40)), rng.normal(size=(6, 60))

    def term(i, x):
        miss = rows[i] @ x - goals[i]
        return miss @ miss / 2, miss @ rows[i]

    optimizer = SFO(term, 6, np.zeros(40), rng)
    optimizer.run_until(passes=50)
    expected = np.linalg.lstsq(rows.reshape(-1, 40), goals.ravel())[0]
    np.testing.assert_allclose(optimizer.x, expected, atol=1e-7)


def test_sfo_does_not_diverge_on_a_relu_network():
    def final_cost(seed):
        rng = np.random.default_rng(seed)
        inputs = rng.normal(size=(10, 40, 10))

        def term(i, x):
            rows, first, second = inputs[i].reshape(-1, 10), x[:-16].reshape(10, 16), x[-16:]
            labels, hidden = np.sign(rows[:, 0] * rows[:, 1]), np.maximum(rows @ first, 0)
            margins = labels * (hidden @ second)
            pull = -labels * expit(-margins) / len(rows)
            slopes = rows.T @ (np.outer(pull, second) * (hidden > 0)), pull @ hidden
            cost = np.logaddexp(0, -margins).mean() + 1e-4 / 2 * x @ x
            return cost, np.concatenate(slopes, axis=None) + 1e-4 * x

        optimizer = SFO(term, 10, rng.normal(size=176) / 10, rng)
        for _ in range(200):
            optimizer.step()
        return term(..., optimizer.x)[0]

    # Rounding changes the path of any one seed. A guess costs log 2.
    assert np.median([final_cost(seed) for seed in range(7)]) < math.log(2) / 2


@pytest.mark.parametrize("beyond", [math.nan, math.inf])
def test_sfo_steps_back_from_a_cliff_and_counts_what_that_costs(beyond):
    rng, are_beyond = np.random.default_rng(0), []
    centres = rng.normal(5, 0.1, size=(4, 20))

    def term(i, x):  # nearly flat far from its centre, so the first long step overshoots
        are_beyond.append(abs(x).max() > 8)
        if are_beyond[-1]:
            return beyond, np.full(20, beyond)
        heights = np.hypot(1, x - centres[i])
        return heights.sum(), (x - centres[i]) / heights

    optimizer = SFO(term, 4, np.zeros(20), rng)
    optimizer.run_until(passes=40)
    assert any(are_beyond)
    assert optimizer.steps < optimizer.evaluations == len(are_beyond)
    np.testing.assert_allclose(optimizer.x, centres.mean(0), atol=0.01)


def test_sfo_evaluates_a_new_term_twice_before_the_next():
    rng, order = np.random.default_rng(0), []
    centres = rng.normal(size=(5, 30))

    def term(i, x):
        order.append(i)
        return (x - centres[i]) @ (x - centres[i]) / 2, x - centres[i]

    SFO(term, 5, np.zeros(30), rng).run_until(passes=10)
    assert [order[order.index(i) + 1] for i in range(5)] == list(range(5))


@pytest.mark.parametrize(("height", "evaluations"), [(-100, 3), (100, 4)])
def test_sfo_checks_a_new_term_that_is_far_above_the_rest(height, evaluations):
    def term(i, x):
        return x @ x / 2 + i * height, x

    optimizer = SFO(term, 2, np.ones(3), np.random.default_rng(0))
    for _ in range(3):
        optimizer.step()
    assert optimizer.evaluations == evaluations


def test_sfo_refuses_a_start_that_is_not_finite():
    optimizer = SFO(lambda i, x: (math.nan, x), 2, np.ones(3), np.random.default_rng(0))
    with pytest.raises(FloatingPointError, match="term 0 is not finite"):
        optimizer.step()


def test_sfo_needs_fewer_passes_than_lbfgs():
    gaps = deterministic.convex(None, passes=20, seed=0)
    assert 0 <= gaps["SFO"] < gaps["L-BFGS"] / 30


def test_the_counterexample_sends_adam_to_the_wrong_end():
    ends = [regret.counterexample(None, amsgrad, 30_000)["x"] for amsgrad in (False, True)]
    assert ends == pytest.approx([1, -0.999], abs=1e-3)
