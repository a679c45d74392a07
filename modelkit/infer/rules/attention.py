"""Attention and its relatives."""

from __future__ import annotations

from modelkit.infer import dims
from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.types import Shape


@rule("Attention")
def attention(call: Call) -> list[Fact]:
    """onnx reads a named size as 0 here, so it is asked only to find faults."""
    (batch, heads, queries, _), key, value = (
        _by_head(call, position, "kv_num_heads" if position else "q_num_heads")
        for position in range(3)
    )
    call.need_rank(4, 4)
    ask_onnx(call)
    length = dims.add((call.shape(4) or (None,) * 4)[2] if call.has(4) else 0, key[2])
    y: Shape | None = (batch, heads, queries, value[3])
    if (rank := len(call.shape(0) or ())) != 4:
        y = (batch, queries, dims.multiply(heads, value[3])) if rank else None
    caches = [(batch, part[1], length, part[3]) for part in (key, value)]
    shapes = [y, *caches, (batch, heads, queries, length)]
    return [call.result(shapes[i], output=i) for i in range(len(call.results))]


def _by_head(call: Call, position: int, count: str) -> Shape:
    """An input of Attention as batch, heads, length and the size of a head."""
    call.need_rank(position, 4, 3)
    shape, heads = call.shape(position) or (None,) * 4, call.attribute(count)
    if len(shape) == 4:
        return shape
    if heads is None or heads < 1:
        call.fail(f"needs a positive {count} to cut {call.type(position)} into heads")
    return shape[0], heads, shape[1], dims.floor_divide(shape[2], heads)
