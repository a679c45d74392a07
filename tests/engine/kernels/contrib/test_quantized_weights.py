import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engine import assert_same, floats, ints, sample
from tests.support.engine_contrib import assert_refused, codes, compare, int32, normal, run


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
    compare("MatMulNBits", inputs, **options)


def test_matmul_n_bits_with_shuffled_blocks():
    random = np.random.default_rng(0)
    inputs = [sample([2, 64]), random.integers(0, 256, (3, 4, 8), np.uint8), sample([3, 4])]
    inputs += [None, random.permutation(np.arange(64, dtype=np.int32) // 16)]
    compare("MatMulNBits", inputs, K=64, N=3, block_size=16, constant=[1, 2])


def test_matmul_n_bits_without_weights_gives_the_bias():
    inputs = [sample([1, 16]), np.zeros((0, 1, 8), np.uint8), floats(), None, None, floats(1, 2)]
    assert_same(run("MatMulNBits", inputs, K=16, N=2, block_size=16), [floats([1, 2])])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_of_packed_rows(bits, has_zeros):
    zeros = codes([5, -(-3 * bits // 8)], seed=1) if has_zeros else None
    inputs = [2 * codes([5, 48 * bits // 8]), ints([4, -1], [0, 9]), sample([5, 3]), zeros]
    compare("GatherBlockQuantized", inputs, bits=bits, block_size=16)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (1, 1)])
def test_gather_of_four_bit_elements(dtype, axes):
    blocks = [2, 20] if axes[1] == 0 else [20, 2]
    data, zeros = ((codes(shape) % 8).astype(dtype) for shape in ([20, 20], blocks))
    options = {"gather_axis": axes[0], "quantize_axis": axes[1], "constant": [0, 3]}
    inputs = [data, int32([19, 3, -2]), sample(blocks), zeros]
    compare("GatherBlockQuantized", inputs, block_size=16, **options)


@pytest.mark.parametrize("columns", [(), (7,)])
@pytest.mark.parametrize("constant", [(), (1,)])
def test_integer_products_that_give_floats(columns, constant):
    x, scale, bias = normal([2, 3, 5], columns, [7])
    b, scale, zero = codes([5, 7], np.int8), np.array(scale / 50), codes(columns, np.int8)
    compare("DynamicQuantizeMatMul", [x, b, scale, zero, bias], constant=constant)
    inputs = [codes([2, 3, 5]), b, floats(0.1), scale, np.uint8([9]), zero, bias]
    compare("MatMulIntegerToFloat", inputs, constant=constant)


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
@pytest.mark.parametrize("columns", [(), (16,)])
@pytest.mark.parametrize("lengths", [None, int32([2, 5])])
def test_dynamic_quantize_lstm(direction, count, columns, lengths):
    x, bias, h, c, peepholes = normal([5, 2, 3], [count, 32], *[[count, 2, 4]] * 2, [count, 12])
    w, r = codes([count, 3, 16], np.int8), codes([count, 4, 16], np.int8, 1)
    scale, zero = abs(sample([count, *columns])) / 200, np.zeros([count, *columns], np.int8)
    inputs = [x, w, r, bias, lengths, h, c, peepholes, scale, zero, scale / 2, zero]
    compare("DynamicQuantizeLSTM", inputs, direction=direction, hidden_size=4, outputs=3)


def test_bad_input():
    inputs = [sample([2, 32]), codes([3, 2, 8]), sample([3, 2])]
    assert_refused("MatMulNBits", inputs, "missing the required attribute K")
    assert_refused("MatMulNBits", inputs, "B to have 4 x 16 elements", K=32, N=4, block_size=16)
    assert_refused("MatMulNBits", inputs, "with a K of 16", K=16, N=6, block_size=16)
    inputs = [codes([5, 24]), ints(0), sample([5, 2])]
    assert_refused("GatherBlockQuantized", inputs, r"its scales.*to \[5,3\]", block_size=16)
