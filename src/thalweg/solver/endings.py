"""The ways in which a run can end. A solver gives a number and some figures; the words are here."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum, auto
from typing import Any, NamedTuple


class Reason(StrEnum):
    """Why a run ended. Each compares equal to its name in lower case."""

    CONVERGED = "converged"
    """The test of stationarity passed."""
    TARGET = "target"
    """The objective reached `target`."""
    PRECISION = "precision"
    """Rounding hides any further progress. A success unless a `gtol` was set."""
    STALLED = "stalled"
    """The method cannot go on, at a point that is no minimum as far as it can tell."""
    MAX_STEPS = "max_steps"
    MAX_EVALS = "max_evals"
    MAX_TIME = "max_time"
    NON_FINITE = "non_finite"
    """The objective or its gradient was not finite. The result is the last good point."""
    STOPPED = "stopped"
    """The callback ended the run."""

    def __repr__(self) -> str:
        return repr(self.value)

    def is_success(self, gtol: float | None) -> bool:
        return self in ("converged", "target") or (self == "precision" and gtol is None)


class Status(IntEnum):
    """The cause of an ending, which is finer than its `Reason`."""

    MINIMUM = auto()
    GTOL = auto()
    TARGET = auto()
    ROUNDING_HIDES = auto()
    NOISE_HIDES = auto()
    CONSTANT = auto()
    UNDERFLOW = auto()
    KINK = auto()
    NOISY = auto()
    PLATEAU = auto()
    NARROW = auto()
    ENDLESS = auto()
    WRONG_GRADIENT = auto()
    STILL = auto()
    DOUBT = auto()
    SMALL_CHANGE = auto()
    UNDEFINED_AT_START = auto()
    NO_GRADIENT_AT_START = auto()
    UNDEFINED_DOWNHILL = auto()
    ENDLESS_OVERFLOW = auto()
    BAD_VALUE = auto()
    BAD_GRADIENT = auto()
    HUGE_GRADIENT = auto()
    BAD_STEP = auto()
    MAX_STEPS = auto()
    LAST_STAGE = auto()
    MAX_ITER = auto()
    MAX_EVALS = auto()
    MAX_EVAL = auto()
    MAX_TIME = auto()
    STOPPED = auto()
    RAISED = auto()


class Remark(IntEnum):
    """A sentence that may follow the cause."""

    ALLOW_MORE = auto()
    ALLOW_STEPS = auto()
    IMPROVING = auto()
    FALLING = auto()
    HOVERING = auto()
    ENDLESS = auto()
    WEIGHT_DECAY = auto()
    LAST_GOOD_POINT = auto()
    GRADIENT = auto()
    DIFFERENCES_ARE_DEAR = auto()
    GTOL_UNMET = auto()
    GTOL_UNMET_BY_DIFFERENCES = auto()


_ENDLESS = (
    "The objective falls without end: it has reached {fun:.3g}, with x as large as {size:.2g}. "
    "Check that it has a minimum, or set bounds."
)
_HIDES = (
    " hides any further progress: the objective can fall by only {fall:.1g}, and the gradient is "
    "{grad_norm:.2g}."
)
_GTOL_UNMET = "gtol={gtol:g} cannot be met: raise it or leave it out"

_CAUSES: dict[Reason, dict[Status, str]] = {
    Reason.CONVERGED: {
        Status.MINIMUM: "By the curvature that was measured here, the objective can fall by only "
        "{fall:.1g}.",
        Status.GTOL: "The largest component of the gradient is {grad_norm:.2g}, within "
        "gtol={gtol:g}.",
    },
    Reason.TARGET: {Status.TARGET: "The objective has reached target={target:g}."},
    Reason.PRECISION: {
        Status.ROUNDING_HIDES: "Rounding" + _HIDES,
        Status.NOISE_HIDES: "Noise" + _HIDES,
    },
    Reason.STALLED: {
        Status.CONSTANT: "The objective has the same value at every point that was tried. Check "
        "that it depends on x and is not rounded, or start where it is less flat.",
        Status.UNDERFLOW: "The slope is too slight to compute with. The objective may level off "
        "without a minimum; if not, scale it up or start elsewhere.",
        Status.KINK: "The objective has a kink or a jump here, so its gradient cannot show a "
        "minimum. Smooth it, or use Adam with a decaying rate.",
        Status.NOISY: "Noise of about {noise:.1g} in the objective hides the way down. Compute it "
        "more accurately, or supply its gradient.",
        Status.PLATEAU: "No step lowers the objective, which may have an edge or a plateau here. "
        "For an edge, set bounds; for a plateau, start elsewhere.",
        Status.NARROW: "The objective was still falling along a valley that has become too narrow "
        "to follow at this precision. It may have no minimum; try bounds, or another start.",
        Status.ENDLESS: _ENDLESS,
        Status.WRONG_GRADIENT: "The gradient does not match the function: along one line it gives "
        "a slope of {claimed:.3g}, where the function's is {seen:.3g}. thalweg.check_gradient "
        "shows which components are wrong.",
        Status.DOUBT: "The linear model of the residuals cannot judge this point.",
        Status.STILL: "At a rate of {lr:.3g} the steps no longer change x, though the gradient is "
        "{grad_norm:.2g}. Raise the rate, or let it decay more slowly.",
        Status.SMALL_CHANGE: "The loss changed by less than tolerance_change={change:g}, at a "
        "gradient of {grad_norm:.2g} that does not show a minimum.",
    },
    Reason.NON_FINITE: {
        Status.UNDEFINED_AT_START: "The objective is {fun} at x0. Start where it is defined.",
        Status.NO_GRADIENT_AT_START: "The gradient is not finite at x0. Start where it is defined.",
        Status.UNDEFINED_DOWNHILL: "The objective is not finite at any step downhill from x. Set "
        "bounds that keep x where it is defined, or check that it has a minimum.",
        Status.ENDLESS_OVERFLOW: _ENDLESS,
        Status.BAD_VALUE: "The objective was {fun} at step {step}.",
        Status.BAD_GRADIENT: "The gradient was not finite at step {step}.",
        Status.HUGE_GRADIENT: "The square of the gradient overflows at step {step}.",
        Status.BAD_STEP: "The step gave variables that are not finite, at step {step}.",
    },
    Reason.MAX_STEPS: {
        Status.MAX_STEPS: "The run reached max_steps={max_steps:,}.",
        Status.LAST_STAGE: "The last stage took all of its steps.",
        Status.MAX_ITER: "The step reached max_iter={max_iter:,}.",
    },
    Reason.MAX_EVALS: {
        Status.MAX_EVALS: "The run reached max_evals={max_evals:,}.",
        Status.MAX_EVAL: "The step reached max_eval={max_eval:,}.",
    },
    Reason.MAX_TIME: {Status.MAX_TIME: "The run reached max_time={max_time:,}."},
    Reason.STOPPED: {
        Status.STOPPED: "The callback stopped the run.",
        Status.RAISED: "{error} ended the run.",
    },
}
_REMARKS = {
    Remark.ALLOW_MORE: "Allow it more.",
    Remark.ALLOW_STEPS: "Allow it more steps.",
    Remark.IMPROVING: "It is still improving: allow more steps.",
    Remark.FALLING: "It is still falling steadily: allow more steps, or raise the rate ({lr:.3g}).",
    Remark.HOVERING: "It hovers: at a rate of {lr:.3g} the steps overshoot, so the rate is too "
    "high to settle. Lower it, or let it decay with a schedule or ReduceOnPlateau.",
    Remark.ENDLESS: _ENDLESS,
    Remark.WEIGHT_DECAY: "Weight decay holds x away from the minimum of the objective itself.",
    Remark.LAST_GOOD_POINT: "x is the last good point. Lower the rate (it was {lr:.3g}), set "
    "max_grad_norm, or set bounds that keep x where the objective is defined.",
    Remark.GRADIENT: "The gradient is {grad_norm:.2g}.",
    Remark.DIFFERENCES_ARE_DEAR: "That was before it had a gradient: finite differences take "
    "{variables:,} calls or more for each. Allow more, or supply the gradient.",
    Remark.GTOL_UNMET: _GTOL_UNMET + ".",
    Remark.GTOL_UNMET_BY_DIFFERENCES: _GTOL_UNMET + ", or supply the gradient.",
}
_REASONS = {status: reason for reason, causes in _CAUSES.items() for status in causes}


class Ending(NamedTuple):
    status: Status
    figures: Mapping[str, Any] = {}
    """For the words of the status and of the remarks."""
    remarks: tuple[Remark, ...] = ()

    @property
    def reason(self) -> Reason:
        return _REASONS[self.status]

    @property
    def message(self) -> str:
        sentences = _CAUSES[self.reason][self.status], *map(_REMARKS.__getitem__, self.remarks)
        return " ".join(sentences).format_map(self.figures)

    def adding(self, *remarks: Remark, **figures: Any) -> Ending:
        return Ending(self.status, {**self.figures, **figures}, self.remarks + remarks)
