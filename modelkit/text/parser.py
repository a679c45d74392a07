"""Text to protos, and the text kept so that a later problem can be shown at its line."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from onnx import (
    IR_VERSION,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    defs,
    helper,
)

from modelkit.errors import BuildValueError, FieldPath, Problem
from modelkit.protos.origins import WIDTH, Line, Table, first_output, places
from modelkit.protos.versions import (
    DEFAULT_OPSET,
    NEWEST_OPSETS,
    canonical_domain,
    opsets_of,
    required_ir_version,
)
from modelkit.protos.walk import Body, all_nodes
from modelkit.protos.weights import MAX_INLINE_BYTES
from modelkit.text.comments import Comments, find_comments
from modelkit.text.read_lists import Spans
from modelkit.text.read_models import Parser
from modelkit.text.scanner import Document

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


# A model's text, kept so that a problem found later can be shown at its line.


class _Reading(NamedTuple):
    offsets: dict[FieldPath, int]
    spans: Spans
    origins: Table


class Source:
    """The text of a model, and the name of its file."""

    def __init__(self, text: str | Document, filename: str = "") -> None:
        self.document = text if isinstance(text, Document) else Document.of_file(text, filename)

    def model(self) -> ModelProto:
        """The model, with the opsets and IR version supplied if the header lacks them."""
        parser = Parser(self.document, raw_above=MAX_INLINE_BYTES)
        model = parser.model()
        if "opset_import" not in parser.header_keys and not model.opset_import:
            _supply_opsets(model)
        if "ir_version" not in parser.header_keys and not model.ir_version:
            try:
                model.ir_version = required_ir_version(model)[0]
            except BuildValueError:  # An unknown opset, which checking reports at its line.
                model.ir_version = IR_VERSION
        return model

    def locate(self, problem: Problem) -> Problem:
        """The problem, with the file, line and column of the nearest thing on its path."""
        path, offsets = tuple(problem.path), self._reading.offsets
        while path and path not in offsets:
            path = path[:-1]
        offset = offsets.get(path, offsets.get(("graph",), 0))
        return self.document.problem(offset, problem.reason, problem.path)

    def comments(self, model: ModelProto) -> Comments | None:
        """The comments of the model that was read, which are looked for when first needed."""
        if "#" not in self.document.text:
            return None
        return Comments(model, lambda: find_comments(self.document, self._reading.spans))

    def origins(self) -> Table:
        """The line of each node."""
        return self._reading.origins

    @cached_property
    def _reading(self) -> _Reading:
        """Where each part was read. Recording that is slow, so it takes a second reading."""
        offsets: dict[FieldPath, int] = {}
        parser = Parser(self.document, MAX_INLINE_BYTES, offsets)
        origins: Table = {}
        for scope, path, body in places(parser.model()):
            for position, node in enumerate(body.node):
                offset = offsets.get((*path, "node", position))
                line = None if offset is None else self._line(offset)
                origins.setdefault(scope, {})[first_output(node)] = line
        return _Reading(offsets, parser.spans or {}, origins)

    def _line(self, offset: int) -> Line:
        """A line that is too long to show starts at the offset."""
        document = self.document
        _, is_near, before = document.text[max(0, offset - WIDTH // 2) : offset].rpartition("\n")
        after, is_whole, _ = document.text[offset : offset + WIDTH].partition("\n")
        before = before if is_near or offset <= WIDTH // 2 else "..."
        after += "" if is_whole or offset + WIDTH >= len(document.text) else "..."
        number = document.line(offset)
        return Line(document.filename or "<text>", number, (before + after).strip())


def _supply_opsets(model: ModelProto) -> None:
    """Import every domain that is used, in the model and in each function that imports none."""
    used = _operators(model)
    for function in model.functions:
        used.setdefault(canonical_domain(function.domain), set())
    stated = opsets_of([opset for function in model.functions for opset in function.opset_import])
    versions = {"": DEFAULT_OPSET}
    for domain, operators in used.items():
        versions.setdefault(domain, stated.get(domain) or _fitting_version(domain, operators))
    for domain, version in versions.items():
        model.opset_import.add(domain=domain, version=version)
    for function in model.functions:
        if not function.opset_import:
            for domain in dict.fromkeys(["", *_operators(function)]):
                function.opset_import.add(domain=domain, version=versions[domain])


def _operators(root: ModelProto | Body) -> dict[str, set[str]]:
    """The operators that are used, by domain."""
    used: dict[str, set[str]] = {}
    for node in all_nodes(root):
        used.setdefault(canonical_domain(node.domain), set()).add(node.op_type)
    return used


def _fitting_version(domain: str, operators: set[str]) -> int:
    """The newest version that has these operators and is no newer than the default opset."""
    ir_versions = helper.OP_SET_ID_VERSION_MAP
    limit = ir_versions["ai.onnx", DEFAULT_OPSET]
    versions = range(NEWEST_OPSETS.get(domain, 1), 0, -1)

    def usable(version: int) -> int:
        known = (name for name in operators if defs.has(name, version, domain))
        return sum(not defs.get_schema(name, version, domain).deprecated for name in known)

    return max((v for v in versions if ir_versions.get((domain, v), 0) <= limit), key=usable)
