"""NonMaxSuppression: keep the best box, drop those that overlap it too much, and repeat."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from modelkit.engine.checks import as_scalar
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array

_BLOCK = 128
"""This many candidates are compared with each other at once."""


@kernel("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("boxes must be [batches, n, 4] and scores [batches, classes, n]")
    limit = 0 if max_boxes is None else as_scalar(max_boxes, "max_output_boxes_per_class")
    overlap = 0.0 if iou_threshold is None else as_scalar(iou_threshold, "iou_threshold")
    floor = -np.inf if score_threshold is None else as_scalar(score_threshold, "score_threshold")
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, not {overlap}")
    one, other = np.split(np.ascontiguousarray(boxes.mT), 2, 1)
    if center_point_box:
        one, other = one - other / 2, one + other / 2
    low, high = np.minimum(one, other), np.maximum(one, other)
    tables = np.concatenate([low, high, (high - low).prod(1, keepdims=True)], 1)
    selected = [np.empty((0, 3), np.int64)]
    for batch, label in np.ndindex(scores.shape[:2]) if limit > 0 else ():
        kept = _survivors(tables[batch], _ranked(scores[batch, label], floor), limit, overlap)
        rows = np.empty((len(kept), 3), np.int64)
        rows[:, 0], rows[:, 1], rows[:, 2] = batch, label, kept
        selected.append(rows)
    return np.concatenate(selected)


def _ranked(scores: Array, floor: float) -> Iterator[Array]:
    """Blocks of candidates, best first. The first few are often enough, so the rest sort later."""
    candidates = (scores >= floor).nonzero()[0]
    parts = [candidates]
    if len(candidates) > 8 * _BLOCK:
        values = scores[candidates]
        are_best = values >= np.partition(values, -2 * _BLOCK)[-2 * _BLOCK]
        parts = [candidates[are_best], candidates[~are_best]]
    for part in parts:
        ranked = part[(-scores[part]).argsort(kind="stable")]
        yield from (ranked[start : start + _BLOCK] for start in range(0, len(ranked), _BLOCK))


def _survivors(table: Array, blocks: Iterator[Array], limit: int, overlap: float) -> list[int]:
    """`table` has a column for each box: its two low edges, its two high edges, and its area."""
    kept: list[int] = []
    winners = table[:, :0]
    for block in blocks:
        if kept:
            block = block[~_overlapping(table.take(block, 1), winners, overlap).any(1)]
        columns = table.take(block, 1)
        pairs = _overlapping(columns, columns, overlap)
        np.fill_diagonal(pairs, False)
        dropped = np.zeros(len(block), bool)
        for i in np.flatnonzero(pairs.any(1)).tolist():
            if not dropped[i]:
                dropped |= pairs[i]
        chosen = ~dropped
        kept += block[chosen].tolist()
        if len(kept) >= limit:
            break
        winners = np.concatenate([winners, columns[:, chosen]], 1)
    return kept[:limit]


def _overlapping(a: Array, b: Array, overlap: float) -> Array:
    """Which pairs overlap too much. Two empty boxes give NaN, and both stay."""
    a, b = a[:, :, None], b[:, None]
    sides = np.minimum(a[2:4], b[2:4])
    sides -= np.maximum(a[:2], b[:2])
    np.maximum(sides, 0, out=sides)
    shared = sides[0] * sides[1]
    too_much: Array = shared / (a[4] + b[4] - shared) > overlap
    return too_much
