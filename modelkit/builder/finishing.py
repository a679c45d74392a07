"""What `Graph.build` does: write a graph as a model that onnx accepts, and check it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterable
from copy import copy
from typing import Any

import numpy as np
from onnx import ModelProto, SparseTensorProto, TensorProto, shape_inference

from modelkit.builder.calls.append import apply
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.value import Value
from modelkit.errors import BuildCheckError, BuildTypeError, BuildValueError, did_you_mean
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.functions import drop_impossible_branches
from modelkit.graph.inference import infer_until
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of
from modelkit.graph.to_model import Written
from modelkit.infer.check import find_problems, onnx_objection
from modelkit.infer.facts import sizes_in
from modelkit.model import Model, located
from modelkit.ops.signature import schema_attribute
from modelkit.ort.check import find_refusals
from modelkit.protos.metadata import checked_text
from modelkit.protos.nodes import attribute_value
from modelkit.protos.tensors import to_dense
from modelkit.protos.types import TensorType
from modelkit.protos.versions import NEWEST_OPSETS
from modelkit.protos.weights import Bundle, store

# Nodes that are valid but that onnx's strict inference refuses, rewritten in forms that it takes.
# Each rewrite keeps the node's outputs, so nothing is inferred again. Nodes that came with a model
# stay as they are.

_POOLS = ("MaxPool", "AveragePool", "LpPool")


def conform(draft: Draft, nodes: Iterable[Node]) -> None:
    for node in _new_nodes(nodes, _FORMS):
        with draft.inside(node.block):
            _FORMS[node.op_type](draft, node)
    if not draft.parent:  # A function has only Constant nodes.
        for slot in filter(_is_read_as_dense, draft.sparse):
            _unstore(draft, slot)


def rewrite_loops(draft: Draft) -> None:
    if (rewrite := draft.tracing.rewrite_loops) and draft.tracing.loops:
        rewrite(draft, draft.tracing.loops)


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


# What `Graph.build` does: write a graph as a model, and check it.


def finish(draft: Draft) -> Written:
    """The model, but for its header. The graph is left as it was, since more work may follow."""
    require_assumed_sizes(draft)
    infer_until(draft)
    with draft.journal.trying():
        edits, draft.edits = draft.edits, copy(draft.edits)
        draft.journal.on_undo(setattr, draft, "edits", edits)
        _tie_outputs(draft)
        rewrite_loops(draft)
        nodes = [
            n
            for b in draft.root.all_blocks()
            for n in b.nodes
            if n.op_type in NEEDS_CARE and n.is_alive
        ]
        conform(draft, nodes)
        if draft.edits.is_retyped:
            drop_impossible_branches(draft)
        written = Written(draft)
        if pools := open_pools(draft, nodes):
            draft.needs_checker = True
        choices = (n for n in nodes if n.op_type == "If" and not (draft.opened and n.is_settled))
        is_decided = any(slot.fact.values for node in choices for slot in node.inputs if slot)
        # Models declare either size for such a pool, and onnx's own needs no change.
        if (pools or is_decided) and not _passes_strict_inference(written.proto):
            for pool in pools:
                round_down(draft, pool)
            drop_impossible_branches(draft)
            written = Written(draft)
    return written


def write_header(
    proto: ModelProto,
    producer: str | None,
    producer_version: str | None,
    domain: str | None,
    model_version: int | None,
) -> None:
    """Set the fields that are not None."""
    if producer is not None and checked_text("producer", producer) != proto.producer_name:
        proto.producer_name = producer
        proto.ClearField("producer_version")  # It was the earlier producer's.
    if producer_version is not None:
        proto.producer_version = checked_text("producer_version", producer_version)
    if domain is not None:
        proto.domain = checked_text("domain", domain)
    if model_version is not None:
        if isinstance(model_version, bool) or not hasattr(model_version, "__index__"):
            raise BuildTypeError(f"model_version is an int, not {model_version!r}")
        if not -(2**63) <= model_version < 2**63:
            raise BuildValueError(f"model_version {model_version} does not fit in int64")
        proto.model_version = model_version


def check_built(draft: Draft, model: Model) -> None:
    """Each call and edit was checked as it was made, which leaves what came in as protos."""
    is_suspect = draft.opened or draft.needs_checker or draft.functions
    if draft.edits.inherited or (is_suspect and onnx_objection(model.bundle.proto)):
        _refuse_new_problems(draft, model)
    if draft.target and (refusals := find_refusals(model.bundle)):
        raise BuildCheckError(located(model, refusals))


def _refuse_new_problems(draft: Draft, model: Model) -> None:
    """What came with the model may be something that its runtime knows, or tolerates."""
    if problems := find_problems(model.bundle):
        if not (
            draft.opened and find_problems(Bundle(draft.opened.model, draft.constants.weights))
        ):
            raise BuildCheckError(located(model, problems))
        message = f"the model came with this, and still has it: {BuildCheckError(problems[:3])}"
        warnings.warn(message, stacklevel=4)


def _tie_outputs(draft: Draft) -> None:
    """Make the outputs wait for the guards, those that an edit has put in a body too."""
    for block in reversed(draft.root.all_blocks() if draft.opened else [draft.root]):
        if block.token and (block is draft.root or block.rest):
            Tracer(draft, Value).tie_outputs(block)


def require_assumed_sizes(draft: Draft) -> None:
    """A range for a size that no input has would never be checked."""
    for name in draft.assumed:
        if name not in draft.size_sources and not draft.opened:
            hint = did_you_mean(name, draft.size_sources)
            raise BuildValueError(f"assume names {name!r}, which is a size of no input{hint}")


def _passes_strict_inference(proto: ModelProto) -> bool:
    try:
        shape_inference.infer_shapes(proto, strict_mode=True)
    except shape_inference.InferenceError:
        return False
    return True
