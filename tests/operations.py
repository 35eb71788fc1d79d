"""A rule that applies every operation to its last two gradients, and what should come of that."""

import itertools

import numpy as np

import thalweg as tw
from thalweg.program.operations import OPERATIONS

EDGES = 0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan
FIRST, SECOND = np.array(list(itertools.product(EDGES, EDGES))).T.copy()
KEYS = {op: f"result{k}" for k, op in enumerate(OPERATIONS)}


def _operands(op, a, b):
    return (a, b, 7.0) if op == "where" else (a, b)[: OPERATIONS[op].nin]


class EveryOperation(tw.Rule):
    lr: float = 0.0

    def initial_state(self):
        return dict.fromkeys(["last", *KEYS.values()], 0.0)

    def update(self, x, g, s, h):
        for op, key in KEYS.items():
            setattr(s, key, g.tracer.apply(op, *_operands(op, s.last, g)))
        s.last = g
        return h.lr * x


RULE = EveryOperation(nonfinite="allow")


def disagreements(state):
    """With the table, in a state that has been given `FIRST` and then `SECOND`."""
    found = {}
    for op, key in KEYS.items():
        with np.errstate(all="ignore"):
            expected = OPERATIONS[op](*_operands(op, FIRST, SECOND))
        got = np.asarray(state[key], float)
        is_wrong = ~np.isclose(got, expected, rtol=1e-6, atol=0, equal_nan=True)
        if is_wrong.any():
            found[op] = np.c_[FIRST, SECOND, got][is_wrong].tolist()
    return found
