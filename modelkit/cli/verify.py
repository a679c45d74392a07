"""`modelkit verify`"""

from __future__ import annotations

import os
from typing import Annotated

from typer import Exit, Option

from modelkit.cli import options
from modelkit.cli.draw import format_of
from modelkit.cli.models import (
    STREAM,
    label,
    read_model,
    refuse_overwriting,
    refuse_same_output,
    write_document,
)
from modelkit.cli.terminal import FINDING, UsageError, progress, say, tell
from modelkit.cli.values import emit_json, files_named, read_feeds
from modelkit.errors import VerificationError, printable
from modelkit.export.draw import draw as draw_model
from modelkit.storage.atomic import writing
from modelkit.verification import plotting
from modelkit.verification.report import Report
from modelkit.verification.runtime import Onnxruntime
from modelkit.verification.trials import MAX_TRIPS
from modelkit.verification.verify import verify as verify_model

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
    path: options.ModelPath,
    files: options.InputFiles = None,
    against: Annotated[
        str, Option(metavar="PEER", help="onnxruntime, reference, or another model.")
    ] = "onnxruntime",
    inputs: options.Inputs = None,
    trials: Annotated[int, Option(min=1, help="How many sets of inputs to generate.")] = 3,
    dim: options.Dims = None,
    range: options.Ranges = None,
    seed: options.Seed = 0,
    rtol: Annotated[float | None, Option(min=0, help="The relative tolerance.")] = None,
    atol: Annotated[float | None, Option(min=0, help="The absolute tolerance.")] = None,
    max_trips: options.MaxTrips = MAX_TRIPS,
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
    json: options.AsJson = False,
) -> None:
    """Compare a model with a peer, and find where they part."""
    entries = [*(files or ()), *(inputs or ())]
    for destination in filter(None, (reproducer, draw, plot)):
        if destination == STREAM:
            raise UsageError("standard output is for the report, so name a file")
        refuse_overwriting(destination, path, against, *files_named(entries))
    refuse_same_output(reproducer, draw, plot)
    plot_format = plotting.format_of(plot) if plot else ""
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
                dims=options.parse_dims(dim),
                ranges=options.parse_ranges(range),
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
            file.write(plotting.plot(rows, report.amplifier, plot_format))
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
    entries = options.parse_pairs(given, _not_empty, "--option intra_op_num_threads=1")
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
