"""Seeded random numbers, which start afresh in each run and go on between iterations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

_G = TypeVar("_G")

_GENERATORS: ContextVar[dict[Stream, Any]] = ContextVar("generators")


class Stream:
    """One node's source of random numbers. Its state belongs to the run, not to the plan."""

    def generator(self, make: Callable[[int | None], _G], seed: int | None) -> _G:
        """`make(seed)` when the node first draws in a run, and the same generator after that."""
        generators = _GENERATORS.get({})  # A user's kernel may run a subgraph on another thread.
        if self not in generators:
            generators[self] = make(seed)
        return cast(_G, generators[self])


@contextmanager
def fresh_streams() -> Iterator[None]:
    token = _GENERATORS.set({})
    try:
        yield
    finally:
        _GENERATORS.reset(token)
