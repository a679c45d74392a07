"""Undo, so that a call which fails leaves its graph as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from modelkit.errors import ModelkitError
from modelkit.graph.callers import users_frames

_K = TypeVar("_K")
_T = TypeVar("_T")


class Journal:
    """Makes changes, and remembers how to undo them while an attempt is under way."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, ...]] = []
        """Each is a function and its arguments."""
        self.depth = 0
        """How many attempts are under way."""

    def put(self, table: dict[_K, _T], key: _K, value: _T) -> None:
        if self.depth:
            undo = (table.__setitem__, key, table[key]) if key in table else (table.pop, key, None)
            self._entries.append(undo)
        table[key] = value

    def remove(self, table: dict[_K, Any], key: _K) -> None:
        """Remove a key if it is there. Undoing that puts it last."""
        if key in table:
            self.on_undo(table.__setitem__, key, table.pop(key))

    def set(self, record: object, field: str, value: object) -> None:
        self.on_undo(setattr, record, field, getattr(record, field))
        setattr(record, field, value)

    def on_undo(self, *action_and_arguments: Any) -> None:
        if self.depth:
            self._entries.append(action_and_arguments)

    def mark(self) -> int:
        return len(self._entries)

    def undo(self, mark: int) -> None:
        while len(self._entries) > mark:
            action, *arguments = self._entries.pop()
            action(*arguments)

    def attempt(self, work: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Do `work`, and undo its changes if it raises."""
        mark = len(self._entries)
        self.depth += 1
        try:
            return work(*args, **kwargs)
        except BaseException as error:
            self.undo(mark)
            if isinstance(error, ModelkitError):
                error.__traceback__ = users_frames(error.__traceback__)
            raise
        finally:
            self.depth -= 1
            if not self.depth:
                self._entries.clear()

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Undo the changes of a `with` block, however it ends."""
        mark = len(self._entries)
        self.depth += 1
        try:
            yield
        finally:
            self.undo(mark)
            self.depth -= 1

    @contextmanager
    def attempting(self) -> Iterator[None]:
        """`attempt` for a `with` block. A generator is too slow to run for every call."""
        mark = len(self._entries)
        self.depth += 1
        try:
            yield
        except BaseException:
            self.undo(mark)
            raise
        finally:
            self.depth -= 1
            if not self.depth:
                self._entries.clear()
