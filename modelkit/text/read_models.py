"""Reading models, graphs, functions, nodes and attributes."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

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

from modelkit.errors import FieldPath, ParseError
from modelkit.protos.nodes import FIELDS, ITEM_KINDS, LIST_KINDS
from modelkit.text import read_lists, syntax
from modelkit.text.fields import annotate, at_literal, merge_floats, read_literal, take_annotations
from modelkit.text.floats import FLOAT32, BadNumber, read_float32, read_floats
from modelkit.text.read_values import ValueReader, read_plain_list
from modelkit.text.scanner import END, NAME, NUMBER, SPACE, Document, brief, integer_of
from modelkit.text.syntax import KIND_NAMES, PLAIN_NAME, TYPE_WORDS

# Reading attributes.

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
            stated = attribute.type = syntax.KINDS[self.word(syntax.KINDS, "a kind")]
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
        attribute.type = LIST_KINDS[wanted]  # type: ignore[assignment]
        if wanted in (_INT, _FLOAT, _STRING):
            self._store(attribute, wanted, values)

    def _store(self, attribute: AttributeProto, kind: int, literals: list[tuple[Any, int]]) -> None:
        """Convert numbers or strings, each with its offset, and put them in the attribute."""
        field = FIELDS[attribute.type]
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
                return getattr(attribute, FIELDS[LIST_KINDS[kind]]).add()
            return getattr(attribute, FIELDS[kind])

        start, type = self.start, TypeProto()
        if is_graph:
            place = (*path, "graphs", len(attribute.graphs)) if in_list else (*path, "g")
            self.descend(syntax.GRAPH_DEPTH)
            self.graph(slot(AttributeProto.GRAPH), place)
            self.depth -= syntax.GRAPH_DEPTH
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


# An ordinary node on one line: nearly all of a large graph, and read with a single match.
_NAMES = rf"({PLAIN_NAME}(?:, ?{PLAIN_NAME})*+)"
_ATTRIBUTES = r'(<(?:[^<>"#(]{1,400}+|"[^"\\]{0,400}+"){1,40}+(?<!=)>)'
_NODE_LINE = (
    rf"(?:\[({PLAIN_NAME})\] *+)?{_NAMES} *+= *+((?:{syntax.IDENTIFIER}\.)*+)"
    rf"({syntax.IDENTIFIER}) *+{_ATTRIBUTES}? *+\({_NAMES}?\)(?(5)|(?: *+{_ATTRIBUTES})?+)"
    rf"({SPACE})(?!<)"
)


class Parser(AttributeReader):
    """Each method fills the proto that it is given, whose place in the model is `path`.

    If there is a dict of `places`, it gets the offset at which each path was read, and `spans`
    is filled too.
    """

    def __init__(
        self,
        document: Document,
        raw_above: float = math.inf,
        places: dict[FieldPath, int] | None = None,
    ) -> None:
        super().__init__(document, raw_above)
        self._places = places
        self.spans = None if places is None else {}
        self.header_keys: set[str] = set()
        """The keys that the model's header gave."""
        self.plain_nodes: list[re.Match[str]] | None = None
        """If there is a list, it gets each match of `_NODE_LINE`."""
        self._attribute_lists: dict[str, list[AttributeProto]] = {}

    def _mark(self, path: FieldPath, offset: int | None = None) -> None:
        if self._places is not None:
            self._places[path] = self.start if offset is None else offset

    def annotated(self, read: Any, proto: Any, path: FieldPath) -> FieldPath:
        """Read an item with `read`, and the annotations before it."""
        spans = take_annotations(self)
        self._mark(path)
        read(proto, path)
        if spans:
            annotate(proto, spans, self)
        return path

    def _added(self, read: Any, owner: Any, path: FieldPath, field: str) -> FieldPath:
        """Read one more item of a repeated field."""
        items = getattr(owner, field)
        place = (*path, field, len(items))
        return self.annotated(read, items.add(), place)

    # Models and functions

    def model(self) -> ModelProto:
        model = ModelProto()
        with self.reporting():
            if read_literal(self, model):
                self.finish("model")
                return model
            while self.kind != END or not model.HasField("graph"):
                start = self.start
                try:
                    self._definition(model)
                except ParseError as error:
                    self.recover_definition(error, start)
        return model

    def _definition(self, model: ModelProto) -> None:
        if self.errors and self.token == "{":  # What came before this body was given up.
            model.graph.SetInParent()
            self._body(GraphProto(), ())
            return
        start, annotations = self.start, take_annotations(self)
        if not model.HasField("graph"):
            if self.token == "<":
                self._mark(())
                self.header_keys = self._header(model, (), syntax.MODEL_KEYS)
                annotate(model, annotations, self)
            else:
                self.jump(start)
            start, path = self.start, self.annotated(self.graph, model.graph, ("graph",))
        elif not (self.at_name() or self.token == "<"):
            raise self.expected("a function or nothing after the graph")
        elif self.errors and self.at_name() and self.peek() == "(":  # It may be the main graph.
            path = self.annotated(self.graph, GraphProto(), ())
        else:
            is_training = self.token == "training_info" and self.peek() == "{"
            self.jump(start)
            read = self._training if is_training else self.function
            path = self._added(read, model, (), "training_info" if is_training else "functions")
        self.span(path, start)

    def _header(self, proto: Any, path: FieldPath, keys: tuple[str, ...]) -> set[str]:
        given = set()

        def setting() -> FieldPath:
            self._mark((*path, self.token))
            key = self.word(keys, "a key of the header")
            given.add(key)
            self.expect(":", f"after {key}")
            if key == "opset_import":
                for _ in self.items("[", 'and a list such as ["" : 21]'):
                    start, place = self.start, (*path, key, len(proto.opset_import))
                    self._mark(place)
                    domain = self.string('a domain in double quotes, as in ["" : 21]')
                    self.expect(":")
                    proto.opset_import.add(domain=domain, version=self.integer("a version"))
                    self.span(place, start)
            elif key == "metadata_props":
                self.pairs(proto.metadata_props, (*path, key))
            elif key in ("ir_version", "model_version"):
                setattr(proto, key, self.integer())
            else:
                setattr(proto, key, self.string("a string in double quotes"))
            return (*path, key)

        self.each("<", read_lists.SETTING, setting)
        return given

    def _training(self, info: TrainingInfoProto, path: FieldPath) -> None:
        self.advance()
        unread = list(syntax.TRAINING_KEYS)
        for _ in self.items("{"):
            self._mark((*path, self.token))
            key = self.word(unread, "another part of training_info")
            unread.remove(key)
            self.expect(":")
            if key.endswith("binding"):
                self.pairs(getattr(info, key))
            else:
                self.graph(getattr(info, key), (*path, key))

    def function(self, function: FunctionProto, path: FieldPath) -> None:
        if self.token == "<":
            self._header(function, path, syntax.FUNCTION_KEYS)
        self._mark(path)
        start, function.name = self.start, self.name("the name of a function")
        self.span((*path, "name"), start)
        if self.token == "<":
            self.each("<", read_lists.ATTRIBUTE, partial(self._function_attribute, function, path))
        inputs, outputs = (partial(self._parameter, function, path, f) for f in ("input", "output"))
        self.each("(", read_lists.ENTRY, inputs, "and the function's inputs")
        self.expect("=>", "before the outputs")
        self.each("(", read_lists.ENTRY, outputs, "and the function's outputs")
        if self.token == "<":
            infos = partial(self._added, self._info, function, path, "value_info")
            self.each("<", read_lists.ENTRY, infos)
        self._body(function, path)

    def _function_attribute(self, function: FunctionProto, path: FieldPath) -> FieldPath:
        if not self.at_name() or self.peek() in (":", "=", "{"):
            return self._added(self.attribute, function, path, "attribute_proto")
        self._mark(place := (*path, "attribute", len(function.attribute)))
        function.attribute.append(self.name())
        return place

    def _parameter(self, function: FunctionProto, path: FieldPath, field: str) -> FieldPath:
        names = getattr(function, field)
        self._mark(place := (*path, field, len(names)))
        if self.at_name() and self.peek() in (",", ")"):
            names.append(self.name())
        else:
            self._added(self._info, function, path, "value_info")
            names.append(function.value_info[-1].name)
        return place

    # Graphs

    def graph(self, graph: GraphProto, path: FieldPath) -> None:
        self._mark(path)
        graph.name = self.name("the name of a graph")
        if self.token != "=>":
            inputs = partial(self._entry, graph, path, "input")
            self.each("(", read_lists.ENTRY, inputs, "and the graph's inputs")
        self.expect("=>", "before the outputs")
        outputs = partial(self._added, self._info, graph, path, "output")
        self.each("(", read_lists.ENTRY, outputs, "and the graph's outputs")
        if self.token == "<":
            self.each("<", read_lists.ENTRY, partial(self._entry, graph, path, "value_info"))
        self._body(graph, path)

    def _info(self, info: ValueInfoProto, path: FieldPath = ()) -> None:
        if self.token in TYPE_WORDS or self.token == "?":
            self.type(info.type)
            info.name = self.name("a name after the type")
        elif not read_literal(self, info):
            start, is_word = self.start, self.kind == NAME
            info.name = self.name("a type or a name")
            if is_word and (self.token in ("[", "(") or self.at_name()):
                self.jump(start)
                raise self.unknown_type()

    def _entry(self, graph: GraphProto, path: FieldPath, field: str) -> FieldPath:
        """An input or a value_info, or with a value, an initializer."""
        if field != "input" and self._places is None and self.plain_initializers(graph):
            return ()
        spans, start, place = take_annotations(self), self.start, path

        def add(name: str) -> Any:
            nonlocal place
            items = getattr(graph, name)
            self._mark(place := (*path, name, len(items)), start)
            return items.add()

        if field == "value_info" and at_literal(self, TensorProto):
            read_literal(self, item := add("initializer"))
        elif field == "value_info" and at_literal(self, SparseTensorProto):
            read_literal(self, item := add("sparse_initializer"))
        else:
            self._info(info := ValueInfoProto())
            has_value = self.accept("=")
            if has_value and info.type.HasField("sparse_tensor_type"):
                item = add("sparse_initializer")
                self.sparse_tensor(item, info.type, start)
                item.values.name = info.name
            elif has_value:
                item = add("initializer")
                item.name = info.name
                self.tensor(item, info.type, start)
            if field == "input" or not has_value:
                item = add(field)
                item.CopyFrom(info)
        annotate(item, spans, self)
        return place

    # Nodes

    def _body(self, body: GraphProto | FunctionProto, path: FieldPath) -> None:
        opening = self.start
        self.open("{", "and the nodes")
        level = self.level()
        while True:
            if self._places is None:
                self._node_lines(body.node)
            if self.token == "}":
                break
            start = self.start
            try:
                self.span(self._added(self.node, body, path, "node"), start)
            except ParseError as error:
                self.recover(error, read_lists.NODE, start, level)
        self.span((*path, "node"), opening)
        self.close()

    def _node_lines(self, nodes: Any) -> None:
        """Read as many ordinary nodes as come next. `node` gives the same, more slowly."""
        text, offset, add = self.text, self.start, nodes.add
        match_line, lists = syntax.pattern(_NODE_LINE).match, self._attribute_lists
        while match := match_line(text, offset):
            name, outputs, domain, op_type, before, inputs, after, _ = match.groups()
            node = add(
                input=_split(inputs) if inputs else None,
                output=_split(outputs),
                op_type=op_type,
                domain=domain[:-1],
            )
            if name:
                node.name = name.strip('"')
            if attributes := before or after:
                if attributes in lists:
                    node.attribute.extend(lists[attributes])
                elif self.is_faultless(match.start(5 if before else 7), self._attributes, node, ()):
                    lists[attributes] = node.attribute[:]
                else:
                    del nodes[-1]  # It is read again, slowly, to report its faults.
                    break
            if self.plain_nodes is not None:
                self.plain_nodes.append(match)
            offset = match.end()
        if offset != self.start:
            self.jump(offset)

    def node(self, node: NodeProto, path: FieldPath) -> None:
        if not (self.at_name() or self.token in ("[", "=", ",")):
            raise self.expected("a node or '}'" if self.opened else "a node")
        if self.token == "[":
            self.open("[")
            node.name = self.name() if self.at_name() else ""
            self.close()
        self._names(node.output, (*path, "output"))
        self.expect("=", "after the node's outputs")
        self._mark((*path, "op_type"))
        parts = ["" if self.token in ("(", "<", ".", ":") else self.name("an operator")]
        while self.accept("."):
            if parts == [""]:
                parts.clear()
            parts.append(self.name("an operator"))
        node.domain, node.op_type = ".".join(parts[:-1]), parts[-1]
        if self.accept(":"):
            node.overload = self.name("the name of an overload")
        if self.token == "<":
            self._attributes(node, path)
        self.open("(", "and the node's inputs")
        self._names(node.input, (*path, "input"))
        if self.at_number():
            raise self.error("an input is a name; a number needs a Constant node or an initializer")
        if self.token == "=":
            raise self.error("attributes go in angle brackets, as in Softmax(x) <axis = 1>")
        self.close("','" if node.input else "a name")
        if self.token == "<":
            if node.attribute:
                raise self.error("attributes go before the inputs or after them, not both")
            self._attributes(node, path)

    def _names(self, names: Any, path: FieldPath) -> None:
        """Names with commas. Nothing before a comma is an empty name."""
        while self.at_name() or self.token == ",":
            self._mark((*path, len(names)))
            names.append("" if self.token == "," else self.name())
            if not self.accept(","):
                break

    def _attributes(self, node: NodeProto, path: FieldPath) -> None:
        read = partial(self._added, self.attribute, node, path, "attribute")
        self.each("<", read_lists.ATTRIBUTE, read)


def _split(names: str) -> list[str]:
    """The names in a match of `_NAMES`, where a quoted one has no comma and no escape."""
    if '"' in names:
        return [name.strip('"') for name in names.replace(", ", ",").split(",")]
    return names.replace(" ", "").split(",") if "," in names else [names]
