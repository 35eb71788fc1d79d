"""Section 6.2: Adam against SFO, on the MLP with L2 and no dropout.

First SFO is checked on a convex problem, where its paper promises linear convergence.
"""

import time

import numpy as np
import torch
from scipy.special import expit
from torch import nn
from torch.nn.functional import cross_entropy

import thalweg as tw
import thalweg.torch as optim
from experiments import data
from experiments.networks import device_of, tensors
from experiments.runner import SEEDS, curves, spread, table
from experiments.sfo import SFO

L2 = 1e-4


def convex(lab, passes, seed, terms=20, size=200):
    """Logistic regression whose features differ in scale: how far each method is from the least."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(terms, 200, size)) * np.geomspace(1, 0.03, size)
    features *= np.sign(features @ rng.normal(size=size) + rng.logistic(size=(terms, 200)))[
        ..., None
    ]

    def term(i, w):
        rows = features[i].reshape(-1, size)
        slope = -expit(-rows @ w) @ rows / len(rows)
        return np.logaddexp(0, -rows @ w).mean() + L2 / 2 * w @ w, slope + L2 * w

    start, sfo = np.zeros(size), SFO(term, terms, np.zeros(size), rng)
    sfo.run_until(passes)
    least, batch = (
        tw.minimize(lambda w: term(..., w), start, method, jac=True, max_evals=n).fun
        for method, n in ((tw.LBFGS(), None), (tw.LBFGS(10), passes))
    )
    return {"SFO": term(..., sfo.x)[0] - least, "L-BFGS": batch - least}


class Network:
    def __init__(self, lab, images, seed):
        torch.manual_seed(seed)
        self.x, self.y = (part[:images] for part in tensors(lab)[:2])
        hidden = nn.Linear(784, 1000), nn.ReLU(), nn.Linear(1000, 1000), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Linear(1000, 10)).to(device_of(lab))
        self.params = list(self.net.parameters())
        self.curve, self._since = {"seconds": [], "cost": []}, time.perf_counter()

    def vector(self):
        return nn.utils.parameters_to_vector(self.params).detach().cpu().numpy()

    def move_to(self, vector):
        nn.utils.vector_to_parameters(torch.from_numpy(vector).to(self.x.device), self.params)

    def misfit(self, rows):
        self.net.zero_grad()
        (value := cross_entropy(self.net(self.x[rows]), self.y[rows])).backward()
        return value.item()

    def term(self, rows, vector):
        self.move_to(vector)
        value = self.misfit(rows) + L2 / 2 * np.square(vector).sum(dtype=float)
        gradient = nn.utils.parameters_to_vector(p.grad for p in self.params).cpu().numpy()
        return value, gradient + L2 * vector

    @torch.no_grad()
    def note(self):
        """The cost over all images, with the clock stopped."""
        self.curve["seconds"].append(time.perf_counter() - self._since)
        misfit = cross_entropy(self.net(self.x), self.y).item()
        self.curve["cost"].append(misfit + L2 / 2 * np.square(self.vector()).sum(dtype=float))
        self._since = time.perf_counter() - self.curve["seconds"][-1]


def adam(lab, images, epochs, rate, seed):
    model, steps = Network(lab, images, seed), 0
    optimizer = optim.Adam(model.params, rate, weight_decay=L2, nonfinite="allow")
    for batches in lab.epochs(epochs, np.random.default_rng(seed), len(model.y)):
        for rows in batches:
            model.misfit(rows)
            optimizer.step()
        steps += len(batches)
        model.note()
    return model.curve | {"steps": steps}


def sfo(lab, images, epochs, terms, seed):
    model, rng = Network(lab, images, seed), np.random.default_rng(seed)
    parts = np.array_split(rng.permutation(len(model.y)), terms)
    optimizer = SFO(lambda i, vector: model.term(parts[i], vector), terms, model.vector(), rng)
    for passes, _ in enumerate(lab.epochs(epochs, rng), 1):
        optimizer.run_until(passes)
        model.move_to(optimizer.x)
        model.note()
    return model.curve | {"steps": optimizer.steps}


def main(lab):
    rows = []
    for passes in lab.pick((1,), (10, 20, 40), (10, 20, 40)):
        runs = [lab.run(convex, passes=passes, seed=seed) for seed in SEEDS]
        rows.append(
            (f"{passes}", *(spread([r[m] for r in runs], ".0e") for m in ("SFO", "L-BFGS")))
        )
    table("Above the minimum of a convex problem", ("Passes", "SFO", "L-BFGS"), rows)

    lab.load(data.mnist)
    images, epochs, terms = lab.pick((64, 2, 2), (10_240, 10, 20), (60_000, 100, 100))
    best = lab.best(adam, 1e-3, images=images, epochs=epochs)
    others = [lab.run(sfo, images=images, epochs=epochs, terms=terms, seed=seed) for seed in SEEDS]
    (figure, (axes,)), rows = lab.figure(1), []
    for name, runs in ((f"Adam, rate {best.rate:g}", best.runs), ("SFO", others)):
        costs = [r["cost"] for r in runs]
        curves(axes, range(1, epochs + 1), costs, name)
        steps, seconds = np.median([(r["steps"], r["seconds"][-1]) for r in runs], 0)
        timings = f"{seconds:.0f}", f"{1000 * seconds / steps:.0f}"
        rows.append((name, spread([c[-1] for c in costs]), f"{steps:.0f}", *timings))
    axes.set(xlabel="passes over the data", ylabel="training cost", yscale="log")
    axes.legend(frameon=False)
    header = "Method", "Training cost", "Steps", "Seconds", "Milliseconds a step"
    table(f"After {epochs} passes", header, rows)
    lab.save(figure)
