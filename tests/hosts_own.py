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

if __name__ == "__main__":
    for name in FIRST_ORDER.split():
        for module in (optax, alias):
            setattr(module, name, getattr(thalweg.jax, name))
    for name in vars(thalweg.torch).keys() & torch.optim.__all__:
        setattr(torch.optim, name, getattr(thalweg.torch, name))
    chosen = " or ".join(["test_lrscheduler", *FIRST_ORDER.split()])
    files = Path(alias.__file__).with_name("alias_test.py"), *sys.argv[1:]
    options = "-q", "--tb=line", "-c", "/dev/null", "--noconftest", "-p", "no:cacheprovider"
    sys.exit(pytest.main([*options, "-k", chosen, *map(str, files)]))
