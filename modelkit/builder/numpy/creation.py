"""New tensors: `np.zeros_like(x)`, and `np.full(shape, 0, like=x)` for sizes that are symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.calls.literals import DType, is_literal, literal_kind
from modelkit.builder.handles import Form
from modelkit.builder.memory import is_mutable
from modelkit.builder.numpy.core import (
    FLOAT64,
    INT64,
    as_dtype,
    cast,
    convert,
    has_rank,
    holds_values,
    length,
    lengths,
    node,
    refine,
    require,
    require_natural,
    require_rank,
    size_of,
    sizes,
    tensor,
)
from modelkit.builder.numpy.logic import inexact_operands, where
from modelkit.builder.numpy.shapes import broadcast_to, converted, expand_dims, moveaxis, with_rank
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.protos.elements import kind_of

LISTED_POSITIONS = 1024
"""A range of more numbers is computed by the graph, not stored in it."""


@implements(np.asarray, np.asanyarray, view=True)
def as_array(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Value:
    source = a if isinstance(a, Value) and is_mutable(a) else asarray(a, dtype).copy()
    result = converted(source, asarray(source, dtype), order, copy)
    result._form = Form.ARRAY if result is not a else result._form
    return result


@implements(np.array, view=True)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = None, ndmin: int = 0
) -> Value:
    x = as_array(object, dtype, order, copy=copy)
    return with_rank(x, ndmin) if ndmin else x


implements(np.ascontiguousarray, view=True)(
    lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1)
)
implements(np.asfortranarray, view=True)(
    lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1)
)


def asarray(a: Any, dtype: Any = None) -> Value:
    """Unlike an operand, what is given here takes NumPy's default types, and converts freely."""
    wanted = None if dtype is None else as_dtype(dtype)
    if not holds_values(a):
        try:
            return tensor(np.asarray(a, dtype if dtype is str else wanted))
        except ValueError as error:
            raise BuildValueError(str(error)) from None
        except (TypeError, OverflowError) as error:
            raise BuildTypeError(str(error)) from None
    if wanted is not None and isinstance(a, list | tuple):
        return tensor([asarray(item, dtype) for item in a])
    is_float = is_literal(a) and literal_kind(a) == "f"
    is_checked = wanted is not None and wanted.kind in "iu"  # A symbol must not wrap round.
    x = tensor(a, FLOAT64 if is_float else wanted if is_checked else None)
    return x if wanted is None else convert(x, dtype)


@implements(np.full, order="C", zero_d=True)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    return broadcast_to(asarray(fill_value, dtype), shape)


@implements(np.full_like, order="K", zero_d=True)
def full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    fill = asarray(fill_value, a.dtype if dtype is None else dtype)
    if shape is not None:
        return broadcast_to(fill, shape)
    if has_rank(a) and (fill.ndim or all(isinstance(size, int) for size in sizes(a))):
        return broadcast_to(fill, a.shape)
    return node("Expand", fill, node("Shape", a, once=True))


def _filler(make: Callable[..., Any]) -> Callable[..., Value]:
    return lambda shape, dtype=float: full(shape, make((), as_dtype(dtype or float)))


def _filler_like(make: Callable[..., Any]) -> Callable[..., Value]:
    def fill(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
        dtype = a.dtype if dtype is None else as_dtype(dtype)
        return full_like(a, make((), dtype), dtype, shape=shape)

    return fill


def zeros(shape: Any, dtype: DType) -> Any:
    """As `np.zeros`, but a string's zero is the empty string."""
    return np.full(shape, "", object) if dtype.kind == "O" else np.zeros(shape, dtype)


implements(np.zeros, np.empty, order="C", zero_d=True)(_filler(zeros))
implements(np.ones, order="C", zero_d=True)(_filler(np.ones))
implements(np.zeros_like, np.empty_like, order="K", zero_d=True)(_filler_like(zeros))
implements(np.ones_like, order="K", zero_d=True)(_filler_like(np.ones))


@implements(np.arange)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Value:
    if stop is None:
        start, stop = None, start
    bounds = [0 if start is None else start, stop, 1 if step is None else step]
    error = ZeroDivisionError if all(map(is_literal, bounds)) else ValueError
    require(bounds[2] != 0, error, "the step cannot be zero")
    if not holds_values(bounds) and (stop - bounds[0]) / bounds[2] <= LISTED_POSITIONS:
        return asarray(np.arange(*bounds, dtype=None if dtype is None else as_dtype(dtype)))
    is_float = any(literal_kind(bound) == "f" for bound in bounds)
    wide = FLOAT64 if is_float else INT64
    limits = [cast(tensor(bound, wide), wide) for bound in bounds]
    for limit in limits:
        require_rank(limit, 0, 0)
    first, last, stride = limits
    if is_float:  # Range adds its step again and again, and so gathers errors.
        count = cast(node("Ceil", (last - first) / stride), INT64)
        result = cast(node("Range", 0, count, 1), wide) * (first + stride - first) + first
    else:
        result = node("Range", *limits)
    return result if dtype is None else cast(result, as_dtype(dtype))


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    first, last = inexact_operands(start, stop)
    num, span = length(num, "num"), last - first
    require_natural(num, "num")
    places = expand_dims(arange(num), range(1, 1 + span.ndim))
    steps = tensor(num - bool(endpoint), INT64)
    step = span / cast(np.maximum(steps, 1), span.dtype)  # type: ignore[arg-type]
    result = cast(places, span.dtype) * step + first
    if endpoint:
        result = where((places == steps) & (steps > 0), last, result)
    if dtype is not None:
        is_whole = kind_of(as_dtype(dtype)) in "iu"
        result = cast(node("Floor", result) if is_whole else result, as_dtype(dtype))
    result = moveaxis(result, 0, axis)
    return (result, where(steps > 0, step, np.nan)) if retstep else result


@implements(np.eye, order="C")
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Value:
    rows, columns = _grid(N, M, k)
    return cast(rows == columns, as_dtype(dtype))


@implements(np.identity, order="C")
def identity(n: Any, dtype: Any = float) -> Value:
    return eye(n, dtype=dtype)


@implements(np.tri, order="C")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Value:
    height, width = lengths([N, N if M is None else M], "a size")
    rows, columns = _grid(np.maximum(height, 0), np.maximum(width, 0), k)
    return cast(rows >= columns, as_dtype(dtype))


def positions(count: Any, first: Any = 0) -> Value:
    """`count` integers from `first`. Even a known count is a Range, which keeps the model small."""
    return refine(node("Range", first, first + count, 1), [size_of(count)])


def _grid(height: Any, width: Any, offset: Any) -> tuple[Value, Value]:
    """A column and a row of numbers that are equal on the diagonal at an offset."""
    height, width = lengths([height, height if width is None else width], "a size")
    for size in (height, width):
        require_natural(size, "a size")
    return expand_dims(positions(height, length(offset, "k")), 1), positions(width)
