"""A parameter that is annotated as `Value` gets one, even for an array, a list or a number."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from modelkit.builder.array_functions import IMPLEMENTATIONS
from modelkit.builder.numpy.core import tensor


def accept_arrays() -> None:
    """Make that true of each implementation that is registered so far."""
    for function, how in IMPLEMENTATIONS.items():
        if not how.traced and inspect.isfunction(how.implementation):
            IMPLEMENTATIONS[function] = how._replace(implementation=_converting(how.implementation))


def _converting(implementation: Callable[..., Any]) -> Callable[..., Any]:
    code = implementation.__code__
    positional = code.co_varnames[: code.co_argcount]
    names = {name for name, hint in implementation.__annotations__.items() if hint == "Value"}
    places = {place for place, name in enumerate(positional) if name in names}

    @wraps(implementation)
    def call(*args: Any, **kwargs: Any) -> Any:
        return implementation(
            *[tensor(arg) if place in places else arg for place, arg in enumerate(args)],
            **{name: tensor(arg) if name in names else arg for name, arg in kwargs.items()},
        )

    return call if places else implementation
