"""`modelkit extract`"""

from __future__ import annotations

from typing import Annotated

from onnx import GraphProto
from typer import Option

from modelkit.cli import options
from modelkit.cli.models import STREAM, choose_destination, read_model, write_model
from modelkit.cli.terminal import UsageError
from modelkit.passes.extract import extract as extract_part
from modelkit.protos.walk import defined_names


def extract(
    path: options.ModelPath,
    target: options.Target = None,
    output: options.Destination = STREAM,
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
    binary: options.Binary = False,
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
