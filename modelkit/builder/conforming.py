"""Nodes that are valid but that onnx's strict inference refuses, rewritten in forms that it takes.

Each rewrite keeps the node's outputs, so nothing is inferred again. Nodes that came with a model
stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto

from modelkit.builder.calls.append import apply
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of
from modelkit.infer.shapes import sizes_in
from modelkit.ops.schema_attributes import schema_attribute
from modelkit.protos.attributes import attribute_value
from modelkit.protos.tensors import to_dense
from modelkit.protos.types import TensorType
from modelkit.protos.versions import NEWEST_OPSETS
from modelkit.protos.weights import store

_POOLS = ("MaxPool", "AveragePool", "LpPool")


def conform(draft: Draft, nodes: Iterable[Node]) -> None:
    for node in _new_nodes(nodes, _FORMS):
        with draft.inside(node.block):
            _FORMS[node.op_type](draft, node)
    if not draft.parent:  # A function has only Constant nodes.
        for slot in filter(_is_read_as_dense, draft.sparse):
            _unstore(draft, slot)


def open_pools(draft: Draft, nodes: Iterable[Node]) -> list[Node]:
    """The pools that may have a last window in the padding, which onnx counts before opset 22."""
    pools = _new_nodes(nodes, _POOLS) if draft.opset < 22 else []
    return [pool for pool in pools if _attributes(pool).get("ceil_mode")]


def round_down(draft: Draft, pool: Node) -> None:
    """Give a pool just the padding that its windows need, in place of `ceil_mode`."""
    given, sizes = _attributes(pool), _sizes(pool.inputs[0])[2:]
    rank = len(given["kernel_shape"])
    is_fixed = len(sizes) == rank and all(isinstance(size, int) for size in sizes)
    if not is_fixed or given.get("auto_pad", "NOTSET") != "NOTSET":
        return
    before, after = np.reshape(given.get("pads", [0] * 2 * rank), (2, rank))
    stride, dilation = (np.array(given.get(key, [1] * rank)) for key in ("strides", "dilations"))
    reach, extent = (np.array(given["kernel_shape"]) - 1) * dilation + 1, before + sizes
    count = np.minimum(-((reach - extent - after) // stride) + 1, -(-extent // stride))
    needed = np.maximum((count - 1) * stride + reach - extent, 0)
    if not given.get("count_include_pad") or (needed <= after).all():
        _become(pool, **given | {"ceil_mode": 0, "pads": [*before, *needed]})


def _mean_variance_normalization(draft: Draft, node: Node) -> None:
    """Up to version 13, its function body has no default for `axes`, and only float constants."""
    [x], given = node.inputs, _attributes(node)
    element = getattr(x and x.fact.type, "element", 0)
    if draft.domains.operator("", node.op_type).since > 13:
        return
    if element in (0, TensorProto.FLOAT):
        if "axes" not in given and draft.opset >= 13:
            _become(node, axes=[0, 2, 3], **given)
        return
    axes = given.setdefault("axes", [0, 2, 3])
    if element == TensorProto.DOUBLE:
        centred = apply(draft, "Sub", x, apply(draft, "ReduceMean", x, axes=axes or None))
        squares = apply(draft, "Mul", centred, centred)
        deviation = apply(draft, "Sqrt", apply(draft, "ReduceMean", squares, axes=axes or None))
        _become(node, "Div", [centred, apply(draft, "Add", deviation, 1e-9)])
    else:
        wide = apply(draft, node.op_type, apply(draft, "Cast", x, to=np.float32), **given)
        _become(node, "Cast", [wide], to=element)


def _conv_transpose(_: Draft, node: Node) -> None:
    given = _attributes(node)
    if (shape := given.get("output_shape")) and len(shape) == len(_sizes(node.inputs[0])):
        _become(node, **given | {"output_shape": shape[2:]})


def _pad(draft: Draft, node: Node) -> None:
    axes = node.inputs[3] if len(node.inputs) > 3 else None
    if axes and getattr(axes.fact.type, "element", 0) == TensorProto.INT32 and _is_constant(axes):
        edit.link_one(node, 3, apply(draft, "Cast", axes, to=np.int64))


def _range(draft: Draft, node: Node) -> None:
    if all(map(_is_constant, node.inputs)):
        for position, slot in enumerate(node.inputs):
            if _sizes(slot):
                edit.link_one(node, position, apply(draft, "Squeeze", slot))


def _reshape(draft: Draft, node: Node) -> None:
    """A -1 cannot be worked out from the sizes beside it if one is a copied 0."""
    target = node.inputs[-1]
    values = (target and target.fact.values) or ()
    if -1 in values and (0, 0) in zip(values, _sizes(node.inputs[0]), strict=False):
        sizes = _sizes(node.outputs[0])
        size = sizes[values.index(-1)] if sizes else None
        if isinstance(size, int) and size > 0:
            exact = [size if value == -1 else value for value in values]
            edit.link_one(node, 1, draft.constant(np.array(exact, np.int64)))
        else:
            edit.link_one(
                node, 1, apply(draft, "Identity", target)
            )  # onnx does not look through it.


def _top_k(draft: Draft, node: Node) -> None:
    if (k := node.inputs[-1]) and k.fact.values == (0,) and _is_constant(k):
        edit.link_one(node, 1, apply(draft, "Identity", k))


_FORMS: dict[str, Callable[[Draft, Node], None]] = {
    "ConvTranspose": _conv_transpose,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "TopK": _top_k,
}


NEEDS_CARE = {*_FORMS, *_POOLS, "If"}
"""The operators that `build` may have to write in another way."""


def _is_read_as_dense(slot: Slot) -> bool:
    """An operator of another domain may well want a sparse initializer."""
    draft = slot.block.draft
    return slot not in slot.block.inputs and any(
        not isinstance(use, Node) or use.domain in NEWEST_OPSETS or use.key in draft.functions
        for use in slot.uses
    )


def _unstore(draft: Draft, slot: Slot) -> None:
    """onnx gives a sparse initializer a sparse type, and a sparse Constant a dense one."""
    assert isinstance(slot.tensor, SparseTensorProto)
    if draft.opset < 11:
        edit.set_tensor(slot, store(to_dense(slot.tensor), "", draft.constants.weights))
    else:
        edit.store_as_node(slot)


def _new_nodes(nodes: Iterable[Node], op_types: Container[str]) -> list[Node]:
    chosen = (node for node in nodes if node.op_type in op_types)
    return [node for node in chosen if not (node.domain or node.is_settled)]


def _become(node: Node, op_type: str = "", inputs: Any = None, /, **attributes: Any) -> None:
    """The form may hold for these attributes alone, so they are no longer references."""
    operator = node.block.draft.domains.operator("", op_type or node.op_type)
    protos = {name: schema_attribute(operator, name, value) for name, value in attributes.items()}
    edit.become(node, operator.name, inputs or node.inputs, **protos)


def _attributes(node: Node) -> dict[str, Any]:
    return {name: attribute_value(proto) for name, proto in attributes_of(node).items()}


def _sizes(slot: Slot | None) -> list[Any]:
    return list(sizes_in(slot.fact.type)) if slot and isinstance(slot.fact.type, TensorType) else []


def _is_constant(slot: Slot | None) -> bool:
    """As onnx's inference sees it."""
    return bool(
        slot and (slot.tensor is not None or (slot.node and slot.node.op_type == "Constant"))
    )
