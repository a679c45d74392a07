"""Sliding windows, convolution and correlation."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.control import cond
from modelkit.builder.handles import Layout
from modelkit.builder.numpy.core import (
    FLOAT32,
    array_operands,
    axis_in,
    cast,
    kind,
    lengths,
    listed,
    node,
    refine,
    require,
    require_choice,
    require_natural,
    require_rank,
    size_of,
)
from modelkit.builder.numpy.creation import full_like, positions
from modelkit.builder.numpy.indexing import along, flip, getitem
from modelkit.builder.numpy.keys import WHOLE, parse
from modelkit.builder.numpy.logic import where
from modelkit.builder.numpy.rearranging import pad
from modelkit.builder.numpy.reductions import require_elements
from modelkit.builder.numpy.shapes import moveaxis, refuse_overlap, with_rank
from modelkit.builder.value import Value
from modelkit.builder.views import Back, View
from modelkit.errors import BuildValueError

_Axis = tuple[int, Value, Any]
"""An axis, where each of the windows along it starts, and their width."""


class _Windows(View):
    """Every window. In NumPy they cost nothing, so `[::hop]` must not gather them all first."""

    __slots__ = ("_axes",)

    def __init__(self, source: Value, axes: list[_Axis], back: Back | None) -> None:
        forward = partial(_gather, axes=axes)
        super().__init__(forward(source), source, forward, back, Layout.UNKNOWN)
        self._axes = axes

    def __getitem__(self, index: Any) -> Value:
        return self._draft.lower(self._select, index)

    def _select(self, index: Any) -> Value:
        parts = parse(self, index)
        cuts = {p.axis: p.key for p in parts if p.kind == "slice"}
        axes = [(at, starts[cuts.get(at, WHOLE)], width) for at, starts, width in self._axes]
        done = {axis for axis, _, _ in axes}
        rest = tuple(
            ... if p.kind == "gap" else WHOLE if p.kind == "slice" and p.axis in done else p.key
            for p in parts
        )
        if all(key is ... or key is WHOLE for key in rest):
            return _Windows(self._parent, axes, self._back)
        return getitem(_Windows(self._parent, axes, self._back), rest)


@implements(np.lib.stride_tricks.sliding_window_view, view=True)
def sliding_window_view(
    x: Value, window_shape: Any, axis: Any = None, *, writeable: bool = False
) -> Value:
    widths, back = lengths(window_shape, "a window's size"), refuse_overlap if writeable else None
    axes = list(range(x.ndim)) if axis is None else [axis_in(x, at) for at in listed(axis)]
    if len(axes) != len(widths):
        raise BuildValueError(f"{len(widths)} sizes of a window do not match {len(axes)} axes")
    pending: list[_Axis] = []
    for at, width in zip(axes, widths, strict=True):
        if any(at == other for other, _, _ in pending):
            x, pending = _Windows(x, pending, back), []
        count = x.shape[at] - width + 1
        require_natural(width, "a window's size")
        require(count > 0, ValueError, f"a window of {width} does not fit axis {at}")
        pending.append((at, node("Range", 0, count, 1), width))
    return _Windows(x, pending, back)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Value:
    x, kernel = _vectors(a, v)
    return _correlate(x, flip(kernel), mode, is_mirrored=False)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Value:
    x, kernel = _vectors(a, v)
    return _correlate(x, kernel, mode, is_mirrored=True)


def _gather(x: Value, axes: list[_Axis]) -> Value:
    for axis, starts, width in axes:
        windows = node("Gather", x, starts[:, None] + positions(width), axis=axis)
        x = moveaxis(windows, axis + 1, -1)
    return x


def _vectors(a: Any, v: Any) -> list[Value]:
    vectors = [with_rank(x, 1) for x in array_operands(a, v)]
    for x in vectors:
        require_rank(x, 1, 1)
        require_elements(x, 0)
    return vectors


def _correlate(x: Value, kernel: Value, mode: str, is_mirrored: bool) -> Value:
    """Every overlap, and of those the ones that the mode keeps."""
    require_choice("mode", mode, ("full", "same", "valid"))
    [n], [m] = x.shape, kernel.shape
    padded = pad(x, m - 1)

    def with_zeros() -> Value:
        if x.dtype == FLOAT32:  # onnxruntime has no other kernel for Conv.
            return node("Conv", padded[None, None], kernel[None, None])[0, 0]
        wide = [value.astype(np.int64) if kind(x) == "b" else value for value in (padded, kernel)]
        return cast(sliding_window_view(wide[0], m) @ wide[1], x.dtype)

    def without_zeros() -> Value:
        """The padding would make NaN of a weight that is not finite."""
        is_inside = sliding_window_view(pad(full_like(x, True, bool), m - 1), m)
        return where(is_inside, sliding_window_view(padded, m) * kernel, 0).sum(-1)

    known = kernel.const_value
    is_finite = kind(x) != "f" or np.isfinite(kernel if known is None else known).all()
    full = refine(cond(is_finite, with_zeros, without_zeros), [size_of(n + m - 1)])
    shorter, longer = np.minimum(n, m), np.maximum(n, m)
    if mode != "same":
        return along(full, 0, shorter - 1, longer) if mode == "valid" else full
    # NumPy correlates with the longer one first, and mirrors the result if it had to swap them.
    start = (shorter - 1 + (np.minimum(longer - n, 1) if is_mirrored else 0)) // 2
    return refine(along(full, 0, start, start + longer), [size_of(longer)])
