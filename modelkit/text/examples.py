"""Examples in comments: `#>` gives an input, and `#<` what is expected. A blank line ends one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TypeProto

from modelkit.errors import ParseError
from modelkit.protos.arrays import as_array
from modelkit.protos.tensors import from_array, to_array
from modelkit.text import layout, syntax
from modelkit.text.layout import Comment
from modelkit.text.read_values import ValueReader
from modelkit.text.scanner import NAME, NUMBER, Document, tokens
from modelkit.text.syntax import TYPE_WORDS, pattern
from modelkit.text.write_values import ValueWriter

GIVEN, EXPECTED = "#>", "#<"

_NAMED = rf"#[<>]\s*+({syntax.IDENTIFIER}|b?{syntax.STRING})\s*+="
_ERROR = r"#<\s*+error\s*+(?::|$)"
_MAX_DEPTH = syntax.MAX_DEPTH // syntax.CONTAINER_DEPTH


class Statement(NamedTuple):
    """One `name = value`. It lies from its mark at `start` to the end of its value at `stop`."""

    name: str
    value: Any
    start: int
    stop: int


@dataclass
class Example:
    start: int
    stop: int
    inputs: dict[str, Statement] = field(default_factory=dict)
    expected: dict[str, Statement] = field(default_factory=dict)
    error: Statement | None = None
    """Its value is a part of the message."""
    blank: Statement | None = None
    """A `#<` with nothing after it, which is waiting to be filled in."""


def is_example_line(comment: Comment) -> bool:
    """`#<-- see here` is a comment like any other, and so is one that follows code."""
    return not comment.is_trailing and bool(pattern(r'#[<>](?:[\s\w"]|$)').match(comment.text))


def statements(paragraph: Iterable[Comment]) -> list[list[Comment]]:
    """Comments in groups: the lines of each statement, and each other comment alone."""
    groups: list[list[Comment]] = []
    for comment in paragraph:
        first = groups[-1][0] if groups else layout.BLANK
        is_open = name_in(first) is not None and first.text[:2] == comment.text[:2]
        is_new = pattern(f"{_NAMED}|{_ERROR}").match(comment.text)
        if is_open and is_example_line(comment) and not is_new:
            groups[-1].append(comment)
        else:
            groups.append([comment])
    return groups


def name_in(comment: Comment) -> str | None:
    """The value that a line names, if it starts a statement about one."""
    match = is_example_line(comment) and pattern(_NAMED).match(comment.text)
    try:
        return ValueReader(Document(match[1])).name() if match else None
    except ParseError:
        return None


def renamed(comment: Comment, name: str) -> Comment:
    """The first line of a statement, about another value."""
    match = pattern(_NAMED).match(comment.text)
    assert match
    return Comment(
        comment.text[: match.start(1)] + _Writer().name(name) + comment.text[match.end(1) :]
    )


# Reading


def read_examples(document: Document) -> list[Example]:
    """The examples in a text. Raises a `ParseError` with every fault in them."""
    if GIVEN not in document.text and EXPECTED not in document.text:
        return []
    paragraphs = _paragraphs(document)
    reader = _Reader(document, [c for paragraph in paragraphs for c in paragraph])
    with reader.reporting():
        found = [reader.example(paragraph) for paragraph in paragraphs]
    return [example for example in found if example]


def _paragraphs(document: Document) -> list[list[Comment]]:
    runs = groupby(tokens(document), lambda each: isinstance(each, Comment) and bool(each.text))
    return [[c for c in run if isinstance(c, Comment)] for is_comment, run in runs if is_comment]


class _Reader(ValueReader):
    """Reads the text with its marks blanked out, so offsets hold and a value can span lines."""

    def __init__(self, document: Document, comments: list[Comment]) -> None:
        super().__init__(document, raw_above=0)
        pieces, offset = [], 0
        for comment in filter(is_example_line, comments):
            pieces.append(document.text[offset : comment.start])
            offset = comment.start + 2
        self.text = "  ".join([*pieces, document.text[offset:]])

    def example(self, paragraph: list[Comment]) -> Example | None:
        for comment in paragraph:
            if comment.is_trailing and pattern(f"{_NAMED}|{_ERROR}").match(comment.text):
                self.errors.append(self.error("an example takes lines of its own", comment.start))
        groups = [lines for lines in statements(paragraph) if is_example_line(lines[0])]
        if not groups:
            return None
        example = Example(groups[0][0].start, _end(groups[-1][-1]))
        for lines in groups:
            try:
                self._statement(example, lines[0], _end(lines[-1]))
            except ParseError as error:
                self.errors.append(error)
        return example

    def _statement(self, example: Example, first: Comment, stop: int) -> None:
        start, is_input = first.start, first.text.startswith(GIVEN)
        if first.text in (GIVEN, EXPECTED):
            example.blank = example.blank if is_input else Statement("", None, start, stop)
            return
        error = pattern(_ERROR).match(first.text)
        if not is_input and (example.error or (error and example.expected)):
            raise self.error("an example expects either values or one error", start)
        if error:
            example.error = Statement("", first.text[error.end() :].strip(), start, stop)
            return
        self.stop, self.opened, self.depth = stop, [], 0
        self.jump(start)
        name = self.name("the name of an input" if is_input else "the name of a value, or error:")
        known = example.inputs if is_input else example.expected
        if name in known:
            raise self.error("this is given twice; a blank line goes between examples", start)
        self.expect("=", "after the name")
        value_start, value = self.start, self._value()
        self.finish("value")
        # A comment may follow the value.
        words = pattern(rf"{syntax.STRING}|#.*|[^\s\"#]++").finditer(self.text, value_start, stop)
        known[name] = Statement(name, value, start, max(w.end() for w in words if w[0][0] != "#"))

    def _value(self) -> Any:
        """A tensor, `[items]` for a sequence, `{key: item}` for a map, or `none`."""
        if self.accept("none"):
            return None
        self.descend(1, _MAX_DEPTH)
        if self.token == "[" or self.accept("list"):
            value: Any = [self._value() for _ in self.items("[")]
        elif self.token == "{":
            value = dict(self._entry() for _ in self.items("{"))
        else:
            value = self._array()
        self.depth -= 1
        return value

    def _entry(self) -> tuple[int | str, Any]:
        if self.peek() != ":":
            raise self.error("values need their type, as in float[2] {1.5, -2}")
        key = self.integer() if self.kind == NUMBER else self.string("a key")
        self.expect(":")
        return key, self._value()

    def _array(self) -> Any:
        if self.token not in TYPE_WORDS and self.kind != NAME:
            raise self.expected("a type and values, such as float[2] {1.5, -2}")
        start, type, tensor = self.start, TypeProto(), TensorProto()
        self.type(type)
        if self.token == "[":
            raise self.expected("values in braces, such as {1, 2}")
        self.tensor(tensor, type, start)
        if not tensor.data_type or len(tensor.dims) > 64:
            raise self.error("this needs an element type, and at most 64 dimensions", start)
        return to_array(tensor)


def _end(comment: Comment) -> int:
    return comment.start + len(comment.text)


# Writing


class _Writer(ValueWriter):
    def __init__(self, shorten: bool = False) -> None:
        super().__init__({}, portable=False, shorten=shorten)

    def string(self, text: str) -> str:
        """A line feed would end the comment."""
        return "b" + syntax.escape(text) if "\n" in text else super().string(text)

    def value(self, value: Any) -> str:
        if value is None:
            return "none"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, Mapping):
            keys = (self.string(key) if isinstance(key, str) else str(key) for key in value)
            entries = zip(keys, map(self.value, value.values()), strict=True)
            return "{" + ", ".join(f"{key}: {item}" for key, item in entries) + "}"
        array = value if isinstance(value, np.ndarray) else as_array(value)
        return "".join(layout.chunks(self.tensor(from_array(array), "")))


def format_value(value: Any, *, shorten: bool = False) -> str:
    """A value as an example writes it. `shorten` cuts large tensors short."""
    text = _Writer(shorten).value(value)
    return text.replace(" more in to_text()}", " more}") if shorten else text


def format_statement(mark: str, name: str, value: Any) -> str:
    return f"{mark} {_Writer().name(name)} = {format_value(value)}"


def format_error(message: str) -> str:
    """The expectation of an error with this message's first line, or with none, of any error."""
    summary = message.partition("\n")[0].strip()
    return f"{EXPECTED} error: {summary}" if summary else f"{EXPECTED} error"
