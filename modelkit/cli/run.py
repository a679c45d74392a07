"""`modelkit run`"""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

from modelkit.cli import options
from modelkit.cli.models import STREAM, label, read_model, refuse_overwriting, refuse_same_output
from modelkit.cli.terminal import FINDING, UsageError, progress, say, tell
from modelkit.cli.values import check_destination, files_named, read_feeds, write_values
from modelkit.engine.steps import describe_value
from modelkit.errors import printable
from modelkit.model import Session
from modelkit.verification.inputs import InputMaker
from modelkit.verification.nonfinite import first_nonfinite
from modelkit.verification.trials import describe_feeds, generated_trial, given_trial

_ITEMS_SHOWN = 6


def run(
    path: options.ModelPath,
    files: options.InputFiles = None,
    inputs: options.Inputs = None,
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
    dim: options.Dims = None,
    range: options.Ranges = None,
    seed: options.Seed = 0,
    max_trips: Annotated[
        int | None, Option(min=0, help="Stop a Loop that goes past this many trips.")
    ] = None,
    json: options.AsJson = False,
) -> None:
    """Run a model on modelkit's engine."""
    entries = [*(files or ()), *(inputs or ())]
    dims, ranges = options.parse_dims(dim), options.parse_ranges(range)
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
