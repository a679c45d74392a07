"""What is written between square brackets, checked and matched to a tensor's axes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.calls import guards
from modelkit.builder.numpy.core import (
    INT64,
    broadcast_sizes,
    cast,
    draft,
    has_rank,
    holds_values,
    integer,
    kind,
    known_values,
    length,
    length_at,
    node,
    require,
    size_of,
    sizes,
    tensor,
)
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import BuildIndexError, BuildValueError
from modelkit.infer import ranges
from modelkit.infer.call import spell
from modelkit.infer.shapes import clash
from modelkit.ops import dims
from modelkit.protos.types import Shape, Size, has_kind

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
    return all(ranges.at_most(a, b, known) for a, b in pairs)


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
                f"a mask of shape {spell(shape)} does not match {x._described} "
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
