"""`modelkit to-python`"""

from __future__ import annotations

import itertools
import os
import re
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import modelkit
from modelkit.cli import options
from modelkit.cli.models import (
    STREAM,
    read_model,
    refuse_model_suffix,
    refuse_overwriting,
    write_document,
)
from modelkit.cli.terminal import UsageError
from modelkit.export.python_syntax import quoted
from modelkit.storage.atomic import writing
from modelkit.storage.files import is_stream


def to_python(
    path: options.ModelPath, target: options.Target = None, output: options.Destination = STREAM
) -> None:
    """Write Python source that builds a model.

    Large weights go beside the output, in a .npz file of the same name. If another file has
    that name, they take a numbered one.
    """
    destination = options.one_destination(target, output)
    refuse_overwriting(destination, path)
    refuse_model_suffix(destination, "name a .py file")
    file = Path(destination)
    if file.is_dir() or file.suffix.lower() == ".npz":
        raise UsageError(f"cannot write {destination}: name a .py file")
    model = read_model(path)
    if destination == STREAM or is_stream(file):
        write_document([modelkit.to_python(model)], destination)
        return
    weights = _weights_file(file)
    # The weights wait in a folder of their own, so that a failure leaves the earlier pair whole.
    with writing(file) as stream, TemporaryDirectory(prefix=".", dir=file.parent) as folder:
        staged = Path(folder, weights.name)
        stream.write(modelkit.to_python(model, weights=staged).encode())
        stream.flush()
        if has_weights := staged.exists():
            os.replace(staged, weights)
    if not has_weights:
        weights.unlink(missing_ok=True)  # Those of the earlier source, which nothing reads now.


def _weights_file(source: Path) -> Path:
    """The first name that is free, or that holds the weights of the source being replaced."""
    earlier = source.read_bytes() if source.is_file() else b""
    suffixes = (f".{number}.npz" if number else ".npz" for number in itertools.count())
    return next(
        file
        for file in map(source.with_suffix, suffixes)
        if not os.path.lexists(file) or _is_weights_of(file, earlier)
    )


def _is_weights_of(file: Path, source: bytes) -> bool:
    if f".with_name({quoted(file.name)})".encode() not in source or not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return all(re.fullmatch(r"w\d+\.npy", name) for name in archive.namelist())
