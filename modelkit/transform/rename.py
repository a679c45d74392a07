"""Rename values, with ONNX's rules of scope. Every transform renames through this one walker."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping

from onnx import FunctionProto, GraphProto, ModelProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean
from modelkit.protos.walk import (
    Body,
    bodies,
    captured_names,
    copy_of,
    defined_names,
    given_names,
    subgraphs,
)

_Scope = ChainMap[str, str]
"""New names by old ones, innermost graph first."""


class Names:
    """Gives out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def value_names(root: ModelProto | Body) -> set[str]:
    """Every name that is defined, used or described anywhere in `root`."""
    names: set[str] = set()
    for body in bodies(root):
        names.update(given_names(body), (value.name for value in body.value_info))
        for node in body.node:
            names.update(node.input, node.output)
    return names


def rename_all(body: Body, fresh: Callable[[str], str], outer: Mapping[str, str]) -> None:
    """In place: names defined in `body` or below become `fresh(name)`; `outer` maps the rest."""
    _walk(body, lambda _, names, __: {name: fresh(name) for name in names}, _scope(outer))


def rename_captures(graph: GraphProto, mapping: Mapping[str, str]) -> None:
    """In place: rename the uses of outer values. A local that would hide a new name gives way."""
    targets = {mapping[name] for name in captured_names(graph) if name in mapping}
    names = Names(value_names(graph) | targets)
    rename_all(graph, lambda name: names.fresh(name) if name in targets else name, mapping)


def rename(model: ModelProto, mapping: Mapping[str, str]) -> ModelProto:
    """Rename values all at once, so that two names can swap.

    A name means the main graph's value if there is one, and otherwise those of the subgraphs.
    """
    result = copy_of(model)
    _check_mapping(result, mapping)
    graph = result.graph
    main = defined_names(graph)
    old_names = {new: old for old, new in mapping.items() if old != new}

    def choose(body: Body, names: list[str], outer: _Scope) -> dict[str, str]:
        is_main = body is graph
        local = {n: mapping.get(n, n) if is_main or n not in main else n for n in names}
        scope = outer.new_child(local)
        for name in names:  # Each value that takes a name, or already has one that is taken.
            new = local[name]
            other = new if new != name else old_names.get(name, name)
            if other != name and any(level.get(other) == new for level in scope.maps):
                raise BuildValueError(
                    f"cannot rename {old_names[new]!r} to {new!r}: "
                    "another value already has that name"
                )
        return local

    scope = _walk(graph, choose, ChainMap())
    for info in result.training_info:
        # The algorithm extends the main graph. The initialization stands alone.
        first = _walk(info.initialization, choose, ChainMap())
        step = _walk(info.algorithm, choose, scope)
        for bindings, values in ((info.initialization_binding, first), (info.update_binding, step)):
            for binding in bindings:
                binding.key = step.get(binding.key, binding.key)
                binding.value = values.get(binding.value, binding.value)
    return result


def _check_mapping(model: ModelProto, mapping: Mapping[str, str]) -> None:
    if not isinstance(mapping, Mapping):
        raise BuildTypeError(f"rename takes a dict of old names to new ones, not {mapping!r}")
    roots = [model.graph, *(info.algorithm for info in model.training_info)]
    known = {name for root in roots for body in bodies(root) for name in defined_names(body)}
    old_names: dict[str, str] = {}
    for old, new in mapping.items():
        if not isinstance(old, str) or not isinstance(new, str):
            raise BuildTypeError(f"names are strings, so {old!r} cannot be renamed to {new!r}")
        if old not in known:
            raise BuildValueError(f"there is no value {old!r} to rename{did_you_mean(old, known)}")
        if not new:
            raise BuildValueError(f"cannot rename {old!r} to an empty name")
        if old_names.setdefault(new, old) != old:
            raise BuildValueError(f"cannot rename both {old_names[new]!r} and {old!r} to {new!r}")


def _scope(outer: Mapping[str, str]) -> _Scope:
    return ChainMap(outer)  # type: ignore[arg-type]  # Nothing is written to it.


def _walk(
    body: Body, choose: Callable[[Body, list[str], _Scope], dict[str, str]], outer: _Scope
) -> _Scope:
    """Rename a body and those below it. `choose` gives new names for what one body defines."""
    defined = (*given_names(body), *(name for node in body.node for name in node.output))
    local = choose(body, [name for name in dict.fromkeys(defined) if name], outer)
    scope = outer.new_child(local)

    def new(name: str) -> str:
        return local[name] if name in local else outer.get(name, name)

    for node in body.node:
        node.input[:] = map(new, list(node.input))
        node.output[:] = map(new, list(node.output))
        for configuration in node.device_configurations:
            for spec in configuration.sharding_spec:
                spec.tensor_name = new(spec.tensor_name)
        for graph in subgraphs(node):
            _walk(graph, choose, scope)
    for value in body.value_info:
        value.name = new(value.name)
    if isinstance(body, FunctionProto):
        body.input[:] = map(new, list(body.input))
        body.output[:] = map(new, list(body.output))
    else:
        _rename_graph_parts(body, new)
    return scope


def _rename_graph_parts(graph: GraphProto, new: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output):
        value.name = new(value.name)
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        tensor.name = new(tensor.name)
    for annotation in graph.quantization_annotation:
        annotation.tensor_name = new(annotation.tensor_name)
        for entry in annotation.quant_parameter_tensor_names:
            entry.value = new(entry.value)
