"""The array API's Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from modelkit.builder.value import Device, Value
from modelkit.xp._calling import (
    Array,
    Axes,
    DType,
    Length,
    call,
    create,
    described,
    refusing,
)

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

_Norm = Literal["backward", "ortho", "forward"]


class _AlongAxis(Protocol):
    def __call__(
        self, x: Array, /, *, n: Length | None = None, axis: int = -1, norm: _Norm = "backward"
    ) -> Value: ...


class _OverAxes(Protocol):
    def __call__(
        self,
        x: Array,
        /,
        *,
        s: Sequence[Length] | None = None,
        axes: Sequence[int] | None = None,
        norm: _Norm = "backward",
    ) -> Value: ...


def _along_axis(function: Any) -> _AlongAxis:
    def apply(
        x: Array, /, *, n: Length | None = None, axis: int = -1, norm: _Norm = "backward"
    ) -> Value:
        return call(function, x, n, axis, norm)

    return described(apply, function)


def _over_axes(function: Any) -> _OverAxes:
    def apply(
        x: Array,
        /,
        *,
        s: Sequence[Length] | None = None,
        axes: Sequence[int] | None = None,
        norm: _Norm = "backward",
    ) -> Value:
        return call(function, x, s, axes, norm)

    return described(apply, function)


fft = _along_axis(np.fft.fft)
ifft = _along_axis(np.fft.ifft)
rfft = _along_axis(np.fft.rfft)
irfft = _along_axis(np.fft.irfft)
hfft = _along_axis(np.fft.hfft)
ihfft = _along_axis(np.fft.ihfft)
fftn = _over_axes(np.fft.fftn)
ifftn = _over_axes(np.fft.ifftn)
rfftn = _over_axes(np.fft.rfftn)
irfftn = _over_axes(np.fft.irfftn)


def fftfreq(
    n: Length, /, *, d: float = 1.0, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """The frequency of each bin of `fft`."""
    frequencies = create(np.fft.fftfreq, device, n, d)
    return frequencies if dtype is None else frequencies.astype(dtype)


def rfftfreq(
    n: Length, /, *, d: float = 1.0, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """The frequency of each bin of `rfft`."""
    frequencies = create(np.fft.rfftfreq, device, n, d)
    return frequencies if dtype is None else frequencies.astype(dtype)


def fftshift(x: Array, /, *, axes: Axes | None = None) -> Value:
    """Move the frequency zero to the middle."""
    return call(np.fft.fftshift, x, axes)


def ifftshift(x: Array, /, *, axes: Axes | None = None) -> Value:
    """Undo `fftshift`."""
    return call(np.fft.ifftshift, x, axes)


if not TYPE_CHECKING:
    __getattr__ = refusing("mk.xp.fft", __all__, {})
