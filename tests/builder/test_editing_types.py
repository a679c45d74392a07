"""What follows an edit is inferred again, and no false declaration survives."""

import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from modelkit.infer.facts import merge
from modelkit.protos.walk import bodies
from tests.support.building import op_types, refused, run_both
from tests.support.engine import floats, sample

MEAN = """
mean (float[B,4] x) => (float[4] y)
<int64[2] target = {1, 4}, int64[1] axes = {0}, float[1,4] rows> {
  rows = Reshape(x, target)
  count = Shape<end = 1>(rows)
  divisor = Cast<to = 1>(count)
  total = ReduceSum<keepdims = 0>(rows, axes)
  y = Div(total, divisor)
}"""
RESHAPE = """
g (float[6] x) => (float[2,3] y) <int64[2] s = {2, 3}, float[2,3] r>
{ r = Reshape(x, s) y = Neg(r) }
"""


def opened(text):
    return mk.Graph.from_model(mk.parse(text))


def test_freeing_a_batch_leaves_no_stale_value_info():
    g = opened(MEAN).replace("target", np.array([-1, 4]))
    assert g.value("rows").type == mk.float32["B", 4]
    assert run_both(g.build(), x=np.ones((3, 4), np.float32)).tolist() == [1, 1, 1, 1]


def test_a_replacement_may_have_another_type():
    g = opened("g (float[N] x) => (float[N] y) <float[N] b> { a=Neg(x) b=Abs(a) y=Cast<to=1>(b) }")
    g.replace("a", g.value("x").astype(np.int32))
    assert g.value("b").dtype == np.int32
    assert run_both(g.build(), x=floats(-1.5)).tolist() == [1]


def test_a_false_output_says_how_to_declare_it_anew():
    g = opened(RESHAPE)
    with refused("'y' is declared as float[2,3], but would be float[6]", "g.output('y', g.value("):
        g.replace("s", [6])
    assert g.build().proto == mk.parse(RESHAPE).proto
    g.output("y", g.value("y")).replace("s", [6])
    assert g.build().outputs == {"y": mk.float32[6]}


def test_an_output_that_is_no_longer_certain_loses_those_sizes():
    g = opened(RESHAPE)
    model = g.replace("s", g.input("target", mk.int64[2])).build()
    assert model.outputs == {"y": mk.float32[None, None]}
    assert run_both(model, x=sample(6), target=np.array([3, 2])).shape == (3, 2)


def test_a_size_that_followed_from_data_is_dropped_when_the_data_changes():
    text = """g (float[3] x) => (int64[1,3] y) <int64[1,3] at> {
      a = Exp(x)  b = Neg(a)  at = NonZero(b)  y = Abs(at) }"""
    g = opened(text)
    model = g.replace("a", g.value("x").Relu()).build()
    assert run_both(model, x=floats(-1, 1, 1)).shape == (1, 2)
    assert model.outputs == {"y": mk.int64[1, None]}


def test_a_made_up_name_stays_only_where_it_claims_nothing():
    g = opened("""g (float[N] x) => (int64[1,K] y, int64[1,K] z, int64[1,own] w) {
      a = Abs(x)  y = NonZero(a)  z = NonZero(x)  w = NonZero(a) }""")
    model = g.replace("a", g.value("x").Relu()).build()
    assert [type.shape[1] for type in model.outputs.values()] == [None, "K", "own"]


def test_a_function_loses_the_sizes_that_its_call_no_longer_has():
    g = opened("""<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
    g (float[2] x) => (float[?] y) { y = my.F(x) }
    <domain: "my", opset_import: ["" : 21]>
    F (p) => (q) <float[2] t> { t = Neg(p)  q = Abs(t) }""")
    g.replace("x", np.concatenate([g.value("x")] * 2))
    assert run_both(g.build(), x=floats(1, 2)).shape == (4,)


def test_weights_do_not_become_inputs_when_an_edit_leaves_ir_version_3():
    g = opened("""<ir_version: 3, opset_import: ["" : 8]>
    g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }""")
    model = g.replace("w", g.value("w").const_value * 2).build()
    assert (model.ir_version, list(model.inputs)) == (3, ["x"])
    model = g.replace("y", g.value("y") * 2).build()
    assert (model.ir_version, list(model.inputs)) == (4, ["x"])
    assert run_both(model, x=floats(0, 0)).tolist() == [4, 8]


def test_declarations_that_an_edit_cannot_affect_stay():
    text = """g (float[N] x, int64[2] s) => (float[rows,7] y) <float w = {2}, float[rows,7] r> {
      a = Mul(x, w)  r = Reshape(a, s)  y = LeakyRelu(r) }"""
    g = opened(text).replace("w", 3)
    g.nodes("LeakyRelu")[0].attributes["alpha"] = 0.5
    assert len(mk.diff(mk.parse(text), g.build())) == 2


def test_a_constant_of_the_same_type_is_checked_at_its_line():
    g = opened(RESHAPE)
    with refused("Reshape"):
        g.replace("s", [5, 5])
    with refused("'y' is declared as float[2,3], but would be float[3,2]"):
        g.replace("s", [3, 2])
    with g.editing():
        g.replace("s", [3, 2]).output("y", g.value("y"))
    assert g.build().outputs == {"y": mk.float32[3, 2]}


def test_several_edits_can_be_made_as_one():
    model = mk.parse("""g (float[N,1] x) => (float[N,?] y)
      <float[1,2] w = {1,2}, float[2] b = {1,1}> {
      h = MatMul(x, w)  y = Add(h, b) }""")
    g = mk.Graph.from_model(model)
    with refused("Add"):
        g.replace("w", [[1, 2, 3]])
    with pytest.raises(mk.BuildError, match="do not fit together"), g.editing():
        g.replace("w", [[1, 2, 3]]).output("z", g.value("h")).drop_output("y")
    assert g.build().proto == model.proto
    with g.editing():
        g.replace("w", [[1, 2, 3]]).replace("b", [0, 0, 1])
    assert run_both(g.build(), x=np.ones((1, 1), np.float32)).tolist() == [[1, 2, 4]]


def test_a_change_reaches_through_traced_bodies():
    g = mk.Graph("g")
    x, target = g.input("x", mk.float32[6]), g.initializer("s", np.array([2, 3]))
    y = mk.cond(x.sum() > 0, lambda: x.Reshape(target), lambda: -x.Reshape(target))
    y, items = mk.loop(lambda i, s: (s * 2, s), y, trips=2)
    g.output("y", y).output("items", items).replace(target, np.array([3, 2]))
    assert g.build().outputs == {"y": mk.float32[3, 2], "items": mk.float32[2, 3, 2]}
    run_both(g.build(), x=sample(6))


def test_a_value_that_was_replaced_must_still_fit_when_it_is_used_again():
    g = mk.Graph("g")
    x = g.input("x", mk.float32[2])
    a = x.Neg()
    b = a + floats(1, 2)
    g.output("y", b).replace(b, a.Abs())
    g.nodes("Neg")[0].inputs[0] = floats(1, 2, 3)
    with refused("no longer fits", "Add"):
        b.Relu()


GUARDED = """
g (float[N,K] x) => (float[] y) <int64[1] one = {1}> {
  width = Shape<start = 1>(x)
  single = Equal(width, one)
  y = If(single) <then_branch = drop () => (float[N] a) { a = Squeeze(x, one) },
                  else_branch = keep () => (float[N,K] b) { b = Identity(x) }>
}"""


def test_a_branch_that_a_known_size_makes_impossible_is_dropped():
    g = opened(GUARDED)
    g.replace("x", g.input("z", mk.float32["N", 10])).drop_input("x")
    inlined = mk.trace(lambda z: mk.inline(mk.parse(GUARDED), z), mk.float32["N", 10])
    for model in (g.build(), inlined):
        assert "Squeeze" not in op_types(model)
        assert model.run({"z": sample((2, 10))}).popitem()[1].shape == (2, 10)


def test_inlining_with_a_free_size_keeps_no_fixed_one_in_bodies():
    fixed = mk.parse("""g (float[B,4] x, bool c) => (float[1,4] y) {
      y = If(c) <then_branch = a () => (float[1,4] r) <float[1,4] t> { t = Neg(x) r = Abs(t) },
                 else_branch = b () => (float[1,4] e) { e = Abs(x) }> }""")
    model = mk.trace(lambda x, c: mk.inline(fixed, x, c), mk.float32["N", 4], mk.bool_)
    assert model.outputs == {"output": mk.float32["N", 4]}
    assert run_both(model, x=sample((3, 4)), c=np.array(True)).shape == (3, 4)


def counted_loop(x, flag):
    return op.Loop(5, True, x[0], body=lambda i, going, s: (going, s, s))


def shape_through_if(x, flag):
    return mk.cond(flag, lambda: x.Shape(), lambda: x.Shape()).ConstantOfShape()


def constant_if(x, flag):
    return mk.cond(x.graph.constant(True), lambda: x[0, :2], lambda: x[0])


def growing(x, flag):
    return mk.loop(lambda i, s: (np.concatenate([s, x]), s.sum(0)), x, trips=x.shape[0])


def scanned(x, flag):
    return mk.scan(lambda s, e: (s + e, mk.cond(flag, lambda: e, lambda: s)), x[0], x)


def mapped(x, flag):
    return op.SequenceMap(op.SequenceConstruct(x, x), body=lambda item: item.T)


@mk.function
def Shuffle(x):
    return np.roll(np.sort(x, axis=0), 1, axis=0)[::2].reshape(-1)


def arrays(x, flag):
    n = x.shape[0]
    parts = np.tile(x, (2, 1)), np.repeat(x, 2, axis=0), np.pad(x, 1), np.cumprod(x, axis=0)
    sized = np.zeros_like(x, shape=((n + 3) // 2, x.size)), x.reshape(3, n), np.diff(x, axis=0)
    return *parts, *sized, x[x[:, 0] > 0], np.argsort(x, axis=0), np.tril(x), Shuffle(x)


@pytest.mark.parametrize(
    "program", [counted_loop, shape_through_if, constant_if, growing, scanned, mapped, arrays]
)
def test_a_value_has_one_type_when_built_when_opened_and_in_infer_types(program):
    g = mk.Graph("g", guards=False)  # They add nodes only when the model is built.
    results = program(g.input("x", mk.float32["N", 3]), g.input("flag", mk.bool_))
    for position, result in enumerate(results if isinstance(results, tuple) else [results]):
        # Only the element type is declared, so that no output hides a difference.
        g.output(f"y{position}", (result.SequenceAt(0) if program is mapped else result).Size())
    model = g.build()

    def types(graph):
        nodes = graph.nodes(nested=True)
        return {value.name: value.type for node in nodes for value in node.outputs}

    built = types(g)
    for again in (model, model.infer_types()):
        reopened = types(mk.Graph.from_model(again))
        # What only NumPy's rules know is declared, and so is a label once the model is opened.
        labelled = {value.name for body in bodies(model.proto) for value in body.value_info}
        never_run = {"Gather_1"} if program is constant_if else set()  # So it is not inferred.
        for name, type in reopened.items():
            assert type == built[name] or (
                name in labelled | never_run and merge(type, built[name])
            )


def test_bodies_too_deep_for_protobuf_are_refused():
    x = mk.Graph("g").input("x", mk.float32)

    def case(i, last):
        return x + 0 if i == last else mk.cond(x < i, lambda: x * i, lambda: case(i + 1, last))

    with pytest.raises(mk.BuildError, match="at most 31 deep"):
        case(0, 32)
    assert x.graph.output("y", case(0, 31)).build().run({"x": 2.5})["y"] == 7.5
