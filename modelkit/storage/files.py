"""What loading and saving both know about paths, and how a failure is worded."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelkit.errors import BuildTypeError, StorageError, printable

PathLike = str | os.PathLike[str]

_LONGEST_PATH = 4096


class MissingFileError(StorageError, FileNotFoundError):
    """A model, its data or its folder does not exist."""


def as_path(path: PathLike) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise BuildTypeError(f"expected a path, not {type(path).__name__}") from None
    if not text or len(text) > _LONGEST_PATH or re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", text):
        shown = repr(text) if len(text) <= 60 else f"{text[:60]!r}..."
        raise StorageError(f"{shown} is not a file name")
    return Path(text)


def is_stream(file: Path) -> bool:
    """Whether a path is a pipe, a device or an open descriptor, such as /dev/stdout."""
    is_descriptor = re.fullmatch(r"/dev(/fd)?|/proc/\d+/fd", os.path.realpath(file.parent))
    return file.exists() and not file.is_dir() and (bool(is_descriptor) or not file.is_file())


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    """Report any failure inside as a `StorageError` that reads `action: cause`."""
    try:
        yield
    except (StorageError, OSError) as error:
        code, cause = getattr(error, "errno", None), getattr(error, "strerror", None) or error
        kind = MissingFileError if code == errno.ENOENT else StorageError
        failure = kind(printable(f"{action}: {cause}"))
        failure.errno = code  # type: ignore[attr-defined]
        raise failure from None


def refuse_pointer(data: bytes | memoryview) -> None:
    """Say so if a file with these bytes only stands in for the real one."""
    if bytes(data[:64]).startswith(b"version https://git-lfs"):
        raise StorageError("it is a Git LFS pointer; run `git lfs pull` to get the real file")


def is_hub_blob(real: Path, model: Path) -> bool:
    """Whether `model` is in a snapshot of the Hugging Face cache, and `real` in its store.

    A snapshot's files are links to the repository's `blobs`, which may link on to the cache's.
    """
    for folder in model.parent.resolve().parents:
        if folder.name == "snapshots":
            repository = folder.parent
            if (
                real.parent == repository / "blobs"
                or real.parent.parent == repository.parent / "blobs"
            ):
                return True
    return False
