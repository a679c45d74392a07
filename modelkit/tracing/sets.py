"""Sets of sizes and scalars, as in `len({x.shape for x in arrays}) == 1`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from modelkit.builder.value import Value
from modelkit.errors import DataDependenceError
from modelkit.tracing import text
from modelkit.tracing.conditions import any_of, is_equal, negate, truth
from modelkit.tracing.places import find
from modelkit.tracing.run import current_run


class ValueSet:
    """It has a length, and can be searched. Its members are known only if no two may be equal."""

    _is_followed = True

    def __init__(self, candidates: list[Any]) -> None:
        self.members: list[tuple[Any, Any]] = []
        """Each with whether it differs from all before it."""
        for item in candidates:
            if (is_new := negate(self.has(item))) is not False:
                self.members.append((item, is_new))

    def has(self, item: Any) -> Any:
        return any_of(item is other or truth(is_equal(item, other)) for other, _ in self.members)

    def count(self) -> Any:
        return sum(is_new for _, is_new in self.members)

    def pop(self) -> Any:
        return self.members.pop()[0] if truth(self.count() == 1) is True else self._refuse()

    def __bool__(self) -> bool:
        return bool(self.members)

    def __iter__(self) -> Iterator[Any]:
        return iter([self.members[0][0]]) if truth(self.count() == 1) is True else self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise DataDependenceError(
            "the members of this set are not known until the model runs, so only `len` and `in` "
            "work on it; use np.unique"
        )

    add = update = remove = discard = union = intersection = difference = issubset = _refuse
    __eq__ = __hash__ = __or__ = __and__ = __sub__ = __le__ = __ge__ = _refuse
    __ror__ = __rand__ = __rsub__ = __len__ = __contains__ = _refuse


def as_set(kind: Any, items: Iterable[Any] = ()) -> Any:
    """`set(items)` or `frozenset(items)`."""
    listed = list(items)
    text.require_known(current_run(), *listed)
    values = list(find(Value, listed, in_objects=False))
    return ValueSet(listed) if values and not any(value.ndim for value in values) else kind(listed)
