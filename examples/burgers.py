"""Solve Burgers' equation with a physics-informed network, by Adam and BFGS, or by least squares.

    u_t + u u_x = ν u_xx   on [−1, 1] × [0, 1],   u(x, 0) = −sin πx,   u(±1, t) = 0

The wave steepens into a front at x = 0. The Cole-Hopf transform gives the exact solution.
"""

import functools
import math

import numpy as np
import torch

import thalweg as tw
import thalweg.torch as optim

VISCOSITY = 0.1 / math.pi


class Wave(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        linear, tanh = torch.nn.Linear, torch.nn.Tanh()
        hidden = linear(2, width), tanh, linear(width, width), tanh, linear(width, width), tanh
        self.net = torch.nn.Sequential(*hidden, linear(width, 1)).double()

    def forward(self, x, t):
        """The initial and boundary values hold by construction."""
        return -torch.sin(math.pi * x) + t * (1 - x * x) * self.net(torch.stack([x, t], -1))[:, 0]


def residual(u, x, t):
    value = u(x, t)
    u_x, u_t = torch.autograd.grad(value.sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    return u_t + value * u_x - VISCOSITY * u_xx


def exact(x, t):
    nodes, weights = np.polynomial.hermite.hermgauss(120)
    y = math.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * t)[:, None] * nodes)
    density = weights * np.exp(-np.cos(y) / (2 * math.pi * VISCOSITY))
    return -(density * np.sin(y)).sum(1) / density.sum(1)


def error(u):
    """In the Euclidean norm over a grid, relative to the solution."""
    x, t = (axis.ravel() for axis in np.meshgrid(np.linspace(-1, 1, 201), np.linspace(0, 1, 51)))
    with torch.no_grad():
        miss = u(torch.from_numpy(x), torch.from_numpy(t)).numpy() - exact(x, t)
    return np.linalg.norm(miss) / np.linalg.norm(exact(x, t))


def solve(method, points=2000, evaluations=2500):
    torch.manual_seed(0)
    u = Wave()
    x, t = torch.quasirandom.SobolEngine(2).draw(points, dtype=torch.float64).T
    x, t = (2 * x - 1).requires_grad_(), t.clone().requires_grad_()

    def loss():
        return residual(u, x, t).square().mean()

    if method is None:
        fit = functools.partial(residual, u)
        result = optim.least_squares(fit, u, args=(x, t), errors=None, max_steps=evaluations // 25)
    else:
        result = optim.minimize(loss, u, method, max_evals=evaluations)
    return result, error(u)


WARM_UP = tw.Stage(tw.Adam(1e-2), steps=500)
METHODS = {
    "Adam": tw.Adam(tw.schedules.cosine(1e-2, 2500)),
    "Adam, then L-BFGS": [WARM_UP, tw.LBFGS(memory=50)],
    "Adam, then BFGS": [WARM_UP, tw.BFGS()],
    "Least squares": None,
}

if __name__ == "__main__":
    print(f"{'method':<20}{'evaluations':>12}{'loss':>10}{'error':>10}{'seconds':>9}")
    for name, method in METHODS.items():
        result, miss = solve(method)
        seconds = result.history["time"][-1]
        print(f"{name:<20}{result.nfev:>12,}{result.fun:>10.1e}{miss:>10.1e}{seconds:>9.1f}")
