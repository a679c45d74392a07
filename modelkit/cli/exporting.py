"""Commands that write a model as something else: `print`, `draw` and `to-python`."""

from __future__ import annotations

import itertools
import os
import re
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from modelkit.cli import terminal
from modelkit.cli.files import (
    STREAM,
    choose_destination,
    label,
    read_model,
    refuse_model_suffix,
    write_document,
)
from modelkit.cli.terminal import UsageError, has_colour, inert, progress
from modelkit.errors import ParseError
from modelkit.export.draw import MAX_NODES
from modelkit.export.draw import draw as draw_model
from modelkit.export.python import write_arrays, write_source
from modelkit.export.python_syntax import quoted
from modelkit.model import comments_of
from modelkit.storage.atomic import writing
from modelkit.storage.files import TEXT, is_stream, named_format, with_line_ends_of
from modelkit.storage.save import refuse_absent_data
from modelkit.text.parser import Source
from modelkit.text.printer import model_chunks

_COLOURED_UP_TO = 200_000


def print_(
    path: terminal.ModelPath,
    target: terminal.Target = None,
    output: terminal.Destination = STREAM,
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


_FORMATS = {".mmd": "mermaid", ".mermaid": "mermaid", ".dot": "dot", ".gv": "dot", ".svg": "svg"}


def draw(
    path: terminal.ModelPath,
    target: terminal.Target = None,
    output: terminal.Destination = STREAM,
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


def to_python(
    path: terminal.ModelPath, target: terminal.Target = None, output: terminal.Destination = STREAM
) -> None:
    """Write Python source that builds a model.

    Large weights go beside the output, in a .npz file of the same name. If another file has
    that name, they take a numbered one.
    """
    destination = choose_destination(target, output, path)
    refuse_model_suffix(destination, "name a .py file")
    file = Path(destination)
    if file.is_dir() or file.suffix.lower() == ".npz":
        raise UsageError(f"cannot write {destination}: name a .py file")
    model = read_model(path)
    if destination == STREAM or is_stream(file):
        write_document([write_source(model, None)[0]], destination)
        return
    weights = _weights_file(file)
    source, arrays = write_source(model, weights.name)
    # The source is written first and replaced last, so that a failure leaves the old pair whole.
    with writing(file) as stream:
        stream.writelines(with_line_ends_of(file, [source.encode()]))
        stream.flush()
        if arrays:
            write_arrays(weights, arrays, like=file)
    if not arrays:
        weights.unlink(missing_ok=True)  # Those of the earlier source, which nothing reads now.


def _weights_file(source: Path) -> Path:
    """The first name that is free, or that holds weights which only the earlier source reads."""
    suffixes = (f".{number}.npz" if number else ".npz" for number in itertools.count())
    return next(
        file
        for file in map(source.with_suffix, suffixes)
        if not os.path.lexists(file) or _is_only_for(file, source)
    )


def _is_only_for(weights: Path, source: Path) -> bool:
    mention = f".with_name({quoted(weights.name)})".encode()
    sources = {file.resolve() for file in (source, *source.parent.glob("*.py*"))}
    readable = (file for file in sources if file.is_file() and os.access(file, os.R_OK))
    readers = [file for file in readable if mention in file.read_bytes()]
    if readers != [source.resolve()] or not zipfile.is_zipfile(weights):
        return False
    with zipfile.ZipFile(weights) as archive:
        return all(re.fullmatch(r"w\d+\.npy", name) for name in archive.namelist())
