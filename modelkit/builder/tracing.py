"""`mk.trace`: the model that a Python function computes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TypeProto

from modelkit.builder.graph import Graph
from modelkit.builder.handles import Handle
from modelkit.builder.trees import has_keys, leaf_names, leaves, refill
from modelkit.errors import BuildError, BuildTypeError
from modelkit.model import Model
from modelkit.protos.arrays import as_array
from modelkit.protos.schemas import DEFAULT_OPSET
from modelkit.protos.types import Type, type_of


def trace(
    function: Callable[..., Any],
    /,
    *inputs: Any,
    opset: int | Mapping[str, int] = DEFAULT_OPSET,
    name: str | None = None,
    target: str | None = None,
    debug: bool = False,
    promote: bool = False,
    assume: Mapping[str, tuple[int | None, int | None]] | None = None,
) -> Model:
    """Call a function or callable object on graph values, and build the model that results.

    Inputs take the names of their parameters. Outputs are named by `named`, or else `output`,
    `output_0`, ... The keys of dicts and the fields of dataclasses and named tuples name both.

    Args:
        function: What to call.
        *inputs: For each parameter a type or an example array, or a structure of those.
        opset: The version of the default domain, or a dict that pins other domains too.
        name: The graph's name, if not the function's.
        target: With `"onnxruntime"`, a call that it cannot load is an error at its line.
        debug: Write a name and its line of source into each node, as `Graph.build` does.
        promote: Whether Python's operators and NumPy's functions promote operands of different
            types as NumPy 2 does, by Cast nodes. ONNX's own operators never do.
        assume: The least and greatest value of named sizes, as in `{"N": (1, None)}`. Python may
            branch on a comparison that they decide. The model records them, and the engine
            refuses feeds outside them.

    Raises:
        BuildError: The inputs do not fit the parameters, or the function returns no value.

    Example:
        >>> mk.trace(lambda x: {"y": x + 1}, mk.float32["N"], name="add")
        <Model 'add' ('x': float[N]) => ('y': float[N])>
    """
    if not callable(function):
        raise BuildTypeError(f"mk.trace needs a function or a callable object, not {function!r}")
    label = name or getattr(function, "__name__", type(function).__name__).strip("<>")
    graph = Graph(label, opset=opset, promote=promote, assume=assume, target=target)
    arguments = []
    taken: set[str] = set()
    for parameter, spec in zip(_parameter_names(function, inputs), inputs, strict=True):
        parts = leaves(spec)
        names = leaf_names(parameter, spec)
        if not taken.isdisjoint(names):  # Two dicts with the same keys.
            names = [f"{parameter}_{name}" for name in names]
        taken.update(names)
        arguments.append(refill(spec, map(graph.input, names, map(_as_spec, parts))))
    graph._require_assumed_sizes()
    result = graph._draft.trace(function, arguments, {})
    results = leaves(result)
    if not results:
        raise BuildError(f"{label} returned no value, so the model would have no output")
    outputs: set[str] = set()
    is_keyed = has_keys(result)
    for default, value in zip(leaf_names("output", result), results, strict=True):
        slot = value._slot if isinstance(value, Handle) else None
        is_named = slot and slot.node and not slot.is_generated and slot.name not in outputs
        chosen = slot.name if slot and is_named and not is_keyed else default
        outputs.add(chosen := f"{chosen}_result" if chosen in taken else chosen)
        graph.output(chosen, value)
    return graph.build(debug=debug)


def _parameter_names(function: Callable[..., Any], inputs: Sequence[Any]) -> list[str]:
    try:
        signature = inspect.signature(function)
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
