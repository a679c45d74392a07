"""Passes that change how a model is written, and not what it computes: names, order and notes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from modelkit.errors import BuildTypeError, BuildValueError, CheckError, did_you_mean, require_utf8
from modelkit.graph.edit import without_notes
from modelkit.graph.functions import open_function, replace_function, write_function
from modelkit.graph.names import rename_slot
from modelkit.graph.nodes import Slot
from modelkit.graph.to_model import Written
from modelkit.model import Model, as_written, open_graph, with_same_nodes
from modelkit.ops.traits import TRAITS
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.walk import all_nodes


def rename(model: Model, names: Mapping[str, str]) -> Model:
    """A name means the main graph's value if there is one, and otherwise those of the subgraphs."""
    if not isinstance(names, Mapping):
        raise BuildTypeError(f"rename takes a dict of old names to new ones, not {names!r}")
    draft = open_graph(model)
    holders: defaultdict[str, list[Slot]] = defaultdict(list)
    for block in draft.blocks():
        for name, slot in block.loaded.items():
            if slot.block is block:
                holders[name].append(slot)
    _check_names(names, holders)
    moved: dict[Slot, str] = {}
    for old, new in names.items():
        own = [slot for slot in holders[old] if slot.block is draft.root]
        moved |= dict.fromkeys((own or holders[old]) if old != new else (), new)
    for slot, new in moved.items():
        for other in holders.get(new, ()):
            if other not in moved and (slot.block.sees(other) or other.block.sees(slot)):
                raise BuildValueError(
                    f"cannot rename {slot.name!r} to {new!r}: another value already has that name"
                )
    for slot, new in moved.items():
        rename_slot(slot, new)
    return as_written(Written(draft), model)


def sort_nodes(model: Model) -> Model:
    """Reading a graph sorts it, and moves no more nodes than must move."""
    functions = model.bundle.proto.functions
    try:
        draft = open_graph(model)
        for function in functions:
            if (body := open_function(draft, function)).edits.was_unsorted:
                replace_function(draft, write_function(body, function), body)
                draft.edits.was_unsorted = True
    except CheckError as error:
        raise BuildValueError(f"cannot sort the nodes: {error}") from None
    return as_written(Written(draft), model) if draft.edits.was_unsorted else model


def without_metadata(model: Model) -> Model:
    proto = model.bundle.proto
    known = set(map(function_key, proto.functions))
    known.update(key for key in map(callee_key, all_nodes(proto)) if key[:2] in TRAITS)
    opaque = {name for n in all_nodes(proto) if callee_key(n) not in known for name in n.output}
    return with_same_nodes(model, without_notes(proto, opaque))


def _check_names(names: Mapping[str, str], known: Collection[str]) -> None:
    old_names: dict[str, str] = {}
    for old, new in names.items():
        if not isinstance(old, str) or not isinstance(new, str):
            raise BuildTypeError(f"names are strings, so {old!r} cannot be renamed to {new!r}")
        require_utf8(new)
        if old not in known:
            raise BuildValueError(f"there is no value {old!r} to rename{did_you_mean(old, known)}")
        if not new:
            raise BuildValueError(f"cannot rename {old!r} to an empty name")
        if old_names.setdefault(new, old) != old:
            raise BuildValueError(f"cannot rename both {old_names[new]!r} and {old!r} to {new!r}")
