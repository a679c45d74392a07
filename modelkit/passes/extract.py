"""Cut out the part of a model that computes some values from others."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import ValueInfoProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean
from modelkit.graph import edit
from modelkit.graph.declarations import change_between, retyped, shape_in
from modelkit.graph.draft import Draft
from modelkit.graph.functions import drop_functions, drop_impossible_branches
from modelkit.graph.inference import infer_until
from modelkit.graph.nodes import Change, Slot, in_order
from modelkit.graph.queries import annotation_parameters
from modelkit.graph.revision import Revision
from modelkit.graph.to_model import Written, keep_imports
from modelkit.graph.write import named, needed
from modelkit.infer.call import small_count
from modelkit.infer.facts import Fact, merge, unsized
from modelkit.infer.rules.sources import stored_fact_of
from modelkit.model import Model, as_written, open_graph
from modelkit.protos.functions import with_callees
from modelkit.protos.types import UNKNOWN, from_proto, has_kind


def extract(model: Model, inputs: Iterable[str] | None, outputs: Iterable[str] | None) -> Model:
    """The model from `inputs` to `outputs`, with only the nodes, weights and functions it needs.

    None stands for the model's own outputs, or for those of its inputs that are needed.
    """
    draft = open_graph(model)
    root, own = draft.root, {output.slot: output.info for output in draft.root.outputs}
    sources = [] if inputs is None else _slots(draft, inputs, "input")
    targets = list(own) if outputs is None else _slots(draft, outputs, "output")
    if not targets:
        raise BuildValueError("extract needs at least one output")
    draft.uninferred = filter(needed([*sources, *targets])[0].__contains__, draft.uninferred)
    infer_until(draft)
    draft.training = ()
    for output in list(root.outputs):
        edit.drop_output(output)
    for slot in targets:
        draft.add_output(root, slot, own.get(slot) or _described(slot))
    revision, was_rewired = Revision(draft), draft.edits.is_rewired
    signature = [slot if slot in root.inputs else _cut(slot, revision) for slot in sources]
    draft.edits.is_edited, draft.edits.is_rewired = True, was_rewired
    _set_inputs(draft, signature, revision, is_complete=inputs is not None)
    revision.run()
    for slot in (*sources, *targets):  # They are declared as inputs and outputs now.
        root.loaded.pop(slot.name, None)
    _drop_the_rest(draft)
    if draft.edits.is_retyped:
        drop_impossible_branches(draft)
    written = Written(draft)
    used = {"", *(key[0] for key in with_callees(draft.functions, written.calls))}
    keep_imports(written.proto, lambda domain: domain in used)
    return as_written(written, model)


def _slots(draft: Draft, names: Iterable[str], role: str) -> list[Slot]:
    known, found = draft.root.loaded, dict[Slot, None]()
    for name in names:
        if not isinstance(name, str):
            raise BuildTypeError(f"an {role} is given by its name, not as {name!r}")
        if name not in known:
            if any(name in block.loaded for block in draft.blocks()):
                raise BuildValueError(f"{name!r} is inside a subgraph, so it cannot be an {role}")
            raise BuildValueError(f"there is no value {name!r}{did_you_mean(name, known)}")
        if known[name] in found:
            raise BuildValueError(f"the {role} {name!r} is listed twice")
        found[known[name]] = None
    return list(found)


def _described(slot: Slot) -> ValueInfoProto:
    """The declaration of a new input or output: its notes, and none of its label's sizes."""
    info, type = named(slot, slot.label), slot.fact.type
    return retyped(info, merge(type, unsized(from_proto(info.type))) or type)


def _cut(slot: Slot, revision: Revision) -> Slot:
    """An input that takes a value's place."""
    info = _described(slot)
    if (type := from_proto(info.type)) is UNKNOWN:
        raise BuildValueError(f"{slot.name!r} cannot be an input: its type is not known")
    new = Slot(slot.block, Fact(type))
    new.info = info
    edit.move_uses(slot, new)
    slot.block.draft.names.hand_over(slot, new)
    is_count = has_kind(type, "biu") and small_count(shape_in(type)) is not None
    change = change_between(type, type)
    if change > Change.DATA or is_count or new.fact != slot.fact:  # It may have decided sizes.
        revision.changed(new, slot.fact, change)
    return new


def _set_inputs(draft: Draft, given: list[Slot], revision: Revision, *, is_complete: bool) -> None:
    """An input with a default that is not given becomes a constant."""
    root = draft.root
    used = set(needed(output.slot for output in root.outputs)[1])
    others = [slot for slot in in_order(root.inputs) if slot in used and slot not in given]
    if is_complete and (missing := [slot.name for slot in others if slot.tensor is None]):
        raise BuildValueError(
            f"the outputs also depend on {', '.join(map(repr, missing))}; "
            f"add {'it' if len(missing) == 1 else 'them'} to the inputs"
        )
    root.inputs.clear()
    draft.size_sources.clear()
    for slot in given + others if not is_complete or draft.lists_weights else given:
        draft.add_input(slot)
    for slot in others:
        if slot.tensor is not None and slot not in root.inputs:
            before, slot.fact, slot.info = slot.fact, stored_fact_of(slot.tensor), None
            revision.changed(slot, before, Change.DATA)


def _drop_the_rest(draft: Draft) -> None:
    """Keep only what the outputs need, and the initializers that its annotations name."""
    root = draft.root
    root.kept.clear()
    if (root.rest and root.rest.quantization_annotation) or draft.functions:
        nodes, starts = needed(root.ends())
        for node in root.nodes:
            if node not in nodes:
                edit.retire(node)
        present = {slot.name for slot in starts} | {s.name for n in nodes for s in n.outputs if s}
        root.kept.update((slot, slot) for slot in annotation_parameters(root, present))
        drop_functions(draft, list(draft.functions))
