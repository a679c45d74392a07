"""The state of a graph under construction, and adding to it."""

from __future__ import annotations

from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from onnx import FunctionProto, ModelProto, SparseTensorProto, TensorProto, ValueInfoProto

from modelkit.errors import BuildError, printable
from modelkit.graph.budget import Budget
from modelkit.graph.domains import Domains
from modelkit.graph.inference import infer_on_demand
from modelkit.graph.journal import Journal, users_origin
from modelkit.graph.names import NameTable
from modelkit.graph.nodes import Block, Node, Output, Slot, describe, next_serial
from modelkit.infer.facts import Fact, fact_of
from modelkit.ops.schemas import Operator
from modelkit.protos.elements import Array
from modelkit.protos.functions import FunctionKey
from modelkit.protos.metadata import Ranges
from modelkit.protos.origins import Table
from modelkit.protos.tensors import from_array
from modelkit.protos.types import Size, TensorType, Type
from modelkit.protos.versions import lists_weights
from modelkit.protos.weights import MAX_INLINE_BYTES, read, store

# The tensors of a graph's constants. Those that are equal bit for bit are stored once.

_SAMPLES = 64
_CANDIDATES = 8  # Bounds the comparisons among large arrays that agree wherever they are sampled.
_CHUNK = 1 << 20


class Constants:
    def __init__(self) -> None:
        self.weights: dict[str, Array] = {}
        self._small: dict[Hashable, tuple[TensorProto, Fact]] = {}
        self._large: dict[Hashable, list[TensorProto]] = {}

    def entry(self, array: Array) -> tuple[TensorProto, Fact]:
        """The one unnamed tensor with this array's type, shape and bits, and its fact."""
        dtype = array.dtype
        if array.nbytes <= MAX_INLINE_BYTES or dtype.hasobject:
            key = dtype, array.shape, tuple(array.flat) if dtype.hasobject else array.tobytes()
            entry = self._small.get(key)
            if entry is None:
                entry = self._small[key] = from_array(array), fact_of(array)
            return entry
        sample = array.flat[:: array.size // _SAMPLES | 1].tobytes()
        candidates = self._large.setdefault((dtype, array.shape, sample), [])
        for candidate in candidates[-_CANDIDATES:]:
            if _same_bits(array, read(candidate, self.weights)):
                return candidate, fact_of(array)
        candidates.append(store(array, "", self.weights))
        return candidates[-1], fact_of(array)

    def tensor(self, array: Array) -> TensorProto:
        return self.entry(array)[0]


def _same_bits(a: Array, b: Array) -> bool:
    if a.__array_interface__ == b.__array_interface__:
        return True
    # Buffered, so that comparing two large arrays needs no third.
    chunks = np.nditer([a, b], ["external_loop", "buffered"], buffersize=_CHUNK)
    return all(left.tobytes() == right.tobytes() for left, right in chunks)


_T = TypeVar("_T")

TRACING: ContextVar[Draft | None] = ContextVar("tracing", default=None)
"""The graph that a user's function is being called to fill, if any."""


class Tracing:
    """How Python is turned into the nodes of one graph or function."""

    owner: object = None
    """The `Graph` that users see."""
    is_lowering = False
    """Whether one of NumPy's functions is being written as nodes, so the code is modelkit's."""
    intercept: Callable[..., list[Slot] | None] | None = None
    """For the pattern of a rule: may add a call itself, as one whose attributes are not known."""
    rewrite_loops: Callable[[Draft, Collection[Node]], None] | None = None
    """What makes `loops` faster when the graph is written, and so all their readers are known."""

    def __init__(self, outer: Tracing | None) -> None:
        self.promotes: bool = outer.promotes if outer else False
        """Whether NumPy's functions promote operands of different types."""
        self.has_guards: bool = outer.has_guards if outer else False
        """Whether the run fails where the Python would raise."""
        self.skips_libraries: bool = outer.skips_libraries if outer else False
        """Whether nodes made by a library's code take the line of the user's call."""
        self.handlers: list[Any] = outer.handlers if outer else []
        """The `try` statements around the code that is being traced."""
        self.references: dict[int, Any] = {}
        """In a function, its attribute parameters, by the identity of what its Python sees."""
        self.questions: dict[Slot, tuple[Size, str, Size]] = {}
        """The comparison of sizes that a condition stands for."""
        self.labels: dict[str, tuple[Slot, int]] = {}
        """For each size that `typed` has named, a value that has it and the axis."""
        self.measured: dict[Node, None] = {}
        """The nodes that lead to a value whose shape Python has asked for."""
        self.loops: dict[Node, None] = {}
        """The Loops that stand for Python's."""


class Breakage(NamedTuple):
    summary: str
    hint: str = ""


class Edits:
    """What edits have done to a graph."""

    is_rewired = False
    """Whether a node may stand before one that it reads from."""
    was_unsorted = False
    """Whether reading has put nodes in order."""
    is_edited = False
    """Whether nodes or types have changed, so that declarations must be corrected."""
    is_retyped = False
    """Whether nodes that came from a model may have inputs of other types than they had there."""
    adds_sizes = False
    """Whether declarations gain all that inference knows."""
    is_pass = False
    """Whether a pass has changed the graph, and answers for what its functions declare too."""
    postpones_faults = False
    """Whether several edits are being made as one."""

    def __init__(self) -> None:
        self.followed: dict[Node | Output, int] = {}
        """The greatest `Change` that has invalidated the declarations from here on."""
        self.invalidated_functions: dict[FunctionKey, int] = {}
        """The greatest `Change` in the inputs of a call of each."""
        self.faults: dict[Node | Output, Breakage] = {}
        """What edits have broken, and further edits may mend."""
        self.inherited: dict[Node, set[str]] = {}
        """The faults that came with the model, by their node in the main graph."""


class Opened(NamedTuple):
    """The model that a graph was read from."""

    model: ModelProto
    header: ModelProto
    """Without its graphs and functions."""
    functions: dict[FunctionKey, FunctionProto]
    has_comments: bool


class Draft:
    """A main graph or, given a `parent`, the body of one of its functions."""

    opened: Opened | None = None
    training: Sequence[Node] = ()
    """For each `training_info`, a node that is in no block and has its graphs as bodies."""
    function: FunctionKey | None = None
    """The function of a model that it is, if a pass has opened one."""
    needs_checker = False
    """Whether it has what calls check only in part, such as a user's protos."""
    allows_for_empty = False
    """Whether sizes must hold even where a computed size of 0 makes a Reshape copy another."""

    def __init__(
        self, name: str, opset: int | Mapping[str, int], parent: Draft | None = None
    ) -> None:
        self.parent = parent
        self.journal: Journal = parent.journal if parent else Journal()
        self.domains: Domains = parent.domains if parent else Domains(opset, self.journal)
        self.constants: Constants = parent.constants if parent else Constants()
        self.functions: dict[FunctionKey, FunctionProto] = parent.functions if parent else {}
        self.origins: Table = parent.origins if parent else {}
        """Those of the nodes in `functions`."""
        self.assumed: Ranges = parent.assumed if parent else {}
        self.target: str | None = parent.target if parent else None
        """The runtime that must be able to load each node."""
        self.tracing: Tracing = Tracing(parent.tracing if parent else None)
        self.edits = Edits()
        self.names = NameTable(self.journal)
        self.root = self.block = Block(self, name)
        self.uninferred: Iterator[Node] = iter(())
        """The nodes of the main graph that inference has yet to reach, in order."""
        self.shared: dict[Hashable, Slot] = {}
        """Shape computations, which are made once."""
        self.pooled: dict[Hashable, Slot] = {}
        """Constants by content."""
        self.sparse: list[Slot] = []
        """The sparse initializers that did not come with the model."""
        self.kept_functions: dict[FunctionKey, None] = {}
        """Those that are written even if nothing calls them."""
        self.size_sources: dict[str, dict[Slot, int]] = {}
        """For each named size, the inputs that have it and the axis."""
        self.computed: dict[Node, list[Any] | bool] = {}
        """Whether a node computes from constants alone or, once asked for, its results."""
        self.budget: Budget | None = parent.budget if parent else None
        """What a pass may still spend on those. With None, each has a budget of its own."""

    @property
    def opset(self) -> int:
        return self.domains.pinned[""]

    @property
    def lists_weights(self) -> bool:
        return self.opened is not None and lists_weights(self.opened.header)

    def is_constant(self, slot: Slot) -> bool:
        """Whether a slot is an initializer that no feed can replace."""
        return slot.tensor is not None and (slot not in slot.block.inputs or self.lists_weights)

    infer = staticmethod(infer_on_demand)

    def resolve(self, node: Node) -> Operator | None:
        """The version of a node's operator that the graph imports."""
        is_call = node.key in self.functions
        return None if is_call else self.domains.imported(node.domain, node.op_type)

    def top_nodes(self) -> list[Node]:
        """The live nodes of the main graph, and those that stand for its training."""
        return [*(node for node in self.root.nodes if node.is_alive), *self.training]

    def top_blocks(self) -> list[Block]:
        """The main graph, and the graphs of its training."""
        return [self.root, *(body for node in self.training for body in node.bodies)]

    def blocks(self) -> list[Block]:
        return [block for top in self.top_blocks() for block in top.all_blocks()]

    def add_input(self, slot: Slot) -> Slot:
        """Make a slot that has its name the next input of its block."""
        self.journal.put(slot.block.inputs, slot, next_serial())
        if slot.block is self.root:
            self.note_sizes(slot)
        return slot

    def note_sizes(self, slot: Slot) -> None:
        if isinstance(type := slot.fact.type, TensorType):
            for axis, size in reversed(list(enumerate(type.shape or ()))):
                if isinstance(size, str):
                    self.journal.put(self.size_sources.setdefault(size, {}), slot, axis)

    def named_input(self, name: str, fact: Fact) -> Slot:
        slot = Slot(self.root, fact)
        self.names.assign(slot, name)
        return self.add_input(slot)

    def add_output(self, block: Block, slot: Slot, info: ValueInfoProto | None = None) -> Output:
        self.require_seen(block, slot)
        output = Output(block, slot, info)
        self.journal.put(block.outputs, output, next_serial())
        self.journal.put(slot.uses, output, None)
        if info is not None:
            self.edits.followed.clear()
        return output

    def stored(self, tensor: TensorProto | SparseTensorProto, fact: Fact) -> Slot:
        """An initializer that has no name yet."""
        slot = Slot(self.root, fact)
        slot.tensor, slot.serial = tensor, next_serial()
        if type(tensor) is SparseTensorProto:
            self.sparse.append(slot)
        return slot

    def constant(self, array: Array, name: str = "") -> Slot:
        """The one initializer with this content. `name` is a suggestion."""
        return self.pool(*self.constants.entry(array), name)

    def pool(self, tensor: TensorProto, fact: Fact, name: str = "") -> Slot:
        slot = self.pooled.get(id(tensor))
        if slot is None:
            slot = self.stored(tensor, fact)
            if name:
                self.names.suggest(slot, name)
            else:
                self.names.generate(slot, "const")
            self.journal.put(self.pooled, id(tensor), slot)
        return slot

    def add_node(
        self, node: Node, facts: Iterable[Fact], omitted: Container[int] = ()
    ) -> list[Slot]:
        """Add a node whose outputs have these facts, and name the outputs after its operator.

        The outputs at the positions `omitted` are left out, of the node and of the result.
        """
        node.origin = users_origin(self.tracing.skips_libraries)
        for slot in node.inputs:
            if slot and not slot.block.is_open:
                self.place(node)
        if node.bodies:
            self.place(node)
        block, outputs = node.block, node.outputs
        for fact in facts:
            if omitted and len(outputs) in omitted:
                outputs.append(None)
            else:
                outputs.append(slot := Slot(block, fact, node))
                self.names.generate(slot, node.op_type)
        self.append(node)
        return cast("list[Slot]", [*filter(None, outputs)] if omitted else outputs[:])

    def place(self, node: Node) -> None:
        """Move a new node into the finished body that it reads from, if there is one."""
        for slot in node.reads() if node.bodies else node.inputs:
            if slot and not slot.block.is_open and not node.block.sees(slot):
                if node.block.owner is None and node.block is not self.root:
                    break  # It is in a body that is being traced, which will move as a whole.
                if node.block not in slot.block.outward():
                    self.require_seen(node.block, slot)
                node.block = slot.block
        for body in node.bodies:
            body.owner, body.parent = node, node.block

    def append(self, node: Node) -> None:
        node.block.nodes.append(node)
        for slot in node.inputs:
            if slot:
                slot.uses[node] = None
        if self.journal.depth:
            self.journal.on_undo(_take_back, node)

    def add_origins(self, function: Table) -> None:
        """Note the lines of a function, unless an equal one came first."""
        for scope in function.keys() - self.origins.keys():
            self.journal.put(self.origins, scope, function[scope])

    def declare(self, slot: Slot, type: Type) -> None:
        """Give a value a type that inference cannot find, and have the model declare it."""
        self.journal.set(slot, "fact", Fact(type, slot.fact.values))
        self.journal.set(slot, "declared", type)
        self.edits.followed.clear()
        if slot.node is not None:
            self.journal.set(slot, "info", slot.info or ValueInfoProto())
            self.journal.set(slot, "follows_inference", True)

    def require_main_graph(self, what: str) -> None:
        if self.parent or self.block is not self.root:
            raise BuildError(f"{what} belongs to the main graph, not inside a body or a function")

    def require_seen(self, block: Block, slot: Slot) -> None:
        if not block.sees(slot):
            raise escape_error(slot)

    def trace(
        self, function: Callable[..., _T], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> _T:
        """Call a function with this as the graph under way."""
        token = TRACING.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            TRACING.reset(token)

    def lower(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Call modelkit's own code for one of NumPy's functions. If it fails, nothing changes."""
        was_lowering, self.tracing.is_lowering = self.tracing.is_lowering, True
        try:
            result: _T = self.journal.attempt(self.trace, function, args, kwargs)
            return result
        finally:
            self.tracing.is_lowering = was_lowering

    @contextmanager
    def promoting(self) -> Iterator[None]:
        """Promote as NumPy does, for code that was written to its rules."""
        promoted, self.tracing.promotes = self.tracing.promotes, True
        try:
            yield
        finally:
            self.tracing.promotes = promoted

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Send new nodes to a body."""
        outer, was_open = self.block, block.is_open
        self.block, block.is_open = block, True
        try:
            yield
        finally:
            self.block, block.is_open = outer, was_open


def escape_error(slot: Slot) -> BuildError:
    return BuildError(
        f"{describe(slot)} was made inside a body ({printable(slot.block.name)}) and escapes it; "
        "return it from the body to use it outside"
    )


def _take_back(node: Node) -> None:
    node.block.nodes.pop()
    node.is_alive = False
    for slot in filter(None, node.inputs):
        slot.uses.pop(node, None)
