import os
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import relaxation
from numpy.testing import assert_allclose, assert_array_equal

import thalweg as tw

AT = np.linspace(-3, 3, 24)
START = 1.5, 0.0, 1.0, 0.3
BOX = tw.Bounds([0, -2, 0.2, 0.45], [10, 2, 3, 1])
COUNT = 24 if os.environ.get("THALWEG_BACKEND") == "numpy" else 150


def peaks(count, seed=0):
    """Some are too faint to be seen."""
    rng = np.random.default_rng(seed)
    truth = rng.uniform([1, -1, 0.5, 0.4], [3, 1, 1.2, 0.6], (count, 4))
    truth[5::23, 0] = 0
    return misses(truth, 0) + rng.normal(0, 0.05, (count, AT.size))


def misses(p, y):
    a, c, w, b = p.T[..., None]
    u = (AT - c) / w
    return a / (1 + u * u) + b - y


def slopes(p, y):
    a, c, w, _ = p.T[..., None]
    u = (AT - c) / w
    bell = 1 / (1 + u * u)
    side = 2 * a * bell * bell * u / w
    return np.stack([bell, side, side * u, np.ones_like(u)], -1)


def squares(p, y):
    return np.square(misses(p, y)).sum(-1)


def gradients(p, y):
    return 2 * (slopes(p, y) * misses(p, y)[..., None]).sum(-2)


def pairs(p, y):
    return squares(p, y), gradients(p, y)


Y = peaks(COUNT)


def assert_same(found, single):
    for name in ("x", "fun", "jac", "grad_norm", "nit", "nfev", "njev", "success", "reason"):
        assert_array_equal(getattr(found, name), getattr(single, name), name)
    assert_array_equal(found.covariance, single.covariance)
    assert found.unmeasured == single.unmeasured
    assert found.message == single.message or not single.nit


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bounds": BOX},
        {"bounds": BOX, "jac": slopes, "errors": "chi2"},
        {"jac": "3-point", "errors": None},
        {"max_steps": 3},
        {"max_steps": 0},
        {"max_evals": 5},
        {"max_evals": 23},
        {"max_evals": 3, "jac": slopes},
        {"loss": "cauchy", "f_scale": 0.1, "bounds": BOX},
        {"gtol": 1e-3},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_each_fit_is_a_single_call(options, dtype):
    start, options = np.array(START, dtype), {"max_steps": 60} | options
    with np.errstate(all="ignore"):
        many = tw.least_squares_many(misses, start, Y[:30], **options)
        for found, y in zip(many, Y[:30], strict=True):
            assert_same(found, tw.least_squares(misses, start, args=(y,), **options))


@pytest.mark.parametrize(
    ("fun", "options"),
    [
        (squares, {"bounds": BOX, "errors": "chi2"}),
        (squares, {"jac": gradients, "method": tw.LBFGS(5)}),
        (pairs, {"jac": True, "bounds": BOX}),
        (pairs, {"jac": True, "method": [tw.Stage(tw.Adam(0.05), 20), tw.BFGS()]}),
    ],
)
def test_each_minimum_is_a_single_call(fun, options):
    many = tw.minimize_many(fun, START, data=(Y[:5],), **options)
    for found, y in zip(many, Y[:5], strict=True):
        assert_same(found, tw.minimize(fun, START, args=(y,), **options))


@pytest.mark.native
def test_no_result_depends_on_the_batch_its_order_or_the_threads(set_threads):
    data, order = peaks(3000), np.random.default_rng(0).permutation(3000)[:2500]
    data[5::23] = data[4::23][: len(data[5::23])]
    set_threads(1)
    whole = tw.least_squares_many(misses, START, data, bounds=BOX)
    set_threads(4)
    part = tw.least_squares_many(misses, START, data[order], bounds=BOX)
    assert whole.success.all()
    for name in ("x", "stderr", "fun", "nfev", "reason"):
        assert_array_equal(getattr(part, name), getattr(whole, name)[order])


def test_the_function_is_called_once_a_round():
    calls = []
    many = tw.least_squares_many(lambda p, y: calls.append(len(p)) or misses(p, y), START, Y[6:24])
    assert len(calls) < 40
    assert sum(calls) > many.nfev.sum() > 500


@pytest.mark.parametrize("solve", ["least_squares_many", "minimize_many"])
def test_one_problems_failure_touches_no_other(solve):
    def fun(p, y):
        if (y[:, 0] == -7).any() or ((y[:, 0] == -8) & (p[:, 0] != START[0])).any():
            raise ZeroDivisionError
        return (misses if solve == "least_squares_many" else squares)(p, y)

    data, starts = Y[6:14].copy(), np.tile(START, (8, 1))
    clean = getattr(tw, solve)(fun, starts, data=data)
    data[0, 3], data[2, 0], data[3, 0], starts[5, 1] = np.nan, -7, -8, np.nan
    many = getattr(tw, solve)(fun, starts, data=data)
    assert many.reason[[0, 2, 5]].tolist() == ["non_finite"] * 3
    assert many.success.tolist() == [i in (1, 4, 6, 7) for i in range(8)] or many[3].unmeasured
    assert_array_equal(many.x[[1, 4, 6, 7]], clean.x[[1, 4, 6, 7]])
    assert many[0].stderr is None
    assert "non_finite: " in repr(many)


def test_starts_and_bounds_of_their_own():
    tops = np.linspace(0.5, 4, 5)
    start, bounds = {"a": tops / 2, "c": 0, "w": 1, "b": 0.5}, {"a": (0, tops), "b": (0.5, 0.5)}
    many = tw.least_squares_many(
        lambda p, y: misses(np.stack(list(p.values()), -1), y),
        start,
        pd.DataFrame(Y[:5], index=[4, 3, 2, 1, 0]),
        bounds=bounds,
    )
    for i, top in enumerate(tops):
        box = [(0, top), (None, None), (None, None), (0.5, 0.5)]
        single = tw.least_squares(misses, [top / 2, 0, 1, 0.5], args=(Y[i],), bounds=box)
        assert_array_equal([many.x[name][i] for name in "acwb"], single.x)
    assert many[0].unmeasured == {"a": "on a bound", "b": "fixed"}
    frame = many.to_dataframe()
    assert_array_equal(frame["w stderr"], many.stderr["w"])
    assert frame.reason.tolist() == many.reason.tolist()


def test_the_best_of_many_starts():
    many = tw.minimize_many(
        lambda x: (x * x - 1).prod(1) ** 2 + np.square(x - 1).sum(1) / 10,
        np.random.default_rng(0).uniform(-2, 2, (6, 2)),
    )
    assert many.best.fun == many.fun.min()
    assert_allclose(many.best.x, 1, atol=1e-6)


@pytest.mark.parametrize(
    ("fun", "options", "words"),
    [
        (lambda p, y: misses(p, y) / misses(p, y).max(), {}, "mixes problems"),
        (lambda p, y: misses(p[:1], y), {}, "mixes problems"),
        (lambda p, y: misses(p, y).ravel(), {}, "a row for each"),
        (misses, {"x0": np.ones((3, 4))}, r"x0 has 3, data\[0\] has 6"),
        (misses, {"data": (Y[:6], AT)}, "share in args"),
        (misses, {"data": ()}, "give x0 a row for each"),
        (misses, {"jac": lambda p, y: slopes(p, y).swapaxes(1, 2)}, "last axis"),
        (misses, {"jac": lambda p, y: slopes(p, y)[:, 1:]}, "Jacobian"),
        (misses, {"bounds": (1, 0)}, "crossed"),
    ],
)
def test_bad_input_is_named(fun, options, words):
    with pytest.raises(ValueError, match=words):
        tw.least_squares_many(fun, **{"x0": START, "data": Y[:6]} | options)


def test_no_problems():
    many = tw.least_squares_many(misses, START, Y[:0])
    assert (len(many), many.x.shape, many.stderr.shape) == (0, (0, 4), (0, 4))


def test_a_killed_job_repeats_no_finished_fit(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    data, seen = np.load(tmp_path / "y.npy", mmap_mode="r"), []
    options = {"bounds": BOX, "checkpoint": tmp_path / "many.safetensors"}
    whole = tw.least_squares_many(misses, START, Y, bounds=BOX)

    def fragile(p, y):
        seen.append(len(p))
        if len(seen) == 22:
            raise KeyboardInterrupt
        return misses(p, y)

    with pytest.raises(KeyboardInterrupt):
        tw.least_squares_many(fragile, START, data, **options)
    done = tw.read_checkpoint(options["checkpoint"])["places"]
    assert 0 < len(done) < COUNT
    for _ in range(2):
        seen += [0] * 22
        before, many = sum(seen), tw.least_squares_many(fragile, START, data, **options)
        assert_array_equal(many.stderr, whole.stderr)
        assert [each.message for each in many] == [each.message for each in whole]
    assert sum(seen) - before < 6 * COUNT
    for change in ({"data": Y[::-1]}, {"x0": np.ones(4)}, {"errors": "chi2"}):
        with pytest.raises(tw.CheckpointError):
            tw.least_squares_many(misses, **{"x0": START, "data": Y} | options | change)


def test_time_runs_out_for_those_that_are_left():
    many = tw.least_squares_many(misses, START, Y, max_time=0)
    assert set(many.reason) == {"max_time"}
    assert_array_equal(many[3].x, START)


@pytest.mark.native
def test_the_example_has_honest_errors():
    truth, images = relaxation.phantom(64)
    t2, error, many = relaxation.fit(images)
    assert many.success.all()
    assert (abs(t2 - truth) < error).sum() / len(many) == pytest.approx(0.67, abs=0.03)


def test_a_bar(capsys):
    tw.least_squares_many(misses, START, Y[:3], progress=True)
    assert "/3" in capsys.readouterr().err


@pytest.fixture(scope="module")
def compiled():
    numba = pytest.importorskip("numba")

    @numba.njit
    def of_one(p, y, flag, at):
        if flag == 1:
            raise ZeroDivisionError
        u = (at - p[1]) / p[2]
        return (p[0] / (1 + u * u) + p[3] - y)[: len(y) - (flag == 2 and p[0] != 1.5)]

    return of_one


@pytest.mark.native
def test_a_compiled_function(compiled):
    flags = np.arange(COUNT) % 50 == 20
    many = tw.least_squares_many(compiled, START, (Y, 1 * flags), (AT,), bounds=BOX)
    plain = tw.least_squares_many(misses, START, Y, bounds=BOX)
    assert set(many.reason[flags]) == {"non_finite"}
    assert_array_equal(many.stderr[~flags], plain.stderr[~flags])
    assert_array_equal(many.nfev[~flags], plain.nfev[~flags])
    with pytest.raises(ValueError, match="number"):
        tw.least_squares_many(compiled, START, (Y, 2 * flags), (AT,))


@pytest.mark.native
@pytest.mark.skipif(os.name != "posix", reason="signals")
def test_ctrl_c_stops_a_compiled_loop(compiled, tmp_path):
    data = np.broadcast_to(Y[0], (10**7, AT.size)), np.zeros(10**7, int)
    tw.least_squares_many(compiled, START, (Y[:2], data[1][:2]), (AT,))
    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        tw.least_squares_many(compiled, START, data, (AT,), errors=None)
    timer.join()
    signal.signal(signal.SIGINT, before)
    assert not [each for each in threading.enumerate() if each.name.startswith("thalweg")]


def test_dask_arrays_give_lazy_results():
    da, calls = pytest.importorskip("dask.array"), []
    data, start = da.from_array(Y[:24], (10, 7)), dict(zip("acwb", START, strict=True))

    def fun(p, y):
        calls.append(1)
        return misses(np.stack(list(p.values()), -1), y)

    box = dict(zip("acwb", zip(*BOX, strict=True), strict=True))
    lazy = tw.least_squares_many(fun, start, data, bounds=box)
    errors, success = lazy.stderr["w"], lazy.success
    assert not calls
    plain = tw.least_squares_many(fun, start, Y[:24], bounds=box)
    assert_array_equal(errors.compute(), plain.stderr["w"])
    assert_array_equal(success.compute(), plain.success)
    assert [each.message for each in lazy.compute()] == [each.message for each in plain]


@pytest.mark.native
@pytest.mark.filterwarnings("ignore")
def test_a_cluster_that_loses_a_worker(tmp_path):
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    fuse, at = tmp_path / "fuse", AT

    def fun(p, y):
        assert not [each for each in threading.enumerate() if each.name.startswith("thalweg")]
        if not fuse.exists():
            fuse.touch()
            os._exit(1)
        return p[:, :1] * at + p[:, 1:] - y

    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", local_directory=str(tmp_path), **settings):
        many = tw.least_squares_many(fun, [0, 0], da.from_array(Y, (40, -1))).compute()
    assert fuse.exists()
    assert_allclose(many.x, np.polyfit(AT, Y.T, 1).T, atol=1e-8)
