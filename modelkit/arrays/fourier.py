"""`np.fft`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.arrays.arithmetic import divide
from modelkit.arrays.complex_values import Complex, as_complex, on_complex, require_real
from modelkit.arrays.core import (
    FLOAT64,
    axes_in,
    axis_in,
    cast,
    draft,
    kind,
    length,
    lengths,
    listed,
    node,
    refine,
    require,
    require_choice,
    require_rank,
    size_of,
    sizes,
)
from modelkit.arrays.creation import positions, stack
from modelkit.arrays.logic import where
from modelkit.arrays.shapes import reshape
from modelkit.arrays.transcendental import cos, sin
from modelkit.arrays.widening import in_full_precision
from modelkit.builder.array_functions import implements, is_complex
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError, BuildValueError, UnsupportedError
from modelkit.ops import dims

_DFT_OPSET = 17

_Transform = Callable[..., Any]


def _registered(*functions: Any) -> Callable[[_Transform], _Transform]:
    return lambda transform: on_complex(*functions)(implements(*functions)(transform))


def _along_an_axis(function: Any) -> Callable[[_Transform], _Transform]:
    """Register a transform of the last axis, which gives its result and the signal's length."""
    is_inverse = function.__name__.startswith("i")

    def register(transform: _Transform) -> _Transform:
        def apply(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
            require_choice("norm", norm, (None, "backward", "ortho", "forward"))
            x: Any = _as_signal(a)
            require_rank(x, 1)
            axis = axis_in(x, axis)
            result, n = transform(np.moveaxis(x, axis, -1), n if n is None else length(n, "n"))
            if norm == "ortho":
                result = result * n**-0.5
            elif (norm == "forward") != is_inverse:
                result = result * (1 / n)
            return np.moveaxis(result, -1, axis)

        return _registered(function)(apply)

    return register


@_along_an_axis(np.fft.fft)
def fft(x: Value, n: Any) -> tuple[Value, Any]:
    x = _resized(x, n)
    return _dft(x), x.shape[-1]


@_along_an_axis(np.fft.ifft)
def ifft(x: Value, n: Any) -> tuple[Value, Any]:
    x = _resized(x, n)
    return _dft(x.conj()).conj(), x.shape[-1]


@_along_an_axis(np.fft.rfft)
def rfft(x: Value, n: Any) -> tuple[Value, Any]:
    if is_complex(x):
        raise BuildTypeError("it takes real values; use np.fft.fft for complex ones")
    x = _resized(x, n)
    return _dft(x, is_half=True), x.shape[-1]


@_along_an_axis(np.fft.ihfft)
def ihfft(x: Value, n: Any) -> tuple[Value, Any]:
    return rfft(x, n).conj(), x.shape[-1] if n is None else n


@_along_an_axis(np.fft.hfft)
def hfft(x: Value, n: Any) -> tuple[Value, Any]:
    """A bin between the first and the middle one counts twice, as it stands for its mirror too."""
    n = _checked(2 * (x.shape[-1] - 1) if n is None else n)
    bins = positions(n // 2 + 1)
    half = _resized(x, n // 2 + 1)
    doubled = half * cast(where((bins == 0) | (bins * 2 == n), 1, 2), half.real.dtype)
    return _dft(_resized(doubled, n)).real, n


@_along_an_axis(np.fft.irfft)
def irfft(x: Value, n: Any) -> tuple[Value, Any]:
    n = 2 * (x.shape[-1] - 1) if n is None else n
    return hfft(x.conj(), n), n


def _over_axes(each: _Transform, last: _Transform, default: Any) -> _Transform:
    def apply(a: Any, s: Any = None, axes: Any = default, norm: Any = None) -> Any:
        x = _as_signal(a)
        if axes is None:
            axes = range(-len(s), 0) if s is not None else range(x.ndim)
        axes = [axis_in(x, axis) for axis in listed(axes)]
        if not axes:
            raise UnsupportedError("a transform of no axes is not supported; leave it out")
        counts = [None] * len(axes) if s is None else lengths(s, "a size")
        if len(counts) != len(axes):
            raise BuildValueError(f"s has {len(counts)} sizes for {len(axes)} axes")
        counts = [
            x.shape[axis] if isinstance(n, int) and n == -1 else n
            for n, axis in zip(counts, axes, strict=True)
        ]
        steps = list(zip([*[each] * (len(axes) - 1), last], counts, axes, strict=False))
        # The real side of a real transform is its first step, and its inverse's last.
        for transform, n, axis in steps if last is irfft else reversed(steps):
            x = transform(x, n, axis, norm)
        return x

    return apply


for _each, _last, _name in (
    (fft, fft, "fft"),
    (ifft, ifft, "ifft"),
    (fft, rfft, "rfft"),
    (ifft, irfft, "irfft"),
):
    _registered(getattr(np.fft, f"{_name}n"))(_over_axes(_each, _last, None))
    _registered(getattr(np.fft, f"{_name}2"))(_over_axes(_each, _last, (-2, -1)))


def _shifter(way: int) -> _Transform:
    def shift(x: Value, axes: Any = None) -> Any:
        for axis in range(x.ndim) if axes is None else axes_in(x, axes):
            x = np.roll(x, way * (x.shape[axis] // 2), axis)  # type: ignore[assignment]
        return x

    return shift


_registered(np.fft.fftshift)(_shifter(1))
_registered(np.fft.ifftshift)(_shifter(-1))


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0) -> Value:
    n = _checked(length(n, "n"))
    bins = positions(n)
    return divide(cast(where(bins < (n + 1) // 2, bins, bins - n), FLOAT64), n * d)


@implements(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0) -> Value:
    n = _checked(length(n, "n"))
    return divide(cast(positions(n // 2 + 1), FLOAT64), n * d)


def _as_signal(a: Any) -> Value:
    if is_complex(a):
        return as_complex(a)[0]
    x = require_real(a)
    return in_full_precision(x) if kind(x) == "f" else cast(x, FLOAT64)


def _checked(n: Any) -> Any:
    require(n > 0, ValueError, "a transform needs at least 1 point")
    return n


def _resized(x: Any, n: Any) -> Any:
    """With its last axis cut, or padded with zeros, to this length."""
    size = x.shape[-1]
    _checked(size if n is None else n)
    if n is None or (size_of(n) == size_of(size) and size_of(n) is not None):
        return x
    if is_complex(x):
        return Complex(_resized(x.real, n), _resized(x.imag, n))
    shape = (*sizes(x)[:-1], size_of(n))
    if not dims.at_most(size_of(n), size_of(size)):
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, np.maximum(n - size, 0))])
    return refine(x[..., :n], shape)


def _dft(x: Value, *, is_half: bool = False) -> Complex:
    """The forward transform of the last axis, unscaled."""
    *batch, n = x.shape
    count = n // 2 + 1 if is_half else n
    if draft().opset < _DFT_OPSET:  # A product with the transform's matrix.
        turns = positions(n)[:, None] * positions(count) % n
        angles = cast(turns, FLOAT64) * (-2 * math.pi / n)
        matrix = Complex(cast(cos(angles), x.real.dtype), cast(sin(angles), x.real.dtype))
        return x @ matrix  # type: ignore[return-value]
    pairs = stack([x.real, x.imag] if is_complex(x) else [x], -1)
    rows = pairs if len(batch) == 1 else reshape(pairs, [math.prod(batch), n, pairs.shape[-1]])
    # At other lengths than powers of two, onnxruntime's float32 loses up to four digits.
    is_power_of_two = isinstance(n, int) and n.bit_count() == 1
    signal = rows if is_power_of_two else cast(rows, FLOAT64)
    spectrum = cast(node("DFT", signal, axis=1, onesided=int(is_half)), rows.dtype)
    spectrum = refine(spectrum, [sizes(rows)[0], size_of(count), 2])
    if len(batch) != 1:
        spectrum = reshape(spectrum, [*batch, count, 2])
    return Complex(spectrum[..., 0], spectrum[..., 1])
