"""Everything that a body can change in Python, so that changes can be found, undone and carried."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.handles import Handle, has_slot
from modelkit.builder.trees import parts_of
from modelkit.graph.draft import Draft

MISSING: Any = type("Missing", (), {})()
"""The content of a place that holds nothing."""

_MAX_HOLDERS = 100_000
_COMPARED_BYTES = 1 << 16
"""Larger arrays are weights, and comparing them at each branch would be slow."""

_ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, ModuleType)


class Globals(NamedTuple):
    """The global variables that a function names."""

    table: Mapping[str, Any]
    names: Any


class Place:
    """A variable, an item of a list or dict, an attribute, or the slot that a handle refers to."""

    def __init__(self, holder: Any, key: Any = None) -> None:
        self.holder, self.key = holder, key

    def get(self) -> Any:
        return contents(self.holder).get(self.key, MISSING)

    def set(self, item: Any) -> None:
        holder, key = self.holder, self.key
        if has_slot(holder):
            holder._slot = getattr(item, "_slot", item)
        elif isinstance(holder, CellType):
            holder.cell_contents = item
            if item is MISSING:
                del holder.cell_contents
        elif isinstance(holder, list | dict):
            holder[key] = item
        elif item is MISSING:
            object.__delattr__(holder, key)
        else:
            object.__setattr__(holder, key, item)

    def __eq__(self, other: Any) -> bool:
        return self.holder is other.holder and bool(self.key == other.key)

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))


class Snapshot:
    """What each holder that can be reached from some roots holds now.

    Functions and classes are followed only if they are of the module with these `globals`.
    """

    def __init__(self, roots: Mapping[str, Any], globals: Any, *, arrays: bool = True) -> None:
        self.draft: Draft | None = None
        """The graph of a value that was reached."""
        self._holders: dict[int, tuple[Any, str, dict[Any, Any]]] = {}
        pending = deque(roots.items())
        while pending and len(self._holders) < _MAX_HOLDERS:
            path, holder = pending.popleft()
            if isinstance(holder, _ATOMS) or id(holder) in self._holders:
                continue
            if type(holder).__module__.startswith("modelkit.") and hasattr(holder, "_draft"):
                self.draft = self.draft or holder._draft
            is_followed = not _is_foreign(holder, globals) and (
                arrays or type(holder) is not np.ndarray
            )
            items = contents(holder) if is_followed else {}
            self._holders[id(holder)] = holder, path, items
            if not has_slot(holder):
                pending.extend((_step(path, holder, key), item) for key, item in items.items())

    def __contains__(self, holder: object) -> bool:
        return id(holder) in self._holders

    def holders(self) -> Iterator[Any]:
        return (holder for holder, _, _ in self._holders.values())

    def before(self, place: Place) -> Any:
        return self._holders[id(place.holder)][2].get(place.key, MISSING)

    def path(self, place: Place) -> str:
        """The expression that reaches a place."""
        return _step(self._holders[id(place.holder)][1], place.holder, place.key)

    def name(self, holder: object) -> str:
        return self._holders[id(holder)][1]

    def places_of(self, item: object) -> list[Place]:
        return [
            Place(holder, key)
            for holder, _, items in self._holders.values()
            for key, other in items.items()
            if other is item
        ]

    def changes(self) -> dict[Place, Any]:
        """The places that now hold something else, and what that is."""
        found = {}
        for holder, _, old in self._holders.values():
            if old or isinstance(holder, CellType | list | dict | set | deque) or _is_plain(holder):
                new = contents(holder)
                for key in {**old, **new}:
                    before, now = old.get(key, MISSING), new.get(key, MISSING)
                    if before is not now and not (isinstance(now, bytes) and before == now):
                        found[Place(holder, key)] = now
        return found

    def restore(self, places: Mapping[Place, Any]) -> None:
        """Undo changes, as far as `can_be_set`."""
        for place in filter(can_be_set, places):
            holder, _, old = self._holders[id(place.holder)]
            if isinstance(holder, list):
                holder[:] = old.values()
            elif isinstance(holder, dict):
                holder.clear()
                holder.update(old)
            else:
                place.set(self.before(place))


def can_be_set(place: Place) -> bool:
    return isinstance(place.holder, CellType | Handle | list | dict) or _is_plain(place.holder)


def contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        try:
            return {None: holder.cell_contents}
        except ValueError:
            return {}
    if isinstance(holder, Handle):
        return {} if holder._is_weak else parts_of(holder) or {None: holder._slot}
    if isinstance(holder, Globals):
        return {name: holder.table.get(name, MISSING) for name in holder.names}
    if isinstance(holder, list | tuple | deque):
        return dict(enumerate(holder))
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, set):
        return dict.fromkeys(holder, True)
    if isinstance(holder, np.ndarray | bytearray):
        is_small = getattr(holder, "nbytes", 0) <= _COMPARED_BYTES
        return {None: np.asarray(holder).tobytes()} if is_small else {}
    if isinstance(holder, np.random.Generator):
        return {None: repr(holder.bit_generator.state).encode()}
    if isinstance(holder, FunctionType):
        code = holder.__code__
        cells = dict(zip(code.co_freevars, holder.__closure__ or (), strict=True))
        return contents(Globals(holder.__globals__, code.co_names)) | cells
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__, "__func__": holder.__func__}
    if isinstance(holder, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    attributes = dict(getattr(holder, "__dict__", {}))
    for owner in type(holder).__mro__ if hasattr(type(holder), "__slots__") else ():
        members = (name for name, item in vars(owner).items() if inspect.ismemberdescriptor(item))
        attributes |= {name: getattr(holder, name, MISSING) for name in members}
    return attributes


def _is_plain(holder: Any) -> bool:
    """Whether it is an object that keeps its state in attributes."""
    has_attributes = hasattr(holder, "__dict__") or dataclasses.is_dataclass(holder)
    is_code = isinstance(holder, type | FunctionType | MethodType | functools.partial)
    return has_attributes and not is_code and not _is_foreign(holder, None)


def _is_foreign(holder: Any, globals: Any) -> bool:
    if isinstance(holder, FunctionType):
        return holder.__globals__ is not globals
    if isinstance(holder, type):
        return bool(holder.__module__ != globals.get("__name__"))
    is_ours = type(holder).__module__.startswith("modelkit.")
    return isinstance(holder, logging.Logger) or (
        is_ours and not isinstance(holder, Handle | Globals | np.ndarray | list)
    )


def _step(path: str, holder: Any, key: Any) -> str:
    if isinstance(holder, Globals | FunctionType):
        return str(key)
    if isinstance(holder, list | tuple | deque | dict):
        return f"{path}[{key!r}]"
    return path if key is None or isinstance(holder, set) else f"{path}.{key}"
