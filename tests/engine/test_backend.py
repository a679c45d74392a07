import numpy as np
import pytest
from onnx import helper

from modelkit import backend
from modelkit.errors import RunError
from modelkit.model import Model
from tests.support.engine import assert_same, floats, run_op, sample, text_model

X = floats(-1, 2)
MODEL = text_model("g (float[2] x, float[2] w = {1, 1}) => (float[2] y) { y = Add(x, w) }")


@pytest.mark.parametrize(
    ("inputs", "expected"), [(X, X + 1), ([X], X + 1), ([X, X], X + X), ({"x": X}, X + 1)]
)
def test_inputs_by_position_or_name(inputs, expected):
    outputs = backend.run_model(MODEL, inputs)
    assert_same([outputs[0], outputs["y"]], [expected, expected])


def test_any_form_of_model(tmp_path):
    Model(MODEL).save(tmp_path / "model.onnx")
    for model in (Model(MODEL), tmp_path / "model.onnx"):
        assert_same(backend.prepare(model, kernels={("", "Add"): np.subtract}).run(X), [X - 1])


def test_run_node_at_an_opset():
    softmax, x = helper.make_node("Softmax", ["x"], ["y"]), sample((2, 3, 4))
    assert_same(backend.run_node(softmax, [x]), run_op("Softmax", 13, [x]))
    assert_same(backend.run_node(softmax, [x], opset_version=11), run_op("Softmax", 11, [x]))


def test_run_node_with_an_omitted_input():
    clip, one = helper.make_node("Clip", ["x", "", "high"], ["y"]), np.float32(1)
    for inputs in ([X, one], [X, None, one], {"x": X, "high": one}):
        assert_same(backend.run_node(clip, inputs), [floats(-1, 1)])
    with pytest.raises(RunError, match="missing input 'high'"):
        backend.run_node(clip, {"x": X})


def test_refusals():
    assert backend.supports_device("CPU:0")
    assert not backend.is_compatible(MODEL, "CUDA")
    with pytest.raises(RunError, match="not on CUDA"):
        backend.prepare(MODEL, "CUDA")
    with pytest.raises(RunError, match="expected 1 inputs"):
        backend.run_model(MODEL, [])


def test_run_node_converts_its_inputs_as_a_session_does():
    concat = helper.make_node("StringConcat", ["a", "b"], ["y"])
    joined = backend.run_node(concat, [np.array(["a"]), np.array([b"bc"])])
    assert_same(joined, [np.array(["abc"], object)])
    reshape = helper.make_node("Reshape", ["x", "shape"], ["y"])
    assert_same(backend.run_node(reshape, [X, [2, 1]]), [X.reshape(2, 1)])


def test_run_node_with_a_kernel():
    custom = helper.make_node("Flip", ["x"], ["y"], domain="my")
    assert_same(backend.run_node(custom, [X], kernels={("my", "Flip"): np.flip}), [X[::-1]])
