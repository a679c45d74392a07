"""What a function's statements read, bind and jump to. Only live variables are carried."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)
_SCOPES = (*FUNCTIONS, ast.Lambda, ast.ClassDef)


class Exits(NamedTuple):
    """The variables that are live where a block ends, and where each kind of jump leads."""

    after: Names = Names()
    broken: Names = Names()
    continued: Names = Names()


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those inside them, short of what nested functions and classes hold."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def bound(nodes: Iterable[ast.AST]) -> Names:
    """The variables that these nodes may set or delete."""
    names: set[str | None] = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
        elif isinstance(name := getattr(node, "name", None), str):  # Such as a definition.
            names.add(name)
    return Names(filter(None, names))


def parameters(function: ast.FunctionDef) -> list[ast.arg]:
    args = function.args
    return [
        *args.posonlyargs,
        *args.args,
        *filter(None, [args.vararg, args.kwarg]),
        *args.kwonlyargs,
    ]


def yields(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in in_scope(nodes))


def only_updated(loop: ast.stmt) -> Names:
    """The variables that are set by `+=` and its kin alone, and so may stay the same objects."""
    nodes = list(in_scope([loop]))
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    others = [node for node in nodes if isinstance(node, ast.Name) and node not in updated]
    return bound(updated) - bound(others)


def read(nodes: Iterable[ast.AST]) -> Names:
    names = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
    return Names(names)


def read_at_any_time(body: Sequence[ast.stmt]) -> Names:
    """The variables that nested functions, generators and exception handlers may read."""
    late: list[ast.AST] = []
    for node in in_scope(body):
        if isinstance(node, (*_SCOPES, ast.GeneratorExp)):
            late.append(node)
        elif isinstance(node, ast.Try | ast.TryStar):
            late += [*node.handlers, *node.finalbody]
    return read(late)


def jumps(statements: Sequence[ast.AST]) -> set[type]:
    """The kinds of jump that may leave these statements."""
    found: set[type] = set()
    for statement in statements:
        if isinstance(statement, ast.Return | ast.Break | ast.Continue):
            found.add(type(statement))
        elif isinstance(statement, LOOPS):
            found |= (jumps(statement.body) & {ast.Return}) | jumps(statement.orelse)
        elif not isinstance(statement, (*_SCOPES, ast.expr)):
            found |= jumps(list(ast.iter_child_nodes(statement)))
    return found


def always_leaves(statements: Sequence[ast.stmt]) -> bool:
    """Whether the end of these statements is never reached."""
    for statement in statements:
        match statement:
            case ast.Return() | ast.Break() | ast.Continue() | ast.Raise():
                return True
            case ast.If(_, body, other) if always_leaves(body) and always_leaves(other):
                return True
            case ast.While() | ast.For() if ast.Break not in jumps(statement.body):
                if is_endless(statement) or always_leaves(statement.orelse):
                    return True
    return False


def always_raises(statements: Sequence[ast.stmt]) -> bool:
    return always_leaves(statements) and not jumps(statements)


def is_endless(loop: ast.While | ast.For) -> bool:
    if isinstance(loop, ast.While):
        return getattr(loop.test, "value", 0) in (1, True)
    return isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "itertools.count"


def live_before(statements: Sequence[ast.stmt], exits: Exits) -> Names:
    live = exits.after
    for statement in reversed(statements):
        live = _live_before(statement, exits._replace(after=live))
    return live


def live_at_head(loop: ast.While | ast.For, exits: Exits) -> Names:
    """The variables that are live between two iterations."""
    inside = live_before(loop.body, Exits(broken=exits.after))
    ended = Names() if is_endless(loop) else live_before(loop.orelse, exits)
    if isinstance(loop, ast.While):
        return inside | ended | read([loop.test])
    return (inside - bound([loop.target])) | ended | read([loop.target])


def _live_before(statement: ast.stmt, exits: Exits) -> Names:
    match statement:
        case ast.Return():
            return read([statement])
        case ast.Break():
            return exits.broken
        case ast.Continue():
            return exits.continued
        case ast.If(test, body, other):
            return read([test]) | live_before(body, exits) | live_before(other, exits)
        case ast.While():
            return live_at_head(statement, exits)
        case ast.For():
            return live_at_head(statement, exits) | read([statement.iter])
        case ast.With(items, body):
            return read(items) | live_before(body, exits)
        case ast.Assign(targets):
            names = (part for target in targets for part in ast.walk(target))
            stored = (n.id for n in names if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
            return exits.after.difference(stored) | read([statement])
        case ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return (exits.after - {name}) | read([statement])
    targets_of_jumps = exits.broken | exits.continued if jumps([statement]) else Names()
    return exits.after | targets_of_jumps | read([statement])
