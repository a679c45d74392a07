"""Adapters and lowerings for Attention and RotaryEmbedding."""

from __future__ import annotations

import math
from functools import reduce

import ml_dtypes
from onnx import TensorProto

from modelkit.ops import dims
from modelkit.protos.elements import DTYPES
from modelkit.protos.types import has_kind
from modelkit.transform.opset.adapter import END, Rewrite, down, up
from modelkit.transform.opset.lowering import lowers


@up(24, "Attention")
def broadcast_a_short_mask(call: Rewrite) -> None:
    """A mask that is shorter than the keys was broadcast. From opset 24 it is padded."""
    last = (call.shape(3) or [None])[-1]
    if _may_be_short(call) and not (isinstance(last, int) and last > 1):
        call.set_input(3, call.emit("Expand", call.input(3), _key_count(call)))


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
    if not call.input(3) or call.shape(3) == ():
        return False
    lengths = [(call.shape(i) or (None, None))[-2] for i in (1, 4) if call.input(i)]
    last = (call.shape(3) or [None])[-1]
    return not last or last != dims.total(lengths)


def _key_count(call: Rewrite) -> str:
    new = call.size(1, -2)
    return call.emit("Add", new, call.size(4, -2)) if call.input(4) else new


def _padded(call: Rewrite, mask: str) -> str:
    """The keys that a mask leaves out are hidden, so integers first become floats."""
    mask = mask if has_kind(call.type(mask), "b") else call.cast(mask, call.element(0))
    missing = call.emit("Sub", _key_count(call), call.size(3, -1))
    pads = call.emit("Concat", [0] * (2 * call.rank(3) - 1), missing, axis=0)
    value = call.like(-math.inf if has_kind(call.type(mask), "f") else 0, mask)
    return call.emit("Pad", mask, pads, value)


@lowers("Attention")
def attention(call: Rewrite) -> list[str]:
    counts = [call.get(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    is_packed = all(counts) and _rank(call) == 3
    q, k, v = (
        _by_heads(call, call.input(position), count) if is_packed else call.input(position)
        for position, count in enumerate(counts)
    )
    if call.input(4):
        k = call.emit("Concat", call.input(4), k, axis=2)
        v = call.emit("Concat", call.input(5), v, axis=2)
    keys, values = _for_each_head(call, q, k, v)

    # Q and K each take the root of the scale, as specified, so that their product stays in range.
    sign, root = _root_of_the_scale(call, q)
    keys = call.emit("Transpose", call.emit("Mul", keys, root), perm=[0, 1, 3, 2])
    queries = call.emit("Mul", q, root if sign > 0 else call.emit("Neg", root))
    product = capped = call.emit("MatMul", queries, keys)
    if softcap := call.get("softcap"):
        cap = call.like(softcap, 0)
        capped = call.emit("Mul", call.emit("Tanh", call.emit("Div", product, cap)), cap)
    bias = _bias(call, q)
    scores = call.emit("Add", capped, bias) if bias else capped

    precise = call.cast(scores, call.get("softmax_precision") or call.element(0))
    weights = call.cast(call.emit("Softmax", precise, axis=3), call.element(0))
    if call.input(3) or call.input(6) or _window(call, "left") >= 0:
        # A query that may see no key gets zeros, where Softmax gives NaN.
        rows = call.emit("Unsqueeze", bias, [0])
        best = call.emit("Squeeze", call.emit("ReduceMax", rows, axes=[-1]), [0])
        lowest = call.like(float(ml_dtypes.finfo(DTYPES[call.element(0)]).min), 0)
        weights = call.emit("Where", call.emit("Less", best, lowest), call.like(0, 0), weights)
    y = call.emit("MatMul", call.cast(weights, call.element(2)), values)
    y = call.cast(y, call.element(0))
    shown = (product, capped, scores, weights)[call.get("qk_matmul_output_mode")]
    return [_packed(call, y) if is_packed else y, k, v, shown]


def _by_heads(call: Rewrite, x: str, heads: int) -> str:
    """From `[batch, sequence, heads * size]` to `[batch, heads, sequence, size]`."""
    size = call.emit("Div", call.size(x, 2), heads)
    split = call.emit("Reshape", x, call.emit("Concat", [0, 0, heads], size, axis=0))
    return call.emit("Transpose", split, perm=[0, 2, 1, 3])


def _packed(call: Rewrite, x: str) -> str:
    """Reshape could not work out a -1 for an empty batch."""
    shape = call.emit("Concat", [0, 0], call.emit("Mul", call.size(x, 1), call.size(x, 3)), axis=0)
    return call.emit("Reshape", call.emit("Transpose", x, perm=[0, 2, 1, 3]), shape)


def _for_each_head(call: Rewrite, q: str, k: str, v: str) -> tuple[str, str]:
    """Keys and values, repeated for the neighbouring heads of `q` that share them."""
    heads, shared = ((call.shape(x) or [None] * 4)[1] for x in (q, k))
    if heads is not None and heads == shared:
        return k, v
    group = call.emit("Div", call.size(q, 1), call.size(k, 1))
    owners = call.emit("Div", call.positions(call.size(q, 1)), group)
    return call.emit("Gather", k, owners, axis=1), call.emit("Gather", v, owners, axis=1)


def _root_of_the_scale(call: Rewrite, q: str) -> tuple[float, str]:
    scale, size = call.get("scale"), (call.shape(q) or [None])[-1]
    if scale is None and isinstance(size, int):
        scale = 1 / math.sqrt(size or 1)
    if scale is not None:
        return math.copysign(1, scale), call.like(math.sqrt(abs(scale)), 0)
    work = TensorProto.DOUBLE if call.element(0) == TensorProto.DOUBLE else TensorProto.FLOAT
    root = call.emit("Sqrt", call.emit("Sqrt", call.cast(call.size(q, 3), work)))
    return 1, call.cast(call.emit("Reciprocal", root), call.element(0))


def _bias(call: Rewrite, q: str) -> str:
    """What is added to the scores, or `""`."""
    mask, hidden = call.input(3), _out_of_reach(call, q)
    if mask and call.element(3) == TensorProto.BOOL:
        mask = call.emit("Where", mask, call.like(0, 0), call.like(-math.inf, 0))
    elif mask:
        mask = call.cast(mask, call.element(0))
    if call.old.since >= 24 and _may_be_short(call):
        mask = _padded(call, mask)
    if not hidden:
        return mask
    return call.emit("Where", hidden, call.like(-math.inf, 0), mask or call.like(0, 0))


def _out_of_reach(call: Rewrite, q: str) -> str:
    """The keys that each query may not see for their position, or `""`."""
    left, right = _window(call, "left"), 0 if call.get("is_causal") else _window(call, "right")
    if left < 0 and right < 0 and not call.input(6):
        return ""
    keys, count = call.positions(_key_count(call)), call.size(q, 2)
    queries = call.emit("Unsqueeze", call.positions(count), [1])
    rules = []
    if call.input(6):
        lengths = call.emit("Unsqueeze", call.input(6), [1, 2, 3])
        queries = call.emit("Add", queries, call.emit("Sub", lengths, count))
        rules.append(call.emit("Not", call.emit("Less", keys, lengths)))
    elif call.input(4):
        queries = call.emit("Add", queries, call.size(4, 2))
    ahead = call.emit("Sub", keys, queries)
    if right >= 0:
        rules.append(call.emit("Greater", ahead, right))
    if left >= 0:
        rules.append(call.emit("Less", ahead, -left))
    return reduce(lambda a, b: call.emit("Or", a, b), rules)


def _window(call: Rewrite, side: str) -> int:
    return int(call.get(f"{side}_window_size")) if call.old.since >= 25 else -1


@lowers("RotaryEmbedding")
def rotary_embedding(call: Rewrite) -> str:
    x, caches = call.input(0), [call.input(1), call.input(2)]
    is_packed = bool(call.get("num_heads")) and call.rank(0) == 3
    x = _by_heads(call, x, call.get("num_heads")) if is_packed else x
    if call.input(3):
        caches = [call.emit("Gather", cache, call.input(3)) for cache in caches]
    cos, sin = (call.emit("Unsqueeze", cache, [1]) for cache in caches)
    half = call.size(1, -1)
    width = call.emit("Mul", half, 2)
    if call.get("interleaved"):
        real, imaginary = (call.emit("Slice", x, [first], width, [3], [2]) for first in (0, 1))
    else:
        real, imaginary = (
            call.emit("Slice", x, *ends, [3]) for ends in (([0], half), (half, width))
        )
    parts = [
        call.emit("Sub", call.emit("Mul", cos, real), call.emit("Mul", sin, imaginary)),
        call.emit("Add", call.emit("Mul", sin, real), call.emit("Mul", cos, imaginary)),
    ]
    if call.get("interleaved"):
        pairs = call.emit("Concat", *(call.emit("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [call.emit("Reshape", pairs, call.emit("Concat", [0, 0, 0], width, axis=0))]
    if call.get("rotary_embedding_dim"):
        parts.append(call.emit("Slice", x, width, [END], [3]))
    y = call.emit("Concat", *parts, axis=3)
    return _packed(call, y) if is_packed else y
