"""Reading types and tensors."""

from __future__ import annotations

import math
from typing import Any

from onnx import SparseTensorProto, TensorProto, TypeProto

from modelkit.errors import FieldPath, ParseError, did_you_mean
from modelkit.protos.elements import DTYPES, ELEMENT_NAMES
from modelkit.protos.walk import copy_of
from modelkit.text.excerpts import Document, brief
from modelkit.text.fields import read_literal
from modelkit.text.read_data import read_data
from modelkit.text.read_lists import ListReader
from modelkit.text.scanner import NAME
from modelkit.text.spelling import CONTAINER_DEPTH, ELEMENT_CODES, TYPE_WORDS, is_unpacked, pattern

_SHAPED_TYPE = r"[a-z0-9]++\[[\w,? ]*+\]"


class ValueReader(ListReader):
    """Tensors of more than `raw_above` bytes are stored in `raw_data`."""

    def __init__(self, document: Document, raw_above: float = math.inf) -> None:
        super().__init__(document)
        self._raw_above = raw_above
        self._shaped_types: dict[str, TypeProto] = {}

    def type(self, proto: TypeProto) -> None:
        word = self.token
        if word in ELEMENT_CODES:
            self._remembered_tensor_type(proto)
            return
        if self.accept("?") or read_literal(self, proto):
            return
        if word not in TYPE_WORDS:
            raise self.unknown_type() if self.kind == NAME else self.expected("a type")
        self.descend(CONTAINER_DEPTH)
        self.advance()
        self.open("(", f"after {word}")
        if word == "sparse_tensor":
            self._tensor_type(proto.sparse_tensor_type)
        elif word == "opaque":
            self._opaque(proto.opaque_type)
        elif word == "map":
            proto.map_type.SetInParent()
            if code := self._element():
                proto.map_type.key_type = code
            self.expect(",", "after the type of the keys")
            if self.token != ")":
                self.type(proto.map_type.value_type)
        else:
            container = proto.sequence_type if word == "seq" else proto.optional_type
            container.SetInParent()
            if self.token != ")":
                self.type(container.elem_type)
        self.close()
        self.depth -= CONTAINER_DEPTH

    def unknown_type(self) -> ParseError:
        word = brief(self.token)
        other_names = {dtype.name: ELEMENT_NAMES[code] for code, dtype in DTYPES.items()}
        other_names |= {"int": "int64", "long": "int64", "half": "float16", "sequence": "seq"}
        hint = did_you_mean(other_names.get(word.lower(), word), TYPE_WORDS)
        return self.error(f"unknown type '{word}'{hint}")

    def _element(self) -> int:
        if self.token not in ELEMENT_CODES:
            is_unknown = self.kind == NAME and self.token not in TYPE_WORDS
            raise self.unknown_type() if is_unknown else self.expected("an element type")
        return ELEMENT_CODES[self.advance()]

    def _remembered_tensor_type(self, proto: TypeProto) -> None:
        """A model repeats a few types many times, and copying is quicker than reading."""
        match = pattern(_SHAPED_TYPE).match(self.text, self.start)
        if match and match[0] in self._shaped_types:
            proto.CopyFrom(self._shaped_types[match[0]])
            self.jump(match.end())
            return
        self._tensor_type(proto.tensor_type)
        if match:
            self._shaped_types[match[0]] = copy_of(proto)

    def _tensor_type(self, proto: TypeProto.Tensor | TypeProto.SparseTensor) -> None:
        if code := self._element():
            proto.elem_type = code
        else:
            proto.SetInParent()
        if self.token != "[":
            proto.shape.SetInParent()
            return
        add = proto.shape.dim.add
        for _ in self.items("["):
            if self.at_name():
                add().dim_param = self.name()
            elif self.accept("?"):
                add()
            else:
                add().dim_value = self.integer("a size, a name or '?'")

    def _opaque(self, proto: TypeProto.Opaque) -> None:
        proto.SetInParent()
        if self.token == ")":
            return
        first = "" if self.token == "," else self._dotted()
        if not self.accept(","):
            proto.name = first
            return
        proto.domain = first
        if self.token != ")":
            proto.name = self._dotted()

    def _dotted(self) -> str:
        parts = [self.name()]
        while self.accept("."):
            parts.append(self.name())
        return ".".join(parts)

    def pairs(self, entries: Any, path: FieldPath = ()) -> None:
        for _ in self.items("["):
            start, key = self.start, self.string("a key in double quotes")
            self.expect(":")
            entries.add(key=key, value=self.string("a value in double quotes"))
            if path:
                self.span((*path, len(entries) - 1), start)

    def tensor(self, proto: TensorProto, type: TypeProto, start: int) -> None:
        """Read the data of a tensor, whose type was read from `start`."""
        if not type.HasField("tensor_type"):
            raise self.error("only a tensor can have values; give a type such as float[2]", start)
        proto.data_type = type.tensor_type.elem_type
        proto.dims.extend(self._sizes(type.tensor_type, start))
        if self.token == "[" and self.peek()[:2].lstrip("b").startswith('"'):
            proto.data_location = TensorProto.EXTERNAL
            self.pairs(proto.external_data)
        elif self.token in ("{", "unpacked"):
            read_data(self, proto, self._raw_above)
        else:
            raise self.expected("values in braces, such as {1, 2}")

    def sparse_tensor(self, proto: SparseTensorProto, type: TypeProto, start: int) -> None:
        proto.dims.extend(self._sizes(type.sparse_tensor_type, start))
        self.open("{", "and the values and indices of the sparse tensor")
        for part in ("values", "indices"):
            self.expect(part)
            self.expect(":")
            part_start, part_type, tensor = self.start, TypeProto(), getattr(proto, part)
            self.type(part_type)
            if part == "indices" and (name := self.tensor_name(part_type)):
                tensor.name = name
            self.accept("=")
            self.tensor(tensor, part_type, part_start)
            self.accept(",")
        self.close()
        if proto.values.data_type != type.sparse_tensor_type.elem_type:
            raise self.error("the values of this sparse tensor are of another element type", start)

    def tensor_name(self, type: TypeProto) -> str:
        """The optional name between a tensor's type and its data."""
        if (
            self.token == "unpacked"
            and self.peek() == "{"
            and is_unpacked(type.tensor_type.elem_type)
        ):
            return ""
        return self.name() if self.at_name() else ""

    def _sizes(self, type: TypeProto.Tensor | TypeProto.SparseTensor, start: int) -> list[int]:
        dims = type.shape.dim[:]
        if type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims):
            sizes = [dim.dim_value for dim in dims]
            if min(sizes, default=0) >= 0:
                return sizes
        raise self.error("a tensor with values needs a fixed shape, such as float[2,3]", start)
