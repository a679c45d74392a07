"""The state of a graph under construction, and adding to it."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from onnx import FunctionProto, ModelProto, SparseTensorProto, TensorProto, ValueInfoProto

from modelkit.errors import BuildError, printable
from modelkit.graph.constants import Constants
from modelkit.graph.domains import Domains
from modelkit.graph.journal import Journal, users_origin
from modelkit.graph.names import NameTable
from modelkit.graph.nodes import Block, Node, Output, Slot, next_serial
from modelkit.infer.facts import Fact, fact_of
from modelkit.protos.assumptions import Ranges
from modelkit.protos.elements import Array
from modelkit.protos.functions import FunctionKey
from modelkit.protos.origins import Table
from modelkit.protos.types import Size, TensorType, Type

_T = TypeVar("_T")

TRACING: ContextVar[Draft | None] = ContextVar("tracing", default=None)
"""The graph that a user's function is being called to fill, if any."""


class Draft:
    """A main graph or, given a `parent`, the body of one of its functions."""

    owner: object = None
    """The `Graph` that users see."""
    shell: ModelProto | None = None
    """The model that was opened, without its main graph."""
    loaded_ir_need = 0
    """The IR version that the features of that model need."""
    is_function = False
    """Whether the main graph stands for a function of a model, as one call sees it."""
    is_rewired = False
    """Whether an edit may have put a node before one that it reads from."""
    is_retyped = False
    """Whether nodes that came from a model may have inputs of other types than they had there."""
    postpones_faults = False
    """Whether several edits are being made as one."""
    is_lowering = False
    """Whether one of NumPy's functions is being written as nodes, so the code is modelkit's."""
    intercept: Callable[..., list[Slot] | None] | None = None
    """For the pattern of a rule: may add a call itself, as one whose attributes are not known."""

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
        self.promotes: bool = parent.promotes if parent else False
        """Whether NumPy's functions promote operands of different types."""
        self.has_guards: bool = parent.has_guards if parent else False
        """Whether the run fails where the Python would raise."""
        self.skips_libraries: bool = parent.skips_libraries if parent else False
        """Whether nodes made by a library's code take the line of the user's call."""
        self.handlers: list[Any] = parent.handlers if parent else []
        """The `try` statements around the code that is being traced."""
        self.references: dict[int, Any] = {}
        """In a function, its attribute parameters, by the identity of what its Python sees."""
        self.questions: dict[Slot, tuple[Size, str, Size]] = {}
        """The comparison of sizes that a condition stands for."""
        self.labels: dict[str, tuple[Slot, int]] = {}
        """For each size that `typed` has named, a value that has it and the axis."""
        self.target: str | None = parent.target if parent else None
        """The runtime that must be able to load each node."""
        self.names = NameTable(self.journal)
        self.root = self.block = Block(self, name)
        self.node_names: dict[tuple[Block, str], Node] = {}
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
        self.doubts: dict[Node | Output, int] = {}
        """The greatest `Change` that the declarations from here on have been cleared of."""
        self.doubted_functions: dict[FunctionKey, int] = {}
        """The greatest `Change` in the inputs of a call of each."""
        self.faults: dict[Node | Output, str] = {}
        """What edits have broken, and further edits may mend."""
        self.inherited: set[tuple[Node | None, str]] = set()
        """The faults that came with the model, by their node in the main graph."""

    @property
    def opset(self) -> int:
        return self.domains.pinned[""]

    def is_constant(self, slot: Slot) -> bool:
        """Whether a slot is an initializer that no feed can replace."""
        # Before IR version 4, every initializer had to be an input too.
        is_old = self.shell is not None and 0 < self.shell.ir_version < 4
        return slot.tensor is not None and (is_old or slot not in slot.block.inputs)

    def add_input(self, slot: Slot) -> Slot:
        """Make a slot that has its name the next input of its block."""
        self.journal.put(slot.block.inputs, slot, next_serial())
        type = slot.fact.type
        if slot.block is self.root and isinstance(type, TensorType):
            for axis, size in reversed(list(enumerate(type.shape or ()))):
                if isinstance(size, str):
                    self.journal.put(self.size_sources.setdefault(size, {}), slot, axis)
        return slot

    def named_input(self, name: str, fact: Fact) -> Slot:
        slot = Slot(self.root, fact)
        self.names.assign(slot, name)
        return self.add_input(slot)

    def add_output(self, block: Block, slot: Slot, info: ValueInfoProto | None = None) -> None:
        self.require_seen(block, slot)
        output = Output(block, slot, info)
        self.journal.put(block.outputs, output, next_serial())
        self.journal.put(slot.uses, output, None)
        if info is not None:
            self.doubts.clear()

    def stored(self, tensor: TensorProto | SparseTensorProto, fact: Fact) -> Slot:
        """An initializer that has no name yet."""
        slot = Slot(self.root, fact)
        slot.tensor, slot.serial = tensor, next_serial()
        if isinstance(tensor, SparseTensorProto):
            self.sparse.append(slot)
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

    def add_node(
        self, node: Node, facts: Iterable[Fact], omitted: Container[int] = ()
    ) -> list[Slot]:
        """Add a node whose outputs have these facts, and name the outputs after its operator.

        The outputs at the positions `omitted` are left out, of the node and of the result.
        """
        node.origin = users_origin(self.skips_libraries)
        for read in node.inputs:
            if read and not read.block.is_open:
                self.place(node)
        if node.bodies:
            self.place(node)
        slots = []
        for position, fact in enumerate(facts):
            slot = None if position in omitted else Slot(node.block, fact, node)
            node.outputs.append(slot)
            if slot:
                slots.append(slot)
                self.names.generate(slot, node.op_type)
        self.append(node)
        return slots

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
        self.journal.on_undo(_take_back, node)

    def add_origins(self, function: Table) -> None:
        """Note the lines of a function, unless an equal one came first."""
        for scope in function.keys() - self.origins.keys():
            self.journal.put(self.origins, scope, function[scope])

    def declare(self, slot: Slot, type: Type) -> None:
        """Give a value a type that inference cannot find, and have the model declare it."""
        self.journal.set(slot, "fact", Fact(type, slot.fact.values))
        if slot.node is not None:
            self.journal.set(slot, "info", slot.info or ValueInfoProto())
            self.journal.set(slot, "is_revised", True)
            self.doubts.clear()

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
        was_lowering, self.is_lowering = self.is_lowering, True
        try:
            result: _T = self.journal.attempt(self.trace, function, args, kwargs)
            return result
        finally:
            self.is_lowering = was_lowering

    @contextmanager
    def promoting(self) -> Iterator[None]:
        """Promote as NumPy does, for code that was written to its rules."""
        promoted, self.promotes = self.promotes, True
        try:
            yield
        finally:
            self.promotes = promoted

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Send new nodes to a body."""
        outer, was_open = self.block, block.is_open
        self.block, block.is_open = block, True
        try:
            yield
        finally:
            self.block, block.is_open = outer, was_open


def describe(slot: Slot) -> str:
    return f"{printable(slot.name)} ({slot.fact.type})"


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
