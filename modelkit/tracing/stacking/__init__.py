"""Lists and arrays that a loop fills, written so that the model takes linear time.

A runtime copies a loop's state in each iteration, with all that the earlier ones put in it. So once
every reader is known, a list of like items becomes a tensor (`lists`), and what an iteration
appends or assigns (`arrays`) becomes a scan output (`states`).
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.value import Value
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Slot, is_in_graph
from modelkit.graph.write import needed
from modelkit.tracing.stacking.arrays import assign_after_loops
from modelkit.tracing.stacking.lists import hold_as_tensors


def add_loop(draft: Draft, *args: Any) -> list[Slot]:
    """`Tracer.add_loop`, for a Loop that may be rewritten."""
    slots = Tracer(draft, Value).add_loop(*args)
    if slots and slots[0].node:
        draft.journal.put(draft.tracing.loops, slots[0].node, None)
        draft.tracing.rewrite_loops = _rewrite_loops
    return slots


def _rewrite_loops(draft: Draft, loops: Collection[Node]) -> None:
    """Of these loops, the inner ones come first."""
    read = needed(draft.root.ends())[0]
    for unread in [node for node in draft.root.all_nodes() if node not in read]:
        edit.retire(unread)
    shared = {key: slot for key, slot in draft.shared.items() if slot.node in read}
    draft.journal.set(draft, "shared", shared)
    draft.journal.set(draft, "computed", {})
    draft.journal.set(draft.tracing, "has_guards", False)
    loops = list(filter(is_in_graph, loops))
    draft.lower(hold_as_tensors, draft, loops)
    draft.lower(assign_after_loops, loops)
