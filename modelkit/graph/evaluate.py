"""The data of the values that are constants, or are computed from constants alone."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.engine.session import Session
from modelkit.errors import ModelkitError
from modelkit.graph.budget import Budget, stored_bytes
from modelkit.graph.nodes import Node, Output, Slot, owners
from modelkit.graph.queries import node_is_random
from modelkit.graph.to_model import submodel
from modelkit.protos.elements import Array
from modelkit.protos.tensors import to_dense
from modelkit.protos.weights import read


def constant_data(slot: Slot) -> Array | None:
    """A read-only array, or None for what is not a tensor, not constant, or cannot be computed."""
    data = _data(slot, slot.block.draft.budget or Budget()) if is_constant(slot) else None
    if not isinstance(data, np.ndarray):
        return None
    view: Array = data.view()
    view.flags.writeable = False
    return view


def is_constant(slot: Slot) -> bool:
    draft = slot.block.draft
    if slot.node is None:
        return draft.is_constant(slot)
    computed = draft.computed
    pending = [slot.node]
    while pending:
        node = pending[-1]
        if node not in computed:
            reads = node.reads()
            if any(_is_known_to_vary(other) for other in reads) or varies_itself(node):
                computed[node] = False
            elif unsettled := [s.node for s in reads if s.node and s.node not in computed]:
                pending.append(unsettled[0])
                continue
            else:
                computed[node] = True
        pending.pop()
    return computed[slot.node] is not False


def forget_data(edited: Node | Output) -> None:
    """Forget what was computed from a use that an edit has changed."""
    draft = edited.block.draft
    computed = draft.computed
    draft.journal.on_undo(computed.clear)
    pending = [edited] if computed else []
    while pending:
        use = pending.pop()
        for node in (use, *owners(use)):
            if isinstance(node, Node) and node in computed:
                was_varying = computed.pop(node) is False
                slots = [*filter(None, node.outputs)]
                if not was_varying or any(map(is_constant, slots)):
                    pending += (other for slot in slots for other in slot.uses)


def _is_known_to_vary(slot: Slot) -> bool:
    draft = slot.block.draft
    return draft.computed.get(slot.node) is False if slot.node else not draft.is_constant(slot)


def varies_itself(node: Node) -> bool:
    """Whether a node may draw random numbers, or depends on an attribute of its function."""
    nodes = [node, *(inner for body in node.bodies for inner in body.all_nodes())]
    return node_is_random(node) or any(inner.references for inner in nodes)


def _data(slot: Slot, budget: Budget) -> Any:
    draft = slot.block.draft
    if slot.node is None:
        assert slot.tensor is not None
        if isinstance(slot.tensor, TensorProto):
            return read(slot.tensor, draft.constants.weights)
        return to_dense(slot.tensor)
    computed = draft.computed
    pending = [slot.node]
    while pending:
        node = pending[-1]
        if waiting := [s.node for s in node.reads() if s.node and computed[s.node] is True]:
            pending += waiting
        elif computed[pending.pop()] is True:
            computed[node] = _run(node, budget)
    results = computed[slot.node]
    assert isinstance(results, list)
    return results[slot.node.outputs.index(slot)]


def _run(node: Node, budget: Budget) -> list[Any]:
    """A node's results. All are None if it is not known, fails, or takes too much work."""
    feeds = {slot: _data(slot, budget) for slot in node.reads()}
    outputs = [*filter(None, node.outputs)]
    try:
        bundle = submodel(node.block.draft, [node], feeds, outputs)
        stored = (data for slot, data in feeds.items() if slot.node is None)
        budget.allow_for(sum(data.nbytes for data in stored) + stored_bytes(bundle.proto))
        session = Session(bundle, meter=budget)
        results = iter(session.run(None, {slot.name: data for slot, data in feeds.items()}))
    except ModelkitError:
        return [None] * len(node.outputs)
    return [next(results) if slot else None for slot in node.outputs]


def stored_data(slot: Slot | None) -> Array | None:
    """The data of a dense initializer that no feed can replace."""
    return constant_data(slot) if slot and isinstance(slot.tensor, TensorProto) else None
