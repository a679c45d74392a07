import numpy as np
import pytest

import modelkit as mk
from tests.support.models import assert_computes_the_same, at_opset

FLOAT = mk.float32
NET = """g (float[{0},4] x, float[4] bias) => (float[{0},8] y) <float[{0},4] t> {{
    t = Add(x, bias)
    y = Concat<axis = 1>(t, x)
}}"""


@pytest.mark.parametrize("was", ["1", "?", "-1", '"?"', "B"])
@pytest.mark.parametrize("now", ["N", 2])
def test_any_size_can_be_declared_anew(was, now):
    model = mk.parse(NET.format(was)).with_inputs(x=FLOAT[now, 4])
    assert model.proto == mk.parse(NET.format(now)).proto


def test_ranks_and_element_types_can_change():
    model = mk.parse(NET.format(1)).with_inputs({"x": "double[2,3,4]"}, bias=np.float64)
    assert model.outputs == {"y": mk.float64[2, 6, 4]}
    assert_computes_the_same(model, model)


def test_what_is_declared_after_a_custom_operator_lasts_while_it_is_sure():
    model = at_opset(21, "g (float[B,S] x, float[B] z) => (float[B,S,8] y) { y = my.Op(x, z) }")
    assert model.with_inputs(x=FLOAT[1, "T"], z=FLOAT[1]).outputs["y"] == FLOAT[1, "T", 8]
    assert model.with_inputs(x=FLOAT[1, "T"]).outputs["y"] == FLOAT[None, None, None]


def test_an_output_takes_the_names_of_the_inputs():
    model = mk.parse("g (float[B] x) => (float[N] y) { y = Concat<axis = 0>(x, x) }")
    assert model.with_inputs(x=FLOAT["N"]).outputs["y"] == FLOAT["2*N"]
    assert model.with_inputs(x=FLOAT["M"]).outputs["y"] == FLOAT["2*M"]


def test_every_node_that_cannot_take_the_type_is_named():
    model = mk.parse("""g (float[1,4] x, float[4,2] w, float[4] b) => (y, z, v) {
        y = MatMul(x, w)  z = Add(x, b)  v = Neg(x) }""")
    with pytest.raises(mk.BuildError, match=r"MatMul node for 'y'.*\n  Add node for 'z'[^\n]*$"):
        model.with_inputs(x=FLOAT[1, 5])


@pytest.mark.parametrize("size", ["N", None])
def test_a_node_that_holds_a_freed_size_to_its_old_value_is_named(size):
    text = "g (float[1,4] x) => (float[1,2,2] y) <int64[3] s = {{{},2,2}}> {{ y = Reshape(x, s) }}"
    with pytest.raises(mk.BuildError, match=r"Reshape node for 'y'.*fits only the old size"):
        mk.parse(text.format(1)).with_inputs(x=FLOAT[size, 4])
    assert mk.parse(text.format(-1)).with_inputs(x=FLOAT[size, 4]).outputs["y"] == FLOAT[size, 2, 2]


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"bais": FLOAT[4]}, "no input 'bais'; did you mean bias"),
        ({"t": FLOAT[4]}, "the model has 'x', 'bias'"),
        ({"x": (1, 4)}, "expected a type"),
        ({"x": "?"}, "needs an element type"),
        ({"bias": FLOAT[1]}, r"its default is float\[4\]"),
        ([FLOAT], "takes types by the inputs' names"),
    ],
)
def test_mistakes_are_named(types, message):
    model = mk.parse(NET.format(1).replace("<float", "<float[4] bias = {1,2,3,4}, float", 1))
    with pytest.raises(mk.BuildError, match=message):
        model.with_inputs(types)
