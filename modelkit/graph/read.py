"""Read protos into a graph. Whatever loads is read, and what the graph has no use for is kept."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TrainingInfoProto,
    helper,
)

from modelkit.errors import BuildError, printable
from modelkit.graph.draft import Draft, Opened
from modelkit.graph.nodes import Block, Node, Slot, next_serial
from modelkit.infer.facts import Fact
from modelkit.infer.flow import NOTHING
from modelkit.infer.rules.sources import stored_fact_of
from modelkit.ops.schemas import Operator
from modelkit.protos.functions import function_key
from modelkit.protos.metadata import read_ranges
from modelkit.protos.origins import Scope, Table, first_output
from modelkit.protos.types import UNKNOWN, SparseType, from_proto
from modelkit.protos.versions import canonical_domain, opsets_of
from modelkit.protos.walk import Body, copy_of, sorted_nodes, used_names
from modelkit.protos.weights import Bundle

Finder = Callable[[str], Slot | None]

TRAINING_GRAPHS = ("initialization", "algorithm")
_GRAPH_KINDS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_CONTENTS = ("node", "input", "output", "initializer", "sparse_initializer")


def read_model(
    bundle: Bundle, origins: Table | None = None, *, has_comments: bool = False
) -> Draft:
    """A graph whose types are inferred when they are first asked for. Only a cycle is refused."""
    model, origins = bundle.proto, origins or {}
    draft = Draft(model.graph.name, opsets_of(model.opset_import))
    header = copy_of(model)
    for name in _CONTENTS:
        header.graph.ClearField(name)
    header.ClearField("functions")
    header.ClearField("training_info")
    header = ModelProto.FromString(header.SerializeToString())  # Clearing frees no memory.
    draft.functions.update({function_key(function): function for function in model.functions})
    draft.opened = Opened(model, header, dict(draft.functions), has_comments)
    draft.constants.weights.update(bundle.weights)
    draft.assumed.update(read_ranges(model))
    draft.add_origins({s: o for s, o in origins.items() if s and s[0] in draft.functions})
    reader = Reader(draft.root, origins=origins, has_comments=has_comments)
    reader.graph(model.graph, header.graph)
    draft.training = [reader.training(info) for info in model.training_info]
    draft.uninferred = iter(draft.top_nodes())
    return draft


def read_node(draft: Draft, proto: NodeProto, inputs: Sequence[Slot | None], outer: Finder) -> Node:
    """A node like `proto` on these inputs, with no outputs yet, and not yet added.

    `outer` finds the values that its bodies capture. Names inside them give way to the graph's.
    """
    reader = Reader(draft.block, outer=outer, naming=draft.names.suggest)
    node = reader.node(copy_of(proto), list(inputs))
    node.is_intact = False
    draft.place(node)
    return node


@dataclass
class Reader:
    """Reads into one block. Records keep their protos, which must never change."""

    block: Block
    outer: Finder | None = None
    """Finds what is not defined here. Without it, such a name gets a value that nothing makes."""
    naming: Callable[[Slot, str], None] | None = None
    """Names each value. Without it, they have the names of the protos."""
    origins: Table = field(default_factory=dict)
    scope: Scope = ()
    has_comments: bool = False
    binding: Mapping[str, AttributeProto] | None = None
    """The values of the attributes that nodes refer to. They keep the references too."""
    slots: dict[str, Slot | None] = field(default_factory=lambda: {"": None})
    around: Reader | None = None
    operators: dict[str, Operator | None] = field(default_factory=dict)
    """Those of the default domain that have been met."""

    def graph(self, graph: GraphProto, rest: GraphProto | None = None) -> None:
        block, draft = self.block, self.block.draft
        for value in graph.input:
            slot = self.define(value.name, None if block.parent else Fact(from_proto(value.type)))
            draft.add_input(slot).info = slot.label = value
        for tensor in graph.initializer[:]:
            self.initializer(tensor)
        for sparse in graph.sparse_initializer:
            self.initializer(sparse)
        self.nodes(graph.node[:])
        for value in graph.output:
            slot = self.require(value.name)
            draft.add_output(block, slot, value)
            slot.label = slot.label or value
        if rest is None:
            rest = copy_of(graph)
            for name in _CONTENTS:
                rest.ClearField(name)
        block.rest = rest
        self.finish(graph)

    def function(self, function: FunctionProto, inputs: Sequence[Fact | None]) -> None:
        """An input whose fact is None is omitted."""
        draft = self.block.draft
        for name, fact in zip_longest(function.input, inputs[: len(function.input)]):
            slot = draft.add_input(self.define(name, fact or NOTHING))
            if fact is None and name not in function.output:
                self.slots[name] = None
                draft.names.load(self.block, {name: slot})
        self.nodes(function.node[:])
        for name in function.output:
            draft.add_output(self.block, self.require(name))
        self.finish(function)

    def training(self, info: TrainingInfoProto) -> Node:
        """The algorithm extends the main graph, and may change its initializers."""
        graphs = {name: getattr(info, name) for name in TRAINING_GRAPHS if info.HasField(name)}
        node = self.node(helper.make_node("Training", [], [], domain="modelkit", **graphs), [])
        for slot in self.block.loaded.values():
            if slot.tensor is not None:
                self.block.kept[slot] = slot
                slot.fact = Fact(slot.fact.type)
        return node

    def define(self, name: str, fact: Fact | None, node: Node | None = None) -> Slot:
        slot = self.slots[name] = Slot(self.block, fact, node)
        if self.naming:
            self.naming(slot, name)
        else:
            slot.name, slot.is_generated = name, False
        return slot

    def initializer(self, tensor: TensorProto | SparseTensorProto) -> Slot:
        name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
        slot = self.slots.get(name)
        if slot is None or slot.tensor is not None:
            slot = self.define(name, None)
        elif not self.block.parent:  # The default of an input.
            declared, stored = slot.fact.type, stored_fact_of(tensor)
            declared = declared.dense if isinstance(declared, SparseType) else declared
            is_fixed = self.block.draft.lists_weights or declared is UNKNOWN
            slot.fact = stored if is_fixed else Fact(declared)
        slot.tensor, slot.serial = tensor, next_serial()
        return slot

    def nodes(self, protos: list[NodeProto]) -> list[Node]:
        """Add nodes, each after those that it reads from."""
        slots, define, append, added = self.slots, self.define, self.block.draft.append, []
        known, is_sorted = slots.__getitem__, self.outer is not None
        pending = list(sorted_nodes(protos)) if is_sorted else protos[:]
        if is_sorted and any(map(operator.is_not, pending, protos)):
            self.block.draft.edits.was_unsorted = True
        for position, proto in enumerate(pending):
            try:
                inputs = [*map(known, proto.input[:])]
                node = self.node(proto, inputs, None if is_sorted else known)
            except KeyError:
                if not is_sorted:
                    pending[position + 1 :], is_sorted = (
                        list(sorted_nodes(pending[position:])),
                        True,
                    )
                    self.block.draft.edits.was_unsorted = True
                    continue
                node = self.node(proto, [*map(self._operand, proto.input[:])])
            for name in proto.output[:]:
                node.outputs.append(define(name, None, node) if name else None)
            node.is_settled = True
            append(node)
            added.append(node)
        return added

    def node(self, proto: NodeProto, inputs: list[Slot | None], need: Finder | None = None) -> Node:
        """`need` is first asked for each value that the node's bodies capture."""
        domain = proto.domain
        node = Node(self.block, domain and canonical_domain(domain), proto.op_type, inputs)
        node.source, node.is_intact = proto, self.naming is None
        if domain:
            node.overload = proto.overload
        elif (known := self.operators.get(node.op_type)) is not None:
            node.operator = known
        else:
            self.operators[node.op_type] = node.operator
        if (name := proto.name) and isinstance(name, str):  # Other bytes stay in the source.
            node.name = name
        if self.origins or self.has_comments:
            place = self.scope, first_output(proto)
            node.origin = self.origins.get(self.scope, {}).get(place[1])
            node.comments = (place,) if self.has_comments else ()
        if attributes := proto.attribute:
            data = []
            for attribute in attributes[:]:
                if attribute.type in _GRAPH_KINDS and not attribute.ref_attr_name:
                    attribute = self._bodies(node, proto, attribute, need)
                data.append(attribute.SerializeToString())
            node.attributes = tuple(data)
            if self.binding is not None and any(a.ref_attr_name for a in attributes):
                self._bind(node, self.binding)
        return node

    def require(self, name: str) -> Slot:
        """The value of a name. One that nothing defines belongs to the outermost block."""
        slot = self.slots.get(name) or (self.outer(name) if self.outer else None)
        if slot is None and self.outer:
            raise BuildError(f"the model never defines '{printable(name)}'")
        return slot or self.define(name, NOTHING)

    def finish(self, body: Body) -> None:
        """Keep what nothing reads, and what `value_info` says."""
        block = self.block
        block.loaded = {name: slot for name, slot in self.slots.items() if slot}
        if not self.naming:
            block.draft.names.load(block, block.loaded)
        for slot in block.loaded.values():
            if not slot.uses and slot.tensor is not None:
                block.kept[slot] = slot
        keep_unused(block, block.nodes)
        for info in body.value_info:
            if found := block.loaded.get(info.name) or self._captured(info.name):
                block.loaded[info.name], found.label = found, found.label or info

    def inner(self, block: Block, scope: Scope) -> Reader:
        fresh: Any = {"slots": {"": None}, "outer": self._operand, "around": self}
        return replace(self, block=block, scope=scope, **fresh)

    def _operand(self, name: str) -> Slot | None:
        if name in self.slots:
            return self.slots[name]
        return self.around._operand(name) if self.around else self.require(name)

    def _captured(self, name: str) -> Slot | None:
        around = self.around
        return (around.slots.get(name) or around._captured(name)) if around else None

    def _bodies(
        self, node: Node, proto: NodeProto, attribute: AttributeProto, need: Finder | None
    ) -> AttributeProto:
        """Read the graphs of an attribute, and return it without them."""
        if need and not node.bodies:
            for name in used_names(proto):
                need(name)
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            body = Block(self.block.draft, graph.name, self.block)
            body.attribute, body.owner = attribute.name, node
            self.inner(body, (*self.scope, first_output(proto), attribute.name)).graph(graph)
            node.bodies = [*node.bodies, body]
        node.is_intact, node.serial = False, next_serial()
        bare = copy_of(attribute)
        bare.ClearField("g")
        bare.ClearField("graphs")
        return bare

    def _bind(self, node: Node, binding: Mapping[str, AttributeProto]) -> None:
        """A graph that is passed in speaks of the caller's values, so it stays a reference."""
        bound = []
        for data in node.attributes:
            attribute = AttributeProto.FromString(data)
            if not attribute.ref_attr_name or attribute.type in _GRAPH_KINDS:
                bound.append(data)
            elif attribute.ref_attr_name in binding:
                value = copy_of(binding[attribute.ref_attr_name])
                value.name = attribute.name
                bound.append(value.SerializeToString())
        node.references, node.attributes, node.is_intact = node.attributes, tuple(bound), False


def keep_unused(block: Block, nodes: Iterable[Node]) -> None:
    """Have each node that nothing reads written back, for the sake of a stand-in output."""
    for node in nodes:
        for slot in node.outputs:
            if slot and slot.uses:
                break
        else:
            block.draft.journal.put(block.kept, node, Slot(block, NOTHING, node))
