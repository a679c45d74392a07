"""Floats of every width, to the shortest decimals that read back exactly, and back."""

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


def format_floats(values: Array) -> list[str]:
    """The literals for a flat array. Each has a point or an exponent, or is a word."""
    if values.itemsize < 4:
        return list(_small_words(values.dtype)[bits_of(values)].tolist())
    words = list(
        map(repr, values.tolist()) if values.itemsize == 8 else map(format_float32, values)
    )
    if "nan" in words:
        for index in np.flatnonzero(np.isnan(values)):
            words[index] = _format_nan(int(bits_of(values)[index]), values.dtype)
    return words


def format_float32(value: np.float32) -> str:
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


def _format_nan(bits: int, dtype: DType) -> str:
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
                self._words[new] = self._format(new)
            self._known[new] = True
        return self._words[bits]

    def _format(self, bits: Array) -> Array:
        wide = bits.view(self._dtype).astype(np.float64)
        words = np.array(list(map(repr, wide.tolist())), object)
        for index in np.flatnonzero(np.isnan(wide)):
            words[index] = _format_nan(int(bits[index]), self._dtype)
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


# Long runs of float32 values as text, with NumPy working out the digits of all at once.
# The text is the same as that of `format_floats`, which formats the few hard cases. Each value
# becomes a row of 24 bytes, in which NUL stands for "no character":
#     head: sign, leading zeros, first digit, point | eight more digits | exponent and ", "

_WORTHWHILE = 100
_LEAST_POWER = -46  # Tables by power of ten start here.
_POWERS = range(_LEAST_POWER, 41)
_DOUBT = 1e-6  # Well above the error of a scaled value, which is below 2**28 * 2**-51.


def join_floats(values: Array) -> str:
    """The literals for a flat array of floats, with commas between them."""
    if values.dtype != FLOAT32 or len(values) < _WORTHWHILE:
        return ", ".join(format_floats(values))
    with np.errstate(invalid="ignore"):
        digits, power, is_hard = _shortest(values)
    rows = _lay_out(digits, power, np.signbit(values))
    if (hard := np.flatnonzero(is_hard)).size:
        distinct, which = np.unique(values.view(np.uint32)[hard], return_inverse=True)
        words = np.array([f"{word}, " for word in format_floats(distinct.view(FLOAT32))], "S24")
        rows[hard] = words.view("<u8").reshape(-1, 3)[which]
    return rows.tobytes().translate(None, b"\0")[:-2].decode()


def _shortest(values: Array) -> tuple[Array, Array, Array]:
    """Nine digits for each value, the power of ten of the first, and where those are not sure.

    Each value is scaled so that the decimals that read back as it span 1 to 10 units. At most one
    multiple of ten lies there. If one does it is the shortest, and else the nearest integer is.
    """
    tables, bits = _tables(), values.view(np.uint32)
    exponent = (bits >> 23).astype(np.intp) & 0xFF
    scaled = np.abs(values) * tables.scale.take(exponent)
    tens, units = np.rint(scaled * 0.1) * 10, np.rint(scaled)
    margin = tables.reach.take(exponent) - np.abs(tens - scaled)
    # Negated, so that the NaN scale of zeros, subnormals, infinities and NaNs makes them hard.
    is_hard = ~(np.abs(margin) > _DOUBT)
    is_hard |= np.abs(units - scaled) > tables.tie.take(exponent)
    is_hard |= bits << 9 == 0  # The float below a power of two is nearer than the one above.
    digits = np.fmax(units + (tens - units) * (margin > 0), 0).astype(np.int32)
    missing = (digits < 10**8).astype(np.intp) + (digits < 10**7)
    power = tables.power.take(exponent) - missing
    is_hard |= (power >= 8) & (power < 16)  # Written out in full, these need zeros added.
    return digits * tables.tens.take(missing), power, is_hard


def _lay_out(digits: Array, power: Array, is_negative: Array) -> Array:
    tables, rows = _tables(), np.empty((len(digits), 3), "<u8")
    first = digits // 10**8
    rest = digits - first * 10**8
    high = rest // 10**4
    low = rest - high * 10**4
    place = power - _LEAST_POWER
    rows[:, 0] = tables.heads.take(place * 40 + (first * 4 + (rest == 0) * 2 + is_negative))
    halves = rows.view("<u4")
    halves[:, 2] = tables.quads.take(high + (low == 0) * 10**4)
    halves[:, 3] = tables.quads[10**4 :].take(low)
    rows[:, 2] = tables.tails.take(place)
    if (large := np.flatnonzero((power > 0) & (power < 8))).size:
        # The point falls among the eight digits, and pushes the last of them into the tail.
        shift = power[large].astype(np.uint64) * 8
        whole = (1 << shift) - 1
        eight = rows[large, 1] | 0x3030303030303030 & (whole << 8 | 0xFF)  # Zeros up to ".0".
        rows[large, 1] = eight & whole | ord(".") << shift | (eight & ~whole) << 8
        rows[large, 2] |= eight >> 56
    return rows


class _Tables:
    def __init__(self) -> None:
        # By the exponent field of a float32.
        gap = 2.0 ** (np.arange(256) - 150)
        unit = np.floor(np.log10(gap)).astype(np.intp)
        self.scale = np.array([float(f"1e{-power}") for power in unit.tolist()])
        self.scale[[0, 255]] = np.nan
        self.reach = gap * self.scale / 2
        self.power = unit + 8
        # Scaling by 1 to 10**12 is exact, so a tie there is a true one and goes to the even digit.
        self.tie = np.where((unit >= -12) & (unit <= 0), 0.5, 0.5 - _DOUBT)

        self.tens = np.array([1, 10, 100], np.int32)
        quads = [f"{quad:04}" for quad in range(10**4)]
        self.quads = np.array(quads + [quad.rstrip("0") for quad in quads], "S4").view("<u4")
        heads = [
            sign + _head(power, first, is_alone)
            for power in _POWERS
            for first in range(10)
            for is_alone in (False, True)
            for sign in ("", "-")
        ]
        self.heads = np.array(heads, "S8").view("<u8")
        tails = ["\0, " if -4 <= power < 16 else f"e{power:+03}, " for power in _POWERS]
        self.tails = np.array(tails, "S8").view("<u8")


def _head(power: int, first: int, is_alone: bool) -> str:
    if -4 <= power < 0:
        return f"0.{first:0{-power}}"
    if power == 0:
        return f"{first}." + "0" * is_alone
    return f"{first}" if is_alone or 0 < power < 16 else f"{first}."


_tables = cache(_Tables)
