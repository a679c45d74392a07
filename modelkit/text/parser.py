"""Reading models, graphs, functions, nodes and attributes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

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
from modelkit.text.excerpts import Document
from modelkit.text.fields import annotate, at_literal, read_literal, take_annotations
from modelkit.text.read_attributes import AttributeReader
from modelkit.text.read_data import read_data
from modelkit.text.scanner import END, NAME, SPACE
from modelkit.text.spelling import TYPE_WORDS

_P = TypeVar("_P")

# An ordinary node on one line: nearly all of a large graph, and read with a single match.
_NAME = rf'(?:{spelling.IDENTIFIER}|"[ !#-+\--\[\]-~]*+")'
_NAMES = rf"({_NAME}(?:, ?{_NAME})*+)"
_ATTRIBUTES = r'(<(?:[^<>"#(]{1,400}+|"[^"\\]{0,400}+"){1,40}+(?<!=)>)'
_NODE_LINE = (
    rf"{SPACE}(?:\[({_NAME})\] *+)?{_NAMES} *+= *+((?:{spelling.IDENTIFIER}\.)*+)"
    rf"({spelling.IDENTIFIER}) *+{_ATTRIBUTES}? *+\({_NAMES}?\)(?(5)|(?: *+{_ATTRIBUTES})?+)"
    rf"(?!{SPACE}<)"
)
# The start of an ordinary initializer, of which a graph may have as many as it has nodes.
_TENSOR_HEAD = rf"(\w++)(?:\[([0-9]{{1,9}}+(?:,[0-9]{{1,9}}+)*+)\])? ({_NAME}) = (?=\{{)"


def parse_model(text: str) -> ModelProto:
    """Read a model. What its header does not give, such as the opset, is left unset.

    Args:
        text: An optional header, a graph, and any functions.

    Returns:
        An `onnx.ModelProto`. `mk.parse` gives a `Model`, and supplies the versions.

    Raises:
        ParseError: The text is not valid. Its `problems` lists every error.

    Example:
        >>> mk.text.parse_model("<ir_version: 10> g (x) => (y) {y = Relu(x)}").ir_version
        10
    """
    return Parser(Document(text)).model()


def parse_graph(text: str) -> GraphProto:
    """Read a graph: `name (inputs) => (outputs) {nodes}`.

    Args:
        text: One graph, without a header.

    Returns:
        An `onnx.GraphProto`.

    Raises:
        ParseError: The text is not valid. Its `problems` lists every error.

    Example:
        >>> mk.text.parse_graph("g (x) => (y) {y = Relu(x)}").node[0].op_type
        'Relu'
    """
    return _parse(text, GraphProto(), Parser.graph, "graph")


def parse_function(text: str) -> FunctionProto:
    """Read a function, with its header.

    Args:
        text: One function.

    Returns:
        An `onnx.FunctionProto`.

    Raises:
        ParseError: The text is not valid. Its `problems` lists every error.

    Example:
        >>> mk.text.parse_function('<domain: "my"> Twice (x) => (y) {y = Add(x, x)}').domain
        'my'
    """
    return _parse(text, FunctionProto(), Parser.function, "function")


def parse_node(text: str) -> NodeProto:
    """Read one node, such as `y = Softmax(x) <axis = 1>`.

    Args:
        text: One node.

    Returns:
        An `onnx.NodeProto`.

    Raises:
        ParseError: The text is not valid. Its `problems` lists every error.

    Example:
        >>> mk.text.parse_node("y = Softmax(x) <axis = 1>").attribute[0].i
        1
    """
    return _parse(text, NodeProto(), Parser.node, "node")


def parse_type(text: str) -> TypeProto:
    """Read a type, such as `seq(float[N,3])`.

    Args:
        text: One type.

    Returns:
        An `onnx.TypeProto`.

    Raises:
        ParseError: The text is not valid. Its `problems` lists every error.

    Example:
        >>> mk.text.parse_type("float[N,3]").tensor_type.shape.dim[0].dim_param
        'N'
    """
    return _parse(text, TypeProto(), lambda parser, proto, _: parser.type(proto), "type")


def _parse(text: str, proto: _P, read: Callable[[Parser, _P, FieldPath], None], what: str) -> _P:
    parser = Parser(Document(text))
    parser.annotated(partial(read, parser), proto, ())
    parser.finish(what)
    return proto


class Parser(AttributeReader):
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
        if spans:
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
                self.annotated(self.attribute, function.attribute_proto.add(), place)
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
        self._mark(path)
        graph.name = self.name("the name of a graph")
        if self.token != "=>":
            for _ in self.items("(", "and the graph's inputs"):
                self._entry(graph, path, "input")
        self.expect("=>", "before the outputs")
        self._infos("(", graph, path, "output")
        for _ in self.items("<") if self.token == "<" else ():
            if self._places is not None or not self._plain_initializer(graph):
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

    def _plain_initializer(self, graph: GraphProto) -> bool:
        """Read an ordinary initializer, if one comes next. `_entry` gives the same, more slowly."""
        match = spelling.pattern(_TENSOR_HEAD).match(self.text, self.start)
        if not match or not (code := spelling.ELEMENT_CODES.get(match[1])):
            return False
        dims = list(map(int, match[2].split(","))) if match[2] else None
        tensor = graph.initializer.add(dims=dims, data_type=code, name=match[3].strip('"'))
        self.jump(match.end())
        read_data(self, tensor, self._raw_above)
        return True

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

    def _attributes(self, node: NodeProto, path: FieldPath) -> None:
        for index in self.items("<"):
            self.annotated(self.attribute, node.attribute.add(), (*path, "attribute", index))


def _split(names: str) -> list[str]:
    """The names in a match of `_NAMES`, where a quoted one has no comma and no escape."""
    if '"' in names:
        return [name.strip('"') for name in names.replace(", ", ",").split(",")]
    return names.replace(" ", "").split(",")
