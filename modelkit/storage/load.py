"""Load a model from a file or from `onnx_ir`, and map its external data."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from onnx import ModelProto, TensorProto

from modelkit.errors import ModelkitError, StorageError
from modelkit.protos.arrays import as_ir_model
from modelkit.protos.elements import DTYPES, Array
from modelkit.protos.tensors import tensor_type
from modelkit.protos.walk import all_tensors
from modelkit.protos.weights import (
    MAP_ABOVE,
    MAX_INLINE_BYTES,
    MAX_RANK,
    Bundle,
    data_size,
    dense_tensors,
    map_file,
    store_bytes,
    to_bundle,
)
from modelkit.storage.files import (
    BINARY,
    PathLike,
    as_path,
    decode,
    failing_as,
    file_object,
    guess_format,
    is_stream,
    locate_data,
    name_of,
    named_format,
    refuse_stand_in,
)
from modelkit.text.parser import Source


def load(
    path: PathLike | BinaryIO,
    *,
    weights: bool = True,
    on_bad_data: Callable[[StorageError], None] | None = None,
) -> tuple[Bundle, Source | None]:
    """The model in a file and, for ONNX text, its source. External data is read when used.

    Without `weights`, tensors go on referring to their data files. So do those whose data cannot
    be read, if there is an `on_bad_data` to be told.
    """
    if given := file_object(path, "read"):
        return _load_object(given, weights)
    file = as_path(path)
    with failing_as(f"cannot load {file}"):
        while True:
            with open(file, "rb") as stream:
                model, source = _read(stream, file)
                held, errors = _map_external_data(model, file) if weights else ({}, [])
                # A save touches a model's data only after it has replaced the model's file.
                if not is_stream(file) and not _is_at(stream, file):
                    continue
            if errors and on_bad_data:
                on_bad_data(errors[0])
            elif errors:
                raise errors[0]
            return to_bundle(model, held), source


def load_bytes(
    data: bytes | memoryview, name: str, format: str | None = None
) -> tuple[Bundle, Source | None]:
    """The same for bytes, which have no folder to find external data in."""
    with failing_as(f"cannot load {name}"):
        model, source = decode(data, format, name)
        return to_bundle(model), source


def _load_object(stream: BinaryIO, weights: bool) -> tuple[Bundle, Source | None]:
    file = name_of(stream)
    with failing_as(f"cannot load {file}"):
        model, source = decode(stream.read(), named_format(file), str(file))
        try:
            has_folder = _is_at(stream, file)
        except (OSError, AttributeError):  # A member of an archive has a name too.
            has_folder = False
        bundle = with_external_data(model, file) if weights and has_folder else to_bundle(model)
        return bundle, source


def with_external_data(model: ModelProto, file: Path) -> Bundle:
    """A bundle for a proto that the caller gives up, whose data files lie beside `file`."""
    held, errors = _map_external_data(model, file)
    if errors:
        raise errors[0]
    return to_bundle(model, held)


def _read(stream: BinaryIO, file: Path) -> tuple[ModelProto, Source | None]:
    """What one file holds, with its external data left where it is."""
    return decode(_bytes_in(stream), named_format(file), str(file))


def _bytes_in(stream: BinaryIO) -> bytes | memoryview:
    """Parsing a large model from a map of its file saves a copy of its weights."""
    if os.fstat(stream.fileno()).st_size <= MAP_ABOVE:
        return stream.read()
    return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def _is_at(stream: BinaryIO, file: Path) -> bool:
    return os.path.samestat(os.fstat(stream.fileno()), file.stat())


def data_locations(file: Path) -> set[str]:
    """The data files that a model file refers to. Any other file refers to none."""
    try:
        if not file.is_file():
            return set()
        with open(file, "rb") as stream:
            data = _bytes_in(stream)
        # These spare most files a parse, and data files a search.
        could_be_model = named_format(file) or data[:1] == b"\x08" or guess_format(data) != BINARY
        if not could_be_model or not re.search(b"location", data):
            return set()
        tensors = external_tensors(decode(data, named_format(file), str(file))[0])
    except (ModelkitError, OSError):
        return set()
    locations = (os.fsdecode(reference_of(tensor)["location"]) for tensor in tensors)
    return {os.path.normpath(location) for location in locations if "\0" not in location}


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in all_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def reference_of(tensor: TensorProto) -> dict[str, str]:
    """Where an external tensor says that its data is."""
    return {"location": ""} | {entry.key: entry.value for entry in tensor.external_data}


def _map_external_data(
    model: ModelProto, file: Path
) -> tuple[dict[str, Array], list[StorageError]]:
    """Map the data of each external tensor, or else put it inside. Also the failures."""
    weights: dict[str, Array] = {}
    errors: list[StorageError] = []
    tensors = external_tensors(model)
    if not tensors:
        return weights, errors
    holdable = {id(tensor): tensor for tensor in dense_tensors(model)}
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[reference_of(tensor)["location"]] += data_size(tensor)
    mapped = dict(sizes.most_common(_spare_descriptors()))
    contents: dict[str, Array] = {}
    digests: dict[str, str] = {}
    for tensor in tensors:
        reference = reference_of(tensor)
        location = reference["location"]
        try:
            with failing_as(f"the data file {location!r} of tensor {tensor.name!r}"):
                if location not in contents:
                    contents[location] = _contents(locate_data(location, file), location in mapped)
                if checksum := reference.get("checksum"):
                    if location not in digests:
                        digest = hashlib.sha1(contents[location].data, usedforsecurity=False)
                        digests[location] = digest.hexdigest()
                    if str(checksum).lower() != digests[location]:
                        raise StorageError("it does not have the checksum that the model records")
                data = _bytes_of(tensor, reference, contents[location])
        except StorageError as error:
            errors.append(error)
            continue
        if len(data) > MAX_INLINE_BYTES and id(tensor) in holdable and len(tensor.dims) <= MAX_RANK:
            store_bytes(tensor, data, weights)
        else:
            tensor.raw_data = data.tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return weights, errors


def _spare_descriptors() -> int | None:
    """How many files to map. Each takes two descriptors, and the program needs its share too."""
    if sys.platform == "win32":
        return None
    limit = os.sysconf("SC_OPEN_MAX")
    in_use = len(os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else 0
    return max(1, (limit - in_use) * 3 // 8 - 8) if limit > 0 else None


def _contents(file: Path, is_mapped: bool) -> Array:
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        raise StorageError("it is not a regular file")
    with open(file, "rb") as stream:
        is_mapped = is_mapped and status.st_size > MAP_ABOVE
        data = map_file(stream) if is_mapped else np.frombuffer(stream.read(), np.uint8)
    refuse_stand_in(data.data)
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
    if not (isinstance(text, str) and text.isascii() and text.isdigit() and len(text) <= 20):
        raise StorageError(f"the {key} {text[:40]!r} is not a count of bytes")
    return int(text)


# Models of the `onnx_ir` package, which PyTorch's exporter returns. We never import it.


class IrModel(Protocol):
    """An `onnx_ir.Model`, for annotations."""

    ir_version: int

    def graphs(self) -> Any: ...


def from_ir(model: Any) -> Bundle | None:
    """The bundle for an `onnx_ir.Model` or an `ONNXProgram`, or None for anything else."""
    if (model := as_ir_model(model)) is None:
        return None
    ir = sys.modules["onnx_ir"]
    graphs = [*model.graphs(), *model.functions.values()]
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    tensors += (a.value for graph in graphs for node in graph for a in node.attributes.values())
    folders = {Path(t.base_dir) for t in tensors if isinstance(t, ir.ExternalTensor) and t.base_dir}
    proto = ir.serde.serialize_model(model)
    if len(folders) != 1:  # Its data is then absent, as it is from a proto.
        return to_bundle(proto)
    with failing_as("cannot load the external data of the onnx_ir model"):
        return with_external_data(proto, folders.pop() / "model.onnx")
