"""What is accepted passes onnx's full check and runs. What is right is accepted, however vague."""

import random
import re
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, numpy_helper

import modelkit as mk
from modelkit.engine.session import run_node
from modelkit.infer.facts import MAX_KNOWN
from modelkit.infer.node import infer_call
from modelkit.protos.versions import opsets_of
from tests.support.generated import generate, seeds
from tests.support.inference import holds
from tests.support.perturbed import Perturbed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def is_accepted(proto):
    try:
        mk.Model(proto).check()
    except mk.CheckError:
        return False
    return True


def is_refused_by_onnx_alone(call):
    """The exceptions of docs/limits.md."""
    last = call.inputs[-1] if call.inputs else None
    stated = call.attributes.get("output_shape", ())
    return (
        call.name == "MeanVarianceNormalization"
        or (call.name == "Pad" and len(call.inputs) == 4 and last.dtype == np.int32)
        or (call.name == "ConvTranspose" and len(stated) == call.inputs[0].ndim)
        or (call.name == "Range" and any(array.ndim for array in call.inputs))
        or (call.name == "TopK" and not call.inputs[0].size)
    )


def depends_on_unseen_data(call, error):
    """Inference follows the elements of small tensors only, and of none that holds text."""
    has_unseen = any(
        array is not None and (array.size > MAX_KNOWN or array.dtype.kind not in "biu")
        for array in call.inputs
    )
    if "not one of the categories" in str(error):  # A model's data is never a constant.
        return True
    causes = "out of range for|is not a group|is not below|by zero|finite|cannot (read|decode)"
    return has_unseen and re.search(causes, str(error)) and "axis" not in str(error)


def judge(call):
    proto = call.proto
    if not is_accepted(proto):
        return "refused"
    if not is_refused_by_onnx_alone(call):
        onnx.checker.check_model(proto, full_check=True)
    [node] = proto.graph.node
    try:
        results = run_node(node, call.inputs, opsets_of(proto.opset_import))
    except mk.RunError as error:
        # The standard's own body for FlexAttention cannot reshape an empty tensor.
        is_empty_flex = call.name == "FlexAttention" and not all(x.size for x in call.inputs)
        if is_empty_flex or depends_on_unseen_data(call, error):
            return "failed on data"
        raise
    inputs, sizes = call.blurred()
    attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
    facts = infer_call(call.operator, inputs, attributes, call.outputs)
    assert all(holds(*pair, sizes) for pair in zip(facts, results, strict=True)), (inputs, facts)
    return "ran"


def test_perturbed_node_cases():
    verdicts = Counter()
    for seed in seeds(1000):
        call = Perturbed(seed)
        try:
            verdicts[judge(call)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {call}")
            raise
    print(verdicts)
    assert min(verdicts["refused"], verdicts["ran"]) > verdicts.total() / 4


def test_generated_models_are_accepted_and_built_valid():
    for seed in seeds(20):
        built = mk.Graph.from_model(generate(seed, feeds=0).proto).build()
        onnx.checker.check_model(built.proto, full_check=True)


def perturb(graph, chance):
    """Change a size of an input, an element of an integer constant, or an attribute."""
    sizes = [size for value in graph.input for size in value.type.tensor_type.shape.dim]
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    tensors = [t for t in tensors if t.data_type == onnx.TensorProto.INT64 and np.prod(t.dims)]
    attributes = [a for node in graph.node for a in node.attribute if a.type == a.INT or a.ints]
    part, step = (
        chance.choice([*sizes, *tensors, *attributes] or [None]),
        chance.choice([-2, -1, 1, 3]),
    )
    if isinstance(part, AttributeProto):
        if part.ints:
            part.ints[chance.randrange(len(part.ints))] += step
        else:
            part.i += step
    elif isinstance(part, onnx.TensorProto):
        array = numpy_helper.to_array(part).copy()
        array.flat[chance.randrange(array.size)] += step
        part.CopyFrom(numpy_helper.from_array(array, part.name))
    elif part is not None:
        part.dim_value = max(1, part.dim_value + step)
    graph.ClearField("value_info")
    for value in graph.output:
        for size in value.type.tensor_type.shape.dim:
            size.Clear()


def test_perturbed_generated_models():
    verdicts = Counter()
    for seed in seeds(60):
        # With these, a size or a branch may depend on the data, and so may a failure.
        without = ("symbolic", "empty", "defaults", "bodies", "sequences")
        case = generate(seed, feeds=1, without=without)
        perturb(case.proto.graph, random.Random(seed))
        verdicts[accepted := is_accepted(case.proto)] += 1
        if accepted:
            model = mk.Model(case.proto)
            feeds = {
                name: value
                if isinstance(value, list)
                else np.resize(value, model.inputs[name].shape)
                for name, value in case.feeds[0].items()
            }
            try:
                onnx.checker.check_model(case.proto, full_check=True)
                model.run(feeds)
            except Exception as error:
                error.add_note(f"seed {seed}")
                if "Target shape product of 0" not in str(error):  # See docs/limits.md.
                    raise
    print(verdicts)
    assert len(verdicts) == 2
