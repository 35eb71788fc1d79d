"""Imports point one way, as docs/architecture.md lists the parts."""

import ast
from pathlib import Path

import thalweg

PACKAGE = Path(thalweg.__file__).parent
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "view precompile",
    "torch jax scipy",
    "many",
    "drivers",
    "backends",
    "charts",
    "record",
    "problem",
    "solver",
    "fitting",
    "optimizer probes",
    "quasi_newton",
    "kernels",
    "program",
    "storage",
    "rules",
    "schedules box",
    "ops settings snapshot loading asking hosts",
    "given",
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer.split()}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}.__init__".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "thalweg")


def test_no_part_imports_one_above_or_beside_it():
    upward = set()
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        others = set(imports(file)) - {part}
        upward |= {(file.name, other) for other in others if DEPTH[other] <= DEPTH[part]}
    assert not upward
