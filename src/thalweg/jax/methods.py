"""`lbfgs`, any method as a transformation, and what can be read from their states."""

from typing import Any

import jax
import optax
from optax import GradientTransformationExtraArgs as Transformation

from thalweg.backends.jax.step import FirstOrder, RuleState, Tree
from thalweg.drivers.stages import checked_method
from thalweg.jax.quasi_newton import Directions, Searches, TrialState
from thalweg.quasi_newton import LBFGS
from thalweg.rules import Rule
from thalweg.settings import POSITIVE, SWITCH


def wrap(method: Any) -> Transformation:
    """Any method, such as `thalweg.NAdam()` or a rule of your own, with its own formulas.

    `LBFGS()` and `BFGS()` are updated as `lbfgs` is.
    """
    chosen = checked_method("method", method)
    made = FirstOrder(chosen) if isinstance(chosen, Rule) else Searches(chosen)
    return Transformation(made.init, made.update)


def lbfgs(
    learning_rate: Any = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: Any = "wolfe",
) -> Transformation:
    """L-BFGS. Call `update(grad, state, params, value=value, value_fn=loss)`.

    `learning_rate` is the first step that each search tries. With `linesearch=None` it is the step
    taken, and only the gradient is needed. One of optax's searches may be given instead.
    """
    settings = lbfgs_settings(learning_rate, memory_size, scale_init_precond)
    if isinstance(linesearch, str) and linesearch != "wolfe":
        raise ValueError(
            f'linesearch must be "wolfe", None or a transformation, not {linesearch!r}'
        )
    made = (Searches if linesearch == "wolfe" else Directions)(*settings)
    own = Transformation(made.init, made.update)
    return own if linesearch in ("wolfe", None) else optax.chain(own, linesearch)


def lbfgs_settings(rate: Any, memory: int, is_scaled: bool) -> tuple[LBFGS, Any, bool]:
    if not (callable(rate) or isinstance(rate, jax.core.Tracer)):
        rate = POSITIVE.or_none("learning_rate", rate) or 1.0
    return LBFGS(memory), rate, SWITCH("scale_init_precond", is_scaled)


def averaged(state: Any) -> Tree:
    """The average of the iterates, from a state that has one anywhere inside it."""
    return _only([s.average for s in _find(state, RuleState) if s.average is not None], "average")


def accepted(state: Any) -> Tree:
    """The last point that `get_lbfgs` accepted. The parameters themselves are at its next trial."""
    return _only([s.anchor.point for s in _find(state, TrialState)], "search of get_lbfgs")


def _find(state: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _only(found: list[Tree], what: str) -> Tree:
    if len(found) != 1:
        raise ValueError(f"the state must hold one {what}, and holds {len(found)}")
    return found[0]
