"""First-order methods. Formulas, argument names and defaults are PyTorch's."""

from thalweg.rules.adam import Adam, Adamax, AdamW, NAdam, RAdam
from thalweg.rules.adaptive import Adadelta, Adagrad, RMSprop
from thalweg.rules.base import Rule, Scalar
from thalweg.rules.momentum import SGD, Lion

__all__ = [
    "RULES",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rule",
    "Scalar",
]

RULES = (SGD, Adagrad, RMSprop, Adadelta, Adam, AdamW, Adamax, NAdam, RAdam, Lion)
