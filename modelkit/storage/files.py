"""What loading and saving both know: paths, file formats, and how a failure is worded."""

from __future__ import annotations

import codecs
import errno
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, cast

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, serialization

from modelkit.errors import BuildTypeError, StorageError, printable
from modelkit.protos.damage import TOO_DEEP, is_too_deep
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import PROTOBUF_LIMIT, Bundle, to_proto
from modelkit.text.comments import Comments
from modelkit.text.parser import Source
from modelkit.text.printer import model_chunks
from modelkit.text.scanner import usual_line_ending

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


# A model to and from the bytes of one file, in the format that the suffix picks.

BINARY, TEXT = "protobuf", "onnxtxt"

_SYNTAX_ERRORS = (json_format.Error, text_format.Error, ValueError, RecursionError)


def named_format(path: Path) -> str | None:
    """onnx's name for the format that a file's suffix stands for, if it stands for one."""
    return serialization.registry.get_format_from_file_extension(path.suffix.lower())


def format_of(path: Path) -> str:
    """The format in which a model is saved to a file."""
    return named_format(path) or BINARY


def guess_format(data: bytes | memoryview) -> str:
    """The format of a file that has no suffix to tell it."""
    # Text has no need of the low bytes that number and size protobuf's fields.
    if min(data[:256], default=0) < ord("\t"):
        return BINARY
    start = bytes(data[:256]).removeprefix(codecs.BOM_UTF8).lstrip()
    return "json" if start[:1] == b"{" else "textproto" if start[:11] == b"ir_version:" else TEXT


def decode(
    data: bytes | memoryview, format: str | None, name: str
) -> tuple[ModelProto, Source | None]:
    """The model in a file's bytes and, for ONNX text, the source that locates its parts."""
    if not data:
        raise StorageError("it is empty")
    refuse_other_file(data)
    if format is None:
        with suppress(StorageError):
            return _decode_binary(data), None
        format = guess_format(data)
    if format == BINARY:
        return _decode_binary(data), None
    is_binary = guess_format(data) == BINARY
    advice = "a binary model needs the suffix .onnx" if is_binary else "save it as UTF-8"
    text = decode_text(data, advice).removeprefix("\ufeff")
    if format == TEXT:
        source = Source(text, name)
        return source.model(), source
    try:
        model = serialization.registry.get(format).deserialize_proto(text, ModelProto())
    except _SYNTAX_ERRORS as error:
        raise StorageError(f"it is not a model in {format}: {_first_line(error)}") from None
    if not model.HasField("graph"):
        raise StorageError("it holds no graph")
    return model, None


def encode(bundle: Bundle, format: str, comments: Comments | None = None) -> Iterable[bytes]:
    """The bytes of a file that holds the whole bundle."""
    if is_too_deep(bundle.proto):
        raise StorageError(TOO_DEEP)
    if not bundle.proto.HasField("graph"):
        raise StorageError("the model has no graph, so it would not load")
    if format == BINARY and _lacks_imports(bundle.proto):
        raise StorageError("the model has no opset imports, so it would not load")
    if format == TEXT:
        return (chunk.encode() for chunk in model_chunks(bundle, comments))
    model = to_proto(bundle) if bundle.weights else bundle.proto
    try:
        binary = model.SerializeToString()
    except (EncodeError, ValueError):
        binary = None
    if binary is None or len(binary) > PROTOBUF_LIMIT:
        raise StorageError("the parts that cannot be external data pass protobuf's limit of 2 GB")
    return [binary if format == BINARY else _encode_exactly(model, binary, format)]


def _decode_binary(data: bytes | memoryview) -> ModelProto:
    if len(data) > PROTOBUF_LIMIT:
        raise StorageError("it is over protobuf's limit of 2 GB, so it is not an ONNX model")
    try:
        model = ModelProto.FromString(data)  # type: ignore[arg-type]
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise StorageError(TOO_DEEP) from None
        model = ModelProto()
    if not model.HasField("graph"):
        if guess_format(data) != BINARY:
            raise StorageError(
                "it is not a binary ONNX model; text needs the suffix .onnxtxt, .json or .textproto"
            )
        raise StorageError("it is truncated or corrupt, or not an ONNX model")
    # The imports follow the graph, so a file that was cut between the two still parses.
    if _lacks_imports(model):
        raise StorageError("it is truncated, or was written with no opset imports")
    return model


def _lacks_imports(model: ModelProto) -> bool:
    return model.ir_version >= 3 and not model.opset_import


def _encode_exactly(model: ModelProto, binary: bytes, format: str) -> bytes:
    """Protobuf's text formats drop some things without a word, so read the result back."""
    serializer = serialization.registry.get(format)
    try:
        data: bytes = serializer.serialize_proto(model)
        if serializer.deserialize_proto(data, ModelProto()).SerializeToString() == binary:
            return data
        known = copy_of(model)
        known.DiscardUnknownFields()
        is_known = known.ByteSize() == len(binary)
        cause = "the bits of a NaN or of a name" if is_known else "fields from a newer onnx"
    except (*_SYNTAX_ERRORS, TypeError) as error:
        cause = _first_line(error)
    raise StorageError(f"{format} cannot hold this model exactly ({cause}); save it as .onnx")


def _first_line(error: Exception) -> str:
    """The JSON reader starts with a clause for each field on the way to the cause."""
    return re.sub(r"Failed to parse \w+ field: ", "", str(error)).partition("\n")[0][:200]
