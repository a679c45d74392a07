"""Text to protos, as `onnx.parser` does it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

from modelkit.errors import FieldPath
from modelkit.text.excerpts import Document
from modelkit.text.read_models import Parser

_P = TypeVar("_P")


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
    return read_part(Document(text), GraphProto(), Parser.graph, "graph")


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
    return read_part(Document(text), FunctionProto(), Parser.function, "function")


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
    return read_part(Document(text), NodeProto(), Parser.node, "node")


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
    return read_part(
        Document(text), TypeProto(), lambda parser, proto, _: parser.type(proto), "type"
    )


def read_part(
    document: Document, proto: _P, read: Callable[[Parser, _P, FieldPath], None], what: str
) -> _P:
    parser = Parser(document)
    with parser.reporting():
        parser.annotated(partial(read, parser), proto, ())
        parser.finish(what)
    return proto
