"""The state of a graph under construction. `Graph` and `Value` are faces over it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from onnx import FunctionProto, SparseTensorProto, TensorProto

from modelkit.builder.constants import Constants
from modelkit.builder.domains import Domains
from modelkit.builder.journal import Journal
from modelkit.builder.names import Names
from modelkit.builder.records import Block, Handle, Node, Slot
from modelkit.errors import BuildError, printable
from modelkit.infer.facts import Fact, fact_of
from modelkit.protos.elements import Array
from modelkit.protos.functions import FunctionKey
from modelkit.protos.types import TensorType

_T = TypeVar("_T")

TRACING: ContextVar[Draft | None] = ContextVar("tracing", default=None)
"""The graph that a user's function is being called to fill, if any."""


class Draft:
    """A main graph or, given a `parent`, the body of one of its functions."""

    def __init__(
        self, name: str, opset: int | Mapping[str, int], parent: Draft | None = None
    ) -> None:
        self.parent = parent
        self.owner: Any = None
        self.journal: Journal = parent.journal if parent else Journal()
        self.domains: Domains = parent.domains if parent else Domains(opset, self.journal)
        self.constants: Constants = parent.constants if parent else Constants()
        self.functions: dict[FunctionKey, FunctionProto] = parent.functions if parent else {}
        self.names = Names(self.journal)
        self.root = self.block = Block(self, name, 0)
        self.shared: dict[Hashable, Slot] = {}
        """Shape computations, which are made once."""
        self.pooled: dict[Hashable, Slot] = {}
        """Constants by content."""
        self.size_sources: dict[str, tuple[Slot, int]] = {}
        """Where to measure each named dimension."""
        self.unindexed: list[Node] = []
        """The nodes that were added since readers were last looked up."""

    @property
    def opset(self) -> int:
        return self.domains.pinned[""]

    def slot_of(self, value: Handle) -> Slot:
        """The slot of a value that a user passed in, if it can be used here."""
        slot = value._slot
        if slot.block.is_open and self.names.slots.get(slot.name) is slot:
            return slot
        described = f"{printable(slot.name)} ({slot.fact.type})"
        owner = slot.block.draft
        if owner is not self:
            inside = self.parent or owner.parent
            fix = "pass it to the function as an argument" if inside else "join them with mk.inline"
            raise BuildError(
                f"values of two graphs cannot be mixed: {described} belongs to a different graph, "
                f"'{owner.root.name}', not '{self.root.name}'; {fix}"
            )
        if not slot.block.is_open:
            raise BuildError(
                f"{described} was made inside a body ({slot.block.name}) and escapes it; "
                "return it from the body to use it outside"
            )
        if slot.tensor is None:
            raise BuildError(f"{described} was made by a call that failed, and no longer exists")
        # A constant that was first made in an attempt that was undone.
        if slot.is_generated:
            self.names.generate(slot, "const")
        else:
            self.names.assign(slot, slot.name)
        return slot

    def add_input(self, name: str, fact: Fact) -> Slot:
        slot = Slot(self.root, fact)
        self.names.assign(slot, name)
        self.journal.append(self.root.inputs, slot)
        if isinstance(fact.type, TensorType):
            for axis, size in enumerate(fact.type.shape or ()):
                if isinstance(size, str):
                    self.size_sources.setdefault(size, (slot, axis))
        return slot

    def stored(self, tensor: TensorProto | SparseTensorProto, fact: Fact) -> Slot:
        """An initializer that has no name yet."""
        slot = Slot(self.root, fact)
        slot.tensor = tensor
        return slot

    def constant(self, array: Array, name: str = "") -> Slot:
        """The one initializer with this content. `name` is a suggestion."""
        tensor = self.constants.tensor(array)
        slot = self.pooled.get(id(tensor))
        if slot is None:
            slot = self.stored(tensor, fact_of(array))
            if name:
                self.names.suggest(slot, name)
            else:
                self.names.generate(slot, "const")
            self.journal.put(self.pooled, id(tensor), slot)
        return slot

    def add_node(self, node: Node, facts: Sequence[Fact]) -> list[Slot]:
        """Add a node whose outputs have these facts, and name the outputs after its operator."""
        slots = []
        for fact in facts:
            slots.append(slot := Slot(node.block, fact, node))
            self.names.generate(slot, node.op_type)
        node.outputs += slots
        self.append(node)
        return slots

    def append(self, node: Node) -> None:
        self.journal.append(node.block.nodes, node)
        self.journal.append(self.unindexed, node)

    def trace(
        self, function: Callable[..., _T], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> _T:
        """Call a function with this as the graph under way."""
        token = TRACING.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            TRACING.reset(token)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Send new nodes to a body. Its values can be used only meanwhile."""
        outer, self.block, block.is_open = self.block, block, True
        try:
            yield
        finally:
            self.block, block.is_open = outer, False
