"""The first node to make a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.engine.session import run_node
from modelkit.engine.watch import NodeEvent
from modelkit.errors import RunError, printable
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
                detail = "; ".join(
                    filter(None, (_describe(event, value), overflow_in(event, name)))
                )
                culprit = Culprit.at(model, event, name, "nonfinite", detail)
                raise Found
            if culprit is None:
                source = max(read, key=read.__getitem__, default="")
                origin = "a constant" if is_literal else f"already in '{printable(source)}'"
                detail = f"{_describe(event, value)}; it is {origin}"
                culprit = Culprit.at(model, event, name, "nonfinite", detail)

    with suppress(Found):
        session.run(outputs, feeds, watch=watch)
    return culprit


def overflow_in(event: NodeEvent, name: str) -> str:
    """Says so if a node's output is infinite only because its type is too narrow."""
    value = values_made(event)[name]
    if not isinstance(value, np.ndarray) or value.itemsize > 4 or _state(value) != _INFINITY:
        return ""
    wide = [_as_double(item) for item in event.inputs]
    try:
        is_cast = event.node.op_type in ("Cast", "CastLike")
        results = wide if is_cast else run_node(event.node, wide, event.opsets)
    except RunError:  # It takes no doubles, or needs more of the model.
        return ""
    exact = results[list(event.node.output).index(name)]
    beyond = np.isinf(value) & np.isfinite(exact)
    if not beyond.any():
        return ""
    limit = float(ml_dtypes.finfo(value.dtype).max)
    return f"{exact[beyond][0]:.6g} overflows {value.dtype}, which ends at {limit:.6g}"


def _as_double(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and kind_of(value.dtype) == "f"
    return value.astype(np.float64) if is_float else value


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
