"""Reading lists of items, and going on to the next item after an error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from modelkit.errors import FieldPath, ParseError
from modelkit.text import recovery
from modelkit.text.excerpts import Document
from modelkit.text.scanner import CLOSERS, Scanner

Spans = dict[FieldPath, tuple[int, int]]
"""Where each item starts, and where the token after it does. A body has the path of its nodes."""

_Level = tuple[int, int]


class ListReader(Scanner):
    """`errors` are those that reading has gone past. `spans` are recorded if there is a dict."""

    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.errors: list[ParseError] = []
        self.spans: Spans | None = None

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Around the reading of a whole text: raise its first error, with the rest."""
        try:
            yield
        except ParseError as error:
            self.errors.append(error)
        if self.errors:
            first, *rest = self._distinct_errors()
            for other in rest:
                first.problems += other.problems
                first.add_note(str(other))
            raise first from None

    def _distinct_errors(self) -> Iterable[ParseError]:
        """The first at each place. On a line with an odd quote, only the first is sure."""
        quotes = self._outline.stray_quotes if len(self.errors) > 1 else []
        odd_lines = {self.document.position(quote)[0] for quote in quotes}
        found: dict[tuple[int | None, int | None], ParseError] = {}
        for error in self.errors:
            found.setdefault((error.line, 0 if error.line in odd_lines else error.column), error)
        return found.values()

    def each(
        self, bracket: str, head: str, read: Callable[[], FieldPath], purpose: str = ""
    ) -> None:
        """Read a list with commas. `head`, from `recovery`, is how its items start."""
        self.open(bracket, purpose)
        closer, level = CLOSERS[bracket], self.level()
        while self.token != closer:
            start = self.start
            try:
                self.span(read(), start)
                if self.token != closer and not self.accept(","):
                    raise self.expected(f"',' or '{closer}'")
            except ParseError as error:
                self.recover(error, head, start, level)
        self.close()

    def span(self, path: FieldPath, start: int) -> None:
        """Record the item that was just read."""
        if self.spans is not None:
            self.spans[path] = (start, self.start)

    def level(self) -> _Level:
        return len(self.opened), self.depth

    def is_faultless(self, offset: int, read: Callable[..., None], *arguments: Any) -> bool:
        """Try a shortcut at an offset. If it fails, nothing is reported and the cursor is back."""
        start, level, count = self.start, self.level(), len(self.errors)
        self.jump(offset)
        try:
            read(*arguments)
        except ParseError as error:
            self.errors.append(error)
        if len(self.errors) == count:
            return True
        del self.errors[count:]
        self._resume(start, level)
        return False

    def recover(self, error: ParseError, head: str, start: int, level: _Level) -> None:
        """Move on from the item at `start` to the next of its list, or else raise the error."""
        opening, reached = self.opened[level[0] - 1], self._reached(start)
        can_go_on = self._outline.is_closed(opening) or (level[0] == 1 and head is recovery.NODE)
        if not can_go_on or self._overran(reached) is not None:
            raise error
        self._go_on(error, self._outline.next_item(head, start, reached, opening), level)

    def recover_definition(self, error: ParseError, start: int) -> None:
        """Move on to the next graph, function or body, or else raise the error."""
        reached = self._reached(start)
        if (offset := self._overran(reached)) is not None:
            error = self.never_closed(max(opening for opening in self.opened if opening < offset))
        else:
            offset = self._outline.next_item(recovery.DEFINITION, start, reached, None)
        self._go_on(error, offset, (0, 0))

    def _reached(self, start: int) -> int:
        return min(self.start, self._outline.next_stray_quote(start))

    def _overran(self, reached: int) -> int | None:
        """Where a definition starts that was taken for a part of the unclosed one before it."""
        offset = self._outline.next_definition(self.opened[0]) if self.opened else len(self.text)
        return offset if offset <= reached and offset < len(self.text) else None

    def _go_on(self, error: ParseError, offset: int | None, level: _Level) -> None:
        if offset is None:
            raise error
        self.errors.append(error)
        self._resume(offset, level)

    def _resume(self, offset: int, level: _Level) -> None:
        del self.opened[level[0] :]
        self.depth = level[1]
        self.jump(offset)

    @cached_property
    def _outline(self) -> recovery.Outline:
        return recovery.Outline(self.document)
