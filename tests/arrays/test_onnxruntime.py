"""What onnxruntime gets wrong, by default, in the plain translation of a function."""

import itertools

import numpy as np
import pytest

import modelkit as mk
from tests.support.numpy_face import assert_like_numpy, operators_of, run_everywhere
from tests.support.runtimes import runners
from tests.support.scripts import check, count_nodes, free

MATRIX = np.arange(9.0).reshape(3, 3)
LARGE = np.array([[2**62 + 1, 3**20, -(2**53) - 1], [2**62 + 3, 3**19, 7]])


def assigned(x, index, update):
    x = x.copy()
    x[index] = update
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "matrix",
    [
        lambda x: x.T,
        lambda x: (x.T * 2).astype(float),
        lambda x: x.Transpose() if isinstance(x, mk.Value) else x.T,
        lambda x: assigned(x, np.s_[:, 0], 1),
        lambda x: np.stack([x, x]).mT,
    ],
)
def test_a_transposed_matrix_times_a_vector(matrix, dtype):
    def function(x, v):
        return matrix(x) @ v, np.dot(matrix(x), [1, 2, 4])

    assert_like_numpy(function, MATRIX.astype(dtype), MATRIX[1].astype(dtype), promote=True)


def test_rows_of_strings_are_gathered_whole():
    text = np.array(list("abcdefghijkl"), object).reshape(3, 2, 2)
    assert_like_numpy(lambda x, i: (x[i], x[1], x[:, 0]), text, np.array([2, 0]))


def test_constants_near_0_and_1_are_not_dropped():
    def function(x):
        y, near = -x, 1 + 2**-40
        return [abs(z) for z in (y + 1e-300, 1e-300 + y, y - [1e-300], y * near, y / near)]

    x = np.array([0.0, 3.0])
    for results in run_everywhere(function, x):
        np.testing.assert_array_equal(results, function(x))


@pytest.mark.parametrize("style", ["fixed", "named by axis"])
@pytest.mark.parametrize("x", [LARGE, LARGE.astype(np.uint64), np.tile(LARGE, 4), LARGE[:0]])
def test_integers_are_exact(x, style):
    def function(x):
        yield from (x.sum(), x.sum(0, keepdims=True), x.sum(1, np.int32), np.vecdot(x, x))
        yield from (x.prod(), x.prod(-1), np.einsum("ij->j", x), np.einsum("ij,kl->ik", x, x))
        yield from (x ** (x % 50), 3 ** abs(x), 2 ** (x % 70), x.astype(np.int8).prod(1))

    assert_like_numpy(lambda x: list(function(x)), x, style=style)


@pytest.mark.parametrize("opset", [13, 21])
def test_the_last_update_of_a_position_wins(opset):
    def function(x, i, v):
        return assigned(x, i, v), assigned(x, np.s_[1:, i], v[:, 0]), assigned(x, (i, i), v[:, 1])

    x, places = np.zeros((4, 64), np.float32), np.arange(100_000) % 8 - 4
    updates = np.arange(100_000, dtype=np.float32)[:, None].repeat(64, 1)
    for results in run_everywhere(function, x, places, updates, opset=opset, threads=8):
        np.testing.assert_array_equal(results, function(x, places, updates))


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_einsum_of_nothing(shape):
    def function(x):
        return np.einsum("bqd,bkd->bqk", x, x), np.einsum("...qd,...kd->...qk", x, x)

    assert_like_numpy(function, np.ones(shape), style="named by axis")


@pytest.mark.parametrize(
    ("expression", "operators"),
    [
        (lambda x: np.ones(3) @ x @ np.ones(3), ["MatMul", "MatMul"]),
        (lambda x: x * 1.5 + 1e-30, ["Mul", "Add"]),
        (lambda x: (x > 0).sum(), ["Greater", "Cast", "ReduceSum"]),
        (lambda x: assigned(x, [2, 0], x[:2]), ["Slice", "ScatterND"]),
        (lambda x: assigned(x, [1, 1], 0), ["Expand", "ScatterND"]),
        (lambda x: assigned(x, np.s_[:, 1:], x[:, :2]), ["Slice", "Slice", "Concat"]),
        (lambda x: np.einsum("ij,kj->ik", x, x), ["Einsum"]),
    ],
)
def test_no_node_is_paid_where_the_fault_cannot_occur(expression, operators):
    assert operators_of(expression(mk.Graph("g").input("x", mk.float64[3, 3]))) == operators


def on_both(function, *arrays):
    """The results on each runtime, for arrays of any length."""
    model = mk.trace(function, *map(free, arrays))
    return [run(dict(zip(model.inputs, arrays, strict=True)))[0] for run in runners(model)]


EDGES = np.float32([0, -0.0, 1e-45, 1e-30, 0.1, 1, 3, 2**24, 3e38, np.inf, np.nan])
EDGES = np.concatenate([EDGES, -EDGES])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bits", [8, 20, 24, 28, 100])
def test_floor_division_of_floats_has_numpys_bits(bits):
    random = np.random.default_rng(bits)
    b = np.float32(random.uniform(-2, 2, 3000).round(1))
    b[b == 0] = 0.1
    a = np.float32(b * (2 ** random.uniform(0, bits, 3000)).round() * random.choice([1, -1], 3000))
    for result in on_both(np.floor_divide, a, b):
        np.testing.assert_array_equal(result, a // b, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_floor_division_of_each_pair_of_edges_alone():
    """One pair that needs the remainder would hide the faster formula from the others."""
    model = mk.trace(np.floor_divide, mk.float32["N"], mk.float32["N"])
    for run in runners(model):
        for a, b in itertools.product(EDGES[:, None], repeat=2):
            [result] = run(dict(zip(model.inputs, (a, b), strict=True)))
            np.testing.assert_array_equal(result, a // b, f"{a} // {b}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.expm1, np.log1p])
def test_formulas_near_one_keep_their_digits_at_every_size(function, dtype):
    sizes = np.geomspace(1e-30, 88, 5000)
    x = np.concatenate([sizes, -sizes, EDGES[abs(EDGES) != EDGES[2]]]).astype(dtype)
    for result in on_both(function, x):
        np.testing.assert_allclose(result, function(x), 8 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("function", [np.max, np.min])
def test_an_extreme_is_nan_only_where_an_element_is(function):
    x = np.float32([[np.inf, -np.inf, 0], [3e38, 3e38, -3e38], [1, np.nan, 2], [np.nan, 0, np.inf]])
    for result in on_both(lambda x: function(x, -1), x):
        np.testing.assert_array_equal(result, function(x, -1))


@pytest.mark.parametrize(
    "index", [np.s_[:, 1:-1], np.s_[1:, ::2], np.s_[-9:2, 1], np.s_[3:1], np.s_[::-2, None, -2:]]
)
def test_a_write_to_slices_moves_no_axis(index):
    def function(x):
        return assigned(x, index, x[index] * 2 + 1)

    examples = [np.arange(4.0 * rows).reshape(rows, 4) for rows in (5, 1, 0)]
    model = check(function, *examples)
    assert count_nodes(model, "Transpose") == count_nodes(model, "ScatterND") == 0


def test_floor_division_leaves_a_fixed_batch_to_be_freed():
    model = mk.with_batch(mk.trace(lambda x: x // 0.3, mk.float32[1, 5000]), "N")
    assert model.outputs == {"output": mk.float32["N", 5000]}
