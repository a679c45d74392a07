"""The arguments of `op.X(...)`: its inputs, attributes, notes and number of outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, TypeProto, ValueInfoProto

from modelkit.builder.handles import Handle
from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean, printable
from modelkit.graph.draft import Draft
from modelkit.ops.schemas import Operator, versions_of
from modelkit.ops.signature import (
    check_inputs,
    check_outputs,
    check_required,
    explain_unknown,
    schema_attribute,
)
from modelkit.ops.traits import VECTORS, implied_outputs
from modelkit.protos.elements import element_code
from modelkit.protos.nodes import attribute, attribute_value
from modelkit.protos.types import TensorType, Type, as_type
from modelkit.protos.walk import copy_of
from modelkit.text import parse_type

# Attributes and types as the builder takes them, and a function's attribute parameters.

TypeLike = Type | TypeProto | str


def read_type(spec: Any) -> Type:
    return as_type(parse_type(spec) if isinstance(spec, str) else spec)


def declaration(spec: Any) -> ValueInfoProto:
    """An unnamed `value_info` for a type. A `TypeProto` is kept as it is, denotations and all."""
    return ValueInfoProto(type=spec if isinstance(spec, TypeProto) else read_type(spec).proto)


def encode_attributes(operator: Operator, attributes: Mapping[str, Any]) -> tuple[bytes, ...]:
    return tuple([_encode(operator, name, value) for name, value in attributes.items()])


class Reference(NamedTuple):
    """An attribute parameter of a function, and the object that its Python body sees for it.

    That is the value given to this call, which is known by its identity. Handed straight to an
    operator, it is written as a reference, so one definition serves every value. Anything that
    Python computes from it is another object, which is written into a definition of its own.
    """

    value: Any
    attribute: AttributeProto


class _Int(int): ...


class _Float(float): ...


class _Str(str): ...


_DISTINCT: dict[type, Any] = {int: _Int, float: _Float, str: _Str}
_LARGEST_REFERENCE = 2**20  # A larger array is a weight, which must be able to go to a data file.


def refer(draft: Draft, value: Any, proto: AttributeProto) -> Any:
    """What the body `draft` sees for an attribute of its function."""
    is_large = isinstance(value, np.ndarray) and value.nbytes > _LARGEST_REFERENCE
    if is_large or isinstance(value, bool | bytes):
        return value
    if isinstance(value, Real | str):  # Python shares these, so they need an identity.
        value = _DISTINCT[type(attribute_value(proto))](value)
    draft.tracing.references[id(value)] = Reference(value, proto)
    return value


def reference_to(draft: Draft, value: Any) -> AttributeProto | None:
    """The attribute that a value stands for in a function's body, unless it has been changed."""
    if id(value) not in draft.tracing.references or (
        draft.tracing.is_lowering and _is_element(value)
    ):
        return None  # Our own code may name the same element type for a reason of its own.
    proto: AttributeProto = draft.tracing.references[id(value)].attribute
    is_mutable = isinstance(value, list | np.ndarray | Message)
    is_changed = is_mutable and function_attribute(proto.name, value, proto.type) != proto
    return None if is_changed else proto


def written_attribute(draft: Draft, value: Any, proto: AttributeProto) -> bytes:
    """`proto`, which was made from `value`, serialized; or a reference that gives the same."""
    source = reference_to(draft, value)
    if source and source.type == proto.type and source.t.dims == proto.t.dims:
        proto = AttributeProto(name=proto.name, type=proto.type, ref_attr_name=source.name)
    return proto.SerializeToString()


def function_attribute(name: str, value: Any, kind: int | None) -> AttributeProto:
    """The attribute of a call of a function. An element type is its number."""
    if isinstance(value, AttributeProto):
        proto = copy_of(value)
        proto.name = name
        return proto
    if _is_element(value) and kind in (None, AttributeProto.INT):
        value = element_code(value)
    return attribute(name, value, kind)


def _is_element(value: Any) -> bool:
    is_scalar_type = isinstance(value, TensorType) and value.shape == ()
    return is_scalar_type or isinstance(value, np.dtype | type)


def _encode(operator: Operator, name: str, value: Any) -> bytes:
    if type(value) in (int, float, str):
        return _encode_simple(operator, name, value, repr(value))
    if type(value) in (list, tuple) and len(value) <= 16 and set(map(type, value)) == {int}:
        return _encode_simple(operator, name, tuple(value), "")
    return schema_attribute(operator, name, value).SerializeToString()


@lru_cache(maxsize=4096)
def _encode_simple(operator: Operator, name: str, value: Any, spelling: str) -> bytes:
    """`spelling` keeps apart what Python holds equal: 0, 0.0 and -0.0."""
    if isinstance(value, str) and operator.attributes[name].kind == AttributeProto.TYPE_PROTO:
        value = read_type(value)
    return schema_attribute(operator, name, value).SerializeToString()


# The name, doc string and metadata that a call may give its node, and those of values.

NOTES = frozenset({"name", "doc", "metadata"})


def split_notes(
    keywords: Mapping[str, Any], own: Collection[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that describe the node, and the others. The callee has parameters `own`."""
    notes = {key: keywords[key] for key in NOTES.intersection(keywords).difference(own)}
    return notes, {key: value for key, value in keywords.items() if key not in notes}


# Sort the arguments of `op.X(...)` into inputs, attributes and a number of outputs.

# Arguments whose name changed when they moved between attribute and input.
_RENAMED = {"k": "K", "value": "constant_value", "paddings": "pads"}
_ALIASES = _RENAMED | {new: old for old, new in _RENAMED.items()}


def bind(
    operator: Operator, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any], int]:
    """The inputs in order (None where omitted), the attributes, and the number of outputs."""
    inputs = list(args)
    attributes: dict[str, Any] = {}
    formal, rules = operator.inputs, _rules(operator)
    given = {key: value for key, value in keywords.items() if value is not None}
    outputs = given.pop("outputs", None)
    if not rules.is_variadic and len(inputs) > len(formal):
        _name_surplus(operator, inputs, given)
    for key, value in given.items():
        known = key in operator.attributes or key in rules.positions
        name = key if known else _ALIASES.get(key, key)
        if name in operator.attributes:
            attributes[name] = _as_attribute(operator, name, value)
        elif name in rules.positions:
            position = rules.positions[name]
            inputs += [None] * (position + 1 - len(inputs))
            if inputs[position] is not None:
                raise BuildTypeError(f"{operator.name} got its input {name} twice")
            inputs[position] = value
        elif key == "num_outputs" and operator.name == "Split":
            outputs = outputs or value
        else:
            raise BuildTypeError(explain_unknown(operator, key))
    _finish_inputs(operator, inputs)
    check_required(operator, attributes)
    return inputs, attributes, _count_outputs(operator, inputs, attributes, outputs)


def bind_outputs(
    operator: Operator, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any], list[int]]:
    """Like `bind`, with the positions of the outputs to return. `outputs` may list their names."""
    asked = keywords.get("outputs")
    if not isinstance(asked, list | tuple):
        inputs, attributes, count = bind(operator, args, keywords)
        return inputs, attributes, list(range(count))
    names = [formal.name for formal in operator.outputs]
    for name in asked:
        if name not in names:
            hint = did_you_mean(str(name), names) or f"; it has {', '.join(names)}"
            raise BuildValueError(f"{operator.name} has no output {printable(str(name))}{hint}")
    for formal in operator.outputs:
        if not formal.optional and formal.name not in asked:
            raise BuildValueError(f"{operator.name} cannot leave out its output {formal.name}")
    if not asked or operator.outputs[-1].variadic:
        raise BuildValueError(f"outputs is the number of outputs of {operator.name}, not {asked!r}")
    positions = list(map(names.index, asked))
    counted = {**keywords, "outputs": max(positions) + 1}
    return *bind(operator, args, counted)[:2], positions


class _Rules:
    """What `bind` needs of an operator, worked out once."""

    def __init__(self, operator: Operator) -> None:
        formal = operator.inputs
        self.positions = {parameter.name: i for i, parameter in enumerate(formal)}
        self.is_variadic = bool(formal) and formal[-1].variadic
        self.outputs = max(1, operator.min_outputs)


_rules = cache(_Rules)


def _name_surplus(operator: Operator, inputs: list[Any], given: dict[str, Any]) -> None:
    """Positions beyond this version's inputs mean what they do in the newest version."""
    count = len(operator.inputs)
    later = [operator, *versions_of(operator.domain, operator.name)][-1].inputs
    if len(inputs) > len(later):
        try:
            check_inputs(operator, inputs)
        except BuildTypeError as error:
            hint = "; attributes go by keyword" if operator.attributes else ""
            raise BuildTypeError(f"{error}{hint}") from None
    for parameter, value in zip(later[count:], inputs[count:], strict=False):
        if value is not None and given.setdefault(parameter.name, value) is not value:
            raise BuildTypeError(f"{operator.name} got its input {parameter.name} twice")
    del inputs[count:]


def _as_attribute(operator: Operator, name: str, value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Handle) for item in items):
        later = versions_of(operator.domain, operator.name)
        moved = [
            other.since
            for other in later
            if other.since > operator.since
            and {name, _ALIASES.get(name)} & {*_rules(other).positions}
        ]
        hint = f"; it is an input from opset {moved[0]}" if moved else ""
        raise BuildTypeError(
            f"{operator.name}: {name} is an attribute, so it must be known now, "
            f"not computed by the graph{hint}"
        )
    is_list = operator.attributes[name].kind == AttributeProto.INTS
    if is_list and name in VECTORS and isinstance(value, int | np.integer):
        return [value]
    if name == "k" and np.ndim(value) == 1 and len(value) == 1:
        return value[0]
    return value


def _finish_inputs(operator: Operator, inputs: list[Any]) -> None:
    formal = operator.inputs
    if formal and formal[-1].variadic and len(inputs) == len(formal) and _is_spread(inputs[-1]):
        inputs[-1:] = inputs[-1]
    # Loop's two optional inputs must be present, if only as gaps.
    while len(inputs) > operator.min_inputs and inputs[-1] is None:
        inputs.pop()
    inputs += [None] * (operator.min_inputs - len(inputs))
    check_inputs(operator, [value is not None for value in inputs])
    for position, value in enumerate(inputs):
        if operator.input_at(position).name in VECTORS and _is_lone_integer(value):
            inputs[position] = [value]


def _is_spread(value: Any) -> bool:
    """Whether a list given for a variadic input lists its operands, not one operand's numbers."""
    return isinstance(value, list | tuple) and any(
        isinstance(item, np.ndarray) or (isinstance(item, Handle) and not item._is_weak)
        for item in value
    )


def _is_lone_integer(value: Any) -> bool:
    if isinstance(value, Handle):
        return getattr(value._fact.type, "shape", None) == ()
    return isinstance(value, int | np.integer)


def _count_outputs(
    operator: Operator, inputs: list[Any], attributes: dict[str, Any], asked: Any
) -> int:
    if asked is not None and (isinstance(asked, bool) or not isinstance(asked, int | np.integer)):
        raise BuildTypeError(f"outputs is the number of outputs to return, not {asked!r}")
    least = _rules(operator).outputs
    implied = _implied_outputs(operator, inputs, attributes)
    if asked is None and implied is None and operator.name == "Split":
        raise BuildTypeError(
            "Split needs to know into how many parts: pass outputs=n or split=[...]"
        )
    count = int((implied or least) if asked is None else asked)
    if count < least and not operator.min_outputs:
        raise BuildValueError(f"{operator.name} must give at least 1 output, not {count}")
    check_outputs(operator, count)
    if operator.name == "Split":
        if implied not in (None, count):
            raise BuildValueError(f"Split makes {implied} parts here, not outputs={count}")
        if "num_outputs" in operator.attributes and len(inputs) == 1:
            attributes.setdefault("num_outputs", count)
    return count


def _implied_outputs(
    operator: Operator, inputs: list[Any], attributes: dict[str, Any]
) -> int | None:
    attributes = {
        name: attribute_value(value) if isinstance(value, AttributeProto) else value
        for name, value in attributes.items()
    }
    if operator.name == "Split":
        split = inputs[1] if len(inputs) > 1 else attributes.get("split")
        if isinstance(split, Handle):
            sizes = getattr(split._fact.type, "shape", None) or [None]
            return sizes[0] if isinstance(sizes[0], int) else None
        return attributes.get("num_outputs") if split is None else int(np.size(split))
    return implied_outputs(operator, len(inputs), attributes)
