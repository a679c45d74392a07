"""Layer normalizations, alone and fused with the sums before them."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.engine.binding import widened
from modelkit.engine.checks import check_channels
from modelkit.engine.kernels.contrib.fused import plus
from modelkit.engine.kernels.contrib.quantized import dequantized
from modelkit.engine.kernels.normalization import layer_normalization, rms_scaled, stashed
from modelkit.engine.registry import kernel
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.elements import DTYPES, Array


@kernel("ImageScaler", widen=True, fresh=True)
def image_scaler(x: Array, *, bias: list[float] | None, scale: float) -> Any:
    check_channels(x)
    if bias and len(bias) != x.shape[1]:
        raise ValueError(f"bias must have a value for each of the {x.shape[1]} channels")
    return x * scale + np.array(bias or 0, x.dtype).reshape(-1, *[1] * (x.ndim - 2))


@kernel("LayerNormalization", since=1, fresh=True)
def early_layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, ...]:
    """Before it was standard, the result had the type of the scale."""
    y, *statistics = layer_normalization(
        stashed(x, stash_type), scale, bias, axis=axis, epsilon=epsilon, stash_type=stash_type
    )
    return y.astype(scale.dtype, copy=False), *statistics


@kernel("SimplifiedLayerNormalization", fresh=True)
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, Array]:
    y, root = rms_scaled(x, scale, axis, epsilon, stash_type)
    return y.astype(scale.dtype, copy=False), (1 / root).astype(DTYPES[stash_type])


@kernel("SkipLayerNormalization", domain=MICROSOFT, widen=True)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float,
) -> tuple[Array, ...]:
    total = plus(plus(x, skip, "skip"), bias, "the bias")
    return *layer_normalization(total, gamma, beta, axis=-1, epsilon=epsilon), total


@kernel("SkipSimplifiedLayerNormalization", domain=MICROSOFT, widen=True)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float
) -> tuple[Array, ...]:
    """Nothing is centred, so the mean is zero."""
    total = plus(plus(x, skip, "skip"), bias, "the bias")
    y, root = rms_scaled(total, gamma, -1, epsilon, TensorProto.FLOAT)
    return y, np.zeros_like(root), 1 / root, total


@kernel("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float,
    mask_index_type: int | None,
) -> tuple[Array, ...]:
    """It widens only the rows that it looks up. `mask_index_type` changes no result."""
    rows = _embeddings(ids, position_ids, segment_ids, words, positions, segments)
    y, lengths, total = _normalized_sum(list(map(widened, rows)), gamma, beta, mask, epsilon)
    return y.astype(words.dtype, copy=False), lengths, total.astype(words.dtype, copy=False)


@kernel("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    ids: Array, segment_ids: Array | None, *inputs: Any, epsilon: float
) -> tuple[Array, ...]:
    """Three tables, gamma and beta; then the mask; then the scales and zero points of the five."""
    *tables, gamma, beta, mask = inputs[:6]
    parts = [*_embeddings(ids, None, segment_ids, *tables), gamma, beta]
    *rows, gamma, beta = (
        None if part is None else dequantized(part, scale, zero_point)
        for part, scale, zero_point in zip(parts, inputs[6:11], inputs[11:], strict=True)
    )
    return _normalized_sum(rows, gamma, beta, mask, epsilon)


def _embeddings(
    ids: Array, position_ids: Array | None, segment_ids: Array | None, *tables: Array | None
) -> list[Array | None]:
    """The rows of the tables of words, positions and segments."""
    if ids.ndim != 2:
        raise ValueError(f"input_ids must have rank 2, not {ids.ndim}")
    if (segment_ids is None) != (tables[2] is None):
        raise ValueError("segment_ids and segment_embedding must be given together")
    indices = ids, np.arange(ids.shape[1]) if position_ids is None else position_ids, segment_ids
    return list(map(_rows, tables, indices, ("word", "position", "segment")))


def _rows(table: Array | None, ids: Array | None, kind: str) -> Array | None:
    if table is None or ids is None:
        return None
    if table.ndim != 2:
        raise ValueError(f"{kind}_embedding must have rank 2, not {table.ndim}")
    outside = ids[(ids < 0) | (ids >= len(table))]
    if outside.size:
        raise ValueError(f"index {outside[0]} is out of bounds for {len(table)} {kind} embeddings")
    return table.take(ids, 0)


def _normalized_sum(
    rows: list[Any], gamma: Any, beta: Any, mask: Array | None, epsilon: float
) -> tuple[Array, Array, Array]:
    """The result, the number of tokens in each sequence, and the sum itself."""
    total = plus(plus(rows[0], rows[1], "the positions"), rows[2], "the segments")
    if mask is not None and mask.shape != total.shape[:2]:
        raise ValueError("mask must have the shape of input_ids")
    lengths = np.zeros(len(total)) if mask is None else (mask == 1).sum(1)
    y = layer_normalization(total, gamma, beta, axis=-1, epsilon=epsilon)[0]
    return y, lengths.astype(np.int32), total
