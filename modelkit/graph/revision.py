"""Edits that are checked as they are made. Each runs inside `Journal.attempt`.

What follows an edit is inferred again, and the declarations that it may have made false are
invalidated. The work ends where a value is certainly what it was, so an edit costs only what it
touches. A change that no type shows, as of data, is followed to the outputs once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from heapq import heappop, heappush

from onnx import AttributeProto

from modelkit.errors import BuildError, printable
from modelkit.graph.declarations import change_between, contradicts, free_names, lasting
from modelkit.graph.draft import Breakage, Draft
from modelkit.graph.edit import (
    can_be_output,
    identity,
    link,
    point,
    release,
    under_name,
    uses_within,
    write_attributes,
)
from modelkit.graph.evaluate import forget_data
from modelkit.graph.inference import infer, infer_until, with_declared
from modelkit.graph.nodes import Block, Change, Node, Output, Slot, describe, in_order, owners
from modelkit.infer.facts import Fact, is_complete
from modelkit.ops.schemas import Operator
from modelkit.ops.traits import Outputs, traits_of
from modelkit.protos.types import UNKNOWN, from_proto, has_kind

# Keep a graph free of cycles, by searching only between the levels that an edit joins.

Use = Node | Output


def ancestors(slot: Slot, uses: Collection[Use]) -> set[Node]:
    """The nodes that a value needs, as far back as the earliest of these uses."""
    floor = _lowest_level(uses)
    found: set[Node] = set()
    pending = [slot]
    while pending:
        node = pending.pop().node
        if node and node.level >= floor and node not in found:
            found.add(node)
            pending += node.needs()
    return found


def is_among(use: Use, nodes: set[Node]) -> bool:
    """Whether a use is one of these nodes, or lies in a body of one."""
    return not nodes.isdisjoint(_holders(use))


def leads_to_settled(uses: Collection[Use], nodes: set[Node]) -> bool:
    """Whether a way from these uses through these nodes meets one that is not new."""
    pending, unseen = list(uses), set(nodes)
    while pending:
        for node in unseen.intersection(_holders(pending.pop())):
            if node.is_settled:
                return True
            unseen.remove(node)
            pending += (use for slot in node.outputs if slot for use in slot.uses)
    return False


def put_before(nodes: set[Node], uses: Collection[Use]) -> None:
    """Lower the levels of a value's `ancestors`, so that these uses may read it."""
    top = _lowest_level(uses)
    late = sorted((node for node in nodes if node.level >= top), key=lambda node: node.level)
    levels = (slot.node.level for node in late for slot in node.needs() if slot.node)
    bottom = max((level for level in levels if level < top), default=top - 1)
    for position, node in enumerate(late, 1):
        level = bottom + (top - bottom) * position / (len(late) + 1)
        node.block.draft.journal.set(node, "level", min(level, top))


def _holders(use: Use) -> list[Node]:
    outer = owners(use) if use.block.parent else []
    return [use, *outer] if isinstance(use, Node) else outer


def _lowest_level(uses: Collection[Use]) -> float:
    return min((node.level for use in uses for node in _holders(use)), default=float("inf"))


@contextmanager
def as_one(draft: Draft, action: str) -> Iterator[None]:
    """Raise, at the end of some edits, the first fault that they leave. `action` names them."""
    edits = draft.edits
    was_postponed, edits.postpones_faults = edits.postpones_faults, True
    try:
        yield
    finally:
        edits.postpones_faults = was_postponed
    if edits.faults and not was_postponed:
        summary, hint = next(iter(edits.faults.values()))
        raise BuildError(f"{action}: {summary}", hint=hint)


def replace(old: Slot, new: Slot, *, is_equal: bool = False) -> list[Node | Output]:
    """Make the uses of `old` read `new`, except those that `new` is being made from.

    `is_equal` promises that the two always hold the same. Returns the uses that moved.
    """
    draft = old.block.draft
    revision = Revision(draft)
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
    outputs: dict[Block, Slot] = {}
    for use in moved:
        if isinstance(use, Node):
            link(use, [new if slot is old else slot for slot in use.inputs])
        else:
            taker = outputs[use.block] = outputs.get(use.block) or _as_output(use, new)
            point(use, taker)
        if not is_equal or new.fact != old.fact:
            revision.touch(use, use.slot if isinstance(use, Output) else new, old.fact, change)
        forget_data(use)
    release([old])
    revision.run()
    return moved


def replace_inputs(node: Node, inputs: list[Slot | None]) -> None:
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
    link(node, inputs)
    for old, new in changed:
        if old and new:
            revision.touch(node, new, old.fact, change_between(old.fact.type, new.fact.type))
        else:
            revision.alter(node, Change.RANK)
    forget_data(node)
    release(filter(None, earlier))
    revision.run()


def replace_attributes(node: Node, attributes: Sequence[bytes]) -> None:
    draft = node.block.draft
    revision = Revision(draft)
    differing = [AttributeProto.FromString(data) for data in {*attributes} ^ {*node.attributes}]
    is_numeric = all(proto.type == AttributeProto.FLOAT for proto in differing)
    change = Change.DATA if is_numeric else Change.SIZES
    before = () if node.bodies else infer(node)[0]
    write_attributes(node, attributes)
    for old, new in zip(before, infer(node)[0] if before else (), strict=True):
        if old.type != new.type:
            change = max(change, change_between(old.type, new.type))
    draft.shared.clear()
    forget_data(node)
    revision.alter(node, change)
    revision.run()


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
            for use, read in uses_within(node):
                draft.journal.put(read.uses, use, None)
        for node in nodes:
            forget_data(node)
            revision.alter(node, Change.SIZES if draft.edits.followed else Change.DATA)
        revision.run()


def _begin_rewiring(draft: Draft, new: Slot, uses: Collection[Node | Output]) -> None:
    for use in uses:
        if not use.block.sees(new):
            raise BuildError(
                f"{describe(new)} is inside a body ({printable(new.block.name)}), so nothing "
                "outside that body can read it; assign it to node.inputs of the nodes inside"
            )
    draft.names.uncover()
    draft.shared.clear()  # Some of those nodes may now read other values.
    if any(use.block is not new.block for use in uses):
        _make_movable(new)


def _make_movable(slot: Slot) -> None:
    """Mark the nodes that were made for an edit in a body, so that they are written there."""
    pending = [slot]
    while pending:
        node = pending.pop().node
        if node is None or node.is_movable or node.is_settled or node.bodies:
            continue
        uses = (use for output in node.outputs if output for use in output.uses)
        if (
            node.operator
            and not node.traits.may_be_random
            and all(getattr(u, "is_movable", 0) for u in uses)
        ):
            node.block.draft.journal.set(node, "is_movable", True)
            pending += node.needs()


def _as_output(output: Output, new: Slot) -> Slot:
    """The value that takes an output's place: with its name, or made inside its body."""
    block, old = output.block, output.slot
    if block.owner is None:
        if old in block.inputs:
            raise BuildError(f"{old.name!r} is an input and an output; drop the output first")
        if old.tensor is not None and new.tensor is not None and new.serial == old.serial:
            return new  # It has taken over from an initializer that was an output.
        name = old.name
        block.draft.names.move_aside(old)
        return under_name(new, name)
    if can_be_output(new, block):
        return new
    taker = identity(block, new)
    put_before(ancestors(taker, [output]), [output])
    return taker


class Revision:
    """Collects what an edit touched. `run` then updates facts and the graph's faults."""

    def __init__(self, draft: Draft) -> None:
        infer_until(draft)
        self._draft, self._edits, self._journal = draft, draft.edits, draft.journal
        self._queue: list[tuple[float, int, Node]] = []
        self._pending: dict[Node, Change] = {}
        """Nodes of the main graph. One with bodies is inferred as a whole."""
        self._stale: set[Node] = set()
        """Those among them that must be inferred again."""
        self._outputs: dict[Output, None] = {}
        self._journal.on_undo(self._edits.followed.clear)  # Forgetting these costs only time.

    def changed(self, slot: Slot, before: Fact, change: Change) -> None:
        """Note that a value, which had the fact `before`, may differ by `change`."""
        self._edits.is_edited = True
        self._invalidate(slot, change)
        values = before.values
        if not change or (values is not None and None not in values and slot.fact == before):
            return
        if change == Change.DATA and slot.fact == before and not self._edits.faults:
            self._follow_data(slot)
            return
        for use in slot.uses:
            self.touch(use, slot, before, change)

    def _follow_data(self, start: Slot) -> None:
        """Pass a change that no type shows through all the nodes whose shapes it cannot alter."""
        followed, pending = self._edits.followed, [start]
        for slot in pending:  # It grows on the way.
            for use in slot.uses:
                if not isinstance(use, Node) or use.block.owner or not _is_unmoved(use.operator):
                    self.touch(use, slot, slot.fact, Change.DATA)
                elif use not in followed:
                    followed[use] = Change.DATA
                    pending += filter(None, use.outputs)

    def touch(self, use: Node | Output, slot: Slot, before: Fact, change: Change) -> None:
        """Note that a use now reads `slot`, which differs by `change` from what had `before`."""
        if isinstance(use, Output) and change > Change.DATA:
            self._journal.set(slot, "invalidated", max(change, slot.invalidated))
        if isinstance(use, Node) or use.block.owner:
            self.alter(use, _effect(use, slot, change), is_stale=slot.fact != before)
        elif change > Change.DATA:
            self._journal.set(use, "type_before", use.type_before or before.type)
            self._outputs[use] = None

    def alter(self, use: Node | Output, change: Change, *, is_stale: bool = True) -> None:
        """Note that the results of a node, or of the owner of an output, may differ by `change`."""
        edits = self._edits
        if is_stale and change <= Change.DATA and isinstance(use, Node) and use.block.owner:
            is_stale = not _keeps_its_facts(use)  # That may spare inferring the whole body.
        if not is_stale and not edits.faults and change <= edits.followed.get(use, Change.NONE):
            return
        node = use if use.block.owner is None else owners(use)[-1]
        assert isinstance(node, Node)
        if node.bodies:
            change = self._follow_inside(node, use, change)
        else:
            self._mark(node, change)
        if node not in self._pending:
            heappush(self._queue, (node.level, node.serial, node))
        self._pending[node] = max(change, self._pending.get(node, Change.NONE))
        if is_stale or change > Change.DATA or node in edits.faults:
            self._stale.add(node)

    def run(self) -> None:
        while self._queue:
            node = heappop(self._queue)[2]
            change = self._pending.pop(node)
            if node in self._stale:
                self._stale.remove(node)
                if node.is_alive:
                    self._infer(node, change)
            elif change:
                for slot in filter(None, node.outputs):
                    self.changed(slot, slot.fact, change)
        for output in self._outputs:
            self._judge(output, _false_declaration(output))

    def _infer(self, node: Node, change: Change) -> None:
        self._edits.is_retyped |= self._draft.opened is not None
        facts, faults = infer(node)
        inherited = self._edits.inherited.get(node, ())
        new = (Breakage(str(fault)) for fault in faults if fault.message not in inherited)
        self._judge(node, next(new, None))
        for slot, fact in zip(node.outputs, facts, strict=True):
            if slot is None:
                continue
            before = slot.fact
            if change > Change.DATA and slot.declared is not UNKNOWN:
                self._journal.set(slot, "declared", lasting(slot.declared, change))
            now = with_declared(slot, fact, max(change, slot.invalidated))
            if now != before:
                self._journal.set(slot, "fact", now)
            if now.type != before.type or change > Change.DATA:
                is_opaque = not is_complete(fact.type) and now.type == lasting(before.type, change)
                self.changed(
                    slot, before, change if is_opaque else change_between(before.type, now.type)
                )
            else:
                self.changed(slot, before, max(change, Change(now != before)))

    def _follow_inside(self, top: Node, start: Node | Output, change: Change) -> Change:
        """Follow a change through the bodies of `top`, and return what reaches its outputs."""
        reached = Change.NONE
        seen = self._edits.followed if change <= Change.DATA else {}
        pending = [(start, change)]
        while pending:
            use, change = pending.pop()
            if seen.get(use, Change.NONE) >= change:
                continue
            self._mark(use, change)
            seen[use] = change
            if change > Change.DATA:
                self._stale.add(top)
            node = use if isinstance(use, Node) else use.block.owner
            assert node is not None
            # What a body returns may be its input on the next iteration.
            slots = [slot for body in node.bodies for slot in in_order(body.inputs)]
            if node.key == ("", "Loop", ""):
                del slots[:2]  # The iteration number and the condition keep their types.
            if node is top:
                reached = max(reached, change)
            else:
                slots += filter(None, node.outputs)
            for slot in slots:
                pending += ((other, _effect(other, slot, change)) for other in slot.uses)
                self._invalidate(slot, change)
        return reached

    def _invalidate(self, slot: Slot, change: Change) -> None:
        if change > Change.DATA:
            if change > slot.invalidated:
                self._journal.set(slot, "invalidated", change)
            if slot.block.owner and slot.declared is not UNKNOWN:
                self._journal.set(slot, "declared", lasting(slot.declared, change))

    def _mark(self, use: Node | Output, change: Change) -> None:
        followed, functions = self._edits.followed, self._edits.invalidated_functions
        followed[use] = max(change, followed.get(use, Change.NONE))
        if change > Change.DATA and isinstance(use, Node) and use.key in self._draft.functions:
            self._journal.put(functions, use.key, max(change, functions.get(use.key, change)))

    def _judge(self, place: Node | Output, fault: Breakage | None) -> None:
        if fault:
            self._journal.put(self._edits.faults, place, fault)
        else:
            self._journal.remove(self._edits.faults, place)


def _keeps_its_facts(node: Node) -> bool:
    if node.bodies:
        return False
    facts, faults = infer(node)
    pairs = zip(node.outputs, facts, strict=True)
    return not faults and all(
        with_declared(slot, fact, slot.invalidated) == slot.fact for slot, fact in pairs if slot
    )


@cache
def _is_unmoved(operator: Operator | None) -> bool:
    """Whether other data in its inputs gives an operator other data, and nothing else."""
    traits = operator and traits_of(operator.domain, operator.name)
    return bool(
        traits and not (traits.sized_by or traits.reads_shape or traits.outputs is Outputs.BODY)
    )


def _effect(use: Node | Output, slot: Slot, change: Change) -> Change:
    """What a change in a value may do to the results of a use."""
    if isinstance(use, Output):
        owner = use.block.owner
        is_loop = owner is not None and owner.key == ("", "Loop", "")
        decides_shapes = is_loop and use is in_order(use.block.outputs)[0]
    elif use.operator is None:
        decides_shapes = not has_kind(slot.fact.type, "f")
    elif change == Change.DATA and use.traits.reads_shape:
        return Change.NONE
    else:
        decides_shapes = any(slot in use.inputs[i : i + 1] for i in use.traits.sized_by)
    return Change(change + 1) if decides_shapes and Change.NONE < change < Change.RANK else change


def _false_declaration(output: Output) -> Breakage | None:
    if output.info is None or output.follows_inference:
        return None
    declared, now = from_proto(output.info.type), output.slot.fact.type
    if not contradicts(
        declared, now, free_names(output.block.draft), output.type_before or UNKNOWN
    ):
        return None
    name = repr(printable(output.slot.name))
    return Breakage(
        f"the output {name} is declared as {declared}, but would be {now}",
        hint=f"to declare it anew, first call g.output({name}, g.value({name})), "
        "which makes its type follow inference",
    )
