"""What a picture of a model shows: shapes, boxes around them, and arrows."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import Literal, NamedTuple

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from modelkit.errors import ModelkitError, printable
from modelkit.model import Model
from modelkit.protos.elements import element_name
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.nodes import attribute_value
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import UNKNOWN, from_proto
from modelkit.protos.walk import all_nodes, subgraphs, used_names
from modelkit.protos.weights import read

# Which nodes of a large graph are drawn as one.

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


Role = Literal["port", "operator", "folded", "marked"]

COLOURS: dict[Role, tuple[str, str]] = {
    "port": ("#e6f4ea", "#3c8c54"),
    "operator": ("#e8f0fe", "#4a72b8"),
    "folded": ("#fef7e0", "#b08a1e"),
    "marked": ("#ffd7d5", "#cf222e"),
}
"""The fill and the outline of each kind of shape."""

_WIDTH, _LINES, _VALUES_SHOWN = 48, 7, 6


class Shape(NamedTuple):
    id: str
    role: Role
    lines: list[str]
    tooltip: str = ""


class Box(NamedTuple):
    """A scope or a subgraph."""

    id: str
    title: str
    parts: list[Shape | Box]
    is_subgraph: bool = False


class Arrow(NamedTuple):
    start: str
    end: str
    label: str


class _Source(NamedTuple):
    """Where a value comes from. A constant has no shape: it is written in those that read it."""

    shape: str | None
    text: str


_Sources = ChainMap[str, _Source]


class Diagram:
    """All its text is one short printable line, but is not yet escaped for any format."""

    def __init__(
        self, model: Model, marked: Collection[str], max_nodes: int | None, depth: int | None
    ) -> None:
        proto, self._weights = model.infer_types(strict=False).bundle
        self._marked, self._max_nodes, self._depth = marked, max_nodes, depth
        self._marked_functions = {
            function_key(function)
            for function in proto.functions
            if any(name in marked for node in all_nodes(function) for name in node.output)
        }
        self._ids = (f"n{number}" for number in count())
        self._labels: dict[tuple[str, str], dict[str, str]] = {}
        self._model_inputs = model.inputs
        self.parts = self._graph(proto.graph, ChainMap())[0]

    @property
    def arrows(self) -> list[Arrow]:
        """One for each pair of shapes, however many values pass between them."""
        arrows = []
        for (start, end), values in self._labels.items():
            more = f" and {len(values) - 1} more" if len(values) > 1 else ""
            arrows.append(Arrow(start, end, (_short(next(iter(values.values()))) + more).strip()))
        return arrows

    def _graph(self, graph: GraphProto, outer: _Sources) -> tuple[list[Shape | Box], list[str]]:
        """The parts of a graph, and the shapes of its outputs."""
        sources = outer.new_child()
        described = (*graph.input, *graph.value_info, *graph.output)
        types = {v.name: str(t) for v in described if (t := from_proto(v.type)) != UNKNOWN}
        for tensor in graph.initializer:
            sources[tensor.name] = _Source(None, self._constant(tensor, tensor.name))
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            sources[name] = _Source(None, f"{tensor_type(sparse)} {name}")
        parts: list[Shape | Box] = []
        for value in graph.input:
            if value.name not in sources.maps[0] or value.name in self._model_inputs:
                parts.append(self._port(value.name, value.doc_string))
                sources[value.name] = _Source(parts[-1].id, types.get(value.name, ""))
        nodes = []
        for node in graph.node:
            if _is_constant(node) and not self._is_marked(node):
                sources[node.output[0]] = _Source(None, self._value(node.attribute[0]))
            else:
                nodes.append(node)
        marked = [i for i, node in enumerate(nodes) if self._is_marked(node)]
        units = [(next(self._ids), u) for u in fold(nodes, marked, self._max_nodes, self._depth)]
        for id, unit in units:
            made = (name for node in unit.nodes for name in node.output)
            sources.update({name: _Source(id, types.get(name, "")) for name in made if name})
        boxes: dict[tuple[str, ...], list[Shape | Box]] = {(): parts}
        for id, unit in units:
            for end in range(1, len(unit.scope) + 1):
                if unit.scope[:end] not in boxes:
                    box = Box(next(self._ids), _short(unit.scope[end - 1]), [])
                    boxes[unit.scope[: end - 1]].append(box)
                    boxes[unit.scope[:end]] = box.parts
            if unit.title is None:
                boxes[unit.scope] += self._node(id, unit.nodes[0], sources)
            else:
                boxes[unit.scope].append(self._folded(id, unit, sources))
        ports = []
        for value in graph.output:
            port = self._port(value.name, value.doc_string)
            port.lines.extend(map(_short, self._connect([value.name], port.id, sources)))
            ports.append(port)
        return [*parts, *ports], [port.id for port in ports]

    def _port(self, name: str, doc: str) -> Shape:
        return Shape(next(self._ids), "port", [_short(name)], _short(doc, 400))

    def _node(self, id: str, node: NodeProto, sources: _Sources) -> list[Shape | Box]:
        lines = [f"{node.domain}.{node.op_type}" if node.domain else node.op_type]
        is_marked = self._is_marked(node)
        lines += (name for name in node.output if name in self._marked)
        lines += self._connect(node.input, id, sources)
        boxes = []
        for attribute in node.attribute:
            graphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
            for graph in graphs:
                parts, outputs = self._graph(graph, sources)
                boxes.append(Box(next(self._ids), _short(attribute.name), parts, True))
                self._labels.update({(output, id): {"": ""} for output in outputs})
            if not graphs:
                lines.append(f"{attribute.name} = {self._value(attribute)}")
        if len(lines) > _LINES:
            lines[_LINES - 1 :] = [f"and {len(lines) - _LINES + 1} more"]
        tooltip = " ".join(map(str, filter(None, (node.name, *node.output, node.doc_string))))
        role: Role = "marked" if is_marked else "operator"
        return [*boxes, Shape(id, role, list(map(_short, lines)), _short(tooltip, 400))]

    def _folded(self, id: str, unit: Unit, sources: _Sources) -> Shape:
        self._connect((name for node in unit.nodes for name in used_names(node)), id, sources)
        counts = Counter(node.op_type for node in unit.nodes).most_common()
        common = ", ".join(f"{number} {operator}" for operator, number in counts[:3])
        lines = [unit.title, f"{len(unit.nodes):,} nodes", f"{common}, …" if counts[3:] else common]
        return Shape(id, "folded", [_short(line) for line in lines if line])

    def _connect(self, names: Iterable[str], end: str, sources: _Sources) -> list[str]:
        """Add arrows for these values, and return the text of those that are constants."""
        constants = []
        for name in filter(None, names):
            start, text = sources.get(name) or _Source(None, f"undefined {name}")
            if start is None:
                constants.append(text)
            elif start != end:
                self._labels.setdefault((start, end), {})[name] = text
        return constants

    def _is_marked(self, node: NodeProto) -> bool:
        return bool(self._marked) and (
            any(name in self._marked for name in node.output)
            or callee_key(node) in self._marked_functions
            or any(self._is_marked(inner) for graph in subgraphs(node) for inner in graph.node)
        )

    def _constant(self, tensor: TensorProto, name: str = "") -> str:
        if len(tensor.dims) <= 1 and 0 <= math.prod(tensor.dims) <= _VALUES_SHOWN:
            try:
                values = read(tensor, self._weights).ravel()
                return f"{tensor_type(tensor)} {{{', '.join(map(str, values))}}}"
            except ModelkitError:
                pass  # A model with malformed data can still be drawn.
        return f"{tensor_type(tensor)} {name}".strip()

    def _value(self, attribute: AttributeProto) -> str:
        if attribute.HasField("t"):
            return self._constant(attribute.t)
        if attribute.HasField("sparse_tensor"):
            return str(tensor_type(attribute.sparse_tensor))
        if attribute.name == "to" and attribute.HasField("i"):
            return element_name(attribute.i)
        if attribute.ref_attr_name or attribute.tensors or attribute.sparse_tensors:
            return "…"
        return _format(attribute_value(attribute)) if attribute.type else "?"


def _is_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and len(node.output) == len(node.attribute) == 1


def _format(value: object) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{', '.join(map(_format, value[:_WIDTH]))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _short(text: object, width: int = _WIDTH) -> str:
    """Names tend to differ at their ends, so a long one loses its middle."""
    line = printable(str(text))
    return line if len(line) <= width else f"{line[: width // 3]}…{line[width // 3 - width + 1 :]}"
