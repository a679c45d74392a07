"""What loading and saving both know about paths, and how a failure is worded."""

from __future__ import annotations

import errno
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, cast

from modelkit.errors import BuildTypeError, StorageError, printable
from modelkit.text.excerpts import usual_line_ending

PathLike = str | os.PathLike[str]

_LONGEST_PATH = 4096
_SAMPLE_BYTES = 2**16
_ABILITIES = {"read": "readable", "write": "writable"}
_NO_PATH = r"^\x08|[\0\ud800-\udc7f\udd00-\udfff]"  # How a model starts, or what has no bytes.

_STAND_INS = {
    rb"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull` to get the real file",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[ >]|head>)": (
        "it is a web page (HTML), as a download gives for a wrong link or a missing login"
    ),
}
_OTHER_FILES = {
    pattern: f"it is {kind}, not an ONNX model"
    for pattern, kind in {
        rb"....ORTM": "in onnxruntime's own ORT format",
        rb"....TFL3": "a TensorFlow Lite model",
        rb"GGUF[\x01-\x08]\0": "a GGUF file",
        rb'....\0\0\0\0\{"': "a safetensors file",
        rb"PK\x03\x04": "a zip archive, such as .npz, .pt or .keras",
        rb"\x80[\x02-\x05][\x8a\x95c}\](]": "a Python pickle",
        rb"\x93NUMPY": "a NumPy array",
        rb"\x89HDF": "an HDF5 file",
        rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "a compressed file",
        rb"\x89PNG|\xff\xd8\xff": "an image",
        rb"(\xef\xbb\xbf)?\s*<\?xml": "an XML document",
    }.items()
}
_UTF16 = {
    rb"\xff\xfe|\xfe\xff|([\t-~]\0){8}|(\0[\t-~]){8}": (
        "it is UTF-16 text, as PowerShell's `>` writes; save it as UTF-8"
    )
}


class MissingFileError(StorageError, FileNotFoundError):
    """A model, its data or its folder does not exist."""


def as_path(path: Any) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise BuildTypeError(f"expected a path, not {type(path).__name__}") from None
    if not text or len(text) > _LONGEST_PATH or re.search(_NO_PATH, text):
        shown = repr(text) if len(text) <= 60 else f"{text[:60]!r}..."
        advice = "; for a model's bytes, use mk.Model.from_bytes" if isinstance(path, bytes) else ""
        raise StorageError(f"{shown} is not a file name{advice}")
    return Path(text)


def file_object(file: object, method: str) -> BinaryIO | None:
    """The argument itself, if it is a file object with this method and not a path."""
    if isinstance(file, io.TextIOBase):
        raise BuildTypeError('a model needs a binary file; open it with "rb" or "wb"')
    if isinstance(file, io.IOBase) and (file.closed or not getattr(file, _ABILITIES[method])()):
        raise StorageError(f"cannot {method} the file: it is closed, or open in another mode")
    return cast(BinaryIO, file) if hasattr(file, method) else None


def name_of(stream: BinaryIO) -> Path:
    name = getattr(stream, "name", None)
    return Path(os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else "<file>")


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


def refuse_stand_in(data: bytes | memoryview) -> None:
    """Say so if a download left these bytes in place of the real file."""
    _refuse_by_start(data, _STAND_INS)


def refuse_other_file(data: bytes | memoryview) -> None:
    """Say what a file is, if its first bytes show that it is no model."""
    _refuse_by_start(data, _STAND_INS | _OTHER_FILES | _UTF16)


def decode_text(data: bytes | memoryview, advice: str = "save it as UTF-8") -> str:
    """The text in a file's bytes, with its line ends and any byte-order mark."""
    _refuse_by_start(data, _UTF16)
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise StorageError(f"byte {error.start} is not UTF-8 text; {advice}") from None


def read_text(file: Path) -> str:
    with failing_as(f"cannot read {file}"):
        return decode_text(file.read_bytes())


def with_line_ends_of(file: Path, chunks: Iterable[bytes]) -> Iterable[bytes]:
    """Text, with the line ends of the file that it will replace."""
    if not file.is_file() or is_stream(file) or not os.access(file, os.R_OK):
        return chunks
    with open(file, "rb") as stream:
        start = stream.read(_SAMPLE_BYTES).decode("latin-1")
    ending = "\n" if "\0" in start else usual_line_ending(start)
    return (chunk.replace(b"\n", ending.encode()) for chunk in chunks)


def _refuse_by_start(data: bytes | memoryview, causes: dict[bytes, str]) -> None:
    for pattern, cause in causes.items():
        if re.match(pattern, data[:256], re.DOTALL):
            raise StorageError(cause)


def locate_data(location: str, model: Path) -> Path:
    """The real file at a location. A model must not be able to read just any file."""
    if not isinstance(location, str) or not location or "\0" in location:
        raise StorageError("it is not a file name")
    if PureWindowsPath(location).anchor:  # This knows the roots of both kinds of system.
        raise StorageError("it is an absolute path, which may lead outside the model's folder")
    if Path(os.path.normpath(location)).parts[:1] == ("..",):
        raise StorageError("it is outside the model's folder")
    real = Path(os.path.realpath(model.parent / location))
    if not real.is_relative_to(model.parent.resolve()) and not _is_blob_of(real, model):
        raise StorageError("it is a link that leads outside the model's folder")
    return real


def is_hub_blob(real: Path) -> bool:
    """Whether a file is in the store of a Hugging Face cache, which many links share."""
    if real.parent.name == "blobs":
        return (real.parent.parent / "snapshots").is_dir()
    store = real.parent.parent
    return store.name == "blobs" and any(store.parent.glob("*--*/snapshots"))


def _is_blob_of(real: Path, model: Path) -> bool:
    """Whether `model` is in a snapshot of the Hugging Face cache, and `real` in its store.

    A snapshot's files are links to the repository's `blobs`, which may link on to the cache's.
    """
    repositories = (f.parent for f in model.parent.resolve().parents if f.name == "snapshots")
    return any(
        real.parent == repository / "blobs" or real.parent.parent == repository.parent / "blobs"
        for repository in repositories
    )
