"""`modelkit fmt`"""

from __future__ import annotations

import difflib
from typing import Annotated

from typer import Argument, Exit, Option

from modelkit.cli.models import STREAM, label
from modelkit.cli.terminal import FINDING, MISUSE, UsageError, emit, explain, say, tell
from modelkit.cli.text_files import is_markdown, read_text, rewrite, text_files
from modelkit.errors import ModelkitError, ParseError
from modelkit.text.excerpts import Document, usual_line_ending
from modelkit.text.formatter import format_document


def fmt(
    paths: Annotated[
        list[str],
        Argument(metavar="FILE...", help="Text models, folders, or - for standard input."),
    ],
    check: Annotated[bool, Option("--check", help="Change nothing, and show a diff.")] = False,
) -> None:
    """Lay out ONNX text as the printer does, keeping its comments."""
    files, status = text_files(paths, with_markdown=False), 0
    if not files:
        raise UsageError(f"there is no .onnxtxt file in {', '.join(paths)}")
    for path in files:
        try:
            status = max(status, _format_file(path, check))
        except ParseError as error:
            tell(explain(error), "red")
            status = max(status, FINDING)
        except ModelkitError as error:
            tell(f"error: {explain(error)}", "red")
            status = MISUSE
    raise Exit(status)


def _format_file(path: str, check: bool) -> int:
    if is_markdown(path):
        raise UsageError(f"{path} is Markdown, and fmt takes only ONNX text")
    text = read_text(path)
    document = Document.of_file(text, label(path))
    formatted = format_document(document)
    is_changed = formatted != document.text
    if check:
        emit(_diff(document.text, formatted, label(path)) if is_changed else [])
        return FINDING if is_changed else 0
    if is_changed or path == STREAM:
        mark = "\ufeff" if text.startswith("\ufeff") else ""
        rewrite(path, text, mark + formatted.replace("\n", usual_line_ending(text)))
    if is_changed and path != STREAM:
        say(f"{path}: formatted")
    return 0


def _diff(old: str, new: str, name: str) -> list[str]:
    lines = ([line + "\n" for line in text.split("\n")] for text in (old, new))
    before, after = lines
    after.pop()
    if before.pop() != "\n":
        before.append(old.rpartition("\n")[2] + "\n\\ No newline at end of file\n")
    return list(difflib.unified_diff(before, after, name, name, tofiledate="formatted"))
