"""A model's comments, kept beside its proto by item, so that they outlast changes."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from google.protobuf.message import Message
from onnx import FunctionProto, ModelProto, NodeProto

from modelkit.errors import FieldPath
from modelkit.protos.functions import function_key
from modelkit.protos.origins import Moves, first_output, places
from modelkit.protos.walk import Body, defined_names
from modelkit.text import examples
from modelkit.text.layout import BLANK, Comment
from modelkit.text.read_lists import Spans
from modelkit.text.scanner import Document, Token, tokens

# Which item of a changed model each item of the original has become.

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


# A model's comments, held beside its proto by item, so that they outlast changes to it.


class Around(NamedTuple):
    """An item's comments. Those of a body lie inside its braces, before and after its nodes."""

    before: list[Comment]
    after: list[Comment]


ByPath = dict[FieldPath, Around]
ByIdentity = dict[tuple[Any, ...], tuple[Message, Around]]
"""By the `id` of a message, then any field and index. Holding the message keeps its `id`."""


class Comments:
    """The comments of one proto. `find` gives them, and is called when they are first needed."""

    def __init__(self, model: ModelProto, find: Callable[[], ByPath]) -> None:
        self._model = model
        self._find = find

    @cached_property
    def _by_path(self) -> ByPath:
        return self._find()

    def __reduce__(self) -> tuple[Any, ...]:
        return Comments, (self._model, self._by_path.copy)

    def by_identity(self, model: ModelProto) -> ByIdentity:
        """For printing `model`, which has the same items in the same places as our own."""
        found: ByIdentity = {}
        for path, around in self._by_path.items():
            part: Any = model
            message: Message = model
            rest = path
            for position, step in enumerate(path):
                part = part[step] if isinstance(step, int) else getattr(part, step)
                if isinstance(part, Message):
                    message, rest = part, path[position + 1 :]
            found[id(message), *rest] = message, around
        return found

    def moved(self, model: ModelProto, moves: Moves | None = None) -> Comments:
        """For a changed model: those of the items that remain."""
        move = Counterparts(self._model, model, moves).path
        editor = _ExampleEditor(self._model, model, moves.names if moves else {})
        carried: ByPath = defaultdict(lambda: Around([], []))
        homeless: list[Comment] = []
        for path, (before, after) in self._by_path.items():
            if (target := move(path)) is None:
                # An example is the model's, wherever it stood.
                for paragraph in filter(_has_example, _paragraphs([*before, BLANK, *after])):
                    homeless += [BLANK, *editor.edited(paragraph)]
            elif len(target) < len(path):  # An attribute's, which its node now has.
                carried[target].before.extend(Comment(c.text) for c in [*before, *after] if c.text)
            else:
                carried[target].before.extend(editor.edited(before))
                carried[target].after.extend(editor.edited(after))
        if homeless:
            carried[()].after[:0] = [*homeless, BLANK]
        return Comments(model, dict(carried).copy)


def _paragraphs(comments: list[Comment]) -> Iterator[list[Comment]]:
    """Runs of comments, and the runs of blank lines between them."""
    return (list(run) for _, run in groupby(comments, lambda comment: bool(comment.text)))


def _has_example(paragraph: list[Comment]) -> bool:
    return any(map(examples.is_example_line, paragraph))


class _ExampleEditor:
    """Makes examples follow new names, and drops what they say about values that have gone."""

    def __init__(self, old: ModelProto, new: ModelProto, names: Mapping[str, str]) -> None:
        def now(values: Any) -> set[str]:
            return {names.get(name, name) for name in values}

        self._names = names
        inputs = {value.name for value in new.graph.input}
        self._needed = inputs - {tensor.name for tensor in new.graph.initializer}
        self._gone = {
            examples.GIVEN: now(value.name for value in old.graph.input) - inputs,
            examples.EXPECTED: now(defined_names(old.graph)) - set(defined_names(new.graph)),
        }
        self._lost_outputs = self._gone[examples.EXPECTED] & now(v.name for v in old.graph.output)

    def edited(self, comments: list[Comment]) -> list[Comment]:
        return [
            comment
            for paragraph in _paragraphs(comments)
            for comment in (self._example(paragraph) if _has_example(paragraph) else paragraph)
        ]

    def _example(self, paragraph: list[Comment]) -> list[Comment]:
        kept: list[Comment] = []
        named: dict[str, set[str]] = {examples.GIVEN: set(), examples.EXPECTED: set()}
        for first, *rest in examples.statements(paragraph):
            if (old := examples.name_in(first)) is not None:
                name, mark = self._names.get(old, old), first.text[:2]
                named[mark].add(name)
                if name in self._gone[mark]:
                    continue
                first = first if name == old else examples.renamed(first, name)
            kept += [first, *rest]
        given, expected = named.values()
        cannot_run = given & self._gone[examples.GIVEN] and self._needed - given
        # Without an expected value, it may expect an error from a node that has gone.
        is_moot = expected <= self._gone[examples.EXPECTED] if expected else self._lost_outputs
        if cannot_run or is_moot:
            last = max(
                i for i, comment in enumerate(paragraph) if examples.is_example_line(comment)
            )
            return paragraph[last + 1 :]
        return kept


def find_comments(document: Document, spans: Spans) -> ByPath:
    """Each comment with its item. One in the middle of an item goes above it."""
    stream = list(tokens(document))
    if not any(isinstance(element, Comment) for element in stream):
        return {}
    found = _Finder(spans)
    last, gap = Token("", -1), list[Comment]()
    for element in stream:
        if isinstance(element, Comment):
            gap.append(element)
            continue
        if gap:
            found.add(last, gap, element)
        elif element.line_feeds > 1 and element.start in found.starts and last.text:
            found.by_path[found.starts[element.start]].before.append(BLANK)
        if element.is_annotation:  # It may end with a comment.
            inner = tokens(Document(element.text[2:]))
            ends = [Comment(end.text) for end in inner if isinstance(end, Comment)]
            if ends:
                found.by_path[found.around(element.start)].before.extend(ends)
        last, gap = element, []
    return dict(found.by_path)


class _Finder:
    def __init__(self, spans: Spans) -> None:
        self.by_path: ByPath = defaultdict(lambda: Around([], []))
        bodies = {path: span for path, span in spans.items() if path[-1:] == ("node",)}
        self._openings = {start: path for path, (start, _) in bodies.items()}
        self._closings = {stop: path for path, (_, stop) in bodies.items()}
        # An item is recorded after those inside it, so the outermost one takes an offset.
        self._spans = {path: span for path, span in spans.items() if path not in bodies}
        self.starts = {start: path for path, (start, _) in self._spans.items()}
        self._stops = {stop: path for path, (_, stop) in self._spans.items()}
        self._sorted_starts = sorted(self.starts)

    def add(self, last: Token, gap: list[Comment], following: Token) -> None:
        """Place the comments between two tokens."""
        ended = self._stops.get(last.start if last.text == "," else following.start)
        begun = self.starts.get(following.start)
        if gap[0].is_trailing and ended:
            self.by_path[ended].after.append(gap.pop(0))
        elif gap[0].is_trailing and last.start in self._openings:
            self.by_path[self._openings[last.start]].before.append(gap.pop(0))
        if not gap:
            return
        if not last.text:
            self.by_path[()].before.extend(gap)
        elif not following.text:
            self.by_path[()].after.extend(gap)
        elif begun:
            self.by_path[begun].before.extend(gap)
        elif following.start in self._closings:
            self.by_path[self._closings[following.start]].after.extend(gap)
        elif ended:
            self.by_path[ended].after.extend(gap)
        else:
            self.by_path[self.around(last.start)].before.extend(Comment(c.text) for c in gap)

    def around(self, offset: int) -> FieldPath:
        """The innermost item that holds an offset."""
        index = bisect_right(self._sorted_starts, offset)
        path = self.starts[self._sorted_starts[index - 1]] if index else ()
        while path and not (path in self._spans and offset < self._spans[path][1]):
            path = path[:-1]
        return path
