"""Open an existing model for building, and put back all that the builder has no use for."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import GraphProto, ModelProto, ValueInfoProto

from modelkit.builder.draft import Draft
from modelkit.builder.emit import Emitter, value_info
from modelkit.builder.records import Node, Slot
from modelkit.errors import BuildError, printable
from modelkit.infer.facts import Fact
from modelkit.infer.graph import infer_facts
from modelkit.protos.functions import function_key
from modelkit.protos.names import rename_captures
from modelkit.protos.nodes import describe_node
from modelkit.protos.schemas import canonical_domain
from modelkit.protos.types import UNKNOWN
from modelkit.protos.versions import required_ir_version
from modelkit.protos.walk import (
    bodies,
    captured_names,
    copy_of,
    defined_names,
    initializers,
    sorted_nodes,
    subgraphs,
)
from modelkit.protos.weights import Bundle


class Loaded:
    """What `Graph.from_model` started from."""

    def __init__(self, bundle: Bundle, draft: Draft) -> None:
        self.model = bundle.proto
        self.needed_ir_version = required_ir_version(self.model)[0]
        self.slots: dict[str, Slot] = {}
        self._draft = draft
        self._facts = infer_facts(self.model)
        draft.constants.weights.update(bundle.weights)
        draft.functions.update({function_key(f): f for f in self.model.functions})
        graph = self.model.graph
        self._read_given(graph)
        self._read_nodes(graph)
        outputs = [self._find(value.name, "the graph's outputs") for value in graph.output]
        self.outputs = list(zip(outputs, graph.output, strict=True))
        # What was already unused is not the result of an edit, so it stays.
        needed = Emitter(outputs)
        self.idle_nodes = [node for node in draft.root.nodes if node not in needed.live]
        self.idle_constants = [
            slot
            for slot in self.slots.values()
            if slot.tensor is not None
            and (slot not in needed.constants or self.model.training_info)
        ]

    def shell(self) -> ModelProto:
        """The model without the parts of its main graph that the builder writes."""
        model = copy_of(self.model)
        for field in ("node", "input", "output", "initializer", "sparse_initializer", "value_info"):
            model.graph.ClearField(field)
        return model

    def restore_notes(self, model: ModelProto) -> None:
        """Write back what describes values by name, for those that are still there."""
        graph = model.graph
        present = defined_names(graph)
        names = {old: slot.name for old, slot in self.slots.items()}
        gone = {old for old, new in names.items() if new not in present}
        added = list(map(copy_of, graph.value_info))
        del graph.value_info[:]
        for info in self.model.graph.value_info:
            if info.name in names and info.name not in gone:
                graph.value_info.append(value_info(self.slots[info.name], info))
            elif info.name not in names and info.name not in present:
                graph.value_info.append(info)
        graph.value_info.extend(added)
        for position, note in reversed(list(enumerate(graph.quantization_annotation))):
            if note.tensor_name in gone:
                del graph.quantization_annotation[position]
                continue
            note.tensor_name = names.get(note.tensor_name, note.tensor_name)
            for entry in note.quant_parameter_tensor_names:
                entry.value = names.get(entry.value, entry.value)
        moved = {old: new for old, new in names.items() if old != new}
        for training in model.training_info if moved else ():
            rename_captures(training.algorithm, moved)
            for binding in (*training.initialization_binding, *training.update_binding):
                binding.key = moved.get(binding.key, binding.key)

    def _read_given(self, graph: GraphProto) -> None:
        draft = self._draft
        for value in graph.input:
            self.slots[value.name] = draft.add_input(value.name, self._fact(value.name))
            self.slots[value.name].info = value
        for name, tensor in initializers(graph).items():
            slot = draft.stored(tensor, self._fact(name))
            if name in self.slots:
                self.slots[name].tensor, self.slots[name].rank = tensor, slot.rank
            else:
                self._define(name, slot)

    def _read_nodes(self, graph: GraphProto) -> None:
        draft = self._draft
        inner_names: set[str] = set()
        for proto in sorted_nodes(graph.node):
            inputs = self._find_all(proto.input, proto)
            node = Node(draft.root, canonical_domain(proto.domain), proto.op_type, inputs)
            node.template, node.is_attached = proto, True
            for inner in subgraphs(proto):
                captured = {name: self._find(name, proto) for name in captured_names(inner)}
                node.captures = {**node.captures, **captured}
                inner_names.update(*map(defined_names, bodies(inner)))
            for name in proto.output:
                slot = Slot(draft.root, self._fact(name), node)
                node.outputs.append(self._define(name, slot) if name else None)
            draft.append(node)
        for name in inner_names:
            draft.names.slots.setdefault(name, None)

    def _fact(self, name: str) -> Fact:
        return self._facts.get(name) or Fact(UNKNOWN)

    def _define(self, name: str, slot: Slot) -> Slot:
        self._draft.names.assign(slot, name)
        self.slots[name] = slot
        return slot

    def _find_all(self, names: Iterable[str], reader: object) -> list[Slot | None]:
        return [self._find(name, reader) if name else None for name in names]

    def _find(self, name: str, reader: object) -> Slot:
        if name not in self.slots:
            who = reader if isinstance(reader, str) else describe_node(reader)  # type: ignore[arg-type]
            raise BuildError(f"the model never defines '{printable(name)}', which {who} needs")
        return self.slots[name]


Output = tuple[Slot, ValueInfoProto | None]
"""An output of the main graph, and its declaration if it has one."""
