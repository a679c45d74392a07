"""Keep a graph free of cycles, by searching only between the levels that an edit joins."""

from __future__ import annotations

from collections.abc import Collection

from modelkit.graph.nodes import Node, Output, Slot, owners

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
