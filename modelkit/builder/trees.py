"""State and results: a value, or tuples, lists and dicts of values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from modelkit.builder.handles import Handle
from modelkit.protos.types import Type


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def refill(tree: Any, items: Iterable[Any]) -> Any:
    """The structure of `tree` with other leaves."""
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), tree)


def in_order_of(model: Any, tree: Any) -> Any:
    """`tree` with the keys of its dicts in the order that they have in `model`."""
    if isinstance(tree, dict) and isinstance(model, dict) and tree.keys() == model.keys():
        return {key: in_order_of(item, tree[key]) for key, item in model.items()}
    if _is_group(tree) and _is_group(model) and len(tree) == len(model):
        return _group_like(tree, list(map(in_order_of, model, tree)))
    return tree


def outline(tree: Any) -> str:
    """The structure as messages show it, such as `(value, value)`. Lists count as tuples."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {outline(item)}" for key, item in tree.items()) + "}"
    if _is_group(tree):
        return "(" + ", ".join(map(outline, tree)) + "," * (len(tree) == 1) + ")"
    return "None" if tree is None else "value"


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: map_leaves(change, item) for key, item in tree.items()}
    if _is_group(tree):
        return _group_like(tree, [map_leaves(change, item) for item in tree])
    return change(tree)


def _group_like(tree: Any, items: list[Any]) -> Any:
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _is_group(tree: Any) -> bool:
    """A tuple is a group. A list is one unless it holds only numbers, and so spells a tensor."""
    if isinstance(tree, list):
        parts = (Handle, np.ndarray, Type, dict)
        return not tree or any(isinstance(item, parts) or _is_group(item) for item in tree)
    return isinstance(tree, tuple)
