"""Models and documents, from and to paths or the standard streams."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from modelkit.cli.terminal import UsageError, emit
from modelkit.model import Model, from_bundle, load
from modelkit.storage.formats import BINARY, encode
from modelkit.storage.load import load_bytes
from modelkit.text.printer import model_chunks

STREAM = "-"


def read_model(path: str) -> Model:
    return from_bundle(*load_bytes(read_stdin(), label(path))) if path == STREAM else load(path)


def read_stdin() -> bytes:
    if sys.stdin is None or sys.stdin.closed:
        raise UsageError("standard input can be read only once")
    with sys.stdin:
        return sys.stdin.buffer.read()


def label(path: str) -> str:
    return "<stdin>" if path == STREAM else path


def write_model(
    model: Model, path: str, *, binary: bool = False, external_data: bool | None = None
) -> None:
    """A file has the format of its suffix. Standard output gets text, unless `binary`."""
    if path != STREAM:
        model.save(path, external_data=external_data)
    elif external_data:
        raise UsageError("external data needs a file to be written beside")
    elif not binary:
        emit(model_chunks(model.bundle))
    elif sys.stdout.isatty():
        raise UsageError("a binary model cannot be written to a terminal")
    else:
        sys.stdout.buffer.writelines(encode(model.bundle, BINARY))


def write_document(chunks: Iterable[str], path: str) -> None:
    if path == STREAM:
        emit(chunks)
    else:
        with Path(path).open("wb") as file:
            file.writelines(chunk.encode("utf-8", "backslashreplace") for chunk in chunks)


def refuse_overwriting(output: str, *sources: str) -> None:
    """For output that is not the model: a slip of the hand must not destroy a file that is read."""
    if output != STREAM and os.path.exists(output):
        for source in filter(os.path.exists, sources):
            if os.path.samefile(output, source):
                raise UsageError(f"the output would overwrite {source}")
