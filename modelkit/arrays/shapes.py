"""The same elements in another shape or type."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from modelkit.arrays.core import (
    BOOL,
    INT64,
    answer,
    axes_in,
    axis_in,
    broadcast_sizes,
    cast,
    convert,
    draft,
    for_promotion,
    has_rank,
    is_at_most,
    is_positive,
    kind,
    lengths,
    listed,
    node,
    refine,
    require,
    require_choice,
    require_natural,
    require_rank,
    size_of,
    sizes,
    tensor,
    vector,
)
from modelkit.builder.array_functions import ON_COMPLEX, implements
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import DType
from modelkit.builder.handles import Layout
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.views import View, view_or_copy
from modelkit.errors import BuildTypeError, BuildValueError, UnsupportedError
from modelkit.infer.call import format_sizes
from modelkit.infer.facts import clash
from modelkit.ops import dims
from modelkit.protos.types import Shape

_OTHER_COUNT = "a reshape cannot change the number of elements"
_NOT_BROADCAST = "an array cannot be broadcast to a shape"


@implements(np.astype, view=True)
def astype(
    x: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Value:
    source = Value(x._slot) if isinstance(x, Symbol) else tensor(x)  # A symbol keeps its type.
    return converted(source, convert(source, dtype, casting), order, bool(copy) or None)


def converted(source: Value, result: Value, order: str | None, copy: bool | None) -> Value:
    """The result of a conversion, which is the array itself unless that needs or asks a copy."""
    order = order or "K"
    if result is source and not copy:
        is_flat = has_rank(source) and source.ndim < 2
        is_contiguous = source._layout is Layout.CONTIGUOUS and (order == "C" or is_flat)
        if order in "KA" or is_contiguous:
            return source
        result = view_or_copy(result, source)
        result._layout = Layout.CONTIGUOUS if order == "C" or is_flat else Layout.UNKNOWN
        return result
    if copy is False:
        raise BuildValueError(f"copy=False cannot convert {source._described} to {result.dtype}")
    result = result.copy("C")
    result._layout, result._form = source.copy(order)._layout, source._form
    return result


@implements(np.result_type, table=ON_COMPLEX)
@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    return np.result_type(*map(for_promotion, arrays_and_dtypes))


@implements(np.can_cast, table=ON_COMPLEX)
@implements(np.can_cast)
def can_cast(from_: Value, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(from_.dtype, to, casting)


@implements(np.copy, order="K", zero_d=True)
def copy(a: Value) -> Value:
    return tensor(a)


@implements(np.reshape, view=True)
def reshape(
    a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None
) -> Value:
    a, shape = tensor(a), newshape if shape is None else shape
    require_choice("order", order, ["C", "F", *["A"] * (a._layout is Layout.CONTIGUOUS)])
    if order == "F":
        return transpose(reshape(transpose(a), listed(shape)[::-1], copy=copy))
    shape = shape.copy() if isinstance(shape, Value) else tuple(listed(shape))
    result = _reshaped(a, shape)
    if copy:
        return result.copy()
    is_same = has_rank(a) and sizes(a) == sizes(result) and None not in sizes(a)
    if a._layout is Layout.CONTIGUOUS or is_same or (has_rank(a) and a.ndim < 2):
        return _same_order(result, a, lambda x: _reshaped(x, shape))
    return view_or_copy(result, a)


def _same_order(result: Value, a: Value, forward: Callable[[Value], Value]) -> Value:
    """A view that has the elements of `a` in their order."""

    def back(before: Value, new: Value) -> Value:
        return _reshaped(new, before.shape if has_rank(before) else node("Shape", before))

    return View(result, a, forward, back, a._layout)


def _reshaped(a: Value, shape: Any) -> Value:
    if _is_tensor(shape) and not (has_rank(shape) and shape.ndim == 0):
        guards.may_raise(draft(), ValueError, _OTHER_COUNT)
        return _reshape_by_vector(a, _shape_vector(shape))
    target = lengths(shape, "a size")
    wanted = [size_of(size) for size in target]
    count = dims.product(sizes(a)) if has_rank(a) else None
    _check_reshape(a, tuple(wanted), count)
    # In ONNX a 0 copies the operand's size, which saves measuring it, but hides a true 0.
    own = a.shape if has_rank(a) else ()
    is_copied = [i < len(own) and _is_own_size(own[i], size) for i, size in enumerate(target)]
    short = [0 if copied else size for size, copied in zip(target, is_copied, strict=True)]
    if -1 in wanted:
        for size in target:
            if isinstance(size, Symbol) and not is_positive(size):
                require(size > 0, ValueError, "beside a 0, the -1 of a reshape could be any size")
        return node("Reshape", a, vector(short))
    doubtful = [i for i, size in enumerate(target) if not is_positive(size)]
    if all(is_copied[i] for i in doubtful):
        return node("Reshape", a, vector(short))
    if len(doubtful) == 1 and count is not None and count == dims.product(wanted):
        target[doubtful[0]] = -1
        result = node("Reshape", a, vector(target))
    else:
        result = _reshape_by_vector(a, vector(target))
    return refine(result, (size if dims.at_most(0, size) else None for size in wanted))


@implements(np.ravel, view=True)
def ravel(a: Any, order: str = "C") -> Value:
    a = tensor(a)
    if order == "F":
        return ravel(transpose(a))
    if order != "C" and a._layout is not Layout.CONTIGUOUS:
        raise UnsupportedError(f"the memory layout of {a._described} is not known; use order='C'")

    def flat(x: Value) -> Value:
        return x if has_rank(x) and x.ndim == 1 else node("Reshape", x, [-1])

    if a._layout is Layout.CONTIGUOUS:
        return _same_order(flat(a), a, flat)
    result = view_or_copy(flat(a), a)
    result._layout = Layout.CONTIGUOUS
    return result


@implements(np.transpose, view=True)
def transpose(a: Any, axes: Any = None) -> Value:
    a = tensor(a)
    if axes is None:
        return permute(a, range(a.ndim)[::-1] if has_rank(a) else None)
    if not has_rank(a):
        order = axes_in(a, axes)
        return permute(a, [axis + len(order) * (axis < 0) for axis in order])
    order = axes_in(a, axes)
    if len(order) != a.ndim:
        raise BuildValueError(f"the axes {axes} must list all {a.ndim} of {a._described}")
    return permute(a, order)


def permute(a: Value, order: Sequence[int] | None) -> Value:
    """The axes in another order or, without one, reversed."""
    perm = None if order is None else list(order)
    if perm is not None and perm == sorted(perm):
        return a

    def forward(x: Value) -> Value:
        return node("Transpose", x, perm=perm)

    def back(_: Value, new: Value) -> Value:
        return node("Transpose", new, perm=perm and np.argsort(perm).tolist())

    return View(forward(a), a, forward, back, Layout.UNKNOWN)


@implements(np.matrix_transpose, np.linalg.matrix_transpose, view=True)
def matrix_transpose(x: Value, /) -> Value:
    require_rank(x, 2)
    return swapaxes(x, -1, -2)


@implements(np.swapaxes, view=True)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    order, i, j = list(range(a.ndim)), axis_in(a, axis1), axis_in(a, axis2)
    order[i], order[j] = j, i
    return permute(a, order)


@implements(np.moveaxis, view=True)
def moveaxis(a: Value, source: Any, destination: Any) -> Value:
    sources, destinations = axes_in(a, source), axes_in(a, destination)
    if len(sources) != len(destinations):
        raise BuildValueError("source and destination must list equally many axes")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return permute(a, order)


@implements(np.squeeze, view=True)
def squeeze(a: Value, axis: Any = None) -> Value:
    if axis is None:
        if not has_rank(a) or None in (are_ones := [answer(size == 1) for size in a.shape]):
            raise UnsupportedError(
                f"which sizes of {a._described} are 1 is not known until the model runs; pass axis"
            )
        axis = [i for i, is_one in enumerate(are_ones) if is_one]
    axes = sorted(axes_in(a, axis))
    for i in axes if has_rank(a) else ():
        require(a.shape[i] == 1, ValueError, f"axis {i} cannot go, as its size is not 1")
    return _with_unit_axes(a, axes, "Squeeze", "Unsqueeze")


@implements(np.expand_dims, view=True)
def expand_dims(a: Any, axis: Any) -> Value:
    a = tensor(a)
    axes = sorted(axes_in(a, axis, added=len(listed(axis))))
    return _with_unit_axes(a, axes, "Unsqueeze", "Squeeze")


def _with_unit_axes(a: Value, axes: list[int], there: str, back: str) -> Value:
    def forward(x: Value) -> Value:
        return node(there, x, axes=axes)

    if not axes:
        return a
    return View(forward(a), a, forward, lambda _, new: node(back, new, axes=axes), a._layout)


def with_rank(a: Value, rank: int) -> Value:
    """With axes of size 1 in front, until it has this rank at least."""
    return expand_dims(a, range(rank - a.ndim))


def at_least_3d(a: Value) -> Value:
    return expand_dims(a, {0: (0, 1, 2), 1: (0, 2), 2: (2,)}.get(a.ndim, ()))


def _each(change: Callable[[Value], Value]) -> Callable[..., Any]:
    def change_each(*arys: Any) -> Any:
        results = tuple(change(tensor(a)) for a in arys)
        return results[0] if len(results) == 1 else results

    return change_each


implements(np.atleast_1d, view=True)(_each(lambda a: with_rank(a, 1)))
implements(np.atleast_2d, view=True)(_each(lambda a: with_rank(a, 2)))
implements(np.atleast_3d, view=True)(_each(at_least_3d))


@implements(np.broadcast_to, view=True)
def broadcast_view(array: Value, shape: Any) -> Value:
    array = tensor(array)
    shape = shape.copy() if isinstance(shape, Value) else tuple(listed(shape))
    return read_only(broadcast_to(array, shape), array, lambda x: broadcast_to(x, shape))


def read_only(result: Value, source: Value, forward: Callable[[Value], Value]) -> Value:
    """A view that follows its source, and cannot be written."""
    return View(result, source, forward, None, Layout.UNKNOWN)


def refuse_overlap(before: Value, new: Value) -> NoReturn:
    """The way back from a view that NumPy lets one write, though it repeats elements."""
    raise UnsupportedError("a view whose elements overlap cannot be written; assign to a copy()")


def broadcast_to(array: Value, shape: Any) -> Value:
    array = tensor(array)
    if _is_tensor(shape) and has_rank(shape) and shape.ndim and type(sizes(shape)[0]) is not int:
        result = node("Expand", array, shape := _shape_vector(shape))
        require(np.array_equal(node("Shape", result), shape), ValueError, _NOT_BROADCAST)
        return result
    target = lengths(shape, "a size")
    wanted = tuple(map(size_of, target))
    if has_rank(array):
        require_broadcast(array, target)
        if sizes(array) == wanted and None not in wanted:
            return array
    return refine(expand(array, target), wanted)


@implements(np.broadcast_arrays, view=True)
def broadcast_views(*args: Any) -> tuple[Value, ...]:
    values: list[Any] = [np.asarray(x, like=x) for x in map(tensor, args)]
    pairs = zip(values, broadcast_arrays(*values), strict=True)
    return tuple(
        x
        if full is x
        else View(full, x, partial(expand, shape=full.shape), refuse_overlap, Layout.UNKNOWN)
        for x, full in pairs
    )


def broadcast_arrays(*args: Any) -> tuple[Value, ...]:
    values = [tensor(arg) for arg in args]
    shape = broadcast_sizes(*map(sizes, values))
    if None not in shape:
        shapes = [value.shape for value in values]
        measured = {size_of(size): size for own in shapes for size in own}
        full = [measured[size] for size in shape]
        return tuple(x if sizes(x) == shape else refine(expand(x, full), shape) for x in values)
    results = []
    for value in values:
        for other in values:
            value = expand(value, other.shape)
        results.append(value)
    return tuple(results)


def expand(x: Value, shape: Sequence[Any]) -> Value:
    """Broadcast against a shape. onnxruntime drops an Expand that only makes a 1 a constant 0."""
    empty = [axis - len(shape) for axis, size in enumerate(shape) if size_of(size) == 0]
    x = node("Expand", x, vector([1 if size_of(size) == 0 else size for size in shape]))
    return node("Slice", x, [0] * len(empty), [0] * len(empty), empty) if empty else x


def require_broadcast(x: Value, shape: Sequence[Any]) -> None:
    """Fail for what cannot be stretched to a shape. ONNX would stretch a 1 in the shape too."""
    wanted = tuple(map(size_of, shape))
    pairs = zip(reversed(sizes(x)), reversed(wanted), strict=False)
    if x.ndim > len(shape) or any(a != 1 and clash(a, b) for a, b in pairs):
        raise BuildValueError(
            f"{x._described} cannot be broadcast to the shape {format_sizes(wanted)}"
        )
    for size in shape:
        require_natural(size, "a size")
    for own, size in zip(reversed(x.shape), reversed(shape), strict=False):
        if size_of(own) == 1 or (is_equal := own == size) is True:
            continue
        if is_at_most(2, size):
            guards.may_raise(draft(), ValueError, _NOT_BROADCAST)
        else:
            require(is_equal, ValueError, _NOT_BROADCAST, unless=own == 1)


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Value) and not item._is_weak


def _is_own_size(own: Any, size: Any) -> bool:
    """Whether a size that may be 0, or that would need measuring, is that of the same axis."""
    return own == size_of(size) == 0 if isinstance(own, int) else bool(own._is_certainly(size))


def _check_reshape(a: Value, wanted: Shape, count: Any) -> None:
    numbers = [size for size in wanted if isinstance(size, int)]
    rest = math.prod(size for size in numbers if size != -1)
    if numbers.count(-1) > 1 or min(numbers, default=0) < -1:
        reason = "only one size may be negative, and it must be -1"
    elif -1 in numbers and rest == 0:
        reason = "beside a 0, the -1 could be any size"
    elif isinstance(count, int) and len(numbers) == len(wanted):
        fits = count % rest == 0 if -1 in numbers else count == rest
        reason = "" if fits else f"it has {count} elements"
    else:
        reason = ""
    if reason:
        raise BuildValueError(f"cannot reshape {a._described} to {format_sizes(wanted)}: {reason}")
    given = dims.product(size for size in wanted if size != -1)
    if count is None or (
        dims.exact_quotient(count, given) is None if -1 in numbers else count != given
    ):
        guards.may_raise(draft(), ValueError, _OTHER_COUNT)


def _shape_vector(shape: Value) -> Value:
    if kind(shape) not in "iu" or (has_rank(shape) and shape.ndim != 1):
        raise BuildTypeError(f"a shape is a vector of integers, not {shape._described}")
    return cast(shape, INT64)


def _reshape_by_vector(a: Value, shape: Value) -> Value:
    """A Reshape in which 0 means 0."""
    if draft().opset >= 14:
        return node("Reshape", a, shape, allowzero=1)
    # A 0 must copy a 0, so give the operand one wherever the shape has one. It is empty then.
    repeats = cast(cast(shape, BOOL), INT64)
    rank = sizes(shape)[0] if has_rank(shape) else None
    if isinstance(rank, int):
        column = vector([-1, *[1] * rank][:rank])
    else:
        ones = repeats * 0 + 1
        column = node("Concat", -ones[:1], ones[1:], axis=0)
    return node("Reshape", node("Tile", node("Reshape", a, column), repeats), shape)
