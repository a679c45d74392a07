"""A branch on data, in an `if` or a `try`: trace both sides, and make an If of them.

A side that raises becomes a guard, and the other side then needs no If.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from modelkit.builder.calls import guards
from modelkit.builder.calls.append import apply
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.handles import Handle, Stale, parts_of
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import printable
from modelkit.graph.journal import is_library, users_frame, users_line
from modelkit.graph.nodes import Block, Slot
from modelkit.protos.origins import Line
from modelkit.protos.types import SequenceType
from modelkit.tracing import joining, text
from modelkit.tracing.joining import Ending, Kind, Mismatch, Unset, each_tensor, join
from modelkit.tracing.lists import ListValue, item_type, zeros
from modelkit.tracing.places import (
    MISSING,
    Idle,
    Place,
    Snapshot,
    as_build_error,
    awake,
    contents,
    refusal,
)
from modelkit.tracing.run import EMPTY_CASES, Restart, Retrace, Run, require_none_in


class Raises(Exception):
    """A body on data has ended in a `raise` statement."""

    def __init__(self, error: BaseException, line: Line, side: int = 0) -> None:
        self.error, self.line, self.side = error, line, side


def until_settled(run: Run, work: Callable[[], None]) -> None:
    """Trace a construct, again for as long as it asks for that."""
    while True:
        try:
            return run.draft.journal.attempt(work)
        except Retrace as retrace:
            prepare = retrace.prepare
        prepare()


def run_body(run: Run, body: Callable[[], Any], side: int = 0) -> Any:
    """A `raise` is meant, and so is an error that a `try` catches. Any other is a mistake."""
    try:
        return body()
    except NameError as error:
        message = f"a variable is used before it is set: {error}"
        raise refusal(message, users_line()).with_traceback(error.__traceback__) from None
    except BaseException as error:
        if run.thrown and error is run.thrown[0]:
            raise Raises(*run.thrown, side) from None
        if not isinstance(error, Exception) or getattr(
            error, "is_refusal", isinstance(error, Raises)
        ):
            raise
        if guards.is_caught(run.draft, type(error)):
            raise Raises(error, users_line(), side) from None
        mistake = as_build_error(error, f"{type(error).__name__} on some data: {error}")
        mistake.is_refusal = True
        raise mistake from mistake.__cause__


def guard_against(run: Run, raises: Raises, condition: Slot, wanted: bool) -> bool:
    """Guard a condition in the words of a `raise`. False where a `try` is to catch that."""
    reason = " ".join(text.unmarked(run, str(raises.error)).split()) or raises.line.text
    return guards.passes(run.draft, condition, wanted, type(raises.error), reason)


def turn_lists_into_sequences(
    run: Run, before: Snapshot, line: Line, *sides: Mapping[Place, Any]
) -> None:
    """Turn each list that some path leaves at another length into a sequence, and start again."""
    found: dict[int, tuple[list[Any], list[Any]]] = {}
    for place in (place for changes in sides for place in changes):
        holder, was = place.holder, before.before(place)
        ends = [changes.get(place, was) for changes in sides]
        for item in map(awake, ends) if isinstance(was, list) else ():
            if isinstance(item, ListValue):  # A construct inside has done so.
                example = Unset(item_kind(item), item_type(item))
                found.setdefault(id(was), (was, []))[1].append(example)
            elif _is_extension(item, was) and was not in run.outside:  # `a = a + [x]`
                found.setdefault(id(was), (was, []))[1].extend(item)
        is_uneven = len({item is MISSING for item in ends}) > 1
        if is_uneven and not isinstance(holder, list) and place.key is not None:
            raise run.cannot_carry(before.path(place), place, line)
        if is_uneven and isinstance(holder, list):
            if holder in run.outside:
                raise run.cannot_carry(before.name(holder), place, line)
            found.setdefault(id(holder), (holder, []))[1].extend(
                x for x in ends if x is not MISSING
            )

    def prepare() -> None:
        for holder, examples in found.values():
            try:
                value = joining.as_list_value(run, holder, examples)
            except Mismatch as mismatch:
                message = f"{before.name(holder)} changes its length on data, and {mismatch}"
                raise refusal(f"{message}; make each item an array", line) from None
            joining.label(value, before.name(holder))
            run.substitute(holder, value)

    if found:
        raise Retrace(prepare)


def item_kind(items: ListValue) -> Kind:
    return Kind(item_type(items).dtype, items.holds_numbers, packed=items.packed)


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
) -> None:
    line, caller = users_line(), users_frame()
    is_empty = guards.when_empty(run.draft, condition._slot)
    if is_empty is not None and caller and is_library(caller.f_code.co_filename):
        # A library's special case for no elements often gives another type, or never ends.
        if EMPTY_CASES in run.learnt:
            reason = f"the model takes no empty array here: {line.text}"
            guards.add_guard(run.draft, condition._slot, not is_empty, reason)
            return bodies[is_empty]()  # type: ignore[no-any-return]
        run.has_empty_case = True
    try:
        return until_settled(run, lambda: _Branch(run, condition, line).add(bodies, dead))
    except Raises as raises:
        failure = raises
    passes = guard_against(run, failure, condition._slot, wanted=failure.side == 1)
    return bodies[1 - failure.side if passes else failure.side]()  # type: ignore[no-any-return]


class _Output(Unset):
    """Stands for an output of the If until the node exists."""

    def __init__(self, kind: Kind, sources: tuple[Any, Any]) -> None:
        self.kind, self.sources = kind, sources
        """What it is on each side. Holding them keeps their ids from being used again."""
        self.value: Any = None


class _Flag(Unset):
    """True on one side and False on the other, which is the condition or its negation."""

    def __init__(self, if_true: bool) -> None:
        self.if_true = if_true


class _Branch:
    def __init__(self, run: Run, condition: Value, line: Line) -> None:
        self._run, self._condition, self._line = run, condition._slot, line
        self._draft = run.draft
        self._blocks: list[Block] = []
        self._endings: list[Ending] = []
        self._results: tuple[list[Slot], list[Slot]] = ([], [])
        self._outputs: dict[tuple[int, int, int | None], _Output] = {}

    def add(self, bodies: tuple[Callable[[], Any], ...], dead: Collection[Place]) -> None:
        run, draft, line = self._run, self._draft, self._line
        before, tracer, mark = run.snapshot(), Tracer(draft, Value), draft.journal.mark()
        sides, assigned = [], []
        for side, name in enumerate(("then_branch", "else_branch")):
            self._blocks.append(block := tracer.open_block(name))
            with draft.inside(block), run.inside(before, line) as changes:
                guards.learn(draft, self._condition, side == 0)
                run_body(run, bodies[side], side)
            sides.append(changes)
            assigned.append({place: run.lines.get(place) for place in changes})
        for place in (place for changes in sides for place in changes):
            run.require_carried(place, before, line)
        turn_lists_into_sequences(run, before, line, *sides)

        pairs = {
            place: [changes.get(place, before.before(place)) for changes in sides]
            for place in {**sides[0], **sides[1]}
        }
        for side, changes in enumerate(sides):
            live = (pair[side] for place, pair in pairs.items() if place not in dead)
            with draft.inside(self._blocks[side]):
                self._endings.append(ending(run, before, changes, live))
        joined = {}
        for place, (a, b) in pairs.items():
            lines = [line, *(side.get(place) for side in assigned)]
            try:
                joined[place] = self._join(a, b, before.before(place), is_dead=place in dead)
            except Mismatch as mismatch:
                joined[place] = joining.unusable(before.path(place), mismatch, *lines)
                if place.key is not None or isinstance(place.holder, Handle):
                    raise refusal(joined[place].reason, *lines) from None
        outputs = list(self._outputs.values())
        if outputs or any(block.token for block in self._blocks):
            slots = tracer.close_if(self._condition, self._blocks, *self._results)
            for output, slot in zip(outputs, slots, strict=True):
                output.value = output.kind.wrap(slot)
            joining.link(run, [(output.value, output.sources) for output in outputs])
        else:
            require_none_in(run, self._blocks)
            draft.journal.undo(mark)
        for place, item in joined.items():
            item = each_tensor(item, partial(self._filled, name=before.path(place)))
            put(place, item)
            entangle(run, before, place, item, pairs[place], line)

    def _join(self, a: Any, b: Any, was: Any, *, is_dead: bool) -> Any:
        if isinstance(a, Idle) and isinstance(b, Idle):
            return Idle(a.item if a.item is b.item else MISSING)
        if awake(a) is awake(b):
            return awake(a)
        if is_dead:
            return Idle()
        for slot in (a, b):
            if isinstance(slot, Stale):
                return Stale(was, slot.cause, slot.line)
        return join(a, b, self._from_both, [ending.parts for ending in self._endings])

    def _from_both(self, a: Any, b: Any) -> Any:
        if isinstance(a, Idle) or isinstance(b, Idle):
            return self._from_one_side(int(isinstance(a, Idle)), (a, b))
        if type(a) is type(b) is bool:
            return _Flag(a)
        tensors = [ending.tensor(x) for ending, x in zip(self._endings, (a, b), strict=True)]
        for side, items in enumerate((a, b)):
            if type(items) is list:
                other, ending = tensors[1 - side], self._endings[side]
                parts = [ending.tensor(x) for x in (ending.parts(items) or {}).values()]
                with self._draft.inside(self._blocks[side]):
                    example = Unset(item_kind(other), item_type(other))
                    tensors[side] = joining.as_list_value(self._run, parts, [example])
        return self._output(joining.common_kind(*tensors), tensors, (a, b))

    def _from_one_side(self, side: int, pair: tuple[Any, Any]) -> Any:
        """The other side has jumped, so anything of the same type will do for it."""
        item, block = self._run.mirrors.current(pair[side]), self._draft.block
        if not isinstance(item, Handle) or (not item._is_weak and item._home in block.outward()):
            return pair[side]
        tensor = self._endings[side].tensor(pair[side])
        kind, type = joining.kind_of_item(tensor), joining.type_of_item(tensor)
        spare = awake(pair[1 - side])
        is_usable = isinstance(spare, Handle) and not spare._has_parts and not kind.may_be_number
        if not is_usable or spare._fact.type != type or not _is_seen(spare, self._blocks[1 - side]):
            spare = Unset(kind, type)
        return self._output(kind, (spare, tensor) if side else (tensor, spare), (item, item), side)

    def _output(self, kind: Kind, tensors: Any, sources: Any, side: int | None = None) -> _Output:
        """Two variables stay one if they are one object on both sides, or on their only `side`."""
        key = id(sources[0]), id(sources[1]), side
        if key not in self._outputs:
            slots = []
            for block, item in zip(self._blocks, tensors, strict=True):
                with self._draft.inside(block):
                    slots.append(self._result(kind.slot(self._draft, item)))
            for results, slot in zip(self._results, slots, strict=True):
                results.append(slot)
            self._outputs[key] = _Output(kind, sources)
        return self._outputs[key]

    def _result(self, slot: Slot) -> Slot:
        """Identity takes no sequence before opset 14, so one from outside is copied another way."""
        draft, type = self._draft, slot.fact.type
        if draft.opset >= 14 or slot.block is draft.block or not isinstance(type, SequenceType):
            return slot
        item: Any = type.item
        longer = apply(draft, "SequenceInsert", slot, zeros(draft, item.dtype, item.shape))
        return apply(draft, "SequenceErase", longer)

    def _filled(self, item: Any, name: str) -> Any:
        if isinstance(item, _Output):
            joining.label(item.value, name)
            return item.value
        if isinstance(item, _Flag):
            slot = self._condition
            return Symbol(slot if item.if_true else apply(self._draft, "Not", slot, once=True))
        return item


def _is_seen(value: Handle, block: Block) -> bool:
    slot = contents(value).get(None)
    return slot is not None and not isinstance(slot, Stale) and block.sees(slot)


def put(place: Place, item: Any) -> None:
    """Set a place, which may be the one after the end of a list."""
    if isinstance(place.holder, list) and place.key == len(place.holder):
        place.holder.append(item)
    elif isinstance(place.holder, list) and item is MISSING:
        del place.holder[place.key :]
    else:
        place.set(item)


def ending(run: Run, before: Snapshot, changes: Mapping[Place, Any], items: Any) -> Ending:
    """Some items as a body left them. Its changes are made again for a moment, to read them."""
    try:
        for place, item in changes.items():
            put(place, item)
        return Ending(run, items)
    finally:
        before.restore(changes)


def entangle(
    run: Run, before: Snapshot, place: Place, joined: Any, sources: list[Any], line: Line
) -> None:
    """Watch a container that, on one path, is also held elsewhere."""
    for source in sources:
        is_mutable = parts_of(source) is not None and not isinstance(source, tuple | np.ndarray)
        if is_mutable and source is not joined and set(before.places_of(source)) - {place}:
            both = Snapshot([("source", source), ("joined", joined)])
            message = (
                f"{printable(before.path(place))} is the same object as another on some paths "
                "only, and one of them is changed later; assign a copy"
            )
            run.frozen.append((both, message, line))


# A `try` whose handler the data can reach.
# A model cannot catch a failure, so it asks first. The statement is run once, to compute the
# condition of the first guard that it would catch. It is then run on each side of a branch on that
# condition, where the outcome is known, and Python's own `try` does the rest.

Branch = Callable[[Symbol, Callable[[], None], Callable[[], None]], None]


class _Attempt:
    """One run of the statement, in which the outcomes of its first guards are settled."""

    def __init__(self, run: Run, outcomes: Sequence[bool]) -> None:
        self._block, self._outcomes = run.draft.block, list(outcomes)
        self.open: tuple[Slot, bool] | None = None
        """The first condition that is not settled, and what it must be for the guard to pass."""
        self.token: Slot | None = None
        """That of the guards before it. Those after it hold only if it passes."""

    def passes(self, block: Any, condition: Slot, wanted: bool) -> bool | None:
        if block is not self._block:
            return None
        if self._outcomes:
            return self._outcomes.pop(0)
        if self.open is None:
            self.open, self.token = (condition, wanted), block.token
        return True


def follow(
    run: Run, statement: Callable[[Any], None], branch: Branch, outcomes: Sequence[bool] = ()
) -> None:
    """Run a `try` statement, which takes the function that settles its guards."""
    site = statement.__code__
    if site not in run.learnt:  # Most never meet a guard, and must not pay for a snapshot.

        def first_guard(block: Any, *_: Any) -> None:
            if block is start:
                run.learnt.add(site)
                raise Restart

        start = run.draft.block
        return statement(first_guard)
    before, promoted, draws = run.snapshot(), dict(run.mirrors.promoted), run.draws
    attempt, block = _Attempt(run, outcomes), run.draft.block
    known = {"known": dict(block.known), "ranges": dict(block.ranges)}
    try:
        statement(attempt.passes)
    except Exception:
        if attempt.open is None or not _exists(attempt.open[0]):
            raise
    if attempt.open is None:
        return None
    if run.draws != draws:
        raise refusal("a `try` cannot both draw random numbers and catch an error on some data")
    before.restore(before.changes())
    for key in run.mirrors.promoted.keys() - promoted.keys():
        run.draft.journal.remove(run.mirrors.promoted, key)
    for field, value in (known | {"token": attempt.token}).items():
        run.draft.journal.set(block, field, value)
    condition, wanted = attempt.open
    # A copy, so that the branch settles nothing itself, and the same guards are met in each run.
    return branch(
        Symbol(apply(run.draft, "Identity", condition)),
        lambda: follow(run, statement, branch, [*outcomes, wanted]),
        lambda: follow(run, statement, branch, [*outcomes, not wanted]),
    )


def _exists(slot: Slot) -> bool:
    return slot.node is None or slot.node.is_alive
