"""Calls that shapes, constants and attributes show to be wrong, each beside one that is right."""

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit import op

ML = {"domain": "ai.onnx.ml"}
IMAGE = "float[N,4,5,5]"
HEADS = ["float[B,6,S,8]", "float[B,2,S,8]", "float[B,2,S,8]"]
RECURRENT = ["float[S,B,3]", "float[1,8,3]", "float[1,8,2]"]
TREE = {
    "n_targets": 1,
    "tree_roots": [0],
    "nodes_featureids": [1],
    "nodes_splits": np.float32([0.5]),
    "nodes_modes": np.uint8([0]),
    "nodes_truenodeids": [0],
    "nodes_trueleafs": [1],
    "nodes_falsenodeids": [1],
    "nodes_falseleafs": [1],
    "leaf_targetids": [0, 0],
    "leaf_weights": np.float32([1, 2]),
}
OLD_TREE = {
    "n_targets": 1,
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0, 0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}
ENCODER = {"keys_strings": ["a"], "values_floats": [1.0], "default_int64": -1, **ML}
LINEAR = {"coefficients": [1.0] * 6, "classlabels_ints": [0, 1, 2], **ML}
ROTARY = ["float[B,9,S,8]", "float[16,4]", "float[16,4]", "int64[B,S]"]

# The operator, a right call, what is changed in it (inputs by position), and the message.
CASES = [
    ("DequantizeLinear", ["int8[64,5]", "float[64]"], {"axis": 0}, {"axis": 1}, "shape [5]"),
    ("QuantizeLinear", ["float[2,9]", "float[2,3]"], {"block_size": 4}, {"block_size": 8}, "[2,2]"),
    ("QuantizeLinear", ["float[2,3]", "float[3]"], {}, {"opset": 12}, "before opset 13"),
    ("QuantizeLinear", ["float[2,3]", "float[3]", "int8[3]"], {}, {2: "int8"}, "that of y_scale"),
    ("MatMulInteger", ["uint8[4,3]", "uint8[3,2]", "uint8[4]"], {}, {2: "uint8[3]"}, "each row"),
    ("RotaryEmbedding", ROTARY, {"opset": 23}, {1: "float[16,8]"}, "shape [?,4]"),
    ("Attention", HEADS, {"opset": 23}, {0: "float[B,5,S,8]"}, "5 query heads among 2"),
    ("Attention", HEADS, {"opset": 23}, {"q_num_heads": 3}, "has 6 heads"),
    ("Attention", [*HEADS, "bool[6,S,S]"], {"opset": 23}, {3: "bool[2,S,S]"}, "attn_mask"),
    ("NonMaxSuppression", ["float[1,9,4]", "float[1,3,9]"], {}, {1: "float[1,9,3]"}, "[1,?,9]"),
    ("GroupNormalization", [IMAGE, *["float[4]"] * 2], {"num_groups": 2}, {1: "float[2]"}, "[4]"),
    ("BatchNormalization", [IMAGE, *["float[4]"] * 4], {"opset": 7}, {"spatial": 0}, "[4,5,5]"),
    ("Conv", [IMAGE, "float[1,4,3,3]"], {"pads": [1] * 4}, {"auto_pad": "VALID"}, "not both"),
    ("LSTM", [*RECURRENT, "float[1,16]"], {}, {3: "float[1,8]"}, "4 gates"),
    ("LSTM", RECURRENT, {}, {"activations": ["Sigmoid", "Tanh", "Than"]}, "did you mean Tanh?"),
    ("GridSample", [IMAGE, "float[N,2,2,2]"], {}, {1: "float[N,2,2,3]"}, "a point in"),
    ("ScatterND", ["float[4,3]", "int64[2,1]", "float[2,3]"], {}, {2: "float[2]"}, "[2,3]"),
    ("Einsum", ["float[2,3]"] * 2, {"equation": "...i,...i"}, {1: "float[3]"}, "equally many"),
    ("TopK", ["float[N]", [1]], {}, {1: [0]}, "a positive K"),
    ("Div", ["int64[N]", np.int64(2)], {}, {1: np.int64(0)}, "integers by 0"),
    ("Sum", ["float[3]", "float[1]"], {}, {"opset": 7}, "no broadcasting before opset 8"),
    ("Flatten", [IMAGE], {"axis": -1}, {"opset": 10}, "only from opset 11"),
    ("Unsqueeze", [IMAGE], {"axes": [-1], "opset": 11}, {"opset": 10}, "only from opset 11"),
    ("Pad", ["float[3]", [1, 1]], {"mode": "wrap"}, {"opset": 18}, "'wrap' before opset 19"),
    ("Pad", ["float[3]", [1, 1]], {}, {"mode": "padding"}, "constant, reflect, edge or wrap"),
    ("Gelu", ["float[3]"], {}, {"approximate": ""}, "it may be none or tanh"),
    ("GridSample", [IMAGE, "float[N,2,2,2]"], {}, {"mode": "bilinear"}, "did you mean linear?"),
    ("RegexFullMatch", ["string[N]"], {"pattern": "a+"}, {"pattern": "(a"}, "these attributes"),
    ("OneHotEncoder", ["int64[N]"], {"cats_int64s": [1], **ML}, {0: "string[N]"}, "cats_strings"),
    ("LabelEncoder", ["string[N]"], ENCODER, {"default_int64": 7}, "no use for default_int64"),
    ("Scaler", ["float[N,2]"], {"scale": [1.0, 2.0], **ML}, {0: "float[N,3]"}, "each feature"),
    ("LinearClassifier", ["float[N,2]"], LINEAR, {0: "float[N,3]"}, "2 columns, not 3"),
    ("LinearClassifier", ["float[N,F]"], LINEAR, {"coefficients": [1.0] * 5}, "do not make 3 rows"),
    ("ZipMap", ["float[N,1]"], {"classlabels_int64s": [4], **ML}, {0: "float[N,2]"}, "columns"),
    ("TreeEnsemble", ["float[N,2]"], TREE | ML, {"nodes_falsenodeids": [7]}, "no leaf 7"),
    ("TreeEnsemble", ["float[N,2]"], TREE | ML, {0: "float[N,1]"}, "read 2 features"),
    (
        "TreeEnsembleRegressor",
        ["float[N,2]"],
        OLD_TREE | ML | {"opset": 3},
        {"target_nodeids": [1, 5]},
        "tree 0 has no node 5",
    ),
]


@pytest.mark.parametrize(("name", "inputs", "keywords", "change", "message"), CASES)
def test_one_change_makes_a_call_wrong(name, inputs, keywords, change, message):
    mk.infer_node(name, inputs, **keywords)
    inputs = [change.get(position, given) for position, given in enumerate(inputs)]
    keywords = keywords | {key: value for key, value in change.items() if isinstance(key, str)}
    with pytest.raises(mk.BuildError) as raised:
        mk.infer_node(name, inputs, **keywords)
    assert message in str(raised.value)


def test_trees_are_checked_when_their_tensors_are_large():
    x = mk.Graph("g").input("x", mk.float32["N", 2])
    tree = TREE | {"leaf_targetids": [0] * 999, "leaf_weights": np.ones(999, np.float32)}
    op.ml.TreeEnsemble(x, **tree)
    with pytest.raises(mk.BuildError, match="no leaf 999"):
        op.ml.TreeEnsemble(x, **tree | {"nodes_falsenodeids": [999]})


def test_a_scalar_value_of_constant_of_shape_is_made_a_vector():
    model = mk.trace(lambda shape: shape.ConstantOfShape(value=mk.tensor(1.5)), mk.int64[2])
    onnx.checker.check_model(model.proto, full_check=True)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = ConstantOfShape<value = float {1.5}>(s)", r"value of the shape \[1\]"),
        (
            "y = Scan<num_scan_inputs = 1, scan_input_directions = [2],"
            " body = b (p) => (q) { q = Neg(p) }>(x)",
            "scan_input_directions of 0 or 1",
        ),
        ('y = Gelu<approximate = "">(x)', "approximate cannot be ''"),
        ("[step] t = Neg(x) [step] y = Abs(t)", "the name 'step' is taken"),
        (
            "y = If(c) <then_branch = a () => (q) { [n] p = Neg(x) [n] q = Neg(p) },"
            " else_branch = b () => (r) { r = Neg(x) }>",
            "in then_branch of If .*: the name 'n' is taken",
        ),
    ],
)
def test_check_refuses(nodes, message):
    with pytest.raises(mk.CheckError, match=message):
        mk.parse(f"g (float[2] x, int64[1] s, bool c) => (float[?] y) {{ {nodes} }}").check()


def test_nodes_of_different_graphs_may_share_a_name():
    mk.parse("""g (float[2] x, bool c) => (float[2] y) {
      [n] y = If(c) <then_branch = a () => (p) { [n] p = Neg(x) },
                     else_branch = b () => (q) { [n] q = Abs(x) }> }""").check()


@pytest.mark.parametrize("equation", ["...i,...i->...", "i...,i...", "...i,i...->i..."])
def test_numpy_einsum_broadcasts_ellipses_of_any_lengths(equation):
    a, b = np.arange(27.0).reshape(3, 3, 3), np.arange(9.0).reshape(3, 3)
    model = mk.trace(lambda a, b: np.einsum(equation, a, b), mk.float64[3, 3, 3], mk.float64[3, 3])
    onnx.checker.check_model(model.proto, full_check=True)
    [result] = model.run({"a": a, "b": b}).values()
    np.testing.assert_array_equal(result, np.einsum(equation, a, b))


def test_compress_is_no_longer_than_its_input():
    keep = np.ones(3, bool)
    assert mk.infer_node("Compress", ["float[2]", keep], axis=0) == [mk.float32[2]]
    assert mk.infer_node("Compress", ["float[N]", keep], axis=0) == [mk.float32[None]]


def test_a_pool_whose_size_onnx_and_runtimes_disagree_on():
    def build(opset, use):
        g = mk.Graph("g", opset=opset)
        y = g.input("x", mk.float32[1, 1, 4]).MaxPool(kernel_shape=[1], strides=[2], ceil_mode=1)
        return g.output("y", use(y)).build()

    build(21, lambda y: y + 1)
    build(22, lambda y: y + np.float32([1, 2]))
    with pytest.raises(mk.BuildError, match="last window starts in the padding"):
        build(21, lambda y: y + np.float32([1, 2]))
