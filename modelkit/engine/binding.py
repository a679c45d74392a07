"""Match a node's inputs and attributes with its schema and with its kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto

from modelkit.engine.checks import MEMORY_BYTES, check_size
from modelkit.engine.registry import Constants, Kernel, Run, Stream
from modelkit.engine.values import SEQUENCES, as_value, frozen
from modelkit.ops.schemas import Operator
from modelkit.ops.signature import (
    check_attribute,
    check_choice,
    check_inputs,
    check_outputs,
    check_required,
)
from modelkit.protos.elements import Array
from modelkit.protos.nodes import attribute_value
from modelkit.protos.tensors import tensor_type, to_dense
from modelkit.protos.weights import Weights, read

# Half precision is computed in float32. This is the one place that widens and narrows it.

HALVES = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})

WIDENED_BYTES = MEMORY_BYTES // 8
"""The most that one plan keeps of widened constants. The rest are widened in every run."""


def widened(value: Any) -> Any:
    """A half-precision array as float32, and any other value as it is."""
    return value.astype(np.float32) if _is_half(value) else value


def has_halves(values: Iterable[Any]) -> bool:
    return any(map(_is_half, values))


class Widener:
    """`widened`, which remembers its results for some constants."""

    def __init__(self, constants: Iterable[Any]) -> None:
        self._results: dict[int, Array] = {}
        self._constants: dict[int, Array] = {}  # Holding them keeps their ids from being reused.
        room = WIDENED_BYTES
        for value in filter(_is_half, constants):
            if 2 * value.nbytes <= room:
                self._constants[id(value)] = value
                room -= 2 * value.nbytes

    def __call__(self, value: Any) -> Any:
        key = id(value)
        if key not in self._constants:
            return widened(value)
        if key not in self._results:
            self._results[key] = frozen(widened(value))
        return self._results[key]


def in_float32(run: Run, operator: Operator, widen: Callable[[Any], Any]) -> Run:
    """`run`, made to compute half-precision inputs in float32 and round its results once."""

    def run_widened(*inputs: Any) -> Any:
        result = run(*map(widen, inputs))
        results = result if isinstance(result, tuple) else (result,)
        return tuple(_narrowed(r, _origin(operator, i, inputs)) for i, r in enumerate(results))

    return run_widened


def _is_half(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in HALVES


def _origin(operator: Operator, output: int, inputs: tuple[Any, ...]) -> Any:
    """The input whose element type an output has."""
    variable = operator.output_at(output).variable
    for position, value in enumerate(inputs):
        if value is not None and operator.input_at(position).variable == variable:
            return value
    return None


def _narrowed(result: Any, origin: Any) -> Any:
    if result is None or not _is_half(origin) or result.dtype.kind != "f":
        return result
    return result.astype(origin.dtype)


# Match a node's inputs and attributes with its schema and with its kernel's parameters.

Attributes = Mapping[str, AttributeProto]


class _Keywords(NamedTuple):
    names: frozenset[str]
    defaults: dict[str, Any]
    """Values for those that neither the node nor the kernel gives one."""


def given_attributes(node: NodeProto) -> dict[str, AttributeProto]:
    """The attributes that bear on a node's result. onnx reserves `__` for tools' own notes."""
    return {
        name: attribute
        for attribute in node.attribute[:]
        if (name := attribute.name) != "consumed_inputs" and not name.startswith("__")
    }


def check_against_schema(
    operator: Operator, inputs: tuple[str, ...], outputs: int, attributes: Attributes
) -> None:
    """Refuse a node that does not have the form that its schema asks for.

    What cannot change a result may be missing: trailing outputs, and `consumed_inputs`.
    A mode may be that of another version, since exporters mix them up.
    """
    check_inputs(operator, inputs)
    check_outputs(operator, max(outputs, operator.min_outputs))
    for name, attribute in attributes.items():
        check_attribute(operator, name, attribute.type)
        check_choice(operator, attribute, exact=False)
    check_required(operator, (*attributes, "consumed_inputs"))


def check_against_kernel(kernel: Kernel, operator: Operator | None, given: Attributes) -> None:
    """An attribute that nothing reads would be ignored silently."""
    for name, attribute in given.items():
        if name in _keywords(kernel.function, operator).names:
            continue
        default = _schema_defaults(operator).get(name)
        if default is None or attribute_value(attribute) != default:
            other = "" if default is None else f", other than as {default}"
            raise ValueError(f"the attribute {name} is not supported{other}")


def decode(attribute: AttributeProto, weights: Weights) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return read_constant(attribute.t, weights)
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        return read_constant(attribute.sparse_tensor, weights)
    return attribute_value(attribute)


def read_constant(tensor: TensorProto | SparseTensorProto, weights: Weights) -> Any:
    """The dense, read-only array for a tensor."""
    if isinstance(tensor, SparseTensorProto):
        check_size(tensor.dims, tensor_type(tensor).dtype)
        return frozen(to_dense(tensor))
    array = read(tensor, weights)
    # A memory map may start at any offset, and BLAS is used only for aligned arrays.
    return frozen(array if array.flags.aligned else array.copy())


def bind_kernel(
    kernel: Kernel,
    operator: Operator | None,
    attributes: Mapping[str, Any],
    outputs: int,
    opset: int,
    constants: Constants,
) -> Run:
    """The function of inputs alone that runs a node on one of our kernels."""
    names, defaults = _keywords(kernel.function, operator)
    keywords = defaults | {name: value for name, value in attributes.items() if name in names}
    if "outputs" in names:
        keywords["outputs"] = outputs
    if "opset" in names and "opset" not in attributes:
        keywords["opset"] = opset
    if "stream" in names:
        keywords["stream"] = Stream()
    if "constants" in names:
        keywords["constants"] = [widened(c) for c in constants] if kernel.widen else constants
    run = kernel.function
    if kernel.is_factory:
        run = run(**keywords)
    elif keywords:
        run = partial(run, **keywords)
    return run


def bind_user_kernel(
    function: Run, operator: Operator | None, attributes: Mapping[str, Any], outputs: int
) -> Run:
    """The same for a user's function, of which less can be assumed."""
    defaults = {k: v for k, v in _schema_defaults(operator).items() if _takes(function, k)}
    keywords = {**defaults, **attributes}

    def run(*inputs: Any, **subgraphs: Any) -> Any:
        result = function(*map(frozen, inputs), **keywords, **subgraphs)
        several = isinstance(result, tuple) or (outputs > 1 and isinstance(result, list))
        return tuple(map(_from_user, result if several else [result]))

    return run


def _from_user(result: Any) -> Any:
    """A copy, since the function may keep the array and write to it again."""
    value = as_value(result)
    if isinstance(value, np.ndarray):
        return value.astype(object if value.dtype.kind in "UT" else value.dtype)
    return [_from_user(item) for item in value] if isinstance(value, SEQUENCES) else value


def _takes(function: Run, name: str) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Some compiled functions have no signature.
        return False
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


@cache
def _schema_defaults(operator: Operator | None) -> dict[str, Any]:
    specs = operator.attributes if operator else {}
    return {name: attribute_value(spec.default) for name, spec in specs.items() if spec.default}


@cache
def _keywords(function: Run, operator: Operator | None) -> _Keywords:
    if isinstance(function, np.ufunc):
        return _Keywords(frozenset(), {})
    parameters = inspect.signature(function).parameters.values()
    own = {p.name: p.default is not p.empty for p in parameters if p.kind == p.KEYWORD_ONLY}
    if operator and any(p.kind == p.VAR_KEYWORD for p in parameters):
        own = dict.fromkeys(operator.attributes, False) | own
    schema = _schema_defaults(operator)
    defaults = {
        name: schema.get(name)
        for name, has_default in own.items()
        if name in schema or not has_default
    }
    return _Keywords(frozenset(own), defaults)
