"""Edits. Each runs inside `Journal.attempt`, and raises what it breaks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from onnx import AttributeProto, TensorProto, ValueInfoProto

from modelkit.errors import BuildError, BuildValueError, printable
from modelkit.graph.changes import Change, change_between
from modelkit.graph.cycles import ancestors, is_among, leads_to_settled, put_before
from modelkit.graph.draft import Draft, describe
from modelkit.graph.evaluate import forget_data
from modelkit.graph.inference import infer, infer_new, require_sound
from modelkit.graph.nodes import Block, Node, Output, Slot
from modelkit.graph.revision import Revision
from modelkit.infer.flow import NOTHING
from modelkit.infer.shapes import sizes_in
from modelkit.ops.traits import TRAITS
from modelkit.protos.damage import spelt_out
from modelkit.protos.metadata import checked_text
from modelkit.protos.walk import copy_of


@contextmanager
def as_one(draft: Draft, action: str) -> Iterator[dict[Node | Output, str]]:
    """Raise, at the end of some edits, the first fault that they leave. `action` names them.

    It yields the faults that are not held against them.
    """
    was_postponed, known = draft.postpones_faults, dict(draft.faults)
    draft.postpones_faults = True
    try:
        yield known
    finally:
        draft.postpones_faults = was_postponed
    for place, fault in () if was_postponed else draft.faults.items():
        if place not in known:
            raise BuildError(f"{action}: {fault}")


def replace(old: Slot, new: Slot, *, is_equal: bool = False) -> list[Node | Output]:
    """Make the uses of `old` read `new`, except those that `new` is being made from.

    `is_equal` promises that the two always hold the same. Returns the uses that moved.
    """
    draft = old.block.draft
    needed = ancestors(new, old.uses)
    moved = [use for use in old.uses if not is_among(use, needed)]
    if len(moved) < len(old.uses) and leads_to_settled(old.uses, needed):
        raise BuildError(
            printable(
                f"replacing {old.name} by {new.name} would make a cycle: {new.name} needs a node "
                f"that is already in the graph, and that itself needs {old.name}"
            )
        )
    put_before(needed, moved)
    change = Change.NONE if is_equal else change_between(old.fact.type, new.fact.type)
    _begin_rewiring(draft, new, moved)
    revision = Revision(draft)
    heirs: dict[Block, Slot] = {}
    for use in moved:
        if isinstance(use, Node):
            _link(use, [new if slot is old else slot for slot in use.inputs])
        else:
            heir = heirs[use.block] = heirs.get(use.block) or _heir(use, new)
            draft.journal.remove(old.uses, use)
            draft.journal.set(use, "slot", heir)
            draft.journal.put(heir.uses, use, None)
            if use.block.owner and change > Change.DATA:
                draft.journal.set(use, "is_revised", True)
        if not is_equal or new.fact != old.fact:
            revision.touch(use, use.slot if isinstance(use, Output) else new, old.fact, change)
        forget_data(use)
    release([old])
    revision.run()
    return moved


def succeed(old: Slot, new: Slot) -> None:
    """Give a new initializer the name, place and notes of one that it is about to replace."""
    block, journal = old.block, old.block.draft.journal
    new.block, new.serial = block, old.serial
    new.is_revised = old.is_revised or new.fact.type != old.fact.type
    if isinstance(old.tensor, TensorProto) and isinstance(new.tensor, TensorProto):
        new.tensor.metadata_props.extend(old.tensor.metadata_props)
        if old.tensor.doc_string:
            new.tensor.doc_string = spelt_out(old.tensor.doc_string)
    if block.loaded.get(old.name) is old:
        journal.put(block.loaded, old.name, new)
    block.draft.names.hand_over(old, new)
    if old in block.kept:
        journal.remove(block.kept, old)
        journal.put(block.kept, new, new)
    if old in block.inputs:
        new.info = old.info
        journal.put(block.inputs, new, block.inputs[old])
        journal.remove(block.inputs, old)


def set_inputs(node: Node, inputs: list[Slot | None]) -> None:
    draft, earlier = node.block.draft, node.inputs
    revision = Revision(draft)
    changed: list[tuple[Slot | None, Slot | None]] = []
    for position in range(max(len(inputs), len(earlier))):
        old, new = (side[position] if position < len(side) else None for side in (earlier, inputs))
        if new is not old:
            changed.append((old, new))
    for new in filter(None, (new for _, new in changed)):
        needed = ancestors(new, [node])
        if is_among(node, needed):
            raise BuildError(
                f"{describe(new)} needs this {printable(node.op_type)} node, "
                "so reading it would make a cycle"
            )
        put_before(needed, [node])
        _begin_rewiring(draft, new, [node])
    _link(node, inputs)
    for old, new in changed:
        if old and new:
            revision.touch(node, new, old.fact, change_between(old.fact.type, new.fact.type))
        else:
            revision.alter(node, Change.RANK)
    forget_data(node)
    release(filter(None, earlier))
    revision.run()


def set_attributes(node: Node, attributes: Sequence[bytes]) -> None:
    draft = node.block.draft
    differing = [AttributeProto.FromString(data) for data in {*attributes} ^ {*node.attributes}]
    is_numeric = all(proto.type == AttributeProto.FLOAT for proto in differing)
    change = Change.DATA if is_numeric else Change.SIZES
    before = () if node.bodies else infer(node)[0]
    draft.journal.set(node, "attributes", tuple(attributes))
    for old, new in zip(before, infer(node)[0] if before else (), strict=True):
        if old.type != new.type:
            change = max(change, change_between(old.type, new.type))
    draft.shared.clear()
    forget_data(node)
    revision = Revision(draft)
    revision.alter(node, change)
    revision.run()


def set_name(node: Node, name: str) -> None:
    """Name a node. onnxruntime refuses two nodes of one name in one graph."""
    checked_text("a node's name", name)
    draft = node.block.draft
    holder = draft.node_names.get((node.block, name))
    if name and holder and holder is not node and holder.is_alive and holder.name == name:
        raise BuildValueError(
            printable(f"another {holder.op_type} node is named '{name}'; choose another name")
        )
    draft.journal.set(node, "name", name)
    draft.journal.put(draft.node_names, (node.block, name), node)


def under_name(slot: Slot, name: str) -> Slot:
    """The slot itself if it can take the name, and otherwise an Identity of it."""
    draft = slot.block.draft
    if slot.name != name and not (slot.is_generated and slot.node):
        slot = identity(draft.root, slot)
    draft.names.assign(slot, name)
    return slot


def identity(block: Block, slot: Slot) -> Slot:
    node = Node(block, "", "Identity", [slot])
    [copy] = block.draft.add_node(node, [NOTHING])
    require_sound(node, infer_new(node))
    return copy


def drop_input(slot: Slot) -> None:
    """Remove an input of the main graph. One with a default becomes a constant."""
    draft = slot.block.draft
    if slot.tensor is None:
        for node in _unneeded_readers(slot):
            _retire(node)
        draft.names.release(slot)
    draft.journal.remove(draft.root.inputs, slot)
    for size in sizes_in(slot.fact.type):
        draft.journal.remove(draft.size_sources.get(str(size), {}), slot)
    draft.shared.clear()
    draft.computed.clear()
    draft.journal.on_undo(draft.computed.clear)


def drop_output(output: Output) -> None:
    draft, slot = output.block.draft, output.slot
    draft.journal.remove(output.block.outputs, output)
    draft.journal.remove(slot.uses, output)
    draft.journal.remove(draft.faults, output)
    draft.journal.set(slot, "is_generated", slot.node is not None)


def redeclare(output: Output, declared: ValueInfoProto | None) -> None:
    """Give an output of the main graph another type or, with None, the one that is inferred."""
    draft = output.block.draft
    if declared is not None:
        info = ValueInfoProto() if output.info is None else copy_of(output.info)
        info.type.CopyFrom(declared.type)
        draft.journal.set(output, "info", info)
        draft.doubts.clear()
    draft.journal.set(output, "is_revised", declared is None)
    draft.journal.set(output, "type_before", None)
    draft.journal.remove(draft.faults, output)


def release(slots: Iterable[Slot]) -> None:
    """Take the nodes that have lost their last use out of the graph."""
    pending = list(slots)
    while pending:
        node = pending.pop().node
        if node and node.is_alive and not any(slot.uses for slot in node.outputs if slot):
            pending += node.reads()
            _retire(node)


def revive(slot: Slot) -> None:
    """Bring back the nodes that a value needs, for a user who kept it through an edit."""
    draft = slot.block.draft
    nodes: dict[Node, None] = {}
    pending = [slot, *(s for b in slot.block.outward() if b.owner for s in b.owner.outputs if s)]
    while pending:
        needed = pending.pop()
        if not draft.names.holds(needed):
            raise BuildError(f"{describe(slot)} needs {describe(needed)}, which no longer exists")
        if needed.node and not needed.node.is_alive and needed.node not in nodes:
            nodes[needed.node] = None
            pending += needed.node.reads()
    with as_one(draft, f"{describe(slot)} was replaced, and no longer fits the graph"):
        revision = Revision(draft)
        for node in nodes:
            draft.journal.set(node, "is_alive", True)
            for use, read in _reads(node):
                draft.journal.put(read.uses, use, None)
        for node in nodes:
            forget_data(node)
            revision.alter(node, Change.SIZES if draft.doubts else Change.DATA)
        revision.run()


def _begin_rewiring(draft: Draft, new: Slot, uses: Collection[Node | Output]) -> None:
    for use in uses:
        if not use.block.sees(new):
            raise BuildError(
                f"{describe(new)} is inside a body ({printable(new.block.name)}), so nothing "
                "outside that body can read it; assign it to node.inputs of the nodes inside"
            )
    if not draft.is_rewired:
        draft.journal.set(draft, "is_rewired", True)
        draft.names.uncover()
    draft.shared.clear()  # Some of those nodes may now read other values.
    if any(use.block is not new.block for use in uses):
        _let_float(new)


def _let_float(slot: Slot) -> None:
    """Mark the nodes that were made for an edit in a body, so that they are written there."""
    pending = [slot]
    while pending:
        node = pending.pop().node
        if node is None or node.floats or node.is_settled or node.bodies:
            continue
        traits = TRAITS.get((node.domain, node.op_type))
        uses = (use for output in node.outputs if output for use in output.uses)
        if traits and not traits.may_be_random and all(getattr(u, "floats", 0) for u in uses):
            node.block.draft.journal.set(node, "floats", True)
            pending += node.needs()


def _link(node: Node, inputs: list[Slot | None]) -> None:
    journal = node.block.draft.journal
    for slot in node.inputs:
        if slot and slot not in inputs:
            journal.remove(slot.uses, node)
    for slot in filter(None, inputs):
        journal.put(slot.uses, node, None)
    journal.set(node, "inputs", inputs)
    journal.set(node, "is_settled", True)


def _heir(output: Output, new: Slot) -> Slot:
    """The value that takes an output's place: with its name, or made inside its body."""
    block, old = output.block, output.slot
    if block.owner is None:
        if old in block.inputs:
            raise BuildError(f"{old.name!r} is an input and an output; drop the output first")
        if old.tensor is not None and new.tensor is not None and new.serial == old.serial:
            return new  # It has succeeded an initializer that was an output.
        name = old.name
        block.draft.names.move_aside(old)
        return under_name(new, name)
    is_taken = any(isinstance(use, Output) for use in new.uses)
    if new.block is block and new.node and not is_taken:
        return new
    heir = identity(block, new)
    put_before(ancestors(heir, [output]), [output])
    return heir


def _unneeded_readers(slot: Slot) -> list[Node]:
    """The nodes that follow from an input, none of which may be needed."""
    nodes: dict[Node, None] = {}
    pending = list(slot.uses)
    while pending:
        use = pending.pop()
        node = use if isinstance(use, Node) else use.block.owner
        if node is None or node in node.block.kept:
            raise BuildError(f"input {slot.name!r} is still in use; replace it before dropping it")
        if node not in nodes:
            nodes[node] = None
            pending += (other for output in node.outputs if output for other in output.uses)
    return list(nodes)


def _retire(node: Node) -> None:
    draft = node.block.draft
    draft.journal.set(node, "is_alive", False)
    draft.journal.remove(draft.faults, node)
    for use, slot in _reads(node):
        draft.journal.remove(slot.uses, use)


def _reads(node: Node) -> Iterator[tuple[Node | Output, Slot]]:
    """Each use in a node and in its bodies, with the value that it reads."""
    for member in (node, *(inner for body in node.bodies for inner in body.all_nodes())):
        yield from ((member, slot) for slot in member.inputs if slot)
        yield from ((output, output.slot) for body in member.bodies for output in body.outputs)
