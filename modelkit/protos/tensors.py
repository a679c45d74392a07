"""Dense and sparse tensor protos, to and from arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from modelkit.errors import BuildTypeError, BuildValueError, require_utf8
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import (
    DTYPES,
    Array,
    bit_width,
    byte_count,
    element_code,
    element_name,
    is_numpy_own,
)
from modelkit.protos.metadata import Metadata, noted
from modelkit.protos.types import TensorType

TOO_MANY = 2**63

_PLAIN_CODES = {
    dtype.newbyteorder("<"): code
    for code, dtype in DTYPES.items()
    if is_numpy_own(dtype) and not dtype.hasobject
}
"""The element types whose arrays are `raw_data` as they stand."""


def tensor(
    values: Any,
    dtype: Any = None,
    *,
    name: str = "",
    shape: Sequence[int] | None = None,
    raw: bool = True,
    doc: str = "",
    metadata: Metadata | None = None,
) -> TensorProto:
    """Make a `TensorProto` from lists, scalars, arrays, strings, or another tensor.

    Args:
        values: Also anything that offers `__array__` or DLPack. `bytes` with a numeric `dtype`
            and a `shape` are packed data.
        dtype: The element type. By default an array's own, and for Python's numbers float32 or
            int64. Floats are rounded to it, and saturate in types of 8 bits or fewer.
        name: The tensor's name.
        shape: A shape to give the values.
        raw: Whether the values go into `raw_data`, or else into the typed field.
        doc: Its doc string.
        metadata: Its metadata entries.

    Raises:
        BuildError: A value does not fit `dtype`, or the values do not fill `shape`.

    Example:
        >>> mk.tensor([-8, 7, 1], mk.int4).raw_data
        b'x\\x01'
    """
    require_utf8(name)
    if isinstance(values, TensorProto):
        values, name = to_array(values), name or values.name
    elif isinstance(values, bytes | bytearray | memoryview):
        values = _from_bytes(bytes(values), dtype, shape)
    array = as_array(values, dtype)
    if shape is not None:
        if math.prod(_sizes(shape)) != array.size:
            raise BuildValueError(f"{array.size} values do not fill the shape {list(shape)}")
        array = array.reshape(shape)
    return noted(from_array(array, name, raw=raw), doc, metadata)


def from_array(array: Array, name: str = "", *, raw: bool = True) -> TensorProto:
    """The proto for an array that already has one of ONNX's element types, bit for bit."""
    if code := _PLAIN_CODES.get(array.dtype):  # As numpy_helper gives it, at a third of the cost.
        proto = TensorProto(dims=array.shape, data_type=code, raw_data=array.tobytes())
        if name:
            proto.name = name
    elif array.dtype.kind in "OU":
        proto = TensorProto(data_type=TensorProto.STRING, dims=array.shape, name=name or None)
        proto.string_data.extend(map(encode_text, array.flat))
        return proto
    else:
        proto = numpy_helper.from_array(array.astype(array.dtype.newbyteorder("=")), name)
    if not raw:
        getattr(proto, helper.tensor_dtype_to_field(proto.data_type)).extend(
            _typed_items(array, proto).tolist()
        )
        proto.ClearField("raw_data")
    return proto


def to_array(proto: TensorProto) -> Array:
    """The values of a tensor whose data is inside it. The array may be read-only."""
    label = f"tensor {proto.name!r}" if proto.name else "a tensor"
    if proto.data_location == TensorProto.EXTERNAL:
        raise BuildValueError(absence_of(proto))
    if proto.data_type not in DTYPES:
        raise BuildValueError(f"{label} has no values: it is of {element_name(proto.data_type)}")
    if min(proto.dims[:], default=0) < 0:  # NumPy would take it for a size to work out.
        raise BuildValueError(f"{label} has a negative size in {proto.dims[:]}")
    try:
        if proto.data_type == TensorProto.STRING:
            strings = [decode_text(item) for item in proto.string_data]
            return np.array(strings, dtype=object).reshape(tuple(proto.dims))
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError) as error:
        raise BuildValueError(f"the data of {label} is malformed: {error}") from None


def absence_of(proto: TensorProto) -> str:
    """What to say when the data of an external tensor is needed, and was not loaded."""
    location = next((e.value for e in proto.external_data if e.key == "location"), "")
    return (
        f"the data of tensor {proto.name!r} is in the external file {location!r}, which was not "
        "loaded; open the model with mk.load(path)"
    )


def element_count(proto: TensorProto) -> int:
    """How many elements a tensor declares, up to a number that is too many for any."""
    return max(0, min(math.prod(proto.dims[:]), TOO_MANY))


def tensor_type(proto: TensorProto | SparseTensorProto) -> TensorType:
    """The type of a tensor, or of the dense tensor that a sparse one describes."""
    element = proto.data_type if isinstance(proto, TensorProto) else proto.values.data_type
    return TensorType(element, tuple(proto.dims))


def sparse_tensor(
    values: Any, indices: Any = None, shape: Sequence[int] | None = None, *, name: str = ""
) -> SparseTensorProto:
    """Make a `SparseTensorProto`.

    Args:
        values: The stored values. Given alone, a dense array or a SciPy sparse array.
        indices: For each value, its linear index or its coordinates, in any order.
        shape: The shape of the dense tensor.
        name: The tensor's name.

    Raises:
        BuildError: An index is repeated or out of range, or the counts differ.

    Example:
        >>> mk.to_value(mk.sparse_tensor([5, 7], [2, 0], shape=[3]))
        array([7, 0, 5])
    """
    require_utf8(name)
    if isinstance(values, TensorProto):
        values, name = to_array(values), name or values.name
    if indices is None and shape is None:
        values, indices, shape = _stored_entries(values)
    if indices is None or shape is None:
        raise BuildTypeError("a sparse tensor needs both indices and a shape, or neither")
    sizes = _sizes(shape)
    if not sizes or not 0 < math.prod(sizes) < 2**63:
        raise BuildValueError(f"ONNX does not allow a sparse tensor of shape {sizes}")
    items = as_array(values)
    places = as_array(to_array(indices) if isinstance(indices, TensorProto) else indices, np.int64)
    _refuse_mismatch(items, places, sizes)
    linear = _linear_indices(places, sizes)
    order = np.argsort(linear, kind="stable")
    repeats = np.flatnonzero(np.diff(linear[order]) == 0)
    if repeats.size:
        raise BuildValueError(f"duplicate index {places[order[repeats[0]]].tolist()}")
    return helper.make_sparse_tensor(
        from_array(items[order], name), from_array(places[order]), sizes
    )


def to_dense(proto: SparseTensorProto) -> Array:
    """The dense array that a sparse tensor describes."""
    items, sizes = to_array(proto.values), _sizes(proto.dims[:])
    if items.size:
        places = as_array(to_array(proto.indices), np.int64)
        _refuse_mismatch(items, places, sizes)
    try:
        dense = np.zeros(sizes, items.dtype)
    except (MemoryError, ValueError):
        raise BuildValueError(f"{tensor_type(proto)} is too large to hold in memory") from None
    if items.dtype == object:
        dense[...] = ""
    if items.size:
        dense.reshape(-1)[_linear_indices(places, sizes)] = items
    return dense


def little_endian(array: Array) -> Array:
    """An array whose bytes are in the order of `raw_data`."""
    return array if array.dtype.isnative == (sys.byteorder == "little") else array.byteswap()


def encode_text(text: str | bytes) -> bytes:
    try:
        return text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise BuildValueError(f"{text[:80]!r} is not UTF-8, and stands for no bytes") from None


def decode_text(data: bytes) -> str:
    """ONNX strings need not be UTF-8. Stray bytes become surrogates, and encode back the same."""
    return data.decode("utf-8", "surrogateescape")


def _sizes(shape: Sequence[int]) -> list[int]:
    sizes = as_array(shape, np.int64)
    if sizes.ndim != 1 or (sizes < 0).any():
        raise BuildValueError(f"a tensor's shape is a list of sizes, not {shape!r}")
    return [int(size) for size in sizes]


def _from_bytes(data: bytes, dtype: Any, shape: Sequence[int] | None) -> Array | bytes:
    code = TensorProto.STRING if dtype is None and shape is None else element_code(dtype)
    if code == TensorProto.STRING:
        return data
    if shape is None:
        raise BuildValueError("packed bytes need a shape")
    needed = byte_count(code, math.prod(_sizes(shape)))
    if len(data) != needed:
        described = TensorType(code, tuple(shape))
        raise BuildValueError(f"{described} takes {needed} bytes, not {len(data)}")
    return to_array(TensorProto(data_type=code, dims=shape, raw_data=data))


def _typed_items(array: Array, packed: TensorProto) -> Array:
    """What the typed field holds: numbers, bit patterns of small floats, or packed bytes."""
    if bit_width(packed.data_type) in (2, 4):
        return np.frombuffer(packed.raw_data, np.uint8)
    flat = array.ravel()
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    if flat.dtype.kind in "iu" or flat.itemsize > 2:
        return flat
    return flat.view(f"u{flat.itemsize}")


def _stored_entries(values: Any) -> tuple[Array, Array, tuple[int, ...]]:
    if hasattr(values, "tocoo"):
        matrix = values.tocoo(copy=True)
        matrix.sum_duplicates()
        return matrix.data, np.ravel_multi_index(matrix.coords, matrix.shape), matrix.shape
    dense = as_array(values)
    flat = dense.ravel()
    if flat.dtype == object:
        stored = flat.astype(bool)
    else:  # Judged by bits, so that -0.0 is kept.
        stored = np.asarray(flat.view(np.uint8).reshape(flat.size, flat.itemsize).any(axis=1))
    return flat[stored], np.flatnonzero(stored), dense.shape


def _refuse_mismatch(items: Array, places: Array, sizes: list[int]) -> None:
    shapes = [items.shape, (*items.shape, len(sizes))] if sizes else [items.shape]
    if items.ndim != 1 or places.shape not in shapes:
        raise BuildValueError(
            f"a sparse tensor of rank {len(sizes)} needs n values and n or n x {len(sizes)} "
            f"indices, not shapes {list(items.shape)} and {list(places.shape)}"
        )


def _linear_indices(places: Array, sizes: list[int]) -> Array:
    limits = np.array([math.prod(sizes)] if places.ndim == 1 else sizes)
    rows = places.reshape(len(places), len(limits))
    outside = ((rows < 0) | (rows >= limits)).any(axis=1)
    if outside.any():
        raise BuildValueError(f"index {places[outside][0].tolist()} is out of range for {sizes}")
    return places if places.ndim == 1 else np.asarray(np.ravel_multi_index(tuple(rows.T), sizes))
