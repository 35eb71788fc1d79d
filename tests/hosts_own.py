"""Run the hosts' own tests, from where they lie, with our optimizers in place.

optax ships its tests. torch does not, so give the path of `test/optim/test_lrscheduler.py` in a
checkout of the installed release: `python tests/hosts_own.py [path]`.
"""

import sys
from pathlib import Path

import optax
import pytest
import torch
from optax._src import alias

import thalweg.jax
import thalweg.torch

FIRST_ORDER = "sgd adam adamw amsgrad adamax nadam radam adagrad rmsprop adadelta lion"
DELIBERATE = {f"test_explicit_dtype{i}" for i in (10, 11, 25, 26, 28, 29)}
"""Our state is float32 for half-precision parameters, and stays complex for complex ones."""


class OursOnly:
    def pytest_collection_modifyitems(self, items):
        def is_ours(item):
            """The id of one of optax's tests has its parameters."""
            case = item.cls(item.name).id() if item.path.name == "alias_test.py" else None
            return case is None or any(f"'{name}'" in case for name in FIRST_ORDER.split())

        items[:] = [item for item in items if is_ours(item) and item.name not in DELIBERATE]


if __name__ == "__main__":
    for name in FIRST_ORDER.split():
        for module in (optax, alias):
            setattr(module, name, getattr(thalweg.jax, name))
    for name in vars(thalweg.torch).keys() & torch.optim.__all__:
        setattr(torch.optim, name, getattr(thalweg.torch, name))
    files = Path(alias.__file__).with_name("alias_test.py"), *sys.argv[1:]
    options = "-q", "--tb=line", "-c", "/dev/null", "--noconftest", "-p", "no:cacheprovider"
    sys.exit(pytest.main([*options, *map(str, files)], [OursOnly()]))
