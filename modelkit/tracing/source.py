"""From a function to its rewritten twin, by way of the source that it was compiled from."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import linecache
from collections.abc import Collection, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from modelkit.graph.journal import is_library
from modelkit.tracing import liveness
from modelkit.tracing.expressions import CONSUMERS, FRAME_CLASS
from modelkit.tracing.statements import convert_function

_INTROSPECTION = {"locals", "eval", "exec"}
"""What would see the rewriting."""

_PLUMBING = {"PUSH_NULL", "PRECALL", "NOP", "NOT_TAKEN", "EXTENDED_ARG"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}

_Definitions = dict[tuple[str, int], list[Any]]


def twin(function: FunctionType, make_frame: Any) -> FunctionType | str:
    """The function as the tracer runs it, or the reason why it cannot be converted."""
    code = function.__code__
    compiled = _converted_code(function)
    if isinstance(compiled, str):
        return compiled
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[FRAME_CLASS] = CellType(make_frame)
    closure = tuple([cells.get(name) or CellType() for name in compiled.co_freevars])
    new = FunctionType(compiled, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def remember(function: FunctionType) -> None:
    """Read a function's file now, so that a later edit of the file does no harm."""
    linecache.checkcache(function.__code__.co_filename)
    linecache.getlines(function.__code__.co_filename, function.__globals__)


def _converted_code(function: FunctionType) -> CodeType | str:
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    shadowed = frozenset(name for name in CONSUMERS if name in function.__globals__)
    return _convert(code, code.co_filename, shadowed)


@functools.lru_cache(maxsize=8192)
def _convert(code: CodeType, file: str, shadowed: frozenset[str]) -> CodeType | str:
    """`file` is there for the cache, since equal code may come from two files."""
    node = _definition(code)
    if node is None:
        linecache.checkcache(file)  # What was remembered may be older than the import.
        node = _definition(code)
    if node is None and linecache.getlines(file):
        return "its file has changed since it was imported; reload its module"
    if node is None:
        return "its source cannot be found; define it in a file or a notebook"
    if isinstance(node, ast.AsyncFunctionDef):
        return "it is async; move the computation to a plain function"
    if used := _INTROSPECTION & liveness.read(node.body) - {*code.co_varnames, *code.co_cellvars}:
        return f"it uses {min(used)}; move the computation to a function that does not"
    is_named = not is_library(file)
    return _compiled(convert_function(node, {*code.co_freevars, *shadowed}, is_named), code)


def _definition(code: CodeType) -> Any:
    """A function's own syntax tree, if the file still has the one that gives its code."""
    definitions, imported = _parsed("".join(linecache.getlines(code.co_filename)))
    # pytest compiles other code for `assert`, on the same lines.
    is_rewritten = any("@pytest_ar" in inner.co_names for inner in _nested(code))
    for node in definitions.get((code.co_name, code.co_firstlineno), ()):
        asserts = [x for x in ast.walk(node) if isinstance(x, ast.Assert)] if is_rewritten else []
        skipped = {n for x in asserts for n in range(x.lineno, (x.end_lineno or x.lineno) + 1)}
        if _does_the_same(_compiled(node, code, imported), code, skipped):
            return _as_function(_copied(node))
    return None


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> tuple[_Definitions, set[str]]:
    """A file's functions and lambdas, by name and first line, and the names that it imports."""
    found: _Definitions = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return found, set()
    for node in ast.walk(tree):
        if isinstance(node, liveness.FUNCTIONS):
            first = min(part.lineno for part in (node, *node.decorator_list))
            found.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
    aliases = (node for node in liveness.in_scope(tree.body) if isinstance(node, ast.alias))
    return found, set(liveness.bound(aliases)) - {"*"}


def _copied(node: Any) -> Any:
    """As `copy.deepcopy`, which takes several times as long."""
    if isinstance(node, list):
        return [_copied(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    new = type(node).__new__(type(node))
    vars(new).update({name: _copied(part) for name, part in vars(node).items()})
    return new


def _as_function(node: Any) -> Any:
    """A definition without what is evaluated outside it, such as decorators and defaults."""
    if isinstance(node, ast.Lambda):
        named: Any = ast.parse("def _(): pass").body[0]
        named.name, named.args = "<lambda>", node.args
        named.body = [ast.copy_location(ast.Return(node.body), node.body)]
        node = ast.copy_location(named, node)
    node.decorator_list, node.returns, node.type_params = [], None, []
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for parameter in liveness.parameters(node):
        parameter.annotation = None
    return node


def _compiled(definition: Any, code: CodeType, imported: Collection[str] = ()) -> CodeType:
    """The code of a definition that has the same variables around it as `code` has.

    Python compiles a call of a module's function differently, so the imports matter too.
    """
    path = code.co_qualname.split(".")[:-1]
    classes = [n for n, after in zip(path, [*path[1:], ""], strict=False) if "<" not in n + after]
    free = sorted({*code.co_freevars, FRAME_CLASS} - {"__class__"})
    # A class gives private names their prefix. What is defined here must not hide a global.
    scope, defined = (f"class {classes[-1]}:", classes[-1]) if classes else ("if 1:", code.co_name)
    hidden = f"global {defined}" if defined.isidentifier() and defined not in free else "pass"
    module: Any = ast.parse(f"def _({', '.join(free)}):\n {hidden}\n {scope} pass")
    is_lambda = isinstance(definition, ast.Lambda)
    statement = ast.copy_location(ast.Expr(definition), definition) if is_lambda else definition
    module.body[0].body[1].body = [statement]
    names = {name for inner in _nested(code) for name in inner.co_names if name in imported}
    module.body += ast.parse("".join(f"import {name}\n" for name in names)).body
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, code.co_filename, "exec", flags, True)
    return [*_outermost(compiled, code.co_name, 1 + bool(classes))][-1]


def _outermost(code: CodeType, name: str, skipped: int) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            is_found = skipped <= 0 and inner.co_name == name
            yield from [inner] if is_found else _outermost(inner, name, skipped - 1)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


def _does_the_same(a: CodeType, b: CodeType, skipped: Collection[int]) -> bool:
    def parameters(code: CodeType) -> tuple[str, ...]:
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    is_identical = a.replace(co_flags=b.co_flags) == b
    return is_identical or (parameters(a), _steps(a, skipped)) == (
        parameters(b),
        _steps(b, skipped),
    )


def _steps(code: CodeType, skipped: Collection[int]) -> list[tuple[Any, ...]]:
    """What code does, without the details that depend on the module around it."""
    instructions = list(dis.get_instructions(code))
    lines = {step.offset: step.positions and step.positions.lineno for step in instructions}
    steps = []
    for step in instructions:
        line, operand = lines[step.offset], step.argval
        # The compiler copies a function's last lines to where a statement before them ends.
        is_loose = skipped and (step.opname.startswith(("RETURN", "JUMP")) or operand is None)
        if step.opname in _PLUMBING or line is None or line in skipped or is_loose:
            continue
        if operand == code.co_qualname and step.opcode in dis.hasconst:
            operand = None  # The body of a class notes where it is.
        elif step.opcode in _JUMPS:
            operand = None if skipped else lines.get(operand)
        elif isinstance(operand, CodeType):
            operand = _steps(operand, skipped)
        elif step.opcode in dis.hasconst and not isinstance(operand, frozenset):
            operand = repr(operand)  # 1 is not 1.0.
        steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand))
    return steps
