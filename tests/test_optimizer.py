import copy
import pickle
import platform
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import layouts

import thalweg as tw


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def stepped(start, method, gradients):
    x = np.array(start, order="C")
    optimizer = tw.Optimizer(x, method)
    for g in gradients:
        optimizer.step(np.array(g, x.dtype, order="C"))
    return x


@given(
    st.data(), st.lists(st.integers(0, 5), max_size=3), st.sampled_from(["f4", "f8", "c8", "c16"])
)
def test_every_layout_gives_the_same_bits_and_stays_inside_its_view(data, shape, dtype):
    block, x = data.draw(layouts(shape, dtype))
    gradients = (noise(3, *shape) * (1 + 2j if dtype[0] == "c" else 1)).astype(dtype)
    optimizer = tw.Optimizer(x, tw.Adam(0.1))
    for values in gradients:
        _, g = data.draw(layouts(shape, dtype))
        g[...] = values
        optimizer.step(g)
    np.testing.assert_array_equal(x, stepped(np.zeros(shape, dtype), tw.Adam(0.1), gradients))
    x[...] = 0
    assert not block.any()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_size_around_the_vector_and_block_widths(dtype):
    sizes = [*range(70), 8191, 8192, 8193, 0, 40_001]
    params = [np.zeros(size, dtype) for size in sizes]
    grads = [np.arange(1, size + 1, dtype=dtype) for size in sizes]
    tw.Optimizer(params, tw.SGD(0.5)).step(grads)
    for x, g in zip(params, grads, strict=True):
        np.testing.assert_array_equal(x, -0.5 * g)


def test_nested_containers_of_mixed_precision():
    params = {"layer": [np.zeros(2, "f4"), np.zeros((1, 2))], "bias": np.zeros(())}
    optimizer = tw.Optimizer(params, tw.SGD(1, average="mean"))
    optimizer.step({"bias": 3, "layer": ([1, 2], np.array([[4, 5]], "f4"))})
    for tree in (params, optimizer.averaged):
        np.testing.assert_equal(tree, {"layer": [[-1, -2], [[-4, -5]]], "bias": -3})
        assert tree["layer"][0].dtype == np.float32


def test_a_dict_is_matched_by_key():
    params = {"a": np.zeros(1), "b": np.zeros(1)}
    tw.Optimizer(params, tw.SGD(1)).step({"b": np.full(1, 2.0), "a": np.ones(1)})
    assert params == {"a": -1, "b": -2}


def test_a_missing_gradient_skips_the_array_and_its_step_count():
    params, g = [np.zeros(3), np.zeros(3)], noise(3, 3)
    optimizer = tw.Optimizer(params, tw.NAdam())
    for grads in ([g[0], None], [g[1], g[1]], [g[2], g[2]]):
        optimizer.step(grads)
    np.testing.assert_array_equal(params[1], stepped(np.zeros(3), tw.NAdam(), g[1:]))


def test_a_replaced_parameter_is_the_one_that_moves():
    params = {"w": np.zeros((2, 3)), "b": np.zeros(1)}
    optimizer, old = tw.Optimizer(params, tw.SGD(1)), params["w"]
    for params["w"] in (np.full((2, 3), 5.0), np.full((2, 3), 5.0, order="F")):
        optimizer.step({"w": np.arange(6.0).reshape(2, 3), "b": np.ones(1)})
        np.testing.assert_array_equal(params["w"], [[5, 4, 3], [2, 1, 0]])
    assert not old.any()
    params["w"] = np.zeros(7)
    with pytest.raises(ValueError, match=r"params\['w'\] was float64 with shape \(2, 3\)"):
        optimizer.step({"w": np.zeros((2, 3)), "b": np.ones(1)})


def test_a_gradient_may_be_another_parameter():
    x, y = np.full(3, 1.0), np.full(3, 2.0)
    tw.Optimizer([x, y], tw.SGD(1)).step([y, x])
    np.testing.assert_array_equal([x, y], [[-1] * 3, [1] * 3])


def test_interleaved_views_are_separate_parameters():
    whole = np.zeros(4)
    tw.Optimizer([whole[::2], whole[1::2]], tw.SGD(1)).step([[1, 3], [2, 4]])
    np.testing.assert_array_equal(whole, [-1, -2, -3, -4])


def test_a_memory_map_is_updated_in_place(tmp_path):
    x = np.memmap(tmp_path / "x", float, "w+", shape=5)
    tw.Optimizer(x, tw.SGD(1)).step(np.ones(5))
    x.flush()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "x"), -np.ones(5))


def test_the_rate_can_be_read_and_replaced():
    x = np.zeros(1)
    optimizer = tw.Optimizer(x, tw.SGD(tw.schedules.piecewise([1, 2], [1])))
    optimizer.step(np.ones(1))
    assert optimizer.lr == 2
    optimizer.lr *= 5
    optimizer.step(np.ones(1))
    optimizer.lr = lambda step: 100 * step
    optimizer.step(np.ones(1))
    assert x == -211
    with pytest.raises(ValueError, match="lr"):
        optimizer.lr = -1
    assert optimizer.lr == 300


@pytest.mark.parametrize(("dtype", "size"), [("f8", 1), ("f4", 1e30), ("f8", 1e300), ("f4", 1e-30)])
def test_clipping_takes_one_norm_over_all_arrays(dtype, size):
    params, limit = [np.zeros(1, dtype), np.zeros(1)], min(size, 1)
    grads = [np.full(1, 3 * size, dtype), np.full(1, 4.0 * size)]
    tw.Optimizer(params, tw.SGD(1, max_grad_norm=limit)).step(grads)
    np.testing.assert_allclose(params, [[-0.6 * limit], [-0.8 * limit]], rtol=1e-6)
    assert grads[1] == 4.0 * size


def test_a_short_gradient_is_not_clipped():
    g = [[3.0, 4.0], [0.0, 0.0]]
    np.testing.assert_array_equal(stepped([0.0, 0.0], tw.SGD(1, max_grad_norm=6), g), [-3, -4])


@pytest.mark.parametrize("average", ["mean", 0.9, 0.0])
def test_averages_follow_the_paper(average):
    x, iterates = np.ones(7), []
    optimizer = tw.Optimizer(x, tw.Adam(0.1, average=average))
    np.testing.assert_array_equal(optimizer.averaged, x)
    for g in noise(30, 7):
        optimizer.step(g)
        iterates.append(x.copy())
    weights = None if average == "mean" else average ** np.arange(29, -1, -1)
    np.testing.assert_allclose(optimizer.averaged, np.average(iterates, 0, weights), rtol=1e-12)


def test_state_can_be_kept_in_single_precision():
    x = np.zeros(9)
    optimizer = tw.Optimizer(x, tw.Adam(state_dtype=np.float32))
    for g in noise(20, 9):
        optimizer.step(g)
    assert optimizer.state_dict()["state"]["params"]["v"].dtype == np.float32
    np.testing.assert_allclose(x, stepped(np.zeros(9), tw.Adam(), noise(20, 9)), atol=1e-8)
    with pytest.warns(tw.SkippedStepWarning, match="overflows"):
        optimizer.step(np.full(9, 1e21))


@pytest.mark.native
def test_moments_never_become_subnormal_on_x86():
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("other processors take subnormal numbers at full speed")
    optimizer = tw.Optimizer(np.zeros(40, "f4"), tw.Adam(betas=(0.5, 0.5)))
    optimizer.step(np.ones(40, "f4"))
    for _ in range(160):
        optimizer.step(np.zeros(40, "f4"))
        m = optimizer.state_dict()["state"]["params"]["m"][0]
        assert m == 0 or m >= np.finfo("f4").tiny
    assert np.float32(1e-38) / np.float32(4) > 0, "the caller's own arithmetic was changed"


@pytest.mark.native
@pytest.mark.parametrize("sizes", [[1_000_000], [5_000] * 200])
def test_memory_is_the_state_and_steps_allocate_nothing(sizes):
    params, grads = ([np.ones(size) for size in sizes] for _ in range(2))
    method = tw.Adam(max_grad_norm=1)
    tw.Optimizer(params, method).step(grads)
    tracemalloc.start()
    optimizer = tw.Optimizer(params, method)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    for _ in range(5):
        optimizer.step(grads)
    in_steps = tracemalloc.get_traced_memory()[1] - held
    tracemalloc.stop()
    assert peak < 1.05 * 2 * 8e6
    assert in_steps < 20_000


class TestNonFinite:
    @pytest.mark.parametrize("size", [3, 100_000])
    @pytest.mark.parametrize("clipping", [None, 1e30])
    @pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e21])
    def test_changes_nothing(self, bad, clipping, size):
        params = {"a": np.zeros(2), "b": np.zeros(size, "f4")}
        optimizer = tw.Optimizer(params, tw.NAdam(max_grad_norm=clipping))
        grads = {"a": np.ones(2), "b": np.ones(size, "f4")}
        assert optimizer.step(grads)
        before = copy.deepcopy(params), optimizer.state_dict()
        grads["b"][-2] = bad
        with pytest.warns(tw.SkippedStepWarning, match=r"step 1, grads\['b'\]") as caught:
            assert not optimizer.step(grads)
        assert caught[0].filename == __file__
        before[1].update(skipped=1, skipped_in_a_row=1)
        np.testing.assert_equal((params, optimizer.state_dict()), before)

    @pytest.mark.filterwarnings("ignore::thalweg.SkippedStepWarning")
    def test_the_tenth_in_a_row_raises(self):
        optimizer = tw.Optimizer(np.zeros(1), "adam")
        for g in [np.nan] * 9 + [1.0] + [np.nan] * 9:
            optimizer.step(np.array([g]))
        with pytest.raises(FloatingPointError, match="10 steps in a row"):
            optimizer.step(np.array([np.nan]))
        assert (optimizer.steps, optimizer.skipped) == (1, 19)

    def test_raise_and_allow(self):
        with pytest.raises(FloatingPointError, match="holds NaN"):
            stepped([0.0], tw.Adam(nonfinite="raise"), [[np.nan]])
        assert np.isnan(stepped([0.0], tw.Adam(nonfinite="allow"), [[np.nan]]))


class TestState:
    METHOD = tw.NAdam(tw.schedules.cosine(0.1, 9), average=0.5)

    def started(self, keys="ab", method=METHOD, size=3):
        optimizer = tw.Optimizer({key: np.zeros(size) for key in keys}, method)
        optimizer.step({key: noise(size, seed=ord(key)) for key in keys})
        return optimizer

    def test_a_resumed_run_has_the_same_bits_and_shares_nothing(self):
        first = self.started()
        saved = first.state_dict()
        untouched = copy.deepcopy(saved)
        second = tw.Optimizer({key: first.params[key].copy() for key in "ba"}, self.METHOD)
        second.load_state_dict(saved)
        copies = second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))
        for optimizer in (first, *copies):
            optimizer.step({"a": np.ones(3), "b": noise(3)})
            np.testing.assert_equal(optimizer.params, first.params)
            np.testing.assert_equal(optimizer.state_dict(), first.state_dict())
        np.testing.assert_equal(saved, untouched)

    def test_a_replaced_rate_is_part_of_it(self):
        first, second = self.started(), self.started()
        first.lr = 0.25
        second.load_state_dict(first.state_dict())
        assert second.lr == 0.25

    @pytest.mark.parametrize(
        ("other", "message"),
        [
            ({"keys": "ac"}, r"lacks params\['b'\]"),
            ({"size": 1}, r"shape \(1,\), and should be float64 with shape \(3,\)"),
            ({"method": tw.Adam()}, "saved by Adam"),
            ({"method": tw.NAdam()}, "lacks average"),
        ],
    )
    def test_a_misfit_is_refused_whole(self, other, message):
        optimizer = self.started()
        before = optimizer.state_dict()
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(self.started(**other).state_dict())
        np.testing.assert_equal(optimizer.state_dict(), before)


TIED = np.zeros(4)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([1.0, 2.0], r"params\[0\] must be a NumPy array"),
        (np.zeros(2, int), "not int64"),
        (np.zeros(2, "f2"), "not float16"),
        ({}, "no arrays"),
        (np.broadcast_to(0.0, 3), "read-only"),
        ({"a": TIED, "b": TIED[2:]}, r"params\['a'\] and params\['b'\] share memory"),
        (np.lib.stride_tricks.as_strided(TIED, (2, 2), (8, 8)), "overlap each other"),
    ],
)
def test_bad_parameters_are_named(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.Optimizer(params, tw.Adam())


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ([np.ones(2), np.ones((3, 2))], r"grads\[1\] must have shape \(2, 3\), not \(3, 2\)"),
        ([np.ones(2), np.ones((2, 3), complex)], "not complex128"),
        ([np.ones(2), "text"], r"grads\[1\] must hold numbers"),
        ([np.ones(2)], "must have 2 items"),
        ({0: np.ones(2), 1: np.ones((2, 3))}, "must be a list"),
    ],
)
def test_bad_gradients_are_named_and_change_nothing(grads, message):
    params = [np.zeros(2), np.zeros((2, 3))]
    with pytest.raises((TypeError, ValueError), match=message):
        tw.Optimizer(params, tw.Adam()).step(grads)
    assert not params[0].any()


def test_a_parameter_made_read_only_is_not_written():
    x = np.zeros(3)
    optimizer = tw.Optimizer(x, tw.Adam())
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step(np.ones(3))
