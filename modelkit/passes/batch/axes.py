"""Along which axes each operator treats its slices apart, written as Einsum would.

Axes with one label correspond. An operator mixes the slices along an axis that is labelled None,
or whose label is in no output.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from modelkit.infer.call import Call
from modelkit.ops.geometry import Equation, labelled
from modelkit.ops.traits import Family, traits_of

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
