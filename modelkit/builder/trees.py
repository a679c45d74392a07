"""Arguments, state and results: a value, or tuples, lists, dicts and dataclasses of values."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from modelkit.builder.handles import Handle, has_slot
from modelkit.protos.types import Type

_TENSORS = (Handle, np.ndarray, np.generic, Type)


def leaves(tree: Any) -> list[Any]:
    parts = _groups_parts(tree)
    if parts is None:
        return [] if tree is None else [tree]
    return [leaf for part in parts.values() for leaf in leaves(part)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    parts = _groups_parts(tree)
    if parts is None:
        return None if tree is None else change(tree)
    return with_parts(tree, {key: map_leaves(change, part) for key, part in parts.items()})


def refill(tree: Any, items: Iterable[Any]) -> Any:
    """The structure of `tree` with other leaves."""
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), tree)


def in_order_of(model: Any, tree: Any) -> Any:
    """`tree` with the keys of its dicts in the order that they have in `model`."""
    wanted, parts = _groups_parts(model), _groups_parts(tree)
    if wanted is None or parts is None or wanted.keys() != parts.keys():
        return tree
    return with_parts(tree, {key: in_order_of(part, parts[key]) for key, part in wanted.items()})


def outline(tree: Any) -> str:
    """The structure as messages show it, such as `(value, value)`. Lists count as tuples."""
    parts = _groups_parts(tree)
    if parts is None:
        return "None" if tree is None else "value"
    if isinstance(tree, list | tuple):
        return f"({', '.join(map(outline, tree))}{',' if len(tree) == 1 else ''})"
    return "{" + ", ".join(f"{key!r}: {outline(part)}" for key, part in parts.items()) + "}"


def has_keys(tree: Any) -> bool:
    is_positional = isinstance(tree, list | tuple) and not hasattr(tree, "_fields")
    return not is_positional and _groups_parts(tree) is not None


def leaf_names(stem: str, tree: Any, *, always_prefixed: bool = False) -> list[str]:
    """A name for each leaf, from the keys and fields on the way to it, or else `stem_n`."""
    paths = list(_paths(tree))
    if not any(isinstance(step, str) for path in paths for step in path):
        is_single = len(paths) == 1 and not isinstance(tree, tuple)
        return [stem] if is_single else [f"{stem}_{i}" for i in range(len(paths))]
    has_one_each = len({path[0] for path in paths}) == len(paths) == len(parts_of(tree) or ())
    if has_one_each and has_keys(tree) and isinstance(tree, dict | tuple):
        paths = [path[:1] for path in paths]
    start = [] if has_keys(tree) and not always_prefixed else [stem]
    names = ["_".join(map(str, (*start, *path))) for path in paths]
    return names if len(set(names)) == len(names) else [f"{n}_{i}" for i, n in enumerate(names)]


def parts_of(item: Any) -> dict[Any, Any] | None:
    """What a tuple, list, dict or dataclass holds, by position, key or field."""
    if isinstance(item, dict):
        return item
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type | Type):
        fields = (field.name for field in dataclasses.fields(item))
        return {name: getattr(item, name) for name in fields if hasattr(item, name)}
    return None


def rebuilt(item: Any, parts: list[Any]) -> Any:
    """A container like `item`, with these in place of its `parts_of`."""
    return with_parts(item, dict(zip(parts_of(item) or (), parts, strict=True)))


def with_parts(tree: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(tree, dict):
        return parts
    if isinstance(tree, list | tuple):
        items = list(parts.values())
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    new = copy.copy(tree)  # Its `__init__` may convert or check what it is given.
    for name, part in parts.items():
        object.__setattr__(new, name, part)
    return new


def _groups_parts(tree: Any) -> dict[Any, Any] | None:
    """A list of numbers spells a tensor, and a dataclass's strings and objects are settings."""
    if has_slot(tree) or isinstance(tree, np.ndarray):
        return None
    parts = parts_of(tree)
    if parts is None or isinstance(tree, dict | tuple):
        return parts
    if isinstance(tree, list):
        is_group = not tree or any(
            _holds_tensors(x) and not isinstance(x, np.generic) for x in tree
        )
        return parts if is_group else None
    data = {k: x for k, x in parts.items() if _holds_tensors(x) or isinstance(x, int | float)}
    return data or None


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, _TENSORS) or _groups_parts(item) is not None


def _paths(tree: Any) -> Iterator[tuple[Any, ...]]:
    parts = _groups_parts(tree)
    if parts is None:
        yield from () if tree is None else [()]
        return
    keys = getattr(tree, "_fields", None) or (map(str, parts) if has_keys(tree) else parts)
    for key, part in zip(keys, parts.values(), strict=True):
        yield from ((key, *path) for path in _paths(part))
