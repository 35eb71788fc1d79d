"""Every number of a rule's first steps on a small problem, as a table."""

import dataclasses
import html
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.optimizer import Optimizer
from thalweg.optimizer.formula import STEP
from thalweg.problem.objective import Objective
from thalweg.problem.variables import Variables
from thalweg.rules import Rule
from thalweg.schedules import value_at
from thalweg.settings import Range

MAX_VARIABLES = 20

_STEPS = Range("a whole number from 1 to 10,000", lambda v: 1 <= v <= 10_000, whole=True)
_DIGITS = Range("a whole number from 1 to 17", lambda v: 1 <= v <= 17, whole=True)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StepTable:
    """Print it, show it in a notebook, or call `markdown()`.

    `columns` has a dict of arrays for each of `methods`, with a row for each step from 0. A step's
    gradient is the one that it began with; its x and its loss are those that it ended with.
    """

    methods: tuple[Rule, ...]
    columns: tuple[dict[str, NDArray[Any]], ...]
    digits: int

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
        return "\n".join((*self._captions(), "", *lines))

    def markdown(self) -> str:
        head, *body = ([cell.replace("|", r"\|") for cell in row] for row in self._cells())
        lines = (f"| {' | '.join(row)} |" for row in (head, ["---:"] * len(head), *body))
        return "\n".join((*(f"- `{caption}`" for caption in self._captions()), "", *lines))

    def _repr_html_(self) -> str:
        def tagged(tag: str, cells: list[str]) -> str:
            style = 'style="text-align: right; white-space: nowrap"'
            return "".join(f"<{tag} {style}>{html.escape(cell)}</{tag}>" for cell in cells)

        head, *body = self._cells()
        caption = "<br>".join(map(html.escape, self._captions()))
        rows = "".join(f"<tr>{tagged('td', row)}</tr>" for row in body)
        return (
            f"<table><caption>{caption}</caption><thead><tr>{tagged('th', head)}</tr></thead>"
            f"<tbody>{rows}</tbody></table>"
        )

    def _prefixes(self) -> list[str]:
        return ["A: ", "B: "] if len(self.methods) > 1 else [""]

    def _captions(self) -> list[str]:
        return [f"{p}{method!r}" for p, method in zip(self._prefixes(), self.methods, strict=True)]

    def _cells(self) -> list[list[str]]:
        shown = {
            prefix + name: values
            for prefix, columns in zip(self._prefixes(), self.columns, strict=True)
            for name, values in columns.items()
        }
        if len(self.columns) > 1:
            with np.errstate(invalid="ignore"):
                shown["A − B"] = self.columns[0]["loss"] - self.columns[1]["loss"]
        rows = enumerate(zip(*shown.values(), strict=True))
        return [["step", *shown], *([str(i), *map(self._spelled, row)] for i, row in rows)]

    def _spelled(self, value: Any) -> str:
        if np.isnan(value).all():
            return ""
        numbers = ", ".join(f"{number + 0:.{self.digits}g}" for number in np.ravel(value))
        return f"({numbers})" if np.size(value) > 1 else numbers


def step_table(
    fun: Callable[..., Any],
    x0: Any,
    method: Rule | str,
    steps: int = 8,
    *,
    beside: Rule | str | None = None,
    jac: Any = "3-point",
    args: Any = (),
    digits: int = 4,
) -> StepTable:
    """The gradient, the state, what the rule `explain`s, the update, x and the loss at each step.

    `beside` is a second rule to step from the same start. `fun`, `jac` and `args` are as in
    `minimize`. The rows after a gradient that is not finite are empty.
    """
    steps, digits, variables = _STEPS("steps", steps), _DIGITS("digits", digits), Variables(x0)
    if variables.start.size > MAX_VARIABLES:
        raise ValueError(f"a step table takes at most {MAX_VARIABLES} variables")
    rules, tables = [], []
    for each in (method,) if beside is None else (method, beside):
        x = variables.start.copy()
        rules.append(Optimizer(x, each).method)
        with np.errstate(all="ignore"):
            rows = list(_rows(Objective(fun, jac, args, variables), x, rules[-1], steps))
        rows += [{}] * (steps + 1 - len(rows))
        fullest = max(rows, key=len)
        tables.append(
            {
                name: np.array([row.get(name, np.full_like(like, np.nan, float)) for row in rows])
                for name, like in fullest.items()
            }
        )
    return StepTable(tuple(rules), tuple(tables), digits)


def _rows(objective: Objective, x: Any, rule: Rule, steps: int) -> Iterator[dict[str, Any]]:
    optimizer = Optimizer(x, dataclasses.replace(rule, nonfinite="raise"))
    hypers, (loss, g) = rule.hyperparameters(), objective.evaluate(x)
    yield {"x": x.copy(), "loss": loss}
    for step in range(steps):
        if g is None or not math.isfinite(loss):
            return
        before = x.copy()
        try:
            optimizer.step(g)
        except FloatingPointError:
            return
        values = {key: value_at(hyper.value, step) for key, hyper in hypers.items()}
        (state,) = optimizer.state_dict()["state"].values()
        explained = rule.explain(SimpleNamespace(**state), rule.named(state.pop(STEP), values.get))
        changing = {key: values[key] for key, hyper in hypers.items() if callable(hyper.value)}
        row = {"gradient": g, **changing, **state, **explained, "update": x - before, "x": x.copy()}
        loss, g = objective.evaluate(x)
        yield row | {"loss": loss}
