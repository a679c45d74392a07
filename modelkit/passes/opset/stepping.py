"""Take one node through the versions of its operator, as far as the target opset."""

from __future__ import annotations

from functools import cache

from onnx import TensorProto

from modelkit.graph import edit
from modelkit.graph.nodes import Node
from modelkit.graph.queries import attributes_of
from modelkit.infer.call import bind_facts
from modelkit.infer.facts import Conflict
from modelkit.infer.shapes import is_complete, shapeless
from modelkit.ops.choices import choices
from modelkit.ops.schemas import Operator, explain_missing, find_operator, versions_of
from modelkit.ops.signature import allowed_types
from modelkit.ops.traits import REVIEWED_OPSET
from modelkit.passes.opset import operators  # noqa: F401  # It fills the tables of adapters.
from modelkit.passes.opset.adapter import DOWN, UP, Adapter, Results, Rewrite, Unconvertible
from modelkit.protos.attributes import KIND_NAMES, attribute_value
from modelkit.protos.types import TensorType

OLDEST_TARGET = 7
"""Nothing is taken down past this opset, in which broadcasting took today's form."""

# Attributes that can go in any direction without changing a result, given that the types fit.
_IDLE = {"consumed_inputs", "output_sequence", "broadcast", "saturate", "sorted"}


def step_through(node: Node, target: int) -> Results | None:
    """Convert a node in place, or add other nodes and return the values that stand for it."""
    operator = node.operator
    assert operator is not None
    while (opset := _next_opset(operator, target)) is not None:
        for name, proto in attributes_of(node).items():  # Adapters rely on the schema's kinds.
            spec = operator.attributes.get(name)
            if spec and proto.type and proto.type != spec.kind:
                raise Unconvertible(f"{name} must be {KIND_NAMES[spec.kind]}")
        call = Rewrite(node, opset, target)
        if opset < operator.since <= OLDEST_TARGET and operator.domain == "":
            raise Unconvertible(f"it cannot be taken below opset {operator.since}")
        _keep_defaults(call)
        adapter = _adapter(operator, opset)
        if adapter and (results := adapter(call)) is not None:
            return results
        if (new := call.new) is None:
            raise Unconvertible(explain_missing(operator.domain, node.op_type, target))
        _fit_signature(call, new)
        edit.set_operator(node, node.op_type, operator := new)
    if operator.deprecated:
        raise Unconvertible(f"it is deprecated from opset {operator.since}")
    _check_types(node, operator)
    return None


@cache
def has_adapter(operator: Operator, target: int) -> bool:
    """Whether a step on the way depends on more than a node's attributes and element types."""
    if (opset := _next_opset(operator, target)) is None:
        return False
    new = find_operator(operator.domain, operator.name, opset)
    return new is None or _adapter(operator, opset) is not None or has_adapter(new, target)


def _adapter(operator: Operator, opset: int) -> Adapter | None:
    table = UP if opset > operator.since else DOWN
    return None if operator.domain else table.get((operator.name, max(opset, operator.since)))


def _check_types(node: Node, operator: Operator) -> None:
    try:
        bind_facts(
            operator, [slot.fact if slot else None for slot in node.inputs], len(node.outputs)
        )
    except Conflict as conflict:
        raise Unconvertible(conflict.summary) from None  # The hint is for builders.
    for position, slot in enumerate(node.outputs):
        if not slot or not is_complete((fact := slot.fact).type):
            continue
        type = shapeless(fact.type)
        allowed = allowed_types(operator.output_at(position))
        # The first Constant holds only floats. Others become initializers.
        if operator.name == "Constant" and operator.since == 1:
            allowed = tuple(TensorType(code, None) for code in range(1, TensorProto.BFLOAT16))
        if type not in allowed:
            raise Unconvertible(f"{operator} cannot give {fact.type}")


@cache
def _next_opset(operator: Operator, target: int) -> int | None:
    """Where the neighbouring version starts (up) or ends (down), or None if there is no step."""
    if target < operator.since:
        return operator.since - 1
    later = (other.since for other in versions_of(operator.domain, operator.name))
    return next((since for since in later if operator.since < since <= target), None)


def _keep_defaults(call: Rewrite) -> None:
    """Spell out each default that the next version changes."""
    new = call.new
    for name, spec in call.old.attributes.items():
        if not new or name not in new.attributes or spec.default is None:
            continue
        if spec.default != new.attributes[name].default and call.given(name) is None:
            edit.set_attributes(call.node, **{name: spec.default})


def _fit_signature(call: Rewrite, new: Operator) -> None:
    """Drop what the next version lacks and the node does not use. Refuse what it does use."""
    old, node = call.old, call.node
    later = max(old.since, new.since)
    because = f"needs opset {later}" if old.since == later else f"was removed in opset {later}"
    if later > REVIEWED_OPSET and _description(old) != _description(new):
        raise Unconvertible(f"it changed in opset {later}, which is newer than this converter")
    for name in old.attributes:
        lost = set(choices(old, name)) - set(choices(new, name))
        if lost and name in new.attributes and call.given(name) and call.get(name) in lost:
            raise Unconvertible(f"{name}={call.get(name)} {because}")
    for name, kind in [(name, proto.type) for name, proto in call.written().items()]:
        if name not in old.attributes or (
            name in new.attributes and new.attributes[name].kind == kind
        ):
            continue
        if not _is_idle(call, name):
            value = call.get(name)
            raise Unconvertible(
                f"{name}{f'={value}' if isinstance(value, str | int) else ''} {because}"
            )
        call.drop(name)
    for name, spec in new.attributes.items():
        if spec.required and name not in call.written():
            raise Unconvertible(f"{new} needs the attribute {name}")
    for role, slots, formal, own, change in (
        ("input", node.inputs, new.inputs, old.inputs, edit.link),
        ("output", node.outputs, new.outputs, old.outputs, edit.set_outputs),
    ):
        if len(slots) > len(formal) and not (formal and formal[-1].variadic):
            for position in reversed(range(len(formal), len(slots))):
                if slots[position] is not None:
                    name = own[min(position, len(own) - 1)].name
                    raise Unconvertible(f"its {role} {name} {because}")
            change(node, slots[: len(formal)])


def _is_idle(call: Rewrite, name: str) -> bool:
    if name in _IDLE or call.given(name) is None:
        return True
    default, value = call.old.attributes[name].default, call.get(name)
    if name == "dilations":
        return set(value) <= {1}
    return default is not None and value == attribute_value(default)


def _description(operator: Operator) -> list[str]:
    schema = operator.schema
    parts = [*schema.inputs, *schema.outputs, *(a for _, a in sorted(schema.attributes.items()))]
    return [schema.doc or "", *(part.description for part in parts)]  # type: ignore[attr-defined]
