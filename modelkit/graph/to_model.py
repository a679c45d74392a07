"""Write a whole model: its graph, then the functions, imports and IR version that follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from modelkit.errors import BuildError, BuildValueError
from modelkit.graph.changes import Change, lasting, retyped
from modelkit.graph.draft import Draft, describe
from modelkit.graph.nodes import Node, in_order
from modelkit.graph.revision import true_type
from modelkit.graph.write import Writer, needed
from modelkit.infer.shapes import sizes_in
from modelkit.ops import dims
from modelkit.protos.assumptions import write_ranges
from modelkit.protos.functions import FunctionKey, called_functions, callee_key, function_key
from modelkit.protos.names import rename_captures
from modelkit.protos.origins import Origins
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import Size, from_proto
from modelkit.protos.versions import opsets_of, required_ir_version
from modelkit.protos.walk import all_nodes, bodies, copy_of


def write_model(draft: Draft) -> tuple[ModelProto, Origins]:
    """The model, but for `write_ir_version`. Its large tensors are in `draft.constants`."""
    root = draft.root
    if draft.faults:
        nodes = needed(root.ends())[0]
        for place, fault in draft.faults.items():
            if place in nodes or not isinstance(place, Node):
                raise BuildError(fault)
    model = copy_of(draft.shell) if draft.shell else ModelProto(producer_name="modelkit")
    writer = Writer.of_needed(root)
    writer.graph(root, model.graph)
    pairs = zip(in_order(root.outputs), model.graph.output, strict=True)
    if reached := [(output, info) for output, info in pairs if output.type_before is not None]:
        labels = _labels(model.graph)
        for output, info in reached:
            retyped(info, true_type(output, labels) or output.slot.fact.type)
    if model.training_info:
        _rename_in_training(model, draft)
    if not draft.shell:
        for domain, version in draft.domains.listed.items():
            model.opset_import.add(domain=domain, version=version)
    write_imports(model, draft, writer.calls | draft.kept_functions.keys())
    for key, change in draft.doubted_functions.items():
        _loosen_function(model, key, Change(change))
    write_ranges(model, draft.assumed)
    return model, Origins(model, (draft.origins | writer.origins(root)).copy)


def write_imports(model: ModelProto, draft: Draft, calls: set[FunctionKey]) -> None:
    """Add the functions and domains that these calls need, and that the model does not have yet."""
    functions, calls = draft.functions, set(calls)
    pending = [key for key in calls if key in functions]
    while pending:
        inner = set(map(callee_key, all_nodes(functions[pending.pop()]))) - calls
        calls |= inner
        pending += (key for key in inner if key in functions)
    opsets = draft.domains.imports(key[:2] for key in calls)

    def import_into(target: ModelProto | FunctionProto, keys: Iterable[FunctionKey]) -> None:
        missing = {key[0] for key in keys} - opsets_of(target.opset_import).keys()
        for domain in sorted(missing & opsets.keys()):
            target.opset_import.add(domain=domain, version=opsets[domain])

    present = set(map(function_key, model.functions))
    for key, function in functions.items():
        if key in calls and key not in present:
            model.functions.append(function)
            import_into(model.functions[-1], map(callee_key, all_nodes(function)))
    import_into(model, calls)
    if not model.opset_import:
        model.opset_import.add(domain="", version=draft.opset)


def write_ir_version(model: ModelProto, draft: Draft, asked: int | None) -> None:
    """Set the lowest IR version. A loaded model keeps its own unless an edit needs more."""
    if asked == 3:
        _list_weights(model, draft)
    needed, feature = required_ir_version(model, counts_unused=False)
    if asked is None:
        if needed > draft.loaded_ir_need:
            model.ir_version = max(needed, model.ir_version)
    elif not isinstance(asked, int) or asked > onnx.IR_VERSION:
        raise BuildValueError(
            f"onnx {onnx.__version__} knows IR versions up to {onnx.IR_VERSION}, not {asked!r}"
        )
    elif asked < needed:
        raise BuildValueError(f"ir_version={asked} is too low: {feature} needs IR version {needed}")
    else:
        model.ir_version = asked
    if draft.shell and 0 < draft.shell.ir_version < 4 <= model.ir_version:
        # Weights had to be listed as inputs. From IR version 4, that would let a run replace them.
        weights = {slot.name for slot in draft.root.loaded.values() if slot.tensor is not None}
        inputs = [copy_of(value) for value in model.graph.input if value.name not in weights]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)


def _list_weights(model: ModelProto, draft: Draft) -> None:
    """Before IR version 4, each initializer is listed as an input, and none is a default."""
    for slot in draft.root.inputs:
        if slot.tensor is not None and not draft.is_constant(slot):
            raise BuildValueError(
                f"ir_version=3 is too low: the default of {describe(slot)} needs IR version 4"
            )
    graph = model.graph
    listed = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.name not in listed:
            graph.input.add(name=tensor.name, type=tensor_type(tensor).proto)


def _loosen_function(model: ModelProto, key: FunctionKey, change: Change) -> None:
    """A function has one set of declarations for all its calls, so those are not inferred again."""
    functions = {function_key(function): function for function in model.functions}
    call = NodeProto(domain=key[0], op_type=key[1], overload=key[2])
    for body in (
        body for function in called_functions(functions, [call]) for body in bodies(function)
    ):
        infos = [retyped(copy_of(v), lasting(from_proto(v.type), change)) for v in body.value_info]
        body.ClearField("value_info")
        body.value_info.extend(info for info in infos if info.HasField("type"))


def _labels(graph: GraphProto) -> set[Size]:
    """The names that are given to one size of one value alone."""
    types = {info.name: from_proto(info.type) for info in (*graph.value_info, *graph.output)}
    sizes = (size for type in types.values() for size in sizes_in(type))
    uses = Counter(name for size in sizes for name in dims.names_in(size))
    return {name for name, count in uses.items() if count == 1}


def _rename_in_training(model: ModelProto, draft: Draft) -> None:
    moved = {old: slot.name for old, slot in draft.root.loaded.items() if old != slot.name}
    for training in model.training_info if moved else ():
        rename_captures(training.algorithm, moved)
        for binding in (*training.initialization_binding, *training.update_binding):
            binding.key = moved.get(binding.key, binding.key)
