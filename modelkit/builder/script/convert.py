"""The decorator, and the way from a function to its rewritten twin."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from modelkit.builder.eager import EagerArray
from modelkit.builder.script.comprehensions import CONSUMERS
from modelkit.builder.script.expressions import FRAME_CLASS
from modelkit.builder.script.frame import Frame
from modelkit.builder.script.places import Snapshot
from modelkit.builder.script.statements import convert_function
from modelkit.builder.trees import leaves
from modelkit.errors import BuildError, BuildTypeError
from modelkit.graph.draft import TRACING

_F = TypeVar("_F", bound=Callable[..., Any])


def script(function: _F, /) -> _F:
    """Let a function use Python's `if`, `while` and `for` on values.

    Called on values, it adds If and Loop nodes that compute what the Python would, or raises.
    Conditions and iterables that are plain Python act while tracing. Called on arrays, it is the
    function as written. Functions defined inside it are converted too; others that it calls need
    their own decorator.

    Args:
        function: A function, a method or a lambda whose source can be found.

    Returns:
        A function with the same signature.

    Raises:
        BuildError: There is no source. When it is called: a variable is used where some path has
            not set it, branches give it two element types, or a branch or loop on data changes a
            Python object that cannot be carried, or holds `raise`, `try` or `yield`.

    Example:
        >>> @mk.script
        ... def halve(x):
        ...     while x.max() > 1:
        ...         x = x / 2
        ...     return x
        >>> mk.trace(halve, mk.float32["N"]).run({"x": [1, 4]})["output"].tolist()
        [0.25, 1.0]
    """
    given: Any = function
    if isinstance(given, staticmethod | classmethod):
        return type(given)(script(given.__func__))  # type: ignore[return-value]
    if isinstance(given, MethodType):
        return MethodType(script(given.__func__), given.__self__)  # type: ignore[return-value]
    if hasattr(given, "_redecorate"):  # `mk.function`, or this, was applied first.
        return given._redecorate(script(given.__wrapped__))  # type: ignore[no-any-return]
    if not isinstance(given, FunctionType):
        raise BuildTypeError(f"mk.script decorates a function written in Python, not {given!r}")
    converted = _converted(given)

    @functools.wraps(given)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (converted if _meets_values(given, args, kwargs) else given)(*args, **kwargs)

    call._redecorate = lambda same: same  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


def _meets_values(function: FunctionType, args: Any, kwargs: Any) -> bool:
    if TRACING.get() and not any(isinstance(x, EagerArray) for x in leaves((args, kwargs))):
        return True
    roots = {"args": args, "kwargs": kwargs, "function": function}
    return Snapshot(roots, function.__globals__, arrays=False).draft is not None


def _converted(function: FunctionType) -> FunctionType:
    code = function.__code__
    source = _definition(function)
    # The class gives private names their prefix, and hides the function's name from its body.
    path = code.co_qualname.split(".")[:-1]
    classes = [n for n, after in zip(path, [*path[1:], ""], strict=False) if "<" not in n + after]
    free = sorted({*code.co_freevars, FRAME_CLASS} - {"__class__"})
    shadowed = CONSUMERS.keys() & function.__globals__.keys()
    module: Any = ast.parse(f"def _({', '.join(free)}):\n class {(classes or ['_'])[-1]}: pass")
    module.body[0].body[0].body = [convert_function(source, {*code.co_freevars, *shadowed})]
    if classes and classes[-1] not in free:
        module.body[0].body.insert(0, ast.Global([classes[-1]]))
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, True)
    for _ in ("outer function", "class", "function"):
        compiled = [item for item in compiled.co_consts if isinstance(item, CodeType)][-1]
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[FRAME_CLASS] = CellType(Frame)
    closure = tuple(cells.get(name) or CellType() for name in compiled.co_freevars)
    twin = FunctionType(compiled, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _definition(function: FunctionType) -> ast.FunctionDef:
    """A copy of the function's syntax tree, with the lines that it has in its file or cell."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = list(_candidates(_parsed(text), code))
    if not found:
        raise BuildError(
            f"mk.script cannot find the source of {function.__qualname__} in {code.co_filename}; "
            "define it in a file or a notebook, or use mk.cond and mk.loop"
        )
    node: Any = copy.deepcopy(found[-1])
    if isinstance(node, ast.Lambda):
        body = [ast.copy_location(ast.Return(node.body), node.body)]
        named: Any = ast.parse("def _(): pass").body[0]
        named.name, named.args, named.body = "<lambda>", node.args, body
        node = ast.copy_location(named, node)
    node.decorator_list = []
    return node  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.AST:
    try:
        return ast.parse(text)
    except SyntaxError:  # The file has changed since it was imported.
        return ast.Module([], [])


def _candidates(tree: ast.AST, code: CodeType) -> Iterator[ast.AST]:
    """The definitions that may have given this code, outermost first."""
    spans = [p for p in code.co_positions() if None not in p and p[2:] != (0, 0)]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(part.lineno for part in (node, *node.decorator_list)) == code.co_firstlineno:
                yield node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            body = node.body
            start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            is_inside = all(start <= (a, c) and (b, d) <= end for a, b, c, d in spans)
            if node.lineno == code.co_firstlineno and is_inside:
                yield node
