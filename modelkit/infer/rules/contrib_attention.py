"""onnxruntime's operators for attention."""

from __future__ import annotations

from modelkit.infer.call import Call
from modelkit.infer.facts import Fact
from modelkit.infer.rules.contrib import contrib_rule, element_of, fitted, results
from modelkit.infer.shapes import clash
from modelkit.ops import dims
from modelkit.protos.types import Size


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
