"""The variables of one call, and what stands in them where no one value can."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from types import CellType
from typing import Any, NoReturn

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
from modelkit.protos.origins import Line
from modelkit.tracing.places import MISSING, Globals, Place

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
