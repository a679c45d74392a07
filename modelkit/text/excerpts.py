"""Messages that point at a place in a text."""

from __future__ import annotations

import unicodedata

from modelkit.errors import BuildTypeError, FieldPath, ParseError, Problem, printable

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
