"""One call of a traced function, with those that it makes: what they share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from modelkit.arrays.complex_values import Complex
from modelkit.arrays.creation import is_sequence
from modelkit.builder import memory
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import Form, Handle, Stale, has_slot
from modelkit.builder.memory import WATCHER
from modelkit.builder.value import Value
from modelkit.builder.views import View
from modelkit.errors import BuildError, UnsupportedError, printable
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.journal import is_library, is_ours, users_line, users_origin
from modelkit.graph.nodes import Block, Node, Slot, is_in_graph
from modelkit.graph.write import needed
from modelkit.ops import dims
from modelkit.protos.origins import Line
from modelkit.tracing.places import (
    MISSING,
    Idle,
    Maybe,
    Place,
    Snapshot,
    Unusable,
    Variables,
    can_hold_values,
    global_generators,
    reaches,
    refusal,
)

# NumPy's arrays as values with the same memory.
# A mirror starts as a constant. Once data is written to it, its array is *promoted*: from then on
# the mirror has the elements, and the array and its views stand for it.

_Array = np.ndarray[Any, Any]


def base_of(array: _Array) -> _Array:
    """The array that owns the memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Mirrors:
    def __init__(self) -> None:
        self.promoted: dict[int, Value] = {}
        """By the id of the array."""
        self._mirrors: dict[tuple[Draft, int], tuple[_Array, Value]] = {}
        self._arrays: dict[int, _Array] = {}
        """By the id of a mirror, or of a part of a complex one."""

    def of(self, draft: Draft, array: _Array, is_shared: bool) -> Value:
        """The mirror of an array. One that `is_shared` with the caller is never promoted."""
        if isinstance(current := self.current(array), Value):
            return current
        base = array if is_shared else base_of(array)  # The rest may be a whole file of weights.
        new = _constant(draft, base)
        _, mirror = self._mirrors.setdefault((draft, id(base)), (base, new))
        for part, now in zip(parts(mirror), parts(new), strict=True):
            self._arrays[id(part)] = base
            if part._slot.tensor is not now._slot.tensor or not draft.names.holds(part._slot):
                part._slot = now._slot
        return mirror if array is base else _view(mirror, base, array, _constant(draft, array))

    def current(self, item: Any) -> Any:
        """What an item means now, which for a promoted array or a view of one is a value."""
        base = base_of(item) if type(item) is np.ndarray else None
        if base is None or (mirror := self.promoted.get(id(base))) is None:
            return item
        return mirror if item is base else _view(mirror, base, item, None)

    def unpromoted_array(self, handle: Handle) -> _Array | None:
        array = self._arrays.get(id(handle))
        return None if array is None or id(array) in self.promoted else array

    def promote(self, draft: Draft, array: _Array) -> None:
        mirror = self.of(draft, array, False)
        for part in parts(mirror):
            part._home = draft.block
        draft.journal.put(self.promoted, id(array), mirror)

    def follow(self, array: _Array) -> None:
        """NumPy itself may have written to an array, so bring its mirrors up to date."""
        base = base_of(array)
        for own, mirror in [x for x in self._mirrors.values() if base_of(x[0]) is base]:
            pairs = zip(parts(mirror), parts(_constant(mirror._draft, own)), strict=True)
            for part, now in pairs:
                if now._slot.tensor is not part._slot.tensor and id(base) not in self.promoted:
                    memory.invalidate_others(part)
                    part._slot = now._slot


def parts(value: Value) -> tuple[Value, ...]:
    return (value.real, value.imag) if value._has_parts else (value,)


def _constant(draft: Draft, array: _Array) -> Value:
    halves = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    values = [Value(as_slot(draft, np.asarray(half))) for half in halves]
    for value in values:
        value._layout, value._form = memory.layout_of(array), Form.ARRAY
    return draft.lower(Complex, *values) if values[1:] else values[0]


def _view(mirror: Value, base: _Array, array: _Array, now: Value | None) -> Value:
    """The view of a mirror that has the elements which `array` has of `base`."""
    if mirror._has_parts and array.dtype == base.dtype:
        pairs = zip(parts(mirror), parts(now) if now is not None else (None, None), strict=True)
        return mirror._draft.lower(Complex, *(_view(x, base, array, y) for x, y in pairs))
    if mirror._has_parts:
        mirror = parts(mirror)[bool((array.ctypes.data - base.ctypes.data) % base.itemsize)]
    is_whole = array.size == base.size and array.flags.c_contiguous and base.flags.c_contiguous

    def forward(whole: Value) -> Value:
        if array.dtype not in (base.dtype, base.real.dtype) or not base.flags.forc:
            raise UnsupportedError(
                "an array is written in place, and another reads its memory as something else; "
                "take a copy()"
            )
        return whole.reshape(array.shape) if is_whole else whole.ravel()[_positions(base, array)]

    def back(before: Value, new: Value) -> Value:
        forward(before)
        if is_whole:
            return new.reshape(base.shape)
        flat = before.flatten()
        flat[_positions(base, array)] = new
        return flat.reshape(base.shape)

    result = mirror._draft.lower(forward, Value(mirror._slot)) if now is None else now
    way_back = back if array.flags.writeable else None
    return View(result, mirror, forward, way_back, memory.layout_of(array))


def _positions(base: _Array, array: _Array) -> _Array:
    """For each element of a view, its position in the flattened base."""
    numbers = np.empty_like(base, np.int64)
    numbers[...] = np.arange(base.size).reshape(base.shape)
    offset = (array.ctypes.data - base.ctypes.data) // base.itemsize
    strides = [stride // base.itemsize * numbers.itemsize for stride in array.strides]
    return np.array(as_strided(numbers.ravel("K")[offset:], array.shape, strides))


# One call of a traced function, with those that it makes: what they share, and their bodies.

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
        self.lessons: dict[object, dict[str, Any]] = {}
        """What the tries of a nested loop have shown of its variables, by what its body saw."""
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


# A step whose result nothing reads. It would be dropped, and with it the Python's error.
# An index that is out of range, or shapes that do not match, fail by themselves and need no guard.
# Where such a result turns out to be unread, the call is traced again, and a guard then reads it.

_BY_POSITION = {"Gather", "GatherND", "ScatterND", "ScatterElements", "SequenceAt", "SequenceErase"}
_BY_SHAPE = {"Add", "Sub", "Mul", "Div", "Pow", "MatMul", "Reshape"}


def watched(run: Run, subscript: Callable[..., Any], /, *args: Any) -> Any:
    """Call what indexes for the user, and note the nodes of it that may fail."""
    nodes = run.draft.block.nodes
    first = len(nodes)
    result = subscript(*args)
    if len(nodes) > first:
        _note(run, [node for node in nodes[first:] if _may_fail(node)])
    return result


def shaped(run: Run, result: Any) -> Any:
    """Note the result of arithmetic or of a reshape, if the shapes that it takes may not match."""
    node = result._slot.node if has_slot(result) and not result._is_weak else None
    if node and node.block is run.draft.block and _may_mismatch(node):
        _note(run, [node])
    return result


def _note(run: Run, nodes: list[Node]) -> None:
    draft, frame = run.draft, sys._getframe(1)
    while nodes and is_ours(frame) and frame.f_back:
        frame = frame.f_back
    if (
        not nodes
        or not draft.tracing.has_guards
        or draft.parent
        or is_library(frame.f_code.co_filename)
    ):
        return
    site = frame.f_code, frame.f_lasti
    for node in nodes:
        if site in run.learnt and node.outputs[0]:
            holds = draft.lower(_always_true, Value(node.outputs[0]))
            guards.add_guard(draft, holds._slot, True, f"{node.op_type} must not fail")
        run.fallible.append((site, node))


def require_all_read(run: Run, values: Iterable[Value]) -> None:
    """Start again if a step that may fail is read by none of the values that the call leaves."""
    if not run.fallible:
        return
    slots = (part._slot for value in values for part in parts(value))
    ends = [slot.before if isinstance(slot, Stale) else slot for slot in slots]
    read = needed([*ends, guards.token(run.draft)])[0]
    _learn(run, {site for site, node in run.fallible if node not in read and is_in_graph(node)})


def require_none_in(run: Run, blocks: Collection[Block]) -> None:
    """Start again if such a step lies in a body that nothing reads, and so is dropped."""
    _learn(run, {site for site, node in run.fallible if node.is_alive and _is_in(node, blocks)})


def _is_in(node: Node, blocks: Collection[Block]) -> bool:
    return any(block in blocks for block in node.block.outward())


def _learn(run: Run, unread: set[object]) -> None:
    if unread - run.learnt:
        run.learnt |= unread
        raise Restart


def _may_fail(node: Any) -> bool:
    if node.op_type not in _BY_POSITION or node.name:
        return False
    data, *index = node.inputs[:2]
    is_fixed = all(
        isinstance(size, int) for size in getattr(data.fact.type, "shape", None) or [None]
    )
    is_size = data.node is not None and data.node.op_type == "Shape"
    return not is_size and not (is_fixed and index[0].tensor is not None)


def _may_mismatch(node: Any) -> bool:
    slots = (node.inputs[0], node.outputs[0]) if node.op_type == "Reshape" else node.inputs
    if node.op_type not in _BY_SHAPE or len(slots) != 2:
        return False
    a, b = (getattr(slot.fact.type, "shape", None) for slot in slots)
    if a is None or b is None:
        return True
    if node.op_type in ("Reshape", "MatMul"):
        is_product = node.op_type == "MatMul"
        m, n = (a[-1], b[-2:][0]) if is_product else (dims.product(a), dims.product(b))
        return m is None or m != n
    pairs = zip(reversed(a), reversed(b), strict=False)
    return any(m != 1 != n and (m is None or m != n) for m, n in pairs)


def _always_true(value: Value) -> Any:
    """No optimizer knows that, so the value must be computed."""
    if is_sequence(value):
        return value.SequenceLength() >= 0
    return (value != value).sum() >= 0
