"""Two traces side by side: what they compute, apart from the constants that they use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import count, zip_longest
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.model import Model, origins_of
from modelkit.protos.attributes import attribute_value
from modelkit.protos.origins import spell_lines
from modelkit.protos.walk import Body, subgraphs
from modelkit.protos.weights import read
from modelkit.verification.compare import Comparer


class _Step(NamedTuple):
    operator: str
    wiring: tuple[int | None, ...]
    """Where each input comes from. Names do not count, and all constants are alike."""
    constants: dict[str, Any]
    """The constant inputs and the attributes, by what a message calls them."""
    node: NodeProto | None


def structural_difference(a: Model, b: Model) -> str | None:
    for position, (x, y) in enumerate(zip_longest(_steps(a), _steps(b))):
        if x is None or y is None:
            return "one has functions that the other lacks."
        if x.operator != y.operator:
            how = f"one has {x.operator} and the other {y.operator}"
            lines = dict.fromkeys([_line(a, x), _line(b, y)])
            return f"after {position} like steps, {how}.{''.join(lines)}"
        if x.wiring != y.wiring:
            return f"after {position} like steps, {x.operator} reads different values.{_line(a, x)}"
    return None


def constant_difference(a: Model, b: Model) -> str | None:
    """The first constant that differs between two models of one structure."""
    for x, y in zip(_steps(a), _steps(b), strict=True):
        for role in x.constants | y.constants:
            first, second = x.constants.get(role), y.constants.get(role)
            if not isinstance(first, np.ndarray):
                if repr(first) != repr(second):
                    return f"{role} of {x.operator} is {first!r} against {second!r}.{_line(a, x)}"
            elif found := Comparer(0, 0).compare(role, first, second):
                return f"in {role} of {x.operator}, {found.message}.{_line(a, x)}"
    return None


def _line(model: Model, step: _Step) -> str:
    return spell_lines(origins_of(model).search(step.node)) if step.node else ""


def _steps(model: Model) -> Iterator[_Step]:
    proto, weights = model.bundle
    numbers = count()

    def value_of(attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name or attribute.type == AttributeProto.GRAPH:
            return attribute.ref_attr_name
        return read(attribute.t, weights) if attribute.HasField("t") else attribute_value(attribute)

    def walk(body: Body, outer: Mapping[str, Any]) -> Iterator[_Step]:
        inputs, outputs = (
            [value if isinstance(value, str) else value.name for value in side]
            for side in (body.input, body.output)
        )
        known = {**outer, **dict(zip(inputs, numbers, strict=False))}
        if isinstance(body, GraphProto):
            known |= {tensor.name: read(tensor, weights) for tensor in body.initializer}

        def step(operator: str, names: Any, node: NodeProto | None = None) -> _Step:
            sources = [known.get(name) for name in names]
            constants = {
                f"input {i}": x for i, x in enumerate(sources) if isinstance(x, np.ndarray)
            }
            attributes = node.attribute if node else ()
            constants |= {f"the attribute {a.name}": value_of(a) for a in attributes}
            wiring = tuple(x if isinstance(x, int) else None for x in sources)
            return _Step(operator, wiring, constants, node)

        for node in body.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                known[node.output[0]] = value_of(node.attribute[0])
                continue
            yield step(node.op_type, node.input, node)
            for graph in subgraphs(node):
                yield from walk(graph, known)
            known.update(zip(node.output, numbers, strict=False))
        yield step("the result", outputs)

    yield from walk(proto.graph, {})
    for function in proto.functions:
        yield from walk(function, {})
