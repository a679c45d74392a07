"""Functions that are given as protos, and attributes that become references."""

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit import op
from tests.support.engine import floats, run_onnxruntime, sample


def function(text, opset=21):
    return mk.text.parse_function(f'<domain: "my", opset_import: ["" : {opset}, "my" : 1]> {text}')


CAST = function("CastTo <dtype> (x) => (y) { y = Cast <to: int = @dtype> (x) }", 18)
ELU = function("Soft <a: float = 2> (x) => (y) { y = Elu <alpha: float = @a> (x) }")
WAYS = {"call": lambda p, *a, **k: mk.function(p)(*a, **k), "inline": mk.inline}


def results(call, x):
    """They agree on data, on the engine and on onnxruntime."""
    model = mk.trace(lambda x: call(x), x)
    onnx.checker.check_model(model.proto, full_check=True)
    ours = list(model.run({"x": x}).values())
    for others in (run_onnxruntime(model.proto, {"x": x}), call(x)):
        np.testing.assert_allclose(np.squeeze(ours), np.squeeze(others), rtol=1e-5)
    return model, ours


@pytest.mark.parametrize("way", WAYS)
def test_attributes_defaults_and_element_types(way):
    use = WAYS[way]
    model, [y] = results(
        lambda x: use(CAST, use(ELU, use(ELU, x=x), a=9), dtype=mk.int32), floats(-9)
    )
    assert (y.dtype, y[0], len(model.proto.functions)) == (np.int32, -7, 2 * (way == "call"))


@pytest.mark.parametrize("way", WAYS)
def test_a_function_of_another_opset_keeps_its_meaning(way):
    old = function("Norm (x) => (y) { y = Softmax <axis = 1> (x) }", 11)
    _, [y] = results(lambda x: WAYS[way](old, x), sample((1, 2, 2)))
    assert y.sum() == pytest.approx(1)


def test_functions_that_call_others_and_that_share_a_name():
    outer = function("Outer <b> (x) => (y) { y = my.Soft <a: float = @b> (x) }")
    other = mk.function(function("Soft (x) => (y) { y = Neg(x) }"))
    _, [y] = results(lambda x: mk.function(outer, ELU)(other(x), b=3), floats(99))
    assert y == -3


def test_a_python_function_passes_its_attribute_on():
    @mk.function
    def Outer(x, *, slope: float):
        return mk.function(ELU)(x, a=slope)

    model, _ = results(lambda x: Outer(Outer(x, slope=1), slope=3), floats(-1))
    assert len(model.proto.functions) == 2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: mk.function(ELU)(x, x), "not 2 inputs"),
        (lambda x: mk.function(ELU)(x, alpha=1), "no attribute 'alpha'"),
        (lambda x: mk.function(ELU)(x, a="1"), "must be FLOAT"),
        (lambda x: mk.function(ELU)(x > 0), "Elu"),
        (lambda x: mk.function(CAST)(x), "to"),
        (lambda x: mk.function(ELU, name="b"), "its own"),
    ],
)
def test_a_wrong_call_is_refused(call, words):
    with pytest.raises(mk.BuildError, match=words):
        mk.trace(call, mk.float32[2])


@pytest.mark.parametrize(
    "body",
    [
        lambda x, bias: x + op.Constant(value=bias),
        lambda x, bias: op.Add(x, bias),
        lambda x, bias: x + bias,
        lambda x, bias: x + op.ConstantOfShape(x.Shape(), value=bias),
    ],
)
def test_a_tensor_is_a_reference(body):
    shift = mk.function(lambda x, *, bias: body(x, bias))
    model, [y] = results(lambda x: shift(shift(x, bias=floats(1)), bias=floats(2)), floats(4))
    assert (y, len(model.proto.functions)) == (7, 1)


def test_an_element_type_is_a_reference_however_it_is_written():
    cast = mk.function(lambda x, *, dtype: x.Cast(to=mk.float16).Cast(to=dtype))
    types = [6, mk.float64, np.int64, np.dtype("float32")]
    model = mk.trace(lambda x: [cast(x, dtype=dtype) for dtype in types], mk.float32)
    assert list(model.outputs.values()) == [mk.int32, mk.float64, mk.int64, mk.float32]
    assert len(model.proto.functions) == 1


@pytest.mark.parametrize("given", [mk.float32, np.dtype("f"), floats(1), (1, 2)])
def test_the_body_gets_the_very_object(given):
    chosen = mk.function(lambda x, *, b: x + (1 if b is given else 2))
    assert results(lambda x: chosen(x, b=given), floats(0))[1] == [1]


def test_a_kept_function_needs_its_own_name():
    g = mk.Graph("g")
    mk.function(lambda x: x + 1, domain="my", name="Soft")(g.input("x", mk.float32))
    with pytest.raises(mk.BuildError, match="another function"):
        g.keep(ELU)


def test_what_python_computes_or_changes_is_no_reference():
    @mk.function
    def Odd(x, *, bias, axes):
        doubled = bias * 2
        bias += 1
        axes[0] -= 1
        return (x + doubled + bias).ReduceSum(axes, keepdims=0)

    _, [y] = results(lambda x: Odd(x, bias=floats(1), axes=[1]), np.zeros((2, 3), np.float32))
    assert y.tolist() == [8, 8, 8]


def test_a_model_with_nameless_bodies_and_unsorted_functions_is_inlined():
    proto = mk.parse("""<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
        g (float[2] x, bool c) => (float[2] y) {
          y = If(c) <then_branch = t () => (float[2] a) { a = my.F(x) },
                     else_branch = e () => (float[2] b) { b = Abs(x) }>
        }
        <domain: "my", opset_import: ["" : 21]> F (p) => (q) { q = Neg(r)  r = Abs(p) }""").proto
    for attribute in proto.graph.node[0].attribute:
        attribute.g.ClearField("name")
    model = mk.trace(lambda x, c: mk.inline(proto, x, c), mk.float32[2], mk.bool_)
    assert model.run({"x": [1, -2], "c": True})["output"].tolist() == [-1, -2]
