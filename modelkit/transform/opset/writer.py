"""Write out the nodes of one graph or function again, at the target opset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from modelkit.infer.facts import Fact
from modelkit.infer.flow import NOTHING, Facts, Flow, subgraph_places
from modelkit.infer.shapes import is_complete, map_sizes
from modelkit.ops.schemas import Operator, explain_missing, find_operator, schema_body
from modelkit.ops.signature import attribute_faults
from modelkit.protos.damage import spelt_out
from modelkit.protos.functions import (
    FunctionKey,
    Functions,
    bind_attributes,
    callee_key,
    expand_call,
)
from modelkit.protos.names import Names, rename_all, rename_in_node
from modelkit.protos.types import UNKNOWN, from_proto
from modelkit.protos.versions import opsets_of
from modelkit.protos.walk import Body, all_nodes, copy_of, subgraphs, used_names
from modelkit.transform.opset.adapter import Rewrite, Unconvertible
from modelkit.transform.opset.cleanup import remove_leftovers, store_constants
from modelkit.transform.opset.lowering import TRUSTED_BODIES, find_lowering
from modelkit.transform.opset.stepping import step_through
from modelkit.transform.order import set_nodes

Binding = Mapping[str, AttributeProto]
"""The attributes that a function is called with, its defaults included."""

# onnxruntime has these in the default domain at any opset. They mean what the standard ones do.
_FROM_ONNXRUNTIME = {
    ("", "LayerNormalization"): ("LayerNormalization", 17),
    ("", "SimplifiedLayerNormalization"): ("RMSNormalization", 23),
    ("", "ThresholdedRelu"): ("ThresholdedRelu", 10),
}


class Conversion(Protocol):
    """What the bodies of one model share."""

    domain: str
    target: int
    functions: Functions
    flow: Flow

    def variant(
        self, key: FunctionKey, inputs: Sequence[Fact | None], given: list[AttributeProto] | None
    ) -> str: ...

    def refuse(self, node: NodeProto, place: str, reason: str) -> None: ...


class BodyWriter:
    """One graph, or one function for one call, while its nodes are written out again."""

    def __init__(
        self,
        conversion: Conversion,
        opsets: Mapping[str, int],
        facts: Facts,
        names: Names,
        binding: Binding | None,
        place: str,
    ) -> None:
        self.target = conversion.target
        self._conversion, self._opsets, self._facts = conversion, opsets, facts
        self._names, self._binding, self._place = names, binding, place
        self._nodes: list[NodeProto] = []
        self._is_changed = False

    def inner(self, opsets: Mapping[str, int], facts: Facts) -> BodyWriter:
        return BodyWriter(self._conversion, opsets, facts, self._names, self._binding, self._place)

    def convert(self, body: Body, shared: set[str] | None = None) -> None:
        """Convert a body in place. `shared` names the values that other graphs may use."""
        original = list(body.node)
        used = {name for node in original for name in used_names(node)}
        unused = {name for node in original for name in node.output} - used
        for node in original:
            try:
                self._convert(node, self._opsets)
            except Unconvertible as refusal:
                self._conversion.refuse(node, self._place, str(refusal))
        if self._is_changed:
            set_nodes(body, self._nodes)
            remove_leftovers(body, used, unused | (shared or set()))
        if self._conversion.domain == "" and self.target < 9:
            for node in store_constants(body):
                self._conversion.refuse(
                    node, self._place, "a function's constants must be floats before opset 9"
                )

    def fact(self, name: str) -> Fact | None:
        return self._facts.get(name, NOTHING) if name else None

    def body_outputs(self, node: NodeProto) -> list[list[Fact]]:
        found = self._flow(self._opsets).node(self._bound(node), self._facts)
        return [inner.outputs for inner in found.inner.values()]

    def resolve(self, attribute: AttributeProto) -> AttributeProto | None:
        if not attribute.ref_attr_name:
            return attribute
        if self._binding is None:
            raise Unconvertible(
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
            if name and (self.fact(name) or NOTHING).type is UNKNOWN:
                self._facts[name] = fact
        self._convert(node, opsets, is_new=True)

    def write_body(self, node: NodeProto, operator: Operator) -> None:
        if (body := self._body(node, operator)) is None:
            raise Unconvertible("onnx has no function body for these types")
        domain = self._conversion.domain
        own = self._opsets.get(domain, self.target)
        opset = opsets_of(body.opset_import).get(domain, own)
        for part in body.node:
            try:
                self.write(part, opset)
            except Unconvertible as refusal:
                raise Unconvertible(f"{part.op_type}: {refusal}") from None

    def _convert(self, node: NodeProto, opsets: Mapping[str, int], *, is_new: bool = False) -> None:
        domain = self._conversion.domain
        key = callee_key(node)
        if key in self._conversion.functions:
            given = list(self._bound(node).attribute)
            known = None if any(item.ref_attr_name for item in given) else given
            name = self._conversion.variant(key, list(map(self.fact, node.input)), known)
            self._add(node, opsets).op_type = name
        elif key[0] != domain:
            other = find_operator(key[0], node.op_type, opsets.get(key[0], 0))
            is_down = self.target < opsets.get(domain, 0)
            if (
                is_down
                and other
                and other.name in TRUSTED_BODIES
                and self._outgrows_target(node, other)
            ):
                self._is_changed = True
                self.write_body(node, other)
            else:
                self._add(node, opsets)
        elif domain not in opsets:
            raise Unconvertible("the model does not import its domain")
        elif (operator := find_operator(domain, node.op_type, opsets[domain])) is None:
            self._adopt(node, opsets)
        elif not is_new and operator is find_operator(domain, node.op_type, self.target):
            self._add(node, opsets)
        else:
            self._is_changed = True
            self._rewrite(node, operator, opsets)

    def _adopt(self, node: NodeProto, opsets: Mapping[str, int]) -> None:
        """Convert a node that its opset lacks, if it is one that onnxruntime's optimizer writes."""
        domain = self._conversion.domain
        name, opset = _FROM_ONNXRUNTIME.get((domain, node.op_type), ("", 0))
        if not name:
            raise Unconvertible(explain_missing(domain, node.op_type, opsets[domain]))
        standard = copy_of(node)
        standard.op_type = name
        self._check_valid(standard, {**opsets, domain: opset})
        self._is_changed = True
        self.write(standard, opset)

    def _rewrite(self, node: NodeProto, operator: Operator, opsets: Mapping[str, int]) -> None:
        start, new = len(self._nodes), copy_of(node)
        try:
            results, is_kept = step_through(new, operator, self)
            if not results:
                self._add(new, opsets, original=node)
                return
        except Unconvertible as refusal:
            del self._nodes[start:]
            results, is_kept = self._lower(node, operator, opsets, refusal)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            # Adapters take a valid node for granted. If this one is valid, the fault is ours.
            self._check_valid(node, opsets)
            raise
        self._connect(node, results, start)
        if not is_kept:
            first = next(filter(None, node.output), None)
            for part in self._nodes[start:]:
                if first in part.output:
                    part.MergeFrom(_annotations(node))

    def _lower(
        self, node: NodeProto, operator: Operator, opsets: Mapping[str, int], refusal: Unconvertible
    ) -> tuple[Sequence[str], bool]:
        """Write a node with simpler operators. Returns what `step_through` does."""
        call = Rewrite(copy_of(node), operator, opsets[operator.domain], self)
        lowering = find_lowering(call) if self.target < operator.since else None
        if lowering is None:
            raise refusal
        self._check_valid(node, opsets)
        try:
            results = lowering(call)
        except Unconvertible as inner:
            if find_operator(operator.domain, operator.name, self.target):
                raise refusal from None
            if str(inner).startswith(str(refusal)):  # It was tried again in float32.
                raise
            raise Unconvertible(f"{refusal}, and it cannot be written out: {inner}") from None
        return [results] if isinstance(results, str) else results, call.is_rewritten

    def _check_valid(self, node: NodeProto, opsets: Mapping[str, int]) -> None:
        for fault in self._flow(opsets).node(self._bound(node), self._facts).faults:
            raise Unconvertible(f"it is not valid: {fault.message}") from None

    def _body(self, node: NodeProto, operator: Operator) -> FunctionProto | None:
        """The nodes that the schema gives for a call, under names that fit here."""
        call = helper.make_node(node.op_type, [], node.output, spelt_out(node.name))
        call.input.extend(name if self.fact(name) else "" for name in node.input)
        for attribute in node.attribute:
            if (value := self.resolve(attribute)) is not None:
                call.attribute.append(value)
                call.attribute[-1].name = attribute.name
        # A body is made around the node's own subgraphs, so their names must be kept apart.
        hidden = {name: self.fresh(f"{name}/outer") for name in used_names(call) if subgraphs(call)}
        for graph in subgraphs(call):
            rename_all(graph, self.fresh, hidden)
        types = [(self.fact(name) or NOTHING).type for name in call.input]
        body = schema_body(operator, call, types, self.target)
        if body is None:
            return None
        body = expand_call(call, body, self._names)
        if subgraphs(call):  # They are at the node's opset, which the body's operators also fit.
            body.ClearField("opset_import")
            rename_all(body, str, {new: old for old, new in hidden.items()})
        return body

    def _outgrows_target(self, node: NodeProto, operator: Operator) -> bool:
        """Whether a body that is read at the model's opset uses what the target lacks."""
        domain, body = self._conversion.domain, self._body(node, operator)
        if body is None or domain in opsets_of(body.opset_import):
            return False
        for part in all_nodes(body):
            new = find_operator(domain, part.op_type, self.target)
            if part.domain == domain and (not new or any(attribute_faults(new, part.attribute))):
                return True
        return False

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
            rename_in_node(part, names)

    def _add(
        self, node: NodeProto, opsets: Mapping[str, int], original: NodeProto | None = None
    ) -> NodeProto:
        """Convert a node's subgraphs, which are still at `opsets`, and add it."""
        if node.attribute and (graphs := {name: g for name, _, g in subgraph_places(node)}):
            bound = self._bound(original or node)
            found = self._flow(opsets).node(bound, self._facts).inner
            for name, path, _ in subgraph_places(bound):
                if name in graphs and path in found:  # A name that is given twice has one.
                    writer = self.inner(opsets, found[path].facts)
                    writer.convert(graphs[name])
                    self._is_changed |= writer._is_changed
                    if node.op_type == "Scan" and original and not self._place:
                        _declare_outputs(graphs[name], found[path].outputs)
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


def _declare_outputs(graph: GraphProto, facts: list[Fact]) -> None:
    """onnxruntime needs the shapes that a Scan's body gives, and infers less at older opsets."""
    for value, fact in zip(graph.output, facts, strict=True):
        if from_proto(value.type) is UNKNOWN and is_complete(fact.type):
            sized = map_sizes(fact.type, lambda size: size if isinstance(size, int) else None)
            value.type.CopyFrom(sized.proto)


def _annotations(node: NodeProto) -> NodeProto:
    """What describes a node, for the one that now gives its first output."""
    return NodeProto(
        name=spelt_out(node.name) or None,
        doc_string=spelt_out(node.doc_string) or None,
        metadata_props=node.metadata_props,
    )
