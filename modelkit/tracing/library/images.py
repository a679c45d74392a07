"""The compiled filters of `scipy.ndimage`, on which its own source builds the others.

An integer result is truncated, so a last bit can change it by one. Sums thus keep SciPy's order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from modelkit.builder.array_functions import implements
from modelkit.errors import UnsupportedError
from modelkit.tracing.library.decompositions import EPSILON

_PADDINGS: dict[str, Any] = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}


@implements("scipy.ndimage.correlate1d", traced=True, view=True)
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    input, weights = np.asarray(input), _doubles(weights)
    if weights.ndim != 1 or len(weights) < 1:
        raise RuntimeError("no filter weights given")
    size, middle, axis = len(weights), len(weights) // 2, normalize_axis_index(axis, input.ndim)
    x = _extended(input, [axis], [size], [origin], mode, cval)

    def tap(offset: Any) -> Any:
        return _window(x, [axis], [offset], input.shape)

    is_even = np.abs(weights - weights[::-1]).max() <= EPSILON
    is_odd = np.abs(weights + weights[::-1])[:middle].max(initial=0) <= EPSILON
    if size % 2 and (is_even or is_odd):
        total = tap(middle) * weights[middle]
        for i in range(middle):
            left, right = tap(i), tap(size - 1 - i)
            total = total + (left + right if is_even else left - right) * weights[i]
    else:
        total = tap(size - 1) * weights[-1]
        for i in range(size - 1):
            total = total + tap(i) * weights[i]
    return _stored(total, input, output)


def _over_runs(name: str, reduce: Callable[[Any, int], Any]) -> None:
    """Register a filter, given what it makes of each run of `size` along the last axis."""

    @implements(f"scipy.ndimage.{name}", traced=True, view=True)
    def apply(
        input: Any,
        size: int,
        axis: int = -1,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: int = 0,
    ) -> Any:
        input = np.asarray(input)
        if size < 1:
            raise RuntimeError("incorrect filter size")
        x = _extended(np.moveaxis(input, axis, -1), [-1], [size], [origin], mode, cval)
        return _stored(np.moveaxis(reduce(x, size), -1, axis), input, output)


def _running_mean(x: Any, size: int) -> Any:
    changes = np.concatenate([x[..., :size], x[..., size:] - x[..., :-size]], -1)
    return changes.cumsum(-1)[..., size - 1 :] / size


def _running_max(x: Any, size: int) -> Any:
    """Each step doubles the length of the runs."""
    done = 1
    while done < size:
        shift = min(done, size - done)
        x, done = np.maximum(x[..., :-shift], x[..., shift:]), done + shift
    return x


_over_runs("uniform_filter1d", _running_mean)
_over_runs("maximum_filter1d", _running_max)
_over_runs("minimum_filter1d", lambda x, size: -_running_max(-x, size))


def _with_kernel(name: str, is_mirrored: bool) -> None:
    @implements(f"scipy.ndimage.{name}", traced=True, view=True)
    def apply(
        input: Any,
        weights: Any,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
        *,
        axes: Any = None,
    ) -> Any:
        input, weights = np.asarray(input), _doubles(weights)
        axes = normalize_axis_tuple(range(input.ndim) if axes is None else axes, input.ndim)
        if weights.ndim != len(axes):
            raise RuntimeError("filter weights array has incorrect shape")
        if list(axes) != sorted(axes):
            raise UnsupportedError("axes out of order are not supported; sort them")
        origins = np.broadcast_to(origin, len(axes)).tolist()
        if is_mirrored:
            weights = np.flip(weights)
            origins = [n % 2 - 1 - at for n, at in zip(weights.shape, origins, strict=True)]
        x = _extended(input, axes, weights.shape, origins, mode, cval)
        total = np.zeros(input.shape)
        for i in range(weights.size):
            offsets = np.unravel_index(i, weights.shape)
            if abs(weights[offsets]) > EPSILON:
                total = total + _window(x, axes, offsets, input.shape) * weights[offsets]
        return _stored(total, input, output)


_with_kernel("correlate", is_mirrored=False)
_with_kernel("convolve", is_mirrored=True)


def _doubles(x: Any) -> Any:
    if np.iscomplexobj(x):
        raise UnsupportedError("complex values are not supported; filter .real and .imag apart")
    return np.asarray(x, np.float64)


def _extended(
    x: Any, axes: Sequence[int], sizes: Sequence[int], origins: Sequence[int], mode: str, cval: Any
) -> Any:
    """An image in float64, with all that a filter sees beyond its edges."""
    if mode not in _PADDINGS:
        raise RuntimeError("boundary mode not supported")
    widths = [(0, 0)] * x.ndim
    for axis, size, origin in zip(axes, sizes, origins, strict=True):
        before = size // 2 + origin
        if not 0 <= before < size:
            raise ValueError("invalid origin")
        widths[axis] = before, size - 1 - before
    if _PADDINGS[mode] == "constant" or x.size == 0:
        return np.pad(_doubles(x), widths, constant_values=cval)
    return np.pad(_doubles(x), widths, _PADDINGS[mode])


def _window(x: Any, axes: Sequence[int], offsets: Sequence[Any], shape: Sequence[Any]) -> Any:
    index = [slice(None)] * x.ndim
    for axis, offset in zip(axes, offsets, strict=True):
        index[axis] = slice(offset, offset + shape[axis])
    return x[tuple(index)].reshape(shape)


def _stored(result: Any, input: Any, output: Any) -> Any:
    """`output` is an array to write to, or an element type."""
    if not isinstance(output, np.ndarray):
        output = np.zeros(input.shape, input.dtype if output is None else output)
    if output.shape != input.shape:
        raise RuntimeError("output shape not correct")
    if np.float16 in (input.dtype, output.dtype):
        raise RuntimeError("array type float16 not supported")
    if output.dtype.kind in "biu" and output.dtype.itemsize < 8:
        result = result.astype(np.int64)  # What is out of range wraps round, as in C.
    output[...] = result.astype(output.dtype)
    return output
