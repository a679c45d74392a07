"""Values in text. Such text is marked: it may be logged or raised, and nothing may depend on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from modelkit.builder.value import Value
from modelkit.errors import DataDependenceError
from modelkit.tracing.places import reaches
from modelkit.tracing.run import Run

_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def formatted(run: Run, item: Any, conversion: int, spec: str) -> str:
    """One field of an f-string."""
    convert = _CONVERSIONS.get(conversion, lambda same: same)
    text: str = made_by(run, lambda shown: format(convert(shown), spec), item)
    return text


def made_by(run: Run, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The text that a function makes of its arguments, marked if there is a value among them."""
    args = tuple(map(run.usable, args))
    if not reaches(Value, [args, kwargs]):
        return function(*args, **kwargs)
    try:
        shown = function(*args, **kwargs)
    except (TypeError, ValueError):  # It asks for a number, as `.3f` does.
        shown = " ".join(map(str, args))
    run.texts.add(marked := f"<<{shown}>>")
    return marked


def unmarked(run: Run, text: str) -> str:
    for marked in sorted(run.texts, key=len, reverse=True):
        text = text.replace(marked, marked[2:-2])
    return text


def require_known(run: Run, *items: Any) -> None:
    """Refuse text that was made from a value, where the result would depend on its characters."""
    for item in items:
        parts = item if isinstance(item, tuple) else [item]
        for text in (part for part in parts if isinstance(part, str) and "<<" in part):
            if any(marked in text for marked in run.texts):
                raise DataDependenceError(
                    f"the text {unmarked(run, text)[:80]!r} was made from a value or a size that "
                    "is not known until the model runs, so it can only be printed, logged or "
                    "raised; compute with the value itself"
                )
