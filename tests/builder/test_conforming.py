"""What is built passes onnx's full check, and computes what was asked for."""

import itertools

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit import op
from tests.support.engine import assert_same, sample
from tests.support.generated import seeds
from tests.support.perturbed import Perturbed

SPARSE = mk.sparse_tensor(np.eye(3, dtype=np.float32))

CALLS = {
    "sparse": (lambda x: op.Add(x, SPARSE), sample((3, 3))),
    "Pad": (lambda x: op.Pad(x, [1, 1], None, np.int32([0])), sample((2, 3))),
    "TopK": (lambda x: op.TopK(x, [0])[0], sample((0,))),
    "Reshape": (lambda x: op.Reshape(x, [0, -1]), sample((0, 3))),
    "ConvTranspose": (
        lambda x: op.ConvTranspose(x, sample((1, 1, 2)), strides=[2], output_shape=[1, 1, 8]),
        sample((1, 1, 4)),
    ),
    **{
        f"normalization of {dtype}": (op.MeanVarianceNormalization, sample((2, 3, 2, 2), dtype))
        for dtype in ("float16", "float32", "float64")
    },
}

PLACES = {
    "main graph": lambda call: call,
    "function": lambda call: mk.function(lambda x: call(x)),
    "branch": lambda call: lambda x: mk.cond(x.Size() < 99, lambda: call(x), lambda: call(x)),
}


def assert_conforms(model, feeds, expected):
    onnx.checker.check_model(model.proto, full_check=True)
    assert_same(next(iter(model.run(feeds).values())), np.asarray(expected))


@pytest.mark.parametrize(("name", "place"), itertools.product(CALLS, PLACES))
def test_a_call_that_onnx_misreads(name, place):
    call, x = CALLS[name]
    assert_conforms(mk.trace(lambda x: PLACES[place](call)(x), x), {"x": x}, call(x))


@pytest.mark.parametrize("opset", [10, 21])
def test_a_sparse_weight_keeps_its_name_and_the_graph_is_as_it_was(opset):
    g = mk.Graph("g", opset=opset)
    g.output("y", op.Neg(g.initializer("w", SPARSE)))
    assert g.build().to_bytes() == g.build().to_bytes() and len(g.nodes()) == 1
    assert_conforms(g.build(), {}, -g.build().weights["w"])


def test_an_attribute_that_is_a_reference():
    x, w = sample((1, 1, 2)), sample((1, 1, 2))
    spread = mk.function(lambda a, *, k: a.ConvTranspose(w, output_shape=k))
    assert_conforms(mk.trace(lambda x: spread(x, k=[1, 1, 3]), x), {"x": x}, spread(x, k=[3]))


def test_a_range_of_constants_of_two_ranks():
    g = mk.Graph("g")
    assert_conforms(g.output("y", g.op.Range([0], 3, 1)).build(), {}, np.arange(3))


@pytest.mark.parametrize("pool", [op.MaxPool, op.AveragePool])
def test_a_pool_whose_last_window_would_start_in_the_padding(pool):
    x, g = sample((1, 1, 5, 5)), mk.Graph("g")
    options = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}
    g.output("y", pool(g.input("x", mk.float32[x.shape]), **options), mk.float32[1, 1, 3, 3])
    assert_conforms(g.build(), {"x": x}, pool(x, **options))


def test_a_branch_that_never_runs_and_cannot_take_the_shapes():
    g, x = mk.Graph("g", opset=11), sample((2, 3))
    g.input("x", mk.float32[2, 3])
    squeezed = mk.text.parse_graph("a () => (float[3] s) { s = Squeeze <axes = [0]> (x) }")
    same = mk.text.parse_graph("b () => (float[2,3] t) { t = Identity(x) }")
    g.output("y", g.op.If(False, then_branch=squeezed, else_branch=same))
    assert_conforms(g.build(), {"x": x}, x)


def test_perturbed_node_cases_that_build():
    built = 0
    for seed in seeds(1000):
        call = Perturbed(seed)
        g = mk.Graph("g", opset={call.domain: call.opset})
        try:
            results = g.op.custom(
                call.name, *call.inputs, domain=call.domain, outputs=call.outputs, **call.attributes
            )
        except mk.BuildError:
            continue
        g.keep(*(results if isinstance(results, tuple) else [results]))
        onnx.checker.check_model(g.output("y", 1).build().proto, full_check=True)
        built += 1
    assert built > 250
