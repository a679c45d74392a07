import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engine import assert_same, floats, ints, sample
from tests.support.engine_contrib import assert_refused, compare, normal, run

TOKENS = {"mark": 0, "mincharnum": 1, "pad_value": ""}


@pytest.mark.parametrize(
    ("op_type", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 0.5}),
    ],
)
def test_activations(op_type, has_bias, attributes):
    inputs = [sample([2, 3, 8]), sample([8], seed=1)][: 1 + has_bias]
    [y] = compare(op_type, inputs, atol=1e-5, **attributes)
    halves = [x.astype(np.float16) for x in inputs]
    assert_same(run(op_type, halves, **attributes), [y.astype(np.float16)], atol=1e-2)


@given(st.integers(2, 4), st.lists(st.booleans(), min_size=4, max_size=4))
def test_fused_matmul(rank, flags):
    operands, attributes = [], {"alpha": 0.25}
    for name, shape, matrices, batch in [("A", [4, 5], *flags[:2]), ("B", [5, 6], *flags[2:])]:
        x = sample([2, 3][: rank - 2] + shape)
        x = x.mT if matrices else x
        operands.append(np.moveaxis(x, -2, 0).copy() if batch else x.copy())
        attributes |= {f"trans{name}": matrices, f"transBatch{name}": batch and rank > 2}
    compare("FusedMatMul", operands, **attributes)


def test_fused_matmul_does_not_transpose_a_vector():
    compare("FusedMatMul", [sample([4]), sample([3, 4])], transA=1, transB=1)


@pytest.mark.parametrize("given_inputs", [2, 3, 4])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.1]),
        ("HardSigmoid", [0.2, 0.4]),
        ("Clip", [0.0, 6.0]),
    ],
)
def test_fused_conv(activation, parameters, given_inputs):
    inputs = [sample(shape) / 3 for shape in ([2, 4, 5, 5], [6, 2, 3, 3], [6], [2, 6, 3, 5])]
    options = {"group": 2, "pads": [1] * 4, "strides": [2, 1], "activation_params": parameters}
    compare("FusedConv", inputs[:given_inputs], activation=activation, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "Relu"},
        {"activation": "Elu", "activation_alpha": 0.5},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 1.1},
    ],
)
def test_fused_gemm(options):
    compare("FusedGemm", normal([3, 4], [5, 4], [5]), transB=1, alpha=0.5, beta=2.0, **options)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Gelu", [ints(1)], {}, "does not take int64"),
        ("BiasGelu", [floats(1), np.ones(1)], {}, "element types differ"),
        ("BiasGelu", [floats(1), floats(1, 2)], {}, "cannot broadcast"),
        ("FusedConv", [sample([1, 1, 1])] * 2, {"activation": "Clip"}, "2 parameters for Clip"),
        ("FusedConv", [sample([1, 1, 1])] * 2, {"activation": "Cos"}, "no activation Cos"),
        ("FusedConv", [sample([1, 1, 1])] * 2, {"auto_pad": "SAME"}, "auto_pad cannot be 'SAME'"),
        ("Tokenizer", [np.array(["a"], object)], {**TOKENS, "tokenexp": "("}, "not valid"),
        ("FusedMatMul", normal([2, 3], [3, 4]), {"transB": 1}, "3 is not 4"),
    ],
)
def test_bad_input(op_type, inputs, attributes, message):
    assert_refused(op_type, inputs, message, **attributes)
