"""What a rewritten function calls. Each method is plain Python until it meets a value."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable
from types import CellType, FunctionType, TracebackType
from typing import Any

import numpy as np

from modelkit.builder.script import builtins, items, joining, steps
from modelkit.builder.script.branches import Retrace, branch
from modelkit.builder.script.builtins import any_of, negate, truth
from modelkit.builder.script.iteration import Body, LoopStatement, Names
from modelkit.builder.script.places import Globals, Place
from modelkit.builder.script.run import (
    RESULT,
    RETURNED,
    Idle,
    Run,
    Unusable,
    Variables,
    awake,
    here,
    refusal,
    usable,
)
from modelkit.builder.value import Value
from modelkit.builder.writes import WATCHER
from modelkit.errors import DataDependenceError, ModelkitError

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": builtins.is_equal,
    "NotEq": builtins.is_unequal,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": builtins.is_same,
    "IsNot": lambda a, b: negate(builtins.is_same(a, b)),
    "In": builtins.contains,
    "NotIn": lambda item, container: negate(builtins.contains(item, container)),
}


class Frame:
    """One call of a rewritten function. `closure` hands over the cells of its variables."""

    truth, negate = staticmethod(truth), staticmethod(negate)
    as_text, as_key = staticmethod(builtins.as_text), staticmethod(builtins.as_key)
    get, calculate = staticmethod(usable), staticmethod(items.calculate)
    followed, unrolled = staticmethod(steps.followed), staticmethod(steps.unrolled)

    def __init__(self, closure: FunctionType, own: Names, late: Names, outside: Names) -> None:
        cells = dict(zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True))
        self.variables = Variables(cells, own, late, Globals(closure.__globals__, outside))
        self._own = self.variables.own
        self._own[RETURNED].set(False)
        self._own[RESULT].set(Idle())

    def __enter__(self) -> Frame:
        run = WATCHER.get()
        if isinstance(run, Run):
            run.stack.append(self.variables)
        self.run = run if isinstance(run, Run) else Run(self.variables)
        self._token = WATCHER.set(self.run)
        return self

    def __exit__(
        self, _: Any, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        WATCHER.reset(self._token)
        if isinstance(error, DataDependenceError):
            _correct_advice(error, traceback)
        if len(self.run.stack) > 1:
            self.run.stack.pop()
        elif error is None:
            self.run.finish()

    # Variables

    def assign(self, name: str, item: Any) -> Any:
        Place(self.variables.cells[name]).set(item)
        self.label([name])
        return item

    def label(self, names: Names) -> None:
        for name in filter(self._own.__contains__, names):
            self.run.lines[self._own[name]] = here()
            joining.label(self._own[name].get(), name)

    def result(self) -> Any:
        result = awake(self._own[RESULT].get())
        if isinstance(result, Unusable):
            raise refusal(result.reason, *result.lines)
        return result

    # Indexing, and writes in place

    def indexed(self, holder: Any) -> Any:
        return items.indexed(self.run, holder)

    def update(self, operation: str, old: Any, operand: Any) -> Any:
        return items.update(self.run, operation, old, operand)

    def update_item(self, operation: str, holder: Any, index: Any, operand: Body) -> None:
        items.update_item(self.run, operation, holder, index, operand)

    def remainder(self, a: Any, b: Any) -> Any:
        return a % (builtins.as_text(b) if isinstance(a, str) else b)

    def keys(self) -> Any:
        return np.s_

    # Calls, and what is refused on data

    def callee(self, function: Any) -> Any:
        if function is next:
            self.forbid("next")
        return builtins.on_values(function)

    def forbid(self, word: str) -> None:
        if line := self.run.construct:
            message = f"`{word}` cannot be part of a model, and here it depends on the data"
            raise refusal(message, line, here())

    def handle(self) -> None:
        """An `except` must not hide an error that the Python itself would not have raised."""
        error = sys.exception()
        if isinstance(error, ModelkitError | Retrace) or (error and error is self.run.failure):
            raise error

    @staticmethod
    def plain(item: Any, obstacle: str) -> Any:
        if isinstance(item, Value) and item.const_value is None:
            raise refusal(f"{obstacle} cannot depend on the data", here())
        return item

    # Branches

    def branch(self, flag: Any, then: Body, otherwise: Body, live: Names) -> None:
        if isinstance(flag, Value):
            branch(self.run, flag, (then, otherwise), self.variables.dead(live), here())
        else:
            (then if flag else otherwise)()

    def choose(self, flag: Any, then: Body, otherwise: Body) -> Any:
        if not isinstance(flag, Value):
            return (then if flag else otherwise)()
        cells, name = self.variables.cells, "this expression"
        outer, place = cells.get(name), Place(CellType())
        cells[name], self._own[name] = place.holder, place
        try:
            bodies = lambda: place.set(then()), lambda: place.set(otherwise())
            branch(self.run, flag, bodies, (), here())
        finally:
            del cells[name], self._own[name]
            if outer:
                cells[name], self._own[name] = outer, Place(outer)
        return self.get(place.get())

    def either(self, is_or: bool, first: Body, *others: Body) -> Any:
        """`a or b`, or `a and b`."""
        item = first()
        if not others:
            return item
        flag = truth(item)
        is_flag = isinstance(item, Value) and item.dtype == bool and item.ndim == 0
        bodies = (lambda: is_or if is_flag else item), lambda: self.either(is_or, *others)
        return self.choose(flag, *(bodies if is_or else bodies[::-1]))

    def compare(self, operations: tuple[str, ...], left: Any, *others: Body) -> Any:
        right = others[0]()
        result = _COMPARISONS[operations[0]](left, right)
        if not others[1:]:
            return result
        return self.either(
            False, lambda: result, lambda: self.compare(operations[1:], right, *others[1:])
        )

    # Jumps

    def jump(self, flag: str, live: Names, result: Any) -> None:
        self.variables.rest(live)
        self._own[flag].set(True)
        if flag == RETURNED:
            self._own[RESULT].set(result)
            self.run.lines[self._own[RESULT]] = here()

    def unless(self, flags: Names, body: Body, live: Names, if_jumped: Names) -> None:
        """Run the statements that follow a jump, where it was not taken."""
        places = [self._own[flag] for flag in flags if self._own[flag].get() is not False]

        def jumped() -> None:
            self.variables.rest(if_jumped)
            if len(places) == 1:
                places[0].set(True)

        def went_on() -> None:
            self._clear(flags)
            body()

        self.branch(self.is_set(flags), jumped, went_on, live)

    def is_set(self, flags: Names) -> Any:
        return any_of(self._own[flag].get() for flag in flags)

    def _clear(self, flags: Names) -> None:
        for flag in flags:
            self._own[flag].set(False)
        if RETURNED in flags:
            self._own[RESULT].set(Idle())

    # Loops

    def repeat(self, test: Body, body: Body, *, head: Names, **names: Names) -> None:
        self.variables.rest(head)
        LoopStatement(self, body, **names).run_while(test)

    def iterate(
        self, iterable: Any, body: Body, *, head: Names, reads_item: bool, **names: Names
    ) -> None:
        self.variables.rest(head)
        LoopStatement(self, body, **names).run_for(iterable, reads_item)


def _correct_advice(error: DataDependenceError, traceback: TracebackType | None) -> None:
    """Python has asked for data. Say where a decorator is missing, and advise none if none is."""
    code = None
    while traceback:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("modelkit."):
            code = traceback.tb_frame.f_code
        traceback = traceback.tb_next
    if code is None:
        return
    if any(name.startswith("_mk_") for name in (*code.co_freevars, *code.co_cellvars)):
        cause = re.split(r"[;.] ", str(error))[0]
        if "@mk.script" in str(error):
            error.args = (
                f"{cause}; something that @mk.script does not convert asks for it, as sorted and "
                "unpacking do. Use NumPy's function, an index or a for statement",
            )
    elif code.co_name.isidentifier():
        note = f"\n{code.co_name} is called by a @mk.script function, but is not decorated itself"
        if note not in str(error):
            error.args = (f"{error}{note}",)
