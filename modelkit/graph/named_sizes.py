"""The named sizes in a model's types, and replacing them wherever they stand."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from onnx import GraphProto, ModelProto, TypeProto

from modelkit.errors import BuildValueError
from modelkit.infer.graph import write_type
from modelkit.infer.shapes import without_names
from modelkit.ops import dims
from modelkit.protos.types import Size, from_proto
from modelkit.protos.walk import Body, bodies, copy_of, inner_declarations


def with_sizes(model: ModelProto, sizes: Mapping[str, Size]) -> ModelProto:
    """A copy with names replaced. A formula is worked out or, if it cannot be, left unnamed."""

    @cache
    def new_size(name: str) -> Size:
        if name in sizes or sizes.keys().isdisjoint(names_within(name)):
            return sizes.get(name, name)
        size = _evaluate(name, sizes)
        if isinstance(size, int) and size < 0:
            raise BuildValueError(f"the dimension {name!r} would be {size}")
        return size

    result = copy_of(model)
    # In a function or in the items of a sequence, a name may stand for other sizes as well.
    unsure = [value for function in result.functions for value in inner_declarations(function)]
    unsure += (v for v in inner_declarations(result.graph) if not v.type.HasField("tensor_type"))
    fixed = {name for name, size in sizes.items() if not isinstance(size, str)}
    for value in unsure:
        write_type(value.type, without_names(from_proto(value.type), fixed))
    for dim in named_dims(result):
        size = new_size(dim.dim_param)
        dim.ClearField("dim_param")
        if size is not None:
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    return result


def names_within(name: str) -> set[str]:
    """The names in a size, with those in a formula that we cannot read, like `floor(S/2)`."""
    names = dims.names_in(name)
    unread = " ".join(part for part in names if re.search(r"[+*/%(]| - ", part))
    return names.union(re.findall(r"\b[^\W\d]\w*\b(?!\()", unread))


def _evaluate(name: str, sizes: Mapping[str, Size]) -> Size:
    unread = [
        part for part in dims.names_in(name) if not sizes.keys().isdisjoint(names_within(part))
    ]
    size = dims.substitute(name, {**dict.fromkeys(unread), **sizes})
    return None if isinstance(size, int) and size >= 2**63 else size


def named_dims(model: ModelProto) -> list[Any]:
    return [dim for body in bodies(model) for dim in _dims_of(body) if dim.dim_param]


def _dims_of(body: Body) -> Iterator[Any]:
    signature = [*body.input, *body.output] if isinstance(body, GraphProto) else []
    types = [value.type for value in (*signature, *body.value_info)]
    for node in body.node:
        for attribute in node.attribute[:]:
            if attribute.type in (attribute.TYPE_PROTO, attribute.TYPE_PROTOS):
                types += [attribute.tp] if attribute.HasField("tp") else attribute.type_protos
        for configuration in node.device_configurations:
            for spec in configuration.sharding_spec:
                yield from (dim for axis in spec.sharded_dim for dim in axis.simple_sharding)
    for type in types:
        yield from _dims_in(type)


def _dims_in(type: TypeProto) -> list[Any]:
    match kind := type.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            return list(getattr(type, kind).shape.dim)
        case "sequence_type" | "optional_type":
            return _dims_in(getattr(type, kind).elem_type)
        case "map_type":
            return _dims_in(type.map_type.value_type)
    return []
