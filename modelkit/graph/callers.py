"""Telling the user's frames from modelkit's, so that errors and nodes lead to the user's line."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from functools import cache
from types import FrameType, TracebackType

from modelkit.protos.origins import Line, Origin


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
