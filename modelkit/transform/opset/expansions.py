"""Our own bodies, for operators whose schemas have none, or one that is not right.

The schemas take a variance as `mean(x*x) - mean(x)**2`, which fails when the mean is large, and
flatten a scale that should be broadcast. Bernoulli's body gives 1 with the probability `1 - p`.
"""

from __future__ import annotations

from onnx import TensorProto

from modelkit.protos.elements import DTYPES
from modelkit.protos.types import has_kind
from modelkit.transform.opset.rewrite import Refusal, Rewrite, down, up


@down(17, "LayerNormalization")
def layer_normalization(call: Rewrite) -> list[str]:
    stash = call.get("stash_type")
    x, axes = call.cast(call.input(0), _working_type(call)), _axes_from(call)
    mean = call.emit("ReduceMean", x, axes=axes)
    centred = call.emit("Sub", x, mean)
    deviation = _root_mean_square(call, centred, axes)
    y = call.cast(call.emit("Div", centred, deviation), call.element(0))
    y = call.emit("Mul", y, call.input(1))
    y = call.emit("Add", y, call.input(2)) if call.input(2) else y
    return [y, call.cast(mean, stash), call.cast(call.emit("Reciprocal", deviation), stash)]


@down(23, "RMSNormalization")
def rms_normalization(call: Rewrite) -> str:
    x = call.cast(call.input(0), _working_type(call))
    y = call.emit("Div", x, _root_mean_square(call, x, _axes_from(call)))
    y = call.cast(call.cast(y, call.element(0)), call.element(1))
    return call.emit("Mul", y, call.input(1))


@down(21, "GroupNormalization")
def group_normalization(call: Rewrite) -> str:
    """Version 18 is deprecated, and onnx's checker refuses it."""
    return _normalize_groups(call, per_group=False)


@down(18, "GroupNormalization")
def group_normalization_18(call: Rewrite) -> str:
    return _normalize_groups(call, per_group=True)


@up(21, "GroupNormalization")
def scale_each_channel(call: Rewrite) -> None:
    """The scale and the bias were given for each group."""
    repeats = call.emit("Div", call.size(0, 1), call.get("num_groups"))
    for position in (1, 2):
        rows = call.emit("Expand", call.emit("Unsqueeze", call.input(position), [1]), repeats)
        call.set_input(position, call.emit("Reshape", rows, [-1]))
    if call.element(0) == TensorProto.DOUBLE:
        call.set("stash_type", TensorProto.DOUBLE)


def _normalize_groups(call: Rewrite, *, per_group: bool) -> str:
    x = call.cast(call.input(0), _working_type(call))
    groups = call.emit("Reshape", x, [0, call.get("num_groups"), -1])
    centred = call.emit("Sub", groups, call.emit("ReduceMean", groups, axes=[2]))
    y = call.emit("Div", centred, _root_mean_square(call, centred, [2]))
    y = call.cast(y, call.element(0))
    if not per_group:
        y = call.emit("Reshape", y, call.emit("Concat", [0], call.size(0, 1), [-1], axis=0))
    scale, bias = (call.emit("Unsqueeze", call.input(position), [1]) for position in (1, 2))
    return call.reshape_like(call.emit("Add", call.emit("Mul", y, scale), bias), call.input(0))


def _working_type(call: Rewrite) -> int:
    """At least as precise as `stash_type` asks, and as the input is."""
    is_double = TensorProto.DOUBLE in (call.element(0), call.get("stash_type"))
    return TensorProto.DOUBLE if is_double else TensorProto.FLOAT


def _axes_from(call: Rewrite) -> list[int]:
    axis = call.get("axis")
    return list(range(axis, 0 if axis < 0 else call.rank(0)))


def _root_mean_square(call: Rewrite, x: str, axes: list[int]) -> str:
    epsilon = call.constant(call.get("epsilon"), DTYPES[_working_type(call)])
    mean = call.emit("ReduceMean", call.emit("Mul", x, x), axes=axes)
    return call.emit("Sqrt", call.emit("Add", mean, epsilon))


@down(15, "Bernoulli")
def bernoulli(call: Rewrite) -> str:
    seed = {} if call.get("seed") is None else {"seed": call.get("seed")}
    is_one = call.emit("Less", call.emit("RandomUniformLike", call.input(0), **seed), call.input(0))
    return call.cast(is_one, call.get("dtype") or call.element(0))


@down(14, "Trilu")
def trilu(call: Rewrite) -> str:
    if not has_kind(call.type(0), "biuf"):
        raise Refusal("before opset 14 it can be written only for numbers of a known type")
    rows, columns = (
        call.emit("Range", 0, call.emit("Squeeze", call.size(0, axis), [0]), 1) for axis in (-2, -1)
    )
    diagonals = call.emit("Sub", columns, call.emit("Unsqueeze", rows, [1]))
    is_cut = call.emit("Less" if call.get("upper") else "Greater", diagonals, call.input(1) or 0)
    if call.element(0) == TensorProto.BOOL:
        return call.emit("And", call.emit("Not", is_cut), call.input(0))
    return call.emit("Where", is_cut, call.like(0, 0), call.input(0))
