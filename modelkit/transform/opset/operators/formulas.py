"""Lowerings of activations, reductions, losses, and operators that make regular tensors."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.protos.elements import DTYPES
from modelkit.protos.types import has_kind
from modelkit.transform.opset.adapter import Rewrite, Unconvertible
from modelkit.transform.opset.lowering import lowers

OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


@lowers("Gelu")
def gelu(call: Rewrite) -> str:
    x = call.input(0)
    if call.get("approximate") == "tanh":
        cube = call.emit("Mul", call.emit("Mul", x, x), x)
        inner = call.emit("Add", x, call.emit("Mul", cube, call.like(0.044715, x)))
        odd = call.emit("Tanh", call.emit("Mul", inner, call.like(math.sqrt(2 / math.pi), x)))
    else:
        odd = call.emit("Erf", call.emit("Div", x, call.like(math.sqrt(2), x)))
    half = call.emit("Mul", x, call.like(0.5, x))
    return call.emit("Mul", half, call.emit("Add", odd, call.like(1, x)))


@lowers("HardSwish")
def hard_swish(call: Rewrite) -> str:
    x = call.input(0)
    if call.has_element(x, TensorProto.DOUBLE):  # An attribute would round 1/6 to float32.
        line = call.emit("Add", call.emit("Div", x, call.like(6, x)), call.like(0.5, x))
        return call.emit("Mul", x, call.emit("Clip", line, call.like(0, x), call.like(1, x)))
    return call.emit("Mul", x, call.emit("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@lowers("Celu")
def celu(call: Rewrite) -> str:
    x, alpha = call.input(0), call.get("alpha")
    if not alpha:
        return call.emit("Relu", x)
    positive = call.emit("Relu", x)
    negative = call.emit("Neg", call.emit("Relu", call.emit("Neg", x)))
    scaled = call.emit("Div", negative, call.like(alpha, x))
    if alpha > 0:  # Elu keeps the digits that `exp(x) - 1` loses near 0.
        return call.emit("Add", positive, call.emit("Elu", scaled, alpha=alpha))
    grown = call.emit("Sub", call.emit("Exp", scaled), call.like(1, x))
    return call.emit("Add", positive, call.emit("Mul", grown, call.like(alpha, x)))


@lowers("Clip")
def clip(call: Rewrite) -> str:
    """A bound that is left out is the type's last finite value."""
    y = call.input(0)
    if not has_kind(call.type(0), "iu"):
        largest = float(ml_dtypes.finfo(DTYPES[call.element(0)]).max)
        y = call.emit("Max", y, call.input(1) or call.like(-largest, 0))
        return call.emit("Min", y, call.input(2) or call.like(largest, 0))
    for bound, beyond in ((call.input(1), "Less"), (call.input(2), "Greater")):
        y = call.emit("Where", call.emit(beyond, y, bound), bound, y) if bound else y
    return y


@lowers("Gemm")
def gemm(call: Rewrite) -> str:
    a, b = call.input(0), call.input(1)
    if call.get("transA") and (rank := call.rank(0)) > 1:
        a = call.emit("Transpose", a, perm=[*range(rank - 2), rank - 1, rank - 2])
    terms = [call.emit("MatMul", a, call.emit("Transpose", b) if call.get("transB") else b)]
    if call.input(2) and call.get("beta"):
        terms.append(call.input(2))
    for position, factor in enumerate((call.get("alpha"), call.get("beta"))[: len(terms)]):
        if factor != 1 and not has_kind(call.type(0), "f"):
            raise Unconvertible("a product of integers cannot be scaled by a float")
        if factor != 1:
            terms[position] = call.emit("Mul", terms[position], call.like(factor, 0))
    return call.emit("Add", *terms) if len(terms) == 2 else terms[0]


@lowers("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
def reduce_by_a_sum(call: Rewrite) -> str:
    """ReduceSum takes its axes as an input from opset 13, and the others only from 18."""
    name, x = call.old.name, call.input(0)
    if name != "ReduceLogSum":
        x = call.emit("Abs", x) if name == "ReduceL1" else call.emit("Mul", x, x)
    options = {key: call.get(key) for key in ("keepdims", "noop_with_empty_axes")}
    axes = call.input(1) or call.constant(call.get("axes") or [])
    total = call.emit("ReduceSum", x, axes, **options)
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(name)
    return call.emit(last, total) if last else total


@lowers("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(call: Rewrite) -> list[str]:
    scores = call.emit("LogSoftmax", call.input(0), axis=1)
    return [_negative_log_likelihood(call, scores), scores]


@lowers("NegativeLogLikelihoodLoss")
def negative_log_likelihood(call: Rewrite) -> str:
    return _negative_log_likelihood(call, call.input(0))


def _negative_log_likelihood(call: Rewrite, scores: str) -> str:
    labels, ignored = call.cast(call.input(1), TensorProto.INT64), call.get("ignore_index")
    is_ignored = "" if ignored is None else call.emit("Equal", labels, ignored)

    def counted(values: str) -> str:
        return (
            call.emit("Where", is_ignored, call.like(0, values), values) if is_ignored else values
        )

    labels = counted(labels)
    picked = call.emit("GatherElements", scores, call.emit("Unsqueeze", labels, [1]), axis=1)
    losses = call.emit("Neg", call.emit("Squeeze", picked, [1]))
    if call.input(2):
        weights = call.emit("Gather", call.input(2), labels)
        losses = call.emit("Mul", losses, weights)
    else:
        weights = call.emit("Expand", call.like(1, 0), call.emit("Shape", labels))
    if call.get("reduction") == "none":
        return counted(losses)
    total = call.emit("ReduceSum", counted(losses), keepdims=0)
    if call.get("reduction") == "sum":
        return total
    return call.emit("Div", total, call.emit("ReduceSum", counted(weights), keepdims=0))


@lowers("Bernoulli")
def bernoulli(call: Rewrite) -> str:
    draws = call.emit("RandomUniformLike", call.input(0), seed=call.get("seed"))
    return call.cast(call.emit("Less", draws, call.input(0)), call.get("dtype") or call.element(0))


@lowers("Trilu")
def trilu(call: Rewrite) -> str:
    if not has_kind(call.type(0), "biuf"):
        raise Unconvertible("it can be written out only for numbers of a known type")
    rows, columns = (call.positions(call.size(0, axis)) for axis in (-2, -1))
    diagonals = call.emit("Sub", columns, call.emit("Unsqueeze", rows, [1]))
    is_cut = call.emit("Less" if call.get("upper") else "Greater", diagonals, call.input(1) or 0)
    if call.element(0) == TensorProto.BOOL:
        return call.emit("And", call.emit("Not", is_cut), call.input(0))
    return call.emit("Where", is_cut, call.like(0, 0), call.input(0))


@lowers("Range")
def number_range(call: Rewrite) -> str:
    """Each element is `start + i * delta`, since adding `delta` again and again would drift."""
    is_float = has_kind(call.type(0), "f")
    wide = TensorProto.DOUBLE if is_float else TensorProto.INT64
    start, limit, delta = (call.cast(call.input(position), wide) for position in range(3))
    span = call.emit("Sub", limit, start)
    if is_float:
        count = call.cast(call.emit("Ceil", call.emit("Div", span, delta)), TensorProto.INT64)
    else:
        almost_a_step = call.emit("Sub", delta, call.emit("Sign", delta))
        count = call.emit("Div", call.emit("Add", span, almost_a_step), delta)
    count = call.emit("Where", call.emit("Less", count, 0), 0, count)
    ones = call.emit("Expand", call.constant(True, np.bool_), call.emit("Unsqueeze", count, [0]))
    steps = call.emit("Squeeze", call.emit("NonZero", ones), [0])
    if is_float:
        start, delta, steps = call.input(0), call.input(2), call.cast(steps, call.element(0))
    return call.cast(call.emit("Add", start, call.emit("Mul", steps, delta)), call.element(0))


@lowers("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(call: Rewrite) -> str:
    if call.old.name == "HammingWindow":
        alpha, beta = (call.get(k) if call.old.since >= 29 else v for k, v in OLD_HAMMING.items())
        weights = [alpha, -beta]
    else:
        weights = [0.5, -0.5] if call.old.name == "HannWindow" else [0.42, -0.5, 0.08]
    element = call.get("output_datatype")
    is_narrow = element in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    work = TensorProto.FLOAT if is_narrow else TensorProto.DOUBLE
    size = call.emit("Reshape", call.cast(call.input(0), TensorProto.INT64), [1])
    period = call.cast(size if call.get("periodic") else call.emit("Sub", size, 1), work)
    turns = call.emit("Div", call.cast(call.positions(size), work), period)
    window = call.like(weights[0], turns)
    for order, weight in enumerate(weights[1:], 1):
        wave = call.emit("Cos", call.emit("Mul", turns, call.like(2 * math.pi * order, turns)))
        window = call.emit("Add", window, call.emit("Mul", wave, call.like(weight, turns)))
    return call.cast(window, element)


@lowers("AffineGrid")
def affine_grid(call: Rewrite) -> str:
    """The sum of the columns of `theta`, each times the coordinate along its axis."""
    theta, element = call.input(0), call.element(0)
    rows, [length] = (call.shape(0) or [None] * 3)[1], call.shape(1) or [None]
    rank = rows if isinstance(rows, int) else length - 2 if isinstance(length, int) else None
    if rank is None:
        raise Unconvertible("it is not known whether the grid has two axes or three")
    spread = call.emit("Unsqueeze", theta, list(range(1, rank + 1)))
    grid = call.emit("Gather", spread, rank, axis=rank + 2)
    for column in range(rank):  # The first is for the last axis.
        count = call.emit("Gather", call.input(1), [rank + 1 - column])
        # Twice the distance from the last point, and from there to the first.
        last = call.emit("Sub", count, 1)
        back = call.emit("Mul", call.emit("Sub", last, call.positions(count)), 2)
        if call.get("align_corners"):  # A single point is at the last corner.
            count = call.emit("Where", call.emit("Less", last, 1), 1, last)
        else:
            back = call.emit("Add", back, 1)
        line = call.cast(call.emit("Sub", count, back), element)
        line = call.emit("Div", line, call.cast(count, element))
        line = call.emit("Unsqueeze", line, list(range(1, column + 2)))
        weights = call.emit("Gather", spread, column, axis=rank + 2)
        grid = call.emit("Add", grid, call.emit("Mul", line, weights))
    return grid
