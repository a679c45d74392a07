"""Python's searches of items whose number depends on the data."""

from __future__ import annotations

from typing import Any


def extreme(items: Any, is_beyond: Any, key: Any, *default: Any) -> Any:
    """`max` or `min`, with a key or a default."""
    if len(items) == 0:
        if default:
            return default[0]
        raise ValueError("max() or min() of an empty sequence")
    best = items[0]
    score = key(best) if key else best
    for position in range(1, len(items)):
        item = items[position]
        rival = key(item) if key else item
        if is_beyond(rival, score):
            best, score = item, rival
    return best


def index(items: Any, wanted: Any) -> Any:
    """`list.index`."""
    for position, item in enumerate(items):
        if item == wanted:
            return position
    raise ValueError("an item is not in the list")
