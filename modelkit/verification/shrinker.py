"""The search for the smallest model that still fails a test."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from onnx import NodeProto

from modelkit.errors import ModelkitError
from modelkit.infer.check import find_problems
from modelkit.model import Model
from modelkit.protos.walk import all_nodes, producers, used_names
from modelkit.verification import pieces
from modelkit.verification.example import with_example
from modelkit.verification.pieces import Recording, outputs_of, size_of_model

_FEW_ELEMENTS = 16


class Shrinker:
    """Holds the smallest failing model so far. `progress` is told of each that is smaller."""

    def __init__(
        self, fails: Callable[[Model], object], progress: Callable[[Model], object] | None = None
    ) -> None:
        self._fails, self._progress = fails, progress or (lambda _: None)

    def start(self, model: Model, feeds: Mapping[str, Any]) -> bool:
        """Whether the whole model fails on these feeds. An error in the test is the caller's."""
        self.best = pieces.with_defaults(model, feeds)
        return bool(self._fails(self.best))

    def shrink(self, suspect: str | None = None) -> Model:
        """`suspect` names a value near the failure, which saves trying the model's large parts."""
        if suspect:
            self._close_in(Recording(self.best), suspect)
        before = None
        while before != (before := size_of_model(self.best)):
            recording = self._drop_nodes()
            if self._open_up(recording):
                before = None
                continue
            self._bypass_nodes()
            self._halve_tensors()
        self._take(pieces.without_trimmings(self.best))
        return with_example(self.best, {})

    def _take(self, candidate: Model) -> bool:
        try:
            if not self._fails(candidate):
                return False
        except Exception:  # The test may read a value that is gone, for one.
            return False
        self.best = candidate
        self._progress(candidate)
        return True

    def _take_smaller(self, candidates: Iterable[Model], *, sound_only: bool = False) -> bool:
        """A candidate that a change has broken would fail for another reason."""
        size = size_of_model(self.best)
        problems, runs = _health(self.best) if sound_only else (0, False)
        for candidate in candidates:
            if size_of_model(candidate) >= size:
                continue
            if sound_only and ((health := _health(candidate))[0] > problems or health[1] < runs):
                continue
            if self._take(candidate):
                return True
        return False

    def _close_in(self, recording: Recording, suspect: str) -> None:
        """Try ever more of the nodes that lead to the suspect, nearest first."""
        makers = producers(recording.nodes)
        order = [makers[suspect]] if suspect in makers else []
        seen = set(order)
        for place in order:
            found = {makers[k] for k in used_names(recording.nodes[place]) if k in makers} - seen
            order += sorted(found)
            seen |= found
        counts = (2**power for power in range(1, len(order).bit_length() + 1))
        parts = ([recording.nodes[place] for place in sorted(order[:count])] for count in counts)
        self._take_smaller(map(recording.part, parts))

    def _drop_nodes(self) -> Recording:
        """Drop runs of nodes, first long ones and then ever shorter."""
        recording = Recording(self.best)
        nodes: list[NodeProto] = recording.nodes
        length = len(nodes)
        while length > 1:
            length = (min(length, len(nodes)) + 1) // 2
            for start in reversed(range(0, len(nodes), length)):
                rest = nodes[:start] + nodes[start + length :]
                if rest and self._take_smaller([recording.part(rest)]):
                    nodes = rest
        recording.nodes = nodes
        self._take_smaller([recording.part(nodes)])  # It may have had weights that nothing reads.
        return recording

    def _open_up(self, recording: Recording) -> bool:
        """Bring the nodes of a function or a subgraph into the main graph."""
        if self.best.bundle.proto.functions:
            with suppress(ModelkitError):
                inlined = self.best.inline_functions()
                if not inlined.bundle.proto.functions and self._take(inlined):
                    return True
        return self._take_smaller(recording.subgraphs_alone())

    def _bypass_nodes(self) -> None:
        """Join what lies on either side of a node, for failures that need the two connected."""
        for place in reversed(range(_count(self.best))):
            if place < _count(self.best) > 1:
                self._take_smaller(pieces.bypassed(self.best, place), sound_only=True)

    def _halve_tensors(self) -> None:
        stuck: set[int] = set()
        while size_of_model(self.best)[2] > _FEW_ELEMENTS:
            size = next((n for n in pieces.sizes_in_tensors(self.best) if n not in stuck), None)
            if size is None:
                return
            if not self._take_smaller(pieces.halved(self.best, size), sound_only=True):
                stuck.add(size)


def same_words(first: str, second: str) -> bool:
    """Whether the second error says nothing that the first did not, but for names and numbers."""

    def words(message: str) -> set[str]:
        plain = re.sub(r"""'[^']*'|"[^"]*"|tensor\(\w+\)""", " ", message.partition("\n")[0])
        return set(re.findall(r"[A-Za-z_]{2,}", plain))

    return bool(second) and words(second) <= words(first)


def _count(model: Model) -> int:
    return sum(1 for _ in all_nodes(model.bundle.proto.graph))


def _health(model: Model) -> tuple[int, bool]:
    return len(find_problems(model.bundle)), outputs_of(model) is not None
