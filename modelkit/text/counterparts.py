"""Which item of a changed model each item of the original has become."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from onnx import FunctionProto, ModelProto, NodeProto

from modelkit.errors import FieldPath
from modelkit.protos.functions import function_key
from modelkit.protos.origins import Moves, first_output, places
from modelkit.protos.walk import Body

_name = attrgetter("name")


class Counterparts:
    """The graph that made the change says where nodes went. Other items are known by their names.

    Without `moves`, and in a function that is still there, a node is where it was.
    """

    def __init__(self, old: ModelProto, new: ModelProto, moves: Moves | None) -> None:
        self._names = moves.names if moves else {}
        self._paths: dict[FieldPath, FieldPath] = {(): ()}
        self._header(old, new, (), ())
        self._body(old.graph, new.graph, ("graph",), ("graph",))
        for pair in self._pair(old, new, (), (), "functions", function_key):
            self._header(*pair)
            self._body(*pair)
        now = {place: found for place, *found in _nodes(new)}
        for place, path, node in _nodes(old):
            stays = not moves or (place[0] and isinstance(place[0][0], tuple) and place in now)
            if found := now.get(place if stays or not moves else moves.nodes.get(place)):
                self._node(node, found[1], path, found[0])
        for index, infos in enumerate(zip(old.training_info, new.training_info, strict=False)):
            path = ("training_info", index)
            self._paths[path] = path
            for key in ("initialization", "algorithm"):
                (was, is_now), inner = [getattr(info, key) for info in infos], (*path, key)
                self._body(was, is_now, inner, inner)
                for pair in self._pair(
                    was, is_now, inner, inner, "node", first_output, self._names
                ):
                    self._node(*pair)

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
        names: Mapping[str, str] | None = None,
    ) -> list[tuple[Any, Any, FieldPath, FieldPath]]:
        """Pair the items of a repeated field that have the same key, or its new name."""
        olds, news = getattr(old, field), getattr(new, field)
        waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for position, item in enumerate(news):
            waiting[key(item)].append(position)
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

    def _body(self, old: Body, new: Body, source: FieldPath, target: FieldPath) -> None:
        self._paths[source] = target
        fields: dict[str, Callable[[Any], Hashable]] = {"value_info": _name}
        if isinstance(old, FunctionProto):
            fields |= dict.fromkeys(["input", "output", "attribute"], str) | {
                "attribute_proto": _name
            }
        else:
            fields |= dict.fromkeys(["input", "output", "initializer"], _name)
            fields["sparse_initializer"] = attrgetter("values.name")
        for field, key in fields.items():
            names = None if isinstance(old, FunctionProto) else self._names
            self._pair(old, new, source, target, field, key, names)

    def _node(self, old: NodeProto, new: NodeProto, source: FieldPath, target: FieldPath) -> None:
        self._paths[source] = target
        for index in range(len(old.attribute)):
            self._paths[*source, "attribute", index] = target  # Unless it is still an attribute.
        for was, now, here, there in self._pair(old, new, source, target, "attribute", _name):
            if was.HasField("g") and now.HasField("g"):
                self._body(was.g, now.g, (*here, "g"), (*there, "g"))
            for index, graphs in enumerate(zip(was.graphs, now.graphs, strict=False)):
                self._body(*graphs, (*here, "graphs", index), (*there, "graphs", index))


def _nodes(model: ModelProto) -> Iterator[tuple[Any, Any, Any]]:
    """Each node, with its place and its path."""
    for scope, path, body in places(model):
        for position, node in enumerate(body.node):
            yield (scope, first_output(node)), (*path, "node", position), node
