"""What a graph under construction is made of. Protos are written from these at `build`.

They are not protos yet because names and wiring can change until then.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

from onnx import NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from modelkit.infer.facts import Fact

if TYPE_CHECKING:
    from modelkit.builder.draft import Draft

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_ranks = count()


class Block:
    """A list of nodes: the main graph, or the body of a control-flow node."""

    __slots__ = ("depth", "draft", "inputs", "is_open", "name", "nodes", "outputs")

    def __init__(self, draft: Draft, name: str, depth: int) -> None:
        self.draft = draft
        self.name = name
        self.depth = depth
        self.is_open = True
        self.inputs: list[Slot] = []
        self.nodes: list[Node] = []
        self.outputs: list[Slot] = []


class Slot:
    """One ONNX value: an input, an initializer, or the output of a node."""

    __slots__ = ("block", "fact", "info", "is_generated", "name", "node", "rank", "tensor")

    def __init__(self, block: Block, fact: Fact, node: Node | None = None) -> None:
        self.block = block
        self.fact = fact
        self.node = node
        self.name = ""
        self.is_generated = True
        self.rank = next(_ranks)
        self.tensor: TensorProto | SparseTensorProto | None = None
        # The `value_info` to write: for a type that inference cannot find, or one that was loaded.
        self.info: ValueInfoProto | None = None


class Node:
    """A call. One that came from a proto keeps it as `template`, so that no field is lost."""

    __slots__ = (
        *("attributes", "block", "bodies", "captures", "domain", "inputs", "is_attached"),
        *("op_type", "outputs", "rank", "template"),
    )

    def __init__(
        self,
        block: Block,
        domain: str,
        op_type: str,
        inputs: list[Slot | None],
        attributes: Sequence[bytes] = (),
    ) -> None:
        self.block = block
        self.domain = domain
        self.op_type = op_type
        self.inputs = inputs
        self.attributes = attributes
        self.outputs: list[Slot | None] = []
        self.bodies: Mapping[str, Block] = _NOTHING
        self.template: NodeProto | None = None
        # What the template's subgraphs read from outside, by the name that they use.
        self.captures: Mapping[str, Slot] = _NOTHING
        # Never below the rank of a node that it reads from, which bounds searches for cycles.
        self.rank = next(_ranks)
        self.is_attached = False

    def reads(self) -> list[Slot]:
        """The values that this node needs. Those that its bodies read follow from their outputs."""
        slots = [*filter(None, self.inputs)]
        if self.captures or self.bodies:
            slots += self.captures.values()
            slots += (slot for body in self.bodies.values() for slot in body.outputs)
        return slots


class Handle:
    """A user's reference to a slot. Assignment by index moves a handle; a slot never changes."""

    __slots__ = ("_slot",)
    _slot: Slot

    _is_weak: ClassVar[bool] = False
    """Whether it takes the element type of the operands beside it, as a Python number does."""

    @property
    def _draft(self) -> Draft:
        return self._slot.block.draft

    @property
    def _fact(self) -> Fact:
        return self._slot.fact
