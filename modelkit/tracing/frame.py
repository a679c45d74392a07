"""What a rewritten function calls. Each method is plain Python until it meets a value."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import CellType, FunctionType
from typing import Any

import numpy as np

from modelkit.builder.value import Value
from modelkit.errors import BuildError
from modelkit.graph.journal import users_line
from modelkit.tracing import (
    branches,
    builtins,
    calls,
    conditions,
    items,
    joining,
    operators,
    steps,
    text,
)
from modelkit.tracing.branches import Raises, branch
from modelkit.tracing.conditions import any_of, negate, truth
from modelkit.tracing.loops import Body, LoopStatement, Names
from modelkit.tracing.places import (
    RESULT,
    RETURNED,
    Globals,
    Idle,
    Maybe,
    Place,
    Unusable,
    Variables,
    awake,
    find,
    is_users,
    refusal,
)
from modelkit.tracing.run import Restart, Retrace, Run, shaped, watched


class Frame:
    """One call of a rewritten function. `closure` hands over the cells of its variables."""

    truth, negate = staticmethod(truth), staticmethod(negate)
    idle = Idle()

    def __init__(
        self, run: Run, closure: FunctionType, own: Names, late: Names, outside: Names
    ) -> None:
        self.run, self.get = run, run.usable
        self._closure, self._names = closure, (own, late, outside)

    @cached_property
    def variables(self) -> Variables:
        closure, (own, late, outside) = self._closure, self._names
        cells = dict(zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True))
        named = Globals(closure.__globals__, outside) if is_users(closure) else None
        return Variables(cells, own, late, named)

    def __enter__(self) -> None:
        self.run.stack.append(self)

    def __exit__(self, *_: Any) -> None:
        self.run.stack.pop()

    # Variables

    def assign(self, name: str, item: Any) -> Any:
        Place(self.variables.cells[name]).set(item)
        self.label(name, item)
        return item

    def label(self, name: str, item: Any) -> None:
        if self.run.bodies and name in self.variables.own:
            self.run.lines[self.variables.own[name]] = users_line()
        if isinstance(item, Value):
            joining.label(item, name)

    def result(self, item: Any) -> Any:
        if isinstance(item := awake(item), Unusable):
            raise refusal(item.reason, *item.lines)
        return item

    # Expressions

    def callee(self, function: Any) -> Any:
        return calls.callee(self.run, function)

    def grid(self, function: Any) -> Any:
        """A callee whose result a `for` statement goes over, and that may be nested ranges."""
        return partial(steps.grid, function, self.callee(function))

    def attribute(self, holder: Any, name: str) -> Any:
        run = self.run
        if isinstance(holder := run.operand(holder), Value):
            return builtins.value_attribute(holder, name)
        found = getattr(type(holder), name, None)
        is_property = type(found) is property and not hasattr(type(holder), "__getattr__")
        getter = getattr(found, "fget", None) if is_property else None
        if type(getter) is FunctionType and is_users(getter):
            return calls.call(run, getter, holder)
        return run.usable(getattr(holder, name))

    def indexed(self, holder: Any) -> Any:
        if isinstance(holder := self.run.operand(holder), items.INDEXED):
            return items.Indexed(self.run, holder)
        is_python = type(getattr(type(holder), "__getitem__", None)) is FunctionType
        return _Subscripted(self.run, holder) if is_python else holder

    def binary(self, operation: str, a: Any, b: Any) -> Any:
        return shaped(self.run, operators.binary(self.run, operation, a, b))

    def unary(self, operation: str, item: Any) -> Any:
        return operators.unary(self.run, operation, item)

    def compare(self, operation: str, a: Any, b: Any) -> Any:
        return operators.compare(self.run, operation, a, b)

    def update(self, operation: str, old: Any, operand: Any) -> Any:
        return operators.update(self.run, operation, old, operand)

    def update_item(self, operation: str, holder: Any, index: Any, operand: Body) -> None:
        run = self.run
        watched(run, operators.update_item, run, operation, run.operand(holder), index, operand)

    def keys(self) -> Any:
        return np.s_

    def formatted(self, item: Any, conversion: int, spec: str) -> str:
        return text.formatted(self.run, item, conversion, spec)

    def as_key(self, item: Any) -> Any:
        text.require_known(self.run, item)
        return item

    def as_set(self, members: list[Any]) -> Any:
        return conditions.as_set(set, members)

    def followed(self, iterable: Any) -> Any:
        iterable = self.run.operand(iterable)
        if isinstance(iterable, str):
            text.require_known(self.run, iterable)
        method = operators.special_method(iterable, "iter")
        return calls.call(self.run, method, iterable) if method else steps.followed(iterable)

    # Errors, and what the data cannot decide

    def raised(self, error: Any) -> Any:
        error = error() if isinstance(error, type) else error
        if not isinstance(error, BuildError) or not error.is_refusal:
            self.run.thrown = error, users_line()
        return error

    def attempt(self, statement: Body, live: Names) -> None:
        branches.follow(self.run, statement, partial(self.branch, live=live))

    def catching(self, classes: Callable[[], Any], passes: Any) -> Any:
        return self.run.catching(classes, passes)

    def entered(self, context: Any) -> Any:
        """What a `with` statement enters."""
        if type(context) is np.errstate and is_users(self._closure):
            return self._watching_errors(context)
        return self._suppressing(context) if type(context) is contextlib.suppress else context

    @contextlib.contextmanager
    def _watching_errors(self, context: Any) -> Iterator[None]:
        nodes, line = self.run.draft.block.nodes, users_line()
        with context:
            count, raises = len(nodes), "raise" in np.geterr().values()
            yield
        if raises and len(nodes) > count:
            message = "a model cannot raise for floating-point errors; test with np.isfinite"
            raise refusal(message, line)

    @contextlib.contextmanager
    def _suppressing(self, context: Any) -> Iterator[None]:
        with context, self.run.catching(lambda: context._exceptions):
            try:
                yield
            except BaseException as error:
                if _is_tracers(error):
                    context._exceptions = ()
                raise

    def handle(self) -> None:
        """An `except` must not hide an error that the Python itself would not have raised."""
        if _is_tracers(error := sys.exception()):
            raise error  # type: ignore[misc]

    def plain(self, flag: Any, construct: str) -> Any:
        if isinstance(flag, Value):
            raise refusal(
                f"{construct} cannot depend on the data; use a for statement that fills a list"
            )
        return flag

    def matched(self, subject: Any, patterns: Callable[[], tuple[type, ...]]) -> Any:
        """The subject of a `match`, which has patterns for these classes."""
        for value in find(Value | Maybe, [subject]):
            if isinstance(value, Maybe) or (value._is_weak and value.dtype == bool):
                raise refusal("`match` cannot ask whether the data gave True or None; use `if`")
            if builtins.is_instance(value, patterns()) and not isinstance(value, patterns()):
                raise refusal("`match` cannot ask for the class of a value; use isinstance")
        return subject

    # Branches

    def branch(self, flag: Any, then: Body, otherwise: Body, live: Names) -> None:
        if isinstance(flag, Value):
            branch(self.run, flag, (then, otherwise), self.variables.dead(live))
        else:
            (then if flag else otherwise)()

    def choose(self, flag: Any, then: Body, otherwise: Body) -> Any:
        if not isinstance(flag, Value):
            return (then if flag else otherwise)()
        place = Place(CellType())
        with self.run.holding("this expression", [place.holder]):
            branch(self.run, flag, (lambda: place.set(then()), lambda: place.set(otherwise())), ())
        return self.get(place.get())

    def either(self, is_or: bool, first: Body, *others: Body) -> Any:
        """`a or b`, or `a and b`."""
        item = first()
        if not others:
            return item
        flag = truth(item)
        is_flag = isinstance(item, Value) and item._is_weak and item.dtype == bool
        bodies = (lambda: is_or if is_flag else item), lambda: self.either(is_or, *others)
        return self.choose(flag, *(bodies if is_or else bodies[::-1]))

    def chain(self, operations: tuple[str, ...], left: Any, *others: Body) -> Any:
        """`a < b < c`."""
        right = others[0]()
        result = self.compare(operations[0], left, right)
        if not others[1:]:
            return result
        return self.either(
            False, lambda: result, lambda: self.chain(operations[1:], right, *others[1:])
        )

    # Jumps

    def jump(self, flag: str, live: Names, result: Any) -> None:
        own = self.variables.own
        if self.run.bodies:
            self.variables.rest(live)
        own[flag].set(True)
        if len(self.run.stack) == self.run.array_depth and isinstance(result, tuple | list):
            result = calls.call(self.run, np.array, result)
        if flag == RETURNED:
            own[RESULT].set(result)
            self.label(RESULT, None)

    def unless(self, flags: Names, body: Body, live: Names, if_jumped: Names) -> None:
        """Run the statements that follow a jump, where it was not taken."""
        own = self.variables.own
        places = [own[flag] for flag in flags if own[flag].get() is not False]

        def jumped() -> None:
            if self.run.bodies:
                self.variables.rest(if_jumped)
            if len(places) == 1:
                places[0].set(True)

        def went_on() -> None:
            for flag in flags:
                own[flag].set(False)
            if RETURNED in flags:
                own[RESULT].set(Idle())
            body()

        self.branch(truth(self.is_set(flags)), jumped, went_on, live)

    def is_set(self, flags: Names) -> Any:
        return any_of(self.variables.own[flag].get() for flag in flags)

    # Loops

    def repeat(self, test: Body, body: Body, **names: Names) -> None:
        LoopStatement(self, body, **names).run_while(test)

    def iterate(self, iterable: Any, body: Body, *, reads_item: bool, **names: Names) -> None:
        LoopStatement(self, body, **names).run_for(iterable, reads_item)


class _Subscripted:
    """An object whose subscripts are written in Python, such as `np.r_`."""

    def __init__(self, run: Run, holder: Any) -> None:
        self._run, self._holder = run, holder

    def __getitem__(self, index: Any) -> Any:
        return calls.call(self._run, type(self._holder).__getitem__, self._holder, index)

    def __setitem__(self, index: Any, item: Any) -> None:
        calls.call(self._run, self._holder.__setitem__, index, item)

    def __delitem__(self, index: Any) -> None:
        del self._holder[index]


def _is_tracers(error: BaseException | None) -> bool:
    return isinstance(error, Retrace | Restart | Raises) or (
        isinstance(error, BuildError) and error.is_refusal
    )
