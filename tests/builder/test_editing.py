import numpy as np
import pytest

import modelkit as mk
from modelkit.protos.walk import all_tensors
from tests.support.building import look_at_everything, op_types, refused, run_both
from tests.support.engine import floats, sample

NET = """
<ir_version: 9, opset_import: ["" : 18, "my" : 1], domain: "other", metadata_props: ["k": "v"]>
net (float[N] x, bool flag, float[1] bias = {1}) => (float[N] y) <float unused = {0}, float[N] a> {
  [first] a = Relu(x)
  idle = Exp(x)
  b = Add(a, bias)
  c = If(flag) <
    then_branch = yes () => (float[N] r) { r = Mul(a, b) },
    else_branch = no () => (float[N] r) { r = my.Half(b) }
  >
  y = Relu(c)
}
<domain: "my", opset_import: ["" : 18]>
Half (v) => (h) { two = Constant<value_float = 2.0>() h = Div(v, two) }
"""
FEEDS = {"x": floats(-1, 2), "flag": np.array(True)}


@pytest.fixture
def g():
    return mk.Graph.from_model(mk.parse(NET))


def test_what_is_not_edited_is_kept(g):
    assert g.build().proto == mk.parse(NET).proto
    g.output("z", g.value("b").Neg())
    assert len(mk.diff(mk.parse(NET), g.build())) == 2


def test_following_producers_and_consumers(g):
    a = g.value("a")
    assert (a.producer.name, a.producer.inputs[0].name, g.value("x").producer) == (
        "first",
        "x",
        None,
    )
    assert [node.op_type for node in a.consumers] == ["Add", "If"]
    assert set(g.nodes("If")[0].attributes) == {"then_branch", "else_branch"}
    with refused("did you mean bias?"):
        g.value("bais")


def test_replacing_reaches_subgraphs_and_keeps_output_names(g):
    for node in g.nodes("Relu"):
        g.replace(node.outputs[0], node.inputs[0].Tanh())
    model = g.build()
    assert (g.nodes("Relu"), list(model.outputs)) == ([], ["y"])
    assert op_types(model)[:5] == ["Exp", "Tanh", "Add", "If", "Tanh"]
    a = np.tanh(FEEDS["x"])
    np.testing.assert_allclose(run_both(model, **FEEDS), np.tanh(a * (a + 1)), rtol=1e-6)


def test_inserting_after_an_input_a_value_and_an_output(g):
    for name in ("x", "a", "y", "y"):
        g.replace(name, (g.value(name) * 2).Abs())
    assert run_both(g.build(), **FEEDS).tolist() == [80, 288]


def test_a_cycle_or_a_type_that_a_reader_cannot_take_is_refused(g):
    before = g.build().proto
    for new in (g.value("c"), g.value("c").Neg()):
        with refused("cycle"):
            g.replace("a", new)
    with refused("float[N]", "double[N]"):
        g.replace("a", g.value("x").astype(np.float64))
    with refused("float[N]", "float[3]"):
        g.replace("a", floats(1, 2, 3))
    assert g.build().proto == before


def test_a_cycle_through_earlier_edits_is_refused():
    g = mk.Graph("g")
    x = g.input("x", mk.float32)
    a, b = x.Neg(), x.Abs()
    after_a, after_b = a.Exp(), b.Sin()
    g.output("y", after_a + after_b)
    g.replace(a, after_b.Cos())
    with refused("cycle"):
        g.replace(b, after_a)


def test_adding_and_dropping_inputs_and_outputs(g):
    with refused("still in use"):
        g.drop_input("flag")
    g.replace("flag", False).drop_input("flag").drop_input("bias")
    y = g.value("y")
    g.drop_output("y").output("y", y + g.input("flag", mk.float32))
    model = g.build()
    assert model.inputs == {"x": mk.float32["N"], "flag": mk.float32}
    assert run_both(model, x=floats(-1, 2), flag=np.array(1, np.float32)).tolist() == [1.5, 2.5]


def test_names_inside_subgraphs_make_way(g):
    g.value("a").named("r")
    assert [info.name for info in g.build().proto.graph.value_info] == ["r"]
    assert run_both(g.build(), **FEEDS).tolist() == [0, 6]


def test_inlining_reconciles_opsets_names_functions_and_sizes():
    other = mk.parse(NET.replace("2.0", "4.0"))
    g = mk.Graph("outer")
    x = g.input("x", mk.float32["M"])
    halved = mk.inline(mk.parse(NET), x, flag=False)
    looped, _ = mk.loop(lambda i, s: (mk.inline(other, s, False, bias=[3]), None), halved, trips=2)
    assert halved.type == mk.float32["M"]
    model = g.output("y", looped).build()
    assert [function.name for function in model.proto.functions] == ["Half", "Half_1"]
    assert run_both(model, x=floats(1, 9)).tolist() == [1, 1.25]
    assert mk.inline(other, floats(3), False).tolist() == [1]


def test_a_model_inlined_twice_stores_its_weights_once(tmp_path):
    weights = sample((30, 30))
    mk.trace(lambda x: (x @ weights).Softmax(), mk.float32["N", 30], opset=11).save(
        tmp_path / "m.onnx"
    )
    twice = mk.trace(
        lambda x: mk.inline(tmp_path / "m.onnx", mk.inline(tmp_path / "m.onnx", x)), sample((2, 30))
    )
    assert [list(t.dims) for t in twice.proto.graph.initializer if len(t.dims) == 2] == [[30, 30]]
    assert run_both(twice, x=sample((2, 30))).shape == (2, 30)


def test_weights_in_a_subgraph_are_stored_once_too():
    weights = f"<float[900] w = {set(range(900))}>"
    model = mk.parse(f"""g (bool c, float[900] x) => (float[900] y) {{
        y = If(c) <
            then_branch = a () => (float[900] p) {weights} {{ p = Add(x, w) }},
            else_branch = b () => (float[900] w) {weights} {{ }}
        >
    }}""")
    twice = mk.trace(
        lambda c, x: mk.inline(model, c, mk.inline(model, c, x)), np.array(True), sample((900,))
    )
    assert [list(t.dims) for t in all_tensors(twice.proto)] == [[900]]
    for c, times in ((True, 2), (False, 1)):
        y = run_both(twice, c=np.array(c), x=np.zeros(900, np.float32))
        np.testing.assert_array_equal(y, times * np.arange(900))


def test_inlining_refuses_wrong_inputs():
    x = mk.Graph("g").input("x", mk.float64[2])
    with refused("float[N]", "double[2]"):
        mk.inline(mk.parse(NET), x, True)
    with refused("flag is missing"):
        mk.inline(mk.parse(NET), x)
    with refused("did you mean flag?"):
        mk.inline(mk.parse(NET), x, falg=True)


@pytest.mark.download
@pytest.mark.parametrize("fixture", ["minilm_path", "piper_path"])
def test_published_models_are_kept_exactly(fixture, request):
    model = mk.load(request.getfixturevalue(fixture))
    g = mk.Graph.from_model(model)
    look_at_everything(g)
    assert mk.diff(model, g.build()) == []


def test_a_new_shape_constant_reaches_the_types_after_it():
    text = "n (float[6] x) => (float[?,?] y) <int64[2] s = {2, 3}> { r = Reshape(x, s) y = Neg(r) }"
    g = mk.Graph.from_model(mk.parse(text))
    y = g.value("y")
    g.output("z", y.Abs())
    g.replace("s", np.array([3, 2]))
    assert y.shape == (3, 2)
    assert g.build().outputs["z"] == mk.float32[3, 2]


def test_replaced_nodes_are_consumers_only_while_they_are_used():
    g = mk.Graph.from_model(mk.parse("n (float x) => (float y) { a = Neg(x) y = Relu(a) }"))
    x, old = g.value("x"), g.value("y")
    g.replace(old, x.Tanh())
    assert [node.op_type for node in x.consumers] == ["Tanh"]
    g.output("earlier", old)
    assert [node.op_type for node in x.consumers] == ["Neg", "Tanh"]


def test_a_random_model_without_inputs_stays_random_in_a_trace():
    noise = mk.parse("n () => (float[2] y) { y = RandomNormal<shape = [2]>() }")
    assert op_types(mk.trace(lambda x: x + mk.inline(noise), mk.float32)) == ["RandomNormal", "Add"]


def test_an_output_that_a_loaded_initializer_replaces_keeps_its_name():
    g = mk.Graph.from_model(mk.parse("g (float x) => (float y) <float w = {2}> { y = Mul(x, w) }"))
    assert g.replace("y", g.value("w")).build().run({"x": 3}) == {"y": 2}
