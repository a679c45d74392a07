"""Adapters for arguments that moved, appeared or gained values."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.builder.value import Value
from modelkit.graph.inference import infer_new
from modelkit.graph.nodes import Node
from modelkit.graph.queries import attributes_of, result
from modelkit.infer.flow import NOTHING
from modelkit.ops import dims
from modelkit.passes.opset.adapter import END, Rewrite, Unconvertible, down, up
from modelkit.protos.elements import DTYPES, Array, element_name
from modelkit.protos.nodes import attribute_value
from modelkit.protos.tensors import from_array
from modelkit.protos.types import has_kind
from modelkit.protos.walk import copy_of

_INTS, _FLOAT = AttributeProto.INTS, AttributeProto.FLOAT
_LARGEST = float(np.finfo(np.float32).max)

_REDUCTIONS = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSumSquare"),
)

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def to_input(call: Rewrite, name: str, position: int) -> None:
    """Move an attribute to an input. A reference to a function's attribute stays one."""
    written, bound = call.written().get(name), attributes_of(call.node).get(name)
    call.drop(name)
    if written is None or bound is None:
        return
    field = f"value_{AttributeProto.AttributeType.Name(written.type).lower()}"
    if not written.ref_attr_name:
        call.set_input(
            position, Value(call.node.block.draft.constant(_array(field, attribute_value(bound))))
        )
        return
    node = Node(call.node.block, "", "Constant", [], (_renamed(bound, field),))
    node.references = [_renamed(written, field)]
    node.block.draft.add_node(node, [NOTHING])
    infer_new(node)
    call.set_input(position, Value(result(node)))


def to_ints(call: Rewrite, position: int, name: str) -> None:
    """Move a constant input to an attribute."""
    if call.has(position):
        call.set(name, call.values(position), _INTS)
    call.set_input(position, None)


def spread(call: Rewrite, given: Value, defaults: Value, places: list[int], count: int) -> Value:
    """A vector of `count` defaults, with the elements of `given` at `places`."""
    order = [count + places.index(i) if i in places else i for i in range(count)]
    return call.op.Concat(defaults, given, axis=0).Gather(order)


@up(13, "ReduceSum", "Squeeze", "Unsqueeze")
@up(18, *_REDUCTIONS)
def axes_to_input(call: Rewrite) -> None:
    if (axes := call.written().get("axes")) and not (axes.ints or axes.ref_attr_name):
        call.drop("axes")  # This means all axes, which an empty input to Squeeze need not.
    to_input(call, "axes", 1)


@down(13, "Squeeze", "Unsqueeze")
def axes_to_attribute(call: Rewrite) -> Value | None:
    if call.has(1) and not call.values(1):
        if call.old.name == "Squeeze":
            raise Unconvertible("runtimes disagree on what its empty axes mean")
        return call.input(0)
    to_ints(call, 1, "axes")
    return None


@down(13, "ReduceSum")
@down(18, *_REDUCTIONS)
def reduction_axes_to_attribute(call: Rewrite) -> Value | None:
    x = call.input(0)
    if call.has(1) and call.values(1):
        call.drop("noop_with_empty_axes")
        to_ints(call, 1, "axes")
    elif call.pop("noop_with_empty_axes"):  # What comes before and after the reduction remains.
        if call.old.name == "ReduceSumSquare":
            return x.Mul(x)
        rest = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}.get(call.old.name)
        return getattr(call.op, rest)(x) if rest else x
    call.set_input(1, None)
    return None


@down(11, "ArgMax", "ArgMin", "Compress", "Concat", "Flatten", "OneHot", "Split", "Squeeze")
@down(11, "Softmax", "LogSoftmax", "Hardmax", "Unsqueeze", "ReduceSum", *_REDUCTIONS)
def count_axes_from_the_front(call: Rewrite) -> None:
    name = "axes" if "axes" in call.old.attributes else "axis"
    value = call.get(name)
    if call.old.name == "OneHot":
        _wrap_indices(call)
    if call.given(name) is not None and np.min(value, initial=0) < 0:
        added = np.size(value) if call.old.name in ("Unsqueeze", "OneHot") else 0
        call.set(name, value := np.mod(value, call.rank(0) + added).tolist())
    if call.old.name == "Squeeze" and value and value != sorted(value):
        call.set(name, sorted(value))  # onnx infers the first Squeeze only with its axes in order.


def _wrap_indices(call: Rewrite) -> None:
    if _may_be_negative(call):
        indices, depth = _indices_and_depth(call)
        wrapped = indices.Add(depth)
        wrapped = call.op.Where(wrapped.Less(0), depth, wrapped)
        call.set_input(0, call.op.Where(indices.Less(0), wrapped, indices))


@up(11, "OneHot")
def keep_negative_indices_off(call: Rewrite) -> None:
    """Before opset 11 a negative index was out of range, as `depth` is at every opset."""
    if _may_be_negative(call):
        indices, depth = _indices_and_depth(call)
        call.set_input(0, call.op.Where(indices.Less(0), depth, indices))


def _may_be_negative(call: Rewrite) -> bool:
    indices = call.known(0)
    return indices is None or min(indices, default=0) < 0


def _indices_and_depth(call: Rewrite) -> tuple[Value, Value]:
    depth = call.cast(call.input(1), TensorProto.INT64)
    scalar = depth if call.shape(1) == () else depth.Reshape([])
    return call.cast(call.input(0), TensorProto.INT64), scalar


@up(13, "Split")
def split_to_input(call: Rewrite) -> None:
    to_input(call, "split", 1)


@down(13, "Split")
def split_to_attribute(call: Rewrite) -> None:
    to_ints(call, 1, "split")


@up(18, "Split")
def count_outputs(call: Rewrite) -> None:
    if not call.has(1):
        call.set_input(1, None)
        call.set("num_outputs", len(call.node.outputs))


@down(18, "Split")
def list_uneven_parts(call: Rewrite) -> None:
    """The parts are as long as the first, until the axis runs out."""
    count, axis, shape = call.pop("num_outputs"), call.get("axis"), call.shape(0)
    if not count:
        return
    if count != len(call.node.outputs):
        raise Unconvertible(
            f"it is not valid: num_outputs is {count}, not {len(call.node.outputs)}"
        )
    starts = np.arange(count)
    if shape and isinstance(known := shape[axis], int):
        if known % count:
            ends = np.minimum(-(-known // count) * (starts + 1), known)
            call.set_input(1, call.constant(np.diff(ends, prepend=0)))
        return
    size = call.size(0, axis)
    first = size.Add(count - 1).Div(count)
    bounds = (first.Mul(at).Min(size) for at in (starts + 1, starts))
    call.set_input(1, call.op.Sub(*bounds))


@up(10, "Slice")
def bounds_to_inputs(call: Rewrite) -> None:
    for position, name in enumerate(("starts", "ends", "axes"), 1):
        to_input(call, name, position)


@down(11, "Slice")
def count_slice_axes_from_the_front(call: Rewrite) -> None:
    if call.has(3) and min(call.values(3), default=0) < 0:
        axes = np.mod(call.values(3), call.rank(0))
        call.set_input(3, call.constant(axes, DTYPES[call.element(3)]))


@down(10, "Slice")
def bounds_to_attributes(call: Rewrite) -> None:
    if call.has(4) and set(call.values(4)) - {1}:
        raise Unconvertible("steps need opset 10")
    call.set_input(4, None)
    for position, name in enumerate(("starts", "ends", "axes"), 1):
        to_ints(call, position, name)


@up(10, "TopK")
def k_to_input(call: Rewrite) -> None:
    call.set_input(1, call.constant([call.pop("k")]))


@down(10, "TopK")
def k_to_attribute(call: Rewrite) -> None:
    call.set("k", call.values(1)[0])
    call.set_input(1, None)


@up(11, "Pad")
def pads_to_input(call: Rewrite) -> None:
    to_input(call, "pads", 1)
    value = call.pop("value")
    if value or math.copysign(1, value) < 0:
        call.set_input(2, call.like(value, 0))


@down(11, "Pad")
def pads_to_attribute(call: Rewrite) -> None:
    if call.has(2):
        call.set("value", _as_float32(call.values(2)[0]), _FLOAT)
    call.set_input(2, None)
    to_ints(call, 1, "pads")


@down(18, "Pad")
def pad_every_axis(call: Rewrite) -> None:
    if call.has(3):
        rank = call.rank(0)
        axes = [axis % rank for axis in call.values(3)]
        places = axes + [rank + axis for axis in axes]
        pads = np.zeros(2 * rank, np.int64)
        if call.known(1) is None:
            call.set_input(1, spread(call, call.input(1), call.constant(pads), places, 2 * rank))
        else:
            pads[places] = call.values(1)
            call.set_input(1, call.constant(pads))
    call.set_input(3, None)


@up(11, "Clip")
def limits_to_inputs(call: Rewrite) -> None:
    """The default limits were those of float32, and became those of the input's type."""
    for position, name in enumerate(("min", "max"), 1):
        if call.element(0) == TensorProto.FLOAT:
            to_input(call, name, position)
        else:
            call.set_input(position, call.like(call.pop(name), 0))


@down(11, "Clip")
def limits_to_attributes(call: Rewrite) -> None:
    if has_kind(call.type(0), "iu"):
        raise Unconvertible("clipping integers needs opset 12")
    largest = float(ml_dtypes.finfo(DTYPES[call.element(0)]).max)
    for position, name, default in ((1, "min", -largest), (2, "max", largest)):
        if call.has(position) or call.element(0) != TensorProto.FLOAT:
            value = call.values(position)[0] if call.has(position) else default
            call.set(name, _as_float32(value), _FLOAT)
    call.keep_inputs(0)


def _as_float32(value: float) -> float:
    if math.isfinite(value) and (abs(value) > _LARGEST or float(np.float32(value)) != value):
        raise Unconvertible(f"{value} does not fit in a float attribute")
    return value


@up(12, "Dropout")
def ratio_to_input(call: Rewrite) -> list[Value] | None:
    if any(call.node.outputs[1:]):
        return [call.input(0), _filled_mask(call, False)]
    to_input(call, "ratio", 1)
    return None


def _filled_mask(call: Rewrite, value: bool) -> Value:
    """In inference the mask is all true from opset 12. Before, runtimes make it all false."""
    return call.constant(value, np.bool_).Expand(call.input(0).Shape())


@down(12, "Dropout")
def ratio_to_attribute(call: Rewrite) -> list[Value] | None:
    if call.has(2) and any(call.values(2)):
        raise Unconvertible("training mode needs opset 12")
    if ratio := call.known(1):
        call.set("ratio", ratio[0], _FLOAT)
    if any(call.node.outputs[1:]):
        return [call.input(0), _filled_mask(call, True)]
    call.drop("seed")
    call.keep_inputs(0)
    return None


@up(10, "Dropout")
@down(10, "Dropout")
def keep_the_type_of_the_mask(call: Rewrite) -> list[Value] | None:
    """The mask had the type of the data, and became bool."""
    if not any(call.node.outputs[1:]):
        return None
    output, mask = call.itself()
    element = call.element(0) if call.old.since < 10 else TensorProto.BOOL
    return [output, call.cast(mask, element)]


@up(20, "DFT")
def axis_to_input(call: Rewrite) -> None:
    call.set_input(2, call.constant(call.pop("axis")))


@down(20, "DFT")
def axis_to_attribute(call: Rewrite) -> None:
    axis, shape = call.values(2)[0] if call.has(2) else -2, call.shape(0)
    call.set("axis", axis % len(shape) if shape else axis)
    call.set_input(2, None)


@down(27, "Range")
def drop_the_stash_type(call: Rewrite) -> None:
    """It counts only for half precision, which came with it."""
    if call.has_element(0, TensorProto.FLOAT16, TensorProto.BFLOAT16):
        raise Unconvertible("half precision needs opset 27")
    call.drop("stash_type")


@down(15, "Shape")
def slice_the_shape(call: Rewrite) -> Value | None:
    start, end = call.pop("start"), call.pop("end")
    if not start and end is None:
        return None
    return call.itself()[0].Slice([start], [END if end is None else end])


@down(14, "Reshape")
def keep_zeros(call: Rewrite) -> None:
    """Without `allowzero`, a 0 copies the data's own size, so that size must be 0 too."""
    if not call.pop("allowzero"):
        return
    old, fact = call.shape(0), call.fact(1)
    if old is not None and all(isinstance(size, int) and size for size in old):
        return
    if fact.values is not None:
        wanted: tuple[Any, ...] = fact.values
        sizes = zip(wanted, (*(old or ()), *[None] * len(wanted)), strict=False)
        if all(dims.differ(new, 0) or (new is not None and new == own) for new, own in sizes):
            return
    ones = call.op.Expand(1, call.input(1).Shape())
    rest = ones.Slice([1], [END])
    column = call.input(0).Reshape(call.op.Concat([-1], rest, axis=0))
    ones_and_zeros = call.cast(call.cast(call.input(1), TensorProto.BOOL), TensorProto.INT64)
    call.set_input(0, column.Expand(ones_and_zeros))


@down(12, "Constant")
def value_to_tensor(call: Rewrite) -> None:
    for name in [name for name in call.written() if name.startswith("value_")]:
        if (value := call.pop(name)) is not None:
            call.set("value", from_array(_array(name, value)))


def _array(name: str, value: object) -> Array:
    return np.array(value, _CONSTANT_TYPES[name.removeprefix("value_").rstrip("s")])


def _renamed(proto: AttributeProto, name: str) -> bytes:
    proto = copy_of(proto)
    proto.name = name
    return proto.SerializeToString()


# Adapters that bring operators up from before opset 7. Nothing goes down that far.


@up(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
def broadcast_from_the_end(call: Rewrite) -> None:
    """`axis` said where the second operand's dimensions start among the first one's."""
    is_broadcast, axis = call.pop("broadcast"), call.pop("axis")
    if is_broadcast and axis is not None and call.rank(1):
        _align_second_input(call, axis % call.rank(0))


@up(7, "PRelu")
def broadcast_over_channels(call: Rewrite) -> None:
    """A vector of slopes had one for each channel."""
    if call.rank(1) != 1 or call.shape(1) == (1,) or call.rank(0) <= 2:
        return
    [slopes], channels = call.shape(1) or (), (call.shape(0) or ())[1]
    if not dims.differ(slopes, channels):
        _align_second_input(call, 1)


def _align_second_input(call: Rewrite, axis: int) -> None:
    if trailing := list(range(call.rank(1), call.rank(0) - axis)):
        call.set_input(1, call.input(1).Unsqueeze(trailing))


@up(7, "Dropout")
def require_test_mode(call: Rewrite) -> None:
    if not call.pop("is_test"):
        raise Unconvertible("is_test=0 asks for training, which opset 7 cannot express")


@up(5, "Reshape")
def shape_to_input(call: Rewrite) -> None:
    to_input(call, "shape", 1)


@up(6, "Cast")
def number_the_type(call: Rewrite) -> None:
    name = call.get("to").upper()
    if name not in TensorProto.DataType.keys():  # noqa: SIM118  # It is not a dict.
        raise Unconvertible(f"there is no element type {name}")
    call.set("to", TensorProto.DataType.Value(name))


@up(4, "Concat")
def name_the_old_axis(call: Rewrite) -> None:
    if call.get("axis") is None:
        call.set("axis", 1)


@up(3, "GRU")
def mend_the_default_direction(call: Rewrite) -> None:
    if call.get("direction") == "foward":
        call.drop("direction")


@up(6, "Tile")
def refuse_the_old_tile(call: Rewrite) -> None:
    raise Unconvertible("its inputs changed their meaning in opset 6")


# Adapters for QuantizeLinear and DequantizeLinear.


@down(13, "QuantizeLinear", "DequantizeLinear")
def require_one_scale(call: Rewrite) -> None:
    if call.rank(1) and call.shape(1) != (1,):
        raise Unconvertible("a scale for each index of an axis needs opset 13")
    call.drop("axis")


@down(21, "QuantizeLinear")
def give_the_type_by_a_zero_point(call: Rewrite) -> None:
    element = call.pop("output_dtype")
    if element not in (0, TensorProto.UINT8) and not call.has(2):
        zero = call.constant(0, DTYPES[element])
        if call.shape(1) != ():
            zero = zero.Expand(call.input(1).Shape())
        call.set_input(2, zero)


@up(23, "QuantizeLinear")
def keep_dividing_in_float32(call: Rewrite) -> None:
    """From opset 23 the type of the scale is that of the division, unless `precision` is given."""
    if not call.has_element(1, TensorProto.FLOAT):
        call.set("precision", TensorProto.FLOAT)


@down(23, "QuantizeLinear")
def require_division_in_float32(call: Rewrite) -> None:
    """A Div beforehand is no way out, since onnxruntime does not round its result to float16."""
    precision = call.pop("precision") or call.element(1)
    if precision != TensorProto.FLOAT:
        raise Unconvertible(f"dividing in {element_name(precision)} needs opset 23")
    if call.element(0) != call.element(1):
        for position in (0, 1):
            call.set_input(position, call.cast(call.input(position), TensorProto.FLOAT))


@down(23, "DequantizeLinear")
def drop_the_type_of_the_scale(call: Rewrite) -> None:
    if call.has_element(1, call.get("output_dtype")):
        call.drop("output_dtype")
