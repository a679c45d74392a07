"""The Loop for a body on data: what it carries, found by tracing it until that is settled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import combinations
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder import memory
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import Handle, Stale, has_slot, parts_of
from modelkit.builder.symbols import ANY_INT64, COUNTED, Symbol
from modelkit.builder.value import Value
from modelkit.graph.nodes import Slot
from modelkit.infer.facts import Fact
from modelkit.protos.origins import Line
from modelkit.tracing import joining
from modelkit.tracing.branches import (
    Raises,
    ending,
    entangle,
    guard_against,
    item_kind,
    run_body,
    turn_lists_into_sequences,
    until_settled,
)
from modelkit.tracing.joining import Ending, Kind, Mismatch, Unset, each_tensor, join, tensors
from modelkit.tracing.lists import ListValue, item_type
from modelkit.tracing.numbers import PossibleNumber
from modelkit.tracing.places import (
    MISSING,
    Idle,
    Place,
    Snapshot,
    State,
    Unusable,
    awake,
    is_atom,
    refusal,
)
from modelkit.tracing.run import Retrace, Run, require_none_in
from modelkit.tracing.stacking import add_loop


class Plan(NamedTuple):
    """What is known of a loop before its body is traced."""

    count: Any
    """The most iterations, or None."""
    starts: Any
    """The condition for the first iteration, or None if only `count` ends the loop."""
    step: Callable[[Any], Any]
    """Runs an iteration, given its number, and returns whether to go on, or None."""
    changed: Collection[Place]
    """Variables that are likely to change, which saves a trace."""
    flags: Collection[Place]
    """They end the loop, so each is False when an iteration starts."""
    dead: Collection[Place]
    line: Line
    body: Any
    """The function that the statements of the body became."""

    @property
    def runs_once(self) -> bool:
        return not isinstance(self.count, Value) and not isinstance(self.starts, Value)


def loop(run: Run, plan: Plan) -> None:
    try:
        if run.bodies:
            _add_nested(run, plan)
        else:
            until_settled(run, _Loop(run, plan).add)
    except Raises as raises:
        guards.may_raise(run.draft, type(raises.error), "in the first iteration of a loop")
        if plan.runs_once:
            raise raises.error from None
        runs = plan.count > 0 if isinstance(plan.count, Value) else plan.starts
        guard_against(run, raises, runs._slot, wanted=False)


def _add_nested(run: Run, plan: Plan) -> None:
    """Each try of the loops around meets this one again, and need not repeat its tries.

    That would be exponential in their depth. What was learnt holds if the body sees the same.
    """
    tries, situation = _Loop(run, plan), situation_of(run, plan.body)
    cells = zip(plan.body.__code__.co_freevars, plan.body.__closure__, strict=True)
    variables = {name: Place(cell) for name, cell in cells}
    for name, lesson in run.lessons.get(situation, {}).items():
        tries.apply(lesson, name, variables[name])
    until_settled(run, tries.add)
    lessons = {name: tries.lesson(place) for name, place in variables.items()}
    run.lessons[situation] = {name: lesson for name, lesson in lessons.items() if lesson}


def situation_of(run: Run, body: Any) -> object:
    """All that the trace of a body depends on."""

    def outline(item: Any) -> object:
        if isinstance(item, Slot) or has_slot(item):
            return joining.kind_of_item(item), item.fact if isinstance(item, Slot) else item._fact
        if isinstance(item, np.ndarray):
            return item.dtype, item.shape
        if isinstance(item, State):
            return repr(item.text)
        is_plain = is_atom(item) or isinstance(item, _COMPARABLE)
        return type(item), item if is_plain else getattr(item, "__code__", None)

    return body.__code__, *map(outline, Snapshot([("", body), *run.temporaries]).items())


_COMPARABLE = (type, np.generic, np.dtype, np.ufunc, BuiltinFunctionType)


class _Lesson(NamedTuple):
    """How a loop came to carry one variable."""

    leaves: list[tuple[Kind, Fact]]
    is_written: bool
    """Whether it holds an array or a list that changes in place."""
    item: Unset | None
    """What the items are like, if it is a list."""


class _Leaf:
    """One tensor that goes from one iteration to the next."""

    def __init__(self, start: Any) -> None:
        self.start = start
        self.kind = _counting(joining.kind_of_item(start))
        self.peers: list[Handle] = []
        """The values from outside the body, whose memory it may have in some iteration."""
        self.partners: set[_Leaf] = set()
        """The other leaves whose memory it may have."""
        self.fact: Fact | None = None
        """What holds in every iteration, if earlier tries have shown that."""
        self.slot: Any = None
        self.input: Any = None
        """The value in the body, which starts at `slot`."""
        self.end: Any = None


class _Carried:
    """A place whose content goes from one iteration to the next."""

    def __init__(self, start: Any, *, is_read: bool = True) -> None:
        self.start = start
        self.is_read = is_read
        """False if an iteration only sets it, and `start` then stands for its structure."""
        self.leaves = list(map(_Leaf, tensors(start)))

    def holding(self, values: Iterator[Any]) -> Any:
        return each_tensor(self.start, lambda _: next(values))


class _Loop:
    def __init__(self, run: Run, plan: Plan) -> None:
        self._run, self._draft, self._plan = run, run.draft, plan
        self._lost: dict[Place, Any] = {}
        """What cannot be carried. Reading it, in the body or later, is refused."""
        self._ends: dict[Place, Any] = {}
        self._carried: dict[Place, _Carried] = {}
        self._starts: dict[Place, Any] = dict.fromkeys(plan.changed, MISSING)
        """What each place that may be carried held before the last try."""

    @property
    def _leaves(self) -> list[_Leaf]:
        return [leaf for carried in self._carried.values() for leaf in carried.leaves]

    def lesson(self, variable: Place) -> _Lesson | None:
        held = self._before.before(variable) if variable.holder in self._before else None
        is_written = variable not in self._carried
        carried = self._carried.get(Place(held) if is_written else variable)
        if carried is None or not carried.is_read or self._lost:
            return None
        item = Unset(item_kind(held), item_type(held)) if isinstance(held, ListValue) else None
        leaves = [(leaf.kind, Fact(leaf.slot.fact.type)) for leaf in carried.leaves]
        return _Lesson(leaves, is_written, item)

    def apply(self, lesson: _Lesson, name: str, variable: Place) -> None:
        run, held = self._run, variable.get()
        if lesson.item and type(held) is list:
            joining.label(items := joining.as_list_value(run, held, [lesson.item]), name)
            run.substitute(held, items)
        elif lesson.is_written and isinstance(held, np.ndarray):
            run.promote(held)
        place = Place(variable.get()) if lesson.is_written else variable
        carried = _Carried(place.get())
        if len(carried.leaves) == len(lesson.leaves):
            self._carried[place], self._starts[place] = carried, carried.start
            for leaf, known in zip(carried.leaves, lesson.leaves, strict=True):
                leaf.kind, leaf.fact = known

    def add(self) -> None:
        run, draft, plan = self._run, self._draft, self._plan
        before = self._before = run.snapshot()
        for place, was in self._starts.items():
            # Since the last try, a list may have become a sequence, or an array a value.
            if (start := place.get()) is not was and not isinstance(start, Stale):
                self._carried.pop(place, None)
                if place not in self._lost and tensors(start):
                    self._carried[place] = _Carried(start)
                self._starts[place] = start
        initial = [leaf.kind.slot(draft, run.usable(leaf.start)) for leaf in self._leaves]
        mark, facts = draft.journal.mark(), [leaf.fact for leaf in self._leaves]
        try:
            slots = iter(add_loop(draft, plan.count, plan.starts, initial, self._body, facts))
        except _NoEffect:
            draft.journal.undo(mark)
        for place, end in self._ends.items():
            if place not in self._carried and (place in self._lost or not isinstance(end, Idle)):
                place.set(self._lost.get(place) or (Idle() if place in plan.dead else end))
        for leaf in self._leaves if plan.runs_once else ():
            leaf.kind = leaf.kind._replace(was_number=isinstance(leaf.end, PossibleNumber))
        results = {leaf: leaf.kind.wrap(next(slots)) for leaf in self._leaves}
        joining.link(run, [(value, (leaf.start, leaf.end)) for leaf, value in results.items()])
        for leaf, value in results.items():
            memory.hold(value, memory.buffers(leaf.peers))
        for place, carried in self._carried.items():
            for leaf in carried.leaves:
                joining.label(results[leaf], before.path(place))
            place.set(joined := carried.holding(map(results.__getitem__, carried.leaves)))
            entangle(run, before, place, joined, [before.before(place)], plan.line)

    def _body(self, iteration: Value, going: Value, *state: Value) -> list[Any]:
        run, draft, plan, before = self._run, self._draft, self._plan, self._before
        writes = run.writes
        with run.inside(before, plan.line) as changes:
            self._enter(state)
            entered = run.snapshot()
            goes_on = run_body(run, partial(plan.step, Symbol(iteration._slot, _trips(plan))))
            inside = [p for p in entered.changes() if p.holder not in before]
            if any(p.key is not None and _is_resized(p, entered) for p in inside):
                raise run.cannot_carry(entered.name(inside[0].holder), inside[0], plan.line)
            self._ends = {place: place.get() for place in self._carried}
        self._ends |= changes
        turn_lists_into_sequences(run, before, plan.line, changes, {})
        live = {
            p: end for p, end in self._ends.items() if p not in self._lost and p not in plan.dead
        }
        for place in changes:
            run.require_carried(place, before, plan.line)
        left = ending(run, before, changes, live.values())
        is_settled = True
        for place, end in live.items():
            try:
                if place in self._carried:
                    is_settled &= self._match(place, end, left)
                elif awake(end) is not awake(before.before(place)):
                    is_settled &= not self._start_carrying(place, end, left)
            except Mismatch as mismatch:
                self._give_up(place, mismatch)
                is_settled = False
        # What may share memory matters to the body only if that writes in place.
        if not is_settled or (self._find_sharing() and run.writes > writes):
            raise Retrace
        results = [Value(leaf.kind.slot(draft, left.tensor(leaf.end))) for leaf in self._leaves]
        if not results and not draft.block.token:
            require_none_in(run, [draft.block])
            raise _NoEffect
        return [going if goes_on is None else Value(as_slot(draft, goes_on, _BOOL)), *results]

    def _enter(self, state: Collection[Value]) -> None:
        """Put the inputs of the body in their places."""
        leaves = self._leaves
        for leaf, given in zip(leaves, state, strict=True):
            leaf.slot = given._slot
            leaf.input = leaf.end = leaf.kind.wrap(leaf.slot)
        joining.link(self._run, [(leaf.input, [leaf.start]) for leaf in leaves])
        for leaf in leaves:
            memory.hold(leaf.input, memory.buffers(leaf.peers))
            for other in leaf.partners & set(leaves):
                apart = memory.sharing(leaf.input).apart
                apart[:] = [handle for handle in apart if handle is not other.input]
                memory.hold(leaf.input, memory.buffers([other.input]))
        for place, carried in self._carried.items():
            for leaf in carried.leaves:
                joining.label(leaf.input, self._before.path(place))
            if carried.is_read:
                place.set(carried.holding(leaf.input for leaf in carried.leaves))
        for place, lost in self._lost.items():
            place.set(lost)

    def _match(self, place: Place, end: Any, left: Ending) -> bool:
        """Find each leaf at the end of an iteration. False if the loop needs another try."""
        carried = self._carried[place]
        if isinstance(end, Stale):
            raise Mismatch(end)
        if isinstance(end, Idle):  # It is not read again, so it may even be stale.
            for leaf in carried.leaves:
                leaf.end = leaf.kind.wrap(leaf.slot)
            return True
        wider = self._covering(carried.start, end, left, [])
        if len(tensors(wider)) != len(carried.leaves):
            self._carried[place] = _Carried(wider, is_read=carried.is_read)
            return False
        leaves, is_settled = {id(leaf.input): leaf for leaf in carried.leaves}, True
        pairs: list[tuple[Any, Any]] = []
        inputs = carried.holding(leaf.input for leaf in carried.leaves)
        join(inputs, end, lambda a, b: pairs.append((a, b)), (parts_of, left.parts))
        for given, item in pairs:
            if isinstance(item, list):
                raise Mismatch("is a list whose length depends on the data, and then another list")
            if not isinstance(item, Idle):
                leaves[id(given)].end = item
        for leaf in carried.leaves:
            kind = _next_kind(leaf, left.tensor(leaf.end))
            is_settled &= kind == leaf.kind
            leaf.kind = kind
        return is_settled

    def _covering(self, start: Any, end: Any, left: Ending, found: list[Any]) -> Any:
        """`start`, in a structure that can hold `end` too. Differing leaves go to `found`."""

        def first(a: Any, b: Any) -> Any:
            found.append(a)
            if not isinstance(a, Idle):
                return a
            tensor = left.tensor(b)
            return Unset(joining.kind_of_item(tensor), joining.type_of_item(tensor))

        return join(start, end, first, (parts_of, left.parts))

    def _start_carrying(self, place: Place, end: Any, left: Ending) -> bool:
        """Whether a place that turns out to change needs to be carried."""
        start, differing = self._before.before(place), list[Any]()
        if isinstance(end, Stale | Unusable):
            raise Mismatch(end)
        if isinstance(end, Idle):
            self._ends[place] = start
        elif place in self._plan.flags:
            self._carried[place] = _Carried(False, is_read=False)
        else:
            is_unset = start is MISSING or isinstance(start, Unusable)
            is_read = not isinstance(start, Idle) and not (self._plan.runs_once and is_unset)
            if end is MISSING:
                raise Mismatch(end)
            both = self._ends[place] = self._covering(
                start if is_read else Idle(), end, left, differing
            )
            if differing:
                self._carried[place] = _Carried(both, is_read=is_read)
        self._starts[place] = start
        return place in self._carried

    def _give_up(self, place: Place, mismatch: Mismatch) -> None:
        self._carried.pop(place, None)
        if isinstance(stale := mismatch.args[0], Stale):
            self._lost[place] = Stale(self._before.before(place), stale.cause, stale.line)
            return
        lines = self._plan.line, self._run.lines.get(place)
        lost = joining.unusable(self._before.path(place), mismatch, *lines)
        if place.key is not None or isinstance(place.holder, Handle):
            raise refusal(lost.reason, *lost.lines)
        self._lost[place] = lost

    def _find_sharing(self) -> bool:
        """Note the memory that leaves have in the next iteration. True if any of that is new."""
        run, before, is_new = self._run, self._before, False
        ends = {
            leaf: joining.handles(run, [leaf.end])
            for leaf in self._leaves
            if has_slot(leaf.input) and memory.is_mutable(leaf.input)
        }
        for leaf, own in ends.items():
            for holder in [h for buffer in memory.buffers(own) for h in buffer.holders]:
                is_outer = holder in before or run.mirrors.unpromoted_array(holder) in before
                if is_outer and not memory.may_share(leaf.input, holder):
                    leaf.peers.append(holder)
                    is_new = True
        for (a, first), (b, second) in combinations(ends.items(), 2):
            if joining.may_overlap(first, second) and not memory.may_share(a.input, b.input):
                a.partners.add(b)
                b.partners.add(a)
                is_new = True
        return is_new


_BOOL = np.dtype(np.bool_)


class _NoEffect(Exception):
    """Nothing that is read later changes in the loop, so it needs no node."""


def _trips(plan: Plan) -> int:
    """A bound on the number of an iteration."""
    return min(
        COUNTED,
        plan.count if isinstance(plan.count, int) else getattr(plan.count, "_limit", COUNTED),
    )


def _counting(kind: Kind) -> Kind:
    """An integer is first taken to be a counter, which no iteration makes overflow."""
    if not kind.is_weak or kind.dtype != np.int64:
        return kind._replace(limit=0)
    return kind._replace(limit=COUNTED if kind.limit <= COUNTED else ANY_INT64)


def _next_kind(leaf: _Leaf, end: Any) -> Kind:
    """A kind for the input of a body that holds for what the body gives, too."""
    is_first_type = leaf.kind.is_weak and not joining.kind_of_item(end).is_weak
    start = leaf.start if is_first_type and not isinstance(leaf.start, Slot) else leaf.input
    return _counting(joining.common_kind(start, end, is_start=True))


def _is_resized(place: Place, before: Snapshot) -> bool:
    return (before.before(place) is MISSING) != (place.get() is MISSING)
