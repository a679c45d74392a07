"""Which values depend on random operators, and so cannot be compared by value."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto

from modelkit.model import Model
from modelkit.ops.traits import draws, traits_of
from modelkit.protos.functions import FunctionKey, bind_attributes, callee_key, function_key
from modelkit.protos.walk import Body, all_nodes, sorted_nodes, subgraphs, used_names
from modelkit.protos.weights import read


class Chance(IntEnum):
    """How much of a value is left to chance."""

    NONE = 0
    VALUES = 1
    SHAPE = 2


_Known = Mapping[str, Chance | None]
"""None marks a scalar that is known to be zero, and so turns a Dropout off."""


class Randomness:
    """What is random in a model, for one set of feeds."""

    def __init__(self, model: Model, feeds: Mapping[str, Any]) -> None:
        proto, self._weights = model.bundle
        self._opset = model.opsets.get("", 1)
        self._functions = {function_key(function): function for function in proto.functions}
        self._calls: dict[tuple[FunctionKey, object], list[Chance | None]] = {}
        self._inner: dict[str, Chance] = {}
        self._outer: _Known = {}
        if any(traits_of(n.domain, n.op_type).may_be_random for n in all_nodes(proto)):
            fed = {name: None if _is_zero(value) else Chance.NONE for name, value in feeds.items()}
            self._outer = self._follow(proto.graph, fed, {})

    def of(self, name: str, *, is_nested: bool = False) -> Chance:
        return (self._inner if is_nested else self._outer).get(name) or Chance.NONE

    def _follow(self, body: Body, given: _Known, outer: _Known) -> _Known:
        tensors = body.initializer if isinstance(body, GraphProto) else ()
        known = {**outer, **{t.name: self._constant(t) for t in tensors}, **given}
        for node in sorted_nodes(body.node):
            known.update(zip(node.output, self._outputs(node, known), strict=False))
            known.pop("", None)
        return known

    def _enter(self, body: Body, given: Sequence[Chance | None], outer: _Known) -> list[Any]:
        """What is known of the outputs of a subgraph or function."""
        inputs, outputs = (
            [value if isinstance(value, str) else value.name for value in side]
            for side in (body.input, body.output)
        )
        known = self._follow(body, dict(zip(inputs, given, strict=False)), outer)
        for name, chance in known.items():
            if chance:
                self._inner[name] = max(chance, self._inner.get(name, chance))
        return [known.get(name, Chance.NONE) for name in outputs]

    def _outputs(self, node: NodeProto, known: _Known) -> Sequence[Chance | None]:
        given = [known.get(name, Chance.NONE) for name in node.input]
        if function := self._functions.get(callee_key(node)):
            return self._call(node, function, given)
        if graphs := subgraphs(node):
            scope = {name: known[name] for name in used_names(node) if name in known}
            return self._control(node, graphs, [c or Chance.NONE for c in given], scope)
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            return [self._constant(node.attribute[0].t)]
        if node.op_type == "Identity":
            return given
        chance = max(filter(None, given), default=Chance.NONE)
        traits = traits_of(node.domain, node.op_type)
        if traits.reads_shape:
            chance = Chance.VALUES if chance == Chance.SHAPE else Chance.NONE
        elif draws(node, self._opset, [0 if chance is None else ... for chance in given]):
            chance = max(chance, Chance.VALUES)
        elif any(given[i] for i in traits.sized_by if i < len(given)):
            chance = Chance.SHAPE
        return [chance] * len(node.output)

    def _call(self, node: NodeProto, function: FunctionProto, given: list[Any]) -> list[Any]:
        key = callee_key(node), (*given, *(a.SerializeToString() for a in node.attribute))
        if key not in self._calls:
            self._calls[key] = self._enter(bind_attributes(function, node.attribute), given, {})
        return self._calls[key]

    def _control(
        self, node: NodeProto, graphs: list[GraphProto], given: list[Chance], scope: _Known
    ) -> list[Chance]:
        anything = [Chance.SHAPE] * len(node.output)
        if node.op_type == "If":
            branches = zip(*(self._enter(graph, [], scope) for graph in graphs), strict=False)
            chances = [max(filter(None, pair), default=Chance.NONE) for pair in branches]
            return anything if given[0] else chances
        # A Loop's body gives its condition and state back to itself; so does a Scan's its state.
        skipped = int(node.op_type == "Loop")
        scanned = next((a.i for a in node.attribute if a.name == "num_scan_inputs"), len(given))
        carried = len(given) - 1 if skipped else len(given) - scanned
        given = given[len(given) - len(graphs[0].input) :]  # Scan-8 starts with the lengths.
        while True:
            made = [chance or Chance.NONE for chance in self._enter(graphs[0], given, scope)]
            fed_back = [Chance.NONE] * skipped + made[:carried] + [Chance.NONE] * len(given)
            merged = list(map(max, given, fed_back))
            if merged == given:
                state = given[2 * skipped : skipped + carried]
                return anything if any(given[: 2 * skipped]) else state + made[carried:]
            given = merged

    def _constant(self, tensor: TensorProto) -> Chance | None:
        is_zero = math.prod(tensor.dims) == 1 and _is_zero(read(tensor, self._weights))
        return None if is_zero else Chance.NONE


def _is_zero(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and not value.item()
