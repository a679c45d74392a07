"""The errors that modelkit raises, and the wording that they share."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx.parser

FieldPath = tuple[str | int, ...]
"""A place in a proto, as field names and indices: `("graph", "node", 3)`."""

MIXED_TYPES = "mixed types"
"""The code of an error about operands whose element types differ."""
BAD_AXIS = "bad axis"

_E = TypeVar("_E", bound="ModelkitError")


class ModelkitError(Exception):
    """The base of every error that modelkit raises. Its message is made of the first three fields.

    Attributes:
        summary: What is wrong.
        hint: What to do about it, if that is given apart.
        details: Further lines, such as the operands of a call.
        code: A name for the kind of mistake, where code must tell it from others, or else `""`.

    Example:
        >>> try:
        ...     mk.tensor([300], mk.int8)
        ... except mk.ModelkitError as error:
        ...     print(error)
        300 does not fit in int8
    """

    def __init__(self, summary: Any = "", *, hint: str = "", details: str = "", code: str = ""):
        self.summary, self.hint, self.details, self.code = summary, hint, details, code
        super().__init__(self._message() if hint or details else summary)

    def advise(self, hint: str) -> None:
        """Give the error another hint."""
        self.hint = hint
        self.args = (self._message(),)

    def as_kind(self, kind: type[_E], *, before: str = "", details: str = "") -> _E:
        """The same mistake as another kind of error, with words before it and lines after it."""
        return kind(
            f"{before}{self.summary}",
            hint=self.hint,
            details=self.details + details,
            code=self.code,
        )

    def _message(self) -> str:
        return f"{self.summary}{self.hint and '; '}{self.hint}{self.details}"


class BuildError(ModelkitError):
    """A graph, or a part of one, cannot be made as asked.

    It is raised at the call that made the mistake. Where Python has an error for the same kind of
    mistake, it is that too: a `ValueError`, `TypeError`, `IndexError`, `KeyError` or
    `AttributeError`.
    """

    is_refusal = True
    """Whether the Python might have gone on, so that no `except` in traced code may hide it."""

    def __init__(self, *args: Any, **fields: str) -> None:
        super().__init__(*args, **fields)
        if (raised := RAISED.get()) is not None:
            raised.append(self)


RAISED: ContextVar[list[BuildError] | None] = ContextVar("raised", default=None)
"""The errors made while a function is traced."""


@contextmanager
def unheard() -> Iterator[None]:
    """For errors that modelkit makes only to try something, and that no tracer need collect."""
    token = RAISED.set(None)
    try:
        yield
    finally:
        RAISED.reset(token)


class BuildValueError(BuildError, ValueError):
    """An argument has the right kind but a wrong value."""

    is_refusal = False


class BuildTypeError(BuildError, TypeError):
    """An argument has the wrong kind."""


class BuildIndexError(BuildError, IndexError):
    """An index or an axis is out of range."""

    is_refusal = False


class BuildKeyError(BuildError, KeyError):
    """There is nothing of that name."""

    is_refusal = False

    def __str__(self) -> str:
        return str(self.args[0])  # A `KeyError` would put the message in quotes.


class BuildAttributeError(BuildError, AttributeError):
    """There is no such operator or member. `hasattr` relies on this being an `AttributeError`."""

    is_refusal = False


class UnsupportedError(BuildTypeError, BuildValueError):
    """NumPy or Python can do this, and a model cannot."""

    is_refusal = True


class ScalarError(BuildTypeError):
    """A scalar has no length and no items, in NumPy too."""

    is_refusal = False


class DataDependenceError(BuildTypeError):
    """Python asked for the data of a value, which exists only when the model runs."""


class StateError(UnsupportedError):
    """A traced function would not do the same in its next call."""


class StorageError(ModelkitError):
    """A model or its data cannot be read or written.

    The message names the file and the cause. For a missing file or folder, the error is a
    `FileNotFoundError` as well.
    """


@dataclass(frozen=True)
class Problem:
    """One fault in a model or its text.

    Attributes:
        reason: What is wrong.
        path: The part of the proto that holds the fault, such as `("graph", "node", 3)`.
        line: The line, from 1, or None if the model did not come from text.
        column: The column, likewise.
        file: The name of the text, likewise.
        excerpt: The lines that show the place, in the text or in Python.

    Example:
        >>> try:
        ...     mk.parse("g (float x) => (float y) {\\n  y = Relu(z)\\n}").check()
        ... except mk.CheckError as error:
        ...     print(error.problems[0].line, error.problems[0].column)
        2 12
    """

    reason: str
    path: FieldPath = ()
    line: int | None = None
    column: int | None = None
    file: str | None = None
    excerpt: str = ""

    @property
    def message(self) -> str:
        """The reason, after the file, line and column of text, and with the excerpt."""
        if self.line is None:
            return self.reason + self.excerpt
        return f"{self.file}:{self.line}:{self.column}: {self.with_excerpt()}"

    def with_excerpt(self) -> str:
        """The reason, with the excerpt below its first line."""
        first, newline, rest = self.reason.partition("\n")
        return f"{first}{self.excerpt}{newline}{rest}"


class CheckError(ModelkitError):
    """A model is not valid.

    Attributes:
        problems: Every fault that was found, each with a `message` and a `path` in the proto.

    Example:
        >>> try:
        ...     mk.parse("g (float x) => (float y) { y = Rleu(x) }").check()
        ... except mk.CheckError as error:
        ...     print(error.problems[0].path[:3])
        ('graph', 'node', 0)
    """

    def __init__(self, problems: str | Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = [Problem(problems)] if isinstance(problems, str) else list(problems)

    def __str__(self) -> str:
        return "\n".join(problem.message for problem in self.problems)


class DamageError(CheckError, BuildValueError):
    """A model is so damaged that it can be neither checked nor changed."""


class BuildCheckError(CheckError, BuildError):
    """The graph that was built is not valid as a whole."""


class RunError(ModelkitError):
    """A model cannot be run, or not on these inputs. The message names the feed or the node."""


class ParseError(ModelkitError, onnx.parser.ParseError):
    """Text is not valid ONNX text. This is the first error, and it carries the rest.

    Attributes:
        line: The line of the first error, from 1.
        column: Its column, from 1.
        problems: Every error, the first included, each with its `message`, `line` and `column`.

    Example:
        >>> try:
        ...     mk.parse("g (flaot x) => (y) {\\n  y = Relu(x]\\n}")
        ... except mk.ParseError as error:
        ...     print([(problem.line, problem.column) for problem in error.problems])
        [(1, 4), (2, 13)]
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.line, self.column, self.problems = problem.line, problem.column, [problem]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems[0],), vars(self)


class VerificationError(ModelkitError, AssertionError):
    """Two runs disagree. It is also an `AssertionError`, so a test fails and does not break.

    Attributes:
        report: The report of the comparison, which says where they part.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def summary_of(error: object) -> str:
    """What is wrong, without advice or operands."""
    return str(error.summary if isinstance(error, ModelkitError) else error)


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A suggestion to end a message with, or nothing when no option is close."""
    by_folded = {option.lower(): option for option in sorted(options)}
    close = difflib.get_close_matches(word.lower(), by_folded, n=1)
    return f"; did you mean {printable(by_folded[close[0]])}?" if close else ""


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def require_utf8(*texts: object) -> None:
    """Refuse a lone surrogate, as Python puts in a file name that is not UTF-8, in any string."""
    for text in texts:
        if isinstance(text, str) and not text.isascii() and re.search(r"[\ud800-\udfff]", text):
            raise BuildValueError(f"{text[:80]!r} is not UTF-8, as ONNX requires")


def printable(text: str) -> str:
    """Text from a model, with the characters that would act on a terminal spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
