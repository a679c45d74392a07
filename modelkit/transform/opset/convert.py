"""Convert the graphs and functions of a model, and name all that cannot be converted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from modelkit.errors import BuildTypeError, BuildValueError, CheckError, printable
from modelkit.infer.facts import Fact
from modelkit.infer.flow import NOTHING, Facts, Flow, subgraph_places
from modelkit.infer.graph import model_flow
from modelkit.protos.functions import (
    FunctionKey,
    bind_attributes,
    callee_key,
    function_key,
    function_table,
    has_body,
    schema_body,
)
from modelkit.protos.nodes import describe_node
from modelkit.protos.schemas import (
    NEWEST_OPSETS,
    Operator,
    canonical_domain,
    explain_missing,
    find_operator,
    opsets_of,
)
from modelkit.protos.types import UNKNOWN
from modelkit.protos.versions import min_ir_version, required_ir_version
from modelkit.protos.walk import Body, bodies, copy_of, subgraphs, used_names
from modelkit.transform.calls import expand_call, graphs_of
from modelkit.transform.opset.leftovers import remove_leftovers, store_constants
from modelkit.transform.opset.rewrite import Refusal
from modelkit.transform.opset.steps import step_through
from modelkit.transform.order import set_nodes
from modelkit.transform.rename import Names, rename_all, rename_captures, value_names

_Binding = Mapping[str, AttributeProto]
"""The attributes that a function is called with, its defaults included."""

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
            self.functions = function_table(model.functions)
        except CheckError as error:
            raise BuildValueError(f"cannot convert to opset {target}: {error}") from None
        self.flow = model_flow(model)
        self.refused: dict[tuple[str, str], dict[str, None]] = {}
        """The nodes that cannot be converted, by operator and reason."""
        self._function_names = Names(function.name for function in model.functions)
        self._calls: dict[object, str] = {}
        self._variants: dict[FunctionKey, dict[bytes, FunctionProto]] = {}

    def fill(self, result: ModelProto) -> None:
        """Convert `result`, a copy of the model, in place."""
        names, outer = Names(value_names(result)), Facts()
        graphs = graphs_of(result)
        shared = {name for graph in graphs[1:] for name in value_names(graph)}
        for graph in graphs:
            facts = self.flow.graph(graph, dict(outer)).facts
            _Site(self, self.flow.opsets, facts, names, {}, "").convert(graph, shared)
            if graph is graphs[0]:  # Training may change what would otherwise be constant.
                outer = {name: fact and Fact(fact.type) for name, fact in facts.items()}
        for key, function in reversed(self.functions.items()):  # Callers come first.
            if key not in self._variants:
                self.variant(key, [NOTHING] * len(function.input), None)
        if self.refused:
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
            function = self._convert_function(key, inputs, given)
            variants = self._variants.setdefault(key, {})
            content = function.SerializeToString()
            if content not in variants:
                if variants:
                    function.name = self._function_names.fresh(function.name)
                variants[content] = function
            self._calls[signature] = variants[content].name
        return self._calls[signature]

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
        site = _Site(self, opsets, facts, Names(value_names(function)), binding, place)
        site.convert(function)
        for default in function.attribute_proto:
            for graph in [default.g] if default.HasField("g") else default.graphs:
                site.inner(Flow(opsets, self.functions).graph(graph, {}).facts).convert(graph)
        _set_import(function, self.domain, self.target)
        return function

    def _report(self) -> str:
        lines = [f"cannot convert to {f'{self.domain} opset {self.target}'.strip()}:"]
        for (_, reason), nodes in self.refused.items():
            listed = ", ".join(list(nodes)[:_NAMES_SHOWN])
            more = f" and {len(nodes) - _NAMES_SHOWN:,} more" if len(nodes) > _NAMES_SHOWN else ""
            lines.append(printable(f"  {listed}{more}: {reason}"))
        return "\n".join(lines)


class _Site:
    """One graph, or one function for one call, while its nodes are written out again."""

    def __init__(
        self,
        conversion: _Conversion,
        opsets: Mapping[str, int],
        facts: Facts,
        names: Names,
        binding: _Binding | None,
        place: str,
    ) -> None:
        self.target = conversion.target
        self._conversion, self._opsets, self._facts = conversion, opsets, facts
        self._names, self._binding, self._place = names, binding, place
        self._nodes: list[NodeProto] = []
        self._is_changed = False

    def inner(self, facts: Facts) -> _Site:
        return _Site(self._conversion, self._opsets, facts, self._names, self._binding, self._place)

    def convert(self, body: Body, shared: set[str] | None = None) -> None:
        """Convert a body in place. `shared` names the values that other graphs may use."""
        original = list(body.node)
        used = {name for node in original for name in used_names(node)}
        unused = {name for node in original for name in node.output} - used
        for node in original:
            try:
                self._convert(node, self._opsets)
            except Refusal as refusal:
                self._refuse(node, str(refusal))
        if self._is_changed:
            set_nodes(body, self._nodes)
            remove_leftovers(body, used, unused | (shared or set()))
        if self._conversion.domain == "" and self.target < 9:
            for node in store_constants(body):
                self._refuse(node, "a function's constants must be floats before opset 9")

    def fact(self, name: str) -> Fact | None:
        return self._facts.get(name, NOTHING) if name else None

    def resolve(self, attribute: AttributeProto) -> AttributeProto | None:
        if not attribute.ref_attr_name:
            return attribute
        if self._binding is None:
            raise Refusal(
                f"it depends on @{attribute.ref_attr_name}, and nothing calls the function"
            )
        return self._binding.get(attribute.ref_attr_name)

    def is_bound(self, reference: AttributeProto) -> bool:
        return self._binding is None or reference.ref_attr_name in self._binding

    def fresh(self, name: str) -> str:
        return self._names.fresh(name)

    def write(self, node: NodeProto, opset: int) -> None:
        opsets = {**self._opsets, self._conversion.domain: opset}
        found = self._flow(opsets).node(self._bound(node), self._facts)
        for name, fact in zip(node.output, found.outputs, strict=False):
            if name and self._facts.get(name, NOTHING).type is UNKNOWN:  # type: ignore[union-attr]
                self._facts[name] = fact
        self._convert(node, opsets, is_new=True)

    def _convert(self, node: NodeProto, opsets: Mapping[str, int], *, is_new: bool = False) -> None:
        domain = self._conversion.domain
        key = callee_key(node)
        if key in self._conversion.functions:
            given = list(self._bound(node).attribute)
            known = None if any(item.ref_attr_name for item in given) else given
            name = self._conversion.variant(key, list(map(self.fact, node.input)), known)
            self._add(node, opsets).op_type = name
        elif key[0] != domain:
            self._add(node, opsets)
        elif domain not in opsets:
            raise Refusal("the model does not import its domain")
        elif (operator := find_operator(domain, node.op_type, opsets[domain])) is None:
            raise Refusal(explain_missing(domain, node.op_type, opsets[domain]))
        elif not is_new and operator is find_operator(domain, node.op_type, self.target):
            self._add(node, opsets)
        else:
            self._is_changed = True
            self._rewrite(node, operator, opsets)

    def _rewrite(self, node: NodeProto, operator: Operator, opsets: Mapping[str, int]) -> None:
        start, new = len(self._nodes), copy_of(node)
        try:
            results, is_kept = step_through(new, operator, self)
            if results:
                self._connect(node, results, start)
            else:
                self._add(new, opsets, original=node)
        except Refusal as refusal:
            del self._nodes[start:]
            if self.target > operator.since or not has_body(operator):
                raise
            try:
                self._expand(node, operator, opsets, refusal)
            except Refusal as inner:
                del self._nodes[start:]
                if inner is refusal or find_operator(operator.domain, operator.name, self.target):
                    raise refusal from None
                raise Refusal(f"{refusal}, and its body cannot be converted: {inner}") from None
            results, is_kept = node.output, False
        if results and not is_kept and len(self._nodes) > start:
            self._nodes[-1].MergeFrom(_annotations(node))

    def _expand(
        self, node: NodeProto, operator: Operator, opsets: Mapping[str, int], refusal: Refusal
    ) -> None:
        """Write out the body that the schema gives an operator."""
        call = helper.make_node(node.op_type, [], node.output)
        call.input.extend(name if self.fact(name) else "" for name in node.input)
        for attribute in node.attribute:
            if (value := self.resolve(attribute)) is not None:
                call.attribute.append(value)
                call.attribute[-1].name = attribute.name
        # A body is made around the node's own subgraph, so their names must be kept apart.
        captured = {name: self.fresh(name) for name in used_names(call) if subgraphs(call)}
        for graph in subgraphs(call):
            rename_all(graph, self.fresh, captured)
        types = [(self.fact(name) or NOTHING).type for name in call.input]
        body = schema_body(operator, call, types, self.target)
        if body is None:
            raise refusal
        opset = opsets_of(body.opset_import).get(operator.domain, operator.since)
        body = expand_call(call, body, self._names)
        for part in body.node:
            for graph in subgraphs(part):
                rename_captures(graph, {new: old for old, new in captured.items()})
            try:
                self.write(part, opsets[operator.domain] if captured else opset)
            except Refusal as inner:
                raise Refusal(f"{part.op_type}: {inner}") from None

    def _connect(self, node: NodeProto, results: Sequence[str], start: int) -> None:
        """Give the values that stand for a node the names of its outputs."""
        written = {name for part in self._nodes[start:] for name in part.output}
        names: dict[str, str] = {}
        for result, output in zip(results, node.output, strict=False):
            if output and result in written and result not in names:
                names[result] = output
            elif output:
                self.write(helper.make_node("Identity", [result], [output]), max(self.target, 7))
        for part in self._nodes[start:]:
            part.input[:] = [names.get(name, name) for name in part.input]
            part.output[:] = [names.get(name, name) for name in part.output]

    def _add(
        self, node: NodeProto, opsets: Mapping[str, int], original: NodeProto | None = None
    ) -> NodeProto:
        """Convert a node's subgraphs, which are still at `opsets`, and add it."""
        if node.attribute and (graphs := {name: g for name, _, g in subgraph_places(node)}):
            bound = self._bound(original or node)
            found = self._flow(opsets).node(bound, self._facts).inner
            for name, path, _ in subgraph_places(bound):
                if name in graphs:
                    site = self.inner(found[path].facts)
                    site._opsets = opsets
                    site.convert(graphs[name])
                    self._is_changed |= site._is_changed
        self._nodes.append(node)
        return node

    def _flow(self, opsets: Mapping[str, int]) -> Flow:
        flow = Flow(opsets, self._conversion.functions, self._conversion.flow)
        if self._binding is None:  # Inference leaves references alone only inside a function.
            flow.stack = (("", "", ""),)
        return flow

    def _bound(self, node: NodeProto) -> NodeProto:
        """A node with its references to attributes resolved, as far as they can be."""
        if not self._place or self._binding is None:
            return node
        return bind_attributes(FunctionProto(node=[node]), self._binding.values()).node[0]

    def _refuse(self, node: NodeProto, reason: str) -> None:
        nodes = self._conversion.refused.setdefault((node.op_type, reason), {})
        nodes[describe_node(node) + self._place] = None


def _annotations(node: NodeProto) -> NodeProto:
    """What describes a node, for the last of those that replace it."""
    return NodeProto(
        name=node.name or None,
        doc_string=node.doc_string or None,
        metadata_props=node.metadata_props,
    )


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
