"""`mk.trace`: the model that a Python function computes."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TypeProto

from modelkit.builder.calls.append import apply, as_slot, is_literal, literal_kind
from modelkit.builder.finishing import require_assumed_sizes
from modelkit.builder.graph import Graph
from modelkit.builder.handles import Form, Handle, has_keys, leaf_names, leaves, refill
from modelkit.builder.symbols import COUNTED, Symbol
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, StateError, printable
from modelkit.graph.write import needed
from modelkit.model import Model
from modelkit.protos.arrays import as_array
from modelkit.protos.types import Type, type_of
from modelkit.protos.versions import DEFAULT_OPSET
from modelkit.tracing.entry import run_traced
from modelkit.tracing.places import MISSING, Place, Snapshot, can_hold_values, find, reaches
from modelkit.tracing.run import Run

# A model keeps nothing between runs, so a function's later calls must do what its first did.

_Fill = Callable[[Graph], Any]


def require_no_state(
    run: Run, model: Model, make_graph: Callable[..., Graph], fill: _Fill, debug: bool
) -> None:
    """If the call has changed something outside it, make the next call, and undo that."""
    outside = run.outside
    changes = {p: item for p, item in outside.changes().items() if not isinstance(p.holder, Handle)}
    left = list(find(Value, changes.values()))
    is_cached_constant = left and all(value.const_value is not None for value in left)
    if is_cached_constant or not (changes or run.is_suspect):
        return
    after, other = Snapshot((outside.name(x), x) for x in outside.holders()), make_graph()
    other._draft.constants = run.draft.constants  # Equal weights then get equal names.
    try:
        fill(other)
        is_same = other.build(debug=debug).bundle.proto == model.bundle.proto
    except Exception:
        is_same = False
    after.restore(again := after.changes())
    added = [item for place, item in again.items() if after.before(place) is MISSING]
    grows = reaches(Value, added)
    counters = [place for place, new in again.items() if _counts(place, new)]
    if is_same and counters:  # One may matter only after several calls.
        with contextlib.suppress(Exception):  # It serves where no value can, as in a key.
            is_same = not _reads(counters, make_graph(guards=False), fill)
        after.restore(after.changes())
    if grows or not is_same:
        paths = printable(", ".join([outside.path(place) for place in changes][:3]))
        outside.restore(changes)
        cause = f"changes {paths}" if paths else "reads a clock, a random seed or an iterator"
        raise StateError(
            f"the function {cause}, so a later call would not do the same, and a model keeps "
            "nothing between runs; take the state as an input, and return it as an output"
        )


def _counts(place: Place, new: Any) -> bool:
    old = place.get()
    return type(old) is type(new) in (int, float) and old != new and can_hold_values(place)


def _reads(counters: Sequence[Place], graph: Graph, fill: _Fill) -> bool:
    """Whether the results depend on some numbers, in a trace that takes those to be unknown."""
    unknown = apply(graph._draft, "RandomUniform", shape=[1])
    for place in counters:
        place.set(Symbol(Value(unknown)[0].astype(type(place.get()))._slot, COUNTED))
    fill(graph)
    return unknown.node in needed(output.slot for output in graph._draft.block.outputs)[0]


def trace(
    function: Callable[..., Any],
    /,
    *inputs: Any,
    opset: int | Mapping[str, int] = DEFAULT_OPSET,
    name: str | None = None,
    target: str | None = None,
    debug: bool = False,
    promote: bool = True,
    assume: Mapping[str, tuple[int | None, int | None]] | None = None,
    guards: bool = True,
) -> Model:
    """Make the model that computes what a function or callable object does, or refuse to.

    The function is ordinary Python on arrays. It may branch, loop, write in place, raise, and call
    other functions, those of libraries too.

    Inputs take the names of their parameters. Outputs are named by `named`, or else `output`,
    `output_0`, ... The keys of dicts and the fields of dataclasses and named tuples name both.

    Args:
        function: What to call.
        *inputs: For each parameter a type or an example array, or a structure of those. With none,
            the types are read from the parameters' annotations.
        opset: The version of the default domain, or a dict that pins other domains too.
        name: The graph's name, if not the function's.
        target: With `"onnxruntime"`, a call that it cannot load is an error at its line.
        debug: Write a name and its line of source into each node, as `Graph.build` does.
        promote: Whether Python's operators and NumPy's functions promote operands of different
            types as NumPy 2 does, by Cast nodes. ONNX's own operators never do.
        assume: The least and greatest value of named sizes, as in `{"N": (1, None)}`. A comparison
            that they decide needs no node. The model records them, and a guard fails the run
            outside them.
        guards: Whether the run fails where the Python would raise. With False the model has no
            guard nodes, and such a run is undefined.

    Raises:
        BuildError: The inputs do not fit the parameters, the function returns no value, or a model
            cannot do what it does.

    Example:
        >>> mk.trace(lambda x: {"y": x + 1}, mk.float32["N"], name="add")
        <Model 'add' ('x': float[N]) => ('y': float[N])>
    """
    if not callable(function):
        raise BuildTypeError(f"mk.trace needs a function or a callable object, not {function!r}")
    label = name or getattr(function, "__name__", type(function).__name__).strip("<>")
    make_graph = partial(
        Graph, label, opset=opset, promote=promote, assume=assume, target=target, guards=guards
    )
    inputs = inputs or _annotated_types(function)
    graph = make_graph()
    run = fill(graph, function, inputs)
    model = graph.build(debug=debug)

    require_no_state(run, model, make_graph, lambda other: fill(other, function, inputs), debug)
    return model


def fill(graph: Graph, function: Callable[..., Any], inputs: Sequence[Any]) -> Run:
    """Give a new graph the inputs, nodes and outputs of one call of a function."""
    arguments = []
    taken: set[str] = set()
    for parameter, spec in zip(_parameter_names(function, inputs), inputs, strict=True):
        parts = leaves(spec)
        names = leaf_names(parameter, spec)
        if not taken.isdisjoint(names):  # Two dicts with the same keys.
            names = [f"{parameter}_{name}" for name in names]
        taken.update(names)
        values = list(map(graph.input, names, map(_as_spec, parts)))
        for value in values:
            value._form = Form.EITHER  # A caller may pass a number for an input of rank 0.
        arguments.append(refill(spec, values))
    require_assumed_sizes(graph._draft)
    result, run = run_traced(graph._draft, function, arguments, {}, is_whole=True)
    results = leaves(result)
    if not results:
        raise BuildError(f"{graph.name} returned no value, so the model would have no output")
    outputs: set[str] = set()
    is_keyed = has_keys(result)
    for default, value in zip(leaf_names("output", result), results, strict=True):
        slot = value._slot if isinstance(value, Handle) else None
        is_named = slot and slot.node and not slot.is_generated and slot.name not in outputs
        chosen = slot.name if slot and is_named and not is_keyed else default
        outputs.add(chosen := f"{chosen}_result" if chosen in taken else chosen)
        if graph._draft.tracing.promotes and is_literal(value) and literal_kind(value) == "f":
            value = Value(as_slot(graph._draft, value, np.dtype(np.float64)))
        graph.output(chosen, value)
    return run


def _annotated_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    """The annotation of each parameter that has no default."""
    types = []
    scope = getattr(inspect.unwrap(function), "__globals__", None) or vars(
        sys.modules.get(type(function).__module__, sys)
    )
    for name, parameter in _signature(function).parameters.items():
        if (
            parameter.default is not parameter.empty
            or parameter.kind > parameter.POSITIONAL_OR_KEYWORD
        ):
            break
        note = parameter.annotation
        if isinstance(note, str):  # As `from __future__ import annotations` leaves it.
            try:
                note = eval(note, scope)
            except Exception:
                note = parameter.empty
        note = next((x for x in getattr(note, "__metadata__", ()) if isinstance(x, Type)), note)
        note = (
            {int: np.int64, float: np.float64, bool: np.bool_}.get(note, note)
            if isinstance(note, type)
            else note
        )
        is_scalar = isinstance(note, type) and issubclass(note, np.generic)
        if not is_scalar and not all(isinstance(leaf, Type) for leaf in leaves(note) or [None]):
            raise BuildTypeError(
                f"mk.trace needs a type for {name}; pass one, or annotate it, as in "
                f"{name}: mk.float32['N', 3]"
            )
        types.append(note)
    return tuple(types)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # An annotation may name what only a type checker imports.
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def _parameter_names(function: Callable[..., Any], inputs: Sequence[Any]) -> list[str]:
    try:
        signature = _signature(function)
    except ValueError:  # A compiled function, such as a ufunc.
        return [f"input_{i}" for i in range(len(inputs))]
    try:
        bound = signature.bind(*inputs)
    except TypeError as error:
        raise BuildTypeError(f"mk.trace needs one type for each of {signature}: {error}") from None
    names = []
    for key, value in bound.arguments.items():
        is_variadic = signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{key}_{i}" for i in range(len(value))] if is_variadic else [key]
    return names


def _as_spec(spec: Any) -> Any:
    return (
        spec
        if isinstance(spec, Type | TypeProto | str | type | np.dtype)
        else type_of(as_array(spec))
    )
