"""`modelkit print`"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Option

from modelkit.cli import options
from modelkit.cli.models import STREAM, read_model, refuse_overwriting, write_document
from modelkit.cli.terminal import UsageError, has_colour, inert
from modelkit.text.printer import model_chunks

_COLOURED_UP_TO = 200_000


def print_(
    path: options.ModelPath,
    target: options.Target = None,
    output: options.Destination = STREAM,
    short: Annotated[bool, Option("--short", help="Cut large tensors short.")] = False,
    portable: Annotated[bool, Option("--portable", help="Keep to what onnx.parser reads.")] = False,
) -> None:
    """Write a model as ONNX text."""
    output = options.one_destination(target, output)
    refuse_overwriting(output, path)
    if output.lower().endswith((".onnx", ".json", ".textproto")):
        raise UsageError(f"{output} would not load as ONNX text; name a .onnxtxt, or use convert")
    chunks = model_chunks(read_model(path).bundle, portable=portable, shorten=short)
    if output == STREAM and has_colour(sys.stdout):
        _show_in_colour(chunks)
    else:
        write_document(chunks, output)


def _show_in_colour(chunks: Iterable[str]) -> None:
    from pygments import highlight
    from pygments.formatters import TerminalFormatter

    from modelkit.text.highlight import OnnxLexer

    start = ""
    remaining = map(inert, chunks)
    for chunk in remaining:
        start += chunk
        if len(start) > _COLOURED_UP_TO:
            sys.stdout.write(start)
            sys.stdout.writelines(remaining)
            return
    sys.stdout.write(highlight(start, OnnxLexer(), TerminalFormatter()))
