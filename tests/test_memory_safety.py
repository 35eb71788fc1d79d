"""The kernels write through raw addresses. Whatever they are offered, the result is right or an
error comes first, and no byte beside an array changes."""

import collections
import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from layouts import layouts
from numpy.lib.stride_tricks import as_strided
from problems import rosenbrock
from stored.runs import RUNS, optimizer, stepped

import thalweg as tw
from thalweg.storage import file

STORED = Path(__file__).parent / "stored"
METHOD = tw.Adam(0.1, average=0.5)
names = st.sampled_from("ab")
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 9]), max_size=2).map(tuple)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


class Abuse(RuleBasedStateMachine):
    """`twin` gets the same values as plain arrays, and none of the calls that must be refused."""

    @initialize(a=shapes, b=shapes, dtype=st.sampled_from(["f4", "f8", "c8", "c16"]))
    def begin(self, a, b, dtype):
        self.rng, self.dtype, self.fences = np.random.default_rng(0), np.dtype(dtype), []
        self.params = {"a": np.ones(a, dtype), "b": np.ones(b, dtype)}
        self.twin = tw.Optimizer(copy.deepcopy(self.params), METHOD)
        self.optimizer = tw.Optimizer(self.params, METHOD)
        self.folder = tempfile.TemporaryDirectory()

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def laid_out(self, data, values, dtype):
        if values.size and data.draw(st.integers(0, 4)) == 0:
            with tempfile.TemporaryFile() as disk:
                view = np.memmap(disk, dtype, "w+", shape=values.shape)
        else:
            block, view = data.draw(layouts(values.shape, dtype))
            view.view(f"V{view.itemsize}")[...] = b"\1" * view.itemsize
            self.fences.append((block, block == 0))
        view[...] = values
        return view

    def noise(self, name):
        return np.asarray(self.rng.integers(1, 9, self.params[name].shape))

    def step(self, grads):
        self.twin.step({k: g if g is None else np.array(g, self.dtype) for k, g in grads.items()})
        self.optimizer.step(grads)

    @rule()
    def step_on_plain_gradients(self):
        self.step({name: self.noise(name).astype(self.dtype) for name in self.params})

    @rule(data=st.data(), name=names, dtype=st.sampled_from(["f2", "f4", "f8", "g", "i1", "u8"]))
    def step_on_a_strange_gradient(self, data, name, dtype):
        g = read_only(self.laid_out(data, self.noise(name), np.dtype(dtype)))
        self.step({"a": None, "b": None} | {name: g})

    @rule()
    def step_on_broadcast_gradients(self):
        one = self.dtype.type(1)
        self.step({name: np.broadcast_to(one, x.shape) for name, x in self.params.items()})

    @rule()
    def step_on_the_parameters_themselves(self):
        self.step({name: np.flip(x) for name, x in self.params.items()})

    @rule(data=st.data(), name=names)
    def replace_a_parameter(self, data, name):
        self.params[name] = self.laid_out(data, self.params[name], self.dtype)

    @rule(name=names, is_gradient=st.booleans(), fault=st.integers(0, 5))
    def offer_a_misfit(self, name, is_gradient, fault):
        x, grads = self.params[name], {k: np.ones_like(p) for k, p in self.params.items()}
        misfits = [np.ones((*x.shape, 2), x.dtype), np.ones(x.size + 1, x.dtype), x.astype(str)]
        if not is_gradient:
            misfits += [read_only(x), np.ones(x.shape, "f2")]
            misfits += [as_strided(x, strides=(0,) * x.ndim)] * (x.size > 1)
        (grads if is_gradient else self.params)[name] = misfits[fault % len(misfits)]
        with pytest.raises((TypeError, ValueError)):
            self.optimizer.step(grads)
        self.params[name] = x

    @rule()
    def go_back_to_a_file(self):
        self.optimizer.save(path := Path(self.folder.name, "saved"))
        self.optimizer.step({name: np.ones_like(x) for name, x in self.params.items()})
        self.optimizer.load(path)

    @invariant()
    def agrees_and_stays_inside(self):
        for name, x in self.params.items():
            np.testing.assert_array_equal(x, self.twin.params[name])
            np.testing.assert_array_equal(self.optimizer.averaged[name], self.twin.averaged[name])
        assert not any(block[outside].any() for block, outside in self.fences)


TestAbuse = Abuse.TestCase
TestAbuse.settings = settings(stateful_step_count=25)


@given(st.data(), st.sampled_from(["adam", "lbfgs", "bfgs"]), st.sampled_from(["f4", "f8"]))
def test_minimize_takes_any_layout_and_changes_none_of_its_inputs(data, method, dtype):
    shape, blocks = (2, 3), []

    def laid_out(values):
        block, view = data.draw(layouts(shape, dtype))
        view[...] = values
        blocks.append((block, block.copy()))
        return read_only(view)

    def solve(lay):
        def fun(x):
            value, gradient = rosenbrock(x.ravel())
            x[...] = np.nan  # which is the objective's own
            return value, lay(gradient.reshape(shape))

        start = np.linspace(-1, 0.5, 6).reshape(shape)
        bounds = None if method == "bfgs" else tw.Bounds(lay(start - 0.25), lay(start + 1))
        return tw.minimize(fun, lay(start), method, jac=True, bounds=bounds, max_steps=4).x

    assert np.array_equal(solve(laid_out), solve(lambda values: values.astype(dtype)))
    assert all(np.array_equal(*pair) for pair in blocks)


def tampered(state):
    """Each place in turn, with each of some wrong values."""
    for key, value in list(state.items()):
        if key == "format":  # the file's own, which has been checked
            continue
        wrong = [None, -1, 2**40, 2**70, np.nan, "text", [], {}, np.ones(50_000)]
        if isinstance(value, np.ndarray):
            wrong += [value[:-1], value[..., :-1], value.astype("i1") + 77, value * np.nan, -value]
        for state[key] in wrong:
            yield
        state[key] = value
        if isinstance(value, dict) and key != "user":  # whose meaning only a callback knows
            yield from tampered(value)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*RUNS, "optimizer"])
@pytest.mark.parametrize("is_old", [True, False])
def test_a_forged_checkpoint_is_refused_or_harmless(name, is_old, tmp_path, monkeypatch):
    def go_on(steps):
        if name == "optimizer":
            made = optimizer()
            if path.exists():
                made.load(path)
            stepped(made, np.random.default_rng(0), 3)
            return made.save(path)
        given = {"fun": rosenbrock, "jac": True, "max_steps": steps, "max_evals": 200} | RUNS[name]
        assert tw.minimize(**given, checkpoint=path).x.shape == (3,)

    path = tmp_path / "forged"
    go_on(10)
    state = tw.read_checkpoint(STORED / f"checkpoint-1-{name}.safetensors" if is_old else path)
    monkeypatch.setattr(file, "read_checkpoint", lambda _: copy.deepcopy(state))
    monkeypatch.setattr(file, "write", lambda *_: None)
    outcomes = collections.Counter()
    for _ in tampered(state):
        try:
            go_on(13)
            outcomes["harmless"] += 1
        except tw.CheckpointError:
            outcomes["refused"] += 1
    assert min(outcomes["refused"], outcomes["harmless"]) > outcomes.total() / 10
