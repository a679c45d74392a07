"""Lowerings of activations, reductions, losses, normalizations and regular patterns."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.builder.value import Value
from modelkit.passes.opset.adapter import Rewrite, Unconvertible, down, lowers, up
from modelkit.passes.opset.operators.arguments import require_test_mode
from modelkit.protos.elements import DTYPES
from modelkit.protos.types import has_kind

OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


@lowers("Gelu")
def gelu(call: Rewrite) -> Value:
    x = call.input(0)
    if call.get("approximate") == "tanh":
        cube = x.Mul(x).Mul(x)
        inner = x.Add(cube.Mul(0.044715))
        odd = inner.Mul(math.sqrt(2 / math.pi)).Tanh()
    else:
        odd = x.Div(math.sqrt(2)).Erf()
    half = x.Mul(0.5)
    return half.Mul(odd.Add(1))


@lowers("HardSwish")
def hard_swish(call: Rewrite) -> Value:
    x = call.input(0)
    if call.has_element(x, TensorProto.DOUBLE):  # An attribute would round 1/6 to float32.
        line = x.Div(6).Add(0.5)
        return x.Mul(line.Clip(call.like(0, x), call.like(1, x)))
    return x.Mul(x.HardSigmoid(alpha=1 / 6, beta=0.5))


@lowers("Celu")
def celu(call: Rewrite) -> Value:
    x, alpha = call.input(0), call.get("alpha")
    if not alpha:
        return x.Relu()
    positive = x.Relu()
    negative = x.Neg().Relu().Neg()
    scaled = negative.Div(alpha)
    if alpha > 0:  # Elu keeps the digits that `exp(x) - 1` loses near 0.
        return positive.Add(scaled.Elu(alpha=alpha))
    grown = scaled.Exp().Sub(1)
    return positive.Add(grown.Mul(alpha))


@lowers("Clip")
def clip(call: Rewrite) -> Value:
    """A bound that is left out is the type's last finite value."""
    y = call.input(0)
    if not has_kind(call.type(0), "iu"):
        largest = float(ml_dtypes.finfo(DTYPES[call.element(0)]).max)
        y = y.Max(call.input(1) if call.has(1) else -largest)
        return y.Min(call.input(2) if call.has(2) else largest)
    for bound, is_beyond in ((call.input(1), call.op.Less), (call.input(2), call.op.Greater)):
        y = y if bound is None else is_beyond(y, bound).Where(bound, y)
    return y


@lowers("Gemm")
def gemm(call: Rewrite) -> Value:
    a, b = call.input(0), call.input(1)
    if call.get("transA") and (rank := call.rank(0)) > 1:
        a = a.Transpose(perm=[*range(rank - 2), rank - 1, rank - 2])
    terms = [a.MatMul(b.Transpose() if call.get("transB") else b)]
    if call.has(2) and call.get("beta"):
        terms.append(call.input(2))
    for position, factor in enumerate((call.get("alpha"), call.get("beta"))[: len(terms)]):
        if factor != 1 and not has_kind(call.type(0), "f"):
            raise Unconvertible("a product of integers cannot be scaled by a float")
        if factor != 1:
            terms[position] = terms[position].Mul(factor)
    return call.op.Add(*terms) if len(terms) == 2 else terms[0]


@lowers("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
def reduce_by_a_sum(call: Rewrite) -> Value:
    """ReduceSum takes its axes as an input from opset 13, and the others only from 18."""
    name, x = call.old.name, call.input(0)
    if name != "ReduceLogSum":
        x = x.Abs() if name == "ReduceL1" else x.Mul(x)
    options = {key: call.get(key) for key in ("keepdims", "noop_with_empty_axes")}
    axes = call.input(1) if call.has(1) else call.constant(call.get("axes") or [])
    total = x.ReduceSum(axes, **options)
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(name)
    return getattr(call.op, last)(total) if last else total


@lowers("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(call: Rewrite) -> list[Value]:
    scores = call.input(0).LogSoftmax(axis=1)
    return [_negative_log_likelihood(call, scores), scores]


@lowers("NegativeLogLikelihoodLoss")
def negative_log_likelihood(call: Rewrite) -> Value:
    return _negative_log_likelihood(call, call.input(0))


def _negative_log_likelihood(call: Rewrite, scores: Value) -> Value:
    labels, ignored = call.cast(call.input(1), TensorProto.INT64), call.get("ignore_index")
    is_ignored = None if ignored is None else labels.Equal(ignored)

    def counted(values: Value) -> Value:
        return values if is_ignored is None else is_ignored.Where(0, values)

    labels = counted(labels)
    picked = scores.GatherElements(labels.Unsqueeze([1]), axis=1)
    losses = picked.Squeeze([1]).Neg()
    if call.has(2):
        weights = call.input(2).Gather(labels)
        losses = losses.Mul(weights)
    else:
        weights = call.like(1, 0).Expand(labels.Shape())
    if call.get("reduction") == "none":
        return counted(losses)
    total = counted(losses).ReduceSum(keepdims=0)
    if call.get("reduction") == "sum":
        return total
    return total.Div(counted(weights).ReduceSum(keepdims=0))


@lowers("Bernoulli")
def bernoulli(call: Rewrite) -> Value:
    draws = call.input(0).RandomUniformLike(seed=call.get("seed"))
    return call.cast(draws.Less(call.input(0)), call.get("dtype") or call.element(0))


@lowers("Trilu")
def trilu(call: Rewrite) -> Value:
    if not has_kind(call.type(0), "biuf"):
        raise Unconvertible("it can be written out only for numbers of a known type")
    rows, columns = (call.positions(call.size(0, axis)) for axis in (-2, -1))
    diagonals = columns.Sub(rows.Unsqueeze([1]))
    k = call.input(1) if call.has(1) else 0
    is_cut = diagonals.Less(k) if call.get("upper") else diagonals.Greater(k)
    if call.element(0) == TensorProto.BOOL:
        return is_cut.Not().And(call.input(0))
    return call.op.Where(is_cut, call.like(0, 0), call.input(0))


@lowers("Range")
def number_range(call: Rewrite) -> Value:
    """Each element is `start + i * delta`, since adding `delta` again and again would drift."""
    is_float = has_kind(call.type(0), "f")
    wide = TensorProto.DOUBLE if is_float else TensorProto.INT64
    start, limit, delta = (call.cast(call.input(position), wide) for position in range(3))
    span = limit.Sub(start)
    if is_float:
        count = call.cast(span.Div(delta).Ceil(), TensorProto.INT64)
    else:
        almost_a_step = delta.Sub(delta.Sign())
        count = span.Add(almost_a_step).Div(delta)
    count = call.op.Where(count.Less(0), 0, count)
    ones = call.constant(True, np.bool_).Expand(count.Unsqueeze([0]))
    steps = ones.NonZero().Squeeze([0])
    if is_float:
        start, delta, steps = call.input(0), call.input(2), call.cast(steps, call.element(0))
    return call.cast(start.Add(steps.Mul(delta)), call.element(0))


@lowers("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(call: Rewrite) -> Value:
    if call.old.name == "HammingWindow":
        alpha, beta = (call.get(k) if call.old.since >= 29 else v for k, v in OLD_HAMMING.items())
        weights = [alpha, -beta]
    else:
        weights = [0.5, -0.5] if call.old.name == "HannWindow" else [0.42, -0.5, 0.08]
    element = call.get("output_datatype")
    is_narrow = element in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    work = TensorProto.FLOAT if is_narrow else TensorProto.DOUBLE
    size = call.cast(call.input(0), TensorProto.INT64).Reshape([1])
    period = call.cast(size if call.get("periodic") else size.Sub(1), work)
    turns = call.cast(call.positions(size), work).Div(period)
    window = call.like(weights[0], turns)
    for order, weight in enumerate(weights[1:], 1):
        wave = turns.Mul(2 * math.pi * order).Cos()
        window = window.Add(wave.Mul(weight))
    return call.cast(window, element)


@lowers("AffineGrid")
def affine_grid(call: Rewrite) -> Value:
    """The sum of the columns of `theta`, each times the coordinate along its axis."""
    theta, element = call.input(0), call.element(0)
    rows, [length] = (call.shape(0) or [None] * 3)[1], call.shape(1) or [None]
    rank = rows if isinstance(rows, int) else length - 2 if isinstance(length, int) else None
    if rank is None:
        raise Unconvertible("it is not known whether the grid has two axes or three")
    spread = theta.Unsqueeze(list(range(1, rank + 1)))
    grid = spread.Gather(rank, axis=rank + 2)
    for column in range(rank):  # The first is for the last axis.
        count = call.input(1).Gather([rank + 1 - column])
        # Twice the distance from the last point, and from there to the first.
        last = count.Sub(1)
        back = last.Sub(call.positions(count)).Mul(2)
        if call.get("align_corners"):  # A single point is at the last corner.
            count = call.op.Where(last.Less(1), 1, last)
        else:
            back = back.Add(1)
        line = call.cast(count.Sub(back), element)
        line = line.Div(call.cast(count, element))
        line = line.Unsqueeze(list(range(1, column + 2)))
        weights = spread.Gather(column, axis=rank + 2)
        grid = grid.Add(line.Mul(weights))
    return grid


# Adapters and lowerings for normalization.
# A variance is taken from the centred values. `mean(x*x) - mean(x)**2` fails when the mean is
# large.


@lowers("LayerNormalization")
def layer_normalization(call: Rewrite) -> list[Value]:
    stash = call.get("stash_type")
    x, axes = call.cast(call.input(0), _working_type(call)), _axes_from(call)
    mean = x.ReduceMean(axes=axes)
    centred = x.Sub(mean)
    deviation = _root_mean_square(call, centred, axes)
    y = call.cast(centred.Div(deviation), call.element(0))
    y = y.Mul(call.input(1))
    y = y.Add(call.input(2)) if call.has(2) else y
    return [y, call.cast(mean, stash), call.cast(deviation.Reciprocal(), stash)]


@lowers("RMSNormalization")
def rms_normalization(call: Rewrite) -> Value:
    x = call.cast(call.input(0), _working_type(call))
    y = x.Div(_root_mean_square(call, x, _axes_from(call)))
    y = call.cast(call.cast(y, call.element(0)), call.element(1))
    return y.Mul(call.input(1))


@up(21, "GroupNormalization")
def scale_each_channel(call: Rewrite) -> None:
    """The scale and the bias were given for each group."""
    repeats = call.size(0, 1).Div(call.get("num_groups"))
    for position in (1, 2):
        rows = call.input(position).Unsqueeze([1]).Expand(repeats)
        call.set_input(position, rows.Reshape([-1]))
    if call.element(0) == TensorProto.DOUBLE:
        call.set("stash_type", TensorProto.DOUBLE)


@lowers("GroupNormalization")
def group_normalization(call: Rewrite) -> Value:
    """Also the way from version 21 to 18, which is deprecated."""
    x, count = call.cast(call.input(0), _working_type(call)), call.get("num_groups")
    channels, places = call.size(0, 1), call.size(x.Flatten(axis=2), 1)
    # Every size is spelt out, since Reshape could not work out a -1 for an empty batch.
    size = channels.Div(count).Mul(places)
    groups = call.reshape(x, call.op.Concat(call.size(0, 0), [count], size, axis=0))
    centred = groups.Sub(groups.ReduceMean(axes=[2]))
    y = call.cast(centred.Div(_root_mean_square(call, centred, [2])), call.element(0))
    if call.old.since >= 21:  # Before, the scale and the bias were given for each group.
        y = y.Reshape(call.op.Concat([0], channels, places, axis=0))
    scale, bias = (call.input(position).Unsqueeze([1]) for position in (1, 2))
    y = y.Mul(scale).Add(bias)
    return call.reshape(y, call.input(0).Shape())


def _working_type(call: Rewrite) -> int:
    """At least as precise as `stash_type` asks, and as the input is."""
    is_double = TensorProto.DOUBLE in (call.element(0), call.get("stash_type"))
    return TensorProto.DOUBLE if is_double else TensorProto.FLOAT


def _axes_from(call: Rewrite) -> list[int]:
    axis = call.get("axis")
    return list(range(axis, 0 if axis < 0 else call.rank(0)))


def _root_mean_square(call: Rewrite, x: Value, axes: list[int]) -> Value:
    epsilon = call.constant(call.get("epsilon"), DTYPES[_working_type(call)])
    mean = x.Mul(x).ReduceMean(axes=axes)
    return mean.Add(epsilon).Sqrt()


@lowers("MeanVarianceNormalization")
def mean_variance_normalization(call: Rewrite) -> Value:
    x, axes, epsilon = call.input(0), call.get("axes") or None, call.get("epsilon")
    centred = x.Sub(x.ReduceMean(axes=axes))
    variance = centred.Mul(centred).ReduceMean(axes=axes)
    epsilon = call.like(1e-9 if epsilon is None else epsilon, 0)
    return centred.Div(variance.Sqrt().Add(epsilon))


@down(29, "MeanVarianceNormalization")
def avoid_the_old_variance(call: Rewrite) -> None:
    raise Unconvertible("before opset 29 its variance loses precision")  # So it is lowered.


@up(7, "BatchNormalization")
def keep_parameters_for_channels(call: Rewrite) -> None:
    """From opset 7, `spatial=0` asks for parameters with all the axes of `X` but the first."""
    require_test_mode(call)
    if not call.get("spatial") and call.rank(3) == 1:
        call.drop("spatial")


@up(9, "BatchNormalization")
def flatten_into_channels(call: Rewrite) -> Value | None:
    """With `spatial=0` each place had parameters of its own, as each channel has now."""
    if call.get("spatial") or any(call.node.outputs[1:]):
        return None
    call.drop("spatial")
    parameters = [call.input(position).Reshape([-1]) for position in range(1, 5)]
    y = call.itself(call.input(0).Flatten(), *parameters)[0]
    return call.reshape(y, call.input(0).Shape())


@down(9, "BatchNormalization")
def require_channels(call: Rewrite) -> None:
    if len(call.shape(0) or ()) == 1:
        raise Unconvertible("an input of rank 1 needs opset 9")


@up(14, "BatchNormalization")
def refuse_training(call: Rewrite) -> None:
    if any(call.node.outputs[1:]):
        raise Unconvertible("its outputs for training changed in opset 14")
