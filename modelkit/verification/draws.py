"""Giving a model and its peer the same random numbers, so that their values can be compared."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, ValueInfoProto

from modelkit.engine.session import run_node
from modelkit.engine.watch import NodeEvent
from modelkit.graph import edit
from modelkit.graph.inference import infer_until
from modelkit.graph.inlining import give_way
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import is_output, operand
from modelkit.graph.to_model import Written
from modelkit.model import Model, Session, as_written, open_graph
from modelkit.ops.traits import draws, traits_of
from modelkit.protos.elements import Array
from modelkit.protos.types import type_of
from modelkit.protos.walk import all_nodes
from modelkit.protos.weights import store
from modelkit.verification.inputs import Feeds
from modelkit.verification.peers import OtherModel, Peer, Runtime, match_names

_Draws = dict[bytes, NodeEvent]
"""The first event of each node that drew, by the node's bytes."""


def with_same_draws(
    model: Model, peer: Peer, feeds: Feeds, max_trips: int | None
) -> tuple[Model, Peer] | None:
    """Both sides, changed to draw alike on these feeds. None where that cannot be arranged."""
    model = _flattened(model)
    ours = _draws(model, feeds, max_trips)
    if isinstance(peer, Runtime):
        pinned = _with_constants(model, ours)
        return None if _draws(pinned, feeds, max_trips) else (pinned, peer)
    if not isinstance(peer, OtherModel):
        return None
    # Two models share a generator, so with the same seeds their attributes are compared too.
    other = _flattened(peer.model)
    theirs = _draws(other, peer.feeds(feeds), max_trips)
    a, b = ({event.node.output[0]: event.node for event in d.values()} for d in (ours, theirs))
    pairs = match_names(list(a), list(b))
    if len(pairs) != max(len(a), len(b)) or not all(_are_alike(a[k], b[pairs[k]]) for k in pairs):
        return None
    model = _with_seeds(model, list(pairs))
    return model, OtherModel(model, _with_seeds(other, list(pairs.values())), max_trips, peer.on)


def _may_draw(node: NodeProto) -> bool:
    return traits_of(node.domain, node.op_type).may_be_random


def _flattened(model: Model) -> Model:
    """Each call of a function has draws of its own."""
    nodes = (node for function in model.bundle.proto.functions for node in all_nodes(function))
    return model.inline_functions() if any(map(_may_draw, nodes)) else model


def _draws(model: Model, feeds: Feeds, max_trips: int | None) -> _Draws:
    found: _Draws = {}

    def watch(event: NodeEvent) -> None:
        numbers = [x.item() if getattr(x, "size", 0) == 1 else x for x in event.inputs]
        if _may_draw(event.node) and draws(event.node, event.opsets.get("", 1), numbers):
            found.setdefault(event.node.SerializeToString(), event)

    Session(model, max_trips=max_trips).run(None, feeds, watch=watch)
    return found


def _are_alike(a: NodeProto, b: NodeProto) -> bool:
    return a.op_type.removesuffix("Like") == b.op_type.removesuffix("Like")


def _with_seeds(model: Model, outputs: list[str]) -> Model:
    draft = open_graph(model)
    for node in draft.root.all_nodes():
        if node.traits.may_be_random and node.first_name in outputs:
            seed = outputs.index(node.first_name) + 1
            edit.set_attributes(node, seed=seed if node.op_type == "Dropout" else float(seed))
    return as_written(Written(draft), model)


def _with_constants(model: Model, drawn: _Draws) -> Model:
    """Our draws stand in for the nodes. What a draw's odds come from becomes an output."""
    draft = open_graph(model)
    infer_until(draft)
    for node in [node for node in draft.root.all_nodes() if node.traits.may_be_random]:
        if not node.source or not (event := drawn.get(node.source.SerializeToString())):
            continue
        has_odds = node.op_type in ("Bernoulli", "Multinomial") and not event.path
        if has_odds and not is_output(odds := operand(node)):
            draft.add_output(draft.root, odds, ValueInfoProto(type=type_of(event.inputs[0]).proto))
        results = _stand_ins(node, event)
        give_way(node, results, {slot.node for slot in results if slot.node})
    return as_written(Written(draft), model)


def _stand_ins(node: Node, event: NodeEvent) -> list[Slot]:
    def constant(value: Array) -> Slot:
        tensor = store(value, "", node.block.draft.constants.weights)
        return edit.add(node.block, "Constant", [], type_of(value), value=tensor)

    if node.op_type != "Dropout":
        return [constant(event.outputs[0])]
    x, *rest = event.inputs
    factors, *masks = map(constant, run_node(event.node, [np.ones_like(x), *rest], event.opsets))
    product = edit.add(node.block, "Mul", [operand(node), factors])
    assert product.node is not None
    edit.take_notes(product.node, node)
    return [product, *masks]
