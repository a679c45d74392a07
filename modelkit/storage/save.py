"""Save a model: in one file, with external data, or as a backend test case."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, TensorProto

from modelkit.errors import BuildValueError, StorageError, printable, require_utf8
from modelkit.protos.containers import mapping, optional, sequence
from modelkit.protos.elements import DTYPES, Array, bit_width
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.tensors import absence_of, from_array, little_endian, sparse_tensor, to_array
from modelkit.protos.types import OptionalType, SequenceType, SparseType, Type
from modelkit.protos.walk import Body, all_nodes, bodies, copy_of
from modelkit.protos.weights import (
    MAX_INLINE_BYTES,
    PROTOBUF_LIMIT,
    Bundle,
    data_size,
    external_array,
    external_key,
    require_unchanged,
)
from modelkit.storage.atomic import file_to_replace, other_users, replacing, working_files, writing
from modelkit.storage.files import (
    BINARY,
    TEXT,
    PathLike,
    as_path,
    encode,
    failing_as,
    file_object,
    format_of,
    is_stream,
    locate_data,
    name_of,
    with_line_ends_of,
)
from modelkit.storage.load import data_locations, external_tensors
from modelkit.text.comments import Comments

# Lay a model's large tensors out in a data file, and stream them.

CHUNK_BYTES = 2**24
PROGRESS_ABOVE = 2**28

# A runtime can map a tensor that starts on a page. Small ones are not worth the padding.
_PAGE, _CACHE_LINE = 4096, 64
_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")

_Chunk = TypeVar("_Chunk", bytes, memoryview)


class Layout:
    """A model whose large tensors have each been given a place in one data file."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = Bundle(copy_of(bundle.proto), bundle.weights)
        self._arrays: dict[Hashable, tuple[int, Array]] = {}
        self._moved: list[TensorProto] = []
        self.size = 0
        for tensor in _movable_tensors(self._bundle.proto):
            if _is_worth_moving(tensor):
                key = external_key(tensor)
                with suppress(BuildValueError):  # Malformed data stays in the model, as it is.
                    self._move(
                        tensor, external_array(key, bundle.weights) if key else _as_external(tensor)
                    )

    def bundle(self, location: str) -> Bundle:
        """The rest of the model, which refers to the data file by this name."""
        for tensor in self._moved:
            tensor.external_data[0].value = location
        return self._bundle

    def chunks(self) -> Iterator[memoryview]:
        """The bytes of the data file. No more than a chunk is copied at a time."""
        end = 0
        for offset, array in self._arrays.values():
            yield memoryview(bytes(offset - end))
            step = max(1, CHUNK_BYTES // array.itemsize)
            items = array.reshape(-1) if array.flags.c_contiguous else array.flat
            for start in range(0, array.size, step):
                chunk = items[start : start + step]
                yield little_endian(chunk).view(np.uint8).data
            end = offset + array.nbytes
        require_unchanged(array for _, array in self._arrays.values())

    def _move(self, tensor: TensorProto, array: Array) -> None:
        identity = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if identity not in self._arrays:  # Tensors that share their memory share their place.
            alignment = _PAGE if array.nbytes >= 16 * _PAGE else _CACHE_LINE
            offset = self.size + -self.size % alignment
            self._arrays[identity] = offset, array
            self.size = offset + array.nbytes
        for field in ("raw_data", "external_data", *_TYPED_FIELDS):
            tensor.ClearField(field)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location")
        tensor.external_data.add(key="offset", value=str(self._arrays[identity][0]))
        tensor.external_data.add(key="length", value=str(array.nbytes))
        self._moved.append(tensor)


def with_progress(chunks: Iterator[_Chunk], size: int, name: str) -> Iterator[_Chunk]:
    """The same chunks, with a bar on standard error if it is a terminal and they are many."""
    if size <= PROGRESS_ABOVE or not (sys.stderr and sys.stderr.isatty()):
        yield from chunks
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(f"Saving {printable(name)}", total=size)
        for chunk in chunks:
            yield chunk
            bar.advance(task, len(chunk))


def _movable_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The tensors for which `onnx.load` looks for external data, which leaves out training.

    onnx's inference cannot read external data, so the integers that it needs are left out too.
    """
    needed = _read_by_inference(model)

    def may_move(tensor: TensorProto, names: Iterable[str]) -> bool:
        is_integer = tensor.data_type in (TensorProto.INT32, TensorProto.INT64)
        return not is_integer or needed.isdisjoint(names)

    for body in bodies(model.graph):
        assert isinstance(body, GraphProto)
        yield from (tensor for tensor in body.initializer if may_move(tensor, [tensor.name]))
    roots: list[Body] = [model.graph, *model.functions]
    for root in roots:
        for node in all_nodes(root):
            if node.op_type == "Constant":
                values = (attribute.t for attribute in node.attribute if attribute.HasField("t"))
                yield from (tensor for tensor in values if may_move(tensor, node.output))


def _read_by_inference(model: ModelProto) -> set[str]:
    """The names of the values that may be long, and whose data decides a shape or is checked."""
    nodes = list(all_nodes(model))
    places = {"Split": slice(1, 2), "SplitToSequence": slice(1, 2), "OneHot": slice(1)}
    needed = {name for n in nodes if n.op_type in places for name in n.input[places[n.op_type]]}
    functions = {function_key(function): function for function in model.functions}
    # A call or an Identity passes the need on to its own inputs.
    passes = [
        pair
        for node in nodes
        if (callee := functions.get(callee_key(node))) or node.op_type == "Identity"
        for pair in zip(callee.input if callee else node.output, node.input, strict=False)
    ]
    while more := {outer for inner, outer in passes if inner in needed} - needed:
        needed |= more
    return needed


def _is_worth_moving(tensor: TensorProto) -> bool:
    is_packed = tensor.data_type in DTYPES and tensor.data_type != TensorProto.STRING
    return is_packed and data_size(tensor) > MAX_INLINE_BYTES and not tensor.HasField("segment")


def _as_external(tensor: TensorProto) -> Array:
    """The data of a tensor that is inside its proto, in the form of an external one."""
    array = to_array(tensor)
    if bit_width(tensor.data_type) < 8:
        return np.frombuffer(from_array(array).raw_data, np.uint8)
    return array


# Save a model in one file, or with its large tensors in a data file beside it.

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
        if external_key(tensor) not in bundle.weights:
            raise StorageError(absence_of(tensor))


def _size_in_one_file(bundle: Bundle) -> int:
    """About how many bytes the binary model takes."""
    keys = map(external_key, external_tensors(bundle.proto))
    size = sum(bundle.weights[key].nbytes for key in keys if key)
    try:
        return size + bundle.proto.ByteSize()
    except (EncodeError, ValueError):  # Protobuf cannot even measure what is over its limit.
        return size + PROTOBUF_LIMIT + 1


# The folders of onnx's backend tests: `model.onnx`, and `test_data_set_N/input_K.pb` beside it.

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
