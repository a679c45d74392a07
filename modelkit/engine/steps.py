"""A step is a node resolved to the code that runs it. A routine is a graph or a function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from onnx import FunctionProto, NodeProto

from modelkit.engine.binding import has_halves, in_float32, widened
from modelkit.engine.registry import Constants, Kernel, Run
from modelkit.engine.values import SEQUENCES, Prefix, as_value
from modelkit.errors import ModelkitError, RunError, printable
from modelkit.ops.schemas import Operator, Parameter
from modelkit.ops.signature import accepts, bind_types
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import UNKNOWN, OptionalType, Type, type_of

# What a `watch` callback is told about each node.


class Frame(NamedTuple):
    """One step into a subgraph or a function."""

    node: NodeProto
    """The node that holds the subgraph or calls the function."""
    attribute: str | None
    """The subgraph's attribute, such as `then_branch`. None for a function."""
    trip: int | None = None
    """The iteration of a Loop, Scan or SequenceMap, from 0."""

    def __str__(self) -> str:
        if self.attribute is None:
            return f"function {printable(self.node.op_type)}, called by {describe_node(self.node)}"
        trip = "" if self.trip is None else f", trip {self.trip}"
        return f"{printable(self.attribute)} of {describe_node(self.node)}{trip}"


class NodeEvent(NamedTuple):
    """A node that has just run. The arrays are read-only, and stay valid after the run.

    Example:
        >>> session = mk.Session(mk.parse("g (float x) => (float y) { y = Neg(x) }"))
        >>> _ = session.run(None, {"x": 2}, watch=lambda e: print(e.node.op_type, *e.outputs))
        Neg -2.0
    """

    node: NodeProto
    """Inside a function, its attribute references are already replaced by values."""
    path: tuple[Frame, ...]
    """The subgraphs and functions around the node, outermost first. Empty in the main graph."""
    opsets: Mapping[str, int]
    inputs: list[Any]
    """One for each of `node.input`; None where that is omitted."""
    captured: dict[str, Any]
    """The outer values that the node's subgraphs read."""
    outputs: list[Any]
    """One for each of `node.output`; None where that is omitted."""


Watch = Callable[[NodeEvent], object]


class Trace(NamedTuple):
    """A callback, and where in the model the run is."""

    watch: Watch
    path: tuple[Frame, ...] = ()
    alter: Callable[[NodeProto, Any], Any] | None = None
    """Gives what takes the place of each value that a node reads or makes."""

    def inside(self, frame: Frame) -> Trace:
        return Trace(self.watch, (*self.path, frame), self.alter)


class WatchStopped(BaseException):
    """Carries a callback's own exception past the handlers that blame errors on nodes."""

    def __init__(self, error: Exception) -> None:
        self.error = error


# A step is a node resolved to the code that runs it. A routine is a graph or function of steps.


class Step(NamedTuple):
    node: NodeProto
    inputs: tuple[str, ...]
    """The node's own inputs, then what its subgraphs capture. An omitted one is `""`."""
    outputs: tuple[str, ...]
    bind: Callable[[Constants], Run]
    """Makes the function that runs the step, given the inputs that are constant."""
    operator: Operator | None = None
    strict: bool = True
    """Whether the types of the inputs must be among those that `operator` lists."""
    kernel: Kernel | None = None
    """Ours, if one of ours runs the step."""
    pure: bool = False
    """Whether the same inputs always give the same outputs, so that the step may be folded."""
    nested: bool = False
    """Whether the step runs other nodes, and so takes the keyword `trace`."""

    @property
    def builtin(self) -> str | None:
        """The operator's name, if it is a standard one that runs on our kernel."""
        operator = self.operator
        return operator.name if self.kernel and operator and not operator.domain else None

    @property
    def fresh(self) -> bool:
        return self.kernel is not None and self.kernel.fresh


class Routine(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: list[Step]
    """In an order in which they can run."""
    initializers: Mapping[str, Callable[[], Any]]
    """Each is read when a plan first needs it."""
    captured: Mapping[str, NodeProto | None]
    """The names that come from outer scopes, each with a node that reads it."""
    opsets: Mapping[str, int]
    functions: Collection[FunctionProto]
    """All those of the model."""


class Meter(Protocol):
    """Counts the work of a run, and ends it with a `TripLimitError` when that is too much."""

    def around(self, step: Step, run: Run) -> Run:
        """The function that runs a step in the place of `run`."""

    def iterate(self, node: NodeProto) -> None:
        """Called each time that a node runs a subgraph."""


class NodeError(RunError):
    """A failure that already names its node. Each enclosing scope adds a line to it."""

    nodes: tuple[NodeProto, ...] = ()
    """The node that failed, once that is known."""
    frames: tuple[Frame, ...] = ()
    """What it lies in, from the inside out."""

    def add_scope(self, frame: Frame) -> None:
        self.args = (f"{self}\n  in {frame}",)
        self.frames += (frame,)

    def add_definition(self, node: NodeProto) -> None:
        """The failure was in the body that a schema gives to this node of the model."""
        self.args = (f"{self}\n  in the definition of {describe_node(node)}",)
        self.nodes, self.frames = (node,), ()


class TripLimitError(NodeError):
    """A Loop went past `max_trips`, or a run past what its meter allows."""


def bind(step: Step, constants: Mapping[str, Any]) -> Run:
    """The function that runs a step, prepared for those of its inputs that are constant."""
    try:
        return step.bind([constants.get(name) for name in step.inputs])
    except Exception as error:
        raise failure(step, (), error) from error


def failure(step: Step, inputs: Sequence[Any], error: Exception) -> NodeError:
    """The error for a step that raised: the node, the cause and the input types."""
    if isinstance(error, NodeError):
        error.nodes = error.nodes or (step.node,)
        return error
    if isinstance(error, MemoryError):
        cause = f"its result is too large for memory. {error}"
    elif isinstance(error, RecursionError):
        cause = "functions and subgraphs are nested too deeply"
    elif isinstance(error, ValueError | IndexError | ModelkitError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
    lines = [f"{describe_node(step.node)} failed: {cause.strip()}"]
    lines += (
        f"  {name}: {describe_value(value)}"
        for name, value in zip(step.inputs, inputs, strict=False)
        if name
    )
    described = NodeError("\n".join(map(printable, lines)))
    described.__cause__, described.nodes = error, (step.node,)
    return described


def describe_value(value: Any) -> Type:
    try:
        return type_of(value[:] if isinstance(value, Prefix) else value)
    except ModelkitError:
        return UNKNOWN


def as_outputs(step: Step, result: Any) -> list[Any]:
    """What a step returned, as one value for each of its outputs."""
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(step.outputs):
        raise ValueError(f"it has {len(step.outputs)} outputs, but {len(results)} were computed")
    return [as_value(value) for value in results[: len(step.outputs)]]


def for_types(step: Step, run: Run, inputs: Sequence[Any], widen: Run = widened) -> Run:
    """`run`, widened if its kernel asks for that and these inputs need it."""
    if step.kernel and step.operator and step.kernel.widen and has_halves(inputs):
        return in_float32(run, step.operator, widen)
    return run


def run_checked(step: Step, run: Run, inputs: Sequence[Any]) -> list[Any]:
    """Run a step, first making sure that its inputs have types that its schema allows."""
    try:
        if step.operator is not None and step.strict:
            _check_types(step.operator, inputs[: len(step.node.input)])
        return as_outputs(step, for_types(step, run, inputs)(*inputs))
    except Exception as error:
        described = failure(step, inputs, error)
        raise described from described.__cause__


def _check_types(operator: Operator, inputs: Sequence[Any]) -> None:
    """NumPy would promote where ONNX refuses, and give a result of the wrong type."""
    bind_types(operator, [_as_declared(operator.input_at(i), v) for i, v in enumerate(inputs)])


def _as_declared(formal: Parameter, value: Any) -> Type | None:
    """A value's type, as far as a schema cares. At run time an optional is its item, or None."""
    if isinstance(value, np.ndarray) and not _takes_optionals(formal):
        return type_of(value)
    if value is None and formal.optional:
        return None
    if isinstance(value, dict):  # Python's numbers have no element type.
        return type_of(dict.fromkeys(value, 0)) if value else UNKNOWN
    type = describe_value(value[:1] if isinstance(value, SEQUENCES) else value)
    is_wrapped = _takes_optionals(formal) and not accepts(formal, type)
    return OptionalType(type) if is_wrapped and value is not None else type


@cache
def _takes_optionals(formal: Parameter) -> bool:
    return accepts(formal, OptionalType(UNKNOWN))
