"""The graphs and types that common expressions give, and the cases that chance seldom finds."""

import numpy as np
import pytest

import modelkit as mk
from tests.support.numpy_face import OPSETS, assert_like_numpy, operators_of, run_everywhere

W = np.ones((8, 8), np.float32)


@pytest.fixture
def x():
    return mk.Graph("g").input("x", mk.float32["B", "S", 8])


def assigned(x, index, update):
    x[index] = update
    return x


def test_attention_keeps_its_dimensions():
    x = mk.Graph("g").input("x", mk.float16["B", "S", 8])
    B, S, _ = x.shape
    q = x.reshape(B, S, 2, 4).transpose(0, 2, 1, 3)
    assert (q @ q.mT * 0.5).Softmax().type == mk.float16["B", 2, "S", "S"]


@pytest.mark.parametrize(
    ("expression", "operators"),
    [
        (lambda x: x @ W, ["MatMul"]),
        (lambda x: x + W[0], ["Add"]),
        (lambda x: x * 0.5, ["Mul"]),
        (lambda x: x[0], ["Gather"]),
        (lambda x: x[:, 1:], ["Slice"]),
        (lambda x: x[::2, ::-1, 1:3], ["Slice"]),
        (lambda x: x[:, [0, 2]], ["Gather"]),
        (lambda x: x[:, None, ..., None], ["Unsqueeze"]),
        (lambda x: x.reshape(*x.shape[:2], 2, 4), ["Reshape"]),
        (lambda x: x.reshape(x.shape[0] * x.shape[1], 8), ["Reshape"]),
        (lambda x: x.mean(-1), ["ReduceMean"]),
        (lambda x: x.clip(0, 6), ["Clip"]),
        (lambda x: np.split(x, 2, -1)[0], ["Split"]),
        (lambda x: assigned(x, x < 0, 0), ["Less", "Where"]),
    ],
)
def test_common_expressions_are_small(x, expression, operators):
    assert operators_of(expression(x)) == operators


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        (lambda x, past: np.concatenate([past, x], 1), ("B", "past + S", 8)),
        (lambda x, past: np.concatenate([x, past], 1)[:, : x.shape[1]], ("B", "S", 8)),
        (lambda x, past: np.concatenate([past, x], 1)[:, past.shape[1] :], ("B", "S", 8)),
        (lambda x, past: np.repeat(x, 2, 1), ("B", "2*S", 8)),
        (lambda x, past: np.roll(x, 3, 1), ("B", "S", 8)),
        (lambda x, past: np.sort(x, 1), ("B", "S", 8)),
        (lambda x, past: np.tri(x.shape[1], past.shape[1], like=x), ("S", "past")),
        (lambda x, past: assigned(x, (slice(None), slice(1, None)), 0), ("B", "S", 8)),
    ],
)
def test_dimensions_stay_symbolic(x, expression, shape):
    past = x.graph.input("past", mk.float32["B", "past", 8])
    assert expression(x, past).type.shape == shape


def test_a_named_bound_stays_in_the_graph(x):
    y = x[: x.graph.initializer("limit", np.array(2))]
    assert "limit" in str(x.graph.output("y", y).build())


def test_unknown_rank():
    graph = mk.Graph("g")
    x, data = graph.input("x", mk.float32[...]), np.arange(24, dtype=np.float32).reshape(2, 3, 4)

    def function(x):
        return np.concatenate([x, x // 2], -1)[1, -9::-1].sum(-1, keepdims=True).T.reshape(-1)

    result = graph.output("y", function(x)).build().run({"x": data})["y"]
    np.testing.assert_array_equal(result, function(data), strict=True)


def test_attributes_of_a_function_stay_right_for_each_call():
    @mk.function(domain="test")
    def Limit(x, *, most: int = 1):
        return (x**most // most).clip(1, most)[:most]

    data = np.arange(5)
    model = mk.trace(lambda x: (Limit(x, most=2), Limit(x, most=4)), data)
    assert [y.tolist() for y in model.run({"x": data}).values()] == [[1, 1], [1, 1, 4, 4]]


def sorted_in_place(x):
    x.sort(0)
    return x


def added_in_place(x):
    x[1:, 0] += x[:-1, 1]
    return x


BLOCK = np.arange(24).reshape(2, 3, 4) - 7
LARGE = np.array([2**62 + 1, -(2**53) - 1, 2**31 + 5, 2**32, 3, -(2**63), 2**63 - 1, -1] * 3)
GAPS = np.where(np.arange(200).reshape(5, 40) % 67 == 39, np.nan, np.sin(np.arange(40)))


@pytest.mark.parametrize("style", ["fixed", "named by axis"])
@pytest.mark.parametrize("opset", OPSETS[:2])
@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda x: assigned(x, 0, 2), BLOCK.astype(np.uint8)),
        (lambda x: assigned(x, slice(None, None, -2), 7), np.arange(3000)),
        (lambda x: assigned(x, (slice(1, None), slice(1, None)), 7), np.ones((50, 50))),
        (added_in_place, BLOCK),
        (sorted_in_place, -BLOCK),
        (lambda x: (x[-9::-1], x[:, 9:], x[:, : 2**70 : -1], x[0, :, [1, 2]]), BLOCK),
        (lambda x: (x[:, 0, ..., [1]], x[True], x[[]], x[:, [0, x.shape[1] - 1]]), BLOCK),
        (lambda x: x.reshape(x.shape[::-1]), np.zeros((2, 0, 3, 5))),
        (lambda x: (x // x[::-1], x % x[::-1], np.fmod(x, 7), x**3, x & x[::-1], x >> 40), LARGE),
        (lambda x: (x.max(), np.sort(x), np.maximum(x, 5), x.cumsum(), x.argmin()), LARGE),
        (lambda x: (x // 0.1, x % -0.1, np.floor(np.log2(x))), np.array([1, 8, 2.0**29, 0.3])),
        (lambda x: (x.max(1), x.min(0), x.argmin(1), np.sort(x), x.clip(0, 1), np.sign(x)), GAPS),
        (lambda x: (np.isin(x[0], x), np.unique(x, equal_nan=False)), GAPS),
        (lambda x: (np.sign(x), np.maximum(x, 0)), GAPS.astype(np.float16)),
        (lambda x: (np.expm1(x) / x, np.log1p(x) / x, np.hypot(x, x) / x), np.float32([1e-30])),
        (lambda x: (x.mean(0), x.max(0, initial=2), x.T @ x, x.any(0)), np.zeros((0, 3))),
        (lambda x: x.T @ x, np.zeros((0, 3), np.uint32)),
    ],
)
def test_corner(function, data, opset, style):
    assert_like_numpy(function, data, opset=opset, style=style)


@pytest.mark.parametrize("opset", [11, 12])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_opsets_below_13(opset, dtype):
    def function(x):
        return (
            *(x[1:, ::-1, 0], x[[0, 1], :, [1, 2]], x.max(-1), x.mean(0), x >= 1, x // 3),
            *(x.clip(0, 3), *np.split(x, 2, -1), np.sort(x), np.tril(x), np.pad(x, 1)),
            *(np.diagonal(x), x.argmax(), assigned(x.copy(), (0, slice(1, None)), 2)),
        )

    assert_like_numpy(function, BLOCK.astype(dtype), opset=opset, style="unknown")


def test_strings():
    def function(x):
        return x[::-1, 0], x == "a", np.unique(x), np.isin(x, ["c"]), assigned(x.copy(), 0, "z")

    assert_like_numpy(function, np.array([["a", "b"], ["c", "a"]], object))


def test_unstack():
    assert_like_numpy(lambda x: np.unstack(x, axis=1), BLOCK)


def test_text_is_spelt_as_numpy_does():
    def function(x):
        return x.astype(str), (x > 0).astype(str)

    x = np.array([-12, 2**62])
    for results in run_everywhere(function, x):
        assert [y.tolist() for y in results] == [y.tolist() for y in function(x)]


@pytest.mark.parametrize("float8", [mk.float8_e5m2, mk.float8_e4m3fn])
def test_float8_overflows(float8):
    x = np.float32([1e6, -np.inf, 2])
    assert_like_numpy(lambda x: x.astype(float8.dtype).astype(np.float32), x)


def test_an_object_with_an_index_is_an_integer():
    class One:
        def __index__(self):
            return 1

    one = One()
    assert_like_numpy(lambda x: (x[one, one:], x.sum(one), x.reshape(one, -1)), BLOCK)


@pytest.mark.parametrize("order", [2, -2, "nuc"])
def test_norms_by_singular_values(order):
    assert_like_numpy(lambda x: np.linalg.norm(x, order, (2, 0), keepdims=True), np.sin(BLOCK))


def test_a_long_range_is_computed_without_gathering_errors(x):
    assert operators_of(np.arange(10**11, like=x)) == ["Range"]
    assert_like_numpy(lambda x: np.arange(0.1, 30_000, 0.1, like=x) + x, np.array(0.0))


def test_casting():
    def function(x):
        whole = x.astype(int)
        np.add(whole, 1.5, out=whole, casting="unsafe")
        joined = np.hstack([x, x], dtype=int, casting="unsafe")
        return whole, joined, np.multiply(x, x, casting="no"), whole.astype(float, casting="safe")

    assert_like_numpy(function, np.array([0.5, 2.5]), promote=True)
