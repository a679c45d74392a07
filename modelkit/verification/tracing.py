"""`mk.verify_trace`: whether tracing a function gives a model that does what it does."""

from __future__ import annotations

import array
import functools
import inspect
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, zip_longest
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.builder.graph import Graph
from modelkit.builder.handles import Handle, leaves, outline, refill
from modelkit.builder.operators import as_eager
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, VerificationError
from modelkit.model import Model, origins_of
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import Array, element_code
from modelkit.protos.nodes import attribute_value
from modelkit.protos.origins import format_lines
from modelkit.protos.types import TensorType, Type, type_of
from modelkit.protos.versions import DEFAULT_OPSET
from modelkit.protos.walk import Body, subgraphs
from modelkit.protos.weights import read
from modelkit.tracing.places import MISSING, Place, Snapshot, contents, random_generators
from modelkit.tracing.trace import fill
from modelkit.verification.compare import Comparer
from modelkit.verification.peers import Function, name_of
from modelkit.verification.report import CannotRunError, Report
from modelkit.verification.runs import MAX_TRIPS, describe_feeds
from modelkit.verification.trials import Verification

# The state that a Python function can reach, in a form that shows when it changes.

State = dict[str, object]
"""A fingerprint of each reachable part, by the expression that reaches it."""

_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_CODE = (FunctionType, MethodType, ModuleType, type)
"""The variables that these name are no state of the object that has them."""
_WHOLE = (np.ndarray, set, bytearray, array.array, Handle)


def roots_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The object behind a callable, and the outer variables that its code names."""
    roots: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        roots |= {f"args[{i}]": value for i, value in enumerate(function.args)} | function.keywords
        function = function.func
    if not inspect.isroutine(function):
        function = function.__call__  # type: ignore[operator]
    if inspect.ismethod(function):
        roots["self"], function = function.__self__, function.__func__
    if inspect.isfunction(function):
        with suppress(ValueError):  # A closure's variable may not be bound yet.
            variables = inspect.getclosurevars(function)
            roots = {**variables.globals, **variables.nonlocals, **roots}
    return roots


def is_object(value: Any) -> bool:
    """Whether a value keeps state of its own in attributes."""
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    is_ours = type(value).__module__.partition(".")[0] == "modelkit"
    has_attributes = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    return has_attributes and not (is_code or is_ours or isinstance(value, logging.Logger))


def snapshot(roots: Mapping[str, Any]) -> State:
    """The tracer asks whether a place holds the same object; here an equal one will do."""
    reached = Snapshot(roots.items(), closed=(*_CODE, *_WHOLE, *random_generators()))
    parts = dict(roots)
    for holder in reached.holders():
        parts |= {reached.path(Place(holder, key)): item for key, item in contents(holder).items()}
    return {path: _fingerprint(item) for path, item in parts.items() if item is not MISSING}


def _fingerprint(value: Any) -> object:
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, np.ndarray):
        data = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
        return value.dtype, value.shape, zlib.crc32(data)
    if isinstance(value, set | frozenset):
        return frozenset(map(id, value))
    return type(value), id(value) if isinstance(value, Handle) else None


def changes(before: State, after: State) -> list[str]:
    """What changed, in words."""
    found = []
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if isinstance(old, str) and isinstance(new, str) and old != new:
            found.append(f"{path} went from {old[:40]} to {new[:40]}")
        elif old != new:
            verb = "was added" if old is None else "was removed" if new is None else "changed"
            found.append(f"{path} {verb}")
    return found


# Two traces side by side: what they compute, apart from the constants that they use.


class _Step(NamedTuple):
    operator: str
    wiring: tuple[int | None, ...]
    """Where each input comes from. Names do not count, and all constants are alike."""
    constants: dict[str, Any]
    """The constant inputs and the attributes, by what a message calls them."""
    node: NodeProto | None


def structural_difference(a: Model, b: Model) -> str | None:
    for position, (x, y) in enumerate(zip_longest(_steps(a), _steps(b))):
        if x is None or y is None:
            return "one has functions that the other lacks."
        if x.operator != y.operator:
            how = f"one has {x.operator} and the other {y.operator}"
            lines = dict.fromkeys([_line(a, x), _line(b, y)])
            return f"after {position} like steps, {how}.{''.join(lines)}"
        if x.wiring != y.wiring:
            return f"after {position} like steps, {x.operator} reads different values.{_line(a, x)}"
    return None


def constant_difference(a: Model, b: Model) -> str | None:
    """The first constant that differs between two models of one structure."""
    for x, y in zip(_steps(a), _steps(b), strict=True):
        for role in x.constants | y.constants:
            first, second = x.constants.get(role), y.constants.get(role)
            if not isinstance(first, np.ndarray):
                if repr(first) != repr(second):
                    return f"{role} of {x.operator} is {first!r} against {second!r}.{_line(a, x)}"
            elif found := Comparer(0, 0).compare(role, first, second):
                return f"in {role} of {x.operator}, {found.message}.{_line(a, x)}"
    return None


def _line(model: Model, step: _Step) -> str:
    return format_lines(origins_of(model).search(step.node)) if step.node else ""


def _steps(model: Model) -> Iterator[_Step]:
    proto, weights = model.bundle
    numbers = count()

    def value_of(attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name or attribute.type == AttributeProto.GRAPH:
            return attribute.ref_attr_name
        return read(attribute.t, weights) if attribute.HasField("t") else attribute_value(attribute)

    def walk(body: Body, outer: Mapping[str, Any]) -> Iterator[_Step]:
        inputs, outputs = (
            [value if isinstance(value, str) else value.name for value in side]
            for side in (body.input, body.output)
        )
        known = {**outer, **dict(zip(inputs, numbers, strict=False))}
        if isinstance(body, GraphProto):
            known |= {tensor.name: read(tensor, weights) for tensor in body.initializer}

        def step(operator: str, names: Any, node: NodeProto | None = None) -> _Step:
            sources = [known.get(name) for name in names]
            constants = {
                f"input {i}": x for i, x in enumerate(sources) if isinstance(x, np.ndarray)
            }
            attributes = node.attribute if node else ()
            constants |= {f"the attribute {a.name}": value_of(a) for a in attributes}
            wiring = tuple(x if isinstance(x, int) else None for x in sources)
            return _Step(operator, wiring, constants, node)

        for node in body.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                known[node.output[0]] = value_of(node.attribute[0])
                continue
            yield step(node.op_type, node.input, node)
            for graph in subgraphs(node):
                yield from walk(graph, known)
            known.update(zip(node.output, numbers, strict=False))
        yield step("the result", outputs)

    yield from walk(proto.graph, {})
    for function in proto.functions:
        yield from walk(function, {})


def verify_trace(
    fn: Callable[..., Any],
    args: Any,
    *,
    test_args: Iterable[Any] = (),
    opset: int | Mapping[str, int] = DEFAULT_OPSET,
    rtol: float | None = None,
    atol: float | None = None,
    max_trips: int | None = MAX_TRIPS,
    promote: bool = True,
) -> Report:
    """Trace a function twice, and compare the traces with each other and with calls on data.

    Args:
        fn: A function of values.
        args: A tuple of example arrays.
        test_args: More such tuples. A size that varies among them is traced as a symbol.
        opset: The opset to trace at, or one for each domain.
        rtol: The relative tolerance, in place of the default for each type.
        atol: The absolute tolerance, likewise.
        max_trips: The most iterations of any Loop; None for no limit.
        promote: Whether operands of different types are promoted, as in `mk.trace`.

    Returns:
        A report, whose `model` is the trace.

    Raises:
        VerificationError: The model does not do what the function does.
        BuildError: The function cannot be traced.

    Example:
        >>> mk.verify_trace(lambda x: x.Relu(), (np.ones(3, np.float32),)).passed
        True
    """
    if not callable(fn):
        raise BuildTypeError(f"verify_trace takes a function, not {type(fn).__name__}")
    examples = [_as_example(example) for example in (args, *test_args)]
    # One model can serve examples that differ only in their sizes.
    groups: dict[object, list[tuple[Any, ...]]] = {}
    for example in examples:
        kinds = tuple((array.dtype, array.ndim) for array in leaves(example))
        groups.setdefault((outline(example), kinds), []).append(example)
    tracer = _Tracer(fn, opset, promote)
    jobs = [job for group in groups.values() for job in tracer.models(group)]
    tracer.refuse_changed_objects()

    total, comparer = tracer.report, Comparer(rtol, atol)
    total.model = jobs[0][0]
    for model, group in jobs:
        peer = Function(tracer.on_data(group[0]))
        verification = Verification(model, peer, comparer, max_trips, report=total)
        verification.needs_values = False  # The two traces have been compared.
        feeds = [dict(zip(model.inputs, leaves(example), strict=True)) for example in group]
        try:
            verification.run(verification.given(feeds))
        except VerificationError as error:
            if isinstance(error, CannotRunError) or not total.mismatches:
                raise
            total.model = model
            which = "args" if total.trials == 1 else f"test_args ({describe_feeds(total.inputs)})"
            raise total.failed(
                f"The traced model's results differ from those of {tracer.name} on {which}:"
            ) from None
    return total


class _Tracer:
    """Traces one function, and keeps track of what that does to the state around it."""

    def __init__(
        self, function: Callable[..., Any], opset: int | Mapping[str, int], promote: bool
    ) -> None:
        self._function, self._opset, self._promote = function, opset, promote
        self.name = name_of(function)
        self.report = Report(f"the function {self.name}")
        self._object_changes: list[str] = []
        self._variable_changes: list[str] = []

    def models(self, group: list[tuple[Any, ...]]) -> list[tuple[Model, list[tuple[Any, ...]]]]:
        """Models for the examples, each with those that it takes."""
        types = [refill(example, map(type_of, leaves(example))) for example in group]
        first = self._trace(types[0])
        self._refuse_difference(first, self._trace(types[0]), "two traces")
        if all(other == types[0] for other in types):
            return [(first, group)]
        try:
            return [(self._trace(_with_symbols(group)), group)]
        except (BuildError, TypeError, ValueError):  # The function needs its sizes as numbers.
            models = [first, *map(self._trace, types[1:])]
        for model in models[1:]:
            self._refuse_difference(first, model, "traces with different shapes")
        return [(model, [example]) for model, example in zip(models, group, strict=True)]

    def on_data(self, example: tuple[Any, ...]) -> Callable[..., Any]:
        """The function, made to take and give flat lists of arrays as its model does."""

        def call(*arrays: Array) -> Any:
            # This graph gives `op` calls their opset, and takes any random operators.
            graph = Graph(self.name, opset=self._opset, promote=self._promote)
            arguments = refill(example, map(as_eager, arrays))
            results = leaves(graph._draft.trace(self._function, arguments, {}))
            pending = {f"result {i}": x for i, x in enumerate(results) if isinstance(x, Value)}
            for name, value in pending.items():
                graph.output(name, value)
            computed = graph.build().run() if pending else {}
            results = [computed.get(f"result {i}", x) for i, x in enumerate(results)]
            return tuple(as_array(x) if isinstance(x, list) else x for x in results)

        call.__name__ = self.name
        return call

    def refuse_changed_objects(self, effect: str = "") -> None:
        if self._object_changes:
            raise self.report.failed(
                f"Tracing {self.name} changed the state of an object: "
                f"{_first_few(self._object_changes)}.\n"
                "A model keeps nothing between runs. Take it as an input and return it as an "
                f"output.{effect}"
            )
        if self._variable_changes:
            self.report.note(f"while it was traced, {_first_few(self._variable_changes)}")

    def _trace(self, types: Sequence[Any]) -> Model:
        before = self._snapshots()
        graph = Graph(self.name, opset=self._opset, promote=self._promote)
        fill(graph, self._function, types)
        model = graph.build()
        objects, variables = map(changes, before, self._snapshots())
        self._object_changes = self._object_changes or objects
        self._variable_changes = self._variable_changes or variables
        return model

    def _snapshots(self) -> tuple[State, State]:
        roots = roots_of(self._function)
        objects = {name: value for name, value in roots.items() if is_object(value)}
        variables = {name: value for name, value in roots.items() if name not in objects}
        return snapshot(objects), snapshot(variables)

    def _refuse_difference(self, a: Model, b: Model, which: str) -> None:
        if how := structural_difference(a, b):
            why = f"The graph's structure differs between {which} of {self.name}: {how}"
        elif how := constant_difference(a, b):
            why = f"A constant differs between {which} of {self.name}: {how}"
        else:
            return
        self.refuse_changed_objects(f"\n{why}")
        raise self.report.failed(f"{why}\nA model keeps whatever Python decided in one trace.")


def _as_example(args: Any) -> tuple[Any, ...]:
    is_several = isinstance(args, tuple) or (
        isinstance(args, list) and any(isinstance(item, np.ndarray | np.generic) for item in args)
    )
    example = tuple(args) if is_several else (args,)
    if any(isinstance(leaf, Type) for leaf in leaves(example)):
        raise BuildTypeError("verify_trace calls the function on data, so it needs arrays")
    return tuple(refill(example, map(as_array, leaves(example))))


def _with_symbols(group: list[tuple[Any, ...]]) -> Any:
    """Types for all the examples. Axes whose sizes always agree share a name."""
    names: dict[tuple[int, ...], str] = {}
    types = []
    for arrays in zip(*map(leaves, group), strict=True):
        shape = tuple(
            sizes[0] if len(set(sizes)) == 1 else names.setdefault(sizes, f"n{len(names)}")
            for sizes in zip(*(array.shape for array in arrays), strict=True)
        )
        types.append(TensorType(element_code(arrays[0].dtype), shape))
    return refill(group[0], types)


def _first_few(changes: list[str]) -> str:
    more = [f"and {len(changes) - 3} more"] if len(changes) > 3 else []
    return "; ".join(changes[:3] + more)
