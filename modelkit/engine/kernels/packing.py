"""Small unsigned codes packed into words, least significant bit first."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from modelkit.engine.checks import as_scalar, normal_axis
from modelkit.engine.registry import kernel
from modelkit.protos.elements import DTYPES, Array, element_name


@kernel("Pack", since=29)
def pack(
    x: Array,
    *,
    axis: int,
    bits: int | None,
    radix: int | None,
    group_size: int | None,
    output_type: int,
) -> Array:
    radix, group_size, width = _grouping(bits, radix, group_size)
    if output_type not in (TensorProto.UINT8, TensorProto.UINT32):
        raise ValueError(f"output_type is uint8 or uint32, not {element_name(output_type)}")
    if int(x.max(initial=0)) >= radix:
        raise ValueError(f"the code {x.max()} is not below {radix}")
    word = DTYPES[output_type]
    digits = _in_groups(np.moveaxis(x, normal_axis(axis, x.ndim), -1), group_size)
    numbers = digits @ _place_values(radix, group_size)
    little_endian = numbers.astype(numbers.dtype.newbyteorder("<"), order="C")[..., None]
    stream = np.unpackbits(little_endian.view(np.uint8), -1, width, bitorder="little")
    data = np.packbits(_joined(stream), -1, bitorder="little")
    words = np.ascontiguousarray(_in_groups(data, word.itemsize)).view(word.newbyteorder("<"))
    return np.moveaxis(words[..., 0].astype(word), -1, axis)


@kernel("Unpack", since=29)
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int,
    bits: int | None,
    radix: int | None,
    group_size: int | None,
) -> Array:
    radix, group_size, width = _grouping(bits, radix, group_size)
    length = as_scalar(count, "count")
    words = np.moveaxis(x, normal_axis(axis, x.ndim), -1)
    groups = -(-length // group_size)
    if length < 0 or words.shape[-1] != -(-groups * width // (8 * x.itemsize)):
        raise ValueError(f"{words.shape[-1]} words do not hold exactly {length} codes")
    data = np.ascontiguousarray(words, x.dtype.newbyteorder("<")).view(np.uint8)
    numbers = bit_fields(data, width)[..., :groups]
    if int(numbers.max(initial=0)) >= radix**group_size:
        raise ValueError(f"{numbers.max()} is not a group of {group_size} codes below {radix}")
    if group_size > 1:
        numbers = _joined(numbers[..., None] // _place_values(radix, group_size) % radix)
    return np.moveaxis(numbers[..., :length].astype(np.uint8), -1, axis)


def bit_fields(data: Array, width: int) -> Array:
    """The bytes of each row, read as consecutive numbers of `width` bits."""
    if 8 % width == 0:
        return _joined(data[..., None] >> np.arange(0, 8, width, dtype=np.uint8) & 2**width - 1)
    stream = np.unpackbits(data, -1, bitorder="little")
    return np.asarray(_in_groups(stream, width) @ _place_values(2, width))


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        if not 1 <= bits <= 8:
            raise ValueError(f"bits must be from 1 to 8, not {bits}")
        return 2**bits, 1, bits
    if bits is not None or radix is None or group_size is None:
        raise ValueError("give either bits, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise ValueError("radix must be from 2 to 256, and radix ** group_size a positive int64")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _place_values(radix: int, count: int) -> Array:
    """In the smallest type that holds any number of `count` digits."""
    return np.array([radix**place for place in range(count)], np.min_scalar_type(radix**count - 1))


def _in_groups(rows: Array, size: int) -> Array:
    """The last axis cut into groups, of which the last is filled up with zeros."""
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % size)])
    return padded.reshape(*rows.shape[:-1], padded.shape[-1] // size, size)


def _joined(groups: Array) -> Array:
    return groups.reshape(*groups.shape[:-2], groups.shape[-2] * groups.shape[-1])
