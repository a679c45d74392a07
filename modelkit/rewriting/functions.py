"""Rewrite a model's local functions, in the ways that hold for every call of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, helper

from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Block
from modelkit.graph.read import read_model
from modelkit.graph.write import Writer
from modelkit.infer.shapes import is_complete, map_sizes
from modelkit.protos.functions import (
    FunctionKey,
    bind_attributes,
    called_functions,
    callee_key,
    function_key,
    function_table,
)
from modelkit.protos.types import Size, Type
from modelkit.protos.versions import opsets_of
from modelkit.protos.walk import all_nodes, copy_of, node_order, subgraphs
from modelkit.protos.weights import Bundle
from modelkit.rewriting.driver import Driver

MAX_CALLS = 64
"""A function that is called in more different ways is left as it is."""

_MAX_ROUNDS = 6

_D = TypeVar("_D", bound=Driver)


class _Call(NamedTuple):
    types: tuple[Type | None, ...]
    attributes: tuple[bytes, ...]


def rewrite_functions(main: Draft, make_driver: Callable[[Draft], _D]) -> list[_D]:
    """Change the functions of a graph, callers first. Returns a driver for each that changed."""
    assert main.shell is not None
    calls: defaultdict[FunctionKey, dict[_Call, None]] = defaultdict(dict)
    _note_calls(main, calls)
    frozen: set[FunctionKey] = set()
    drivers = []
    for key, function in reversed(function_table(main.shell.functions).items()):
        own = list(calls[key])
        if key in frozen or not 0 < len(own) <= MAX_CALLS or not _can_open(function, own):
            frozen.update(map(function_key, called_functions(main.functions, all_nodes(function))))
            continue
        runs, rewritten = _rewritten(main, function, own, make_driver)
        for run in runs:
            _note_calls(run.draft, calls)
        if rewritten.SerializeToString() != function.SerializeToString():
            function.CopyFrom(rewritten)
            _adopt(main, function, runs[0].draft)
            drivers.append(runs[0])
    return drivers


def _rewritten(
    main: Draft, function: FunctionProto, calls: list[_Call], make_driver: Callable[[Draft], _D]
) -> tuple[list[_D], FunctionProto]:
    """Rewrite the body for each call. Where they come out differently, bar that and start anew."""
    barred: set[str] = set()
    for _ in range(_MAX_ROUNDS):
        runs = [make_driver(_opened(main, function, call)) for call in calls]
        logs: list[dict[str, list[Hashable]]] = [{} for _ in runs]
        for run, log in zip(runs, logs, strict=True):
            run.barred, run.log = barred, log
            run.run()
        bodies = [_written(function, run.draft) if run.changes else function for run in runs]
        if len({body.SerializeToString() for body in bodies}) == 1:
            return runs, bodies[0]
        names = {name for log in logs for name in log}
        disputed = {n for n in names if any(log.get(n) != logs[0].get(n) for log in logs)}
        if not disputed:
            break
        barred = barred | disputed
    return [make_driver(_opened(main, function, call)) for call in calls], function


def _note_calls(draft: Draft, calls: defaultdict[FunctionKey, dict[_Call, None]]) -> None:
    for node in draft.root.all_nodes():
        if node.key in draft.functions:
            types = _anonymous([slot.fact.type if slot else None for slot in node.inputs])
            calls[node.key][_Call(types, tuple(sorted(node.attributes)))] = None


def _anonymous(types: Sequence[Type | None]) -> tuple[Type | None, ...]:
    """Types with their sizes numbered, so that calls which differ only in names count as one."""
    names: dict[str, str] = {}

    def numbered(size: Size) -> Size:
        return names.setdefault(size, f"size{len(names)}") if isinstance(size, str) else size

    return tuple(type and map_sizes(type, numbered) for type in types)


def _can_open(function: FunctionProto, calls: list[_Call]) -> bool:
    """A graph has no place for a subgraph that is passed in, or for an output that is an input."""
    kinds = {a.type for node in all_nodes(function) for a in node.attribute if a.ref_attr_name}
    ports = [*function.input, *function.output]
    is_plain = kinds.isdisjoint((AttributeProto.GRAPH, AttributeProto.GRAPHS))
    is_full = all(len(c.types) == len(function.input) and None not in c.types for c in calls)
    return is_plain and is_full and len(set(ports)) == len(ports)


def _opened(main: Draft, function: FunctionProto, call: _Call) -> Draft:
    assert main.shell is not None
    bound = bind_attributes(function, map(AttributeProto.FromString, call.attributes))
    opsets = main.domains.pinned | opsets_of(function.opset_import)
    model = ModelProto(ir_version=main.shell.ir_version, functions=main.functions.values())
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    model.graph.name = function.name
    model.graph.node.extend(bound.node)
    for name, type in zip(function.input, call.types, strict=True):
        model.graph.input.add(name=name, type=type.proto if type and is_complete(type) else None)
    for name in function.output:
        model.graph.output.add(name=name)
    draft = read_model(Bundle(model, {}))
    draft.constants, draft.is_function = main.constants, True
    _keep_references(draft.root, function)
    return draft


def _keep_references(block: Block, body: FunctionProto | GraphProto) -> None:
    for node, position in zip(block.nodes, node_order(body.node), strict=True):
        proto = body.node[position]
        if references := {
            a.name: a.SerializeToString() for a in proto.attribute if a.ref_attr_name
        }:
            bound = {AttributeProto.FromString(data).name: data for data in node.attributes}
            node.references = [(bound | references)[a.name] for a in proto.attribute]
        for inner, graph in zip(node.bodies, subgraphs(proto), strict=True):
            _keep_references(inner, graph)


def _written(function: FunctionProto, draft: Draft) -> FunctionProto:
    body = copy_of(function)
    for field in ("input", "output", "node", "value_info"):
        body.ClearField(field)
    Writer.of_needed(draft.root).function(draft.root, body)
    present = {*body.input, *(name for node in body.node for name in node.output)}
    present -= {info.name for info in body.value_info}
    body.value_info.extend(info for info in function.value_info if info.name in present)
    return body


def _adopt(main: Draft, function: FunctionProto, body: Draft) -> None:
    """Give the model the functions and the imports that a new body needs."""
    assert main.shell is not None
    main.functions[function_key(function)] = function
    added = [body.functions[key] for key in body.functions if key not in main.functions]
    for new in added:
        main.functions[function_key(new)] = main.shell.functions.add()
        main.shell.functions[-1].CopyFrom(new)
    opsets = body.domains.current()
    for target in (function, *(main.functions[function_key(new)] for new in added)):
        for domain in sorted(set(_domains(target))):
            for importer in (target, main.shell):
                if domain in opsets and domain not in opsets_of(importer.opset_import):
                    importer.opset_import.add(domain=domain, version=opsets[domain])


def _domains(function: FunctionProto) -> Iterator[str]:
    return (callee_key(node)[0] for node in all_nodes(function))
