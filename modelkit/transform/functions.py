"""Replace calls to local functions with their bodies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from onnx import FunctionProto, ModelProto, NodeProto, helper

from modelkit.errors import BuildValueError, CheckError, did_you_mean, printable
from modelkit.infer.graph import write_type
from modelkit.infer.shapes import shapeless, without_names
from modelkit.ops.schemas import find_operator
from modelkit.protos.damage import spelt_out
from modelkit.protos.functions import (
    FunctionKey,
    Functions,
    bind_attributes,
    called_functions,
    callee_key,
    expand_call,
    function_key,
    function_table,
)
from modelkit.protos.names import Names, value_names
from modelkit.protos.types import from_proto
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of
from modelkit.protos.walk import Body, all_nodes, copy_of, graphs_of, inner_declarations, subgraphs
from modelkit.transform.opset.convert import with_opset
from modelkit.transform.order import set_nodes

MAX_NODES = 5_000_000
"""A few functions that each call the next twice can stand for more nodes than memory holds."""

MAX_DEPTH = 31  # Protobuf cannot read a model whose subgraphs nest deeper.


def inline_functions(model: ModelProto, names: Sequence[str] | None = None) -> ModelProto:
    """The same model without these local functions, or any. All move to the model's opsets."""
    result = copy_of(model)
    chosen = _chosen(model, names)
    if not chosen:
        return result
    used = _used_functions(model)
    if names is None:
        result.ClearField("functions")
        result.functions.extend(used)
    result = with_common_opsets(result)
    functions = function_table(result.functions)
    kept = [function for key, function in functions.items() if key not in chosen]
    inlined = {key: function for key, function in functions.items() if key in chosen}
    roots: list[Body] = [*graphs_of(result), *kept]
    values = Names(name for root in roots for name in value_names(root))
    nodes = Names(node.name for root in roots for node in all_nodes(root))
    _loosen_shared_declarations(result, functions, chosen)
    for function in kept:
        _require_same_defaults(function, inlined)
    for root in roots:
        _inline(root, inlined, values, nodes)
    for position in reversed(range(len(result.functions))):
        if function_key(result.functions[position]) in chosen:
            del result.functions[position]
    opsets = opsets_of(result.opset_import)
    for function in kept:
        for domain in sorted(_domains(function) - opsets_of(function.opset_import).keys()):
            function.opset_import.add(domain=domain, version=opsets.get(domain, 1))
    gone = {key[0] for key in chosen} - set(NEWEST_OPSETS) - _domains(result)
    for position in reversed(range(len(result.opset_import))):
        if result.opset_import[position].domain in gone:
            del result.opset_import[position]
    return result


def _chosen(model: ModelProto, names: Sequence[str] | None) -> set[FunctionKey]:
    by_name = defaultdict(set)
    for key in map(function_key, model.functions):
        by_name[key[1]].add(key)
        by_name[f"{key[0]}.{key[1]}"].add(key)
    for name in names or ():
        if name not in by_name:
            hint = did_you_mean(str(name), by_name)
            raise BuildValueError(f"the model has no function {name!r}{hint}")
    return {key for name in (by_name if names is None else names) for key in by_name[name]}


def _domains(root: Body | ModelProto) -> set[str]:
    return {canonical_domain(node.domain) for node in all_nodes(root)}


def _require_same_defaults(caller: FunctionProto, inlined: Functions) -> None:
    """An attribute that is passed on unset takes the callee's default, which inlining removes."""
    for node in all_nodes(caller):
        callee = inlined.get(callee_key(node), FunctionProto())
        defaults = {attribute.name for attribute in callee.attribute_proto}
        for attribute in node.attribute:
            if attribute.name in defaults and attribute.ref_attr_name in caller.attribute:
                raise BuildValueError(
                    printable(
                        f"{caller.name} needs the default of {attribute.name} in {callee.name}; "
                        "inline both or neither"
                    )
                )


def _used_functions(model: ModelProto) -> list[FunctionProto]:
    """The functions that are called. Recursion and vast expansions are refused here."""
    try:
        functions = function_table(model.functions)
    except CheckError as error:
        raise BuildValueError(f"cannot inline: {error}") from None
    sizes: dict[object, int] = {}
    for key, function in functions.items():
        sizes[key] = sum(sizes.get(callee_key(node), 1) for node in all_nodes(function))
    nodes = [node for root in graphs_of(model) for node in all_nodes(root)]
    if (size := sum(sizes.get(callee_key(node), 0) for node in nodes)) > MAX_NODES:
        raise BuildValueError(f"inlining would make {size:,} nodes; the limit is {MAX_NODES:,}")
    depths: dict[object, int] = {}
    for key, function in functions.items():
        depths[key] = _depth(function, depths)
    if (depth := max(_depth(root, depths) for root in graphs_of(model))) > MAX_DEPTH:
        raise BuildValueError(f"inlining would nest subgraphs {depth} deep, over {MAX_DEPTH}")
    return called_functions(functions, nodes)


def _depth(body: Body, depths: Mapping[object, int]) -> int:
    """The most levels of subgraphs in a body, once its calls are inlined."""
    levels = (
        depths.get(callee_key(node), 0)
        + max((1 + _depth(graph, depths) for graph in subgraphs(node)), default=0)
        for node in body.node
    )
    return max(levels, default=0)


def fits_opset(function: FunctionProto, opset: int) -> bool:
    """Whether a function's operators are the same at an opset, as onnx's checker requires."""
    own = opsets_of(function.opset_import).get("", opset)
    names = {node.op_type for node in all_nodes(function) if not canonical_domain(node.domain)}
    return all(find_operator("", name, own) is find_operator("", name, opset) for name in names)


def with_common_opsets(model: ModelProto) -> ModelProto:
    """The same model, importing each domain that its functions use, at the version that they do.

    The functions move to the model's opsets or, failing that, everything moves to the highest.
    """
    own = opsets_of(model.opset_import)
    imports = [own, *(opsets_of(function.opset_import) for function in model.functions)]
    for domain in NEWEST_OPSETS:
        versions = {opsets[domain] for opsets in imports if domain in opsets}
        if len(versions) > 1:
            first = own.get(domain, max(versions))
            try:
                model = with_opset(model, first, domain)
            except BuildValueError:
                if first == max(versions):
                    raise
                model = with_opset(model, max(versions), domain)
    own = opsets_of(model.opset_import)
    if missing := [entry for entry in _merged_imports(model).items() if entry[0] not in own]:
        model = copy_of(model)
        model.opset_import.extend(helper.make_opsetid(*entry) for entry in missing)
    return model


def _merged_imports(model: ModelProto) -> dict[str, int]:
    """The version of each domain. We cannot convert a custom one, so those must agree."""
    merged, functions = opsets_of(model.opset_import), function_table(model.functions)
    for function in functions.values():
        opsets = opsets_of(function.opset_import)
        operators = (node for node in all_nodes(function) if callee_key(node) not in functions)
        for domain in sorted({"", *(canonical_domain(node.domain) for node in operators)}):
            if domain in opsets and merged.setdefault(domain, opsets[domain]) != opsets[domain]:
                raise BuildValueError(
                    printable(
                        f"the function {function.name} uses version {opsets[domain]} of "
                        f"{domain}, and the rest of the model uses version {merged[domain]}"
                    )
                )
    return merged


def _loosen_shared_declarations(
    model: ModelProto, functions: Functions, chosen: set[FunctionKey]
) -> None:
    """A function's names for sizes are its own, and its shapes may hold for only one call."""
    calls = Counter(callee_key(node) for root in graphs_of(model) for node in all_nodes(root))
    for key, function in reversed(list(functions.items())):  # Callers come first.
        for node in all_nodes(function):
            calls[callee_key(node)] += calls[key]
        if key not in chosen:
            continue
        for value in function.value_info if calls[key] > 1 else ():
            write_type(value.type, shapeless(from_proto(value.type)))
        for value in inner_declarations(function):
            write_type(value.type, without_names(from_proto(value.type)))


def _inline(graph: Body, functions: Functions, values: Names, node_names: Names) -> None:
    pending = list(reversed(graph.node))
    nodes: list[NodeProto] = []
    changed = False
    while pending:
        node = pending.pop()
        function = functions.get(callee_key(node))
        if function is None:
            for inner in subgraphs(node):
                _inline(inner, functions, values, node_names)
            nodes.append(node)
            continue
        # Rename first: a graph that the call passes in speaks of the caller's values.
        body = bind_attributes(expand_call(node, function, values), node.attribute)
        for part in body.node:
            if part.name:
                part.name = node_names.fresh(
                    f"{spelt_out(node.name or function.name)}/{spelt_out(part.name)}"
                )
        graph.value_info.extend(body.value_info)
        pending.extend(reversed(body.node))
        changed = True
    if changed:
        set_nodes(graph, nodes)
