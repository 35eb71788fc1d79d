"""Rules that work on whole arrays or keep their own average, for each front end's tests."""

import numpy as np

import thalweg as tw
from thalweg import ops

SHAPES = (6, 6), (6, 6), (5, 5), (7,), ()


class LAMB(tw.Rule):
    lr: float = 0.01

    def initial_state(self):
        return {"m": 0.0, "v": 0.0}

    def update(self, x, g, s, h):
        s.m, s.v = 0.9 * s.m + 0.1 * g, 0.999 * s.v + 0.001 * g * g
        u = s.m / (1 - 0.9**h.t) / (ops.sqrt(s.v / (1 - 0.999**h.t)) + 1e-6)
        return -h.lr * ops.norm(x) / ops.norm(u) * u


RULES = {
    "Muon": tw.Muon(0.02, max_grad_norm=3.0, average=0.9),
    "SOAP": tw.SOAP(0.02, precondition_frequency=3),
    "Adafactor": tw.Adafactor(weight_decay=0.1),
    "schedule-free": tw.ScheduleFreeAdamW(0.02, weight_decay=0.1, warmup_steps=3),
    "LAMB": LAMB(),
}


def soap_by_hand(x, grads, rule):
    """For one matrix, with the first moment kept in the rotated axes."""
    (b1, b2), m, v = rule.betas, np.zeros_like(x), np.zeros_like(x)
    left, right = ((1 - b2) * g @ g.T for g in (grads[0], grads[0].T))
    p, q = (np.linalg.eigh(side)[1][:, ::-1] for side in (left, right))
    for t, g in enumerate(grads[1:], 1):
        rotated = p.T @ g @ q
        m, v = b1 * m + (1 - b1) * rotated, b2 * v + (1 - b2) * rotated**2
        x = x - rule.lr * (1 - b2**t) ** 0.5 / (1 - b1**t) * p @ (m / (v**0.5 + rule.eps)) @ q.T
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if t % rule.precondition_frequency == 0:
            rows, columns = (np.argsort(-np.diag(b.T @ s @ b)) for b, s in ((p, left), (q, right)))
            m, v = p @ m @ q.T, v[rows][:, columns]
            p, q = np.linalg.qr(left @ p[:, rows]).Q, np.linalg.qr(right @ q[:, columns]).Q
            m = p.T @ m @ q
    return x
