"""Running totals and differences, and the `reduce`, `accumulate` and `outer` methods of ufuncs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.control import scan
from modelkit.builder.numpy import reductions
from modelkit.builder.numpy.core import (
    array_operands,
    axis_in,
    draft,
    integer,
    kind,
    refine,
    require_rank,
    sizes,
    tensor,
    truth,
)
from modelkit.builder.numpy.creation import full
from modelkit.builder.numpy.indexing import along, flat_unless
from modelkit.builder.numpy.joining import concatenate
from modelkit.builder.numpy.keys import WHOLE
from modelkit.builder.numpy.logic import maximum, minimum
from modelkit.builder.numpy.reductions import accumulator, count_nonzero, replace_nan
from modelkit.builder.numpy.shapes import broadcast_to, expand_dims, moveaxis
from modelkit.builder.numpy.widening import compute
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError
from modelkit.ops.schemas import find_operator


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
        np.add: reductions.sum_,
        np.multiply: reductions.prod,
        np.maximum: reductions.max_,
        np.minimum: reductions.min_,
        np.fmax: reductions.nanmax,
        np.fmin: reductions.nanmin,
        np.logical_and: reductions.all_,
        np.logical_or: reductions.any_,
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
