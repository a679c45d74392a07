"""`while` and `for`: plain Python until the data has a say, and then a Loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import combinations
from types import CellType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from modelkit.builder import memory
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import Handle, Stale, has_slot, parts_of
from modelkit.builder.symbols import ANY_INT64, COUNTED, Symbol
from modelkit.builder.value import Value
from modelkit.errors import UnsupportedError
from modelkit.graph.journal import users_line
from modelkit.graph.nodes import Node, Slot
from modelkit.protos.origins import Line
from modelkit.tracing import joining
from modelkit.tracing.branches import (
    Raises,
    ending,
    entangle,
    guard_against,
    run_body,
    turn_lists_into_sequences,
    until_settled,
)
from modelkit.tracing.conditions import all_of, negate, truth
from modelkit.tracing.joining import Ending, Kind, Mismatch, Unset, each_tensor, join, tensors
from modelkit.tracing.lists import ListValue, length
from modelkit.tracing.numbers import PossibleNumber
from modelkit.tracing.places import (
    MISSING,
    Idle,
    Place,
    Snapshot,
    Unusable,
    awake,
    can_hold_values,
    find,
    refusal,
)
from modelkit.tracing.run import Retrace, Run, require_none_in
from modelkit.tracing.stacking import add_loop
from modelkit.tracing.steps import Steps, as_steps

if TYPE_CHECKING:
    from modelkit.tracing.frame import Frame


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

    @property
    def runs_once(self) -> bool:
        return not isinstance(self.count, Value) and not isinstance(self.starts, Value)


def loop(run: Run, plan: Plan) -> None:
    try:
        until_settled(run, _Loop(run, plan).add)
    except Raises as raises:
        guards.may_raise(run.draft, type(raises.error), "in the first iteration of a loop")
        if plan.runs_once:
            raise raises.error from None
        runs = plan.count > 0 if isinstance(plan.count, Value) else plan.starts
        guard_against(run, raises, runs._slot, wanted=False)


class _Leaf:
    """One tensor that goes from one iteration to the next."""

    def __init__(self, start: Any) -> None:
        self.start = start
        self.kind = _counting(joining.kind_of_item(start))
        self.peers: list[Handle] = []
        """The values from outside the body, whose memory it may have in some iteration."""
        self.partners: set[_Leaf] = set()
        """The other leaves whose memory it may have."""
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
        mark = draft.journal.mark()
        try:
            slots = iter(add_loop(draft, plan.count, plan.starts, initial, self._body))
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


# `while` and `for`: plain Python for as long as the data has no say, and then a Loop.

Body = Callable[..., Any]
Names = Collection[str]

MAX_UNROLLED = 1000
"""The most iterations of a plain iterable that may follow one which the data may end."""

_WORTH_A_LOOP = 32
"""A shorter plain range stays unrolled if its body reads the number, which may pick a layer."""

_FEWEST_ITERATIONS = 3

_CHANGED = "the loop changes a list that it reads through an iterator; go over the list itself"


class _Changed(UnsupportedError):
    """A loop changes the list that it goes over."""


class LoopStatement(NamedTuple):
    """One run of a `while` or a `for`, with what its source says of the variables."""

    frame: Frame
    body: Body
    head: Names
    """The variables that are read at the start of an iteration."""
    stops: Names
    """The flags of the jumps that end the loop."""
    live: Names
    """The variables that are read in a later iteration, or after the loop."""
    if_stopped: Names
    """Those that are read after such a jump."""
    changed: Names

    def run_while(self, test: Body) -> None:
        def step(_: Any = None) -> Any:
            self.body()
            return self.frame.choose(self._has_stopped(), lambda: False, test)

        flag = test()
        is_undone = False
        if flag is True:
            flag, is_undone = self._try_first(step)
        run, nodes = self.frame.run, self.frame.run.draft.block.nodes
        first, is_tried = len(nodes), False
        while flag is True:
            if not is_tried and len(nodes) - first > run.unrolled_limit / 4:
                is_tried = True
                if self._try_loop(lambda: self._add_loop(None, True, step)):
                    return
            flag = step()
        if flag is False:
            return
        if isinstance(self._has_stopped(), Value):  # Earlier iterations may have jumped.
            self._unless_stopped(lambda: self._add_loop(None, test(), step), self.live)
        else:
            self._add_loop(None, is_undone or flag, step)

    def run_for(self, iterable: Any, reads_item: bool) -> None:
        """A known number of items is unrolled, unless it is large or the data may end it."""
        run = self.frame.run
        run.require_unread([iterable])
        if type(iterable) is itertools.count and self.stops and iterable not in run.snapshot():
            iterable = _as_range(iterable)
        steps = as_steps(iterable, isinstance(iterable, range))
        if steps is None or isinstance(iterable, ListValue):
            self._run_live(iterable)
            return
        with run.holding("what the loop goes over", steps.cells):
            if isinstance(steps.count, Value):
                self._add_counted_loop(steps)
                return
            outer, run.repeats = run.repeats, run.repeats * max(steps.count, 1)
            try:
                self._run_known(steps, reads_item, outer)
            finally:
                run.repeats = outer

    def _run_live(self, iterable: Any) -> None:
        """Go over what may be, or may read, a list that the body changes."""
        is_list = type(iterable) in (list, ListValue)
        read = find(list, [iterable]) if isinstance(iterable, Iterator) else ()
        cells, done = list(map(CellType, [iterable] if is_list else read)), 0

        def plain_items() -> Iterator[Any]:
            nonlocal done
            for item in iterable:
                if any(isinstance(cell.cell_contents, ListValue) for cell in cells):
                    return
                done += 1
                yield item

        with self.frame.run.holding("what the loop goes over", cells):
            if not isinstance(iterable, ListValue):
                self._unroll(plain_items(), iterable)
            if any(isinstance(cell.cell_contents, ListValue) for cell in cells):
                if not is_list:
                    raise _Changed(_CHANGED)
                self._unless_stopped(lambda: self._run_sequence(cells[0], done), self._all_live)

    def _run_sequence(self, cell: CellType, done: int) -> None:
        """As in Python, the loop follows the list's length if the body changes that."""
        run, steps = self.frame.run, as_steps(cell.cell_contents)
        assert steps is not None
        steps = steps.after(done) if done else steps

        def step(iteration: Any) -> Any:
            self.body(steps.item(iteration))
            has_next = truth(iteration + (done + 1) < length(steps.cells[0].cell_contents))
            return all_of([has_next, negate(self._has_stopped())])

        with run.holding("what the loop goes over", steps.cells):
            before = run.snapshot()
            try:
                self._add_counted_loop(steps)
            except _Changed as error:
                error.is_refusal = False
                before.restore(before.changes())
                self._add_loop(None, truth(steps.count > 0), step)

    def _run_known(self, steps: Steps, reads_item: bool, repeats: int) -> None:
        run, count, done = self.frame.run, steps.count, 0
        steps.use_up()
        if (
            count > 0
            and self.stops
            and (not reads_item or count > _WORTH_A_LOOP or steps.has_values)
        ):
            _, is_undone = self._try_first(lambda: self.body(steps.item(0)) or self._has_stopped())
            if is_undone and self._try_loop(lambda: self._add_counted_loop(steps)):
                return
            done = int(not is_undone)
        nodes = run.draft.block.nodes
        first = len(nodes)
        total, is_tried = 0, False
        while done < count and (flag := self._has_stopped()) is not True:
            latest = _size(nodes[first:]) if len(nodes) > first else 0
            total, first = total + latest, len(nodes)
            expected = total + latest * (count - done)
            is_large = expected > max(run.unrolled_limit / repeats, run.unrolled_limit / 10)
            if is_large and not is_tried and count - done >= _FEWEST_ITERATIONS:
                is_tried = True
                if self._try_loop(partial(self._add_counted_loop, steps.after(done))):
                    return
            if flag is False:
                self.body(steps.item(done))
            else:
                self._require_few(count - done)
                self._unless_stopped(lambda i=done: self.body(steps.item(i)), self._all_live)
            done += 1

    def _try_loop(self, add: Body) -> bool:
        """Make a Loop of what could be unrolled. If the body objects, change nothing."""
        run = self.frame.run
        before = run.snapshot()
        run.optional_loops += 1
        try:
            run.draft.journal.attempt(self._unless_stopped, add, self._all_live)
        except Exception:  # If it is a mistake, unrolling meets it again.
            before.restore(before.changes())
            return False
        finally:
            run.optional_loops -= 1
        run.has_optional_loop = True
        return True

    @property
    def _all_live(self) -> Names:
        return {*self.live, *self.stops}

    def _has_stopped(self) -> Any:
        return self.frame.is_set(self.stops) if self.stops else False

    def _unless_stopped(self, body: Body, live: Names) -> None:
        self.frame.unless(self.stops, body, live, self.if_stopped)

    def _unroll(self, pending: Iterator[Any], items: Any) -> None:
        guarded, done = 0, object()
        while (flag := self._has_stopped()) is not True:
            is_guarded = flag is not False
            if is_guarded and isinstance(items, Iterator) and items in self.frame.run.snapshot():
                raise refusal("the data decides how far this iterator is read")
            if (item := next(pending, done)) is done:
                return
            if is_guarded:
                self._require_few(guarded := guarded + 1)
                self._unless_stopped(lambda item=item: self.body(item), self._all_live)
            else:
                self.body(item)

    def _require_few(self, iterations: int) -> None:
        if iterations > MAX_UNROLLED:
            raise refusal(
                f"the data may end this loop, so each of its more than {MAX_UNROLLED:,} "
                "iterations would be an If; go over a range or a value, with a body that does "
                "the same in each iteration"
            )

    def _try_first(self, step: Body) -> tuple[Any, bool]:
        """Run a first iteration in Python. If a value comes of it, undo it, for a Loop to do."""
        before, journal = self.frame.run.snapshot(), self.frame.run.draft.journal
        mark = journal.mark()
        flag = step()
        if not isinstance(flag, Value) or not all(
            map(can_hold_values, changes := before.changes())
        ):
            return flag, False
        before.restore(changes)
        journal.undo(mark)
        return flag, True

    def _add_counted_loop(self, steps: Steps) -> None:
        steps.use_up()
        sources = (cell.cell_contents for cell in steps.cells)
        lists = [source for source in sources if isinstance(source, ListValue)]

        def step(iteration: Any) -> Any:
            slots = [source._slot for source in lists]
            self.body(steps.item(iteration))
            if slots != [source._slot for source in lists]:
                raise _Changed(_CHANGED)
            return negate(self._has_stopped()) if self.stops else None

        self._add_loop(steps.count, True if self.stops else None, step)

    def _add_loop(self, count: Any, starts: Any, step: Body) -> None:
        if starts is False:
            return
        variables = self.frame.variables
        variables.rest(self.head)
        plan = Plan(
            count,
            starts,
            step,
            changed=[variables.own[name] for name in self.changed if name in variables.own],
            flags=[variables.own[flag] for flag in self.stops],
            dead=variables.dead(self.live),
            line=users_line(),
        )
        loop(self.frame.run, plan)


def _size(nodes: list[Node]) -> int:
    return len(nodes) + sum(_size(body.nodes) for node in nodes for body in node.bodies)


def _as_range(counter: Iterator[Any]) -> Any:
    first, second = next(counter), next(counter)
    is_upwards = type(first) is type(second) is int and second > first
    step = second - first
    return range(first, 2**62, step) if is_upwards else itertools.count(first, step)
