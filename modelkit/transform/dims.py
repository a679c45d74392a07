"""Fix or rename symbolic dimensions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from onnx import GraphProto, ModelProto, TypeProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean
from modelkit.infer import dims
from modelkit.infer.graph import infer_types, model_flow
from modelkit.protos.types import Size, as_size
from modelkit.protos.walk import Body, bodies, copy_of


def with_dims(model: ModelProto, sizes: Mapping[str, int | str]) -> ModelProto:
    """Give named dimensions a size or another name, in every type that mentions them.

    A compound name such as `past + S` is worked out, or else inferred again.
    """
    result = copy_of(model)
    named = [dim for body in bodies(result) for dim in _dims_of(body) if dim.dim_param]
    wanted = _checked(sizes, {dim.dim_param for dim in named})

    @cache
    def new_size(name: str) -> Size:
        if name in wanted or wanted.keys().isdisjoint(_parts(name)):
            return wanted.get(name, name)
        size = _evaluate(name, wanted)
        if isinstance(size, int) and size < 0:
            raise BuildValueError(f"the dimension {name!r} would be {size}")
        return size

    cleared = []
    for dim in named:
        size = new_size(dim.dim_param)
        dim.ClearField("dim_param")
        if size is None:
            cleared.append(dim)
        else:
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    _refuse_new_conflicts(model, result)
    if cleared:
        _infer_again(result, cleared)
    return result


def _checked(sizes: Mapping[str, int | str], names: set[str]) -> dict[str, Size]:
    known = names.union(*map(_parts, names))
    for name, size in sizes.items():
        if not isinstance(name, str) or size is None:
            raise BuildTypeError(
                f"a dimension's name maps to an int or a name, not {name!r} to {size!r}"
            )
        if name not in known:
            listed = ", ".join(map(repr, sorted(names, key=str)[:10])) or "no named dimensions"
            hint = did_you_mean(name, map(str, known)) or f"; the model has {listed}"
            raise BuildValueError(f"there is no dimension {name!r}{hint}")
    return {name: as_size(size) for name, size in sizes.items()}


def _parts(name: str) -> set[str]:
    """The names in a size, with those in a formula that we cannot read, like `floor(S/2)`."""
    names = dims.names_in(name)
    unread = " ".join(part for part in names if re.search(r"[+*/%(]| - ", part))
    return names.union(re.findall(r"\b[^\W\d]\w*\b(?!\()", unread))


def _evaluate(name: str, sizes: Mapping[str, Size]) -> Size:
    unread = [part for part in dims.names_in(name) if not sizes.keys().isdisjoint(_parts(part))]
    size = dims.substitute(name, {**dict.fromkeys(unread), **sizes})
    return None if isinstance(size, int) and size >= 2**63 else size


def _refuse_new_conflicts(old: ModelProto, new: ModelProto) -> None:
    if faults := model_flow(new).graph(new.graph, {}).faults:
        known = {fault.path for fault in model_flow(old).graph(old.graph, {}).faults}
        for fault in faults:
            if fault.path not in known:
                raise BuildValueError(f"the model cannot have these dimensions: {fault}")


def _infer_again(model: ModelProto, cleared: list[Any]) -> None:
    wanted = set(map(id, cleared))
    for body, typed in zip(bodies(model), bodies(infer_types(model, False)), strict=True):
        # Inference only adds declarations at the end, so the two lists keep in step.
        for type, inferred in zip(_declared_types(body), _declared_types(typed), strict=False):
            for dim, better in zip(_dims_in(type), _dims_in(inferred), strict=False):
                if id(dim) in wanted:
                    dim.MergeFrom(better)


def _declared_types(body: Body) -> list[TypeProto]:
    signature = [*body.input, *body.output] if isinstance(body, GraphProto) else []
    return [value.type for value in (*signature, *body.value_info)]


def _dims_of(body: Body) -> Iterator[Any]:
    types = _declared_types(body)
    for node in body.node:
        for attribute in node.attribute:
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
