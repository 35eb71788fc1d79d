"""`import thalweg.torch as optim` replaces `from torch import optim`."""

from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note("thalweg.torch needs PyTorch, which comes with the extra thalweg[torch]")
    raise

from thalweg.hosts import lend_modules
from thalweg.torch.lbfgs import LBFGS
from thalweg.torch.least_squares import least_squares
from thalweg.torch.many import least_squares_many, minimize_many
from thalweg.torch.matrices import SOAP, Adafactor, Muon
from thalweg.torch.minimize import minimize
from thalweg.torch.optimizers import (
    ASGD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    ScheduleFreeAdamW,
    SparseAdam,
)
from thalweg.torch.rule_optimizer import RuleOptimizer

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "SOAP",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "RuleOptimizer",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "least_squares",
    "least_squares_many",
    "minimize",
    "minimize_many",
]
__all__ += [name for name in torch.optim.__all__ if name not in __all__]
lend_modules(torch.optim, __name__)


def __getattr__(name: str) -> Any:
    """All that has no twin here, such as `lr_scheduler`, is torch's own."""
    if name.startswith("_") or not hasattr(torch.optim, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.optim, name)
