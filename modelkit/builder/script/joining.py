"""Where two paths meet: one variable from what each left in it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.calls.literals import DType, dtype_of, is_literal, literal_kind
from modelkit.builder.handles import Handle, has_slot
from modelkit.builder.script.lists import ListValue, item_type, zeros
from modelkit.builder.script.places import MISSING, Place
from modelkit.builder.script.run import RESULT, Idle, Unusable
from modelkit.builder.symbols import Symbol
from modelkit.builder.trees import parts_of, rebuilt, with_parts
from modelkit.builder.value import Value
from modelkit.builder.writes import share
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Slot
from modelkit.infer.shapes import merge, shapeless
from modelkit.protos.elements import kind_of
from modelkit.protos.types import SequenceType, TensorType, Type, type_of

_WEAK = {"b": np.dtype(np.bool_), "i": np.dtype(np.int64), "f": np.dtype(np.float64)}


class Mismatch(Exception):
    """No one value can stand for both. The message follows the variable's name."""


class Kind(NamedTuple):
    """An element type, and whether it is a Python number's, which gives way to any other."""

    dtype: DType | None
    is_weak: bool

    def wrap(self, slot: Slot, *sources: object) -> Value:
        if self.is_weak:
            return Symbol(slot)
        value = (ListValue if any(isinstance(x, ListValue) for x in sources) else Value)(slot)
        share(value, value, *(x for x in sources if isinstance(x, Handle | np.ndarray)))
        return value


def as_list_value(draft: Draft, items: list[Any], examples: list[Any]) -> ListValue:
    """A sequence of these items, which will also have to hold ones like `examples`."""
    if not all(map(is_tensor, (*items, *examples))):
        raise Mismatch("holds something other than tensors and numbers")
    kind = kind_of_item((items or examples)[0])
    for item in (*items, *examples):
        kind = _common(kind, kind_of_item(item))
    slots = [as_slot(draft, item, kind.dtype) for item in items]
    made = (
        apply(draft, "SequenceConstruct", *slots)
        if slots
        else apply(draft, "SequenceEmpty", dtype=kind.dtype)
    )
    value = ListValue(made)
    if not items and (shape := getattr(type_of_item(examples[0]), "shape", None)) is not None:
        # Any shape is true of no items, and this one keeps the rank known where paths meet.
        sizes = (s if isinstance(s, int) or s in draft.size_sources else None for s in shape)
        value.typed(SequenceType(item_type(value)[tuple(sizes)]))
    share(value, value, *(item for item in items if getattr(item, "ndim", 0)))
    return value


def as_number(value: Any, dtype: Any = None) -> Symbol:
    """A value of one element as a Python number would be: with no type of its own."""
    draft, kind = value._draft, value.dtype.kind
    dtype = dtype or {"b": np.bool_, "i": np.int64, "u": np.int64}.get(kind, np.float64)
    if value._is_weak and value.dtype == dtype:
        return value  # type: ignore[no-any-return]
    tensor = Value(as_slot(draft, value, value.dtype))
    return Symbol((tensor.reshape(()) if tensor.ndim else tensor).astype(dtype)._slot)


def is_tensor(item: Any) -> bool:
    return has_slot(item) or isinstance(
        item, Slot | np.ndarray | np.number | np.bool_ | int | float
    )


def kind_of_item(item: Any) -> Kind:
    return (
        Kind(_WEAK[literal_kind(item)], True) if is_literal(item) else Kind(dtype_of(item), False)
    )


def type_of_item(item: Any) -> Type:
    if isinstance(item, Handle | Slot):
        return item.fact.type if isinstance(item, Slot) else item._fact.type
    return type_of(np.asarray(item))


def common_kind(a: Any, b: Any) -> Kind:
    first, second = kind_of_item(a), kind_of_item(b)
    if first.dtype is None or second.dtype is None:
        if merge(shapeless(type_of_item(a)), shapeless(type_of_item(b))) is None:
            raise Mismatch(f"is {_describe(a)} on one path and {_describe(b)} on another")
        return Kind(None, False)
    try:
        return _common(first, second)
    except Mismatch:
        raise Mismatch(
            f"is {_describe(a)} on one path and {_describe(b)} on another, and must have one "
            "element type; convert one with astype"
        ) from None


def join(a: Any, b: Any, leaf: Callable[[Any, Any], Any]) -> Any:
    """A structure like both, with `leaf(a, b)` wherever they hold different tensors."""
    if a is b:
        return a
    if is_tensor(a) and is_tensor(b):
        is_equal = type(a) is type(b) and type(a) in (bool, int, float) and repr(a) == repr(b)
        return a if is_equal else leaf(a, b)
    for item in (a, b):
        if item is MISSING or isinstance(item, Unusable):
            raise Mismatch(item)
    first, second = parts_of(a), parts_of(b)
    if type(a) is type(b) and first is not None and second is not None:
        if list(first) == list(second):
            return rebuilt(a, [join(first[key], second[key], leaf) for key in first])
    elif type(a) is type(b) and isinstance(a, str | bytes | range | slice) and a == b:
        return a
    raise Mismatch(f"is {_describe(a)} on one path and {_describe(b)} on another")


def as_left_by(changes: Mapping[Place, Any], item: Any) -> Any:
    """An item as a body left it, now that the body's changes to what it holds are undone."""
    if isinstance(item, Idle):
        return Idle(as_left_by(changes, item.item))
    if isinstance(item, Value) and Place(item) in changes:
        return kind_of_item(item).wrap(changes[Place(item)], item)
    parts = parts_of(item)
    if parts is None:
        return item
    now = parts | {place.key: new for place, new in changes.items() if place.holder is item}
    left = {key: as_left_by(changes, part) for key, part in now.items() if part is not MISSING}
    is_same = left.keys() == parts.keys() and all(left[key] is parts[key] for key in parts)
    return item if is_same else with_parts(item, left)


def each_tensor(item: Any, change: Callable[[Any], Any]) -> Any:
    if is_tensor(item):
        return change(item)
    parts = parts_of(item)
    if parts is None:
        return item
    return rebuilt(item, [each_tensor(part, change) for part in parts.values()])


def unusable(name: str, mismatch: Mismatch, *lines: Any) -> Unusable:
    [cause] = mismatch.args
    subject = "the result" if name == RESULT else name
    if isinstance(cause, Unusable):
        return cause
    if cause is MISSING:
        cause = "is used, but some path through a branch or loop on data has not set it, or has "
        cause += "deleted it; give it a value before"
    return Unusable(f"{subject} {cause}", *lines)


def filler(draft: Draft, type: Type, dtype: DType | None) -> Slot:
    """A value of a type, for a path on which it is never read."""
    if isinstance(type, SequenceType) and isinstance(type.item, TensorType):
        return apply(draft, "SequenceEmpty", dtype=type.item.dtype)
    if not isinstance(type, TensorType) or dtype is None:
        raise Mismatch(f"is {type} on some paths only")
    return zeros(draft, dtype, type.shape)


def label(value: Any, name: str) -> None:
    """Name a value after its variable, unless it has a name of its own already."""
    if not isinstance(value, Handle) or _is_measured_later(value):
        return
    slot, stem = value._slot, name.strip().removeprefix("_mk_").rstrip("_0123456789") or "value"
    made = slot.node.op_type if slot.node else "item"
    if slot.is_generated and slot.name.rpartition("/")[2].startswith(f"{made}_"):
        slot.block.draft.names.label(slot, stem if name.startswith("_mk_") else name.strip())


def _is_measured_later(value: Handle) -> bool:
    return isinstance(inspect.getattr_static(value, "_slot"), property)


def _common(a: Kind, b: Kind) -> Kind:
    assert a.dtype is not None
    assert b.dtype is not None
    rank_a, rank_b = ("bifcO".index(kind_of(k.dtype).replace("u", "i")) for k in (a, b))
    if a.is_weak and b.is_weak:
        return a if rank_a >= rank_b else b
    if a == b or (b.is_weak and rank_b <= rank_a < 4):
        return a
    if a.is_weak and rank_a <= rank_b < 4:
        return b
    raise Mismatch(f"holds both {a.dtype} and {b.dtype}")


def _describe(item: Any) -> str:
    if is_tensor(item):
        is_number = is_literal(item)
        return (
            f"a Python {_WEAK[literal_kind(item)].name.rstrip('64')}"
            if is_number
            else str(type_of_item(item))
        )
    parts = parts_of(item)
    if parts is not None:
        return f"a {type(item).__name__} of {len(parts)}"
    return repr(item) if item is None or isinstance(item, str) else f"a {type(item).__name__}"
