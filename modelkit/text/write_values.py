"""Writing names, strings, types and tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, TypeProto, helper

from modelkit.errors import BuildValueError
from modelkit.protos.elements import DTYPES, ELEMENT_NAMES, Array, bit_width, byte_count, kind_of
from modelkit.protos.tensors import decode_text, from_array, little_endian, to_array
from modelkit.protos.weights import Weights, external_array, external_key
from modelkit.text import syntax
from modelkit.text.floats import bits_of, join_floats
from modelkit.text.layout import Parts

_SHORTEN_ABOVE = 64
_SHOWN = 8
_BLOCK = 1 << 14  # Elements that are spelt at a time: few enough to stay in the processor's cache.
_MODEST = 1 << 11  # Up to so many, spelling a tensor alone would be mostly NumPy's fixed costs.
_WIDTHS = {c: t.itemsize for c, t in DTYPES.items() if kind_of(t) in "iuf" and bit_width(c) >= 8}
_EXACT_FIELDS: dict[int, str] = {TensorProto.FLOAT: "float_data", TensorProto.INT64: "int64_data"}
_STORAGE = ("float_data", "int32_data", "int64_data", "uint64_data", "double_data", "string_data")


class Irregular(Exception):
    """The grammar cannot say this. The item that holds it is written as a literal instead."""


class ValueWriter:
    def __init__(self, weights: Weights, portable: bool, shorten: bool) -> None:
        self.weights = weights
        self.portable = portable
        self.shorten = shorten
        self.depth = 0

    def beyond_upstream(self, what: str) -> None:
        """Note that added syntax is needed, which portable text may not use."""
        if self.portable:
            raise BuildValueError(f"portable text cannot hold {what}: onnx's parser cannot read it")

    def descend(self, levels: int) -> None:
        self.depth += levels
        if self.depth > syntax.MAX_DEPTH:
            raise BuildValueError(f"cannot write this as text: {syntax.TOO_DEEP}")

    # Names and strings

    def name(self, name: str) -> str:
        if type(name) is str and name.isidentifier() and name.isascii():
            return name
        return self.string(name)

    def names(self, names: list[str]) -> str:
        """With commas. Most need no quotes, which is quicker to see here than by calling `name`."""
        for name in names:
            if not (type(name) is str and name.isidentifier() and name.isascii()):
                return ", ".join(map(self.name, names))
        return ", ".join(names)

    def dotted(self, name: str) -> str:
        parts = syntax.checked_text(name).split(".")
        return name if all(map(syntax.is_identifier, parts)) else self.string(name)

    def string(self, text: str) -> str:
        if not syntax.has_hidden(syntax.checked_text(text)):
            return syntax.quote(text)
        if self.portable and not syntax.pattern("[\0\udc80-\udcff]").search(text):
            return syntax.quote(text)
        self.beyond_upstream(f"the string {syntax.escape(text[:40])}, with a NUL or not UTF-8")
        return "b" + syntax.escape(text)

    def data(self, value: bytes) -> str:
        return self.string(decode_text(value))

    def pairs(self, entries: Iterable[Any]) -> list[str]:
        return [f"{self.string(entry.key)}: {self.string(entry.value)}" for entry in entries]

    # Types

    def type(self, proto: TypeProto) -> str:
        kind = proto.WhichOneof("value")
        if kind == "tensor_type":
            return self._tensor_type(proto.tensor_type)
        if kind is None:
            if proto.ByteSize():
                raise Irregular("a type that has a denotation and nothing else")
            return "" if self.portable else "?"
        self.descend(syntax.CONTAINER_DEPTH)
        inner = getattr(proto, kind)
        if kind == "sparse_tensor_type":
            text = f"sparse_tensor({self._tensor_type(inner)})"
        elif kind == "map_type":
            text = f"map({_element(inner.key_type)}, {self.type(inner.value_type)})"
        elif kind == "opaque_type":
            domain = f"{self.dotted(inner.domain)}," if inner.domain else ""
            text = f"opaque({domain}{inner.name and self.dotted(inner.name)})"
        elif kind in ("sequence_type", "optional_type"):
            text = (
                f"{'seq' if kind == 'sequence_type' else 'optional'}({self.type(inner.elem_type)})"
            )
        else:
            raise Irregular(f"a {kind}")
        self.depth -= syntax.CONTAINER_DEPTH
        return text

    def _tensor_type(self, proto: TypeProto.Tensor | TypeProto.SparseTensor) -> str:
        element = _element(proto.elem_type)
        if not proto.HasField("shape"):
            return element + "[]"
        sizes = [self._size(dim) for dim in proto.shape.dim]
        return f"{element}[{','.join(sizes)}]" if sizes else element

    def _size(self, dim: Any) -> str:
        if dim.HasField("dim_value"):
            return str(dim.dim_value)
        return self.name(dim.dim_param) if dim.HasField("dim_param") else "?"

    # Tensors

    def tensor(self, proto: TensorProto, name: str, is_entry: bool = False) -> Parts:
        """`type name = {values}`, for a `name` that is already spelt, or empty."""
        head = f"{_shaped(proto.data_type, proto.dims)} {name}".rstrip()
        stored = [field for field in _STORAGE if getattr(proto, field)]
        stored += ["raw_data"] * proto.HasField("raw_data")
        if proto.HasField("segment"):
            raise Irregular("a segment of a tensor")
        is_external = proto.data_location == TensorProto.EXTERNAL
        if is_external != bool(proto.external_data) or (is_external and stored):
            raise Irregular("a tensor whose external data is malformed")
        if is_external and external_key(proto) not in self.weights:
            return [f"{head} = [{', '.join(self.pairs(proto.external_data))}]"]
        needs_sign = is_entry or name == "unpacked"
        return [head + (" = " if needs_sign else " "), *self._values(proto, stored)]

    def plain_initializers(self, tensors: Sequence[TensorProto]) -> dict[int, str]:
        """By position, those of modest size with nothing but data, spelt together for speed."""
        groups, total, most = defaultdict(list), 0, _SHORTEN_ABOVE if self.shorten else _MODEST
        for position, tensor in enumerate(tensors):
            code, name, dims = tensor.data_type, tensor.name, tensor.dims[:]
            if not (name and code in _WIDTHS and 0 < (count := math.prod(dims)) <= most):
                continue
            if dims and (min(dims) < 0 or len(dims) > 64):
                continue
            if len(data := self._only_data(tensor, 3 if dims else 2)) == count * _WIDTHS[code]:
                shape = str(dims).replace(" ", "") if dims else ""
                head = f"{ELEMENT_NAMES[code]}{shape} {self.name(name)}"
                groups[code, total // _BLOCK].append((position, head, count, data))
                total += count
        texts = {}
        for (code, _), group in groups.items():
            positions, heads, counts, pieces = zip(*group, strict=True)
            text = self._spell(little_endian(np.frombuffer(b"".join(pieces), DTYPES[code])), code)
            if "(" not in text:  # A NaN with a payload may have to be refused.
                for position, head, run in zip(positions, heads, _cut(text, counts), strict=True):
                    texts[position] = f"{head} = {{{run}}}"
        return texts

    def _only_data(self, tensor: TensorProto, others: int) -> bytes:
        """The bytes of a tensor, or none unless it has just so many other fields."""
        fields = len(tensor.ListFields()) - others
        if fields == 1 and (raw := tensor.raw_data):
            return raw
        if fields == 1 and (field := _EXACT_FIELDS.get(tensor.data_type)):
            array = np.array(getattr(tensor, field)[:], DTYPES[tensor.data_type])
        elif fields == 2 and (key := external_key(tensor)) and key in self.weights:
            array = external_array(key, self.weights)
        else:
            return b""
        return little_endian(array).tobytes()

    def sparse_tensor(self, proto: SparseTensorProto, name: str, is_entry: bool) -> Parts:
        self.beyond_upstream(f"the sparse tensor {name}".rstrip())
        if not (proto.HasField("values") and proto.HasField("indices")):
            raise Irregular("a sparse tensor without values or indices")
        self.descend(syntax.CONTAINER_DEPTH)
        self.depth -= syntax.CONTAINER_DEPTH
        head = f"sparse_tensor({_shaped(proto.values.data_type, proto.dims)}) {name}".rstrip()
        return [
            head + (" = {values: " if is_entry else " {values: "),
            *self.tensor(proto.values, ""),
            ", indices: ",
            *self.tensor(proto.indices, proto.indices.name and self.name(proto.indices.name)),
            "}",
        ]

    def _values(self, proto: TensorProto, stored: list[str]) -> Parts:
        code = proto.data_type
        if not code or len(proto.dims) > 64:
            raise Irregular("a tensor of undefined type, or of a rank above 64")
        count = math.prod(proto.dims)
        shown = _SHOWN if self.shorten and count > _SHORTEN_ABOVE else count
        closing = f", ... {count - shown} more in to_text()}}" if shown < count else "}"
        if code == TensorProto.STRING:
            if len(proto.string_data) != count or stored not in ([], ["string_data"]):
                raise Irregular("a tensor whose data does not fit its type and shape")
            return ["{" + ", ".join(map(self.data, proto.string_data[:shown])) + closing]
        key = external_key(proto)
        data = external_array(key, self.weights) if key else _own_data(proto, stored, count, shown)
        if code == TensorProto.BOOL and any(b.max() > 1 for b in _blocks(data, code, shown)):
            raise Irregular("a bool tensor that holds bytes other than 0 and 1")
        if self.portable and kind_of(DTYPES[code]) in "fc" and bit_width(code) > 16:
            for block in _blocks(data, code, shown):
                self.floats(block[np.isnan(block)])  # Any refusal comes before the first chunk.
        chunks = self._chunks(data, code, shown)
        opening = "unpacked {" if syntax.is_unpacked(code) and not self.portable else "{"
        if shown <= _SHORTEN_ABOVE:
            return [opening + "".join(chunks) + closing]
        return [opening, chunks, closing]

    def floats(self, values: Array) -> str:
        text = join_floats(values)
        if self.portable and "(" in text:
            self.beyond_upstream("a NaN with a payload")
        return text

    def _chunks(self, data: Array, code: int, count: int) -> Iterator[str]:
        for index, block in enumerate(_blocks(data, code, count)):
            if index:
                yield ", "
            yield self._spell(block, code)

    def _spell(self, block: Array, code: int) -> str:
        if self.portable and bit_width(code) in (2, 4):
            return _join_integers(np.frombuffer(from_array(block).raw_data, np.uint8))
        if kind_of(block.dtype) != "f":
            return _join_integers(block.astype(np.int8) if bit_width(code) < 8 else block)
        are_bits = self.portable and block.itemsize < 4
        return _join_integers(bits_of(block)) if are_bits else join_floats(block)


def _element(code: int) -> str:
    if code not in ELEMENT_NAMES:
        raise Irregular(f"the unknown element type {code}")
    return ELEMENT_NAMES[code]


def _shaped(code: int, dims: Any) -> str:
    sizes = dims[:]
    if min(sizes, default=0) < 0:
        raise Irregular("a tensor with a negative size")
    return f"{_element(code)}[{','.join(map(str, sizes))}]" if sizes else _element(code)


def _join_integers(values: Array) -> str:
    return str(values.tolist())[1:-1]


def _cut(text: str, counts: Sequence[int]) -> list[str]:
    """A list with commas, as lists of these lengths."""
    if len(counts) == 1:
        return [text]
    commas = (np.frombuffer(f"{text},".encode(), np.uint8) == ord(",")).nonzero()[0]
    stops = commas[[total - 1 for total in accumulate(counts)]].tolist()
    return [text[start + 2 : stop] for start, stop in pairwise([-2, *stops])]


def _own_data(proto: TensorProto, stored: list[str], count: int, shown: int) -> Array:
    """The first `shown` elements of a tensor inside its proto, as if it were external."""
    code, field = proto.data_type, helper.tensor_dtype_to_field(proto.data_type)
    dtype, width = DTYPES[code], bit_width(code)
    if stored == ["raw_data"] and len(raw := proto.raw_data) == byte_count(code, count):
        data = np.frombuffer(raw[: byte_count(code, shown)], np.uint8)
        if width < 8:
            return data
        return data.view(dtype.newbyteorder("<")).astype(dtype, copy=False)

    def items_for(elements: int) -> int:
        return byte_count(code, elements) if width in (2, 4) else elements << (dtype.kind == "c")

    items = getattr(proto, field)
    if stored not in ([], [field]) or len(items) != items_for(count):
        raise Irregular("a tensor whose data does not fit its type and shape")
    if shown < count:
        items = items[: items_for(shown)]
    if field in ("float_data", "double_data"):
        return np.array(items, np.finfo(dtype).dtype).view(dtype)
    wide = np.array(items, np.uint64 if field == "uint64_data" else np.int64)
    data = wide.astype(dtype if dtype.kind in "iu" else f"u{dtype.itemsize}")
    if (data != wide).any() or (width == 6 and (data >> 6).any()):
        raise Irregular("a tensor with a value that is out of range")
    if width == 6:
        return np.frombuffer(from_array(data.view(dtype)).raw_data, np.uint8)
    return data if width < 8 else data.view(dtype)


def _blocks(data: Array, code: int, count: int) -> Iterator[Array]:
    """The first `count` elements, a block at a time: bools as bytes, complex numbers as pairs."""
    flat = data.reshape(-1) if data.flags.c_contiguous else data.flat
    for start in range(0, count, _BLOCK):
        stop = min(start + _BLOCK, count)
        if bit_width(code) < 8:
            packed = flat[byte_count(code, start) : byte_count(code, stop)].tobytes()
            yield to_array(TensorProto(data_type=code, dims=[stop - start], raw_data=packed))
            continue
        block = flat[start:stop].astype(DTYPES[code], copy=False)
        if block.dtype.kind == "c":
            block = block.view(block.real.dtype)
        yield bits_of(block) if code == TensorProto.BOOL else block
