"""Adam's successors beside it, each at its best rate, by steps and by seconds."""

import contextlib
import math

import numpy as np
import torch

import thalweg.torch as optim
from experiments import data
from experiments.dropout import Classifier, now
from experiments.language import Characters, Tuning
from experiments.peers import QuickMuon
from experiments.runner import table

SETTINGS = {"betas": (0.9, 0.95), "weight_decay": 0.1}
PAIR = "torch's Muon and AdamW"
BASELINE, FREE, SMALL = "torch's fused AdamW", "Schedule-free AdamW", "AdamW, 8 bits"
MODELS = {"MLP": Classifier, "transformer": Characters, "distilgpt2": Tuning}
WARMUP = 30


def torchs_pair(net, rate):
    hidden, rest = (group["params"] for group in optim.Muon(net).param_groups)
    return [
        QuickMuon(hidden, rate, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, rate, fused=True, **SETTINGS),
    ]


MAKERS = {
    BASELINE: lambda net, rate: [torch.optim.AdamW(net.parameters(), rate, fused=True, **SETTINGS)],
    PAIR: torchs_pair,
    "Muon": lambda net, rate: [optim.Muon(net, rate)],
    "SOAP": lambda net, rate: [optim.SOAP(net, rate, weight_decay=0.1)],
    "Adafactor": lambda net, rate: [optim.Adafactor(net, rate)],
    FREE: lambda net, rate: [
        optim.ScheduleFreeAdamW(net.parameters(), rate, warmup_steps=WARMUP, **SETTINGS)
    ],
    SMALL: lambda net, rate: [optim.AdamW(net.parameters(), rate, state_dtype="int8", **SETTINGS)],
}
DECAYS = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def train(lab, model, method, steps, rate, seed, decay="linear"):
    """The held-out loss at the end, and the seconds after the first step, which may compile."""
    task, rng = MODELS[model](lab, seed), np.random.default_rng(seed)
    optimizers = MAKERS[method](task.net, rate)
    for step in range(steps):
        share = min((step + 1) / WARMUP, 1) * DECAYS[decay](step / steps)
        task.net.zero_grad()
        task.loss(torch.from_numpy(rng.integers(task.rows, size=task.batch))).backward()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate if method == FREE else rate * share
            optimizer.step()
        if not step:
            started = now(lab)
    seconds = now(lab) - started
    with optimizer.averaged() if method == FREE else contextlib.nullcontext():
        return {"cost": [task.held_out()], "seconds": seconds}


def best(lab, guess, **settings):
    """The rate, the loss and the seconds."""
    found = lab.best(train, guess, lab.pick((0,), (0,), (0, 1, 2)), **settings)
    return found.rate, *(np.median(found.finals(name)) for name in ("cost", "seconds"))


def compare(lab, axes, model, steps, guess):
    methods = [method for method in MAKERS if model != "MLP" or method != PAIR]
    guesses = {method: 3 * guess if method == "Adafactor" else guess for method in methods}
    found = {m: best(lab, own, model=model, method=m, steps=steps) for m, own in guesses.items()}
    rows = [(m, f"{rate:g}", f"{loss:.3f}", f"{s:.1f}") for m, (rate, loss, s) in found.items()]
    table(
        f"The {model}, in {steps} steps", ("Method", "Best rate", "Held-out loss", "Seconds"), rows
    )
    for method, (_, loss, seconds) in found.items():
        axes.plot(seconds, loss, "o", color=f"C{list(MAKERS).index(method)}", label=method)
    axes.set(title=f"{model}, {steps} steps", xlabel="seconds", ylabel="held-out loss", xlim=0)
    return {method: rate for method, (rate, *_) in found.items()}


def race(lab, rates, steps):
    """The shortest run, in twelfths of AdamW's, that ends no higher than AdamW's does."""
    rate, goal, allowed = best(
        lab, rates[BASELINE], model="transformer", method=BASELINE, steps=steps
    )
    rows = [(BASELINE, f"{steps}", f"{goal:.3f}", f"{allowed:.1f}", "")]
    for method in (PAIR, "Muon", "SOAP"):
        for length in (steps * twelfths // 12 for twelfths in range(5, 13)):
            settings = {"model": "transformer", "method": method, "steps": length}
            run = lab.run(train, **settings, rate=rates[method], seed=0)
            if (loss := run["cost"][-1]) <= goal:
                break
        sooner = f"{allowed / run['seconds']:.2f}" if loss <= goal else "never"
        rows.append((method, f"{length}", f"{loss:.3f}", f"{run['seconds']:.1f}", sooner))
    header = "Method", "Steps", "Held-out loss", "Seconds", "Times sooner"
    table(f"To the loss of AdamW at its best rate, {rate:g}", header, rows)


def without_a_horizon(lab, rates, lengths):
    rows = []
    for steps in lengths:
        settings = {"model": "transformer", "steps": steps}
        _, tuned, _ = best(lab, rates[BASELINE], **settings, method=BASELINE, decay="cosine")
        (free,) = lab.run(train, **settings, method=FREE, rate=rates[FREE], seed=0)["cost"]
        rows.append((f"{steps}", f"{tuned:.3f}", f"{free:.3f}", f"{free / tuned - 1:+.1%}"))
    header = "Steps", "Cosine, tuned for each", "Schedule-free, at one rate", "Difference"
    table("Held-out loss with no horizon", header, rows)


def tuning(lab):
    settings = {"model": "distilgpt2", "steps": 60, "rate": 1e-4, "seed": 0}
    rows = [
        (m, f"{lab.run(train, method=m, **settings)['cost'][-1]:.4f}") for m in (BASELINE, SMALL)
    ]
    table("Tuning distilgpt2 for 60 steps", ("Method", "Held-out loss"), rows)


def main(lab):
    figure, (left, right) = lab.figure(2)
    lab.load(data.mnist)
    compare(lab, left, "MLP", lab.pick(2, 100, 5000), 0.01)
    lab.load(data.imdb_characters)
    steps = lab.pick(3, 300, 3000)
    rates = compare(lab, right, "transformer", steps, 0.1)
    race(lab, rates, 2 * steps)
    without_a_horizon(lab, rates, (steps // 2, steps, 2 * steps))
    if lab.size != "tiny":
        tuning(lab)
    right.legend(frameon=False, fontsize="small")
    lab.save(figure)
