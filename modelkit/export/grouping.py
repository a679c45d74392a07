"""Which nodes of a large graph are drawn as one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import NodeProto

_Scope = tuple[str, ...]

_DEEPEST = 12


class Unit(NamedTuple):
    """One shape in a picture."""

    scope: _Scope
    nodes: list[NodeProto]
    title: str | None = None
    """The name of a folded group. None for a node that is drawn as itself."""


def fold(
    nodes: Sequence[NodeProto], marked: Collection[int], max_nodes: int | None, depth: int | None
) -> list[Unit]:
    """Open scopes `depth` deep, or else as deep as `max_nodes` allows, and to marked nodes."""
    scopes = list(map(_scope_of, nodes))
    opened = {scopes[i][:end] for i in marked for end in range(len(scopes[i]) + 1)}
    if depth is not None or max_nodes is None:
        return _units(nodes, scopes, opened, _DEEPEST if depth is None else depth)
    if len(nodes) <= max_nodes:
        return _units(nodes, scopes, opened, _DEEPEST)
    units = _units(nodes, scopes, opened, 0)
    for deeper in range(1, max(map(len, scopes), default=0) + 1):
        more = _units(nodes, scopes, opened, deeper)
        # An overview should be well under the limit, but one shape alone shows nothing.
        if len(more) > max_nodes // 2 and len(units) > 1:
            break
        units = more
    spared = {id(nodes[i]) for i in marked}
    return _in_runs(units, spared, max_nodes) if len(units) > max_nodes else units


def _scope_of(node: NodeProto) -> _Scope:
    """Exporters put the scope in a node's name, and the builder in its output's."""
    name = next((name for name in map(str, (node.name, *node.output[:1])) if "/" in name), "")
    return tuple(filter(None, name.split("/")[:-1]))[:_DEEPEST]


def _units(
    nodes: Sequence[NodeProto], scopes: list[_Scope], opened: set[_Scope], depth: int
) -> list[Unit]:
    units = []
    groups: dict[_Scope, Unit] = {}
    for node, scope in zip(nodes, scopes, strict=True):
        ends = range(depth + 1, len(scope) + 1)
        closed = next((scope[:end] for end in ends if scope[:end] not in opened), None)
        if closed is None:
            units.append(Unit(scope, [node]))
        elif closed in groups:
            groups[closed].nodes.append(node)
        else:
            groups[closed] = Unit(closed[:-1], [node], closed[-1])
            units.append(groups[closed])
    return [unit if len(unit.nodes) > 1 else unit._replace(title=None) for unit in units]


def _in_runs(units: list[Unit], spared: set[int], max_nodes: int) -> list[Unit]:
    """Where scopes do not fold enough, neighbours fold together."""
    length = -(-len(units) // max(1, max_nodes // 4))
    runs: list[list[Unit]] = [[]]
    for unit in units:
        if id(unit.nodes[0]) in spared:
            runs += [[unit], []]
        elif len(runs[-1]) < length:
            runs[-1].append(unit)
        else:
            runs.append([unit])
    return [run[0] if len(run) == 1 else _merged(run) for run in runs if run]


def _merged(run: list[Unit]) -> Unit:
    scope = run[0].scope
    for unit in run:
        while unit.scope[: len(scope)] != scope:
            scope = scope[:-1]
    nodes = [node for unit in run for node in unit.nodes]
    return Unit(scope, nodes, f"up to {next(iter(nodes[-1].output), nodes[-1].op_type)}")
