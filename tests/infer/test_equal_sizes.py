"""Sizes are taken as equal only with proof."""

import numpy as np
import pytest

import modelkit as mk
from modelkit.ops import dims
from tests.support.inference import assert_declarations_hold
from tests.support.models import at_opset

FLOAT = mk.float32


def ones(*shape):
    return np.ones(shape, np.float32)


def inferred(text, name="y"):
    return at_opset(21, text).infer_types().outputs[name]


@pytest.mark.parametrize("size", ['"?"', '"*"', "None", '"-1"', "-1"])
def test_what_exporters_write_for_an_unknown_size_is_no_name(size):
    model = mk.parse(f"""g (float[{size},{size}] x) => (float[?] y) {{
      rows = Shape<end = 1>(x)  columns = Shape<start = 1>(x)
      gap = Sub(columns, rows)  y = ConstantOfShape(gap)
    }}""")
    assert model.infer_types().outputs["y"] == FLOAT[None]
    g = mk.Graph.from_model(model)
    edited = g.output("mean", g.value("x").mean(axis=1)).build()
    assert edited.run({"x": ones(2, 3)})["mean"].tolist() == [1, 1]
    assert edited.proto.graph.input == model.proto.graph.input


def test_a_question_mark_is_no_name_in_python_either():
    assert FLOAT["?", "?"] == FLOAT[None, None]
    model = mk.parse('g (float["?"] x) => (float["?"] y) { y = Relu(x) }')
    assert model.with_dims({"?": 3}).outputs["y"] == FLOAT[3]


def test_the_items_of_a_declared_sequence_may_differ():
    model = mk.trace(lambda s: s[0][: s[1].shape[0]], mk.sequence_of(FLOAT["N"]))
    assert model.run({"s": [ones(5), ones(2)]})["output"].shape == (2,)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SequenceAt(s, i)",
        "t = Identity(s)  y = SequenceAt(t, i)",
        "t = SequenceInsert(s, x)  y = SequenceAt(t, i)",
        "o = Optional(s)  t = OptionalGetElement(o)  y = SequenceAt(t, i)",
        "t = SequenceMap(s) <body = b (float[N] e) => (float[N] f) { f = Add(e, x) }>"
        "y = SequenceAt(t, i)",
        "t = If(c) <then_branch = a () => (seq(float[N]) p) { p = Identity(s) },"
        "else_branch = b () => (seq(float[N]) q) { q = SequenceConstruct(x) }>"
        "y = SequenceAt(t, i)",
    ],
)
def test_a_name_does_not_leave_a_declared_sequence(nodes):
    text = f"g (seq(float[N]) s, float[N] x, int64 i, bool c) => (y) {{ {nodes} }}"
    assert inferred(text) == FLOAT[None]


def test_a_sequence_that_the_model_makes_keeps_its_sizes():
    text = """g (float[N] x, int64 i) => (y, z) {
      s = SequenceConstruct(x, x)  t = SequenceInsert(s, x)  y = SequenceAt(t, i)
      none = SequenceEmpty()
      all = Loop(i, "", none) <body = b (k, c, u) => (c, v) { v = SequenceInsert(u, x) }>
      z = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    }"""
    assert (inferred(text), inferred(text, "z")) == (FLOAT["N"], FLOAT[None, "N"])


def test_a_default_gives_its_sizes_to_the_names_of_its_input():
    model = mk.parse("""g (float[N] x, float[N] w) => (float[N] y) <float[1] w = {2}> {
      y = Mul(x, w) }""")
    assert model.run({"x": ones(3), "w": ones(3)})["y"].shape == (3,)
    with pytest.raises(mk.RunError, match="N is 3, but N is 1 in the default of 'w'"):
        model.run({"x": ones(3)})


GROWING = """g (float[N] x, int64 n) => (float[?] y, float[?] z, float[?] w) {{
  y, z, w = Loop(n, "", x, x, x) <body = b (int64 i, bool c, float[{0}] s, float[{0}] t, float[] u)
      => (bool c, float[] a, float[] b, float[] d) <float[{0}] copy> {{
    a = Concat<axis = 0>(s, x)  b = Concat<axis = 0>(t, x, x)  copy = Neg(s)
    short = Shape(copy)  long = Shape(t)  gap = Sub(long, short)  extra = ConstantOfShape(gap)
    d = Concat<axis = 0>(copy, extra)
  }}>
}}"""


@pytest.mark.parametrize("name", ["N", "past"])
def test_a_loop_body_may_declare_the_sizes_of_its_first_iteration(name):
    typed = mk.parse(GROWING.format(name)).infer_types()
    assert typed.outputs["w"] == FLOAT[None]
    assert "float[?] extra" in str(typed)


def test_fixing_a_size_leaves_no_false_declaration_in_a_loop_body():
    fixed = mk.parse(GROWING.format("N")).with_dims(N=2)
    assert assert_declarations_hold(fixed, {"x": ones(2), "n": np.array(3)})[2].shape == (10,)


def test_the_names_inside_a_function_are_not_the_callers():
    text = """g (float[N] x, float[?] z, bool c) => (y) { y = my.F(z, c) }
    <domain: "my", opset_import: ["" : 21]>
    F (a, c) => (b) { b = If(c) <then_branch = t () => (float[N] p) { p = Neg(a) },
                                 else_branch = e () => (float[N] q) { q = Abs(a) }> }"""
    assert inferred(text) == FLOAT[None]
    assert "float[2] p" not in str(at_opset(21, text).with_dims(N=2))


@pytest.mark.parametrize(
    ("shape", "target", "expected"),
    [
        ("B,S,8", "b, s, two, four", ("B", "S", 2, 4)),
        ("S,2,S", "s, s, two", ("S", None, 2)),  # At S = 0 it is [0,2,2].
        ("3,0,S", "s, zero, two", (None, 0, 2)),  # At S = 0 it is [3,0,2].
    ],
)
def test_a_computed_size_of_zero_may_copy_another(shape, target, expected):
    text = f"""g (float[{shape}] x, float[B] p, float[S] q) => (y)
      <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[1] four = {{4}}> {{
      b = Shape(p)  s = Shape(q)  target = Concat<axis = 0>({target})  y = Reshape(x, target) }}"""
    assert inferred(text).shape == expected


def test_names_that_end_in_a_hyphen_and_a_number_are_unrelated():
    model = mk.trace(lambda x, y: x[: y.shape[0]], FLOAT["axis-2"], FLOAT["axis-1"])
    assert model.run({"x": ones(5), "y": ones(2)})["output"].shape == (2,)


def test_nothing_is_proved_from_optimums_name_for_a_mask():
    new = dims.subtract("past_sequence_length + 1", "past_sequence_length")
    assert not isinstance(dims.add(str(new), 0), int)
    assert dims.substitute("past_sequence_length + 1", {"past_sequence_length": 4}) == 5


def test_an_inlined_function_brings_no_names_of_its_own():
    model = at_opset(
        21,
        """g (float[N] x, float[?] z) => (y) { y = my.F(z) }
        <domain: "my", opset_import: ["" : 21]>
        F (a) => (b) <float[N] t> { t = Neg(a)  b = Abs(t) }""",
    )
    assert model.inline_functions().infer_types().outputs["y"] == FLOAT[None]


def test_fixing_a_size_does_not_fix_the_items_of_a_sequence_that_share_its_name():
    model = mk.parse("""g (float[N] x, seq(float[N]) s) => (seq(float[N]) y) {
      y = SequenceInsert(s, x) }""")
    fixed = model.with_inputs(x=FLOAT[3])
    assert_declarations_hold(fixed, {"x": ones(3), "s": [ones(5)]})
    assert model.with_dims(N=3).outputs["y"] == mk.sequence_of(FLOAT[3])
