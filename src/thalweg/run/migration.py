"""Go on from what the first release saved: checkpoints of format 1, and torch's L-BFGS state.

The point, the history and a rule's state carry over. What the tests of that release had noted has
no meaning to today's, which start afresh.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg.quasi_newton.limited import InverseHessian
from thalweg.quasi_newton.space import Space
from thalweg.run.objective import Objective
from thalweg.run.stepper import Stepper
from thalweg.snapshot import put_back


def method_text(own: str) -> str:
    """How format 1 describes a method. A memory of 10 was the default, and went unsaid."""
    return re.sub(r"LBFGS\(memory=10(, |(?=\)))", "LBFGS(", own)


def migrate_objective(objective: Objective, saved: Mapping[str, Any]) -> None:
    put_back(objective, "eps _noise _noisy", saved["objective"])
    if "history" in saved and len(rows := saved["history"]["rows"]):
        objective.start_from(float(rows[0, 1]))
    if objective.differences:
        put_back(objective.differences, "is_central saw_change", saved["objective"]["differences"])


def migrate_search(
    at: Stepper, objective: Objective, space: Space, saved: Mapping[str, Any]
) -> None:
    put_back(at, "fun lr", saved)
    migrate_objective(objective, saved)
    model = saved["space"]
    if ("history" in model) == ("history" in space.snapshot()) and len(
        model.get("gram", ())
    ) == len(space.snapshot().get("gram", ())):
        space.restore(model)
    elif model["count"]:  # the default now keeps more than those ten steps
        gram = model["gram"] + (0 if model.get("fixed_gram") is None else model["fixed_gram"])
        old = InverseHessian(
            model["history"], gram, model["newest"], model["count"], model["scale"]
        )
        if "history" in space.snapshot():
            space.restart(float(model["scale"]))
        else:
            space.assume(np.asarray(old, float))
