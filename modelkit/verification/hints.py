"""What the uses of an input say about the values that suit it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import NodeProto

from modelkit.infer.facts import Fact
from modelkit.infer.graph import infer_facts
from modelkit.model import Model
from modelkit.ops.traits import traits_of
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.types import Size, TensorType, Type, has_kind
from modelkit.protos.walk import all_nodes

_MASK_INPUTS = {"Attention": 3, "EmbedLayerNormalization": 7, "MultiHeadAttention": 4}


@dataclass
class Hints:
    indexed: list[Size] = field(default_factory=list)
    """The lengths of the axes that the input is an index into."""
    counted: list[Size] = field(default_factory=list)
    """The lengths of the axes of which it says how much is in use."""
    is_divisor: bool = False
    is_mask: bool = False


def find_hints(model: Model, types: Mapping[str, Type]) -> dict[str, Hints]:
    proto = model.bundle.proto
    hints = {name: Hints() for name in types}
    integers = {name: hints[name] for name, type in types.items() if has_kind(type, "iu")}
    if not integers:
        return hints
    origins, facts = dict(integers), infer_facts(proto)
    dividing = {function_key(f) for f in proto.functions if any(map(_divides, all_nodes(f)))}
    for node in all_nodes(proto.graph):
        traits = traits_of(node.domain, node.op_type)
        for position, name in enumerate(node.input):
            if (found := origins.get(name)) is None:
                continue
            if callee_key(node) in dividing or (position == 1 and _divides(node)):
                found.is_divisor = True
            elif position == traits.indices:
                found.indexed += _axis_length(node, "axis", facts)
            elif position == 4 and traits_of(node.domain, node.op_type).recurrent:
                found.counted += _axis_length(node, "layout", facts)
            elif _reads_as_mask(node, position, facts):
                found.is_mask = True
            if position == 0 and (traits.rearranges or node.op_type == "Cast"):
                origins.update(dict.fromkeys(node.output, found))
    for name, found in integers.items():
        # Uses come first. A name still tells of one that they hide, as inside a function.
        is_number = found.indexed or found.counted or found.is_divisor
        found.is_mask = not is_number and (found.is_mask or "mask" in name.lower())
    return hints


def _divides(node: NodeProto) -> bool:
    return node.op_type in ("Div", "Mod")


def _reads_as_mask(node: NodeProto, position: int, facts: Mapping[str, Fact]) -> bool:
    """As attention does, also where it is written out as `1.0 - mask`."""
    if node.op_type == "Sub" and position == 1 and (one := facts.get(node.input[0])):
        return one.values == (1,) and has_kind(one.type, "f")
    return _MASK_INPUTS.get(node.op_type) == position


def _axis_length(node: NodeProto, attribute: str, facts: Mapping[str, Fact]) -> list[Size]:
    data = facts.get(node.input[0])
    shape = data.type.shape or () if data and isinstance(data.type, TensorType) else ()
    axis = next((given.i for given in node.attribute if given.name == attribute), 0)
    return [shape[axis]] if -len(shape) <= axis < len(shape) else []
