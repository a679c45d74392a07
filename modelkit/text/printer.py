"""Writing models, graphs, functions, nodes and attributes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TrainingInfoProto,
    TypeProto,
    ValueInfoProto,
)

from modelkit.errors import BuildTypeError
from modelkit.protos.arrays import as_ir_model
from modelkit.protos.elements import DTYPES
from modelkit.protos.nodes import FIELDS, ITEM_KINDS
from modelkit.protos.types import Type
from modelkit.protos.weights import Bundle, Weights
from modelkit.text import fields, layout, syntax
from modelkit.text.comments import ByIdentity, Comments
from modelkit.text.floats import format_float32
from modelkit.text.layout import STEP, Parts, block, listed, newline
from modelkit.text.syntax import KIND_NAMES, TYPE_WORDS
from modelkit.text.write_values import Irregular, ValueWriter

_PLAIN_KINDS = {syntax.KINDS[one + s] for one in ("int", "float", "string") for s in ("", "s")}
_VALUE_FIELDS = frozenset(FIELDS.values())

_INFO_NOTES = attrgetter(*fields.leftover_fields(ValueInfoProto.DESCRIPTOR))
_NODE_NOTES = attrgetter(*fields.leftover_fields(NodeProto.DESCRIPTOR))

Write = Callable[[Any, str], Parts]


def to_text(proto: Any, *, portable: bool = False) -> str:
    """The whole text of a model, or of a part of one.

    Args:
        proto: A `Model`, a `Type`, or the proto of a model, graph, function, node, attribute,
            tensor, value info or type.
        portable: Keep to the grammar of `onnx.parser`.

    Returns:
        Text that reads back as the same thing.

    Raises:
        ValueError: `portable` is set, and that grammar cannot say something, which is named.

    Example:
        >>> mk.text.to_text(mk.text.parse_node("y=Softmax<axis=1>(x)"))
        'y = Softmax(x) <axis = 1>'
    """
    if isinstance(proto, Type):
        proto = proto.proto
    elif isinstance(getattr(proto, "bundle", None), Bundle):
        return str(proto.to_text(portable=portable))
    elif (model := as_ir_model(proto)) is not None:
        proto = sys.modules["onnx_ir"].serde.serialize_model(model)
    elif isinstance(proto, Bundle):
        return "".join(model_chunks(proto, portable=portable))
    return "".join(layout.chunks(Printer({}, portable, shorten=False).anything(proto)))


def model_chunks(
    bundle: Bundle,
    comments: Comments | None = None,
    *,
    portable: bool = False,
    shorten: bool = False,
) -> Iterator[str]:
    """The text of a model, in pieces. Any error is raised before the first of them.

    `shorten` cuts large tensors short, with a marker that the parser refuses.
    """
    beside = comments.by_identity(bundle.proto) if comments else {}
    return layout.chunks(Printer(bundle.weights, portable, shorten, beside).anything(bundle.proto))


class Printer(ValueWriter):
    """Each method gives the text of one proto, which starts on a line that has `indent`."""

    def __init__(
        self, weights: Weights, portable: bool, shorten: bool, comments: ByIdentity | None = None
    ) -> None:
        super().__init__(weights, portable, shorten)
        self._comments = comments or {}
        self._unknown = False  # Whether there are fields that the installed onnx does not know.
        # Models repeat these, so their texts are kept by the bytes of the proto.
        self._attribute_texts: dict[bytes, str] = {}
        self._type_texts: dict[bytes, str] = {}

    def anything(self, proto: Any) -> Parts:
        writers: dict[type, Write] = {
            ModelProto: self._model,
            GraphProto: self._graph,
            FunctionProto: self._function,
            NodeProto: self._node,
            AttributeProto: self._attribute,
            ValueInfoProto: self._info,
            TensorProto: lambda tensor, _: self._item(AttributeProto.TENSOR, tensor, ""),
            SparseTensorProto: lambda tensor, _: self._sparse(tensor, False),
            TypeProto: lambda type, _: self._item(AttributeProto.TYPE_PROTO, type, ""),
        }
        if type(proto) not in writers:
            raise BuildTypeError(
                "expected a model, graph, function, node, attribute, tensor or type, "
                f"not {type(proto).__name__}"
            )
        self._unknown = fields.has_unknown_fields(proto)
        return self._annotated(writers[type(proto)], proto, "")

    def _annotated(self, write: Write, proto: Any, indent: str) -> Parts:
        """An item after its annotations, or as a literal if the grammar cannot say it."""
        depth = self.depth
        try:
            parts = write(proto, indent)
        except Irregular as irregular:
            self.depth = depth
            self.beyond_upstream(str(irregular))
            return self._commented([fields.literal(proto, self.weights, depth)], proto)
        lines = fields.annotation_lines(proto, self._unknown)
        return self._commented([*_lines(lines, indent), *parts], proto)

    def _commented(self, parts: Parts, proto: Any, *field: str | int) -> Parts:
        """The text of a message, or of a field of it, between its comments."""
        if self._comments and (found := self._comments.get((id(proto), *field))):
            return [*found[1].before, *parts, *found[1].after]
        return parts

    def _each(self, write: Write, protos: Sequence[Any], indent: str) -> list[Parts]:
        return [self._annotated(write, proto, indent + STEP) for proto in protos]

    # Models and functions

    def _model(self, model: ModelProto, indent: str) -> Parts:
        if not model.HasField("graph"):
            raise Irregular("a model without a graph")
        # Loading supplies the versions that a header lacks, so even unset ones are stated.
        header = self._header(model, syntax.MODEL_KEYS, always=("ir_version", "opset_import"))
        parts = [*header, *self._annotated(self._graph, model.graph, "")]
        for function in model.functions:
            parts += [newline(), newline(), *self._annotated(self._function, function, "")]
        for info in model.training_info:
            parts += [newline(), newline(), *self._annotated(self._training, info, "")]
        return [*parts, newline()]

    def _header(self, proto: Any, keys: tuple[str, ...], always: tuple[str, ...] = ()) -> Parts:
        entries: list[Parts] = []
        notes: Parts = []
        for key in keys:
            value = getattr(proto, key)
            if not (value or key in always or (id(proto), key) in self._comments):
                continue
            if key in fields.PROSE_KEYS and not self.portable and _needs_escapes(value):
                lines = _lines(fields.field_lines(proto, key), "")
                for entry in value if key == "metadata_props" else ():
                    notes += self._commented([], entry)
                notes += self._commented(lines, proto, key)
                continue
            if key == "opset_import":
                opsets = [
                    self._commented([f"{self.string(opset.domain)} : {opset.version}"], opset)
                    for opset in value
                ]
                parts = listed("[]", opsets, STEP, layout.OPSETS_COLUMN)
            elif key == "metadata_props":
                parts = self._pairs(value)
            else:
                parts = [str(value) if type(value) is int else self.string(value)]
            entries.append(self._commented([f"{key}: ", *parts], proto, key))
        return [*notes, *listed("<>", entries, "", 0), newline()] if entries else notes

    def _pairs(self, entries: Any) -> Parts:
        pairs = zip(self.pairs(entries), entries, strict=True)
        items = [self._commented([pair], entry) for pair, entry in pairs]
        return listed("[]", items, STEP, layout.PAIRS_COLUMN)

    def _training(self, info: TrainingInfoProto, indent: str) -> Parts:
        self.beyond_upstream("training info")
        entries: list[Parts] = []
        for key in syntax.TRAINING_KEYS:
            value = getattr(info, key)
            if key.endswith("binding"):
                entries += [[f"{key}: ", *self._pairs(value)]] if value else []
            elif info.HasField(key):
                entries.append([f"{key}: ", *self._graph(value, STEP)])
        return ["training_info ", *block("{}", entries, "")]

    def _function(self, function: FunctionProto, indent: str) -> Parts:
        def names(field: str, spell: Callable[[str], str] = self._untyped) -> list[Parts]:
            found = enumerate(getattr(function, field))
            return [self._commented([spell(name)], function, field, i) for i, name in found]

        head = [*self._commented([self.name(function.name)], function, "name"), " "]
        attributes = names("attribute", self.name)
        attributes += self._each(self._attribute, function.attribute_proto, indent)
        if attributes:
            head += [*listed("<>", attributes, indent, layout.column_after(head)), " "]
        return [
            *self._header(function, syntax.FUNCTION_KEYS),
            *layout.signature(head, names("input"), [" => "], names("output"), indent),
            *self._body(function, self._infos(function.value_info, indent), indent),
        ]

    # Graphs

    def _graph(self, graph: GraphProto, indent: str, name: str = "") -> Parts:
        inputs = self._infos(graph.input, indent)
        outputs = self._infos(graph.output, indent)
        entries = [
            *self._initializers(graph.initializer[:], indent + STEP),
            *self._each(lambda t, _: self._sparse(t, True), graph.sparse_initializer, indent),
            *self._infos(graph.value_info, indent),
        ]
        head: Parts = [name or self.name(graph.name), " "]
        signature = layout.signature(head, inputs, [" => "], outputs, indent)
        return [*signature, *self._body(graph, entries, indent)]

    def _initializers(self, tensors: Sequence[TensorProto], indent: str) -> list[Parts]:
        def write(tensor: TensorProto, _: str) -> Parts:
            return self.tensor(tensor, self.name(tensor.name), True)

        plain = {} if self._unknown else self.plain_initializers(tensors)
        return [
            self._commented([plain[position]], tensor)
            if position in plain
            else self._annotated(write, tensor, indent)
            for position, tensor in enumerate(tensors)
        ]

    def _info(self, info: ValueInfoProto, indent: str) -> Parts:
        type = self.type(info.type)
        is_typed = type not in ("", "?")
        return [f"{type} {self.name(info.name)}" if is_typed else self._untyped(info.name)]

    def _infos(self, infos: Sequence[ValueInfoProto], indent: str) -> list[Parts]:
        """Like `_each`, but a tensor type that needs no annotation is spelt only once."""
        items: list[Parts] = []
        for info in infos:
            key = info.type.SerializeToString()
            if key in self._type_texts and not (self._unknown or any(_INFO_NOTES(info))):
                text = f"{self._type_texts[key]} {self.name(info.name)}"
                items.append(self._commented([text], info))
                continue
            items.append(self._annotated(self._info, info, indent + STEP))
            element = info.type.tensor_type.elem_type
            if len(items[-1]) == 1 and element in DTYPES:
                self._type_texts[key] = self.type(info.type)
        return items

    def _untyped(self, name: str) -> str:
        return self.string(name) if name in TYPE_WORDS else self.name(name)

    def _sparse(self, tensor: SparseTensorProto, is_entry: bool) -> Parts:
        name = tensor.values.name
        return self.sparse_tensor(tensor, self.name(name) if name or is_entry else "", is_entry)

    def _body(self, body: GraphProto | FunctionProto, entries: list[Parts], indent: str) -> Parts:
        parts: Parts = [" ", *block("<>", entries, indent), " {"] if entries else [" {"]
        nodes: Parts = []
        inner = indent + STEP
        line, is_plain = newline(inner), not (self._unknown or self._comments)
        for node in body.node:
            nodes.append(line)
            if is_plain and not any(_NODE_NOTES(node)):
                nodes += self._node(node, inner)
            else:
                nodes += self._annotated(self._node, node, inner)
        nodes = self._commented(nodes, body, "node")
        return [*parts, *nodes, newline(indent), "}"] if nodes else [*parts, "}"]

    # Nodes

    def _node(self, node: NodeProto, indent: str) -> Parts:
        operator = self.name(node.op_type)
        if node.domain:
            operator = f"{self.dotted(node.domain)}.{operator}"
        if node.overload:
            operator = f"{operator}:{self.name(node.overload)}"
        line = f"{self.names(node.output[:])} = {operator}({self.names(node.input[:])})".lstrip()
        if name := node.name:
            line = f"[{self.name(name)}] {line}"
        if not (attributes := node.attribute):
            return [line]
        texts = [*map(self._plain_attribute, attributes[:])]
        if all(texts):
            return [f"{line} <{', '.join(texts)}>"]
        items = self._each(self._attribute, attributes, indent)
        return [line + " ", *listed("<>", items, indent)]

    def _plain_attribute(self, attribute: AttributeProto) -> str:
        """The text of an attribute that is a name, a kind and numbers or strings; else nothing."""
        kind = attribute.type
        if kind not in _PLAIN_KINDS or self._unknown or (id(attribute),) in self._comments:
            return ""
        key = attribute.SerializeToString()
        if (text := self._attribute_texts.get(key)) is None:
            given = [field.name for field, _ in attribute.ListFields()]
            is_plain = given == ["name", FIELDS[kind], "type"]
            text = "".join(map(str, self._valued(attribute, ""))) if is_plain else ""
            self._attribute_texts[key] = text
        return text

    def _attribute(self, attribute: AttributeProto, indent: str) -> Parts:
        name, kind = self.name(attribute.name), attribute.type
        given = _VALUE_FIELDS.intersection([field.name for field, _ in attribute.ListFields()])
        if attribute.ref_attr_name and not given:
            stated = f": {KIND_NAMES[kind]}" if kind else ""
            return [f"{name}{stated} = @{self.name(attribute.ref_attr_name)}"]
        if not kind or attribute.ref_attr_name or given - {FIELDS[kind]}:
            raise Irregular(f"the attribute {name}, whose fields do not agree with its kind")
        if not given and kind not in ITEM_KINDS and kind not in _PLAIN_KINDS:
            raise Irregular(f"the attribute {name}, which has no value")
        return self._valued(attribute, indent)

    def _valued(self, attribute: AttributeProto, indent: str) -> Parts:
        name, kind = self.name(attribute.name), attribute.type
        value = getattr(attribute, FIELDS[kind])
        if kind == AttributeProto.FLOAT and math.isnan(value):
            return [f"{name} = {self.floats(fields.float_field(attribute, 'f'))}"]
        if kind not in ITEM_KINDS:
            is_named = kind in (AttributeProto.GRAPH, AttributeProto.TENSOR)
            inner_name = syntax.inner_name(value) if is_named else None
            return [f"{name} = ", *self._item(kind, value, indent, inner_name)]
        if not value:
            return [f"{name}: {KIND_NAMES[kind]} = []"]
        if kind == AttributeProto.INTS:
            return [f"{name} = {value[:]}"]
        if kind == AttributeProto.FLOATS:
            return [f"{name} = [{self.floats(fields.float_field(attribute, 'floats'))}]"]
        if kind == AttributeProto.STRINGS:
            return [f"{name} = [{', '.join(map(self.data, value))}]"]
        self.beyond_upstream(f"the attribute {name}, a list of {KIND_NAMES[kind]}")
        items = [self._item(ITEM_KINDS[kind], item, indent + STEP) for item in value]
        return [f"{name} = list ", *listed("[]", items, indent)]

    def _item(self, kind: int, value: Any, indent: str, name: str | None = None) -> Parts:
        """One value of an attribute. A graph or a tensor takes `name` in place of its own."""
        match kind:
            case AttributeProto.INT:
                return [str(value)]
            case AttributeProto.FLOAT:
                return [format_float32(np.float32(value))]
            case AttributeProto.STRING:
                return [self.data(value)]
            case AttributeProto.TYPE_PROTO:
                if not value.ByteSize():
                    self.beyond_upstream("an empty type")
                return [self.type(value)]
            case AttributeProto.SPARSE_TENSOR:
                return self._sparse(value, False)
            case AttributeProto.TENSOR:
                name = value.name if name is None else name
                return self.tensor(value, name and self.name(name))
        self.descend(syntax.GRAPH_DEPTH)
        parts = self._graph(value, indent, name or self._untyped(value.name))
        self.depth -= syntax.GRAPH_DEPTH
        return parts


def _lines(lines: list[str], indent: str) -> Parts:
    return [part for line in lines for part in (line, newline(indent))]


def _needs_escapes(prose: Any) -> bool:
    is_one = isinstance(prose, str | bytes)
    texts = [prose] if is_one else [text for entry in prose for text in (entry.key, entry.value)]
    return any(syntax.has_hidden(syntax.checked_text(text)) for text in texts)
