"""Packed codes, and the block formats of GGML that DequantizePacked reads."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.engine.checks import as_scalar, normal_axis
from modelkit.engine.registry import kernel
from modelkit.errors import did_you_mean
from modelkit.protos.elements import DTYPES, Array, element_code, element_name, kind_of

# Small unsigned codes packed into words, least significant bit first.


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


# DequantizePacked: the block formats of GGML, as onnx's docs/DequantizePacked.md defines them.
# A format is a record of fields and a function from an array of such records to float32 values. The
# order of the multiplications is part of the definition, since each one rounds.

_Decoder = Callable[[Array], Any]

_FORMATS: dict[str, tuple[int, str, _Decoder]] = {}
"""For each format: the elements in a block, its fields as `name:type*count`, and its decoder."""

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@kernel("DequantizePacked", since=29)
def dequantize_packed(x: Array, *, format: str, shape: list[int], output_dtype: int) -> Array:
    if format not in _FORMATS:
        raise ValueError(f"there is no format {format}{did_you_mean(format, _FORMATS)}")
    target = DTYPES[element_code(output_dtype)]
    if kind_of(target) != "f" or target.itemsize == 1:
        raise ValueError(f"cannot dequantize to {element_name(output_dtype)}")
    elements, fields, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ValueError(f"the shape {shape} does not end in whole blocks of {elements}")
    record = _record(fields)
    needed = math.prod(shape) // elements * record.itemsize
    if x.shape != (needed,):
        raise ValueError(f"the shape {shape} takes a vector of {needed} bytes in {format}")
    if not needed:
        return np.zeros(shape, target)
    values: Array = decode(np.ascontiguousarray(x).view(record))
    return values.reshape(shape).astype(target, copy=False)


def _format(name: str, elements: int, fields: str) -> Callable[[_Decoder], _Decoder]:
    def register(decode: _Decoder) -> _Decoder:
        _FORMATS[f"gguf:{name}"] = (elements, fields, decode)
        return decode

    return register


def _record(fields: str) -> np.dtype[Any]:
    parts = (field.replace("*", ":").split(":") for field in fields.split())
    return np.dtype([(name, f"<{code}", (int(n[0]) if n else 1,)) for name, code, *n in parts])


def _times(*factors: Any) -> Array:
    """The product from left to right. Each factor has one value for each equal part of a block."""
    product: Array = factors[0].astype(np.float32)
    for factor in factors[1:]:
        parts = factor.reshape(*product.shape, -1).astype(np.float32)
        product = _flat(product[..., None] * parts)
    return product


def _plus(values: Array, offsets: Array) -> Array:
    return _flat(values.reshape(*offsets.shape, -1) + offsets[..., None].astype(np.float32))


def _flat(blocks: Array) -> Array:
    return blocks.reshape(len(blocks), -1)


def _planes(data: Array, width: int, run: int) -> Array:
    """Each run of bytes gives its lowest `width` bits, byte by byte, then the next bits up."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return _flat(data.reshape(len(data), -1, 1, run) >> shifts & 2**width - 1).astype(np.int16)


def _fields(words: Array, width: int, count: int) -> Array:
    """The lowest `count` fields of each word."""
    shifts = np.arange(0, width * count, width, dtype=words.dtype)
    return _flat(words[..., None] >> shifts & 2**width - 1).astype(np.int16)


def _lookup(table: tuple[int, ...], codes: Array) -> Array:
    return np.array(table, np.int8)[codes]


# One scale for a block


@_format("q4_0", 32, "d:f2 q:u1*16")
def _q4_0(b: Array) -> Array:
    return _times(b["d"], _planes(b["q"], 4, 16) - 8)


@_format("q4_1", 32, "d:f2 min:f2 q:u1*16")
def _q4_1(b: Array) -> Array:
    return _plus(_times(b["d"], _planes(b["q"], 4, 16)), b["min"])


def _five_bits(b: Array) -> Any:
    return _planes(b["q"], 4, 16) | _fields(b["high"], 1, 8) << 4


@_format("q5_0", 32, "d:f2 high:u1*4 q:u1*16")
def _q5_0(b: Array) -> Array:
    return _times(b["d"], _five_bits(b) - 16)


@_format("q5_1", 32, "d:f2 min:f2 high:u1*4 q:u1*16")
def _q5_1(b: Array) -> Array:
    return _plus(_times(b["d"], _five_bits(b)), b["min"])


@_format("q8_0", 32, "d:f2 q:i1*32")
@_format("q8_1", 32, "d:f2 sum:f2 q:i1*32")
@_format("q8_k", 256, "d:f4 q:i1*256 sums:i2*16")
def _q8(b: Array) -> Array:
    return _times(b["d"], b["q"])


@_format("q1_0", 128, "d:f2 q:u1*16")
def _q1_0(b: Array) -> Array:
    return _times(b["d"], 2 * _fields(b["q"], 1, 8) - 1)


@_format("q2_0", 64, "d:f2 q:u1*16")
def _q2_0(b: Array) -> Array:
    return _times(b["d"], _fields(b["q"], 2, 4) - 1)


@_format("iq4_nl", 32, "d:f2 q:u1*16")
def _iq4_nl(b: Array) -> Array:
    return _times(b["d"], _lookup(_NONLINEAR, _planes(b["q"], 4, 16)))


@_format("tq1_0", 256, "first:u1*32 second:u1*16 last:u1*4 d:f2")
def _tq1_0(b: Array) -> Array:
    """A byte is a fraction of 256 in base 3. Multiplying by 3 shifts its leading digit out."""
    powers = np.array([[1], [3], [9], [27], [81]], np.uint8)
    runs = [b["first"][:, None] * powers, b["second"][:, None] * powers]
    fractions = np.hstack([_flat(run) for run in (*runs, b["last"][:, None] * powers[:4])])
    return _times(b["d"], (fractions.astype(np.int16) * 3 >> 8) - 1)


@_format("tq2_0", 256, "q:u1*64 d:f2")
def _tq2_0(b: Array) -> Array:
    return _times(b["d"], _planes(b["q"], 2, 32) - 1)


@_format("mxfp4", 32, "exponent:u1 q:u1*16")
def _mxfp4(b: Array) -> Array:
    half_scale = np.ldexp(1.0, b["exponent"].astype(np.int32) - 128)
    return _times(half_scale, _lookup(_DOUBLED_E2M1, _planes(b["q"], 4, 16)))


# A scale for each part of a block


@_format("nvfp4", 64, "scales:u1*4 q:u1*32")
def _nvfp4(b: Array) -> Array:
    exponent, mantissa = (b["scales"] >> 3 & 15).astype(np.int32), b["scales"] & 7
    half_scales = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 11)
    half_scales[b["scales"] == 127] = 0
    return _times(half_scales, _lookup(_DOUBLED_E2M1, _planes(b["q"], 4, 8)))


@_format("q2_k", 256, "scales:u1*16 q:u1*64 d:f2 min:f2")
def _q2_k(b: Array) -> Array:
    values = _times(b["d"], b["scales"] & 15, _planes(b["q"], 2, 32))
    return _plus(values, -_times(b["min"], b["scales"] >> 4))


@_format("q3_k", 256, "high:u1*32 q:u1*64 scales:u1*8 scales_high:u1*4 d:f2")
def _q3_k(b: Array) -> Array:
    scales = _planes(b["scales"], 4, 8) | _planes(b["scales_high"], 2, 4) << 4
    codes = _planes(b["q"], 2, 32) | _planes(b["high"], 1, 32) << 2
    return _times(b["d"], scales - 32, codes - 4)


@_format("q4_k", 256, "d:f2 min:f2 scales:u1*4 mins:u1*4 rest:u1*4 q:u1*128")
@_format("q5_k", 256, "d:f2 min:f2 scales:u1*4 mins:u1*4 rest:u1*4 high:u1*32 q:u1*128")
def _q4_k(b: Array) -> Array:
    """Of the eight 6-bit scales and minima, the last four are pieced together from spare bits."""
    scales = np.hstack([b["scales"] & 63, b["scales"] >> 6 << 4 | b["rest"] & 15])
    mins = np.hstack([b["mins"] & 63, b["mins"] >> 6 << 4 | b["rest"] >> 4])
    codes = _planes(b["q"], 4, 32)
    if "high" in (b.dtype.names or ()):
        codes |= _planes(b["high"], 1, 32) << 4
    return _plus(_times(b["d"], scales, codes), -_times(b["min"], mins))


@_format("q6_k", 256, "q:u1*128 high:u1*64 scales:i1*16 d:f2")
def _q6_k(b: Array) -> Array:
    codes = _planes(b["q"], 4, 64) | _planes(b["high"], 2, 32) << 4
    return _times(b["d"], b["scales"], codes - 32)


@_format("iq4_xs", 256, "d:f2 scales_high:u2 scales:u1*4 q:u1*128")
def _iq4_xs(b: Array) -> Array:
    scales = _fields(b["scales"], 4, 2) | _fields(b["scales_high"], 2, 8) << 4
    return _times(b["d"], scales - 32, _lookup(_NONLINEAR, _planes(b["q"], 4, 16)))


# Rows of a codebook


@cache
def _codebook(name: str) -> Array:
    book = json.loads(Path(__file__).with_name("gguf_codebooks.json").read_text())[name]
    digits = [[int(digit) for digit in row] for row in " ".join(book["rows"]).split()]
    return np.array(book["levels"], np.float32)[digits]


def _signed_rows(name: str, rows: Array, signs: Array) -> Any:
    """A set bit of `signs` negates its element."""
    negative = bit_fields(signs.astype(np.uint8), 1)
    values = _flat(_codebook(name)[rows])
    return np.where(negative, -values, values)


def _with_parity(signs: Array) -> Any:
    """Seven sign bits, and an eighth that makes their number even."""
    return signs | (np.bitwise_count(signs) & 1) << 7


def _shifted_rows(rows: Array, is_down: Array) -> Array:
    return _plus(_flat(_codebook("iq1")[rows]), np.where(is_down, -0.125, 0.125))


@_format("iq2_xxs", 256, "d:f2 words:u4*16")
def _iq2_xxs(b: Array) -> Array:
    rows, rest = _fields(b["words"][:, ::2], 8, 4), b["words"][:, 1::2]
    values = _signed_rows("iq2_xxs", rows, _with_parity(_fields(rest, 7, 4)))
    return _times(b["d"], (0.5 + (rest >> 28)) / 4, values)


@_format("iq2_xs", 256, "d:f2 q:u2*32 scales:u1*8")
def _iq2_xs(b: Array) -> Array:
    values = _signed_rows("iq2_xs", b["q"] & 511, _with_parity(b["q"] >> 9))
    return _times(b["d"], (0.5 + _fields(b["scales"], 4, 2)) / 4, values)


@_format("iq2_s", 256, "d:f2 q:u1*32 signs:u1*32 high:u1*8 scales:u1*8")
def _iq2_s(b: Array) -> Array:
    values = _signed_rows("iq2_s", b["q"] | _fields(b["high"], 2, 4) << 8, b["signs"])
    return _times(b["d"], (0.5 + _fields(b["scales"], 4, 2)) / 4, values)


@_format("iq3_xxs", 256, "d:f2 q:u1*64 rest:u4*8")
def _iq3_xxs(b: Array) -> Array:
    values = _signed_rows("iq3_xxs", b["q"], _with_parity(_fields(b["rest"], 7, 4)))
    return _times(b["d"], (0.5 + (b["rest"] >> 28)) / 2, values)


@_format("iq3_s", 256, "d:f2 q:u1*64 high:u1*8 signs:u1*32 scales:u1*4")
def _iq3_s(b: Array) -> Array:
    values = _signed_rows("iq3_s", b["q"] | _fields(b["high"], 1, 8) << 8, b["signs"])
    return _times(b["d"], 2 * _fields(b["scales"], 4, 2) + 1, values)


@_format("iq1_s", 256, "d:f2 q:u1*32 rest:u2*8")
def _iq1_s(b: Array) -> Array:
    values = _shifted_rows(b["q"] | _fields(b["rest"], 3, 4) << 8, b["rest"] >> 15)
    return _times(b["d"], 2 * (b["rest"] >> 12 & 7) + 1, values)


@_format("iq1_m", 256, "q:u1*32 high:u1*16 scales:u2*4")
def _iq1_m(b: Array) -> Array:
    """The top four bits of the four scale words make up the block's float16 scale."""
    bits = (b["scales"] >> 12) @ np.array([[1], [16], [256], [4096]], np.uint16)
    high = _fields(b["high"], 4, 2)
    values = _shifted_rows(b["q"] | (high & 7) << 8, high >> 3)
    return _times(bits.view(np.float16), 2 * _fields(b["scales"], 3, 4) + 1, values)
