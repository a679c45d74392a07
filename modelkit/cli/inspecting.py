"""Commands that report on a model: `check`, `diff` and `info`."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from typer import Argument, Exit, Option

from modelkit.cli import terminal
from modelkit.cli.files import emit_json, label, read_model
from modelkit.cli.terminal import FINDING, MISUSE, UsageError, explain, progress, say, tell
from modelkit.errors import CheckError, ModelkitError, ParseError, Problem, StorageError, printable
from modelkit.export.diff import diff as diff_models
from modelkit.export.diff import summarize
from modelkit.model import Model, Session
from modelkit.ort.check import require_target
from modelkit.verification.inputs import InputMaker, OptionError
from modelkit.verification.runs import MAX_TRIPS, false_declarations, generated_trial

_UNREADABLE = (errno.ENOENT, errno.EISDIR, errno.EACCES, errno.ENOTDIR, errno.ENAMETOOLONG)


def check(
    paths: Annotated[
        list[str], Argument(metavar="MODEL...", help="Models, or - for standard input.")
    ],
    run: Annotated[bool, Option("--run", help="Also run each on generated inputs.")] = False,
    dim: terminal.Dims = None,
    range: terminal.Ranges = None,
    seed: terminal.Seed = 0,
    max_trips: terminal.MaxTrips = MAX_TRIPS,
    json: terminal.AsJson = False,
    target: Annotated[
        str | None, Option(metavar="onnxruntime", help="Also report the nodes that it cannot load.")
    ] = None,
) -> None:
    """Report every problem in each model."""
    dims, ranges = terminal.parse_dims(dim), terminal.parse_ranges(range)
    if (dims or ranges) and not run:
        raise UsageError("--dim and --range are for the inputs of --run")
    if target is not None:
        require_target(target)
    status, records = 0, []
    for path in paths:
        problems: list[Problem] = []
        is_misuse = False
        with progress(f"Checking {label(path)}"):
            try:
                model = read_model(path)
                model.check(target=target)
                if run:
                    problems += _try_out(model, InputMaker(model, dims, ranges, seed), max_trips)
            except (CheckError, ParseError) as error:
                problems += error.problems
            except ModelkitError as error:
                names_file = isinstance(error, StorageError)
                problems.append(Problem(explain(error), file=path if names_file else None))
                is_misuse = _is_misuse(error, path)
        status = max(status, MISUSE if is_misuse else FINDING if problems else 0)
        messages = [problem.message for problem in problems]
        record = {"file": label(path), "valid": not problems, "problems": messages}
        records.append(record | {"diagnostics": list(map(_diagnostic, problems))})
        if is_misuse:
            tell(f"error: {messages[0]}", "red")
        elif not json:
            _show(label(path), problems)
    if json:
        emit_json(records)
    raise Exit(status)


def _try_out(model: Model, maker: InputMaker, max_trips: int) -> Iterator[Problem]:
    trial = generated_trial(model, Session(model, max_trips=max_trips), maker, 0)
    return (Problem(f"output '{name}' is {how}") for name, how in false_declarations(model, trial))


def _diagnostic(problem: Problem) -> dict[str, object]:
    return {"message": problem.message, "line": problem.line, "column": problem.column}


def _is_misuse(error: ModelkitError, path: str) -> bool:
    """A wrong option or path is the user's mistake. A missing data file is the model's."""
    is_unreadable = getattr(error, "errno", None) in _UNREADABLE and not os.path.isfile(path)
    return is_unreadable or isinstance(error, UsageError | OptionError)


def _show(name: str, problems: list[Problem]) -> None:
    for problem in problems:
        say(problem.message if problem.file else f"{name}: {problem.message}", "red")
    if not problems:
        say(f"{name}: ok", "green")


def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A model, or - for standard input.")],
    new: Annotated[str, Argument(metavar="NEW", help="Another.")],
    json: terminal.AsJson = False,
) -> None:
    """List the differences between two models."""
    differences = diff_models(read_model(old), read_model(new))
    if json:
        emit_json(differences)
    elif differences:
        say("\n".join(differences))
    raise Exit(FINDING if differences else 0)


_KEY_WIDTH, _VALUE_WIDTH = 40, 200


def info(path: terminal.ModelPath, json: terminal.AsJson = False) -> None:
    """Show a model's signature, opsets, operators and size."""
    facts = summarize(read_model(path, needs_weights=False))
    facts["file_bytes"] = os.path.getsize(path) if os.path.isfile(path) else None
    if json:
        emit_json(facts)
        return
    opsets = (f"{domain or 'ai.onnx'} {version}" for domain, version in facts["opsets"].items())
    overview = {
        "name": facts["name"],
        "producer": facts["producer"],
        "IR version": facts["ir_version"],
        "opsets": ", ".join(opsets),
        "functions": ", ".join(facts["functions"]),
        "nodes": f"{facts['nodes']:,}",
        "parameters": f"{facts['parameters']:,} ({_size(facts['parameter_bytes'])})",
        "file size": _size(facts["file_bytes"]) if facts["file_bytes"] else "",
    }
    _section("model", {key: value for key, value in overview.items() if value})
    for title in ("inputs", "outputs", "operators", "metadata"):
        _section(title, facts[title])


def _section(title: str, entries: Mapping[str, Any]) -> None:
    rows = [(printable(key), printable(str(value))) for key, value in entries.items()]
    if rows:
        width = min(_KEY_WIDTH, max(len(key) for key, _ in rows))
        lines = (
            f"  {key:{width}}  {value[:_VALUE_WIDTH]}{'...' if value[_VALUE_WIDTH:] else ''}"
            for key, value in rows
        )
        say("\n".join([title, *lines]), "cyan")


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} bytes"
