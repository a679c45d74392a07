"""Attention as onnxruntime's optimizer and the builders of language models write it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.engine.binding import widened
from modelkit.engine.checks import as_scalar, check_broadcasts_to, check_size
from modelkit.engine.kernels.attention import after_past, attend, by_heads, packed, rotary_embedding
from modelkit.engine.kernels.contrib.fused import plus, with_omitted
from modelkit.engine.kernels.contrib.quantized import prepare_integer_product
from modelkit.engine.kernels.normalization import rms_scaled
from modelkit.engine.kernels.products import matmul
from modelkit.engine.registry import Constants, Run, kernel, kernel_factory
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.elements import Array

_kernel = partial(kernel, domain=MICROSOFT, widen=True)


@_kernel("MultiHeadAttention")
def multi_head_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    mask_filter_value: float,
    num_heads: int,
    scale: float | None,
    unidirectional: int,
) -> tuple[Array, ...]:
    if past_length is not None or cache_indirection is not None:
        raise ValueError("a past that shares its buffer with the present is not supported")
    if k is None and v is None and q.ndim == 5 and q.shape[3] == 3:
        q, k, v = (packed(x) for x in q.transpose(3, 0, 2, 1, 4))
    elif k is not None and v is None and k.ndim == 5 and k.shape[3] == 2:
        k, v = (packed(x) for x in k.transpose(3, 0, 2, 1, 4))
    if k is None or v is None or q.ndim != 3:
        raise ValueError("it needs a query of rank 3, a key and a value, or those packed in rank 5")
    if bias is not None:
        q_bias, k_bias, v_bias = np.split(bias, [q.shape[2], 2 * q.shape[2]])
        q = plus(q, q_bias, "the bias of the query")
        if k.ndim == 3:  # Keys and values that come by heads are from a cache, and have theirs.
            k, v = plus(k, k_bias, "the bias of the key"), plus(v, v_bias, "the bias of the value")
    q, k, v = (by_heads(x, num_heads, "num_heads") for x in (q, k, v))
    new_keys = k.shape[2]
    k, v = after_past(k, v, past_key, past_value)
    shape = (*q.shape[:3], k.shape[2])
    check_size(shape, np.float32)
    added = (
        None if mask is None else np.where(_unmasked(mask, shape), 0, np.float32(mask_filter_value))
    )
    if unidirectional and shape[2] > 1:
        visible = np.tri(shape[2], shape[3], shape[3] - new_keys, bool)
        added = np.where(visible, 0 if added is None else added, np.finfo(np.float32).min)
    if attention_bias is not None:
        check_broadcasts_to(attention_bias, shape, "attention_bias")
        added = attention_bias if added is None else added + attention_bias
    y, stages = attend(q, k, v, added, scale or None)
    return packed(y), k, v, stages[2].astype(q.dtype, copy=False)


def _unmasked(mask: Array, shape: tuple[int, ...]) -> Array:
    """Which scores a mask keeps. It holds ones and zeros, or each sequence's end and start."""
    batch, places = shape[0], np.arange(shape[3])
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch, 3 * batch + 2):
        starts = mask[batch:, None] if len(mask) == 2 * batch else 0
        mask = (places >= starts) & (places < mask[:batch, None])
    if mask.ndim not in (2, 3):
        raise ValueError(f"a mask of shape {list(mask.shape)} does not fit a batch of {batch}")
    kept: Array = np.expand_dims(mask, (1, 2) if mask.ndim == 2 else 1) > 0
    check_broadcasts_to(kept, shape, "the mask")
    return kept


@_kernel("Attention")
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_length: Array | None = None,
    *,
    mask_filter_value: float,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None,
    scale: float | None,
    unidirectional: int,
    outputs: int,
) -> tuple[Array, ...]:
    """`past_length` counts only for a shared buffer, which is refused by its attribute."""
    return _self_attention(
        plus(matmul(x, weights), bias, "the bias"),
        qkv_hidden_sizes,
        mask,
        attention_bias,
        past,
        outputs,
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )


@kernel_factory("QAttention", domain=MICROSOFT, widen=True)
def prepare_quantized_attention(
    *,
    constants: Constants,
    mask_filter_value: float,
    num_heads: int,
    scale: float | None,
    unidirectional: int,
    outputs: int,
) -> Run:
    known = with_omitted(constants, 8)
    product = prepare_integer_product(constants=[None, known[1], None, None, None, known[7]])
    options = {"mask_filter_value": mask_filter_value, "num_heads": num_heads}
    options |= {"unidirectional": unidirectional}

    def run(x: Array, w: Array, bias: Array, x_scale: Array, w_scale: Array, *rest: Any) -> Any:
        mask, x_zero, w_zero, past = with_omitted(rest, 4)
        projected = product(x, w, x_scale, w_scale, x_zero, w_zero, bias)
        return _self_attention(projected, None, mask, None, past, outputs, scale=scale, **options)

    return run


def _self_attention(
    projected: Array,
    sizes: list[int] | None,
    mask: Array | None,
    attention_bias: Array | None,
    past: Array | None,
    outputs: int,
    **options: Any,
) -> tuple[Array, ...]:
    """Attention of Q, K and V that lie side by side. Its past and present stack K and V."""
    if projected.ndim != 3:
        raise ValueError("the input must have rank 3, and the weights rank 2")
    sizes = sizes or [projected.shape[2] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != projected.shape[2]:
        raise ValueError(f"the {projected.shape[2]} columns of the weights are not {sizes}")
    if past is not None and (past.ndim != 5 or len(past) != 2):
        raise ValueError("past must have shape [2, batch, heads, sequence, size]")
    q, k, v = np.split(projected, np.cumsum(sizes[:2]), 2)
    y, k, v, _ = multi_head_attention(
        q, k, v, None, mask, attention_bias, *(() if past is None else past), **options
    )
    return (y,) if outputs == 1 else (y, np.stack([k, v]))


@kernel("RotaryEmbedding", domain=MICROSOFT, fresh=True)
def rotate(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int,
    num_heads: int = 0,
    rotary_embedding_dim: int,
) -> Array:
    """One position stands for a run that starts there. The caches may tell the size of a head."""
    if x.ndim not in (3, 4) or cos.ndim != 2 or sin.shape != cos.shape or not cos.size:
        raise ValueError("the input must have rank 3 or 4, and the caches must be equal matrices")
    if positions.size == 1 and positions.ndim < 2:
        positions = positions.item() + np.arange(x.shape[-2])[None]
    outside = positions[(positions < 0) | (positions >= len(cos))]
    if outside.size:
        raise ValueError(f"position {outside[0]} is out of bounds for caches of {len(cos)}")
    width = rotary_embedding_dim or 2 * cos.shape[1]
    return rotary_embedding(
        x,
        cos[:, : width // 2],
        sin[:, : width // 2],
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // width,
        rotary_embedding_dim=width,
    )


# GroupQueryAttention: causal attention, rotary embedding and the upkeep of a key-value cache.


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
