"""The folders of onnx's backend tests: `model.onnx`, and `test_data_set_N/input_K.pb` beside it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import EncodeError

from modelkit.errors import StorageError
from modelkit.protos.containers import mapping, optional, sequence
from modelkit.protos.tensors import from_array, sparse_tensor
from modelkit.protos.types import OptionalType, SequenceType, SparseType, Type
from modelkit.protos.weights import Bundle
from modelkit.storage.atomic import writing
from modelkit.storage.files import PathLike, as_path, failing_as
from modelkit.storage.save import save

DataSet = tuple[Mapping[str, Any], Mapping[str, Any]]
"""The inputs and the outputs of one run, by name and in order."""


def save_case(
    bundle: Bundle, path: PathLike, data_sets: Sequence[DataSet], types: Mapping[str, Type]
) -> None:
    folder = as_path(path)
    with failing_as(f"cannot save a test case in {folder}"):
        files = {
            folder / f"test_data_set_{number}" / f"{role}_{position}.pb": _encode(name, x, types)
            for number, data_set in enumerate(data_sets)
            for role, values in zip(("input", "output"), data_set, strict=True)
            for position, (name, x) in enumerate(values.items())
        }
        folder.mkdir(parents=True, exist_ok=True)
        save(bundle, folder / "model.onnx")
        for link in filter(Path.is_symlink, folder.glob("test_data_set_*")):
            link.unlink()  # What it leads to is another case's.
        for file, data in files.items():
            file.parent.mkdir(exist_ok=True)
            with writing(file) as stream:
                stream.write(data)
        # A runner would take what is left of an earlier case for a part of this one.
        for data_set in folder.glob("test_data_set_*/"):
            present = {*numbered(data_set, "input"), *numbered(data_set, "output")}
            for file in present - files.keys():
                file.unlink()
            with suppress(OSError):
                data_set.rmdir()


def numbered(data_set: Path, role: str) -> list[Path]:
    """The files of a data set's inputs or outputs, in order."""
    matches = (re.fullmatch(rf"{role}_([0-9]+)\.pb", file.name) for file in data_set.iterdir())
    return [data_set / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]


def _encode(name: str, value: Any, types: Mapping[str, Type]) -> bytes:
    proto = _proto(value, types[name])
    (proto.values if isinstance(types[name], SparseType) else proto).name = name
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError):
        raise StorageError(f"{name!r} is over protobuf's limit of 2 GB") from None


def _proto(value: Any, type: Type) -> Any:
    if isinstance(type, OptionalType):
        return optional(None if value is None else _proto(value, type.item))
    if isinstance(value, list):
        item = type.item if isinstance(type, SequenceType) else type
        return sequence([_proto(each, item) for each in value])
    if isinstance(value, dict):
        return mapping(value)
    return sparse_tensor(value) if isinstance(type, SparseType) else from_array(value)
