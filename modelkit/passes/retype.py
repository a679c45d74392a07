"""Change what a model takes: its named dimensions, the types of its inputs, or its weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

from onnx import ModelProto, SparseTensorProto, TensorProto, TypeProto

from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError, did_you_mean
from modelkit.graph import edit
from modelkit.graph.declarations import (
    change_between,
    named_dims,
    names_within,
    retyped,
    with_sizes,
)
from modelkit.graph.draft import Draft
from modelkit.graph.functions import drop_impossible_branches, invalidate_within
from modelkit.graph.inference import infer_again
from modelkit.graph.nodes import Change, Node, describe
from modelkit.graph.queries import label, operand, result, shape_of
from modelkit.graph.revision import Revision
from modelkit.graph.to_model import Written
from modelkit.infer.facts import is_complete, map_sizes, merge, sizes_in, unsized
from modelkit.infer.flow import quoted
from modelkit.infer.rules.sources import tensor_fact
from modelkit.model import Model, as_written, open_graph
from modelkit.ops import dims
from modelkit.protos.arrays import as_array, is_array
from modelkit.protos.damage import with_escapes
from modelkit.protos.elements import Array
from modelkit.protos.metadata import KEY, Range, Ranges, metadata_of, noted, read_ranges
from modelkit.protos.tensors import sparse_tensor, tensor_type, to_array
from modelkit.protos.types import Size, TensorType, Type, as_size, as_type, from_proto, type_of
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import require_weight, store, weights_of
from modelkit.text import parse_type


def with_dims(model: Model, sizes: Mapping[str, int | str]) -> Model:
    """Give named dimensions a size or another name, and add what follows to the declarations."""
    proto = model.bundle.proto
    wanted = _checked(sizes, {dim.dim_param for dim in named_dims(proto)})
    draft, names = _substituted(model, wanted), read_ranges(proto)
    draft.assumed = _carried(names, ((name, dims.substitute(name, wanted)) for name in names))
    _refuse_new_faults(draft, model, "the model cannot have these dimensions")
    return _retyped_model(draft, model)


def with_inputs(model: Model, types: Mapping[str, Any]) -> Model:
    """Declare inputs anew, and infer the rest again."""
    old, proto = model.inputs, model.bundle.proto
    new = old | {name: _input_type(name, type, old) for name, type in types.items()}
    # Where the new types are a case of the old ones, even what cannot be inferred stays true.
    sizes = _as_case_of(proto, old, new)
    draft = _substituted(model, sizes or {})
    pairs = (p for n in old for p in zip_longest(sizes_in(old[n]), sizes_in(new[n])))
    draft.assumed = _carried(read_ranges(proto), pairs)
    revision = Revision(draft) if sizes is None else None
    for name, type in new.items():
        slot, given = draft.root.loaded[name], types.get(name)
        before = slot.fact
        edit.set_input_type(slot, given if isinstance(given, TypeProto) else type)
        if revision and type != old[name]:
            revision.changed(slot, before, change_between(old[name], type))
    if revision:
        revision.run()
    problem = "the model cannot take these inputs"
    _refuse_new_faults(draft, model, problem)
    if sizes is None and (baked := _baked_sizes(model, new)):
        hint = "mk.with_batch frees a batch; for another size, replace the node's constant first"
        raise BuildValueError("\n  ".join([f"{problem}:", *baked]), details=f"\n{hint}")
    for output in draft.root.outputs:
        if output.info and (both := merge(output.slot.fact.type, from_proto(output.info.type))):
            output.info = retyped(copy_of(output.info), both)
    return _retyped_model(draft, model)


def _retyped_model(draft: Draft, original: Model) -> Model:
    drop_impossible_branches(draft)
    for loop in (node for node in draft.root.all_nodes() if node.key == ("", "Loop", "")):
        inputs = (slot for body in loop.bodies for slot in body.inputs)
        types = ((s.fact.type, from_proto(s.label.type)) for s in inputs if s.label)
        if any(merge(inferred, declared) != inferred for inferred, declared in types):
            invalidate_within(loop, Change.SIZES)  # Its body may declare one iteration's sizes.
    return as_written(Written(draft), original)


def _refuse_faults(draft: Draft, problem: str) -> None:
    """Name the nodes that checked edits have broken. Outputs are declared anew."""
    faults, inherited = draft.edits.faults, draft.edits.inherited
    nodes = [node for node in faults if isinstance(node, Node) and node not in inherited]
    if nodes:
        raise BuildValueError("\n  ".join([f"{problem}:", *(faults[n].summary for n in nodes)]))


def _substituted(model: Model, sizes: Mapping[str, Size]) -> Draft:
    draft = open_graph(model, with_sizes(model.bundle.proto, sizes) if sizes else None)
    draft.edits.is_edited = draft.edits.is_pass = draft.edits.adds_sizes = True
    return draft


def _faults(draft: Draft) -> dict[str, str]:
    """What is wrong, by the name of an input or the first output of a node."""
    found = {node.first_name: str(fault) for node, fault in infer_again(draft).items()}
    for slot in draft.root.inputs:
        if slot.tensor is not None and not merge(slot.fact.type, type := tensor_type(slot.tensor)):
            declared = f"{quoted(slot.name)} is declared as {slot.fact.type}"
            found[slot.name] = f"{declared}, but its default is {type}"
    return found


def _refuse_new_faults(draft: Draft, original: Model, problem: str) -> None:
    if faults := _faults(draft):
        known = _faults(open_graph(original))
        if lines := [fault for place, fault in faults.items() if place not in known]:
            raise BuildValueError("\n  ".join([f"{problem}:", *lines]))


def _carried(assumed: Ranges, changes: Iterable[tuple[Size, Size]]) -> Ranges:
    """The assumed ranges under the sizes' new names. A size that becomes a number is checked."""
    carried: Ranges = {}
    for was, now in changes:
        if not isinstance(was, str) or was not in assumed:
            continue
        bounds = assumed[was]
        if isinstance(now, str) and (both := bounds.overlap(carried.get(now, Range()))):
            carried[now] = both
        elif not isinstance(now, int) or not bounds.holds(now):
            other = f"{now}, which is {carried[now]}" if isinstance(now, str) else now
            raise BuildValueError(
                f"the model assumes that {was} is {bounds}, so it cannot be "
                f"{'left without a name' if now is None else other}; "
                f"the metadata entry {KEY!r} holds the assumption"
            )
    return carried


def _input_type(name: str, given: Any, inputs: Mapping[str, Type]) -> Type:
    if name not in inputs:
        listed = ", ".join(map(repr, list(inputs)[:10])) or "none"
        hint = did_you_mean(str(name), inputs) or f"; the model has {listed}"
        raise BuildValueError(f"there is no input {name!r}{hint}")
    type = as_type(parse_type(given) if isinstance(given, str) else given)
    if not is_complete(type):
        raise BuildValueError(f"the input {name!r} needs an element type, which {type} lacks")
    return type


def _as_case_of(
    model: ModelProto, old: Mapping[str, Type], new: Mapping[str, Type]
) -> dict[str, Size] | None:
    """The sizes for their names that turn the old types into the new ones, if there are any."""
    pairs: list[tuple[Size, Size]] = []
    for name, type in old.items():
        if isinstance(type, TensorType) and merge(type, new[name]):
            if type.shape is not None and unsized(new[name]) != unsized(type):
                return None
            pairs += zip(sizes_in(type), sizes_in(new[name]), strict=False)
        elif type != new[name]:
            return None
    sizes = {was: now for was, now in pairs if isinstance(was, str) and dims.parse(was) == was}
    if any(was is not None and dims.substitute(was, sizes) != now for was, now in pairs):
        return None
    taken = {
        part for dim in named_dims(model) for part in names_within(dim.dim_param)
    } - sizes.keys()
    if None in sizes.values() or any(taken & dims.names_in(now) for _, now in pairs):
        return None
    return {name: size for name, size in sizes.items() if size != name}


def _baked_sizes(model: Model, types: Mapping[str, Type]) -> list[str]:
    """The nodes that hold a freed size to its old value, as a Reshape to a fixed batch does."""
    numbers: dict[str, int] = {}
    free = dict(types)
    for name, old in model.inputs.items():
        if (
            isinstance(new := types[name], TensorType)
            and new.shape
            and unsized(old) == unsized(new)
        ):
            shape = list(new.shape)
            for axis, (was, now) in enumerate(zip(sizes_in(old), shape, strict=True)):
                if isinstance(was, int) and (now is None or dims.names_in(now) == {now}):
                    shape[axis] = size = str(now or f"{name}[{axis}]")
                    numbers.setdefault(size, was)
            free[name] = new[shape]
    if not numbers:
        return []

    def probe(sizes: Mapping[str, Size]) -> Draft:
        draft = open_graph(model)
        for name, type in free.items():
            type = map_sizes(type, lambda size: dims.substitute(size, sizes))
            edit.set_input_type(draft.root.loaded[name], type)
        return draft

    # A name conflicts with no number, so it shows in what fails for two other numbers.
    known = _faults(open_graph(model))
    larger, smaller = (
        [fault for place, fault in _faults(probe(sizes)).items() if place not in known]
        for sizes in (
            {k: 2 * n or 1 for k, n in numbers.items()},
            {k: n // 2 or 3 for k, n in numbers.items()},
        )
    )
    found = larger if smaller else []
    reshapes = (node for node in probe({}).root.all_nodes() if node.key == ("", "Reshape", ""))
    found = found or [fault for node in reshapes if (fault := _fixed_axis(node, numbers))]
    return [f"{fault}; it fits only the old size" for fault in found]


def _fixed_axis(node: Node, numbers: Mapping[str, int]) -> str:
    """Whether a Reshape that kept an axis still gives it its old size, and a -1 takes the rest."""
    old, new = shape_of(operand(node)) or (), shape_of(result(node)) or ()
    before, after = ([dims.substitute(size, numbers) for size in side] for side in (old, new))
    for axis, size in enumerate(old):
        if isinstance(size, str) and size in numbers and size not in new:
            for place, fixed in enumerate(new):
                is_aligned = dims.product(before[:axis]) == dims.product(after[:place])
                if fixed == numbers[size] and is_aligned:
                    where = f"axis {axis} of {describe(operand(node))}"
                    return f"{label(node)}: it gives {where} the size {fixed}"
    return ""


def _checked(sizes: Mapping[str, int | str], names: set[str]) -> dict[str, Size]:
    known = names.union(*map(names_within, names))
    for name, size in sizes.items():
        if not isinstance(name, str) or size is None:
            raise BuildTypeError(
                f"a dimension's name maps to an int or a name, not {name!r} to {size!r}"
            )
        if name not in known:
            listed = ", ".join(map(repr, sorted(names, key=str)[:10])) or "no named dimensions"
            hint = did_you_mean(name, map(str, known)) or f"; the model has {listed}"
            raise BuildValueError(f"there is no dimension {name!r}{hint}")
    return {name: as_size(size) for name, size in sizes.items()}


# Replace the initializers of the main graph.


def with_weights(model: Model, arrays: Mapping[str, Any]) -> Model:
    """A model in which these initializers have other values, of the same types."""
    if not isinstance(arrays, Mapping):
        raise BuildTypeError(f"weights are a dict of arrays by name, not {type(arrays).__name__}")
    draft, tensors = open_graph(model), weights_of(model.bundle.proto.graph)
    revision = Revision(draft)
    for name, value in arrays.items():
        require_weight(name, tensors)
        slot, old = draft.root.loaded[name], tensors[name]
        array, before = _fitted(name, value, old), slot.fact
        if isinstance(old, TensorProto):
            edit.set_tensor(slot, tensor := store(array, "", draft.constants.weights))
            slot.fact = tensor_fact(tensor) if draft.is_constant(slot) else before
        elif slot.node:
            edit.set_attributes(slot.node, sparse_value=_refilled(old, array))
        else:
            edit.set_tensor(slot, _refilled(old, array))
        if slot.fact != before or before.values is None:
            revision.changed(slot, before, Change.DATA)
    revision.run()
    _refuse_faults(draft, "the model cannot take these weights")
    return _retyped_model(draft, model)


def _fitted(name: str, value: Any, tensor: TensorProto | SparseTensorProto) -> Array:
    """Python's numbers take the tensor's element type. An array must have it already."""
    wanted = tensor_type(tensor)
    try:
        value = to_array(value) if isinstance(value, TensorProto) else value
        array = as_array(value, None if is_array(value) else wanted.dtype)
    except ModelkitError as error:
        raise type(error)(f"weight {name!r}: {error}") from None
    if type_of(array) == wanted:
        return array
    message = f"weight {name!r} is {wanted}, not {type_of(array)}"
    if array.shape == wanted.shape:
        raise BuildTypeError(f"{message}; convert it with astype")
    raise BuildValueError(f"{message}; to change a shape, use Graph.from_model and replace")


def _refilled(old: SparseTensorProto, array: Array) -> SparseTensorProto:
    """A sparse tensor with other values, and with its name and notes."""
    new = sparse_tensor(array)
    for part, earlier in ((new.values, old.values), (new.indices, old.indices)):
        noted(part, with_escapes(earlier.doc_string), metadata_of(earlier) or None)
        if earlier.name:
            part.name = earlier.name
    return new
