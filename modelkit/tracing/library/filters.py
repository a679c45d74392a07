"""The compiled filters and transforms of `scipy.signal`, `scipy.fft` and `scipy.ndimage`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from modelkit.builder.array_functions import implements
from modelkit.builder.control import loop
from modelkit.errors import UnsupportedError
from modelkit.tracing.library.decompositions import EPSILON

# The compiled filters of `scipy.signal`, and the transforms of `scipy.fft` that it calls.

_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


@implements("scipy.signal.lfilter", traced=True)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    b, a, x = np.atleast_1d(b), np.atleast_1d(a), np.asarray(x)
    if b.ndim != 1 or a.ndim != 1 or len(b) == 0 or len(a) == 0:
        raise ValueError("the coefficients must be vectors that are not empty")
    dtype, order = _float_type(b, a, x, zi), max(len(a), len(b)) - 1
    b, a, x = b.astype(dtype), a.astype(dtype), np.moveaxis(x.astype(dtype), axis, -1)
    state = np.zeros((*x.shape[:-1], order), dtype)
    if zi is not None:
        if np.ndim(zi) != x.ndim or np.shape(zi)[axis] != order:
            raise ValueError("Unexpected shape for zi")
        state[...] = np.moveaxis(zi, axis, -1)
    if len(a) == 1:
        y, state = _convolve(b / a[0], x, state, has_state=zi is not None)
    elif a[0] == 0:
        raise ValueError("the first coefficient of the denominator must not be 0")
    else:
        b, a = (np.pad(part / a[0], (0, order + 1 - len(part))) for part in (b, a))
        y, state = _recur(b, a, x, state)
    y = np.moveaxis(y, -1, axis)
    return y if zi is None else (y, np.moveaxis(state, -1, axis))


@implements("scipy.signal.sosfilt", traced=True)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos, x = np.atleast_2d(sos), np.asarray(x)
    if sos.ndim != 2 or sos.shape[1] != 6:
        raise ValueError("sos array must be shape (n_sections, 6)")
    if (sos[:, 3] != 1).any():
        raise ValueError("sos[:, 3] should be all ones")
    dtype, axis = _float_type(sos, x, zi), axis % x.ndim
    sos, y = sos.astype(dtype), np.moveaxis(x.astype(dtype), axis, -1)
    states = np.zeros((len(sos), *y.shape[:-1], 2), dtype)
    if zi is not None:
        if np.moveaxis(zi, axis + 1, -1).shape != states.shape:
            raise ValueError("Invalid zi shape")
        states[...] = np.moveaxis(zi, axis + 1, -1)
    for i in range(len(sos)):
        y, states[i] = _recur(sos[i, :3], sos[i, 3:], y, states[i])
    y = np.moveaxis(y, -1, axis)
    return y if zi is None else (y, np.moveaxis(states, -1, axis + 1))


@implements("scipy.signal.convolve2d", traced=True)
def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    x, kernel = np.asarray(in1), np.asarray(in2)
    if x.ndim != 2 or kernel.ndim != 2:
        raise ValueError("convolve2d inputs must both be 2-D arrays")
    if mode not in ("full", "same", "valid") or boundary not in _BOUNDARIES:
        raise UnsupportedError(f"mode={mode!r} with boundary={boundary!r} is not supported")
    dtype = np.result_type(x, kernel)
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    if mode != "valid":
        widths = [
            (n - 1, n - 1) if mode == "full" else (n // 2, (n - 1) // 2) for n in kernel.shape
        ]
        options: Any = {"constant_values": fillvalue} if boundary == "fill" else {}
        x = np.pad(x, widths, _BOUNDARIES[boundary], **options)  # type: ignore[call-overload]
    elif len(x) < len(kernel) or x.shape[1] < kernel.shape[1]:
        x, kernel = kernel, x
    return np.tensordot(sliding_window_view(x, kernel.shape), kernel[::-1, ::-1])


def _as_numpys(name: str) -> None:
    """The first four arguments are NumPy's. The others only say how to do the work."""

    @implements(f"scipy.fft.{name}", traced=True)
    def transform(x: Any, *args: Any, **options: Any) -> Any:
        kept = {k: v for k, v in options.items() if k not in ("overwrite_x", "workers", "plan")}
        return getattr(np.fft, name)(x, *args[:3], **kept)


for _name in ("fft", "ifft", "rfft", "irfft"):
    for _axes in ("", "2", "n"):
        _as_numpys(_name + _axes)


@implements(
    "scipy.fft._pocketfft.pypocketfft.good_size",
    "scipy.fft._duccfft.pyduccfft.good_size",
    traced=True,
)
def next_fast_len(target: Any, real: bool = False) -> Any:
    """The next length that has only small factors. SciPy's public name is a cache of this."""
    if target < 0:
        raise ValueError("Target length must be positive")
    while True:
        rest = target
        for prime in (2, 3, 5) if real else (2, 3, 5, 7, 11):
            while rest > 1 and rest % prime == 0:
                rest //= prime
        if rest <= 1:
            return target
        target += 1


def _float_type(*items: Any) -> Any:
    dtype = np.result_type(*[np.asarray(item).dtype for item in items if item is not None])
    if dtype not in (np.float32, np.float64):
        raise UnsupportedError(f"a filter in {dtype} is not supported; use float32 or float64")
    return dtype


def _convolve(b: Any, x: Any, state: Any, has_state: bool) -> tuple[Any, Any]:
    """A filter without feedback, which needs no loop."""
    length, order, batch = x.shape[-1], len(b) - 1, [(0, 0)] * (x.ndim - 1)
    full = sliding_window_view(np.pad(x, [*batch, (order, order)]), len(b), -1) @ b[::-1]
    if has_state:
        full = full + np.pad(state, [*batch, (0, length)])
    return full[..., :length].reshape(x.shape), full[..., length:].reshape(state.shape)


def _recur(b: Any, a: Any, x: Any, state: Any) -> tuple[Any, Any]:
    """The transposed direct form II, a sample at a time."""
    forward, backward, zero = b[1:], a[1:], np.zeros_like(state[..., :1])
    first, samples = b[0], np.moveaxis(x, -1, 0)[..., None]

    def step(i: Any, delays: Any) -> tuple[Any, Any]:
        sample = np.take(samples, i, 0)
        y = delays[..., :1] + first * sample
        return np.concatenate([delays[..., 1:], zero], -1) + sample * forward - y * backward, y

    state, y = loop(step, state, trips=len(samples))
    y = y.astype(x.dtype).ravel()  # Without a trip, its type and its shape are not to be trusted.
    return np.moveaxis(y.reshape(samples.shape[:-1]), 0, -1), state


# The compiled filters of `scipy.ndimage`, on which its own source builds the others.
# An integer result is truncated, so a last bit can change it by one. Sums thus keep SciPy's order.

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
