"""Element types, and what the namespace says about itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from modelkit.builder.numpy.core import as_dtype
from modelkit.builder.value import Device, Value
from modelkit.errors import BuildValueError
from modelkit.graph.draft import TRACING
from modelkit.protos.elements import kind_of
from modelkit.xp._calling import Array, DType

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}

STANDARD = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
STANDARD += ["float32", "float64", "complex64", "complex128"]

_Kind = DType | str | tuple[DType | str, ...]


class FloatLimits(NamedTuple):
    """What `finfo` gives. They are Python's numbers, which take the type of a value."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype[Any]


class IntegerLimits(NamedTuple):
    """What `iinfo` gives."""

    bits: int
    max: int
    min: int
    dtype: np.dtype[Any]


class Info:
    """The capabilities, devices and element types of the namespace."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device | str:
        """The graph under way or, where NumPy computes, its own device."""
        draft = TRACING.get()
        return Device(draft) if draft else "cpu"

    def devices(self) -> tuple[Device | str, ...]:
        return (self.default_device(),)

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, np.dtype[Any]]:
        names = {"real floating": float, "complex floating": complex}
        return {k: np.dtype(v) for k, v in (names | {"integral": int, "indexing": int}).items()}

    def dtypes(
        self, *, device: Device | None = None, kind: _Kind | None = None
    ) -> dict[str, np.dtype[Any]]:
        every = {name: np.dtype(name) for name in STANDARD}
        return {k: dtype for k, dtype in every.items() if kind is None or isdtype(dtype, kind)}


def can_cast(from_: DType | Array, to: DType, /) -> bool:
    """Whether one element type holds every value of another."""
    return np.can_cast(_dtype_in(from_), as_dtype(to))


def finfo(type: DType | Array, /) -> FloatLimits:
    """The limits of a floating-point type, or of the parts of a complex one."""
    info = ml_dtypes.finfo(_dtype_in(type))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatLimits._make([info.bits, *limits, info.dtype])


def iinfo(type: DType | Array, /) -> IntegerLimits:
    """The limits of an integer type."""
    info = ml_dtypes.iinfo(_dtype_in(type))
    return IntegerLimits(info.bits, int(info.max), int(info.min), info.dtype)


def isdtype(dtype: DType, kind: _Kind) -> bool:
    """Whether an element type is of a kind such as `"real floating"`, or of one of several."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise BuildValueError(f"a kind is one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return kind_of(np.dtype(dtype)) in _KINDS[kind]


def _dtype_in(item: DType | Array) -> np.dtype[Any]:
    return item.dtype if isinstance(item, Value | np.ndarray | np.generic) else as_dtype(item)
