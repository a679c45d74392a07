"""Where lines break and where comments go. The printer and the formatter share this one layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any

WIDTH = 100
STEP = "  "
OPSETS_COLUMN, PAIRS_COLUMN = 16, 30
"""About where the lists in a header start."""


@dataclass(frozen=True, slots=True)
class Comment:
    """A comment with its `#`, or with no text, a blank line. A trailing one follows code."""

    text: str
    is_trailing: bool = False
    start: int = field(default=0, compare=False)


BLANK = Comment("")


class Break(str):
    """A line feed and the next line's indent, as opposed to a line feed inside a string."""


Part = str | Iterator[str] | Comment
"""A piece of text. The values of a large tensor are spelt only as they are written out."""
Parts = list[Part]


def newline(indent: str = "") -> Break:
    return Break("\n" + indent)


def column_after(parts: Parts) -> int:
    """The length of the last line of some text. A large tensor's values fill any line."""
    texts = (p if isinstance(p, str) else " " * WIDTH for p in parts if type(p) is not Comment)
    return len("".join(texts).rpartition("\n")[2])


def listed(brackets: str, items: list[Parts], indent: str, column: int | None = None) -> Parts:
    """Items on one line if they can share it and fit after `column`, and else each on its own."""
    if items and items[0][0] == BLANK:  # It parts the first item from nothing.
        items = [items[0][1:], *items[1:]]
    is_broken = any(isinstance(part, Break | Comment) for item in items for part in item)
    if column is not None and not is_broken:
        is_broken = any(map(_has_lines, items)) or column + _width(items) > WIDTH
    if is_broken:
        return block(brackets, items, indent)
    parts: Parts = []
    for item in items:
        parts += [", ", *item]
    return [brackets[0], *parts[1:], brackets[1]]


def block(brackets: str, items: list[Parts], indent: str, separator: str = ",") -> Parts:
    """Each item on a line of its own. An item of nothing but comments takes no line."""
    if not items:
        return [brackets]
    parts: Parts = [brackets[0]]
    line, is_first = newline(indent + STEP), True
    for item in items:
        if type(item[0]) is not Comment or not all(type(part) is Comment for part in item):
            # onnx's parser refuses a trailing comma.
            parts += [line] if is_first or not separator else [separator, line]
            is_first = False
        parts += item
    return [*parts, newline(indent), brackets[1]]


def signature(
    head: Parts, inputs: list[Parts], arrow: Parts, outputs: list[Parts], indent: str
) -> Parts:
    """`head (inputs) => (outputs)`, with the inputs wrapped first if it is too long."""
    # A subgraph follows its attribute's name, which is allowed for roughly.
    column = column_after(head) + (len(indent) + 14 if indent else 0)
    after = min(_width(outputs), WIDTH // 2) + 6
    taken = listed("()", inputs, indent, column + after)
    column = len(indent) + 5 if _has_lines(taken) else column + _width(inputs) + 4
    return [*head, *taken, *arrow, *listed("()", outputs, indent, column + 2)]


def _has_lines(parts: Parts) -> bool:
    return any("\n" in part for part in parts if isinstance(part, str))


def _width(items: list[Parts]) -> int:
    return sum(column_after(item) + 2 for item in items if any(isinstance(p, str) for p in item))


def chunks(parts: Parts) -> Iterator[str]:
    """The text of some parts, in pieces."""
    group: Any
    parts = _place_comments(parts) if Comment in map(type, parts) else parts
    for is_text, group in groupby(parts, str.__instancecheck__):
        if is_text:
            yield "".join(group)
        else:
            yield from chain.from_iterable(group)


# Comments


@dataclass(slots=True)
class _Line:
    indent: str
    above: list[Comment]
    code: Parts
    inside: list[Comment] = field(default_factory=list)


def _place_comments(parts: Parts) -> Parts:
    """Whole lines, with each comment above or after the line that it fell in, in the same order."""
    lines = _lines(parts)
    placed: Parts = []
    is_at_start = True  # Of the text or of a list, where a blank line means nothing.
    for line, following in zip(lines, [*lines[1:], None], strict=True):
        beside = _take_trailing(line, following) if following else ""
        is_closer = not line.code or str(line.code[0]).startswith(tuple(")]}>"))
        indent = line.indent + STEP if line.code and is_closer else line.indent
        has_gap = False
        for comment in [*line.above, *line.inside]:
            if comment.text:
                placed += ["\n"] if has_gap and not is_at_start else []
                placed.append(f"{indent}{comment.text}\n")
                is_at_start = False
            has_gap = not comment.text
        if line.code:
            placed += ["\n"] if has_gap and not (is_at_start or is_closer) else []
            placed += [line.indent, *line.code, f"  {beside}\n" if beside else "\n"]
            is_at_start = str(line.code[-1]).endswith(tuple("([{<"))
    return placed


def _lines(parts: Parts) -> list[_Line]:
    """The lines of code, and a last one without any for the comments at the end."""
    lines: list[_Line] = []
    waiting: list[Comment] = []
    indent: str | None = ""  # Of the line that is about to start, if one is.
    for part in parts:
        if isinstance(part, Comment):
            waiting.append(part)
        elif isinstance(part, Break):
            waiting += [] if indent is None else [BLANK]
            indent = part[1:]
        elif indent is None:
            lines[-1].code.append(part)
            lines[-1].inside += waiting
            waiting = []
        else:
            lines.append(_Line(indent, waiting, [part]))
            waiting, indent = [], None
    return [*lines, _Line("", waiting, [])]


def _take_trailing(line: _Line, following: _Line) -> str:
    """The one comment that ends a line: that which follows it, or else the last one inside it."""
    first = next((comment for comment in following.above if comment.text), BLANK)
    if first.is_trailing:
        following.above.remove(first)
        return first.text
    return line.inside.pop().text if line.inside and line.inside[-1].is_trailing else ""
