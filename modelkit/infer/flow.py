"""The flow of facts through graphs, subgraphs and calls of local functions."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto

from modelkit.errors import FieldPath, did_you_mean, plural, printable
from modelkit.infer.call import Call, bind_facts
from modelkit.infer.control import CONTROL_RULES
from modelkit.infer.facts import (
    ALIKE,
    BadIndex,
    Conflict,
    Fact,
    has_items,
    is_complete,
    keeping_free,
    merge,
    names_of,
    proved,
    shapeless,
    sizes_in,
    trusted,
    unsized,
    without_names,
)
from modelkit.infer.node import infer_call
from modelkit.infer.rules.sources import tensor_fact
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.ops.contrib import known_operator
from modelkit.ops.schemas import Operator, explain_missing
from modelkit.ops.signature import ANY_TENSOR, attribute_faults
from modelkit.protos.functions import FunctionKey, Functions, bind_attributes, callee_key
from modelkit.protos.nodes import describe_node
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import UNKNOWN, OptionalType, SparseType, Type, from_proto
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of
from modelkit.protos.walk import (
    Body,
    captured_names,
    node_needs,
    serialized,
    topological_order,
    used_names,
)

MAX_DEPTH = 64
"""A function that is called from deeper than this gives unknown results."""

MAX_NESTED_NODES = 1_000_000
"""Calls within calls can multiply without limit, so they are followed for this many nodes."""

NOTHING = Fact(UNKNOWN)

_explain_missing = lru_cache(maxsize=256)(explain_missing)  # A suggestion takes a millisecond.

_GRAPH_KINDS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)

Facts = dict[str, Fact | None]
"""Facts by name. None is an input that was omitted."""


class Fault(NamedTuple):
    message: str
    path: FieldPath = ()
    """From the body or node under study, or from `function` if there is one."""
    way: tuple[str, ...] = ()
    """The node at fault, then what it lies in, from the inside out."""
    function: FunctionKey | None = None
    is_shared: bool = False
    """One mistake that many nodes run into, so it is told only once."""
    code: str = ""

    @property
    def is_declaration(self) -> bool:
        """Whether a declared type is at fault, and no node."""
        return self.path[-2:-1] in (("input",), ("output",), ("value_info",))

    def within(self, path: FieldPath, *way: str) -> Fault:
        return self._replace(
            path=self.path if self.function else path + self.path, way=self.way + way
        )

    def of_call(self, op_type: str) -> str:
        """The message for whoever is making the node, which has no name yet."""
        is_own = len(self.way) == 1 and len(self.path) <= 2
        at = "" if self.way and self.way[0].startswith("in ") else "at "
        return self.message if is_own else f"{printable(op_type)} fails {at}{self}"

    def __str__(self) -> str:
        return f"{' '.join(self.way)}: {self.message}" if self.way else self.message


class Findings:
    """What one pass over a body, or over one node, found."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.outputs: list[Fact] = []
        self.faults: list[Fault] = []
        self.inner: dict[FieldPath, Findings] = {}
        """The findings in each subgraph, by its path."""
        self.is_dead = False
        """Whether this is a branch that its If is known not to take."""

    @property
    def is_impossible(self) -> bool:
        """Whether this is a dead branch with a node at fault."""
        return self.is_dead and not all(fault.is_declaration for fault in self.faults)


class Flow:
    """Inference under one set of opset imports. It records faults and raises nothing."""

    def __init__(
        self, opsets: Mapping[str, int], functions: Functions, caller: Flow | None = None
    ) -> None:
        self.opsets = opsets
        self.functions = functions
        self.root: Flow = caller.root if caller else self
        self.stack: tuple[FunctionKey, ...] = ()
        self.depth: int = caller.depth + caller.nesting + 1 if caller else 0
        self.nesting: int = 0
        """How many subgraphs deep the flow is, within the main graph or one function."""
        self.forgets_shapes = False
        self.is_certain: bool = caller.is_certain if caller else True
        """Whether the nodes that the flow has come to are sure to run."""
        self.unconfirmed: frozenset[str] | None = frozenset()
        """The names that declarations here are not believed for. None is all of them."""
        self.defaults_are_fixed = False
        """Before IR version 4 every initializer had to be an input, and was still a constant."""
        self.known: Mapping[str, Type] | None = None
        """If it is set, declarations are labels: they count only where inference knows nothing,
        and are never at fault. These types are added to what is inferred."""
        self.free: frozenset[str] = frozenset()
        """The named sizes of the model's inputs, which no declaration can fix."""
        self.tries_dead_branches = False
        """Whether a branch that is never taken is followed with its shapes, as runtimes do."""
        self.has_impossible_call = False
        """Whether that found an impossible branch in a function, whose findings are not kept."""
        self._calls: dict[object, Findings] = {}
        self._nested_nodes = 0
        self._misfits: dict[tuple[FunctionKey, int], Fault | None] = {}
        self._plain: dict[FunctionKey, Operator | None] = {}

    def graph(
        self,
        graph: GraphProto,
        facts: Facts,
        inputs: Sequence[Fact] = (),
        state: range | None = None,
    ) -> Findings:
        """Follow a graph, given the facts that it captures and those of its first inputs.

        `state` is for the body of a Loop: the positions of the outputs that it carries.
        """
        found, outer = Findings(facts), self.unconfirmed
        if outer is not None and inputs:
            self.unconfirmed = outer.union(*map(_unconfirmed_names, graph.input, inputs))
        declared = _declarations(graph, state or (), self.unconfirmed)
        stored = {tensor.name: tensor_fact(tensor) for tensor in graph.initializer[:]}
        for sparse in graph.sparse_initializer:
            stored[sparse.values.name] = Fact(tensor_type(sparse))
        facts.update(stored)
        for position, value in enumerate(graph.input):
            name, type = value.name, from_proto(value.type)
            facts[name] = inputs[position] if position < len(inputs) else Fact(type)
            if position >= len(inputs) and name in stored:
                if isinstance(type, SparseType):
                    facts[name] = Fact(type := type.dense)
                if merge(type, stored[name].type) is None:
                    message = f"is declared as {type}, but its default is {stored[name].type}"
                    found.faults.append(Fault(f"{quoted(name)} {message}", ("input", position)))
                elif self.root.defaults_are_fixed or type is UNKNOWN:
                    facts[name] = stored[name]
            elif position < len(inputs):
                if state is not None or merge(inputs[position].type, type):
                    type = shapeless(type)  # What is passed in decides the shape.
                self._declare(found, name, [(type, ("input", position))])
        if declared and not self.depth and not self.nesting:
            types = (fact.type for value in graph.input if (fact := facts[value.name]))
            self.free = frozenset(name for type in types for name in names_of(type))
        for name in [name for name in declared if name in facts]:
            self._declare(found, name, declared.pop(name))
        self._nodes(graph, found, declared)
        found.outputs = [facts.get(value.name) or NOTHING for value in graph.output]
        self.unconfirmed = outer
        if not self.depth and not self.nesting:
            found.faults += filter(None, self._misfits.values())
        return found

    def function(self, key: FunctionKey, body: FunctionProto, inputs: Facts) -> Findings:
        flow = Flow({**self.root.opsets, **opsets_of(body.opset_import)}, self.functions, self)
        flow.stack, flow.unconfirmed = (*self.stack, key), None
        found = Findings(inputs)
        # One body serves calls of many types, so its own declarations only fill gaps.
        hints = {value.name: shapeless(from_proto(value.type)) for value in body.value_info}
        flow._nodes(body, found, {name: [(type, ())] for name, type in hints.items()})
        found.outputs = [inputs.get(name) or NOTHING for name in body.output]
        self.root._note_misfits(key, body, inputs)
        found.faults = [
            fault._replace(function=fault.function or key).within(
                (), f"in function {printable(body.name)}"
            )
            for fault in found.faults
        ]
        return found

    def node(self, node: NodeProto, facts: Mapping[str, Fact | None]) -> Findings:
        """Follow any one node. The outputs of one that is at fault have no shapes."""
        found = Findings({})
        inputs = tuple([facts.get(name, NOTHING) if name else None for name in node.input])
        domain = canonical_domain(node.domain)
        opset = self.opsets.get(domain)
        subgraphs = _Subgraphs(self, node, facts)
        try:
            if callee_key(node) in self.functions:
                self._call(node, inputs, found)
            elif opset is None:
                message = f"the domain {quoted(domain or 'ai.onnx')} has no opset import"
                found.faults.append(Fault(message, is_shared=True))
            elif operator := known_operator(domain, node.op_type, opset):
                self._standard(operator, node, inputs, subgraphs, found)
            elif domain in NEWEST_OPSETS:
                raise Conflict(_explain_missing(domain, node.op_type, opset))
        except Conflict as conflict:
            found.faults.append(Fault(str(conflict), code=conflict.code))
        found.outputs += [NOTHING] * (len(node.output) - len(found.outputs))
        found.faults = [fault.within((), describe_node(node)) for fault in found.faults]
        subgraphs.report(found)
        return found

    def _note_misfits(self, key: FunctionKey, body: FunctionProto, facts: Facts) -> None:
        """A function's declaration is a fault if it is true of none of the calls."""
        for position, value in enumerate(body.value_info):
            declared, type = from_proto(value.type), (facts.get(value.name) or NOTHING).type
            if merge(type, declared):
                self._misfits[key, position] = None
            else:
                message = f"{quoted(value.name)} is declared as {declared}, but it is {type}"
                way = (f"in function {printable(body.name)}",)
                fault = Fault(message, ("value_info", position), way, key)
                self._misfits.setdefault((key, position), fault)

    def _nodes(self, body: Body, found: Findings, declared: _Declarations) -> None:
        facts, plain = found.facts, self._plain
        facts[""] = None
        nodes = body.node[:]
        order = [*range(len(nodes))]
        is_sorted, known = False, facts.__getitem__
        for position in order:
            node = nodes[position]
            names, attributes = node.output[:], node.attribute
            key = node.domain, node.op_type, node.overload
            operator = (
                plain[key] if key in plain else plain.setdefault(key, self._plain_operator(*key))
            )
            outputs: Sequence[Fact] | None = None
            if operator:  # Most nodes end here: all their inputs are known and nothing is wrong.
                try:
                    data = tuple(map(serialized, attributes[:])) if attributes else ()
                    inputs = tuple(map(known, node.input[:]))
                    outputs = infer_call(operator, inputs, data, len(names))
                except (KeyError, Conflict):
                    pass
            if outputs is None:
                if not is_sorted and not all(name in facts for name in used_names(node)):
                    order[position + 1 :], is_sorted = _in_order(nodes, position), True
                    continue
                result = self.node(node, facts)
                outputs, place = result.outputs, ("node", position)
                found.faults += [fault.within(place) for fault in result.faults]
                found.inner |= {place + path: inner for path, inner in result.inner.items()}
            for name, fact in zip(names, outputs):  # noqa: B905  # The keyword is slow.
                if name:
                    facts[name] = fact
                    if name in declared:
                        self._declare(found, name, declared[name], node)
        del facts[""]

    def _plain_operator(self, domain: str, name: str, overload: str) -> Operator | None:
        """The operator of a node that has no subgraph, and calls no function."""
        domain = canonical_domain(domain)
        is_call = (domain, name, overload) in self.functions
        return None if is_call else _without_graphs(domain, name, self.opsets.get(domain))

    def _declare(
        self,
        found: Findings,
        name: str,
        declared: list[tuple[Type, FieldPath]],
        node: NodeProto | None = None,
    ) -> None:
        """Add what is declared to a value's fact. One with no path is a hint, and may be wrong."""
        fact, known = found.facts[name] or NOTHING, self.root.known
        if known is not None:
            labels = () if is_complete(fact.type) else declared
            stated = [known[name]] if name in known and not self.stack else []
            declared = [(type, ()) for type in (*stated, *(unsized(type) for type, _ in labels))]
        for type, path in declared:
            if isinstance(type, SparseType) and (node is None or node.op_type == "Constant"):
                type = type if merge(fact.type, type) else type.dense
            merged = merge(fact.type, type)
            if merged is not None:
                merged = keeping_free(merged, fact.type, self.root.free)
                is_loosened = fact.values == ALIKE and has_items(merged) and merged != fact.type
                fact = found.facts[name] = Fact(merged, None if is_loosened else fact.values)
            elif path:
                source = f"{describe_node(node)} gives" if node else "it is"
                message = f"{quoted(name)} is declared as {type}, but {source} {fact.type}"
                found.faults.append(Fault(message, path))

    def _standard(
        self,
        operator: Operator,
        node: NodeProto,
        inputs: tuple[Fact | None, ...],
        subgraphs: _Subgraphs,
        found: Findings,
    ) -> None:
        for position, message in attribute_faults(operator, node.attribute):
            found.faults.append(Fault(message, () if position is None else ("attribute", position)))
        count = len(node.output)
        # These element types stand if the shapes turn out to conflict.
        filled, results = bind_facts(operator, inputs, count)
        found.outputs = [NOTHING if type == ANY_TENSOR else Fact(type) for type in results]
        if found.faults or (self.stack and any(a.ref_attr_name for a in node.attribute)):
            return
        if any(spec.kind in _GRAPH_KINDS for spec in operator.attributes.values()):
            attributes = {attribute.name: attribute for attribute in node.attribute}
            for name in (name for name, proto in attributes.items() if proto.ref_attr_name):
                raise Conflict(f"{operator.name} refers to a function's attribute for {name}")
            if not operator.domain and operator.name in CONTROL_RULES:
                call = Call(operator, tuple([f and proved(f) for f in filled]), attributes, results)
                found.outputs = list(map(trusted, CONTROL_RULES[operator.name](call, subgraphs)))
            else:
                others = {n: a for n, a in attributes.items() if a.type not in _GRAPH_KINDS}
                found.outputs = ask_onnx(Call(operator, filled, others, results))
        else:
            data = tuple([attribute.SerializeToString() for attribute in node.attribute])
            try:
                found.outputs = list(infer_call(operator, inputs, data, count))
            except BadIndex:
                if self.is_certain:
                    raise
                unread = tuple([fact and Fact(unsized(fact.type)) for fact in inputs])
                found.outputs = list(infer_call(operator, unread, data, count))

    def _call(self, node: NodeProto, inputs: tuple[Fact | None, ...], found: Findings) -> None:
        key, root = callee_key(node), self.root
        function, name = self.functions[key], printable(node.op_type)
        if len(inputs) > len(function.input):
            raise Conflict(
                f"{name} takes {plural(len(function.input), 'input')}, not {len(inputs)}"
            )
        if len(node.output) > len(function.output):
            most = plural(len(function.output), "output")
            raise Conflict(f"{name} has {most}, not {len(node.output)}")
        known = [*function.attribute, *(default.name for default in function.attribute_proto)]
        for position, attribute in enumerate(node.attribute):
            if attribute.name not in known:
                message = f"{name} has no attribute {printable(attribute.name)}"
                hint = did_you_mean(attribute.name, known)
                found.faults.append(Fault(message + hint, ("attribute", position)))
        if found.faults or key in self.stack or self.depth + self.nesting >= MAX_DEPTH:
            return
        signature = (key, inputs, self.is_certain, *(a.SerializeToString() for a in node.attribute))
        if signature not in root._calls:
            root._nested_nodes += len(function.node) + 10 if self.stack else 0
            if self.stack and root._nested_nodes > MAX_NESTED_NODES:
                return
            given = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
            body = bind_attributes(function, node.attribute) if known else function
            result = root._calls[signature] = self.function(key, body, given)
            result.facts, result.inner = {}, {}
            result.faults = list({(f.function, f.path): f for f in result.faults}.values())
        found.outputs = root._calls[signature].outputs[: len(node.output)]
        found.faults += [fault.within((), "called by") for fault in root._calls[signature].faults]


class _Subgraphs:
    """The subgraphs of one node, and the last findings in each."""

    def __init__(self, flow: Flow, node: NodeProto, facts: Mapping[str, Fact | None]) -> None:
        self._flow, self._node, self._facts = flow, node, facts
        self._graphs = {name: (path, graph) for name, path, graph in subgraph_places(node)}
        self._found: dict[str, Findings] = {}

    @property
    def nesting(self) -> int:
        return self._flow.nesting

    @property
    def forgets_shapes(self) -> bool:
        return self._flow.forgets_shapes

    @cached_property
    def names(self) -> set[str]:
        facts = filter(None, map(self._facts.get, used_names(self._node)))
        sizes = [size for fact in facts for size in (*sizes_in(fact.type), *(fact.values or ()))]
        return set().union(*(dims.names_in(size) for size in sizes if isinstance(size, str)))

    def visit(
        self,
        attribute: str,
        inputs: Sequence[Fact],
        *,
        runs: bool | None = None,
        state: range | None = None,
        forgets_shapes: bool = False,
    ) -> list[Fact]:
        flow, graph = self._flow, self._graphs[attribute][1]
        outer = {name: self._facts.get(name, NOTHING) for name in captured_names(graph)}
        if runs is False and not flow.root.tries_dead_branches:
            outer = {name: fact and Fact(shapeless(fact.type)) for name, fact in outer.items()}
        around = flow.nesting, flow.is_certain, flow.forgets_shapes
        flow.forgets_shapes |= forgets_shapes
        flow.nesting, flow.is_certain = flow.nesting + 1, flow.is_certain and bool(runs)
        found = self._found[attribute] = flow.graph(graph, outer, [*map(trusted, inputs)], state)
        flow.nesting, flow.is_certain, flow.forgets_shapes = around
        found.is_dead = runs is False
        return list(map(proved, found.outputs))

    def declared(self, value: ValueInfoProto) -> Type:
        type, known = from_proto(value.type), self._flow.root.known
        if known is None:
            return type
        kind = OptionalType(UNKNOWN) if isinstance(type, OptionalType) else UNKNOWN
        return kind if self._flow.stack else known.get(value.name, kind)

    def is_broken(self, attribute: str) -> bool:
        return any(fault.path[::2] == ("node",) for fault in self._found[attribute].faults)

    def report(self, found: Findings) -> None:
        """Hand over the findings. A subgraph that no rule visited has its declared inputs."""
        for name, (path, _) in self._graphs.items():
            if name not in self._found:
                self.visit(name, [])
            inner = found.inner[path] = self._found[name]
            if self._flow.stack and inner.is_impossible:
                self._flow.root.has_impossible_call = True
            way = f"in {printable(name)} of {describe_node(self._node)}"
            found.faults += [fault.within(path, way) for fault in inner.faults]


@lru_cache(maxsize=1024)
def _without_graphs(domain: str, name: str, opset: int | None) -> Operator | None:
    operator = known_operator(domain, name, opset) if opset else None
    has_graphs = operator and any(
        spec.kind in _GRAPH_KINDS for spec in operator.attributes.values()
    )
    return None if has_graphs else operator


def subgraph_places(node: NodeProto) -> Iterator[tuple[str, FieldPath, GraphProto]]:
    """A node's subgraphs, each with a name and its path from the node."""
    for position, attribute in enumerate(node.attribute):
        if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.name, ("attribute", position, "g"), attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            for i, graph in enumerate(attribute.graphs):
                yield f"{attribute.name}[{i}]", ("attribute", position, "graphs", i), graph


_Declarations = dict[str, list[tuple[Type, FieldPath]]]


def _unconfirmed_names(value: ValueInfoProto, given: Fact) -> set[str]:
    """The names that a body declares for sizes of an input, and that are not those passed in.

    They are often those of one iteration, and then so is all that the body declares with them.
    """
    declared = from_proto(value.type)
    pairs = zip_longest(sizes_in(declared), sizes_in(given.type))
    return {name for size, real in pairs if size != real for name in dims.names_in(size)}


def _declarations(
    graph: GraphProto, state: Container[int], unconfirmed: frozenset[str] | None
) -> _Declarations:
    declared: _Declarations = {}
    for field in ("output", "value_info"):
        for position, value in enumerate(getattr(graph, field)):
            type = from_proto(value.type)
            if field == "output" and position in state:
                type = shapeless(type)
            elif unconfirmed is None or unconfirmed:
                type = without_names(type, unconfirmed)
            declared.setdefault(value.name, []).append((type, (field, position)))
    return declared


def _in_order(nodes: list[NodeProto], start: int) -> list[int]:
    """The positions from `start` on, each after those that it reads from. Cycles come last."""
    rest = nodes[start:]
    order = dict.fromkeys([*topological_order(node_needs(rest)), *range(len(rest))])
    return [start + i for i in order]


def quoted(name: str) -> str:
    return printable(f"'{name}'")
