"""A branch on data: trace both sides, and make an If of what they leave different."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.handles import Handle
from modelkit.builder.script import joining
from modelkit.builder.script.joining import Kind, Mismatch, each_tensor, join
from modelkit.builder.script.lists import ListValue, zeros
from modelkit.builder.script.places import MISSING, Place, Snapshot
from modelkit.builder.script.run import Idle, Run, Unusable, awake, here, refusal
from modelkit.builder.symbols import Symbol
from modelkit.builder.trees import parts_of, rebuilt
from modelkit.builder.value import Value
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Block, Slot
from modelkit.protos.origins import Line
from modelkit.protos.types import SequenceType


class Retrace(Exception):
    """Something was found out about the state, so the construct must be traced again."""

    def __init__(self, prepare: Callable[[], None] = lambda: None) -> None:
        self.prepare = prepare
        """Changes the state, once the nodes of this try are undone."""


def until_settled(run: Run, draft: Draft, work: Callable[[], None]) -> None:
    """Trace a construct, again for as long as it asks for that."""
    while True:
        try:
            return draft.journal.attempt(work)
        except Retrace as retrace:
            retrace.prepare()
        except NameError as error:
            *_, (frame, number) = traceback.walk_tb(error.__traceback__)
            use = Line.read(frame.f_code.co_filename, number)
            run.failure = refusal(f"a variable is used before it is set: {error}", here(), use)
            raise run.failure from None
        except BaseException as error:
            run.failure = error
            raise


def turn_lists_into_sequences(
    run: Run, draft: Draft, before: Snapshot, line: Line, *sides: Mapping[Place, Any]
) -> None:
    """Turn each list that some path leaves at another length into a sequence, and start again."""
    found: dict[int, tuple[list[Any], list[Any]]] = {}
    for place in (place for changes in sides for place in changes):
        holder = place.holder
        contents = [changes.get(place, before.before(place)) for changes in sides]
        was = before.before(place)
        for item in map(awake, contents) if isinstance(was, list) else ():
            if isinstance(item, ListValue):  # A construct inside has done so.
                found.setdefault(id(was), (was, []))[1].append(_example(draft, item.type))
            elif _is_extension(item, was) and was not in run.outside:  # `a = a + [x]`
                found.setdefault(id(was), (was, []))[1].extend(item)
        is_uneven = len({item is MISSING for item in contents}) > 1
        if is_uneven and not isinstance(holder, list) and place.key is not None:
            raise run.cannot_carry(before.path(place), place, line)
        if is_uneven and isinstance(holder, list):
            if holder in run.outside:
                raise run.cannot_carry(before.name(holder), place, line)
            found.setdefault(id(holder), (holder, []))[1].extend(
                x for x in contents if x is not MISSING
            )

    def prepare() -> None:
        for holder, examples in found.values():
            try:
                value = joining.as_list_value(draft, holder, examples)
            except Mismatch as mismatch:
                name = before.name(holder).strip()
                message = f"{name} changes its length on data, and {mismatch}"
                raise refusal(message, line) from None
            joining.label(value, before.name(holder))
            run.substitute(holder, value)

    if found:
        raise Retrace(prepare)


def _example(draft: Draft, sequence: Any) -> Value:
    """A value that could be an item of a sequence of this type."""
    return Value(zeros(draft, sequence.item.dtype, sequence.item.shape))


def _is_extension(new: Any, old: list[Any]) -> bool:
    is_longer = isinstance(new, list) and len(new) > len(old)
    if not is_longer or not all(map(joining.is_tensor, new)):
        return False
    # In a loop, the inputs of the body stand for the old items.
    pairs = zip(old, new, strict=False)
    return all(a is b or (isinstance(b, Handle) and not b._slot.node) for a, b in pairs)


def branch(
    run: Run,
    condition: Value,
    bodies: tuple[Callable[[], Any], Callable[[], Any]],
    dead: Collection[Place],
    line: Line,
) -> None:
    until_settled(run, condition._draft, lambda: _Branch(run, condition, line).add(bodies, dead))


class _Output:
    """Stands for an output of the If until the node exists."""

    def __init__(
        self, position: int, kind: Kind, pair: tuple[Any, Any], sources: tuple[Any, Any]
    ) -> None:
        self.position, self.kind, self.sources = position, kind, sources
        self.pair = pair
        """What the branches give. Holding them keeps their ids from being used again."""


class _Branch:
    def __init__(self, run: Run, condition: Value, line: Line) -> None:
        self._run, self._condition, self._line = run, condition, line
        self._draft = condition._draft
        self._blocks: list[Block] = []
        self._results: tuple[list[Slot], list[Slot]] = ([], [])
        self._outputs: dict[tuple[int, int], _Output] = {}

    def add(self, bodies: tuple[Callable[[], Any], ...], dead: Collection[Place]) -> None:
        run, draft, line = self._run, self._draft, self._line
        before, tracer, mark = run.snapshot(), Tracer(draft, Value), draft.journal.mark()
        sides, assigned = [], []
        for name, body in zip(("then_branch", "else_branch"), bodies, strict=True):
            self._blocks.append(block := tracer.open_block(name))
            with draft.inside(block), run.inside(draft, before, line) as changes:
                draft.trace(body, [], {})
            sides.append(changes)
            assigned.append({place: run.lines.get(place) for place in changes})
        for place in (place for changes in sides for place in changes):
            run.require_carried(place, before, line)
        turn_lists_into_sequences(run, draft, before, line, *sides)

        joined = {}
        for place in {**sides[0], **sides[1]}:
            pair = [changes.get(place, before.before(place)) for changes in sides]
            lines = [line, *(side.get(place) for side in assigned)]
            try:
                joined[place] = self._join(sides, *pair, is_dead=place in dead)
            except Mismatch as mismatch:
                joined[place] = joining.unusable(before.path(place).strip(), mismatch, *lines)
                if place.key is not None or isinstance(place.holder, Handle):
                    raise refusal(joined[place].reason, *lines) from None
        values: dict[int, Value] = {}
        if self._outputs:
            slots = tracer.close_if(self._condition._slot, self._blocks, *self._results)
            for output in self._outputs.values():
                values[output.position] = output.kind.wrap(slots[output.position], *output.sources)
        else:
            draft.journal.undo(mark)
        for place, item in joined.items():
            item = self._filled(item, values, before.path(place))
            if isinstance(place.holder, list) and place.key == len(place.holder):
                place.holder.append(item)
            else:
                place.set(item)
            entangle(
                run,
                before,
                place,
                item,
                [side.get(place, before.before(place)) for side in sides],
                line,
            )

    def _join(self, sides: list[dict[Place, Any]], a: Any, b: Any, *, is_dead: bool) -> Any:
        if isinstance(a, Idle) and isinstance(b, Idle):
            return Idle(a.item if a.item is b.item else MISSING)
        if awake(a) is awake(b):
            return awake(a)
        if is_dead:
            return Idle()
        a, b = map(joining.as_left_by, sides, (a, b))
        if isinstance(a, Idle) or isinstance(b, Idle):
            side, item = (1, b) if isinstance(a, Idle) else (0, a)
            spare = awake((a, b)[1 - side])
            return each_tensor(item, lambda leaf: self._from_one_side(side, leaf, spare))
        return join(a, b, self._from_both)

    def _from_both(self, a: Any, b: Any) -> Any:
        if type(a) is type(b) is bool:
            return _Flag(a)
        kind = joining.common_kind(a, b)
        return self._output(kind, (a, b), (a, b))

    def _from_one_side(self, side: int, item: Any, spare: Any) -> Any:
        """The other side has jumped, so anything of the same type will do for it."""
        if not isinstance(item, Handle) or (
            item._home in self._draft.block.outward()
            and not item._is_weak
            and self._draft.block.sees(item._slot)
        ):
            return item
        kind, type = joining.kind_of_item(item), joining.type_of_item(item)
        if not isinstance(spare, Handle) or joining.type_of_item(spare) != type:
            with self._draft.inside(self._blocks[1 - side]):
                spare = joining.filler(self._draft, type, kind.dtype)
        return self._output(kind, (spare, item) if side else (item, spare), (item, item))

    def _output(self, kind: Kind, pair: tuple[Any, Any], sources: tuple[Any, Any]) -> _Output:
        """Two variables that are one object on both sides stay one."""
        key = id(pair[0]), id(pair[1])
        if key not in self._outputs:
            for block, results, item in zip(self._blocks, self._results, pair, strict=True):
                with self._draft.inside(block):
                    results.append(self._result(as_slot(self._draft, item, kind.dtype)))
            self._outputs[key] = _Output(len(self._outputs), kind, pair, sources)
        return self._outputs[key]

    def _result(self, slot: Slot) -> Slot:
        """Identity takes no sequence before opset 14, so one from outside is copied another way."""
        draft, type = self._draft, slot.fact.type
        if draft.opset >= 14 or slot.block is draft.block or not isinstance(type, SequenceType):
            return slot
        longer = apply(draft, "SequenceInsert", slot, _example(draft, type))
        return apply(draft, "SequenceErase", longer)

    def _filled(self, item: Any, values: Mapping[int, Value], name: str) -> Any:
        if isinstance(item, _Output):
            joining.label(values[item.position], name)
            return values[item.position]
        if isinstance(item, _Flag):
            slot = self._condition._slot
            return Symbol(slot if item.if_true else apply(self._draft, "Not", slot, once=True))
        parts = None if isinstance(item, Unusable | Idle) else parts_of(item)
        if parts is None:
            return item
        filled = [self._filled(part, values, name) for part in parts.values()]
        is_same = all(new is old for new, old in zip(filled, parts.values(), strict=True))
        return item if is_same else rebuilt(item, filled)


class _Flag:
    """True on one side and False on the other, which is the condition or its negation."""

    def __init__(self, if_true: bool) -> None:
        self.if_true = if_true


def entangle(
    run: Run, before: Snapshot, place: Place, joined: Any, sources: list[Any], line: Line
) -> None:
    """Watch a container that, on one path, is also held elsewhere."""
    for source in sources:
        is_mutable = parts_of(source) is not None and not isinstance(source, tuple | np.ndarray)
        if is_mutable and source is not joined and set(before.places_of(source)) - {place}:
            both = Snapshot({"source": source, "joined": joined}, run.stack[-1].outside.table)
            run.entangled.append((both, before.path(place).strip(), line))
