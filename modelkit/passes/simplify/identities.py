"""The simplifications that are ordinary rules. They hold for NaN, infinities and -0.0 too."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from modelkit.builder.value import Value
from modelkit.passes.rules.rules import Rule
from modelkit.protos.elements import DTYPES, kind_of
from modelkit.protos.types import TensorType, has_kind


def _two_transposes(x: Value, *, first: list[int], second: list[int]) -> Value:
    return x.Transpose(perm=first).Transpose(perm=second)


def _one_transpose(x: Value, *, first: list[int] | None, second: list[int] | None) -> Value:
    if first is None and second is None:
        return x
    backwards = list(range(len(first or second or ())))[::-1]
    return x.Transpose(perm=[(first or backwards)[axis] for axis in second or backwards])


def _loses_nothing(x: Value, *, first: int, second: int) -> bool:
    """Whether the first of two casts keeps every value, and the second then does what it would."""
    if not isinstance(x.type, TensorType) or not {x.type.element, first, second} <= DTYPES.keys():
        return False
    source, middle, target = x.dtype, DTYPES[first], DTYPES[second]
    # A float that an integer type cannot hold does not wrap around, as an integer does.
    may_wrap = kind_of(source) != "f" and kind_of(middle) == "f" and kind_of(target) in "iu"
    is_plain = kind_of(target) in "biuf" and (not may_wrap or _holds(target, source))
    return is_plain and _holds(middle, source)


def _holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    kinds = kind_of(wide) + kind_of(narrow)
    if kinds == "ff":
        return wide.itemsize > narrow.itemsize > 1
    if kinds in ("fi", "fu"):
        return wide.itemsize > 1 and ml_dtypes.iinfo(narrow).bits <= ml_dtypes.finfo(wide).nmant + 1
    if set(kinds) <= set("iu"):
        outer, inner = ml_dtypes.iinfo(wide), ml_dtypes.iinfo(narrow)
        return bool(outer.min <= inner.min and inner.max <= outer.max)
    return kinds in ("ib", "ub") or (kinds == "fb" and wide.itemsize > 1)


def _same(x: Value) -> Value:
    return x


RULES = [
    Rule(lambda x: x.Mul(1), _same),
    Rule(lambda x: x.Div(1), _same),
    Rule(lambda x: x.Pow(1), _same, where=lambda x: has_kind(x.type, "f")),
    Rule(lambda x: x.And(True), _same),
    Rule(lambda x: x.Or(False), _same),
    Rule(lambda x: x.Neg().Neg(), _same),
    Rule(lambda x: x.Not().Not(), _same),
    Rule(lambda x: x.Relu().Relu(), lambda x: x.Relu()),
    Rule(lambda c, a, b: c.Not().Where(a, b), lambda c, a, b: c.Where(b, a)),
    Rule(_two_transposes, _one_transpose),
    Rule(
        lambda x, *, first, second: x.Cast(to=first).Cast(to=second),
        lambda x, *, first, second: x.Cast(to=second),
        where=_loses_nothing,
    ),
]
