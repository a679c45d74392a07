"""Save a model in one file, or with its large tensors in a data file beside it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from google.protobuf.message import EncodeError

from modelkit.errors import StorageError
from modelkit.protos.tensors import absence_of
from modelkit.protos.weights import PROTOBUF_LIMIT, Bundle, held_key
from modelkit.storage.atomic import file_to_replace, replacing
from modelkit.storage.external import Layout, with_progress
from modelkit.storage.files import PathLike, as_path, failing_as, is_stream
from modelkit.storage.formats import BINARY, TEXT, encode, format_of
from modelkit.storage.load import external_tensors
from modelkit.text.comments import Comments

EXTERNAL_ABOVE = 2_000_000_000
"""Larger models get a data file. The margin is for runtimes that serialize a model again."""


def save(
    bundle: Bundle,
    path: PathLike,
    *,
    external_data: bool | None = None,
    comments: Comments | None = None,
) -> None:
    """Save atomically. `external_data` is decided by the model's size when it is None."""
    file = as_path(path)
    format = format_of(file)
    with failing_as(f"cannot save {file}"):
        refuse_absent_data(bundle)
        size = _size_in_one_file(bundle)
        if external_data is None:
            external_data = size > EXTERNAL_ABOVE
        if not external_data and size > PROTOBUF_LIMIT and format != TEXT:
            raise StorageError("it is over protobuf's limit of 2 GB, so it needs external data")
        layout = Layout(bundle) if external_data else None
        if layout and layout.size:
            _save_with_data(layout, file_to_replace(file, has_data=True), format, comments)
            return
        chunks = with_progress(iter(encode(bundle, format, comments)), size, file.name)
        if is_stream(file):
            with file.open("ab") as stream:
                stream.writelines(chunks)
        else:
            with replacing(file_to_replace(file)) as replacement:
                replacement.commit(chunks)


def to_bytes(bundle: Bundle) -> bytes:
    """What `save` writes into one binary file."""
    with failing_as("cannot serialize the model"):
        refuse_absent_data(bundle)
        if _size_in_one_file(bundle) > PROTOBUF_LIMIT:
            raise StorageError("it is over protobuf's limit of 2 GB; save it with external data")
        return b"".join(encode(bundle, BINARY))


def _save_with_data(layout: Layout, file: Path, format: str, comments: Comments | None) -> None:
    with replacing(file) as replacement:

        def commit(name: str) -> None:
            data = with_progress(layout.chunks(), layout.size, name)
            replacement.commit(encode(layout.bundle(name), format, comments), name, data)

        best = next(replacement.data_names())
        free = next(name for name in replacement.data_names() if name not in replacement.in_use)
        commit(free)
        if free != best:
            # The earlier model has now let go of the usual name. Renaming the data would leave a
            # moment when the model is broken, and onnx refuses a hard link, so write it again.
            # If there is no room for that, the model is saved all the same.
            with suppress(OSError):
                commit(best)


def refuse_absent_data(bundle: Bundle) -> None:
    """A copy of a model whose external data was not loaded would have lost those weights."""
    for tensor in external_tensors(bundle.proto):
        if held_key(tensor) not in bundle.weights:
            raise StorageError(absence_of(tensor))


def _size_in_one_file(bundle: Bundle) -> int:
    """About how many bytes the binary model takes."""
    keys = map(held_key, external_tensors(bundle.proto))
    size = sum(bundle.weights[key].nbytes for key in keys if key)
    try:
        return size + bundle.proto.ByteSize()
    except (EncodeError, ValueError):  # Protobuf cannot even measure what is over its limit.
        return size + PROTOBUF_LIMIT + 1
