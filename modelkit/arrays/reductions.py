"""Sums, means and extremes, over whole axes or as running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.arrays.arithmetic import integer_reduction
from modelkit.arrays.core import (
    BOOL,
    FLOAT64,
    INT64,
    array_operands,
    as_dtype,
    axes_in,
    axis_in,
    cast,
    compared,
    draft,
    has_rank,
    holds_values,
    integer,
    is_positive,
    kind,
    length_at,
    node,
    refine,
    require,
    require_rank,
    sizes,
    tensor,
    truth,
)
from modelkit.arrays.creation import asarray, concatenate, full
from modelkit.arrays.indexing import WHOLE, along, flat_unless
from modelkit.arrays.logic import isclose, isnan, maximum, minimum, where
from modelkit.arrays.shapes import broadcast_to, expand_dims, moveaxis, permute, require_broadcast
from modelkit.arrays.widening import compute, in_full_precision
from modelkit.builder.array_functions import implements
from modelkit.builder.calls.append import DType, literal_kind
from modelkit.builder.control import scan
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError, UnsupportedError
from modelkit.infer.call import format_sizes
from modelkit.infer.facts import clash
from modelkit.ops.schemas import find_operator


def reduce(op_type: str, x: Value, axis: Any, keepdims: bool) -> Value:
    """One of ONNX's reductions, for which no axes would mean all of them."""
    if has_rank(x) and x.ndim == 0 and isinstance(axis, int) and axis in (0, -1):
        return x
    axes = None if axis is None else sorted(axes_in(x, axis))
    if axes == [] or (has_rank(x) and x.ndim == 0):
        return x
    if op_type in ("ReduceSum", "ReduceProd") and kind(x) in "biu":
        return integer_reduction(op_type, x, axes, bool(keepdims))
    return compute(op_type, x, axes=axes, keepdims=int(bool(keepdims)))


def accumulator(x: Any, dtype: Any) -> Value:
    """An operand in the type that NumPy sums it in."""
    x = tensor(x)
    if dtype is not None:
        return cast(x, as_dtype(dtype))
    widest = {"b": INT64, "i": INT64, "u": np.dtype(np.uint64)}
    return cast(x, widest.get(kind(x), x.dtype))


@implements(np.sum, order="K")
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    if _are_sizes(a) and (axis, dtype, keepdims) == (None, None, False) and where is True:
        a = sum(a)
    total = reduce("ReduceSum", _masked(accumulator(a, dtype), where, False), axis, keepdims)
    return total if initial is None else total + asarray(initial, total.dtype)


@implements(np.prod, order="K")
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    if _are_sizes(a) and (axis, dtype, keepdims) == (None, None, False) and where is True:
        a = math.prod(a)
    total = reduce("ReduceProd", _masked(accumulator(a, dtype), where, True), axis, keepdims)
    return total if initial is None else total * asarray(initial, total.dtype)


@implements(np.max, np.amax, order="K")
def max_(
    a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Value:
    return _extreme("ReduceMax", tensor(a), axis, keepdims, initial, where)


@implements(np.min, np.amin, order="K")
def min_(
    a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Value:
    return _extreme("ReduceMin", tensor(a), axis, keepdims, initial, where)


@implements(np.ptp, order="K")
def ptp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return max_(a, axis, keepdims=keepdims) - reduce("ReduceMin", a, axis, keepdims)


@implements(np.count_nonzero, order="K")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    return sum_(truth(a), axis, keepdims=keepdims)


@implements(np.any, order="K")
def any_(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    return cast(sum_(truth(a), axis, keepdims=keepdims, where=where), BOOL)


@implements(np.all, order="K")
def all_(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    return sum_(~truth(a), axis, keepdims=keepdims, where=where) == 0


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    return all_(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Value:
    a, b = compared(a1, a2)
    if a.ndim != b.ndim or any(map(clash, sizes(a), sizes(b))):
        return tensor(False)
    # The sizes may still differ when the model runs, so compare what both have.
    common = tuple(slice(np.minimum(m, n)) for m, n in zip(a.shape, b.shape, strict=True))
    x, y = a[common], b[common]
    is_equal = all_((x == y) | isnan(x) & isnan(y) if equal_nan else x == y)
    return is_equal & all_(node("Shape", a) == node("Shape", b)) if a.ndim else is_equal


@implements(np.mean, order="K")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Value:
    x = _for_statistics(a, dtype)
    if where is True and (not has_rank(x) or is_positive(_count(x, axis))):
        return reduce("ReduceMean", x, axis, keepdims)
    # The mean of nothing is NaN, where ReduceMean leaves it undefined.
    total = sum_(in_full_precision(x), axis, keepdims=keepdims, where=where)
    if where is True:
        return cast(total / _count(x, axis), x.dtype)
    count = sum_(broadcast_to(truth(where), x.shape), axis, keepdims=keepdims)
    return cast(total / cast(count, total.dtype), x.dtype)


@implements(np.var, order="K")
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    correction: Any = None,
) -> Value:
    x = _for_statistics(a, dtype)
    return cast(_variance(x, axis, ddof if correction is None else correction, keepdims), x.dtype)


@implements(np.std, order="K")
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    correction: Any = None,
) -> Value:
    x = _for_statistics(a, dtype)
    variance = _variance(x, axis, ddof if correction is None else correction, keepdims)
    return cast(node("Sqrt", variance), x.dtype)


@implements(np.average, order="K")
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total = tensor(_count(tensor(a), axis), result.dtype)
    else:
        x, w = (_for_statistics(value, None) for value in array_operands(a, weights))
        if kind(tensor(a)) != "f":
            x, w = cast(x, FLOAT64), cast(w, FLOAT64)
        w = _aligned_weights(x, w, axis)
        total = sum_(w, axis, keepdims=keepdims)
        require(total != 0, ZeroDivisionError, "the weights sum to zero")
        result = sum_(x * w, axis, keepdims=keepdims) / total
    return (result, broadcast_to(total, result.shape)) if returned else result


@implements(np.nansum, order="K")
def nansum(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return sum_(replace_nan(a, 0), axis, dtype, keepdims=keepdims)


@implements(np.nanprod, order="K")
def nanprod(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return prod(replace_nan(a, 1), axis, dtype, keepdims=keepdims)


@implements(np.nanmean, order="K")
def nanmean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    x = _for_statistics(a, dtype)
    total = nansum(in_full_precision(x), axis, keepdims=keepdims)
    return cast(total / sum_(~isnan(x), axis, total.dtype, keepdims=keepdims), x.dtype)


@implements(np.nanmax, order="K")
def nanmax(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _extreme_of_numbers("ReduceMax", a, axis, keepdims, -np.inf)


@implements(np.nanmin, order="K")
def nanmin(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _extreme_of_numbers("ReduceMin", a, axis, keepdims, np.inf)


def replace_nan(a: Any, number: float) -> Value:
    x = tensor(a)
    return where(isnan(x), number, x) if kind(x) == "f" else x


def require_elements(x: Value, axis: Any, error: type[Exception] = ValueError) -> None:
    if has_rank(x):
        counts = [x.shape[i] for i in _reduced_axes(x, axis)] if x.ndim else []
    else:
        counts = [x.size] if axis is None else [length_at(x, i) for i in axes_in(x, axis)]
    for count in counts:
        if not is_positive(count):
            require(count > 0, error, "an array has no elements to choose from")


def _are_sizes(a: Any) -> bool:
    """Whether it is a shape, whose sum and product inference can follow as Python computes them."""
    is_whole = isinstance(a, list | tuple) and literal_kind(a) == "i"
    return is_whole and all(isinstance(x, int | Symbol) for x in a) and holds_values(a)


def _masked(x: Value, mask: Any, neutral: Any) -> Value:
    """With a number that changes nothing wherever a reduction's `where` is false."""
    if mask is True:
        return x
    require_broadcast(mask := truth(mask), x.shape)
    return where(mask, x, neutral)


def _extreme(op_type: str, x: Value, axis: Any, keepdims: bool, initial: Any, mask: Any) -> Value:
    if initial is not None:
        initial = asarray(initial, x.dtype)
    elif mask is not True:
        raise BuildValueError("where= needs initial=")
    else:
        require_elements(x, axis)
    x, is_largest = _masked(x, mask, initial), op_type == "ReduceMax"
    if kind(x) == "b":
        result = (any_ if is_largest else all_)(x, axis, keepdims=keepdims)
    elif (result := reduce(op_type, x, axis, keepdims)) is not x and kind(x) == "f":
        # Runtimes may pass over a NaN here, but none does in a sum, where no infinities cancel.
        total = reduce("ReduceSum", abs(x), axis, keepdims)
        result = where(isnan(total), total, result)
    return result if initial is None else (maximum if is_largest else minimum)(result, initial)


def _extreme_of_numbers(op_type: str, x: Value, axis: Any, keepdims: bool, loser: float) -> Value:
    require_elements(x, axis)
    result = reduce(op_type, replace_nan(x, loser), axis, keepdims)
    if kind(x) != "f":
        return result
    return where(all_(isnan(x), axis, keepdims=keepdims), np.nan, result)


def _reduced_axes(x: Value, axis: Any) -> list[int]:
    return list(range(x.ndim)) if axis is None else axes_in(x, axis)


def _count(x: Value, axis: Any) -> Any:
    """How many elements go into each result."""
    return x.size if axis is None else math.prod(x.shape[i] for i in axes_in(x, axis))


def _for_statistics(a: Any, dtype: Any) -> Value:
    x = tensor(a)
    wanted: DType = (FLOAT64 if kind(x) in "biu" else x.dtype) if dtype is None else as_dtype(dtype)
    if kind(x := cast(x, wanted)) != "f":
        raise UnsupportedError(
            f"dtype must be a float, not {wanted}; convert the result with astype"
        )
    return x


def _variance(x: Value, axis: Any, ddof: Any, keepdims: bool) -> Value:
    x = in_full_precision(x)
    deviation = x - mean(x, axis, keepdims=True)
    if not isinstance(ddof, Value) and ddof == 0:
        return mean(deviation * deviation, axis, keepdims=keepdims)
    freedom = _count(x, axis) - ddof
    freedom = np.maximum(freedom, 0) if isinstance(freedom, Value) else max(freedom, 0)
    return sum_(deviation * deviation, axis, keepdims=keepdims) / freedom


def _aligned_weights(x: Value, weights: Value, axis: Any) -> Value:
    """Weights have the operand's shape, or the shape of the axes that are averaged."""
    is_whole = weights.ndim == x.ndim and not any(map(clash, sizes(x), sizes(weights)))
    axes = _reduced_axes(x, None if is_whole else axis)
    wanted = format_sizes([sizes(x)[i] for i in axes])
    reason = f"the weights are {weights.type}, and need the shape {wanted}"
    error = TypeError if axis is None else ValueError
    require(weights.ndim == len(axes), error, reason)
    for i, size in zip(axes, weights.shape, strict=True):
        require(x.shape[i] == size, error, reason)
    in_order = permute(weights, np.argsort(axes).tolist())
    return expand_dims(in_order, [i for i in range(x.ndim) if i not in axes])


# Running totals and differences, and the `reduce`, `accumulate` and `outer` methods of ufuncs.


@implements(np.cumsum, order="K")
def cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Value:
    x, axis = flat_unless(accumulator(a, dtype), axis)
    return compute("CumSum", x, axis=axis)


@implements(np.cumprod, order="K")
def cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Value:
    x, axis = flat_unless(accumulator(a, dtype), axis)
    if find_operator("", "CumProd", draft().opset):
        return compute("CumProd", x, axis=axis)
    return _running(np.multiply, x, axis, 1)


def _cumulative(total: Callable[..., Value], neutral: int) -> Callable[..., Value]:
    def accumulate(
        x: Value, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Value:
        if axis is None and x.ndim > 1:
            raise BuildValueError(f"axis is needed, since {x._described} has several")
        result = total(x, axis, dtype)
        if not include_initial:
            return result
        axis = axis_in(result, axis or 0)
        return concatenate([full(_one_thick(result, axis), neutral, result.dtype), result], axis)

    return accumulate


implements(np.cumulative_sum, order="K")(_cumulative(cumsum, 0))
implements(np.cumulative_prod, order="K")(_cumulative(cumprod, 1))
implements(np.nancumsum, order="K")(
    lambda a, axis=None, dtype=None: cumsum(replace_nan(a, 0), axis, dtype)
)
implements(np.nancumprod, order="K")(
    lambda a, axis=None, dtype=None: cumprod(replace_nan(a, 1), axis, dtype)
)


@implements(np.diff, view=True)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x = tensor(a)
    if (n := integer(n, "n")) <= 0:
        if n < 0:
            raise BuildValueError(f"n cannot be negative, and is {n}")
        return x
    require_rank(x, 1)
    axis = axis_in(x, axis)
    parts = array_operands(*(part for part in (prepend, x, append) if part is not None))
    edge = _one_thick(x, axis)
    parts = [part if part.ndim else broadcast_to(part, edge) for part in parts]
    x = np.concatenate(parts, axis) if len(parts) > 1 else x  # type: ignore[assignment]
    for _ in range(n):
        later, earlier = (x[(*[WHOLE] * axis, cut)] for cut in np.s_[1:, :-1])
        x = later != earlier if kind(x) == "b" else later - earlier
    return x


def _one_thick(x: Value, axis: int) -> list[Any]:
    return [1 if i == axis else size for i, size in enumerate(x.shape)]


def _running(combine: Callable[..., Any], x: Value, axis: int, neutral: Any) -> Value:
    """A Scan of one step more than there are elements, since runtimes refuse to take none."""
    steps = moveaxis(x, axis, 0)
    start = full(_one_thick(steps, 0), neutral, x.dtype)
    _, totals = scan(lambda a, b: (combine(a, b),) * 2, start[0], concatenate([start, steps]))
    return refine(moveaxis(along(totals, 0, 1), 0, axis), sizes(x))


def _running_extreme(x: Value, axis: int, is_largest: bool) -> Value:
    low: float
    high: float
    if kind(x) in "iu":
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        low, high = (False, True) if kind(x) == "b" else (-np.inf, np.inf)
    return _running(maximum, x, axis, low) if is_largest else _running(minimum, x, axis, high)


def _parity(a: Value, axis: Any, *, keepdims: bool = False) -> Value:
    return count_nonzero(a, axis, keepdims=keepdims) % 2 == 1


def _reducer(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def reduce_first_axis(array: Any, axis: Any = 0, *args: Any, **keywords: Any) -> Value:
        array = tensor(array)
        is_scalar = array.ndim == 0 and axis in (0, -1)
        return reduce(array, None if is_scalar else axis, *args, **keywords)

    reduce_first_axis.__wrapped__ = reduce  # type: ignore[attr-defined]
    return reduce_first_axis


def _accumulator(accumulate: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def accumulate_first_axis(array: Value, axis: int = 0, dtype: Any = None) -> Value:
        require_rank(array, 1)
        return accumulate(array if dtype is None else array.astype(dtype), axis_in(array, axis))

    return accumulate_first_axis


def _outer(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def outer(a: Any, b: Any, /) -> Any:
        x, y = array_operands(a, b)
        return ufunc(expand_dims(x, range(x.ndim, x.ndim + y.ndim)), y)

    return outer


def _register_methods() -> None:
    reducers = {
        np.add: sum_,
        np.multiply: prod,
        np.maximum: max_,
        np.minimum: min_,
        np.fmax: nanmax,
        np.fmin: nanmin,
        np.logical_and: all_,
        np.logical_or: any_,
        np.logical_xor: _parity,
    }
    for ufunc, reduce in reducers.items():
        implements((ufunc, "reduce"), order="K")(_reducer(reduce))
    accumulators: dict[Any, Callable[[Value, int], Value]] = {
        np.maximum: lambda x, axis: _running_extreme(x, axis, is_largest=True),
        np.minimum: lambda x, axis: _running_extreme(x, axis, is_largest=False),
        np.logical_and: lambda x, axis: cumsum(~truth(x), axis) == 0,
        np.logical_or: lambda x, axis: cumsum(truth(x), axis) > 0,
        np.logical_xor: lambda x, axis: cumsum(truth(x), axis) % 2 == 1,
    }
    for ufunc, accumulate in accumulators.items():
        implements((ufunc, "accumulate"), order="K")(_accumulator(accumulate))
    for ufunc, total in ((np.add, cumsum), (np.multiply, cumprod)):
        implements((ufunc, "accumulate"), order="K")(_along_first_axis(total))
    for function in vars(np).values():
        is_binary = isinstance(function, np.ufunc) and function.nin == 2 and not function.signature
        if is_binary and function is not np.ldexp:  # Its operands have no common type.
            implements((function, "outer"), order="K")(_outer(function))


def _along_first_axis(total: Callable[..., Value]) -> Callable[..., Value]:
    return lambda array, axis=0, dtype=None: total(array, axis_in(tensor(array), axis), dtype)


_register_methods()
