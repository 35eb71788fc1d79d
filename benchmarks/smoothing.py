"""The smoothing run of `make demo`, beside genoxide."""

import time

import numpy as np

from benchmarks.timing import BLAS, Timed, duration, in_turn, row, table


def _problem():
    from examples.smoothing import Smoothing

    return Smoothing.seeded()


def _timed(solve):
    # Loading a library's code counts toward the whole process, not toward the run.
    solve(lambda x: (0.0, np.zeros_like(x)), np.zeros(2))
    objective = Timed(_problem())
    started = time.perf_counter()
    steps = solve(objective, np.zeros(100_000))
    whole = time.perf_counter() - started
    return {"steps": steps, "whole": whole, "outside": (whole - objective.seconds) / steps}


def ours():
    import thalweg as tw

    adam = tw.Adam(tw.schedules.step_decay(0.05, every=500, factor=0.5))
    return _timed(lambda f, x0: tw.minimize(f, x0, adam, jac=True, bounds=(-10, 10), gtol=1e-9).nit)


def genoxide():
    import genoxide as gx

    def halve(running, progress):
        running.learning_rate = 0.05 * 0.5 ** (progress.generation // 500)

    def solve(objective, x0):
        method = gx.FirstOrder(
            gx.Real((-10, 10), length=x0.size),
            learning_rate=0.05,
            gradient_tolerance=1e-9,
            step_tolerance=0.0,
            initial_genome=x0,
            objective="minimize",
        )
        return method.run(objective, gradient=True, generations=15_000, control=halve).generations

    return _timed(solve)


def main():
    table("Smoothing run", "BLAS threads", "Measure", "Thalweg", "genoxide", "Ratio")
    measures = {
        "outside": "a step, outside the objective",
        "whole": "the whole run",
        "process": "the whole process",
    }
    for blas, env in BLAS.items():
        own, peer = in_turn({"ours": (ours,), "peer": (genoxide,)}, 5, env).values()
        assert abs(own["steps"] - peer["steps"]) <= 5, (own, peer)
        for key, name in measures.items():
            row(blas, name, duration(own[key]), duration(peer[key]), f"{peer[key] / own[key]:.1f}")
