"""Smooth 100,000 noisy points with Adam, and compare other ways of stepping.

The problem, published with genoxide, is to minimise

    f(x) = Σ (xᵢ − dᵢ)² + λ Σ (xᵢ₊₁ − xᵢ)².

The data d are made from a known answer, so that each run's distance from it can be shown.
"""

import numpy as np

import thalweg as tw

STIFFNESS = 50.0
GTOL = 1e-9
HALVING = tw.schedules.step_decay(0.05, every=500, factor=0.5)


class Smoothing:
    """The problem whose answer is two sine waves plus `noise`."""

    def __init__(self, noise):
        t = np.linspace(0, 1, len(noise))
        self.answer = np.sin(2 * np.pi * t) + 0.3 * np.sin(10 * np.pi * t) + noise
        slopes = np.diff(self.answer)
        self.data = self.answer - STIFFNESS * np.diff(slopes, prepend=0, append=0)

    @classmethod
    def seeded(cls, size=100_000, seed=1):
        return cls(np.random.default_rng(seed).uniform(-0.01, 0.01, size))

    def __call__(self, x):
        misfit, slopes = x - self.data, np.diff(x)
        gradient = 2 * misfit
        pull = 2 * STIFFNESS * slopes
        gradient[:-1] -= pull
        gradient[1:] += pull
        return misfit @ misfit + STIFFNESS * (slopes @ slopes), gradient

    def distance(self, x):
        return np.abs(x - self.answer).max()

    def solve(self, method, **options):
        start = np.zeros_like(self.data)
        return tw.minimize(self, start, method, jac=True, bounds=(-10, 10), gtol=GTOL, **options)


def main():
    problem = Smoothing.seeded()

    def show(step, lr, fun, grad_norm, x):
        print(f"{step:6} {lr:8.4f} {fun:14.6f} {grad_norm:17.1e} {problem.distance(x):9.1e}")

    def every_hundredth(run):
        if run.step % 100 == 0:
            show(run.step, run.lr, run.fun, run.grad_norm, run.x)

    print(f"Smoothing {len(problem.data):,} points with Adam, its rate halved every 500 steps\n")
    print(f"{'step':>6} {'rate':>8} {'loss':>14} {'largest gradient':>17} {'distance':>9}")
    result = problem.solve(tw.Adam(HALVING), callback=every_hundredth)
    show(result.nit, result.history["lr"][-1], result.fun, result.grad_norm, result.x)
    print(f"\n{result.reason}: {result.message}")
    print(f"{result.nit} steps and {result.nfev} evaluations.")

    constant = problem.solve(tw.Adam(0.05), max_steps=result.nit)
    print(f"\nAt a constant rate, the same steps end {problem.distance(constant.x):.1e} away.")
    print(f"{constant.reason}: {constant.message}\n")

    others = {
        "Gradient descent, 0.0049": tw.SGD(0.0049),
        "Momentum 0.9, rate 0.005": tw.SGD(0.005, momentum=0.9),
        "Nesterov 0.9, rate 0.003": tw.SGD(0.003, momentum=0.9, nesterov=True),
        "L-BFGS-B": tw.LBFGS(),
    }
    print(f"{'method':<26} {'steps':>6} {'evaluations':>12} {'distance':>9}  reason")
    for name, method in {"Adam, halved every 500": tw.Adam(HALVING), **others}.items():
        result = problem.solve(method)
        distance = problem.distance(result.x)
        print(f"{name:<26} {result.nit:6} {result.nfev:12} {distance:9.1e}  {result.reason}")


if __name__ == "__main__":
    main()
