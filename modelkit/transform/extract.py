"""Cut out the part of a model that computes some values from others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, ValueInfoProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean
from modelkit.infer.call import small_count
from modelkit.infer.facts import Fact
from modelkit.infer.flow import Findings
from modelkit.infer.graph import model_flow
from modelkit.protos.functions import called_functions, function_key
from modelkit.protos.names import Names, value_names
from modelkit.protos.types import UNKNOWN, TensorType, from_proto, has_kind
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import all_nodes, bodies, copy_of, defined_names, needed_for
from modelkit.transform.declarations import redeclare


def extract(
    model: ModelProto, inputs: Iterable[str] | None, outputs: Iterable[str] | None
) -> ModelProto:
    """The model from `inputs` to `outputs`, with only the nodes, weights and functions it needs.

    None stands for the model's own outputs, or for those of its inputs that are needed.
    """
    graph = model.graph
    own_inputs = [value.name for value in graph.input]
    own_outputs = [value.name for value in graph.output]
    sources = [] if inputs is None else _listed(graph, inputs, "input")
    targets = own_outputs if outputs is None else _listed(graph, outputs, "output")
    if not targets:
        raise BuildValueError("extract needs at least one output")
    positions, needed = needed_for(targets, graph.node, set(sources))
    stored = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    others = [name for name in own_inputs if name in needed]
    if inputs is not None and (missing := [name for name in others if name not in stored]):
        raise BuildValueError(
            f"the outputs also depend on {', '.join(map(repr, missing))}; "
            f"add {'it' if len(missing) == 1 else 'them'} to the inputs"
        )
    # Before IR version 4, every initializer had to be an input too.
    signature = sources + others if inputs is None or model.ir_version < 4 else sources
    with_defaults = needed | set(sources).intersection(own_inputs)

    result = copy_of(model)
    part = result.graph
    _keep(part.node, [graph.node[position] for position in positions])
    _keep(part.initializer, [t for t in graph.initializer if t.name in with_defaults])
    sparse = [s for s in graph.sparse_initializer if s.values.name in with_defaults]
    _keep(part.sparse_initializer, sparse)
    _unhook(part, set(sources))
    declared = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
    own = {*own_inputs, *own_outputs}
    is_whole = own.issuperset(targets) and set(own_inputs).issuperset(signature)
    found = Findings({}) if is_whole else model_flow(model).graph(graph, {})
    facts = {name: fact for name, fact in found.facts.items() if fact}
    inferred = {name: fact for name, fact in facts.items() if name not in own}
    _keep(part.input, [_describe(name, declared, inferred) for name in signature])
    _keep(part.output, [_describe(name, declared, inferred) for name in targets])
    for value in part.input:
        if value.name not in own and from_proto(value.type) is UNKNOWN:
            raise BuildValueError(f"{value.name!r} cannot be an input: its type is not known")
    present = defined_names(part)
    inner = present.difference(signature, targets)
    _keep(part.value_info, [value for value in graph.value_info if value.name in inner])
    _keep_annotations(graph, part, present)

    result.ClearField("training_info")
    functions = {function_key(function): function for function in model.functions}
    _keep(result.functions, called_functions(functions, all_nodes(part)))
    domains = {"", *(canonical_domain(node.domain) for node in all_nodes(result))}
    imports = [entry for entry in model.opset_import if canonical_domain(entry.domain) in domains]
    _keep(result.opset_import, imports or model.opset_import)
    cut = {name: facts[name] for name in sources if name in facts and name not in own_inputs}
    changed = {name: (fact.type, fact.type) for name, fact in cut.items() if _is_freed(fact)}
    # A default that is left out becomes a constant, and may decide an If.
    is_as_inferred = facts and not (changed or found.faults or others)
    return result if is_as_inferred else redeclare(result, changed).model


def _is_freed(fact: Fact) -> bool:
    """Whether a value that becomes an input may have decided sizes that its type does not."""
    type = fact.type
    if not isinstance(type, TensorType) or type.shape is None or None in type.shape:
        return True
    is_small = small_count(type.shape) is not None
    return fact.values is not None or (is_small and has_kind(type, "biu"))


def _listed(graph: GraphProto, names: Iterable[str], role: str) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    known = defined_names(graph)
    seen: dict[str, None] = {}
    for name in listed:
        if not isinstance(name, str):
            raise BuildTypeError(f"an {role} is given by its name, not as {name!r}")
        if name in seen:
            raise BuildValueError(f"the {role} {name!r} is listed twice")
        if name not in known:
            if any(name in defined_names(body) for body in bodies(graph)):
                raise BuildValueError(f"{name!r} is inside a subgraph, so it cannot be an {role}")
            raise BuildValueError(f"there is no value {name!r}{did_you_mean(name, known)}")
        seen[name] = None
    return list(seen)


def _unhook(graph: GraphProto, sources: set[str]) -> None:
    """A node that is kept for one output must not also define another that is now an input."""
    names = None
    for node in graph.node:
        if not sources.isdisjoint(node.output):
            names = names or Names(value_names(graph))
            node.output[:] = [names.fresh(n) if n in sources else n for n in node.output]


def _describe(
    name: str, declared: Mapping[str, ValueInfoProto], facts: Mapping[str, Fact]
) -> ValueInfoProto:
    value = copy_of(declared[name]) if name in declared else ValueInfoProto(name=name)
    if name in facts and facts[name].type not in (UNKNOWN, from_proto(value.type)):
        value.type.CopyFrom(facts[name].type.proto)
    return value


def _keep_annotations(graph: GraphProto, part: GraphProto, present: set[str]) -> None:
    """Keep the quantization annotations of what is left, and the initializers that they name."""
    kept = [note for note in graph.quantization_annotation if note.tensor_name in present]
    _keep(part.quantization_annotation, kept)
    named = {entry.value for note in kept for entry in note.quant_parameter_tensor_names} - present
    part.initializer.extend(tensor for tensor in graph.initializer if tensor.name in named)


def _keep(field: Any, items: Iterable[Any]) -> None:
    del field[:]
    field.extend(items)
