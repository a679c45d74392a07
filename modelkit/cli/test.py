"""`modelkit test`"""

from __future__ import annotations

from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from modelkit.cli import options
from modelkit.cli.models import STREAM, label
from modelkit.cli.terminal import (
    FINDING,
    MISUSE,
    UsageError,
    explain,
    progress,
    say,
    tell,
)
from modelkit.cli.text_files import is_markdown, read_text, rewrite, text_files
from modelkit.errors import CheckError, ModelkitError, ParseError, Problem, plural
from modelkit.examples.run import Outcome, Settings, run_examples
from modelkit.examples.update import can_update, updated
from modelkit.extras import import_extra
from modelkit.model import load, parse_document
from modelkit.text.excerpts import Document
from modelkit.verification.trials import MAX_TRIPS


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
    max_trips: options.MaxTrips = MAX_TRIPS,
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
    from modelkit.examples.blocks import check_block
    from modelkit.examples.fences import shown_blocks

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
