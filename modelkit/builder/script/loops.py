"""A loop on data: trace its body until it is known what changes, and carry that in a Loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.calls.append import as_slot
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.handles import Handle
from modelkit.builder.script import joining
from modelkit.builder.script.branches import (
    Retrace,
    entangle,
    turn_lists_into_sequences,
    until_settled,
)
from modelkit.builder.script.joining import Mismatch, each_tensor, join
from modelkit.builder.script.lists import ListValue
from modelkit.builder.script.places import MISSING, Place, Snapshot
from modelkit.builder.script.run import Idle, Run, Unusable, awake, refusal
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.writes import bases
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Slot
from modelkit.protos.origins import Line


class Plan(NamedTuple):
    """What is known of a loop before its body is traced."""

    count: Any
    """The most iterations, or None."""
    starts: Any
    """The condition for the first iteration, or None if only `count` ends the loop."""
    step: Callable[[Any], Any]
    """Runs an iteration, given its number, and returns whether to go on, or None."""
    runs_once: bool
    changed: Collection[Place]
    """Variables that are likely to change, which saves a trace."""
    flags: Collection[Place]
    """They end the loop, so each is False when an iteration starts."""
    dead: Collection[Place]
    line: Line


def loop(run: Run, draft: Draft, plan: Plan) -> None:
    until_settled(run, draft, _Loop(run, draft, plan).add)


class _Carried:
    """A place whose content goes from one iteration to the next."""

    def __init__(self, start: Any, *, is_read: bool = True) -> None:
        self.start = start
        self.is_read = is_read
        """False if an iteration only sets it, and `start` then stands for its structure."""
        self.leaves = _tensors(start)
        self.kinds = [joining.kind_of_item(leaf) for leaf in self.leaves]
        self.types = [joining.type_of_item(leaf) for leaf in self.leaves]

    def holding(self, values: Iterator[Any]) -> Any:
        return each_tensor(self.start, lambda _: next(values))


class _Loop:
    def __init__(self, run: Run, draft: Draft, plan: Plan) -> None:
        self._run, self._draft, self._plan = run, draft, plan
        self._lost: dict[Place, Unusable] = {}
        """What cannot be carried. Reading it, in the body or later, is refused."""
        self._ends: dict[Place, Any] = {}
        starts = {place: place.get() for place in plan.changed}
        self._carried = {p: _Carried(start) for p, start in starts.items() if _tensors(start)}

    def add(self) -> None:
        run, draft, plan = self._run, self._draft, self._plan
        before = self._before = run.snapshot()
        for place, carried in list(self._carried.items()):
            if isinstance(carried.start, list) and isinstance(place.get(), ListValue):
                del self._carried[place]  # It has become a sequence since the last try.
        initial = [
            as_slot(draft, leaf, kind.dtype)
            if carried.is_read or type(leaf) is bool
            else joining.filler(draft, leaf_type, kind.dtype)
            for carried in self._carried.values()
            for leaf, kind, leaf_type in zip(
                carried.leaves, carried.kinds, carried.types, strict=True
            )
        ]
        mark = draft.journal.mark()
        try:
            slots = iter(
                Tracer(draft, Value).add_loop(plan.count, plan.starts, initial, self._body)
            )
        except _NoEffect:
            draft.journal.undo(mark)
        for place, end in self._ends.items():
            if place not in self._carried and (place in self._lost or not isinstance(end, Idle)):
                place.set(self._lost.get(place) or (Idle() if place in plan.dead else end))
        for place, carried in self._carried.items():
            ends = _tensors(awake(self._ends[place])) or carried.leaves
            values = [
                kind.wrap(next(slots), *([start] if carried.is_read else []), end)
                for kind, start, end in zip(carried.kinds, carried.leaves, ends, strict=True)
            ]
            for value in values:
                joining.label(value, before.path(place))
            place.set(joined := carried.holding(iter(values)))
            entangle(run, before, place, joined, [before.before(place)], plan.line)

    def _body(self, iteration: Value, going: Value, *state: Value) -> list[Any]:
        run, draft, plan, before = self._run, self._draft, self._plan, self._before
        given, written = iter(state), len(run.written)
        inputs: dict[Place, list[Value]] = {}
        with run.inside(draft, before, plan.line) as changes:
            for place, carried in self._carried.items():
                pairs = zip(carried.kinds, carried.leaves, strict=True)
                inputs[place] = [kind.wrap(next(given)._slot, leaf) for kind, leaf in pairs]
                for value in inputs[place]:
                    joining.label(value, before.path(place))
                if carried.is_read:
                    place.set(carried.holding(iter(inputs[place])))
            for place, lost in self._lost.items():
                place.set(lost)
            entered = run.snapshot()
            goes_on = plan.step(Symbol(iteration._slot))
            inside = [p for p in entered.changes() if p.holder not in before]
            if any(p.key is not None and _is_resized(p, entered) for p in inside):
                raise run.cannot_carry(entered.name(inside[0].holder), inside[0], plan.line)
            self._ends = {place: place.get() for place in self._carried}
            self._refuse_shared_writes(inputs, run.written[written:])
        self._ends |= changes
        turn_lists_into_sequences(run, draft, before, plan.line, changes, {})
        results, is_settled = [], True
        for place, end in self._ends.items():
            if place in self._lost or place in plan.dead:
                continue
            try:
                if place in self._carried:
                    end = joining.as_left_by(changes, end)
                    results += self._next_state(self._carried[place], inputs[place], end)
                elif awake(end) is not awake(before.before(place)):
                    is_settled &= not self._start_carrying(place, end)
            except Retrace:
                is_settled = False
            except Mismatch as mismatch:
                self._give_up(place, mismatch)
                is_settled = False
        if not is_settled:
            raise Retrace
        if not results:
            raise _NoEffect
        return [going if goes_on is None else _one_value(draft, goes_on), *map(Value, results)]

    def _next_state(self, carried: _Carried, inputs: list[Value], end: Any) -> list[Slot]:
        if isinstance(end, Idle):
            return [value._slot for value in inputs]
        join(carried.holding(iter(inputs)), end, lambda a, b: a)
        ends = _tensors(end)
        kinds = list(map(joining.common_kind, inputs, ends))
        if kinds != carried.kinds:
            carried.kinds = kinds  # A Python number has met a type.
            raise Retrace
        pairs = zip(ends, kinds, strict=True)
        return [as_slot(self._draft, leaf, kind.dtype) for leaf, kind in pairs]

    def _start_carrying(self, place: Place, end: Any) -> bool:
        """Whether a place that turns out to change needs to be carried."""
        run, plan, start = self._run, self._plan, self._before.before(place)
        run.require_carried(place, self._before, plan.line)
        if isinstance(end, Idle):
            self._ends[place] = start
        elif place in plan.flags:
            self._carried[place] = _Carried(False, is_read=False)
        elif isinstance(start, Idle) or (plan.runs_once and _is_unset(start)):
            if _is_unset(end):
                raise Mismatch(end)
            if _tensors(end):
                self._carried[place] = _Carried(end, is_read=False)
        else:
            differing: list[Any] = []
            self._ends[place] = join(start, end, lambda a, b: differing.append(a))
            if differing:
                self._carried[place] = _Carried(start)
        return place in self._carried

    def _give_up(self, place: Place, mismatch: Mismatch) -> None:
        lines = self._plan.line, self._run.lines.get(place)
        lost = joining.unusable(self._before.path(place).strip(), mismatch, *lines)
        if place.key is not None or isinstance(place.holder, Handle):
            raise refusal(lost.reason, *lost.lines)
        self._lost[place] = lost
        self._carried.pop(place, None)

    def _refuse_shared_writes(
        self, inputs: dict[Place, list[Value]], written: list[tuple[object, Line]]
    ) -> None:
        """An iteration that leaves two names on one array would make the next write to both."""
        lines = {id(base): line for base, line in written}
        for place, values in inputs.items() if lines else ():
            if isinstance(place.holder, Handle):
                shared = _memory([place.holder]) & self._memory_beside(place)
            elif shared := _memory(_tensors(place.get())) & self._memory_beside(place):
                shared |= _memory(values)
            for base in shared & lines.keys():
                name = self._before.path(place).strip()
                raise refusal(
                    f"{name} may share memory with another variable from one iteration to the "
                    "next, and that memory is written in place; take a copy(), or write "
                    "x = x + y for x += y",
                    self._plan.line,
                    lines[base],
                )

    def _memory_beside(self, place: Place) -> set[int]:
        """What the live variables reach, but for a place and the arrays that its writes reach."""
        run, holder, content = self._run, place.holder, place.get()
        dead = {id(place.holder) for place in self._plan.dead}
        cells = (cell for variables in run.stack for cell in variables.cells.values())
        roots = {str(id(cell)): cell for cell in cells if id(cell) not in dead}
        if not isinstance(holder, Handle):
            place.set(None)
        reached = Snapshot(roots, run.stack[-1].outside.table, arrays=False).holders()
        place.set(content)
        return _memory(x for x in reached if not run.is_part(x, holder) | run.is_part(holder, x))


class _NoEffect(Exception):
    """Nothing that is read later changes in the loop, so it needs no node."""


def _tensors(item: Any) -> list[Any]:
    found: list[Any] = []
    each_tensor(item, found.append)
    return found


def _memory(items: Any) -> set[int]:
    arrays = (
        x for x in items if isinstance(x, np.ndarray) or (isinstance(x, Handle) and not x._is_weak)
    )
    return {id(base) for array in arrays for base in bases(array)}


def _is_unset(item: Any) -> bool:
    return item is MISSING or isinstance(item, Unusable)


def _is_resized(place: Place, before: Snapshot) -> bool:
    return (before.before(place) is MISSING) != (place.get() is MISSING)


def _one_value(draft: Draft, flag: Any) -> Value:
    return Value(as_slot(draft, flag, np.dtype(np.bool_)))
