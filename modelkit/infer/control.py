"""The operators that run subgraphs: If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from onnx import GraphProto, TensorProto, ValueInfoProto

from modelkit.errors import BAD_AXIS, plural, printable
from modelkit.infer.call import Call, format_sizes
from modelkit.infer.facts import (
    Conflict,
    Fact,
    clash,
    either,
    has_items,
    map_sizes,
    merge,
    shapeless,
    sizes_in,
)
from modelkit.ops import dims
from modelkit.protos.types import (
    UNKNOWN,
    OptionalType,
    SequenceType,
    Shape,
    Size,
    SparseType,
    TensorType,
    Type,
    common_type,
    from_proto,
)

_MAX_NESTING = 6
"""The rounds of nested loops multiply, so a deeper loop keeps its shapes only if none changes."""


class Subgraphs(Protocol):
    """The way from a rule into its node's subgraphs. Each keeps the faults of its last visit."""

    @property
    def names(self) -> set[str]:
        """The named sizes that have a meaning outside the subgraphs."""

    @property
    def nesting(self) -> int:
        """How many subgraphs the node itself lies in."""

    @property
    def forgets_shapes(self) -> bool:
        """Whether a loop around the node has given up the shapes of its state."""

    def visit(
        self,
        attribute: str,
        inputs: Sequence[Fact],
        *,
        runs: bool | None = None,
        state: range | None = None,
        forgets_shapes: bool = False,
    ) -> list[Fact]:
        """The outputs of a subgraph that `runs` surely, never, or (None) perhaps.

        Shapes are not held against one that never runs, nor indices against one that need not.
        `state` are the outputs that a Loop carries. The shapes declared for those and for its
        inputs are set aside, since they often describe one iteration only.
        """

    def declared(self, value: ValueInfoProto) -> Type:
        """As much of what a subgraph declares for an input as is believed."""

    def is_broken(self, attribute: str) -> bool:
        """Whether the last visit found a fault in a node that is sure to run."""


def branch_type(a: Type, b: Type) -> Type:
    """The type of an If's output, from those that its branches give."""
    common = merge(shapeless(a), shapeless(b))
    if common is None:
        are_tensors = isinstance(a, TensorType) and isinstance(b, TensorType)
        reason = "the element types differ; convert one with astype (a Cast)"
        raise Conflict(
            f"If cannot give {a} from one branch and {b} from the other: "
            + (reason if are_tensors else "the types differ")
        )
    return _covering(a, b, common)


def _if(call: Call, subgraphs: Subgraphs) -> list[Fact]:
    call.need_scalar(0)
    [taken] = call.values(0) or (None,)
    branches = {}
    for name, when in (("then_branch", True), ("else_branch", False)):
        _need_counts(call, name, 0, len(call.results))
        branches[when] = subgraphs.visit(name, [], runs=None if taken is None else taken == when)
    facts = []
    for a, b in zip(branches[True], branches[False], strict=True):
        facts.append(Fact(branch_type(a.type, b.type), a.values if a == b else None))
        if call.operator.since < 11 and merge(a.type, b.type) is None:
            call.fail(
                f"cannot give {a.type} from one branch and {b.type} from the other: "
                "different shapes need opset 11"
            )
    return facts if taken is None else branches[taken]


def _loop(call: Call, subgraphs: Subgraphs) -> list[Fact]:
    carried = len(call.inputs) - 2
    if len(call.results) < carried:
        call.fail(f"carries {plural(carried, 'value')}, so it needs as many outputs")
    body = _need_counts(call, "body", len(call.inputs), len(call.results) + 1)
    call.need_scalar(0)
    call.need_scalar(1)
    trip = Fact(TensorType(TensorProto.INT64, _single(body, 0, ())))
    going = TensorType(TensorProto.BOOL, _single(body, 1, call.shape(1) if call.has(1) else ()))
    # With no condition, the standard ignores the body's, and runtimes heed it.
    condition = Fact(going, (True,) if call.has(1) and going.shape is not None else None)
    starts = not call.has(1) or call.values(1) == (True,)
    runs = starts and (not call.has(0) or dims.at_most(1, call.number(0)))
    initial = [fact or Fact(UNKNOWN) for fact in call.inputs[2:]]
    final, outputs = _settle(call, subgraphs, [trip, condition], initial, [], runs)
    if merge(shapeless(outputs[0].type), TensorType(TensorProto.BOOL, None)) is None:
        call.fail(f"needs its body's first output to be a bool condition, not {outputs[0].type}")
    never_stops = outputs[0].values == (True,) or _passes_condition(body)
    trips = dims.maximum(call.number(0), 0) if starts and never_stops else None
    stacks = [_stacked(call, fact.type, 0, trips) for fact in outputs[1 + carried :]]
    return _outside(subgraphs, final + stacks)


def _scan(call: Call, subgraphs: Subgraphs) -> list[Fact]:
    is_batched = call.operator.since < 9
    types = [_type(fact) for fact in call.inputs[is_batched:]]
    scanned = call.attribute("num_scan_inputs")
    carried = len(types) - scanned
    if not 0 < scanned <= len(types):
        call.fail(f"cannot scan {scanned} of its {plural(len(types), 'input')}")
    if len(call.results) < carried:
        call.fail(f"carries {plural(carried, 'value')}, so it needs as many outputs")
    _need_counts(call, "body", len(types), len(call.results))
    _need_directions(call, "directions" if is_batched else "scan_input_directions", scanned)
    _need_directions(call, "scan_output_directions", len(call.results) - carried)
    batch: Size = None
    if is_batched:
        batch, types = _unstacked(call, types, [0] * len(types))
    length, items = _unstacked(call, types[carried:], _axes(call, "scan_input_axes", scanned))
    initial, slices = list(map(Fact, types[:carried])), list(map(Fact, items))
    final, outputs = _settle(call, subgraphs, [], initial, slices, dims.at_most(1, length))
    axes = _axes(call, "scan_output_axes", len(outputs) - carried)
    pairs = zip(outputs[carried:], axes, strict=True)
    results = final + [_stacked(call, fact.type, axis, length) for fact, axis in pairs]
    if is_batched:
        results = [_stacked(call, type, 0, batch) for type in results]
    return _outside(subgraphs, results)


def _sequence_map(call: Call, subgraphs: Subgraphs) -> list[Fact]:
    _need_counts(call, "body", len(call.inputs), len(call.results))
    items = [
        Fact(fact.type.item) if fact and isinstance(fact.type, SequenceType) else fact
        for fact in call.inputs
    ]
    outputs = subgraphs.visit("body", [item or Fact(UNKNOWN) for item in items])
    return _outside(subgraphs, [SequenceType(fact.type) for fact in outputs])


CONTROL_RULES: dict[str, Callable[[Call, Subgraphs], list[Fact]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}


def _settle(
    call: Call,
    subgraphs: Subgraphs,
    before: list[Fact],
    initial: list[Fact],
    after: list[Fact],
    is_certain: bool,
) -> tuple[list[Type], list[Fact]]:
    """The types that describe a body's state after any number of iterations, and its outputs.

    Each round forgets the sizes that an iteration changed, so there are few rounds.
    """
    is_loop = call.operator.name == "Loop"
    carried = range(is_loop, is_loop + len(initial))  # A Loop's body first gives its condition.
    values = call.attribute("body").input[len(before) :]
    declared = [subgraphs.declared(value) for value in values[: len(initial)]]

    def iterate(state: Iterable[Fact]) -> tuple[list[Type], list[Fact]]:
        inputs, runs = [*before, *state, *after], is_certain or None
        outputs = subgraphs.visit(
            "body", inputs, runs=runs, state=carried if is_loop else None, forgets_shapes=forgets
        )
        return [outputs[position].type for position in carried], outputs

    state = [_entering(call, a.type, b) for a, b in zip(initial, declared, strict=True)]
    empty = [i for i, (type, values) in enumerate(initial) if values == () and has_items(type)]
    is_deep = subgraphs.nesting >= _MAX_NESTING
    forgets = is_deep and (subgraphs.forgets_shapes or bool(empty))
    if forgets:
        state = list(map(shapeless, state))
    elif empty:
        # An empty sequence fits items of any shape, so it starts with those that are put in.
        given, _ = iterate(Fact(type, () if i in empty else None) for i, type in enumerate(state))
        for i in empty:
            state[i] = merge(state[i], _outside(subgraphs, given)[i].type) or state[i]
    while True:
        given, outputs = iterate(map(Fact, _named(subgraphs, state, declared)))
        wider = [_carried(call, *pair) for pair in zip(state, given, strict=True)]
        if wider == state or subgraphs.is_broken("body"):
            return [_wrapped_like(*pair) for pair in zip(wider, given, strict=True)], outputs
        state, forgets = list(map(shapeless, wider)) if is_deep else wider, is_deep


def _entering(call: Call, initial: Type, declared: Type) -> Type:
    """A state's first type. A body often declares the shape of one trip only, so that is unused."""
    type = merge(_wrapped_like(initial, declared), shapeless(declared))
    if type is None:
        call.fail(f"cannot pass {initial} to a body that declares {declared}")
    return type


def _named(subgraphs: Subgraphs, state: list[Type], declared: list[Type]) -> list[Type]:
    """A state with the body's own names for the sizes that change between iterations.

    A name that is given to two sizes says that they stay equal, which is not known.
    """
    uses = Counter(size for type in declared for size in sizes_in(type))

    def own(size: Size) -> Size:
        is_own = dims.names_in(size) - subgraphs.names == {size}
        return size if is_own and uses[size] == 1 else None

    return [
        (isinstance(a, TensorType) and a.shape is not None and merge(a, map_sizes(b, own))) or a
        for a, b in zip(state, declared, strict=True)
    ]


def _carried(call: Call, state: Type, given: Type) -> Type:
    given = _wrapped_like(given, state)
    common = merge(shapeless(state), shapeless(given))
    if common is None:
        call.fail(
            f"has a body that changes a state from {state} to {given}: a state keeps its type; "
            "convert it with astype (a Cast), or start it with the type that it should keep"
        )
    if call.operator.name == "Scan" and (
        merge(state, given) is None or any(map(dims.differ, sizes_in(state), sizes_in(given)))
    ):
        call.fail(
            f"has a body that changes a state from {state} to {given}: a state keeps its shape; "
            "use mk.scan or a Loop"
        )
    return _covering(state, given, common)


def _covering(a: Type, b: Type, common: Type) -> Type:
    """The type of a value that is one of two, both of which are `common` but for shapes."""
    a, b = merge(a, common) or a, merge(b, common) or b
    if isinstance(a, SparseType) and a != b:
        return common
    return common_type(a, b)


def _wrapped_like(type: Type, model: Type) -> Type:
    """A Loop's state may be an optional on the way in and present on the way out."""
    if UNKNOWN in (type, model) or isinstance(type, OptionalType) == isinstance(
        model, OptionalType
    ):
        return type
    return type.item if isinstance(type, OptionalType) else OptionalType(type)


def _outside(subgraphs: Subgraphs, types: list[Type]) -> list[Fact]:
    """A body's own names may mean something else on each trip, so they stay inside it."""

    def lasting(size: Size) -> Size:
        return size if dims.names_in(size) <= subgraphs.names else None

    return [Fact(map_sizes(type, lasting)) for type in types]


def _stacked(call: Call, item: Type, axis: int, length: Size) -> Type:
    if item is UNKNOWN:
        return item
    if not isinstance(item, TensorType):
        call.fail(f"can stack only tensors, but its body gives {item}")
    if item.shape is None:
        return item
    rank = len(item.shape) + 1
    if not -rank <= axis < rank:
        call.fail(f"cannot stack {item} along axis {axis}")
    return TensorType(
        item.element, (*item.shape[: axis % rank], length, *item.shape[axis % rank :])
    )


def _unstacked(call: Call, types: list[Type], axes: list[int]) -> tuple[Size, list[Type]]:
    """The length that tensors share along their axes, and the types of their slices."""
    length: Size = None
    items = []
    for type, axis in zip(types, axes, strict=True):
        if isinstance(type, TensorType) and type.shape is not None:
            shape = list(type.shape)
            if not -len(shape) <= axis < len(shape):
                call.fail(f"cannot go along axis {axis} of {type}", code=BAD_AXIS)
            size = shape.pop(axis)
            if clash(length, size):
                call.fail(f"needs inputs that are equally long, not {length} and {size} ({type})")
            length, type = either(length, size), TensorType(type.element, tuple(shape))
        items.append(type)
    return length, items


def _axes(call: Call, name: str, count: int) -> list[int]:
    axes: list[int] = call.attribute(name, [0] * count)
    if len(axes) != count:
        call.fail(f"needs {plural(count, 'number')} in {name}, not {format_sizes(axes)}")
    return axes


def _need_directions(call: Call, name: str, count: int) -> None:
    if not set(flags := _axes(call, name, count)) <= {0, 1}:
        call.fail(f"needs {name} of 0 or 1, not {format_sizes(flags)}")


def _need_counts(call: Call, name: str, inputs: int, outputs: int) -> GraphProto:
    graph: GraphProto = call.attribute(name)
    defaults = {tensor.name for tensor in graph.initializer}
    if len(graph.input) < inputs or any(v.name not in defaults for v in graph.input[inputs:]):
        listed = printable(", ".join(value.name for value in graph.input)) or "none"
        call.fail(f"passes {plural(inputs, 'input')} to its {name}, which takes {listed}")
    if len(graph.output) != outputs:
        call.fail(f"needs {plural(outputs, 'output')} from its {name}, not {len(graph.output)}")
    return graph


def _single(body: GraphProto, position: int, default: Shape | None) -> Shape | None:
    """The shape of a trip number or condition, which some bodies declare as [1]."""
    declared = from_proto(body.input[position].type)
    is_stated = isinstance(declared, TensorType) and declared.shape in ((), (1,))
    return declared.shape if is_stated and isinstance(declared, TensorType) else default


def _passes_condition(body: GraphProto) -> bool:
    given, returned = body.input[1].name, body.output[0].name
    copies = (n for n in body.node if n.op_type == "Identity" and not n.domain)
    return given == returned or any([*n.input, *n.output] == [given, returned] for n in copies)


def _type(fact: Fact | None) -> Type:
    return fact.type if fact else UNKNOWN
