import numpy as np
import onnx
import pytest

from modelkit.errors import BuildValueError
from modelkit.model import Model, parse
from modelkit.passes.extract import extract
from modelkit.protos.tensors import sparse_tensor
from tests.support.engine import assert_same, run_onnxruntime
from tests.support.models import at_opset, op_types, sample_feeds

MODEL = """g (float[N,4] x, float[4] z, bool c, float k) => (float[N,4] y, float[N,4] other)
    <float[4] w = {1, 2, 3, 4}, float[4] v = {5, 6, 7, 8}, float k = {2}> {
    a = Mul(x, w)
    left, right = Split<axis = 1, num_outputs = 2>(a)
    b = Concat<axis = 1>(right, left)
    e = Mul(z, k)
    y = If(c) <then_branch = t () => (float[N,4] p) { p = my.Outer(b, e) },
               else_branch = f () => (float[N,4] q) { q = Neg(b) }>
    other = my.Spare(x, v)
}
<domain: "my", opset_import: ["" : 21, "my" : 1]> Outer (a, b) => (c) { c = my.Inner(a, b) }
<domain: "my", opset_import: ["" : 21]> Inner (a, b) => (c) { c = Add(a, b) }
<domain: "my", opset_import: ["" : 21]> Spare (a, b) => (c) { c = Sub(a, b) }"""


@pytest.mark.parametrize(
    ("inputs", "outputs", "nodes", "weights", "functions"),
    [
        (["x"], ["a"], ["Mul"], ["w"], []),
        (["c", "b", "z"], ["y"], ["Mul", "If"], ["k"], ["Outer", "Inner"]),
        (["a", "left"], ["b", "a"], ["Split", "Concat"], [], []),
        (["x", "v"], ["other"], ["Spare"], [], ["Spare"]),
        (["z", "k"], ["e"], ["Mul"], ["k"], []),
        ([], ["w"], [], ["w"], []),
    ],
)
def test_a_part_has_only_what_it_needs(inputs, outputs, nodes, weights, functions):
    model = at_opset(21, MODEL)
    part = model.extract(inputs, outputs)
    onnx.checker.check_model(part.proto, full_check=True)
    assert (list(part.inputs), list(part.outputs), op_types(part)) == (inputs, outputs, nodes)
    assert [tensor.name for tensor in part.proto.graph.initializer] == weights
    assert [function.name for function in part.proto.functions] == functions
    values = model.run(sample_feeds(model, c=True, k=2), list(dict.fromkeys(inputs + outputs)))
    feeds = {name: values[name] for name in inputs}
    assert_same(run_onnxruntime(part.proto, feeds), [values[name] for name in outputs])


def test_types_are_inferred():
    part = at_opset(21, MODEL).extract("a", "left")
    assert (str(part.inputs["a"]), str(part.outputs["left"])) == ("float[N,4]", "float[N,2]")


def test_the_inputs_can_be_left_to_be_found():
    part = extract(at_opset(21, MODEL), None, ["e"])
    assert list(part.inputs) == ["z", "k"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["b"], ["y"], "also depend on 'z', 'c'; add them"),
        (["x"], ["rihgt"], "no value 'rihgt'; did you mean right"),
        (["x"], ["p"], "inside a subgraph"),
        (["x", "x"], ["a"], "listed twice"),
        (["x"], [], "at least one output"),
    ],
)
def test_mistakes_are_named(inputs, outputs, message):
    with pytest.raises(BuildValueError, match=message):
        at_opset(21, MODEL).extract(inputs, outputs)


def test_a_value_of_unknown_type_cannot_be_an_input():
    model = at_opset(21, "g (float x) => (float y) { t = my.Custom(x)\n y = my.Custom(t) }")
    with pytest.raises(BuildValueError, match="'t' cannot be an input"):
        model.extract("t", "y")


def test_sparse_initializers_and_the_header_are_kept():
    proto = parse("g (float[2] x) => (float[2] y) { t = Add(x, s)\n y = Add(t, u) }").proto
    proto.graph.sparse_initializer.extend(sparse_tensor([5.0], [1], [2], name=n) for n in "su")
    part = Model(proto).with_metadata(author="me").extract("x", "t")
    assert (len(part.proto.graph.sparse_initializer), part.metadata) == (1, {"author": "me"})
    assert part.run({"x": np.ones(2, np.float32)})["t"].tolist() == [1, 6]


def test_weights_stay_inputs_at_ir_version_3():
    model = parse(
        '<ir_version: 3, opset_import: ["" : 8]> g (float x, float w) => (float y) '
        "<float w = {2}> { t = Neg(x)\n y = Mul(t, w) }"
    )
    onnx.checker.check_model(model.extract("t", "y").proto, full_check=True)
    assert list(model.extract("t", "y").inputs) == ["t"]


@pytest.mark.parametrize("source", ["target", "copy"])
def test_a_value_that_becomes_an_input_no_longer_fixes_shapes(source):
    model = parse("""g (float[12] x) => (float[2,6] z) <int64[2] target = {2, 6}, float[2,6] y> {
        copy = Identity(target)
        y = Reshape(x, copy)
        z = Relu(y)
    }""")
    part = model.extract(["x", source], "z")
    assert part.outputs["z"].shape == (None, None)
    assert "float[?,?] y" in str(part)
    assert model.extract(["x", source], "y").outputs["y"].shape == (None, None)
    assert model.extract("y", "z").outputs["z"].shape == (2, 6)


def test_a_new_output_takes_no_size_from_a_label():
    model = parse("""g (float[N,4] x, bool[N] keep) => (float[?,4] y) <float[1,4] a> {
        a = Compress<axis = 0>(x, keep)  y = Neg(a)
    }""")
    assert model.extract(["x", "keep"], "a").outputs["a"].shape == (None, 4)
