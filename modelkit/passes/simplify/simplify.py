"""`mk.simplify`"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

from modelkit.errors import BuildError, BuildValueError, did_you_mean
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.evaluate import is_constant
from modelkit.graph.functions import drop_functions
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.graph.queries import annotation_parameters, is_output, operand, result
from modelkit.graph.write import needed
from modelkit.model import Model, ModelLike, as_model
from modelkit.passes.rules.driver import Proposal, rewritten
from modelkit.passes.rules.rules import RuleDriver

# Importing them fills STEPS, so the no-ops come first.
from modelkit.passes.simplify import MAX_GROWTH, NAMES, Name, affine, layout, no_ops  # noqa: F401
from modelkit.passes.simplify.disputed import may_be_disputed
from modelkit.passes.simplify.folding import Folder, Sizes, as_node, is_pure
from modelkit.passes.simplify.no_ops import (
    BOUNDING,
    RULES,
    Zeros,
    changes_scale,
    drop_unread_results,
)
from modelkit.passes.simplify.steps import STEPS, Knowledge, Step

_MAX_ROUNDS = 8
_SHUFFLING = {"Gather", "Reshape", "Slice", "Where"}


def simplify(
    model: ModelLike,
    *,
    skip: str | Iterable[str] = (),
    max_growth: int = MAX_GROWTH,
    progress: Callable[[str], object] | None = None,
) -> Model:
    """Make a model smaller without changing its results, beyond rounding, for any inputs.

    It folds constants and computations of sizes; removes dead nodes, no-ops, repeated nodes,
    duplicate weights, needless sequences and branches that cannot run; merges runs of Reshape,
    Transpose, Slice, Cast and Clip; and folds BatchNormalization, biases and padding into Conv and
    Gemm. Inputs, outputs, defaults, metadata, opsets and each random draw are kept. Simplifying the
    result changes nothing.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        skip: The simplifications to leave out, such as `"constant_folding"` or `"fuse_gemm"`.
            "Optimizing a model" in the manual lists their names.
        max_growth: The most bytes that folding one node may add to the model.
        progress: A function that is told each stage as it starts.

    Returns:
        A new model.

    Raises:
        BuildValueError: `skip` has an unknown name.
        CheckError: The model has a cycle.

    Example:
        >>> model = mk.trace(lambda x: x.Reshape([x.shape[0], 2, 3]) * 1, mk.float32["N", 6])
        >>> small = mk.simplify(model)
        >>> [node.op_type for node in small.proto.graph.node], *small.weights.values()
        (['Reshape'], array([0, 2, 3]))
        >>> [node.op_type for node in mk.simplify(model, skip="no_ops").proto.graph.node]
        ['Reshape', 'Mul']
    """
    if isinstance(max_growth, bool) or not isinstance(max_growth, int) or max_growth < 0:
        raise BuildValueError(f"max_growth is a number of bytes, not {max_growth!r}")
    skipped = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for name in (name for name in skipped if name not in NAMES):
        hint = did_you_mean(str(name), NAMES) or f"; the names are {', '.join(NAMES)}"
        raise BuildValueError(f"no simplification is named {name!r}{hint}")
    model, names = as_model(model), {name for name in NAMES if name not in skipped}
    for _ in range(_MAX_ROUNDS):
        model, drivers = rewritten(model, partial(Simplifier, names, max_growth, progress, set()))
        if len(drivers) < 2:  # A simpler function may tell its callers more.
            break
    return model


class Simplifier(RuleDriver):
    def __init__(
        self,
        names: set[Name],
        max_growth: int,
        progress: Callable[[str], object] | None,
        agreed: set[Hashable],
        draft: Draft,
    ) -> None:
        super().__init__(draft, [rule for name in RULES if name in names for rule in RULES[name]])
        self._names = names
        self._knowledge, self._folder = Knowledge(agreed), Folder(draft, max_growth)
        self._progress, self._passes = progress, 0

    def run(self) -> None:
        super().run()
        if "dead_code" in self._names and self.draft.functions and not self.draft.function:
            drop_functions(self.draft, list(self.draft.functions))

    def enter(self, block: Block) -> None:
        if block.parent is None:
            self._sizes, self._zeros = Sizes(), Zeros(self.draft)
            self._first: dict[Hashable, Node] = {}
            self._passes += 1
            if self._progress:
                self._progress(f"Simplifying {block.name}, pass {self._passes}")
        if "dead_code" in self._names:
            self.changes += edit.drop_unused(block, annotation_parameters(block))
        if "shared_constants" in self._names:
            self.changes += self._folder.pool(block)
        for slot in block.inputs:
            self._knowledge.name_sizes(slot)

    def prepare(self, node: Node) -> bool:
        if not super().prepare(node):
            return False
        if node.key == ("", "If", "") and "dead_code" in self._names:
            self.changes += drop_unread_results(node)
        return self._knowledge.update(node)

    def propose(self, node: Node) -> Proposal | None:
        if node.key == ("", "Constant", ""):
            is_on = "shared_constants" in self._names
            return Proposal([self._folder.literal(node)]) if is_on else None
        if node.key == ("", "Identity", ""):
            if "no_ops" not in self._names:
                return None
            stored = is_output(result(node)) and self._try(_as_constant_node, node)
            return stored or Proposal([operand(node)])
        for name, attempt in self._attempts(node):
            if (name is None or name in self._names) and (proposal := self._try(attempt, node)):
                return proposal
        self._sizes.note(node)
        return None

    def _attempts(self, node: Node) -> Iterator[tuple[Name | None, Step]]:
        is_of_constants = all(map(is_constant, node.reads()))
        yield "constant_folding" if is_of_constants else "shape_folding", self._sizes.known
        yield "common_subexpressions", self._repeated
        if is_of_constants:
            yield "constant_folding", self._folder.fold
        is_standard = not node.domain and node.key not in self.draft.functions
        if is_standard and not node.references and node.operator:
            if node.op_type in ("Add", "Sub"):
                yield "no_ops", self._zeros.plus_zero
            yield from STEPS.get(node.op_type, ())
            if node.op_type in _SHUFFLING:
                yield "shape_folding", self._sizes.gathered
            if self._rules_at(node) and not changes_scale(node):
                yield None, self._by_rule  # It has only the rules that are not skipped.
            if node.op_type in BOUNDING:
                yield "merge_clips", self._zeros.one_clip

    def _by_rule(self, node: Node) -> Sequence[Slot | None] | None:
        proposal = super().propose(node)
        if proposal is None:
            return None
        # A pattern's number matches what the engine computes, even from a node that did not fold.
        computed, _ = needed(filter(is_constant, node.reads()))
        is_agreed = all(self._knowledge.update(n) and not may_be_disputed(n) for n in computed)
        return proposal.slots if is_agreed else None

    def _try(self, attempt: Step, node: Node) -> Proposal | None:
        try:
            found = self.draft.journal.attempt(attempt, node)
        except BuildError:  # An old opset lacks the operator that would do, for this type.
            return None
        slots = [found] if isinstance(found, Slot) else found or ()
        for old, new in zip(node.outputs, slots, strict=False) if any(slots) else ():
            if old and new and old.uses:
                return Proposal(slots)
        return None

    def _repeated(self, node: Node) -> Sequence[Slot | None] | None:
        if node.bodies:
            return None
        is_pair = len(node.inputs) == 2 and self.draft.opset >= 7
        commutes = is_pair and node.traits.commutative and not node.traits.orders_zeros
        inputs = frozenset(node.inputs) if commutes else tuple(node.inputs)
        settings = frozenset(node.references or node.attributes)
        key = node.key, inputs, settings, *map(bool, node.outputs)
        first = self._first.get(key)
        if first and first.is_alive and node.block.sees(result(first)) and is_pure(node):
            return first.outputs
        self._first[key] = node
        return None


def _as_constant_node(identity: Node) -> Slot | None:
    return as_node(operand(identity), identity.block)
