"""Files that several runs meet in: no row is lost, and no job gets another's answer."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from problems import distance_to, rosenbrock, value_only
from resuming import Fault, Minibatches, assert_same, failing

import thalweg as tw
from thalweg.record import trace, user_state
from thalweg.storage import file

START = np.array([-1.2, 1.0])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(x0=START, method="adam", fun=rosenbrock, **more):
    return tw.minimize(fun, x0, method, **{"jac": True, "max_steps": 20} | more)


def steps():
    return tw.read_trace("trace")["step"].tolist()


class TestOneTraceOfTwoRuns:
    def script(self, first_steps=20, call=-1):
        first = fit(max_steps=first_steps, checkpoint="first", trace="trace")
        fun = failing(rosenbrock, call)
        return fit(first.x, "lbfgs", fun, max_steps=None, checkpoint="second", trace="trace")

    def test_running_the_script_again_changes_nothing(self):
        result, content = self.script(), Path("trace").read_bytes()
        assert_same(self.script(), result)
        assert Path("trace").read_bytes() == content
        assert steps() == list(range(21 + result.nit))
        assert list(tw.read_trace("trace")) == list(result.history)

    @pytest.mark.parametrize("call", [1, 9])
    def test_the_second_replaces_its_own_rows_after_a_kill(self, call):
        with pytest.raises(Fault):
            self.script(call=call)
        earlier = Path("second").read_bytes()
        self.script()
        Path("second").write_bytes(earlier)
        assert 20 + self.script().nit == steps()[-1] == len(steps()) - 1

    def test_the_first_cannot_go_on_over_the_second(self):
        self.script()
        content = Path("trace").read_bytes()
        with pytest.raises(FileExistsError, match="another run after step 20"):
            self.script(first_steps=30)
        assert Path("trace").read_bytes() == content


def test_going_on_with_a_trace_reads_only_its_ends(monkeypatch):
    x, parsed, lines = fit(max_steps=500, trace="trace").x, trace.parsed, []
    monkeypatch.setattr(trace, "parsed", lambda line: lines.append(line) or parsed(line))
    fit(x, trace="trace")
    assert len(lines) < 10


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
@pytest.mark.parametrize("room", [9_000, 20_000, 60_000])
def test_a_full_disk_loses_no_row(room, python):
    """Only the trace meets the limit, so the checkpoint gets ahead of it."""
    script = """
        import resource, numpy as np, thalweg as tw
        from thalweg.record import history
        history.MAX_ROWS = 10
        run = dict(method="adam", jac=True, max_steps=1000, trace="trace", checkpoint="run")
        tw.minimize(lambda x: (x @ x, 2 * x), np.ones(2), **run | dict(max_steps=0))
        from thalweg.record.trace_writer import TraceWriter
        flush, most = TraceWriter.flush, resource.RLIM_INFINITY
        def limited(*given, **more):
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, most))
            try:
                flush(*given, **more)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        TraceWriter.flush = limited
        for _ in range(2):
            try:
                tw.minimize(lambda x: (x @ x, 2 * x), np.ones(2), **run)
            except OSError:
                print(tw.read_checkpoint("run")["step"] > tw.read_trace("trace")["step"][-1])
    """
    assert python(script.format(room=room)).split() == ["True"] * 2
    given = {"x0": np.ones(2), "fun": distance_to(0), "max_steps": 1000}
    fit(**given, trace="trace", checkpoint="run")
    assert steps() == list(range(1001))
    np.testing.assert_allclose(tw.read_trace("trace")["fun"], fit(**given).history["fun"])


@pytest.mark.parametrize("checkpoint", [None, "run"])
@pytest.mark.parametrize("length", [1, 9, 40, 130])
def test_a_first_line_that_was_cut_off_blocks_nothing(length, checkpoint):
    fit(max_steps=0, trace="trace", checkpoint=checkpoint)
    os.truncate("trace", length)
    fit(trace="trace", checkpoint=checkpoint)
    assert steps() == list(range(21))


@pytest.mark.parametrize("newline", ["", "\n", "\r\n"])
class TestAnEditedLastLine:
    def edit(self, ending):
        x = fit(trace="trace").x
        Path("trace").write_bytes(Path("trace").read_bytes()[:-2] + ending.encode())
        return x

    def test_a_comma_after_it_does_no_harm(self, newline):
        x = self.edit("}," + newline)
        assert steps() == list(range(21))
        fit(x, trace="trace")
        assert steps() == list(range(41))

    @pytest.mark.parametrize("ending", [",}", "};", "} # the end", "}\nthe end"])
    def test_any_other_change_is_named_and_kept(self, ending, newline):
        x, content = self.edit(ending + newline), Path("trace").read_bytes()
        with pytest.raises(ValueError, match=r"line 2[12] is not a step"):
            steps()
        with pytest.raises(FileExistsError, match="damaged"):
            fit(x, trace="trace")
        assert Path("trace").read_bytes() == content


def wells(centre):
    """Least at `centre` ± 1."""
    return lambda x: (
        (((x - centre) ** 2 - 1) ** 2).sum(),
        4 * (x - centre) * ((x - centre) ** 2 - 1),
    )


class TestAnotherJob:
    @pytest.mark.parametrize("callback", [None, lambda _: None])
    @pytest.mark.parametrize("first_steps", [3, 5000])
    @pytest.mark.parametrize("jac", [True, None])
    @pytest.mark.parametrize("method", ["lbfgs", "bfgs", tw.SGD(0.05)])
    def test_new_data_from_a_new_start_is_refused(self, method, jac, first_steps, callback):
        def job(centre, x0, steps):
            fun = wells(centre) if jac else value_only(wells(centre))
            return fit(
                [x0], method, fun, jac=jac, max_steps=steps, callback=callback, checkpoint="run"
            )

        job(0, 1.5, first_steps)
        content = Path("run").read_bytes()
        with pytest.raises(tw.CheckpointError, match="holds another job"):
            job(0.1, -1.5, 5000)
        assert Path("run").read_bytes() == content

    @pytest.mark.parametrize("method", ["lbfgs", "adam"])
    def test_a_random_start_alone_resumes(self, method):
        with pytest.raises(Fault):
            fit(method=method, fun=failing(rosenbrock, 9), checkpoint="run")
        assert_same(fit(-START, method, checkpoint="run"), fit(method=method))

    def test_so_do_minibatches_that_the_objective_draws(self):
        def train(x0, steps, **more):
            data = Minibatches()
            return fit(np.full(5, x0), fun=data.loss, callback=data, max_steps=steps, **more)

        for x0, steps in ((0, 0), (1, 5), (2, 9)):
            resumed = train(x0, steps, checkpoint="run")
        assert_same(resumed, train(0, 9))

    @pytest.mark.parametrize("call", [-1, 5, 6])
    def test_and_those_that_a_callback_takes_in_turn(self, call):
        def train(x0, steps, call=-1, **more):
            target = np.zeros(1)
            fun = failing(distance_to(target), call)
            return fit(
                [x0], fun=fun, callback=lambda r: target.fill(r.step % 4), max_steps=steps, **more
            )

        with pytest.raises(Fault) if call > 0 else contextlib.nullcontext():
            train(9, 8, call, checkpoint="run")
        assert_same(train(7, 12, checkpoint="run"), train(9, 12))

    @pytest.mark.parametrize(
        "method",
        [
            lambda lr: tw.Adam(lambda step: lr),
            lambda lr: tw.Adam(lambda step: lr if step == 7 else 0.1),
            lambda lr: tw.Adam(0.1, (tw.schedules.warmup(lambda step: lr, 3), 0.9)),
            lambda lr: [tw.Stage("sgd", 2), tw.Stage(tw.Adam(lambda step: ([lr] * 18)[step]), 30)],
        ],
    )
    def test_a_function_is_compared_by_its_values(self, method):
        first = fit(method=method(0.01), checkpoint="run")
        assert_same(fit(method=method(0.01), checkpoint="run"), first)
        with pytest.raises(tw.CheckpointError, match=r"another schedule for (lr|betas)"):
            fit(method=method(0.02), checkpoint="run")

    def test_only_by_those_that_were_used(self):
        def method(rates):
            return tw.Adam(lambda step: rates[step])

        fit(method=method([0.1] * 20), checkpoint="run")
        longer = {"method": method([0.1] * 20 + [0.01] * 9), "max_steps": 25}
        assert_same(fit(**longer, checkpoint="run"), fit(**longer))

    def test_and_so_in_an_optimizer(self):
        def optimizer(late):
            return tw.Optimizer(np.zeros(1), tw.SGD(lambda step: late if step > 2500 else 1))

        first = optimizer(0.5)
        for _ in range(3000):
            first.step(np.ones(1))
        first.save("run")
        optimizer(0.5).load("run")
        with pytest.raises(
            tw.CheckpointError, match=r"at step 2502 it gave 0\.5, where this gives"
        ):
            optimizer(0.25).load("run")


class TestTwoWriters:
    WAITING = """
import sys, thalweg as tw
wait = lambda run: run.step == 3 and (print(flush=True), sys.stdin.read())
tw.minimize(lambda x: (x @ x, 2 * x), [1.0], "adam", jac=True, callback=wait, **{})
"""

    @pytest.mark.parametrize("files", [{"checkpoint": "run"}, {"trace": "trace"}])
    def test_a_second_process_is_refused_until_the_first_is_killed(self, files):
        command, pipe = [sys.executable, "-c", self.WAITING.format(files)], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as first:
            first.stdout.readline()
            with pytest.raises(BlockingIOError, match="another run is writing"):
                fit([1.0], fun=pytest.fail, **files)
            first.kill()
        Path("trace").unlink(missing_ok=True)
        assert fit([1.0], fun=distance_to(0), **files).nit == 20
        assert os.listdir() == list(files.values())

    def test_so_is_a_second_in_the_same_process_by_another_name(self):
        with pytest.raises(BlockingIOError):
            fit(checkpoint="run", callback=lambda _: fit(trace=Path("run").absolute()))


@pytest.mark.parametrize("content", [b"my notes\n", b"\0" * 99, None])
def test_an_optimizer_replaces_only_its_own_kind_of_file(content):
    optimizer, path = tw.Optimizer(np.zeros(1), "adam"), Path("run")
    path.write_bytes(content) if content else fit(checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="was not replaced"):
        optimizer.save(path)
    assert path.read_bytes() == before
    path.write_bytes(b"")
    for epoch in (1, 2):
        optimizer.save(path, epoch=epoch)
    assert optimizer.load(path) == {"epoch": 2}


def test_files_stay_where_they_were_named(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    fit(fun=lambda x: os.chdir(tmp_path / "elsewhere") or rosenbrock(x), trace="a", checkpoint="b")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b", "elsewhere"]


class TestSpawning:
    @pytest.mark.parametrize("seed", [1, [2, 3], 2**100, np.arange(3), None])
    @pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937])
    def test_a_generator_has_the_children_that_it_would_have_had(self, kind, seed):
        rng = np.random.Generator(kind(seed)).spawn(2)[1]
        rng.spawn(3)
        file.write("run", {"rng": rng})
        assert tw.read_checkpoint("run")["rng"].spawn(1)[0].random() == rng.spawn(1)[0].random()

    def test_so_in_a_resumed_run(self):
        def draw(run):
            run.record(
                drawn=run.user.setdefault("rng", np.random.default_rng(7)).spawn(1)[0].random()
            )

        fit(callback=draw, max_steps=9, checkpoint="run")
        assert_same(fit(callback=draw, checkpoint="run"), fit(callback=draw))

    def test_those_that_were_saved_with_no_seed_have_children_of_their_own(self):
        def child(seed):
            tree = {"$generator": np.random.default_rng(seed).bit_generator.state}
            return file.unpack(json.loads(json.dumps(tree)), {}).spawn(1)[0].random()

        assert child(1) == child(1) != child(2)


ITEMS = {
    "numbers": lambda run: run.fun,
    "records": lambda run: {"step": run.step, "ends": (run.x[0], run.x[-1])},
    "points": lambda run: run.x,
}


class TestAGrowingList:
    @pytest.mark.parametrize("item", ITEMS.values(), ids=ITEMS)
    def test_each_item_is_copied_and_checked_about_once(self, item, monkeypatch):
        calls = []
        for name in ("copied", "require_storable"):
            inner = getattr(user_state, name)
            monkeypatch.setattr(user_state, name, lambda *a, f=inner: calls.append(1) or f(*a))
        fit(
            callback=lambda r: r.user.setdefault("seen", []).append(item(r)),
            max_steps=1000,
            checkpoint="run",
        )
        assert len(calls) < 20 * 1000
        assert len(tw.read_checkpoint("run")["user"]["seen"]) == 1000

    @pytest.mark.parametrize("make", [lambda: [0], lambda: np.zeros(1), lambda: np.zeros(2)])
    def test_a_change_to_an_early_item_is_still_seen(self, make):
        def count(run):
            seen = run.user.setdefault("seen", [])
            seen.append(make())
            seen[run.step // 2][0] += 1
            run.record(total=sum(item[0] for item in seen))

        fit(callback=count, max_steps=50, checkpoint="run")
        assert_same(
            *(fit(callback=count, max_steps=60, **more) for more in ({"checkpoint": "run"}, {}))
        )

    def test_the_limit_on_arrays_that_must_be_copied(self, monkeypatch):
        monkeypatch.setattr(user_state, "MAX_COPIED_ARRAYS", 5)
        with pytest.raises(ValueError, match="user/seen has over 5 writable arrays"):
            fit(callback=lambda r: r.user.setdefault("seen", []).append(r.x + 0), checkpoint="run")
        assert tw.read_checkpoint("run")["step"] == 5
