"""`modelkit draw`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from modelkit.cli import options
from modelkit.cli.models import (
    STREAM,
    choose_destination,
    label,
    read_model,
    refuse_model_suffix,
    write_document,
)
from modelkit.cli.terminal import UsageError, progress
from modelkit.export.draw import MAX_NODES
from modelkit.export.draw import draw as draw_model

_FORMATS = {".mmd": "mermaid", ".mermaid": "mermaid", ".dot": "dot", ".gv": "dot", ".svg": "svg"}


def draw(
    path: options.ModelPath,
    target: options.Target = None,
    output: options.Destination = STREAM,
    format: Annotated[
        str | None,
        Option(
            "--format",
            "-f",
            metavar="FORMAT",
            help="mermaid, dot or svg. By default that of the output's suffix, or mermaid.",
        ),
    ] = None,
    mark: Annotated[
        list[str] | None, Option(metavar="NAME", help="Mark the node that makes this value.")
    ] = None,
    max_nodes: Annotated[
        int, Option(min=0, help="Fold a graph that has more nodes; 0 never folds.")
    ] = MAX_NODES,
    depth: Annotated[int | None, Option(min=0, help="Open this many levels of scope.")] = None,
) -> None:
    """Draw a model, as Mermaid, DOT or SVG."""
    destination = choose_destination(target, output, path)
    refuse_model_suffix(destination, "name a .mmd, .dot or .svg")
    format = format or format_of(destination)
    if _FORMATS.get(Path(destination).suffix.lower(), format) != format:
        raise UsageError(f"the suffix of {destination} is not that of the format {format}")
    model = read_model(path, needs_weights=False)
    with progress(f"Drawing {label(path)}"):
        picture = draw_model(model, format, mark=mark, max_nodes=max_nodes or None, depth=depth)
    write_document([picture], destination)


def format_of(path: str) -> str:
    suffix = ".mmd" if path == STREAM else Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise UsageError(f"cannot draw {path}: the suffix is one of {', '.join(_FORMATS)}")
    return _FORMATS[suffix]
