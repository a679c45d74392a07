"""The line of Python or of text that each node came from, held beside the proto.

A node is known by its scope and its first output. In a graph, the line is a field of the node.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import PureWindowsPath
from types import CodeType
from typing import Any, NamedTuple

from onnx import GraphProto, ModelProto, NodeProto

from modelkit.errors import FieldPath, Problem, printable
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.walk import Body, Names, all_nodes

WIDTH = 120
"""The most characters of a line that are shown."""

_IN_DOC = re.compile(r"^at (.+?):(\d{1,9})(?:: (.*))?\Z", re.MULTILINE)
_IN_MESSAGE = re.compile(r"\n  (?:at|from) .+:\d+(?:: .*)?$", re.MULTILINE)


class Line(NamedTuple):
    """A line of a file, from 1. Its text is empty if it cannot be read."""

    file: str
    number: int
    text: str = ""

    @classmethod
    def read(cls, file: str, number: int) -> Line:
        text = linecache.getline(file, number).strip()
        return cls(file, number, text if len(text) <= WIDTH else f"{text[:WIDTH]}...")

    def __str__(self) -> str:
        place = f"{self.file}:{self.number}"
        return printable(f"{place}: {self.text}" if self.text else place)


Origin = Line | tuple[CodeType, int] | None
"""A line, or Python code and the offset of an instruction, which are quicker to note."""


def line_of(origin: Origin) -> Line | None:
    if origin is None or isinstance(origin, Line):
        return origin
    code, offset = origin
    number = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return Line.read(code.co_filename, number or code.co_firstlineno)


Scope = tuple[Any, ...]
"""Empty or a function's key, then for each subgraph its owner's first output and its attribute."""

Place = tuple[Scope, str]
"""A node, by its scope and its first output."""


class Moves(NamedTuple):
    """Where the nodes of a model are after a change, and the new names of its values."""

    nodes: Mapping[Place, Place]
    names: Mapping[str, str]


Table = dict[Scope, dict[str, Origin]]

Way = Iterable[tuple[NodeProto, str | None]]
"""The nodes around one, outermost first, each with the subgraph's attribute or None for a call."""


class Origins:
    """The origins of one proto's nodes. `find` gives them, and is called when they are needed."""

    def __init__(self, model: ModelProto, find: Callable[[], Table] = dict) -> None:
        self._model, self.find = model, find
        self._positions: dict[int, list[Any]] = {}

    def lines(self) -> Table:
        """The table with lines in place of code, so that it can go to another process."""
        return {
            scope: {name: self._line(origin) for name, origin in origins.items()}
            for scope, origins in self.table.items()
        }

    @cached_property
    def table(self) -> Table:
        """Those of the nodes that the model has now, and of no others."""
        known, table = self.find(), Table()
        for scope, body in scopes(self._model):
            if found := _completed(body, known.get(scope, {})):
                table.setdefault(scope, {}).update(found)
        return table

    def moved(self, model: ModelProto) -> Origins:
        """For a changed model whose values have kept their names."""
        return Origins(model, self.find)

    def line(self, scope: Scope, node: NodeProto) -> Line | None:
        return self._line(self._origin(scope, node))

    def of_value(self, name: str) -> list[Line]:
        """The line that makes a value of the main graph."""
        return self.along((), *(n for n in self._model.graph.node if name in n.output))

    def along(self, way: Way, *nodes: NodeProto, scope: Scope = ()) -> list[Line]:
        """The lines of the nodes at the end of a way, then of those around, from the inside out."""
        lines = []
        for outer, attribute in way:
            lines.append(self.line(scope, outer))
            scope = (*scope, first_output(outer), attribute) if attribute else (callee_key(outer),)
        lines += (self.line(scope, node) for node in nodes)
        return list(dict.fromkeys(filter(None, reversed(lines))))

    def search(self, wanted: NodeProto) -> list[Line]:
        """The line of a node whose scope is not known, if no other could be meant."""
        key = wanted.op_type, wanted.input, wanted.output
        nodes = _scoped_nodes(self._model) if self.table else ()
        lines = {self.line(scope, n) for scope, n in nodes if (n.op_type, n.input, n.output) == key}
        return list(filter(None, lines)) if len(lines) == 1 else []

    def locate(self, problem: Problem) -> Problem:
        """The problem with the line of its node, or of the node whose result it declares."""
        lines = self._on_path(problem.path) if self.table else []
        return replace(problem, excerpt=format_lines(lines))

    def write_into(self, model: ModelProto) -> dict[str, list[Line]]:
        """Give the nodes of a copy of our proto names and lines. Returns the lines by the names."""
        names = Names(node.name for node in all_nodes(model))
        lines: dict[str, list[Line]] = {}
        for scope, node in _scoped_nodes(model):
            name = printable(str(first_output(node) or node.op_type))
            if line := self.line(scope, node):
                # That flavour of path takes either kind of slash.
                brief = line._replace(file=printable(PureWindowsPath(line.file).name))
                name += f"@{brief.file}:{brief.number}"
                if isinstance(doc := node.doc_string, str):
                    node.doc_string = f"{_IN_DOC.sub('', doc).rstrip()}\nat {brief}".lstrip("\n")
            if not node.name:
                node.name = names.fresh(name)
            if line:
                lines.setdefault(node.name, []).append(line)
        return lines

    def _origin(self, scope: Scope, node: NodeProto) -> Origin:
        return self.table.get(scope, {}).get(first_output(node))

    def _line(self, origin: Origin) -> Line | None:
        if origin is None or isinstance(origin, Line):
            return origin
        code, offset = origin
        if id(code) not in self._positions:  # Code may have a line for each node of a model.
            self._positions[id(code)] = [position[0] for position in code.co_positions()]
        number = self._positions[id(code)][offset // 2]
        return Line.read(code.co_filename, number or code.co_firstlineno)

    def _on_path(self, path: FieldPath) -> list[Line]:
        if len(path) < 3 or path[0] not in ("graph", "functions"):
            return []
        is_main = path[0] == "graph"
        body: Any = self._model.graph if is_main else self._model.functions[int(path[1])]
        scope: Scope = () if is_main else (function_key(body),)
        steps: list[Any] = list(path[1 if is_main else 2 :])
        way = []
        while steps[:1] == ["node"] and steps[4:5] in (["g"], ["graphs"]):
            attribute = body.node[steps[1]].attribute[steps[3]]
            way.append((body.node[steps[1]], attribute.name))
            if steps[4] == "g":
                body, steps = attribute.g, steps[5:]
            else:
                body, steps = attribute.graphs[steps[5]], steps[6:]
        match steps:
            case ["node", int(position), *_]:
                return self.along(way, body.node[position], scope=scope)
            case ["output" | "value_info" as field, int(position), *_]:
                value = getattr(body, field)[position]
                makers = (n for n in body.node if getattr(value, "name", value) in n.output)
                return self.along(way, *makers, scope=scope)
        return self.along(way, scope=scope)


def first_output(node: NodeProto) -> str:
    return next(filter(None, node.output[:]), "")


def scopes(model: ModelProto) -> Iterator[tuple[Scope, Body]]:
    """The main graph, the functions and all their subgraphs."""
    return ((scope, body) for scope, _, body in places(model))


def places(model: ModelProto) -> Iterator[tuple[Scope, FieldPath, Body]]:
    """`scopes`, each with its path in the proto."""
    pending: list[tuple[Scope, FieldPath, Body]] = [((), ("graph",), model.graph)]
    pending += (((function_key(f),), ("functions", i), f) for i, f in enumerate(model.functions))
    for scope, path, body in pending:  # It grows on the way.
        yield scope, path, body
        for position, node in enumerate(body.node):
            for attribute, inner, graph in _subgraphs(node) if node.attribute else ():
                inside = (*scope, first_output(node), attribute)
                pending.append((inside, (*path, "node", position, *inner), graph))


def format_lines(lines: Sequence[Line]) -> str:
    """The end of a message: a node's line, then those of the nodes around it."""
    return "".join(f"\n  {'from' if i else 'at'} {line}" for i, line in enumerate(lines))


def without_lines(message: str) -> str:
    return _IN_MESSAGE.sub("", message)


def _subgraphs(node: NodeProto) -> Iterator[tuple[str, FieldPath, GraphProto]]:
    for position, attribute in enumerate(node.attribute[:]):
        if attribute.type == attribute.GRAPH and attribute.HasField("g"):
            yield attribute.name, ("attribute", position, "g"), attribute.g
        elif attribute.type == attribute.GRAPHS:
            for index, graph in enumerate(attribute.graphs):
                yield attribute.name, ("attribute", position, "graphs", index), graph


def _scoped_nodes(model: ModelProto) -> Iterator[tuple[Scope, NodeProto]]:
    return ((scope, node) for scope, body in scopes(model) for node in body.node)


def _completed(body: Body, known: dict[str, Origin]) -> dict[str, Origin]:
    """With the lines that `debug=True` has written into the nodes."""
    nodes = body.node if known else (node for node in body.node if node.doc_string)
    found = {first_output(n): known.get(first_output(n)) or _written_line(n) for n in nodes}
    return {name: origin for name, origin in found.items() if origin}


def _written_line(node: NodeProto) -> Line | None:
    found = _IN_DOC.search(node.doc_string) if isinstance(node.doc_string, str) else None
    return Line(found[1], int(found[2]), found[3] or "") if found else None
