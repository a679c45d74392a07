"""Large tensors, kept beside their proto so that they are neither copied nor changed."""

from __future__ import annotations

import mmap
import os
import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto

from modelkit.errors import BuildKeyError, StorageError, did_you_mean, printable
from modelkit.protos.elements import DTYPES, Array, bit_width, byte_count, element_code
from modelkit.protos.tensors import (
    element_count,
    from_array,
    little_endian,
    tensor_type,
    to_array,
    to_dense,
)
from modelkit.protos.walk import Sample, copy_of, initializers, sampled

# Arrays that keep their values: private copies, and maps of files whose change is noticed.

MAP_ABOVE = 2**20
"""A file of no more bytes than this is read into memory, where nothing can change it."""

_TICK = 0.02  # Longer than a step of the clock that Linux stamps files with.


class MappedFile:
    """The file behind a memory map, and its status when the map was first relied on."""

    def __init__(self, stream: BinaryIO) -> None:
        self._path, self._descriptor = os.path.abspath(stream.name), os.dup(stream.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        # A second write within one tick would leave the times as they are.
        if 0 <= (age := time.time() - self._status.st_ctime) < _TICK:
            time.sleep(_TICK - age)

    def has_changed(self) -> bool:
        old, new = self._status, os.fstat(self._descriptor)
        if (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns):
            return True
        if old.st_ctime_ns == new.st_ctime_ns:
            return False
        # `cp -p` sets the time of a write back. Only a new name, mode or owner is as innocent.
        if _metadata(old) == _metadata(new) and self._is_at_its_path(new):
            return True
        self._status = new
        return False

    def require_unchanged(self) -> None:
        if self.has_changed():
            raise StorageError(
                f"{printable(self._path)} has changed since weights were mapped from it; "
                "load them again"
            )

    def _is_at_its_path(self, status: os.stat_result) -> bool:
        return os.path.exists(self._path) and os.path.samestat(status, os.stat(self._path))


_FILES: weakref.WeakKeyDictionary[Any, MappedFile] = weakref.WeakKeyDictionary()


class _Private(np.ndarray[Any, Any]):
    """The owner of a copy. Only read-only buffers of it are given out."""


def map_file(stream: BinaryIO) -> Array:
    """A file's bytes as read-only uint8, which `mapped_files` traces back to it."""
    memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    _FILES[memory] = MappedFile(stream)
    return np.frombuffer(memory, np.uint8)


def mapped_files(arrays: Iterable[Array]) -> set[MappedFile]:
    owners = (_memory_chain(array)[-1] for array in arrays) if _FILES else ()
    return {_FILES[owner] for owner in owners if isinstance(owner, mmap.mmap) and owner in _FILES}


def require_unchanged(arrays: Iterable[Array]) -> None:
    for file in mapped_files(arrays):
        file.require_unchanged()


def unchanging(array: Array) -> Array:
    """An array with these values that cannot change unnoticed: this one, or else a copy."""
    chain = _memory_chain(array)
    # An unpickled array may be a writeable view of `bytes`.
    is_frozen = not any(part.flags.writeable for part in chain if isinstance(part, np.ndarray))
    if is_frozen and (isinstance(chain[-1], bytes | _Private) or _is_watched(chain)):
        return array
    return _private_copy(array)


def detached(array: Array) -> Array:
    """A read-only array to give to a user. A change to a mapped file could not be refused there."""
    array = _private_copy(array) if mapped_files([array]) else array.view()
    array.flags.writeable = False
    return array


def _private_copy(array: Array) -> Array:
    # Of an axis that is broadcast, one row is enough.
    distinct = array[(*(slice(None if step else 1) for step in array.strides), ...)]
    copy = _Private(distinct.shape, array.dtype)
    copy[...] = distinct
    copy.flags.writeable = False
    # Behind a read-only buffer, no view of the copy can be made writeable again.
    sealed = np.frombuffer(copy.reshape(-1).view(np.uint8).data, array.dtype)
    return np.broadcast_to(sealed.reshape(copy.shape), array.shape)


def _is_watched(chain: list[Any]) -> bool:
    """Whether the memory is a read-only map of a known file. A large `np.memmap` makes it known."""
    memory = chain[-1]
    if not isinstance(memory, mmap.mmap) or not memoryview(memory).readonly:
        return False
    path = next((part.filename for part in chain if isinstance(part, np.memmap)), None)
    if path and memory not in _FILES and len(memory) > MAP_ABOVE:
        with suppress(OSError), open(path, "rb") as stream:
            if _inode_of(memory) == os.fstat(stream.fileno()).st_ino:  # The path may be reused.
                _FILES[memory] = MappedFile(stream)
    return memory in _FILES and not _FILES[memory].has_changed()


def _inode_of(memory: mmap.mmap) -> int | None:
    """Only Linux tells which file a map is of."""
    address = np.frombuffer(memory, np.uint8).ctypes.data
    with open("/proc/self/maps", "rb") as maps:
        for span, _, _, _, inode, *_ in map(bytes.split, maps):
            start, end = (int(part, 16) for part in span.split(b"-"))
            if start <= address < end:
                return int(inode)
    return None


def _metadata(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _memory_chain(array: Array) -> list[Any]:
    """An array, what it is a view of, and so on to the owner of the memory."""
    chain: list[Any] = [array]
    # NumPy's stride tricks put a plain object with a `base` between two arrays.
    while (base := getattr(chain[-1], "base", getattr(chain[-1], "obj", None))) is not None:
        chain.append(base)
    return chain


# Large tensors are kept beside their proto so that they are neither copied nor limited to 2 GB.
# Each is external data whose location starts with `#`, which is onnx's own mark for data
# in memory. The location is its key in a `Weights` mapping. Keys are unique across models, so two
# mappings merge with `|`, and a key never leaves the process in a file or a public proto.

Weights = Mapping[str, Array]
"""Read-only arrays by key: a tensor's elements, or its packed bytes if they are under 8 bits."""

MAX_INLINE_BYTES = 1024
"""Tensors of more bytes than this are external. Inference reads smaller ones from the proto."""

PROTOBUF_LIMIT = 2**31 - 1
MAX_RANK = 64  # NumPy's limit.

# Marks a tensor whose `data_location` was set, to the default, so that it comes back exactly.
_EXPLICIT = "#explicit"


class Bundle(NamedTuple):
    """A whole model. Nothing changes either part, so bundles share them freely."""

    proto: ModelProto
    weights: Weights


def external_key(tensor: TensorProto) -> str | None:
    """The key of an external tensor, or None for any other."""
    if tensor.data_location == TensorProto.EXTERNAL and tensor.external_data:
        entry = tensor.external_data[0]
        if entry.key == "location" and entry.value.startswith("#held-"):
            return entry.value
    return None


def dense_tensors(model: ModelProto, sample: Sample | None = None) -> Iterator[TensorProto]:
    """The tensors that may be external: dense initializers and the values of Constant nodes."""
    for _, (nodes, tensors) in sampled(model, sample):
        yield from tensors
        for node in nodes:
            if node.op_type == "Constant":
                yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def data_size(tensor: TensorProto) -> int:
    """The bytes that a tensor's values take when packed."""
    if tensor.data_type == TensorProto.STRING or tensor.data_type not in DTYPES:
        return sum(map(len, tensor.string_data))
    return byte_count(tensor.data_type, element_count(tensor))


def store_bytes(tensor: TensorProto, data: Array, weights: dict[str, Array]) -> None:
    """Make `tensor` refer to `data`, its packed bytes as read-only uint8, in place of its own."""
    if bit_width(tensor.data_type) >= 8:
        data = little_endian(data.view(DTYPES[tensor.data_type])).reshape(tuple(tensor.dims))
    _refer(tensor, data, weights)


def store(array: Array, name: str, weights: dict[str, Array]) -> TensorProto:
    """The tensor for an array, external if it is large. One that could change is copied."""
    if array.dtype == object or array.nbytes <= MAX_INLINE_BYTES:
        return from_array(array, name)
    tensor = TensorProto(name=name, data_type=element_code(array.dtype), dims=array.shape)
    if bit_width(tensor.data_type) < 8:
        array = np.frombuffer(from_array(array).raw_data, np.uint8)
    _refer(tensor, unchanging(array), weights)
    return tensor


def external_array(key: str, weights: Weights) -> Array:
    """The data of an external tensor. Whatever uses its values gets them here."""
    require_unchanged([weights[key]])
    return weights[key]


def read(tensor: TensorProto, weights: Weights) -> Array:
    """The values of a tensor, external or not. The array may be read-only."""
    key = external_key(tensor)
    if key is None or key not in weights:
        return to_array(tensor)
    array = external_array(key, weights)
    if bit_width(tensor.data_type) >= 8:
        return array
    packed = array.tobytes()
    return to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=packed))


def embed(tensor: TensorProto, weights: Weights) -> None:
    """Put an external tensor's data back inside it."""
    key = external_key(tensor)
    if key is None or key not in weights:
        return
    array = external_array(key, weights)
    if all(entry.key != _EXPLICIT for entry in tensor.external_data):
        tensor.ClearField("data_location")
    else:
        tensor.data_location = TensorProto.DEFAULT
    tensor.ClearField("external_data")
    tensor.raw_data = little_endian(array).tobytes()


def to_bundle(
    model: ModelProto, weights: Weights | None = None, sample: Sample | None = None
) -> Bundle:
    """A bundle for a proto that the caller gives up. It keeps only the weights that are used."""
    kept: dict[str, Array] = {}
    moved = False
    for tensor in dense_tensors(model, sample):
        if not tensor.data_location and len(tensor.raw_data) <= MAX_INLINE_BYTES:
            continue
        key = external_key(tensor)
        if key is not None and weights and key in weights:
            kept[key] = weights[key]
        elif _is_large(tensor) and len(data := tensor.raw_data) == data_size(tensor):
            store_bytes(tensor, np.frombuffer(data, np.uint8), kept)
            moved = True
    # Protobuf frees a cleared field only with the whole message.
    return Bundle(copy_of(model) if moved else model, kept)


def to_proto(bundle: Bundle) -> ModelProto:
    """A new proto with all its data inside it."""
    model = copy_of(bundle.proto)
    if bundle.weights:
        for tensor in dense_tensors(model):
            embed(tensor, bundle.weights)
    return model


def _is_large(tensor: TensorProto) -> bool:
    return (
        tensor.HasField("raw_data")
        and tensor.data_type != TensorProto.STRING
        and data_size(tensor) > MAX_INLINE_BYTES
        and tensor.data_type in DTYPES
        and min(tensor.dims, default=0) > 0
        and len(tensor.dims) <= MAX_RANK
        and tensor.data_location != TensorProto.EXTERNAL
        and not tensor.external_data
    )


def _refer(tensor: TensorProto, array: Array, weights: dict[str, Array]) -> None:
    key = f"#held-{os.urandom(12).hex()}"
    weights[key] = array.view(np.ndarray)
    weights[key].flags.writeable = False
    explicit = tensor.HasField("data_location") and tensor.data_location == TensorProto.DEFAULT
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=key)
    if explicit:
        tensor.external_data.add(key=_EXPLICIT, value="1")


class Initializers(Mapping[str, Array]):
    """Read-only arrays by name, each read when it is asked for. A sparse one comes as dense."""

    def __init__(self, bundle: Bundle) -> None:
        self._tensors, self._weights = weights_of(bundle.proto.graph), bundle.weights

    def __getitem__(self, name: str) -> Array:
        require_weight(name, self._tensors)
        tensor = self._tensors[name]
        if isinstance(tensor, TensorProto):
            return detached(read(tensor, self._weights))
        return detached(to_dense(tensor))

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        entries = (f"{name!r}: {tensor_type(tensor)}" for name, tensor in self._tensors.items())
        return f"{{{', '.join(entries)}}}"


def weights_of(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    """The initializers, and the sparse Constants that the builder writes for sparse ones."""
    constants = (node for node in graph.node if node.op_type == "Constant" and node.output)
    return initializers(graph) | {
        node.output[0]: attribute.sparse_tensor
        for node in constants
        for attribute in node.attribute
        if attribute.HasField("sparse_tensor")
    }


def require_weight(name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = did_you_mean(str(name), map(str, known))
        raise BuildKeyError(f"the main graph has no initializer {name!r}{hint}")
