"""Tokens and comments, and errors that point at a place in the text."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from modelkit.errors import BuildTypeError, FieldPath, ParseError, Problem, did_you_mean, printable
from modelkit.text import syntax
from modelkit.text.layout import BLANK, Comment
from modelkit.text.syntax import pattern

# Messages that point at a place in a text.

_WIDTH = 100


class Document:
    """A text and the name of its file, in which it may lie below some lines and beside a margin."""

    def __init__(self, text: str, filename: str = "", above: int = 0, margin: int = 0) -> None:
        if not isinstance(text, str):
            raise BuildTypeError(f"expected ONNX text as a str, not {type(text).__name__}")
        self.text = text.removeprefix("\ufeff")
        self.filename = filename
        self._margin = margin
        self._offset, self._line = 0, above + 1

    @classmethod
    def of_file(cls, text: str, filename: str = "") -> Document:
        """In a file saved with CRLF or CR throughout, even a break in a string was a line feed."""
        text = cls(text).text
        return cls(text.replace(line_ending(text), "\n"), filename)

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of an offset, both from 1."""
        return self.line(offset), self._margin + offset - self.text.rfind("\n", 0, offset)

    def line(self, offset: int) -> int:
        # Counting from the last place asked for keeps a long list of problems linear.
        if offset >= self._offset:
            self._line += self.text.count("\n", self._offset, offset)
        else:
            self._line -= self.text.count("\n", offset, self._offset)
        self._offset = offset
        return self._line

    def problem(self, offset: int, reason: str, path: FieldPath = ()) -> Problem:
        """A problem at an offset. Its excerpt is the line, with a caret under that column."""
        line, column = self.position(offset)
        start = offset - column + self._margin + 1
        first = start if offset - start < _WIDTH - 20 else offset - _WIDTH // 2
        rest, ended, _ = self.text[offset : first + _WIDTH + 1].partition("\n")
        is_cut = not ended and first + _WIDTH + 1 < len(self.text)
        before = ("..." if first > start else "") + _visible(self.text[first:offset])
        after = _visible(rest.rstrip("\r")) + ("..." if is_cut else "")
        excerpt = f"\n  {before}{after}\n  {' ' * sum(map(_cells, before))}^"
        return Problem(reason, path, line, column, printable(self.filename) or "<text>", excerpt)

    def error(self, offset: int, message: str) -> ParseError:
        return ParseError(self.problem(offset, message))


def line_ending(text: str) -> str:
    """CRLF or CR if every line ends so, and otherwise a line feed."""
    if "\r" in text and text.count("\r\n") == text.count("\n"):
        return "\r\n" if "\n" in text else "\r"
    return "\n"


def usual_line_ending(text: str) -> str:
    """The ending that most lines have."""
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else line_ending(text)


def brief(text: str) -> str:
    """A piece of the text that is safe and short enough to quote in a message."""
    return printable(text[:40]) + ("..." if len(text) > 40 else "")


def _visible(text: str) -> str:
    return printable(text.replace("\t", " "))


def _cells(char: str) -> int:
    """The columns that a character takes in a terminal."""
    if unicodedata.combining(char):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


# Tokens, read one at a time, and errors that say what was expected instead.

SPACE = rf"[ \t-\r]*+(?:#(?!{syntax.ANNOTATION_MARK})[^\n]*+[ \t-\r]*+)*+"
"""White space and comments."""

# A token's kind is the number of its group.
MARK, BYTES, NAN, NAME, NUMBER, STRING, ANNOTATION, END, STRAY = range(1, 10)
_TOKEN = (
    rf"{SPACE}(?:([,()<>\[\]{{}}:@?]|=>?|\.(?![0-9.]))|(b{syntax.STRING})"
    rf"|({syntax.NAN_WITH_BITS})|({syntax.IDENTIFIER})"
    rf"|({syntax.NUMBER}|[+-](?i:infinity|inf|nan)\b)|({syntax.STRING})|(#[^\n]*+)|(\Z)"
    r"|(\.\.\.|/[/*]|->|[\s\S]))"
)

CLOSERS = {"(": ")", "<": ">", "[": "]", "{": "}"}
_HINTS = {
    "//": "comments start with #",
    "/*": "comments start with #",
    "...": "values were left out when this was printed; to_text() gives the whole text",
    "->": "the arrow is =>",
    "'": 'strings take double quotes (")',
    ";": "nodes need no separator, and lists take commas",
    **dict.fromkeys("\u2018\u2019\u201c\u201d\u201e", 'replace this curly quote with a plain "'),
    **dict.fromkeys("\u00a0\u202f", "replace this no-break space with a plain one"),
    **dict.fromkeys("\u2013\u2014\u2212", "replace it with a plain -"),
}


class Scanner:
    """A cursor over a text. `token` is the next thing to read, and lies from `start` to `end`."""

    def __init__(self, document: Document, start: int = 0, stop: int | None = None) -> None:
        self.document = document
        self.text = document.text
        self.stop = len(self.text) if stop is None else stop
        self.depth = 0
        self.opened: list[int] = []
        self._match = pattern(_TOKEN).match
        self._long_string = (0, 0)
        self.token, self.kind, self.start, self.end = "", END, start, start
        self.advance()

    def advance(self) -> str:
        """Move past the token, and return it."""
        passed = self.token
        match = self._match(self.text, self.end, self.stop)
        self.kind = kind = match.lastindex  # type: ignore[union-attr,assignment]
        self.token = match[kind]  # type: ignore[index]
        self.start, self.end = match.span(kind)  # type: ignore[union-attr,arg-type]
        return passed

    def jump(self, offset: int) -> None:
        self.end = offset
        self.advance()

    def peek(self) -> str:
        """The token after this one."""
        match = self._match(self.text, self.end, self.stop)
        return match[match.lastindex or 0] if match else ""

    def accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, token: str, purpose: str = "") -> None:
        if self.token != token:
            raise self.expected(f"'{token}' {purpose}".rstrip())
        self.advance()

    def open(self, bracket: str, purpose: str = "") -> None:
        start = self.start
        self.expect(bracket, purpose)
        self.opened.append(start)

    def close(self, instead: str = "") -> None:
        """Move past the bracket that closes the innermost open one."""
        closer = CLOSERS[self.text[self.opened[-1]]]
        if self.token != closer:
            raise self.expected(f"{instead} or '{closer}'" if instead else f"'{closer}'")
        self.opened.pop()
        self.advance()

    def items(self, bracket: str, purpose: str = "") -> Iterator[int]:
        """Stop at each item of a list in brackets, for the caller to read it."""
        self.open(bracket, purpose)
        closer, index = CLOSERS[bracket], 0
        while self.token != closer:
            yield index
            if self.token != ",":
                break
            self.advance()
            index += 1
        self.close("','")

    def descend(self, levels: int, limit: int = syntax.MAX_DEPTH) -> None:
        self.depth += levels
        if self.depth > limit:
            raise self.error(syntax.TOO_DEEP)

    def finish(self, what: str) -> None:
        if self.kind != END:
            raise self.expected(f"nothing after the {what}")

    # Words, strings and numbers

    def at_name(self) -> bool:
        return self.kind in (NAME, STRING, BYTES)

    def at_number(self) -> bool:
        if self.kind == NAME:
            return self.token in ("true", "false") or syntax.is_special_float(self.token)
        return self.kind in (NUMBER, NAN)

    def name(self, what: str = "a name") -> str:
        return self.advance() if self.kind == NAME else self.string(what)

    def word(self, options: Collection[str], what: str) -> str:
        if self.kind != NAME:
            raise self.expected(what)
        if self.token not in options:
            shown = brief(self.token)
            hint = did_you_mean(shown, options) or f"; the choices are {', '.join(options)}"
            raise self.error(f"expected {what}, found '{shown}'{hint}")
        return self.advance()

    def string(self, what: str = "a string", *, escapes: bool = False) -> str:
        start = self.start
        try:
            return self.data(what, escapes=escapes).decode()
        except UnicodeDecodeError:
            raise self.error("this must be UTF-8; only values hold other bytes", start) from None

    def data(self, what: str = "a string", *, escapes: bool = False) -> bytes:
        """A string or a bytes literal. With `escapes`, even a string has real escapes."""
        if self.kind not in (STRING, BYTES):
            raise self.expected(what)
        if "\n" in self.token:
            self._long_string = (self.start, self.end)
        try:
            is_plain = self.kind == STRING and not escapes
            value = syntax.unquote(self.token).encode() if is_plain else self._unescaped()
        except UnicodeEncodeError:
            raise self.error(r'this string is not Unicode; write bytes as b"\xff"') from None
        self.advance()
        return value

    def _unescaped(self) -> bytes:
        first, last = self.start + self.token.index('"') + 1, self.end - 1
        good = pattern(syntax.WELL_ESCAPED).match(self.text, first, last)
        if good and good.end() < last:
            message = r"unknown escape; the escapes are \n, \r, \t, \\, \" and \xHH"
            raise self.error(message, good.end())
        return syntax.unescape(self.text[first:last])

    def integer(self, what: str = "an integer", low: int = -(2**63), high: int = 2**63 - 1) -> int:
        value = integer_of(self.token) if self.kind == NUMBER else None
        if value is None:
            raise self.expected(what)
        if not low <= value <= high:
            raise self.error(f"{brief(self.token)} is out of range ({low} to {high})")
        self.advance()
        return value

    # Errors

    def error(self, message: str, offset: int | None = None) -> ParseError:
        return self.document.error(self.start if offset is None else offset, message)

    def expected(self, what: str) -> ParseError:
        """The error for a token that does not belong here, at the likeliest cause."""
        opening, closing = self._long_string
        if closing == self.start > 0 and self.kind not in (MARK, END):
            # The quote that seemed to close a string of several lines opens another.
            return self.error("this string is not closed on its line", opening)
        if self.token == '"':
            return self.error("this string is never closed")
        if self.kind == END and self.opened:
            return self.never_closed(self.opened[-1])
        if self.kind == END:
            return self.error(f"expected {what}, found nothing more", self._last_offset())
        return self.error(f"expected {what}, found {self._found()}")

    def never_closed(self, opening: int) -> ParseError:
        bracket = self.text[opening]
        return self.error(
            f"this '{bracket}' is never closed; expected '{CLOSERS[bracket]}'", opening
        )

    def _last_offset(self) -> int:
        ends = (end for end in range(self.stop, 0, -1) if self.text[end - 1] not in " \t\r\n")
        return next(ends, 0)

    def _found(self) -> str:
        token = self.token
        if self.kind == ANNOTATION:
            return "an annotation; it goes on the line before the thing that it describes"
        found = brief(token) if self.kind in (STRING, BYTES) else f"'{brief(token)}'"
        if self.kind == STRAY and not token.isascii():
            found += f" (U+{ord(token):04X} {unicodedata.name(token, '')}".rstrip() + ")"
        if token in _HINTS:
            return f"{found}; {_HINTS[token]}"
        if token in CLOSERS.values() and self.opened:
            bracket = self.text[self.opened[-1]]
            if token != CLOSERS[bracket]:
                line, column = self.document.position(self.opened[-1])
                return f"{found}; the '{bracket}' at line {line}, column {column} is still open"
        is_in_word = token[0] in ".-:" and self.text[self.start - 1 : self.start].isalnum()
        if is_in_word or token == "/" or (self.kind == STRAY and token.isalpha()):
            return f"{found}; a name with such characters goes in double quotes"
        return found


def integer_of(word: str) -> int | None:
    """The value of an integer literal, or None for any other number."""
    digits = word.lstrip("+-")
    if not digits.isdigit():
        return {"true": 1, "false": 0}.get(word)
    if len(digits) < 30:
        return int(word)
    # Python is slow with very long integers, and 30 digits are out of every range.
    return int(digits.lstrip("0")[:30] or "0") * (-1 if word[0] == "-" else 1)


# A text as tokens and comments, for the work that must see what the parser skips.

_NUMBERS = r"(?a)\{\s*+([-+.\w][-+.0-9A-Za-z \t-\r,()]*+)\}"


class Token(NamedTuple):
    text: str
    start: int
    line_feeds: int = 0
    """How many lie between it and the token before."""

    @property
    def is_annotation(self) -> bool:
        return self.text.startswith("#")


def tokens(
    document: Document, phrases: Mapping[int, tuple[str, int]] | None = None
) -> Iterator[Token | Comment]:
    """Everything in order, up to an empty token at the end. Blank lines show only by comments.

    Numbers in braces with no comment among them are one token, since there may be millions. So is
    each of `phrases`, which gives a text and an end for some starts.
    """
    text, end, match_token = document.text, 0, pattern(_TOKEN).match
    while match := match_token(text, end):
        kind = match.lastindex or 0
        token, start = match[kind], match.start(kind)
        if "#" in (gap := text[end:start]):
            yield from _comments(gap, end)
        end = match.end()
        if phrases and start in phrases:
            token, end = phrases[start]
        elif token == "{" and (numbers := pattern(_NUMBERS).match(text, start)):
            packed = numbers[1].encode().translate(None, b" \t\n\v\f\r").rstrip(b",")
            token, end = "{" + packed.replace(b",", b", ").decode() + "}", numbers.end()
        elif kind == ANNOTATION:
            token = token.rstrip()
        yield Token(token, start, gap.count("\n"))
        if kind == END:
            return


def _comments(gap: str, offset: int) -> Iterator[Comment]:
    lines = gap.split("\n")
    for index, line in enumerate(lines):
        if (mark := line.find("#")) >= 0:
            yield Comment(line[mark:].rstrip(), index == 0 and offset > 0, offset + mark)
        elif 0 < index < len(lines) - 1:
            yield BLANK
        offset += len(line) + 1
