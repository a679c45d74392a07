"""When the constants and attributes of a model mean the same as those of a pattern."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from modelkit.graph.evaluate import constant_data, is_constant
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, known_values, result, shape_of
from modelkit.protos.attributes import attribute_value
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.types import Shape

_NEUTRAL = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}


def settings_of(node: Node) -> dict[str, Any]:
    """A node's attributes, with the defaults of its schema."""
    operator = node.operator
    specs = operator.attributes.items() if operator else ()
    protos = {name: spec.default for name, spec in specs if spec.default} | attributes_of(node)
    return {name: attribute_value(proto) for name, proto in protos.items()}


def canonical(own: Node, name: str, value: Any) -> Any:
    """One spelling for what means the same, given the types in the pattern."""
    shape = shape_of(own.inputs[0]) if own.inputs and own.inputs[0] else None
    if own.op_type == "Unsqueeze":
        shape = shape_of(result(own))
    if name in _NEUTRAL and isinstance(value, list) and set(value) <= {_NEUTRAL[name]}:
        return None
    if name == "kernel_shape" and own.op_type in ("Conv", "ConvTranspose"):
        return None  # It is that of the weights.
    if shape and name == "perm" and value is None:
        return list(range(len(shape)))[::-1]
    if shape and name == "axis" and isinstance(value, int) and value < 0:
        return value + len(shape)
    if shape and name == "axes" and isinstance(value, list):
        axes = [axis + len(shape) * (axis < 0) for axis in value]
        return sorted(axes) if own.op_type.startswith(("Reduce", "Squeeze", "Unsqueeze")) else axes
    return value


def are_alike(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return is_close(np.array(a, np.float32), np.array(b, np.float32))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.shape(a) == np.shape(b) and is_close(np.asarray(a), np.asarray(b))
    return bool(a == b)


def numbers_of(slot: Slot) -> Array | None:
    """The data of a constant, or of sizes that are all fixed."""
    values, shape = known_values(slot), shape_of(slot)
    if is_constant(slot) or values is None or any(isinstance(value, str) for value in values):
        return constant_data(slot)
    return np.array(values, slot.fact.type.dtype).reshape(shape)  # type: ignore[attr-defined,arg-type]


def are_equal_constants(a: Slot, b: Slot) -> bool:
    if (
        a.fact != b.fact
        or (first := constant_data(a)) is None
        or (second := constant_data(b)) is None
    ):
        return False
    return bool(np.array_equal(first, second))


def broadcasts_alike(given: Array, wanted: Array, shape: Shape | None) -> bool:
    """Whether two constants broadcast alike in a call that, with the wanted one, has this shape."""
    if given.shape == wanted.shape:
        return True
    if shape is None or wanted.size != 1 or wanted.ndim > given.ndim or given.ndim > len(shape):
        return False
    return all(own in (1, size) for own, size in zip(given.shape[::-1], shape[::-1], strict=False))


def is_close(given: Array, wanted: Array) -> bool:
    """Equal or, where the wanted number is no whole one, its neighbour in the given type."""
    if kind_of(given.dtype) != "f" or kind_of(wanted.dtype) not in "fiu":
        return bool(np.all(given == wanted))
    a, b = given.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(all="ignore"):
        step = np.ldexp(float(ml_dtypes.finfo(given.dtype).eps), np.frexp(b)[1] - 1)
        is_near = (np.abs(a - b) <= step) & (b != np.round(b))
    return bool(np.all((a == b) | is_near | (np.isnan(a) & np.isnan(b))))
