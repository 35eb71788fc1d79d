import importlib
import os
import platform
import sys
from importlib.metadata import version

from thalweg.precompile import precompile

NAMES = (
    "everything",
    "features",
    "growth",
    "smoothing",
    "steps",
    "quasi_newton",
    "evaluations",
    "cutest",
    "fits",
    "cutest_fits",
    "many",
    "training",
    "successors",
    "traffic",
    "jitted",
    "tracing",
    "startup",
    "plain",
)

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"no benchmark is called {min(unknown)}; choose from {', '.join(NAMES)}")
packages = ("numpy", "numba", "scipy", "genoxide", "torch", "jax", "optax")
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
print(", ".join(f"{name} {version(name)}" for name in packages))
precompile()
for name in chosen:
    importlib.import_module(f"benchmarks.{name}").main()
