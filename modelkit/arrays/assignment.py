"""Writes: `x[index] = update`, `+=`, `out=`, and the functions that scatter and count."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modelkit.arrays.core import (
    FLOAT64,
    INT64,
    as_dtype,
    cast,
    draft,
    for_promotion,
    has_rank,
    kind,
    known_values,
    length,
    lengths,
    node,
    refine,
    require,
    require_natural,
    require_rank,
    sizes,
    tensor,
)
from modelkit.arrays.creation import LISTED_POSITIONS, asarray, full, positions
from modelkit.arrays.indexing import (
    Part,
    along,
    array_place,
    array_sizes,
    as_positions,
    coordinates,
    parse,
    sliced,
    take_along_axis,
    without_masks,
)
from modelkit.arrays.logic import where
from modelkit.arrays.logic import where as choose
from modelkit.arrays.reductions import max_
from modelkit.arrays.shapes import (
    broadcast_to,
    expand_dims,
    moveaxis,
    permute,
    ravel,
    require_broadcast,
    reshape,
    squeeze,
    with_rank,
)
from modelkit.arrays.widening import in_full_precision
from modelkit.builder.array_functions import ON_COMPLEX, implements
from modelkit.builder.calls.append import dtype_of, literal_kind
from modelkit.builder.memory import WATCHER
from modelkit.builder.symbols import measured
from modelkit.builder.value import Value, call_numpy, with_shape_of
from modelkit.errors import (
    MIXED_TYPES,
    BuildError,
    BuildTypeError,
    BuildValueError,
    UnsupportedError,
)
from modelkit.graph.nodes import Slot
from modelkit.infer.facts import clash


@implements(operator.setitem)
def setitem(x: Any, index: Any, update: Any) -> Value:
    if x._is_weak:
        raise BuildTypeError(f"{x._described} is a number, and cannot be assigned to")
    update, parts = as_update(x, update), parse(x, index)
    chosen = [part for part in parts if not part.is_whole and part.kind != "gap"]
    if len(chosen) == 1 and chosen[0].kind == "mask":
        mask, axis = chosen[0].key, chosen[0].axis
        after = x.ndim - axis - mask.ndim
        if all(size == 1 for size in sizes(update)[: max(0, update.ndim - after)]):
            # Every chosen place gets the same, so their number is not needed.
            update = _fitted(update, x.shape[x.ndim - after :])
            mask = expand_dims(mask, range(mask.ndim, mask.ndim + after))
            return refine(where(mask, update, x), sizes(x))
    if chosen and has_rank(x) and _is_block(x, chosen):
        return refine(_assign_block(x, parts, update), sizes(x))
    own_axes = [part.axis for part in parts if part.kind == "mask" and part.key.ndim == 0]
    has_arrays = any(part.kind == "array" for part in parts)  # A mask repeats no position.
    result = _scatter(*without_masks(x, parts), update, has_arrays)
    return squeeze(result, [axis + i for i, axis in enumerate(own_axes)])


def as_update(x: Value, update: Any) -> Value:
    """What is assigned takes its target's type. Without `promote`, only a literal does."""
    value = asarray(update, x.dtype) if draft().tracing.promotes else tensor(update, x.dtype)
    if dtype_of(value) != x.dtype:
        raise UnsupportedError(
            f"cannot assign {value.type} to part of {x._described}",
            hint="convert the operand with astype",
            code=MIXED_TYPES,
        )
    return value


def _is_block(x: Value, chosen: list[Part]) -> bool:
    """Whether an index has only slices, and integers that are known to be in range.

    Integers on the first axes alone are no block, since one ScatterND writes there as fast.
    """
    scalars = [part for part in chosen if part.kind not in ("slice", "new")]
    is_known = all(type(p.key) is int and type(sizes(x)[p.axis]) is int for p in scalars)
    is_leading = [part.axis for part in scalars] == list(range(len(chosen)))
    return is_known and not is_leading


def _assign_block(x: Value, parts: list[Part], update: Value) -> Value:
    cuts = {
        part.axis: part.key if part.kind == "slice" else slice(part.key, part.key + 1 or None)
        for part in parts
        if part.kind in ("slice", "scalar") and not part.is_whole
    }
    shape = [_length_of(x, axis, cuts.get(axis)) for axis in range(x.ndim)]
    layout = [p.axis if p.kind == "slice" else None for p in parts if p.kind in ("slice", "new")]
    update = _fitted(update, [1 if axis is None else shape[axis] for axis in layout])
    return _spliced(x, cuts, broadcast_to(_rearranged(update, layout, x.ndim), shape))


def _length_of(x: Value, axis: int, key: slice | None) -> Any:
    """The length of a slice, for which no data is copied if inference can tell it."""
    part = x if key is None else sliced(x, {axis: key})
    known = None if key is None else measured(draft(), sizes(part)[axis])
    return part.shape[axis] if known is None else known


def _spliced(x: Value, cuts: dict[int, slice], block: Value) -> Value:
    """`x` with a block in place of what some slices take, joined along one axis at a time."""
    if not cuts:
        return block
    (axis, key), *others = cuts.items()
    middle = _spliced(sliced(x, {axis: key}), dict(others), block) if others else block
    size, count = x.shape[axis], _length_of(x, axis, key)
    if key.step is not None:
        own = positions(size)
        places = node("ScatterElements", own, sliced(own, {0: key}), positions(count) + size)
        return node("Gather", node("Concat", x, middle, axis=axis), places, axis=axis)
    before = [] if key.start is None else [along(x, axis, None, key.start)]
    end = count + (_length_of(x, axis, slice(key.start)) if before else 0)
    after = [] if key.stop is None else [along(x, axis, end)]
    return node("Concat", *before, middle, *after, axis=axis)


def _scatter(x: Value, parts: list[Part], update: Value, has_arrays: bool) -> Value:
    """ScatterND indexes leading axes, so the axes that are not taken whole go to the front."""
    array_rank = len(array_sizes(parts))
    chosen = [p for p in parts if p.kind not in ("new", "gap") and not p.is_whole]
    cuts = [part for part in chosen if part.kind == "slice"]
    whole = [part for part in parts if part.is_whole]
    # The positions form a grid: the axes of the arrays, then one axis for each slice.
    keys = []
    for part in chosen:
        key, after = part.key, len(cuts) * (part.kind == "array")
        if part.kind == "slice":
            key, after = _positions(x, part), sum(cut.axis > part.axis for cut in cuts)
        keys.append(key[(..., *[None] * after)] if after else key)
    grid = coordinates(keys) if keys else None
    shape = [*(() if grid is None else grid.shape[:-1]), *(x.shape[part.axis] for part in whole)]

    # For each axis of `x[index]`, its place in `shape`, or None if the index made it.
    places = {part.axis: array_rank + i for i, part in enumerate(cuts + whole)}
    basic = [part for part in parts if part.kind in ("slice", "new")]
    layout = [places[part.axis] if part.kind == "slice" else None for part in basic]
    layout[array_place(parts) : array_place(parts)] = range(array_rank)
    update = _fitted(update, [1 if i is None else shape[i] for i in layout])
    update = _rearranged(update, layout, len(shape))
    varies = any(size != 1 for size in sizes(with_rank(update, len(shape)))[:array_rank])
    update = broadcast_to(update, shape)
    if grid is None:
        return update
    front = [part.axis for part in chosen]
    may_repeat = has_arrays and varies and not _are_distinct(x, parts)
    x = moveaxis(x, front, range(len(front)))
    result = node("ScatterND", x, grid, last_updates(x, grid, update) if may_repeat else update)
    return moveaxis(result, range(len(front)), front)


def _are_distinct(x: Value, parts: list[Part]) -> bool:
    """Whether the arrays of an index are known to name no position twice."""
    arrays, shape = [part for part in parts if part.kind == "array"], array_sizes(parts)
    keys = []
    for part in arrays:
        key, size = tensor(part.key), sizes(x)[part.axis]
        if _counts_up(key._slot) and sizes(key) == shape and None not in shape:
            return True
        known = key.const_value
        if known is not None and (isinstance(size, int) or np.all(known >= 0) or np.all(known < 0)):
            keys.append(known % size if isinstance(size, int) and size else known)
    if not keys or (rows := np.stack(np.broadcast_arrays(*keys), -1)).shape[:-1] != shape:
        return False
    return len(np.unique(rows.reshape(-1, len(keys)), axis=0)) == math.prod(rows.shape[:-1])


def _counts_up(slot: Slot) -> bool:
    """Whether it is a Range of natural numbers."""
    if not slot.node or slot.node.key != ("", "Range", ""):
        return False
    start, _, step = (known_values(Value(bound)) for bound in filter(None, slot.node.inputs))
    return bool(start and step and start[0] >= 0 and step[0] > 0)


def last_updates(x: Value, grid: Value, update: Value) -> Value:
    """Each update as the last one for its position, since ScatterND writes them in any order."""
    *shape, depth = grid.shape
    count, total = math.prod(shape), math.prod(x.shape[:depth])
    places = node("GatherND", reshape(positions(total), x.shape[:depth]), grid)
    # Before ScatterElements could take the largest, runtimes took its updates in order.
    keywords = {"reduction": "max"} if draft().opset >= 18 else {}
    last = node("ScatterElements", full([total], 0), ravel(places), positions(count), **keywords)
    rows = reshape(update, [count, *x.shape[depth:]])
    return node("Gather", rows, node("Gather", last, places))


def _positions(x: Value, part: Part) -> Any:
    size, key = x.shape[part.axis], part.key
    if any(isinstance(number, Value) for number in (size, key.start, key.stop, key.step)):
        return sliced(node("Range", 0, size, 1), {0: key})
    taken = range(size)[key]
    if len(taken) <= LISTED_POSITIONS:
        return np.array(taken, np.int64)
    return node("Range", taken.start, taken.stop, taken.step)


def _fitted(update: Value, shape: Sequence[Any]) -> Value:
    """An update that broadcasts to a shape. NumPy lets it have more axes, if their size is 1."""
    surplus = range(update.ndim - len(shape))
    if not any(clash(sizes(update)[axis], 1) for axis in surplus):
        update = squeeze(update, surplus)
    require_broadcast(update, shape)
    return update


def _rearranged(update: Value, layout: list[int | None], rank: int) -> Value:
    """An update for axes in NumPy's order, made to broadcast with each at its place in `layout`."""
    own = layout[len(layout) - update.ndim :]
    update = squeeze(update, [axis for axis, place in enumerate(own) if place is None])
    kept = [place for place in own if place is not None]
    if not kept:
        return update
    update = permute(update, np.argsort(kept).tolist())
    first = min(kept)
    return expand_dims(update, [i - first for i in range(first, rank) if i not in kept])


# Writes of whole arrays in place: `+=`, `out=`, `where=` and `np.copyto`.


def not_writable() -> BuildError:
    return UnsupportedError(
        "a graph's value cannot be written into a NumPy array here; "
        "decorate this function with @mk.script"
    )


@implements(Value._update, table=ON_COMPLEX)
@implements(Value._update)
def store(target: Value, result: Value) -> None:
    """Write a result that was computed from its target, which keeps its type and shape."""
    _require_castable(result.dtype, target, "same_kind")
    if has_rank(target) and has_rank(result):
        require_broadcast(result, target.shape)
    target._write(with_shape_of(cast(result, target.dtype)._slot, target._slot))


@implements(np.copyto, table=ON_COMPLEX)
@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target = _target(dst)
    _require_castable(_dtype_beside(src, target.dtype), target, casting)
    update = call_numpy(draft(), np.asarray, [src, target.dtype], {})
    if where is not True:
        update = (
            np.where(where, update, target) if target._has_parts else choose(where, update, target)
        )
    target[...] = update


@implements(np.ufunc, table=ON_COMPLEX, view=True)
@implements(np.ufunc, view=True)
def with_keywords(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A call with `out=`, or with the `where=` and `dtype=` that every ufunc takes."""
    out, is_ufunc = keywords.pop("out", None), isinstance(function, np.ufunc)
    targets = out if isinstance(out, tuple) else (out,)
    where = keywords.pop("where", True) if is_ufunc else True
    dtype = keywords.pop("dtype", None) if is_ufunc else None
    if isinstance(dtype, type) and issubclass(dtype, np.dtype):  # Such as `np.dtypes.Int8DType`.
        dtype = dtype.type
    # The other functions that take `out` convert their result to its type, whatever that loses.
    is_strict = is_ufunc or function in (np.clip, np.concatenate, np.stack, np.einsum)
    casting = keywords.pop("casting", "same_kind" if is_strict else "unsafe")
    if dtype is not None and as_dtype(dtype).kind != "b":
        _require_operands(args, as_dtype(dtype), casting)
        args = [call_numpy(draft(), np.asarray, [arg, dtype], {}) for arg in args]
    elif is_ufunc and casting in ("no", "equiv"):
        _require_operands(args, np.result_type(*map(for_promotion, args)), casting)
    found = call_numpy(draft(), function, args, keywords)
    results = found if isinstance(found, tuple) else (found,)
    written = []
    # What `where` leaves out of a new array is undefined, so the result will do for it.
    for result, target in zip(results, (*targets, *[None] * len(results)), strict=False):
        if target is not None:
            target = _target(target)
            copyto(target, tensor(result) if result._is_weak else result, casting, where)
        written.append(result if target is None else target)
    return tuple(written) if isinstance(found, tuple) else written[0]


def _target(array: Any) -> Value:
    if isinstance(array, np.ndarray) and (watcher := WATCHER.get()):
        array = watcher.mirror(draft(), array)
    if not isinstance(array, Value):
        raise not_writable()
    return array


def _dtype_beside(item: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of an operand. A number gives way to `dtype`, if that is of its kind."""
    given = for_promotion(item)
    return given if isinstance(given, np.dtype) else np.result_type(given, dtype)


def _require_operands(args: Sequence[Any], dtype: np.dtype[Any], casting: Any) -> None:
    if not all(np.can_cast(_dtype_beside(arg, dtype), dtype, casting) for arg in args):
        raise BuildTypeError(f"casting={casting!r} cannot convert each operand to {dtype}")


def _require_castable(dtype: np.dtype[Any], target: Value, casting: Any) -> None:
    is_integer = dtype.kind in "iu" and target.dtype.kind in "iu"
    if dtype != target.dtype and not np.can_cast(dtype, target.dtype, casting):
        remedy = "convert it with astype" if is_integer else "write a = a + b in place of a += b"
        raise BuildTypeError(
            f"a result in {dtype} cannot be stored in {target._described}; {remedy}"
        )


# Counting and scattering by position, and flat positions.

_FIRST_OPSETS = {"add": 16, "mul": 16, "max": 18, "min": 18}


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Value:
    bins = _integers(x)
    require_rank(bins, 1, 1)
    require(bins >= 0, ValueError, "a bin cannot be negative")
    require_natural(minlength := length(minlength, "minlength"), "minlength")
    count = np.maximum(length(max_(bins, initial=-1) + 1, "a size"), minlength)
    amounts = asarray(1) if weights is None else asarray(weights, FLOAT64)
    if weights is not None:
        require_rank(amounts, 1, 1)
        require(amounts.shape[0] == bins.shape[0], ValueError, "each element needs one weight")
    return _scatter_at(full([count], 0, amounts.dtype), bins, amounts, "add")


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    places = take_along_axis(_flat_positions(arr), indices, axis)
    arr[...] = _scatter_at(arr, places, as_update(arr, values), None)


def _at(reduction: str, *, is_negated: bool = False) -> Callable[[Any, Any, Any], None]:
    def update(a: Any, indices: Any, b: Any, /) -> None:
        places = _flat_positions(a)[indices]
        if kind(a) != "f" and literal_kind(b) == "f":
            raise UnsupportedError(f"{a._described} cannot be updated by floats; use astype")
        amounts = as_update(a, b)
        a[...] = _scatter_at(a, places, -amounts if is_negated else amounts, reduction)

    return update


implements((np.add, "at"))(_at("add"))
implements((np.subtract, "at"))(_at("add", is_negated=True))
implements((np.multiply, "at"))(_at("mul"))
implements((np.maximum, "at"))(_at("max"))
implements((np.minimum, "at"))(_at("min"))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Value, ...]:
    rest, sizes = _integers(indices), lengths(shape, "a size")
    _require_below(rest, math.prod(sizes))
    found = []
    for size in reversed(sizes[1:]):
        found.append(rest % size)
        rest = rest // size
    return (rest, *reversed(found))[: len(sizes)]


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any) -> Value:
    sizes = lengths(dims, "a size")
    if len(multi_index) != len(sizes):
        raise BuildValueError(f"{len(multi_index)} indices do not match {len(sizes)} sizes")
    flat = tensor(0)
    for index, size in zip(multi_index, sizes, strict=True):
        _require_below(index := _integers(index), size)
        flat = flat * size + index
    return flat


def _require_below(indices: Value, size: Any) -> None:
    require((indices >= 0) & (indices < size), ValueError, f"an index is out of range for {size}")


def _integers(x: Any) -> Value:
    return cast(tensor(as_positions(x)), INT64)


def _flat_positions(x: Any) -> Value:
    if not isinstance(x, Value):
        raise not_writable()
    return reshape(positions(x.size), x.shape)


def _scatter_at(x: Value, places: Value, update: Value, reduction: str | None) -> Value:
    """`x` with an update at flat positions. Unlike ScatterND, no runtime splits this by threads."""
    if reduction and draft().opset < _FIRST_OPSETS[reduction]:
        raise UnsupportedError(
            f"it needs opset {_FIRST_OPSETS[reduction]} or later, where ScatterElements can "
            f"combine updates, and the graph has opset {draft().opset}"
        )
    flat, updates = ravel(x), ravel(broadcast_to(update, places.shape))
    if reduction and kind(x) == "f":  # onnxruntime combines no half precision.
        flat, updates = in_full_precision(flat), in_full_precision(updates)
    result = node("ScatterElements", flat, ravel(places), updates, reduction=reduction)
    return reshape(cast(result, x.dtype), x.shape)
