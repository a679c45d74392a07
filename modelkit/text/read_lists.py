"""Reading lists of items, and going on to the next item after an error."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from modelkit.errors import FieldPath, ParseError
from modelkit.text import syntax
from modelkit.text.scanner import CLOSERS, END, SPACE, Document, Scanner
from modelkit.text.syntax import IDENTIFIER, LOOSE_ESCAPE, STRING, pattern

# Where to read on after a syntax error, so that the next one reported is a new one.
# The parser gives up the item that it was reading, and goes on at the next thing in the same list
# that plainly starts an item. Where the list itself is not closed, it gives up the item around
# that. A start is looked for at every item, so what it may repeat is bounded.

_NAME = rf'(?:{IDENTIFIER}|b?"(?:[^"\\\n]|\\.)*+")'
_ANNOTATIONS = r"(?:#[^\n]*+\s*+){0,50}+"
_SIGNATURE = r"\s*+\((?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+\)\s*+=>"
_NODE = (
    rf"(?:\[[^\]\n]{{0,999}}+\]\s*+)?(?:{_NAME}[ ,]*+){{0,50}}+=\s*+{_NAME}(?:[.:]{_NAME})*+"
    rf"(?!{_SIGNATURE})\s*+[(<]"
)
_HEADER = rf"""<\s*+(?:{"|".join(syntax.FUNCTION_KEYS)})\s*+:\s*+["\[]"""
_DEFINITION = rf"{_HEADER}|training_info\s*+\{{|{_NAME}\s*+(?:<[^<>]*+>)?{_SIGNATURE}"

# How each kind of item starts.
NODE = _ANNOTATIONS + _NODE
ATTRIBUTE = rf"{_ANNOTATIONS}(?!{_NODE}){_NAME}\s*+(?::\s*+\w++\s*+)?=(?!>)"
ENTRY = rf"{_ANNOTATIONS}(?!{_NODE}){IDENTIFIER}(?:[\[(]| ++{_NAME})"
SETTING = rf"{IDENTIFIER}\s*+:"
DEFINITION = rf"{_ANNOTATIONS}(?:{_DEFINITION})"

_BODY = rf"\{{{SPACE}{NODE}"
_LANDMARK = rf"""#[^\n]*+|[=-]>|{LOOSE_ESCAPE}|["()<>\[\]{{}}]|\n[ \t]*+"""
_OPENERS = {closer: opener for opener, closer in CLOSERS.items()}


class Outline:
    """The brackets and quotes of a text that may have any of them missing or to spare."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._text = document.text
        self._closers: dict[int, int] = {}
        self.stray_quotes: list[int] = []
        self._definitions: list[int] = []
        landmarks = self._landmarks()
        self._counts = Counter(mark for _, mark in landmarks)
        self._pair(landmarks)

    def next_definition(self, offset: int) -> int:
        """Where the next graph or function starts a line, or else the end."""
        return self._next(self._definitions, offset + 1)

    def next_stray_quote(self, offset: int) -> int:
        """Where the next string is left open, or else the end. Tokens after it mean nothing."""
        return self._next(self.stray_quotes, offset)

    def _next(self, offsets: list[int], least: int) -> int:
        index = bisect_left(offsets, least)
        return offsets[index] if index < len(offsets) else len(self._text)

    def is_closed(self, opening: int) -> bool:
        return opening in self._closers

    def next_item(self, head: str, start: int, reached: int, opening: int | None) -> int | None:
        """Where to go on, after the item at `start` failed at `reached`; None if there is nowhere.

        `opening` is the bracket of the list, or None outside all brackets. The result may be the
        bracket that closes it.
        """
        text, is_closed = self._text, opening in self._closers
        stop = len(text)
        if opening is not None:
            stop = self._closers[opening] if is_closed else self.next_definition(opening)
        # The item may have failed because a spare bracket closed the list too soon.
        is_cut_short = is_closed and reached == stop and self._is_spare(text[stop])
        if start > stop or is_cut_short:
            return None
        scanner = Scanner(self._document, start)
        last, end, is_balanced = "", start, True
        while scanner.kind != END and (here := scanner.start) < stop:
            starts_line = "\n" in text[end:here]
            if here >= reached and here > start:
                is_apart = starts_line or last in ((")", ">", ";") if head is NODE else (",",))
                if is_apart and pattern(head).match(text, here):
                    return here
                if head is DEFINITION and pattern(_BODY).match(text, here):
                    return here
                # A node whose own start is wrong still lines up with the others.
                is_next = head is NODE and starts_line and is_balanced and last not in ",="
                is_start = scanner.at_name() or scanner.token == "["
                if is_next and is_start and self._indent(here) == self._indent(start):
                    return here
            last, end = scanner.token, scanner.end
            if (quote := self.next_stray_quote(here)) < end:
                end, is_balanced = quote + 1, False
            elif here in self._closers:
                last, end = text[self._closers[here]], self._closers[here] + 1
            elif escape := pattern(LOOSE_ESCAPE).match(text, here):
                end = escape.end()
            elif last in CLOSERS:
                is_balanced = False
            scanner.jump(end)
        return stop if is_closed else None

    def _is_spare(self, closer: str) -> bool:
        return self._counts[closer] > self._counts[_OPENERS[closer]]

    def _indent(self, offset: int) -> str:
        return self._text[self._text.rfind("\n", 0, offset) + 1 : offset]

    def _landmarks(self) -> list[tuple[int, str]]:
        """Brackets and line starts, outside strings and comments."""
        text, offset, found = self._text, 0, []
        while match := pattern(_LANDMARK).search(text, offset):
            offset = match.end()
            if match[0] == '"':
                string = pattern(STRING).match(text, match.start())
                # A string of several lines that does not end as strings do lacks a quote.
                if string and (
                    "\n" not in string[0] or pattern(r"\s*+[,>\])}]").match(text, string.end())
                ):
                    offset = string.end()
                else:
                    self.stray_quotes.append(match.start())
            elif match[0][0] not in "#=-\\":
                found.append((match.start(), match[0]))
        return found

    def _pair(self, landmarks: list[tuple[int, str]]) -> None:
        left = self._counts.copy()  # Brackets that have no partner yet.
        opened: list[tuple[int, str, int]] = []
        indent = margin = len(self._indent(Scanner(self._document).start))

        def abandon() -> None:
            left[opened.pop()[1]] -= 1

        for offset, mark in landmarks:
            if mark in CLOSERS:
                opened.append((offset, mark, indent))
            elif mark in _OPENERS:
                opener = _OPENERS[mark]
                nearby = [bracket for _, bracket, _ in opened[-4:]]
                # A closer of the wrong kind is one too many, or else shows that others are missing.
                if opener in nearby and (nearby[-1] == opener or left[mark] <= left[opener]):
                    while opened[-1][1] != opener:
                        abandon()
                    self._closers[opened[-1][0]] = offset
                    abandon()
                left[mark] -= 1
            else:
                indent, start = len(mark) - 1, offset + len(mark)
                if pattern(_DEFINITION if indent <= margin else _HEADER).match(self._text, start):
                    self._definitions.append(start)
                    while opened:
                        abandon()
                elif opened and opened[-1][1] != "{" and pattern(_NODE).match(self._text, start):
                    while opened and opened[-1][1] != "{" and opened[-1][2] >= indent:
                        abandon()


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
        can_go_on = self._outline.is_closed(opening) or (level[0] == 1 and head is NODE)
        if not can_go_on or self._overran(reached) is not None:
            raise error
        self._go_on(error, self._outline.next_item(head, start, reached, opening), level)

    def recover_definition(self, error: ParseError, start: int) -> None:
        """Move on to the next graph, function or body, or else raise the error."""
        reached = self._reached(start)
        if (offset := self._overran(reached)) is not None:
            error = self.never_closed(max(opening for opening in self.opened if opening < offset))
        else:
            offset = self._outline.next_item(DEFINITION, start, reached, None)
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
    def _outline(self) -> Outline:
        return Outline(self.document)
