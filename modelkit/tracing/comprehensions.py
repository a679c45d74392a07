"""Comprehensions as functions with a `for` statement, so that they too can go over data."""

from __future__ import annotations

import ast
from typing import Any

from modelkit.tracing.liveness import bound, read

_TEMPLATES = {
    "list": ("{name} = []", "{name}.append(_)", "{name}"),
    "sum": ("{name} = 0", "{name} = {name} + _", "{name}"),
    "any": ("pass", "if _: return True", "False"),
    "all": ("pass", "if not _: return False", "True"),
    "next": ("pass", "return _", "{default}"),
}
"""The first statement, the one for each element `_`, and the result."""

CONSUMERS = {"sum", "any", "all", "next"}
"""The builtins whose call on a generator expression a template stands in for."""

READ_TO_THE_END = {"min", "max", "sum", "list", "extend", "fromiter", "fsum", "prod"}
"""The functions to which a generator expression is as good as a list."""

SOURCE, DEFAULT = "_mk_source", "_mk_default"
"""The parameters of such a function: one to compute its iterable, and the default of `next`."""

Comprehension = ast.ListComp | ast.GeneratorExp


def can_be_function(node: Comprehension) -> bool:
    has_effects = any(isinstance(part, ast.NamedExpr | ast.Yield) for part in ast.walk(node))
    return not has_effects and "super" not in read([node])


def as_function(node: Comprehension, template: str, name: str) -> ast.FunctionDef:
    """Its argument computes the first iterable, which belongs to the scope around it."""
    variable = "items" if template == "list" else "total"
    while variable in read([node]) | bound(clause.target for clause in node.generators):
        variable += "_"
    first, each, result = (
        part.format(name=variable, default=DEFAULT) for part in _TEMPLATES[template]
    )
    function: Any = _parsed(f"def {name}({SOURCE}, {DEFAULT}=None):\n {first}\n return {result}")
    body: Any = _Element(node.elt).visit(_parsed(each))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = ast.If(test, [body], [])
        is_first = clause is node.generators[0]
        iterable = _parsed(f"{SOURCE}()").value if is_first else clause.iter
        body = ast.For(clause.target, iterable, [body], [])
    function.body.insert(1, body)
    return function  # type: ignore[no-any-return]


class _Element(ast.NodeTransformer):
    """Puts an expression in the place of `_`."""

    def __init__(self, expression: ast.expr) -> None:
        self._expression = expression

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._expression if node.id == "_" else node


def _parsed(text: str) -> Any:
    [statement] = ast.parse(text).body
    for node in ast.walk(statement):
        vars(node).pop("lineno", None)
    return statement
