"""Add nodes that come as protos: those of another model, or ones given a subgraph proto."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnx import NodeProto

from modelkit.builder.draft import Draft
from modelkit.builder.records import Node, Slot
from modelkit.errors import BuildError, did_you_mean, printable
from modelkit.infer.facts import Conflict, Fact
from modelkit.infer.graph import infer_node_facts
from modelkit.protos.names import rename_all
from modelkit.protos.schemas import canonical_domain
from modelkit.protos.walk import captured_names, copy_of, subgraphs


def adopt_node(
    draft: Draft, proto: NodeProto, inputs: Sequence[Slot | None], outer: Callable[[str], Slot]
) -> tuple[Node, tuple[Fact, ...]]:
    """A node like `proto` on these inputs, not yet added, and the facts of its outputs.

    `outer` finds the values that its subgraphs capture. Names inside them give way to the graph's.
    """
    template = copy_of(proto)
    template.input[:] = [slot.name if slot else "" for slot in inputs]
    node = Node(draft.block, canonical_domain(proto.domain), proto.op_type, list(inputs))
    captures: dict[str, Slot] = {}
    for graph in subgraphs(template):
        found = {name: outer(name) for name in captured_names(graph)}
        rename_all(graph, draft.names.reserve, {name: slot.name for name, slot in found.items()})
        captures |= {slot.name: slot for slot in found.values()}
    node.template, node.captures = template, captures
    facts: Mapping[str, Fact] = {slot.name: slot.fact for slot in node.reads()}
    try:
        return node, infer_node_facts(template, facts, draft.domains.current(), draft.functions)
    except Conflict as conflict:
        raise BuildError(str(conflict)) from None


def by_name(draft: Draft, name: str) -> Slot:
    """The value that a user means by a name."""
    slot = draft.names.find(name)
    if slot is None:
        known = [key for key in draft.names.slots if draft.names.find(key)]
        raise BuildError(f"there is no value '{printable(name)}'{did_you_mean(name, known)}")
    if not slot.block.is_open:
        raise BuildError(f"'{printable(name)}' is inside a body ({slot.block.name})")
    return slot
