"""One call of a `mk.script` function, with those that it makes: its variables, and its refusals."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import Handle, find_draft
from modelkit.builder.script.lists import ListValue
from modelkit.builder.script.places import MISSING, Globals, Place, Snapshot, can_be_set
from modelkit.builder.trees import leaves
from modelkit.builder.value import Value
from modelkit.builder.writes import WATCHER, bases, share
from modelkit.errors import BuildError, printable
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.journal import users_frame
from modelkit.graph.nodes import Block, Slot
from modelkit.protos.origins import Line

RESULT, RETURNED = "_mk_result", "_mk_returned"
"""The variables that a `return` sets."""


def here() -> Line:
    frame = users_frame()
    return Line.read(frame.f_code.co_filename, frame.f_lineno) if frame else Line("", 0)


def refusal(message: str, *lines: Line | None) -> BuildError:
    shown = sorted({*filter(None, lines)})
    return BuildError(message + "".join(f"\n  {line}" for line in shown))


class Unusable:
    """Stands in a variable that the model cannot hold. Only reading it is a mistake."""

    def __init__(self, reason: str, *lines: Line | None) -> None:
        self.reason, self.lines = reason, lines


def usable(item: Any) -> Any:
    """The content of a variable that is being read."""
    if isinstance(item, Idle):  # Every path has jumped, each by its own flag, so this never runs.
        item = item.item
        if item is MISSING:
            item = Unusable("no path reaches this line, since each has jumped; remove it")
    if isinstance(item, Unusable):
        error = refusal(item.reason, *item.lines, here())
        if isinstance(run := WATCHER.get(), Run):
            run.failure = error
        raise error
    return item


class Idle:
    """Stands in a variable that is not read on this path, since the path has jumped."""

    def __init__(self, item: Any = MISSING) -> None:
        self.item: Any = item.item if isinstance(item, Idle) else item


def awake(item: Any) -> Any:
    return item.item if isinstance(item, Idle) else item


class Variables:
    """Those of one call of one function."""

    def __init__(
        self,
        cells: dict[str, CellType],
        own: Collection[str],
        late: Collection[str],
        outside: Globals,
    ) -> None:
        self.cells, self.outside = cells, outside
        self.own = {name: Place(cells[name]) for name in own if name in cells}
        self.late = late
        """The names that nested functions and handlers may read at any time."""

    def dead(self, live: Collection[str]) -> set[Place]:
        return {p for name, p in self.own.items() if name not in live and name not in self.late}

    def rest(self, live: Collection[str]) -> None:
        """Mark the variables that are not read where a jump leads."""
        flags = {p for name, p in self.own.items() if name.startswith("_mk_") and name != RESULT}
        for place in self.dead(live) - flags:
            place.set(Idle(place.get()))

    @contextmanager
    def holding(self, cells: Collection[CellType]) -> Iterator[None]:
        """Count what a loop goes over among the variables, so that writes to it are noticed."""
        names = [f"what the loop goes over{' ' * (len(self.cells) + i)}" for i in range(len(cells))]
        self.cells.update(zip(names, cells, strict=True))
        try:
            yield
        finally:
            for name in names:
                del self.cells[name]


class _View(NamedTuple):
    """`array` is `parent[index]`, and NumPy would give the two the same memory."""

    array: Any
    parent: Any
    index_: Any


class Run:
    """The outermost call of a `mk.script` function. It hears of each write in place."""

    def __init__(self, first: Variables) -> None:
        self.stack = [first]
        self.lines: dict[Place, Line] = {}
        """Where each place was last assigned to."""
        self.failure: BaseException | None = None
        """An error in a body on data, which no handler may hide."""
        self.written: list[tuple[object, Line]] = []
        """The memory that was written in place."""
        self.entangled: list[tuple[Snapshot, str, Line]] = []
        """Containers that are one object on some paths and two on others, so must not change."""
        self._shared: dict[int, object] = {}
        """The memory of NumPy's arrays that some value stands for."""
        self._views: dict[int, _View] = {}
        self._bodies: list[tuple[Block, Snapshot, Line]] = []
        self.outside = self.snapshot()
        """What existed before the call."""

    @property
    def construct(self) -> Line | None:
        """The innermost branch or loop on data that is being traced."""
        return self._bodies[-1][2] if self._bodies else None

    def snapshot(self) -> Snapshot:
        roots: dict[str, Any] = {}
        for variables in reversed(self.stack):
            for name, holder in (*variables.cells.items(), ("", variables.outside)):
                while name in roots:
                    name += " "
                roots[name] = holder
        return Snapshot(roots, self.stack[-1].outside.table)

    @contextmanager
    def inside(self, draft: Draft, before: Snapshot, line: Line) -> Iterator[dict[Place, Any]]:
        """Trace a body on data. Afterwards the dict holds what it changed, and that is undone."""
        changes: dict[Place, Any] = {}
        self._bodies.append((draft.block, before, line))
        try:
            yield changes
        finally:
            self._bodies.pop()
            changes.update(before.changes())
            before.restore(changes)

    def require_carried(self, place: Place, before: Snapshot, line: Line) -> None:
        """Refuse a change that would outlive the call, or that no value can stand for."""
        is_variable = any(place in variables.own.values() for variables in self.stack)
        old = leaves(before.before(place))
        is_local = place.holder not in self.outside or any(
            isinstance(x, Handle | Slot) for x in old
        )
        if not is_variable and not (is_local and can_be_set(place)):
            raise self.cannot_carry(before.path(place), place, line)

    def cannot_carry(self, path: str, place: Place, line: Line) -> BuildError:
        return refusal(
            f"{printable(path.strip())} is changed inside a branch or loop on data, and a model "
            "cannot carry that change to a Python object; keep it in a variable of the function, "
            "as a value or a number",
            line,
            self.lines.get(place),
        )

    def carries(self, handle: Handle) -> bool:
        tracked = {block: before for block, before, _ in self._bodies}
        for block in handle._draft.block.outward():
            if block is handle._home:
                return True
            if block not in tracked or handle not in tracked[block]:
                break
        return False

    def note_view(self, array: Any, parent: Any, index: Any) -> None:
        if array is not parent and any(x is y for x in bases(array) for y in bases(parent)):
            self._views[id(array)] = _View(array, parent, index)

    def is_part(self, array: Any, whole: Any) -> bool:
        """Whether an array is another, or was indexed from it in any number of steps."""
        view = self._views.get(id(array))
        return array is whole or (view is not None and self.is_part(view.parent, whole))

    def note_write(self, written: Handle, updated: Slot) -> None:
        """Make the same write in the arrays that this one was indexed from, where that can be."""
        reached: list[object] = [written]
        while (view := self._views.get(id(reached[-1]))) and self._can_write(view.parent):
            parent = view.parent
            if isinstance(parent, np.ndarray):
                parent = self.as_value(parent, written)
                self._views[id(view.array)] = view._replace(parent=parent)
            updated = parent._numpy(operator.setitem, parent, view.index_, Value(updated))._slot
            parent._slot = updated
            reached.append(parent)
        self.forbid_aliases(bases(written), reached)

    def _can_write(self, parent: Any) -> bool:
        is_held = id(parent) in self._views or parent in self.snapshot()
        return is_held and (isinstance(parent, np.ndarray) or self.carries(parent))

    def forbid_aliases(self, memory: Collection[object], spared: Collection[object]) -> None:
        """NumPy would show this write through each alias, so none of them may be read again."""
        line, written = here(), set(map(id, memory))
        self.written += ((base, line) for base in memory)

        def is_alias(item: object) -> bool:
            is_array = isinstance(item, Handle | np.ndarray)
            shares = is_array and any(id(base) in written for base in bases(item))
            return shares and not any(item is other for other in spared)

        if not any(map(is_alias, self.snapshot().holders())):
            return
        for variables in self.stack:
            for name, cell in variables.cells.items():
                if any(map(is_alias, Snapshot({name: cell}, variables.outside.table).holders())):
                    reason = (
                        f"{name.strip()} may share memory with an array that was written in place, "
                        "and values have no views; take a copy(), or write through the whole array"
                    )
                    if any(isinstance(base, ListValue) for base in memory):
                        reason = f"{name.strip()} may be a list that was changed; take a copy()"
                    Place(cell).set(Unusable(reason, line))

    def note_shared(self, handle: Handle) -> None:
        self._shared |= {id(base): base for base in bases(handle) if isinstance(base, np.ndarray)}

    def note_plain_write(self, array: np.ndarray[Any, Any]) -> None:
        """NumPy makes this write itself, so its own views see it, and values do not."""
        if id(bases(array)[0]) in self._shared:
            arrays = [x for x in self.snapshot().holders() if isinstance(x, np.ndarray)]
            self.forbid_aliases(bases(array), arrays)

    def use_up(self, iterator: object) -> None:
        """A loop on data has read an iterator, to a point that Python cannot know."""
        spent = Unusable("this iterator has been read by a loop; make it again", here())
        for place in self.snapshot().places_of(iterator):
            if not isinstance(place.holder, CellType):
                raise refusal("an iterator over data can be kept only in a variable", here())
            place.set(spent)

    def note_scalar_write(self, handle: Handle) -> None:
        """An argument of rank 0 may be an array, which `+=` changes, or a number."""
        if any(base in self.outside for base in bases(handle)):
            self.forbid_aliases(bases(handle), ())

    def as_value(self, array: np.ndarray[Any, Any], *operands: Any) -> Value:
        """An array that data is about to be written to, as a value wherever it is held."""
        draft = find_draft(operands) or TRACING.get()
        assert draft is not None
        value = Value(as_slot(draft, np.array(array)))
        share(value, array)
        if view := self._views.get(id(array)):
            self._views[id(value)] = view._replace(array=value)
        [memory] = bases(array)
        self.substitute(memory if memory in self.outside else array, value)
        return value

    def substitute(self, old: object, new: object) -> None:
        """Put a value wherever a list or an array is held, to take the writes from here on."""
        now = self.snapshot()
        places = now.places_of(old)
        if old in self.outside or not all(map(can_be_set, places)):
            path = now.name(old) if old in now else "an array"
            raise self.cannot_carry(path, Place(old), self.construct or here())
        for place in places:
            place.set(new)

    def finish(self) -> None:
        if self.failure:
            raise self.failure
        for snapshot, path, line in self.entangled:
            if any(not isinstance(place.holder, Handle) for place in snapshot.changes()):
                raise refusal(
                    f"{printable(path)} is the same object as another on some paths only, and one "
                    "of them is changed later; assign a copy",
                    line,
                )
