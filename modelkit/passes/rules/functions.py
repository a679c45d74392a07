"""Rewrite a model's local functions, in the ways that hold for every call of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from onnx import AttributeProto, FunctionProto

from modelkit.graph.draft import Draft
from modelkit.graph.functions import Signature, open_function, replace_function, write_function
from modelkit.graph.inference import infer_until
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import map_sizes
from modelkit.passes.rules.driver import Driver
from modelkit.protos.functions import (
    FunctionKey,
    called_functions,
    function_key,
    function_table,
)
from modelkit.protos.types import Size, Type
from modelkit.protos.walk import all_nodes

MAX_CALLS = 64
"""A function that is called in more different ways is left as it is."""

_MAX_ROUNDS = 6

_D = TypeVar("_D", bound=Driver)


def rewrite_functions(main: Draft, make_driver: Callable[[Draft], _D]) -> list[_D]:
    """Change the functions of a graph, callers first. Returns a driver for each that changed."""
    calls: defaultdict[FunctionKey, dict[Signature, None]] = defaultdict(dict)
    _note_calls(main, calls)
    frozen: set[FunctionKey] = set()
    drivers = []
    for key, function in reversed(function_table(main.functions.values()).items()):
        own = list(calls[key])
        if key in frozen or not 0 < len(own) <= MAX_CALLS or not _can_open(function, own):
            frozen.update(map(function_key, called_functions(main.functions, all_nodes(function))))
            continue
        runs, rewritten = _rewritten(main, function, own, make_driver)
        for run in runs:
            _note_calls(run.draft, calls)
        if rewritten.SerializeToString() != function.SerializeToString():
            replace_function(main, rewritten, runs[0].draft)
            drivers.append(runs[0])
    return drivers


def _rewritten(
    main: Draft, function: FunctionProto, calls: list[Signature], make_driver: Callable[[Draft], _D]
) -> tuple[list[_D], FunctionProto]:
    """Rewrite the body for each call. Where they come out differently, bar that and start anew."""
    barred: set[str] = set()
    for _ in range(_MAX_ROUNDS):
        runs = [make_driver(open_function(main, function, call)) for call in calls]
        logs: list[dict[str, list[Hashable]]] = [{} for _ in runs]
        for run, log in zip(runs, logs, strict=True):
            run.barred, run.log = barred, log
            infer_until(run.draft)
            run.run()
        bodies = [write_function(run.draft, function) if run.changes else function for run in runs]
        if len({body.SerializeToString() for body in bodies}) == 1:
            return runs, bodies[0]
        names = {name for log in logs for name in log}
        disputed = {n for n in names if any(log.get(n) != logs[0].get(n) for log in logs)}
        if not disputed:
            break
        barred = barred | disputed
    return [make_driver(open_function(main, function, call)) for call in calls], function


def _note_calls(draft: Draft, calls: defaultdict[FunctionKey, dict[Signature, None]]) -> None:
    for node in draft.root.all_nodes():
        if node.key in draft.functions:
            types = _anonymous([slot.fact.type if slot else None for slot in node.inputs])
            calls[node.key][
                Signature(
                    tuple(Fact(type) if type else None for type in types),
                    tuple(sorted(node.attributes)),
                )
            ] = None


def _anonymous(types: Sequence[Type | None]) -> tuple[Type | None, ...]:
    """Types with their sizes numbered, so that calls which differ only in names count as one."""
    names: dict[str, str] = {}

    def numbered(size: Size) -> Size:
        return names.setdefault(size, f"size{len(names)}") if isinstance(size, str) else size

    return tuple(type and map_sizes(type, numbered) for type in types)


def _can_open(function: FunctionProto, calls: list[Signature]) -> bool:
    """A graph has no place for a subgraph that is passed in, or for an output that is an input."""
    kinds = {a.type for node in all_nodes(function) for a in node.attribute if a.ref_attr_name}
    ports = [*function.input, *function.output]
    is_plain = kinds.isdisjoint((AttributeProto.GRAPH, AttributeProto.GRAPHS))
    is_full = all(len(c.inputs) == len(function.input) and None not in c.inputs for c in calls)
    return is_plain and is_full and len(set(ports)) == len(ports)
