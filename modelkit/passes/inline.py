"""Replace calls to local functions with their bodies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

from onnx import FunctionProto, ModelProto, helper

from modelkit.errors import BuildValueError, CheckError, did_you_mean, printable
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.functions import (
    drop_functions,
    inline_call,
    open_function,
    replace_function,
    write_function,
)
from modelkit.graph.inference import infer_again
from modelkit.graph.nodes import Block
from modelkit.graph.to_model import Written, keep_imports
from modelkit.model import Model, as_written, open_graph, with_same_nodes
from modelkit.passes.opset.convert import with_opset
from modelkit.protos.functions import (
    FunctionKey,
    Functions,
    called_functions,
    callee_key,
    function_key,
    function_table,
    with_callees,
)
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of
from modelkit.protos.walk import Body, all_nodes, copy_of, graphs_of, subgraphs

MAX_NODES = 5_000_000
"""A few functions that each call the next twice can stand for more nodes than memory holds."""

MAX_DEPTH = 31  # Protobuf cannot read a model whose subgraphs nest deeper.


def inline_functions(model: Model, names: Sequence[str] | None = None) -> Model:
    """The same model without these local functions, or any. All move to the model's opsets."""
    proto = model.bundle.proto
    if not _chosen(proto, names):
        return model
    used = _used_functions(proto)
    if names is None and len(used) < len(proto.functions):
        draft = open_graph(model)
        drop_functions(draft, list(draft.functions))
        model = as_written(Written(draft), model)
    model = with_common_opsets(model)
    draft, chosen = open_graph(model), _chosen(model.bundle.proto, names)
    functions, shared = dict(draft.functions), _shared(model.bundle.proto)
    for function in (f for key, f in functions.items() if key not in chosen):
        _require_same_defaults(function, {key: functions[key] for key in chosen})
        if _inline_within(body := open_function(draft, function), chosen, shared):
            replace_function(draft, write_function(body, function), body)
    _inline_within(draft, chosen, shared)
    infer_again(draft)
    for key in chosen:
        del draft.functions[key]
    written = Written(draft)
    gone = set(map(attrgetter("domain"), proto.functions)) - NEWEST_OPSETS.keys()
    gone -= {
        key[0] for key in with_callees(draft.functions, written.calls | draft.functions.keys())
    }
    keep_imports(written.proto, lambda domain: domain not in gone)
    return as_written(written, model)


def _inline_within(draft: Draft, chosen: set[FunctionKey], shared: set[FunctionKey]) -> bool:
    def inline(block: Block) -> None:
        for node in edit.sweep(block, again=True):
            if node.key in chosen:
                inline_call(node, is_shared=node.key in shared)
            else:
                for body in node.bodies:
                    inline(body)

    for block in draft.top_blocks():
        inline(block)
    return draft.edits.is_edited


def _shared(model: ModelProto) -> set[FunctionKey]:
    """The functions that are called more than once."""
    calls = Counter(callee_key(node) for root in graphs_of(model) for node in all_nodes(root))
    for key, function in reversed(function_table(model.functions).items()):  # Callers come first.
        for node in all_nodes(function):
            calls[callee_key(node)] += calls[key]
    return {key for key, count in calls.items() if count > 1}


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


def with_common_opsets(model: Model) -> Model:
    """The same model, importing each domain that its functions use, at the version that they do.

    The functions move to the model's opsets or, failing that, everything moves to the highest.
    """
    own = model.opsets
    imports = [own, *(opsets_of(f.opset_import) for f in model.bundle.proto.functions)]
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
    proto, own = copy_of(model.bundle.proto), model.opsets
    missing = (entry for entry in _merged_imports(proto).items() if entry[0] not in own)
    proto.opset_import.extend([helper.make_opsetid(*entry) for entry in missing])
    return with_same_nodes(model, proto)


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
