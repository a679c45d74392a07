"""Run a model, or a single node."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from modelkit.engine.optimize import needed_steps
from modelkit.engine.plan import Plan
from modelkit.engine.registry import fresh_streams
from modelkit.engine.resolver import Resolver, UnrunnableError, UserKernels, refuse_undefined
from modelkit.engine.steps import Meter, NodeError, Trace, Watch, WatchStopped, bind, run_checked
from modelkit.engine.values import as_value, checked_feeds, default_sizes, frozen, owned
from modelkit.errors import RunError, did_you_mean, printable
from modelkit.protos.metadata import read_ranges
from modelkit.protos.nodes import describe_node
from modelkit.protos.origins import Origins, format_lines
from modelkit.protos.types import OptionalType, TensorType, Type, from_proto
from modelkit.protos.versions import canonical_domain, opsets_of
from modelkit.protos.weights import Bundle, mapped_files

_PLANS_KEPT = 8


class Port(NamedTuple):
    """An input or output of a model.

    Attributes:
        name: Its name.
        type: Its declared type.
    """

    name: str
    type: Type


class Session:
    """A model, ready to run any number of times and from several threads at once.

    `kernels` maps `(domain, op_type)` to a function that takes a node's inputs by position and
    its attributes by keyword. A Loop that goes past `max_trips` is a `RunError`.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        kernels: UserKernels | None = None,
        max_trips: int | None = None,
        origins: Origins | None = None,
        meter: Meter | None = None,
    ) -> None:
        model = bundle.proto
        self._origins = origins or Origins(model)
        self._files = mapped_files(bundle.weights.values())
        # Before IR version 3 there were no imports, and only opset 1.
        opsets = opsets_of(model.opset_import) or ({"": 1} if model.ir_version < 3 else {})
        resolver = Resolver(bundle.weights, model.functions, kernels, max_trips, meter)
        try:
            self._routine = routine = resolver.resolve(model.graph, opsets)
            refuse_undefined(routine.captured, "the graph")
        except UnrunnableError as error:
            lines = (format_lines(self._origins.search(node)) for node in error.nodes[:20])
            error.args = (f"{error}{''.join(dict.fromkeys(lines))}",)
            raise
        self._types = {value.name: from_proto(value.type) for value in model.graph.input}
        self._default_sizes = default_sizes(model.graph) if model.ir_version >= 4 else {}
        self._assumed = read_ranges(model)
        self._outputs = [Port(value.name, from_proto(value.type)) for value in model.graph.output]
        self._untyped = [name for name, type in self._types.items() if not _has_element(type)]
        self._names = {*routine.inputs, *routine.initializers}
        self._names.update(name for step in routine.steps for name in step.outputs if name)
        self._plans: dict[object, Plan] = {}
        self._planning = threading.Lock()

    def get_inputs(self) -> list[Port]:
        """The inputs that have no default.

        Returns:
            The `name` and `type` of each, in the model's order.

        Example:
            >>> model = mk.parse("g (float x, float k = {2}) => (y) { t = Neg(x) y = Mul(t, k) }")
            >>> [port.name for port in mk.Session(model).get_inputs()]
            ['x']
        """
        inputs = self._types.items()
        return [Port(name, type) for name, type in inputs if name not in self._routine.initializers]

    def get_outputs(self) -> list[Port]:
        """The outputs, in the order in which `run` returns them.

        Returns:
            The `name` and `type` of each.

        Example:
            >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
            >>> print(*mk.Session(model).get_outputs()[0])
            y float[N]
        """
        return list(self._outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        *,
        watch: Watch | None = None,
    ) -> list[Any]:
        """Compute the outputs, or any values of the main graph.

        Args:
            output_names: The names of the values, or None for all outputs. Only what they need
                is computed.
            feeds: The inputs by name: arrays of the declared types, or Python lists and numbers.
            watch: A function that gets a `NodeEvent` after each node, in subgraphs and functions
                too.

        Returns:
            One value for each name. They share no memory with the feeds or with each other.

        Raises:
            RunError: A feed is missing or does not fit its input, or a node fails.

        Example:
            >>> model = mk.parse("g (float x, float k = {2}) => (y) { t = Neg(x) y = Mul(t, k) }")
            >>> [float(value) for value in mk.Session(model).run(["t", "y"], {"x": 3})]
            [-3.0, -6.0]
        """
        return self._run(output_names, feeds, None if watch is None else Trace(watch))

    def _run(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], trace: Trace | None
    ) -> list[Any]:
        if not isinstance(feeds, Mapping):
            raise RunError(
                f"feeds are a dict from input names to values, not {type(feeds).__name__}"
            )
        if isinstance(output_names, str):
            raise RunError(f"the outputs are a list of names; write [{output_names!r}]")
        outputs = tuple(() if output_names is None else output_names) or self._routine.outputs
        _refuse_unknown(feeds, self._types, "input")
        _refuse_unknown(outputs, self._names, "value")
        values = checked_feeds(feeds, self._types, self._default_sizes, self._assumed)
        fed = tuple(name for name in self._types if name in values)
        self._require_unchanged_files()
        try:
            with np.errstate(all="ignore"), fresh_streams():
                plan = self._plan(outputs, fed, values, literal=trace is not None)
                results = _handed_over(plan.run([values[name] for name in fed], trace))
            self._require_unchanged_files()
            return results
        except NodeError as error:
            way = [(frame.node, frame.attribute) for frame in reversed(error.frames)]
            error.args = (f"{error}{format_lines(self._origins.along(way, *error.nodes))}",)
            error.nodes = error.frames = ()  # This may be a user's kernel, in another model's run.
            raise
        except WatchStopped as stopped:
            own_error = stopped.error
        raise own_error

    def _require_unchanged_files(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def _plan(
        self,
        outputs: tuple[str, ...],
        fed: tuple[str, ...],
        values: Mapping[str, Any],
        *,
        literal: bool,
    ) -> Plan:
        """A default that is not overridden is a constant, so a plan depends on what is fed."""
        dtypes = tuple(getattr(values.get(name), "dtype", None) for name in self._untyped)
        key = outputs, fed, dtypes, literal
        with self._planning:
            plan = self._plans.pop(key, None)
            if plan is None:
                self._refuse_missing(outputs, set(fed))
                plan = Plan(self._routine, fed, outputs, {}, literal=literal)
            self._plans[key] = plan
            if len(self._plans) > _PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
        return plan

    def _refuse_missing(self, outputs: tuple[str, ...], fed: set[str]) -> None:
        routine = self._routine
        needed = (
            self._names if outputs == routine.outputs else needed_steps(routine.steps, outputs)[1]
        )
        missing = [
            f"'{name}' ({type})"
            for name, type in self._types.items()
            if name in needed
            and name not in fed
            and name not in routine.initializers
            and not isinstance(type, OptionalType)
        ]
        if missing:
            noun = "inputs" if len(missing) > 1 else "input"
            raise RunError(printable(f"missing {noun} {', '.join(missing)}"))


def run_altered(
    session: Session, feeds: Mapping[str, Any], alter: Callable[[NodeProto, Any], Any]
) -> list[Any]:
    """The outputs of a run in which all that a node reads or makes is passed through `alter`."""
    return session._run(None, feeds, Trace(lambda _: None, alter=alter))


def run_node(
    node: NodeProto,
    inputs: Sequence[Any],
    opsets: Mapping[str, int],
    *,
    kernels: UserKernels | None = None,
    max_trips: int | None = None,
) -> list[Any]:
    """One value for each of a node's outputs, from one for each input. None is an omitted one."""
    opsets = {canonical_domain(domain): version for domain, version in opsets.items()}
    if len(inputs) != len(node.input):
        raise RunError(f"{describe_node(node)} has {len(node.input)} inputs, not {len(inputs)}")
    step = Resolver({}, (), kernels, max_trips).resolve_node(node, opsets)
    values = [frozen(as_value(value)) for value in inputs]
    with np.errstate(all="ignore"), fresh_streams():
        results = _handed_over(run_checked(step, bind(step, {}), values))
    return results + [None] * (len(node.output) - len(results))


def _handed_over(results: Iterable[Any]) -> list[Any]:
    seen: set[int] = set()
    try:
        return [owned(value, seen) for value in results]
    except MemoryError as error:
        raise RunError(f"an output is too large for memory. {error}") from None


def _has_element(type: Type) -> bool:
    return isinstance(type, TensorType) and type.element != 0


def _refuse_unknown(names: Iterable[str], known: Collection[str], noun: str) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(str(name), known)
            raise RunError(f"the model has no {noun} '{printable(str(name))}'{hint}")
