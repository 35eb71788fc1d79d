"""A first-order method, its state and its step."""

from thalweg.optimizer.nonfinite import SkippedStepWarning
from thalweg.optimizer.optimizer import Optimizer

__all__ = ["Optimizer", "SkippedStepWarning"]
