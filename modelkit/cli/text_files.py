"""The text files that `fmt` and `test` are given, by name or by folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from modelkit.cli.models import STREAM, label, read_stdin
from modelkit.cli.terminal import UsageError, emit
from modelkit.errors import StorageError
from modelkit.storage.atomic import writing
from modelkit.storage.files import decode_text, failing_as, is_stream
from modelkit.storage.formats import TEXT, named_format


def is_markdown(path: str) -> bool:
    return path.lower().endswith((".md", ".markdown"))


def text_files(paths: Sequence[str], *, with_markdown: bool) -> list[str]:
    """Each file once. In a folder, hidden names and virtual environments are passed over."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read the folder {error.filename}: {error.strerror}")

    def inside(folder: str) -> Iterator[str]:
        for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            is_foreign = "pyvenv.cfg" in names or os.path.basename(root) == "node_modules"
            is_done = is_foreign or os.path.realpath(root) in walked
            walked.add(os.path.realpath(root))
            folders[:] = [] if is_done else sorted(f for f in folders if not f.startswith("."))
            for name in sorted(names):
                is_wanted = named_format(Path(name)) == TEXT or (
                    with_markdown and is_markdown(name)
                )
                if is_wanted and not name.startswith("."):
                    yield os.path.normpath(os.path.join(root, name))

    files: dict[str, str] = {}
    walked: set[str] = set()  # Links may form a cycle.
    for path in paths:
        for file in inside(path) if os.path.isdir(path) else [path]:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def read_text(path: str) -> str:
    """A file's text, with its line endings and any byte-order mark."""
    if named_format(Path(path)) not in (None, TEXT):
        raise UsageError(f"{path} is not ONNX text; modelkit convert can write it as .onnxtxt")
    with failing_as(f"cannot read {label(path)}"):
        return decode_text(read_stdin() if path == STREAM else Path(path).read_bytes())


def rewrite(path: str, old: str, new: str) -> None:
    """Replace the text that was read from a file, unless the file has been edited since."""
    if path == STREAM:
        emit([new])
        return
    with writing(path) as file:
        file.write(new.encode())
        if not is_stream(Path(path)) and Path(path).read_bytes() != old.encode():
            raise StorageError("it has changed since it was read; run the command again")
