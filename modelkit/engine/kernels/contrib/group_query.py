"""GroupQueryAttention: causal attention, rotary embedding and the upkeep of a key-value cache."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from modelkit.engine.checks import as_scalar, check_broadcasts_to, check_size
from modelkit.engine.kernels.attention import attend, by_heads, packed
from modelkit.engine.kernels.contrib.attention import rotate
from modelkit.engine.kernels.normalization import rms_scaled
from modelkit.engine.precision import widened
from modelkit.engine.registry import kernel
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.elements import Array


@kernel("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_places: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    query_lengths: Array | None = None,
    *,
    causal: int,
    do_rotary: int,
    k_norm_epsilon: float | None,
    kv_num_heads: int,
    local_window_size: int,
    num_heads: int,
    q_norm_epsilon: float | None,
    qk_norm_epsilon: float,
    qk_output: int,
    rotary_interleaved: int,
    scale: float | None,
    smooth_softmax: int,
    softcap: float,
    outputs: int,
) -> tuple[Array, ...]:
    """It widens by itself, since the tables of rotations may be far longer than the sequence."""
    if any(past is not None and past.dtype != query.dtype for past in (past_key, past_value)):
        raise ValueError("a cache of another type than the query is not supported")
    if outputs > 3 and qk_output not in (1, 2):
        raise ValueError("output_qk needs a qk_output of 1 or 2")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    total, count = as_scalar(total_length, "total_sequence_length"), q.shape[2]
    starts, ends = _new_spans(last_places, query_lengths, len(q), count, total)
    places = starts[:, None] + np.arange(count)

    if q_norm is not None:
        q = rms_scaled(q, q_norm, -1, q_norm_epsilon or qk_norm_epsilon, TensorProto.FLOAT)[0]
    if k_norm is not None:
        k = rms_scaled(k, k_norm, -1, k_norm_epsilon or qk_norm_epsilon, TensorProto.FLOAT)[0]
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        if positions is not None and count == total and query_lengths is None:
            positions = positions.ravel()[:1]  # A first prompt takes only its start from them.
        positions = places if positions is None else positions
        q, k = (
            rotate(x, positions, cos, sin, interleaved=rotary_interleaved, rotary_embedding_dim=0)
            if x.size
            else x
            for x in (q, k)
        )
    k = _present(past_key, k.astype(query.dtype, copy=False), starts, ends, total)
    v = _present(past_value, v, starts, ends, total)

    keys = int(ends.max(initial=0))
    # What padding sees is not specified. In onnxruntime it is what the last token sees.
    behind = np.minimum(places, ends[:, None] - 1)[:, None, :, None] - np.arange(keys)
    visible = (np.arange(keys) < ends.reshape(-1, 1, 1, 1)) & ((behind >= 0) | (not causal))
    if local_window_size >= 0:
        visible &= behind < local_window_size
    bias = np.float32(0) if attention_bias is None else widened(attention_bias[..., :keys])
    check_broadcasts_to(np.asarray(bias), (*q.shape[:3], keys), "attention_bias")
    bias = np.where(visible, bias, -np.inf)
    seen = widened(k[:, :, :keys]), widened(v[:, :, :keys]), bias
    if head_sink is not None or smooth_softmax == 1:
        seen = _with_sink(*seen, np.zeros(num_heads) if head_sink is None else head_sink, num_heads)
    y, stages = attend(widened(q), *seen, scale or None, softcap)
    y = packed(y).astype(query.dtype, copy=False)
    if outputs <= 3:
        return y, k, v
    scores = np.zeros((*q.shape[:3], total), query.dtype)
    scores[..., :keys] = np.where(visible, stages[qk_output + 1][..., :keys], 0)
    return y, k, v, scores


def _heads(
    query: Array, key: Array | None, value: Array | None, heads: int, kv_heads: int
) -> tuple[Array, Array, Array]:
    """Q, K and V by heads. Without a key and a value, the query holds all three."""
    if query.ndim != 3 or (key is None) != (value is None):
        raise ValueError("it needs a query of rank 3, and both a key and a value or neither")
    if key is None or value is None:
        whole = by_heads(query, heads + 2 * kv_heads, "num_heads + 2 * kv_num_heads")
        q, k, v = np.split(whole, [heads, heads + kv_heads], 1)
        return q, k, v
    q = by_heads(query, heads, "num_heads")
    k, v = (by_heads(x, kv_heads, "kv_num_heads") for x in (key, value))
    if k.shape != v.shape or len(k) != len(q) or k.shape[2] not in (0, q.shape[2]):
        raise ValueError("the key and the value must have the batch and the length of the query")
    return q, k, v


def _new_spans(
    last_places: Array, lengths: Array | None, batch: int, count: int, total: int
) -> tuple[Array, Array]:
    """Where in the cache the new tokens of each sequence start and end. The rest are padding."""
    ends = last_places.ravel().astype(np.int64) + 1
    if len(ends) != batch or ((ends < 0) | (ends > total)).any() or count > total:
        raise ValueError(
            f"seqlens_k must hold {batch} values below total_sequence_length, which is {total} "
            f"and must be at least {count}"
        )
    most = np.minimum(ends, count)
    if lengths is not None and (
        lengths.shape != (batch,) or ((lengths < 0) | (lengths > most)).any()
    ):
        raise ValueError(f"query_seqlens must hold {batch} lengths of at most {most.tolist()}")
    return ends - (most if lengths is None else lengths), ends


def _present(past: Array | None, new: Array, starts: Array, ends: Array, total: int) -> Array:
    """The cache with the new rows in it. A past that is longer than `total` keeps its length."""
    batch, heads, count, size = new.shape
    past = new[:, :, :0] if past is None else past
    if past.shape[:2] + past.shape[3:] != (batch, heads, size):
        raise ValueError(f"{list(new.shape)} cannot follow a past of {list(past.shape)}")
    shape = (batch, heads, max(total, past.shape[2]), size)
    check_size(shape, new.dtype)
    present = np.zeros(shape, new.dtype)
    for entry, start in enumerate(starts if count else ends):
        if start > past.shape[2]:
            raise ValueError(
                f"seqlens_k implies {start} past tokens, but there are {past.shape[2]}"
            )
        present[entry, :, :start] = past[entry, :, :start]
        present[entry, :, start : start + count] = new[entry, :, : shape[2] - start]
    return present


def _with_sink(
    k: Array, v: Array, bias: Array, sink: Array, heads: int
) -> tuple[Array, Array, Array]:
    """A sink is one more key and value, of zeros, whose score is given for each head."""
    if sink.shape != (heads,):
        raise ValueError(f"head_sink must have shape [{heads}], not {list(sink.shape)}")
    scores = np.empty((len(k), heads, bias.shape[2], bias.shape[3] + 1), np.float32)
    scores[..., :-1], scores[..., -1] = bias, sink[:, None]
    k, v = (np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    return k, v, scores
