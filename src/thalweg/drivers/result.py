"""What a run returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.charts.history import plot_runs
from thalweg.given import Layout, labels
from thalweg.solver.endings import Reason

_MOST_ROWS = 30


def _to_its_error(value: float, error: float) -> str:
    """With the digits down to the error's second."""
    if not (value and 0 < error < math.inf):
        return f"{value:.8g}"
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
    return f"{value:#.{min(max(digits, 2), 17)}g}".rstrip(".")


def _columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _brief(tree: Any) -> str:
    text = repr(tree)
    return text if len(text) <= 160 and "\n" not in text else f"a {type(tree).__name__}"


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The last point of a run, and how the run ended. `fun` is always the objective at `x`."""

    x: Any
    """An array like x0, or from `thalweg.jax`, a pytree like the parameters."""
    fun: float
    jac: Any
    """NaN throughout if the run ended before it had a gradient."""
    grad_norm: float
    """The largest component of the projected gradient."""
    nit: int
    nfev: int
    """Calls of the objective, those for finite differences included."""
    njev: int
    success: bool
    reason: Reason
    message: str
    history: dict[str, NDArray[Any]]
    """Columns of equal length: step, fun, grad_norm, lr, nfev, time, and what was recorded."""
    averaged: Any = None
    """The average of the iterates, if the method kept one."""
    hess_inv: Any = None
    """A quasi-Newton method's estimate of the inverse Hessian. It is no covariance."""
    residuals: Any = None
    """Of a fit, as a flat array."""
    covariance: Any = None
    """Of the variables, taken end to end. None unless a run with `errors` succeeded."""
    stderr: Any = None
    """The standard errors, arranged as `x` is."""
    unmeasured: dict[str, str] = field(default_factory=dict)
    """For each variable without an error, by name: "fixed", "on a bound" or "undetermined"."""
    layout: Layout = field(default_factory=dict)
    """The names and shapes of the variables."""
    flat: Any = None
    """`x` in the order of `covariance`, if there is one."""
    stage_starts: dict[int, int] = field(default_factory=dict)
    """For each stage after the first that took a step, by number: the step that it began from."""
    landmarks: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Rows that charts add to `history`: its spikes, and recorded values that were not finite."""

    @property
    def correlation(self) -> Any:
        if self.covariance is None:
            return None
        with np.errstate(all="ignore"):
            stderr = np.sqrt(self.covariance.diagonal())
            return self.covariance / stderr / stderr[:, None]

    def plot(self, against: str = "step") -> Any:
        """The history as a Matplotlib figure. See `thalweg.view.plot_runs`."""
        return plot_runs(self, against)

    def __repr__(self) -> str:
        import textwrap

        rows = self._summary()
        rows["message"] = textwrap.fill(self.message, 77)
        lines = (
            f"{name:>9}: {value}".replace("\n", "\n" + " " * 11) for name, value in rows.items()
        )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        import html

        style = 'style="text-align: left; white-space: pre-wrap; font-family: monospace"'
        rows = (
            f"<tr><th>{name}</th><td {style}>{html.escape(value)}</td></tr>"
            for name, value in self._summary().items()
        )
        return f"<table>{''.join(rows)}</table>"

    def _table(self) -> str:
        rows, stderr = [], np.sqrt(self.covariance.diagonal()).tolist()
        for name, value, error in zip(
            labels(self.layout)[:_MOST_ROWS], self.flat.tolist(), stderr, strict=False
        ):
            cause = self.unmeasured.get(name)
            rows.append((name, _to_its_error(value, error), cause or f"± {error:#.2g}".rstrip(".")))
        more = len(stderr) - len(rows)
        return _columns(rows) + (f"\nand {more:,} more" if more else "")

    def _summary(self) -> dict[str, str]:
        with np.printoptions(threshold=8, precision=8, linewidth=77):
            x = np.array2string(np.asarray(self.x)) if hasattr(self.x, "shape") else _brief(self.x)
        if self.covariance is not None:
            x = self._table()
        elif isinstance(self.x, dict) and all(np.isscalar(value) for value in self.x.values()):
            x = _columns([(str(name), f"{value:.8g}") for name, value in self.x.items()])
        return {
            "success": str(self.success),
            "reason": self.reason.value,
            "message": self.message,
            "fun": str(self.fun),
            "grad_norm": f"{self.grad_norm:.3g}",
            "x": x,
            "nit": str(self.nit),
            "nfev": str(self.nfev),
        }
