"""Rename a model's values as a user asks."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping

from onnx import ModelProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean, require_utf8
from modelkit.protos.names import Scope, rename_scoped
from modelkit.protos.walk import (
    Body,
    bodies,
    copy_of,
    defined_names,
)


def rename(model: ModelProto, mapping: Mapping[str, str]) -> ModelProto:
    """Rename values all at once, so that two names can swap.

    A name means the main graph's value if there is one, and otherwise those of the subgraphs.
    """
    result = copy_of(model)
    _check_mapping(result, mapping)
    graph = result.graph
    main = defined_names(graph)
    old_names = {new: old for old, new in mapping.items() if old != new}

    def choose(body: Body, names: list[str], outer: Scope) -> dict[str, str]:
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

    scope = rename_scoped(graph, choose, ChainMap())
    for info in result.training_info:
        # The algorithm extends the main graph. The initialization stands alone.
        first = rename_scoped(info.initialization, choose, ChainMap())
        step = rename_scoped(info.algorithm, choose, scope)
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
        require_utf8(new)
        if old not in known:
            raise BuildValueError(f"there is no value {old!r} to rename{did_you_mean(old, known)}")
        if not new:
            raise BuildValueError(f"cannot rename {old!r} to an empty name")
        if old_names.setdefault(new, old) != old:
            raise BuildValueError(f"cannot rename both {old_names[new]!r} and {old!r} to {new!r}")
