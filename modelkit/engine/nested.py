"""Steps that run other nodes: subgraphs, local functions and the function bodies of schemas."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, NodeProto, helper

from modelkit.engine.plan import Plan
from modelkit.engine.registry import Constants, Run
from modelkit.engine.steps import NodeError, Routine, describe_value
from modelkit.engine.watch import Frame, Trace
from modelkit.ops.schemas import Operator, schema_body
from modelkit.protos.tensors import from_array, tensor_type
from modelkit.protos.types import UNKNOWN, Type, from_proto
from modelkit.protos.walk import copy_of

HOT_TRIP = 100
"""By this iteration a body has taken about as long as compiling it to straight-line code does."""

_SHAPE_ELEMENTS = 64
"""The values of a tensor of up to this many elements may decide a shape."""


class Body:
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
        body: Body,
        captured: list[Any],
        trace: Trace | None,
        max_trips: int | None,
    ) -> None:
        self.node = node
        self.graph = graph
        self.max_trips = max_trips
        self._attribute = attribute
        self._body = body
        self._captured = captured
        self._trace = trace
        self._plan: Plan | None = None
        self._straight_line: Callable[..., Sequence[Any]] | None = None

    def __call__(self, inputs: Sequence[Any], trip: int | None = None) -> Sequence[Any]:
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
    max_trips: int | None,
) -> Run:
    """`run`, made to take captured values after its inputs and to get `Subgraph`s by keyword."""
    own = len(node.input)
    known = dict(zip(captured, constants[own:], strict=True))
    bodies = {
        attribute: Body(routine, {name: known[name] for name in routine.captured})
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
                max_trips,
            )
            for attribute, body in bodies.items()
        }
        return run(*values[:own], **subgraphs)

    return run_with_subgraphs


def bind_call(node: NodeProto, routine: Routine, constants: Constants) -> Run:
    """The function that runs a call to a local function. Inputs left off the end are None."""
    body = Body(routine, dict(zip(routine.inputs, constants, strict=False)))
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
