"""Write the protos for what a graph's outputs need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from modelkit.builder.records import Block, Node, Slot
from modelkit.protos.functions import FunctionKey, Functions, callee_key
from modelkit.protos.names import rename_all, rename_captures
from modelkit.protos.walk import all_nodes, subgraphs


class Emitter:
    """Writes one main graph or function. Dead nodes and unused constants are left out."""

    def __init__(self, outputs: Iterable[Slot], kept: Iterable[Node] = ()) -> None:
        self.live: set[Node] = set(kept)
        self.constants: set[Slot] = set()
        self.calls: set[FunctionKey] = set()
        """The operators and functions that the written nodes call."""
        self._outputs = set(outputs)
        pending = [*self._outputs, *(slot for node in self.live for slot in node.reads())]
        while pending:
            slot = pending.pop()
            if slot.tensor is not None:
                self.constants.add(slot)
            elif slot.node is not None and slot.node not in self.live:
                self.live.add(slot.node)
                pending += slot.node.reads()

    def write_initializers(self, graph: GraphProto) -> None:
        for slot in sorted(self.constants, key=lambda slot: slot.rank):
            _write_tensor(slot, graph.initializer.add, graph.sparse_initializer.add)

    def write_constant_nodes(self, function: FunctionProto) -> None:
        """A function has no initializers."""
        for slot in sorted(self.constants, key=lambda slot: slot.rank):
            self.calls.add(("", "Constant", ""))
            node = function.node.add(op_type="Constant", output=[slot.name])
            if isinstance(slot.tensor, TensorProto):
                node.attribute.add(name="value", type=AttributeProto.TENSOR, t=slot.tensor)
            else:
                kind = AttributeProto.SPARSE_TENSOR
                node.attribute.add(name="sparse_value", type=kind, sparse_tensor=slot.tensor)

    def write_nodes(self, nodes: Iterable[Node], body: GraphProto | FunctionProto) -> None:
        add = body.node.add
        for node in nodes:
            if node not in self.live:
                continue
            inputs = [slot.name if slot else "" for slot in node.inputs]
            outputs = [slot.name if slot else "" for slot in node.outputs]
            if node.template is None:
                self.calls.add((node.domain, node.op_type, ""))
                proto = add(input=inputs, output=outputs, op_type=node.op_type)
                if node.domain:
                    proto.domain = node.domain
            else:
                proto = add()
                self._fill_from_template(proto, node, inputs, outputs)
            for data in node.attributes:
                proto.attribute.add().MergeFromString(data)
            for name, block in node.bodies.items():
                self._write_body(block, proto.attribute.add(name=name, type=AttributeProto.GRAPH).g)
            for slot in node.outputs:
                if slot and slot.info is not None and slot not in self._outputs:
                    body.value_info.append(value_info(slot, slot.info))

    def called_functions(self, functions: Functions) -> list[FunctionProto]:
        """The functions that the written nodes need, directly or through one another."""
        pending = [key for key in self.calls if key in functions]
        while pending:
            inner = set(map(callee_key, all_nodes(functions[pending.pop()]))) - self.calls
            self.calls |= inner
            pending += (key for key in inner if key in functions)
        return [function for key, function in functions.items() if key in self.calls]

    def _write_body(self, block: Block, graph: GraphProto) -> None:
        graph.name = block.name
        graph.input.extend(map(value_info, block.inputs))
        graph.output.extend(map(value_info, block.outputs))
        self.write_nodes(block.nodes, graph)

    def _fill_from_template(
        self, proto: NodeProto, node: Node, inputs: list[str], outputs: list[str]
    ) -> None:
        assert node.template is not None
        proto.CopyFrom(node.template)
        if proto.device_configurations:
            old = (*proto.input, *proto.output)
            _rename_shardings(proto, dict(zip(old, (*inputs, *outputs), strict=True)))
        proto.input[:], proto.output[:] = inputs, outputs
        self.calls.add(callee_key(proto))
        moved = {name: slot.name for name, slot in node.captures.items() if name != slot.name}
        displaced = node.block.draft.names.displaced
        for graph in subgraphs(proto):
            self.calls.update(map(callee_key, all_nodes(graph)))
            if displaced:
                rename_all(graph, lambda name: displaced.get(name, name), {})
            if moved:
                rename_captures(graph, moved)


def value_info(slot: Slot, declared: ValueInfoProto | None = None) -> ValueInfoProto:
    """A slot's name, with its declaration or else its inferred type."""
    info = ValueInfoProto()
    if declared is not None:
        info.CopyFrom(declared)
    elif (type := slot.fact.type.proto).ByteSize():
        info.type.CopyFrom(type)
    info.name = slot.name
    return info


def dependency_order(block: Block, live: set[Node]) -> list[Node]:
    """A block's nodes in their order, with those added by edits moved up to their first use."""
    order: list[Node] = []
    seen: set[Node] = set()
    for start in block.nodes:
        if start in seen or start not in live:
            continue
        seen.add(start)
        stack = [(start, iter(start.reads()))]
        while stack:
            node, reads = stack[-1]
            needed = next((s.node for s in reads if s.node and s.node not in seen), None)
            if needed is None:
                stack.pop()
                order += [node] * (node.block is block)
            else:
                seen.add(needed)
                stack.append((needed, iter(needed.reads())))
    return order


def _write_tensor(slot: Slot, add_dense: Any, add_sparse: Any) -> None:
    is_dense = isinstance(slot.tensor, TensorProto)
    proto = add_dense() if is_dense else add_sparse()
    proto.CopyFrom(slot.tensor)
    (proto if is_dense else proto.values).name = slot.name


def _rename_shardings(proto: NodeProto, names: Mapping[str, str]) -> None:
    for configuration in proto.device_configurations:
        for spec in configuration.sharding_spec:
            spec.tensor_name = names.get(spec.tensor_name, spec.tensor_name)
