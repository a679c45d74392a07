"""Convert the graphs and functions of a model, and name all that cannot be converted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from modelkit.errors import BuildTypeError, BuildValueError, CheckError, printable
from modelkit.infer.facts import Fact
from modelkit.infer.flow import MAX_DEPTH, NOTHING, Facts, Flow
from modelkit.infer.graph import model_flow
from modelkit.protos.functions import (
    FunctionKey,
    Functions,
    bind_attributes,
    function_key,
    function_table,
)
from modelkit.protos.names import Names, value_names
from modelkit.protos.nodes import describe_node
from modelkit.protos.versions import (
    NEWEST_OPSETS,
    canonical_domain,
    min_ir_version,
    opsets_of,
    required_ir_version,
)
from modelkit.protos.walk import bodies, copy_of, graphs_of
from modelkit.transform.opset.adapter import Unconvertible
from modelkit.transform.opset.writer import BodyWriter

_NAMES_SHOWN = 5


def with_opset(model: ModelProto, opset: int, domain: str = "") -> ModelProto:
    """The same computation at another opset, or an error that names all that prevents it."""
    if isinstance(opset, bool) or not isinstance(opset, int | np.integer):
        raise BuildTypeError(f"an opset is an int, not {opset!r}")
    opset, domain = int(opset), canonical_domain(domain)
    if domain not in NEWEST_OPSETS:
        raise BuildValueError(f"{domain!r} is not a standard domain, so it cannot be converted")
    min_ir_version({domain: opset})
    result = copy_of(model)
    imports = [model.opset_import, *(function.opset_import for function in model.functions)]
    versions = [opsets_of(entries).get(domain) for entries in imports]
    if versions[0] == opset and set(versions) <= {opset, None}:
        return result
    _Conversion(model, domain, opset).fill(result)
    if versions[0] is None:
        result.opset_import.add(domain=domain)
    _set_import(result, domain, opset)
    _fit_ir_version(result, is_down=opset < (versions[0] or 0))
    return result


class _Conversion:
    """What the bodies of one model share: names, functions and refusals."""

    def __init__(self, model: ModelProto, domain: str, target: int) -> None:
        self.model, self.domain, self.target = model, domain, target
        try:
            self.functions: Functions = function_table(model.functions)
        except CheckError as error:
            raise BuildValueError(f"cannot convert to opset {target}: {error}") from None
        self.flow = model_flow(model)
        self._refused: dict[tuple[str, str], dict[str, None]] = {}
        """The nodes that cannot be converted, by operator and reason."""
        self._function_names = Names(function.name for function in model.functions)
        self._depth = 0
        self._calls: dict[object, str] = {}
        self._variants: dict[FunctionKey, dict[bytes, FunctionProto]] = {}

    def fill(self, result: ModelProto) -> None:
        """Convert `result`, a copy of the model, in place."""
        names, outer = Names(value_names(result)), Facts()
        graphs = graphs_of(result)
        shared = {name for graph in graphs[1:] for name in value_names(graph)}
        for graph in graphs:
            facts = self.flow.graph(graph, dict(outer)).facts
            BodyWriter(self, self.flow.opsets, facts, names, {}, "").convert(graph, shared)
            if graph is graphs[0]:  # Training may change what would otherwise be constant.
                outer = {name: fact and Fact(fact.type) for name, fact in facts.items()}
        for key, function in reversed(list(self.functions.items())):  # Callers come first.
            if key not in self._variants:
                self.variant(key, [NOTHING] * len(function.input), None)
        if self._refused:
            raise BuildValueError(self._report())
        result.ClearField("functions")
        for key in dict.fromkeys(map(function_key, self.model.functions)):
            result.functions.extend(self._variants[key].values())

    def variant(
        self, key: FunctionKey, inputs: Sequence[Fact | None], given: list[AttributeProto] | None
    ) -> str:
        """The name of the converted function for a call, or for no call if `given` is None.

        A conversion may depend on ranks and attributes. Calls that get the same body share it.
        """
        signature = (
            key,
            tuple(inputs),
            given is None,
            *(a.SerializeToString() for a in given or ()),
        )
        if signature not in self._calls:
            if self._depth >= MAX_DEPTH:
                raise Unconvertible(f"it is more than {MAX_DEPTH} calls deep")
            self._depth += 1
            function = self._convert_function(key, inputs, given)
            self._depth -= 1
            variants = self._variants.setdefault(key, {})
            content = function.SerializeToString()
            if content not in variants:
                if variants:
                    function.name = self._function_names.fresh(function.name)
                variants[content] = function
            self._calls[signature] = variants[content].name
        return self._calls[signature]

    def refuse(self, node: NodeProto, place: str, reason: str) -> None:
        self._refused.setdefault((node.op_type, reason), {})[describe_node(node) + place] = None

    def _convert_function(
        self, key: FunctionKey, inputs: Sequence[Fact | None], given: list[AttributeProto] | None
    ) -> FunctionProto:
        function = copy_of(self.functions[key])
        facts = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        binding = None
        if given is not None:
            binding = {item.name: item for item in (*function.attribute_proto, *given)}
        known = function if given is None else bind_attributes(function, given)
        facts = self.flow.function(key, known, facts).facts
        opsets = {**self.flow.opsets, **opsets_of(function.opset_import)}
        place = f" in function {function.name}"
        writer = BodyWriter(self, opsets, facts, Names(value_names(function)), binding, place)
        writer.convert(function)
        for default in function.attribute_proto:
            for graph in [default.g] if default.HasField("g") else default.graphs:
                facts = Flow(opsets, self.functions).graph(graph, {}).facts
                writer.inner(opsets, facts).convert(graph)
        _set_import(function, self.domain, self.target)
        return function

    def _report(self) -> str:
        lines = [f"cannot convert to {f'{self.domain} opset {self.target}'.strip()}:"]
        for (_, reason), nodes in self._refused.items():
            listed = ", ".join(list(nodes)[:_NAMES_SHOWN])
            more = f" and {len(nodes) - _NAMES_SHOWN:,} more" if len(nodes) > _NAMES_SHOWN else ""
            lines.append(printable(f"  {listed}{more}: {reason}"))
        return "\n".join(lines)


def _set_import(part: ModelProto | FunctionProto, domain: str, version: int) -> None:
    for entry in part.opset_import:
        if canonical_domain(entry.domain) == domain:
            entry.version = version


def _fit_ir_version(model: ModelProto, *, is_down: bool) -> None:
    """Raise it as the opset needs. Going down, lower it, so that older runtimes load the model."""
    old = model.ir_version
    model.ir_version = max(required_ir_version(model)[0], min(old, 4) if is_down else old)
    if 0 < old < 4 <= model.ir_version:
        # Every initializer had to be an input. From now on that would make it only a default.
        for graph in bodies(model):
            if isinstance(graph, GraphProto):
                stored = {tensor.name for tensor in graph.initializer}
                inputs = [value for value in graph.input if value.name not in stored]
                graph.ClearField("input")
                graph.input.extend(inputs)
