"""A model's comments, held beside its proto by item, so that they outlast changes to it."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from google.protobuf.message import Message
from onnx import ModelProto

from modelkit.errors import FieldPath
from modelkit.protos.origins import Moves
from modelkit.protos.walk import defined_names
from modelkit.text import examples
from modelkit.text.counterparts import Counterparts
from modelkit.text.excerpts import Document
from modelkit.text.layout import BLANK, Comment
from modelkit.text.read_lists import Spans
from modelkit.text.tokens import Token, tokens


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
