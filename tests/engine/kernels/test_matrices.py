import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

from modelkit.errors import RunError
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import assert_matches_onnxruntime, assert_same, ints, run_op, sample

needs_opset_29 = pytest.mark.skipif(NEWEST_OPSETS[""] < 29, reason="this onnx has no opset 29")


@given(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3), st.data())
def test_einsum_matches_the_plain_sum(terms, data):
    """Large operands are multiplied in a chosen order."""
    sizes = {label: data.draw(st.sampled_from([0, 1, 2, 7, 9])) for label in "abcD"}
    dtype = data.draw(st.sampled_from("dqbB"))
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = data.draw(st.sampled_from(["", "->" + "".join(labels[:2])]))
    operands = [sample([sizes[c] for c in term], dtype, seed) for seed, term in enumerate(terms)]
    equation = ",".join(terms) + output
    if equation:
        expected = np.asarray(np.einsum(equation, *operands))
        assert_same(run_op("Einsum", 12, operands, equation=equation), [expected])


def test_einsum_sums_an_ellipsis_that_the_output_leaves_out():
    x = sample([2, 3, 4], np.int32)
    assert_same(run_op("Einsum", 12, [x], equation="...i -> i"), [x.sum((0, 1), np.int32)])


@pytest.mark.parametrize("size", [2, 30])
def test_einsum_broadcasts(size):
    a, b = sample([2, 1, 3, size]), sample([4, size, 1])
    ours = run_op("Einsum", 12, [a, b], equation="...ij,...ji->...i")
    assert_same(ours, [(a * b.mT).sum(-1)], atol=1e-4)


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("...ii->...i", [(3, 0, 5)], "the label i has two sizes: 0 and 5"),
        ("ij,jk", [(2, 3), (4, 5)], "the label j has two sizes: 3 and 4"),
        ("ij", [(2,)], "does not fit an input of rank 1"),
        ("i,j", [(2,)], "2 terms for 1 inputs"),
        ("i+j", [(2,)], "cannot read the equation"),
    ],
)
def test_einsum_refuses(equation, shapes, message):
    with pytest.raises(RunError, match=message):
        run_op("Einsum", 12, list(map(sample, shapes)), equation=equation)


def test_einsum_keeps_every_digit_of_int64():
    big = np.full(300, 2**53 + 1)
    [y] = run_op("Einsum", 12, [big, np.ones(300, np.int64)], equation="i,i")
    assert y.item() == 300 * (2**53 + 1)


def test_einsum_accumulates_halves_in_float32():
    assert run_op("Einsum", 12, [np.ones((4096, 2), np.float16)], equation="ij->j")[0][0] == 4096


@pytest.mark.parametrize("shape", [(3, 3), (2, 1, 1), (2, 3, 4, 4)])
def test_det(shape):
    assert_matches_onnxruntime("Det", 11, [sample(shape)], rtol=1e-4)


def test_det_of_an_empty_matrix_is_one():
    assert_same(run_op("Det", 22, [np.zeros((2, 0, 0), np.float16)]), [np.ones(2, np.float16)])


@pytest.mark.parametrize("k", [-(2**63), -3, -1, 0, 2, 4, 2**63 - 1])
def test_diagonals(k):
    x = sample([3, 4])
    offsets = np.array([[j - i for j in range(4)] for i in range(3)])
    assert_same(run_op("EyeLike", 9, [x], k=k, dtype=TensorProto.BOOL), [offsets == k])
    assert_same(run_op("Trilu", 14, [x, np.array(k)]), [x * (offsets >= k)])
    assert_same(run_op("Trilu", 14, [x, np.array(k)], upper=0), [x * (offsets <= k)])


def test_trilu_blanks_strings_and_infinities():
    assert run_op("Trilu", 14, [np.full((2, 2), "a", object)])[0].tolist() == [
        ["a", "a"],
        ["", "a"],
    ]
    assert run_op("Trilu", 14, [np.full((2, 2), np.inf, ml_dtypes.bfloat16)])[0][1, 0] == 0


@needs_opset_29
@pytest.mark.parametrize("transposed", [0, 1])
def test_grouped_matmul(transposed):
    x, w, bias, groups = (
        sample([3, 4]),
        sample([5, 4, 2]),
        sample([5, 2]),
        ints([4, 4], [0, 2], [2, 4]),
    )
    expected = np.einsum("mk,mskn->msn", x, w[groups]) + bias[groups]
    inputs = [x, w.mT if transposed else w, groups, bias]
    assert_same(run_op("GroupedMatMul", 29, inputs, transB=transposed), [expected])


@needs_opset_29
def test_grouped_matmul_does_not_count_from_the_back():
    with pytest.raises(RunError, match="group -1 is out of range"):
        run_op("GroupedMatMul", 29, [sample([1, 2]), sample([3, 2, 2]), ints([-1])])
