from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

compare = partial(assert_matches_onnxruntime, domain="com.microsoft", rtol=1e-4, atol=1e-4)
run = partial(run_op, domain="com.microsoft")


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
    [y] = compare(op_type, 1, inputs, atol=1e-5, **attributes)
    halves = [x.astype(np.float16) for x in inputs]
    assert_same(run(op_type, 1, halves, **attributes), [y.astype(np.float16)], atol=1e-2)


@given(st.integers(2, 4), st.lists(st.booleans(), min_size=4, max_size=4))
def test_fused_matmul(rank, flags):
    operands, attributes = [], {"alpha": 0.25}
    for name, shape, matrices, batch in [("A", [4, 5], *flags[:2]), ("B", [5, 6], *flags[2:])]:
        x = sample([2, 3][: rank - 2] + shape)
        x = x.mT if matrices else x
        operands.append(np.moveaxis(x, -2, 0).copy() if batch else x.copy())
        attributes |= {f"trans{name}": matrices, f"transBatch{name}": batch and rank > 2}
    compare("FusedMatMul", 1, operands, **attributes)


def test_fused_matmul_does_not_transpose_a_vector():
    compare("FusedMatMul", 1, [sample([4]), sample([3, 4])], transA=1, transB=1)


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
    compare("FusedConv", 1, inputs[:given_inputs], activation=activation, **options)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("given_inputs", [3, 4, 5])
def test_skip_layer_normalization(skip, given_inputs):
    shapes = [(2, 3, 8), skip, [8], [8], [8]][:given_inputs]
    inputs = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
    compare("SkipLayerNormalization", 1, inputs, epsilon=0.01, outputs=4)


def test_skip_layer_normalization_keeps_its_statistics_in_float32():
    inputs = [sample(shape, np.float16) for shape in ([1, 2, 4], [1, 2, 4], [4])]
    assert [y.dtype.char for y in run("SkipLayerNormalization", 1, inputs, outputs=4)] == [*"effe"]


@given(
    st.sampled_from([2, 4, 8]),
    st.sampled_from([16, 32]),
    st.integers(1, 100),
    st.sampled_from([None, "packed", "floats"]),
    st.booleans(),
    st.sets(st.integers(1, 5)),
)
def test_matmul_n_bits(bits, block_size, depth, zeros, has_bias, constant):
    random, blocks = np.random.default_rng(depth), -(-depth // block_size)
    weights = random.integers(0, 256, (5, blocks, block_size * bits // 8), np.uint8)
    zero_points = None
    if zeros == "packed":
        zero_points = random.integers(0, 256, (5, -(-blocks * bits // 8)), np.uint8)
    elif zeros and bits == 4:  # onnxruntime takes float zero points only then.
        zero_points = sample([5, blocks])
    inputs = [sample([2, 3, depth]), weights, sample([5, blocks]) / 2**bits, zero_points, None]
    inputs.append(sample([5]) if has_bias else None)
    options = {"K": depth, "N": 5, "bits": bits, "block_size": block_size, "constant": constant}
    compare("MatMulNBits", 1, inputs, **options)


def test_matmul_n_bits_with_shuffled_blocks():
    random = np.random.default_rng(0)
    inputs = [sample([2, 64]), random.integers(0, 256, (3, 4, 8), np.uint8), sample([3, 4])]
    inputs += [None, random.permutation(np.arange(64, dtype=np.int32) // 16)]
    compare("MatMulNBits", 1, inputs, K=64, N=3, block_size=16, constant=[1, 2])


def test_matmul_n_bits_without_weights_gives_the_bias():
    inputs = [sample([1, 16]), np.zeros((0, 1, 8), np.uint8), floats(), None, None, floats(1, 2)]
    assert_same(run("MatMulNBits", 1, inputs, K=16, N=2, block_size=16), [floats([1, 2])])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Gelu", [ints(1)], {}, "cannot be of int64"),
        ("BiasGelu", [floats(1), np.ones(1)], {}, "same element type"),
        ("BiasGelu", [floats(1), floats(1, 2)], {}, "does not broadcast"),
        ("FusedConv", [sample([1, 1, 1])] * 2, {"activation": "Clip"}, "takes 2 activation_params"),
        ("FusedConv", [sample([1, 1, 1])] * 2, {"activation": "Cos"}, "Cos is not supported"),
        ("MatMulNBits", [floats(1)] * 3, {}, "K, N and block_size"),
    ],
)
def test_bad_input(op_type, inputs, attributes, message):
    with pytest.raises(RunError, match=message):
        run(op_type, 1, inputs, **attributes)
