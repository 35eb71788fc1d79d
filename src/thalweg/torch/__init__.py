"""`import thalweg.torch as optim` replaces `from torch import optim`."""

try:
    import torch
    from torch.optim import Optimizer, lr_scheduler, swa_utils
except ModuleNotFoundError as error:
    error.add_note("thalweg.torch needs PyTorch, which comes with the extra thalweg[torch]")
    raise

from thalweg.torch.lbfgs import LBFGS
from thalweg.torch.least_squares import least_squares
from thalweg.torch.many import least_squares_many, minimize_many
from thalweg.torch.minimize import minimize
from thalweg.torch.optimizers import (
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
    SparseAdam,
)
from thalweg.torch.rule_optimizer import RuleOptimizer

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "RuleOptimizer",
    "SparseAdam",
    "least_squares",
    "least_squares_many",
    "lr_scheduler",
    "minimize",
    "minimize_many",
    "swa_utils",
]


def __getattr__(name: str) -> object:
    """The optimizers that have no twin here, such as Rprop, are torch's own."""
    if name not in torch.optim.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.optim, name)
