"""The one loop that rewrites a graph: offer each node to `propose`, and put in what it gives."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from modelkit.builder.graph import Graph
from modelkit.errors import BuildError
from modelkit.graph import edit, revision
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Block, Node, Slot, next_serial
from modelkit.graph.queries import is_output, label, result
from modelkit.graph.write import in_dependency_order
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import merge

MAX_PASSES = 100


class Proposal(NamedTuple):
    slots: Sequence[Slot | None]
    """What takes the place of each of a node's outputs. None leaves one as it is."""
    is_equal: bool = True
    """Whether they hold the same. If not, what follows is inferred again."""


class Driver:
    """Rewrites a main graph, or the body of a function as one call sees it. Subclasses propose.

    A node is offered after those that it reads from, and before the nodes in its bodies. New nodes
    are offered as soon as they are made. The passes go on until one changes nothing.
    """

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.graph = Graph.over(draft)
        self.changes = 0
        self.barred: Collection[str] = ()
        """The names of the values whose nodes are not offered."""
        self.log: dict[str, list[Hashable]] | None = None
        """If it is set, what took the place of each value, for comparing two calls."""
        self._mark = 0
        self._last = ""

    def propose(self, node: Node) -> Proposal | None:
        """Make the nodes that replace one. They go to its block, and are undone with None."""
        raise NotImplementedError

    def enter(self, block: Block) -> None:
        """Called in each pass before the nodes of a block are offered."""

    def prepare(self, node: Node) -> bool:
        """Called for each node in each pass. Says whether to offer it."""
        return any(slot.uses for slot in node.outputs if slot)

    def run(self) -> None:
        for _ in range(MAX_PASSES):
            before = self.changes
            self._sweep(self.draft.root)
            if self.changes == before:
                return
        raise BuildError(f"the model still changes after {MAX_PASSES} passes, last at {self._last}")

    def made(self) -> list[Node]:
        """The nodes that the proposal under way has made so far, in order."""
        made = []
        for block in self.draft.block.outward():
            for node in reversed(block.nodes):
                if node.serial < self._mark:
                    break
                made.append(node)
        return sorted(made, key=lambda node: node.serial)

    def _sweep(self, block: Block) -> None:
        with self.draft.inside(block):
            self.enter(block)
            block.nodes = list(in_dependency_order(block))
            pending = block.nodes[::-1]
            while pending:
                node = pending.pop()
                if node.is_alive:
                    pending += reversed(self._visit(node))

    def _visit(self, node: Node) -> list[Node]:
        """Returns the new nodes."""
        made = []
        if self.prepare(node) and result(node).name not in self.barred:
            if node.block is self.draft.block:
                made = self.draft.journal.attempt(self._offer, node)
            else:  # The builder has moved a computation of sizes out of a body.
                with self.draft.inside(node.block):
                    made = self.draft.journal.attempt(self._offer, node)
        for body in node.bodies if node.is_alive else ():
            self._sweep(body)
        return made

    def _offer(self, node: Node) -> list[Node]:
        journal = self.draft.journal
        self._mark, start = next_serial(), journal.mark()
        proposal = self.propose(node)
        given = zip(node.outputs, proposal.slots, strict=False) if proposal else ()
        pairs = [(old, new) for old, new in given if old and new and _gains(old, new)]
        if not proposal or not pairs:
            journal.undo(start)
            return []
        made = self.made()
        if self.log is not None:
            self.log.setdefault(result(node).name, []).append(_outline(made, pairs))
        for new_node in made:
            new_node.is_settled = True
        if proposal.is_equal:
            for old, new in pairs:
                self._put(old, new, is_equal=True)
        else:
            try:
                with revision.as_one(self.draft, f"{label(node)} cannot be replaced"):
                    for old, new in pairs:
                        self._put(old, new, is_equal=False)
            except BuildError as error:  # The hint is for someone who holds a `Graph`.
                raise BuildError(error.summary) from None
        edit.release(slot for new_node in made for slot in new_node.outputs if slot)
        self._name(made, node, pairs[0][1].node)
        self.changes += 1
        self._last = node.op_type
        for new_node in (made := self.made()):
            new_node.origin = node.origin
        return made

    def _put(self, old: Slot, new: Slot, *, is_equal: bool) -> None:
        """A value that is new takes the name of the one that it replaces."""
        block, is_new = old.block, new.is_generated and not new.uses
        if is_equal and (type := merge(old.fact.type, new.fact.type)):
            if is_new and new.node:
                new.fact = Fact(type, new.fact.values or old.fact.values)
            old.fact = new.fact  # What is known downstream stays true, so nothing is inferred.
        if was_output := is_output(old):
            new.is_generated |= edit.can_be_output(new, block)
        revision.replace(old, new, is_equal=is_equal)
        if is_new and new.block is block and not (was_output and block.owner is None):
            if is_equal and block.loaded.get(old.name) is old:
                block.loaded[old.name] = new
            self.draft.names.hand_over(old, new)

    def _name(self, made: list[Node], old: Node, maker: Node | None) -> None:
        """Hand on a node's name and notes. No two nodes of a graph may have one name."""
        if maker and maker in made and not old.is_alive:
            edit.take_notes(maker, old)
        for node in made:
            if name := node.name:
                node.name = ""
                with suppress(BuildError):
                    edit.set_name(node, name)


def _gains(old: Slot, new: Slot) -> bool:
    """An Identity that makes an output would only give way to another."""
    is_copy = old.node is not None and old.node.key == ("", "Identity", "") and is_output(old)
    stays = is_copy and old.node is not None and old.node.inputs[0] is new
    needs_copy = is_output(old) and not edit.can_be_output(new, old.block)
    is_possible = not needs_copy or (not stays and edit.can_copy(new))
    return bool(old.uses) and new is not old and is_possible


def _outline(made: list[Node], pairs: list[tuple[Slot, Slot]]) -> Hashable:
    """A change, in terms that do not depend on the names of the new values."""
    places = {slot: i for i, node in enumerate(made) for slot in node.outputs if slot}

    def spelt(slot: Slot | None) -> Hashable:
        if slot is not None and slot.tensor is not None:
            return slot.tensor.SerializeToString()
        return slot and places.get(slot, slot.name)

    nodes = [(node.key, tuple(node.attributes), *map(spelt, node.inputs)) for node in made]
    return *nodes, *(spelt(new) for _, new in pairs)
