"""Turn graphs and functions into routines of steps, finding at load all that cannot be run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

from modelkit.engine import binding
from modelkit.engine.nested import bind_call, bind_schema_body, bind_subgraphs
from modelkit.engine.registry import Constants, Kernel, Run, find_kernel
from modelkit.engine.steps import Routine, Step
from modelkit.errors import BuildError, CheckError, RunError, printable
from modelkit.ops.contrib import known_operator
from modelkit.ops.schemas import Operator, explain_missing, find_operator, has_body
from modelkit.ops.traits import traits_of
from modelkit.protos.functions import FunctionKey, bind_attributes, function_table
from modelkit.protos.names import rename_captures
from modelkit.protos.nodes import describe_node
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of
from modelkit.protos.walk import (
    Body,
    captured_names,
    copy_of,
    initializers,
    node_order,
    subgraphs,
)
from modelkit.protos.weights import Weights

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
    ) -> None:
        try:
            self._functions = function_table(functions)
        except CheckError as error:
            raise RunError(str(error)) from None
        self.weights = weights
        self._kernels = _checked_kernels(kernels or {})
        self.max_trips = max_trips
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
            return self._resolve_node(node, opsets, readers)
        except _Unsupported as reason:
            name = ".".join(filter(None, (node.domain, node.op_type)))
            self._unsupported.setdefault(name, (str(reason), node))
            return Step(node, tuple(node.input), tuple(node.output), NotImplemented)
        except (ValueError, BuildError) as error:
            message = f"{describe_node(node)} is not valid: {printable(str(error))}"
            raise UnrunnableError(message, node) from None

    def _resolve_node(
        self, node: NodeProto, opsets: _Opsets, readers: dict[str, NodeProto | None]
    ) -> Step:
        domain, name = canonical_domain(node.domain), node.op_type
        inputs, outputs = tuple(node.input), _without_omitted(tuple(node.output))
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
        resolver = Resolver(self.weights, self._functions.values(), self._kernels, self.max_trips)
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
        outputs = len(_without_omitted(tuple(node.output)))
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
            return bind_subgraphs(run, node, graphs, captured, constants, resolver.max_trips)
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
