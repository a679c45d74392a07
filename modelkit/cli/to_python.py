"""`modelkit to-python`"""

from __future__ import annotations

import itertools
import os
import re
import zipfile
from pathlib import Path

from modelkit.cli import options
from modelkit.cli.models import (
    STREAM,
    choose_destination,
    read_model,
    refuse_model_suffix,
    write_document,
)
from modelkit.cli.terminal import UsageError
from modelkit.export.python import write_arrays, write_source
from modelkit.export.python_syntax import quoted
from modelkit.storage.atomic import writing
from modelkit.storage.files import is_stream, with_line_ends_of


def to_python(
    path: options.ModelPath, target: options.Target = None, output: options.Destination = STREAM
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
