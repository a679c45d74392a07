"""Which steps a plan needs, when each value dies, and whose memory may be used again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from modelkit.engine.steps import Step


def needed_steps(steps: list[Step], outputs: Iterable[str]) -> tuple[list[Step], set[str]]:
    """The steps that lead to `outputs`, and the names of all the values on the way."""
    needed = set(outputs)
    kept = []
    for step in reversed(steps):
        needed.discard("")
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    return kept[::-1], needed - {""}


def last_uses(steps: list[Step], outputs: Sequence[str]) -> list[tuple[str, ...]]:
    """For each step, the values that it is the last to read."""
    later = {"", *outputs}
    dying = []
    for step in reversed(steps):
        dying.append(tuple([name for name in step.inputs if name not in later]))
        later.update(step.inputs)
    return dying[::-1]


def unshared_values(steps: list[Step]) -> set[str]:
    """The values that no other shares memory with: made fresh, and read only by fresh steps."""
    made = {name for step in steps if step.fresh for name in step.outputs}
    return made.difference(name for step in steps if not step.fresh for name in step.inputs)
