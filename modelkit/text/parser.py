"""Reading models, graphs, functions, nodes and attributes."""

from __future__ import annotations

import math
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

from modelkit.errors import FieldPath
from modelkit.text import spelling
from modelkit.text.excerpts import Document, brief
from modelkit.text.fields import annotate, at_literal, read_literal, take_annotations
from modelkit.text.floats import BadNumber, read_float32
from modelkit.text.read_values import ValueReader
from modelkit.text.scanner import END, NAME, SPACE, integer_of
from modelkit.text.spelling import ITEM_KINDS, KIND_FIELDS, KIND_NAMES, LIST_KINDS, TYPE_WORDS

_FLOAT, _INT, _STRING = AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING

# An ordinary node on one line: nearly all of a large graph, and read with a single match.
_NAME = rf'(?:{spelling.IDENTIFIER}|"[ !#-+\--\[\]-~]*+")'
_NAMES = rf"({_NAME}(?:, ?{_NAME})*+)"
_ATTRIBUTES = r'(<(?:[^<>"#(]{1,400}+|"[^"\\]{0,400}+"){1,40}+>)'
_NODE_LINE = (
    rf"{SPACE}(?:\[({_NAME})\] *+)?{_NAMES} *+= *+((?:{spelling.IDENTIFIER}\.)*+)"
    rf"({spelling.IDENTIFIER}) *+{_ATTRIBUTES}? *+\({_NAMES}?\)(?(5)|(?: *+{_ATTRIBUTES})?+)"
    rf"(?!{SPACE}<)"
)


def parse_model(text: str) -> ModelProto:
    """Read a model. What its header does not give, such as the opset, is left unset."""
    return Parser(Document(text)).model()


def parse_graph(text: str) -> GraphProto:
    """Read a graph: `name (inputs) => (outputs) {nodes}`."""
    parser, graph = Parser(Document(text)), GraphProto()
    parser.annotated(parser.graph, graph, ())
    parser.finish("graph")
    return graph


def parse_function(text: str) -> FunctionProto:
    """Read a function, with its header."""
    parser, function = Parser(Document(text)), FunctionProto()
    parser.annotated(parser.function, function, ())
    parser.finish("function")
    return function


def parse_node(text: str) -> NodeProto:
    """Read one node, such as `y = Softmax(x) <axis = 1>`."""
    parser, node = Parser(Document(text)), NodeProto()
    parser.annotated(parser.node, node, ())
    parser.finish("node")
    return node


def parse_type(text: str) -> TypeProto:
    """Read a type, such as `seq(float[N,3])`."""
    parser, type = Parser(Document(text)), TypeProto()
    parser.annotated(lambda proto, _: parser.type(proto), type, ())
    parser.finish("type")
    return type


class Parser(ValueReader):
    """Each method fills the proto that it is given, whose place in the model is `path`.

    If there is a dict of `places`, it gets the offset at which each path was read.
    """

    def __init__(
        self,
        document: Document,
        raw_above: float = math.inf,
        places: dict[FieldPath, int] | None = None,
    ) -> None:
        super().__init__(document, raw_above)
        self._places = places
        self.header_keys: set[str] = set()
        """The keys that the model's header gave."""
        self._attribute_lists: dict[str, list[AttributeProto]] = {}

    def _mark(self, path: FieldPath, offset: int | None = None) -> None:
        if self._places is not None:
            self._places[path] = self.start if offset is None else offset

    def annotated(self, read: Any, proto: Any, path: FieldPath) -> None:
        """Read an item with `read`, and the annotations before it."""
        spans = take_annotations(self)
        self._mark(path)
        read(proto, path)
        annotate(proto, spans, self)

    # Models and functions

    def model(self) -> ModelProto:
        model, start = ModelProto(), self.start
        if read_literal(self, model):
            self.finish("model")
            return model
        spans = take_annotations(self)
        if self.token == "<":
            self._mark(())
            self.header_keys = self._header(model, (), spelling.MODEL_KEYS)
        else:
            spans = []
            self.jump(start)
        self.annotated(self.graph, model.graph, ("graph",))
        while self.kind != END:
            before = take_annotations(self)
            is_training = self.token == "training_info" and self.peek() == "{"
            if not (self.at_name() or self.token == "<"):
                raise self.expected("a function or nothing after the graph")
            items = model.training_info if is_training else model.functions
            path = ("training_info" if is_training else "functions", len(items))
            self.annotated(self._training if is_training else self.function, items.add(), path)
            annotate(items[-1], before, self)
        annotate(model, spans, self)
        return model

    def _header(self, proto: Any, path: FieldPath, keys: tuple[str, ...]) -> set[str]:
        given = set()
        for _ in self.items("<"):
            self._mark((*path, self.token))
            key = self.word(keys, "a key of the header")
            given.add(key)
            self.expect(":", f"after {key}")
            if key == "opset_import":
                for _ in self.items("[", 'and a list such as ["" : 21]'):
                    self._mark((*path, key, len(proto.opset_import)))
                    domain = self.string('a domain in double quotes, as in ["" : 21]')
                    self.expect(":")
                    proto.opset_import.add(domain=domain, version=self.integer("a version"))
            elif key == "metadata_props":
                self.pairs(proto.metadata_props)
            elif key in ("ir_version", "model_version"):
                setattr(proto, key, self.integer())
            else:
                setattr(proto, key, self.string("a string in double quotes"))
        return given

    def _training(self, info: TrainingInfoProto, path: FieldPath) -> None:
        self.advance()
        unread = list(spelling.TRAINING_KEYS)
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
            self._header(function, path, spelling.FUNCTION_KEYS)
        self._mark(path)
        function.name = self.name("the name of a function")
        for _ in self.items("<") if self.token == "<" else ():
            if self.at_name() and self.peek() not in (":", "=", "{"):
                self._mark((*path, "attribute", len(function.attribute)))
                function.attribute.append(self.name())
            else:
                place = (*path, "attribute_proto", len(function.attribute_proto))
                self.annotated(self._attribute, function.attribute_proto.add(), place)
        self._parameters(function, path, "input")
        self.expect("=>", "before the outputs")
        self._parameters(function, path, "output")
        self._infos("<", function, path, "value_info")
        self._body(function.node, path)

    def _parameters(self, function: FunctionProto, path: FieldPath, field: str) -> None:
        for index in self.items("(", f"and the function's {field}s"):
            self._mark((*path, field, index))
            if self.at_name() and self.peek() in (",", ")"):
                name = self.name()
            else:
                place = (*path, "value_info", len(function.value_info))
                self.annotated(self._info, function.value_info.add(), place)
                name = function.value_info[-1].name
            getattr(function, field).append(name)

    # Graphs

    def graph(self, graph: GraphProto, path: FieldPath) -> None:
        graph.name = self.name("the name of a graph")
        if self.token != "=>":
            for _ in self.items("(", "and the graph's inputs"):
                self._entry(graph, path, "input")
        self.expect("=>", "before the outputs")
        self._infos("(", graph, path, "output")
        for _ in self.items("<") if self.token == "<" else ():
            self._entry(graph, path, "value_info")
        self._body(graph.node, path)

    def _infos(self, bracket: str, owner: Any, path: FieldPath, field: str) -> None:
        infos = getattr(owner, field)
        if bracket == "(" or self.token == bracket:
            for _ in self.items(bracket, "and the graph's outputs"):
                place = (*path, field, len(infos))
                self.annotated(self._info, infos.add(), place)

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

    def _entry(self, graph: GraphProto, path: FieldPath, field: str) -> None:
        """An input or a value_info, or with a value, an initializer."""
        spans, start = take_annotations(self), self.start

        def add(name: str) -> Any:
            items = getattr(graph, name)
            self._mark((*path, name, len(items)), start)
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

    # Nodes

    def _body(self, nodes: Any, path: FieldPath) -> None:
        self.open("{", "and the nodes")
        while True:
            if self._places is None:
                self._node_lines(nodes)
            if self.token == "}":
                break
            place = (*path, "node", len(nodes))
            self.annotated(self.node, nodes.add(), place)
        self.close()

    def _node_lines(self, nodes: Any) -> None:
        """Read as many ordinary nodes as come next. `node` gives the same, more slowly."""
        text, offset, add = self.text, self.start, nodes.add
        match_line, lists = spelling.pattern(_NODE_LINE).match, self._attribute_lists
        while match := match_line(text, offset):
            name, outputs, domain, op_type, before, inputs, after = match.groups()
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
                else:
                    self.jump(match.start(5 if before else 7))
                    self._attributes(node, ())
                    lists[attributes] = node.attribute[:]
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

    # Attributes

    def _attributes(self, node: NodeProto, path: FieldPath) -> None:
        for index in self.items("<"):
            self.annotated(self._attribute, node.attribute.add(), (*path, "attribute", index))

    def _attribute(self, attribute: AttributeProto, path: FieldPath) -> None:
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
                setattr(attribute, KIND_FIELDS[kind], self._scalar(kind, value, start))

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
            scalars = [self._scalar(wanted, value, start) for value, start in values]
            getattr(attribute, KIND_FIELDS[attribute.type]).extend(scalars)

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
            self._mark(place)
            self.descend(spelling.GRAPH_DEPTH)
            self.graph(slot(AttributeProto.GRAPH), place)
            self.depth -= spelling.GRAPH_DEPTH
            return AttributeProto.GRAPH, None
        if self.token not in TYPE_WORDS and self.token != "?":
            if self.kind == NAME and self.peek() in ("[", "{"):
                raise self.unknown_type()
            hint = " (a string goes in double quotes)" * (self.kind == NAME)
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


def _split(names: str) -> list[str]:
    """The names in a match of `_NAMES`, where a quoted one has no comma and no escape."""
    if '"' in names:
        return [name.strip('"') for name in names.replace(", ", ",").split(",")]
    return names.replace(" ", "").split(",")


def _mismatch(wanted: int, found: int) -> str:
    return f"expected a value of kind {KIND_NAMES[wanted]}, found one of kind {KIND_NAMES[found]}"
