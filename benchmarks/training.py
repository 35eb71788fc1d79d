"""`thalweg.torch` against `torch.optim`, timed right after a backward pass, in float32.

Contenders take turns in one process, for some steps each, since they share torch's threads.
"""

import math
import statistics
import time

import torch

import thalweg.torch as optim
from benchmarks.shapes import SHAPES
from benchmarks.timing import duration, row, table


def parameters(shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]


def matrix_loss(params):
    def loss():
        pairs = zip(params, inputs, strict=True)
        return sum((x @ p.flatten(1).T if p.ndim > 1 else x * p).tanh().sum() for p, x in pairs)

    widths = [math.prod(p.shape[1:]) or 1 for p in params]
    inputs = [torch.randn(8, n, dtype=params[0].dtype) / n**0.5 for n in widths]
    return loss


def race(params, loss, *makers, budget=1.0):
    """The median seconds of each step. A maker takes the parameters, and returns a step."""
    steps, times, ends = [make(params) for make in makers], [[] for _ in makers], math.inf
    while len(times[0]) < 12 or time.perf_counter() < ends:
        for step, seen in zip(steps, times, strict=True):
            for turn in range(4):
                for p in params:
                    p.grad = None
                loss().backward()
                started = time.perf_counter()
                step()
                if turn:
                    seen.append(time.perf_counter() - started)
        ends = min(ends, time.perf_counter() + budget)
    return [statistics.median(seen) for seen in times]


def dense(size, *makers, dtype=torch.float32):
    params = parameters(SHAPES[size], dtype)
    return race(params, matrix_loss(params), *makers)


def stepper(module, name, **settings):
    return lambda params: getattr(module, name)(params, lr=1e-4, **settings).step


def by_hand(params):
    optimizer, values = torch.optim.Adam(params, 1e-4, fused=True), [p.detach() for p in params]
    average = [value.clone() for value in values]

    def step():
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(average, values, 0.001)

    return step


def against(ours, theirs):
    return f"{duration(ours)} ({theirs / ours:.2f}×)"


def fused():
    table("Adam against `fused=True`", "Values", "torch", "Thalweg", '`nonfinite="allow"`')
    makers = stepper(torch.optim, "Adam", fused=True), stepper(optim, "Adam")
    for size in ("1e3", "1e5", "200 × 1,000", "ResNet-18", "GPT-2"):
        theirs, *ours = dense(size, *makers, stepper(optim, "Adam", nonfinite="allow"))
        row(size, duration(theirs), *(against(each, theirs) for each in ours))


def options():
    table("Clip, step and average", "Values", "torch", "Thalweg", "With bf16 state")
    states = None, torch.bfloat16
    makers = [stepper(optim, "Adam", max_grad_norm=1, average=0.999, state_dtype=s) for s in states]
    for size in ("200 × 1,000", "ResNet-18"):
        theirs, *ours = dense(size, by_hand, *makers)
        row(size, duration(theirs), *(against(each, theirs) for each in ours))


def halves():
    table("AdamW in bfloat16", "Values", "torch, fused", "Thalweg")
    makers = stepper(optim, "AdamW"), stepper(torch.optim, "AdamW", fused=True)
    ours, theirs = dense("1e6", *makers, dtype=torch.bfloat16)
    row("1e6", duration(theirs), against(ours, theirs))


def main():
    for part in (fused, options, halves):
        part()
