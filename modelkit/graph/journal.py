"""Undo, so that a call which fails leaves its graph as it was and points at the user's line."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType, TracebackType
from typing import Any, TypeVar

from modelkit.errors import ModelkitError
from modelkit.protos.origins import Line, Origin

# Telling the user's frames from modelkit's, so that errors and nodes lead to the user's line.


@cache
def is_library(file: str) -> bool:
    """Whether a file of source belongs to Python itself or to an installed package."""
    return file.startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return ("<frozen ", *(os.path.join(folder, "") for folder in folders))


def is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("modelkit."))


def users_frame(skip: int = 0, skips_libraries: bool = False) -> FrameType | None:
    """The innermost frame of the caller's stack that is not modelkit's, nor a library's if asked.

    Python makes each frame that is looked at, so it pays to `skip` those known to be ours.
    """
    frame: FrameType | None = sys._getframe(1 + skip)
    while frame and frame.f_globals.get("__name__", "").startswith("modelkit."):
        frame = frame.f_back
    outer = frame
    while skips_libraries and outer and (is_library(outer.f_code.co_filename) or is_ours(outer)):
        outer = outer.f_back
    return outer or frame


def users_line() -> Line:
    frame = users_frame(skips_libraries=True)
    return Line.read(frame.f_code.co_filename, frame.f_lineno) if frame else Line("", 0)


def users_origin(skips_libraries: bool = False) -> Origin:
    """Where `users_frame` is. Finding the number of its line would be slow in long code."""
    frame: FrameType | None = sys._getframe(3)  # Past this, what adds the node, and its caller.
    while frame and frame.f_globals.get("__name__", "").startswith("modelkit."):
        frame = frame.f_back
    if skips_libraries and frame and is_library(frame.f_code.co_filename):
        frame = users_frame(3, skips_libraries=True)
    return (frame.f_code, frame.f_lasti) if frame else None


def users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without modelkit's frames, so that it ends at the line with the mistake."""
    kept = []
    while traceback is not None:
        if not is_ours(traceback.tb_frame):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


# Undo, so that a call which fails leaves its graph as it was.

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
        with self.attempting():
            mark = self.mark()
            yield
            self.undo(mark)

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
