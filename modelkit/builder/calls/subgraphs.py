"""`mk.subgraph`: what a traced body's graph says of itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, ValueInfoProto

from modelkit.builder.calls.attributes import TypeLike, declaration
from modelkit.errors import BuildValueError
from modelkit.protos.metadata import Metadata, checked_text, noted

Declarations = list[ValueInfoProto | None]


@dataclass(frozen=True)
class Subgraph:
    function: Callable[..., Any]
    header: GraphProto | None = None
    inputs: Declarations | None = None
    outputs: Declarations | None = None


def subgraph(
    function: Callable[..., Any],
    name: str,
    *,
    inputs: Sequence[TypeLike | None] | None = None,
    outputs: Sequence[TypeLike | None] | None = None,
    doc: str = "",
    metadata: Metadata | None = None,
) -> Subgraph:
    """Name and describe the graph of a body for `op.If`, `op.Loop`, `op.Scan` or `op.SequenceMap`.

    Args:
        function: The body, as those operators take it.
        name: The graph's name.
        inputs: The type to declare for each input, or None for the one that is inferred.
        outputs: Likewise, for each output.
        doc: The graph's doc string.
        metadata: Its metadata entries.

    Example:
        >>> g = mk.Graph("g")
        >>> x = g.input("x", mk.float32)
        >>> y = op.If(x > 0, then_branch=mk.subgraph(x.Relu, "up"), else_branch=x.Neg)
        >>> y.producer.attributes["then_branch"].name
        'up'
    """
    if not checked_text("a graph's name", name):
        raise BuildValueError("a graph needs a name")
    header = noted(GraphProto(name=name), doc, metadata)
    return Subgraph(function, header, _declarations(inputs), _declarations(outputs))


def as_subgraph(body: Any) -> Subgraph:
    return body if isinstance(body, Subgraph) else Subgraph(body)


def one_for_each(declared: Declarations | None, count: int, role: str) -> Declarations:
    if declared is not None and len(declared) != count:
        raise BuildValueError(f"the body has {count} {role}, and types for {len(declared)}")
    return [None] * count if declared is None else list(declared)


def _declarations(types: Sequence[TypeLike | None] | None) -> Declarations | None:
    return None if types is None else [None if t is None else declaration(t) for t in types]
