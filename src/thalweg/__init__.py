"""Gradient optimizers: Adam and its family, learning-rate schedules, L-BFGS-B and least squares."""

import importlib
from typing import TYPE_CHECKING

from thalweg import ops, schedules
from thalweg.box import Bounds
from thalweg.drivers.callbacks import ReduceOnPlateau, Run
from thalweg.drivers.least_squares import least_squares
from thalweg.drivers.loop import result_so_far
from thalweg.drivers.minimize import minimize
from thalweg.drivers.result import Result
from thalweg.drivers.stages import Stage
from thalweg.kernels.native.team import get_num_threads, set_num_threads
from thalweg.many.calls import least_squares_many, minimize_many
from thalweg.many.results import Results
from thalweg.optimizer import Optimizer, SkippedStepWarning
from thalweg.problem.gradient_check import GradientCheck, check_gradient
from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.record.checkpoint import Checkpoint
from thalweg.record.trace import read_trace
from thalweg.rules import (
    ASGD,
    SGD,
    SOAP,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    Rule,
    Scalar,
    ScheduleFreeAdamW,
)
from thalweg.solver.endings import Reason
from thalweg.storage.file import CheckpointError, read_checkpoint

__version__ = "0.1.0"
__all__ = [
    "ASGD",
    "BFGS",
    "LBFGS",
    "SGD",
    "SOAP",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Bounds",
    "Checkpoint",
    "CheckpointError",
    "GradientCheck",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Reason",
    "ReduceOnPlateau",
    "Result",
    "Results",
    "Rprop",
    "Rule",
    "Run",
    "Scalar",
    "ScheduleFreeAdamW",
    "SkippedStepWarning",
    "Stage",
    "check_gradient",
    "get_num_threads",
    "least_squares",
    "least_squares_many",
    "minimize",
    "minimize_many",
    "ops",
    "read_checkpoint",
    "read_trace",
    "result_so_far",
    "schedules",
    "set_num_threads",
]

if TYPE_CHECKING:
    from thalweg import view as view
else:

    def __getattr__(name: str) -> object:
        if name != "view":  # which is loaded on first use, to keep start-up short
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("thalweg.view")
