"""Infer again what follows an edit, and drop the declarations that it may have made false.

The work ends where a value is certainly what it was, so an edit costs only what it touches. A
change that no type shows, as of data, is followed to the outputs once, and `draft.doubts` stops the
next one.
"""

from __future__ import annotations

from collections.abc import Container
from heapq import heappop, heappush

from modelkit.errors import printable
from modelkit.graph.changes import Change, change_between, lasting, still_true
from modelkit.graph.draft import Draft
from modelkit.graph.inference import doubt, infer
from modelkit.graph.nodes import Node, Output, Slot, in_order, owners
from modelkit.infer.facts import Fact
from modelkit.infer.flow import Fault
from modelkit.infer.shapes import merge
from modelkit.ops.traits import TRAITS
from modelkit.protos.types import Size, Type, from_proto, has_kind

_SIZED_BY_CONTROL = {("", "If"): (0,), ("", "Loop"): (0, 1)}
_READ_SHAPES_ONLY = {("", "Shape"), ("", "Size")}


class Revision:
    """Collects what an edit touched. `run` then updates facts and `draft.faults`."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._journal = draft, draft.journal
        self._queue: list[tuple[float, int, Node]] = []
        self._pending: dict[Node, Change] = {}
        """Nodes of the main graph. One with bodies is inferred as a whole."""
        self._stale: set[Node] = set()
        """Those among them that must be inferred again."""
        self._inside: dict[Node, dict[Node | Output, int]] = {}
        """For each with bodies, how far a change has been followed through them."""
        self._doubted: dict[Slot, Type] = {}
        """The values in bodies whose declarations still hold if they get these types back."""
        self._before: dict[Slot, Fact] = {}
        self._outputs: dict[Output, None] = {}
        self._is_undoable = False

    def touch(self, use: Node | Output, slot: Slot, before: Fact, change: Change) -> None:
        """Note that a use now reads `slot`, which differs by `change` from what had `before`."""
        if isinstance(use, Output) and use.block.owner is None:
            if change > Change.DATA:
                self._journal.set(use, "type_before", use.type_before or before.type)
                self._outputs[use] = None
        else:
            self.alter(use, _effect(use, slot, change), is_stale=slot.fact != before)

    def alter(self, use: Node | Output, change: Change, *, is_stale: bool = True) -> None:
        """Note that the results of a node, or of the owner of an output, may differ by `change`."""
        draft = self._draft
        if is_stale and change <= Change.DATA and isinstance(use, Node) and use.block.owner:
            is_stale = not _keeps_its_facts(use)  # That may spare inferring the whole body.
        if not is_stale and not draft.faults and change <= draft.doubts.get(use, Change.NONE):
            return
        node = use if use.block.owner is None else owners(use)[-1]
        assert isinstance(node, Node)
        if node.bodies:
            change = self._doubt_inside(node, use, change, is_stale)
        else:
            self._mark(node, change)
        if node not in self._pending:
            heappush(self._queue, (node.level, node.serial, node))
        self._pending[node] = max(change, self._pending.get(node, Change.NONE))
        if is_stale or change > Change.DATA or node in draft.faults:
            self._stale.add(node)

    def run(self) -> None:
        while self._queue:
            node = heappop(self._queue)[2]
            change = self._pending.pop(node)
            if node in self._stale:
                self._stale.remove(node)
                self._inside.pop(node, None)
                if node.is_alive:
                    self._infer(node, change)
            elif change:
                for slot in filter(None, node.outputs):
                    self._pass_on(slot, slot.fact, change)
        for output in self._outputs:
            is_false = true_type(output) is None
            self._judge(output, _explain_false(output) if is_false else "")
        for slot, type in self._doubted.items():
            if slot.fact.type == type:
                self._journal.set(slot, "is_revised", False)

    def _infer(self, node: Node, change: Change) -> None:
        self._draft.is_retyped |= self._draft.shell is not None
        facts, faults = infer(node)
        self._judge(node, self._first_new(node, faults))
        for slot, fact in zip(node.outputs, facts, strict=True):
            if slot is None:
                continue
            before, first = slot.fact, self._before.setdefault(slot, slot.fact)
            type = merge(fact.type, lasting(first.type, change)) or fact.type
            if change <= Change.DATA and merge(first.type, type) == first.type:
                type = first.type
            if (type, fact.values) != before:
                self._journal.set(slot, "fact", Fact(type, fact.values))
            if type != before.type:
                self._journal.set(slot, "is_revised", True)
            if type != before.type or change > Change.DATA:
                self._pass_on(slot, before, change_between(before.type, type))
            else:
                self._pass_on(slot, before, max(change, Change(slot.fact != before)))

    def _pass_on(self, slot: Slot, before: Fact, change: Change) -> None:
        values = before.values
        is_same = values is not None and None not in values and slot.fact == before
        if change and not is_same:
            for use in slot.uses:
                self.touch(use, slot, before, change)

    def _doubt_inside(
        self, top: Node, start: Node | Output, change: Change, is_stale: bool
    ) -> Change:
        """Follow a change through the bodies of `top`, and return what reaches its outputs."""
        seen = self._inside.setdefault(top, {}) if is_stale else self._draft.doubts
        reached = Change.NONE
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
            if node.op_type == "Loop" and not node.domain:
                del slots[:2]  # The iteration number and the condition keep their types.
            if node is top:
                reached = max(reached, change)
            else:
                slots += filter(None, node.outputs)
            for slot in slots:
                pending += ((other, _effect(other, slot, change)) for other in slot.uses)
                if not slot.is_revised:
                    self._doubted[slot] = slot.fact.type
                doubt(slot, change)
        return reached

    def _mark(self, use: Node | Output, change: Change) -> None:
        doubts = self._draft.doubts
        if not self._is_undoable:  # Forgetting the marks costs time, and nothing else.
            self._journal.on_undo(doubts.clear)
            self._is_undoable = True
        doubts[use] = max(change, doubts.get(use, Change.NONE))
        if change > Change.DATA and isinstance(use, Node) and use.key in self._draft.functions:
            functions = self._draft.doubted_functions
            self._journal.put(functions, use.key, max(change, functions.get(use.key, change)))

    def _first_new(self, node: Node, faults: list[Fault]) -> str:
        inherited = self._draft.inherited
        for fault in faults:
            is_old = (node, fault.message) in inherited or (None, fault.message) in inherited
            if not is_old:
                return str(fault)
        return ""

    def _judge(self, place: Node | Output, fault: str) -> None:
        if fault:
            self._journal.put(self._draft.faults, place, fault)
        else:
            self._journal.remove(self._draft.faults, place)


def true_type(output: Output, labels: Container[Size] = ()) -> Type | None:
    """What an output of the main graph is now declared as, or None if that has become false."""
    now = output.slot.fact.type
    if output.info is None or output.is_revised:
        return now
    declared, input_sizes = from_proto(output.info.type), output.block.draft.size_sources
    return (
        still_true(declared, output.type_before, now, input_sizes, labels)
        if output.type_before
        else declared
    )


def _keeps_its_facts(node: Node) -> bool:
    if node.bodies:
        return False
    facts, faults = infer(node)
    pairs = zip(node.outputs, facts, strict=True)
    return not faults and all(
        (merge(slot.fact.type, fact.type), fact.values) == slot.fact for slot, fact in pairs if slot
    )


def _effect(use: Node | Output, slot: Slot, change: Change) -> Change:
    """What a change in a value may do to the results of a use."""
    if isinstance(use, Output):
        owner = use.block.owner
        is_loop = owner is not None and owner.key == ("", "Loop", "")
        decides_shapes = is_loop and use is in_order(use.block.outputs)[0]
    elif (key := (use.domain, use.op_type)) in TRAITS:
        if change == Change.DATA and key in _READ_SHAPES_ONLY:
            return Change.NONE
        positions = TRAITS[key].sized_by or _SIZED_BY_CONTROL.get(key, ())
        decides_shapes = any(slot in use.inputs[i : i + 1] for i in positions)
    else:
        decides_shapes = not has_kind(slot.fact.type, "f")
    return Change(change + 1) if decides_shapes and Change.NONE < change < Change.RANK else change


def _explain_false(output: Output) -> str:
    assert output.info is not None
    name, declared = repr(printable(output.slot.name)), from_proto(output.info.type)
    return (
        f"the output {name} is declared as {declared}, but would be {output.slot.fact.type}; "
        f"to declare it anew, first call g.output({name}, g.value({name})), "
        "which makes its type follow inference"
    )
