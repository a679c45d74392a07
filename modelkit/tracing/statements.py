"""Rewrite a function's statements into calls on a `Frame`.

Each body becomes a nested function that shares the variables. A jump sets a flag, and what follows
it is moved into the other branch or, failing that, guarded by the flag. In a generator, the
statements that yield or jump stay as they are.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from modelkit.tracing import liveness
from modelkit.tracing.expressions import FRAME, FRAME_CLASS, Expressions, at, delayed, frame_call
from modelkit.tracing.liveness import Exits, Names, always_leaves, always_raises, in_scope, jumps
from modelkit.tracing.places import RESULT, RETURNED

_ITEM, _HOLDER, _PASSES = "_mk_item", "_mk_holder", "_mk_passes"


def convert_function(function: ast.FunctionDef, outer: set[str], is_named: bool) -> ast.FunctionDef:
    """In place. `outer` are the variables of the functions around it.

    If it `is_named`, values take the names of its variables.
    """
    _Function(function, outer, is_named).convert()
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
    def __init__(self, function: ast.FunctionDef, outer: set[str], is_named: bool) -> None:
        self._function, self._is_named = function, is_named
        nodes = list(in_scope(function.body))
        self._globals = {n for node in nodes if isinstance(node, ast.Global) for n in node.names}
        self._shared = {n for node in nodes if isinstance(node, ast.Nonlocal) for n in node.names}
        self._parameters = [parameter.arg for parameter in liveness.parameters(function)]
        self._own = {*self._parameters, *liveness.bound(function.body)}
        self._own -= self._globals | self._shared
        self._outer = outer - self._globals - self._own
        positional = [*function.args.posonlyargs, *function.args.args]
        first = positional[0].arg if positional else None
        self._expressions = Expressions(self._own | self._outer, first)
        self._obstacle = _obstacle(nodes)
        self._flags: set[str] = set()
        self._bodies = 0

    def convert(self) -> None:
        function, body = self._function, self._function.body
        names = liveness.read(body) | self._shared
        late = liveness.read_at_any_time(body)
        if self._obstacle:
            self._expressions.is_generator = True
            body = self._native(body)
        else:
            body = [at(ast.With([ast.withitem(_load(FRAME))], self._returning(body)), function)]
        own = sorted(self._own | self._flags)
        variables = "".join(f"{name}, " for name in [*own, *sorted(self._outer & names)])
        outside = _listed((names | self._globals) - self._own - self._outer)
        lines = [
            *self._declarations(self._shared),
            *(f"{name}: object" for name in own if name not in self._parameters),
            f"{FRAME} = {FRAME_CLASS}(lambda: ({variables}), {(*own,)}, "
            f"{_listed(late)}, {outside})",
        ]
        function.body = [*_statements("\n".join(lines), function), *body]

    def _returning(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """The whole body. Where only its last statement returns, that needs no flag."""
        *others, last = body
        if isinstance(last, ast.Return) and not jumps(others):
            context = _Context(Exits(liveness.read([last])))
            return self._block(others, context) + self._native([last])
        self._flags |= {RETURNED, RESULT}
        if not always_leaves(body):
            body = [*body, at(ast.Return(None), last)]
        start = _statements(f"{RETURNED}, {RESULT} = False, {FRAME}.idle", body[0])
        end = _statements(f"return {FRAME}.result({RESULT})", self._function)
        return start + self._block(body, _Context(Exits())) + end

    def _native(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Statements whose jumps Python makes itself."""
        converted: list[ast.stmt] = []
        for statement in statements:
            if not jumps([statement]) and not liveness.yields([statement]):
                context = _Context(Exits(Names(self._own)))
                body = self._block([statement], context) or [ast.Pass()]
                converted.append(at(ast.With([ast.withitem(_load(FRAME))], body), statement))
            else:
                converted += self._with_functions(statement, self._kept)
        return converted

    def _kept(self, statement: Any) -> list[ast.stmt]:
        expressions = self._expressions
        if not hasattr(statement, "body") and not isinstance(statement, ast.Match):
            return [expressions.visit(statement)]
        if isinstance(statement, ast.If | ast.While):
            plain = frame_call("plain", expressions.test(statement.test), self._obstacle)
            statement.test = at(plain, statement.test)
        elif isinstance(statement, ast.For):
            statement.iter = expressions.visit(statement.iter)
        elif isinstance(statement, ast.With):
            statement.items = list(map(expressions.visit, statement.items))
        elif isinstance(statement, ast.Match):
            statement.subject = self._subject(statement)
        handlers = getattr(statement, "handlers", [])
        for part in (statement, *handlers, *getattr(statement, "cases", ())):
            for field in {"body", "orelse", "finalbody"} & set(part._fields):
                setattr(part, field, self._native(getattr(part, field)))
        for handler in handlers:
            handler.body.insert(0, at(ast.Expr(frame_call("handle")), handler))
        return [statement]

    def _block(self, statements: Sequence[ast.stmt], context: _Context) -> list[ast.stmt]:
        statements = [part for statement in statements for part in _simplified(statement)]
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
        return self._with_functions(statement, lambda _: self._converted(statement, context))

    def _with_functions(self, statement: ast.stmt, convert: Any) -> list[ast.stmt]:
        """A converted statement, after the functions that stand for its comprehensions."""
        expressions = self._expressions
        pending, expressions.functions = expressions.functions, []
        converted = [at(part, statement) for part in convert(statement)]
        functions, expressions.functions = expressions.functions, pending
        outer = self._own | self._outer
        return [*(convert_function(f, outer, self._is_named) for f in functions), *converted]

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
            case ast.Assign(targets):
                return [visit(statement), *self._labels(targets)]
            case ast.AugAssign():
                return self._update(statement)
            case ast.Global() | ast.Nonlocal():
                return []
            case ast.Raise(ast.expr() as error):
                statement.exc = at(frame_call("raised", visit(error)), statement)
                return [statement]
            case ast.Try() | ast.TryStar():
                return self._try(statement, context)
            case ast.With(items, body):
                for item in map(visit, items):
                    item.context_expr = at(frame_call("entered", item.context_expr), statement)
                # The context may swallow an error, and so end the body at any point.
                wide = context.after(context.exits.after | Names(map(context.flag, jumps(body))))
                statement.body = self._block(body, wide) or _statements("pass", statement)
                return [statement]
            case ast.Match(_, cases):
                statement.subject = self._subject(statement)
                for case in cases:
                    case.guard = case.guard and visit(case.guard)
                    case.body = self._block(case.body, context) or _statements("pass", statement)
                return [statement]
        return [visit(statement)]

    def _labels(self, targets: Sequence[ast.expr]) -> list[ast.stmt]:
        names = sorted(liveness.bound(targets) & self._own) if self._is_named else []
        plain = {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)}
        return [ast.Expr(frame_call("label", name, _load(name))) for name in names if name in plain]

    def _update(self, statement: ast.AugAssign) -> list[ast.stmt]:
        visit, target = self._expressions.visit, statement.target
        operation, old = type(statement.op).__name__, copy.copy(target)
        old.ctx = ast.Load()
        if isinstance(target, ast.Subscript):
            index = ast.Subscript(frame_call("keys"), visit(target.slice), ast.Load())
            operand = delayed(visit(statement.value))
            return [
                ast.Expr(frame_call("update_item", operation, visit(target.value), index, operand))
            ]
        start: list[ast.stmt] = []
        if isinstance(target, ast.Attribute) and isinstance(old, ast.Attribute):
            start.append(ast.Assign([ast.Name(_HOLDER, ast.Store())], visit(target.value)))
            target.value = old.value = at(_load(_HOLDER), target)
        new = frame_call("update", operation, visit(old), visit(statement.value))
        return [*start, ast.Assign([target], new), *self._labels([target])]

    def _subject(self, statement: ast.Match) -> ast.expr:
        """A class pattern would ask a value's own class, which is not that of an array."""
        patterns = (part for case in statement.cases for part in ast.walk(case.pattern))
        classes = [pattern.cls for pattern in patterns if isinstance(pattern, ast.MatchClass)]
        listed = delayed(ast.Tuple(classes, ast.Load()))
        return at(
            frame_call("matched", self._expressions.visit(statement.subject), listed), statement
        )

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
            first = at(ast.Assign([loop.target], _load(_ITEM)), loop)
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

    def _try(self, statement: ast.Try | ast.TryStar, context: _Context) -> list[ast.stmt]:
        kinds, nothing = jumps(statement.body), _statements("pass", statement)
        live = context.exits.after | context.live_at(jumps([statement]))
        flags = Names(map(context.flag, kinds))
        wide = context.after(context.exits.after | liveness.read([statement]) | flags)
        statement.body = self._block(statement.body, wide) or nothing
        if caught := [h.type for h in statement.handlers if not always_raises(h.body)]:
            classes = ast.Tuple([kind or _load("BaseException") for kind in caught], ast.Load())
            catching = ast.withitem(frame_call("catching", delayed(classes), _load(_PASSES)))
            statement.body = [at(ast.With([catching], statement.body), statement)]
        for handler in statement.handlers:
            check = at(ast.Expr(frame_call("handle")), handler)
            handler.body = [check, *self._block(handler.body, wide)]
        if statement.orelse:
            statement.orelse = self._guarded(statement.orelse, flags, context.live_at(kinds), wide)
        if statement.finalbody:
            exits = wide.exits.after | context.live_at(jumps([statement]) | kinds)
            statement.finalbody = self._block(statement.finalbody, wide.after(exits)) or nothing
        if not caught:
            return [statement]
        whole = self._body([statement], statement, _PASSES)
        return [whole, ast.Expr(frame_call("attempt", _name(whole), _listed(live)))]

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


def _obstacle(nodes: Sequence[ast.AST]) -> str:
    """What keeps a function's jumps from becoming flags, if anything does."""
    for node in nodes:
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return "a jump or a `yield` in a generator"
        if isinstance(node, ast.Try | ast.TryStar) and jumps(node.finalbody):
            return "a jump in a function that jumps out of a `finally`"
    return ""


def _simplified(statement: ast.stmt) -> list[ast.stmt]:
    """A statement in terms of fewer kinds. Each part of a check becomes a guard of its own."""
    match statement:
        case ast.AnnAssign(target, _, value):  # A shared variable cannot be annotated.
            return [at(ast.Assign([target], value), statement)] if value else []
        case ast.Assert(test, message) if __debug__:
            error = ast.Call(_load("AssertionError"), [message] if message else [], [])
            is_both = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
            parts = getattr(test, "values", []) if is_both else [test]
            failed = ast.BoolOp(ast.Or(), [ast.UnaryOp(ast.Not(), part) for part in parts])
            return _simplified(at(ast.If(failed, [ast.Raise(error)], []), statement))
        case ast.If(ast.BoolOp(ast.Or(), parts), [ast.Raise()] as body, []):
            return [at(ast.If(part, copy.deepcopy(body), []), statement) for part in parts]
    return [statement]


def _statements(text: str, source: ast.stmt) -> list[ast.stmt]:
    module = ast.parse(text)
    for node in ast.walk(module):
        vars(node).pop("lineno", None)
    return [at(statement, source) for statement in module.body]


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _name(body: ast.FunctionDef) -> ast.Name:
    return _load(body.name)


def _listed(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names))
