"""`modelkit convert`"""

from __future__ import annotations

import warnings
from enum import StrEnum
from typing import Annotated

from onnx import TensorProto, TypeProto
from typer import Option

from modelkit.cli import options
from modelkit.cli.models import (
    STREAM,
    choose_destination,
    read_model,
    refuse_overwriting,
    write_model,
)
from modelkit.cli.terminal import UsageError, progress, tell
from modelkit.cli.values import files_named, read_feeds
from modelkit.errors import ParseError
from modelkit.text import parse_type


class Precision(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT = "float32"


def convert(
    path: options.ModelPath,
    target: options.Target = None,
    output: options.Destination = STREAM,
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
    external_data: options.ExternalData = None,
    binary: options.Binary = False,
) -> None:
    """Change a model's format, opset, inputs, dimensions, batch size or precision.

    The output's suffix picks the format: .onnx, .onnxtxt, .json or .textproto.
    """
    destination = choose_destination(target, output, path, in_place=True)
    refuse_overwriting(destination, *files_named(sample or []))
    if (keep or not keep_io) and not precision:
        raise UsageError("--keep and --no-keep-io need --precision")
    if batch is None and (batch_axis is not None or (sample and not precision)):
        raise UsageError("--batch-axis needs --batch, and --sample needs --batch or --precision")
    sizes = options.parse_pairs(dim, _size_or_name, "--dim N=1")
    types = options.parse_pairs(inputs, _type, "--input 'x=float[N,3,224,224]'")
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
            from modelkit.passes.batch.free import with_batch

            size = int(batch) if batch.removeprefix("-").isdecimal() else batch
            with progress("Freeing the batch"):
                # Another fixed size comes last, so that the sample still fits.
                name = "new_batch" if isinstance(size, int) and size > 0 else size
                model = with_batch(model, name, axis=batch_axis, inputs=feeds)
        if precision:
            from modelkit.passes.precision.convert import with_precision

            with progress(f"Converting to {precision}"):
                dtype = TensorProto.DataType.Value(precision.name)
                model = with_precision(model, dtype, keep=keep or (), inputs=feeds, keep_io=keep_io)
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
