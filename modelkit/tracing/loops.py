"""`while` and `for`: plain Python until the data has a say, and then a Loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import CellType
from typing import TYPE_CHECKING, Any, NamedTuple

from modelkit.builder.value import Value
from modelkit.errors import UnsupportedError
from modelkit.graph.journal import users_line
from modelkit.graph.nodes import Node
from modelkit.tracing.carrying import Plan, loop, situation_of
from modelkit.tracing.conditions import all_of, negate, truth
from modelkit.tracing.lists import ListValue, length
from modelkit.tracing.places import can_hold_values, find, refusal
from modelkit.tracing.steps import Steps, as_steps

if TYPE_CHECKING:
    from modelkit.tracing.frame import Frame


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
        run = self.frame.run
        if run.bodies and situation_of(run, self.body) in run.lessons:
            return None, True
        before, journal = run.snapshot(), run.draft.journal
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
            body=self.body,
        )
        loop(self.frame.run, plan)


def _size(nodes: list[Node]) -> int:
    return len(nodes) + sum(_size(body.nodes) for node in nodes for body in node.bodies)


def _as_range(counter: Iterator[Any]) -> Any:
    first, second = next(counter), next(counter)
    is_upwards = type(first) is type(second) is int and second > first
    step = second - first
    return range(first, 2**62, step) if is_upwards else itertools.count(first, step)
