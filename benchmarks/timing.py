"""Each contender runs in a fresh process, since threads and the allocator remember who ran last."""

import json
import os
import statistics
import subprocess
import sys
import time

BLAS = {"default": {}, "one": {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}}


def fresh(function, *args, env=None):
    """What `function(*args)` returns in a new process, and the seconds that the process took."""
    name = function.__name__
    script = (
        f"import json; from {function.__module__} import {name}; print(json.dumps({name}(*{args})))"
    )
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - started


def in_turn(contenders, rounds=3, env=None):
    """Run `(function, *args)` for each name, round by round. Gives the medians of what they
    return, a dict of numbers each, with "process" for the whole process."""
    seen = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (function, *args) in contenders.items():
            result, seconds = fresh(function, *args, env=env)
            seen[name].append(result | {"process": seconds})
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in seen.items()
    }


def seconds_a_call(call, budget=0.3):
    """The median over batches, after a warm-up."""
    call()
    started = time.perf_counter()
    call()
    batch = max(1, int(budget / 20 / (time.perf_counter() - started)))
    times = []
    while len(times) < 7 or time.perf_counter() - started < budget:
        before = time.perf_counter()
        for _ in range(batch):
            call()
        times.append((time.perf_counter() - before) / batch)
    return statistics.median(times)


class Timed:
    """A function that counts its calls and its own time."""

    def __init__(self, function):
        self.function, self.calls, self.seconds = function, 0, 0.0

    def __call__(self, x):
        started = time.perf_counter()
        result = self.function(x)
        self.calls += 1
        self.seconds += time.perf_counter() - started
        return result


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def table(title, *header):
    print(f"\n### {title}\n")
    row(*header)
    row(*["---"] * len(header))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
