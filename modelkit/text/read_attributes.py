"""Reading attributes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

from onnx import AttributeProto, GraphProto, TypeProto

from modelkit.errors import FieldPath
from modelkit.text import spelling
from modelkit.text.excerpts import brief
from modelkit.text.fields import merge_floats, read_literal
from modelkit.text.floats import FLOAT32, BadNumber, read_float32, read_floats
from modelkit.text.read_data import read_plain_list
from modelkit.text.read_values import ValueReader
from modelkit.text.scanner import NAME, NUMBER, integer_of
from modelkit.text.spelling import ITEM_KINDS, KIND_FIELDS, KIND_NAMES, LIST_KINDS, TYPE_WORDS

_FLOAT, _INT, _STRING = AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING


class AttributeReader(ValueReader, ABC):
    @abstractmethod
    def graph(self, graph: GraphProto, path: FieldPath) -> None:
        """Read a graph, which an attribute may hold."""

    def attribute(self, attribute: AttributeProto, path: FieldPath) -> None:
        if self.token == "AttributeProto" and read_literal(self, attribute):
            return
        attribute.name = self.name("the name of an attribute")
        stated = 0
        if self.accept(":"):
            if self.kind != NAME:
                raise self.expected("a kind of attribute (a value comes after '=')")
            stated = attribute.type = spelling.KINDS[self.word(spelling.KINDS, "a kind")]
        self.expect("=", "after the attribute's name")
        if self.accept("@"):
            attribute.ref_attr_name = self.name("the name of the function's attribute")
        elif self.token == "[" or (self.token == "list" and self.peek() == "["):
            if not read_plain_list(self, attribute):
                self._list(attribute, stated, path)
        else:
            start = self.start
            kind, value = self._value(attribute, False, path)
            if kind == _INT and stated == _FLOAT:
                kind = _FLOAT
            if stated and kind != stated:
                raise self.error(_mismatch(stated, kind), start)
            attribute.type = kind
            if value is not None:
                self._store(attribute, kind, [(value, start)])

    def _list(self, attribute: AttributeProto, stated: int, path: FieldPath) -> None:
        opening, is_marked = self.start, self.accept("list")
        wanted = ITEM_KINDS.get(stated, stated)
        values = []
        for _ in self.items("["):
            start = self.start
            kind, value = self._value(attribute, True, path)
            if kind == _FLOAT and wanted == _INT and not stated:
                wanted = _FLOAT
            elif wanted and kind != wanted and (kind, wanted) != (_INT, _FLOAT):
                raise self.error(_mismatch(wanted, kind), start)
            if value is None and not is_marked:
                message = (
                    f"write a list of {KIND_NAMES[LIST_KINDS[kind]]} as list [...]: "
                    "onnx's own parser silently drops the items of a plain one"
                )
                raise self.error(message, opening)
            wanted = wanted or kind
            values.append((value, start))
        if not values and stated not in ITEM_KINDS:
            raise self.error("an empty list needs a list kind, as in axes: ints = []", opening)
        attribute.type = LIST_KINDS[wanted]
        if wanted in (_INT, _FLOAT, _STRING):
            self._store(attribute, wanted, values)

    def _store(self, attribute: AttributeProto, kind: int, literals: list[tuple[Any, int]]) -> None:
        """Convert numbers or strings, each with its offset, and put them in the attribute."""
        field = KIND_FIELDS[attribute.type]
        values = [self._scalar(kind, literal, start) for literal, start in literals]
        if kind == _FLOAT and any(map(math.isnan, values)):
            merge_floats(attribute, field, read_floats([word for word, _ in literals], FLOAT32))
        elif attribute.type == kind:
            setattr(attribute, field, values[0])
        else:
            getattr(attribute, field).extend(values)

    def _scalar(self, kind: int, literal: Any, start: int) -> Any:
        if kind == _STRING:
            return literal
        if kind == _FLOAT:
            try:
                return read_float32(literal)
            except BadNumber as bad:
                raise self.error(f"{brief(literal)} {bad.reason} for float", start) from None
        value = integer_of(literal)
        if value is None or not -(2**63) <= value < 2**63:
            raise self.error(f"{brief(literal)} is out of range for int64", start)
        return value

    def _value(self, attribute: AttributeProto, in_list: bool, path: FieldPath) -> tuple[Any, Any]:
        """One value's kind, and its literal. A message goes straight into the attribute."""
        if self.kind == NUMBER:
            return _INT if self.token.lstrip("+-").isdigit() else _FLOAT, self.advance()
        is_graph = self.at_name() and self.token not in TYPE_WORDS and self.peek() in ("(", "=>")
        if not is_graph and self.at_number():
            return _FLOAT if integer_of(self.token) is None else _INT, self.advance()
        if not is_graph and self.at_name() and self.kind != NAME:
            return _STRING, self.data()

        def slot(kind: int) -> Any:
            if in_list:
                return getattr(attribute, KIND_FIELDS[LIST_KINDS[kind]]).add()
            return getattr(attribute, KIND_FIELDS[kind])

        start, type = self.start, TypeProto()
        if is_graph:
            place = (*path, "graphs", len(attribute.graphs)) if in_list else (*path, "g")
            self.descend(spelling.GRAPH_DEPTH)
            self.graph(slot(AttributeProto.GRAPH), place)
            self.depth -= spelling.GRAPH_DEPTH
            return AttributeProto.GRAPH, None
        if self.token not in TYPE_WORDS and self.token != "?":
            if self.kind == NAME and self.peek() in ("[", "{"):
                raise self.unknown_type()
            hint = " (a string goes in double quotes)" if self.kind == NAME else ""
            raise self.expected("a value" + hint)
        self.type(type)
        if not (self.at_name() or self.token in ("{", "=")):
            slot(AttributeProto.TYPE_PROTO).MergeFrom(type)
            return AttributeProto.TYPE_PROTO, None
        name = self.tensor_name(type)
        self.accept("=")
        if type.HasField("sparse_tensor_type"):
            sparse = slot(AttributeProto.SPARSE_TENSOR)
            self.sparse_tensor(sparse, type, start)
            sparse.values.name = name
            return AttributeProto.SPARSE_TENSOR, None
        tensor = slot(AttributeProto.TENSOR)
        tensor.name = name
        self.tensor(tensor, type, start)
        return AttributeProto.TENSOR, None


def _mismatch(wanted: int, found: int) -> str:
    return f"expected a value of kind {KIND_NAMES[wanted]}, found one of kind {KIND_NAMES[found]}"
