"""What the stored checkpoints were made from: each run for 10 steps, and the optimizer for 5."""

import numpy as np
from scipy.optimize import rosen

import thalweg as tw

START = [-1.2, 1.0, 0.3]


def replace_rate(run):
    run.record(first=run.x[0])
    if run.step == 4:
        run.lr = tw.schedules.cosine(0.1, 20)


RUNS = {
    "adam": {
        "x0": START,
        "method": tw.NAdam(0.01, average=0.9),
        "callback": [replace_rate, tw.ReduceOnPlateau()],
    },
    "default": {"x0": START},
    "lbfgsb": {"x0": START, "method": tw.LBFGS(3), "bounds": (-2, 0.6)},
    "stages": {"x0": START, "method": [tw.Stage("adam", 3), "bfgs"], "fun": rosen, "jac": None},
}


def optimizer():
    params = {"rows": np.ones((4, 2), np.float32, order="F"), "z": np.ones(2, complex)}
    return tw.Optimizer(params, tw.Adam(average=0.9))


def stepped(opt, rng, steps):
    for _ in range(steps):
        if opt.steps == 2:
            opt.lr = tw.schedules.linear(0.1, 20)
        opt.step(
            {"rows": ([rng.integers(4)], rng.normal(size=(1, 2))), "z": rng.normal(size=2) * 1j}
        )


def fit(**options):
    """Stored after 3 steps."""
    t = np.linspace(0, 4, 30)
    data = 2.5 * np.exp(-1.3 * t) + 0.01 * np.cos(9 * t)
    return tw.least_squares(lambda p: p[0] * np.exp(-p[1] * t) - data, [20.0, 0.1], **options)
