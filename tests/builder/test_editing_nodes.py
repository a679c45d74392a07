"""Editing nodes in place, at any depth."""

import copy

import numpy as np
import pytest

import modelkit as mk
from tests.support.building import op_types, refused, run_both
from tests.support.engine import floats

NESTED = """
net (float[N] x, bool flag) => (float[N] y) <float[1] w = {2}, int64 n = {2}> {
  a = Mul(x, w)
  b = If(flag) <
    then_branch = yes () => (float[N] r) { [leak] r = LeakyRelu<alpha = 0.5>(a) },
    else_branch = no () => (float[N] r) <float[1] k = {3}> { t = Mul(a, k)  r = LeakyRelu(t) }
  >
  y = Loop(n, "", b) <body = step (int64 i, bool c, float[N] s) => (bool d, float[N] e) {
    d = Identity(c)
    e = Add(s, w)
  }>
}"""
X = floats(-1, 2)


@pytest.fixture
def g():
    return mk.Graph.from_model(mk.parse(NESTED))


def results(g):
    return [run_both(g.build(), x=X, flag=np.array(flag)).tolist() for flag in (True, False)]


def traced():
    g = mk.Graph("net")
    x, flag, w = g.input("x", mk.float32["N"]), g.input("flag", mk.bool_), floats(2)
    a = (x * w).named("a")
    b = mk.cond(flag, lambda: a.LeakyRelu(alpha=0.5), lambda: (a * 3).LeakyRelu())
    return g.output("y", mk.loop(lambda i, s: (s + w, None), b, trips=2)[0])


@pytest.mark.parametrize("make", [traced, lambda: mk.Graph.from_model(mk.parse(NESTED))])
def test_nodes_in_bodies_are_edited_alike_whether_traced_or_loaded(make):
    g = make()
    assert g.nodes("LeakyRelu") == []
    assert set(g.nodes("If")[0].attributes) == {"then_branch", "else_branch"}
    for node in g.nodes("LeakyRelu", nested=True):
        node.attributes["alpha"] = 0.25
        node.inputs[0] = node.inputs[0] * 2
        node.name = "leak"
    assert results(g) == [[3, 12], [1, 28]]
    graph = g.build().proto.graph
    assert [node.op_type for node in graph.node] == ["Mul", "If", "Loop"]
    for branch in graph.node[1].attribute:
        assert [(n.op_type, n.name) for n in branch.g.node[-2:]] == [
            ("Mul", ""),
            ("LeakyRelu", "leak"),
        ]


def test_a_new_node_that_two_bodies_read_is_written_outside_both(g):
    doubled = g.value("a") * 2
    for node in g.nodes("LeakyRelu", nested=True):
        node.inputs[0] = doubled
    assert [node.op_type for node in g.build().proto.graph.node] == ["Mul", "Mul", "If", "Loop"]


def test_replacing_inside_a_body(g):
    [then], (_, other) = g.nodes("If")[0].bodies.values()
    g.replace(then.outputs[0], then.inputs[0].Abs())
    g.replace("k", floats(5)).replace(other.outputs[0], g.value("t"))
    assert g.nodes("LeakyRelu", nested=True) == []
    assert results(g) == [[6, 8], [-6, 24]]
    with refused("was replaced"):
        then.attributes["alpha"] = 1


def test_a_value_of_a_body_stays_in_it(g):
    before, t = g.build().proto, g.value("t")
    with refused("2 bodies have a value 'r'"):
        g.value("r")
    with refused("inside a body (no)"):
        g.replace("x", g.value("k"))
    with refused("escapes"):
        g.output("z", t)
    with refused("escapes"):
        t + g.value("s")
    with refused("cycle"):
        t.producer.inputs[0] = g.value("y")
    assert g.build().proto == before


def test_control_flow_can_be_added_inside_a_body(g):
    t = g.value("t")
    g.replace(t, mk.cond(g.value("flag"), lambda: t, lambda: t * t))
    assert results(g)[1] == [40, 148]


def test_a_body_that_hides_a_later_name_gives_way():
    text = """g (float x, bool c) => (float y, float z) {
      y = If(c) <then_branch = a () => (float r) { t = Neg(x)  r = Add(t, x) },
                 else_branch = b () => (float y) { y = Abs(x) }>
      t = Exp(x)
      z = Identity(t)
    }"""
    g = mk.Graph.from_model(mk.parse(text))
    g.nodes("Add", nested=True)[0].inputs[1] = g.value("t")
    assert run_both(g.build(), x=np.float32(0)[...], c=np.array(True))[0] == 1


def test_attributes_are_a_dict_that_writes_through():
    g = mk.Graph("g")
    y = g.input("x", mk.float32[1, 1, 5]).MaxPool(kernel_shape=[2], strides=[2])
    attributes = y.producer.attributes
    attributes.update(kernel_shape=[3], pads=[1, 1])
    assert y.shape == (1, 1, 3)
    del attributes["strides"]
    assert attributes == y.producer.attributes == {"kernel_shape": [3], "pads": [1, 1]}
    assert y.shape == (1, 1, 5)
    copied = copy.deepcopy(attributes)
    copied["pads"][0] = 0
    y.producer.attributes = copied
    assert y.shape == (1, 1, 4)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda n: n.attributes.update(prem=[0, 1]), "did you mean perm?"),
        (lambda n: n.attributes.update(perm=0.5), "must be INTS"),
        (lambda n: n.attributes.update(perm=[0, 0]), "Transpose"),
        (lambda n: n.attributes.update(perm=[0, 1]), "MatMul cannot multiply"),
        (lambda n: n.attributes["perm"].reverse(), "would not change the graph"),
        (lambda n: n.inputs.append(n.inputs[0]), "takes 1 input"),
        (lambda n: n.inputs.__setitem__(0, None), "missing the required input"),
        (lambda n: n.inputs.__setitem__(0, n.outputs[0].Neg()), "cycle"),
        (lambda n: n.inputs.__setitem__(0, np.ones((2, 3))), "element types differ"),
        (lambda n: n.outputs.__setitem__(0, n.inputs[0]), "use g.replace"),
        (lambda n: n.outputs[0].graph.outputs.update(y=None), "would not change the graph"),
        (lambda n: setattr(n, "name", "product"), "another MatMul node is named"),
    ],
)
def test_a_wrong_edit_is_refused_at_its_line_and_changes_nothing(edit, words):
    model = mk.parse("""g (float[2,3] x) => (float[3,3] y) <float[3,2] t> {
      t = Transpose<perm = [1, 0]>(x)  [product] y = MatMul(t, x) }""")
    g = mk.Graph.from_model(model)
    with pytest.raises(mk.BuildError, match=words.replace("?", r"\?")):
        edit(g.nodes("Transpose")[0])
    assert g.build().proto == model.proto
    assert g.value("t").shape == (3, 2)


def test_what_cannot_be_set_raises(g):
    node = g.nodes("If")[0]
    for field in ("op_type", "domain", "outputs", "attribute"):
        with pytest.raises(AttributeError):
            setattr(node, field, None)
    with refused("node.bodies"):
        node.attributes["then_branch"] = node.attributes["else_branch"]
    with refused("cannot be without its then_branch"):
        del node.attributes["then_branch"]


def test_inputs_can_be_added_removed_and_searched():
    g = mk.Graph("g")
    x = g.input("x", mk.float64[2])
    y = x.Clip()
    y.producer.inputs += [None, 0.1]
    assert (x in y.producer.inputs, y in y.producer.inputs, len(g.nodes())) == (True, False, 1)
    assert run_both(g.output("y", y).build(), x=np.array([-1.0, 1.0])).tolist() == [-1, 0.1]
    del y.producer.inputs[1:]
    assert not g.build().proto.graph.initializer


def test_an_array_in_place_of_an_initializer_keeps_its_name(g):
    w = g.value("w")
    g.replace(w, w.const_value * 2).replace("k", [1])
    model = g.build()
    assert (list(model.weights), model.weights["w"].tolist()) == (["w", "n"], [4])
    assert w.const_value.tolist() == [2]
    assert len(mk.diff(mk.parse(NESTED), model)) == 2


def test_constants_and_what_is_computed_from_them_have_data():
    text = """<opset_import: ["" : 21, "my" : 1]>
    g (float[2] x, float d = {1}) => (float[2] y) <float[2] w = {1, 2}> {
      two = Constant<value_int = 2>()
      known = my.Twice(w)
      noise = my.Noise(w)
      noisy = Add(noise, w)
      failing = Gather(x, two)
      unknown = my.Other(w)
      y = Mul(w, d)
    }
    <domain: "my", opset_import: ["" : 21]> Twice (a) => (b) { b = Add(a, a) }
    <domain: "my", opset_import: ["" : 21]> Noise (a) => (b) { b = RandomNormalLike(a) }"""
    g = mk.Graph.from_model(mk.parse(text))
    two, known = g.value("two"), g.value("known")
    assert (int(two), float(two), bool(two), two.item(), "abc"[two]) == (2, 2.0, True, 2, "c")
    assert np.asarray(known).tolist() == [2, 4]
    assert not known.const_value.flags.writeable
    for name in ("x", "d", "y", "noise", "noisy", "failing", "unknown"):
        assert g.value(name).const_value is None
    with refused("may replace its default"):
        float(g.value("d"))
    g.replace("w", floats(3, 4)).drop_input("d")
    assert (known.tolist(), g.value("y").tolist()) == ([6, 8], [3, 4])
    g.replace("w", g.value("x"))
    assert known.const_value is None


def test_a_loop_of_constants_is_a_constant():
    g = mk.Graph("g")
    total, _ = mk.loop(lambda i, s: (s + i, None), g.constant(0), trips=4)
    assert total.item() == 6


def test_an_attribute_of_a_function_is_no_constant_in_its_body():
    @mk.function
    def Scale(x, *, by: float):
        assert (x.graph.constant(1.0) * by).const_value is None
        return x * by

    assert op_types(mk.trace(lambda x: Scale(x, by=2.0), mk.float32))[0] == "Scale"


def test_an_unknown_node_blocks_no_edit_elsewhere():
    text = """g (float[N] x) => (float[N] y) <float[N] b> {
      a = Relu(x)  b = Mystery<level = 1.0>(a)  y = Neg(b) }"""
    g = mk.Graph.from_model(mk.parse(text))
    g.replace("a", g.value("x").Abs())
    g.nodes("Mystery")[0].attributes["level"] = 2
    with pytest.warns(UserWarning, match="came with this.*Mystery"):
        model = g.build()
    assert (op_types(model), model.outputs) == (["Abs", "Mystery", "Neg"], {"y": mk.float32["N"]})


def test_a_domain_that_is_not_imported_is_kept_so():
    model = mk.parse('<opset_import: ["" : 21]> g (float x) => (float y) { y = my.Op(x) }')
    with pytest.warns(UserWarning, match="no opset import"):
        assert mk.Graph.from_model(model).build().proto == model.proto


def test_a_fault_that_came_with_the_model_is_told_until_it_is_mended():
    g = mk.Graph.from_model(mk.parse("g (float[2] x) => (float[2] y) { y = Softmax<axis=3>(x) }"))
    with pytest.warns(UserWarning, match="axis"):
        g.build()
    del g.nodes()[0].attributes["axis"]
    g.build().check()


@pytest.mark.parametrize("outputs_first", [True, False])
def test_an_edit_does_not_depend_on_when_outputs_are_added(outputs_first):
    g = mk.Graph("g")
    a = g.input("x", mk.float32[2]).Neg()
    b, c = a.Exp(), a + floats(1, 2)
    steps = [lambda: g.output("y", b).output("z", c), lambda: g.replace(a, b)]
    for step in steps if outputs_first else steps[::-1]:
        with refused("Add"):
            g.replace(a, floats(1, 2, 3))
        step()
    assert run_both(g.build(), x=floats(0, 0))[1].tolist() == [2, 3]


def test_an_edit_is_linear_in_a_nodes_inputs_and_outputs():
    parts = ", ".join(f"s{i}" for i in range(80_000))
    nodes = f"{parts} = my.Split(x)  y = my.Sum({parts})"
    g = mk.Graph.from_model(mk.parse(f"g (float x) => (float y) {{ {nodes} }}"))
    total = g.value("y").producer
    total.inputs = [g.value("s79999")]
    assert [value.name for value in total.inputs] == ["s79999"]
