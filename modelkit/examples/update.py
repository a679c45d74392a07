"""Writing what examples gave into their file, as their expectations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from modelkit.examples.run import Outcome
from modelkit.text.examples import EXPECTED, Statement, name_in, spell_error, spell_statement
from modelkit.text.excerpts import Document, line_ending
from modelkit.text.layout import Comment


def can_update(outcome: Outcome) -> bool:
    """Whether the example failed only by what it expects."""
    return bool(outcome.problems) and (outcome.values is not None or outcome.error is not None)


def updated(text: str, outcomes: Sequence[Outcome]) -> str:
    """A file's text with new expectations for these examples of it, which come in order."""
    separator = line_ending(text)[-1]
    # With an ending like the others, the last line needs no care of its own.
    missing = "" if text.endswith(separator) else "\r\n" if "\r\n" in text else separator
    lines = (text + missing).split(separator)
    for outcome in reversed(outcomes):
        for old, new in reversed(list(_changes(outcome))):
            _replace(lines, outcome.document, old, new)
    return separator.join(lines).removesuffix(missing)


def _changes(outcome: Outcome) -> Iterator[tuple[Statement | int, list[str]]]:
    """Each statement with those to put in its place, or an offset with those to put below it."""
    example, values = outcome.example, outcome.values
    if values is not None and example.expected:
        for statement in outcome.wrong:
            yield statement, [spell_statement(EXPECTED, statement.name, values[statement.name])]
        return
    if values is None:
        new = [spell_error(outcome.error or "")]
    else:
        new = [spell_statement(EXPECTED, name, value) for name, value in values.items()]
    old = list(example.expected.values()) or list(filter(None, [example.error or example.blank]))
    yield old[0] if old else example.stop, new
    yield from ((statement, []) for statement in old[1:])


def _replace(lines: list[str], document: Document, old: Statement | int, new: list[str]) -> None:
    """Each line starts with a margin that has no `#`, in the file as in the document."""
    stop = old if isinstance(old, int) else old.stop
    last = document.position(stop)[0] - 1
    ending = "\r" if lines[last].endswith("\r") else ""
    mark = lines[last].index("#")
    margin = lines[last][:mark].lstrip("\ufeff")
    if isinstance(old, int):
        lines[last + 1 : last + 1] = [margin + line + ending for line in new]
        return
    length = stop - document.text.index("#", document.text.rfind("\n", 0, stop) + 1)
    rest = lines[last][mark + length :].removesuffix("\r")
    if new and name_in(Comment(new[-1])) is not None:
        new = [*new[:-1], new[-1] + rest]
    elif rest.strip():  # A comment after an error would become a part of its message.
        new = [*new, rest.strip()]
    first = document.position(old.start)[0] - 1
    margins = [lines[first].partition("#")[0], *[margin] * len(new)]
    lines[first : last + 1] = [a + b + ending for a, b in zip(margins, new, strict=False)]
