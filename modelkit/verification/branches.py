"""Which subgraphs a verification has compared, and models that take the others."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from modelkit.engine.steps import NodeEvent
from modelkit.graph import edit
from modelkit.graph.evaluate import constant_data
from modelkit.graph.nodes import Block, Node, in_order
from modelkit.graph.queries import call_of, label
from modelkit.graph.to_model import Written
from modelkit.graph.write import needed
from modelkit.infer.facts import shapeless
from modelkit.model import Model, Session, as_written, open_graph
from modelkit.ops import dims
from modelkit.protos.walk import all_nodes, subgraphs
from modelkit.verification.inputs import Feeds

Place = tuple[str, ...]
"""For a node: the first output and the attribute of each node around it, then its own first output.
For a subgraph: that of its node, then its attribute."""


_BRANCHES = ("then_branch", "else_branch")


class Coverage:
    """The subgraphs of a model that some inputs may reach, and no run has yet."""

    def __init__(self, model: Model) -> None:
        proto = model.bundle.proto
        has_subgraphs = any(subgraphs(node) for node in all_nodes(proto))
        self.model = model.inline_functions() if has_subgraphs and proto.functions else model
        """With a subgraph of its own for each call of a function."""
        blocks = _reachable(open_graph(self.model).root) if has_subgraphs else []
        self.missing = {
            (*_place(b.owner), b.attribute): b.owner for b in blocks if b.owner and b.nodes
        }
        owners = self.missing.items()
        self._choices = {p[:-1]: n.op_type for p, n in owners if n.op_type in ("If", "Loop")}

    def cover(self, model: Model, feeds: Feeds, max_trips: int | None) -> None:
        """Note the subgraphs that a run goes through, of this model or of one that is forced."""

        def watch(event: NodeEvent) -> None:
            frames = ((next(filter(None, f.node.output)), f.attribute or "") for f in event.path)
            self.missing.pop(tuple(chain.from_iterable(frames)), None)

        if self.missing:
            Session(model, max_trips=max_trips).run(None, feeds, watch=watch)

    def counterpart(self, subgraph: Place, other: Coverage) -> Place | None:
        """The same one in another version, if their If and Loop nodes pair up by name or order."""
        node, ours, theirs = subgraph[:-1], self._choices, other._choices
        if node not in ours or list(ours.values()) != list(theirs.values()):
            return None
        if ours.keys() != theirs.keys():
            node = list(theirs)[list(ours).index(node)]
        # Its condition may be the opposite one.
        options = [(*node, side) for side in (subgraph[-1], *_BRANCHES)]
        return next((place for place in options if place in other.missing), options[0])

    def describe(self, subgraph: Place) -> str:
        """One that is missing."""
        return f"{subgraph[-1]} of {label(self.missing[subgraph])}"

    def forced(self, subgraph: Place, *, alone: bool = False) -> Model:
        """The model, with each If and Loop on the way to a subgraph made to lead there.

        If `alone`, its outputs are those of the node of the main graph that holds the subgraph.
        """
        draft = open_graph(self.model)
        nodes = {_place(node): node for node in draft.root.all_nodes() if node.bodies}
        for end in range(1, len(subgraph), 2):
            node, is_then = nodes[subgraph[:end]], subgraph[end] == "then_branch"
            if node.op_type == "If":
                edit.link_one(node, 0, draft.constant(np.array(is_then)))
            elif node.op_type == "Loop":
                once = (draft.constant(np.array(x)) for x in (1, True))
                edit.link(node, [*once, *node.inputs[2:]])
        if alone:
            for output in in_order(draft.root.outputs):
                edit.drop_output(output)
            for slot in filter(None, nodes[subgraph[:1]].outputs):
                draft.add_output(
                    draft.root, slot, ValueInfoProto(type=shapeless(slot.fact.type).proto)
                )
        return as_written(Written(draft), None)


def _place(node: Node) -> Place:
    around = [block for block in node.block.outward() if block.owner][::-1]
    return *(
        part for b in around if b.owner for part in (b.owner.first_name, b.attribute)
    ), node.first_name


def _reachable(root: Block) -> list[Block]:
    """Without those that no output needs, and those that inference shows never to run."""
    blocks = [root]
    for block in blocks:  # It grows on the way.
        live = needed(output.slot for output in block.outputs)[0]
        for node in filter(live.__contains__, block.nodes):
            blocks += (body for body in node.bodies if not _never_runs(node, body))
    return blocks


def _never_runs(node: Node, body: Block) -> bool:
    def number(position: int) -> Any:
        slot = node.inputs[position]
        data = constant_data(slot) if slot else None
        return call_of(node).number(position) if data is None else data.item()

    if node.op_type == "If":
        return number(0) is not None and bool(number(0)) != (body.attribute == "then_branch")
    return node.op_type == "Loop" and (dims.at_most(number(0), 0) or number(1) is False)
