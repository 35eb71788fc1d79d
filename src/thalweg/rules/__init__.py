"""First-order methods. Formulas, argument names and defaults are PyTorch's."""

from thalweg.rules.adafactor import Adafactor
from thalweg.rules.adam import Adam, Adamax, AdamW, NAdam, RAdam
from thalweg.rules.adaptive import Adadelta, Adagrad, RMSprop
from thalweg.rules.averaging import ASGD, ScheduleFreeAdamW
from thalweg.rules.base import Rule, Scalar
from thalweg.rules.momentum import SGD, Lion
from thalweg.rules.muon import Muon
from thalweg.rules.rprop import Rprop
from thalweg.rules.soap import SOAP

__all__ = [
    "ASGD",
    "ELEMENTWISE",
    "RULES",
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
    "Rule",
    "Scalar",
    "ScheduleFreeAdamW",
]

ELEMENTWISE = SGD, Adagrad, RMSprop, Adadelta, Adam, AdamW, Adamax, NAdam, RAdam, Lion, Rprop, ASGD
RULES = *ELEMENTWISE, ScheduleFreeAdamW, Muon, SOAP, Adafactor
