"""Comparing inferred types with real values."""

import numpy as np
from onnx import TensorProto, numpy_helper

import modelkit as mk
from modelkit.ops import dims
from modelkit.protos.elements import element_code
from modelkit.protos.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    from_proto,
    type_of,
)


def as_value(value):
    """Node cases store some tensors as protos."""
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def describes(type, value, sizes=None):
    """Whether a value has a type, when the type's names have these sizes."""
    value = as_value(value)
    if type is UNKNOWN:
        return True
    if isinstance(type, OptionalType):
        return value is None or describes(type.item, value, sizes)
    if isinstance(type, SequenceType):
        return isinstance(value, list) and all(describes(type.item, v) for v in value)
    if isinstance(type, MapType):
        return isinstance(value, dict)
    value = np.asarray(value)
    if not isinstance(type, TensorType) or type.element not in (0, element_code(value.dtype)):
        return False
    if type.shape is None:
        return True
    expected = [dims.substitute(size, sizes or {}) for size in type.shape]
    return len(expected) == value.ndim and all(
        size == real or not isinstance(size, int)
        for size, real in zip(expected, value.shape, strict=True)
    )


def holds(fact, value, sizes=None):
    """Whether a value has a fact's type and, where those are known, its elements."""
    if not describes(fact.type, value, sizes):
        return False
    if isinstance(fact.type, SequenceType) and fact.values is not None:
        is_counted = fact.values != () or not value
        return is_counted and all(describes(fact.type.item, item, sizes) for item in value)
    if fact.values is None or not isinstance(fact.type, TensorType):
        return True
    real = np.asarray(as_value(value)).ravel().tolist()
    expected = [dims.substitute(item, sizes or {}) for item in fact.values]
    return all(
        item is None
        or isinstance(item, str)
        or item == actual
        or (item != item and actual != actual)
        for item, actual in zip(expected, real, strict=True)
    )


def sizes_given(model, feeds):
    """The sizes that feeds give to the names of the tensors that a model takes."""
    return {
        size: real
        for name, type in model.inputs.items()
        if name in feeds and isinstance(type, TensorType) and type.shape
        for size, real in zip(type.shape, feeds[name].shape, strict=True)
        if isinstance(size, str)
    }


def assert_declarations_hold(model, feeds, max_trips=None):
    """Run a model, and hold each value to what its graph declares. Returns the results."""
    sizes, main = sizes_given(model, feeds), model.proto.graph

    def watch(event):
        if not all(frame.attribute for frame in event.path):
            return
        graph = main
        for frame in event.path:
            [graph] = [item.g for item in frame.node.attribute if item.name == frame.attribute]
        names = [*event.node.input, *event.node.output]
        values = dict(zip(names, [*event.inputs, *event.outputs], strict=True))
        for declared in (*graph.input, *graph.output, *graph.value_info):
            if declared.name in values:
                type, value = from_proto(declared.type), values[declared.name]
                assert describes(type, value, sizes), (declared.name, type, type_of(value), sizes)

    return mk.Session(model, max_trips=max_trips).run(None, feeds, watch=watch)
