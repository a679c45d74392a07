"""Adapters that bring operators up from before opset 7. Nothing goes down that far."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.ops import dims
from modelkit.passes.opset.adapter import Rewrite, Unconvertible, up
from modelkit.passes.opset.operators.arguments import to_input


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
