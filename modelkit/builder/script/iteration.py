"""`while` and `for`: plain Python for as long as the data has no say, and then a Loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from modelkit.builder.script.builtins import negate
from modelkit.builder.script.lists import ListValue
from modelkit.builder.script.loops import Plan, loop
from modelkit.builder.script.places import can_be_set
from modelkit.builder.script.run import here, refusal
from modelkit.builder.script.steps import Steps, as_steps
from modelkit.builder.value import Value
from modelkit.graph.draft import Draft

if TYPE_CHECKING:
    from modelkit.builder.script.frame import Frame

Body = Callable[..., Any]
Names = Collection[str]

MAX_UNROLLED = 1000
"""The most iterations of a plain iterable that may follow one which the data may end."""

_WORTH_A_LOOP = 32
"""A shorter plain range stays unrolled if its body reads the number, which may pick a layer."""


class LoopStatement(NamedTuple):
    """One run of a `while` or a `for`, with what its source says of the variables."""

    frame: Frame
    body: Body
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
        while flag is True:
            flag = step()
        if flag is False:
            return
        if isinstance(self._has_stopped(), Value):  # Earlier iterations may have jumped.
            self._unless_stopped(lambda: self._add_loop(flag._draft, None, test(), step), self.live)
        else:
            self._add_loop(flag._draft, None, is_undone or flag, step)

    def run_for(self, iterable: Any, reads_item: bool) -> None:
        """A plain iterable is unrolled, unless it is a range that the data may end."""
        run = self.frame.run
        if run.construct and isinstance(iterable, Iterator) and iterable in run.snapshot():
            self.frame.forbid("next")
        elif type(iterable) is itertools.count and self.stops and iterable not in run.snapshot():
            iterable = _as_range(iterable)
        steps = as_steps(iterable)
        is_range = isinstance(iterable, range) and len(iterable) > 0
        if is_range and self.stops and (not reads_item or len(iterable) > _WORTH_A_LOOP):
            first = iterable[0]
            flag, is_undone = self._try_first(lambda: self.body(first) or self._has_stopped())
            steps = as_steps(iterable, flag._draft) if is_undone else None
            iterable = iterable[1:]
        if steps is None:
            self._unroll(iterable)
            return
        with self.frame.variables.holding(steps.cells):
            if steps.draft and not (type(steps.count) is int and steps.count <= 0):
                self._add_counted_loop(steps.draft, steps)
            else:
                self._unroll(steps)

    def _has_stopped(self) -> Any:
        return self.frame.is_set(self.stops)

    def _unless_stopped(self, body: Body, live: Names) -> None:
        self.frame.unless(self.stops, body, live, self.if_stopped)

    def _unroll(self, items: Any) -> None:
        guarded, pending, done = 0, iter(items), object()
        while (flag := self._has_stopped()) is not True:
            is_guarded = flag is not False
            if is_guarded and isinstance(items, Iterator) and items in self.frame.run.snapshot():
                raise refusal("the data decides how far this iterator is read", here())
            if (item := next(pending, done)) is done:
                return
            guarded += is_guarded
            if guarded > MAX_UNROLLED:
                raise refusal(
                    f"the data may end this loop, so each of its more than {MAX_UNROLLED:,} "
                    "iterations would be an If; go over a range or a value",
                    here(),
                )
            self._unless_stopped(lambda: self.body(item), {*self.live, *self.stops})

    def _try_first(self, step: Body) -> tuple[Any, bool]:
        """Run a first iteration in Python. If a value comes of it, undo it, for a Loop to do."""
        before = self.frame.run.snapshot()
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

    def _add_counted_loop(self, draft: Draft, steps: Steps) -> None:
        steps.use_up()
        sources = (cell.cell_contents for cell in steps.cells)
        lists = [source for source in sources if isinstance(source, ListValue)]

        def step(iteration: Any) -> Any:
            slots = [source._slot for source in lists]
            self.body(steps.item(iteration))
            if slots != [source._slot for source in lists]:
                raise refusal("a list cannot be changed by the loop that goes over it", here())
            return negate(self._has_stopped()) if self.stops else None

        self._add_loop(draft, steps.count, True if self.stops else None, step)

    def _add_loop(self, draft: Draft, count: Any, starts: Any, step: Body) -> None:
        if starts is False:
            return
        variables = self.frame.variables
        plan = Plan(
            count,
            starts,
            step,
            runs_once=not isinstance(count, Value) and not isinstance(starts, Value),
            changed=[variables.own[name] for name in self.changed if name in variables.own],
            flags=[variables.own[flag] for flag in self.stops],
            dead=variables.dead(self.live),
            line=here(),
        )
        loop(self.frame.run, draft, plan)


def _as_range(counter: Iterator[Any]) -> Any:
    first, second = next(counter), next(counter)
    is_upwards = type(first) is type(second) is int and second > first
    step = second - first
    return range(first, 2**62, step) if is_upwards else itertools.count(first, step)
