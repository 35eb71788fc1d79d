"""Traced programs as JavaScript, so that a page computes with the rules themselves."""

import json
from collections.abc import Callable, Sequence

from thalweg.ops import Real
from thalweg.optimizer.formula import Formula
from thalweg.program.trace import Program, Tracer
from thalweg.rules import Rule

_FORMS = {
    **{op: f"{{}} {op} {{}}" for op in "+-*/%"},
    **{op: f"+({{}} {op} {{}})" for op in ("<", "<=", "==", "!=")},
    **{op: f"Math.{op}({{}})" for op in ("cos", "exp", "floor", "log", "sign", "sqrt")},
    "neg": "-{}",
    "fabs": "Math.abs({})",
    "pow": "{0} == 1 || {0} == -1 && Math.abs({1}) == Infinity ? 1 : Math.pow({0}, {1})",
    "maximum": "Math.max({}, {})",
    "minimum": "Math.min({}, {})",
    "and": "+({} != 0 && {} != 0)",
    "or": "+({} != 0 || {} != 0)",
    "where": "{} != 0 ? {} : {}",
}


def rule_source(rule: Rule) -> str:
    """An object with the `start` of one variable's state, the rule's `settings`, and a function
    `step(state, settings)`. The state has the variable as ".x" and its gradient as ".g"."""
    hypers = {key: hyper.value for key, hyper in rule.hyperparameters().items()}
    formula = Formula(rule, tuple(hypers), "float64")
    program = formula.update()
    results = {program.columns[column].name: i for column, i in program.stores}
    results |= dict(zip(program.carried, program.carries, strict=True))
    fields = ", ".join(f"{json.dumps(name)}: n{i}" for name, i in results.items())
    start, step = json.dumps(formula.initial | formula.scalars), _statements(program)
    return (
        f"{{start: {start}, settings: {json.dumps(hypers)}, "
        f"step(state, settings) {{\n{step}  return {{{fields}}};\n}}}}"
    )


def function_source(function: Callable[..., Sequence[Real]], arguments: int) -> str:
    """A function from an array of numbers to another."""
    tracer = Tracer("float64", (), [str(i) for i in range(arguments)])
    program = tracer.program(sums=function(*(tracer.setting(str(i)) for i in range(arguments))))
    results = ", ".join(f"n{i}" for i in program.sums)
    return f"(settings) => {{\n{_statements(program)}  return [{results}];\n}}"


def _statements(program: Program) -> str:
    leaves = {
        "load": [f"state[{json.dumps(column.name)}]" for column in program.columns],
        "carried": [f"state[{json.dumps(name)}]" for name in program.carried],
        "setting": [f"settings[{json.dumps(name)}]" for name in program.settings],
    }
    lines = []
    for i, (op, operands, source, _) in enumerate(program.nodes):
        if op == "constant":
            value = json.dumps(float.fromhex(str(source)))
        elif op in leaves:
            value = leaves[op][int(source)]
        else:
            value = _FORMS[op].format(*(f"n{j}" for j in operands))
        lines.append(f"  const n{i} = {value};\n")
    return "".join(lines)
