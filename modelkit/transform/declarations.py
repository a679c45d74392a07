"""Make a model's declared types true again after a change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from modelkit.infer.control import CONTROL_RULES
from modelkit.infer.flow import NOTHING, Fault, Findings
from modelkit.infer.graph import follow_path, subgraph_findings, write_type
from modelkit.infer.shapes import (
    is_complete,
    map_sizes,
    merge,
    shapeless,
    sizes_in,
    tensor_in,
    unsized,
)
from modelkit.ops import dims
from modelkit.protos.functions import called_functions, function_key
from modelkit.protos.names import value_names
from modelkit.protos.types import UNKNOWN, OptionalType, Size, SparseType, Type, from_proto
from modelkit.protos.walk import Body, all_nodes, bodies, copy_of, inner_declarations, subgraphs
from modelkit.transform.branches import drop_impossible_branches

Changes = Mapping[str, tuple[Type, Type]]
"""The old and the new type of each value that changed, by its name in the new model."""


class Redeclared(NamedTuple):
    model: ModelProto
    faults: list[Fault]
    """The nodes that cannot take their inputs, and the inputs that do not fit their defaults."""
    false_outputs: dict[str, tuple[Type, Type]]
    """The outputs whose declared type had become false: that type, and the one in `model`."""
    inferred: dict[str, Type]
    """The type of each output as inference has it, whatever names it is declared with."""


def redeclare(
    model: ModelProto, changed: Changes | None = None, *, exact: bool = False
) -> Redeclared:
    """A copy of a model in which every declaration is true, and no dead branch is impossible.

    What is declared of the values that follow from a change is inferred again, at every depth.
    The rest stays as it is, unless inference contradicts it. Where inference cannot tell, as after
    a custom operator, a declaration keeps its rank and its element type, unless the change was one
    of rank or of element type.

    Args:
        model: The model after the change. It need not be valid.
        changed: The values, at any depth, whose type changed, or whose elements did where those
            may decide a shape. With None, any may have, so all that cannot be inferred is lost.
        exact: Also add what inference knows to the declarations that are still true.
    """
    result = copy_of(model)
    doubted = _doubt(result, changed)
    found = drop_impossible_branches(result)
    suspects: set[str] = set()
    if contradicted := dict(_contradicted(result.graph, found)):
        # One stale declaration casts doubt on those that follow it, short of the outputs.
        outputs = [copy_of(value) for value in result.graph.output]
        suspects = _doubt(result, contradicted)
        result.graph.ClearField("output")
        result.graph.output.extend(outputs)
        found = drop_impossible_branches(result)
    _clear_false_in_functions(result, found.faults)
    _rewrite_inner(result.graph, found, doubted | suspects, exact)
    false_outputs = _rewrite_outputs(result.graph, model.graph, found, doubted, changed, exact)
    faults = [f for f in found.faults if not f.is_declaration or f.path[0] == "input"]
    inferred = {v.name: f.type for v, f in zip(result.graph.output, found.outputs, strict=True)}
    return Redeclared(result, faults, false_outputs, inferred)


def _doubt(model: ModelProto, changed: Changes | None) -> set[str]:
    """In place: forget what the changes may have made false. Returns the values concerned."""
    if changed is None:
        changed = dict.fromkeys(value_names(model.graph), (UNKNOWN, UNKNOWN))
    if not changed:
        return set()
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in all_nodes(model.graph):
        results = (value.name for graph in subgraphs(node) for value in graph.output)
        for name in filter(None, (*node.input, *results)):
            readers[name].append(node)
    resized, nodes = _downstream(changed, readers)
    reranked = [name for name, (old, new) in changed.items() if _rank(old) != _rank(new)]
    # The ranks that these two give can depend on sizes.
    reranked += (name for n in nodes if n.op_type in ("If", "Squeeze") for name in n.output)
    retyped = (name for name, (old, new) in changed.items() if shapeless(old) != shapeless(new))

    _forget(model, resized, nodes, unsized)
    _forget(model, *_downstream(reranked, readers), shapeless)
    _forget(model, *_downstream(retyped, readers), lambda _: UNKNOWN)
    for node in nodes:
        if node.op_type in CONTROL_RULES and not node.domain:  # Its rule passes the types in.
            for graph in subgraphs(node):
                for value in graph.input[2 if node.op_type == "Loop" else 0 :]:
                    is_optional = value.type.HasField("optional_type")
                    write_type(value.type, OptionalType(UNKNOWN) if is_optional else UNKNOWN)
    return resized


def _downstream(
    sources: Iterable[str], readers: Mapping[str, list[NodeProto]]
) -> tuple[set[str], list[NodeProto]]:
    """These values and all that follow from them, and the nodes on the way."""
    names = set(sources)
    nodes: dict[int, NodeProto] = {}
    pending = list(names)
    while pending:
        for node in readers.get(pending.pop(), ()):
            if id(node) not in nodes:
                nodes[id(node)] = node
                skipped = 2 if node.op_type == "Loop" else 0  # The count and the condition.
                passed = (v.name for graph in subgraphs(node) for v in graph.input[skipped:])
                new = {*node.output, *passed} - names
                names |= new
                pending += new
    return names, list(nodes.values())


def _forget(
    model: ModelProto, names: set[str], nodes: list[NodeProto], loosen: Callable[[Type], Type]
) -> None:
    if not names:
        return
    # A function has one set of declarations for all its calls, so those are not inferred again.
    functions = called_functions({function_key(f): f for f in model.functions}, nodes)
    values = [value for value in inner_declarations(model.graph) if value.name in names]
    for value in chain(values, *map(inner_declarations, functions)):
        write_type(value.type, loosen(from_proto(value.type)))
    for function in functions:
        for body in bodies(function):
            _drop_empty(body)


def _contradicted(
    graph: GraphProto, found: Findings, *, is_inner: bool = False
) -> Iterator[tuple[str, tuple[Type, Type]]]:
    """The inner declarations that inference does not bear out, as changes."""
    for value in _inner_values(graph, is_inner) if is_inner or found.faults else ():
        declared, type = from_proto(value.type), _inferred(found, value.name)
        merged = merge(type, declared)
        # Inference has taken in all but what a body declares of a size that varies.
        varies = merged is not None and _rank(type) is not None and merged != type
        if (merged is None or varies) and not isinstance(declared, SparseType):
            yield value.name, (declared, merged or type)
    for pair in subgraph_findings(graph, found):
        yield from _contradicted(*pair, is_inner=True)


def _clear_false_in_functions(model: ModelProto, faults: list[Fault]) -> None:
    functions = {function_key(function): function for function in model.functions}
    false = [(f.function, f.path) for f in faults if f.function and f.is_declaration]
    for key, path in false:
        follow_path(functions[key], path).ClearField("type")
    for key in {key for key, _ in false}:
        for body in bodies(functions[key]):
            _drop_empty(body)


def _rewrite_inner(
    graph: GraphProto, found: Findings, doubted: set[str], exact: bool, *, is_inner: bool = False
) -> None:
    for value in _inner_values(graph, is_inner):
        if value.name in doubted or (exact and value.type.WhichOneof("value")):
            declared, type = from_proto(value.type), _inferred(found, value.name)
            new = merge(declared, type) or type
            if new != declared and not isinstance(declared, SparseType):
                write_type(value.type, new if is_complete(new) else UNKNOWN)
    if doubted:
        _drop_empty(graph, doubted)
    for inner in subgraph_findings(graph, found):
        _rewrite_inner(*inner, doubted, exact, is_inner=True)


def _rewrite_outputs(
    graph: GraphProto,
    old: GraphProto,
    found: Findings,
    doubted: set[str],
    changed: Changes | None,
    exact: bool,
) -> dict[str, tuple[Type, Type]]:
    """Returns those that had become false. One that is only in doubt loses what is not certain."""
    given = [from_proto(value.type) for value in old.input]
    given += (type for pair in (changed or {}).values() for type in pair)
    bound = {name for type in given for size in sizes_in(type) for name in dims.names_in(size)}
    uses = Counter(size for value in old.output for size in sizes_in(from_proto(value.type)))

    def label(size: Size) -> Size:
        """A name that is given to one size alone claims nothing, so it cannot be false."""
        is_label = isinstance(size, str) and dims.names_in(size) - bound == {size}
        return size if is_label and uses[size] == 1 else None

    false = {}
    for value, earlier, fact in zip(graph.output, old.output, found.outputs, strict=True):
        declared, type = from_proto(earlier.type), fact.type
        new = merge(declared, type)
        is_false = new is None and not isinstance(declared, SparseType)
        if value.name in doubted:
            pairs = zip(sizes_in(declared), sizes_in(type), strict=False)
            is_false = is_false or any(_is_false(*pair, bound) for pair in pairs)
            if not is_complete(type):  # An output needs a type, so the old one is the best guess.
                type = merge(type, shapeless(declared)) or type
            is_ranked_alike = _rank(type) == _rank(declared)
            new = (merge(type, map_sizes(declared, label)) if is_ranked_alike else None) or type
        elif is_false:
            new = type
        elif not exact or new is None:
            new = declared
        value.CopyFrom(earlier)
        if new and new != declared and is_complete(new):
            write_type(value.type, new)
        if is_false:
            false[value.name] = declared, from_proto(value.type)
    return false


def _is_false(declared: Size, size: Size, bound: set[str]) -> bool:
    """Whether an output's size contradicts the one declared, for some inputs at least."""
    if size is None or declared is None or size == declared:
        return False
    if isinstance(declared, int):
        return dims.names_in(size) <= bound
    is_plain = declared in bound and (isinstance(size, int) or size in bound)
    return is_plain or (dims.names_in(declared) <= bound and dims.differ(declared, size))


def _drop_empty(body: Body, names: set[str] | None = None) -> None:
    """Remove each `value_info` that is left with nothing to say."""
    for position in reversed(range(len(body.value_info))):
        value = body.value_info[position]
        is_empty = not (value.type.ByteSize() or value.doc_string or value.metadata_props)
        if is_empty and (names is None or value.name in names):
            del body.value_info[position]


def _inner_values(graph: GraphProto, is_inner: bool) -> Iterable[ValueInfoProto]:
    return chain(graph.value_info, graph.input, graph.output) if is_inner else graph.value_info


def _inferred(found: Findings, name: str) -> Type:
    return (found.facts.get(name) or NOTHING).type


def _rank(type: Type) -> int | None:
    tensor = tensor_in(type)
    return None if tensor is None or tensor.shape is None else len(tensor.shape)
