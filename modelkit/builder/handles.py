"""What a user holds of a value, and the check that it may be used where it is passed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from modelkit.errors import BuildError
from modelkit.graph.draft import Draft, escape_error
from modelkit.graph.nodes import Block, Slot, describe, is_in_graph
from modelkit.graph.revision import revive
from modelkit.infer.facts import Fact
from modelkit.protos.origins import Line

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
