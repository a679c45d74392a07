"""Whether two values are the same, and if not, how they differ."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from modelkit.errors import BuildValueError, ModelkitError
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.tensors import decode_text
from modelkit.protos.types import type_of
from modelkit.verification.randomness import Chance
from modelkit.verification.report import Mismatch, spell_index

TOLERANCES = {
    "float64": (1e-8, 1e-10),
    "complex128": (1e-8, 1e-10),
    "float32": (1e-4, 1e-5),
    "complex64": (1e-4, 1e-5),
    "float16": (1e-2, 5e-3),
    "bfloat16": (5e-2, 2e-2),
}
"""The default `rtol` and `atol`. Any other type must match exactly."""

_CHUNK = 2**18
_SAMPLE = 2**12


class Comparer:
    """Compares our values with a peer's, and keeps count of what it has compared."""

    def __init__(self, rtol: float | None = None, atol: float | None = None) -> None:
        for name, given in (("rtol", rtol), ("atol", atol)):
            if given is not None and not (isinstance(given, Real) and 0 <= given < math.inf):
                raise BuildValueError(f"{name} is a finite number from 0 up, not {given!r}")
        self.rtol, self.atol = rtol, atol
        self.elements = 0
        """Those compared by value, without the NaNs."""
        self.random_elements = 0
        self.nans = 0
        self.largest = 0.0

    def compare(
        self, name: str, ours: Any, theirs: Any, chance: Chance = Chance.NONE
    ) -> Mismatch | None:
        if isinstance(ours, np.ndarray):
            return self._tensors(name, ours, theirs, chance)
        if isinstance(ours, list) and isinstance(theirs, list | tuple):
            if len(ours) != len(theirs) and chance < Chance.SHAPE:
                return Mismatch(name, f"the length is {len(ours)} against {len(theirs)}")
            pairs = list(enumerate(zip(ours, theirs, strict=False)))
        elif isinstance(ours, dict) and isinstance(theirs, Mapping):
            if unshared := sorted(map(repr, ours.keys() ^ theirs.keys())):
                return Mismatch(name, f"only one side has the key {unshared[0]}")
            pairs = [(key, (as_array(item), theirs[key])) for key, item in ours.items()]
        elif ours is None and theirs is None:
            return None
        else:
            return Mismatch(name, f"it is {_describe(ours)} against {_describe(theirs)}")
        for key, (item, other) in pairs:
            if found := self.compare(name, item, other, chance):
                return replace(found, message=f"in item {key!r}, {found.message}")
        return None

    def _tensors(self, name: str, ours: Array, given: Any, chance: Chance) -> Mismatch | None:
        theirs = _as_tensor(given, ours.dtype)
        if theirs is None:
            return Mismatch(name, f"it is {_describe(ours)} against {_describe(given)}")
        both = f"{_describe(ours)} against {_describe(theirs)}"
        if ours.dtype != theirs.dtype:
            return Mismatch(name, f"the dtype differs: {both}")
        if ours.ndim != theirs.ndim or (ours.shape != theirs.shape and chance < Chance.SHAPE):
            return Mismatch(name, f"the shape differs: {both}")
        if chance:
            nans = int(np.count_nonzero(ours != ours))
            self.random_elements += ours.size - nans
            self.nans += nans
            return None
        with np.errstate(all="ignore"):
            return self._values(name, ours, theirs)

    def _values(self, name: str, ours: Array, theirs: Array) -> Mismatch | None:
        a, b = ours.reshape(-1), theirs.reshape(-1)
        rtol, atol = self._tolerances(b)
        count, worst, place = 0, 0.0, 0
        for start in range(0, a.size, _CHUNK):
            excess = self._excess(a[start : start + _CHUNK], b[start : start + _CHUNK], rtol, atol)
            count += int(np.count_nonzero(excess > 0))
            if excess.max() > worst:
                worst, place = float(excess.max()), start + int(excess.argmax())
        if not count:
            return None
        index = tuple(map(int, np.unravel_index(place, ours.shape)))
        pair = a[place], b[place]
        shown = " against ".join(repr(x) if isinstance(x, str) else str(x) for x in pair)
        message = f"{count:,} of {a.size:,} elements differ, at worst" if index else "it is"
        message += f" {shown}"
        message += f" at {spell_index(index)}" if index else ""
        if kind_of(a.dtype) in "fc" and not np.isfinite(pair).all():
            message += " (NaNs and infinities must match)"
        elif rtol or atol:
            message += f" (rtol {rtol:.2g}, atol {atol:.2g})"
        return Mismatch(name, message, index, ours.item(place), theirs.item(place))

    def _tolerances(self, theirs: Array) -> tuple[float, float]:
        kind = kind_of(theirs.dtype)
        if kind not in "fc":  # A relative tolerance would let large indices be off by one.
            return 0.0, (self.atol or 0.0) if kind in "iu" else 0.0
        rtol, atol = TOLERANCES.get(theirs.dtype.name, (0.0, 0.0))
        if self.atol is None:
            # A sum of large terms that comes out near zero is only as exact as the terms.
            sizes = np.abs(_widened(theirs[:: 1 + theirs.size // _SAMPLE]))
            sizes = sizes[np.isfinite(sizes)]
            atol *= max(1.0, _typical(sizes))
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol

    def _excess(self, a: Array, b: Array, rtol: float, atol: float) -> Array:
        """By how much each element is out of tolerance."""
        kind = kind_of(a.dtype)
        self.elements += a.size
        if kind in "bO":
            return np.asarray(a != b, float)
        if kind in "iu":  # Subtract before widening, which would round large integers.
            a, b = (x.astype(np.uint64 if kind == "u" else np.int64) for x in (a, b))
            gap = (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64).astype(float)
            self.largest = max(self.largest, float(gap.max()))
            return np.asarray(gap - atol)
        a, b = _widened(a), _widened(b)
        finite, both_nan = np.isfinite(a) & np.isfinite(b), np.isnan(a) & np.isnan(b)
        nans = int(np.count_nonzero(both_nan))
        self.elements -= nans
        self.nans += nans
        gap = np.where(finite, np.abs(a - b), 0)
        self.largest = max(self.largest, float(gap.max()))
        unequal = np.where(both_nan | (a == b), 0, np.inf)
        return np.where(finite, gap - (atol + rtol * np.abs(b)), unequal)


def _typical(sizes: Array) -> float:
    """The median of the distinct sizes, so that a fill value such as -3e38 counts only once."""
    distinct = np.unique(sizes)
    return float(distinct[(distinct.size - 1) // 2]) if distinct.size else 0.0


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _as_tensor(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """A peer's value as a plain array. A Python scalar has no width, so it takes ours."""
    if isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic):
        own = np.asarray(value)
        is_alike = own.dtype.kind == kind_of(dtype).replace("u", "i")
        try:
            return as_array(value, dtype) if is_alike else own
        except ModelkitError:
            return own
    if not isinstance(value, str | bytes) and not hasattr(value, "__array__"):
        return None
    array = np.asarray(value)
    if array.dtype.kind in "OUST":
        items = array.astype(object).flat
        texts = [decode_text(item) if isinstance(item, bytes) else item for item in items]
        return np.fromiter(texts, object, array.size).reshape(array.shape)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        try:
            return str(type_of(value))
        except ModelkitError:
            return f"an array of {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"
