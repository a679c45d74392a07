"""What a schema alone says about a call: counts, attributes and element types.

The builder, inference and the engine all check a call here, so a mistake has one wording.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.errors import (
    MIXED_TYPES,
    BuildError,
    BuildTypeError,
    BuildValueError,
    ModelkitError,
    did_you_mean,
    plural,
    printable,
)
from modelkit.ops.schemas import Operator, Parameter, versions_of
from modelkit.ops.traits import CHOICES, REVIEWED_OPSET
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import ELEMENT_NAMES, element_code, element_name
from modelkit.protos.nodes import KIND_NAMES, attribute
from modelkit.protos.tensors import decode_text, sparse_tensor, to_array
from modelkit.protos.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Type,
)
from modelkit.protos.versions import NEWEST_OPSETS

# The words that a text attribute may be. Schemas list them only in prose.

_TEXT_KINDS = (AttributeProto.STRING, AttributeProto.STRINGS)


# Exporters write the first for auto_pad, and the second is the default of GRU-1.
_SPELLINGS = {"": "NOTSET", "foward": "forward"}


@cache
def choices(operator: Operator, name: str) -> tuple[str, ...]:
    """The words that an attribute may be at this version. There are none if it is free text."""
    spec = operator.attributes.get(name)
    is_text = spec and spec.kind in _TEXT_KINDS
    if not is_text or operator.domain not in NEWEST_OPSETS or operator.since > REVIEWED_OPSET:
        return ()
    history = CHOICES.get(f"{operator.name}.{name}") or CHOICES.get(name) or {1: ""}
    return tuple(history[max(since for since in history if since <= operator.since)].split())


def check_choice(operator: Operator, attribute: AttributeProto, *, exact: bool = True) -> None:
    """Refuse text that is not one of the choices at this version or, unless `exact`, at any."""
    if fault := choice_fault(operator, attribute, exact=exact):
        raise BuildValueError(f"{operator.name}: {fault}")


def choice_fault(operator: Operator, attribute: AttributeProto, *, exact: bool = True) -> str:
    name = attribute.name
    if attribute.ref_attr_name or attribute.type not in _TEXT_KINDS:
        return ""
    versions = versions_of(operator.domain, operator.name)
    lists = [choices(other, name) for other in ([operator] if exact else versions)]
    words = list(dict.fromkeys(word for words in lists for word in words))
    given = attribute.strings if attribute.type == AttributeProto.STRINGS else [attribute.s]
    for word in map(decode_text, dict.fromkeys(given)) if words else ():
        if _SPELLINGS.get(word, word) in words:
            continue
        having = [other.since for other in versions if word in choices(other, name)]
        later = [since for since in having if since > operator.since]
        when = ""
        if having:
            when = f" before opset {later[0]}" if later else " at this opset"
        hint = did_you_mean(word, words) or f"; it may be {', '.join(words[:-1])} or {words[-1]}"
        return f"{name} cannot be '{printable(word)}'{when}{hint}"
    return ""


ANY_TENSOR = TensorType(0, None)

_TENSORS = {f"tensor({name})": TensorType(code, None) for code, name in ELEMENT_NAMES.items()}
_ASTYPE = "astype (a Cast)"
_NOUNS: dict[type, str] = {
    TensorType: "a tensor",
    SparseType: "a sparse tensor",
    SequenceType: "a sequence",
    OptionalType: "an optional",
    MapType: "a map",
}

_Kind = int | Type | None
"""All that a schema cares about: a tensor's element type, another type, or an omitted input."""


class _Misfit(Exception):
    """The input at a position is not allowed, or disagrees with the one at an earlier position."""


def check_inputs(operator: Operator, given: Sequence[object]) -> None:
    """Refuse too many inputs, or too few. An item of `given` is false for an omitted input."""
    name, formal, count = operator.name, operator.inputs, len(given)
    if count > len(formal) and not (formal and formal[-1].variadic):
        most = _amount("at most", len(formal), "input", operator.min_inputs == len(formal))
        listed = f" ({_names(formal)})" if formal else ""
        later = _later_opset(operator, lambda other: len(other.inputs) >= count)
        hint = f"; it takes more from opset {later}" if later else ""
        raise BuildTypeError(f"{name} takes {most}{listed}, not {count}{hint}")
    for position in range(max(count, operator.min_inputs)):
        parameter = operator.input_at(position)
        if parameter.optional or (
            position < count and (given[position] or not parameter.homogeneous)
        ):
            continue
        if parameter.variadic:
            raise BuildTypeError(
                f"{name} is missing an operand: its input '{parameter.name}' "
                "takes one or more, and none may be omitted"
            )
        raise BuildTypeError(
            f"{name} is missing the required input {parameter.name}; "
            f"its inputs are {_names(formal)}"
        )


def check_outputs(operator: Operator, count: int) -> None:
    """Refuse a number of outputs that the operator cannot have."""
    least, most = operator.min_outputs, operator.max_outputs
    if not least <= count <= most:
        bound = ("at least", least) if count < least else ("at most", most)
        has = _amount(*bound, "output", least == most)
        raise BuildValueError(f"{operator.name} has {has}, not {count}")


def check_attribute(operator: Operator, name: str, kind: int) -> None:
    """Refuse an attribute that the operator does not have, or has with another kind."""
    spec = operator.attributes.get(name)
    if spec is None:
        raise BuildTypeError(explain_unknown(operator, name))
    if kind != spec.kind:
        kinds = f"{KIND_NAMES[spec.kind]}, not {KIND_NAMES.get(kind, 'UNDEFINED')}"
        raise BuildTypeError(f"{operator.name}: attribute {name} must be {kinds}")


def check_required(operator: Operator, names: Collection[str]) -> None:
    """Refuse a call whose attributes, `names`, lack one that the schema requires."""
    for name, spec in operator.attributes.items():
        if spec.required and name not in names:
            raise BuildTypeError(
                f"{operator.name} is missing the required attribute {name} "
                f"({KIND_NAMES[spec.kind]})"
            )


def attribute_faults(
    operator: Operator, attributes: Sequence[AttributeProto]
) -> Iterator[tuple[int | None, str]]:
    """All that is wrong with a node's attributes, each with its position if it has one."""
    seen: set[str] = set()
    for position, proto in enumerate(attributes):
        name = proto.name
        try:
            if name in seen:
                raise BuildTypeError(f"{operator.name} has the attribute {printable(name)} twice")
            if not name.startswith("__"):  # onnx leaves those to runtimes.
                check_attribute(operator, name, proto.type)
                check_choice(operator, proto)
        except BuildError as error:
            yield position, str(error)
        seen.add(name)
    unknown = seen - operator.attributes.keys()
    misspelt = {name for name in operator.attributes if unknown and did_you_mean(name, unknown)}
    try:
        check_required(operator, seen | misspelt)
    except BuildError as error:
        yield None, str(error)


def explain_unknown(operator: Operator, name: str) -> str:
    """Why a name is not one of an operator's attributes, and what to do about it."""
    start = f"{operator.name} has no attribute {printable(name)}"
    if any(parameter.name == name for parameter in operator.inputs):
        return f"{start}: it is an input at this opset"
    if later := _later_opset(operator, lambda other: name in _keywords(other)):
        return f"{operator.name} has no {name} before opset {later}"
    if any(name in _keywords(other) for other in versions_of(operator.domain, operator.name)):
        return f"{operator.name} no longer has {name} at opset {operator.since} and above"
    listed = f"; it has {', '.join(sorted(operator.attributes)) or 'none'}"
    return start + (did_you_mean(name, _keywords(operator)) or listed)


def bind_types(
    operator: Operator, inputs: Sequence[Type | None], outputs: int = 0
) -> tuple[tuple[Type, ...], tuple[Type, ...]]:
    """Check the types of a call whose counts are right. None is an omitted input.

    Returns the types of the inputs and of the outputs, without shapes, as far as the schema
    tells them.
    """
    kinds = tuple([type.element if isinstance(type, TensorType) else type for type in inputs])
    try:
        return _bind(operator, kinds, outputs)
    except _Misfit as misfit:
        types = [type or UNKNOWN for type in inputs]
        summary, hint = _explain_misfit(operator, types, *misfit.args)
        is_tensor = isinstance(types[misfit.args[0]], TensorType)
        raise BuildTypeError(summary, hint=hint, code=MIXED_TYPES if is_tensor else "") from None


@cache
def allowed_types(parameter: Parameter) -> tuple[Type, ...]:
    """The types, without shapes, that a formal input or output may have."""
    return tuple(sorted(map(_parse, parameter.allowed), key=_listing_order))


def accepts(parameter: Parameter, type: Type) -> bool:
    """Whether a formal input or output may have a type, as far as that type is known."""
    return any(_fits(type, allowed) for allowed in allowed_types(parameter))


@lru_cache(maxsize=4096)
def _bind(
    operator: Operator, kinds: tuple[_Kind, ...], outputs: int
) -> tuple[tuple[Type, ...], tuple[Type, ...]]:
    left: dict[str, list[Type]] = {}  # What each type variable may still be.
    narrowed_by: dict[str, int] = {}
    for position, kind in enumerate(kinds):
        if kind is None:
            continue
        type = TensorType(kind, None) if isinstance(kind, int) else kind
        parameter = operator.input_at(position)
        if not accepts(parameter, type):
            raise _Misfit(position)
        if parameter.homogeneous:
            before = left.get(parameter.variable, allowed_types(parameter))
            after = left[parameter.variable] = [other for other in before if _fits(type, other)]
            if not after:
                raise _Misfit(position, narrowed_by[parameter.variable])
            if len(after) < len(before):
                narrowed_by[parameter.variable] = position

    def implied(parameter: Parameter) -> Type:
        bound = left.get(parameter.variable) if parameter.homogeneous else None
        allowed = bound or allowed_types(parameter)
        if len(allowed) == 1:
            return allowed[0]
        return ANY_TENSOR if all(isinstance(type, TensorType) for type in allowed) else UNKNOWN

    return (
        tuple([implied(operator.input_at(position)) for position in range(len(kinds))]),
        tuple([implied(operator.output_at(position)) for position in range(outputs)]),
    )


def _fits(type: Type, allowed: Type) -> bool:
    if isinstance(type, TensorType):
        return isinstance(allowed, TensorType) and type.element in (0, allowed.element)
    if isinstance(type, SequenceType | OptionalType):
        return isinstance(allowed, type.__class__) and _fits(type.item, allowed.item)
    if isinstance(type, MapType) and isinstance(allowed, MapType):
        return type.key == allowed.key and _fits(type.item, allowed.item)
    if isinstance(type, SparseType) and isinstance(allowed, SparseType):
        return _fits(type.dense, allowed.dense)
    return type is UNKNOWN


def _parse(text: str) -> Type:
    """A type as schemas spell it: `seq(tensor(float))`, `map(int64,float)`."""
    kind, _, inner = text.strip().removesuffix(")").partition("(")
    if kind in ("seq", "optional"):
        return (SequenceType if kind == "seq" else OptionalType)(_parse(inner))
    if kind == "map":
        key, _, item = inner.partition(",")
        return MapType(_TENSORS[f"tensor({key})"].element, _parse(item))
    tensor = _TENSORS.get(f"tensor({inner or kind})", ANY_TENSOR)
    return SparseType(tensor) if kind == "sparse_tensor" else tensor


def _explain_misfit(
    operator: Operator, types: list[Type], position: int, first: int | None = None
) -> tuple[str, str]:
    """What is wrong, and what to do about it."""
    name, type, parameter = operator.name, types[position], operator.input_at(position)
    is_tensor = isinstance(type, TensorType)
    if first is None and is_tensor and parameter.homogeneous:
        # When the other operands have a type that serves, the fix is to match them.
        peers = (
            i
            for i, other in enumerate(types)
            if operator.input_at(i).variable == parameter.variable
            and isinstance(other, TensorType)
            and other.element
            and accepts(parameter, other)
        )
        first = next(peers, None)
    if first is not None:
        a, b = types[min(first, position)], types[max(first, position)]
        fix = f"convert one with {_ASTYPE}" if is_tensor else ""
        return f"{name} cannot combine {a} with {b}: the element types differ", fix
    role = f" as {parameter.name}" if len({p.variable for p in operator.inputs}) > 1 else ""
    if later := _later_opset(operator, lambda other: accepts(other.input_at(position), type)):
        fix = f", or convert {type} with {_ASTYPE}" if is_tensor else ""
        refusal = f"{name} does not take {_brief(type)}{role} before opset {later}"
        return refusal, f"raise the opset{fix}"
    alike = [other for other in allowed_types(parameter) if other.__class__ is type.__class__]
    if not alike:
        nouns = {_NOUNS[other.__class__]: None for other in allowed_types(parameter)}
        fix = "read it with OptionalGetElement" if isinstance(type, OptionalType) else ""
        return f"{name} does not take {type}{role}: it takes {' or '.join(nouns)}", fix
    *most, last = map(_brief, alike)
    listed = f"{', '.join(most)} or {last}" if most else last
    fix = f"convert it with {_ASTYPE}" if is_tensor else ""
    return f"{name} does not take {type}{role}: it takes {listed}", fix


def _later_opset(operator: Operator, serves: Callable[[Operator], bool]) -> int | None:
    versions = versions_of(operator.domain, operator.name)
    return next((v.since for v in versions if v.since > operator.since and serves(v)), None)


def _amount(bound: str, count: int, noun: str, is_exact: bool) -> str:
    return plural(count, noun) if is_exact else f"{bound} {plural(count, noun)}"


def _names(parameters: Sequence[Parameter]) -> str:
    return ", ".join(parameter.name for parameter in parameters)


def _keywords(operator: Operator) -> list[str]:
    return [*operator.attributes, *(parameter.name for parameter in operator.inputs)]


def _listing_order(type: Type) -> tuple[int, str]:
    return (type.element, "") if isinstance(type, TensorType) else (1000, str(type))


def _brief(type: Type) -> str:
    return element_name(type.element) if isinstance(type, TensorType) else str(type)


# The attributes of a call to a standard operator, given their kinds by its schema.

_ELEMENT_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision"}
    | {"softmax_precision"}
)


def schema_attribute(operator: Operator, name: str, value: Any) -> AttributeProto:
    """The attribute `name` of a call, with the kind that the schema gives it."""
    spec = operator.attributes.get(name)
    if spec is None:
        raise BuildTypeError(explain_unknown(operator, name))
    if isinstance(value, AttributeProto):
        check_attribute(operator, name, value.type)
        proto = AttributeProto.FromString(value.SerializeToString())
        proto.name = name
    else:
        try:
            proto = attribute(name, _convert(operator, name, value), spec.kind)
        except ModelkitError as error:
            raise type(error)(f"{operator.name}: {error}") from None
    check_choice(operator, proto)
    return proto


def _convert(operator: Operator, name: str, value: Any) -> Any:
    kind = operator.attributes[name].kind
    if isinstance(value, TensorType | np.dtype | type) and kind != AttributeProto.TYPE_PROTO:
        if kind == AttributeProto.INT:
            return element_code(value)
        if name == "to":  # Cast-1 takes the name of the type.
            return TensorProto.DataType.Name(element_code(value))
    if kind == AttributeProto.INT and name in _ELEMENT_ATTRIBUTES and isinstance(value, str):
        return element_code(value)
    if kind == AttributeProto.TENSOR and operator.name == "ConstantOfShape":  # It takes a vector.
        is_proto = isinstance(value, TensorProto)
        if is_proto and value.dims == [1]:
            return value
        return (to_array(value) if is_proto else as_array(value)).ravel()
    if kind == AttributeProto.TENSOR and not isinstance(value, TensorProto):
        return as_array(value)
    if kind == AttributeProto.SPARSE_TENSOR and hasattr(value, "shape"):
        return sparse_tensor(value)
    return value
