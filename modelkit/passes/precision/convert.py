"""`mk.with_precision`"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from onnx import TensorProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean, printable
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, element_of, operand, producer
from modelkit.model import Model, ModelLike, as_model
from modelkit.ops.schemas import operator_history
from modelkit.passes.planning import flattened, listed_feeds, require_no_new_faults
from modelkit.passes.precision.needs import Needs, is_quantization
from modelkit.passes.precision.ranges import Span, measure
from modelkit.passes.precision.retyping import Retyping
from modelkit.passes.rules.driver import Driver
from modelkit.passes.rules.models import rewritten
from modelkit.protos.elements import DTYPES, element_code
from modelkit.protos.names import value_names
from modelkit.protos.types import has_kind
from modelkit.protos.walk import all_nodes

_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_TARGETS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, _FLOAT)
_BFLOAT16_OPSET = 13
_LISTED = 5
_TABLES = ("Range", "EyeLike", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix")
"""Positions must be exact, and onnxruntime makes none of the others in a narrow type."""


def with_precision(
    model: ModelLike,
    dtype: Any,
    *,
    keep: str | Iterable[str] = (),
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    keep_io: bool = True,
) -> Model:
    """Store the weights and compute in another float type, wherever that is safe.

    Nodes keep their type if their operator needs it, if they compute sizes or scales, or if they
    depend on a constant that the new type cannot hold, which a warning names. Functions are
    inlined.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        dtype: `mk.float16`, `mk.bfloat16` or `mk.float32`.
        keep: Names of values, nodes or operators that keep their type.
        inputs: A list of typical feed dicts. The model is run on them, and the values that would
            overflow or vanish keep their type too.
        keep_io: Whether the model's inputs and outputs keep their types.

    Returns:
        A new model.

    Raises:
        BuildValueError: The type is none of the three or needs a later opset, or nothing has a
            name in `keep`.
        RunError: The model cannot be run on `inputs`.

    Example:
        >>> model = mk.trace(lambda x: x @ np.ones((4, 2), np.float32), mk.float32["N", 4])
        >>> [str(w.dtype) for w in mk.with_precision(model, mk.float16).weights.values()]
        ['float16']
    """
    original, element = as_model(model), element_code(dtype)
    if element not in _TARGETS:
        raise BuildValueError(
            f"the precision is float16, bfloat16 or float32, not {DTYPES[element]}"
        )
    if element == TensorProto.BFLOAT16 and original.opsets.get("", 99) < _BFLOAT16_OPSET:
        raise BuildValueError(f"bfloat16 needs opset {_BFLOAT16_OPSET}; use with_opset first")
    flat = flattened(original, "with_precision")
    kept = _kept_names(original, flat, [keep] if isinstance(keep, str) else list(keep))
    measured = {} if inputs is None else measure(flat, listed_feeds(inputs))
    result, drivers = rewritten(flat, lambda d: _Converter(d, element, kept, measured, keep_io))
    for driver in drivers:
        for note in driver.notes:
            warnings.warn(printable(note), stacklevel=2)
    return result


class _Converter(Driver):
    """Types are decided for the whole graph at once, so no node is offered by itself."""

    def __init__(
        self, draft: Draft, element: int, kept: set[str], measured: dict[str, Span], keep_io: bool
    ) -> None:
        super().__init__(draft)
        self._element, self._kept, self._measured, self._keep_io = element, kept, measured, keep_io
        self.notes: list[str] = []

    def run(self) -> None:
        root, element = self.draft.root, self._element
        nodes = list(root.all_nodes())
        for node in nodes:
            _spell_out_cast(node)
        slots = [slot for block in root.all_blocks() for slot in block.loaded.values()]
        sources = set(_TARGETS) - {element}
        # Among narrower floats, doubles are there on purpose.
        if not any(element_of(slot) in _TARGETS for slot in slots if slot.node is None):
            sources |= {_DOUBLE} if any(element_of(s) == _DOUBLE for s in root.inputs) else set()
        retyping = Retyping(root, sources, element)
        if element != _FLOAT or _DOUBLE in sources:
            needs = Needs(root, element, self._measured)
            for slot in needs.precise:
                retyping.keep(slot)
            for slot in needs.exact:
                retyping.keep_made(slot)
            retyping.staying.update(needs.readers, filter(_is_always_wide, nodes))
            self._report({s: n for s, n in needs.unfit.items() if element_of(s) in sources})
        self._keep_named(retyping, nodes, slots)
        free = [slot for slot in root.inputs if not self.draft.is_constant(slot)]
        if self._keep_io:
            retyping.fixed.update(free, (output.slot for output in root.outputs))
            if names := [s.name for s in free if s.tensor is not None and element_of(s) in sources]:
                self.notes.append(
                    f"inputs keep their types, and so do their defaults: {_listing(names)}"
                )
        else:
            ports = {s.name for s in retyping.fixed if _is_port(s) and element_of(s) in sources}
            if names := sorted(ports - self._kept):
                self.notes.append(f"these inputs and outputs need their types: {_listing(names)}")
        retyping.apply()
        require_no_new_faults(self.draft)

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

    def _report(self, unfit: dict[Slot, float]) -> None:
        if unfit:
            by_size = sorted(unfit, key=unfit.__getitem__, reverse=True)
            listed = _listing([f"{slot.name} (magnitude {unfit[slot]:.3g})" for slot in by_size])
            self.notes.append(
                f"these constants do not fit {DTYPES[self._element]}, so they keep their type, "
                f"as do the nodes that depend on their size: {listed}"
            )


def _is_always_wide(node: Node) -> bool:
    """A narrow uniform draw can round up to its bound, and a narrow scale moves every level."""
    is_random = node.traits.random
    if node.op_type.startswith("Scatter") and "reduction" in attributes_of(node):
        return attributes_of(node)["reduction"].s != b"none"  # onnxruntime has no narrow kernel.
    return is_random or is_quantization(node) or node.op_type in _TABLES or _is_quantized(node)


def _is_quantized(node: Node) -> bool:
    """Runtimes compute in integers what lies between DequantizeLinear and QuantizeLinear."""
    uses = [use for slot in node.outputs if slot for use in slot.uses]
    is_read = all(isinstance(use, Node) and use.op_type == "QuantizeLinear" for use in uses)
    return is_read and any(slot and producer(slot, "DequantizeLinear") for slot in node.inputs)


def _is_port(slot: Slot) -> bool:
    root = slot.block.draft.root
    is_input = slot in root.inputs and not root.draft.is_constant(slot)
    return is_input or any(output.slot is slot for output in root.outputs)


def _spell_out_cast(node: Node) -> None:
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
        if name not in known:
            problem = f"no value, node or operator is named '{printable(name)}'"
            raise BuildValueError(problem + did_you_mean(name, map(str, known)))
    kept, functions = set(keep), {function.name for function in proto.functions}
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
