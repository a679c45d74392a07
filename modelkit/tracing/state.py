"""A model keeps nothing between runs, so a function's later calls must do what its first did."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from modelkit.builder.calls.append import apply
from modelkit.builder.graph import Graph
from modelkit.builder.handles import Handle
from modelkit.builder.symbols import COUNTED, Symbol
from modelkit.builder.value import Value
from modelkit.errors import StateError, printable
from modelkit.graph.write import needed
from modelkit.model import Model
from modelkit.tracing.places import MISSING, Place, Snapshot, can_hold_values, find, reaches
from modelkit.tracing.run import Run

_Fill = Callable[[Graph], Any]


def require_no_state(
    run: Run, model: Model, make_graph: Callable[..., Graph], fill: _Fill, debug: bool
) -> None:
    """If the call has changed something outside it, make the next call, and undo that."""
    outside = run.outside
    changes = {p: item for p, item in outside.changes().items() if not isinstance(p.holder, Handle)}
    left = list(find(Value, changes.values()))
    is_cached_constant = left and all(value.const_value is not None for value in left)
    if is_cached_constant or not (changes or run.is_suspect):
        return
    after, other = Snapshot((outside.name(x), x) for x in outside.holders()), make_graph()
    other._draft.constants = run.draft.constants  # Equal weights then get equal names.
    try:
        fill(other)
        is_same = other.build(debug=debug).bundle.proto == model.bundle.proto
    except Exception:
        is_same = False
    after.restore(again := after.changes())
    added = [item for place, item in again.items() if after.before(place) is MISSING]
    grows = reaches(Value, added)
    counters = [place for place, new in again.items() if _counts(place, new)]
    if is_same and counters:  # One may matter only after several calls.
        with contextlib.suppress(Exception):  # It serves where no value can, as in a key.
            is_same = not _reads(counters, make_graph(guards=False), fill)
        after.restore(after.changes())
    if grows or not is_same:
        paths = printable(", ".join([outside.path(place) for place in changes][:3]))
        outside.restore(changes)
        cause = f"changes {paths}" if paths else "reads a clock, a random seed or an iterator"
        raise StateError(
            f"the function {cause}, so a later call would not do the same, and a model keeps "
            "nothing between runs; take the state as an input, and return it as an output"
        )


def _counts(place: Place, new: Any) -> bool:
    old = place.get()
    return type(old) is type(new) in (int, float) and old != new and can_hold_values(place)


def _reads(counters: Sequence[Place], graph: Graph, fill: _Fill) -> bool:
    """Whether the results depend on some numbers, in a trace that takes those to be unknown."""
    unknown = apply(graph._draft, "RandomUniform", shape=[1])
    for place in counters:
        place.set(Symbol(Value(unknown)[0].astype(type(place.get()))._slot, COUNTED))
    fill(graph)
    return unknown.node in needed(output.slot for output in graph._draft.block.outputs)[0]
