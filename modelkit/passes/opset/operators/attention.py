"""Adapters and lowerings for Attention and RotaryEmbedding."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import ml_dtypes
from onnx import TensorProto

from modelkit.builder.value import Value
from modelkit.ops import dims
from modelkit.passes.opset.adapter import END, Rewrite, down, lowers, up
from modelkit.protos.elements import DTYPES
from modelkit.protos.types import has_kind


@up(24, "Attention")
def broadcast_a_short_mask(call: Rewrite) -> None:
    """A mask that is shorter than the keys was broadcast. From opset 24 it is padded."""
    last = (call.shape(3) or [None])[-1]
    if _may_be_short(call) and not (isinstance(last, int) and last > 1):
        call.set_input(3, call.input(3).Expand(_key_count(call)))


@down(24, "Attention")
def pad_a_short_mask(call: Rewrite) -> None:
    if _may_be_short(call):
        call.set_input(3, _padded(call, call.input(3)))


@up(25, "Attention")
def drop_idle_head_counts(call: Rewrite) -> None:
    """Inputs of rank 4 show their heads. From opset 25 they may not be counted as well."""
    names = ("q_num_heads", "kv_num_heads")
    if all(map(call.given, names)) and _rank(call) == 3:
        return
    for name in names:
        call.drop(name)


def _rank(call: Rewrite) -> int:
    return call.rank(next((position for position in (1, 2) if call.shape(position)), 0))


def _may_be_short(call: Rewrite) -> bool:
    if not call.has(3) or call.shape(3) == ():
        return False
    lengths = [(call.shape(i) or (None, None))[-2] for i in (1, 4) if call.has(i)]
    last = (call.shape(3) or [None])[-1]
    return not last or last != dims.total(lengths)


def _key_count(call: Rewrite) -> Value:
    new = call.size(1, -2)
    return new.Add(call.size(4, -2)) if call.has(4) else new


def _padded(call: Rewrite, mask: Value) -> Value:
    """The keys that a mask leaves out are hidden, so integers first become floats."""
    mask = mask if has_kind(call.type(mask), "b") else call.cast(mask, call.element(0))
    missing = _key_count(call).Sub(call.size(3, -1))
    pads = call.op.Concat([0] * (2 * call.rank(3) - 1), missing, axis=0)
    value = call.like(-math.inf if has_kind(call.type(mask), "f") else 0, mask)
    return mask.Pad(pads, value)


@lowers("Attention")
def attention(call: Rewrite) -> list[Value]:
    counts = [call.get(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    is_packed = all(counts) and _rank(call) == 3
    q, k, v = (
        _by_heads(call, call.input(position), count) if is_packed else call.input(position)
        for position, count in enumerate(counts)
    )
    if call.has(4):
        k = call.op.Concat(call.input(4), k, axis=2)
        v = call.op.Concat(call.input(5), v, axis=2)
    keys, values = _for_each_head(call, q, k, v)

    # Q and K each take the root of the scale, as specified, so that their product stays in range.
    sign, root = _root_of_the_scale(call, q)
    keys = keys.Mul(root).Transpose(perm=[0, 1, 3, 2])
    queries = q.Mul(root if sign > 0 else root.Neg())
    product = capped = queries.MatMul(keys)
    if softcap := call.get("softcap"):
        cap = call.like(softcap, 0)
        capped = product.Div(cap).Tanh().Mul(cap)
    bias = _bias(call, q)
    scores = capped if bias is None else capped.Add(bias)

    precise = call.cast(scores, call.get("softmax_precision") or call.element(0))
    weights = call.cast(precise.Softmax(axis=3), call.element(0))
    if call.has(3) or call.has(6) or _window(call, "left") >= 0:
        # A query that may see no key gets zeros, where Softmax gives NaN.
        rows = bias.Unsqueeze([0])
        best = rows.ReduceMax(axes=[-1]).Squeeze([0])
        lowest = call.like(float(ml_dtypes.finfo(DTYPES[call.element(0)]).min), 0)
        weights = call.op.Where(best.Less(lowest), call.like(0, 0), weights)
    y = call.cast(weights, call.element(2)).MatMul(values)
    y = call.cast(y, call.element(0))
    shown = (product, capped, scores, weights)[call.get("qk_matmul_output_mode")]
    return [_packed(call, y) if is_packed else y, k, v, shown]


def _by_heads(call: Rewrite, x: Value, heads: int) -> Value:
    """From `[batch, sequence, heads * size]` to `[batch, heads, sequence, size]`."""
    size = call.size(x, 2).Div(heads)
    split = x.Reshape(call.op.Concat([0, 0, heads], size, axis=0))
    return split.Transpose(perm=[0, 2, 1, 3])


def _packed(call: Rewrite, x: Value) -> Value:
    """Reshape could not work out a -1 for an empty batch."""
    shape = call.op.Concat([0, 0], call.size(x, 1).Mul(call.size(x, 3)), axis=0)
    return x.Transpose(perm=[0, 2, 1, 3]).Reshape(shape)


def _for_each_head(call: Rewrite, q: Value, k: Value, v: Value) -> tuple[Value, Value]:
    """Keys and values, repeated for the neighbouring heads of `q` that share them."""
    heads, shared = ((call.shape(x) or [None] * 4)[1] for x in (q, k))
    if heads is not None and heads == shared:
        return k, v
    group = call.size(q, 1).Div(call.size(k, 1))
    owners = call.positions(call.size(q, 1)).Div(group)
    return k.Gather(owners, axis=1), v.Gather(owners, axis=1)


def _root_of_the_scale(call: Rewrite, q: Value) -> tuple[float, Value]:
    scale, size = call.get("scale"), (call.shape(q) or [None])[-1]
    if scale is None and isinstance(size, int):
        scale = 1 / math.sqrt(size or 1)
    if scale is not None:
        return math.copysign(1, scale), call.like(math.sqrt(abs(scale)), 0)
    work = TensorProto.DOUBLE if call.element(0) == TensorProto.DOUBLE else TensorProto.FLOAT
    root = call.cast(call.size(q, 3), work).Sqrt().Sqrt()
    return 1, call.cast(root.Reciprocal(), call.element(0))


def _bias(call: Rewrite, q: Value) -> Any:
    """What is added to the scores, if any."""
    mask, hidden = call.input(3), _out_of_reach(call, q)
    if mask is not None and call.element(3) == TensorProto.BOOL:
        mask = call.op.Where(mask, call.like(0, 0), call.like(-math.inf, 0))
    elif mask is not None:
        mask = call.cast(mask, call.element(0))
    if mask is not None and call.old.since >= 24 and _may_be_short(call):
        mask = _padded(call, mask)
    if hidden is None:
        return mask
    return call.op.Where(hidden, call.like(-math.inf, 0), call.like(0, 0) if mask is None else mask)


def _out_of_reach(call: Rewrite, q: Value) -> Value | None:
    """The keys that each query may not see for their position, if any."""
    left, right = _window(call, "left"), 0 if call.get("is_causal") else _window(call, "right")
    if left < 0 and right < 0 and not call.has(6):
        return None
    keys, count = call.positions(_key_count(call)), call.size(q, 2)
    queries = call.positions(count).Unsqueeze([1])
    rules = []
    if call.has(6):
        lengths = call.input(6).Unsqueeze([1, 2, 3])
        queries = queries.Add(lengths.Sub(count))
        rules.append(keys.Less(lengths).Not())
    elif call.has(4):
        queries = queries.Add(call.size(4, 2))
    ahead = keys.Sub(queries)
    if right >= 0:
        rules.append(ahead.Greater(right))
    if left >= 0:
        rules.append(ahead.Less(-left))
    return reduce(lambda a, b: a.Or(b), rules)


def _window(call: Rewrite, side: str) -> int:
    return int(call.get(f"{side}_window_size")) if call.old.since >= 25 else -1


@lowers("RotaryEmbedding")
def rotary_embedding(call: Rewrite) -> Value:
    x, caches = call.input(0), [call.input(1), call.input(2)]
    is_packed = bool(call.get("num_heads")) and call.rank(0) == 3
    x = _by_heads(call, x, call.get("num_heads")) if is_packed else x
    if call.has(3):
        caches = [cache.Gather(call.input(3)) for cache in caches]
    cos, sin = (cache.Unsqueeze([1]) for cache in caches)
    half = call.size(1, -1)
    width = half.Mul(2)
    if call.get("interleaved"):
        real, imaginary = (x.Slice([first], width, [3], [2]) for first in (0, 1))
    else:
        real, imaginary = x.Slice([0], half, [3]), x.Slice(half, width, [3])
    parts = [
        cos.Mul(real).Sub(sin.Mul(imaginary)),
        sin.Mul(real).Add(cos.Mul(imaginary)),
    ]
    if call.get("interleaved"):
        pairs = call.op.Concat(*(part.Unsqueeze([4]) for part in parts), axis=4)
        parts = [pairs.Reshape(call.op.Concat([0, 0, 0], width, axis=0))]
    if call.get("rotary_embedding_dim"):
        parts.append(x.Slice(width, [END], [3]))
    y = call.op.Concat(*parts, axis=3)
    return _packed(call, y) if is_packed else y
