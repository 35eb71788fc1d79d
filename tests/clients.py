"""Other libraries' programs, with their host's optimizers and with ours: `make clients`."""

import contextlib
import io
import os
import sys
import time
import warnings
from unittest import mock

import numpy as np
import torch
from sklearn.datasets import load_digits

import thalweg.torch
from thalweg.precompile import precompile

os.environ["DDE_BACKEND"] = "pytorch"
PIXELS, DIGITS = load_digits(return_X_y=True)
PIXELS = (PIXELS / 16).astype("float32")


def deepxde(optim):
    """Adam and then L-BFGS, which it takes from `torch.optim` itself."""
    import deepxde as dde

    dde.config.set_random_seed(0)
    dde.optimizers.set_LBFGS_options(maxiter=2000)
    line = dde.geometry.Interval(-1, 1)
    ends = dde.icbc.DirichletBC(line, lambda x: 0, lambda _, is_on_end: is_on_end)

    def poisson(x, y):
        return dde.grad.hessian(y, x) + np.pi**2 * torch.sin(np.pi * x)

    network = dde.nn.FNN([1, 30, 30, 1], "tanh", "Glorot uniform")
    model = dde.Model(dde.data.PDE(line, poisson, ends, 64, 2), network)
    with mock.patch.multiple(torch.optim, Adam=optim.Adam, LBFGS=optim.LBFGS):
        model.compile("adam", lr=1e-3)
        model.train(iterations=500)
        model.compile("L-BFGS")
        return sum(model.train()[1].loss_train)


def gpytorch(optim):
    """Ten steps of L-BFGS in single precision."""
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x = torch.linspace(0, 1, 300)
    y = torch.sin(6.3 * x) + 0.2 * torch.randn(300)
    model = Process()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    return trained(optimizer, lambda: -likelihood(model(x), y), 10)


def botorch(optim):
    from botorch.models import SingleTaskGP
    from botorch.optim.fit import fit_gpytorch_mll_torch
    from gpytorch.mlls import ExactMarginalLogLikelihood

    x = torch.rand(60, 4, dtype=torch.float64)
    model = SingleTaskGP(x, torch.sin(5 * x).sum(1, keepdim=True))
    likelihood = ExactMarginalLogLikelihood(model.likelihood, model)
    return fit_gpytorch_mll_torch(likelihood, optimizer=optim.Adam, step_limit=300).fval


def classifier():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def skorch(optim, name="AdamW", **settings):
    from skorch import NeuralNetClassifier

    settings = {"lr": 3e-3, "max_epochs": 15, "train_split": None, "verbose": 0} | settings
    loss, optimizer = torch.nn.CrossEntropyLoss, getattr(optim, name)
    net = NeuralNetClassifier(classifier(), criterion=loss, optimizer=optimizer, **settings)
    logits = net.fit(PIXELS, DIGITS).forward(PIXELS)
    return loss()(logits, torch.from_numpy(DIGITS)).item()


def skorch_lbfgs(optim):
    """On minibatches, at a low rate."""
    return skorch(optim, "LBFGS", lr=0.01, max_epochs=2)


def image(optim):
    """As in style transfer: the closure clamps the pixels that it fits."""
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 32, 3)
    features = torch.nn.Sequential(*layers).requires_grad_(False)

    def style(picture):
        flat = features(picture).flatten(1)
        return flat @ flat.T / flat.shape[1]

    def loss():
        with torch.no_grad():
            x.clamp_(0, 1)
        return 1e4 * (style(x) - wanted).square().mean() + (x - content).square().mean()

    content, wanted = torch.rand(3, 64, 64), style(torch.rand(3, 64, 1).round().expand(3, 64, 64))
    x = content.clone().requires_grad_()
    return trained(optim.LBFGS([x]), loss, 10)


def trained(optimizer, loss, steps):
    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    for _ in range(steps):
        optimizer.step(closure)
    return loss().item()


def pyro(optim):
    import pyro
    import pyro.distributions as dist

    def model():
        w = pyro.sample("w", dist.Normal(torch.zeros(64), 1).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=x @ w).to_event(1), obs=y)

    pyro.clear_param_store()
    x, y = torch.from_numpy(PIXELS), torch.from_numpy(DIGITS % 2).float()
    optimizer = pyro.optim.PyroOptim(optim.Adam, {"lr": 0.03})
    guide = pyro.infer.autoguide.AutoNormal(model)
    inference = pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO())
    return np.mean([inference.step() for _ in range(400)][-50:])


def numpyro(optim):
    import jax
    import numpyro
    import numpyro.distributions as dist
    import optax
    from numpyro.infer.autoguide import AutoNormal

    import thalweg.jax

    def model():
        w = numpyro.sample("w", dist.Normal(np.zeros(64), 1).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=PIXELS @ w).to_event(1), obs=DIGITS % 2)

    optimizer = (optax if optim is torch.optim else thalweg.jax).adam(0.03)
    inference = numpyro.infer.SVI(model, AutoNormal(model), optimizer, numpyro.infer.Trace_ELBO())
    return inference.run(jax.random.key(0), 3000, progress_bar=False).losses[-50:].mean().item()


def measured(client, optim):
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        return client(optim), time.perf_counter() - started


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    precompile()
    worse = []
    print("| Client | Host's loss | Ours | Host's time over ours |\n" + "| --- " * 4 + "|")
    for client in (deepxde, gpytorch, botorch, skorch, skorch_lbfgs, image, pyro, numpyro):
        if client.__name__ in sys.argv[1:] or not sys.argv[1:]:
            runs = [measured(client, optim) for optim in (torch.optim, thalweg.torch) * 3]
            (theirs, their_time), (ours, our_time) = np.min(runs[::2], 0), np.min(runs[1::2], 0)
            print(
                f"| {client.__name__} | {theirs:.6g} | {ours:.6g} | {their_time / our_time:.2f} |"
            )
            worse += [client.__name__] * (not ours <= theirs + 1e-3 * abs(theirs))
    sys.exit(f"ended worse: {', '.join(worse)}" if worse else 0)
