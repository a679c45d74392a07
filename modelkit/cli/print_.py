"""`modelkit print`"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from modelkit.cli import options
from modelkit.cli.models import STREAM, choose_destination, read_model, write_document
from modelkit.cli.terminal import UsageError, has_colour, inert
from modelkit.errors import ParseError
from modelkit.model import comments_of
from modelkit.storage.formats import TEXT, named_format
from modelkit.storage.save import refuse_absent_data
from modelkit.text.printer import model_chunks
from modelkit.text.source import Source

_COLOURED_UP_TO = 200_000


def print_(
    path: options.ModelPath,
    target: options.Target = None,
    output: options.Destination = STREAM,
    short: Annotated[bool, Option("--short", help="Cut large tensors short.")] = False,
    portable: Annotated[bool, Option("--portable", help="Keep to what onnx.parser reads.")] = False,
) -> None:
    """Write a model as ONNX text."""
    output = choose_destination(target, output, path)
    format = named_format(Path(output))
    if format not in (None, TEXT):
        raise UsageError(f"{output} would not load as ONNX text; name a .onnxtxt, or use convert")
    model = read_model(path, needs_weights=not short)
    bundle, comments = model.bundle, comments_of(model)
    chunks: Iterable[str] = model_chunks(bundle, comments, portable=portable, shorten=short)
    if short and format == TEXT:
        chunks = _uncut(list(chunks), output)
    if output != STREAM and (format == TEXT or not short):
        refuse_absent_data(bundle)
    if output == STREAM and has_colour(sys.stdout):
        _show_in_colour(chunks)
    else:
        write_document(chunks, output)


def _uncut(chunks: list[str], output: str) -> list[str]:
    try:
        Source("".join(chunks)).model()
    except ParseError:
        raise UsageError(f"{output} would not load with tensors cut short; name a .txt") from None
    return chunks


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
