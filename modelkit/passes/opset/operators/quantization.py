"""Adapters for QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.passes.opset.adapter import Rewrite, Unconvertible, down, up
from modelkit.protos.elements import DTYPES, element_name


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
