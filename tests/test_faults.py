"""Ctrl-C, SIGKILL, errors and a full disk lose nothing."""

import faulthandler
import os
import pickle
import signal
import sys
import threading

import numpy as np
import pytest
from killing import survivors
from problems import rosenbrock
from resuming import Fault, assert_same, failing

import thalweg as tw

START = np.array([-1.2, 1.0, 0.5])
STAGES = [tw.Stage(tw.Adam(0.01, average=0.9), 4), tw.Stage(tw.LBFGS(2), 5)]
RUN = {"fun": rosenbrock, "x0": START, "method": STAGES, "jac": True, "bounds": (-2, 0.9)}


@pytest.fixture(autouse=True)
def _hears_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("method", ["adam", "lbfgs", "bfgs"])
def test_the_result_so_far_can_be_reached_from_an_error(method):
    with pytest.raises(Fault) as raised:
        tw.minimize(failing(rosenbrock, 9), START, method, jac=True)
    result = tw.result_so_far(raised.value)
    assert (result.reason, result.success, result.nfev) == ("stopped", False, 10)
    assert np.array_equal(result.x, tw.minimize(rosenbrock, START, method, jac=True, max_evals=9).x)
    assert result.fun == rosenbrock(result.x)[0] == result.history["fun"][-1]
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), Fault)


def test_by_default_it_is_the_error_at_hand(monkeypatch):
    try:
        tw.minimize(failing(rosenbrock, 3), START, "adam", jac=True)
    except Fault as error:
        monkeypatch.setattr(sys, "last_value", error, raising=False)
        steps = tw.result_so_far().nit
    assert steps == tw.result_so_far().nit == 2
    with pytest.raises(Fault) as raised:
        tw.minimize(failing(rosenbrock, 0), START, jac=True)
    with pytest.raises(ValueError, match="had evaluated its start"):
        tw.result_so_far(raised.value)


def interrupted_at_line(number, times=1, **more):
    """Ctrl-C comes at this line of those that the loop runs. Returns the error, or the count."""
    lines, folder = 0, os.path.dirname(tw.__file__)

    def on_line(frame, event, _):
        nonlocal lines
        lines += event == "line"
        for _ in range(times if event == "line" and lines == number else 0):
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return on_line

    def on_call(frame, *_):
        name = frame.f_code.co_filename
        is_armed = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        is_counted = name.startswith(folder) and "interrupts" not in name and "routines" not in name
        return on_line if is_armed and is_counted else None

    sys.settrace(on_call)
    try:
        tw.minimize(**RUN, **more)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_may_come_at_any_line(times, tmp_path):
    path, unbroken = tmp_path / "run", tw.minimize(**RUN)
    lines = interrupted_at_line(0, checkpoint=path)
    for number in np.random.default_rng(times).integers(1, lines * 0.9, 120):
        path.unlink()
        error = interrupted_at_line(number, times, checkpoint=path)
        assert isinstance(error, KeyboardInterrupt)
        if times == 1 and path.exists():
            so_far = tw.result_so_far(error)
            assert so_far.fun == rosenbrock(so_far.x)[0]
            assert tw.read_checkpoint(path)["step"] == so_far.nit
        assert_same(tw.minimize(**RUN, checkpoint=path), unbroken)


def test_ctrl_c_does_not_wait_for_the_objective():
    def fun(x):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal was held back")

    with pytest.raises(KeyboardInterrupt):
        tw.minimize(fun, START)


def test_a_handler_that_the_callback_sets_stays():
    def set_handler(run):
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    tw.minimize(**RUN, callback=set_handler)
    assert signal.signal(signal.SIGINT, signal.default_int_handler) == signal.SIG_IGN


def test_another_thread_can_keep_a_checkpoint(tmp_path):
    thread = threading.Thread(target=tw.minimize, kwargs=RUN | {"checkpoint": tmp_path / "run"})
    thread.start()
    thread.join()
    assert tw.read_checkpoint(tmp_path / "run")["step"] == 9


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_leaves_the_last_checkpoint_whole(python, tmp_path):
    printed = python(
        f"""
        import os, resource, numpy as np, thalweg as tw
        os.chdir({str(tmp_path)!r})

        def fill_the_disk(run):
            if run.step == 4:
                resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

        try:
            tw.minimize(
                lambda x: (x @ x, 2 * x), np.ones(1000), "adam", jac=True,
                callback=fill_the_disk, checkpoint=tw.Checkpoint("run", seconds=0),
            )
        except OSError as error:
            print(tw.result_so_far().nit, "could not write" in str(error), os.listdir())
        """
    )
    assert printed == "4 True ['run']"
    assert tw.read_checkpoint(tmp_path / "run")["step"] == 3


def test_killed_runs_resume_to_the_same_bits(tmp_path):
    assert survivors(4, tmp_path) == 4


@pytest.mark.skipif(os.name != "posix", reason="faulthandler.register is missing")
@pytest.mark.parametrize("name", ["SIGALRM", "SIGTERM", "SIGINT"])
def test_a_handler_in_front_of_pythons_stays_during_a_run_and_after_it(name, tmp_path):
    number, heard = getattr(signal, name), []
    before = signal.signal(number, lambda *_: heard.append(1))
    with (tmp_path / "dumps").open("w") as dumps:
        faulthandler.register(number, dumps, all_threads=False, chain=True)
        try:
            tw.minimize(**RUN, callback=lambda run: run.step == 2 and signal.raise_signal(number))
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
            signal.signal(number, before)
    assert (tmp_path / "dumps").read_text().count("most recent call first") == len(heard) == 2
