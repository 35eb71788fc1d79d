"""What a run returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.charts.history import plot_runs
from thalweg.solver.endings import Reason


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
    """A quasi-Newton method's estimate of the inverse Hessian."""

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

        style = 'style="text-align: left; white-space: pre-wrap"'
        rows = (
            f"<tr><th>{name}</th><td {style}>{html.escape(value)}</td></tr>"
            for name, value in self._summary().items()
        )
        return f"<table>{''.join(rows)}</table>"

    def _summary(self) -> dict[str, str]:
        with np.printoptions(threshold=8, precision=8, linewidth=77):
            x = np.array2string(np.asarray(self.x)) if hasattr(self.x, "shape") else _brief(self.x)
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
