"""`modelkit convert`"""

from __future__ import annotations

from typing import Annotated

from onnx import TypeProto
from typer import Option

from modelkit.cli import options
from modelkit.cli.models import STREAM, read_model, refuse_overwriting, write_model
from modelkit.errors import ParseError
from modelkit.text import parse_type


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
    inline_functions: Annotated[
        bool, Option("--inline-functions", help="Replace each call by the function's nodes.")
    ] = False,
    external_data: options.ExternalData = None,
    binary: options.Binary = False,
) -> None:
    """Change a model's format, opset, inputs or dimensions.

    The output's suffix picks the format: .onnx, .onnxtxt, .json or .textproto.
    """
    destination = options.one_destination(target, output)
    refuse_overwriting(destination, path, in_place=True)
    sizes = options.parse_pairs(dim, _size_or_name, "--dim N=1")
    types = options.parse_pairs(inputs, _type, "--input 'x=float[N,3,224,224]'")
    model = read_model(path)
    if inline_functions:
        model = model.inline_functions()
    if types:
        model = model.with_inputs(types)
    if sizes:
        model = model.with_dims(sizes)
    if opset is not None:
        model = model.with_opset(opset)
    write_model(model, destination, binary=binary, external_data=external_data)


def _size_or_name(text: str) -> int | str:
    return text if text.isidentifier() else int(text)


def _type(text: str) -> TypeProto:
    try:
        return parse_type(text)
    except ParseError as error:
        raise ValueError from error
