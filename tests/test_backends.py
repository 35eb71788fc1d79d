"""Machine code, routines that are not yet compiled, and NumPy: each serves, and they agree."""

import ctypes
import hashlib
import importlib.metadata
import os
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from problems import rosenbrock

import thalweg as tw
from thalweg import cli, ops
from thalweg.kernels import choice, sweep
from thalweg.kernels.native import cache, jit, layout, team, tiers
from thalweg.kernels.numpy.sweep import UfuncSweep
from thalweg.kernels.table import Table
from thalweg.optimizer.parameter import Parameter
from thalweg.program.trace import Column, Tracer
from thalweg.rules import ELEMENTWISE

pytestmark = pytest.mark.native

JOB = """
import sys, warnings
import numpy as np
import thalweg as tw

def job():
    fit = tw.minimize(lambda x: ((x - 2) ** 4).sum() + x @ x, np.zeros(3), bounds=(0, 1))
    x = np.zeros(100_000)
    tw.Optimizer(x, tw.Adam(0.5, eps=0)).step(np.ones(x.size))
    assert fit.success and np.allclose(fit.x, 1) and np.allclose(x, -0.5)
"""
COUNTING_WARNINGS = """
from thalweg.precompile import precompile

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    job(), precompile(), job()
print(precompile(), len(caught), *(w.message for w in caught))
"""


@pytest.fixture
def uncompiled(monkeypatch):
    """Makes the routines look as they do until the compiler has ended."""
    return lambda: monkeypatch.setattr(tiers.Routines, "compiled", lambda _: None)


def stepped(method, dtype="f4"):
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(shape).astype(dtype) for shape in (70_001, (50, 3), ())]
    optimizer = tw.Optimizer(params, method)
    for step in range(7):
        rows = rng.integers(-50, 50, 80), rng.standard_normal((80, 3)).astype(dtype)
        optimizer.step([params[0] * params[0], rows, None if step == 2 else params[2] + 1])
    return params, optimizer.state_dict()["state"]


def searched(size, dtype, method, bounds):
    """Many variables meet their bounds in one step, some of them at the same time."""
    rng = np.random.default_rng(size)
    weights, target = rng.integers(1, 30, size) ** 2, rng.normal(size=size).round(1)

    def fun(x):
        rise = np.diff(x, append=x[:1])
        gradient = 2 * weights * (x - target) + 2 * (np.roll(rise, 1) - rise)
        return (weights * (x - target) ** 2).sum() + (rise * rise).sum(), gradient

    result = tw.minimize(fun, np.zeros(size, dtype), method, jac=True, bounds=bounds, max_steps=25)
    return result.history["fun"], result.x


class TestBeforeTheCompilerHasEnded:
    @pytest.mark.parametrize("dtype", ["f4", "c16"])
    def test_steps_have_the_same_bits(self, dtype, uncompiled):
        method = tw.Adam(0.1, (0.5, 1e-9), max_grad_norm=1, average=0.5)
        compiled = stepped(method, dtype)
        uncompiled()
        np.testing.assert_equal(stepped(method, dtype), compiled)

    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    @pytest.mark.parametrize("size", [1, 5, 40, 300, 40_000])
    def test_searches_have_the_same_bits(self, size, dtype, uncompiled):
        sides = tw.Bounds(-np.linspace(0.1, 2, size), 0.7)
        runs = [("lbfgs", None), ("lbfgs", (-0.5, 0.7)), (tw.LBFGS(3), sides)]
        runs += [("bfgs", None), ("bfgs", sides)] * (size < 1000)
        compiled = [searched(size, dtype, *run) for run in runs]
        uncompiled()
        np.testing.assert_equal([searched(size, dtype, *run) for run in runs], compiled)

    def test_a_run_changes_over_as_it_goes(self, uncompiled, monkeypatch):
        def fit(**more):
            start = np.linspace(-1, 0.5, 30_000)
            return tw.minimize(rosenbrock, start, jac=True, bounds=(-1, 0.8), max_steps=9, **more)

        def end_compiling(run):
            threads.append(run._solver.space._state.threads)
            if run.step == 4:
                monkeypatch.undo()

        expected, threads = fit(), []
        uncompiled()
        assert np.array_equal(fit(callback=end_compiling).x, expected.x)
        assert threads == [0] * 5 + [min(2, tw.get_num_threads())] * 5

    def test_no_first_call_waits_for_it(self, python, tmp_path):
        """The compiler's lock is taken, so it cannot end until this lets go."""
        script = f"""
        import filelock
        from thalweg.kernels import sweep
        from thalweg.precompile import precompile

        with filelock.FileLock({str(tmp_path / "compiler.lock")!r}):
            job()
            print(sweep.ROUTINES.compiled())
        print(precompile(), "numba" in sys.modules)
        """
        printed = python(JOB + textwrap.dedent(script), THALWEG_CACHE_DIR=tmp_path)
        assert printed.split() == ["None", "True", "False"]


class TestNumPy:
    @pytest.fixture
    def to_numpy(self, monkeypatch):
        return lambda: monkeypatch.setattr(choice, "_is_native", False)

    @pytest.mark.parametrize("state_dtype", [None, "bfloat16", "float64"])
    @pytest.mark.parametrize("rule", ELEMENTWISE)
    def test_rules_agree_with_machine_code(self, rule, state_dtype, to_numpy):
        decay = {} if rule is tw.Rprop else {"weight_decay": 0.1}
        method = rule(0.01, **decay, state_dtype=state_dtype, average=0.5)
        expected, _ = stepped(method)
        to_numpy()
        for ours, theirs in zip(stepped(method)[0], expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=3e-7, atol=1e-8)

    def test_threads_change_no_bit(self, to_numpy, set_threads):
        to_numpy()
        results = set()
        for threads in (1, 2, 3):
            set_threads(threads)
            x = np.random.default_rng(0).standard_normal(500_001)
            tw.Optimizer(x, tw.Adam(max_grad_norm=1, eps=1)).step(x * x)
            results.add(hashlib.sha256(x).digest())
        assert len(results) == 1

    @pytest.mark.parametrize("seed", range(40))
    def test_any_program_agrees_with_machine_code(self, seed):
        """Buffers are reused and columns written in place, whatever reads them later."""
        rng, names = np.random.default_rng(seed), "abcd"
        columns = [Column(name, "float64") for name in names]
        tracer = Tracer("float64", columns, ["k"])
        values = [*map(tracer.load, names), tracer.setting("k") * 2, tracer.lift(0.5)]
        operations = [
            lambda a, b: a + b,
            lambda a, b: a + -b,
            lambda a, b: a * b - a,
            lambda a, b: ops.sqrt(abs(a)) / (1 + b * b),
            lambda a, b: ops.where((a < b) | ~(a != 0.5), ops.floor(a), ops.maximum(a, b)),
        ]

        def pick():
            return values[-1 - min(rng.geometric(0.25) - 1, len(values) - 1)]

        for _ in range(rng.integers(1, 9)):
            values.append(rng.choice(operations)(pick(), pick()))
        stores = {name: rng.choice(values) for name in names if rng.random() < 0.7}
        program = tracer.program(stores, sums=[pick() + values[0], 3], peaks=[pick() * values[1]])
        start, outcomes = rng.standard_normal((4, 77)), []
        for make in (UfuncSweep, lambda *given: sweep.make_sweep(*given, team.enlist)):
            arrays, table = start.copy(), Table(columns, [77])
            for name, array in zip(names, arrays, strict=True):
                table.point(name, array)
            (run := make(program, table, np.array([0.3]))).run()
            outcomes.append((arrays, list(run.totals)[:3]))
        np.testing.assert_array_equal(outcomes[0][0], outcomes[1][0])
        np.testing.assert_allclose(outcomes[0][1], outcomes[1][1], rtol=1e-12)

    @pytest.mark.parametrize(
        ("prelude", "cause"),
        [
            ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT is set"),
            ("sys.modules['llvmlite'] = None", "cannot be used (ModuleNotFoundError"),
            (
                "import importlib.metadata as m; m.version = lambda _: m.distribution('-')",
                "NotFound",
            ),
            (
                "from thalweg.kernels.native import jit; jit.compile_text = None",
                "failed (TypeError",
            ),
            ("from thalweg.kernels import choice; choice.IS_AS_ASSUMED = False", "laid out"),
        ],
    )
    def test_it_serves_with_one_warning(self, prelude, cause, python, tmp_path):
        script = f"import os, sys; {prelude}{JOB}{COUNTING_WARNINGS}"
        printed = python(script, THALWEG_CACHE_DIR=tmp_path)
        assert printed.startswith("False 1 Thalweg runs on NumPy")
        assert cause in printed

    @pytest.mark.parametrize("failure", ["raise ImportError('too new')", "import os; os._exit(9)"])
    def test_it_takes_over_from_a_numba_that_fails(self, failure, python, tmp_path):
        (tmp_path / "numba.py").write_text(failure)
        script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}){JOB}{COUNTING_WARNINGS}"
        printed = python(script, THALWEG_CACHE_DIR=tmp_path / "cache")
        assert printed.startswith("False 1 Thalweg runs on NumPy")
        assert ("too new" if "raise" in failure else "status 9") in printed

    def test_it_can_be_chosen_and_then_needs_no_compiler(self, python):
        script = JOB + COUNTING_WARNINGS + "print('llvmlite' in sys.modules)"
        assert python(script, THALWEG_BACKEND="NumPy").split() == ["False", "0", "False"]

    def test_a_misspelt_choice_is_refused(self, monkeypatch):
        monkeypatch.setattr(choice, "_is_native", None)
        monkeypatch.setenv("THALWEG_BACKEND", "numbpy")
        with pytest.raises(ValueError, match="THALWEG_BACKEND must be 'numpy'"):
            tw.Optimizer(np.zeros(1), "adam")


class TestTheCache:
    SCRIPT = f"""{JOB}
from thalweg.kernels.native import tiers
from thalweg.precompile import precompile
job()
print(precompile(), tiers._compilation is not None)
"""

    @pytest.mark.slow
    def test_it_spares_later_processes_the_compiler_and_mends_itself(self, python, tmp_path):
        def files():
            package = Path(tw.__file__).parent
            return {path for path in package.rglob("*") if "__pycache__" not in path.parts}

        before = files()
        assert python(self.SCRIPT, THALWEG_CACHE_DIR=tmp_path) == "True True"
        assert python(self.SCRIPT, THALWEG_CACHE_DIR=tmp_path) == "True False"
        for path in tmp_path.iterdir():
            path.write_bytes(path.read_bytes()[:-9])
        assert python(self.SCRIPT, THALWEG_CACHE_DIR=tmp_path) == "True True"
        assert python(self.SCRIPT, THALWEG_CACHE_DIR=path / "cannot be a folder") == "True True"
        assert files() == before

    @pytest.mark.slow
    def test_an_application_that_embeds_python_is_not_started_again(self, python, tmp_path):
        script = "import sys; sys.executable = 'no-such-application'" + self.SCRIPT
        printed = python(script + "print('numba' in sys.modules)", THALWEG_CACHE_DIR=tmp_path)
        assert printed.split() == ["True", "True", "True"]

    def test_its_key_has_the_version_of_numba(self, monkeypatch):
        before = jit._environment()
        monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.1")
        assert jit._environment.__wrapped__() != before

    def test_code_that_does_not_link_is_not_kept(self, monkeypatch, tmp_path):
        monkeypatch.setenv("THALWEG_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(jit, "link", None)
        with pytest.raises(TypeError):
            jit.kernel(scaling(0.123))
        assert not list(tmp_path.iterdir())

    def test_the_command_fills_it(self, capsys):
        cli.main(["compile"])
        assert str(cache.folder()) in capsys.readouterr().out


def scaling(factor):
    tracer = Tracer("float64", [Column("x", "float64")])
    return tracer.program({"x": ops.exp(tracer.load("x")) * factor})


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, untouched arrays take up memory")
def test_a_thousand_links_beside_3_gb_arrays():
    """Each array takes the place where the next piece of code would lie close to the last."""
    arrays, kind = [], ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)
    for k in range(1000):
        arrays = [*arrays[-40:], np.empty(3 << 30, "u1")]
        x = np.zeros(9)
        loop = kind(jit.kernel(scaling(k + 0.5))["loop"])
        loop(ctypes.byref(ctypes.c_int64(x.ctypes.data)), 0, 0, x.size, 0, 0)
        assert (x == k + 0.5).all()


class TestFastPaths:
    def test_objects_lie_as_the_compiled_code_reads_them(self):
        assert layout.IS_AS_ASSUMED

    @pytest.mark.parametrize("name", ["OBJECT_HEADER", "TUPLE_ITEMS", "ALIGNED", "WRITABLE"])
    def test_another_layout_is_noticed(self, name, monkeypatch):
        monkeypatch.setattr(layout, name, getattr(layout, name) * 2)
        assert not layout._is_as_assumed()

    def test_nothing_is_borrowed_without_the_gil(self, monkeypatch):
        monkeypatch.setattr("sysconfig.get_config_var", {"Py_GIL_DISABLED": 1}.get)
        assert not layout.may_borrow()

    @pytest.mark.skipif(not layout.may_borrow(), reason="needs the GIL")
    @pytest.mark.parametrize("size", [3, 300_000])
    def test_steps_are_checked_natively_once_that_is_compiled(self, size, uncompiled, monkeypatch):
        uncompiled()
        optimizer = tw.Optimizer(x := np.zeros(size), tw.SGD(1))
        optimizer.step(np.ones(size))
        monkeypatch.undo()
        optimizer.step(np.ones(size))
        monkeypatch.setattr(Parameter, "take", None)
        monkeypatch.setattr(tiers.Routines, "interpreted", None)
        optimizer.step(np.ones(size))
        assert (x == -3).all()

    def test_searches_and_sparse_rows_are_compiled(self, monkeypatch):
        monkeypatch.setattr(tiers.Routines, "interpreted", None)
        monkeypatch.setattr("thalweg.kernels.rows.RowAdder._add_up", None)
        assert tw.minimize(rosenbrock, np.zeros(4), jac=True, bounds=(0, 0.5)).success
        assert tw.Optimizer(np.zeros((4, 2)), "adam").step(([1, 1], np.ones((2, 2))))

    @pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
    def test_large_steps_have_threads(self, set_threads):
        set_threads(2)
        optimizer = tw.Optimizer(np.zeros(300_000), "adam")
        optimizer.step(np.ones(300_000))
        assert optimizer._engine.groups[0].update._job.threads == 2
