import numpy as np
import pytest
from onnx import ModelProto, TensorProto

from modelkit.infer.check import find_problems
from modelkit.protos.tensors import sparse_tensor, tensor
from modelkit.protos.weights import Bundle, to_bundle
from modelkit.text import parse_model

HEADER = '<ir_version: 10, opset_import: ["" : 18, "my" : 1]>\n'
FUNCTION = '<domain: "my", opset_import: ["" : 18, "my" : 1]>\n'
NODE = ("graph", "node", 0)


def model_of(nodes, rest=""):
    return parse_model(
        f"{HEADER} g (float[N,3] data, int64[3] i, bool c) => (float[N,3] y) {{ {nodes} }} {rest}"
    )


def only_problem(model):
    [problem] = find_problems(Bundle(model, {}))
    return problem


@pytest.mark.parametrize(
    ("nodes", "message", "path"),
    [
        ("y = Add(data, date)", "'date' is not defined; did you mean data?", (*NODE, "input", 1)),
        ("z = Neg(data)", "the output 'y' is not defined", ("graph", "output", 0)),
        (
            "y = Neg(data) y = Abs(data)",
            "already defined, by Neg node",
            ("graph", "node", 1, "output", 0),
        ),
        ("y = Neg(t) t = Neg(data)", "'t' is used before Neg node", (*NODE, "input", 0)),
        ("y = Neg(t) t = Abs(y)", "cycle: Neg node for 'y' -> Abs node for 't' -> Neg", NODE),
        ("t = Rellu(data) y = Neg(t)", "did you mean Relu?", NODE),
        ("y = Gelu(data)", "Gelu needs opset 20, but the opset is 18", NODE),
        ('y = Pad<mode = "reflekt">(data, i)', "did you mean reflect?", (*NODE, "attribute", 0)),
        ("t = other.F(data) y = other.F(t)", "the domain 'other' has no opset import", NODE),
        ("y = Concat<axes = 0>(data)", "did you mean axis?", (*NODE, "attribute", 0)),
        ("y = Softmax<axis = 1.0>(data)", "axis must be INT, not FLOAT", (*NODE, "attribute", 0)),
        ("y = Concat(data)", "Concat is missing the required attribute axis", NODE),
        ("t = Add(data, i) y = MatMul(t, t)", "cannot combine float[N,3] with int64[3]", NODE),
        (
            "y = Shape(data)",
            "declared as float[N,3], but Shape node for 'y' gives int64[2]",
            ("graph", "output", 0),
        ),
        (
            "y = If(c) <then_branch = a () => (p) { p = Neg(data) },"
            " else_branch = b () => (q) { t = Neg(data) q = Add(t, i) }>",
            "Add node for 'q' in else_branch of If node for 'y': Add cannot combine",
            (*NODE, "attribute", 1, "g", "node", 1),
        ),
        (
            "y = If(c) <then_branch = a () => (p) { p = Neg(data) },"
            " else_branch = b () => (q) { q = Neg(p) }>",
            "'p' is not defined",
            (*NODE, "attribute", 1, "g", "node", 0, "input", 0),
        ),
    ],
)
def test_one_mistake_is_one_problem(nodes, message, path):
    problem = only_problem(model_of(nodes))
    assert message in problem.message
    assert problem.path == path


@pytest.mark.parametrize(
    ("call", "function", "message", "path"),
    [
        (
            "t = my.F(data, i) y = my.F(data, i)",
            "F (a, b) => (z) { z = Add(a, b) }",
            "Add node for 'z' in function F called by F node for 't': Add cannot combine",
            ("functions", 0, "node", 0),
        ),
        (
            "y = Neg(data)",
            "F (a) => (z) { z = Nag(a) }",
            "did you mean Neg?",
            ("functions", 0, "node", 0),
        ),
        ("y = my.F(data)", "F (a) => (z) { z = my.F(a) }", "recursive: F -> F", ("functions", 0)),
        ("y = my.F(data, i)", "F (a) => (z) { z = Neg(a) }", "F takes 1 input, not 2", NODE),
        (
            "y = my.F<slop = 1.0>(data)",
            "F <slope> (a) => (z) { z = Elu<alpha: float = @slope>(a) }",
            "did you mean slope?",
            (*NODE, "attribute", 0),
        ),
    ],
)
def test_a_mistake_with_a_function(call, function, message, path):
    problem = only_problem(model_of(call, FUNCTION + function))
    assert message in problem.message
    assert problem.path == path


def test_every_problem_is_found_in_order():
    model = model_of("a = Add(data, i) b = Neg(nothing) d = Rellu(data) y = Sum(a, b, d)")
    assert [problem.path[2] for problem in find_problems(Bundle(model, {}))] == [0, 1, 2]


def test_element_types_are_still_checked_after_a_conflict_of_shapes():
    model = model_of("v = Shape(data) a = MatMul(i, v) y = Add(data, a)")
    first, second = find_problems(Bundle(model, {}))
    assert "3 is not 2" in first.message
    assert "the element types differ" in second.message


def test_metadata_needs_no_ir_version():
    model = model_of("k = Constant<value = float {1}>() y = Add(data, k)")
    model.ir_version = 8
    model.graph.node[0].metadata_props.add(key="source", value="net.py")
    assert find_problems(Bundle(model, {})) == []


def test_an_ir_version_that_is_too_low():
    model = model_of("y = my.F(data)", FUNCTION + "F (a) => (z) { z = Neg(a) }")
    model.ir_version = 7
    problem = only_problem(model)
    assert (problem.message, problem.path) == (
        "a local function needs IR version 8, but the model has 7",
        ("ir_version",),
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"raw_data": b"1234"}, "12 bytes, but has 4"),
        ({"float_data": [1, 2]}, "3 values, but has 2"),
        (
            {
                "data_location": TensorProto.EXTERNAL,
                "external_data": [{"key": "location", "value": "w.bin"}],
            },
            "'w.bin', which was not read",
        ),
    ],
)
def test_data_that_does_not_fit(fields, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.bin").write_bytes(bytes(12))
    model = model_of("y = Add(data, w)")
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[3], **fields)
    problem = only_problem(model)
    assert message in problem.message
    assert problem.path == ("graph", "initializer", 0)


def test_held_and_sparse_weights_pass():
    model = model_of("t = MatMul(data, held) y = MatMul(t, sparse)")
    model.graph.initializer.append(tensor(np.ones((3, 999), np.float32), name="held"))
    model.graph.sparse_initializer.append(sparse_tensor([1.0], [0], [999, 3], name="sparse"))
    bundle = to_bundle(model)
    assert bundle.weights
    assert find_problems(bundle) == []


def test_an_unknown_rank_passes():
    model = parse_model(HEADER + "g (float[] x) => (float[] y) { y = Neg(x) }")
    assert find_problems(Bundle(model, {})) == []


def test_the_checker_of_onnx_has_the_last_word():
    model = model_of("y = Neg(data)")
    model.graph.name = ""
    assert "'name'" in only_problem(model).message
    assert only_problem(ModelProto()).message == "the model has no graph"


def test_names_cannot_act_on_a_terminal():
    model = model_of("y = Neg(data)")
    model.graph.node[0].input[0] = "\x1b[2J"
    assert only_problem(model).message.isprintable()
