import numpy as np
import onnx
import pytest

from modelkit.builder.operators import infer_node
from modelkit.errors import BuildError
from modelkit.ops.dims import multiply
from modelkit.protos.types import SCALAR_TYPES, UNKNOWN
from modelkit.text import parse_graph

FLOAT, INT = SCALAR_TYPES["float32"], SCALAR_TYPES["int64"]
END = 2**63 - 1
ML = {"domain": "ai.onnx.ml"}


def spelt(types):
    return " ".join(map(str, types)).replace('"', "")


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("Add", ["float[n,2]", "float[2]"], {}, "float[n,2]"),
        ("Add", ["float[N]", "float[M]"], {}, "float[?]"),
        ("Add", [FLOAT["N"].proto, UNKNOWN], {}, "float[]"),
        ("Mul", ["float16[N]", 0.5], {}, "float16[N]"),
        ("Relu", [UNKNOWN], {}, "?"),
        ("Cast", ["float[N]"], {"to": INT}, "int64[N]"),
        ("Reshape", ["float[B,S,8]", np.array([0, -1, 4])], {}, "float[B,2*S,4]"),
        ("Reshape", ["float[?,S,8]", [0, 0, 2, -1]], {}, "float[?,S,2,4]"),
        ("Reshape", ["float[B,S,8]", "int64[2]"], {}, "float[?,?]"),
        ("Flatten", ["float[B,S,8]"], {"axis": 2}, "float[B*S,8]"),
        ("Concat", ["float[B,past]", "float[B,S]"], {"axis": 1}, "float[B,past + S]"),
        ("Slice", ["float[S]", [1], [END]], {}, "float[max(S - 1, 0)]"),
        ("Slice", ["float[S]", [-1], [END]], {}, "float[min(S, 1)]"),
        ("Slice", ["float[S]", [-1], [-END], None, [-1]], {}, "float[S]"),
        ("Slice", ["float[S]", [0], [END], None, [2]], {}, "float[(S + 1)//2]"),
        ("Tile", ["float[S,2]", [2, 3]], {}, "float[2*S,6]"),
        ("Pad", ["float[S]", [1, 2]], {}, "float[S + 3]"),
        ("Split", ["float[S,6]"], {"axis": 1, "num_outputs": 2}, "float[S,3] float[S,3]"),
        ("Split", ["float[5]", [2, 3]], {}, "float[2] float[3]"),
        ("TopK", ["float[N,9]", [3]], {}, "float[N,3] int64[N,3]"),
        ("Squeeze", ["float[N,1]"], {}, "float[]"),
        ("ReduceSum", ["float[N,3]"], {"axes": [1]}, "float[N,1]"),
        ("ReduceSum", ["float[N,3]"], {"axes": [1], "opset": 11}, "float[N,1]"),
        ("Range", [np.int64(0), np.int64(2**53 + 1), np.int64(1)], {}, f"int64[{2**53 + 1}]"),
        ("ConstantOfShape", [[10**6, 10**6]], {}, "float[1000000,1000000]"),
        ("Conv", ["float[N,3,H]", "float[8,3,3]"], {"pads": [1, 1]}, "float[N,8,H]"),
        ("Resize", ["float[N,H]", None, np.float32([1, 2])], {}, "float[N,2*H]"),
        ("Einsum", ["float[B,1,3]", "float[1,4,3]"], {"equation": "...j,...j"}, "float[B,4]"),
        (
            "Attention",
            ["float[B,S,D]"] * 3,
            {"opset": 23, "q_num_heads": 1, "kv_num_heads": 1},
            "float[B,S,D]",
        ),
        ("Dropout", ["float[N]"], {"outputs": 2}, "float[N] bool[N]"),
        ("GreaterOrEqual", ["float[N]", "float"], {"opset": 13}, "bool[N]"),
        ("SequenceAt", ["seq(float[N,3])", "int64"], {}, "float[?,3]"),
        ("TopK", ["float[N,9]"], {"k": 3}, "float[N,3] int64[N,3]"),
        ("Split", ["float[4]"], {"outputs": 2}, "float[2] float[2]"),
        ("ReduceSum", ["float[N,3]", [1]], {"opset": 11}, "float[N,1]"),
        ("Reshape", ["float[N,3]"], {"shape": "int64[1]"}, "float[3*N]"),
        (
            "CenterCropPad",
            ["float[N,H,W]", "int64[2]"],
            {"axes": [1, 2], "opset": 18},
            "float[N,?,?]",
        ),
        ("CenterCropPad", ["float[N,H,W]", [2, 5]], {"axes": [-1, 1]}, "float[N,5,2]"),
        ("DictVectorizer", ["map(int64,float)"], ML | {"int64_vocabulary": [4, 7]}, "float[1,2]"),
        ("CastMap", ["map(int64,float)"], ML, "float[1,?]"),
        ("CastMap", ["map(int64,float)"], ML | {"map_form": "SPARSE", "max_map": 5}, "float[1,5]"),
        ("ArrayFeatureExtractor", ["float[3]", "int64[K]"], ML, "float[1,K]"),
        ("ArrayFeatureExtractor", ["float[N,3]", "int64[2,2]"], ML, "float[N,4]"),
        ("Scaler", ["int64[N,3]"], {"domain": "ai.onnx.ml"}, "float[N,3]"),
    ],
)
def test_output_types(op_type, inputs, attributes, expected):
    assert spelt(infer_node(op_type, inputs, **attributes)) == expected


@pytest.mark.parametrize(("opset", "size"), [(19, None), (22, 2)])
def test_a_last_window_in_the_padding(opset, size):
    attributes = {"kernel_shape": [1], "strides": [2], "ceil_mode": 1, "opset": opset}
    assert infer_node("MaxPool", ["float[1,1,4]"], **attributes) == [FLOAT[1, 1, size]]


def test_subgraphs_give_the_number_of_outputs():
    body = parse_graph("b (i, c, s) => (d, t, u) { d = Identity(c) t = Neg(s) u = Abs(s) }")
    types = infer_node("Loop", [np.int64(5), None, "float[N]"], body=body)
    assert spelt(types) == "float[N] float[5,N]"


def test_expressions_survive_the_trip_through_onnx():
    [kept] = infer_node("Trilu", [FLOAT[multiply("S", 2), 3]])
    assert spelt(infer_node("Flatten", [kept], axis=0)) == "float[1,6*S]"


def test_an_expression_means_the_same_as_plain_text():
    for _ in range(2):
        assert spelt(infer_node("Tile", [FLOAT[multiply("S", 2)], [2]])) == "float[4*S]"
        assert spelt(infer_node("Tile", [FLOAT["2*S"], [2]])) == "float[4*S]"


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        (
            "Add",
            ["float[N,3]", "int64[3]"],
            {},
            "Add cannot combine float[N,3] with int64[3]: the element types differ; "
            "convert one with astype (a Cast)",
        ),
        ("Add", ["float[3]", "bool[3]"], {}, "Add cannot combine float[3] with bool[3]"),
        ("Add", ["float[N,3]", "float[4]"], {}, "Add cannot broadcast float[N,3] with float[4]"),
        ("Add", ["float"], {}, "Add is missing the required input B"),
        ("Relu", ["float", "float"], {}, "Relu takes 1 input (X), not 2"),
        ("Relu", ["int64[2]"], {"opset": 13}, "Relu does not take int64 before opset 14"),
        ("Relu", ["seq(float)"], {}, "Relu does not take seq(float): it takes a tensor"),
        ("Gather", ["float[3]", "float"], {}, "as indices: it takes int32 or int64"),
        ("Gather", ["float[3]", 3], {}, "cannot use index 3 with float[3]"),
        ("Softmax", ["float[N,3]"], {"axis": 2}, "the axes are -2 to 1"),
        (
            "MatMul",
            ["float[N,784]", "float[128,10]"],
            {},
            "MatMul cannot multiply float[N,784] by float[128,10]: 784 is not 128",
        ),
        ("Reshape", ["float[2,3]", [4, 2]], {}, "6 elements do not make 8"),
        ("Reshape", ["float[2,3]", [4, -1]], {}, "6 elements do not divide by 4"),
        ("Reshape", ["float[N,3]", [0, 4]], {}, "3*N elements do not make 4*N"),
        ("Reshape", ["float[N,3]", [0, 2, -1]], {}, "3*N elements do not divide by 2*N"),
        ("GatherND", ["float[2,2]", "int64[2,1]"], {"batch_dims": -9}, "at least 0, not -9"),
        ("SplitToSequence", ["float[6]", np.int64(0)], {}, "into parts of 0"),
        ("OneHot", ["int64[3]", np.int64([]), "float[2]"], {}, "depth to hold one element"),
        ("Attention", ["float[1,2,8]"] * 3, {"opset": 23}, "a positive q_num_heads"),
        ("Mod", ["float", "float"], {}, "Mod needs fmod=1"),
        ("Concat", ["float[2,3]", "float[2,4]"], {"axis": 0}, "3 is not 4 on axis 1"),
        ("Conv", ["float[1,4,9]", "float[8,3,3]"], {}, "its channels are 4, not 3"),
        ("Det", ["float[2,3]"], {}, "Det needs square matrices, not float[2,3]"),
        ("EyeLike", ["float[2]"], {}, "EyeLike cannot take float[2]: input tensor must be 2-dim"),
        ("Rellu", ["float"], {}, "did you mean Relu?"),
        ("Gelu", ["float"], {"opset": 13}, "Gelu needs opset 20"),
        ("Softmax", ["float[3]"], {"axes": 0}, "did you mean axis?"),
        ("Cast", ["float"], {}, "required attribute to"),
        ("Relu", "float", {}, "a list of types"),
        ("Relu", ["float"], {"opset": 999}, f"onnx {onnx.__version__} knows"),
    ],
)
def test_errors(op_type, inputs, attributes, message):
    with pytest.raises(BuildError) as caught:
        infer_node(op_type, inputs, **attributes)
    assert message in str(caught.value)
