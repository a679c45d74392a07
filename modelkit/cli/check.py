"""`modelkit check`"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Exit, Option

from modelkit.cli import options
from modelkit.cli.models import label, read_model
from modelkit.cli.terminal import FINDING, MISUSE, UsageError, explain, progress, say, tell
from modelkit.cli.values import emit_json
from modelkit.errors import CheckError, ModelkitError, ParseError, Problem, StorageError
from modelkit.model import Model, Session
from modelkit.ort.loading import require_target
from modelkit.verification.inputs import InputMaker, OptionError
from modelkit.verification.trials import MAX_TRIPS, false_declarations, generated_trial

_UNREADABLE = (errno.ENOENT, errno.EISDIR, errno.EACCES, errno.ENOTDIR, errno.ENAMETOOLONG)


def check(
    paths: Annotated[
        list[str], Argument(metavar="MODEL...", help="Models, or - for standard input.")
    ],
    run: Annotated[bool, Option("--run", help="Also run each on generated inputs.")] = False,
    dim: options.Dims = None,
    range: options.Ranges = None,
    seed: options.Seed = 0,
    max_trips: options.MaxTrips = MAX_TRIPS,
    json: options.AsJson = False,
    target: Annotated[
        str | None, Option(metavar="onnxruntime", help="Also report the nodes that it cannot load.")
    ] = None,
) -> None:
    """Report every problem in each model."""
    dims, ranges = options.parse_dims(dim), options.parse_ranges(range)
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
