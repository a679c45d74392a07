"""Load a model, and map its external data."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import ModelProto, TensorProto

from modelkit.errors import ModelkitError, StorageError
from modelkit.protos.elements import DTYPES, Array
from modelkit.protos.tensors import tensor_type
from modelkit.protos.walk import all_tensors
from modelkit.protos.weights import (
    HOLD_ABOVE,
    Bundle,
    data_size,
    hold_bytes,
    holdable_tensors,
    to_bundle,
)
from modelkit.storage.files import PathLike, as_path, failing_as, is_hub_blob, refuse_pointer
from modelkit.storage.formats import decode, format_of, guess_format
from modelkit.text.source import Source

_MAP_ABOVE = 2**20
"""A larger model is parsed from a map of its file, which saves a copy of its weights."""


def load(path: PathLike) -> tuple[Bundle, Source | None]:
    """The model in a file and, for ONNX text, its source. External data is read when used."""
    file = as_path(path)
    with failing_as(f"cannot load {file}"):
        model, source = read_proto(file)
        return to_bundle(model, _map_external_data(model, file)), source


def load_bytes(data: bytes, name: str) -> tuple[Bundle, Source | None]:
    """The same for binary or text from a stream, which has no folder to find external data in."""
    with failing_as(f"cannot load {name}"):
        model, source = decode(data, guess_format(data), name)
        return to_bundle(model), source


def read_proto(file: Path) -> tuple[ModelProto, Source | None]:
    """What one file holds, with its external data left where it is."""
    is_large = file.is_file() and file.stat().st_size > _MAP_ABOVE
    return decode(_map(file).data if is_large else file.read_bytes(), format_of(file), str(file))


def data_locations(file: Path) -> set[str]:
    """The data files that a model file refers to. Any other file refers to none."""
    try:
        if not file.is_file() or not re.search(b"location", _map(file).data):  # Spares a parse.
            return set()
        tensors = external_tensors(read_proto(file)[0])
    except (ModelkitError, OSError):
        return set()
    locations = (os.fsdecode(reference_of(tensor)["location"]) for tensor in tensors)
    return {os.path.normpath(location) for location in locations if "\0" not in location}


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in all_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def reference_of(tensor: TensorProto) -> dict[str, str]:
    """Where an external tensor says that its data is."""
    return {"location": ""} | {entry.key: entry.value for entry in tensor.external_data}


def _map_external_data(model: ModelProto, file: Path) -> dict[str, Array]:
    """Make each external tensor a held one, or else put its data inside it."""
    weights: dict[str, Array] = {}
    tensors = external_tensors(model)
    if not tensors:
        return weights
    holdable = {id(tensor): tensor for tensor in holdable_tensors(model)}
    maps: dict[str, Array] = {}
    for tensor in tensors:
        reference = reference_of(tensor)
        location = reference["location"]
        with failing_as(f"the data file {location!r} of tensor {tensor.name!r}"):
            if location not in maps:
                maps[location] = _map(_locate(location, file))
            data = _bytes_of(tensor, reference, maps[location])
        if len(data) > HOLD_ABOVE and id(tensor) in holdable:
            hold_bytes(tensor, data, weights)
        else:
            tensor.raw_data = data.tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return weights


def _locate(location: str, model: Path) -> Path:
    """The real file at a location. A model must not be able to read just any file."""
    if not isinstance(location, str) or not location or "\0" in location:
        raise StorageError("it is not a file name")
    if PureWindowsPath(location).anchor:  # This knows the roots of both kinds of system.
        raise StorageError("it is an absolute path, which may lead outside the model's folder")
    if Path(os.path.normpath(location)).parts[:1] == ("..",):
        raise StorageError("it is outside the model's folder")
    real = Path(os.path.realpath(model.parent / location))
    if not real.is_relative_to(model.parent.resolve()) and not is_hub_blob(real, model):
        raise StorageError("it is a link that leads outside the model's folder")
    return real


def _map(file: Path) -> Array:
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise StorageError("it is not a regular file")
    if not status.st_size:  # An empty file cannot be mapped.
        return np.frombuffer(b"", np.uint8)
    data = np.memmap(file, np.uint8, "r").view(np.ndarray)
    refuse_pointer(data.data)
    return data


def _bytes_of(tensor: TensorProto, reference: dict[str, str], data: Array) -> Array:
    type = tensor_type(tensor)
    is_packed = tensor.data_type in DTYPES and tensor.data_type != TensorProto.STRING
    if not is_packed or min(tensor.dims, default=0) < 0:
        raise StorageError(f"external data cannot hold {type}")
    size, offset = data_size(tensor), _count(reference, "offset")
    if (length := _count(reference, "length")) not in (0, size):
        raise StorageError(f"{type} takes {size} bytes, but the length is given as {length}")
    if offset + size > len(data):
        raise StorageError(
            f"it is too short (truncated?): it has {len(data)} bytes, and needs {offset + size}"
        )
    return data[offset : offset + size]


def _count(reference: dict[str, str], key: str) -> int:
    text = reference.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise StorageError(f"the {key} {text[:40]!r} is not a count of bytes")
    return int(text)
