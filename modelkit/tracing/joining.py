"""Where two paths meet: one variable from what each left in it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from modelkit.arrays.complex_values import Complex
from modelkit.builder import memory
from modelkit.builder.array_functions import is_complex
from modelkit.builder.calls.append import (
    DType,
    apply,
    as_slot,
    cast_slot,
    dtype_of,
    is_literal,
    literal_kind,
)
from modelkit.builder.handles import Form, Handle, Layout, Stale, has_slot, parts_of, with_parts
from modelkit.builder.symbols import Symbol, is_measured_later, limit_of
from modelkit.builder.value import Value
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Slot
from modelkit.infer.facts import merge, shapeless
from modelkit.protos.elements import kind_of
from modelkit.protos.types import SequenceType, TensorType, Type, type_of
from modelkit.tracing.lists import ListValue, Packed, as_vector, is_row, item_type, packing, zeros
from modelkit.tracing.numbers import NumberOrScalar, PossibleNumber, wide_dtype
from modelkit.tracing.places import MISSING, RESULT, Idle, Maybe, Unusable
from modelkit.tracing.run import Run, current_run
from modelkit.tracing.run import parts as value_parts

_WEAK = {"b": np.dtype(np.bool_), "i": np.dtype(np.int64), "f": np.dtype(np.float64)}


class Mismatch(Exception):
    """No one value can stand for both. The message follows the variable's name."""


class Kind(NamedTuple):
    """What Python and NumPy would know of a tensor, a number or a list, beyond its type."""

    dtype: DType | None
    """None for what is no tensor."""
    is_weak: bool = False
    """Whether it is a Python number, or a list of them, whose type gives way to any other."""
    may_be_number: bool = False
    """Whether it is a Python number on some paths that `dtype` might not serve."""
    may_be_integer: bool = False
    """Whether a Python float is an int on some paths."""
    limit: int = 0
    """For a Python integer, a bound on its absolute value."""
    layout: Layout = Layout.CONTIGUOUS
    form: Form = Form.SCALAR
    is_list: bool = False
    packed: Packed = Packed.NONE
    was_number: bool = False
    """Whether it is a Python number on some paths, even if `dtype` serves."""

    def wrap(self, slot: Slot) -> Value:
        if self.is_list:
            return ListValue(slot, self.is_weak, self.packed)
        if self.is_weak:
            return Symbol(slot, self.limit, self.may_be_integer)
        if self.may_be_number and self.dtype:
            return NumberOrScalar(slot, self.dtype)
        value = PossibleNumber(slot) if self.was_number else Value(slot)
        value._layout, value._form = self.layout, self.form
        return value

    def slot(self, draft: Draft, item: Any) -> Slot:
        """An item as the value that `wrap` takes."""
        if isinstance(item, Unset):
            dtype = wide_dtype(self.dtype) if self.may_be_number else self.dtype
            return filler(draft, item.type, dtype)
        if isinstance(item, Slot):  # It may be a constant that an undone try has let go of.
            item = Value(item)
        if not self.may_be_number:
            return as_slot(draft, item, self.dtype)
        if isinstance(item, NumberOrScalar):
            return item.wide
        wide = wide_dtype(self.dtype)
        return cast_slot(
            draft, as_slot(draft, item, wide if wide.kind == "f" else self.dtype), wide
        )


@dataclass(eq=False)
class Unset:
    """Stands for a tensor on a path where it is never read."""

    kind: Kind
    type: Type


def as_list_value(run: Run, items: Sequence[Any], examples: Sequence[Any]) -> ListValue:
    """A sequence of these items, which will also have to hold ones like `examples`."""
    draft, items = run.draft, [run.operand(item) for item in items]
    packed = reduce(operator.or_, map(_packed, [*items, *examples]), Packed.NONE)
    items = [as_vector(item) if is_row(item) else item for item in items]
    examples = [_like_vector(item) if is_row(item) else item for item in examples]
    every = [*items, *examples]
    if not all(is_tensor(x) and kind_of_item(x).dtype is not None for x in every):
        raise Mismatch("holds something other than tensors, numbers and rows of numbers")
    kind = kind_of_item(every[0])
    for item in every:
        kind = _common(kind, kind_of_item(item))
    slots = [as_slot(draft, item, kind.dtype) for item in items]
    made = (
        apply(draft, "SequenceConstruct", *slots)
        if slots
        else apply(draft, "SequenceEmpty", dtype=kind.dtype)
    )
    value = ListValue(made, kind.is_weak, Packed.NONE if kind.is_weak else packed)
    if not items and (shape := getattr(type_of_item(examples[0]), "shape", None)) is not None:
        # Any shape is true of no items, and this one keeps the rank known where paths meet.
        sizes = (s if isinstance(s, int) or s in draft.size_sources else None for s in shape)
        value.typed(SequenceType(item_type(value)[tuple(sizes)]))
    memory.hold(value, memory.buffers(handles(run, items)))
    return value


def _packed(item: Any) -> Packed:
    return item.kind.packed if isinstance(item, Unset) else packing(item)


def _like_vector(row: Any) -> Unset:
    dtype = np.result_type(*(kind_of_item(item).dtype for item in row))
    return Unset(Kind(dtype, form=Form.ARRAY), type_of(np.zeros(len(row), dtype)))


def is_tensor(item: Any) -> bool:
    return has_slot(item) or isinstance(
        item, Slot | Unset | np.ndarray | np.number | np.bool_ | int | float
    )


def kind_of_item(item: Any) -> Kind:
    if isinstance(item, Unset):
        return item.kind
    if isinstance(item, ListValue):
        return Kind(None, item.holds_numbers, is_list=True, packed=item.packed)
    if is_literal(item) and not isinstance(item, np.generic):
        kind = literal_kind(item)
        is_either, limit = getattr(item, "_may_be_integer", False), kind != "f" and limit_of(item)
        return Kind(_WEAK[kind], True, may_be_integer=is_either, limit=int(limit))
    dtype = item.dtype if isinstance(item, np.float64) else dtype_of(item)
    form = item._form if isinstance(item, Handle) else Form(isinstance(item, np.ndarray))
    typed = Kind(dtype, layout=memory.layout_of(item), form=form)
    if isinstance(item, PossibleNumber):
        return typed._replace(was_number=True, may_be_number=isinstance(item, NumberOrScalar))
    return typed


def type_of_item(item: Any) -> Type:
    if isinstance(item, Handle | Slot):
        return item.fact.type if isinstance(item, Slot) else item._fact.type
    return item.type if isinstance(item, Unset) else type_of(np.asarray(item))


def common_kind(a: Any, b: Any, *, is_start: bool = False) -> Kind:
    """If `a` `is_start` of a loop, an int may stand for a float, as in `total = 0`."""
    first, second = kind_of_item(a), kind_of_item(b)
    difference = f"is {_describe(a)} on one path and {_describe(b)} on another"
    if first.dtype is None or second.dtype is None:
        if merge(shapeless(type_of_item(a)), shapeless(type_of_item(b))) is None:
            raise Mismatch(difference)
        is_list, packed = first.is_list or second.is_list, first.packed | second.packed
        return Kind(None, first.is_weak and second.is_weak, is_list=is_list, packed=packed)
    try:
        kind = _common(first, second)
    except Mismatch:
        message = f"{difference}, and must have one element type; convert one with astype"
        raise Mismatch(message) from None
    if first.is_weak != second.is_weak:
        number, typed = (a, b) if first.is_weak else (b, a)
        is_int_for_float = kind_of_item(number).dtype != wide_dtype(kind.dtype) and not is_start
        is_served = _serves(kind.dtype, number) and not is_int_for_float
        if getattr(type_of_item(typed), "shape", None) == ():
            return kind._replace(was_number=True, may_be_number=kind.may_be_number or not is_served)
    return kind


class Ending:
    """What containers and values were at the end of a body, before its changes are undone."""

    def __init__(self, run: Run, items: Iterable[Any]) -> None:
        self._kept: dict[int, tuple[Any, Any]] = {}
        pending = list(items)
        while pending:
            item = pending.pop()
            if isinstance(item, Idle):
                pending.append(item.item)
            elif id(item) in self._kept:
                continue
            elif has_slot(value := run.mirrors.current(item)) and not value._is_weak:
                self._kept[id(item)] = item, _frozen(value)
            elif (parts := parts_of(item)) is not None:
                self._kept[id(item)] = item, dict(parts)
                pending += parts.values()

    def parts(self, item: Any) -> dict[Any, Any] | None:
        kept = self._kept.get(id(item))
        return kept[1] if kept and isinstance(kept[1], dict) else parts_of(item)

    def tensor(self, item: Any) -> Any:
        kept = self._kept.get(id(item))
        tensor = kept[1] if kept else item
        if isinstance(slot := getattr(tensor, "_slot", None) if kept else tensor, Stale):
            raise Mismatch(Unusable(str(slot.refusal())))
        return tensor


Leaf = Callable[[Any, Any], Any]


def join(a: Any, b: Any, leaf: Leaf, parts: Sequence[Any] = (parts_of, parts_of)) -> Any:
    """A structure like both, with `leaf(a, b)` wherever they hold different tensors.

    One of a leaf's arguments is `Idle` where that path does not read it. `parts` opens the
    containers of each side.
    """
    if a is b:
        return a
    if isinstance(a, Idle) or isinstance(b, Idle):
        side = int(isinstance(a, Idle))
        idle, item = (b, a, b)[side : side + 2]
        if isinstance(item, Idle):
            return item
        return each_tensor(item, lambda x: leaf(idle, x) if side else leaf(x, idle), parts[side])
    if all(map(is_tensor, map(_real_part, (a, b)))) and (is_complex(a) or is_complex(b)):
        a, b = (_in_parts(item, a if isinstance(a, Complex) else b) for item in (a, b))
    if is_tensor(a) and is_tensor(b):
        is_equal = type(a) is type(b) and type(a) in (bool, int, float) and repr(a) == repr(b)
        return a if is_equal else leaf(a, b)
    for item in (a, b):
        if item is MISSING or isinstance(item, Unusable):
            raise Mismatch(item)
    if all(x is None or isinstance(x, Maybe) or is_tensor(x) for x in (a, b)):
        x, y = _as_maybe(a), _as_maybe(b)
        return Maybe(join(x.is_set, y.is_set, leaf, parts), join(x.item, y.item, leaf, parts))
    if {type(a), type(b)} == {list, ListValue}:
        return leaf(a, b)
    first, second = parts[0](a), parts[1](b)
    if type(a) is type(b) and first is not None and second is not None:
        if list(first) == list(second):
            return with_parts(a, {key: join(first[key], second[key], leaf, parts) for key in first})
    elif type(a) is type(b) and isinstance(a, str | bytes | range | slice | np.dtype) and a == b:
        return a
    raise Mismatch(
        f"is {_describe(a)} on one path and {_describe(b)} on another; only tensors and numbers "
        "may differ, so keep a number that says which"
    )


def each_tensor(item: Any, change: Callable[[Any], Any], open: Any = parts_of) -> Any:
    """A structure with its tensors changed. What holds none stays the same object."""

    def changed(part: Any, around: tuple[int, ...]) -> Any:
        if is_tensor(part):
            return change(part)
        if id(part) in around or (parts := open(part)) is None:
            return part
        new = {key: changed(inner, (*around, id(part))) for key, inner in parts.items()}
        now = parts_of(part) or {}
        is_same = now.keys() == new.keys() and all(new[key] is now[key] for key in now)
        return part if is_same else with_parts(part, new)

    return changed(item, ())


def tensors(item: Any) -> list[Any]:
    found: list[Any] = []
    each_tensor(item, lambda leaf: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return found


def handles(run: Run, items: Iterable[Any]) -> list[Handle]:
    """The values that have the memory of those items that are arrays or lists."""
    found = (run.mirror(run.draft, x) if isinstance(x, np.ndarray) else x for x in items)
    whole = (part for item in found if isinstance(item, Value) for part in value_parts(item))
    return [item for item in whole if memory.is_mutable(item)]


def link(run: Run, joined: Sequence[tuple[Value, Sequence[Any]]]) -> None:
    """Note what memory new values may have. Each comes with what it is on each path."""
    arrays = [
        (value, [handles(run, tensors(item)) for item in paths])
        for value, paths in joined
        if memory.is_mutable(value)
    ]
    for (a, firsts), (b, seconds) in combinations(arrays, 2):
        if not any(map(may_overlap, firsts, seconds)):
            keep_apart(a, b)
    for value, paths in arrays:
        memory.hold(value, memory.buffers(source for path in paths for source in path))


def may_overlap(first: Iterable[Handle], second: Sequence[Handle]) -> bool:
    return any(memory.may_share(a, b) for a in first for b in second)


def keep_apart(a: Handle, b: Handle) -> None:
    memory.sharing(a).apart.append(b)
    memory.sharing(b).apart.append(a)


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
    if not has_slot(value) or is_measured_later(value) or " " in name:
        return
    slot = value._slot
    made = slot.node.op_type if slot.node else "item"
    if slot.is_generated and slot.name.rpartition("/")[2].startswith(f"{made}_"):
        if name.startswith("_mk_"):
            name = name.removeprefix("_mk_").rstrip("_0123456789")
        slot.block.draft.names.label(slot, name if name.strip("_") else "value")


def _frozen(value: Any) -> Any:
    if isinstance(value, NumberOrScalar):
        return value
    return kind_of_item(value).wrap(value._slot)


def _real_part(item: Any) -> Any:
    return item.real if isinstance(item, Complex | complex) else item


def _in_parts(item: Any, other: Any) -> Any:
    """A complex number or array, or a Python number beside one, as the two parts of a value."""
    if isinstance(item, Handle | Slot | Unset) or not (is_complex(item) or is_literal(item)):
        return item
    like = other if isinstance(other, Complex) else Complex.__new__(Complex)
    if like is not other:
        like.real = like.imag = like._sharing = None  # type: ignore[assignment]
        like._home, like._layout, like._form = (
            current_run().draft.block,
            Layout.UNKNOWN,
            Form.SCALAR,
        )
    number = complex(item) if type(item) in (bool, int, float) else item
    return with_parts(like, {"real": number.real, "imag": number.imag})


def _as_maybe(item: Any) -> Maybe:
    if isinstance(item, Maybe):
        return item
    return Maybe(False, Idle()) if item is None else Maybe(True, item)


def _serves(dtype: Any, number: Any) -> bool:
    """Whether a Python number would behave the same in an element type, but for rounding."""
    if dtype.kind == "b" or dtype.itemsize == 8:
        return True
    if kind_of(dtype) != "f" or isinstance(number, Handle | Unset):
        return False
    with np.errstate(over="ignore"):
        return bool(float(np.array(number).astype(dtype)) == number or number != number)


def _common(a: Kind, b: Kind) -> Kind:
    assert a.dtype is not None
    assert b.dtype is not None
    rank_a, rank_b = ("bifcO".index(kind_of(k.dtype).replace("u", "i")) for k in (a, b))
    if a.is_weak and b.is_weak:
        is_either = rank_a != rank_b or a.may_be_integer or b.may_be_integer
        wider = a if rank_a >= rank_b else b
        return wider._replace(limit=max(a.limit, b.limit), may_be_integer=is_either)
    if not a.is_weak and (b.is_weak or a.dtype == b.dtype) and rank_b <= rank_a:
        if b.is_weak and rank_a == 4:
            raise Mismatch(f"holds both {a.dtype} and {b.dtype}")
        return a._replace(
            may_be_number=a.may_be_number or b.may_be_number,
            was_number=a.was_number or b.was_number,
            layout=min(a.layout, b.layout),
            form=a.form if a.form is b.form else Form.EITHER,
        )
    if a.is_weak and rank_a <= rank_b:
        return _common(b, a)
    raise Mismatch(f"holds both {a.dtype} and {b.dtype}")


def _describe(item: Any) -> str:
    if is_tensor(item):
        kind = kind_of_item(item)
        is_number = kind.is_weak and kind.dtype
        return f"a Python {kind.dtype.name.rstrip('64')}" if is_number else str(type_of_item(item))  # type: ignore[union-attr]
    parts = parts_of(item)
    if parts is not None:
        return f"a {type(item).__name__} of {len(parts)}"
    return repr(item) if item is None or isinstance(item, str) else f"a {type(item).__name__}"
