"""Follow the batch through each kind of node that has no body."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import operand, producer, result, shape_of
from modelkit.infer.call import Call, all_numbers, format_sizes
from modelkit.ops.geometry import Equation, labelled
from modelkit.ops.traits import Family, traits_of
from modelkit.passes.batch.layouts import (
    IN_FRONT,
    Layout,
    Sizes,
    after_reshape,
    elements_before,
    samples_of,
)
from modelkit.passes.batch.plan import Editor, Plan, Refusal
from modelkit.protos.elements import Array
from modelkit.protos.types import TensorType

# Along which axes each operator treats its slices apart, written as Einsum would.
# Axes with one label correspond. An operator mixes the slices along an axis that is labelled None,
# or whose label is in no output.

Labels = Sequence[Hashable]

_FIRST: Labels = ("batch",)


class Axes(NamedTuple):
    inputs: Sequence[Labels]
    """A list that is too short stands for None at the rest."""
    outputs: Sequence[Labels]
    broadcasts: bool = False


def axes_of(call: Call, ranks: Sequence[int]) -> Axes:
    """`ranks` are those of the outputs. The call's inputs have the shapes and values of a run."""
    name, count = call.operator.name, len(call.inputs)
    given = [len(call.shape(position) or ()) for position in range(count)]
    rank = given[0]

    def alike(labels: Labels, inputs: int = 1) -> Axes:
        return Axes([labels] * inputs, [labels] * len(ranks))

    def without(axes: Iterable[int]) -> Labels:
        gone = {axis % rank for axis in axes}
        return [None if axis in gone else axis for axis in range(rank)]

    def from_axis() -> Labels:
        return without(range(call.attribute("axis") % rank, rank))

    traits = traits_of(call.operator.domain, name)
    if traits.family is Family.SAME_AXES:
        return alike(range(rank))
    if traits.elementwise or name in ("QLinearAdd", "QLinearMul"):
        return Axes([*map(_from_end, given)], [_from_end(ranks[0])], broadcasts=True)
    if name == "QLinearConcat":  # Each tensor comes with its scale and zero point.
        labels = [None if a == call.attribute("axis") % ranks[0] else a for a in range(ranks[0])]
        return Axes([labels if i % 3 == 2 else () for i in range(count)], [labels])
    if traits.family is Family.WHOLE or not rank:
        return Axes([], [])
    if traits.family is Family.REDUCTION:
        axes = [call.attribute("axis")] if name.startswith("Arg") else call.argument("axes")
        kept = without(axes or (() if call.attribute("noop_with_empty_axes") else range(rank)))
        return Axes([kept], [kept if ranks[0] == rank else [a for a in kept if a is not None]])
    if traits.family is Family.ALONG_AXIS:
        is_flattened = name.endswith("max") and call.operator.since < 13
        return alike(from_axis() if is_flattened else without([call.attribute("axis", 0)]))
    match name:
        case "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization":
            return alike(from_axis())
        case "CumSum" | "CumProd" | "LogCumSumExp":
            return alike(without(call.values(1) or range(rank)))
        case "MeanVarianceNormalization":
            return alike(without(call.attribute("axes")))
        case "Trilu" | "Det":
            return alike(range(rank - 2))
        case "Concat" | "GatherElements" | "ScatterElements" | "Scatter":
            return alike(without([call.attribute("axis", 0)]), count)
        case "SequenceConstruct":
            return alike(range(rank), count)
        case "SequenceInsert":
            return alike(range(given[1]), 2)
        case "SplitToSequence":
            kept = without([call.attribute("axis")])
            return Axes([kept], [kept if ranks[0] == rank else [a for a in kept if a is not None]])
        case "ConcatFromSequence" if not call.attribute("new_axis"):
            return alike(without([call.attribute("axis")]))
        case "ConcatFromSequence" | "OneHot":
            axis = call.attribute("axis") % ranks[0]
            return Axes([range(rank)], [[*range(axis), None, *range(axis, rank)]])
        case "Transpose":
            return Axes([range(rank)], [call.attribute("perm") or range(rank)[::-1]])
        case "Gather":
            axis, picked = call.attribute("axis") % rank, _from_end(given[1])
            result = [*range(axis), *picked, *range(axis + 1, rank)]
            return Axes([without([axis]), picked], [result])
        case "GatherND" | "ScatterND":
            shared, depth = call.attribute("batch_dims", 0), (call.shape(1) or (0,))[-1]
            assert isinstance(depth, int)
            picked = [*range(shared), *_from_end(given[1] - 1 - shared)]
            data, part = without(range(shared, shared + depth)), range(shared + depth, rank)
            if name == "GatherND":
                return Axes([data, picked], [[*picked, *part]])
            return Axes([data, picked, [*picked, *part]], [data])
        case "MatMul" | "MatMulInteger" | "QLinearMatMul":
            other = 3 if name == "QLinearMatMul" else 1
            rows, columns = ["rows"] if rank > 1 else [], ["columns"] if given[other] > 1 else []
            left = [*_from_end(rank - 2), *rows, None]
            right = [*_from_end(given[other] - 2), None, *columns]
            result = [*_from_end(max(rank, given[other]) - 2), *rows, *columns]
            return Axes([left, *[()] * (other - 1), right], [result], broadcasts=True)
        case "Gemm":
            a = "km" if call.attribute("transA") else "mk"
            b = "nk" if call.attribute("transB") else "kn"
            return Axes([a, b, "mn"[2 - given[2] :] if count > 2 else ""], ["mn"], broadcasts=True)
        case "Einsum":
            return _einsum(call.attribute("equation"), given, ranks[0])
        case "LSTM" | "GRU" | "RNN":
            if call.attribute("layout"):
                return Axes(["b", "", "", "", "b", "b", "b"], ["b"] * 3)
            state = [None, "b"]
            return Axes([state, "", "", "", "b", state, state], [[None, *state], state, state])
        case "ReverseSequence":
            along = [None, "b"] if call.attribute("batch_axis") else ["b"]
            return Axes([along, "b"], [along])
        case "Attention" if not call.operator.domain:
            mask = _FIRST if given[3:4] == [4] else ()
            return Axes([*[_FIRST] * 3, mask, *[_FIRST] * 3], [_FIRST] * len(ranks))
        case "RotaryEmbedding" if not call.operator.domain:
            return Axes([_FIRST, (), (), _FIRST] if call.has(3) else [_FIRST] * 3, [_FIRST])
        case "BatchNormalization" if len(ranks) > 1:  # It is training, on the batch's statistics.
            return Axes([], [])
    if traits.family is not Family.BATCH_FIRST and name != "BatchNormalization":
        return Axes([], [])
    batched = traits.batched or _like_the_first(call)
    return Axes([_FIRST if i in batched else () for i in range(count)], [_FIRST] * len(ranks))


def _from_end(rank: int) -> Labels:
    return range(-rank, 0)


def _like_the_first(call: Call) -> list[int]:
    first = (call.shape(0) or ())[:1]
    return [i for i in range(len(call.inputs)) if (call.shape(i) or ())[:1] == first]


def _einsum(equation: str, ranks: Sequence[int], result_rank: int) -> Axes:
    def labels(term: str, rank: int) -> Labels:
        parts = labelled(term, range(rank)) or ()
        return [x for key, axes in parts for x in (_from_end(len(axes)) if key == "*" else key)]

    terms, result = Equation.parse(equation)
    return Axes([*map(labels, terms, ranks)], [labels(result, result_rank)], broadcasts=True)


_SIZES_AT = {"Resize": 3, "CenterCropPad": 1, "AffineGrid": 1, "MaxUnpool": 2}
_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_VARYING = "moves the batch among several sizes that vary"
_END = 2**63 - 1
_WITH_AXIS = ("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "LayerNormalization", "LpNormalization")


def follow_node(plan: Plan, node: Node) -> None:
    if not plan.layouts.keys().isdisjoint(node.inputs):
        if node.operator is None:
            raise Refusal(node, "is of an unknown operator, which may mix the samples")
        _RULES.get(node.op_type, _by_axes)(plan, node)
    elif node.traits.random:
        _draw(plan, node)


def _by_axes(plan: Plan, node: Node) -> None:
    given = {i: slot for i, slot in enumerate(node.inputs) if slot in plan.layouts and slot}
    if any(plan.layouts[slot] == IN_FRONT for slot in given.values()):
        return _in_front(plan, node, [*given.values()])
    for other in node.inputs:
        if other and isinstance(other.fact.type, TensorType):
            plan.shape(node, other)
    shapes = [plan.shape(node, slot) for slot in node.outputs]
    axes = axes_of(plan.example.call(node), [*map(len, shapes)])
    inputs = [list(labels) for labels in axes.inputs] + [[]] * len(node.inputs)
    found = set()
    for position, slot in given.items():
        layout = plan.layouts[slot]
        label = next(iter(inputs[position][layout.axis :]), None)
        found.add((label, layout.at(0)))
        if label is None or len(found) > 1 or inputs[position].count(label) > 1:
            plan.refuse_mixing(node, slot)
    for output, shape, labels in zip(node.outputs, shapes, axes.outputs, strict=False):
        if output:
            axis = list(labels).index(label) if label in labels else len(shape)
            if shape[axis : axis + 1] != (plan.batch * layout.each,):
                plan.refuse_mixing(node, slot)
            plan.layouts[output] = layout.at(axis)
    for position, other in enumerate(node.inputs):
        if other and position not in given and label in inputs[position]:
            along = layout.at(inputs[position].index(label))
            plan.spread(node, node, position, along, axes.broadcasts)
    return None


def _in_front(plan: Plan, node: Node, given: list[Slot]) -> None:
    """An axis more in front does no harm where the others are counted from the back."""
    rank, call = len(plan.shape(node, result(node))), plan.example.call(node)
    is_alone = given == node.inputs[:1]
    if node.traits.elementwise:
        fits = all(plan.layouts[s] == IN_FRONT and len(plan.shape(node, s)) == rank for s in given)
    elif node.op_type == "MatMul":
        fits = is_alone and len(plan.shape(node, node.inputs[1])) <= 2
    else:
        fits = is_alone and node.op_type in _WITH_AXIS
        if fits and (axis := call.attribute("axis")) >= 0:
            plan.edit(node, Editor.set_axis, axis + 1)
    if not fits:
        raise Refusal(node, f"reads '{given[0].name}', which has lost its batch axis")
    plan.layouts.update((slot, IN_FRONT) for slot in node.outputs if slot)


def _data_layout(plan: Plan, node: Node) -> Layout:
    """That of the first input, for a node whose other inputs are settings."""
    for slot in node.inputs[1:]:
        if slot and slot in plan.layouts:
            raise Refusal(node, f"takes sizes from '{slot.name}', which differ between samples")
    return plan.layouts[operand(node)]


def _reshape(plan: Plan, node: Node) -> None:
    layout, output, call = _data_layout(plan, node), result(node), plan.example.call(node)
    old, new = plan.shape(node, node.inputs[0]), plan.shape(node, output)
    options = after_reshape(layout, old, new, plan.batch)
    own = None if layout == IN_FRONT else _own_layout(call, layout, old, new, options)
    if own and own.each == 1 and own != IN_FRONT:
        options = [own]
    elif own and node.op_type == "Unsqueeze":  # The new axis may be the batch, given back.
        options += [own] if own not in options else []
    elif own:
        options = [own, *(option for option in options if option != own)]
    if not options:
        raise Refusal(
            node, f"cuts across the samples, from {format_sizes(old)} to {format_sizes(new)}"
        )
    chosen = plan.layouts[output] = plan.choose(output, options)
    target = call.values(1) if node.op_type == "Reshape" else None
    if chosen == own:
        if node.op_type == "Squeeze" and (not call.argument("axes") or own == IN_FRONT):
            plan.edit(node, Editor.squeeze, sorted(_squeezed(call, old) - {layout.axis}))
    elif elements_before(layout, old) != elements_before(chosen, new):
        _move(plan, node)
    elif chosen == IN_FRONT:
        plan.edit(node, Editor.reshape, [1, *_target_of(plan, node)], 0)
    elif not target or layout == IN_FRONT or _needs_new_target(plan, node, target):
        plan.edit(node, Editor.reshape, _target_of(plan, node), chosen.axis)
    elif target[chosen.axis] > 0:
        plan.edit(node, Editor.rescale, 1, len(target), chosen.axis)


def _own_layout(
    call: Call, layout: Layout, old: Sizes, new: Sizes, options: list[Layout]
) -> Layout | None:
    """Where a node that names axes, and no sizes, puts a larger batch by itself."""
    match call.operator.name:
        case "Squeeze" if layout.axis in (axes := _squeezed(call, old)):
            return IN_FRONT if axes.issuperset(range(layout.axis)) else None
        case "Squeeze":
            return layout.at(layout.axis - sum(a < layout.axis for a in _squeezed(call, old)))
        case "Unsqueeze":
            added = {axis % len(new) for axis in call.argument("axes") or ()}
            return layout.at([axis for axis in range(len(new)) if axis not in added][layout.axis])
        case "Flatten" if split := len(old[: call.attribute("axis")]):
            place = elements_before(layout, old), int(layout.axis >= split)
            return next((o for o in options if (elements_before(o, new), o.axis) == place), None)
    return None


def _squeezed(call: Call, shape: Sizes) -> set[int]:
    units = [axis for axis, size in enumerate(shape) if size == 1]
    return {axis % len(shape) for axis in call.argument("axes") or units}


def _open_sizes(plan: Plan, node: Node, slot: Slot) -> list[int]:
    """A value's shape, with -1 for each size that may vary."""
    shape = plan.shape(node, slot)
    known = shape_of(slot) or (None,) * len(shape)
    return [n if isinstance(size, int) else -1 for n, size in zip(shape, known, strict=True)]


def _target_of(plan: Plan, node: Node) -> list[int]:
    sizes = _open_sizes(plan, node, result(node))
    if sizes.count(-1) > 1:
        raise Refusal(node, _VARYING)
    return sizes


def _move(plan: Plan, node: Node) -> None:
    """A change of shape that takes a batch of 1 past other axes."""
    source, output = operand(node), result(node)
    old, new = plan.layouts[source], plan.layouts[output]
    shape, sizes = plan.shape(node, source), _open_sizes(plan, node, source)
    order = [axis for axis in range(len(shape)) if axis != old.axis]
    order.insert(new.axis, old.axis)
    is_plain = old.each == new.each == 1 and old != IN_FRONT
    if is_plain and tuple(shape[axis] for axis in order) == plan.shape(node, output):
        return plan.edit(node, Editor.transpose, order)
    before = elements_before(old, shape)
    varies_before = -1 in sizes[: max(old.axis, 0) + (old.outer > 1)]
    varies_after = -1 in sizes[old.axis + (old.inner == 1) :]
    if varies_before and varies_after:
        raise Refusal(node, _VARYING)
    around = -1 if varies_before else before, -1 if varies_after else math.prod(shape) // before
    return plan.edit(node, Editor.move, around, _target_of(plan, node), new.axis)


def _needs_new_target(plan: Plan, node: Node, target: Sequence[int]) -> bool:
    """Whether a Reshape's 0 would copy the wrong size, or a constant can replace its target."""
    old, new = plan.layouts[operand(node)].axis, plan.layouts[result(node)].axis
    is_copied = old != new and 0 in (target[new], *target[old : old + 1])
    return is_copied or (target[new] > 0 and all_numbers(shape_of(result(node))))


def _expand(plan: Plan, node: Node) -> None:
    layout, data = _data_layout(plan, node), operand(node)
    old, new = plan.shape(node, data), plan.shape(node, result(node))
    axis, target = layout.axis + len(new) - len(old), plan.example.call(node).values(1)
    if layout == IN_FRONT or new[axis] != old[layout.axis] or target is None:
        plan.refuse_mixing(node, data)
    plan.layouts[result(node)] = layout.at(axis)
    index = axis - len(new) + len(target)
    if index >= 0 and target[index] != 1:
        plan.edit(node, Editor.rescale, 1, len(target), index)


def _tile(plan: Plan, node: Node) -> None:
    layout, repeats = _data_layout(plan, node), plan.example.call(node).values(1)
    if layout == IN_FRONT or repeats is None:
        plan.refuse_mixing(node, operand(node))
    plan.layouts[result(node)] = layout._replace(outer=layout.outer * repeats[layout.axis])


def _resize(plan: Plan, node: Node) -> None:
    """Operators that take the sizes of their result, the batch among them."""
    _by_axes(plan, node)
    call, position = plan.example.call(node), _SIZES_AT[node.op_type]
    rank = len(plan.shape(node, result(node)))
    axes = [axis % rank for axis in call.attribute("axes") or range(rank)]
    if (axis := plan.layouts[result(node)].axis) in axes and call.values(position):
        plan.edit(node, Editor.rescale, position, len(axes), axes.index(axis))


def _slice(plan: Plan, node: Node) -> None:
    """A slice that takes the whole batch may end at its old size."""
    _by_axes(plan, node)
    call, axis = plan.example.call(node), plan.layouts[result(node)].axis
    rank, ends = len(plan.shape(node, result(node))), list(call.argument("ends") or ())
    axes = [other % rank for other in call.argument("axes") or range(len(ends))]
    if axis in axes and ends[index := axes.index(axis)] < 2**31 - 1:
        if not call.has(2) or all_numbers(operand(node, 2).fact.values):
            plan.edit(node, Editor.set_ends, [*ends[:index], _END, *ends[index + 1 :]])
        else:
            plan.edit(node, Editor.rescale, 2, len(ends), index)


def _measure(plan: Plan, node: Node) -> None:
    layout, call = plan.layouts[operand(node)], plan.example.call(node)
    where = np.arange(len(plan.shape(node, node.inputs[0]))) == layout.axis
    where = where[call.attribute("start") : call.attribute("end")]
    if node.op_type == "Size":
        where = np.array(True)
    elif layout == IN_FRONT and not all_numbers(result(node).fact.values):
        raise Refusal(node, f"reads '{operand(node).name}', which has lost its batch axis")
    if where.any() or layout == IN_FRONT:
        plan.edit(node, Editor.keep_sizes, where)


def _index(plan: Plan, node: Node) -> None:
    """Gather, GatherND and ScatterND may index the batch itself, as `x[arange(n), i]` does."""
    data, indices, call = operand(node), operand(node, 1), plan.example.call(node)
    layout, is_flat = plan.layouts.get(data), node.op_type == "Gather"
    old, shape = plan.shape(node, data), plan.shape(node, indices)
    picked = shape if is_flat else shape[:-1]
    indexed = [call.attribute("axis") % len(old)] if is_flat else range(shape[-1])
    along = plan.layouts.get(indices)
    if node.op_type == "ScatterND" and not layout:  # As when padding is written into a causal mask.
        along = along or plan.layouts.get(operand(node, 2))
        if along and along.each == 1 and along.axis in indexed and old[along.axis] == plan.batch:
            plan.spread(node, node, 0, layout := along)
    if not layout or layout.axis not in indexed or call.attribute("batch_dims") or not picked:
        return _by_axes(plan, node)
    if along is None:
        axis = 0 if is_flat else min(layout.axis, len(picked) - 1)
        along = Layout(axis, 1, picked[axis] // plan.batch)
    is_plain = layout.outer == along.outer == 1 and (is_flat or layout.inner == 1)
    is_plain = is_plain and 0 <= along.axis < len(picked) and node.block.draft.opset >= 11
    is_fixed = along.inner == 1 or isinstance((shape_of(indices) or shape)[along.axis], int)
    batched = next(slot for slot in node.inputs if slot and slot in plan.layouts)
    if not is_plain or not is_fixed or along.inner * plan.batch != shape[along.axis]:
        plan.refuse_mixing(node, batched)
    if plan.batch > 1 or layout.inner == 1:  # Otherwise any index picks a row of the one sample.
        low, high = (_bound(plan, node, indices, end) // layout.inner for end in (0, 1))
        owners = np.where(low == high, low % plan.batch, np.nan)
        owners = owners if is_flat else owners[..., layout.axis]
        if np.isnan(owners).any():
            raise Refusal(node, f"picks among the samples by fed indices, '{indices.name}'")
        if any(np.any(own != n) for n, own in enumerate(samples_of([owners], along, plan.batch))):
            plan.refuse_mixing(node, batched)
    if indices not in plan.layouts:
        plan.spread(node, node, 1, along)
    plan.edit(node, Editor.offset, layout.axis, shape, along.axis)
    if node.op_type != "ScatterND":
        plan.layouts[result(node)] = along.at(along.axis + (layout.axis if is_flat else 0))
        return None
    if (updates := operand(node, 2)) not in plan.layouts:
        plan.spread(node, node, 2, along)
    elif plan.layouts[updates] != along:
        plan.refuse_mixing(node, updates)
    plan.layouts[result(node)] = layout
    return None


def _bound(plan: Plan, node: Node, slot: Slot, end: int) -> Array:
    """The least (`end` 0) or the most (1) that each index can be, whatever is fed. NaN if open."""
    shape, data = plan.shape(node, slot), plan.example.data(slot)
    if data is not None and slot.name not in plan.example.fed:
        return data.astype(float)
    if maker := producer(slot, "ArgMax", "ArgMin"):
        length = _open_sizes(plan, node, operand(maker))[plan.example.call(maker).attribute("axis")]
        return np.full(shape, end * (length - 1) if length > 0 else np.nan)
    if maker := producer(slot, "Add", "Concat", "Cast", "Identity", *_RESHAPING):
        parts = (_bound(plan, node, other, end) for other in maker.inputs if other)
        if maker.op_type == "Concat":
            return np.concatenate([*parts], plan.example.call(maker).attribute("axis"))
        return np.reshape(np.add(*parts) if maker.op_type == "Add" else next(parts), shape)
    return np.full(shape, np.nan)


def _draw(plan: Plan, node: Node) -> None:
    shape = plan.example.shape(result(node)) or ()
    options = [Layout(axis) for axis, size in enumerate(shape) if size == plan.batch]
    if layout := plan.choose(result(node), [*options, None]):
        plan.layouts[result(node)] = layout
        plan.edit(node, Editor.draw_for_each, layout, shape)


def _ignore(plan: Plan, node: Node) -> None:
    """The result has no axis for the batch."""


def _cast_like(plan: Plan, node: Node) -> None:
    if layout := plan.layouts.get(operand(node)):
        plan.layouts[result(node)] = layout


_RULES = {
    **dict.fromkeys(_RESHAPING, _reshape),
    **dict.fromkeys(("Gather", "GatherND", "ScatterND"), _index),
    **dict.fromkeys(_SIZES_AT, _resize),
    **dict.fromkeys(("Shape", "Size"), _measure),
    **dict.fromkeys(("SequenceLength", "OptionalHasElement", "ZipMap"), _ignore),
    "CastLike": _cast_like,
    "Expand": _expand,
    "Slice": _slice,
    "Tile": _tile,
}
