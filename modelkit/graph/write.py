"""Write the protos of nodes and blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from operator import attrgetter

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from modelkit.graph.declarations import Corrector, lasting, retyped, says_nothing
from modelkit.graph.nodes import Block, Change, Node, Output, Slot, in_order
from modelkit.protos.functions import FunctionKey
from modelkit.protos.origins import Scope, Table
from modelkit.protos.types import Type, from_proto
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import Body, copy_of, defined_names


class Writer:
    """Writes these nodes, in this order, and those of these slots that are initializers."""

    corrector: Corrector | None = None
    """Without one, declarations lose only what edits have invalidated."""
    binds_references = False

    def __init__(self, nodes: list[Node], slots: Iterable[Slot], homes: Mapping[Node, Block]):
        self.nodes = nodes
        self.placed: defaultdict[Block, list[Node]] = defaultdict(list)
        self.stored: defaultdict[Block, list[Slot]] = defaultdict(list)
        if homes or len(blocks := set(map(attrgetter("block"), nodes))) > 1:
            for node in nodes:
                self.placed[homes.get(node, node.block)].append(node)
        elif blocks:
            self.placed[blocks.pop()] = nodes
        for slot in sorted(set(slots), key=attrgetter("serial")):
            if slot.tensor is not None:
                self.stored[slot.block].append(slot)

    @classmethod
    def of_needed(cls, root: Block) -> Writer:
        """A writer of what the outputs need, and of what came with the model unused."""
        ends = [*root.ends(), *(slot for node in root.draft.training for slot in node.needs())]
        nodes, slots = needed(ends)
        if root.draft.edits.is_rewired:
            order = list(_dependency_order(root, ends, nodes))
            return cls(order, slots, _homes(order))
        order = [*filter(nodes.__contains__, root.nodes)]
        if len(order) < len(nodes):
            order += (
                node for block in root.draft.blocks()[1:] for node in block.nodes if node in nodes
            )
        return cls(order, slots, {})

    @classmethod
    def of_all(cls, root: Block) -> Writer:
        """A writer of every node that is alive, to show a graph that is under way."""
        nodes = list(root.all_nodes())
        return cls(nodes, [*root.ends(), *(slot for node in nodes for slot in node.needs())], {})

    @classmethod
    def of_nodes(cls, top: Sequence[Node]) -> Writer:
        """A writer of nodes with all that is alive in their bodies, to infer or to run them."""
        nodes = [inner for node in top for body in node.bodies for inner in sorted_within(body)]
        writer = cls(nodes, [slot for reader in (*top, *nodes) for slot in reader.needs()], {})
        writer.nodes, writer.binds_references = [*top, *nodes], True
        return writer

    @cached_property
    def calls(self) -> set[FunctionKey]:
        """The operators and functions that the nodes call."""
        return set(map(attrgetter("domain", "op_type", "overload"), self.nodes))

    def graph(self, block: Block, graph: GraphProto) -> None:
        if block.rest is None:
            graph.name = block.name
        else:
            graph.CopyFrom(block.rest)
            self._update_notes(block, graph)
        if block.header is not None:
            graph.MergeFrom(block.header)
        for slot in in_order(block.inputs):
            is_given = block.parent is None and not slot.follows_inference
            graph.input.append(named(slot, slot.info) if is_given else self._own(slot))
        graph.output.extend(map(self._output, in_order(block.outputs)))
        self.initializers(self.stored[block], graph)
        for slot in self.stored[block]:
            if slot.info is not None and slot not in block.inputs:
                _note(graph, self._own(slot))
        self._add_nodes(block, graph)
        written = defined_names(graph) if block.annotations else ()
        for slot, roles in block.annotations.items():
            if slot.name in written:
                annotation = graph.quantization_annotation.add(tensor_name=slot.name)
                for role, parameter in roles.items():
                    annotation.quant_parameter_tensor_names.add(key=role, value=parameter.name)

    def function(self, block: Block, function: FunctionProto) -> None:
        function.input.extend(slot.name for slot in block.inputs)
        function.output.extend(output.slot.name for output in in_order(block.outputs))
        for slot in self.stored[block]:  # A function has no initializers.
            node = function.node.add(op_type="Constant", output=[slot.name])
            if isinstance(slot.tensor, TensorProto):
                node.attribute.add(name="value", type=AttributeProto.TENSOR, t=slot.tensor)
            else:
                kind = AttributeProto.SPARSE_TENSOR
                node.attribute.add(name="sparse_value", type=kind, sparse_tensor=slot.tensor)
        self._add_nodes(block, function)

    def node(self, node: Node) -> NodeProto:
        holder = GraphProto()
        self.add_nodes([node], holder)
        return holder.node[0]

    @staticmethod
    def initializers(slots: Iterable[Slot], graph: GraphProto) -> None:
        add = graph.initializer.add
        for slot in slots:
            if isinstance(tensor := slot.tensor, TensorProto):
                (copy := add()).CopyFrom(tensor)
                copy.name = slot.name
            elif tensor is not None:
                graph.sparse_initializer.append(tensor)
                graph.sparse_initializer[-1].values.name = slot.name

    def add_nodes(self, nodes: Iterable[Node], body: Body) -> None:
        add, append = body.node.add, body.node.append
        for node in nodes:
            if (source := node.source) is None:
                proto = add(op_type=node.op_type)
            elif node.is_intact:
                append(source)
                continue
            else:
                proto = _without_call(add(), source, node)
            add_input = proto.input.append
            for slot in node.inputs:
                add_input(slot.name if slot else "")
            for slot in node.outputs:
                proto.output.append(slot.name if slot else "")
            if node.domain:
                proto.domain = node.domain
            if node.name:
                proto.name = node.name
            if node.attributes or node.references:
                self._add_attributes(node, proto)

    def scopes(self, block: Block, scope: Scope = ()) -> Iterator[tuple[Scope, list[Node]]]:
        """The nodes that are written in a block and in each below it."""
        yield scope, (nodes := self.placed[block])
        for node in filter(attrgetter("bodies"), nodes):
            for body in node.bodies:
                yield from self.scopes(body, (*scope, node.first_name, body.attribute))

    def origins(self, block: Block, scope: Scope = ()) -> Table:
        table = Table()
        for inner, nodes in self.scopes(block, scope):
            table.setdefault(inner, {}).update((node.first_name, node.origin) for node in nodes)
        return table

    def _add_attributes(self, node: Node, proto: NodeProto) -> None:
        is_bound = self.binds_references or not node.references
        for data in node.attributes if is_bound else node.references:
            proto.attribute.add().MergeFromString(data)
        for block in node.bodies:
            holder = next(a for a in proto.attribute if a.name == block.attribute)
            self.graph(block, holder.g if holder.type == holder.GRAPH else holder.graphs.add())

    def _add_nodes(self, block: Block, body: Body) -> None:
        nodes = self.placed[block]
        self.add_nodes(nodes, body)
        outputs = {output.slot for output in block.outputs}
        for slot in [s for node in nodes for s in node.outputs if s and s.info is not None]:
            if slot not in outputs:
                _note(body, self._own(slot))

    def _own(self, slot: Slot) -> ValueInfoProto:
        if slot.info is None or slot.follows_inference:
            return retyped(named(slot, slot.info), slot.fact.type)
        is_users = slot.block.rest is None and slot.label is None
        return self._declared(slot, slot.info, is_users and slot.invalidated <= Change.DATA)

    def _output(self, output: Output) -> ValueInfoProto:
        slot, info, block = output.slot, output.info, output.block
        if info is None or output.follows_inference:  # The first has the notes of its value.
            return retyped(named(slot, info or slot.info), slot.fact.type)
        is_users = output.is_stated or block.rest is None
        if block.parent or not self.corrector:
            return self._declared(slot, info, is_users and slot.invalidated <= Change.DATA)
        if is_users and output.type_before is None:
            return named(slot, info)
        return _with_type(named(slot, info), partial(self.corrector.output, slot))

    def _declared(self, slot: Slot, info: ValueInfoProto, stays: bool = False) -> ValueInfoProto:
        info = named(slot, info)
        if self.corrector and not stays:
            return _with_type(info, partial(self.corrector.inner, slot))
        if slot.invalidated > Change.DATA:
            return _with_type(info, partial(lasting, change=slot.invalidated))
        return info

    def _update_notes(self, block: Block, graph: GraphProto) -> None:
        """Make what describes values by name follow them, and leave out those that are gone."""
        assert block.rest is not None
        if not graph.value_info and not graph.quantization_annotation:
            return
        made = (slot for node in self.placed[block] for slot in node.outputs if slot)
        present = {*block.inputs, *self.stored[block], *made}
        gone = {n for n, s in block.loaded.items() if s.block is block and s not in present}
        names = {slot.name for slot in present}
        del graph.value_info[:], graph.quantization_annotation[:]
        for info in block.rest.value_info:
            if info.name in block.loaded and info.name not in gone:
                new = self._declared(block.loaded[info.name], info)
                if says_nothing(info) or not says_nothing(new):
                    graph.value_info.append(new)
            elif info.name not in gone and info.name not in names:
                graph.value_info.append(info)
        for note in block.rest.quantization_annotation:
            if note.tensor_name not in gone:
                graph.quantization_annotation.append(note)
                note = graph.quantization_annotation[-1]
                note.tensor_name = name_now(block, note.tensor_name)
                for entry in note.quant_parameter_tensor_names:
                    entry.value = name_now(block, entry.value)


def proto_of(node: Node) -> NodeProto:
    """A node with its bodies, and with the values of the attributes that it refers to."""
    return Writer.of_nodes([node]).node(node)


def needed(
    ends: Iterable[Slot], among: Container[Node] | None = None
) -> tuple[set[Node], list[Slot]]:
    """The nodes (`among` some, if given) that these values need, and the values they start at."""
    nodes: set[Node] = set()
    sources = []
    pending: list[Slot | None] = list(ends)
    for slot in pending:  # It grows on the way.
        if slot is None:
            continue
        if (node := slot.node) is None or (among is not None and node not in among):
            sources.append(slot)
        elif node not in nodes:
            nodes.add(node)
            pending += node.needs() if node.bodies else node.inputs
    return nodes, sources


def in_dependency_order(block: Block) -> Iterator[Node]:
    """The live nodes of a block, with each that an edit added moved up to its first use."""
    done: set[Node] = set()
    for first in block.nodes:
        pending = [first] if first.is_alive and first.block is block else []
        while pending:
            node = pending[-1]
            if node in done:
                pending.pop()
                continue
            for slot in node.reads() if node.bodies else node.inputs:
                if slot and slot.node and slot.block is block and slot.node not in done:
                    pending.append(slot.node)
                    break
            else:
                done.add(pending.pop())
                yield node


def sorted_within(block: Block) -> Iterator[Node]:
    """`all_nodes`, each after those that it reads from."""
    is_rewired = block.draft.edits.is_rewired
    for node in in_dependency_order(block) if is_rewired else block.nodes:
        if node.is_alive:
            yield node
            for body in node.bodies:
                yield from sorted_within(body)


def named(slot: Slot, declared: ValueInfoProto | None) -> ValueInfoProto:
    """A copy of a declaration under a slot's name. Without one, it has the inferred type."""
    if declared is None:
        return retyped(ValueInfoProto(name=slot.name), slot.fact.type)
    info = copy_of(declared)
    if info.name != slot.name:
        info.name = slot.name
    return info


def name_now(block: Block, name: str) -> str:
    found = (outer.loaded[name].name for outer in block.outward() if name in outer.loaded)
    return next(found, name)


def _with_type(info: ValueInfoProto, change: Callable[[Type], Type]) -> ValueInfoProto:
    declared = from_proto(info.type)
    return info if (type := change(declared)) == declared else retyped(info, type)


def _note(body: Body, info: ValueInfoProto) -> None:
    if not says_nothing(info):
        body.value_info.append(info)


def _without_call(proto: NodeProto, source: NodeProto, node: Node) -> NodeProto:
    """Fill a proto with the fields that the graph has no use for."""
    proto.CopyFrom(source)
    del proto.input[:], proto.output[:], proto.attribute[:]
    if proto.op_type != node.op_type:
        proto.op_type = node.op_type
    if canonical_domain(proto.domain) != node.domain:
        proto.ClearField("domain")
    if isinstance(proto.name, str) and proto.name and not node.name:
        proto.ClearField("name")
    for configuration in proto.device_configurations:
        for spec in configuration.sharding_spec:
            spec.tensor_name = name_now(node.block, spec.tensor_name)
    return proto


def _dependency_order(root: Block, ends: list[Slot], nodes: set[Node]) -> Iterator[Node]:
    """Nodes in their order, with those that edits added moved up to their first use."""

    def placed(block: Block) -> list[Node]:
        return [node for node in block.nodes if node in nodes and not node.is_movable]

    def earlier(node: Node) -> Iterator[Node]:
        yield from (slot.node for slot in node.inputs if slot and slot.node)
        for body in node.bodies:
            yield from placed(body)
            yield from (slot.node for slot in body.ends() if slot.node)

    seen: set[Node] = set()
    last = [slot.node for slot in ends if slot.node]
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(placed(root) + last))]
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
    """For each node that is movable, the innermost block that holds all its uses."""
    homes: dict[Node, Block] = {}
    movable = [node for node in order if node.is_movable]
    written = set(order) if movable else ()
    for node in reversed(movable):
        uses = [use for slot in node.outputs if slot for use in slot.uses]
        blocks = [
            homes.get(use, use.block) for use in uses if isinstance(use, Node) and use in written
        ]
        blocks += (use.block for use in uses if isinstance(use, Output))
        ways = [[*block.outward()] for block in blocks]
        homes[node] = next(block for block in ways[0] if all(block in way for way in ways))
    return homes
