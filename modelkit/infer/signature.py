"""What a schema alone says about a call: counts, attributes and element types."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache

from onnx import AttributeProto

from modelkit.errors import ModelkitError, did_you_mean, printable
from modelkit.infer.facts import Conflict, Fact
from modelkit.infer.shapes import is_complete, shapeless
from modelkit.protos.attributes import KIND_NAMES
from modelkit.protos.calls import schema_attribute
from modelkit.protos.elements import ELEMENT_NAMES, element_name
from modelkit.protos.schemas import Operator, Parameter, find_operator, operator_history
from modelkit.protos.tensors import decode_text
from modelkit.protos.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Type,
)

ANY_TENSOR = TensorType(0, None)

_TENSORS = {f"tensor({name})": TensorType(code, None) for code, name in ELEMENT_NAMES.items()}
_ASTYPE = "astype (a Cast)"

_Kind = int | Type | None
"""All that a schema cares about: a tensor's element type, another type, or an omitted input."""


class _Misfit(Exception):
    """The input at a position is not allowed, or disagrees with the one at an earlier position."""


def bind_types(
    operator: Operator, inputs: Sequence[Fact | None], outputs: int
) -> tuple[tuple[Fact | None, ...], tuple[Type, ...]]:
    """Check a call's counts and element types.

    Returns the inputs, with unknown types filled in as far as the schema tells, and the output
    types without shapes.
    """
    kinds = tuple([fact and _kind(fact.type) for fact in inputs])
    try:
        filled, results = _bind(operator, kinds, outputs)
    except _Misfit as misfit:
        types = [fact.type if fact else UNKNOWN for fact in inputs]
        raise Conflict(_explain_misfit(operator, types, *misfit.args)) from None
    if not filled:
        return tuple(inputs), results
    facts = list(inputs)
    for position, type in filled:
        known = facts[position]
        if known and isinstance(known.type, TensorType) and isinstance(type, TensorType):
            type = TensorType(type.element, known.type.shape)
        facts[position] = Fact(type)
    return tuple(facts), results


def attribute_faults(
    operator: Operator, attributes: Sequence[AttributeProto]
) -> Iterator[tuple[int | None, str]]:
    """What is wrong with a node's attributes, each with its position if it has one."""
    seen: set[str] = set()
    unknown = []
    for position, attribute in enumerate(attributes):
        name = attribute.name
        spec = operator.attributes.get(name)
        if name in seen:
            yield position, f"{operator.name} has the attribute {printable(name)} twice"
        elif spec is None and not name.startswith("__"):  # onnx leaves those to runtimes.
            unknown.append(name)
            yield position, _explain_attribute(operator, name)
        elif spec is not None and attribute.type != spec.kind:
            kinds = f"{KIND_NAMES[spec.kind]}, not {KIND_NAMES.get(attribute.type, 'UNDEFINED')}"
            yield position, f"{operator.name} needs the attribute {name} to be {kinds}"
        elif spec is not None and spec.kind == AttributeProto.STRING and attribute.s:
            try:
                schema_attribute(operator, name, decode_text(attribute.s))
            except ModelkitError as error:  # It is not one of the attribute's choices.
                yield position, str(error)
        seen.add(name)
    for name, spec in operator.attributes.items():
        if spec.required and name not in seen and not did_you_mean(name, unknown):
            yield None, f"{operator.name} needs the attribute {name}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@cache
def allowed_types(parameter: Parameter) -> tuple[Type, ...]:
    """The types, without shapes, that a formal input or output may have."""
    return tuple(sorted(map(_parse, parameter.allowed), key=_listing_order))


def _kind(type: Type) -> _Kind:
    return type.element if isinstance(type, TensorType) else shapeless(type)


@lru_cache(maxsize=4096)
def _bind(
    operator: Operator, kinds: tuple[_Kind, ...], outputs: int
) -> tuple[tuple[tuple[int, Type], ...], tuple[Type, ...]]:
    _check_counts(operator, kinds, outputs)
    bound: dict[str, tuple[int, Type]] = {}
    vague = []
    for position, kind in enumerate(kinds):
        if kind is None:
            continue
        type = TensorType(kind, None) if isinstance(kind, int) else kind
        parameter = operator.input_at(position)
        if not _accepts(parameter, type):
            raise _Misfit(position)
        if not is_complete(type):
            vague.append((position, type))
        elif parameter.homogeneous:
            first, expected = bound.setdefault(parameter.variable, (position, type))
            if type != expected:
                raise _Misfit(position, first)

    def implied(parameter: Parameter) -> Type:
        if parameter.homogeneous and parameter.variable in bound:
            return bound[parameter.variable][1]
        allowed = allowed_types(parameter)
        if len(allowed) == 1:
            return allowed[0]
        return ANY_TENSOR if all(isinstance(type, TensorType) for type in allowed) else UNKNOWN

    filled = [(position, implied(operator.input_at(position))) for position, _ in vague]
    results = [implied(operator.outputs[min(i, len(operator.outputs) - 1)]) for i in range(outputs)]
    return tuple(item for item in filled if item[1] is not UNKNOWN), tuple(results)


def _check_counts(operator: Operator, kinds: tuple[_Kind, ...], outputs: int) -> None:
    name, formal = operator.name, operator.inputs
    if len(kinds) > len(formal) and not (formal and formal[-1].variadic):
        most = "at most " * (operator.min_inputs < len(formal)) + plural(len(formal), "input")
        later = _later_opset(operator, lambda other: len(other.inputs) >= len(kinds))
        hint = f"; it takes more from opset {later}" if later else ""
        raise Conflict(f"{name} takes {most}, not {len(kinds)}{hint}")
    for position in range(max(len(kinds), operator.min_inputs)):
        parameter = operator.input_at(position)
        is_absent = position >= len(kinds) or kinds[position] is None
        may_be_absent = parameter.optional or (position < len(kinds) and not parameter.homogeneous)
        if is_absent and not may_be_absent:
            raise Conflict(f"{name} needs the input {parameter.name}")
    if outputs < operator.min_outputs:
        least = "at least " * (operator.min_outputs < operator.max_outputs)
        raise Conflict(f"{name} has {least}{plural(operator.min_outputs, 'output')}, not {outputs}")
    if outputs > operator.max_outputs:
        most = "at most " * (operator.min_outputs < operator.max_outputs)
        raise Conflict(f"{name} has {most}{plural(operator.max_outputs, 'output')}, not {outputs}")


def _accepts(parameter: Parameter, type: Type) -> bool:
    return any(_fits(type, allowed) for allowed in allowed_types(parameter))


def _fits(type: Type, allowed: Type) -> bool:
    if isinstance(type, TensorType):
        return isinstance(allowed, TensorType) and type.element in (0, allowed.element)
    if isinstance(type, SequenceType | OptionalType):
        return isinstance(allowed, type.__class__) and _fits(type.item, allowed.item)
    if isinstance(type, MapType) and isinstance(allowed, MapType):
        return type.key == allowed.key and _fits(type.item, allowed.item)
    return type is UNKNOWN or shapeless(type) == allowed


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


def _listing_order(type: Type) -> tuple[int, str]:
    return (type.element, "") if isinstance(type, TensorType) else (1000, str(type))


def _brief(type: Type) -> str:
    return element_name(type.element) if isinstance(type, TensorType) else str(type)


def _later_opset(operator: Operator, serves: Callable[[Operator], bool]) -> int | None:
    for since in operator_history().get((operator.domain, operator.name), ()):
        other = find_operator(operator.domain, operator.name, since)
        if since > operator.since and other and serves(other):
            return since
    return None


def _explain_misfit(
    operator: Operator, types: list[Type], position: int, first: int | None = None
) -> str:
    name, type, parameter = operator.name, types[position], operator.input_at(position)
    if first is None and isinstance(type, TensorType) and parameter.homogeneous:
        # When the other operands have a type that serves, the fix is to match them.
        peers = (
            i
            for i, other in enumerate(types)
            if operator.input_at(i).variable == parameter.variable
            and isinstance(other, TensorType)
            and other.element
            and _accepts(parameter, other)
        )
        first = next(peers, None)
    if first is not None:
        a, b = types[min(first, position)], types[max(first, position)]
        fix = f"; convert one with {_ASTYPE}" * isinstance(type, TensorType)
        return f"{name} cannot combine {a} with {b}: the element types differ{fix}"
    role = f" as {parameter.name}" if len({p.variable for p in operator.inputs}) > 1 else ""
    later = _later_opset(operator, lambda other: _accepts(other.input_at(position), type))
    if later:
        return f"{name} does not take {_brief(type)}{role} before opset {later}; " + (
            f"raise the opset, or convert {type} with {_ASTYPE}"
            if isinstance(type, TensorType)
            else "raise the opset"
        )
    alike = [other for other in allowed_types(parameter) if other.__class__ is type.__class__]
    if not alike:
        nouns = {_NOUNS[other.__class__]: None for other in allowed_types(parameter)}
        return f"{name} does not take {type}{role}: it takes {' or '.join(nouns)}"
    *most, last = map(_brief, alike)
    listed = f"{', '.join(most)} or {last}" if most else last
    fix = f"; convert it with {_ASTYPE}" * isinstance(type, TensorType)
    return f"{name} does not take {type}{role}: it takes {listed}{fix}"


_NOUNS: dict[type, str] = {
    TensorType: "a tensor",
    SparseType: "a sparse tensor",
    SequenceType: "a sequence",
    OptionalType: "an optional",
    MapType: "a map",
}


def _explain_attribute(operator: Operator, name: str) -> str:
    start = f"{operator.name} has no attribute {printable(name)}"
    if any(parameter.name == name for parameter in operator.inputs):
        return f"{start}: it is an input at this opset"
    if later := _later_opset(operator, lambda other: name in other.attributes):
        return f"{start} before opset {later}"
    return start + did_you_mean(name, operator.attributes)
