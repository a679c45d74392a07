"""`modelkit verify`"""

from __future__ import annotations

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
from modelkit.cli.terminal import FINDING, UsageError, in_options, progress, say, tell
from modelkit.cli.values import emit_json, files_named, read_feeds
from modelkit.errors import VerificationError
from modelkit.export.draw import draw as draw_model
from modelkit.verification.report import Report
from modelkit.verification.trials import MAX_TRIPS
from modelkit.verification.verify import verify as verify_model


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
        str | None, Option(metavar="FILE", help="Save the node at fault, with its inputs.")
    ] = None,
    draw: Annotated[
        str | None, Option(metavar="FILE", help="Draw the model with that node marked.")
    ] = None,
    json: options.AsJson = False,
) -> None:
    """Compare a model with a peer, and find where they part."""
    entries = [*(files or ()), *(inputs or ())]
    for destination in filter(None, (reproducer, draw)):
        if destination == STREAM:
            raise UsageError("standard output is for the report, so name a file")
        refuse_overwriting(destination, path, against, *files_named(entries))
    refuse_same_output(reproducer, draw)
    format = format_of(draw or STREAM)
    model = read_model(path)
    peer = read_model(against) if against == STREAM else against
    feeds = [read_feeds(entries, model)] if entries else None
    with progress(f"Verifying {label(path)}") as update:
        try:
            report = verify_model(
                model,
                peer,
                inputs=feeds,
                trials=trials,
                dims=options.parse_dims(dim),
                ranges=options.parse_ranges(range),
                rtol=rtol,
                atol=atol,
                seed=seed,
                max_trips=max_trips,
                progress=update,
            )
        except VerificationError as error:
            report = error.report
    if json:
        emit_json(report.to_dict())
    else:
        say(in_options(str(report)), "green" if report.passed else "red")
    if reproducer:
        _save_reproducer(report, reproducer)
    if draw:
        marks = [report.culprit.value, report.culprit.outer_value] if report.culprit else []
        write_document([draw_model(model, format, mark=marks)], draw)
    raise Exit(0 if report.passed else FINDING)


def _save_reproducer(report: Report, path: str) -> None:
    if report.reproducer:
        report.reproducer.save(path)
        tell(f"Saved the reproducer as {path}.")
    else:
        tell(f"No node is at fault, so {path} was not written.")
