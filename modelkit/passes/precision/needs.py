"""What stays wide because of its meaning, whatever a run would show."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.graph.evaluate import is_constant
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.graph.queries import (
    attributes_of,
    element_of,
    operand,
    passed_in,
    producer,
    result,
    shape_of,
    upstream,
)
from modelkit.infer.call import all_numbers
from modelkit.ops.traits import Family
from modelkit.protos.elements import DTYPES, Array, bit_width, kind_of
from modelkit.protos.nodes import attribute_value
from modelkit.protos.types import has_kind
from modelkit.protos.weights import MAX_INLINE_BYTES, read

_COUNTS = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)


class Needs:
    def __init__(self, root: Block, element: int) -> None:
        nodes = [node for node in root.all_nodes() if any(node.outputs)]
        ports = [(node, i, slot) for node in nodes for i, slot in enumerate(node.inputs) if slot]
        exact = [(node, i, slot) for node, i, slot in ports if _must_be_exact(node, i, slot)]
        self.nodes = {
            node for node, i, _ in exact if not is_apart(node, i) and node.op_type != "Cast"
        }
        self.nodes.update(filter(_is_always_wide, nodes), _upcast_regions(nodes))
        counts = _counts(nodes)
        terms = (slot for node, _, slot in ports if result(node) in counts and _is_float(slot))
        self.made = upstream([*(slot for *_, slot in exact), *terms], _arithmetic_operands)
        """The values that are made wide for the sake of one reader. Others may round them."""
        constants = {slot for *_, slot in ports} | {output.slot for output in root.outputs}
        self.values = counts | {slot for slot in constants if _is_unfit(slot, element)}
        """Those that are read wide too."""


def literal(slot: Slot) -> Array | None:
    """The numbers that are written for an initializer, a Constant or a ConstantOfShape."""
    weights = slot.block.draft.constants.weights
    if slot.tensor is not None:
        tensor = slot.tensor
        data = read(tensor if isinstance(tensor, TensorProto) else tensor.values, weights)
    elif node := producer(slot, "Constant", "ConstantOfShape"):
        proto = next(iter(attributes_of(node).values()), None)
        if proto is None:
            data = np.zeros(1, np.float32)
        elif proto.HasField("t") or proto.HasField("sparse_tensor"):
            data = read(proto.t if proto.HasField("t") else proto.sparse_tensor.values, weights)
        else:
            data = np.array(attribute_value(proto), np.float32 if "float" in proto.name else None)
    else:
        return None
    return data if kind_of(data.dtype) in "fiu" else None


def peak_of(data: Array) -> float:
    """The largest magnitude that is finite."""
    peak = max(float(data.max(initial=0)), -float(data.min(initial=0)))
    return peak if math.isfinite(peak) else peak_of(data[np.isfinite(data)])


def is_weight(slot: Slot) -> bool:
    """Whether a value is a stored table, and no constant of a formula."""
    data = literal(slot)
    return data is not None and data.nbytes > MAX_INLINE_BYTES


def is_apart(node: Node, position: int) -> bool:
    """Whether an input has a type of its own, whatever the node computes in."""
    if position in node.traits.exact and (operator := node.operator):
        return operator.input_at(position).variable != operator.outputs[0].variable
    return (node.op_type, position) == ("Dropout", 1)


def _is_float(slot: Slot) -> bool:
    return has_kind(slot.fact.type, "f")


def _is_unfit(slot: Slot, element: int) -> bool:
    """Whether a constant would overflow the type, or lose all its digits."""
    data = literal(slot) if _is_float(slot) and element_of(slot) != element else None
    peak, limits = 0.0 if data is None else peak_of(data), ml_dtypes.finfo(DTYPES[element])
    return bool(peak) and not float(limits.smallest_normal) <= peak <= float(limits.max)


def _must_be_exact(node: Node, position: int, slot: Slot) -> bool:
    """Whether an input is a position or a scale, or decides something. Few runs show that."""
    if not _is_float(slot):
        return False
    if node.op_type == "Cast":
        return has_kind(result(node).fact.type, "biu")
    if _is_quantization(node) and not node.traits.jumps and (operator := node.operator):
        return "scale" in operator.input_at(position).name.lower()
    return position in node.traits.exact or node.traits.jumps


def _is_arithmetic(node: Node) -> bool:
    traits = node.traits
    is_sum = traits.family is Family.REDUCTION or node.op_type.startswith("Cum")
    return traits.elementwise or traits.rearranges or is_sum or node.op_type == "Concat"


def _arithmetic_operands(node: Node) -> Sequence[Slot]:
    return [slot for slot in node.inputs if slot and _is_float(slot) and _is_arithmetic(node)]


def _counts(nodes: list[Node]) -> set[Slot]:
    """The floats that follow from integers and small constants alone, as sizes and positions do.

    Generated inputs are too short to show that float16 has no odd number above 2,048.
    """
    counts: set[Slot] = set()
    for node in nodes:
        floats = [slot for slot in node.inputs if slot and _is_float(slot)]
        if node.op_type == "Cast" and not floats:
            is_count = element_of(operand(node)) in _COUNTS and literal(operand(node)) is None
        else:
            is_count = node.op_type == "Range" or (
                (_is_arithmetic(node) or node.traits.contracts)
                and not node.traits.bounded
                and not counts.isdisjoint(floats)
                and all(slot in counts or _is_term(slot) for slot in floats)
            )
        if is_count:
            counts.update(filter(_is_float, filter(None, node.outputs)))
        for body in node.bodies:
            counts.update(inner for outer, inner in passed_in(node, body) if outer in counts)
    return counts


def _is_term(slot: Slot) -> bool:
    """Whether a value is a small constant, perhaps computed or rearranged."""
    while (node := slot.node) and (node.op_type == "Cast" or node.traits.rearranges):
        slot = operand(node)
    shape = shape_of(slot)
    return all_numbers(shape) and 4 * math.prod(shape) <= MAX_INLINE_BYTES and is_constant(slot)


def _upcast_regions(nodes: list[Node]) -> Iterator[Node]:
    """The nodes between a deliberate Cast to a wider float and a Cast back."""
    downcasts = (operand(node) for node in nodes if _widening(node) < 0)
    before = upstream(downcasts, lambda node: () if _widening(node) else node.inputs)
    inside: set[Slot | None] = set()
    for node in nodes:
        starts = _widening(node) > 0 and not is_constant(operand(node)) and not _is_promotion(node)
        if result(node) in before and (starts or not inside.isdisjoint(node.reads())):
            inside.update(node.outputs)
            yield node


def _widening(node: Node) -> int:
    """How many bits a Cast between floats adds."""
    if node.op_type != "Cast" or not (_is_float(operand(node)) and _is_float(result(node))):
        return 0
    return bit_width(element_of(result(node))) - bit_width(element_of(operand(node)))


def _is_promotion(cast: Node) -> bool:
    """Whether NumPy made a value float64 only to meet another that was so already."""

    def meets_double(use: object) -> bool:
        others = filter(None, use.inputs) if isinstance(use, Node) else ()
        doubles = (slot for slot in others if element_of(slot) == TensorProto.DOUBLE)
        return any(slot.node is None or _widening(slot.node) <= 0 for slot in doubles)

    return all(map(meets_double, result(cast).uses))


def _is_always_wide(node: Node) -> bool:
    """A narrow uniform draw can round up to its bound, and a narrow scale moves every level."""
    if node.op_type.startswith("Scatter") and "reduction" in attributes_of(node):
        return attributes_of(node)["reduction"].s != b"none"  # onnxruntime has no narrow kernel.
    traits = node.traits
    return traits.random or traits.stays_wide or _is_quantization(node) or _is_quantized(node)


def _is_quantization(node: Node) -> bool:
    return node.traits.quantizes or node.traits.dequantizes


def _is_quantized(node: Node) -> bool:
    """Runtimes compute in integers what lies between DequantizeLinear and QuantizeLinear."""
    uses = [use for slot in node.outputs if slot for use in slot.uses]
    is_read = all(isinstance(use, Node) and use.op_type == "QuantizeLinear" for use in uses)
    return is_read and any(slot and producer(slot, "DequantizeLinear") for slot in node.inputs)
