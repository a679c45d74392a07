"""What a `watch` callback is told about each node."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from onnx import NodeProto

from modelkit.errors import printable
from modelkit.protos.nodes import describe_node


class Frame(NamedTuple):
    """One step into a subgraph or a function."""

    node: NodeProto
    """The node that holds the subgraph or calls the function."""
    attribute: str | None
    """The subgraph's attribute, such as `then_branch`. None for a function."""
    trip: int | None = None
    """The iteration of a Loop, Scan or SequenceMap, from 0."""

    def __str__(self) -> str:
        if self.attribute is None:
            return f"function {printable(self.node.op_type)}, called by {describe_node(self.node)}"
        trip = "" if self.trip is None else f", trip {self.trip}"
        return f"{printable(self.attribute)} of {describe_node(self.node)}{trip}"


class NodeEvent(NamedTuple):
    """A node that has just run. The arrays are read-only, and stay valid after the run.

    Example:
        >>> session = mk.Session(mk.parse("g (float x) => (float y) { y = Neg(x) }"))
        >>> _ = session.run(None, {"x": 2}, watch=lambda e: print(e.node.op_type, *e.outputs))
        Neg -2.0
    """

    node: NodeProto
    """Inside a function, its attribute references are already replaced by values."""
    path: tuple[Frame, ...]
    """The subgraphs and functions around the node, outermost first. Empty in the main graph."""
    opsets: Mapping[str, int]
    inputs: list[Any]
    """One for each of `node.input`; None where that is omitted."""
    captured: dict[str, Any]
    """The outer values that the node's subgraphs read."""
    outputs: list[Any]
    """One for each of `node.output`; None where that is omitted."""


Watch = Callable[[NodeEvent], object]


class Trace(NamedTuple):
    """A callback, and where in the model the run is."""

    watch: Watch
    path: tuple[Frame, ...] = ()

    def inside(self, frame: Frame) -> Trace:
        return Trace(self.watch, (*self.path, frame))


class WatchStopped(BaseException):
    """Carries a callback's own exception past the handlers that blame errors on nodes."""

    def __init__(self, error: Exception) -> None:
        self.error = error
