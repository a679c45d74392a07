"""Commands that run a model: `run`, `verify` and `shrink`."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

from modelkit.cli import terminal
from modelkit.cli.exporting import format_of
from modelkit.cli.files import (
    STREAM,
    check_destination,
    emit_json,
    files_named,
    label,
    read_feeds,
    read_model,
    refuse_overwriting,
    refuse_same_output,
    write_document,
    write_model,
    write_values,
)
from modelkit.cli.terminal import FINDING, UsageError, progress, say, tell
from modelkit.engine.steps import describe_value
from modelkit.errors import VerificationError, plural, printable
from modelkit.export.draw import draw as draw_model
from modelkit.model import Model, Session
from modelkit.processes import Child
from modelkit.protos.walk import all_nodes
from modelkit.storage.atomic import writing
from modelkit.verification.inputs import InputMaker
from modelkit.verification.peers import PATIENCE, Onnxruntime
from modelkit.verification.report import Report, plot_format_of, plot_profile
from modelkit.verification.runs import (
    MAX_TRIPS,
    describe_feeds,
    first_nonfinite,
    generated_trial,
    given_trial,
)
from modelkit.verification.submodels import shrink as shrink_model
from modelkit.verification.verify import verify as verify_model

_ITEMS_SHOWN = 6


def run(
    path: terminal.ModelPath,
    files: terminal.InputFiles = None,
    inputs: terminal.Inputs = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write to .npz, .npy, .json or .pb."),
    ] = None,
    value: Annotated[
        list[str] | None,
        Option("--value", "--outputs", metavar="NAME", help="Any value, in place of the outputs."),
    ] = None,
    find_nan: Annotated[
        bool, Option("--find-nan", help="Name the first node that makes a NaN or infinity.")
    ] = False,
    reproducer: Annotated[
        str | None, Option(metavar="FILE", help="Save that node, with its inputs, as a model.")
    ] = None,
    dim: terminal.Dims = None,
    range: terminal.Ranges = None,
    seed: terminal.Seed = 0,
    max_trips: Annotated[
        int | None, Option(min=0, help="Stop a Loop that goes past this many trips.")
    ] = None,
    json: terminal.AsJson = False,
) -> None:
    """Run a model on modelkit's engine."""
    entries = [*(files or ()), *(inputs or ())]
    dims, ranges = terminal.parse_dims(dim), terminal.parse_ranges(range)
    if entries and (dims or ranges):
        raise UsageError("--dim and --range are for generated inputs, but inputs were given")
    if reproducer == STREAM:
        raise UsageError("standard output is for the results, so name a file for the reproducer")
    refuse_same_output(output, reproducer)
    for destination in filter(None, (output, reproducer)):
        refuse_overwriting(destination, path, *files_named(entries))
    model, names = read_model(path), value or None
    if output:
        check_destination(output, set(names or model.outputs))
    feeds = read_feeds(entries, model)
    with progress(f"Running {label(path)}"):
        session = Session(model, max_trips=max_trips)
        if entries:
            trial = given_trial(model, session, feeds, names)
        else:
            trial = generated_trial(model, session, InputMaker(model, dims, ranges, seed), 0, names)
        is_searching = find_nan or reproducer
        culprit = first_nonfinite(model, session, trial.feeds, names) if is_searching else None
    if trial.feeds and not entries:
        tell(f"Generated inputs, with seed {seed}: {describe_feeds(trial.feeds)}")
    if output and output != STREAM:
        write_values(trial.results, output)
    if json or output == STREAM:
        write_values(trial.results, STREAM)
    elif not output:
        for name, result in trial.results.items():
            say(f"{printable(name)}: {describe_value(result)}\n{_preview(result)}", "cyan")
    if culprit:
        (tell if json or output == STREAM else say)(str(culprit), "red")
        if reproducer:
            culprit.reproducer.save(reproducer)
        raise Exit(FINDING)
    if is_searching:
        tell("No node makes a NaN or infinity.")


def _preview(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, separator=", ", threshold=200, max_line_width=100)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_preview(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        more = [f"and {len(value) - _ITEMS_SHOWN:,} more"] if value[_ITEMS_SHOWN:] else []
        return "\n".join([*map(_preview, value[:_ITEMS_SHOWN]), *more]) or "empty"
    return "empty" if value is None else repr(value)


Providers = Annotated[
    list[str] | None, Option(metavar="NAME", help="An execution provider of onnxruntime.")
]
SessionOptions = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A session option of onnxruntime.")
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="The time after which a peer has hung.")
]

_ROWS = 15


def verify(
    path: terminal.ModelPath,
    files: terminal.InputFiles = None,
    against: Annotated[
        str, Option(metavar="PEER", help="onnxruntime, reference, or another model.")
    ] = "onnxruntime",
    inputs: terminal.Inputs = None,
    trials: Annotated[int, Option(min=1, help="How many sets of inputs to generate.")] = 3,
    dim: terminal.Dims = None,
    range: terminal.Ranges = None,
    seed: terminal.Seed = 0,
    rtol: Annotated[float | None, Option(min=0, help="The relative tolerance.")] = None,
    atol: Annotated[float | None, Option(min=0, help="The absolute tolerance.")] = None,
    max_trips: terminal.MaxTrips = MAX_TRIPS,
    reproducer: Annotated[
        str | None, Option(metavar="FILE", help="Save the nodes that fail, with their inputs.")
    ] = None,
    draw: Annotated[
        str | None, Option(metavar="FILE", help="Draw the model with that node marked.")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Show the nodes that add the most error.")
    ] = False,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Plot error against depth, as .png, .svg or .pdf.")
    ] = None,
    on: Annotated[
        str | None, Option(metavar="RUNTIME", help="Run the models on onnxruntime, not the engine.")
    ] = None,
    provider: Providers = None,
    option: SessionOptions = None,
    timeout: Timeout = None,
    json: terminal.AsJson = False,
) -> None:
    """Compare a model with a peer, and find where they part."""
    entries = [*(files or ()), *(inputs or ())]
    for destination in filter(None, (reproducer, draw, plot)):
        if destination == STREAM:
            raise UsageError("standard output is for the report, so name a file")
        refuse_overwriting(destination, path, against, *files_named(entries))
    refuse_same_output(reproducer, draw, plot)
    plot_format = plot_format_of(plot) if plot else ""
    settings = runtime_settings(provider, option, timeout, against, on)
    format = format_of(draw or STREAM)
    model = read_model(path)
    peer = read_model(against) if against == STREAM else against
    are_data_sets = all(map(os.path.isdir, entries))
    sets = [[entry] for entry in entries] if are_data_sets else [entries]
    feeds = [read_feeds(each, model) for each in sets] or None
    with progress(f"Verifying {label(path)}") as update:
        try:
            report = verify_model(
                model,
                settings if settings and against == "onnxruntime" and not on else peer,
                inputs=feeds,
                trials=trials,
                dims=terminal.parse_dims(dim),
                ranges=terminal.parse_ranges(range),
                rtol=rtol,
                atol=atol,
                seed=seed,
                max_trips=max_trips,
                progress=update,
                on=settings if settings and on == "onnxruntime" else on,
            )
        except VerificationError as error:
            report = error.report
        update("Measuring every value")
        rows = report.profile if profile or plot else []
    if json:
        measured = {"amplifier": report.amplifier, "profile": [row._asdict() for row in rows]}
        emit_json(report.to_dict() | (measured if profile else {}))
    else:
        say(str(report), "green" if report.passed else "red")
        if profile:
            say(f"\n{_worst_rows(report)}")
    if plot:
        with writing(plot) as file:
            file.write(plot_profile(rows, report.amplifier, plot_format))
    if reproducer:
        _save_reproducer(report, reproducer)
    if draw:
        marks = [report.culprit.value, report.culprit.outer_value] if report.culprit else []
        write_document([draw_model(model, format, mark=marks)], draw)
    raise Exit(0 if report.passed else FINDING)


def runtime_settings(
    providers: list[str] | None, given: list[str] | None, timeout: float | None, *users: str | None
) -> Onnxruntime | None:
    """None if nothing is set. `users` are the options that may name onnxruntime."""
    if not (providers or given or timeout is not None):
        return None
    if "onnxruntime" not in users:
        raise UsageError("--provider, --option and --timeout are for onnxruntime, which is not run")
    entries = terminal.parse_pairs(given, _not_empty, "--option intra_op_num_threads=1")
    return Onnxruntime(providers=providers, options=entries, timeout=timeout)


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError
    return text


def _worst_rows(report: Report) -> str:
    """By the error that a node adds, with the amplifier among them."""
    if not report.profile:
        return "There is no profile, since no value inside the model was compared."
    # What a constant's error comes to is in the row of the node that reads it.
    rows = [row for row in report.profile if row.operator != "Constant"]
    rows.sort(key=lambda row: (-row.own_error, -row.error))
    shown = [row for at, row in enumerate(rows) if at < _ROWS or row.name == report.amplifier]
    width = max(map(len, ["Operator", *(row.operator for row in shown)]))
    lines = [f"Own error  Built up  {'Operator':{width}}  Value ({len(shown)} of {len(rows):,})"]
    for name, operator, error, own_error in shown:
        mark = "  <- the error grows most here" if name == report.amplifier else ""
        lines.append(printable(f"{own_error:9.1e}  {error:8.1e}  {operator:{width}}  {name}{mark}"))
    return "\n".join(lines)


def _save_reproducer(report: Report, path: str) -> None:
    if report.reproducer:
        report.reproducer.save(path)
        tell(f"Saved the reproducer as {path}.")
    else:
        tell(f"No node is at fault, so {path} was not written.")


def shrink(
    path: terminal.ModelPath,
    files: terminal.InputFiles = None,
    against: Annotated[
        str | None,
        Option(metavar="PEER", help="onnxruntime (the default) or reference.", show_default=False),
    ] = None,
    command: Annotated[
        str | None,
        Option(
            metavar="PROGRAM",
            help="In place of a peer: a command that fails on the model. It is given each "
            "candidate's path, at {} or else at the end, and must exit with the same status.",
        ),
    ] = None,
    inputs: terminal.Inputs = None,
    output: terminal.Destination = "-",
    provider: Providers = None,
    option: SessionOptions = None,
    timeout: Timeout = None,
) -> None:
    """Cut a failing model down to a few nodes that still fail."""
    if command is not None and against is not None:
        raise UsageError("give --against or --command, not both")
    if against not in (None, "onnxruntime", "reference"):
        raise UsageError(f"--against is onnxruntime or reference, not {against}")
    peer = against or "onnxruntime"
    if command is not None and (provider or option):
        raise UsageError("--provider and --option are for onnxruntime, but a command was given")
    test = None if command is None else _Command(command, timeout or PATIENCE)
    fails = test or runtime_settings(provider, option, timeout, peer) or peer
    entries = [*(files or ()), *(inputs or ())]
    refuse_overwriting(output, path, *files_named(entries))
    model = read_model(path)
    feeds = read_feeds(entries, model) if entries else None
    with progress(f"Shrinking {label(path)}") as update:
        small = shrink_model(
            model,
            fails,
            inputs=feeds,
            progress=lambda found: update(f"Shrinking {label(path)}: {_nodes(found)}"),
        )
    write_model(small, output)
    tell(f"Shrunk from {_nodes(model)} to {_nodes(small)}.")


class _Command:
    """A test that holds when a program fails as it first did. A hang is a failure too."""

    def __init__(self, command: str, timeout: float) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"--command cannot be read: {error}") from None
        if not self._words:
            raise UsageError("--command is empty")
        if not any("{}" in word for word in self._words):
            self._words.append("{}")
        self._timeout = timeout
        self._failure: int | str = 0

    def __call__(self, model: Model) -> bool:
        with tempfile.TemporaryDirectory(prefix="modelkit-") as folder:
            model.save(path := Path(folder, "model.onnx"))
            status = self._status([word.replace("{}", str(path)) for word in self._words])
        self._failure = self._failure or status
        return bool(status) and status == self._failure

    def _status(self, words: list[str]) -> int | str:
        nowhere = subprocess.DEVNULL
        with Child(words, stdin=nowhere, stdout=nowhere, stderr=nowhere) as child:
            try:
                return child.wait(self._timeout)
            except subprocess.TimeoutExpired:
                return "hung"


def _nodes(model: Model) -> str:
    return plural(sum(1 for _ in all_nodes(model.bundle.proto)), "node")
