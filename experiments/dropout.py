"""Section 6.2: two hidden layers of 1,000 ReLUs with dropout, on MNIST."""

import time
from itertools import product

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import thalweg.torch as optim
from experiments import data
from experiments.methods import METHODS
from experiments.networks import device_of, fit, tensors
from experiments.runner import BATCH, table

GUESSES = {"Adam": 1e-3, "AdaGrad": 0.01, "RMSProp": 3e-4, "Nesterov": 0.1, "AdaDelta": 1}


class Classifier:
    batch = BATCH

    def __init__(self, lab, seed):
        torch.manual_seed(seed)
        self.x, self.y, self.test_x, self.test_y = tensors(lab)
        self.rows = len(self.y)
        width = lab.pick(20, 1000, 1000)
        self.net = nn.Sequential(
            *(nn.Dropout(0.2), nn.Linear(784, width), nn.ReLU()),
            *(nn.Dropout(0.5), nn.Linear(width, width), nn.ReLU()),
            *(nn.Dropout(0.5), nn.Linear(width, 10)),
        ).to(device_of(lab))

    def loss(self, rows):
        return cross_entropy(self.net.train()(self.x[rows]), self.y[rows])

    @torch.no_grad()
    def held_out(self):
        return cross_entropy(self.net.eval()(self.test_x), self.test_y).item()

    @torch.no_grad()
    def accuracy(self):
        return (self.net.eval()(self.test_x).argmax(1) == self.test_y).double().mean().item()


def train(lab, method, epochs, rate, seed):
    model, rule = Classifier(lab, seed), METHODS[method](rate, average=0.99, nonfinite="allow")
    optimizer = optim.RuleOptimizer(model.net.parameters(), rule)
    result = fit(lab, optimizer, model.loss, epochs, seed) | {"accuracy": model.accuracy()}
    with optimizer.averaged():
        return result | {"accuracy of the average": model.accuracy()}


def time_epochs(lab, rounds):
    makers = {
        "thalweg.torch.Adam": optim.Adam,
        "torch.optim.Adam": torch.optim.Adam,
        "torch.optim.Adam, fused": lambda params: torch.optim.Adam(params, fused=True),
    }
    models = {name: Classifier(lab, 0) for name in makers}
    optimizers = {name: make(models[name].net.parameters()) for name, make in makers.items()}
    seconds = {name: np.zeros((rounds, 2)) for name in makers}
    for epoch, batches in enumerate(lab.epochs(rounds, np.random.default_rng(0))):
        # Short turns, so that a busy spell of the machine falls on all alike.
        for first, name in product(range(0, len(batches), 10), makers):
            for rows in batches[first : first + 10]:
                started = now(lab)
                optimizers[name].zero_grad()
                models[name].loss(torch.from_numpy(rows)).backward()
                ready = now(lab)
                optimizers[name].step()
                seconds[name][epoch] += now(lab) - np.array([started, ready])
    return {"seconds": {name: np.median(each, 0).tolist() for name, each in seconds.items()}}


def now(lab):
    if device_of(lab) == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def epochs_of(lab):
    return lab.pick(1, 2, 200)


def main(lab):
    lab.load(data.mnist)
    methods = {m: lab.best(train, g, method=m, epochs=epochs_of(lab)) for m, g in GUESSES.items()}
    lab.report({"MLP with dropout on MNIST": methods})
    seconds = lab.run(time_epochs, rounds=lab.pick(1, 3, 5))["seconds"]
    rows = [(name, *(f"{part:.2f}" for part in parts)) for name, parts in seconds.items()]
    table("One epoch", ("Optimizer", "Seconds", "Of those, in the step"), rows)
