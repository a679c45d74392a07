"""Change what a model takes: its named dimensions, or the types of its inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import zip_longest
from typing import Any

from onnx import GraphProto, ModelProto, TypeProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean
from modelkit.infer.flow import Fault, quoted
from modelkit.infer.graph import model_flow, write_type
from modelkit.infer.shapes import is_complete, merge, sizes_in, unsized, without_names
from modelkit.ops import dims
from modelkit.protos.assumptions import KEY, Range, Ranges, read_ranges, write_ranges
from modelkit.protos.types import Size, TensorType, Type, as_size, as_type, from_proto
from modelkit.protos.walk import Body, bodies, copy_of, initializers, inner_declarations
from modelkit.text import parse_type
from modelkit.transform.declarations import Changes, redeclare


def with_dims(model: ModelProto, sizes: Mapping[str, int | str]) -> ModelProto:
    """Give named dimensions a size or another name, and add what follows to the declarations."""
    wanted = _checked(sizes, {dim.dim_param for dim in _named_dims(model)})
    names = read_ranges(model)
    assumed = _carried(names, ((name, dims.substitute(name, wanted)) for name in names))
    result = redeclare(_substituted(model, wanted), {}, exact=True)
    write_ranges(result.model, assumed)
    refuse_new_faults(model, result.faults, "the model cannot have these dimensions")
    for name, (declared, type) in result.false_outputs.items():
        if name not in redeclare(model, {}).false_outputs:
            raise BuildValueError(
                f"with these dimensions the output {quoted(name)} is {type}, but it is declared "
                f"as {declared}; use with_inputs, which declares the outputs anew"
            )
    return result.model


def with_inputs(model: ModelProto, types: Mapping[str, Any]) -> ModelProto:
    """Declare inputs anew, and infer the rest again."""
    # Before IR version 4, every initializer had to be listed as an input.
    weights = initializers(model.graph) if model.ir_version < 4 else {}
    old = {v.name: from_proto(v.type) for v in model.graph.input if v.name not in weights}
    new = old | {name: _input_type(name, type, old) for name, type in types.items()}
    changed = {name: (type, new[name]) for name, type in old.items() if type != new[name]}
    pairs = (p for n in old for p in zip_longest(sizes_in(old[n]), sizes_in(new[n])))
    assumed = _carried(read_ranges(model), pairs)
    # Where the new types are a case of the old ones, even what cannot be inferred stays true.
    sizes = _as_case_of(model, old, new)
    draft = _with_types(model if sizes is None else _substituted(model, sizes), new)
    for value in draft.graph.input:
        if isinstance(given := types.get(value.name), TypeProto):
            value.type.CopyFrom(given)
    result = redeclare(draft, changed if sizes is None else {}, exact=True)
    write_ranges(result.model, assumed)
    faults = result.faults + _pinning_faults(result.model, changed)
    refuse_new_faults(model, faults, "the model cannot take these inputs")
    for value in result.model.graph.output:
        if type := merge(result.inferred[value.name], from_proto(value.type)):
            write_type(value.type, type)
    return result.model


def _carried(assumed: Ranges, changes: Iterable[tuple[Size, Size]]) -> Ranges:
    """The assumed ranges under the sizes' new names. A size that becomes a number is checked."""
    carried: Ranges = {}
    for was, now in changes:
        if not isinstance(was, str) or was not in assumed:
            continue
        bounds = assumed[was]
        if isinstance(now, str) and (both := bounds.overlap(carried.get(now, Range()))):
            carried[now] = both
        elif not isinstance(now, int) or not bounds.holds(now):
            other = f"{now}, which is {carried[now]}" if isinstance(now, str) else now
            raise BuildValueError(
                f"the model assumes that {was} is {bounds}, so it cannot be "
                f"{'left without a name' if now is None else other}; "
                f"the metadata entry {KEY!r} holds the assumption"
            )
    return carried


def _input_type(name: str, given: Any, inputs: Mapping[str, Type]) -> Type:
    if name not in inputs:
        listed = ", ".join(map(repr, list(inputs)[:10])) or "none"
        hint = did_you_mean(str(name), inputs) or f"; the model has {listed}"
        raise BuildValueError(f"there is no input {name!r}{hint}")
    type = as_type(parse_type(given) if isinstance(given, str) else given)
    if not is_complete(type):
        raise BuildValueError(f"the input {name!r} needs an element type, which {type} lacks")
    return type


def _with_types(model: ModelProto, types: Mapping[str, Type]) -> ModelProto:
    result = copy_of(model)
    for value in result.graph.input:
        if value.name in types:
            write_type(value.type, types[value.name])
    return result


def _as_case_of(
    model: ModelProto, old: Mapping[str, Type], new: Mapping[str, Type]
) -> dict[str, Size] | None:
    """The sizes for their names that turn the old types into the new ones, if there are any."""
    pairs: list[tuple[Size, Size]] = []
    for name, type in old.items():
        if isinstance(type, TensorType) and merge(type, new[name]):
            if type.shape is not None and unsized(new[name]) != unsized(type):
                return None
            pairs += zip(sizes_in(type), sizes_in(new[name]), strict=False)
        elif type != new[name]:
            return None
    sizes = {was: now for was, now in pairs if isinstance(was, str) and dims.parse(was) == was}
    if any(was is not None and dims.substitute(was, sizes) != now for was, now in pairs):
        return None
    taken = {part for dim in _named_dims(model) for part in _parts(dim.dim_param)} - sizes.keys()
    if None in sizes.values() or any(taken & dims.names_in(now) for _, now in pairs):
        return None
    return {name: size for name, size in sizes.items() if size != name}


def _pinning_faults(model: ModelProto, changed: Changes) -> list[Fault]:
    """The nodes that hold a freed size to its old value, as a Reshape to a fixed batch does.

    A name conflicts with no number, so these are the nodes that fail for two other numbers.
    """

    def faults(other: Callable[[int], int]) -> list[Fault]:
        numbers: dict[str, Size] = {}
        types = {}
        for name, (old, new) in changed.items():
            if isinstance(new, TensorType) and unsized(old) == unsized(new):
                shape = list(sizes_in(new))
                for axis, (was, now) in enumerate(zip(sizes_in(old), shape, strict=True)):
                    if isinstance(was, int) and now is None:
                        shape[axis] = other(was)
                    elif isinstance(was, int) and dims.names_in(now) == {now}:
                        numbers.setdefault(str(now), other(was))
                types[name] = new if new.shape is None else new[shape]
        if not numbers and all(type == changed[name][1] for name, type in types.items()):
            return []
        probe = _substituted(_with_types(model, types), numbers)
        return [f for f in model_flow(probe).graph(probe.graph, {}).faults if not f.is_declaration]

    larger = faults(lambda size: 2 * size or 1)
    others = {fault.way for fault in larger and faults(lambda size: size // 2 or 3)}
    hint = "; it fits only the old size"
    return [fault._replace(message=fault.message + hint) for fault in larger if fault.way in others]


def refuse_new_faults(old: ModelProto, faults: list[Fault], problem: str) -> None:
    if faults:
        known = {fault.way or fault.path for fault in model_flow(old).graph(old.graph, {}).faults}
        new: dict[object, Fault] = {}
        for fault in faults:
            new.setdefault(fault.way or fault.path, fault)
        if lines := [f"  {fault}" for place, fault in new.items() if place not in known]:
            raise BuildValueError("\n".join([f"{problem}:", *lines]))


def _substituted(model: ModelProto, sizes: Mapping[str, Size]) -> ModelProto:
    """A copy with names replaced. A formula is worked out or, if it cannot be, left unnamed."""

    @cache
    def new_size(name: str) -> Size:
        if name in sizes or sizes.keys().isdisjoint(_parts(name)):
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
    for dim in _named_dims(result):
        size = new_size(dim.dim_param)
        dim.ClearField("dim_param")
        if size is not None:
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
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


def _named_dims(model: ModelProto) -> list[Any]:
    return [dim for body in bodies(model) for dim in _dims_of(body) if dim.dim_param]


def _dims_of(body: Body) -> Iterator[Any]:
    signature = [*body.input, *body.output] if isinstance(body, GraphProto) else []
    types = [value.type for value in (*signature, *body.value_info)]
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
