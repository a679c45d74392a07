"""Rewrite the expressions whose meaning Python does not let a value decide."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection
from typing import Any, TypeVar

from modelkit.tracing.liveness import bound, read, yields

# Comprehensions as functions with a `for` statement, so that they too can go over data.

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


_N = TypeVar("_N", bound=ast.AST)

FRAME, FRAME_CLASS = "_mk_frame", "_mk_Frame"


def at(node: _N, source: Any) -> _N:
    """Give the new parts of a tree the first line of the source that they stand for."""
    pending: list[Any] = [node]
    while pending:
        part = pending.pop()
        if "lineno" in part._attributes:
            if hasattr(part, "lineno"):
                continue
            part.lineno = part.end_lineno = source.lineno
            is_one_line = source.end_lineno == source.lineno
            part.col_offset = source.col_offset
            part.end_col_offset = source.end_col_offset if is_one_line else source.col_offset
        pending += ast.iter_child_nodes(part)
    return node


def frame_call(method: str, *args: Any, **keywords: Any) -> ast.Call:
    """A call of a `Frame`'s method. An argument that is no tree is a constant."""
    function = ast.Attribute(ast.Name(FRAME, ast.Load()), method, ast.Load())
    named = [ast.keyword(key, _tree(value)) for key, value in keywords.items()]
    return ast.Call(function, list(map(_tree, args)), named)


def delayed(expression: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression)


def is_private(name: str) -> bool:
    """Whether the compiler would put the name of the class before an attribute."""
    return name.startswith("__") and not name.endswith("__")


def _as_key(node: ast.expr) -> ast.expr:
    return at(frame_call("as_key", node), node)


def _tree(value: Any) -> ast.expr:
    return value if isinstance(value, ast.expr) else ast.Constant(value)


class Expressions(ast.NodeTransformer):
    def __init__(self, variables: Collection[str], first_parameter: str | None) -> None:
        self._variables = variables
        self._first_parameter = first_parameter
        self.functions: list[ast.FunctionDef] = []
        """Those that stand for comprehensions, to be defined before the statement."""
        self.is_generator = False
        self._numbers = itertools.count()
        self._inner_scopes = 0

    def visit(self, node: Any) -> Any:
        is_scope = isinstance(node, ast.GeneratorExp | ast.SetComp | ast.DictComp)
        is_scope |= isinstance(node, ast.ListComp) and not self._is_movable(node)
        self._inner_scopes += is_scope
        # A part that Python may skip becomes a lambda, which cannot yield for the function.
        is_lazy = isinstance(node, ast.BoolOp | ast.IfExp | ast.Compare)
        new = node if is_lazy and self._yields(node) else super().visit(node)
        self._inner_scopes -= is_scope
        return new if new is node else at(new, node)

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that its parts may differ in type."""
        match node:
            case ast.BoolOp(operation, values) if not self._yields(node):
                parts = [delayed(self.test(value)) for value in values]
                return at(frame_call("either", isinstance(operation, ast.Or), *parts), node)
            case ast.UnaryOp(ast.Not(), operand):
                return at(frame_call("negate", self.test(operand)), node)
        return at(frame_call("truth", self.visit(node)), node)

    def iterable(self, node: ast.expr) -> ast.expr:
        """What a `for` statement goes over."""
        match node:
            case ast.Call(ast.Name("enumerate" | "zip" | "reversed") as name, args, keywords) if (
                name.id not in self._variables
            ):
                function = frame_call("callee", name)
                keywords = list(map(self.visit, keywords))
                return at(ast.Call(function, list(map(self.iterable, args)), keywords), node)
            case ast.Call(
                ast.Name("ndindex" | "product") | ast.Attribute(_, "ndindex" | "product")
            ):
                self.generic_visit(node)
                node.func = at(frame_call("grid", node.func), node)
                return at(frame_call("followed", node), node)
            case ast.Starred():
                return self.visit(node)  # type: ignore[no-any-return]
        return at(frame_call("followed", self.visit(node)), node)

    def _yields(self, node: ast.AST) -> bool:
        return self.is_generator and yields([node])

    def _is_movable(self, node: Comprehension) -> bool:
        return not self._inner_scopes and can_be_function(node)

    def _moved(self, node: Comprehension, template: str, *default: ast.expr) -> ast.expr:
        name = f"_mk_comprehension_{next(self._numbers)}"
        self.functions.append(at(as_function(node, template, name), node))
        source = delayed(self.iterable(node.generators[0].iter))
        return at(
            ast.Call(ast.Name(name, ast.Load()), [source, *map(self.visit, default)], []), node
        )

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        return self._moved(node, "list") if self._is_movable(node) else self.generic_visit(node)

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        node.iter, node.target = self.visit(node.iter), self.visit(node.target)
        node.ifs = [at(frame_call("plain", self.test(x), _IN_COMPREHENSION), x) for x in node.ifs]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.visit(node.left), self.visit(node.right)
        return frame_call("binary", type(node.op).__name__, left, right)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_variable = isinstance(node.ctx, ast.Load) and node.id in self._variables
        return frame_call("get", node) if is_variable else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        node.value = self.visit(node.value)
        is_read = isinstance(node.ctx, ast.Load) and not is_private(node.attr)
        return frame_call("attribute", node.value, node.attr) if is_read else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if node.target.id not in self._variables:
            return self.generic_visit(node)
        return frame_call("assign", node.target.id, self.visit(node.value))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        branches = (delayed(self.visit(branch)) for branch in (node.body, node.orelse))
        return frame_call("choose", self.test(node.test), *branches)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        parts = [delayed(self.visit(value)) for value in node.values]
        return frame_call("either", isinstance(node.op, ast.Or), *parts)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.test(node)
        if isinstance(node.operand, ast.Constant):
            return node
        return frame_call("unary", type(node.op).__name__, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        operations = tuple(type(operation).__name__ for operation in node.ops)
        left, others = self.visit(node.left), list(map(self.visit, node.comparators))
        if len(others) == 1:
            return frame_call("compare", operations[0], left, others[0])
        return frame_call("chain", operations, left, *map(delayed, others))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        node.value = at(frame_call("indexed", node.value), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Name(name)) if name == SOURCE:
                return node
            case ast.Call(ast.Name(name), [ast.GeneratorExp() as items, *default], []) if (
                name in CONSUMERS
                and len(default) == (name == "next")
                and name not in self._variables
                and self._is_movable(items)
            ):
                return self._moved(items, name, *default)
            case ast.Call(
                ast.Name(name) | ast.Attribute(_, name), [ast.GeneratorExp() as items, *_]
            ) if name in READ_TO_THE_END and name not in self._variables:
                node.args[0] = ast.copy_location(ast.ListComp(items.elt, items.generators), items)
        is_bare_super = getattr(node.func, "id", "") == "super" and not node.args
        if is_bare_super and self._first_parameter:  # It would look in the frame of a body.
            names = ("__class__", self._first_parameter)
            node.args = [at(ast.Name(name, ast.Load()), node) for name in names]
        self.generic_visit(node)
        node.func = at(frame_call("callee", node.func), node)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        text = frame_call("formatted", self.visit(node.value), node.conversion, spec)
        return ast.FormattedValue(text, -1, None)

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        node.keys = [key and _as_key(key) for key in node.keys]
        return node

    def visit_DictComp(self, node: ast.DictComp) -> ast.expr:
        self.generic_visit(node)
        node.key = _as_key(node.key)
        return node

    def visit_Set(self, node: ast.Set) -> ast.expr:
        return frame_call("as_set", ast.List(list(map(self.visit, node.elts)), ast.Load()))

    def visit_SetComp(self, node: ast.SetComp) -> ast.expr:
        self.generic_visit(node)
        return frame_call("as_set", ast.ListComp(node.elt, node.generators))

    def visit_Lambda(self, node: Any) -> Any:
        """What a function or a class holds is converted when it is called."""
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_TypeAlias = visit_Lambda


_IN_COMPREHENSION = "a filter of a generator, a set or a dict"
