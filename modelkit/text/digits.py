"""Long runs of float32 values as text, with NumPy working out the digits of all at once.

The text is the same as that of `floats.spell_floats`, which spells the few hard cases. Each value
becomes a row of 24 bytes, in which NUL stands for "no character":

    head: sign, leading zeros, first digit, point | eight more digits | exponent and ", "
"""

from __future__ import annotations

from functools import cache

import numpy as np

from modelkit.protos.elements import Array
from modelkit.text.floats import FLOAT32, spell_floats

_WORTHWHILE = 100
_LEAST_POWER = -46  # Tables by power of ten start here.
_POWERS = range(_LEAST_POWER, 41)
_DOUBT = 1e-6  # Well above the error of a scaled value, which is below 2**28 * 2**-51.


def join_floats(values: Array) -> str:
    """The literals for a flat array of floats, with commas between them."""
    if values.dtype != FLOAT32 or len(values) < _WORTHWHILE:
        return ", ".join(spell_floats(values))
    with np.errstate(invalid="ignore"):
        digits, power, is_hard = _shortest(values)
    rows = _lay_out(digits, power, np.signbit(values))
    if (hard := np.flatnonzero(is_hard)).size:
        distinct, which = np.unique(values.view(np.uint32)[hard], return_inverse=True)
        words = np.array([f"{word}, " for word in spell_floats(distinct.view(FLOAT32))], "S24")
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
