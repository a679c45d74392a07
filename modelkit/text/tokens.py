"""A text as tokens and comments, for the work that must see what the parser skips."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from modelkit.text.excerpts import Document
from modelkit.text.layout import BLANK, Comment
from modelkit.text.scanner import ANNOTATION, END, Scanner
from modelkit.text.spelling import pattern

_NUMBERS = r"\{\s*+([-+.\w][-+.\w\s,()]*+)\}"


class Token(NamedTuple):
    text: str
    start: int
    line_feeds: int = 0
    """How many lie between it and the token before."""

    @property
    def is_annotation(self) -> bool:
        return self.text.startswith("#")


def tokens(document: Document) -> Iterator[Token | Comment]:
    """Everything in order, up to an empty token at the end. Blank lines show only by comments.

    Numbers in braces with no comment among them are one token, since there may be millions.
    """
    scanner, text, end = Scanner(document), document.text, 0
    while True:
        token, start, gap = scanner.token, scanner.start, text[end : scanner.start]
        if "#" in gap:
            yield from _comments(gap, end)
        end = scanner.end
        if token == "{" and (numbers := pattern(_NUMBERS).match(text, start)):
            token, end = "{" + ", ".join(numbers[1].replace(",", " ").split()) + "}", numbers.end()
        elif scanner.kind == ANNOTATION:
            token = token.rstrip()
        yield Token(token, start, gap.count("\n"))
        if scanner.kind == END:
            return
        scanner.jump(end)


def _comments(gap: str, offset: int) -> Iterator[Comment]:
    lines = gap.split("\n")
    for index, line in enumerate(lines):
        if (mark := line.find("#")) >= 0:
            yield Comment(line[mark:].rstrip(), index == 0 and offset > 0, offset + mark)
        elif 0 < index < len(lines) - 1:
            yield BLANK
        offset += len(line) + 1
