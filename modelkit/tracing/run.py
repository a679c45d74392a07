"""One call of a traced function, with those that it makes: what they share, and their bodies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple, Protocol

import numpy as np

from modelkit.builder.calls import guards
from modelkit.builder.handles import Handle
from modelkit.builder.memory import WATCHER
from modelkit.builder.value import Value
from modelkit.errors import BuildError, printable
from modelkit.graph.callers import users_line, users_origin
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.protos.origins import Line
from modelkit.tracing.mirrors import Mirrors, base_of, parts
from modelkit.tracing.places import (
    MISSING,
    Place,
    Snapshot,
    can_hold_values,
    global_generators,
    reaches,
)
from modelkit.tracing.variables import Idle, Maybe, Unusable, Variables, refusal

EMPTY_CASES, UNROLLING = "empty cases", "unrolling"
"""What a call may learn to do otherwise after a refusal: to guard, and to unroll."""


class Retrace(BaseException):
    """Something was found out about the state, so the construct must be traced again.

    It passes through the user's code, where `except Exception` must not catch it.
    """

    def __init__(self, prepare: Callable[[], None] = lambda: None) -> None:
        self.prepare = prepare
        """Changes the state, once the nodes of this try are undone."""


class Restart(BaseException):
    """Something was found out that the whole call should have known, so it must start again."""


class _Framed(Protocol):
    @property
    def variables(self) -> Variables: ...


class Body(NamedTuple):
    """The body of a branch or a loop on data, while it is traced."""

    block: Block
    before: Snapshot
    line: Line


class Run:
    """The outermost call of a traced function."""

    converted: Callable[[Any], Any]
    """A callable as the tracer runs it."""
    make_frame: Callable[..., Any]
    """Both are set from above, where calls and frames are known."""

    def __init__(self, draft: Draft, roots: Iterable[tuple[str, Any]]) -> None:
        self._draft = draft
        self.outside = Snapshot([*roots, *global_generators()])
        """What existed before the call."""
        self.stack: list[_Framed] = []
        self.bodies: list[Body] = []
        self.temporaries: list[tuple[str, CellType]] = []
        """What expressions and loops hold while they are under way."""
        self.lines: dict[Place, Line] = {}
        """Where each place was last assigned to, in a body."""
        self.thrown: tuple[BaseException, Line] | None = None
        """What the last `raise` statement raised, and where."""
        self.failed: tuple[Exception, Any] | None = None
        """The last error that left a library's function, and that function."""
        self.frozen: list[tuple[Snapshot, str, Line]] = []
        """Containers whose changes the model would not follow, each with the refusal."""
        self.texts: set[str] = set()
        """The marked pieces of text that stand for what is not known until the model runs."""
        self.seeded: dict[int, tuple[Any, bool]] = {}
        """Random generators, and whether the call gave each a seed or left it to chance."""
        self.is_suspect = False
        """Whether the call has read something, such as a clock, that another would not find."""
        self.writes = self.draws = 0
        """How many writes in place, and how many random nodes, have been made."""
        self.learnt: set[object] = set()
        """From earlier starts: `try` statements that meet a guard, unread steps and more."""
        self.fallible: list[tuple[object, Node]] = []
        """The nodes that fail on some data, each with the place in the code that made it."""
        self.unrolled_limit = 0
        """A loop that would unroll into more nodes than this becomes a Loop if it can."""
        self.repeats = 1
        """How often the loops of known length around the current statement repeat it."""
        self.optional_loops = 0
        """How many Loops that could have been unrolled are being traced."""
        self.has_optional_loop = False
        self.array_depth = 0
        """The place in the stack of a call whose result is made an array, if there is one."""
        self.has_empty_case = False
        """Whether a library has branched on an array's being empty."""
        self.mirrors = Mirrors()

    @property
    def draft(self) -> Draft:
        """The graph that is being filled, which inside `mk.function` is the function's."""
        return TRACING.get() or self._draft

    # Reading

    def usable(self, item: Any) -> Any:
        """The content of a variable that is being read."""
        if type(item) not in _SPECIAL:
            return item
        if isinstance(item, Idle):  # Every path has jumped, each by its own flag.
            item = item.item
            if item is MISSING:
                item = Unusable("no path reaches this line, since each has jumped; remove it")
        if isinstance(item, Unusable):
            raise refusal(item.reason, *item.lines, users_line())
        if isinstance(item, Maybe):
            is_set = item.is_set
            is_set = (
                guards.decide(self.draft, is_set._slot) if isinstance(is_set, Value) else is_set
            )
            return item if is_set is None else self.usable(item.item) if is_set else None
        return self.mirrors.current(item) if self.mirrors.promoted else item

    def operand(self, item: Any) -> Any:
        """What is computed with, and so cannot be None."""
        if type(item) not in _SPECIAL:
            return item
        if isinstance(item := self.usable(item), Maybe):
            guards.require(self.draft, item.is_set, TypeError, "None is used as a number or array")
            return item.item
        return item

    # Bodies on data

    def snapshot(self) -> Snapshot:
        roots: list[tuple[str, Any]] = []
        for frame in reversed(self.stack):
            roots += (*frame.variables.cells.items(), ("", frame.variables.outside))
        promoted = (("an array", handle) for handle in self.mirrors.promoted.values())
        return Snapshot([*roots, *self.temporaries, *promoted, *global_generators()])

    @contextmanager
    def holding(self, name: str, cells: Collection[CellType]) -> Iterator[None]:
        """Count cells among the variables, so that changes to what they hold are noticed."""
        count = len(self.temporaries)
        self.temporaries += ((name, cell) for cell in cells)
        try:
            yield
        finally:
            del self.temporaries[count:]

    @contextmanager
    def inside(self, before: Snapshot, line: Line) -> Iterator[dict[Place, Any]]:
        """Trace a body on data. Afterwards the dict holds what it changed, and that is undone."""
        changes: dict[Place, Any] = {}
        self.bodies.append(Body(self.draft.block, before, line))
        try:
            yield changes
        finally:
            self.bodies.pop()
            changes.update(before.changes())
            before.restore(changes)

    def predates_body(self, item: object) -> bool:
        """Whether an object was there before the innermost body on data."""
        return bool(self.bodies) and item in self.bodies[-1].before

    def require_carried(self, place: Place, before: Snapshot, line: Line) -> None:
        """Refuse a change that would outlive the call, or that no value can stand for."""
        holds_values = reaches(Handle | Slot, [before.before(place)])
        if not can_hold_values(place) or (place.holder in self.outside and not holds_values):
            raise self.cannot_carry(before.path(place), place, line)

    def cannot_carry(self, path: str, place: Place, line: Line) -> BuildError:
        return refusal(
            f"{printable(path)} is changed inside a branch or loop on data, and a model cannot "
            "carry that change to a Python object; keep it in a variable of the function, as a "
            "value or a number",
            line,
            self.lines.get(place),
        )

    def substitute(self, old: object, new: object) -> None:
        """Put a value wherever a list is held, to take the changes from here on."""
        now = self.snapshot()
        places = now.places_of(old)
        if old in self.outside or not all(map(can_hold_values, places)):
            line = self.bodies[-1].line if self.bodies else users_line()
            raise self.cannot_carry(now.name(old) if old in now else "a list", Place(old), line)
        for place in places:
            place.set(new)

    def use_up(self, iterator: object) -> None:
        """A loop on data has read an iterator, to a point that Python cannot know."""
        spent = Unusable("this iterator has been read by a loop; make it again", users_line())
        for place in self.snapshot().places_of(iterator):
            if not isinstance(place.holder, CellType):
                raise refusal("an iterator over data can be kept only in a variable")
            place.set(spent)

    def require_unread(self, items: Iterable[Any]) -> None:
        """Refuse to read an iterator in a body that it came from outside of."""
        for iterator in (item for item in items if hasattr(type(item), "__next__")):
            self.is_suspect |= iterator in self.outside
            if self.predates_body(iterator):
                message = "the data decides how far an iterator is read, as by `next`; index a list"
                raise refusal(message, self.bodies[-1].line)

    @contextmanager
    def catching(self, classes: Callable[[], Any], passes: Any = None) -> Iterator[None]:
        """Run the body of a `try` that recovers from some errors."""
        handlers = self.draft.tracing.handlers
        handlers.append(guards.Handler(classes, passes, users_origin(skips_libraries=True)))
        try:
            yield
        finally:
            handlers.pop()

    # Writes in place

    def carries(self, handle: Handle) -> bool:
        tracked = {body.block: body.before for body in self.bodies}
        for block in handle._draft.block.outward():
            if block is handle._home:
                return True
            if block not in tracked or handle not in tracked[block]:
                break
        return False

    def mirror(self, draft: Draft, array: np.ndarray[Any, Any]) -> Value:
        return self.mirrors.of(draft, array, is_shared=base_of(array) in self.outside)

    def note_write(self, handle: Handle) -> None:
        self.writes += 1
        array = self.mirrors.unpromoted_array(handle)
        if array is not None:
            self._promote(array, handle)

    def promote(self, array: np.ndarray[Any, Any]) -> Value:
        """An array that data is about to be written to, as a value from here on."""
        value = self.mirror(self.draft, array)
        self.note_write(parts(value)[0]._root)
        return value

    def _promote(self, array: np.ndarray[Any, Any], handle: Any) -> None:
        if base_of(array) in self.outside:
            raise refusal(
                f"{printable(self.outside.name(base_of(array)))} is written in place with what is "
                "not known until the model runs, and a model keeps no state between runs; write "
                "to a copy(), and return that"
            )
        if self.predates_body(array) or self.predates_body(handle):
            raise Retrace(lambda: self._promote(array, handle))
        now = self.snapshot()
        self.mirrors.promote(handle._draft, array)
        for held in now.holders():
            if type(held) is np.ndarray and base_of(held) is array:
                value = self.mirrors.current(held)
                for place in filter(can_hold_values, now.places_of(held)):
                    place.set(value)

    def finish(self) -> None:
        for snapshot, message, line in self.frozen:
            if any(not isinstance(place.holder, Handle) for place in snapshot.changes()):
                raise refusal(message, line)


_SPECIAL = {Idle, Unusable, Maybe, np.ndarray}


def current_run() -> Run:
    run = WATCHER.get()
    assert isinstance(run, Run)
    return run
