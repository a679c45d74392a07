"""Whether `target` refuses exactly what onnxruntime does not load, over the types of opset 21."""

import onnx
from onnx import helper

import modelkit as mk
from modelkit.ops.schemas import find_operator
from modelkit.protos.elements import ELEMENT_NAMES
from tests.support.node_cases import node_cases
from tests.support.verifying import load_error

HEADER = "| Calls | Not loaded | Refused at the call | Refused by `check` | Disagreements |\n"
HEADER += "|---|---|---|---|---|"


def main():
    found = {name: verdicts(trace) for name, trace in typed_calls()}
    counts = " | ".join(str(sum(column)) for column in zip(*found.values(), strict=True))
    wrong = [name for name, verdict in found.items() if len(set(verdict)) > 1]
    print(f"| {len(found)} | {counts} | {', '.join(wrong) or 'none'} |")


def typed_calls():
    """For each valid pair of operator and type: its name, and a function of `trace`'s keywords."""
    seen = set()
    for case in node_cases().values():
        graph = (case.model or onnx.load(f"{case.model_dir}/model.onnx")).graph
        node = graph.node[0]
        operator = find_operator(node.domain, node.op_type, 21)
        if len(graph.node) > 1 or not operator:
            continue
        types = [value.type for value in graph.input]
        for element, name in ELEMENT_NAMES.items():
            is_allowed = operator.inputs and f"tensor({name})" in operator.inputs[0].allowed
            if is_allowed and types and (node.op_type, name) not in seen:
                trace = _tracer(graph, [_retyped(type, types[0], element) for type in types])
                try:
                    trace()
                except mk.ModelkitError:  # The case is for another opset, or another type.
                    continue
                seen.add((node.op_type, name))
                yield f"{node.op_type}({name})", trace


def verdicts(trace):
    """Whether onnxruntime fails on the model, the call is refused, and the check objects."""
    model = trace()
    return (
        load_error(model) is not None,
        _raises(lambda: trace(target="onnxruntime"), unless=mk.CheckError),
        _raises(lambda: model.check(target="onnxruntime")),
    )


def _raises(work, unless=()):
    try:
        work()
    except mk.ModelkitError as error:
        return not isinstance(error, unless)
    return False


def _retyped(type, first, element):
    copy = onnx.TypeProto.FromString(type.SerializeToString())
    if type.HasField("tensor_type") and type.tensor_type.elem_type == first.tensor_type.elem_type:
        copy.tensor_type.elem_type = element
    return copy


def _tracer(graph, types):
    node = graph.node[0]
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}

    def call(*values):
        named = dict(zip((value.name for value in graph.input), values, strict=True))
        operator = getattr(mk.op, node.op_type)
        return operator(*map(named.get, node.input), **attributes, outputs=len(node.output))

    return lambda **options: mk.trace(call, *types, **options)
