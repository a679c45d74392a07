"""Regular expressions with RE2's meaning, and like RE2's, matched without backtracking.

A pattern becomes an automaton that is in many states at once. The step from one set of states to
the next is remembered, so most characters cost one look-up.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from modelkit.engine.kernels.regex_syntax import (
    Anchor,
    Character,
    Choice,
    Series,
    Test,
    Tree,
    parse,
)

MAX_STATES = 100_000

_ACCEPT = 0
_States = frozenset[int]


class Regex:
    def __init__(self, pattern: str) -> None:
        self._conditions: list[Test | str | None] = [None]
        """What each state asks: a test of one character, a kind of anchor, or nothing."""
        self._exits: list[list[int]] = [[]]
        self._start = frozenset({self._build(parse(pattern), _ACCEPT)})
        self._step = lru_cache(2**14)(self._work_out_step)

    def matches(self, text: str) -> bool:
        return self._longest(text, 0) == len(text)

    def spans(self, text: str, shortest: int = 1) -> Iterator[tuple[int, int]]:
        """The leftmost, longest matches that have some least length and do not overlap."""
        start = 0
        while start < len(text):
            end = self._longest(text, start)
            if end - start >= shortest:
                yield start, end
                start = end
            else:
                start += 1

    def _longest(self, text: str, start: int) -> int:
        """The end of the longest match from `start`, or -1."""
        states, end, step = self._start, -1, self._step
        before = _kind(text[start - 1] if start else "")
        for position in range(start, len(text) + 1):
            accepts, states, before = step(states, before, text[position : position + 1])
            if accepts:
                end = position
            if not states:
                break
        return end

    def _work_out_step(self, states: _States, before: str, after: str) -> tuple[bool, _States, str]:
        """Whether a match ends between two characters, and the states that the second leads to."""
        kind = _kind(after)
        holds = {"A": not before, "z": not after, "^": before in "\n", "$": after in "\n"}
        holds["B"] = (before == "w") == (kind == "w")
        holds["b"] = not holds["B"]
        seen, waiting, following = set(states), list(states), set()
        while waiting:
            state = waiting.pop()
            condition = self._conditions[state]
            if callable(condition):
                if after and condition(after):
                    following.update(self._exits[state])
            elif condition is None or holds[condition]:
                waiting += set(self._exits[state]) - seen
                seen.update(self._exits[state])
        return _ACCEPT in seen, frozenset(following), kind

    def _build(self, tree: Tree, then: int) -> int:
        """The state from which a match of `tree` leads to `then`."""
        if isinstance(tree, Character | Anchor):
            return self._add(tree[0], [then])
        if isinstance(tree, Choice):
            return self._add(None, [self._build(part, then) for part in tree.parts])
        if isinstance(tree, Series):
            for part in reversed(tree.parts):
                then = self._build(part, then)
            return then
        entry, needed = then, tree.least
        if tree.most is None:
            loop = self._add(None, [then])
            body = self._build(tree.part, loop)
            self._exits[loop].append(body)
            entry, needed = (body, needed - 1) if needed else (loop, 0)
        else:
            for _ in range(tree.most - needed):
                entry = self._add(None, [self._build(tree.part, entry), then])
        for _ in range(needed):
            entry = self._build(tree.part, entry)
        return entry

    def _add(self, condition: Test | str | None, exits: list[int]) -> int:
        if len(self._exits) == MAX_STATES:
            raise ValueError(f"the pattern is too large: it takes over {MAX_STATES:,} states")
        self._conditions.append(condition)
        self._exits.append(exits)
        return len(self._exits) - 1


def _kind(character: str) -> str:
    """All that anchors ask of a character: none, a newline, part of a word, or another."""
    if character in "\n":
        return character
    return "w" if character == "_" or (character.isascii() and character.isalnum()) else " "
