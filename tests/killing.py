"""Kill runs with SIGKILL at random moments, and resume them: `python tests/killing.py 200`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from resuming import Minibatches, assert_same

import thalweg as tw

KINDS = "minibatches", "box", "stages", "rate"


def chain(x):
    rise = x[1:] - x[:-1] ** 2
    gradient = 2 * (x - 1)
    gradient[1:] += 200 * rise
    gradient[:-1] -= 400 * rise * x[:-1]
    return (100 * rise**2).sum() + ((x - 1) ** 2).sum(), gradient


def run(kind, folder=None, watch=lambda run: None):
    data, start = Minibatches(), np.random.default_rng(0).normal(size=5000)
    fun, x0, method, callbacks, bounds = {
        "minibatches": (data.loss, start[:5], tw.Adam(0.01, average=0.9), [data], None),
        "box": (chain, start, tw.LBFGS(), [], (-0.5, 0.9)),
        "stages": (
            chain,
            start[:40],
            [tw.Stage("adam", 15), tw.Stage("lbfgs", 15), "bfgs"],
            [],
            None,
        ),
        "rate": (chain, start, tw.Adamax(2), [tw.ReduceOnPlateau(patience=2)], None),
    }[kind]
    files = folder and {"checkpoint": tw.Checkpoint(folder / "run", 0), "trace": folder / "trace"}
    given = {"jac": True, "bounds": bounds, "max_steps": 50, "callback": [*callbacks, watch]}
    return tw.minimize(fun, x0, method, **given, **files or {})


def survivors(runs, root):
    """How many killed runs resumed to the unbroken run's result and trace. Each saves every step,
    so that most are killed in the middle of a write."""
    rng, count = np.random.default_rng(0), 0
    while count < runs:
        kind, folder = KINDS[count % len(KINDS)], Path(tempfile.mkdtemp(dir=root))
        unbroken = run(kind)
        command = [sys.executable, __file__, kind, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
            for _ in range(rng.integers(1, unbroken.nit + 2)):
                child.stdout.readline()
            time.sleep(rng.uniform(0, 0.005))
            child.kill()
            assert not child.stderr.read()
        assert_same(run(kind, folder), unbroken)
        trace = tw.read_trace(folder / "trace")
        for name in ("step", "fun", "lr"):
            np.testing.assert_array_equal(trace[name], unbroken.history[name])
        assert sorted(path.name for path in folder.iterdir()) == ["run", "trace"]
        count += child.returncode != 0
    return count


if __name__ == "__main__":
    if sys.argv[1] in KINDS:
        run(sys.argv[1], Path(sys.argv[2]), lambda run: print(flush=True))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(survivors(int(sys.argv[1]), scratch), "killed runs resumed to the same bits")
