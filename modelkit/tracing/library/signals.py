"""The compiled filters of `scipy.signal`, and the transforms of `scipy.fft` that it calls."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from modelkit.builder.array_functions import implements
from modelkit.builder.control import loop
from modelkit.errors import UnsupportedError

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

    # A list or an array that a `for` fills would take onnxruntime quadratic time.
    state, y = loop(step, state, trips=len(samples))
    y = y.astype(x.dtype).ravel()  # Without a trip, its type and its shape are not to be trusted.
    return np.moveaxis(y.reshape(samples.shape[:-1]), 0, -1), state
