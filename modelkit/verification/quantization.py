"""What quantized values stand for, and the differences that are peculiar to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto

from modelkit.model import Model
from modelkit.ops.traits import traits_of
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.weights import read

ONE_STEP = "that is one quantization step, as at a rounding boundary"

_MOST_AT_BOUNDARIES = 1 / 4  # An average of four integers is a tie that often.


class Grid(NamedTuple):
    """The real numbers that the levels of a quantized value stand for."""

    scale: float
    zero_point: float

    def reals(self, levels: Array) -> Array:
        return np.asarray((levels.astype(np.float32) - self.zero_point) * self.scale)

    def levels(self, reals: Array, dtype: np.dtype[Any]) -> Array:
        exact = reals.astype(np.float32) / self.scale + self.zero_point
        if kind_of(dtype) == "f":
            return np.asarray(exact, dtype)
        limits = ml_dtypes.iinfo(dtype)
        return np.asarray(np.clip(np.rint(exact), limits.min, limits.max), dtype)


def quantizes(node: NodeProto) -> bool:
    """Whether a node rounds what it computes to a few levels, if only on the inside."""
    if node.op_type == "MatMulNBits":
        return any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute)
    return traits_of(node.domain, node.op_type).quantizes


def dequantizes(node: NodeProto) -> bool:
    return traits_of(node.domain, node.op_type).dequantizes


def grids_of(model: Model) -> dict[str, Grid]:
    """The grid of each quantized value in the main graph that has a single, constant one."""
    graph, weights = model.bundle.proto.graph, model.bundle.weights
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
    grids: dict[str, Grid] = {}
    for node in graph.node:
        if not node.op_type.startswith(("Q", "DequantizeLinear")):
            continue
        # These operators all take a value, then its scale, then its zero point.
        names = [*node.input, ""]
        if node.op_type == "QuantizeLinear":
            names[0] = node.output[0]
        for name, *pair in zip(names, names[1:], names[2:], strict=False):
            tensors = [stored.get(part) for part in pair if part]
            if name in stored or not pair[0] or not all(t and set(t.dims) <= {1} for t in tensors):
                continue
            scale, *zero = (read(tensor, weights) for tensor in tensors if tensor)
            if kind_of(scale.dtype) == "f" and scale.item():
                grids.setdefault(name, Grid(scale.item(), float(zero[0].item()) if zero else 0))
    for node in reversed(graph.node):  # A MaxPool or a Reshape takes levels, and keeps their grid.
        keeps = node.op_type == "MaxPool" or traits_of(node.domain, node.op_type).rearranges
        if keeps and node.output[0] in grids and node.input[0] not in stored:
            grids.setdefault(node.input[0], grids[node.output[0]])
    return grids


def step_of(node: NodeProto, value: Any, grids: dict[str, Grid]) -> float | None:
    """The distance between two levels of a node's output, if it is quantized."""
    if node.op_type == "DequantizeLinear" and node.input[0] in grids:
        return abs(grids[node.input[0]].scale)
    is_integer = isinstance(value, np.ndarray) and kind_of(value.dtype) in "iu"
    return 1 if is_integer and quantizes(node) else None


def is_one_step_off(ours: Any, theirs: Any, step: float | None) -> bool:
    """Whether a few elements are one level apart, and the rest equal."""
    if not (step and isinstance(theirs, np.ndarray) and ours.shape == theirs.shape):
        return False
    steps = np.abs(ours.astype(np.float64) - theirs.astype(np.float64)) / step
    off = steps[~(steps < 0.1)]
    is_few = 0 < off.size <= max(3, steps.size * _MOST_AT_BOUNDARIES)
    return is_few and bool((np.abs(off - 1) < 0.1).all())
