"""Everything that a body can change in Python: variables, attributes and items."""

from __future__ import annotations

import array
import functools
import gc
import inspect
import logging
import operator
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from modelkit.builder.handles import Handle
from modelkit.builder.views import View
from modelkit.errors import (
    BuildAttributeError,
    BuildError,
    BuildIndexError,
    BuildKeyError,
    BuildTypeError,
    BuildValueError,
    DataDependenceError,
    UnsupportedError,
)
from modelkit.graph.journal import is_library
from modelkit.protos.origins import Line

MISSING: Any = type("Missing", (), {})()
"""The content of a place that holds nothing."""

_COMPARED_BYTES = 1 << 16
"""Comparing larger arrays at each branch would be slow, so the calls that get them are watched."""

_ORDER = object()
"""The key of the place that stands for the order of a dict's keys."""

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, np.float64, np.str_}
_CONTAINERS = (list, tuple, dict, set, deque)


class Globals(NamedTuple):
    """The global variables that a function names."""

    table: dict[str, Any]
    names: Any


class State(NamedTuple):
    """A copy of what compiled code keeps, such as the state of a random generator."""

    text: object
    """Equal for equal states."""
    saved: Any


class Place:
    """A variable, an item of a list or dict, an attribute, or the slot that a handle refers to."""

    def __init__(self, holder: Any, key: Any = None) -> None:
        self.holder, self.key = holder, key

    def get(self) -> Any:
        return contents(self.holder).get(self.key, MISSING)

    def set(self, item: Any) -> None:
        holder, key = self.holder, self.key
        if isinstance(holder, CellType):
            holder.cell_contents = item
            if item is MISSING:
                del holder.cell_contents
        elif isinstance(holder, Handle) and key is None:
            holder._slot = getattr(item, "_slot", item)
        elif isinstance(holder, list | deque):
            holder[key] = item
        elif isinstance(holder, dict | Globals | FunctionType):
            table: Any = holder[0] if isinstance(holder, Globals) else holder
            table = holder.__globals__ if isinstance(holder, FunctionType) else table
            table[key] = item
            if item is MISSING:
                del table[key]
        else:
            base: Any = type if isinstance(holder, type) else object
            if item is MISSING:
                base.__delattr__(holder, key)
            else:
                base.__setattr__(holder, key, item)

    def __eq__(self, other: Any) -> bool:
        return self.holder is other.holder and bool(self.key == other.key)

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))


class _Held(NamedTuple):
    holder: Any
    items: dict[Any, Any]
    parent: Any
    key: Any
    """The name of a root, or else the key in its parent."""


class Snapshot:
    """What each holder that can be reached from some roots holds now.

    Functions, classes and modules are followed unless they are a library's. Instances of `closed`
    are not looked into.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]], closed: tuple[type, ...] = ()) -> None:
        self._held: dict[int, _Held] = {}
        pending = deque((None, name, holder) for name, holder in roots)
        while pending:
            parent, key, holder = pending.popleft()
            is_new = type(holder) not in _ATOMS and id(holder) not in self._held
            if is_new and not isinstance(holder, closed):
                items = contents(holder)
                self._held[id(holder)] = _Held(holder, items, parent, key)
                if not _ATOMS.issuperset(map(type, items.values())):
                    pending.extend((holder, key, item) for key, item in items.items())
                if type(holder) not in _CONTAINERS:
                    pending.extend((holder, key, item) for key, item in _attached(holder))

    def __contains__(self, holder: object) -> bool:
        return id(holder) in self._held

    def holders(self) -> Iterator[Any]:
        return (held.holder for held in self._held.values())

    def items(self) -> Iterator[Any]:
        return (item for held in self._held.values() for item in held.items.values())

    def before(self, place: Place) -> Any:
        return self._held[id(place.holder)].items.get(place.key, MISSING)

    def path(self, place: Place) -> str:
        """The expression that reaches a place."""
        return _step(self.name(place.holder), place.holder, place.key)

    def name(self, holder: object) -> str:
        way = [self._held[id(holder)]]
        while way[-1].parent is not None:
            way.append(self._held[id(way[-1].parent)])
        path: str = way.pop().key
        for held in reversed(way):
            path = _step(path, held.parent, held.key)
        return path

    def places_of(self, item: object) -> list[Place]:
        return [
            Place(held.holder, key)
            for held in self._held.values()
            for key, other in held.items.items()
            if other is item
        ]

    def changes(self) -> dict[Place, Any]:
        """The places that now hold something else, and what that is."""
        found = {}
        for holder, old, _, _ in self._held.values():
            new = old if type(holder) in (tuple, State) else contents(holder)
            is_same = list(old) == list(new) and all(map(operator.is_, old.values(), new.values()))
            if not is_same and isinstance(holder, dict) and _is_reordered(old, new):
                found[Place(holder, _ORDER)] = MISSING
            for key in () if is_same else {**old, **new}:
                before, now = old.get(key, MISSING), new.get(key, MISSING)
                is_state = type(before) is type(now) is State
                if before.text != now.text if is_state else before is not now:
                    found[Place(holder, key)] = now
        return found

    def restore(self, places: Iterable[Place]) -> None:
        """Undo the changes to these places."""
        for place in places:
            holder, old, _, _ = self._held[id(place.holder)]
            if isinstance(before := self.before(place), State):
                _restore_state(holder, before.saved)
            elif isinstance(holder, list | deque):
                holder.clear()
                holder.extend(old.values())
            elif isinstance(holder, dict | set):
                holder.clear()
                for key, item in old.items():
                    holder.add(key) if isinstance(holder, set) else holder.__setitem__(key, item)
            else:
                place.set(before)


def is_atom(item: Any) -> bool:
    return type(item) in _ATOMS


def can_hold_values(place: Place) -> bool:
    """Whether a value can be put in a place."""
    holder = place.holder
    if isinstance(holder, CellType | Handle | list | dict | deque):
        return place.key is not _ORDER
    has_attributes = hasattr(holder, "__dict__") or hasattr(holder, "__slots__")
    is_code = isinstance(holder, type | FunctionType | MethodType | ModuleType | functools.partial)
    return (
        has_attributes and not is_code and not isinstance(holder, tuple) and place.key is not None
    )


def find(wanted: Any, roots: Iterable[Any], *, in_objects: bool = True) -> Iterator[Any]:
    """The instances of some classes in containers and, if asked, in objects and closures."""
    pending, seen = list(roots), {}
    while pending:
        item = pending.pop()
        if type(item) in _ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, wanted):
            yield item
        elif isinstance(item, _CONTAINERS):
            parts = item.values() if isinstance(item, dict) else item
            pending += () if _ATOMS.issuperset(map(type, parts)) else parts
        elif isinstance(item, slice):
            pending += (item.start, item.stop, item.step)
        elif in_objects and isinstance(item, FunctionType):
            pending += item.__closure__ or ()
        elif in_objects and isinstance(item, Iterator):
            pending += gc.get_referents(item)
        elif in_objects and not isinstance(item, type | ModuleType | np.ndarray):
            pending += contents(item).values()


def reaches(wanted: Any, roots: Iterable[Any], *, in_objects: bool = True) -> bool:
    """Whether `find` finds anything. What it finds may have no truth of its own."""
    return any(True for _ in find(wanted, roots, in_objects=in_objects))


def random_generators() -> tuple[type, ...]:
    """Their classes. NumPy's are not imported for this."""
    module = sys.modules.get("numpy.random")
    return (random.Random, *((module.Generator, module.RandomState) if module else ()))


def global_generators() -> list[tuple[str, Any]]:
    """Those behind the functions of `random` and `np.random`."""
    modules: dict[str, Any] = {"random": random, "np.random": sys.modules.get("numpy.random")}
    return [(name, module.random.__self__) for name, module in modules.items() if module]


def is_users(code: Any) -> bool:
    """Whether a function, a class or a module is not a library's, nor modelkit's."""
    if isinstance(code, FunctionType):
        module, file = code.__globals__.get("__name__", ""), code.__code__.co_filename
    else:
        module = code.__name__ if isinstance(code, ModuleType) else code.__module__
        is_compiled = module in sys.builtin_module_names
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
        if is_compiled or (not file and module != "__main__" and module in sys.modules):
            return False
    return str(module).partition(".")[0] != "modelkit" and not is_library(file)


def contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        try:
            return {None: holder.cell_contents}
        except ValueError:
            return {}
    if isinstance(holder, Handle):
        return _handle_contents(holder)
    if isinstance(holder, Globals):
        return {name: holder.table.get(name, MISSING) for name in holder.names}
    if isinstance(holder, list | tuple | deque):
        return {} if type(holder) is State else dict(enumerate(holder))
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, set):
        return dict.fromkeys(holder, True)
    if isinstance(holder, np.ndarray):
        if isinstance(holder.base, np.ndarray):
            return {"base": holder.base}
        is_compared = holder.nbytes <= _COMPARED_BYTES and holder.flags.writeable
        return {None: State(holder.tobytes(), np.array(holder))} if is_compared else {}
    if isinstance(holder, bytearray | array.array):
        return {None: State(bytes(holder), list(holder))}
    if isinstance(holder, FunctionType | type | ModuleType) and not is_users(holder):
        # A decorator's wrapper may hold a user's function.
        return dict(enumerate(holder.__closure__ or ())) if type(holder) is FunctionType else {}
    if isinstance(holder, FunctionType):
        named = contents(Globals(holder.__globals__, _global_names(holder.__code__)))
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        return named | dict(cells) | {"a default argument": holder.__defaults__}
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__, "__func__": holder.__func__}
    if isinstance(holder, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if isinstance(holder, random_generators()):
        return _generator_state(holder)
    return _attributes(holder)


def _attached(holder: Any) -> Iterable[tuple[Any, Any]]:
    """The holders that belong to one, beside those in its places."""
    if isinstance(holder, np.ndarray):
        return enumerate(holder.flat) if holder.dtype == object else ()
    is_subclass = isinstance(holder, _CONTAINERS) and hasattr(holder, "__dict__")
    if is_subclass or (type(holder) is FunctionType and is_users(holder)):
        return [("__dict__", vars(holder))]
    return ()


def _is_reordered(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return [key for key in old if key in new] != [key for key in new if key in old]


def _handle_contents(handle: Any) -> dict[Any, Any]:
    if handle._has_parts:
        return {"real": handle.real, "imag": handle.imag}
    if isinstance(handle, View):
        return {"base": handle._root}
    return {} if handle._is_weak else {None: handle._slot}


def _attributes(holder: Any) -> dict[Any, Any]:
    kind = type(holder)
    is_ours = str(kind.__module__).startswith("modelkit.")
    if isinstance(holder, logging.Logger) or (is_ours and not getattr(kind, "_is_followed", False)):
        return {}
    attributes = dict(vars(holder)) if kind.__dictoffset__ else {}
    if isinstance(holder, type | ModuleType):
        return {name: item for name, item in attributes.items() if not _is_hidden(name, item)}
    for owner in kind.__mro__ if hasattr(kind, "__slots__") else ():
        members = (name for name, item in vars(owner).items() if inspect.ismemberdescriptor(item))
        attributes |= {name: getattr(holder, name, MISSING) for name in members}
    return attributes | {"__class__": kind} if kind.__dictoffset__ else attributes


def _is_hidden(name: str, item: Any) -> bool:
    """Whether Python itself put it in a class or a module."""
    is_method = isinstance(item, FunctionType) and not name.startswith("__annotate")
    return name.startswith("__") and not is_method


@functools.lru_cache(maxsize=4096)
def _global_names(code: Any) -> frozenset[str]:
    inner = (_global_names(item) for item in code.co_consts if inspect.iscode(item))
    return frozenset(code.co_names).union(*inner)


def _generator_state(generator: Any) -> dict[Any, Any]:
    if isinstance(generator, random.SystemRandom):
        return {}
    if isinstance(generator, random.Random):
        return {None: State(saved := generator.getstate(), saved)}
    is_legacy = hasattr(generator, "get_state")
    saved = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    numbers = [x.tobytes() if isinstance(x, np.ndarray) else x for x in saved["state"].values()]
    return {None: State((numbers, [x for x in saved.values() if is_atom(x)]), saved)}


def _restore_state(holder: Any, saved: Any) -> None:
    if isinstance(holder, np.ndarray):
        holder[...] = saved
    elif isinstance(holder, bytearray | array.array):
        del holder[:]
        holder.extend(saved)
    elif isinstance(holder, random.Random):
        holder.setstate(saved)
    elif hasattr(holder, "set_state"):
        holder.set_state(saved)
    else:
        holder.bit_generator.state = saved


def _step(path: str, holder: Any, key: Any) -> str:
    if key is _ORDER or key == "__dict__":
        return f"the order of {path}" if key is _ORDER else f"vars({path})"
    if isinstance(holder, Globals | FunctionType):
        return str(key)
    if isinstance(holder, list | tuple | deque | dict):
        return f"{path}[{key!r}]"
    is_unnamed = key is None or isinstance(holder, set | np.ndarray | View)
    return path if is_unnamed else f"{path}.{key}"


# The variables of one call, and what stands in them where no one value can.

RESULT, RETURNED = "_mk_result", "_mk_returned"
"""The variables that a `return` sets."""


def refusal(message: str, *lines: Line | None) -> BuildError:
    shown = sorted({*filter(None, lines)})
    return UnsupportedError(message + "".join(f"\n  {line}" for line in shown))


def as_build_error(error: Exception, message: str) -> BuildError:
    """An error of Python's or of a library's as ours, of the same kind where there is one."""
    if isinstance(error, BuildError):
        return error
    kinds = (BuildValueError, BuildTypeError, BuildIndexError, BuildKeyError, BuildAttributeError)
    new = next((x for x in kinds if isinstance(error, x.__bases__[-1])), BuildError)(message)
    new.__cause__ = error
    return new.with_traceback(error.__traceback__)


class Unusable:
    """Stands in a variable that the model cannot hold. Only reading it is a mistake."""

    def __init__(self, reason: str, *lines: Line | None) -> None:
        self.reason, self.lines = reason, lines


class Idle:
    """Stands in a variable that is not read on this path, since the path has jumped."""

    def __init__(self, item: Any = MISSING) -> None:
        self.item: Any = item.item if isinstance(item, Idle) else item


def awake(item: Any) -> Any:
    return item.item if isinstance(item, Idle) else item


@dataclass(eq=False)
class Maybe:
    """A tensor or a number on some paths, and None on the others."""

    is_set: Any
    item: Any

    _is_followed = True

    def _refuse(self, *_: Any) -> NoReturn:
        raise DataDependenceError("whether this is None depends on the data; ask with `is None`")

    __bool__ = __eq__ = _refuse
    __hash__ = object.__hash__


class Variables:
    """Those of one call of one function."""

    def __init__(
        self,
        cells: dict[str, CellType],
        own: Collection[str],
        late: Collection[str],
        outside: Globals | None,
    ) -> None:
        self.cells, self.outside = cells, outside
        self.own = {name: Place(cells[name]) for name in own if name in cells}
        self.late = late
        """The names that nested functions and handlers may read at any time."""

    def dead(self, live: Collection[str]) -> set[Place]:
        return {p for name, p in self.own.items() if name not in live and name not in self.late}

    def rest(self, live: Collection[str]) -> None:
        """Mark the variables that are not read where a jump leads."""
        flags = {p for name, p in self.own.items() if name.startswith("_mk_") and name != RESULT}
        for place in self.dead(live) - flags:
            place.set(Idle(place.get()))
