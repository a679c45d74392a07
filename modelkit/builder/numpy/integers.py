"""Integer sums, products and powers that are exact, and wrap round.

onnxruntime takes ReduceSum, ReduceProd and Pow through float64.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.builder.calls.literals import dtype_of
from modelkit.builder.control import loop, scan
from modelkit.builder.numpy.core import (
    INT64,
    cast,
    has_rank,
    is_positive,
    kind,
    known_values,
    length,
    length_at,
    node,
    refine,
    require,
    require_natural,
    sizes,
)
from modelkit.builder.numpy.logic import where
from modelkit.builder.numpy.shapes import broadcast_arrays, expand_dims, moveaxis, ravel, with_rank
from modelkit.builder.value import Value

_UNROLLED = 8
"""So many factors are multiplied one by one, which inference can follow too."""

_MOST_ELEMENTS = 2**37
"""What a tensor of unknown size is taken to have, so that sums of 16 bits are exact in float64."""


def integer_reduction(op_type: str, x: Value, axes: list[int] | None, keepdims: bool) -> Value:
    """ReduceSum or ReduceProd."""
    result = cast(x, INT64)
    if _fits_a_double(op_type, x, axes):
        return cast(node(op_type, result, axes=axes, keepdims=int(keepdims)), x.dtype)
    along = _sum_along if op_type == "ReduceSum" else _product_along
    if axes is None:
        result = along(ravel(result), 0)
        return cast(with_rank(result, x.ndim) if keepdims else result, x.dtype)
    for axis in axes if len(axes) == 1 else sorted((i % x.ndim for i in axes), reverse=True):
        result = along(result, axis)
    return cast(expand_dims(result, axes) if keepdims else result, x.dtype)


def integer_power(base: Value, exponent: Value) -> Value:
    known, is_single = known_values(exponent), has_rank(exponent) and not exponent.ndim
    if kind(exponent) == "i" and is_single:
        require_natural(length(exponent, "an exponent"), "the power of an integer")
    elif kind(exponent) == "i":
        require(exponent >= 0, ValueError, "the power of an integer cannot be negative")
    if known and is_single:
        return _repeated_product(base, known[0])
    if known_values(base) == (2,) and not base.ndim:
        return 1 << exponent

    def step(_: Value, state: Any) -> tuple[Any, None]:
        product, square, rest = state
        return (where(rest % 2 == 1, product * square, product), square * square, rest // 2), None

    base, exponent = broadcast_arrays(base, exponent)
    start = base * 0 + 1, base, exponent
    (result, _, _), _ = loop(step, start, until=lambda state: np.all(state[2] <= 0))
    return refine(result, sizes(base))


def _repeated_product(base: Value, count: int) -> Value:
    if count <= 1:
        return base if count else base * 0 + 1
    half = _repeated_product(base, count // 2)
    return half * half * base if count % 2 else half * half


def _fits_a_double(op_type: str, x: Value, axes: list[int] | None) -> bool:
    """Whether a result is below 2**53, going by the narrowest type that `x` was cast from."""
    narrowest, slot = x.dtype, x._slot
    while slot.node and slot.node.key == ("", "Cast", "") and slot.node.inputs[0]:
        slot = slot.node.inputs[0]
        if (dtype := dtype_of(slot)) is None or not np.can_cast(dtype, narrowest):
            break
        narrowest = dtype
    bits = 0 if narrowest.kind == "b" else 8 * narrowest.itemsize
    shape = sizes(x) if has_rank(x) else ()
    reduced = [size for i, size in enumerate(shape) if axes is None or i in axes] or [None]
    count = math.prod(size if isinstance(size, int) else _MOST_ELEMENTS for size in reduced)
    count = min(count, _MOST_ELEMENTS)
    return count << bits <= 2**53 if op_type == "ReduceSum" else count * bits <= 53


def _sum_along(x: Value, axis: int) -> Value:
    if not is_positive(length_at(x, axis)):
        x = _with_neutral("ReduceSum", x, axis)
    return node("Gather", node("CumSum", x, axis), -1, axis=axis)


def _product_along(x: Value, axis: int) -> Value:
    count = length_at(x, axis)
    if isinstance(count, int) and 0 < count <= _UNROLLED:
        first, *others = (node("Gather", x, i, axis=axis) for i in range(count))
        return math.prod(others, start=first)
    factors = moveaxis(_with_neutral("ReduceProd", x, axis), axis, 0)
    product, _ = scan(lambda a, b: (a * b, None), factors[0], factors)
    return refine(product, sizes(factors)[1:])


def _with_neutral(op_type: str, x: Value, axis: int) -> Value:
    """With the result for no elements in front, so that the axis is not empty."""
    neutral = node(op_type, node("Slice", x, [0], [0], [axis]), axes=[axis], keepdims=1)
    return node("Concat", neutral, x, axis=axis)
