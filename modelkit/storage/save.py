"""Save a model in one file, or with its large tensors in a data file beside it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import EncodeError

from modelkit.errors import StorageError, require_utf8
from modelkit.protos.tensors import absence_of
from modelkit.protos.weights import PROTOBUF_LIMIT, Bundle, held_key
from modelkit.storage.atomic import file_to_replace, other_users, replacing, working_files
from modelkit.storage.external import Layout, with_progress
from modelkit.storage.files import (
    PathLike,
    as_path,
    failing_as,
    file_object,
    is_stream,
    locate_data,
    name_of,
    with_line_ends_of,
)
from modelkit.storage.formats import BINARY, TEXT, encode, format_of
from modelkit.storage.load import data_locations, external_tensors
from modelkit.text.comments import Comments

EXTERNAL_ABOVE = 2_000_000_000
"""Larger models get a data file. The margin is for runtimes that serialize a model again."""


def save(
    bundle: Bundle,
    path: PathLike | BinaryIO,
    *,
    external_data: bool | PathLike | None = None,
    comments: Comments | None = None,
) -> None:
    """Save atomically. `external_data` is decided by the model's size when it is None."""
    given = file_object(path, "write")
    file = name_of(given) if given else as_path(path)
    format = format_of(file)
    name = as_path(external_data) if isinstance(external_data, str | bytes | os.PathLike) else None
    with failing_as(f"cannot save {file}"):
        refuse_absent_data(bundle)
        size = _size_in_one_file(bundle)
        if external_data is None:
            external_data = size > EXTERNAL_ABOVE
        if not external_data and size > PROTOBUF_LIMIT and format != TEXT:
            raise StorageError("it is over protobuf's limit of 2 GB, so it needs external data")
        layout = Layout(bundle) if external_data else None

        def chunks(bundle: Bundle) -> Iterable[bytes]:
            encoded = encode(bundle, format, comments)
            return encoded if given or format == BINARY else with_line_ends_of(file, encoded)

        if layout and layout.size:
            if given:
                raise StorageError("external data needs a path to be saved beside")
            _save_with_data(layout, file_to_replace(file, has_data=True), name, chunks)
            return
        whole = with_progress(iter(chunks(bundle)), size, file.name)
        if given:
            for chunk in whole:
                given.write(chunk)
        elif is_stream(file):
            with file.open("ab") as stream:
                stream.writelines(whole)
        else:
            with replacing(file_to_replace(file)) as replacement:
                replacement.commit(whole)


def to_bytes(bundle: Bundle) -> bytes:
    """What `save` writes into one binary file."""
    with failing_as("cannot serialize the model"):
        refuse_absent_data(bundle)
        if _size_in_one_file(bundle) > PROTOBUF_LIMIT:
            raise StorageError("it is over protobuf's limit of 2 GB; save it with external data")
        return b"".join(encode(bundle, BINARY))


def _save_with_data(
    layout: Layout, file: Path, asked: Path | None, chunks: Callable[[Bundle], Iterable[bytes]]
) -> None:
    with replacing(file) as replacement:

        def commit(name: str, like: str) -> None:
            data = with_progress(layout.chunks(), layout.size, name)
            replacement.commit(chunks(layout.bundle(name)), name, data, like)

        best = _checked_name(asked, file) if asked else next(replacement.data_names())
        in_use = data_locations(file)
        free = next(name for name in chain([best], replacement.data_names()) if name not in in_use)
        commit(free, like=best)
        if free != best:
            # The earlier model has now let go of the name. Renaming the data would leave a moment
            # when the model is broken, and onnx refuses a hard link, so write it again. If there is
            # no room for that, the model is saved all the same, unless the name was asked for.
            with nullcontext() if asked else suppress(OSError):
                commit(best, like=free)


def _checked_name(asked: Path, model: Path) -> str:
    """The location for a data file that the user has named."""
    name = Path(os.path.normpath(asked)).as_posix()
    require_utf8(name)
    with failing_as(f"the data file {name!r}"):
        if locate_data(name, model) in map(Path.resolve, (model, *working_files(model))):
            raise StorageError("it is the model's own file")
        file_to_replace(model.parent / name)
        for other in other_users(model, {name}).values():
            raise StorageError(f"{other.name} uses it too; choose another name")
    return name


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
