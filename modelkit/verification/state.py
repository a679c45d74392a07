"""The state that a Python function can reach, in a form that shows when it changes."""

from __future__ import annotations

import functools
import inspect
import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

State = dict[str, object]
"""A fingerprint of each reachable part, by the expression that reaches it."""

_MAX_PARTS = 100_000
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)


def roots_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The object behind a callable, and the outer variables that its code names."""
    roots: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        roots |= {f"args[{i}]": value for i, value in enumerate(function.args)} | function.keywords
        function = function.func
    if not inspect.isroutine(function):
        function = function.__call__  # type: ignore[operator]
    if inspect.ismethod(function):
        roots["self"], function = function.__self__, function.__func__
    if inspect.isfunction(function):
        with suppress(ValueError):  # A closure's variable may not be bound yet.
            variables = inspect.getclosurevars(function)
            roots = {**variables.globals, **variables.nonlocals, **roots}
    return roots


def is_object(value: Any) -> bool:
    """Whether a value keeps state of its own in attributes."""
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    is_ours = type(value).__module__.partition(".")[0] == "modelkit"
    has_attributes = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    return has_attributes and not (is_code or is_ours or isinstance(value, logging.Logger))


def snapshot(roots: Mapping[str, Any]) -> State:
    state: State = {}
    seen: dict[int, Any] = {}
    pending = deque(reversed([*roots.items()]))
    while pending and len(state) < _MAX_PARTS:
        path, value = pending.popleft()
        if isinstance(value, _SCALARS):
            state[path] = repr(value)
        elif isinstance(value, np.ndarray):
            data = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
            state[path] = value.dtype, value.shape, zlib.crc32(data)
        elif isinstance(value, set | frozenset):
            state[path] = frozenset(map(id, value))
        else:
            is_ours = type(value).__module__.partition(".")[0] == "modelkit"
            state[path] = type(value), id(value) if is_ours else None
            if id(value) not in seen:
                seen[id(value)] = value
                pending.extend((path + step, part) for step, part in _parts(value))
    return state


def changes(before: State, after: State) -> list[str]:
    """What changed, in words."""
    found = []
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if isinstance(old, str) and isinstance(new, str) and old != new:
            found.append(f"{path} went from {old[:40]} to {new[:40]}")
        elif old != new:
            verb = "was added" if old is None else "was removed" if new is None else "changed"
            found.append(f"{path} {verb}")
    return found


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    if is_object(value):
        attributes = dict(getattr(value, "__dict__", {}))
        for owner in type(value).__mro__:
            for name, member in vars(owner).items():
                if inspect.ismemberdescriptor(member) and hasattr(value, name):
                    attributes[name] = getattr(value, name)
        yield from ((f".{name}", item) for name, item in attributes.items())
