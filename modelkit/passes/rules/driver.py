"""The one loop that rewrites a graph, and its run over a model and its functions."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from onnx import AttributeProto, FunctionProto

from modelkit.builder.graph import Graph
from modelkit.errors import BuildError
from modelkit.graph import edit, revision
from modelkit.graph.budget import Budget
from modelkit.graph.draft import Draft
from modelkit.graph.functions import Signature, open_function, replace_function, write_function
from modelkit.graph.inference import infer_until
from modelkit.graph.nodes import Block, Node, Slot, next_serial
from modelkit.graph.queries import is_output, label, result
from modelkit.graph.write import in_dependency_order, needed
from modelkit.infer.facts import Fact, map_sizes, merge
from modelkit.model import Model, open_graph
from modelkit.protos.functions import FunctionKey, callee_key, function_table
from modelkit.protos.types import Size, Type
from modelkit.protos.walk import all_nodes

MAX_PASSES = 100


class Proposal(NamedTuple):
    slots: Sequence[Slot | None]
    """What takes the place of each of a node's outputs. None leaves one as it is."""
    is_equal: bool = True
    """Whether they hold the same. If not, what follows is inferred again."""


class Driver:
    """Rewrites a main graph, or the body of a function as one call sees it. Subclasses propose.

    A node is offered after those that it reads from, and before the nodes in its bodies. New nodes
    are offered as soon as they are made. The passes go on until one changes nothing.
    """

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.graph = Graph.over(draft)
        self.changes = 0
        self.barred: Collection[str] = ()
        """The names of the values whose nodes are not offered."""
        self.log: dict[str, list[Hashable]] | None = None
        """If it is set, what took the place of each value, for comparing two calls."""
        self._mark = 0
        self._last = ""

    def propose(self, node: Node) -> Proposal | None:
        """Make the nodes that replace one. They go to its block, and are undone with None."""
        raise NotImplementedError

    def enter(self, block: Block) -> None:
        """Called in each pass before the nodes of a block are offered."""

    def prepare(self, node: Node) -> bool:
        """Called for each node in each pass. Says whether to offer it."""
        return any(slot.uses for slot in node.outputs if slot)

    def run(self) -> None:
        for _ in range(MAX_PASSES):
            before = self.changes
            self._sweep(self.draft.root)
            if self.changes == before:
                return
        raise BuildError(f"the model still changes after {MAX_PASSES} passes, last at {self._last}")

    def made(self) -> list[Node]:
        """The nodes that the proposal under way has made so far, in order."""
        made = []
        for block in self.draft.block.outward():
            for node in reversed(block.nodes):
                if node.serial < self._mark:
                    break
                made.append(node)
        return sorted(made, key=lambda node: node.serial)

    def _sweep(self, block: Block) -> None:
        with self.draft.inside(block):
            self.enter(block)
            block.nodes = list(in_dependency_order(block))
            pending = block.nodes[::-1]
            while pending:
                node = pending.pop()
                if node.is_alive:
                    pending += reversed(self._visit(node))

    def _visit(self, node: Node) -> list[Node]:
        """Returns the new nodes."""
        made = []
        if self.prepare(node) and result(node).name not in self.barred:
            if node.block is self.draft.block:
                made = self.draft.journal.attempt(self._offer, node)
            else:  # The builder has moved a computation of sizes out of a body.
                with self.draft.inside(node.block):
                    made = self.draft.journal.attempt(self._offer, node)
        for body in node.bodies if node.is_alive else ():
            self._sweep(body)
        return made

    def _offer(self, node: Node) -> list[Node]:
        journal = self.draft.journal
        self._mark, start = next_serial(), journal.mark()
        proposal = self.propose(node)
        given = zip(node.outputs, proposal.slots, strict=False) if proposal else ()
        pairs = [(old, new) for old, new in given if old and new and _gains(old, new)]
        if not proposal or not pairs:
            journal.undo(start)
            return []
        made = self.made()
        if self.log is not None:
            self.log.setdefault(result(node).name, []).append(_outline(made, pairs))
        for new_node in made:
            new_node.is_settled = True
        if proposal.is_equal:
            for old, new in pairs:
                self._put(old, new, is_equal=True)
        else:
            try:
                with revision.as_one(self.draft, f"{label(node)} cannot be replaced"):
                    for old, new in pairs:
                        self._put(old, new, is_equal=False)
            except BuildError as error:  # The hint is for someone who holds a `Graph`.
                raise BuildError(error.summary) from None
        edit.release(slot for new_node in made for slot in new_node.outputs if slot)
        self._name(made, node, pairs[0][1].node)
        self.changes += 1
        self._last = node.op_type
        for new_node in (made := self.made()):
            new_node.origin = node.origin
        return made

    def _put(self, old: Slot, new: Slot, *, is_equal: bool) -> None:
        """A value that is new takes the name of the one that it replaces."""
        block, is_new = old.block, new.is_generated and not new.uses
        if is_equal and (type := merge(old.fact.type, new.fact.type)):
            if is_new and new.node:
                new.fact = Fact(type, new.fact.values or old.fact.values)
            old.fact = new.fact  # What is known downstream stays true, so nothing is inferred.
        if was_output := is_output(old):
            new.is_generated |= edit.can_be_output(new, block)
        revision.replace(old, new, is_equal=is_equal)
        if is_new and new.block is block and not (was_output and block.owner is None):
            if is_equal and block.loaded.get(old.name) is old:
                block.loaded[old.name] = new
            self.draft.names.hand_over(old, new)

    def _name(self, made: list[Node], old: Node, maker: Node | None) -> None:
        """Hand on a node's name and notes. No two nodes of a graph may have one name."""
        if maker and maker in made and not old.is_alive:
            edit.take_notes(maker, old)
        for node in made:
            if name := node.name:
                node.name = ""
                with suppress(BuildError):
                    edit.set_name(node, name)


def _gains(old: Slot, new: Slot) -> bool:
    """An Identity that makes an output would only give way to another."""
    is_copy = old.node is not None and old.node.key == ("", "Identity", "") and is_output(old)
    stays = is_copy and old.node is not None and old.node.inputs[0] is new
    needs_copy = is_output(old) and not edit.can_be_output(new, old.block)
    is_possible = not needs_copy or (not stays and edit.can_copy(new))
    return bool(old.uses) and new is not old and is_possible


def _outline(made: list[Node], pairs: list[tuple[Slot, Slot]]) -> Hashable:
    """A change, in terms that do not depend on the names of the new values."""
    places = {slot: i for i, node in enumerate(made) for slot in node.outputs if slot}

    def spelt(slot: Slot | None) -> Hashable:
        if slot is not None and slot.tensor is not None:
            return slot.tensor.SerializeToString()
        return slot and places.get(slot, slot.name)

    nodes = [(node.key, tuple(node.attributes), *map(spelt, node.inputs)) for node in made]
    return *nodes, *(spelt(new) for _, new in pairs)


# Rewrite a model's local functions, in the ways that hold for every call of each.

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
            frozen.update(map(callee_key, all_nodes(function)))  # Those pass it on in their turn.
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


# Run a driver over a whole model: open it, rewrite its graph and functions, and build it.


def rewritten(model: Model, make_driver: Callable[[Draft], _D]) -> tuple[Model, list[_D]]:
    """The new model, with the driver of its main graph and that of each function that changed."""
    proto = model.bundle.proto
    is_trained = "ai.onnx.preview.training" in model.opsets and any(
        node.op_type == "Gradient" for node in all_nodes(proto)
    )
    if proto.training_info or is_trained:
        warnings.warn(
            "the model is left as it is: its training names inner values, and changes weights",
            stacklevel=3,
        )
        return model, []
    draft = open_graph(model)
    draft.allows_for_empty = draft.edits.is_edited = draft.edits.is_pass = True
    draft.budget = Budget()
    infer_until(draft)
    main = make_driver(draft)
    main.run()
    drivers = [main, *rewrite_functions(draft, make_driver)]
    if draft.lists_weights:
        _list_initializers(draft)
    main.graph._original = model
    return main.graph.build(), drivers


def _list_initializers(draft: Draft) -> None:
    """Before IR version 4, the inputs list the initializers. In a later one they are defaults."""
    root = draft.root
    used = needed([*(output.slot for output in root.outputs), *root.kept.values()])[1]
    stored = {slot for slot in used if slot.tensor is not None and slot.block is root}
    for slot in [slot for slot in root.inputs if slot.tensor is not None and slot not in stored]:
        del root.inputs[slot]
    for slot in sorted(stored - root.inputs.keys(), key=lambda slot: slot.serial):
        draft.add_input(slot)
