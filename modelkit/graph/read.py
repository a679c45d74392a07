"""Read protos into a graph. What the graph has no use for is kept, to be written back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from modelkit.errors import BuildError, printable
from modelkit.graph.draft import Draft
from modelkit.graph.inference import findings_by_node
from modelkit.graph.nodes import Block, Node, Slot, next_serial
from modelkit.infer.flow import NOTHING, Findings
from modelkit.infer.graph import model_flow
from modelkit.protos.assumptions import read_ranges
from modelkit.protos.functions import function_key
from modelkit.protos.nodes import describe_node
from modelkit.protos.origins import Scope, Table, first_output
from modelkit.protos.versions import canonical_domain, opsets_of, required_ir_version
from modelkit.protos.walk import copy_of, initializers, node_order, subgraphs
from modelkit.protos.weights import Bundle

Finder = Callable[[str], Slot | None]

_GRAPH_KINDS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def read_model(bundle: Bundle, origins: Table | None = None) -> Draft:
    model = bundle.proto
    draft = Draft(model.graph.name, opsets_of(model.opset_import))
    draft.constants.weights.update(bundle.weights)
    draft.functions.update({function_key(function): function for function in model.functions})
    draft.assumed.update(read_ranges(model))
    draft.loaded_ir_need = required_ir_version(model, counts_unused=False)[0]
    found = model_flow(model).graph(model.graph, {})
    shell = copy_of(model)
    origins = origins or {}
    draft.add_origins({s: o for s, o in origins.items() if s and s[0] in draft.functions})
    nodes = _Reader(draft.root, draft.names.load, lambda _: None, origins).graph(shell.graph, found)
    for fault in found.faults:
        is_in_node = fault.path[:1] == ("node",) and not fault.function
        draft.inherited.add((nodes[int(fault.path[1])] if is_in_node else None, fault.message))
    if model.training_info:  # It reads initializers by name.
        slots = draft.root.loaded.values()
        draft.root.kept.update((slot, slot) for slot in slots if slot.tensor is not None)
    shell.ClearField("graph")
    draft.shell = ModelProto.FromString(shell.SerializeToString())
    return draft


def read_node(
    draft: Draft,
    proto: NodeProto,
    inputs: Sequence[Slot | None],
    outer: Finder,
    origins: Table | None = None,
) -> Node:
    """A node like `proto` on these inputs, with no outputs yet, and not yet added.

    `outer` finds the values that its bodies capture. Names inside them give way to the graph's.
    """
    reader = _Reader(draft.block, draft.names.suggest, outer, origins or {})
    node = reader.node(copy_of(proto), list(inputs), ())
    draft.place(node)
    return node


class _Reader:
    """Reads into one block. It takes the protos apart, so they must be copies."""

    def __init__(
        self,
        block: Block,
        name: Callable[[Slot, str], None],
        outer: Finder,
        origins: Table,
        scope: Scope = (),
    ) -> None:
        self._origins, self._scope = origins, scope
        self._block, self._name, self._outer = block, name, outer
        self._slots: dict[str, Slot] = {}

    def graph(self, graph: GraphProto, found: Findings | None) -> dict[int, Node]:
        """Fill the block, and return its nodes by their positions in the proto."""
        block, draft, slots = self._block, self._block.draft, self._slots
        facts = found.facts if found else {}
        inner = findings_by_node(found) if found else {}

        def define(name: str, node: Node | None = None) -> Slot:
            if name in slots:
                raise BuildError(f"the model defines '{printable(name)}' twice")
            slot = slots[name] = Slot(block, facts.get(name) or NOTHING, node)
            self._name(slot, name)
            return slot

        for value in graph.input:
            draft.add_input(define(value.name)).info = value
        for name, tensor in initializers(graph).items():
            slot = slots.get(name) or define(name)
            slot.tensor, slot.serial = tensor, next_serial()
        nodes = {}
        for position in node_order(graph.node):
            proto = graph.node[position]
            inputs = [self._require(name, proto) if name else None for name in proto.input[:]]
            names = proto.output[:]
            node = nodes[position] = self.node(proto, inputs, inner.get(position, ()))
            node.outputs = [define(name, node) if name else None for name in names]
            node.is_settled = True
            if node.name:
                draft.node_names[block, node.name] = node
            draft.append(node)
        for value in graph.output:
            draft.add_output(block, self._require(value.name, None), value)
        block.kept = {slot.node or slot: slot for slot in _unused(block, slots.values())}
        for field in ("node", "input", "output", "initializer", "sparse_initializer"):
            graph.ClearField(field)
        block.rest = graph
        block.loaded = {v.name: s for v in graph.value_info if (s := self._find(v.name))} | slots
        return nodes

    def node(self, proto: NodeProto, inputs: list[Slot | None], found: Iterable[Findings]) -> Node:
        block = self._block
        attributes, bodies = [], []
        findings = iter(found)
        name = first_output(proto) if self._origins else ""
        for attribute in proto.attribute[:]:
            if attribute.type in _GRAPH_KINDS:
                for graph in subgraphs(NodeProto(attribute=[attribute])):
                    bodies.append(body := Block(block.draft, graph.name, block))
                    body.attribute = attribute.name
                    scope = (*self._scope, name, attribute.name)
                    reader = _Reader(body, self._name, self._find, self._origins, scope)
                    reader.graph(graph, next(findings, None))
                attribute.ClearField("g")
                attribute.ClearField("graphs")
            attributes.append(attribute.SerializeToString())
        domain, op_type = canonical_domain(proto.domain), proto.op_type
        node = Node(block, domain, op_type, inputs, tuple(attributes))
        node.origin = self._origins.get(self._scope, {}).get(name)
        if bodies:
            node.bodies = bodies
            for body in bodies:
                body.owner = node
        if proto.name and isinstance(proto.name, str):  # One that is not UTF-8 stays in the rest.
            node.name = proto.name
            proto.ClearField("name")
        for field in ("op_type", "input", "output", "attribute"):
            proto.ClearField(field)
        if rest := proto.SerializeToString():
            node.rest, node.overload = rest, proto.overload
        return node

    def _find(self, name: str) -> Slot | None:
        return self._slots.get(name) or self._outer(name)

    def _require(self, name: str, reader: NodeProto | None) -> Slot:
        slot = self._slots.get(name) or self._outer(name)
        if slot is None:
            who = describe_node(reader) if reader else "an output"
            raise BuildError(f"the model never defines '{printable(name)}', which {who} needs")
        return slot


def _unused(block: Block, slots: Iterable[Slot]) -> Iterator[Slot]:
    """The constants that nothing reads, and a stand-in output for each such node."""
    yield from (slot for slot in slots if not slot.uses and slot.tensor is not None)
    for node in block.nodes:
        for slot in node.outputs:
            if slot and slot.uses:
                break
        else:
            yield Slot(block, NOTHING, node)
