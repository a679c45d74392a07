"""Replace the initializers of the main graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import SparseTensorProto, TensorProto

from modelkit.errors import (
    BuildTypeError,
    BuildValueError,
    ModelkitError,
)
from modelkit.graph import edit
from modelkit.graph.nodes import Change
from modelkit.graph.revision import Revision
from modelkit.infer.rules.sources import tensor_fact
from modelkit.model import Model, open_graph
from modelkit.passes.retype import refuse_faults, retyped_model
from modelkit.protos.arrays import as_array
from modelkit.protos.damage import spelt_out
from modelkit.protos.elements import Array
from modelkit.protos.foreign import is_array
from modelkit.protos.metadata import metadata_of, noted
from modelkit.protos.tensors import sparse_tensor, tensor_type, to_array
from modelkit.protos.types import type_of
from modelkit.protos.weights import require_weight, store, weights_of


def with_weights(model: Model, arrays: Mapping[str, Any]) -> Model:
    """A model in which these initializers have other values, of the same types."""
    if not isinstance(arrays, Mapping):
        raise BuildTypeError(f"weights are a dict of arrays by name, not {type(arrays).__name__}")
    draft, tensors = open_graph(model), weights_of(model.bundle.proto.graph)
    revision = Revision(draft)
    for name, value in arrays.items():
        require_weight(name, tensors)
        slot, old = draft.root.loaded[name], tensors[name]
        array, before = _fitted(name, value, old), slot.fact
        if isinstance(old, TensorProto):
            edit.set_tensor(slot, tensor := store(array, "", draft.constants.weights))
            slot.fact = tensor_fact(tensor) if draft.is_constant(slot) else before
        elif slot.node:
            edit.set_attributes(slot.node, sparse_value=_refilled(old, array))
        else:
            edit.set_tensor(slot, _refilled(old, array))
        if slot.fact != before or before.values is None:
            revision.changed(slot, before, Change.DATA)
    revision.run()
    refuse_faults(draft, "the model cannot take these weights")
    return retyped_model(draft, model)


def _fitted(name: str, value: Any, tensor: TensorProto | SparseTensorProto) -> Array:
    """Python's numbers take the tensor's element type. An array must have it already."""
    wanted = tensor_type(tensor)
    try:
        value = to_array(value) if isinstance(value, TensorProto) else value
        array = as_array(value, None if is_array(value) else wanted.dtype)
    except ModelkitError as error:
        raise type(error)(f"weight {name!r}: {error}") from None
    if type_of(array) == wanted:
        return array
    message = f"weight {name!r} is {wanted}, not {type_of(array)}"
    if array.shape == wanted.shape:
        raise BuildTypeError(f"{message}; convert it with astype")
    raise BuildValueError(f"{message}; to change a shape, use Graph.from_model and replace")


def _refilled(old: SparseTensorProto, array: Array) -> SparseTensorProto:
    """A sparse tensor with other values, and with its name and notes."""
    new = sparse_tensor(array)
    for part, earlier in ((new.values, old.values), (new.indices, old.indices)):
        noted(part, spelt_out(earlier.doc_string), metadata_of(earlier) or None)
        if earlier.name:
            part.name = earlier.name
    return new
