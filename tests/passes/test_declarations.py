import numpy as np
import onnx
import pytest

import modelkit as mk
from tests.support.engine import assert_same, run_onnxruntime
from tests.support.models import at_opset, op_types

FLOAT = mk.float32
WIDER = FLOAT["N", 4]


def redeclared(text, type):
    model = at_opset(21, text).with_inputs(x=type)
    return model, " ".join(str(model).split())


def test_what_follows_a_change_is_inferred_again_at_every_depth():
    result, text = redeclared(
        """g (float[1,4] x, float[K] z, int64 n) => (float[1,4] y, float[label] other)
            <float[1,4] t, float[spare] u> {
          t = Neg(x)  u = Neg(z)  other = Abs(u)
          y = Loop(n, "", t) <body = b (int64 i, bool c, float[1,4] s) => (bool d, float[1,4] e)
              <float[1,4] inner> { d = Identity(c)  inner = Abs(s)  e = Neg(inner) }>
        }""",
        WIDER,
    )
    assert "float[1,4]" not in text
    assert text.count("float[N,4]") == 6
    assert "float[spare] u" in text
    assert result.outputs["y"] == WIDER


def test_docs_metadata_and_denotations_stay():
    proto = mk.parse("g (float[1,4] x) => (float[1,4] y) <float[1,4] t> { t = Neg(x) y = Abs(t) }")
    proto = proto.proto
    for value in (*proto.graph.value_info, *proto.graph.output):
        value.doc_string, value.type.denotation = "about", "TENSOR"
        value.metadata_props.add(key="k", value="v")
        value.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    result = mk.Model(proto).with_inputs(x=WIDER).proto
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    assert result == proto


@pytest.mark.parametrize(
    ("change", "inner", "output"),
    [
        (FLOAT[1, 4], "< float[1,4] t >", FLOAT[1, "label"]),
        (WIDER, "< float[?,?] t >", FLOAT[None, "label"]),
        (FLOAT[4], "< float[] t >", FLOAT[...]),
        (mk.int8[1, 4], "y) {", FLOAT[...]),
    ],
)
def test_what_cannot_be_inferred_loses_only_what_is_in_doubt(change, inner, output):
    result, text = redeclared(
        "g (float[1,4] x) => (float[1,label] y) <float[1,4] t> { t = my.Op(x) y = Abs(t) }", change
    )
    assert inner in text
    assert result.outputs["y"] == output


def test_a_function_forgets_the_sizes_of_a_call_that_changed():
    _, text = redeclared(
        """g (float[1,4] x) => (float[1,4] y) { y = my.F(x) }
        <domain: "my", opset_import: ["" : 21]>
        F (a) => (b) <float[1,4] t> { t = Neg(a) b = Abs(t) }""",
        WIDER,
    )
    assert "float[?,?] t" in text


def test_a_function_loses_a_size_that_no_call_bears_out():
    model = at_opset(
        21,
        """g (float[N] x) => (float[N] y) { y = my.F(x) }
        <domain: "my", opset_import: ["" : 21]>
        F (a) => (b) <float[1] t> { t = Neg(a) b = Abs(t) }""",
    )
    assert "float[?] t" in str(model.with_dims(N=3))


def test_a_node_that_cannot_take_the_change_is_reported():
    with pytest.raises(mk.BuildError, match="Add node for 'y'"):
        redeclared("g (float[3] x, float[3] z) => (float[3] y) { y = Add(x, z) }", FLOAT[2])


GUARD = """width = Shape<start = 1>(x)
  one = Constant<value_ints = [1]>()
  single = Equal(width, one)
  y = If(single) <
    then_branch = drop () => (float[N] a) { a = Squeeze(x, one) },
    else_branch = keep () => (float[N,K] a) <float two = {2}> { b = Mul(x, two)  a = Neg(b) }>"""
GUARDED = {
    "graph": f"g (float[N,K] x) => (float[] y) {{ {GUARD}  b = Abs(y) }}",
    "function": f"""g (float[N,K] x) => (float[] y) {{ y = my.F(x) }}
        <domain: "my", opset_import: ["" : 21]> F (x) => (y) {{ {GUARD} }}""",
    "branch": f"""g (float[N,K] x) => (float[] z) <float zero = {{0}}> {{
        sum = ReduceSum<keepdims = 0>(x)  c = Greater(sum, zero)
        z = If(c) <then_branch = t () => (float[] y) {{ {GUARD} }},
                   else_branch = e () => (float[] n) {{ n = Neg(x) }}> }}""",
}


@pytest.mark.parametrize("place", GUARDED)
@pytest.mark.parametrize("width", [1, 10])
def test_a_branch_that_has_become_impossible_is_dropped(place, width):
    model, feeds = at_opset(21, GUARDED[place]), {"x": np.ones((2, width), np.float32)}
    for fixed in (model.with_dims(K=width), model.with_inputs(x=FLOAT[2, width])):
        fixed.check()
        assert ("Squeeze" in str(fixed)) == (width == 1)
        assert_same(run_onnxruntime(fixed.proto, feeds), list(model.run(feeds).values()))


def test_a_branch_may_give_one_value_twice_or_a_constant():
    model = mk.parse("""g (float[K] x) => (float[] y, float[] z, float w) <int64[1] one = {1}> {
      size = Shape(x)  single = Equal(size, one)
      y, z, w = If(single) <
        then_branch = t () => (a, b, c) { a = Squeeze(x, one)  b = Neg(a)  c = Neg(a) },
        else_branch = e () => (d, d, k) <float k = {7}> { d = Neg(x) }>
    }""")
    fixed, feeds = model.with_dims(K=2), {"x": np.ones(2, np.float32)}
    onnx.checker.check_model(fixed.proto, full_check=True)
    assert "If" not in op_types(fixed)
    assert_same(list(fixed.run(feeds).values()), list(model.run(feeds).values()))


def test_a_rank_that_depends_on_sizes_is_inferred_again():
    model = at_opset(
        21, "g (float[1,4] x) => (float[4] y) <float[4] t> { t = Squeeze(x)  y = Neg(t) }"
    )
    changed = model.with_inputs(x=FLOAT[3, 4])
    assert changed.outputs == {"y": FLOAT[3, 4]}
    onnx.checker.check_model(changed.proto, full_check=True)
    assert model.with_inputs(x=WIDER).outputs == {"y": FLOAT[...]}


def test_another_condition_gives_an_if_another_shape():
    g = mk.Graph.from_model(
        at_opset(
            21,
            """g (float[2] a, float[3] b, bool flag) => (int64 y) <float[2] picked> {
              picked = If(flag) <then_branch = t () => (float[2] p) { p = Neg(a) },
                                 else_branch = e () => (float[3] q) { q = Neg(b) }>
              y = Size(picked)
            }""",
        )
    )
    changed = g.replace("flag", g.value("flag").Not()).build()
    [picked] = changed.proto.graph.value_info
    assert [size.dim_value for size in picked.type.tensor_type.shape.dim] != [2]
    assert changed.run({"a": [1, 2], "b": [1, 2, 3], "flag": True})["y"] == 3
