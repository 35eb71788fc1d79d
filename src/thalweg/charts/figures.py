"""The libraries that draw, loaded when they are first needed, and the style of a figure."""

import importlib
from typing import Any


def drawing(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"this needs {error.name}, which comes with the extra thalweg[plot]"
        raise ModuleNotFoundError(message, name=error.name) from None


def new_figure(rows: int, **options: Any) -> tuple[Any, Any]:
    pyplot = drawing("matplotlib.pyplot")
    figure, grid = pyplot.subplots(rows, layout="constrained", squeeze=False, **options)
    for axes in grid[:, 0]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
    return figure, grid[:, 0]


def as_text(name: Any) -> str:
    """Between two dollar signs, Matplotlib would read a formula."""
    return str(name).replace("$", r"\$")
