import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

import thalweg as tw
from thalweg.precompile import precompile

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    """Compiled first, so that no test depends on how far the compiler has got."""
    os.environ["THALWEG_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
    assert precompile() == (os.environ.get("THALWEG_BACKEND") != "numpy")


@pytest.fixture
def set_threads():
    before = tw.get_num_threads()
    yield tw.set_num_threads
    tw.set_num_threads(before)


@pytest.fixture
def python():
    """Runs a script in a new process, and returns what it printed."""

    def run(script, **env):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            env=os.environ | {name: str(value) for name, value in env.items()},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
