"""Take one node through the versions of its operator, as far as the target opset."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from onnx import NodeProto, TensorProto

from modelkit.infer.call import bind_facts
from modelkit.infer.facts import Conflict
from modelkit.infer.shapes import is_complete, shapeless
from modelkit.ops.choices import choices
from modelkit.ops.schemas import Operator, explain_missing, versions_of
from modelkit.ops.signature import allowed_types
from modelkit.ops.traits import REVIEWED_OPSET
from modelkit.protos.attributes import KIND_NAMES, attribute_value
from modelkit.protos.types import TensorType
from modelkit.transform.opset.adapter import DOWN, UP, Rewrite, Site, Unconvertible

OLDEST_TARGET = 7
"""Nothing is taken down past this opset, in which broadcasting took today's form."""

# Attributes that can go in any direction without changing a result, given that the types fit.
_IDLE = {"consumed_inputs", "output_sequence", "broadcast", "saturate", "sorted"}


def step_through(node: NodeProto, operator: Operator, site: Site) -> tuple[Sequence[str], bool]:
    """Convert a node in place, or write other nodes and return the values that stand for it.

    The flag says whether the node itself is among those written.
    """
    while (opset := _next_opset(operator, site.target)) is not None:
        for attribute in node.attribute:  # Adapters rely on the kinds that the schema gives.
            spec = operator.attributes.get(attribute.name)
            if spec and attribute.type and attribute.type != spec.kind:
                raise Unconvertible(f"{attribute.name} must be {KIND_NAMES[spec.kind]}")
        call = Rewrite(node, operator, opset, site)
        is_up = opset > operator.since
        if not is_up and operator.since <= OLDEST_TARGET and operator.domain == "":
            raise Unconvertible(f"it cannot be taken below opset {operator.since}")
        _keep_defaults(call)
        adapter = (UP if is_up else DOWN).get((operator.name, max(opset, operator.since)))
        results = adapter(call) if adapter and operator.domain == "" else None
        if results is not None:
            return [results] if isinstance(results, str) else results, call.is_rewritten
        new = call.new
        if new is None:
            raise Unconvertible(explain_missing(operator.domain, node.op_type, site.target))
        _fit_signature(call, new)
        operator = new
    if operator.deprecated:
        raise Unconvertible(f"it is deprecated from opset {operator.since}")
    _check_types(node, operator, site)
    return (), False


def _check_types(node: NodeProto, operator: Operator, site: Site) -> None:
    try:
        bind_facts(operator, [site.fact(name) for name in node.input], len(node.output))
    except Conflict as conflict:
        raise Unconvertible(
            str(conflict).partition("; ")[0]
        ) from None  # The advice is for builders.
    for position, name in enumerate(node.output):
        fact = site.fact(name)
        if not fact or not is_complete(fact.type):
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
            call.drop(name)
            call.node.attribute.append(spec.default)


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
    for name, kind in [(attribute.name, attribute.type) for attribute in node.attribute]:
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
        if spec.required and all(attribute.name != name for attribute in node.attribute):
            raise Unconvertible(f"{new} needs the attribute {name}")
    for role, names, formal, own in (
        ("input", node.input, new.inputs, old.inputs),
        ("output", node.output, new.outputs, old.outputs),
    ):
        while len(names) > len(formal) and not (formal and formal[-1].variadic):
            if call.site.fact(names[-1]) is not None:
                raise Unconvertible(
                    f"its {role} {own[min(len(names), len(own)) - 1].name} {because}"
                )
            del names[-1]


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
