"""The page that teaches momentum and Adam. All of its mathematics is generated from here."""

from thalweg.ops import Real
from thalweg.rules import SGD, Adam
from thalweg.storage.file import FilePath
from thalweg.view.javascript import function_source, rule_source
from thalweg.view.page import write_page

RULES = {"descent": SGD(0.1), "momentum": SGD(0.1, momentum=0.9), "adam": Adam()}
_SCRIPTS = "runs", "typing", "questions", "progress", "charts", "render", "page"


def surface(w1: Real, w2: Real) -> tuple[Real, Real, Real]:
    """The loss, and its gradient."""
    a, b = w1 - 3, w2 + 1
    return a * a + 4 * (b * b), 2 * a, 8 * b


def write_lesson(path: FilePath) -> None:
    rules = ",\n".join(f"{name}: {rule_source(rule)}" for name, rule in RULES.items())
    prelude = f"const RULES = {{\n{rules}\n}};\nconst surface = {function_source(surface, 2)};"
    write_page(path, "lesson", "Momentum and Adam, by hand", prelude, _SCRIPTS)
