"""What a user holds of values, alone or nested in containers, and where it may be used."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

import numpy as np

from modelkit.errors import BuildError
from modelkit.graph.draft import Draft, escape_error
from modelkit.graph.nodes import Block, Slot, describe, is_in_graph
from modelkit.graph.revision import revive
from modelkit.infer.facts import Fact
from modelkit.protos.origins import Line
from modelkit.protos.types import Type

if TYPE_CHECKING:
    from modelkit.builder.memory import Sharing


class Layout(IntEnum):
    """How much is known of the order that NumPy would give a tensor in memory."""

    UNKNOWN = 0
    ORDERED = 1
    """Its axes are in C order, maybe with gaps, so what is computed from it is contiguous."""
    CONTIGUOUS = 2


class Form(Enum):
    """What NumPy would have for a tensor of rank 0. `+=` changes an array, and no scalar."""

    SCALAR = 0
    ARRAY = 1
    EITHER = 2


class Stale(Slot):
    """What a handle refers to after a write that may or may not have reached it."""

    def __init__(self, before: Slot, cause: str, line: Line) -> None:
        super().__init__(before.block, Fact(before.fact.type))
        self.name, self.cause, self.line = before.name, cause, line
        self.before: Slot = before.before if isinstance(before, Stale) else before
        """It still has the same shape."""

    def refusal(self) -> BuildError:
        return BuildError(f"{describe(self)} {self.cause}\n  {self.line}")


class Handle:
    """A user's reference to a slot. A write in place moves a handle to another slot."""

    __slots__ = ("_form", "_home", "_layout", "_sharing", "_slot")
    _slot: Slot
    _home: Block
    """The block that new nodes went to when the handle was made."""

    _layout: Layout
    _form: Form
    _sharing: Sharing | None
    """Set only where NumPy's array might share the memory of others; see `memory.py`."""

    _is_weak: ClassVar[bool] = False
    """Whether it takes the element type of the operands beside it, as a Python number does."""
    _has_parts: ClassVar[bool] = False
    """Whether it is complex: a dataclass of two handles, with no slot of its own."""

    @property
    def _root(self) -> Handle:
        """The handle that holds its elements: itself, unless it is a view."""
        return self

    @property
    def _draft(self) -> Draft:
        return self._home.draft

    @property
    def _fact(self) -> Fact:
        return self._slot.fact

    @property
    def _described(self) -> str:
        return describe(self._slot)

    def _as_slot(self, draft: Draft, dtype: Any) -> Slot:
        """For a handle that is weak, its slot in an element type."""
        raise NotImplementedError


Wrap = Callable[[Slot], Any]
"""Makes the handle that a user sees. It is `Value`, which lies above the code that needs it."""


def has_slot(item: object) -> TypeGuard[Handle]:
    return isinstance(item, Handle) and not item._has_parts


def slot_of(draft: Draft, value: Handle) -> Slot:
    """The slot of a value that a user passed in, if it can be used here."""
    slot = value._slot
    block, node = slot.block, slot.node
    if block.draft is not draft:
        inside = draft.parent or block.draft.parent
        fix = "pass it to the function as an argument" if inside else "join them with mk.inline"
        raise BuildError(
            f"values of two graphs cannot be mixed: {describe(slot)} belongs to a different graph, "
            f"'{block.draft.root.name}', not '{draft.root.name}'; {fix}"
        )
    if block.is_open and (node.is_alive if node else draft.names.holds(slot)):
        return slot
    if isinstance(slot, Stale):
        raise slot.refusal()
    # A handle that an edit got from a finished body may be used; one kept from its trace may not.
    if not block.is_open and not value._home.is_open:
        raise escape_error(slot)
    if draft.names.holds(slot):
        if node and not is_in_graph(node):
            draft.journal.attempt(revive, slot)
    elif slot.tensor is None:
        cause = "was made by a call that failed" if node else "was dropped, or its call failed"
        raise BuildError(f"{describe(slot)} {cause}, and no longer exists")
    elif slot.is_generated:  # A constant that was first made in an attempt that was undone.
        draft.names.generate(slot, "const")
    else:
        draft.names.assign(slot, slot.name)
    return slot


def find_draft(operands: Iterable[Any]) -> Draft | None:
    """The graph of the first value among operands, or in a list among them."""
    for operand in operands:
        if isinstance(operand, Handle):
            return operand._draft
        if isinstance(operand, list | tuple) and (draft := find_draft(operand)):
            return draft
    return None


# Arguments, state and results: a value, or tuples, lists, dicts and dataclasses of values.

_TENSORS = (Handle, np.ndarray, np.generic, Type)


def leaves(tree: Any) -> list[Any]:
    parts = _groups_parts(tree)
    if parts is None:
        return [] if tree is None else [tree]
    return [leaf for part in parts.values() for leaf in leaves(part)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    parts = _groups_parts(tree)
    if parts is None:
        return None if tree is None else change(tree)
    return with_parts(tree, {key: map_leaves(change, part) for key, part in parts.items()})


def refill(tree: Any, items: Iterable[Any]) -> Any:
    """The structure of `tree` with other leaves."""
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), tree)


def in_order_of(model: Any, tree: Any) -> Any:
    """`tree` with the keys of its dicts in the order that they have in `model`."""
    wanted, parts = _groups_parts(model), _groups_parts(tree)
    if wanted is None or parts is None or wanted.keys() != parts.keys():
        return tree
    return with_parts(tree, {key: in_order_of(part, parts[key]) for key, part in wanted.items()})


def outline(tree: Any) -> str:
    """The structure as messages show it, such as `(value, value)`. Lists count as tuples."""
    parts = _groups_parts(tree)
    if parts is None:
        return "None" if tree is None else "value"
    if isinstance(tree, list | tuple):
        return f"({', '.join(map(outline, tree))}{',' if len(tree) == 1 else ''})"
    return "{" + ", ".join(f"{key!r}: {outline(part)}" for key, part in parts.items()) + "}"


def has_keys(tree: Any) -> bool:
    is_positional = isinstance(tree, list | tuple) and not hasattr(tree, "_fields")
    return not is_positional and _groups_parts(tree) is not None


def leaf_names(stem: str, tree: Any, *, always_prefixed: bool = False) -> list[str]:
    """A name for each leaf, from the keys and fields on the way to it, or else `stem_n`."""
    paths = list(_paths(tree))
    if not any(isinstance(step, str) for path in paths for step in path):
        is_single = len(paths) == 1 and not isinstance(tree, tuple)
        return [stem] if is_single else [f"{stem}_{i}" for i in range(len(paths))]
    has_one_each = len({path[0] for path in paths}) == len(paths) == len(parts_of(tree) or ())
    if has_one_each and has_keys(tree) and isinstance(tree, dict | tuple):
        paths = [path[:1] for path in paths]
    start = [] if has_keys(tree) and not always_prefixed else [stem]
    names = ["_".join(map(str, (*start, *path))) for path in paths]
    return names if len(set(names)) == len(names) else [f"{n}_{i}" for i, n in enumerate(names)]


def parts_of(item: Any) -> dict[Any, Any] | None:
    """What a tuple, list, dict or dataclass holds, by position, key or field."""
    if isinstance(item, dict):
        return item
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type | Type):
        fields = (field.name for field in dataclasses.fields(item))
        return {name: getattr(item, name) for name in fields if hasattr(item, name)}
    return None


def with_parts(tree: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(tree, dict):
        return parts
    if isinstance(tree, list | tuple):
        items = list(parts.values())
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    new = copy.copy(tree)  # Its `__init__` may convert or check what it is given.
    for name, part in parts.items():
        object.__setattr__(new, name, part)
    return new


def _groups_parts(tree: Any) -> dict[Any, Any] | None:
    """A list of numbers spells a tensor, and a dataclass's strings and objects are settings."""
    if has_slot(tree) or isinstance(tree, np.ndarray):
        return None
    parts = parts_of(tree)
    if parts is None or isinstance(tree, dict | tuple):
        return parts
    if isinstance(tree, list):
        is_group = not tree or any(
            _holds_tensors(x) and not isinstance(x, np.generic) for x in tree
        )
        return parts if is_group else None
    data = {k: x for k, x in parts.items() if _holds_tensors(x) or isinstance(x, int | float)}
    return data or None


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, _TENSORS) or _groups_parts(item) is not None


def _paths(tree: Any) -> Iterator[tuple[Any, ...]]:
    parts = _groups_parts(tree)
    if parts is None:
        yield from () if tree is None else [()]
        return
    keys = getattr(tree, "_fields", None) or (map(str, parts) if has_keys(tree) else parts)
    for key, part in zip(keys, parts.values(), strict=True):
        yield from ((key, *path) for path in _paths(part))
