"""How Python spells a model's types, tensors and attribute values, and how it lays out a call.

Every name and string from the model goes through `quoted`, so it is always data and never code.
"""

from __future__ import annotations

import base64
import keyword
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, TypeProto

from modelkit.protos.damage import spelt_out
from modelkit.protos.elements import Array, is_numpy_own
from modelkit.protos.metadata import has_notes, metadata_of
from modelkit.protos.tensors import from_array
from modelkit.protos.types import (
    SCALAR_TYPES,
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Type,
    from_proto,
)
from modelkit.protos.weights import Weights, read

MAX_LISTED = 64
"""Tensors of more elements than this are not written out number by number."""

_WIDTH = 100
_ELEMENTS = {type.element: f"mk.{name}" for name, type in SCALAR_TYPES.items()}


def quoted(text: str | bytes) -> str:
    spelt = ascii(text)
    has_no_quotes = spelt[0] == "'" and "'" not in spelt[1:-1] and '"' not in spelt
    return f'"{spelt[1:-1]}"' if has_no_quotes else spelt


def text_source(text: str) -> str:
    """A string of several lines, written so that it can be read."""
    lines = (
        ascii(line + "'\"")[1:-4].replace("\\'", "'") for line in text.rstrip("\n").split("\n")
    )
    return '"""\n' + "\n".join(lines).replace('""', '"\\"') + '\n"""'


def notes_source(proto: Any) -> list[str]:
    """The keywords for a doc string and metadata."""
    entries = {spelt_out(key): spelt_out(value) for key, value in metadata_of(proto).items()}
    notes = {"doc": spelt_out(proto.doc_string), "metadata": entries}
    return [f"{key}={plain_source(note)}" for key, note in notes.items() if note]


def element_source(code: int) -> str:
    return _ELEMENTS.get(code, str(code))


def type_source(type: Type) -> str:
    match type:
        case TensorType(element, shape) if element in _ELEMENTS:
            if shape is None:
                return f"{_ELEMENTS[element]}[...]"
            return _ELEMENTS[element] + (plain_source(list(shape)) if shape else "")
        case SequenceType(item):
            return f"mk.sequence_of({type_source(item)})"
        case OptionalType(item):
            return f"mk.optional_of({type_source(item)})"
        case SparseType(dense):
            return f"mk.sparse_of({type_source(dense)})"
        case MapType(key, item):
            return f"mk.map_of({element_source(key)}, {type_source(item)})"
    return _proto_source(type.proto)


def declared_source(proto: TypeProto) -> str:
    """A declared type. Only its proto can hold denotations."""
    return _proto_source(proto) if has_denotations(proto) else type_source(from_proto(proto))


def has_denotations(proto: TypeProto) -> bool:
    return bool(proto.denotation) or any(size.denotation for size in proto.tensor_type.shape.dim)


def _proto_source(proto: TypeProto) -> str:
    data = proto.SerializeToString()
    return f"onnx.TypeProto.FromString({data!r})" if data else "onnx.TypeProto()"


def plain_source(value: Any, is_float32: bool = False) -> str:
    """Numbers, strings and None, and lists and dicts of them."""
    if isinstance(value, list):
        return f"[{', '.join(plain_source(item, is_float32) for item in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(k)}: {plain_source(v)}" for k, v in value.items()) + "}"
    if isinstance(value, str | bytes):
        return quoted(value)
    if isinstance(value, complex):
        return f"complex({plain_source(value.real)}, {plain_source(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    if isinstance(value, float) and is_float32:
        short = float(str(np.float32(value)))
        return repr(short if np.float32(short) == value else value)
    return repr(value)


def keyword_arguments(attributes: dict[str, str]) -> list[str]:
    return [
        f"{name}={value}"
        if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not keyword.iskeyword(name)
        else f"**{{{quoted(name)}: {value}}}"
        for name, value in attributes.items()
    ]


def call_lines(callee: str, arguments: Sequence[str], end: str = "") -> list[str]:
    line = f"{callee}({', '.join(arguments)}){end}"
    if len(line) <= _WIDTH - 4:
        return [line]
    if sum(len(argument) + 2 for argument in arguments) <= _WIDTH - 6:
        return [f"{callee}(", f"    {', '.join(arguments)}", f"){end}"]
    return [f"{callee}(", *(f"    {argument}," for argument in arguments), f"){end}"]


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


class TensorWriter:
    """Writes small tensors out, and collects large ones for a file if there is to be one."""

    def __init__(self, weights: Weights, has_file: bool) -> None:
        self.filed: dict[str, Array] = {}
        self._weights, self._has_file = weights, has_file

    def proto(self, tensor: TensorProto | SparseTensorProto) -> str:
        """Like `source`, with the name and the notes that an array cannot have."""
        if isinstance(tensor, SparseTensorProto) or not (tensor.name or has_notes(tensor)):
            return self.source(tensor)
        name = [f"name={quoted(tensor.name)}"] if tensor.name else []
        return f"mk.tensor({', '.join([self.source(tensor), *name, *notes_source(tensor)])})"

    def source(self, tensor: TensorProto | SparseTensorProto) -> str:
        if isinstance(tensor, SparseTensorProto):
            values, indices = self.source(tensor.values), self.source(tensor.indices)
            return f"mk.sparse_tensor({values}, {indices}, {list(tensor.dims)})"
        array = read(tensor, self._weights)
        element = _ELEMENTS[tensor.data_type]
        if array.dtype == object or (array.size <= MAX_LISTED and _survives_listing(array)):
            listed = plain_source(array.tolist() if array.size else [], array.dtype == np.float32)
            reshape = f".reshape({list(array.shape)})" if not array.size else ""
            return f"np.array({listed}, {element}){reshape}"
        if self._has_file:
            key = f"w{len(self.filed)}"
            is_native = is_numpy_own(array.dtype)
            self.filed[key] = array if is_native else array.view(f"u{array.itemsize}")
            return f'weights["{key}"]' + ("" if is_native else f".view({element}.dtype)")
        data = base64.b64encode(from_array(array).raw_data).decode()
        return f'mk.to_value(mk.tensor(b64decode("{data}"), {element}, shape={list(array.shape)}))'


def _survives_listing(array: Array) -> bool:
    """False where a NaN has a sign or payload that `np.nan` lacks."""
    with np.errstate(invalid="ignore"):
        plain = np.where(array != array, np.array(np.nan).astype(array.dtype), array)
    return bool(plain.tobytes() == array.tobytes())
