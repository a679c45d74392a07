"""`x[index]`, and the functions that take elements by position."""

from __future__ import annotations

import math
import operator
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from modelkit.arrays.core import (
    INT64,
    axes_in,
    axis_in,
    broadcast_sizes,
    cast,
    draft,
    has_rank,
    holds_values,
    integer,
    is_at_most,
    kind,
    known_values,
    length,
    length_at,
    node,
    require,
    require_choice,
    require_rank,
    size_of,
    sizes,
    tensor,
    truth,
    vector,
)
from modelkit.arrays.creation import stack
from modelkit.arrays.logic import where
from modelkit.arrays.shapes import (
    broadcast_arrays,
    expand,
    expand_dims,
    moveaxis,
    ravel,
    reshape,
)
from modelkit.builder.array_functions import implements
from modelkit.builder.calls import guards
from modelkit.builder.handles import Form, Layout
from modelkit.builder.memory import layout_of
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.views import View, view_or_copy
from modelkit.errors import BuildIndexError, BuildValueError
from modelkit.infer import facts
from modelkit.infer.call import format_sizes
from modelkit.infer.facts import clash
from modelkit.ops import dims
from modelkit.protos.types import SequenceType, Shape, Size, has_kind

# What is written between square brackets, checked and matched to a tensor's axes.

WHOLE = slice(None)


class Part(NamedTuple):
    """One item of an index.

    - `new`: None, or an ellipsis that stands for no axis (`gap`), which still parts its neighbours
    - `slice`: bounds that are None, integers or symbols
    - `scalar`: an integer or a symbol
    - `array`: integers, in a NumPy array or a value
    - `mask`: bools, likewise, for as many axes as they have
    """

    kind: str
    key: Any
    axis: int
    """The first axis of the indexed tensor that it applies to, or comes before."""

    @property
    def is_whole(self) -> bool:
        return self.kind == "slice" and all(
            bound is None for bound in (self.key.start, self.key.stop, self.key.step)
        )


def parse(x: Value, index: Any) -> list[Part]:
    """The parts of an index, with one for every axis if the rank is known."""
    items = [_classify(item) for item in (index if isinstance(index, tuple) else (index,))]
    widths = [key.ndim if name == "mask" else name not in ("new", "gap") for name, key in items]
    gaps = [i for i, (name, _) in enumerate(items) if name == "gap"]
    if len(gaps) > 1:
        raise BuildIndexError("an index can have only one ellipsis (...)")
    spare = x.ndim - sum(widths) if has_rank(x) or gaps else 0
    if spare < 0:
        raise BuildIndexError(
            f"too many indices for {x._described}: {sum(widths)} axes are indexed"
        )
    if spare:
        at = gaps[0] if gaps else len(items)
        items[at : at + 1], widths[at : at + 1] = [("slice", WHOLE)] * spare, [1] * spare
    parts, axis = [], 0
    for (name, key), width in zip(items, widths, strict=True):
        parts.append(_checked(x, Part(name, key, axis)))
        axis += width
    return parts


def without_masks(x: Value, parts: list[Part]) -> tuple[Value, list[Part]]:
    """Each mask as the positions of its true elements. A lone bool indexes an axis of its own."""
    result: list[Part] = []
    added = 0
    for part in parts:
        axis = part.axis + added
        if part.kind != "mask":
            result.append(part._replace(axis=axis))
            continue
        mask = part.key
        if mask.ndim == 0:
            x, mask, added = node("Unsqueeze", x, axes=[axis]), mask.reshape(1), added + 1
        result += [Part("array", key, axis + i) for i, key in enumerate(mask.nonzero())]
    return x, result


def array_sizes(parts: list[Part]) -> Shape:
    """The shape that the arrays of an index broadcast to."""
    keys = [part.key for part in parts if part.kind == "array"]
    try:
        return broadcast_sizes(*(sizes(k) if isinstance(k, Value) else k.shape for k in keys))
    except BuildValueError as error:
        raise BuildIndexError(f"in an index, {error}") from None


def array_place(parts: list[Part]) -> int:
    """Where the arrays' axes go in the result: in place if they are side by side, else first."""
    advanced = [i for i, part in enumerate(parts) if part.kind in ("scalar", "array", "mask")]
    if not advanced or advanced[-1] - advanced[0] >= len(advanced):
        return 0
    return sum(part.kind != "gap" for part in parts[: advanced[0]])


def as_positions(key: Any) -> Any:
    """Integers in an array or a list, as int64: a NumPy array unless the graph computes them."""
    if holds_values(key):
        with draft().promoting():  # Positions are all widened, so a list may mix their types.
            key = tensor(key)
        if kind(key) not in "biu":
            raise BuildIndexError(f"an index holds integers or bools, not {key._described}")
        return key if kind(key) == "b" else cast(key, INT64)
    if hasattr(key, "__index__") and not isinstance(key, int | np.ndarray | np.generic):
        key = integer(key, "an index")
    try:
        array = np.asarray(key)
    except ValueError:
        raise BuildIndexError("the rows of an index must be equally long") from None
    if array.dtype.kind not in "biu" and (array.size or isinstance(key, np.ndarray)):
        what = f"an array of {array.dtype}" if array.ndim else repr(key)
        raise BuildIndexError(
            f"an index is an integer, a slice, ..., None, or integers or bools, not {what}"
        )
    return array if array.dtype.kind == "b" else array.astype(INT64, copy=False)


def require_in_range(x: Value, key: Any, axis: int) -> None:
    """Refuse a position that is certain to be out of range. On any other the operator fails."""
    size = size_at(x, axis)
    known = known_values(key) if isinstance(key, Value) else np.ravel(key)
    if known is None:
        ends = [key.as_size() if isinstance(key, Symbol) else None]
    else:
        ends = [int(np.min(known)), int(np.max(known))] if len(known) else []
    for index in ends:
        if isinstance(size, int) and isinstance(index, int) and not -size <= index < size:
            raise BuildIndexError(
                f"index {index} is out of range for axis {axis} of {x._described}"
            )
        if draft().tracing.handlers and not _is_in_range(index, size):
            guards.may_raise(draft(), IndexError, "an index is out of range")


def _is_in_range(index: Size, size: Size) -> bool:
    known = guards.known_ranges(draft())
    pairs = (dims.subtract(0, size), index), (index, dims.subtract(size, 1))
    return all(facts.at_most(a, b, known) for a, b in pairs)


def size_at(x: Value, axis: int) -> Size:
    return sizes(x)[axis] if has_rank(x) else None


def _classify(item: Any) -> tuple[str, Any]:
    if item is None or item is Ellipsis:
        return "new" if item is None else "gap", None
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        start, stop, step = (b if b is None else length(b, "a slice's bound") for b in bounds)
        if step is not None:
            require(step != 0, ValueError, "a slice's step cannot be zero")
        return "slice", slice(start, stop, None if isinstance(step, int) and step == 1 else step)
    if type(item) is int and abs(item) < 2**63:
        return "scalar", item
    if isinstance(item, Value) and has_kind(item.type, "iu") and has_rank(item) and not item.ndim:
        return "scalar", length(item, "an index")
    key = as_positions(item)
    if key.dtype == np.bool_:
        return "mask", key
    return ("scalar", int(key)) if isinstance(key, np.ndarray) and not key.ndim else ("array", key)


def _checked(x: Value, part: Part) -> Part:
    if part.kind in ("scalar", "array"):
        require_in_range(x, part.key, part.axis)
    elif part.kind == "mask":
        shape = sizes(part.key) if isinstance(part.key, Value) else part.key.shape
        if any(clash(size, size_at(x, part.axis + i)) for i, size in enumerate(shape)):
            raise BuildIndexError(
                f"a mask of shape {format_sizes(shape)} does not match {x._described} "
                f"from axis {part.axis}"
            )
        for axis, size in enumerate(part.key.shape, part.axis):
            require(size == length_at(x, axis), IndexError, "a mask does not match its axis")
    elif part.kind == "slice" and _covers(part.key, size_at(x, part.axis)):
        return part._replace(key=WHOLE)
    return part


def _covers(key: slice, size: Size) -> bool:
    """Whether a slice is certain to take all of an axis, in order."""
    bounds = (key.start, key.stop, key.step)
    if not any(isinstance(bound, Value) for bound in bounds) and isinstance(size, int):
        return range(size)[key] == range(size)
    from_start = key.start is None or (isinstance(key.start, int) and key.start == 0)
    to_end = key.stop is None or dims.at_most(size, size_of(key.stop))
    return from_start and to_end and key.step is None


_LAST, _FIRST = 2**63 - 1, -(2**63)


@implements(operator.getitem, view=True)
def getitem(x: Any, index: Any) -> Value:
    x = tensor(x)
    if isinstance(x.type, SequenceType):
        return node("SequenceAt", x, length(index, "a position in a sequence"))
    parts = parse(x, index)
    result = _select(x, parts)
    keys = index if isinstance(index, tuple) else (index,)
    forms = {_form_of(key) for key in keys}
    is_scalar = has_rank(result) and not result.ndim and not any(key is ... for key in keys)
    if is_scalar or Form.ARRAY in forms or any(part.kind in ("array", "mask") for part in parts):
        # NumPy puts the axes of index arrays first in memory.
        is_ordered = x._layout and not array_place(parts)
        copy = result.copy("C" if is_ordered and layout_of(keys) else "F")
        copy._form = Form.SCALAR
        return copy
    if Form.EITHER in forms:  # An index that is an array gives a copy, even at rank 0.
        return view_or_copy(result, x)
    view = _part_of(x, parts, result)
    view._index = index
    return view


def _form_of(key: Any) -> Form:
    if isinstance(key, Value):
        return key._form
    return Form.ARRAY if isinstance(key, np.ndarray) else Form.SCALAR


def _part_of(x: Value, parts: list[Part], result: Value) -> View:
    """The view for an index of integers and slices."""
    index = tuple(... if part.kind == "gap" else part.key for part in parts)
    inner = [*dropwhile(lambda p: p.kind == "scalar", (p for p in parts if p.key is not None))]
    has_gaps = any(not p.is_whole for p in inner[1:]) or (inner and inner[0].key.step is not None)
    layout = min(x._layout, Layout.ORDERED) if has_gaps else x._layout
    if has_rank(result) and result.ndim < 2:
        layout = max(layout, Layout.ORDERED)

    def back(before: Value, new: Value) -> Any:
        return before._numpy(operator.setitem, before, index, new)

    return View(result, x, lambda parent: _select(parent, parts), back, layout)


def _select(x: Value, parts: list[Part]) -> Value:
    arrays = [part for part in parts if part.kind in ("array", "mask")]
    while not arrays and parts and parts[0].kind == "scalar":  # So `x[i, 1:]` copies one row.
        x = node("Gather", x, parts[0].key)
        parts = [part._replace(axis=part.axis - 1) for part in parts[1:]]
    if len(arrays) > 1 or (arrays and not _is_compressible(arrays[0])):
        x, parts = without_masks(x, parts)
    if len(arrays) > 1:
        array_sizes(parts)
    x = sliced(x, {part.axis: part.key for part in parts if part.kind == "slice"})
    new_axes: list[int] = []
    axis, keys = 0, {}
    for part in parts:
        if part.kind == "scalar":
            x = node("Gather", x, part.key, axis=axis - len(new_axes) or None)
        elif part.kind == "mask":
            x = _compress(x, part.key, axis - len(new_axes))
        elif part.kind == "new":
            new_axes.append(axis)
        if part.kind in ("array", "mask"):
            keys[axis] = part.key if part.kind == "array" else None
        axis += part.kind not in ("scalar", "gap")
    x = expand_dims(x, new_axes)
    return _gather(x, keys, array_place(parts)) if keys else x


def sliced(x: Value, slices: dict[int, slice]) -> Value:
    """One Slice, from Python's slices by axis. Their bounds are integers, symbols or None."""
    cuts = {
        axis: _bounds(x, axis, key)
        for axis, key in slices.items()
        if any(bound is not None for bound in (key.start, key.stop, key.step))
    }
    if not cuts:
        return x
    starts, ends, steps = map(list, zip(*cuts.values(), strict=True))
    has_steps = any(size_of(step) != 1 for step in steps)
    inputs = [starts, ends, list(cuts), *[steps] * has_steps]
    return node("Slice", x, *map(vector, inputs))


def along(x: Value, axis: int, start: Any = None, stop: Any = None, step: Any = None) -> Value:
    return sliced(x, {axis: slice(start, stop, step)})


def coordinates(keys: list[Any]) -> Value:
    """Positions along several axes, broadcast together and listed along a new last axis."""
    if not any(isinstance(key, Value) for key in keys):
        arrays = np.broadcast_arrays(*keys)
        # A constant for a large grid would outweigh the nodes that compute it.
        if arrays[0].size <= max(1024, *map(np.size, keys)):
            return tensor(np.stack(arrays, axis=-1).astype(INT64))
    return stack(broadcast_arrays(*keys) if len(keys) > 1 else [tensor(keys[0])], -1)


@implements(np.take, order="C")
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Value:
    require_choice("mode", mode, ("raise", "wrap", "clip"))
    x, axis = flat_unless(tensor(a), axis)
    key = as_positions(indices).astype(INT64)
    if mode == "raise":
        require_in_range(x, key, axis)
    else:
        size = x.shape[axis]
        key = tensor(key) % size if mode == "wrap" else tensor(key).clip(0, size - 1)
    return node("Gather", x, key, axis=axis or None)


@implements(np.take_along_axis, order="K")
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Value:
    x, axis = flat_unless(tensor(arr), axis)
    key = tensor(as_positions(indices))
    if kind(key) == "b" or key.ndim != x.ndim:
        raise BuildIndexError(
            f"the indices must be integers of the rank of {x._described}, not {key.type}"
        )
    require_in_range(x, key, axis)
    broadcast_sizes(*(sizes(v)[:axis] + sizes(v)[axis + 1 :] for v in (x, key)))
    x, key = _stretched(x, key, axis), _stretched(key, x, axis)
    return node("GatherElements", x, key, axis=axis)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Value:
    mask = truth(condition)
    require_rank(mask, 1, 1)
    x, axis = flat_unless(tensor(a), axis)
    if not is_at_most(mask.shape[0], size := length_at(x, axis)):
        require(~mask[size:], IndexError, "a condition is true beyond the end of its axis")
    return node("Compress", x, mask, axis=axis)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Value:
    return compress(ravel(condition), arr)


@implements(np.flip, view=True)
def flip(m: Any, axis: Any = None) -> Value:
    m = tensor(m)
    axes = range(m.ndim) if axis is None else axes_in(m, axis)
    if has_rank(m) and not m.ndim:
        return getitem(m, ())

    def forward(x: Value) -> Value:
        return sliced(x, dict.fromkeys(axes, slice(None, None, -1)))

    return View(forward(m), m, forward, lambda _, new: forward(new), min(m._layout, Layout.ORDERED))


implements(np.flipud, view=True)(lambda m: flip(m, 0))
implements(np.fliplr, view=True)(lambda m: flip(m, 1))


def flat_unless(x: Value, axis: Any) -> tuple[Value, int]:
    """For many of NumPy's functions no axis means the one axis of the flattened operand."""
    if axis is None or (has_rank(x) and x.ndim == 0):
        x, axis = ravel(x), 0 if axis is None else axis
    return x, axis_in(x, axis)


def _bounds(x: Value, axis: int, key: slice) -> tuple[Any, Any, Any]:
    """A slice as ONNX's start, end and step."""
    start, stop, step = (
        max(_FIRST, min(bound, _LAST)) if isinstance(bound, int) else bound
        for bound in (key.start, key.stop, 1 if key.step is None else key.step)
    )
    if dims.at_most(0, size_of(step)):
        return 0 if start is None else start, _LAST if stop is None else stop, step
    if isinstance(step, int):
        first, last = -1, _FIRST
    else:
        first, last = (_choose(step < 0, *ends) for ends in ((-1, 0), (_FIRST, _LAST)))
    if isinstance(step, int) and isinstance(stop, int) and stop == _LAST:
        return 0, 0, 1  # onnxruntime would take this end to mean "as far as the step goes".
    stop = last if stop is None else stop
    size = size_at(x, axis)
    lowest = dims.minimum(dims.subtract(0, size), -1) or -1
    if start is None or dims.at_most(lowest, size_of(start)):
        return first if start is None else start, stop, step
    if isinstance(start, int) and isinstance(size, int) and isinstance(step, int):
        return 0, 0, 1
    # Going backwards from before the front, NumPy takes nothing, and ONNX the first element.
    is_empty = tensor(start) < -length_at(x, axis)
    return (
        start,
        _choose(is_empty if isinstance(step, int) else is_empty & (step < 0), 0, stop),
        step,
    )


def _choose(condition: Value, a: Any, b: Any) -> Any:
    return length(where(condition, a, b), "a bound")


def _is_compressible(part: Part) -> bool:
    return isinstance(part.key, Value) and part.kind == "mask" and part.key.ndim > 0


def _compress(x: Value, mask: Value, axis: int) -> Value:
    if mask.ndim == x.ndim > 1:
        return node("Compress", x, ravel(mask))
    if mask.ndim > 1:
        shape, end = x.shape, axis + mask.ndim
        x = reshape(x, [*shape[:axis], math.prod(shape[axis:end]), *shape[end:]])
    return node("Compress", x, ravel(mask), axis=axis)


def _gather(x: Value, keys: dict[int, Any], place: int) -> Value:
    """Index some axes by arrays, whose own axes go to `place`. None is a mask that was applied."""
    (axis, key), *others = keys.items()
    if others:
        positions = coordinates(list(keys.values()))
        x = node("GatherND", moveaxis(x, list(keys), range(len(keys))), positions)
        axis, rank = 0, positions.ndim - 1
    elif key is None:
        rank = 1
    else:
        x = node("Gather", x, key, axis=axis or None)
        rank = 0 if axis == place else key.ndim
    return x if axis == place else moveaxis(x, range(axis, axis + rank), range(place, place + rank))


def _stretched(x: Value, other: Value, axis: int) -> Value:
    """`x` broadcast with another tensor along every axis but one."""
    pairs = enumerate(zip(sizes(x), sizes(other), strict=True))
    needs = [i != axis and b != 1 and (a is None or a != b) for i, (a, b) in pairs]
    if not any(needs):
        return x
    shape = [size if need else 1 for size, need in zip(other.shape, needs, strict=True)]
    return expand(x, shape)
