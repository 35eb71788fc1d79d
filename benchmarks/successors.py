"""A step of Adam's successors, and one with 8-bit state, beside the fastest of torch's."""

import functools
import time

import numpy as np
import torch

import thalweg as tw
import thalweg.jax
import thalweg.torch as optim
from benchmarks import everything, jitted
from benchmarks.shapes import SHAPES, gpt2
from benchmarks.timing import duration, row, seconds_a_call, table
from benchmarks.training import against, dense, parameters, stepper
from experiments.peers import QuickMuon

MODELS = {
    "A layer of GPT-2": gpt2(layers=1)[2:],
    "A transformer of width 64": gpt2(64, 4)[2:],
    "500 × 4,096": SHAPES["500 × 4,096"],
}


def torchs_pair(params):
    matrices, rest = ([p for p in params if (p.ndim == 2) == own] for own in (True, False))
    pair = [QuickMuon(matrices, 1e-4)]
    pair += [torch.optim.AdamW(rest, 1e-4, fused=True)] if rest else []
    return lambda: [optimizer.step() for optimizer in pair]


def with_a_vector(make):
    """Given matrices alone, our Muon would round as torch's does."""
    return lambda params: make([*params, torch.zeros(1)])


def least_seconds(shapes, *makers):
    """These steps are long enough that it does not matter what ran before them."""
    params = parameters(shapes)
    for param in params:
        param.grad = torch.randn_like(param)
    steps, times = [make(params) for make in makers], []
    for _ in range(4):
        marks = [time.perf_counter()]
        for step in steps:
            step()
            marks.append(time.perf_counter())
        times.append(torch.tensor(marks, dtype=torch.float64).diff())
    return torch.stack(times).amin(0).tolist()


def fronts(rule, shapes):
    """The seconds of a step through NumPy, torch and JAX."""
    arrays = [np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes]
    tensors = list(map(torch.tensor, arrays))
    for tensor in tensors:
        tensor.grad = tensor.clone()
    steps = (
        functools.partial(tw.Optimizer(list(map(np.copy, arrays)), rule).step, arrays),
        optim.RuleOptimizer(tensors, rule).step,
        jitted.stepper(thalweg.jax.wrap(rule), shapes),
    )
    return [seconds_a_call(step, 0.05) for step in steps]


def main():
    from torchao.optim import AdamW8bit

    sizes = {"small": everything.SHAPES["small"], "large": [(509, 601), (601,), (601, 487)]}
    columns = (f"{front}, {size}" for size in sizes for front in ("NumPy", "torch", "JAX"))
    table("A step through each front end", "Rule", *columns)
    rules = {
        name: getattr(tw, name)() for name in ("Muon", "SOAP", "Adafactor", "ScheduleFreeAdamW")
    }
    for name, rule in (rules | {"AdamW, 8 bits": tw.AdamW(state_dtype="int8")}).items():
        row(name, *(duration(each) for shapes in sizes.values() for each in fronts(rule, shapes)))
    table("A step on whole matrices", "Work", "torch", "Thalweg")
    peers = {"Muon": torchs_pair, "Adafactor": stepper(torch.optim, "Adafactor")}
    for name, peer in peers.items():
        for label, shapes in MODELS.items():
            theirs, ours = least_seconds(shapes, peer, with_a_vector(stepper(optim, name)))
            row(f"{name}: {label}", duration(theirs), against(ours, theirs))
    table("AdamW with 8-bit state, on 3e7 values", "Peer", "Its step", "Thalweg")
    peers = {
        "torch, fused": stepper(torch.optim, "AdamW", fused=True),
        "torchao's AdamW8bit": lambda params: AdamW8bit(params, 1e-4).step,
    }
    ours, *times = dense("3e7", stepper(optim, "AdamW", state_dtype="int8"), *peers.values())
    for name, theirs in zip(peers, times, strict=True):
        row(name, duration(theirs), against(ours, theirs))
