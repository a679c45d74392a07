"""Floats of every width, to the shortest decimals that read back exactly, and back again."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from decimal import Decimal
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.protos.arrays import round_floats
from modelkit.protos.elements import Array

DType = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)


class BadNumber(Exception):
    """The literal at `index` is not a value of the type."""

    def __init__(self, index: int, reason: str) -> None:
        self.index = index
        self.reason = reason


def bits_of(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def spell_floats(values: Array) -> list[str]:
    """The literals for a flat array. Each has a point or an exponent, or is a word."""
    if values.itemsize < 4:
        return list(_small_words(values.dtype)[bits_of(values)].tolist())
    words = list(map(repr, values.tolist()) if values.itemsize == 8 else map(spell_float32, values))
    if "nan" in words:
        for index in np.flatnonzero(np.isnan(values)):
            words[index] = _spell_nan(int(bits_of(values)[index]), values.dtype)
    return words


def spell_float32(value: np.float32) -> str:
    """The literal for a float32, in the layout of Python's `repr`. Every NaN gives `nan`."""
    return repr(float(np.format_float_scientific(value)))


def read_floats(words: Sequence[str], dtype: DType) -> Array:
    """The values nearest to some literals, ties to even. One that overflows is a `BadNumber`."""
    try:
        wide = np.array(list(map(float, words)))
    except ValueError:
        wide = np.array([_wide(word) for word in words])
    with np.errstate(all="ignore"):
        values = wide if dtype.itemsize == 8 else _narrow(wide, words, dtype)
        unusual = ~((np.abs(wide) < _overflow(dtype)) & np.isfinite(values))
    for index in np.flatnonzero(unusual).tolist():
        word = words[index].lower()
        if "nan" in word:
            bits_of(values)[index] = _read_nan(word, dtype, index)
        elif "inf" not in word or float(values[index]) != wide[index]:
            raise BadNumber(index, "is out of range")
    return values


def read_float32(word: str) -> float:
    """One literal as the value of a float field. This is `read_floats`, without NumPy's costs."""
    if word[-1].isdigit() and ((wide := float(word)) == 0 or 1e-37 < abs(wide) < 1e38):
        (bits,) = struct.unpack("<Q", struct.pack("<d", wide))
        if bits & 0x1FFFFFFF != 0x10000000:  # Not halfway between two float32 values.
            return wide
    return float(read_floats([word], FLOAT32)[0])


def _wide(word: str) -> float:
    return float({"true": "1", "false": "0"}.get(word, word.partition("(")[0]))


def _narrow(wide: Array, words: Sequence[str], dtype: DType) -> Array:
    """Round to `dtype`. A float64 that lies halfway between two values may itself be rounded,
    so there the literal decides."""
    values = round_floats(wide, dtype)
    below = round_floats(np.nextafter(wide, -np.inf), dtype)
    above = round_floats(np.nextafter(wide, np.inf), dtype)
    is_split = bits_of(below) != bits_of(above)
    for index in np.flatnonzero(is_split & np.isfinite(wide) & (wide != 0)).tolist():
        exact, rounded = Decimal(words[index]), Decimal.from_float(wide[index])
        is_halfway = bits_of(wide)[index] & 0xFFFF == 0  # Not just next to halfway.
        if is_halfway and exact != rounded:
            values[index] = above[index] if exact > rounded else below[index]
    return values


@cache
def _overflow(dtype: DType) -> float:
    """Where overflow starts in the types that saturate. The others overflow to inf or NaN."""
    info = ml_dtypes.finfo(dtype)
    return math.inf if info.bits >= 8 else float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)


@cache
def _plain_nans(dtype: DType) -> dict[str, int]:
    """The bits that `nan` and `-nan` stand for, if the type has a NaN."""
    with np.errstate(invalid="ignore"):
        nans = np.array([math.nan, -math.nan]).astype(dtype)
    return dict(zip(("nan", "-nan"), bits_of(nans).tolist(), strict=True)) if nans[0] != 0 else {}


def _spell_nan(bits: int, dtype: DType) -> str:
    plain = (word for word, known in _plain_nans(dtype).items() if known == bits)
    return next(plain, f"nan({bits:#x})")


def _read_nan(word: str, dtype: DType, index: int) -> int:
    if not _plain_nans(dtype):
        raise BadNumber(index, "is out of range")
    if not word.endswith(")"):
        return _plain_nans(dtype)[word.lstrip("+")]
    bits = int(word[4:-1], 16)
    if bits >> 8 * dtype.itemsize == 0:
        value = np.array(bits, f"u{dtype.itemsize}").view(dtype)
        with np.errstate(invalid="ignore"):
            if np.isnan(value):
                return bits
    raise BadNumber(index, "is not a NaN")


class _SmallWords:
    """The literals of a type of 16 bits or fewer, by bit pattern, each worked out once."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self._words = np.empty(256**dtype.itemsize, object)
        self._known = np.zeros(len(self._words), bool)

    def __getitem__(self, bits: Array) -> Array:
        new = np.unique(bits[~self._known[bits]])
        if new.size:
            with np.errstate(all="ignore"):
                self._words[new] = self._spell(new)
            self._known[new] = True
        return self._words[bits]

    def _spell(self, bits: Array) -> Array:
        wide = bits.view(self._dtype).astype(np.float64)
        words = np.array(list(map(repr, wide.tolist())), object)
        for index in np.flatnonzero(np.isnan(wide)):
            words[index] = _spell_nan(int(bits[index]), self._dtype)
        pending = np.flatnonzero(np.isfinite(wide) & (wide != 0))
        for places in range(5):
            # Next to a power of two the nearest decimal may miss, where the one beyond it fits.
            for push in (0, 0.5):
                step = 10 ** (np.floor(np.log10(np.abs(wide[pending]))) - places)
                aims = wide[pending] + np.copysign(push * step, wide[pending])
                tried = np.array([float(f"{aim:.{places}e}") for aim in aims.tolist()])
                fits = bits_of(round_floats(tried, self._dtype)) == bits[pending]
                fits &= np.abs(tried) < _overflow(self._dtype)
                for index, value in zip(pending[fits].tolist(), tried[fits].tolist(), strict=True):
                    words[index] = min(words[index], repr(value), key=len)  # 448.0, not 450.0
                pending = pending[~fits]
        return words


_small_words = cache(_SmallWords)
