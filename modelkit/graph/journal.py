"""Undo, so that a call which fails leaves its graph as it was."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import Any, TypeVar

from modelkit.errors import ModelkitError
from modelkit.protos.origins import Origin

_K = TypeVar("_K")
_T = TypeVar("_T")


class Journal:
    """Makes changes, and remembers how to undo them while an attempt is under way."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, ...]] = []
        """Each is a function and its arguments."""
        self._depth = 0

    def put(self, table: dict[_K, _T], key: _K, value: _T) -> None:
        if self._depth:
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
        if self._depth:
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

    @contextmanager
    def attempting(self) -> Iterator[None]:
        """`attempt` for a `with` block. A generator is too slow to run for every call."""
        mark = len(self._entries)
        self._depth += 1
        try:
            yield
        except BaseException:
            self.undo(mark)
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._entries.clear()


def users_frame(skip: int = 0) -> FrameType | None:
    """The innermost frame of the caller's stack that is not modelkit's.

    Python makes each frame that is looked at, so it pays to `skip` those known to be ours.
    """
    frame: FrameType | None = sys._getframe(1 + skip)
    while frame and frame.f_globals.get("__name__", "").startswith("modelkit."):
        frame = frame.f_back
    return frame


def users_origin() -> Origin:
    """Where `users_frame` is. Finding the number of its line would be slow in long code."""
    frame = users_frame(skip=3)  # This function, what adds the node, and what asked for that.
    return (frame.f_code, frame.f_lasti) if frame else None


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
