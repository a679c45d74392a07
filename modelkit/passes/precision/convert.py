"""`mk.with_precision`: convert, measure, and widen what causes the error."""

from __future__ import annotations

import fnmatch
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from numbers import Real
from typing import Any

from onnx import TensorProto

from modelkit.errors import (
    BuildTypeError,
    BuildValueError,
    VerificationError,
    did_you_mean,
    printable,
)
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, element_of, label, node_is_random, operand
from modelkit.graph.write import needed
from modelkit.model import Model, ModelLike, as_model, open_graph
from modelkit.ops.schemas import operator_history
from modelkit.passes.planning import flattened, listed_feeds, require_no_new_faults, running
from modelkit.passes.precision.errors import Excess, Reference
from modelkit.passes.precision.needs import Needs, is_weight
from modelkit.passes.precision.retyping import Retyping, Rounder
from modelkit.passes.rules.driver import Driver, rewritten
from modelkit.protos.elements import DTYPES, element_code
from modelkit.protos.types import has_kind
from modelkit.protos.walk import all_nodes, value_names
from modelkit.verification.runs import with_seeds

TOLERANCE = 0.01

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_BFLOAT16_OPSET = 13
_LISTED = 5
_DEPTHS = (0, 1, 2, 4, 8)
_MARGIN = 2
"""For the sake of other inputs, nodes are widened until the error is so many times too small."""


def with_precision(
    model: ModelLike,
    dtype: Any,
    *,
    tolerance: float | None = TOLERANCE,
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    keep: str | Iterable[str] = (),
    keep_io: bool = True,
    progress: Callable[[str], object] | None = None,
) -> Model:
    """Store the weights and compute in another float type, as far as a tolerance allows.

    Both models are run on the engine, which rounds after each node. The nodes that cause the error
    keep their type, until each output is within the tolerance. Functions are inlined.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        dtype: `mk.float16`, `mk.bfloat16` or `mk.float32`.
        tolerance: The relative error that each output may have. With None nothing is measured,
            for a model that the engine cannot run.
        inputs: A list of typical feed dicts. Without it they are generated, from tiny values up
            to a few hundred.
        keep: Names of values, nodes or operators that keep their type, or patterns like `"*norm*"`.
        keep_io: Whether the model's inputs and outputs keep their types.
        progress: A function that is told each stage as it starts.

    Returns:
        A new model.

    Raises:
        VerificationError: The tolerance cannot be met. The node at fault is named.
        BuildValueError: The type is none of the three or needs a later opset, or nothing has a
            name in `keep`.
        RunError: The model cannot be run.

    Example:
        >>> model = mk.trace(lambda x: x @ np.ones((400, 2), np.float32), mk.float32["N", 400])
        >>> [str(w.dtype) for w in mk.with_precision(model, mk.float16).weights.values()]
        ['float16']
    """
    original, element = as_model(model), element_code(dtype)
    if element not in (*_HALVES, _FLOAT):
        raise BuildValueError(
            f"the precision is float16, bfloat16 or float32, not {DTYPES[element]}"
        )
    if element == TensorProto.BFLOAT16 and original.opsets.get("", 99) < _BFLOAT16_OPSET:
        raise BuildValueError(f"bfloat16 needs opset {_BFLOAT16_OPSET}; use with_opset first")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise BuildValueError(f"the tolerance is a number above 0, or None, not {tolerance!r}")
    flat, given = (
        flattened(original, "with_precision"),
        None if inputs is None else listed_feeds(inputs),
    )
    kept = _kept_names(original, flat, [keep] if isinstance(keep, str) else list(keep))
    conversion = _Conversion(element, kept, keep_io)
    if element == _FLOAT:  # What is widened loses nothing.
        flat = conversion.applied(flat, _HALVES)
    sources = {*_HALVES, _FLOAT, _DOUBLE} - {element} if element in _HALVES else {_DOUBLE}
    converted = conversion.applied(flat, sources)
    if tolerance is not None and conversion.narrowed:
        with running("with_precision", "give inputs on which it runs, or tolerance=None"):
            search = _Search(flat, conversion, sources, tolerance, progress or (lambda _: None))
            converted = search.run(converted, given)
    for note in conversion.notes:
        warnings.warn(printable(note), stacklevel=2)
    return converted


class _Conversion:
    """The settings of one call, and what has been found to need its type."""

    def __init__(self, element: int, kept: set[str], keep_io: bool) -> None:
        self.rounder, self.keep_io, self._kept = Rounder(element), keep_io, kept
        self.wide: set[str] = set()
        """The weights that keep their type, and the values whose nodes do."""
        self.narrowed: set[str] = set()
        """The values that the last conversion made or read in the new type."""
        self.notes: list[str] = []

    def applied(self, model: Model, sources: Collection[int]) -> Model:
        return rewritten(model, lambda draft: _Converter(draft, partial(self._apply, sources)))[0]

    def _apply(self, sources: Collection[int], draft: Draft) -> None:
        root = draft.root
        nodes = list(root.all_nodes())
        for node in nodes:
            _to_plain_cast(node)
        slots = [slot for block in root.all_blocks() for slot in block.loaded.values()]
        retyping = Retyping(root, sources, self.rounder)
        if _DOUBLE in sources:
            needs = Needs(root, self.rounder.element)
            retyping.staying |= needs.nodes
            for slot in needs.values:
                retyping.keep(slot)
            for slot in (*needs.made, *(slot for slot in slots if slot.name in self.wide)):
                retyping.keep_made(slot)
        self._keep_named(retyping, nodes, slots)
        free = [slot for slot in root.inputs if not draft.is_constant(slot)]
        ports = [
            s for s in (*free, *(out.slot for out in root.outputs)) if element_of(s) in sources
        ]
        if self.keep_io:
            retyping.fixed.update(free, (output.slot for output in root.outputs))
            names = [slot.name for slot in ports if slot in free and slot.tensor is not None]
            note = "inputs keep their types, and so do their defaults"
        else:
            retyping.fixed -= {s for s in ports if s.name in self.wide - self._kept}
            names = sorted({slot.name for slot in retyping.fixed.intersection(ports)} - self._kept)
            note = "these inputs and outputs need their types"
        self.notes = [f"{note}: {_listing(names)}"] if names else []
        self.narrowed = {slot.name for slot in retyping.apply()}
        require_no_new_faults(draft)

    def _keep_named(self, retyping: Retyping, nodes: list[Node], slots: list[Slot]) -> None:
        for node in nodes:
            if node.name in self._kept or node.op_type in self._kept:
                inner = (other for body in node.bodies for other in body.all_nodes())
                retyping.staying.update([node], inner)
        for slot in slots:
            if slot.name in self._kept:
                if slot.node and slot.node.op_type != "Constant":
                    retyping.keep_made(slot)
                else:
                    retyping.keep(slot)


class _Converter(Driver):
    """Types are decided for the whole graph at once, so no node is offered by itself."""

    def __init__(self, draft: Draft, convert: Callable[[Draft], None]) -> None:
        super().__init__(draft)
        self._convert = convert

    def run(self) -> None:
        self._convert(self.draft)


class _Search:
    """Widens ever more of a model, the likeliest causes of its error first."""

    def __init__(
        self,
        model: Model,
        conversion: _Conversion,
        sources: Collection[int],
        tolerance: float,
        progress: Callable[[str], object],
    ) -> None:
        self._model, self._conversion, self._sources = model, conversion, sources
        self._tolerance, self._progress = tolerance, progress
        self._root = open_graph(model).root
        nodes = self._root.all_nodes()
        self._random = [
            node.first_name for node in nodes if node.traits.may_be_random and node_is_random(node)
        ]

    def run(self, converted: Model, given: list[Mapping[str, Any]] | None) -> Model:
        conversion, element = self._conversion, self._conversion.rounder.element
        self._progress("Running the original")
        # The two models draw the same random numbers while they are compared.
        model = with_seeds(self._model, self._random) if self._random else self._model
        reference = Reference(model, given, element, conversion.keep_io)
        conversion.wide, narrowed = reference.unfit(), conversion.narrowed
        if conversion.wide & narrowed or self._random:
            converted = conversion.applied(model, self._sources)
        plans: dict[int, Iterator[set[str]]] = {}
        limit = self._tolerance / _MARGIN
        for number in count(1):
            self._progress(f"Measuring, round {number}")
            if (excess := reference.excess(converted, self._tolerance, limit)) is None:
                break
            if id(excess.trial) not in plans:
                own = reference.own_errors(excess.trial, narrowed, conversion.rounder, limit)
                plans[id(excess.trial)] = self._widenings(own, excess, limit == self._tolerance)
            more = next(
                (names for names in plans[id(excess.trial)] if names - conversion.wide), None
            )
            if more:
                conversion.wide |= more
                converted = conversion.applied(model, self._sources)
            elif limit < self._tolerance:
                limit, plans = self._tolerance, {}
            else:
                raise self._refusal(excess)
        return conversion.applied(self._model, self._sources) if self._random else converted

    def _widenings(
        self, own: Mapping[str, float], excess: Excess, with_weights: bool
    ) -> Iterator[set[str]]:
        """Ever larger sets of the values that lead to the outputs which are out of tolerance."""
        ends = [output.slot for output in self._root.outputs if output.slot.name in excess.errors]
        nodes, sources = needed(ends)
        values = [slot for node in nodes for slot in node.outputs if slot]
        weights = {slot for slot in (*values, *sources) if is_weight(slot)}
        ranked = sorted({*values, *weights}, key=lambda s: (-own.get(s.name, 0), s.name))
        suspects = [s for s in ranked if own.get(s.name, 0) > self._tolerance / _MARGIN]
        # A node that cancels digits, or takes a large angle, also needs exact inputs.
        found = set(suspects)
        for depth in range(_DEPTHS[-1] + 1):
            if depth in _DEPTHS:
                yield {slot.name for slot in found}
            before = {read for slot in found if slot.node for read in slot.node.needs()}
            found |= {slot for slot in before - weights if slot.node}
        groups = [[slot for slot in ranked if slot not in weights]]
        groups += [[slot for slot in ranked if slot in weights]] if with_weights else []
        for group in groups:
            for end in (4**power for power in range(len(group).bit_length() // 2 + 2)):
                yield {slot.name for slot in group[:end]}

    def _refusal(self, excess: Excess) -> VerificationError:
        """Only the new type of an input or an output is left to blame."""
        name, error = max(excess.errors.items(), key=lambda item: item[1])
        node, dtype = self._root.loaded[name].node, DTYPES[self._conversion.rounder.element]
        maker = f", made by {label(node)}," if node else ""
        probe = f" on {excess.trial.probe.description}" if excess.trial.probe else ""
        return VerificationError(
            printable(
                f"'{name}'{maker} has a relative error of {error:.2g}{probe}, above the tolerance "
                f"of {self._tolerance:g}, though only inputs and outputs are left in {dtype}; "
                "name those in keep, or leave keep_io on"
            )
        )


def _to_plain_cast(node: Node) -> None:
    """A CastLike would follow its second input, whose type may change when its own must not."""
    if node.key == ("", "CastLike", "") and has_kind((like := operand(node, 1)).fact.type, "f"):
        edit.become(node, "Cast", node.inputs[:1], to=element_of(like), **attributes_of(node))


def _kept_names(original: Model, flat: Model, keep: list[str]) -> set[str]:
    """The names to keep. A call of a function stands for all the values that it computes."""
    proto = original.bundle.proto
    outer, inlined = value_names(proto.graph), list(all_nodes(flat.bundle.proto))
    known = {name for _, name in operator_history()} | value_names(flat.bundle.proto)
    for node in (*all_nodes(proto.graph), *inlined):
        known |= {node.name, node.op_type}
    known -= {""}
    for name in keep:
        if not isinstance(name, str):
            raise BuildTypeError(f"keep is a list of names, not of {type(name).__name__}")
        if name not in known and not fnmatch.filter(known, name):
            problem = f"no value, node or operator is named '{printable(name)}'"
            raise BuildValueError(problem + did_you_mean(name, map(str, known)))
    kept = {*keep, *(found for name in set(keep) - known for found in fnmatch.filter(known, name))}
    functions = {function.name for function in proto.functions}
    calls = (node for node in all_nodes(proto.graph) if node.op_type in functions)
    pending = [
        name
        for call in calls
        if kept & {call.name, call.op_type, *call.output}
        for name in call.output
    ]
    sources = {name: node.input for node in inlined for name in node.output} if pending else {}
    while pending:
        kept.add(name := pending.pop())
        pending += set(sources.get(name, ())) - outer - kept
    return kept - {""}


def _listing(items: list[str]) -> str:
    rest = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + rest
