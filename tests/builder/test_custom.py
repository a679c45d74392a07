"""`op.custom`, above all with onnxruntime's own operators."""

import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from tests.support.engine import assert_same, run_onnxruntime, sample

MS = "com.microsoft"
GAIN = np.ones(8, np.float32)
SKIP = "SkipSimplifiedLayerNormalization"


def start(opset=21, type=mk.float32["B", "S", 8]):
    g = mk.Graph("g", opset=opset)
    return g, g.input("x", type)


def run_both(model, **feeds):
    """onnx's checker is left out, since it refuses these operators in the default domain."""
    model.check()
    assert_same(list(model.run(feeds).values()), run_onnxruntime(model.proto, feeds), atol=1e-5)


def test_types_are_inferred_and_arguments_are_read_as_for_a_standard_operator():
    g, x = start()
    y = op.custom("QuickGelu", x, domain=MS, alpha=2)
    y = op.custom("FastGelu", X=y, bias=[1] * 8, domain=MS)
    y = op.custom("Attention", y, sample((8, 24)) / 9, domain=MS, bias=[0] * 24, num_heads=2)
    assert y.type == x.type
    model = g.output("y", y * 2).build()
    assert model.opsets == {"": 21, MS: 1}
    run_both(model, x=sample((2, 3, 8)))


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("name", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_the_default_domain(name, is_declared):
    g, x = start(opset=14)
    y = op.custom(name, x, GAIN, **({"types": x.type} if is_declared else {}))
    model = g.output("y", y).build()
    assert (y.type, model.opsets) == (x.type, {"": 14})
    run_both(model, x=sample((2, 3, 8)))
    scope = {}
    exec(mk.to_python(model), scope)
    assert [node.op_type for node in scope["build"]().proto.graph.node] == [name]


def test_a_standard_call_does_not_fall_back_on_onnxruntime():
    with pytest.raises(mk.BuildError, match="needs opset 17"):
        start(opset=14)[1].LayerNormalization(GAIN)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_middle_output_can_be_left_out(is_declared):
    g, x = start()
    if is_declared:
        y, mean, _, total = op.custom(
            SKIP, x, x, GAIN, domain=MS, types=[x.type, None, None, x.type]
        )
        assert mean is None
    else:
        total, y = op.custom(SKIP, x, x, GAIN, domain=MS, outputs=["input_skip_bias_sum", "output"])
    model = g.output("y", y).output("total", total).build()
    scope = {}
    exec(mk.to_python(model), scope)
    for built in (model, scope["build"]()):
        assert built.proto.graph.node[0].output == ["y", "", "", "total"]
    data = sample((1, 2, 8))
    run_both(model, x=data)
    assert_same(model.run({"x": data})["total"], 2 * data)


def test_arrays_alone_are_computed_at_once():
    x = np.full((1, 1, 8), 3, np.float32)
    total, y = op.custom(SKIP, x, x, GAIN, domain=MS, outputs=["input_skip_bias_sum", "output"])
    assert_same(
        [total, y, op.custom("SimplifiedLayerNormalization", x, GAIN)], [2 * x, x / 3, x / 3]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: op.custom("QuickGleu", x, domain=MS), "did you mean QuickGelu"),
        (
            lambda x: op.custom("SimplifiedLayerNormalisation", x, GAIN),
            "mean SimplifiedLayerNormali",
        ),
        (lambda x: op.custom("BiasGelu", x, GAIN), 'domain="com.microsoft"'),
        (lambda x: op.custom("SimplifiedLayerNormalization", x, GAIN, domain=MS), 'domain=""'),
        (lambda x: op.custom("ImageScaler", x), "up to opset 9"),
        (lambda x: op.custom("QuickGelu", x, domain=MS, alpah=2), "did you mean alpha"),
        (lambda x: op.custom("QuickGelu", x, x, domain=MS), "takes 1 input"),
        (lambda x: op.custom("QuickGelu", x.astype(mk.int64), domain=MS), "does not take int64"),
        (
            lambda x: op.custom("MultiHeadAttention", x, x, x, domain=MS),
            "required attribute num_heads",
        ),
        (
            lambda x: op.custom("MultiHeadAttention", x, x, x, domain=MS, num_heads=3),
            "into 3 heads",
        ),
        (lambda x: op.custom(SKIP, x, x, GAIN, domain=MS, outputs=["output", "men"]), "mean mean"),
        (lambda x: op.custom(SKIP, x, x, GAIN, domain=MS, outputs=["mean"]), "its output output"),
        (lambda x: op.custom(SKIP, x, x, GAIN, domain=MS, outputs=5), "at most 4 outputs"),
    ],
)
def test_a_mistake_is_reported_at_its_line(call, message):
    g, x = start()
    with pytest.raises(mk.BuildError, match=message):
        call(x)
    assert g.output("y", x.Neg()).build().opsets == {"": 21}


def test_with_types_a_call_is_taken_as_written():
    g, x = start()
    y = op.custom("Gelu", x, domain=MS, types=x.type, from_a_later_version=1)
    y = op.custom("Unheard", y, domain=MS, types=x.type)
    assert len(g.output("y", y).build().proto.graph.node) == 2


def test_a_number_beside_a_loaded_result_takes_its_type():
    model = mk.parse(f"""<ir_version: 10, opset_import: ["" : 21, "{MS}" : 1]>
    g (float[N,4] x) => (float[N,4] y) {{ a = {MS}.Gelu(x)  y = {MS}.Gelu(a) }}""")
    g = mk.Graph.from_model(model)
    g.replace(g.value("a"), g.value("a") * 2)
    run_both(g.build(), x=sample((1, 4)))


def test_inside_a_function_and_a_body():
    @mk.function
    def gated(x, *, alpha=1.0):
        return op.custom("QuickGelu", x, domain=MS, alpha=alpha)

    def program(x):
        normalized = op.custom("SimplifiedLayerNormalization", x, GAIN)
        return mk.cond(x.sum() > 0, lambda: gated(normalized, alpha=2.0), lambda: gated(x))

    model = mk.trace(program, mk.float32["N", 8])
    run_both(model, x=abs(sample((2, 8))))
