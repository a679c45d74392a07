"""Undo, so that a call which fails leaves its graph as it was."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from modelkit.errors import ModelkitError

_K = TypeVar("_K")
_T = TypeVar("_T")
_ABSENT = object()


class Journal:
    """Makes changes to dicts and lists, and remembers them while an attempt is under way."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, Any, Any]] = []
        self._depth = 0

    def put(self, table: dict[_K, _T], key: _K, value: _T) -> None:
        if self._depth:
            self._entries.append((table, key, table.get(key, _ABSENT)))
        table[key] = value

    def append(self, items: list[_T], item: _T) -> None:
        if self._depth:
            self._entries.append((items, -1, _ABSENT))
        items.append(item)

    def on_undo(self, action: Callable[[], None]) -> None:
        if self._depth:
            self._entries.append((None, None, action))

    def mark(self) -> int:
        return len(self._entries)

    def undo(self, mark: int) -> None:
        while len(self._entries) > mark:
            container, key, earlier = self._entries.pop()
            if container is None:
                earlier()
            elif earlier is _ABSENT:
                del container[key]
            else:
                container[key] = earlier

    def attempt(self, work: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Do `work`, and undo its changes if it raises."""
        mark = len(self._entries)
        self._depth += 1
        try:
            return work(*args, **kwargs)
        except BaseException as error:
            self.undo(mark)
            if isinstance(error, ModelkitError):
                error.__traceback__ = users_frames(error.__traceback__)
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._entries.clear()


def users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without modelkit's frames, so that it ends at the line with the mistake."""
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("modelkit."):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
