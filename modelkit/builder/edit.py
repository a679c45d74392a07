"""Find the readers of a value, and give them another. An edit costs only what it touches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from heapq import heappop, heappush
from typing import Any

from onnx import AttributeProto, NodeProto

from modelkit.builder.draft import Draft
from modelkit.builder.records import Node, Slot
from modelkit.builder.value import Value
from modelkit.errors import BuildError, printable
from modelkit.infer.facts import Conflict, Fact
from modelkit.infer.graph import infer_node_facts
from modelkit.infer.shapes import is_complete, merge
from modelkit.protos.attributes import attribute_value
from modelkit.protos.types import TensorType
from modelkit.protos.weights import read


class NodeView:
    """A node of a graph, to look at. Change the graph with `Graph.replace`."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def op_type(self) -> str:
        return self._node.op_type

    @property
    def domain(self) -> str:
        return self._node.domain

    @property
    def name(self) -> str:
        """The node's own name, which only nodes from an existing model have."""
        return "" if self._node.template is None else self._node.template.name

    @property
    def inputs(self) -> list[Any]:
        """A `Value` for each input, or None where one is omitted."""
        return [slot and Value(slot) for slot in self._node.inputs]

    @property
    def outputs(self) -> list[Any]:
        """A `Value` for each output, or None where one is omitted."""
        return [slot and Value(slot) for slot in self._node.outputs]

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the node sets, as `mk.to_value` gives them."""
        node, weights = self._node, self._node.block.draft.constants.weights
        protos = [AttributeProto.FromString(data) for data in node.attributes]
        if node.template is not None:
            protos += (
                AttributeProto.FromString(a.SerializeToString()) for a in node.template.attribute
            )
        return {
            a.name: read(a.t, weights) if a.HasField("t") else attribute_value(a) for a in protos
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeView) and other._node is self._node

    def __hash__(self) -> int:
        return id(self._node)

    def __repr__(self) -> str:
        outputs, inputs = (
            ", ".join(slot.name if slot else "" for slot in side)
            for side in (self._node.outputs, self._node.inputs)
        )
        return printable(f"<Node {outputs} = {self.op_type}({inputs})>")


class Editor:
    """A node is *attached* once an output or another attached node needs it."""

    def __init__(self, draft: Draft) -> None:
        self.has_edited = False
        self._draft = draft
        self._readers: defaultdict[Slot, dict[Node, None]] = defaultdict(dict)
        self._owners: dict[object, Node] = {}
        self._needed: list[Slot] = []
        self._retired: set[Node] = set()
        """The nodes that replacements have left with no use."""

    def producer(self, slot: Slot) -> NodeView | None:
        return None if slot.node is None else NodeView(slot.node)

    def consumers(self, slot: Slot) -> list[NodeView]:
        found = (self._outermost(n, slot) for n in self.readers(slot) if n not in self._retired)
        return [NodeView(node) for node in dict.fromkeys(found)]

    def readers(self, slot: Slot) -> list[Node]:
        """The nodes, at any depth, that read a slot."""
        for node in self._draft.unindexed:
            self._owners.update(dict.fromkeys(node.bodies.values(), node))
            for needed in node.reads():
                self._readers[needed][node] = None
                self._revive(needed)
        self._draft.unindexed = []
        names = self._draft.names
        # A node that a failed call added has been undone, and its outputs have lost their names.
        return [
            node
            for node in self._readers.get(slot, ())
            if all(names.find(output.name) is output for output in node.outputs if output)
        ]

    def attach(self, slot: Slot) -> None:
        """Note that an output needs this slot. The marking waits for an edit that asks."""
        self._needed.append(slot)
        self._revive(slot)

    def retire(self, old: Slot, outputs: Collection[Slot]) -> None:
        """Note which nodes lost their last use when `old` was replaced."""
        pending = [old]
        while pending:
            node = pending.pop().node
            if (
                node
                and node not in self._retired
                and not any(
                    slot in outputs or not self._retired.issuperset(self.readers(slot))
                    for slot in filter(None, node.outputs)
                )
            ):
                self._retired.add(node)
                pending += node.reads()

    def replace(self, old: Slot, new: Slot) -> None:
        """Make the readers of `old` read `new`, except those that `new` is being made from."""
        self._require_same_type(old, new)
        for node in self._unattached(self._needed)[0]:
            node.is_attached = True
        self._needed.clear()
        readers = self.readers(old)
        insert, border = self._unattached([new], old)
        self._refuse_cycle(old, new, border)
        moved = [node for node in readers if node not in insert]
        for node in moved:
            node.inputs = [new if slot is old else slot for slot in node.inputs]
            node.captures = {n: new if slot is old else slot for n, slot in node.captures.items()}
            del self._readers[old][node]
            self._readers[new][node] = None
        rank = max((slot.node.rank for slot in border if slot.node), default=0)
        for node in insert:
            node.rank = rank
        self._raise_ranks([*insert, *filter(None, [new.node])])
        if any(node.is_attached for node in moved):
            self.attach(new)
        self._revive(new)
        if old.fact.values not in (None, new.fact.values):
            self._infer_again(moved)
        self.has_edited = True
        self._draft.shared = {}  # Some of those nodes may now read other values.

    def _revive(self, slot: Slot) -> None:
        pending = [slot]
        while pending:
            if (node := pending.pop().node) in self._retired:
                self._retired.remove(node)
                pending += node.reads()

    def _infer_again(self, nodes: Iterable[Node]) -> None:
        """Update the facts that followed from a replaced value's elements: a Reshape's, say."""
        pending = sorted((node.rank, id(node), node) for node in nodes)
        while pending:
            node = heappop(pending)[2]
            for slot, fact in zip(node.outputs, self._facts_now(node), strict=False):
                if slot and fact != slot.fact and is_complete(fact.type):
                    slot.fact = fact
                    for reader in self.readers(slot):
                        heappush(pending, (reader.rank, id(reader), reader))

    def _facts_now(self, node: Node) -> tuple[Fact, ...]:
        if node.bodies:
            return ()
        proto = NodeProto(op_type=node.op_type, domain=node.domain)
        if node.template is not None:
            proto.CopyFrom(node.template)
        proto.attribute.extend(map(AttributeProto.FromString, node.attributes))
        given = {f"#{i}": slot for i, slot in enumerate(node.inputs)}
        proto.input[:] = [name if slot else "" for name, slot in given.items()]
        proto.output[:] = [slot.name if slot else "" for slot in node.outputs]
        facts = {name: slot.fact for name, slot in {**given, **node.captures}.items() if slot}
        try:
            return infer_node_facts(
                proto, facts, self._draft.domains.current(), self._draft.functions
            )
        except Conflict:  # A later edit may mend it, and otherwise `build` reports it.
            return ()

    def _unattached(
        self, slots: Iterable[Slot], stop: Slot | None = None
    ) -> tuple[dict[Node, None], set[Slot]]:
        """The unattached nodes that these slots need, and the slots at which they start."""
        nodes: dict[Node, None] = {}
        border: set[Slot] = set()
        pending = list(slots)
        while pending:
            slot = pending.pop()
            if slot is stop or slot.node is None or slot.node.is_attached:
                border.add(slot)
            elif slot.node not in nodes:
                nodes[slot.node] = None
                pending += slot.node.reads()
        return nodes, border

    def _refuse_cycle(self, old: Slot, new: Slot, border: set[Slot]) -> None:
        floor = old.node.rank if old.node else 0
        seen: set[Node] = set()
        pending = [slot for slot in border if slot is not old]
        while pending:
            node = pending.pop().node
            if node is None or node.rank < floor or node in seen:
                continue
            seen.add(node)
            reads = node.reads()
            if old in reads:
                raise BuildError(
                    printable(
                        f"replacing {old.name} by {new.name} would make a cycle: {new.name} needs "
                        f"a {node.op_type} node of the graph that itself reads {old.name}"
                    )
                )
            pending += reads

    def _raise_ranks(self, pending: list[Node]) -> None:
        while pending:
            node = pending.pop()
            for slot in filter(None, node.outputs):
                for reader in self._readers.get(slot, ()):
                    if reader.rank < node.rank:
                        reader.rank = node.rank
                        pending.append(reader)

    def _require_same_type(self, old: Slot, new: Slot) -> None:
        a, b = old.fact.type, new.fact.type
        differs = merge(a, b) is None
        if not differs and isinstance(a, TensorType) and isinstance(b, TensorType):
            # Exporters make up names for sizes, so only those of the inputs are told apart.
            known = self._draft.size_sources
            differs = any(
                m != n and all(isinstance(size, int) or size in known for size in (m, n))
                for m, n in zip(a.shape or (), b.shape or (), strict=False)
            )
        if differs:
            raise BuildError(
                f"{printable(old.name)} is {a}, so it cannot be replaced by {b}; "
                "a replacement must keep the type"
            )

    def _outermost(self, node: Node, slot: Slot) -> Node:
        while node.block is not slot.block and node.block in self._owners:
            node = self._owners[node.block]
        return node
