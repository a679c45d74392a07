"""Commands for text files, which are given by name or by folder: `fmt` and `test`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from modelkit.cli import terminal
from modelkit.cli.files import STREAM, label, read_stdin
from modelkit.cli.terminal import FINDING, MISUSE, UsageError, emit, explain, progress, say, tell
from modelkit.doctests.run import Outcome, Settings, can_update, run_examples, updated
from modelkit.errors import CheckError, ModelkitError, ParseError, Problem, StorageError, plural
from modelkit.export.diff import hunks
from modelkit.extras import import_extra
from modelkit.model import load, parse_document
from modelkit.storage.atomic import writing
from modelkit.storage.files import TEXT, decode_text, failing_as, is_stream, named_format
from modelkit.text.formatter import format_document
from modelkit.text.scanner import Document, usual_line_ending
from modelkit.verification.runs import MAX_TRIPS


def is_markdown(path: str) -> bool:
    return path.lower().endswith((".md", ".markdown"))


def text_files(paths: Sequence[str], *, with_markdown: bool) -> list[str]:
    """Each file once. In a folder, hidden names and virtual environments are passed over."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read the folder {error.filename}: {error.strerror}")

    def inside(folder: str) -> Iterator[str]:
        for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            is_foreign = "pyvenv.cfg" in names or os.path.basename(root) == "node_modules"
            is_done = is_foreign or os.path.realpath(root) in walked
            walked.add(os.path.realpath(root))
            folders[:] = [] if is_done else sorted(f for f in folders if not f.startswith("."))
            for name in sorted(names):
                is_wanted = named_format(Path(name)) == TEXT or (
                    with_markdown and is_markdown(name)
                )
                if is_wanted and not name.startswith("."):
                    yield os.path.normpath(os.path.join(root, name))

    files: dict[str, str] = {}
    walked: set[str] = set()  # Links may form a cycle.
    for path in paths:
        for file in inside(path) if os.path.isdir(path) else [path]:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def read_text(path: str) -> str:
    """A file's text, with its line endings and any byte-order mark."""
    if named_format(Path(path)) not in (None, TEXT):
        raise UsageError(f"{path} is not ONNX text; modelkit convert can write it as .onnxtxt")
    with failing_as(f"cannot read {label(path)}"):
        return decode_text(read_stdin() if path == STREAM else Path(path).read_bytes())


def rewrite(path: str, old: str, new: str) -> None:
    """Replace the text that was read from a file, unless the file has been edited since."""
    if path == STREAM:
        emit([new])
        return
    with writing(path) as file:
        file.write(new.encode())
        if not is_stream(Path(path)) and Path(path).read_bytes() != old.encode():
            raise StorageError("it has changed since it was read; run the command again")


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
    before, after = ([line + "\n" for line in text.split("\n")] for text in (old, new))
    after.pop()
    if before.pop() != "\n":
        before.append(old.rpartition("\n")[2] + "\n\\ No newline at end of file\n")
    return [f"--- {name}\n+++ {name}\tformatted\n", "".join(hunks(before, after))]


class Runtime(StrEnum):
    onnxruntime = "onnxruntime"


def test(
    paths: Annotated[
        list[str], Argument(metavar="FILE...", help="Text models, Markdown pages, or folders.")
    ],
    update: Annotated[
        bool, Option("--update", help="Write the results as the expectations, where they differ.")
    ] = False,
    against: Annotated[Runtime | None, Option(help="Run there, not on modelkit's engine.")] = None,
    rtol: Annotated[float | None, Option(min=0, help="The relative tolerance.")] = None,
    atol: Annotated[float | None, Option(min=0, help="The absolute tolerance.")] = None,
    max_trips: terminal.MaxTrips = MAX_TRIPS,
) -> None:
    """Check text models, and run the examples in their comments."""
    if update and STREAM in paths:
        raise UsageError("--update needs a file to write to")
    if against:
        import_extra("onnxruntime", "running examples on onnxruntime")
    settings = Settings(against is not None, rtol, atol, max_trips)
    status, total = 0, Counter[str]()
    for path in text_files(paths, with_markdown=True):
        try:
            counts = _test_file(path, settings, update)
        except ModelkitError as error:
            tell(f"error: {explain(error)}", "red")
            status = MISUSE
            continue
        total += counts
        if counts or path in paths:
            colour = "red" if counts["failed"] or counts["problem"] else "green" if counts else None
            say(f"{label(path)}: {_summary(counts)}", colour)
    if not (total or status):
        say("found no example: one starts with a comment such as #> x = float[2] {1, 2}", "red")
    raise Exit(status or (FINDING if total["failed"] or total["problem"] or not total else 0))


def _test_file(path: str, settings: Settings, update: bool) -> Counter[str]:
    text, name = read_text(path), label(path)
    with progress(f"Testing {name}"):
        problems, outcomes = (_run_page if is_markdown(path) else _run_model)(path, text, settings)
    counts = Counter(problem=len(problems))
    stale = []
    for outcome in outcomes:
        # A page may show another file's examples, which are that file's to update.
        if update and outcome.document.filename == name and can_update(outcome):
            stale.append(outcome)
        else:
            problems += outcome.problems
            counts["failed" if outcome.problems else "passed"] += 1
    for problem in problems:
        say(problem.message, "red")
    if stale:
        rewrite(path, text, updated(text, stale))
    return counts + Counter(updated=len(stale))


def _run_page(path: str, text: str, settings: Settings) -> tuple[list[Problem], list[Outcome]]:
    # Other commands start sooner without Markdown.
    from modelkit.doctests.blocks import check_block, shown_blocks

    blocks = [check_block(block, Path(path).parent, settings) for block in shown_blocks(text, path)]
    return [p for block in blocks for p in block.problems], [o for b in blocks for o in b.outcomes]


def _run_model(path: str, text: str, settings: Settings) -> tuple[list[Problem], list[Outcome]]:
    document = Document.of_file(text, label(path))
    try:
        # Only a file has a folder, where its external data lies.
        model = load(path) if path != STREAM and Path(path).is_file() else parse_document(document)
        model.check()
        return [], run_examples(model, document, settings)
    except (ParseError, CheckError) as error:
        return list(error.problems), []


def _summary(counts: Counter[str]) -> str:
    parts = [f"{counts[word]} {word}" for word in ("passed", "updated", "failed") if counts[word]]
    if counts["problem"]:
        parts.append(plural(counts["problem"], "problem"))
    return ", ".join(parts) or "no examples"
