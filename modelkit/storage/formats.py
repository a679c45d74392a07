"""A model to and from the bytes of one file, in the format that the suffix picks."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, serialization

from modelkit.errors import StorageError
from modelkit.protos.damage import TOO_DEEP, is_too_deep
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import PROTOBUF_LIMIT, Bundle, to_proto
from modelkit.storage.files import decode_text, refuse_other_file
from modelkit.text.comments import Comments
from modelkit.text.printer import model_chunks
from modelkit.text.source import Source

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
