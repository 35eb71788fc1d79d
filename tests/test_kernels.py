"""Threads and processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thalweg as tw

JOB = """
    import sys
    import numpy as np
    import thalweg as tw

    def job(_=None):
        x = np.linspace(1, 2, 300_000)
        optimizer = tw.Optimizer(x, tw.Adam(0.1, max_grad_norm=1))
        for _ in range(3):
            optimizer.step(x * x)
        return float(x.sum())
"""


def job(seed):
    rng = np.random.default_rng(seed)
    params = [rng.standard_normal(size, "f4") for size in (250_001, 17, 90_000)]
    optimizer = tw.Optimizer(params, tw.Adam(0.1, max_grad_norm=1))
    for _ in range(20):
        optimizer.step([p * p for p in params])
    return np.concatenate(params).tobytes()


def test_the_same_bits_for_any_number_of_threads(set_threads):
    results = set()
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.add(job(0))
    assert len(results) == 1


def test_python_threads_get_the_serial_results(set_threads):
    set_threads(3)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(job, range(8))) == list(map(job, range(8)))


def test_threads_that_share_an_optimizer_lose_no_step():
    x = np.zeros(100_000)
    optimizer = tw.Optimizer(x, tw.SGD(1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: optimizer.step(np.ones(x.size)), range(200)))
    assert (x == -200).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_get_the_parents_result(python):
    script = """
    import multiprocessing
    expected = job()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(job, range(4)) == [expected] * 4)
    """
    assert python(JOB + script, THALWEG_NUM_THREADS=3) == "True"


def test_importing_loads_no_compiler_and_no_framework(python):
    script = """
    import sys, thalweg
    print(sys.modules.keys() & {"numba", "llvmlite", "scipy", "torch", "jax", "tqdm"})
    """
    assert python(script) == "set()"


@pytest.mark.parametrize(("given", "threads"), [("", 1), (" ", 1), (" 3 ", 3)])
def test_the_number_of_threads_may_be_blank_or_padded(python, given, threads):
    script = "import thalweg; print(thalweg.get_num_threads())"
    assert python(script, THALWEG_NUM_THREADS=given, OMP_NUM_THREADS=1) == str(threads)


def test_a_bad_number_of_threads_is_refused():
    with pytest.raises(ValueError, match="number of threads"):
        tw.set_num_threads(0)


MIXED_JOB = """
    import hashlib, multiprocessing, numpy.random
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import thalweg as tw

    def job(seed):
        size = (30, 50_000)[seed % 2]
        weights, target = np.random.default_rng(seed).uniform(0.1, 1, (2, size))
        method, bounds = [("adam", None), ("lbfgs", None), ("lbfgs", (0, 0.5))][seed % 3]
        fun = lambda x: ((weights * (x - target) ** 4).sum(), 4 * weights * (x - target) ** 3)
        result = tw.minimize(fun, np.zeros(size), method, jac=True, bounds=bounds, max_steps=15)
        return hashlib.sha256(result.x).hexdigest()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forks_and_threads_at_once_on_a_cold_cache_get_the_serial_results(python, tmp_path):
    together = """
    with multiprocessing.get_context("fork").Pool(2) as pool, ThreadPoolExecutor(8) as threads:
        forked, threaded = pool.map_async(job, range(8), 1), threads.map(job, range(8))
        with multiprocessing.get_context("fork").Pool(1) as late:  # while the threads compile
            print(forked.get(), list(threaded), late.map(job, range(8)), sep="\\n")
    """
    serial = python(MIXED_JOB + "    print(list(map(job, range(8))))", THALWEG_NUM_THREADS=1)
    printed = python(MIXED_JOB + together, THALWEG_CACHE_DIR=tmp_path, THALWEG_NUM_THREADS=3)
    assert printed.splitlines() == [serial] * 3


def test_a_run_imports_nothing_that_a_fork_could_cut_in_half(python, tmp_path):
    """NumPy imports parts of itself when they are first used, as `quantile` does `numpy.ma`."""
    script = """
    import itertools, os, sys
    import numpy as np
    import thalweg as tw
    from thalweg.loading import LOADING

    def watch(event, details):
        if event == "import" and not LOADING._is_owned():
            print(details[0])

    os.chdir(os.environ["FOLDER"])
    sys.addaudithook(watch)
    kinds = itertools.product((3, 30, 1200), ("lbfgs", "adam"), (None, (0, 0.5)), (2, 1))
    for k, (size, method, bounds, power) in enumerate(kinds):
        weights, target = np.geomspace(1, 1e9, size), np.linspace(0.1, 1, size)
        fun = lambda x: weights @ abs(x - target) ** power
        jac = lambda x: power * weights * np.sign(x - target) * abs(x - target) ** (power - 1)
        files = dict(trace=f"{k}.jsonl", checkpoint=f"{k}.safetensors")
        for steps in (3, 40):
            given = dict(jac=jac if size > 3 else None, bounds=bounds, max_steps=steps)
            tw.minimize(fun, 0 * target, method, **given, **files)
    """
    assert python(script, FOLDER=tmp_path) == ""


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_wider_vectors_give_the_same_bits(dtype, python):
    script = f"""
    import numpy as np, thalweg as tw
    from thalweg.kernels.native.jit import Host
    Host.vector_bits = BITS
    x = np.linspace(1, 2, 1077, dtype="{dtype}")
    optimizer = tw.Optimizer(x, tw.Adam(0.1, max_grad_norm=1, state_dtype="bfloat16"))
    for _ in range(3):
        optimizer.step(np.sin(9 * x))
    print(x.tobytes().hex())
    """
    narrow, wide = (python(script.replace("BITS", bits)) for bits in ("256", "512"))
    assert narrow == wide
