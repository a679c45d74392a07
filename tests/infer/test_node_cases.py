"""Inference against the real outputs of every case that onnx ships."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, shape_inference

from modelkit.infer.check import find_problems, infer_facts
from modelkit.infer.facts import MAX_KNOWN, innermost, is_complete, map_sizes
from modelkit.protos.types import SequenceType, TensorType, from_proto
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import Bundle, to_bundle
from tests.support.engine import case_data, is_invalid_case
from tests.support.inference import as_value, describes, holds
from tests.support.node_cases import node_cases


def undeclared(case):
    """The case's model without output types, and its inputs and outputs."""
    model, feeds, outputs = case_data(case)
    model, inputs = copy_of(model), feeds.values()
    for value in model.graph.output:
        value.ClearField("type")
    model.graph.ClearField("value_info")
    return model, list(map(as_value, inputs)), outputs


def with_constants(model, inputs, kinds):
    for value, array in reversed(list(zip(model.graph.input, inputs, strict=True))):
        is_small = isinstance(array, np.ndarray | np.generic) and array.size <= MAX_KNOWN
        if is_small and array.dtype.kind in kinds and value.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
            model.graph.input.remove(value)
    return model


def with_names(model):
    """Name every fixed size of the inputs. Returns what the names stand for."""
    sizes = {}
    for i, value in enumerate(model.graph.input):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.HasField("dim_value"):
                sizes[f"n{i}_{axis}"] = dim.dim_value
                dim.dim_param = f"n{i}_{axis}"
    return sizes


def variants(case):
    for kinds, named in (("biuf", False), ("i", True), ("", True)):
        model, inputs, outputs = undeclared(case)
        with_constants(model, inputs, kinds)
        yield model, with_names(model) if named else {}, outputs


def is_as_exact(ours, theirs):
    if isinstance(theirs, SequenceType):  # Each item may have its own size, so a name says nothing.
        theirs = map_sizes(theirs, lambda size: size if isinstance(size, int) else None)
    ours, theirs = innermost(ours), innermost(theirs)
    if is_complete(theirs) and not is_complete(ours):
        return False
    if not isinstance(theirs, TensorType) or theirs.shape is None:
        return True
    return ours.shape is not None and all(
        mine is not None or other is None or str(other).startswith("unk__")
        for mine, other in zip(ours.shape, theirs.shape, strict=True)
    )


def test_inferred_facts_hold_for_the_real_outputs():
    wrong = []
    for name, case in node_cases().items():
        for model, sizes, outputs in variants(case):
            facts = infer_facts(model)
            for value, real in zip(model.graph.output, outputs, strict=True):
                fact = facts[value.name]
                if not holds(fact, real, sizes) or not is_complete(fact.type):
                    wrong.append((name, value.name, fact))
    assert not wrong


def test_inference_is_at_least_as_exact_as_that_of_onnx():
    vaguer = []
    for name, case in node_cases().items():
        model, inputs, outputs = undeclared(case)
        facts = infer_facts(with_constants(model, inputs, "i"))
        inferred = shape_inference.infer_shapes(model, data_prop=True).graph.output
        for value, real in zip(inferred, outputs, strict=True):
            ours, theirs = facts[value.name].type, from_proto(value.type)
            if describes(theirs, real) and not is_as_exact(ours, theirs):
                vaguer.append((name, ours, theirs))
    assert all(is_invalid_case(name) for name, *_ in vaguer), vaguer


def test_every_case_passes_the_check():
    found = {
        name: find_problems(Bundle(case_data(case)[0], {})) for name, case in node_cases().items()
    }
    assert set(filter(found.get, found)) == set(filter(is_invalid_case, found))


def test_the_models_that_onnx_ships_pass_the_check():
    data = Path(onnx.__file__).parent / "backend" / "test" / "data"
    paths = [path for path in data.rglob("*.onnx") if "node" not in path.relative_to(data).parts]
    found = {path: find_problems(to_bundle(onnx.load(path))) for path in paths}
    assert found
    assert not {path: problems for path, problems in found.items() if problems}


@pytest.mark.download
@pytest.mark.parametrize("fixture", ["minilm_path", "minilm_int8_path"])
def test_minilm_has_no_unknown_size(fixture, request):
    bundle = to_bundle(onnx.load(request.getfixturevalue(fixture)))
    assert not find_problems(bundle)
    facts = infer_facts(bundle.proto)
    assert not [name for name, f in facts.items() if f.type.shape is None or None in f.type.shape]
    assert str(facts["last_hidden_state"].type) == "float[batch_size,sequence_length,384]"


@pytest.mark.download
def test_piper_passes_the_check(piper_path):
    assert not find_problems(to_bundle(onnx.load(piper_path)))
