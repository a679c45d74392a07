"""Which item of a changed model each item of the original has become."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import Any

from onnx import FunctionProto, ModelProto, NodeProto

from modelkit.errors import FieldPath
from modelkit.protos.functions import function_key
from modelkit.protos.walk import Body, defined_names

_name = attrgetter("name")


class Counterparts:
    """Items are known by their names, and a node also by its operator and what it reads.

    If the change `keeps_meaning`, the node that now makes a value stands for the one that did.
    """

    def __init__(self, old: ModelProto, new: ModelProto, keeps_meaning: bool) -> None:
        self._keeps_meaning = keeps_meaning
        self._paths: dict[FieldPath, FieldPath] = {(): ()}
        self._header(old, new, (), ())
        self.names = self._body(old.graph, new.graph, ("graph",), ("graph",), {})
        """The new names of the main graph's values that were renamed."""
        for pair in self._pair(old, new, (), (), "functions", function_key):
            self._header(*pair)
            self._body(*pair, {})
        for index, infos in enumerate(zip(old.training_info, new.training_info, strict=False)):
            path = ("training_info", index)
            self._paths[path] = path
            for key in ("initialization", "algorithm"):
                first, second = (getattr(info, key) for info in infos)
                self._body(first, second, (*path, key), (*path, key), self.names)

    def path(self, old: FieldPath) -> FieldPath | None:
        """Where an item is now, or None if it has gone."""
        if old in self._paths:
            return self._paths[old]
        # A body, a function's name or a key of a header goes where its owner does.
        owner = self._paths.get(old[:-1]) if isinstance(old[-1], str) else None
        return None if owner is None else (*owner, old[-1])

    def _pair(
        self,
        old: Any,
        new: Any,
        source: FieldPath,
        target: FieldPath,
        field: str,
        key: Callable[[Any], Hashable],
        names: dict[str, str] | None = None,
    ) -> list[tuple[Any, Any, FieldPath, FieldPath]]:
        """Pair the items of a repeated field that have the same key, or its new name."""
        olds, news = getattr(old, field), getattr(new, field)
        waiting = _positions(map(key, news))
        pairs = []
        for index, item in enumerate(olds):
            name: Any = key(item)
            if found := waiting[(names or {}).get(name, name)]:
                position = found.popleft()
                paths = (*source, field, index), (*target, field, position)
                self._paths[paths[0]] = paths[1]
                pairs.append((item, news[position], *paths))
        return pairs

    def _header(self, old: Any, new: Any, source: FieldPath, target: FieldPath) -> None:
        self._pair(old, new, source, target, "opset_import", attrgetter("domain"))
        self._pair(old, new, source, target, "metadata_props", attrgetter("key"))

    def _body(
        self, old: Body, new: Body, source: FieldPath, target: FieldPath, outer: dict[str, str]
    ) -> dict[str, str]:
        self._paths[source] = target
        names = dict(outer)
        for index, position in self._nodes(old, new, names).items():
            paths = (*source, "node", index), (*target, "node", position)
            self._node(old.node[index], new.node[position], *paths, names)
        fields: dict[str, Callable[[Any], Hashable]] = {"value_info": _name}
        if isinstance(old, FunctionProto):
            fields |= {"input": str, "output": str}
            self._pair(old, new, source, target, "attribute", str)
            self._pair(old, new, source, target, "attribute_proto", _name)
        else:
            fields |= dict.fromkeys(["input", "output", "initializer"], _name)
            fields["sparse_initializer"] = attrgetter("values.name")
        for field, key in fields.items():
            self._pair(old, new, source, target, field, key, names)
        return names

    def _nodes(self, old: Body, new: Body, names: dict[str, str]) -> dict[int, int]:
        """Each node's new position. What that shows of renamed values is added to `names`."""
        before, after = set(defined_names(old)), set(defined_names(new))
        gone, fresh = before - after, after - before
        found: dict[int, int] = {}
        taken: set[int] = set()
        for key in self._node_keys():
            waiting = _positions((key(node, {}) for node in new.node), taken)
            for index, node in enumerate(old.node):
                if index not in found and (positions := waiting[key(node, names)]):
                    found[index] = position = positions.popleft()
                    taken.add(position)
                    operands = _operands(node, new.node[position])
                    names |= {was: now for was, now in operands if was in gone and now in fresh}
        return found

    def _node_keys(self) -> Iterator[Callable[[NodeProto, dict[str, str]], Hashable]]:
        """Ways to know a node, the surest first."""
        yield lambda node, _: (node.op_type, *node.output)
        yield lambda node, _: (node.op_type, node.name) if node.name else None
        if self._keeps_meaning:
            yield lambda node, _: next(filter(None, node.output), None)
        else:
            yield lambda node, names: (node.op_type, *(names.get(n, n) for n in node.input))

    def _node(
        self,
        old: NodeProto,
        new: NodeProto,
        source: FieldPath,
        target: FieldPath,
        names: dict[str, str],
    ) -> None:
        self._paths[source] = target
        for index in range(len(old.attribute) if self._keeps_meaning else 0):
            self._paths[*source, "attribute", index] = target  # Unless it is still an attribute.
        for was, now, here, there in self._pair(old, new, source, target, "attribute", _name):
            if was.HasField("g") and now.HasField("g"):
                self._body(was.g, now.g, (*here, "g"), (*there, "g"), names)
            for index, graphs in enumerate(zip(was.graphs, now.graphs, strict=False)):
                self._body(*graphs, (*here, "graphs", index), (*there, "graphs", index), names)


def _positions(keys: Iterable[Hashable], taken: Container[int] = ()) -> dict[Hashable, deque[int]]:
    """Where each key stands. None is no key."""
    positions: dict[Hashable, deque[int]] = defaultdict(deque)
    for position, key in enumerate(keys):
        if key is not None and position not in taken:
            positions[key].append(position)
    return positions


def _operands(old: NodeProto, new: NodeProto) -> Iterator[tuple[str, str]]:
    if old.op_type == new.op_type:
        yield from zip(old.input, new.input, strict=False)
        yield from zip(old.output, new.output, strict=False)
