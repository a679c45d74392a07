"""Adapters and lowerings for normalization.

A variance is taken from the centred values. `mean(x*x) - mean(x)**2` fails when the mean is large.
"""

from __future__ import annotations

from onnx import TensorProto

from modelkit.builder.value import Value
from modelkit.passes.opset.adapter import Rewrite, Unconvertible, down, lowers, up
from modelkit.passes.opset.operators.legacy import require_test_mode
from modelkit.protos.elements import DTYPES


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
