"""Put nodes in an order in which they can run."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import ModelProto, NodeProto

from modelkit.errors import BuildValueError, CheckError
from modelkit.protos.walk import Body, bodies, copy_of, node_order


def sort_nodes(model: ModelProto) -> ModelProto:
    """Sort every graph and function, moving no more nodes than must move."""
    result = copy_of(model)
    for body in reversed(list(bodies(result))):  # Inner first, since sorting copies the nodes.
        try:
            order = node_order(body.node)
        except CheckError as error:
            raise BuildValueError(f"cannot sort the nodes: {error}") from None
        if order != sorted(order):
            set_nodes(body, (body.node[i] for i in order))
    return result


def set_nodes(body: Body, nodes: Iterable[NodeProto]) -> None:
    """Replace a body's nodes with copies of these, which may be its own."""
    count = len(body.node)
    body.node.extend(list(nodes))
    del body.node[:count]
