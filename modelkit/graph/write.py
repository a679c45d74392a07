"""Write the protos of nodes and blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from modelkit.graph.changes import retyped
from modelkit.graph.nodes import Block, Node, Output, Slot, in_order
from modelkit.protos.functions import FunctionKey
from modelkit.protos.origins import Scope, Table
from modelkit.protos.walk import defined_names


class Writer:
    """Writes these nodes, in this order, and those of these slots that are initializers."""

    def __init__(
        self, nodes: Iterable[Node], slots: Iterable[Slot], *, binds_references: bool = False
    ) -> None:
        self.calls: set[FunctionKey] = set()
        """The operators and functions that the written nodes call."""
        self._binds_references = binds_references
        self._nodes: defaultdict[Block, list[Node]] = defaultdict(list)
        self._stored: defaultdict[Block, list[Slot]] = defaultdict(list)
        order = list(nodes)
        homes = {} if binds_references else _homes(order)
        for node in order:
            self._nodes[homes.get(node, node.block)].append(node)
        stored = {slot for slot in slots if slot.tensor is not None}
        for slot in sorted(stored, key=attrgetter("serial")):
            self._stored[slot.block].append(slot)

    @classmethod
    def of_needed(cls, root: Block) -> Writer:
        """A writer of what the outputs need, and of what came with the model unused."""
        nodes, slots = needed(root.ends())
        if root.draft.is_rewired:
            return cls(_dependency_order(root, nodes), slots)
        return cls(sorted(nodes, key=attrgetter("serial")), slots)

    @classmethod
    def of_all(cls, root: Block) -> Writer:
        """A writer of every node that is alive, to show a graph that is under way."""
        nodes = list(root.all_nodes())
        return cls(nodes, [*root.ends(), *(slot for node in nodes for slot in node.needs())])

    @classmethod
    def of_node(cls, node: Node) -> Writer:
        """A writer of one node with all that is alive in its bodies, to infer or to run it."""
        nodes = [inner for body in node.bodies for inner in body.all_nodes()]
        slots = [slot for reader in (node, *nodes) for slot in reader.needs()]
        return cls(nodes, slots, binds_references=True)

    def graph(self, block: Block, graph: GraphProto) -> None:
        if block.rest is None:
            graph.name = block.name
        else:
            graph.CopyFrom(block.rest)
            self._update_notes(block, graph)
        if block.header is not None:
            graph.MergeFrom(block.header)
        graph.input.extend(_declaration(slot, slot.info) for slot in in_order(block.inputs))
        for output in in_order(block.outputs):
            is_revised = output.is_revised or (output.slot.is_revised and bool(block.parent))
            if output.info is None:  # It has the notes of its value.
                graph.output.append(value_info(output.slot, output.slot.info, True))
            else:
                graph.output.append(value_info(output.slot, output.info, is_revised))
        for slot in self._stored[block]:
            if isinstance(slot.tensor, TensorProto):
                graph.initializer.append(slot.tensor)
                graph.initializer[-1].name = slot.name
            elif slot.tensor is not None:
                graph.sparse_initializer.append(slot.tensor)
                graph.sparse_initializer[-1].values.name = slot.name
            if slot.info is not None and slot not in block.inputs:
                _note(graph, slot, slot.info)
        self._add_nodes(block, graph)
        written = defined_names(graph) if block.annotations else ()
        for slot, roles in block.annotations.items():
            if slot.name in written:
                annotation = graph.quantization_annotation.add(tensor_name=slot.name)
                for role, parameter in roles.items():
                    annotation.quant_parameter_tensor_names.add(key=role, value=parameter.name)

    def function(self, block: Block, function: FunctionProto) -> None:
        function.input.extend(slot.name for slot in block.inputs)
        function.output.extend(output.slot.name for output in block.outputs)
        for slot in self._stored[block]:  # A function has no initializers.
            self.calls.add(("", "Constant", ""))
            node = function.node.add(op_type="Constant", output=[slot.name])
            if isinstance(slot.tensor, TensorProto):
                node.attribute.add(name="value", type=AttributeProto.TENSOR, t=slot.tensor)
            else:
                kind = AttributeProto.SPARSE_TENSOR
                node.attribute.add(name="sparse_value", type=kind, sparse_tensor=slot.tensor)
        self._add_nodes(block, function)

    def node(self, node: Node) -> NodeProto:
        holder = GraphProto()
        self._add_node(node, holder)
        return holder.node[0]

    def origins(self, block: Block, scope: Scope = ()) -> Table:
        """Where the nodes that are written in a block and below it came from."""
        table: Table = {scope: {}}
        origins = table[scope]
        for node in self._nodes[block]:
            name = ""
            for slot in node.outputs:
                if slot:
                    name = slot.name
                    break
            origins[name] = node.origin
            for body in node.bodies:
                table |= self.origins(body, (*scope, name, body.attribute))
        return table

    def _add_nodes(self, block: Block, body: GraphProto | FunctionProto) -> None:
        outputs = {output.slot for output in block.outputs}
        for node in self._nodes[block]:
            self._add_node(node, body)
            for slot in node.outputs:
                if slot and slot.info is not None and slot not in outputs:
                    _note(body, slot, slot.info)

    def _add_node(self, node: Node, body: GraphProto | FunctionProto) -> None:
        self.calls.add((node.domain, node.op_type, node.overload))
        proto = body.node.add(
            input=[slot.name if slot else "" for slot in node.inputs],
            output=[slot.name if slot else "" for slot in node.outputs],
            op_type=node.op_type,
        )
        if node.domain:
            proto.domain = node.domain
        if node.rest:
            proto.MergeFromString(node.rest)
            _rename_shardings(proto, node.block)
        if node.name:
            proto.name = node.name
        is_bound = self._binds_references or not node.references
        for data in node.attributes if is_bound else node.references:
            proto.attribute.add().MergeFromString(data)
        for block in node.bodies:
            holder = next(a for a in proto.attribute if a.name == block.attribute)
            self.graph(block, holder.g if holder.type == holder.GRAPH else holder.graphs.add())

    def _update_notes(self, block: Block, graph: GraphProto) -> None:
        """Make what describes values by name follow them, and leave out those that are gone."""
        assert block.rest is not None
        if not graph.value_info and not graph.quantization_annotation:
            return
        made = (slot for node in self._nodes[block] for slot in node.outputs if slot)
        present = {*block.inputs, *self._stored[block], *made}
        gone = {
            n for n, slot in block.loaded.items() if slot.block is block and slot not in present
        }
        names = {slot.name for slot in present}
        del graph.value_info[:], graph.quantization_annotation[:]
        for info in block.rest.value_info:
            if info.name in block.loaded and info.name not in gone:
                _note(graph, block.loaded[info.name], info)
            elif info.name not in gone and info.name not in names:
                graph.value_info.append(info)
        for note in block.rest.quantization_annotation:
            if note.tensor_name not in gone:
                graph.quantization_annotation.append(note)
                note = graph.quantization_annotation[-1]
                note.tensor_name = _name_now(block, note.tensor_name)
                for entry in note.quant_parameter_tensor_names:
                    entry.value = _name_now(block, entry.value)


def needed(ends: Iterable[Slot]) -> tuple[set[Node], list[Slot]]:
    """The nodes that these values need, and the inputs and initializers at which they start."""
    nodes: set[Node] = set()
    sources = []
    pending = list(ends)
    while pending:
        slot = pending.pop()
        if slot.node is None:
            sources.append(slot)
        elif slot.node not in nodes:
            nodes.add(slot.node)
            pending += slot.node.needs()
    return nodes, sources


def value_info(slot: Slot, declared: ValueInfoProto | None, is_revised: bool) -> ValueInfoProto:
    """A slot's name, with its declaration or else its inferred type."""
    info = ValueInfoProto()
    if declared is not None:
        info.CopyFrom(declared)
    info.name = slot.name
    return retyped(info, slot.fact.type) if declared is None or is_revised else info


def _declaration(slot: Slot, declared: ValueInfoProto | None) -> ValueInfoProto:
    return value_info(slot, declared, slot.is_revised)


def _note(body: GraphProto | FunctionProto, slot: Slot, declared: ValueInfoProto) -> None:
    info = _declaration(slot, declared)
    if info.HasField("type") or not slot.is_revised:
        body.value_info.append(info)


def _name_now(block: Block, name: str) -> str:
    found = (outer.loaded[name].name for outer in block.outward() if name in outer.loaded)
    return next(found, name)


def _rename_shardings(proto: NodeProto, block: Block) -> None:
    for configuration in proto.device_configurations:
        for spec in configuration.sharding_spec:
            spec.tensor_name = _name_now(block, spec.tensor_name)


def _dependency_order(root: Block, nodes: set[Node]) -> Iterator[Node]:
    """Nodes in their order, with those that edits added moved up to their first use."""

    def placed(block: Block) -> list[Node]:
        return [node for node in block.nodes if node in nodes and not node.floats]

    def earlier(node: Node) -> Iterator[Node]:
        yield from (slot.node for slot in node.inputs if slot and slot.node)
        for body in node.bodies:
            yield from placed(body)
            yield from (slot.node for slot in body.ends() if slot.node)

    seen: set[Node] = set()
    ends = [slot.node for slot in root.ends() if slot.node]
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(placed(root) + ends))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, earlier(node)))
                break
        else:
            if done := stack.pop()[0]:
                yield done


def _homes(order: list[Node]) -> dict[Node, Block]:
    """For each node that floats, the innermost block that holds all its uses."""
    homes: dict[Node, Block] = {}
    floating = [node for node in order if node.floats]
    written = set(order) if floating else ()
    for node in reversed(floating):
        uses = [use for slot in node.outputs if slot for use in slot.uses]
        blocks = [
            homes.get(use, use.block) for use in uses if isinstance(use, Node) and use in written
        ]
        blocks += (use.block for use in uses if isinstance(use, Output))
        ways = [[*block.outward()] for block in blocks]
        homes[node] = next(block for block in ways[0] if all(block in way for way in ways))
    return homes
