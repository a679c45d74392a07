"""What a rewritten function calls. Each method is plain Python until it meets a value."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from types import CellType, FunctionType, TracebackType
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import find_draft
from modelkit.builder.script import builtins, joining
from modelkit.builder.script.branches import Retrace, branch
from modelkit.builder.script.builtins import any_of, as_steps, negate, truth
from modelkit.builder.script.joining import ListValue
from modelkit.builder.script.loops import Plan, loop
from modelkit.builder.script.places import Globals, Place, can_be_set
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
)
from modelkit.builder.value import Value
from modelkit.builder.writes import WATCHER, bases, share
from modelkit.errors import DataDependenceError, ModelkitError
from modelkit.graph.draft import TRACING
from modelkit.protos.types import TensorType, has_kind

Body = Callable[..., Any]
Names = Collection[str]

_FLAG = TensorType(TensorProto.BOOL)

MAX_UNROLLED = 1000
"""The most iterations of a plain iterable that may follow one which the data may end."""

_WORTH_A_LOOP = 32
"""A shorter plain range stays unrolled if its body reads the number, which may pick a layer."""

_OPERATORS = {name: name.lower() for name in ("Add", "Sub", "FloorDiv", "Mod", "Pow")}
_OPERATORS |= {"Mult": "mul", "Div": "truediv", "MatMult": "matmul", "LShift": "lshift"}
_OPERATORS |= {"RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor"}
"""The name of the special method for each class of `ast`."""

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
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
    as_text = staticmethod(builtins.as_text)

    def __init__(self, closure: FunctionType, own: Names, late: Names, outside: Names) -> None:
        cells = dict(zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True))
        self._variables = Variables(cells, own, late, Globals(closure.__globals__, outside))
        self._own = self._variables.own
        self._own[RETURNED].set(False)
        self._own[RESULT].set(Idle())

    def __enter__(self) -> Frame:
        run = WATCHER.get()
        if isinstance(run, Run):
            run.stack.append(self._variables)
        self._run = run if isinstance(run, Run) else Run(self._variables)
        self._token = WATCHER.set(self._run)
        return self

    def __exit__(
        self, _: Any, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        WATCHER.reset(self._token)
        if isinstance(error, DataDependenceError):
            _name_undecorated(error, traceback)
        if len(self._run.stack) > 1:
            self._run.stack.pop()
        elif error is None:
            self._run.finish()

    # Variables

    def get(self, item: Any) -> Any:
        if isinstance(item, Unusable):
            self._run.failure = refusal(item.reason, *item.lines, here())
            raise self._run.failure
        return item

    def assign(self, name: str, item: Any) -> Any:
        Place(self._variables.cells[name]).set(item)
        self.label([name])
        return item

    def label(self, names: Names) -> None:
        for name in filter(self._own.__contains__, names):
            self._run.lines[self._own[name]] = here()
            joining.label(self._own[name].get(), name)

    def result(self) -> Any:
        result = awake(self._own[RESULT].get())
        if isinstance(result, Unusable):
            raise refusal(result.reason, *result.lines)
        return result

    # Writes in place

    def update(self, operation: str, old: Any, operand: Any) -> Any:
        """`old += operand`, and the like."""
        name = _OPERATORS[operation]
        is_number = type(old) in (int, float) or (
            isinstance(old, Value) and has_kind(old.type, "iuf")
        )
        if is_number and name == "add" and getattr(operand, "type", None) == _FLAG:
            operand = builtins.on_values(int)(operand)  # Counting the times that something holds.
        if isinstance(old, np.ndarray) and (self._run.construct or find_draft([operand])):
            old = self._as_value(old, operand)
        if isinstance(old, Value) and not old._is_weak and not isinstance(old, ListValue):
            return old._update(getattr(operator, f"__{name}__")(old, operand))
        return getattr(operator, f"__i{name}__")(old, operand)

    def update_item(self, operation: str, holder: Any, index: Any, operand: Body) -> None:
        old = builtins.item_of(holder, index)
        if isinstance(holder, Value | np.ndarray):
            new = getattr(operator, f"__{_OPERATORS[operation]}__")(old, operand())
        else:
            new = self.update(operation, old, operand())
        self.indexed(holder)[index] = new

    def keys(self) -> Any:
        return np.s_

    def indexed(self, holder: Any) -> Any:
        is_special = isinstance(holder, np.ndarray | list | tuple | dict)
        return _Indexed(self, holder) if is_special else holder

    def set_item(self, holder: Any, index: Any, item: Any) -> None:
        if isinstance(holder, np.ndarray) and (self._run.construct or find_draft([index, item])):
            holder = self._as_value(holder, index, item)
            if isinstance(item, Value | np.ndarray | np.generic):
                item = item.astype(holder.dtype)
        elif isinstance(holder, list | dict):
            if isinstance(index, Value):
                raise refusal(
                    "a list or dict cannot be assigned to at a value; use an array", here()
                )
            if not isinstance(index, slice):
                self._run.lines[Place(holder, index)] = here()
        holder[index] = item

    def _as_value(self, array: np.ndarray[Any, Any], *operands: Any) -> Value:
        """An array that data is about to be written to, as a value wherever it is held."""
        draft = find_draft(operands) or TRACING.get()
        assert draft is not None
        value = Value(as_slot(draft, np.array(array)))
        share(value, array)
        if bases(array)[0] in self._run.outside:
            array = bases(array)[0]  # type: ignore[assignment]
        self._run.substitute(array, value)
        return value

    # Calls, and what is refused on data

    def callee(self, function: Any) -> Any:
        if function is next:
            self.forbid("next")
        return builtins.on_values(function)

    def forbid(self, word: str) -> None:
        if line := self._run.construct:
            message = f"`{word}` cannot be part of a model, and here it depends on the data"
            raise refusal(message, line, here())

    def handle(self) -> None:
        """An `except` must not hide an error that the Python itself would not have raised."""
        error = sys.exception()
        if isinstance(error, ModelkitError | Retrace) or (error and error is self._run.failure):
            raise error

    @staticmethod
    def plain(item: Any, obstacle: str) -> Any:
        if isinstance(item, Value) and item.const_value is None:
            raise refusal(f"{obstacle} cannot depend on the data", here())
        return item

    # Branches

    def branch(self, flag: Any, then: Body, otherwise: Body, live: Names) -> None:
        if isinstance(flag, Value):
            branch(self._run, flag, (then, otherwise), self._variables.dead(live), here())
        else:
            (then if flag else otherwise)()

    def choose(self, flag: Any, then: Body, otherwise: Body) -> Any:
        if not isinstance(flag, Value):
            return (then if flag else otherwise)()
        cells, name = self._variables.cells, "this expression"
        outer, place = cells.get(name), Place(CellType())
        cells[name], self._own[name] = place.holder, place
        try:
            bodies = lambda: place.set(then()), lambda: place.set(otherwise())
            branch(self._run, flag, bodies, (), here())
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
        self._variables.rest(live)
        self._own[flag].set(True)
        if flag == RETURNED:
            self._own[RESULT].set(result)
            self._run.lines[self._own[RESULT]] = here()

    def unless(self, flags: Names, body: Body, live: Names, if_jumped: Names) -> None:
        """Run the statements that follow a jump, where it was not taken."""
        places = [self._own[flag] for flag in flags if self._own[flag].get() is not False]

        def jumped() -> None:
            self._variables.rest(if_jumped)
            if len(places) == 1:
                places[0].set(True)

        def went_on() -> None:
            self._clear(flags)
            body()

        self.branch(self._is_set(flags), jumped, went_on, live)

    def _is_set(self, flags: Names) -> Any:
        return any_of(self._own[flag].get() for flag in flags)

    def _clear(self, flags: Names) -> None:
        for flag in flags:
            self._own[flag].set(False)
        if RETURNED in flags:
            self._own[RESULT].set(Idle())

    # Loops

    def repeat(self, test: Body, body: Body, *, head: Names, **facts: Any) -> None:
        """`while`. It is a Loop from the iteration at which the data may end it."""
        stops = facts["stops"]
        self._variables.rest(head)

        def goes_on() -> Any:
            return self.choose(self._is_set(stops), lambda: False, test)

        def step(_: Any = None) -> Any:
            body()
            return goes_on()

        flag = test()
        is_first = flag is True
        if is_first:
            flag, is_undone = self._try_first(step)
            is_first = is_undone
        while flag is True:
            flag = step()
        if flag is False:
            return
        start = True if is_first else flag
        if isinstance(self._is_set(stops), Value):  # Earlier iterations may have jumped.
            again = lambda: self._loop(None, test(), step, flag, **facts)  # noqa: E731
            self.unless(stops, again, facts["live"], facts["if_stopped"])
        else:
            self._loop(None, start, step, flag, **facts)

    def iterate(
        self, iterable: Any, body: Body, *, head: Names, reads_item: bool, **facts: Any
    ) -> None:
        """`for`. A plain iterable is unrolled, unless it is a range that the data may end."""
        stops = facts["stops"]
        self._variables.rest(head)
        if isinstance(iterable, Iterator) and iterable in self._run.snapshot():
            self.forbid("next")
        elif type(iterable) is itertools.count and stops:
            first, second = next(iterable), next(iterable)
            is_upwards = type(first) is type(second) is int and second > first
            iterable = (
                range(first, 2**62, second - first)
                if is_upwards
                else itertools.count(first, second - first)
            )
        steps, items = as_steps(iterable), None
        is_range = isinstance(iterable, range) and len(iterable) > 0
        if is_range and stops and (not reads_item or len(iterable) > _WORTH_A_LOOP):
            flag, is_undone = self._try_first(lambda: body(iterable[0]) or self._is_set(stops))
            steps = as_steps(iterable, flag) if is_undone else None
            items = iterable[1:]
        if steps is None:
            return self._unroll(iterable if items is None else items, body, **facts)

        def step(iteration: Any) -> Any:
            source = steps.source._slot if isinstance(steps.source, ListValue) else None
            body(steps.item(iteration))
            if source and steps.source._slot is not source:
                raise refusal("a list cannot be changed by the loop that goes over it", here())
            return negate(self._is_set(stops)) if stops else None

        return self._loop(steps.count, True if stops else None, step, steps.source, **facts)

    def _unroll(
        self,
        items: Any,
        body: Body,
        *,
        stops: Names,
        live: Names,
        if_stopped: Names,
        changed: Names,
    ) -> None:
        guarded, pending, done = 0, iter(items), object()
        while (flag := self._is_set(stops)) is not True:
            if flag is not False and isinstance(items, Iterator) and items in self._run.snapshot():
                raise refusal("the data decides how far this iterator is read", here())
            if (item := next(pending, done)) is done:
                return
            guarded += flag is not False
            if guarded > MAX_UNROLLED:
                raise refusal(
                    f"the data may end this loop, so each of its more than {MAX_UNROLLED:,} "
                    "iterations would be an If; go over a range or a value",
                    here(),
                )
            self.unless(stops, lambda: body(item), {*live, *stops}, if_stopped)

    def _try_first(self, step: Body) -> tuple[Any, bool]:
        """Run a first iteration in Python. If a value comes of it, undo it, for a Loop to do."""
        before = self._run.snapshot()
        draft = before.draft
        with draft.journal.attempting() if draft else nullcontext():
            mark = draft.journal.mark() if draft else 0
            flag = step()
            changes = before.changes()
            if not isinstance(flag, Value) or not all(map(can_be_set, changes)):
                return flag, False
            before.restore(changes)
            if draft:
                draft.journal.undo(mark)
        return flag, True

    def _loop(
        self,
        count: Any,
        starts: Any,
        step: Body,
        source: Value,
        *,
        stops: Names,
        live: Names,
        if_stopped: Names,
        changed: Names,
    ) -> None:
        if starts is False:
            return
        has_items = count is None or (type(count) is int and count > 0)
        plan = Plan(
            count,
            starts,
            step,
            runs_once=has_items and not isinstance(starts, Value),
            changed=[self._own[name] for name in changed if name in self._own],
            flags=[self._own[flag] for flag in stops],
            dead=self._variables.dead(live),
            line=here(),
        )
        loop(self._run, source._draft, plan)


class _Indexed:
    """An array, list, tuple or dict that may be indexed by a value, or have one assigned to it."""

    def __init__(self, frame: Frame, holder: Any) -> None:
        self._frame, self._holder = frame, holder

    def __getitem__(self, index: Any) -> Any:
        return builtins.item_of(self._holder, index)

    def __setitem__(self, index: Any, item: Any) -> None:
        self._frame.set_item(self._holder, index, item)

    def __delitem__(self, index: Any) -> None:
        del self._holder[index]


def _name_undecorated(error: DataDependenceError, traceback: TracebackType | None) -> None:
    """Say so if Python asked for data in a function that was not rewritten."""
    code = None
    while traceback:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("modelkit."):
            code = traceback.tb_frame.f_code
        traceback = traceback.tb_next
    if code and not any(n.startswith("_mk_") for n in (*code.co_freevars, *code.co_cellvars)):
        note = f"\n{code.co_name} is called by a @mk.script function, but is not decorated itself"
        if code.co_name.isidentifier() and note not in str(error):
            error.args = (f"{error}{note}",)
