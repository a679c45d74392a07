"""Rewrite a function's statements into calls on a `Frame`.

Each body becomes a nested function that shares the variables. A jump sets a flag, and what follows
it is moved into the other branch or, failing that, guarded by the flag.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from modelkit.builder.script import liveness
from modelkit.builder.script.expressions import (
    FRAME,
    FRAME_CLASS,
    Expressions,
    at,
    delayed,
    frame_call,
)
from modelkit.builder.script.liveness import FUNCTIONS, Exits, Names, always_leaves, in_scope, jumps
from modelkit.builder.script.run import RESULT, RETURNED

_ITEM, _HOLDER = "_mk_item", "_mk_holder"


def convert_function(function: ast.FunctionDef, outer: set[str]) -> ast.FunctionDef:
    """In place. `outer` are the variables of the functions around it."""
    _Function(function, outer).convert()
    return function


class _Context(NamedTuple):
    exits: Exits
    depth: int = 0
    """How many loops lie around the statement."""

    def after(self, names: Names) -> _Context:
        return self._replace(exits=self.exits._replace(after=names))

    def flag(self, jump: type) -> str:
        return RETURNED if jump is ast.Return else f"_mk_{jump.__name__.lower()}_{self.depth}"

    def live_at(self, kinds: Iterable[type]) -> Names:
        """What is read where these jumps lead. A loop reads the flags that end it."""
        targets: dict[type, Names] = {
            ast.Break: self.exits.broken | {self.flag(ast.Break)},
            ast.Continue: self.exits.continued,
            ast.Return: Names({RESULT, RETURNED} if self.depth else {RESULT}),
        }
        return Names().union(*(targets[kind] for kind in kinds))


class _Function:
    def __init__(self, function: ast.FunctionDef, outer: set[str]) -> None:
        self._function = function
        nodes = list(in_scope(function.body))
        self._globals = {n for node in nodes if isinstance(node, ast.Global) for n in node.names}
        self._shared = {n for node in nodes if isinstance(node, ast.Nonlocal) for n in node.names}
        self._parameters = [n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg)]
        self._own = {*self._parameters, *liveness.bound(function.body)}
        self._own -= self._globals | self._shared
        self._outer = outer - self._globals - self._own
        positional = [*function.args.posonlyargs, *function.args.args]
        first = positional[0].arg if positional else None
        self._expressions = Expressions(self._own | self._outer, first)
        self._flags = {RETURNED}
        self._bodies = 0

    def convert(self) -> None:
        function, body = self._function, self._function.body
        names = liveness.read(body) | self._shared
        late = liveness.read_at_any_time(body)
        if obstacle := _obstacle(function):
            _require_plain(function, obstacle)
            return
        if not always_leaves(body):
            body = [*body, at(ast.Return(None), body[-1])]
        body = self._block(body, _Context(Exits()))
        own = sorted(self._own | self._flags | {RESULT})
        variables = ", ".join([*own, *sorted(self._outer & names)])
        outside = sorted((names | self._globals) - self._own - self._outer)
        arguments = f"lambda: ({variables},), {own}, {sorted(late)}, {outside}"
        lines = [
            *self._declarations(self._shared),
            *(f"{name}: object" for name in own if name not in self._parameters),
            f"with {FRAME_CLASS}({arguments}) as {FRAME}:",
            f" return {FRAME}.result()",
        ]
        function.body = _statements("\n".join(lines), function)
        wrapper: Any = function.body[-1]
        wrapper.body[:0] = body

    def _block(self, statements: Sequence[ast.stmt], context: _Context) -> list[ast.stmt]:
        lives = [context.exits.after]
        for statement in reversed(statements[1:]):
            lives.append(liveness.live_before([statement], context.after(lives[-1]).exits))
        converted: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            rest, kinds, live = statements[position + 1 :], jumps([statement]), lives.pop()
            if not rest or always_leaves([statement]):
                return converted + self._statement(statement, context)
            if not kinds:
                converted += self._statement(statement, context.after(live))
            elif isinstance(statement, ast.If) and always_leaves(statement.body):
                statement.orelse += rest
                return converted + self._statement(statement, context)
            elif isinstance(statement, ast.If) and always_leaves(statement.orelse):
                statement.body += rest
                return converted + self._statement(statement, context)
            else:
                flags = Names(map(context.flag, kinds))
                converted += self._statement(statement, context.after(live | flags))
                return converted + self._guarded(rest, flags, context.live_at(kinds), context)
        return converted

    def _guarded(
        self, rest: Sequence[ast.stmt], flags: Names, if_jumped: Names, context: _Context
    ) -> list[ast.stmt]:
        """Statements that run unless one of these flags is set."""
        live = context.exits.after | if_jumped | context.live_at(jumps(rest))
        body = self._body(self._block(rest, context), rest[0])
        call = frame_call("unless", _listed(flags), _name(body), _listed(live), _listed(if_jumped))
        return [body, at(ast.Expr(call), rest[0])]

    def _statement(self, statement: ast.stmt, context: _Context) -> list[ast.stmt]:
        expressions = self._expressions
        pending, expressions.functions = expressions.functions, []
        converted = self._converted(statement, context)
        functions, expressions.functions = expressions.functions, pending
        converted[:0] = (convert_function(f, self._own | self._outer) for f in functions)
        return [at(part, statement) for part in converted]

    def _converted(self, statement: ast.stmt, context: _Context) -> list[ast.stmt]:
        visit = self._expressions.visit
        match statement:
            case ast.If(test, body, other):
                live = context.exits.after | context.live_at(jumps([statement]))
                bodies = [self._body(self._block(b, context), statement) for b in (body, other)]
                call = frame_call("branch", self._expressions.test(test), *map(_name, bodies))
                call.args.append(ast.Constant(_listed(live)))  # type: ignore[arg-type]
                return [*bodies, ast.Expr(call)]
            case ast.While() | ast.For():
                return self._loop(statement, context)
            case ast.Return() | ast.Break() | ast.Continue():
                kind = type(statement)
                live = context.live_at([kind])
                result = visit(value) if (value := getattr(statement, "value", None)) else None
                return [ast.Expr(frame_call("jump", context.flag(kind), _listed(live), result))]
            case ast.AnnAssign(target, _, value):  # A shared variable cannot be annotated.
                plain = [at(ast.Assign([target], value), statement)] if value else []
                return self._block(plain, context)
            case ast.Assign(targets):
                names = _listed(liveness.bound(targets) & self._own)
                return [visit(statement), ast.Expr(frame_call("label", names))]
            case ast.AugAssign(ast.Name(name) as target, operation, value):
                old = visit(at(ast.Name(name, ast.Load()), target))
                new = frame_call("update", type(operation).__name__, old, visit(value))
                return [ast.Assign([target], new), ast.Expr(frame_call("label", (name,)))]
            case ast.AugAssign(ast.Subscript(holder, key), operation, value):
                index = ast.Subscript(frame_call("keys"), visit(key), ast.Load())
                parts = type(operation).__name__, visit(holder), index, delayed(visit(value))
                return [ast.Expr(frame_call("update_item", *parts))]
            case ast.AugAssign(ast.Attribute(holder, name), operation, value):
                old = ast.Attribute(ast.Name(_HOLDER, ast.Load()), name, ast.Load())
                new = frame_call("update", type(operation).__name__, old, visit(value))
                return [
                    ast.Assign([ast.Name(_HOLDER, ast.Store())], visit(holder)),
                    ast.Assign([ast.Attribute(old.value, name, ast.Store())], new),
                ]
            case ast.Global() | ast.Nonlocal():
                return []
            case ast.FunctionDef():
                statement.decorator_list = list(map(visit, statement.decorator_list))
                statement.args = visit(statement.args)
                return [convert_function(statement, self._own | self._outer)]
            case ast.Raise():
                return [ast.Expr(frame_call("forbid", "raise")), statement]
            case ast.Try() | ast.TryStar():
                return [ast.Expr(frame_call("forbid", "try")), self._try(statement, context)]
            case ast.With(items, body):
                statement.items = list(map(visit, items))
                statement.body = self._block(body, context) or [ast.Pass()]
                return [statement]
            case ast.Match(subject, cases):
                statement.subject = frame_call("plain", visit(subject), "match")
                for case in cases:
                    case.body = self._block(case.body, context) or [ast.Pass()]
                return [statement]
        return [statement if isinstance(statement, FUNCTIONS) else visit(statement)]

    def _loop(self, loop: ast.While | ast.For, context: _Context) -> list[ast.stmt]:
        exits, kinds = context.exits, jumps(loop.body)
        head = liveness.live_at_head(loop, exits)
        inner = _Context(Exits(head, exits.after, head), context.depth + 1)
        own_flags = sorted(inner.flag(kind) for kind in (ast.Break, ast.Continue))
        self._flags.update(own_flags)
        ending = kinds - {ast.Continue}
        stops, if_stopped = Names(map(inner.flag, ending)), inner.live_at(ending)
        live = head | exits.after | context.live_at(kinds & {ast.Return})
        facts = {
            "head": _listed(head),
            "stops": _listed(stops),
            "live": _listed(live | stops if loop.orelse else live),
            "if_stopped": _listed(if_stopped),
            "changed": _listed(liveness.bound([loop]) & head - liveness.only_updated(loop)),
        }
        start = _statements(f"{own_flags[1]} = False", loop)
        if isinstance(loop, ast.For):
            reads_item = bool(liveness.bound([loop.target]) & liveness.read(loop.body))
            first = at(ast.Assign([loop.target], ast.Name(_ITEM, ast.Load())), loop)
            body = self._body(start + self._block([first, *loop.body], inner), loop, _ITEM)
            iterable = self._expressions.iterable(loop.iter)
            call = frame_call("iterate", iterable, _name(body), reads_item=reads_item, **facts)
        else:
            body = self._body(start + self._block(loop.body, inner), loop)
            test = delayed(self._expressions.test(loop.test))
            call = frame_call("repeat", test, _name(body), **facts)
        converted = [*_statements(f"{own_flags[0]} = False", loop), body, ast.Expr(call)]
        if loop.orelse:
            converted += self._guarded(loop.orelse, stops, if_stopped | exits.after, context)
        return converted

    def _try(self, statement: ast.Try | ast.TryStar, context: _Context) -> ast.stmt:
        kinds = jumps(statement.body)
        flags = Names(map(context.flag, kinds))
        wide = context.after(context.exits.after | liveness.read([statement]) | flags)
        statement.body = self._block(statement.body, wide) or [ast.Pass()]
        for handler in statement.handlers:
            check = at(ast.Expr(frame_call("handle")), handler)
            handler.body = [check, *self._block(handler.body, wide)]
        if statement.orelse:
            statement.orelse = self._guarded(statement.orelse, flags, context.live_at(kinds), wide)
        if statement.finalbody:
            exits = wide.exits.after | context.live_at(jumps([statement]) | kinds)
            statement.finalbody = self._block(statement.finalbody, wide.after(exits)) or [
                ast.Pass()
            ]
        return statement

    def _body(
        self, statements: list[ast.stmt], source: ast.stmt, item: str = ""
    ) -> ast.FunctionDef:
        """A nested function that runs these statements on the variables of this one."""
        self._bodies += 1
        names = liveness.bound(statements) & (self._own | self._shared | self._flags)
        lines = "; ".join(self._declarations(names)) or "pass"
        body: Any = _statements(f"def _mk_body_{self._bodies}({item}): {lines}", source)[0]
        body.body += statements
        return body  # type: ignore[no-any-return]

    def _declarations(self, shared: Iterable[str]) -> list[str]:
        kinds = (("global", self._globals), ("nonlocal", shared))
        return [f"{word} {', '.join(sorted(names))}" for word, names in kinds if names]


def _obstacle(function: ast.AST) -> str:
    """What keeps a function's bodies from becoming nested functions, if anything does."""
    for node in in_scope(getattr(function, "body", ())):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return "a function with yield"
        if isinstance(node, ast.Try | ast.TryStar) and jumps(node.finalbody):
            return "a function that jumps out of a finally"
    return "an async function" if isinstance(function, ast.AsyncFunctionDef) else ""


def _require_plain(function: ast.FunctionDef, obstacle: str) -> None:
    """Leave the statements as they are, and have each condition say why it cannot be a value."""
    for node in list(in_scope(function.body)):
        if isinstance(node, ast.If | ast.While | ast.For):
            field = "iter" if isinstance(node, ast.For) else "test"
            call = frame_call("plain", getattr(node, field), obstacle)
            call.func.value.id = FRAME_CLASS  # type: ignore[attr-defined]
            setattr(node, field, at(call, node))


def _statements(text: str, source: ast.stmt) -> list[ast.stmt]:
    module = ast.parse(text)
    for node in ast.walk(module):
        vars(node).pop("lineno", None)
    return [at(statement, source) for statement in module.body]


def _name(body: ast.FunctionDef) -> ast.Name:
    return ast.Name(body.name, ast.Load())


def _listed(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names))
