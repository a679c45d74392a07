"""Commands that write a changed model: `convert`, `simplify` and `extract`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated
from warnings import catch_warnings

from onnx import GraphProto, TensorProto, TypeProto
from typer import Exit, Option

from modelkit.cli import terminal
from modelkit.cli.files import (
    STREAM,
    choose_destination,
    files_named,
    label,
    read_feeds,
    read_model,
    refuse_overwriting,
    write_model,
)
from modelkit.cli.terminal import FINDING, UsageError, progress, tell
from modelkit.errors import ParseError, VerificationError, printable
from modelkit.model import Model
from modelkit.passes.extract import extract as extract_part
from modelkit.passes.simplify import MAX_GROWTH
from modelkit.protos.walk import all_nodes, all_tensors, defined_names
from modelkit.protos.weights import data_size
from modelkit.text import parse_type
from modelkit.verification.verify import verify as verify_model


class Precision(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT = "float32"


def convert(
    path: terminal.ModelPath,
    target: terminal.Target = None,
    output: terminal.Destination = STREAM,
    opset: Annotated[int | None, Option(metavar="N", help="Move to this opset.")] = None,
    dim: Annotated[
        list[str] | None,
        Option("--dim", metavar="NAME=SIZE", help="Fix a dimension, or give it another name."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="NAME=TYPE", help="Declare an input anew: 'x=float[N,3]'."),
    ] = None,
    batch: Annotated[
        str | None,
        Option(metavar="NAME|SIZE", help="Free a batch size that is fixed, or change it."),
    ] = None,
    batch_axis: Annotated[
        int | None, Option(metavar="N", help="Where the inputs have the batch.")
    ] = None,
    precision: Annotated[Precision | None, Option(help="Compute in this float type.")] = None,
    tolerance: Annotated[
        float | None,
        Option(
            help="The relative error that --precision may give each output.", show_default="0.01"
        ),
    ] = None,
    measure: Annotated[
        bool, Option(help="Whether --precision runs the model to meet that.")
    ] = True,
    keep: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A value, node or operator that keeps its precision."),
    ] = None,
    keep_io: Annotated[
        bool, Option(help="Whether inputs and outputs keep their precision.")
    ] = True,
    sample: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]FILE", help="Typical inputs, for --precision and --batch."),
    ] = None,
    inline_functions: Annotated[
        bool, Option("--inline-functions", help="Replace each call by the function's nodes.")
    ] = False,
    strip: Annotated[
        bool, Option("--strip", help="Drop doc strings, node metadata and inner declarations.")
    ] = False,
    external_data: terminal.ExternalData = None,
    binary: terminal.Binary = False,
) -> None:
    """Change a model's format, opset, inputs, dimensions, batch size or precision.

    The output's suffix picks the format: .onnx, .onnxtxt, .json or .textproto.
    """
    destination = choose_destination(target, output, path, in_place=True)
    refuse_overwriting(destination, *files_named(sample or []))
    if (keep or tolerance is not None or not (keep_io and measure)) and not precision:
        raise UsageError("--tolerance, --no-measure, --keep and --no-keep-io need --precision")
    if batch is None and (batch_axis is not None or (sample and not precision)):
        raise UsageError("--batch-axis needs --batch, and --sample needs --batch or --precision")
    sizes = terminal.parse_pairs(dim, _size_or_name, "--dim N=1")
    types = terminal.parse_pairs(inputs, _type, "--input 'x=float[N,3,224,224]'")
    model = read_model(path)
    feeds = [read_feeds(sample, model)] if sample else None
    if inline_functions:
        model = model.inline_functions()
    if types:
        model = model.with_inputs(types)
    if sizes:
        model = model.with_dims(sizes)
    if opset is not None:
        model = model.with_opset(opset)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
        if batch is not None:
            from modelkit.passes.batch.convert import with_batch

            size = int(batch) if batch.removeprefix("-").isdecimal() else batch
            with progress("Freeing the batch"):
                # Another fixed size comes last, so that the sample still fits.
                name = "new_batch" if isinstance(size, int) and size > 0 else size
                model = with_batch(model, name, axis=batch_axis, inputs=feeds)
        if precision:
            from modelkit.passes.precision.convert import TOLERANCE, with_precision

            with progress(f"Converting to {precision}") as update:
                dtype = TensorProto.DataType.Value(precision.name)
                model = with_precision(
                    model,
                    dtype,
                    tolerance=(TOLERANCE if tolerance is None else tolerance) if measure else None,
                    inputs=feeds,
                    keep=keep or (),
                    keep_io=keep_io,
                    progress=update,
                )
        if batch is not None and name != size:
            model = model.with_dims({str(name): size})
    for note in notes:
        tell(f"note: {note.message}", "yellow")
    if strip:
        model = model.without_metadata()
    write_model(model, destination, binary=binary, external_data=external_data)


def _size_or_name(text: str) -> int | str:
    return text if text.isidentifier() else int(text)


def _type(text: str) -> TypeProto:
    try:
        return parse_type(text)
    except ParseError as error:
        raise ValueError from error


def simplify(
    path: terminal.ModelPath,
    target: terminal.Target = None,
    output: terminal.Destination = STREAM,
    verify: Annotated[
        bool, Option(help="Whether to run both models first, and write only if they agree.")
    ] = True,
    inputs: terminal.Inputs = None,
    dim: terminal.Dims = None,
    range: terminal.Ranges = None,
    seed: terminal.Seed = 0,
    skip: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A simplification to leave out, such as constant_folding."),
    ] = None,
    max_growth: Annotated[
        int, Option(min=0, metavar="BYTES", help="The most that folding one node may add.")
    ] = MAX_GROWTH,
    external_data: terminal.ExternalData = None,
    binary: terminal.Binary = False,
) -> None:
    """Fold constants and remove needless nodes, keeping the results.

    The counts of operators before and after go to standard error. The inputs, dimensions and
    ranges are for verifying only.
    """
    from modelkit.passes.simplify.simplify import simplify as simplify_model

    destination = choose_destination(target, output, path, in_place=True)
    refuse_overwriting(destination, *files_named(inputs or []))
    sizes, ranges = terminal.parse_dims(dim), terminal.parse_ranges(range)
    skipped = [name for entry in skip or () for name in entry.split(",")]
    model = read_model(path)
    feeds = [read_feeds(inputs, model)] if inputs else None
    with progress(f"Simplifying {label(path)}") as update, catch_warnings(record=True) as notes:
        small = simplify_model(model, skip=skipped, max_growth=max_growth, progress=update)
    for note in dict.fromkeys(str(note.message) for note in notes):
        tell(f"note: {note}", "yellow")
    tell("\n".join(_table(model, small)))
    if verify:
        try:
            with progress("Verifying") as update:
                report = verify_model(
                    small,
                    model,
                    inputs=feeds,
                    dims=sizes,
                    ranges=ranges,
                    seed=seed,
                    progress=update,
                )
        except VerificationError as error:
            tell(str(error), "red")
            tell("The simplified model was not written; --no-verify writes it all the same.")
            raise Exit(FINDING) from None
        tell(str(report), "green")
    write_model(small, destination, binary=binary, external_data=external_data)


def _table(*models: Model) -> Iterator[str]:
    protos = [model.bundle.proto for model in models]
    before, after = (Counter(printable(node.op_type) for node in all_nodes(p)) for p in protos)
    rows = [(name, before[name], after[name]) for name in sorted(before | after)]
    rows.append(("All nodes", before.total(), after.total()))
    old, new = (sum(map(data_size, all_tensors(proto))) for proto in protos)
    rows.append(("Bytes of constants", old, new))
    cells = [("Operator", "Before", "After"), *((n, f"{a:,}", f"{b:,}") for n, a, b in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, first, second in cells:
        yield f"{name:{widths[0]}}  {first:>{widths[1]}}  {second:>{widths[2]}}"


def extract(
    path: terminal.ModelPath,
    target: terminal.Target = None,
    output: terminal.Destination = STREAM,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--from",
            "--input",
            "--inputs",
            "-i",
            metavar="NAME",
            help="A value to start at. By default, the inputs.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option(
            "--to", "--outputs", metavar="NAME", help="A value to end at. By default, the outputs."
        ),
    ] = None,
    binary: terminal.Binary = False,
) -> None:
    """Cut out the part of a model between some of its values."""
    destination = choose_destination(target, output, path)
    if not inputs and not outputs:
        raise UsageError("say where to cut, with --from, --to or both")
    model = read_model(path)
    sides = (_names(side, model.bundle.proto.graph) for side in (inputs, outputs))
    write_model(extract_part(model, *sides), destination, binary=binary)


def _names(entries: list[str] | None, graph: GraphProto) -> list[str] | None:
    """Commas part names, unless a value has the whole entry as its name."""
    known = defined_names(graph)
    lists = ([entry] if entry in known else entry.split(",") for entry in entries or ())
    return [name for names in lists for name in names] or None
