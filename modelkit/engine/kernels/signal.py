"""Fourier transforms, and the windows and filters that go with them."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelkit.engine.checks import as_scalar, check_size, normal_axis
from modelkit.engine.registry import kernel
from modelkit.protos.arrays import round_floats
from modelkit.protos.elements import DTYPES, Array, element_code


@kernel("DFT", since=17, widen=True)
def dft(
    x: Array,
    dft_length: Array | None = None,
    axis_input: Array | None = None,
    *,
    axis: int = -2,
    inverse: int,
    onesided: int,
) -> Array:
    """The axis is an attribute at opset 17, whose default is 1, and an input from opset 20."""
    signal = _as_numbers(x)
    axis = normal_axis(axis if axis_input is None else as_scalar(axis_input, "axis"), x.ndim)
    if axis == signal.ndim:
        raise ValueError("the last axis holds real and imaginary parts, and cannot be transformed")
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = length if dft_length is None else as_scalar(dft_length, "dft_length")
    if length < 1:
        raise ValueError(f"the length of a transform must be positive, not {length}")
    check_size((*x.shape[:axis], length, *signal.shape[axis + 1 :]), np.complex128)
    if inverse and onesided:
        if x.shape[-1] != 2:
            raise ValueError("a one-sided inverse transform needs a complex input")
        return np.fft.irfft(signal, length, axis)[..., None].astype(x.dtype)
    transform = np.fft.ifft if inverse else _forward(signal, onesided)
    return _as_pairs(transform(signal, length, axis), x.dtype)


@kernel("STFT", since=17, widen=True)
def stft(
    x: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int,
) -> Array:
    if x.ndim not in (2, 3):
        raise ValueError("the signal must be [batch, length, 1] or [batch, length, 2]")
    signal = x if x.ndim == 2 else _as_numbers(x)  # PyTorch exports real signals with rank 2.
    step, available = as_scalar(frame_step, "frame_step"), x.shape[1]
    length = available if window is None else window.size
    length = length if frame_length is None else as_scalar(frame_length, "frame_length")
    if window is not None and window.shape != (length,):
        raise ValueError(f"the window must have shape [{length}], not {list(window.shape)}")
    if step < 1 or not 1 <= length <= available:
        raise ValueError(f"cannot cut {available} samples into frames of {length}, {step} apart")
    frames = np.lib.stride_tricks.sliding_window_view(signal, length, 1)[:, ::step]
    check_size(frames.shape, np.complex128)
    spectra = _forward(signal, onesided)(frames if window is None else frames * window)
    return _as_pairs(spectra, x.dtype)


def _forward(signal: Array, onesided: int) -> Any:
    if onesided and signal.dtype.kind == "c":
        raise ValueError("a one-sided transform needs a real input")
    return np.fft.rfft if onesided else np.fft.fft


def _as_numbers(x: Array) -> Array:
    """The last axis holds a real number, or the two parts of a complex one."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError("the input needs a signal axis, and a last axis of size 1 or 2")
    if x.shape[-1] == 2:
        x = np.ascontiguousarray(x).view(np.result_type(x.dtype, np.complex64))
    return x[..., 0]


def _as_pairs(numbers: Array, dtype: np.dtype[Any]) -> Array:
    return np.stack([numbers.real, numbers.imag], -1, dtype=dtype)


@kernel("HannWindow", since=17)
def hann_window(size: Array, *, periodic: int, output_datatype: int) -> Array:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@kernel("HammingWindow", since=17)
def hamming_window(
    size: Array,
    *,
    periodic: int,
    output_datatype: int,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
) -> Array:
    """Opset 29 made the coefficients attributes, with defaults other than these."""
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@kernel("BlackmanWindow", since=17)
def blackman_window(size: Array, *, periodic: int, output_datatype: int) -> Array:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


def _cosine_window(size: Array, periodic: int, element: int, *weights: float) -> Array:
    """In float64: the function bodies compute in float32, even for an output of double."""
    length = as_scalar(size, "size")
    check_size([length], np.float64)
    angles = 2 * np.pi * np.arange(length) / (length if periodic else length - 1)
    terms = [weight * np.cos(order * angles) for order, weight in enumerate(weights)]
    return _converted(np.sum(terms, 0), element)


@kernel("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int,
) -> Array:
    """The specification does not say where the corners of the triangles fall.

    They are where its conformance case has them: on whole bins, at n + 2 equal steps of the mel
    scale from the lower edge, which stop one step short of the upper edge.
    """
    bands, length = as_scalar(num_mel_bins, "num_mel_bins"), as_scalar(dft_length, "dft_length")
    rate, bins = as_scalar(sample_rate, "sample_rate"), length // 2 + 1
    low = float(as_scalar(lower_edge_hertz, "lower_edge_hertz"))
    high = float(as_scalar(upper_edge_hertz, "upper_edge_hertz"))
    check_size([bins, bands], np.float64)
    if rate < 1 or length < 1 or not 0 <= low <= high or high * (length + 1) // rate > bins:
        raise ValueError(f"the band from {low:g} to {high:g} Hz is not within the spectrum")
    hertz = np.geomspace(700 + low, 700 + high, bands + 2, endpoint=False) - 700
    corners = hertz * (length + 1) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offsets = np.arange(bins)[:, None] - peak
    widths = np.maximum(np.where(offsets < 0, peak - left, right - peak), 1)
    return _converted(np.maximum(1 - np.abs(offsets) / widths, 0), output_datatype)


def _converted(values: Array, element: int) -> Array:
    return round_floats(values, DTYPES[element_code(element)])
