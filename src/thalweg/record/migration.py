"""Go on from what the first release saved: checkpoints of format 1, and torch's L-BFGS state.

The point, the history and a rule's state carry over. What the tests of that release had noted has
no meaning to today's, which start afresh.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.limited import InverseHessian
from thalweg.snapshot import fill, put_back
from thalweg.solver.base import Solver
from thalweg.solver.descent import Descent
from thalweg.solver.quasi_newton import QuasiNewton


def method_text(own: str) -> str:
    """How format 1 describes a method. A memory of 10 was the default, and went unsaid."""
    return re.sub(r"LBFGS\(memory=10(, |(?=\)))", "LBFGS(", own)


def restore(at: Solver, saved: Mapping[str, Any]) -> None:
    """From any format, into a solver that has just begun at the saved point."""
    if saved.get("format", 1) > 1:
        at.restore(saved)
        return
    assert isinstance(at, Descent | QuasiNewton)
    landscape, old = at.landscape, saved["objective"]
    put_back(landscape, {"eps": "eps", "noise": "_noise", "noisy": "_noisy"}, old, signed="")
    if "history" in saved and len(rows := saved["history"]["rows"]):
        landscape.start_from(float(rows[0, 1]))
    if landscape.differences:
        flags = {"is_central": "is_central", "saw_change": "saw_change"}
        put_back(landscape.differences, flags, old["differences"])
    if isinstance(at, QuasiNewton):
        _restore_search(at, saved)
    else:
        fresh = {"settled": False, "tiny_fall": at.fall_to_probe_at(), "probe_below": math.inf}
        carried = {key: saved[key] for key in saved.keys() - {"test"}}
        at.restore(carried | fresh | {"level": 0})


def _restore_search(at: QuasiNewton, saved: Mapping[str, Any]) -> None:
    put_back(at, {"fun": "fun", "lr": "lr"}, saved, signed="fun")
    at.has_scales, space, model = True, at.space, saved["space"]
    square = (at.landscape.size,) * 2
    if "inverse" in model:
        assert isinstance(space, Dense)
        if model["inverse"]["is_known"]:
            space.assume(fill(np.empty(square), model["inverse"]["matrix"], "matrix"))
    elif isinstance(space, Dense):  # the default now keeps more than those ten steps
        if model["count"]:
            gram = model["gram"] + (0 if model.get("fixed_gram") is None else model["fixed_gram"])
            ring = model["newest"], model["count"], model["scale"]
            inverse = InverseHessian(model["history"], gram, *ring).todense()
            space.assume(fill(np.empty(square), inverse, "history"))
    elif len(model["gram"]) == len(space.snapshot()["gram"]):
        space.restore(model)
    elif model["count"]:
        space.restart(float(model["scale"]))
