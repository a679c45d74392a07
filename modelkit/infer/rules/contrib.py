"""onnxruntime's own operators. Most follow a standard one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx import TensorProto, helper

from modelkit.errors import did_you_mean, printable
from modelkit.infer.call import RULES, Call, rehearse, rule
from modelkit.infer.facts import Conflict, Fact, clash, either
from modelkit.ops import dims
from modelkit.ops.contrib import FUSED_ACTIVATIONS, MICROSOFT
from modelkit.ops.schemas import find_operator
from modelkit.ops.signature import ANY_TENSOR, choice_fault
from modelkit.protos.types import Shape, Size, TensorType
from modelkit.protos.versions import DEFAULT_OPSET

contrib_rule = partial(rule, domain=MICROSOFT)


def fitted(call: Call, position: int, *sizes: Size) -> Shape:
    """The shape of an input that must have these sizes, where they are known."""
    call.need_shape(position, sizes)
    return tuple(map(either, sizes, call.shape(position) or sizes))


def results(call: Call, *shapes: Shape | None) -> list[Fact]:
    """The outputs that the call has, from the shapes of all that it might have."""
    return [call.result(shapes[i], output=i) for i in range(len(call.results))]


def element_of(call: Call, position: int) -> int:
    type = call.type(position)
    return type.element if isinstance(type, TensorType) else 0


def _like(
    call: Call,
    name: str,
    operands: Sequence[int | tuple[int, Shape | None]],
    opset: int = 13,
    **attributes: Any,
) -> Shape | None:
    """The shape of a standard operator's result, with the attributes that it shares with the call.

    Each operand is the position of an input, or that and a shape to use in place of its own.
    """
    operator = find_operator("", name, opset)
    assert operator is not None
    pairs = [(at, call.shape(at)) if isinstance(at, int) else at for at in operands]
    inputs = [
        Fact(TensorType(element_of(call, at), shape)) if call.has(at) else None
        for at, shape in pairs
    ]
    shared = {key: proto for key, proto in call.attributes.items() if key in operator.attributes}
    shared |= {key: helper.make_attribute(key, value) for key, value in attributes.items()}
    borrowed = Call(operator, tuple(inputs), shared, (ANY_TENSOR,))
    borrowed.subject = call.operator.name
    for attribute in shared.values():
        if fault := choice_fault(operator, attribute):
            raise Conflict(f"{call.operator.name}: {fault}")
    found = RULES["", name](borrowed)
    type = (found if isinstance(found, Fact) else found[0]).type
    return type.shape if isinstance(type, TensorType) else None


def _moved(shape: Shape | None, source: int, target: int) -> Shape | None:
    """A shape with one axis moved, if it has two or more."""
    if shape is None or len(shape) < 2:
        return shape
    sizes = list(shape)
    sizes.insert(target % len(shape), sizes.pop(source))
    return tuple(sizes)


def _need_scalars(call: Call, first: int = 0) -> None:
    """All scales and zero points are for a whole tensor."""
    for position, formal in enumerate(call.operator.inputs[first:], first):
        if formal.name.endswith(("_scale", "_zero_point")):
            call.need_scalar(position)


def _need_activation(call: Call, given: int) -> None:
    name = call.attribute("activation")
    if name and name not in FUSED_ACTIVATIONS:
        call.fail(f"has no activation {printable(name)}{did_you_mean(name, FUSED_ACTIVATIONS)}")
    if (count := FUSED_ACTIVATIONS.get(name)) and given != count:
        call.fail(f"needs {count} parameters for {name}, not {given}")


@contrib_rule("BiasGelu FastGelu Gelu QuickGelu")
def gelu(call: Call) -> Fact:
    call.need_broadcast(1, call.shape(0))
    return call.result(call.shape(0))


@rule("ImageScaler")
def image_scaler(call: Call) -> Fact:
    x, bias = call.shape(0), call.attribute("bias")
    if x is not None and (len(x) < 2 or (bias and clash(x[1], len(bias)))):
        call.fail(f"needs an image with a channel for each value of bias, not {call.type(0)}")
    return call.result(x)


@rule("LayerNormalization-1 SimplifiedLayerNormalization")
def layer_normalization(call: Call) -> list[Fact]:
    x = statistics = call.shape(0)
    if x is not None:
        axis = call.axis(call.attribute("axis"), len(x))
        statistics = x[:axis] + (1,) * (len(x) - axis)
    for position in range(1, len(call.inputs)):
        call.need_broadcast(position, x)
    stash = call.attribute("stash_type")
    if stash not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        call.fail(f"needs a stash_type of 1 (float) or 11 (double), not {stash}")
    return [call.result(x), *[call.result(statistics, element=stash)] * 2]


@contrib_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_layer_normalization(call: Call) -> list[Fact]:
    x = call.shape(0)
    if x == ():
        call.need_rank(0, 2, 3)
    for position in range(1, len(call.inputs)):
        call.need_broadcast(position, x)
    statistics = x and (*x[:-1], 1)
    return results(call, x, statistics, statistics, x)


@contrib_rule("EmbedLayerNormalization QEmbedLayerNormalization")
def embed_layer_normalization(call: Call) -> list[Fact]:
    if call.has(1) != call.has(4):
        call.fail("needs segment_ids and segment_embedding together")
    batch, length = fitted(call, 0, None, None)
    hidden = fitted(call, 2, None, None)[1]
    for position in (1, 7):
        fitted(call, position, batch, length)
    if call.operator.name == "EmbedLayerNormalization":
        call.need_broadcast(8, (batch, length))
    else:
        _need_scalars(call)
        if call.has(4) != call.has(10):
            call.fail("needs segment_embedding and its scale together")
    for position in (3, 4):
        fitted(call, position, None, hidden)
    for position in (5, 6):
        fitted(call, position, hidden)
    return results(call, (batch, length, hidden), (batch,), (batch, length, hidden))


@contrib_rule("FusedConv")
def fused_conv(call: Call) -> Fact:
    _need_activation(call, len(call.attribute("activation_params", ())))
    y = _like(call, "Conv", [0, 1, 2])
    call.need_broadcast(3, y)
    return call.result(y)


@contrib_rule("FusedGemm")
def fused_gemm(call: Call) -> Fact:
    _need_activation(call, sum(name.startswith("activation_") for name in call.attributes))
    return call.result(_like(call, "Gemm", [0, 1, 2]))


@contrib_rule("FusedMatMul")
def fused_matmul(call: Call) -> Fact:
    operands = []
    for position, letter in enumerate("AB"):
        shape = call.shape(position)
        shape = _moved(shape, 0, -2) if call.attribute(f"transBatch{letter}") else shape
        shape = _moved(shape, -1, -2) if call.attribute(f"trans{letter}") else shape
        operands.append((position, shape))
    return call.result(_like(call, "MatMul", operands))


@contrib_rule("DynamicQuantizeMatMul MatMulIntegerToFloat")
def integer_product(call: Call) -> Fact:
    y = _like(call, "MatMul", [0, 1])
    for position, formal in enumerate(call.operator.inputs):
        if formal.name == "bias" or formal.name.endswith("_scale"):
            call.need_broadcast(position, y)
    return call.result(y)


@contrib_rule("MatMulNBits")
def matmul_n_bits(call: Call) -> Fact:
    depth, columns, bits, block = map(call.attribute, ("K", "N", "bits", "block_size"))
    if min(depth, columns) < 0 or block < 8 or block % 8 or not 2 <= bits <= 8:
        call.fail(f"cannot unpack {columns} x {depth} weights of {bits} bits in blocks of {block}")
    a, blocks = call.shape(0), -(-depth // block)
    if a is not None and (not a or clash(a[-1], depth)):
        call.fail(f"cannot multiply {call.type(0)} by weights with a K of {depth}")
    are_packed = call.has(3) and element_of(call, 3) == TensorProto.UINT8
    widths = [blocks * block * bits // 8, blocks, -(-blocks * bits // 8) if are_packed else blocks]
    counts = [dims.product(call.shape(position) or (None,)) for position in (1, 2, 3)]
    if counts[0] != 0 and not call.attribute("weight_prepacked"):  # An empty B is left out.
        for position, (count, width) in enumerate(zip(counts, widths, strict=True), 1):
            if clash(count, columns * width):
                name, type = call.operator.inputs[position].name, call.type(position)
                call.fail(f"needs {name} to have {columns} x {width} elements, but it is {type}")
    y = a and (*a[:-1], columns)
    call.need_broadcast(5, y)
    return call.result(y)


@contrib_rule("GatherBlockQuantized")
def gather_block_quantized(call: Call) -> Fact:
    data, bits = call.shape(0), call.attribute("bits")
    if bits not in (2, 4, 8):
        call.fail(f"needs 2, 4 or 8 bits, not {bits}")
    if data is not None:
        axis, block = (
            call.axis(call.attribute("quantize_axis"), len(data)),
            call.bounded("block_size", 0),
        )
        each = {0: None, TensorProto.UINT8: 8 // bits}.get(element_of(call, 0), 1)
        data = (*data[:-1], dims.multiply(data[-1], each))
        blocks = [
            *data[:axis],
            dims.ceil_divide(data[axis], block) if block else 1,
            *data[axis + 1 :],
        ]
        call.need_rank(2, len(data))
        call.need_broadcast(2, tuple(blocks))
        call.need_shape(3, [*blocks[:-1], each and dims.ceil_divide(blocks[-1], each)])
    return call.result(_like(call, "Gather", [(0, data), 1], axis=call.attribute("gather_axis")))


@contrib_rule("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(call: Call) -> list[Fact]:
    weights = [(position, _moved(call.shape(position), -1, -2)) for position in (1, 2)]
    y = _like(call, "LSTM", [0, *weights, *range(3, 8)])
    for position in range(8, 12):
        directions, _, columns = call.shape(1) or (None,) * 3
        call.need_rank(position, 1, 2)
        call.need_shape(position, (directions, columns)[: len(call.shape(position) or ())])
    return results(call, y, y and y[1:], y and y[1:])


@contrib_rule("QuantizeLinear DequantizeLinear")
def quantize(call: Call) -> Fact:
    x = _like(call, call.operator.name, [0, 1, 2], opset=21)
    is_default = call.operator.name == "QuantizeLinear" and not call.has(2)
    return call.result(x, element=TensorProto.UINT8 if is_default else 0)


@contrib_rule("QGemm")
def quantized_gemm(call: Call) -> Fact:
    if call.has(7) != call.has(8):
        call.fail("needs y_scale and y_zero_point together")
    y = _like(call, "Gemm", [0, 3, 6])
    for position in (1, 2, 7, 8):
        call.need_scalar(position)
    for position in (4, 5):
        call.need_broadcast(position, y and y[1:])
    return call.result(y, element=element_of(call, 8) if call.has(8) else TensorProto.FLOAT)


@contrib_rule("QLinearAdd QLinearMul QLinearWhere")
def quantized_elementwise(call: Call) -> Fact:
    _need_scalars(call)
    operands = [0, 1, 4] if call.operator.name == "QLinearWhere" else [0, 3]
    return call.result(_like(call, call.operator.name.removeprefix("QLinear"), operands))


@contrib_rule("QLinearLeakyRelu QLinearReduceMean QLinearSigmoid QLinearSoftmax")
def quantized_unary(call: Call) -> Fact:
    _need_scalars(call)
    opset = 11 if call.attribute("opset", DEFAULT_OPSET) < 13 else 13
    return call.result(_like(call, call.operator.name.removeprefix("QLinear"), [0], opset))


@contrib_rule("QLinearConcat")
def quantized_concat(call: Call) -> Fact:
    count = len(call.inputs)
    if count % 3 != 2 or not all(call.inputs):
        call.fail("needs a tensor, a scale and a zero point for each part")
    for position in range(count):
        wanted = TensorProto.FLOAT if position % 3 == 0 else element_of(call, 1)
        if wanted and element_of(call, position) not in (0, wanted):
            call.fail(f"cannot take {call.type(position)} as input {position} with {call.type(1)}")
        if position % 3 != 2:
            call.need_scalar(position)
    return call.result(_like(call, "Concat", range(2, count, 3)))


@contrib_rule("NhwcMaxPool QLinearAveragePool QLinearConv QLinearGlobalAveragePool")
def quantized_windows(call: Call) -> Fact:
    name, is_last = call.operator.name, call.attribute("channels_last", 1)
    x = _moved(call.shape(0), -1, 1) if is_last else call.shape(0)
    if name == "QLinearConv":
        y = _like(call, name, [(0, x), *range(1, 9)])
    else:
        _need_scalars(call)
        y = _like(call, name.removeprefix("Nhwc").removeprefix("QLinear"), [(0, x)])
    return call.result(_moved(y, 1, -1) if is_last else y)


@contrib_rule("Tokenizer")
def tokenizer(call: Call) -> Fact:
    """An input with no elements comes back as it is."""
    rehearse(call)
    call.need_rank(0, 1, 2)
    x = call.shape(0)
    return call.result(x if x is None or 0 in x else (*x, None))


# onnxruntime's operators for attention.


@contrib_rule("Attention QAttention")
def self_attention(call: Call) -> list[Fact]:
    is_plain = call.operator.name == "Attention"
    batch, length, depth = fitted(call, 0, None, None, None)
    columns = fitted(call, 1, depth, None)[1]
    fitted(call, 2, columns)
    sizes = call.attribute("qkv_hidden_sizes") or [dims.floor_divide(columns, 3)] * 3
    if len(sizes) != 3 or sizes[0] != sizes[1] or clash(dims.total(sizes), columns):
        call.fail(f"cannot cut the weights, {call.type(1)}, into Q, K and V of sizes {sizes}")
    heads, size = (
        call.attribute("num_heads"),
        _head_size(call, sizes[0], call.attribute("num_heads")),
    )
    _head_size(call, sizes[2], heads)
    past = 4 if is_plain else 8
    total = fitted(call, past, 2, batch, heads, None, size)[3] if call.has(past) else 0
    if not call.attribute("past_present_share_buffer"):
        total = dims.add(total, length)
        _need_mask(call, 3 if is_plain else 5, batch, length, total)
        if is_plain:
            call.need_broadcast(5, (batch, heads, length, total))
    for position in () if is_plain else (3, 4, 6, 7):
        call.need_broadcast(position, (columns,))
    return results(call, (batch, length, sizes[2]), (2, batch, heads, total, size))


@contrib_rule("MultiHeadAttention")
def multi_head_attention(call: Call) -> list[Fact]:
    heads = call.attribute("num_heads")
    size: Size
    if not call.has(1):
        batch, length, _, _, size = fitted(call, 0, None, None, heads, 3, None)
        keys, value_size = length, size
    else:
        batch, length, hidden = fitted(call, 0, None, None, None)
        size = value_size = _head_size(call, hidden, heads)
        if not call.has(2):
            keys = fitted(call, 1, batch, None, heads, 2, size)[1]
        elif call.shape(1) is None:
            keys = value_size = None
        elif len(call.shape(1) or ()) == 4:
            keys = fitted(call, 1, batch, heads, None, size)[2]
            value_size = fitted(call, 2, batch, heads, keys, None)[3]
        else:
            keys = fitted(call, 1, batch, None, hidden)[1]
            value_size = _head_size(call, fitted(call, 2, batch, keys, None)[2], heads)
    fitted(call, 3, dims.multiply(heads, dims.total([size, size, value_size])))
    _need_together(call, 6, 7)
    if call.has(6):
        past = fitted(call, 6, batch, heads, None, size)[2]
        fitted(call, 7, batch, heads, past, value_size)
        keys = past if call.has(8) else dims.add(past, keys)
    if not call.has(8):
        _need_mask(call, 4, batch, length, keys)
        call.need_broadcast(5, (batch, heads, length, keys))
    y = (batch, length, dims.multiply(heads, value_size))
    scores = (batch, heads, length, None if call.has(8) else keys)
    shapes = y, (batch, heads, keys, size), (batch, heads, keys, value_size), scores
    return [call.result(shape, element=element_of(call, 0)) for shape in shapes]


@contrib_rule("GroupQueryAttention")
def group_query_attention(call: Call) -> list[Fact]:
    heads, shared = call.attribute("num_heads"), call.attribute("kv_num_heads")
    if min(heads, shared) < 1 or heads % shared:
        call.fail(f"cannot share {shared} key heads among {heads} query heads")
    for pair in ((1, 2), (3, 4), (7, 8), (14, 15)):
        _need_together(call, *pair)
    if call.attribute("do_rotary") and not call.has(7):
        call.fail("needs cos_cache and sin_cache for do_rotary")
    batch, length, hidden = fitted(call, 0, None, None, None)
    size = _head_size(call, hidden, heads if call.has(1) else heads + 2 * shared)
    for position in (1, 2):
        fitted(call, position, batch, None, dims.multiply(shared, size))
    call.need_alike(2, 1)
    if clash(dims.product(call.shape(5) or (None,)), batch):
        call.need_shape(5, [batch])
    call.need_scalar(6)
    call.need_broadcast(10, (batch, heads, length, None))
    fitted(call, 11, heads)
    if call.has(7):
        _need_caches(call, 7, size)
    total = call.number(6)
    cache, element = (batch, shared, total, size), element_of(call, 3 if call.has(3) else 0)
    if call.has(3):
        stored = None if call.attribute("kv_cache_bit_width") == 4 else size
        *_, past, stored = fitted(call, 4, *fitted(call, 3, batch, shared, None, stored))
        kept = past if call.attribute("sliding_window_cache") else dims.maximum(past, total)
        cache = (batch, shared, kept, stored)
    return [
        call.result((batch, length, dims.multiply(heads, size))),
        *[call.result(cache, element=element)] * 2,
        call.result((batch, heads, length, total)),
    ]


@contrib_rule("RotaryEmbedding")
def rotary_embedding(call: Call) -> Fact:
    call.need_rank(0, 3, 4)
    call.need_rank(1, 0, 1, 2)
    x, heads = call.shape(0), call.attribute("num_heads")
    size = None
    if x is not None:
        if len(call.shape(1) or ()) == 2:
            call.need_broadcast(1, (x[0], x[-2]))
        elif call.shape(1):
            call.need_scalar(1)
        size = _head_size(call, x[2], heads) if len(x) == 3 and heads else x[-1]
    width = call.bounded("rotary_embedding_dim", 0, size if isinstance(size, int) else None)
    if width % 2:
        call.fail(f"needs an even rotary_embedding_dim, not {width}")
    _need_caches(call, 2, size)
    return call.result(x)


def _head_size(call: Call, hidden: Size, heads: int) -> Size:
    if heads < 1 or (isinstance(hidden, int) and hidden % heads):
        call.fail(f"cannot cut a hidden size of {hidden} into {heads} heads")
    return dims.floor_divide(hidden, heads)


def _need_together(call: Call, first: int, second: int) -> None:
    if call.has(first) != call.has(second):
        names = (call.operator.inputs[position].name for position in (first, second))
        call.fail(f"needs {' and '.join(names)} together")


def _need_mask(call: Call, position: int, batch: Size, queries: Size, keys: Size) -> None:
    """It holds ones and zeros, or each sequence's end and perhaps more."""
    call.need_rank(position, 1, 2, 3, 4)
    match call.shape(position):
        case (int(count),) if isinstance(batch, int) and count not in (2 * batch, 3 * batch + 2):
            call.need_shape(position, [batch], "or twice as many, with the starts")
        case (_, _):
            call.need_broadcast(position, (batch, keys))
        case (_, _, _):
            call.need_broadcast(position, (batch, queries, keys))


def _need_caches(call: Call, position: int, size: Size) -> None:
    """The cosines and, after them, the sines: a row for each position, a column for each pair."""
    pairs = fitted(call, position + 1, *fitted(call, position, None, None))[1]
    if isinstance(pairs, int) and isinstance(size, int) and 2 * pairs > size:
        call.fail(f"cannot rotate {pairs} pairs in a head of size {size}")
