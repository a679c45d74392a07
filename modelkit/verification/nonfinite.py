"""The first node to make a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from modelkit.engine.watch import NodeEvent
from modelkit.errors import printable
from modelkit.model import Model, Session
from modelkit.protos.elements import Array, kind_of
from modelkit.verification.inputs import Feeds
from modelkit.verification.isolate import values_made, values_read
from modelkit.verification.report import Culprit, Found, spell_index

_FINITE, _INFINITY, _NAN = range(3)


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)


def is_finite(value: Any) -> bool:
    return _state(value) == _FINITE


def first_nonfinite(
    model: Model, session: Session, feeds: Feeds, outputs: Sequence[str] | None = None
) -> Culprit | None:
    """The first node whose result is worse than its inputs, or else the first to pass one on.

    So an infinity that is meant, as in an attention mask, does not hide where a NaN comes from.
    """
    culprit = None

    def watch(event: NodeEvent) -> None:
        nonlocal culprit
        for name, value in values_made(event).items():
            if (state := _state(value)) == _FINITE:
                continue
            read = {key: _state(item) for key, item in values_read(event).items()}
            is_literal = event.node.op_type in ("Constant", "ConstantOfShape")
            if state > max(read.values(), default=_FINITE) and not is_literal:
                culprit = Culprit.at(model, event, name, "nonfinite", _describe(event, value))
                raise Found
            if culprit is None:
                source = max(read, key=read.__getitem__, default="")
                origin = "a constant" if is_literal else f"already in '{printable(source)}'"
                detail = f"{_describe(event, value)}; it is {origin}"
                culprit = Culprit.at(model, event, name, "nonfinite", detail)

    with suppress(Found):
        session.run(outputs, feeds, watch=watch)
    return culprit


def _state(value: Any) -> int:
    arrays = [array for array in arrays_in(value) if kind_of(array.dtype) in "fc"]
    if all(np.isfinite(array).all() for array in arrays):
        return _FINITE
    return _NAN if any(np.isnan(array).any() for array in arrays) else _INFINITY


def _describe(event: NodeEvent, value: Any) -> str:
    state = _state(value)
    array = next(array for array in arrays_in(value) if _state(array) == state)
    wrong = np.isnan(array) if state == _NAN else np.isinf(array)
    index = np.unravel_index(np.argmax(wrong), array.shape)
    text = f"{array[index]} at {spell_index(index)} ({wrong.sum():,} of {array.size:,} elements)"
    operands = [
        printable(f"{name} is {item[index if item.ndim else ()]!s}")
        for name, item in values_read(event).items()
        if isinstance(item, np.ndarray) and item.shape in ((), array.shape)
    ]
    return f"{text}, where {' and '.join(operands[:3])}" if operands else text
