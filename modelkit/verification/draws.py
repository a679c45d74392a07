"""Giving a model and its peer the same random numbers, so that their values can be compared."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from modelkit.engine.session import run_node
from modelkit.engine.watch import NodeEvent
from modelkit.model import Model, Session, changed
from modelkit.ops.traits import draws, traits_of
from modelkit.protos.damage import spelt_out
from modelkit.protos.elements import Array
from modelkit.protos.names import Names, value_names
from modelkit.protos.types import type_of
from modelkit.protos.walk import all_nodes, bodies, copy_of
from modelkit.protos.weights import store, to_bundle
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
    proto = copy_of(model.bundle.proto)
    for node in filter(_may_draw, all_nodes(proto)):
        if node.output[0] in outputs:
            kept = [attribute for attribute in node.attribute if attribute.name != "seed"]
            seed = outputs.index(node.output[0]) + 1
            given = seed if node.op_type == "Dropout" else float(seed)
            kept.append(helper.make_attribute("seed", given))
            node.ClearField("attribute")
            node.attribute.extend(kept)
    return changed(model, to_bundle(proto, model.bundle.weights))


def _with_constants(model: Model, drawn: _Draws) -> Model:
    """Our draws stand in for the nodes. What a draw's odds come from becomes an output."""
    proto, weights = copy_of(model.bundle.proto), dict(model.bundle.weights)
    names = Names(value_names(proto))
    for body in reversed(list(bodies(proto))):
        nodes = []
        for node in body.node:
            event = drawn.get(node.SerializeToString()) if _may_draw(node) else None
            nodes += _stand_ins(event, names, weights) if event else [copy_of(node)]
        body.ClearField("node")
        body.node.extend(nodes)
    for event in drawn.values():
        if event.node.op_type in ("Bernoulli", "Multinomial") and not event.path:
            odds = event.node.input[0]
            if all(value.name != odds for value in proto.graph.output):
                proto.graph.output.add(name=odds, type=type_of(event.inputs[0]).proto)
    return changed(model, to_bundle(proto, weights))


def _stand_ins(event: NodeEvent, names: Names, weights: dict[str, Array]) -> list[NodeProto]:
    def constant(name: str, value: Any) -> NodeProto:
        return helper.make_node("Constant", [], [name], value=store(value, name, weights))

    node = event.node
    if node.op_type != "Dropout":
        return [constant(node.output[0], event.outputs[0])]
    x, *rest = event.inputs
    factors, *mask = run_node(node, [np.ones_like(x), *rest], event.opsets)
    name = names.fresh(f"{node.output[0]}_factors")
    masks = [constant(k, value) for k, value in zip(node.output[1:], mask, strict=True) if k]
    product = helper.make_node("Mul", [node.input[0], name], node.output[:1], spelt_out(node.name))
    return [constant(name, factors), product, *masks]
