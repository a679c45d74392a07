"""What a graph is made of. Protos are read into these records, and written from them.

Fields that most records leave alone have their defaults on the class, which keeps building fast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from modelkit.errors import printable
from modelkit.infer.facts import Fact
from modelkit.ops.schemas import Operator
from modelkit.ops.traits import Traits, traits_of
from modelkit.protos.functions import FunctionKey
from modelkit.protos.metadata import Ranges
from modelkit.protos.origins import Origin, Place
from modelkit.protos.types import UNKNOWN, Type

if TYPE_CHECKING:
    from modelkit.graph.draft import Draft

_T = TypeVar("_T")

next_serial = count().__next__
"""Numbers records in the order in which they are made."""


class Change(IntEnum):
    """The most that an edit may have changed in a value."""

    NONE = 0
    DATA = 1
    SIZES = 2
    RANK = 3
    TYPE = 4


class _OnDemand(Generic[_T]):
    """A field that is found when it is first read. `cached_property` makes all fields slower."""

    def __init__(self, find: Callable[[Any], _T]) -> None:
        self._find = find

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, record: Any, owner: type | None = None) -> _T:
        value = self._find(record)
        setattr(record, self._name, value)
        return value

    if TYPE_CHECKING:

        def __set__(self, record: Any, value: _T) -> None: ...


class Block:
    """A list of nodes: the main graph, a function, or one body of a node such as If or Loop."""

    owner: Node | None = None
    """The node whose body this is. A body that is still being traced has none yet."""
    attribute = ""
    """The attribute of the owner that holds it."""
    rest: GraphProto | None = None
    """The other fields of the proto that it was read from, `value_info` among them."""
    header: GraphProto | None = None
    """The name, doc string and metadata that a user gave it."""
    token: Slot | None = None
    """The result of its last guard."""

    def __init__(self, draft: Draft, name: str, parent: Block | None = None) -> None:
        self.draft = draft
        self.name = name
        self.parent = parent
        self.is_open = parent is None
        """Whether new nodes go here or into a body inside: the main graph, and bodies in trace."""
        self.inputs: dict[Slot, int] = {}
        self.outputs: dict[Output, int] = {}
        """Each input and output has a number, for `in_order`."""
        self.nodes: list[Node] = []
        self.kept: dict[Node | Slot, Slot] = {}
        """What came with the model unused, and is written back, and what a user asked to keep.
        A node that came so has a stand-in output."""
        self.annotations: dict[Slot, dict[str, Slot]] = {}
        """The parameters of quantized values, by role."""
        self.loaded: dict[str, Slot] = {}
        """The values by the names that `rest` has for them."""
        self.known: dict[object, bool] = {}
        """The conditions that its guards, or its being a branch, have settled."""
        self.ranges: Ranges = {}
        """What those conditions say of sizes."""

    @cached_property
    def node_names(self) -> dict[str, Node]:
        """An entry is stale once its node is dead, or has another name."""
        return {node.name: node for node in self.nodes if node.name}

    @cached_property
    def last_numbers(self) -> dict[str, int]:
        """By name, the number that last set a node apart from the others of that name."""
        return {}

    def outward(self) -> Iterator[Block]:
        """This block, then each that it lies in."""
        block: Block | None = self
        while block is not None:
            yield block
            block = block.parent

    def sees(self, slot: Slot) -> bool:
        return slot.block is self or slot.block in self.outward()

    def ends(self) -> list[Slot]:
        """The values that must be written, with all that they need."""
        kept = [slot for slot in self.kept.values() if slot.node is None or slot.node.is_alive]
        kept += (slot for roles in self.annotations.values() for slot in roles.values())
        return [*(output.slot for output in self.outputs), *self.inputs, *kept]

    def all_blocks(self) -> list[Block]:
        """This block, then those that lie in it."""
        blocks = [self]
        for block in blocks:  # It grows on the way.
            owners = filter(attrgetter("bodies"), block.nodes)
            blocks += (body for node in owners if node.is_alive for body in node.bodies)
        return blocks

    def all_nodes(self) -> Iterator[Node]:
        """The nodes that are alive, each followed by those in its bodies."""
        for node in self.nodes:
            if node.is_alive:
                yield node
                for body in node.bodies:
                    yield from body.all_nodes()


class Slot:
    """One ONNX value: an input, an initializer, the output of a node, or an undefined name."""

    fact = _OnDemand[Fact](lambda slot: slot.block.draft.infer(slot))
    """What follows from the inputs of the graph."""
    tensor: TensorProto | SparseTensorProto | None = None
    """An initializer's data, or an input's default."""
    serial = 0
    """An initializer's place among the others."""
    info: ValueInfoProto | None = None
    """An input's declaration, or a `value_info` that did not come with the model."""
    follows_inference = False
    """Whether `info` is written with the inferred type."""
    declared: Type = UNKNOWN
    """What the builder knows of its type beyond inference."""
    label: ValueInfoProto | None = None
    """A declaration that came with the model. It counts only where inference knows nothing."""
    invalidated = Change.NONE
    """How far edits may have made its declarations false."""

    def __init__(self, block: Block, fact: Fact | None, node: Node | None = None) -> None:
        self.block = block
        self.node = node
        self.name = ""
        self.is_generated = True
        """Whether its name makes way for one that a user chooses."""
        self.uses: dict[Node | Output, None] = {}
        """The nodes that are alive and have it as an input, at any depth, and the outputs."""
        if fact is not None:
            self.fact = fact


class Output:
    """One place in the outputs of a block."""

    follows_inference = False
    """Whether it has the type of its slot, whatever `info` says."""
    is_stated = False
    """Whether `info` is the user's own, and did not come with the model."""
    type_before: Type | None = None
    """For an output of the main graph, the slot's type before the first edit that reached it."""

    def __init__(self, block: Block, slot: Slot, info: ValueInfoProto | None = None) -> None:
        self.block = block
        self.slot = slot
        self.info = info


class Node:
    """A call of an operator or a function, whether traced or read from a proto."""

    name = ""
    overload = ""
    source: NodeProto | None = None
    """The proto that it was read from, or one with its notes. It supplies the other fields."""
    is_intact = False
    """Whether `source` can be written as it is."""
    comments: tuple[Place, ...] = ()
    """The nodes of the opened model whose comments it has."""
    references: Sequence[bytes] = ()
    """In a function, `attributes` as they are written if any refers to a parameter."""
    bodies: Sequence[Block] = ()
    """In the order of their attributes, which in `attributes` hold no graph."""
    is_alive = True
    """False once an edit has taken its last use, or the call that made it has failed."""
    is_settled = False
    """Whether it came with the model or an edit has rewired it, so that it is not a new node."""
    is_movable = False
    """Whether it is written in the innermost body that holds its uses, and not in `block`."""
    level = _OnDemand[float](attrgetter("serial"))
    """Never below that of a node which it needs. It bounds searches, and orders inference."""
    operator = _OnDemand[Operator | None](lambda node: node.block.draft.resolve(node))
    """The version of the operator that it calls, or None for a function or an unknown one."""

    def __init__(
        self,
        block: Block,
        domain: str,
        op_type: str,
        inputs: list[Slot | None],
        attributes: tuple[bytes, ...] = (),
    ) -> None:
        self.block = block
        self.domain = domain
        self.op_type = op_type
        self.inputs = inputs
        self.attributes = attributes
        """Serialized, as the cache of inference takes them."""
        self.outputs: list[Slot | None] = []
        self.origin: Origin = None
        self.serial = next_serial()

    @property
    def key(self) -> FunctionKey:
        return self.domain, self.op_type, self.overload

    @property
    def traits(self) -> Traits:
        return traits_of(self.domain, self.op_type)

    @property
    def first_name(self) -> str:
        """That of its first output, by which its line and its comments are known."""
        return next((slot.name for slot in self.outputs if slot), "")

    def needs(self) -> list[Slot]:
        """Its inputs, and the ends of its bodies, from which what they capture follows."""
        slots = [*filter(None, self.inputs)]
        for body in self.bodies:
            slots += body.ends()
        return slots

    def reads(self) -> list[Slot]:
        """Its inputs, then the values that its bodies capture."""
        slots = [*filter(None, self.inputs)]
        for body in self.bodies:
            inner = [slot for node in body.nodes if node.is_alive for slot in node.reads()]
            inner += (output.slot for output in body.outputs)
            slots += dict.fromkeys(slot for slot in inner if slot.block is not body)
        return slots


def owners(use: Node | Output) -> list[Node]:
    """The nodes in whose bodies a use lies, from the inside out."""
    return [block.owner for block in use.block.outward() if block.owner]


def describe(slot: Slot) -> str:
    return f"{printable(slot.name)} ({slot.fact.type})"


def is_in_graph(node: Node) -> bool:
    return node.is_alive and all(owner.is_alive for owner in owners(node))


def in_order(numbered: Mapping[_T, int]) -> list[_T]:
    return sorted(numbered, key=numbered.__getitem__)
