"""`mk.verify_trace`: whether tracing a function gives a model that does what the function does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from modelkit.builder.eager import as_eager
from modelkit.builder.graph import Graph
from modelkit.builder.trees import leaves, outline, refill
from modelkit.builder.value import Value
from modelkit.errors import (
    BuildError,
    BuildTypeError,
    VerificationError,
)
from modelkit.model import Model
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import Array, element_code
from modelkit.protos.types import TensorType, Type, type_of
from modelkit.protos.versions import DEFAULT_OPSET
from modelkit.tracing.trace import fill
from modelkit.verification import state
from modelkit.verification.compare import Comparer
from modelkit.verification.outline import constant_difference, structural_difference
from modelkit.verification.peers import Function, name_of
from modelkit.verification.report import CannotRunError, Report
from modelkit.verification.trials import MAX_TRIPS, describe_feeds
from modelkit.verification.verify import Verification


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
        objects, variables = map(state.changes, before, self._snapshots())
        self._object_changes = self._object_changes or objects
        self._variable_changes = self._variable_changes or variables
        return model

    def _snapshots(self) -> tuple[state.State, state.State]:
        roots = state.roots_of(self._function)
        objects = {name: value for name, value in roots.items() if state.is_object(value)}
        variables = {name: value for name, value in roots.items() if name not in objects}
        return state.snapshot(objects), state.snapshot(variables)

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
