"""Fold into a Conv or a Gemm what it can do itself: scale, shift, transpose and pad."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from modelkit.graph.edit import copy_node, set_attributes
from modelkit.graph.evaluate import stored_data
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import call_of, element_of, operand, producer, result, shape_of
from modelkit.infer.call import all_numbers
from modelkit.passes.simplify.no_ops import has_shape_of
from modelkit.passes.simplify.steps import add, step
from modelkit.protos.elements import DTYPES, Array
from modelkit.protos.types import has_kind

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


@step("fuse_scales", "BatchNormalization")
def normalization(node: Node) -> Slot | None:
    call, layer = call_of(node), _layer(operand(node), node)
    is_training = call.attribute("training_mode") or not call.attribute("is_test", 1)
    if layer is None or is_training or any(node.outputs[1:]) or not call.attribute("spatial", 1):
        return None
    arrays = [data.astype(float) for data in map(stored_data, node.inputs[1:]) if data is not None]
    if len(arrays) != 4:
        return None
    scale, bias, mean, variance = arrays
    with np.errstate(all="ignore"):
        scale = scale / np.sqrt(variance + call.attribute("epsilon"))
        return _folded(layer, scale, bias - mean * scale)


@step("fuse_scales", "Add Mul")
def by_channel(node: Node) -> Slot | None:
    for position in (0, 1):
        slot = operand(node, position)
        layer, shape = _layer(slot, node), shape_of(slot)
        data = stored_data(node.inputs[1 - position]) if layer else None
        if not layer or not shape or data is None or not has_shape_of(slot, result(node)):
            continue
        sizes = (1,) * (len(shape) - data.ndim) + data.shape
        if sizes[1] == data.size and isinstance(shape[1], int):
            values = np.broadcast_to(data.astype(float).ravel(), shape[1])
            if node.op_type == "Mul":
                return _folded(layer, values, np.zeros_like(values))
            return _folded(layer, None, values)
    return None


@step("fuse_gemm", "Add")
def product_and_bias(node: Node) -> Slot | None:
    for position in (0, 1):
        slot, bias = operand(node, position), operand(node, 1 - position)
        product = producer(slot, "MatMul")
        if not product or not _is_foldable(product, node):
            continue
        a, b = operand(product), operand(product, 1)
        are_matrices = len(shape_of(a) or ()) == len(shape_of(b) or ()) == 2
        if are_matrices and has_shape_of(slot, result(node)) and stored_data(bias) is not None:
            return add("Gemm", a, b, bias)
    return None


@step("fuse_gemm", "Gemm")
def transposed_operand(node: Node) -> Slot | None:
    call, inputs = call_of(node), list(node.inputs)
    settings = {name: call.attribute(name) for name in call.attributes}
    for position, name in enumerate(("transA", "transB")):
        inner = producer(operand(node, position), "Transpose")
        if inner and call_of(inner).attribute("perm", [1, 0]) == [1, 0]:
            inputs[position], settings[name] = operand(inner), 0 if call.attribute(name) else 1
    return add("Gemm", *filter(None, inputs), **settings) if inputs != node.inputs else None


@step("fuse_pads", "Conv")
def padded_input(node: Node) -> Slot | None:
    pad, conv = producer(operand(node), "Pad"), call_of(node)
    if pad is None or conv.attribute("auto_pad").startswith("SAME"):
        return None
    call, rank = call_of(pad), len(conv.shape(0) or conv.shape(1) or ())
    pads, axes = call.argument("pads"), call.argument("axes", range(rank))
    filler = call.argument("constant_value", call.argument("value", (0,)))
    if call.attribute("mode") != "constant" or filler != (0,):
        return None
    if not rank or not all_numbers(pads) or not all_numbers(axes):
        return None
    widths = np.zeros((2, rank), np.int64)
    widths[:, [*axes]] = np.reshape(pads, (2, -1))
    if widths[:, :2].any() or widths.min() < 0:
        return None
    fused = copy_node(node, [operand(pad), *node.inputs[1:]])
    total = widths[:, 2:].ravel() + conv.attribute("pads", 0)
    set_attributes(fused, pads=total.tolist(), auto_pad=None)
    return result(fused)


def _layer(slot: Slot, reader: Node) -> Node | None:
    layer = producer(slot, *_LAYERS)
    return layer if layer and _is_foldable(layer, reader) else None


def _is_foldable(layer: Node, reader: Node) -> bool:
    """A layer on quantized values stays in the form that runtimes look for."""
    slot = result(layer)
    is_own = len(slot.uses) == 1 and layer.block is reader.block and not layer.references
    is_quantized = any(producer(given, "DequantizeLinear") for given in layer.reads())
    is_recent = layer.block.draft.opset >= 7  # Broadcasting had other rules before.
    return is_own and is_recent and has_kind(slot.fact.type, "f") and not is_quantized


def _folded(layer: Node, scale: Array | None, shift: Array) -> Slot | None:
    """The layer that gives `scale * result + shift`, if its weights can hold that."""
    draft, call = layer.block.draft, call_of(layer)
    dtype, inputs = DTYPES[element_of(result(layer))], [*layer.inputs, None][:3]
    bias = stored_data(inputs[2]) if inputs[2] else np.zeros(())
    if bias is None or (bias.ndim == 2 and bias.shape[0] != 1):
        return None
    with np.errstate(all="ignore"):
        bias = bias.astype(float) * call.attribute("beta", 1)
        if scale is not None:
            weights = stored_data(inputs[1])
            # Scaling weights that another node reads would store them twice.
            if weights is None or len(operand(layer, 1).uses) > 1:
                return None
            factors = _spread(layer, scale, weights.shape)
            scaled = _narrowed(weights * factors, dtype)
            if scaled is None or np.any((scaled == 0) & (weights != 0) & (factors != 0)):
                return None
            inputs[1] = draft.constant(scaled, operand(layer, 1).name)
            bias = bias * scale
        shifted = _narrowed(np.asarray(bias + shift).ravel(), dtype)
    if shifted is None:
        return None
    if inputs[2] or shifted.any():
        inputs[2] = draft.constant(shifted, inputs[2].name if inputs[2] else "bias")
    given = list(filter(None, inputs))
    if layer.op_type != "Gemm":
        return result(copy_node(layer, given))
    settings = {name: call.attribute(name) for name in call.attributes if name != "beta"}
    return add("Gemm", *given, **settings)


def _spread(layer: Node, scale: Array, shape: tuple[int, ...]) -> Array:
    """The factor of each output channel, laid out to broadcast against the weights."""
    call, ones = call_of(layer), (1,) * (len(shape) - 2)
    if layer.op_type == "ConvTranspose":  # Its weights are [inputs, outputs of one group, ...].
        groups = scale.reshape(call.attribute("group"), -1)
        return np.repeat(groups, shape[0] // len(groups), 0).reshape(*shape[:2], *ones)
    return (
        scale
        if layer.op_type == "Gemm" and not call.attribute("transB")
        else scale.reshape(-1, 1, *ones)
    )


def _narrowed(exact: Array, dtype: np.dtype[np.generic]) -> Array | None:
    """Numbers in a layer's type, unless they overflow it or are too small to keep their digits."""
    limits = ml_dtypes.finfo(dtype)
    peak = np.abs(exact).max(initial=0)
    fits = peak == 0 or float(limits.smallest_normal) <= peak <= float(limits.max)
    return exact.astype(dtype) if fits else None
