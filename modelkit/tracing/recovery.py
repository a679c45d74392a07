"""A `try` whose handler the data can reach.

A model cannot catch a failure, so it asks first. The statement is run once, to compute the
condition of the first guard that it would catch. It is then run on each side of a branch on that
condition, where the outcome is known, and Python's own `try` does the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from modelkit.builder.calls.append import apply
from modelkit.builder.symbols import Symbol
from modelkit.graph.nodes import Slot
from modelkit.tracing.run import Restart, Run
from modelkit.tracing.variables import refusal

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
