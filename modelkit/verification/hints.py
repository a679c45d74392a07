"""What the uses of an input say about the values that suit it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnx import NodeProto

from modelkit.infer.facts import Fact
from modelkit.infer.graph import infer_facts
from modelkit.model import Model
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.traits import traits_of
from modelkit.protos.types import Size, TensorType, Type, has_kind
from modelkit.protos.walk import all_nodes


class Hints(NamedTuple):
    indexed: list[Size]
    """The lengths of the axes that the input is an index into."""
    is_divisor: bool
    is_mask: bool


def find_hints(model: Model, types: Mapping[str, Type]) -> dict[str, Hints]:
    proto = model.bundle.proto
    origins = {name: name for name, type in types.items() if has_kind(type, "iu")}
    indexed: dict[str, list[Size]] = {name: [] for name in types}
    divisors = set()
    if origins:
        facts = infer_facts(proto)
        dividing = {function_key(f) for f in proto.functions if any(map(_divides, all_nodes(f)))}
        for node in all_nodes(proto.graph):
            sources = [origins.get(name, "") for name in node.input]
            traits = traits_of(node.domain, node.op_type)
            if callee_key(node) in dividing:
                divisors.update(sources)
            elif len(sources) > 1 and sources[1] and _divides(node):
                divisors.add(sources[1])
            elif len(sources) > 1 and sources[1] and traits.indices == 1:
                indexed[sources[1]] += _axis_length(node, facts)
            if (traits.rearranges or node.op_type == "Cast") and any(sources[:1]):
                origins.update(dict.fromkeys(node.output, sources[0]))
    return {
        name: Hints(
            indexed[name], name in divisors, "mask" in name.lower() and has_kind(type, "iu")
        )
        for name, type in types.items()
    }


def _divides(node: NodeProto) -> bool:
    return node.op_type in ("Div", "Mod")


def _axis_length(node: NodeProto, facts: Mapping[str, Fact]) -> list[Size]:
    data = facts.get(node.input[0])
    shape = data.type.shape or () if data and isinstance(data.type, TensorType) else ()
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
    return [shape[axis]] if -len(shape) <= axis < len(shape) else []
