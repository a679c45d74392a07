import numpy as np
import onnx
import pytest

from benchmarks.opsets import Case, shipped_cases
from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.export.diff import diff
from modelkit.model import Model, load, parse
from modelkit.ops.schemas import operator_history
from modelkit.passes.opset import convert
from modelkit.passes.opset.adapter import DOWN, UP
from modelkit.passes.opset.convert import with_opset
from modelkit.protos.tensors import sparse_tensor
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import assert_same, run_onnxruntime
from tests.support.models import (
    assert_computes_the_same,
    at_opset,
    op_types,
    sample_feeds,
    typed,
    weighted,
)

NEWEST = NEWEST_OPSETS[""]


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ("y, z = Split<axis = 7, num_outputs = 2>(x)", "not valid"),
        ('y = Softmax<axis = "last">(x)', "not valid"),
        ("y, z = Split<num_outputs = 2000000000>(x)", "not valid"),
        ("y = SequenceMap(x) <body = b (float i) => (float o) { o = Neg(i) }>", "not valid"),
        ("y = Frobnicate(x)", "no operator Frobnicate"),
        ("t = my.Custom(x)\n u = Cast<to = 1>(t)\n y = LayerNormalization<axis = 1>(u, x)", "rank"),
    ],
)
def test_invalid_and_unknown_nodes_are_refused(nodes, why):
    with pytest.raises(BuildValueError, match=why):
        at_opset(18, f"g (float[2,2] x) => (y) {{ {nodes} }}").with_opset(11)


def test_everything_that_cannot_be_converted_is_named_at_once():
    model = at_opset(
        18,
        """g (int32[2] x, bool c) => (int32[2] y) {
            a = BitwiseNot(x)
            b = BitwiseNot(a)
            y = If(c) <then_branch = t () => (int32[2] p) { p = BitwiseOr(a, b) },
                       else_branch = e () => (int32[2] q) { q = my.F(a) }>
        }
        <domain: "my", opset_import: ["" : 18]> F (i) => (o) { o = BitwiseAnd(i, i) }""",
    )
    with pytest.raises(BuildValueError) as caught:
        model.with_opset(13)
    assert [line.split(": ")[0] for line in str(caught.value).splitlines()] == [
        "cannot convert to opset 13:",
        "  BitwiseNot node for 'a', BitwiseNot node for 'b'",
        "  BitwiseOr node for 'p'",
        "  BitwiseAnd node for 'o' in function F",
    ]


@pytest.mark.parametrize(
    ("opset", "error"), [(0, BuildValueError), (999, BuildValueError), ("13", BuildTypeError)]
)
def test_the_target_must_be_an_opset(opset, error):
    with pytest.raises(error):
        Model(weighted()).with_opset(opset)


def test_only_the_versions_change_when_nothing_else_must():
    proto = weighted()
    proto.graph.node[0].name, proto.graph.node[0].doc_string = "scale", "why"
    proto.graph.sparse_initializer.append(sparse_tensor([1.0], [0], [2], name="s"))
    proto.graph.node.add(op_type="Relu", input=["x"], output=["unused"])
    model = Model(proto).with_metadata(author="me")
    older = model.with_opset(11)
    assert diff(model, older) == [
        "ir_version changed from 10 to 6",
        "opset: version changed from 21 to 11",
    ]
    assert older.bundle.weights.keys() == model.bundle.weights.keys()
    assert older.with_opset(21).proto == model.proto


def test_constants_that_became_attributes_go_and_names_stay():
    model = typed(20, "[act] t = Gelu(x)\n [mean] y = ReduceMean(t, a)", weights="int64[1] a = {1}")
    graph = model.with_opset(13).proto.graph
    assert "a" not in [tensor.name for tensor in graph.initializer]
    assert [node.name for node in graph.node if node.name] == ["act", "mean"]


def test_a_name_goes_to_the_node_that_gives_the_result():
    model = typed(17, "[norm] y = LayerNormalization(x, x)", "float16[2] x").with_opset(13)
    assert [node.output for node in model.proto.graph.node if node.name == "norm"] == [["y"]]


@pytest.mark.parametrize("target", [11, 17, 23])
@pytest.mark.parametrize("norm", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_what_onnxruntime_writes_below_its_opset_is_mended(norm, target):
    model = at_opset(
        14,
        f"""g (float[N,3,4] x, float[4] s) => (float[N,3,4] y) {{
            a = {norm}<axis = -1, epsilon = 0.1>(x, s)
            b = Neg(a)
            y = Softmax<axis = 1>(b)
        }}""",
    )
    converted, feeds = model.with_opset(target), sample_feeds(model)
    onnx.checker.check_model(converted.proto, full_check=True)
    assert_same(list(converted.run(feeds).values()), run_onnxruntime(model.proto, feeds))


def test_weights_stop_being_inputs_after_ir_version_3():
    model = parse(
        '<ir_version: 3, opset_import: ["" : 8]> g (float x, float w) => (float y) '
        "<float w = {2}> { y = Mul(x, w) }"
    )
    assert list(model.with_opset(13).inputs) == list(model.inputs) == ["x"]


def test_subgraphs_use_outer_constants_and_types():
    model = typed(
        18,
        """y = Loop(n, "", x) <body = b (int64 i, bool c, float[N,4,5,6] s) => (bool d, t) {
            d = Identity(c)
            m = ReduceMean(s, a)
            u = Softmax<axis = 1>(s)
            t = Add(u, m)
        }>""",
        weights="int64 n = {2}, int64[1] a = {2}",
    )
    assert_computes_the_same(model, model.with_opset(11))


FUNCTIONS = """g (float[2,3] x, float[2,3,4] z) => (a, b, c, d) {{ {} }}
<domain: "my", opset_import: ["" : {opset}, "my" : 1]>
Outer <k> (i) => (o) {{ o = my.F<k: {kind} = @k>(i) }}
<domain: "my", opset_import: ["" : {opset}]> F <k> (i) => (o) {{ {body} }}"""


def calling(opset, kind, body, *values):
    calls = [
        f"{name} = my.Outer{f'<k = {value}>' * (value is not None)}({'xz'[name > 'b']})"
        for name, value in zip("abcd", values, strict=True)
    ]
    text = FUNCTIONS.format("\n".join(calls), opset=opset, kind=kind, body=body)
    return at_opset(opset, text).infer_types()


def test_a_reference_to_an_attribute_survives():
    model = calling(11, "ints", "o = ReduceMax<axes: ints = @k>(i)", [0], [1], [2], [0, 1])
    newer = model.with_opset(18)
    assert [function.name for function in newer.proto.functions] == ["Outer", "F"]
    assert newer.proto.functions[1].node[0].attribute[0].ref_attr_name == "k"
    assert_computes_the_same(model, newer)
    assert_computes_the_same(model, newer.with_opset(13))


@pytest.mark.parametrize(("opset", "target"), [(11, 13), (13, 11)])
def test_calls_that_need_different_bodies_get_their_own(opset, target):
    model = calling(opset, "int", "o = Softmax<axis: int = @k>(i)", 0, None, 1, None)
    converted = model.with_opset(target)
    assert op_types(converted)[0] == "Outer"
    assert len(converted.proto.functions) > 2
    assert_computes_the_same(model, converted)


def test_a_function_that_nothing_calls_is_converted_or_refused():
    text = """g (float x) => (float y) {{ y = my.Custom(x) }}
    <domain: "my", opset_import: ["" : 11]> F <k> (i) => (o) {{ o = {}(i) }}"""
    newer = at_opset(11, text.format("Squeeze<axes: ints = @k>")).with_opset(13)
    assert [node.op_type for node in newer.proto.functions[0].node] == ["Constant", "Squeeze"]
    with pytest.raises(BuildValueError, match="depends on @k"):
        at_opset(11, text.format("Softmax<axis: int = @k>")).with_opset(13)


def test_a_body_does_not_catch_the_names_that_a_subgraph_captures():
    model = typed(
        17,
        """s = SequenceConstruct(input_sequence, input_sequence)
        t = SequenceMap(s) <body = b (float[2] e) => (float[2] f) { f = Add(e, input_sequence) }>
        y = ConcatFromSequence<axis = 0>(t)""",
        "float[2] input_sequence",
    )
    assert_computes_the_same(model, model.with_opset(13))


@pytest.mark.parametrize("lengths", [[], [2], [0, 3]])
def test_sequence_map_is_written_out_for_any_number_of_items(lengths):
    model = at_opset(
        17,
        """g (seq(float[?]) s, float k) => (seq(float[?]) a, seq(int64) b) {
            a, b = SequenceMap(s, k) <body = each (float[?] e, float f) => (float[?] p, int64 q) {
                p = Mul(e, f)
                q = Size(e)
            }>
        }""",
    )
    feeds = {"s": [np.ones(length, np.float32) for length in lengths], "k": 2.0}
    assert_same(model.with_opset(13).run(feeds)["a"], model.run(feeds)["a"])
    assert_same(model.with_opset(13).run(feeds)["b"], model.run(feeds)["b"])


def test_group_normalization_spreads_its_scale_over_the_channels():
    text = """g (float[3,4,5] x, float[2] s) => (float[3,4,5] y) {
        y = GroupNormalization<num_groups = 2>(x, s, s)
    }"""
    for target in (13, 21):
        assert_computes_the_same(at_opset(18, text), at_opset(18, text).with_opset(target))


def test_bernoulli_keeps_its_probabilities():
    model = typed(15, "y = Bernoulli(x)", "float[2] x").with_opset(13)
    assert model.run({"x": np.float32([0, 1])})["y"].tolist() == [0, 1]


def test_the_ml_domain_converts_too():
    model = parse(
        '<ir_version: 9, opset_import: ["" : 19, "ai.onnx.ml" : 4]> '
        "g (int64[2] x) => (int64[2] y) "
        "{ y = ai.onnx.ml.LabelEncoder<keys_int64s = [1], values_int64s = [5]>(x) }"
    )
    older = with_opset(model, 2, "ai.onnx.ml")
    assert older.opsets == {"": 19, "ai.onnx.ml": 2}
    assert_computes_the_same(model, older, x=[1, 2])


def test_a_change_that_nobody_reviewed_is_refused(monkeypatch):
    monkeypatch.setattr(convert, "REVIEWED_OPSET", 18)
    typed(18, "y = Identity(x)").with_opset(19)
    with pytest.raises(BuildValueError, match="newer than this converter"):
        typed(18, "y = Cast<to = 6>(x)").with_opset(19)


def test_each_adapter_is_for_a_version_that_exists():
    for name, version in (*UP, *DOWN):
        assert version > NEWEST or version in operator_history()["", name], (name, version)


def test_node_cases_keep_their_results_or_are_refused():
    """A sample, for speed. benchmarks/opsets.py goes through them all."""
    cases = [Case(*parts) for parts in list(shipped_cases())[::13]]
    outcomes = {
        (case.name, opset): case.outcome("modelkit", opset)
        for case in cases
        for opset in (13, 18, NEWEST)
    }
    right = ("same results", "refused", "no runtime")
    assert {key: outcome for key, outcome in outcomes.items() if outcome not in right} == {}
    assert list(outcomes.values()).count("same results") > 0.7 * len(outcomes)


@pytest.mark.download
def test_minilm_goes_from_11_to_23_to_13(minilm_path):
    ids = np.random.default_rng(0).integers(1, 999, (2, 12))
    feeds = {"input_ids": ids, "attention_mask": ids % 5 // 4 ^ 1, "token_type_ids": ids * 0}
    model = load(minilm_path)
    expected = run_onnxruntime(model.proto, feeds)
    for opset in (23, 13):
        model = model.with_opset(opset)
        onnx.checker.check_model(model.proto, full_check=True)
        assert_same(run_onnxruntime(model.proto, feeds), expected)
        assert_same(list(model.run(feeds).values()), expected, atol=1e-4)


def test_calls_that_go_too_deep_are_refused():
    header = '<domain: "my", opset_import: ["" : 13, "my" : 1]>'
    chain = "".join(f"{header} F{i} (a) => (b) {{ b = my.F{i + 1}(a) }}" for i in range(300))
    with pytest.raises(BuildValueError, match="calls deep"):
        at_opset(13, f"g (float x) => (float y) {{ y = my.F0(x) }} {chain}").with_opset(14)
