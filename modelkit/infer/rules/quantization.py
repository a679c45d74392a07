"""Linear quantization, and packed codes."""

from __future__ import annotations

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.rules.products import matrix_product
from modelkit.infer.rules.windows import convolved
from modelkit.infer.shapes import clash
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.protos.types import Shape


@rule("QuantizeLinear DequantizeLinear")
def linear(call: Call) -> list[Fact]:
    if call.attribute("precision"):
        call.need_float_type("precision")
    block, scale, x = call.bounded("block_size", 0), call.shape(1), call.shape(0)
    if scale is None:
        return ask_onnx(call)
    if len(scale) <= 1 and _is_per_tensor(call, 1):
        if scale in ((), (1,)):
            call.need_scalar(2)
        return ask_onnx(call)
    if call.operator.since < 13:
        call.fail(f"needs one scale for the whole tensor before opset 13, not {call.type(1)}")
    call.need_alike(2, 1)
    if x is not None:
        axis = call.axis(call.attribute("axis"), len(x))
        along = f"along axis {axis} of {call.type(0)}"
        if block:
            blocks = (*x[:axis], dims.ceil_divide(x[axis], block), *x[axis + 1 :])
            call.need_shape(1, blocks, f"one value for each block of {block} {along}")
        else:
            call.need_shape(1, [x[axis]], f"one value for each place {along}")
    elif not block:
        call.need_rank(1, 0, 1)
    return ask_onnx(call)


@rule("MatMulInteger")
def matmul_integer(call: Call) -> Fact:
    product = matrix_product(call, 1)
    _need_fit(call, 2, call.shape(0), by_rows=True)
    _need_fit(call, 3, call.shape(1), by_rows=False)
    return call.result(product)


@rule("QLinearMatMul")
def qlinear_matmul(call: Call) -> Fact:
    product = matrix_product(call, 3)
    is_of_matrices = all(len(call.shape(position) or ()) > 1 for position in (0, 3))
    for offset in (1, 2):
        _need_fit(call, offset, call.shape(0), by_rows=True)
        _need_fit(call, 3 + offset, call.shape(3), by_rows=False)
        _need_fit(call, 5 + offset, product if is_of_matrices else None, by_rows=True)
    return call.result(product)


@rule("ConvInteger")
def conv_integer(call: Call) -> Fact:
    y = convolved(call, 1, None)
    call.need_scalar(2)
    _need_one_for_each_filter(call, 3, y)
    return call.result(y)


@rule("QLinearConv")
def qlinear_conv(call: Call) -> Fact:
    y = convolved(call, 3, 8)
    call.need_scalar(1, 2, 6, 7)
    _need_one_for_each_filter(call, 4, y)
    _need_one_for_each_filter(call, 5, y)
    return call.result(y)


@rule("Pack")
def pack(call: Call) -> list[Fact]:
    facts = ask_onnx(call)
    call.need_values(0, 0, (call.attribute("radix") or 2 ** (call.bounded("bits", 1, 8) or 8)) - 1)
    return facts


def _is_per_tensor(call: Call, position: int) -> bool:
    """Whether a scale or a zero point may have one element."""
    return not any(clash(size, 1) for size in call.shape(position) or ())


def _need_fit(call: Call, position: int, operand: Shape | None, *, by_rows: bool) -> None:
    """A scale or a zero point of a product: one, or one for each row or each column."""
    if _is_per_tensor(call, position) or operand is None:
        return
    if by_rows and len(call.shape(position) or ()) == 1:
        call.need_shape(position, operand[-2:-1] or [1], "one value for each row")
    else:
        call.need_broadcast(position, operand)


def _need_one_for_each_filter(call: Call, position: int, y: Shape | None) -> None:
    if not _is_per_tensor(call, position):
        call.need_shape(position, [y[1] if y else None], "one value for each filter")
