"""Turn graphs and functions into routines of steps, finding their faults at load."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
)

from modelkit.engine import binding
from modelkit.engine.plan import Plan
from modelkit.engine.registry import Constants, Kernel, Run, find_kernel
from modelkit.engine.steps import Frame, Meter, NodeError, Routine, Step, Trace, describe_value
from modelkit.errors import BuildError, CheckError, RunError, printable
from modelkit.ops.contrib import known_operator
from modelkit.ops.schemas import Operator, explain_missing, find_operator, has_body, schema_body
from modelkit.ops.traits import traits_of
from modelkit.protos.functions import FunctionKey, bind_attributes, function_table
from modelkit.protos.nodes import describe_node
from modelkit.protos.tensors import from_array, tensor_type
from modelkit.protos.types import UNKNOWN, Type, from_proto
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of
from modelkit.protos.walk import (
    Body,
    captured_names,
    copy_of,
    initializers,
    node_order,
    rename_captures,
    subgraphs,
)
from modelkit.protos.weights import Weights

# Steps that run other nodes: subgraphs, local functions and the function bodies of schemas.

HOT_TRIP = 100
"""By this iteration a body has taken about as long as compiling it to straight-line code does."""

_SHAPE_ELEMENTS = 64
"""The values of a tensor of up to this many elements may decide a shape."""


class Closure:
    """A subgraph or function at one place in a plan. It is planned when it first runs."""

    def __init__(self, routine: Routine, constants: Mapping[str, Any]) -> None:
        self.routine = routine
        self._constants = {name: value for name, value in constants.items() if value is not None}
        self._plans: dict[bool, Plan] = {}

    def plan(self, count: int, literal: bool) -> Plan:
        """The plan that takes `count` inputs, then the captured values."""
        if literal not in self._plans:
            routine = self.routine
            unfilled = [name for name in routine.inputs[count:] if name not in routine.initializers]
            if count > len(routine.inputs) or unfilled:
                raise ValueError(f"its body takes {len(routine.inputs)} inputs, not {count}")
            inputs = [*routine.inputs[:count], *routine.captured]
            self._plans[literal] = Plan(
                routine, inputs, routine.outputs, self._constants, literal=literal
            )
        return self._plans[literal]


class Subgraph:
    """A graph attribute as its kernel sees it: call it with a list of inputs for its outputs."""

    def __init__(
        self,
        node: NodeProto,
        attribute: str,
        graph: GraphProto,
        body: Closure,
        captured: list[Any],
        trace: Trace | None,
        resolver: Resolver,
    ) -> None:
        self.node = node
        self.graph = graph
        self.max_trips, self._meter = resolver.max_trips, resolver.meter
        self._attribute = attribute
        self._body = body
        self._captured = captured
        self._trace = trace
        self._plan: Plan | None = None
        self._straight_line: Callable[..., Sequence[Any]] | None = None

    def __call__(self, inputs: Sequence[Any], trip: int | None = None) -> Sequence[Any]:
        if self._meter is not None:
            self._meter.iterate(self.node)
        if self._straight_line is not None:
            try:
                return self._straight_line(*inputs, *self._captured)
            except Exception:
                self._straight_line = None  # The plan will fail in the same way, and say where.
        trace = self._trace and self._trace.inside(Frame(self.node, self._attribute, trip))
        try:
            if self._plan is None:
                self._plan = self._body.plan(len(inputs), trace is not None)
            if trip == HOT_TRIP and trace is None:
                self._straight_line = self._plan.straight_line()
            return self._plan.run([*inputs, *self._captured], trace)
        except NodeError as error:
            error.add_scope(Frame(self.node, self._attribute, trip))
            raise

    def output_types(self, input_types: Sequence[Type]) -> list[Type]:
        """The types that a call would give, as far as they are declared or can be inferred."""
        graph, routine = copy_of(self.graph), self._body.routine
        for value, type in zip(graph.input, input_types, strict=False):
            value.type.CopyFrom(type.proto)
        for name, captured in zip(routine.captured, self._captured, strict=True):
            if isinstance(captured, np.ndarray) and captured.size <= _SHAPE_ELEMENTS:
                graph.initializer.append(from_array(captured, name))
            else:
                graph.input.add(name=name, type=describe_value(captured).proto)
        imports = [helper.make_opsetid(*entry) for entry in routine.opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, functions=routine.functions)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        given = {value.name: from_proto(value.type) for value in graph.input}
        given |= {tensor.name: tensor_type(tensor) for tensor in graph.initializer}
        return [given.get(value.name, from_proto(value.type)) for value in model.graph.output]


def bind_subgraphs(
    run: Run,
    node: NodeProto,
    graphs: Mapping[str, tuple[GraphProto, Routine]],
    captured: Sequence[str],
    constants: Constants,
    resolver: Resolver,
) -> Run:
    """`run`, made to take captured values after its inputs and to get `Subgraph`s by keyword."""
    own = len(node.input)
    known = dict(zip(captured, constants[own:], strict=True))
    bodies = {
        attribute: Closure(routine, {name: known[name] for name in routine.captured})
        for attribute, (_, routine) in graphs.items()
    }

    def run_with_subgraphs(*values: Any, trace: Trace | None = None) -> Any:
        outer = dict(zip(captured, values[own:], strict=True))
        subgraphs = {
            attribute: Subgraph(
                node,
                attribute,
                graphs[attribute][0],
                body,
                [outer[name] for name in body.routine.captured],
                trace,
                resolver,
            )
            for attribute, body in bodies.items()
        }
        return run(*values[:own], **subgraphs)

    return run_with_subgraphs


def bind_call(node: NodeProto, routine: Routine, constants: Constants) -> Run:
    """The function that runs a call to a local function. Inputs left off the end are None."""
    body = Closure(routine, dict(zip(routine.inputs, constants, strict=False)))
    frame = Frame(node, None)

    def call(*inputs: Any, trace: Trace | None = None) -> tuple[Any, ...]:
        try:
            plan = body.plan(len(routine.inputs), trace is not None)
            return tuple(plan.run(inputs, trace and trace.inside(frame)))
        except NodeError as error:
            error.add_scope(frame)
            raise

    return call


def bind_schema_body(
    node: NodeProto,
    operator: Operator,
    opset: int,
    captured: Sequence[str],
    resolve: Callable[[FunctionProto], Routine],
) -> Run:
    """The function that runs a node through its schema's body, which may depend on input types."""
    own = len(node.input)
    plans: dict[tuple[Type, ...], tuple[Plan, int, list[str]]] = {}

    def prepare(types: tuple[Type, ...]) -> tuple[Plan, int, list[str]]:
        call = copy_of(node)
        for position, type in enumerate(types):
            if type is UNKNOWN:
                call.input[position] = ""
        function = schema_body(operator, call, types, opset)
        if function is None:
            raise ValueError(f"{operator} is not defined for these inputs and attributes")
        del function.output[len(node.output) :]
        for position, name in enumerate(node.output):
            if not name:  # The body need not define an output that is not asked for.
                function.output[position] = ""
        routine = resolve(function)
        plan = Plan(routine, [*routine.inputs, *routine.captured], routine.outputs, {})
        return plan, len(routine.inputs), list(routine.captured)

    def run_body(*values: Any) -> tuple[Any, ...]:
        types = tuple(UNKNOWN if value is None else describe_value(value) for value in values[:own])
        try:
            prepared = plans.get(types)
            if prepared is None:
                if len(plans) >= 16:  # Ever-changing shapes must not fill the memory.
                    plans.clear()
                prepared = plans[types] = prepare(types)
            plan, count, free = prepared
            outer = dict(zip(captured, values[own:], strict=True))
            inputs = [*values[:own], *[None] * count][:count]
            return tuple(plan.run([*inputs, *(outer[name] for name in free)]))
        except NodeError as error:
            error.add_definition(node)
            raise

    return run_body


# Turn graphs and functions into routines of steps, finding at load all that cannot be run.

UserKernels = Mapping[tuple[str, str], Run]

_Opsets = Mapping[str, int]


class UnrunnableError(RunError):
    """These nodes cannot run, whatever is fed."""

    def __init__(self, message: str, *nodes: NodeProto, details: str = "") -> None:
        super().__init__(message, details=details)
        self.nodes = nodes


class _Unsupported(Exception):
    """Says why an operator cannot be run."""


class Resolver:
    """Resolves the nodes of one model.

    A node runs on the first of these that exists: the user's kernel, a local function, our
    kernel, the function body of its schema.
    """

    def __init__(
        self,
        weights: Weights,
        functions: Iterable[FunctionProto] = (),
        kernels: UserKernels | None = None,
        max_trips: int | None = None,
        meter: Meter | None = None,
    ) -> None:
        try:
            self._functions = function_table(functions)
        except CheckError as error:
            raise RunError(str(error)) from None
        self.weights = weights
        self._kernels = _checked_kernels(kernels or {})
        self.max_trips, self.meter = max_trips, meter
        self._calls: dict[tuple[FunctionKey, tuple[bytes, ...]], Routine] = {}
        self._unsupported: dict[str, tuple[str, NodeProto]] = {}

    def resolve(self, body: Body, opsets: _Opsets) -> Routine:
        """The routine for a graph or function. Names that it does not define are its `captured`."""
        try:
            routine = self._routine(body, opsets)
        except RecursionError:
            raise RunError("the model's functions and subgraphs are nested too deeply") from None
        self._refuse_unsupported()
        return routine

    def resolve_node(self, node: NodeProto, opsets: _Opsets) -> Step:
        """The step for a node that stands alone."""
        readers: dict[str, NodeProto | None] = {}
        step = self._step(node, opsets, readers)
        self._refuse_unsupported()
        refuse_undefined(readers, describe_node(node))
        return step

    def _refuse_unsupported(self) -> None:
        if self._unsupported:
            unsupported = sorted(self._unsupported.items())
            lines = [f"  {name}: {why}" for name, (why, _) in unsupported]
            lines = ["the engine cannot run these operators:", *lines]
            advice = "\nFrom Python, supply your own with kernels={(domain, op_type): function}."
            nodes = (node for _, (_, node) in unsupported)
            raise UnrunnableError("\n".join(map(printable, lines)), *nodes, details=advice)

    def _routine(self, body: Body, opsets: _Opsets) -> Routine:
        stored = {}
        if isinstance(body, GraphProto):
            inputs = tuple(value.name for value in body.input)
            outputs = tuple(value.name for value in body.output)
            for name, tensor in initializers(body).items():
                stored[name] = _Initializer(tensor, self.weights)
        else:
            inputs, outputs = tuple(body.input), tuple(body.output)
            opsets = {**opsets, **opsets_of(body.opset_import)}
        readers: dict[str, NodeProto | None] = {}
        steps = [self._step(node, opsets, readers) for node in body.node]
        given = {"", *inputs, *stored}
        defined = _defined(steps, given)
        captured: dict[str, NodeProto | None] = {}
        for step in steps:
            for name in step.inputs:
                if name not in defined:
                    captured.setdefault(name, readers.get(name, step.node))
        for name in outputs:
            if name not in defined:
                captured.setdefault(name, None)
        steps = _in_order(steps)
        return Routine(inputs, outputs, steps, stored, captured, opsets, self._functions.values())

    def _step(self, node: NodeProto, opsets: _Opsets, readers: dict[str, NodeProto | None]) -> Step:
        try:
            step = self._resolve_node(node, opsets, readers)
        except _Unsupported as reason:
            name = ".".join(filter(None, (node.domain, node.op_type)))
            self._unsupported.setdefault(name, (str(reason), node))
            return Step(node, tuple(node.input), tuple(node.output), NotImplemented)
        except (ValueError, BuildError) as error:
            message = f"{describe_node(node)} is not valid: {printable(str(error))}"
            raise UnrunnableError(message, node) from None
        if (meter := self.meter) is None:
            return step
        return step._replace(bind=lambda constants: meter.around(step, step.bind(constants)))

    def _resolve_node(
        self, node: NodeProto, opsets: _Opsets, readers: dict[str, NodeProto | None]
    ) -> Step:
        domain, name = canonical_domain(node.domain), node.op_type
        inputs, outputs = tuple(node.input[:]), _without_omitted(tuple(node.output[:]))
        user = self._kernels.get((domain, name))
        if user is None and (domain, name, node.overload) in self._functions:
            return self._call(node, (domain, name, node.overload), opsets, inputs, outputs)

        attributes = binding.given_attributes(node)
        graphs = {
            key: (attribute.g, self._routine(attribute.g, opsets))
            for key, attribute in attributes.items()
            if attribute.type == AttributeProto.GRAPH
        }
        inner = {
            k: reader for _, routine in graphs.values() for k, reader in routine.captured.items()
        }
        readers.update(inner)
        captured = tuple(inner)

        opset = opsets.get(domain, 0)
        operator = (find_operator if user else known_operator)(domain, name, opset)
        kernel = None if user else _our_kernel(domain, name, operator, opsets)
        if user is None and operator is not None:
            binding.check_against_schema(operator, inputs, len(outputs), attributes)
        if kernel is not None:
            binding.check_against_kernel(kernel, operator, attributes)
        return Step(
            node,
            inputs + captured,
            outputs,
            _Binder(self, node, user or kernel, operator, opset, opsets, graphs, captured),
            operator=None if user else operator,
            kernel=kernel,
            pure=user is None and not graphs and not traits_of(domain, name).may_be_random,
            nested=bool(graphs and (user or kernel)),
        )

    def _call(
        self,
        node: NodeProto,
        key: FunctionKey,
        opsets: _Opsets,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
    ) -> Step:
        function = self._functions[key]
        for given, formal, noun in (
            (inputs, function.input, "in"),
            (outputs, function.output, "out"),
        ):
            if len(given) > len(formal):
                raise ValueError(f"the function has {len(formal)} {noun}puts, not {len(given)}")
        call, aliases = _with_aliased_captures(node)
        signature = key, tuple(attribute.SerializeToString() for attribute in call.attribute)
        if signature not in self._calls:
            self._calls[signature] = self._routine(
                bind_attributes(function, call.attribute), opsets
            )
        routine = self._calls[signature]
        undefined = {
            k: reader for k, reader in routine.captured.items() if k not in aliases.values()
        }
        refuse_undefined(undefined, f"function {printable(function.name)}")
        # What the call's graph attributes capture follows its own inputs.
        formals = (
            *routine.inputs[: len(inputs)],
            *aliases.values(),
            *routine.inputs[len(inputs) :],
        )
        bind = partial(bind_call, node, routine._replace(inputs=formals, captured={}))
        return Step(node, (*inputs, *aliases), outputs, bind, nested=True)

    def resolve_schema_body(self, opsets: _Opsets, function: FunctionProto) -> Routine:
        """The routine for the body that a schema gives, resolved when a run first needs it."""
        resolver = Resolver(
            self.weights, self._functions.values(), self._kernels, self.max_trips, self.meter
        )
        routine = resolver.resolve(function, {**NEWEST_OPSETS, **opsets})
        # Some bodies use operators on more types than their schemas list.
        return routine._replace(steps=[step._replace(strict=False) for step in routine.steps])


@dataclass(slots=True)
class _Initializer:
    """Reads a tensor when it is first called. `functools.cache` takes ten times the memory."""

    tensor: TensorProto | SparseTensorProto
    weights: Weights
    array: Any = None

    def __call__(self) -> Any:
        if self.array is None:
            self.array = binding.read_constant(self.tensor, self.weights)
        return self.array


@dataclass(slots=True)
class _Binder:
    """A step's `bind`. As a closure, it would give the garbage collector ten objects a node."""

    resolver: Resolver
    node: NodeProto
    code: Kernel | Run | None
    """Our kernel, the user's function, or None for the schema's body."""
    operator: Operator | None
    opset: int
    opsets: _Opsets
    graphs: Mapping[str, tuple[GraphProto, Routine]]
    captured: tuple[str, ...]

    def __call__(self, constants: Constants) -> Run:
        resolver, node, code, operator = self.resolver, self.node, self.code, self.operator
        opset, graphs, captured = self.opset, self.graphs, self.captured
        if code is None:
            assert operator is not None
            resolve = partial(resolver.resolve_schema_body, self.opsets)
            return bind_schema_body(node, operator, opset, captured, resolve)
        outputs = len(_without_omitted(tuple(node.output[:])))
        attributes = {
            name: binding.decode(attribute, resolver.weights)
            for name, attribute in binding.given_attributes(node).items()
            if name not in graphs
        }
        if isinstance(code, Kernel):
            run = binding.bind_kernel(code, operator, attributes, outputs, opset, constants)
        else:
            run = binding.bind_user_kernel(code, operator, attributes, outputs)
        if graphs:
            return bind_subgraphs(run, node, graphs, captured, constants, resolver)
        return run


def refuse_undefined(captured: Mapping[str, NodeProto | None], where: str) -> None:
    """A main graph or a function has no outer scope to capture from."""
    lines = [
        f"{describe_node(reader)} reads '{name}'" if reader else f"'{name}' is an output"
        for name, reader in captured.items()
    ]
    if lines:
        message = printable(f"{where} uses undefined values: {'; '.join(lines[:20])}")
        raise UnrunnableError(message, *filter(None, captured.values()))


def _with_aliased_captures(call: NodeProto) -> tuple[NodeProto, dict[str, str]]:
    """A call whose graph attributes read outer values by names that the function cannot hide."""
    aliases = {n: f"{n} of the caller" for graph in subgraphs(call) for n in captured_names(graph)}
    if aliases:
        call = copy_of(call)
        for graph in subgraphs(call):
            rename_captures(graph, aliases)
    return call, aliases


def _our_kernel(
    domain: str, name: str, operator: Operator | None, opsets: _Opsets
) -> Kernel | None:
    """None if the operator runs through its schema's body."""
    label, opset, newest = domain or "ai.onnx", opsets.get(domain), NEWEST_OPSETS.get(domain)
    if opset is None:
        raise _Unsupported(f"the model imports no opset of {label}")
    if newest is not None and opset > newest:
        raise _Unsupported(
            f"onnx {onnx.__version__} knows {label} up to opset {newest}, not {opset}"
        )
    if newest is not None and operator is None:
        raise _Unsupported(explain_missing(domain, name, opset))
    kernel = find_kernel(domain, name, opset)
    if kernel is None and not (operator and has_body(operator)):
        raise _Unsupported("it has no kernel")
    return kernel


def _checked_kernels(kernels: UserKernels) -> dict[tuple[str, str], Run]:
    for key, function in kernels.items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise RunError(
                f"kernels maps (domain, op_type) to a function, not {key!r} to {function!r}"
            )
    return {(canonical_domain(domain), name): run for (domain, name), run in kernels.items()}


def _without_omitted(names: tuple[str, ...]) -> tuple[str, ...]:
    while names and not names[-1]:
        names = names[:-1]
    return names


def _defined(steps: list[Step], given: set[str]) -> set[str]:
    defined = set(given)
    for step in steps:
        for name in filter(None, step.outputs):
            if name in defined:
                message = f"{describe_node(step.node)} defines '{printable(name)}' again"
                raise UnrunnableError(message, step.node)
            defined.add(name)
    return defined


def _in_order(steps: list[Step]) -> list[Step]:
    try:
        order = node_order([step.node for step in steps], (step.inputs for step in steps))
    except CheckError as error:
        raise RunError(str(error)) from None
    return [steps[position] for position in order]
