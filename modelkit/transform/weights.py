"""The main graph's initializers as arrays: reading them, and replacing them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto

from modelkit.errors import (
    BuildKeyError,
    BuildTypeError,
    BuildValueError,
    ModelkitError,
    did_you_mean,
)
from modelkit.ops.traits import traits_of
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import Array
from modelkit.protos.foreign import is_array
from modelkit.protos.memory import detached
from modelkit.protos.tensors import sparse_tensor, tensor_type, to_array, to_dense
from modelkit.protos.types import type_of
from modelkit.protos.walk import all_nodes, copy_of, initializers
from modelkit.protos.weights import Bundle, read, store, to_bundle
from modelkit.transform.declarations import redeclare
from modelkit.transform.retype import refuse_new_faults

_Stored = TensorProto | SparseTensorProto
_COUNTING = (TensorProto.INT64, TensorProto.BOOL)


class Initializers(Mapping[str, Array]):
    """Read-only arrays by name, each read when it is asked for. A sparse one comes as dense."""

    def __init__(self, bundle: Bundle) -> None:
        self._tensors, self._weights = _stored(bundle.proto.graph), bundle.weights

    def __getitem__(self, name: str) -> Array:
        _refuse_unknown(name, self._tensors)
        tensor = self._tensors[name]
        if isinstance(tensor, TensorProto):
            return detached(read(tensor, self._weights))
        return detached(to_dense(tensor))

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        entries = (f"{name!r}: {tensor_type(tensor)}" for name, tensor in self._tensors.items())
        return f"{{{', '.join(entries)}}}"


def with_weights(bundle: Bundle, arrays: Mapping[str, Any]) -> Bundle:
    """A bundle in which these initializers have other values, of the same types."""
    if not isinstance(arrays, Mapping):
        raise BuildTypeError(f"weights are a dict of arrays by name, not {type(arrays).__name__}")
    model, weights = copy_of(bundle.proto), dict(bundle.weights)
    old, tensors = _stored(bundle.proto.graph), _stored(model.graph)
    for name, value in arrays.items():
        _refuse_unknown(name, tensors)
        tensor = tensors[name]
        array = _fitted(name, value, tensor)
        if isinstance(tensor, SparseTensorProto):
            sparse = sparse_tensor(array)
            _refill(tensor.values, sparse.values)
            _refill(tensor.indices, sparse.indices)
        else:
            _refill(tensor, store(array, "", weights))
    # Runtimes fold a declared shape into the model, so a false one would give wrong numbers.
    changed = {
        name: (tensor_type(old[name]), tensor_type(old[name]))
        for name in _deciding_shapes(model, {name: tensors[name] for name in arrays})
        if tensors[name] != old[name]
    }
    if changed:
        result = redeclare(model, changed)
        refuse_new_faults(bundle.proto, result.faults, "the model cannot take these weights")
        model = result.model
    return to_bundle(model, weights)


def _stored(graph: GraphProto) -> dict[str, _Stored]:
    """The initializers, and the sparse Constants that the builder writes for sparse ones."""
    constants = (node for node in graph.node if node.op_type == "Constant" and node.output)
    return initializers(graph) | {
        node.output[0]: attribute.sparse_tensor
        for node in constants
        for attribute in node.attribute
        if attribute.HasField("sparse_tensor")
    }


def _deciding_shapes(model: ModelProto, tensors: Mapping[str, _Stored]) -> set[str]:
    """Those that a node takes sizes from, and those of the kind that sizes are computed from."""
    sizing = {
        name
        for node in all_nodes(model.graph)
        for position, name in enumerate(node.input)
        if position in traits_of(node.domain, node.op_type).sized_by
    }
    return {
        name
        for name, tensor in tensors.items()
        if name in sizing or (len(tensor.dims) <= 1 and tensor_type(tensor).element in _COUNTING)
    }


def _refuse_unknown(name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = did_you_mean(str(name), map(str, known))
        raise BuildKeyError(f"the main graph has no initializer {name!r}{hint}")


def _fitted(name: str, value: Any, tensor: _Stored) -> Array:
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


def _refill(tensor: TensorProto, source: TensorProto) -> None:
    """Give a tensor another's values, and leave it its name and notes."""
    for field, _ in tensor.ListFields():
        if field.name not in ("name", "doc_string", "metadata_props"):
            tensor.ClearField(field.name)
    source.ClearField("name")
    tensor.MergeFrom(source)
