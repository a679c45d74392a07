"""Operators that make a tensor from attributes or a few numbers, and Fourier transforms."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, SparseTensorProto, TensorProto

from modelkit.errors import ModelkitError
from modelkit.infer.call import Call, all_numbers, format_sizes, rule, small_count
from modelkit.infer.facts import Fact, clash, fact_of, stored_fact
from modelkit.infer.rules.elementwise import stored
from modelkit.infer.rules.layout import need_sizes
from modelkit.infer.upstream import ask_onnx, improve_on_onnx
from modelkit.ops import dims
from modelkit.protos.nodes import ITEM_KINDS
from modelkit.protos.tensors import tensor_type, to_array
from modelkit.protos.types import Size, TensorType, has_kind

_ELEMENTS: dict[int, int] = {
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.STRING: TensorProto.STRING,
}


def stored_fact_of(tensor: TensorProto | SparseTensorProto) -> Fact:
    return tensor_fact(tensor) if isinstance(tensor, TensorProto) else Fact(tensor_type(tensor))


def tensor_fact(tensor: TensorProto) -> Fact:
    """A tensor's type, and its values if they are few, inside it and well formed."""
    plain, is_followed = stored_fact(tensor.data_type, *tensor.dims[:])
    if not is_followed or tensor.data_location == TensorProto.EXTERNAL:
        return plain
    data = tensor.raw_data
    return _fact_of_bytes(plain, data) if data else _with_values(plain, tensor)


@lru_cache(maxsize=1024)
def _fact_of_bytes(plain: Fact, data: bytes) -> Fact:
    """Models repeat their small constants."""
    assert isinstance(plain.type, TensorType)
    shape: Any = plain.type.shape
    return _with_values(plain, TensorProto(data_type=plain.type.element, dims=shape, raw_data=data))


def _with_values(plain: Fact, tensor: TensorProto) -> Fact:
    try:
        return fact_of(to_array(tensor))
    except ModelkitError:
        return plain


@rule("Constant")
def constant(call: Call) -> Fact:
    if len(call.attributes) != 1:
        call.fail(f"needs exactly one of {', '.join(sorted(call.operator.attributes))}")
    [(name, proto)] = call.attributes.items()
    if proto.type == AttributeProto.TENSOR:
        return tensor_fact(proto.t)
    if proto.type == AttributeProto.SPARSE_TENSOR:
        return Fact(tensor_type(proto.sparse_tensor))
    element = _ELEMENTS.get(ITEM_KINDS.get(proto.type, proto.type), 0)
    values = call.argument(name) or ()
    shape = (len(values),) if proto.type in ITEM_KINDS else ()
    return call.result(shape, None if element == TensorProto.STRING else values, element=element)


@rule("ConstantOfShape")
def constant_of_shape(call: Call) -> Fact:
    call.need_rank(0, 1)
    fill = Fact(TensorType(TensorProto.FLOAT, (1,)), (0.0,))
    if "value" in call.attributes:
        fill = tensor_fact(call.attributes["value"].t)
    assert isinstance(fill.type, TensorType)
    if fill.type.shape != (1,):
        call.fail(f"needs a value of the shape [1], not {fill.type}")
    shape = call.elements(0)
    need_sizes(call, shape or ())
    count = small_count(shape)
    values = None if fill.values is None or count is None else fill.values * count
    return call.result(shape, values, element=fill.type.element)


@rule("RandomNormal RandomUniform")
def random(call: Call) -> list[Fact]:
    need_sizes(call, call.attribute("shape"))
    return ask_onnx(call)


@rule("Multinomial")
def multinomial(call: Call) -> list[Fact]:
    batch, classes = call.sizes(0, 2)
    if classes == 0:
        call.fail(f"has no classes to draw from in {call.type(0)}")
    return improve_on_onnx(call, [(batch, call.bounded("sample_size", 0))])


@rule("Shape")
def shape_of(call: Call) -> Fact:
    shape = call.shape(0)
    if shape is None:
        return call.result((None,))
    sizes = shape[call.attribute("start") : call.attribute("end")]
    return call.result((len(sizes),), sizes)


@rule("Size")
def size_of(call: Call) -> Fact:
    shape = call.shape(0)
    count = None if shape is None else dims.product(shape)
    return call.result((), [stored(count, TensorProto.INT64)])


@rule("Range")
def range_of(call: Call) -> Fact:
    call.need_scalar(0, 1, 2)
    start, limit, delta = ((call.values(position) or (None,))[0] for position in range(3))
    # Exporters compute a bound of the shape [1], but onnx refuses that among constants.
    if all_numbers((start, limit, delta)) and all(map(call.shape, range(3))):
        call.need_rank(0, 0)
    if "stash_type" in call.attributes:
        call.need_float_type("stash_type")
    if delta == 0:
        call.fail("cannot count in steps of 0")
    if has_kind(call.type(0), "f"):
        if not all(x is None or math.isfinite(x) for x in (start, limit, delta)):
            call.fail(f"cannot count from {start} to {limit} in steps of {delta}")
        return call.result((_float_count(call, start, limit, delta),))
    if not isinstance(delta, int):
        return call.result((None,))
    span = dims.subtract(limit, start) if delta > 0 else dims.subtract(start, limit)
    count = dims.maximum(dims.ceil_divide(span, abs(delta)), 0)
    few = small_count((count,))
    values = None if few is None else [dims.add(start, i * delta) for i in range(few)]
    return call.result((count,), values)


def _float_count(call: Call, start: float, limit: float, delta: float) -> int | None:
    """The length of a range of floats, unless it depends on the precision of the division."""
    type = call.type(0)
    if not all_numbers((start, limit, delta)) or not isinstance(type, TensorType):
        return None
    span = stored(limit - start, type.element)
    if span is None:
        return None
    steps = [(limit - start) / delta, span / delta, stored(span / delta, type.element)]
    if not all(map(math.isfinite, steps)):
        return None
    counts = {max(math.ceil(step), 0) for step in steps}
    return counts.pop() if len(counts) == 1 else None


# Windows and Fourier transforms.


@rule("BlackmanWindow HammingWindow HannWindow")
def window(call: Call) -> list[Fact]:
    call.need_scalar(0)
    call.need_values(0, 0)
    return improve_on_onnx(call, [(call.number(0),)])


@rule("MelWeightMatrix")
def mel_weight_matrix(call: Call) -> list[Fact]:
    call.need_scalar(*range(5))
    for position, least in enumerate((0, 1, 1, 0, call.number(3))):
        call.need_values(position, least)
    _, length, rate, _, high = numbers = [call.number(position) for position in range(5)]
    if all_numbers(numbers[1:]) and not high * (length + 1) // rate <= _one_sided(length):
        call.fail(f"cannot reach {high:g} Hz at a sample_rate of {rate}")
    return improve_on_onnx(call, [(_one_sided(length), numbers[0])])


@rule("DFT")
def dft(call: Call) -> list[Fact]:
    call.need_axes(0, 2)
    call.need_scalar(1, 2)
    call.need_values(1, 1)
    x, axis = call.shape(0), call.number(2) if call.has(2) else call.attribute("axis", -2)
    is_half, is_inverse = call.attribute("onesided"), call.attribute("inverse")
    if x is not None:
        _need_parts(call, x[-1], *([2 if is_inverse else 1] if is_half else [1, 2]))
    if x is not None and isinstance(axis, int):
        if call.axis(axis, len(x)) == len(x) - 1:
            call.fail(f"cannot use axis {axis} of {call.type(0)}: it holds the parts of numbers")
        if not call.has(1) and dims.at_most(x[axis], 1 if is_half and is_inverse else 0):
            call.fail(f"has too few samples along axis {axis} of {call.type(0)}")
    return ask_onnx(call)


@rule("STFT")
def stft(call: Call) -> Fact:
    call.need_scalar(1)
    call.need_rank(3, 0)
    (batch, length, parts), (taps,) = call.sizes(0, 3), call.sizes(2, 1)
    _need_parts(call, parts, *([1] if call.bounded("onesided", 0, 1) else [1, 2]))
    step, stated = call.number(1), call.number(3)
    if clash(stated, taps):
        call.fail(f"has a frame_length of {stated}, but its window is {call.type(2)}")
    frame = taps if stated is None else stated
    if dims.at_most(step, 0) or dims.at_most(frame, 0):
        call.fail("needs a positive frame_step and frame_length")
    if dims.at_most(dims.add(length, 1), frame) or length == 0:
        call.fail(f"cannot fit a frame of {format_sizes([frame])} in {call.type(0)}")
    frames = dims.add(dims.floor_divide(dims.subtract(length, frame), step), 1)
    bins = _one_sided(frame) if call.attribute("onesided") else frame
    return call.result((batch, frames, bins, 2))


def _need_parts(call: Call, size: Size, *allowed: int) -> None:
    """The last axis holds a real number, or the two parts of a complex one."""
    if all(clash(size, count) for count in allowed):
        kinds = " or ".join({1: "1 (real)", 2: "2 (complex)"}[count] for count in allowed)
        why = " for a one-sided transform" if len(allowed) == 1 else ""
        call.fail(f"needs a last axis of {kinds}{why}, not {call.type(0)}")


def _one_sided(length: Size) -> Any:
    return dims.add(dims.floor_divide(length, 2), 1)
