import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from modelkit.errors import RunError
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

shapes = array_shapes(max_dims=3, max_side=4)
index_shapes = array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
numbers = st.sampled_from([np.float32, np.float64, np.int64, np.int8])
tensors = st.builds(sample, shapes, numbers | st.sampled_from([bool, object, np.float16]))
generators = st.integers(0, 99).map(np.random.default_rng)
index_types = st.sampled_from([np.int32, np.int64])
reductions = st.sampled_from(["add", "mul", "max", "min"])


def axes_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def coordinates(random, sizes, shape):
    return np.stack([random.integers(-size, size, shape) for size in sizes], -1)


@given(tensors, index_shapes, index_types, st.sampled_from([7, 11, 13]), generators, st.data())
def test_gather(x, shape, index_type, opset, random, data):
    axis = data.draw(axes_of(x))
    indices = random.integers(-x.shape[axis], x.shape[axis], shape, index_type)
    if x.dtype == object:  # onnxruntime copies only the first string of each slice.
        (expected,) = run_op("Gather", opset, [x.astype(float), indices], axis=axis)
        assert_same(run_op("Gather", opset, [x, indices], axis=axis)[0].astype(float), expected)
    else:
        assert_matches_onnxruntime("Gather", opset, [x, indices], axis=axis)


@given(tensors, index_types, generators, st.data())
def test_gather_elements(x, index_type, random, data):
    axis = data.draw(axes_of(x))
    shape = [data.draw(st.integers(1, size)) for size in x.shape]
    shape[axis] += 2
    indices = random.integers(-x.shape[axis], x.shape[axis], shape, index_type)
    assert_matches_onnxruntime("GatherElements", 13, [x, indices], axis=axis)


@given(tensors, index_shapes, generators, st.data())
def test_gather_nd(x, shape, random, data):
    batch = data.draw(st.integers(0, x.ndim - 1))
    depth = data.draw(st.integers(1, x.ndim - batch))
    indices = coordinates(random, x.shape[batch : batch + depth], x.shape[:batch] + shape)
    assert_matches_onnxruntime("GatherND", 13, [x, indices], batch_dims=batch)


@given(tensors, st.sampled_from([9, 11, 18]), generators, st.data())
def test_scatter_elements(x, opset, random, data):
    axis = data.draw(axes_of(x))
    corner = tuple(slice(data.draw(st.integers(1, size))) for size in x.shape)
    indices = random.random(x.shape).argsort(axis)[corner]
    name = "Scatter" if opset < 11 else "ScatterElements"
    assert_matches_onnxruntime(name, opset, [x, indices, np.flip(x)[corner]], axis=axis)


@given(shapes, numbers, reductions, generators, st.data())
def test_scatter_elements_with_repeats(shape, dtype, reduction, random, data):
    x = sample(shape, dtype)
    axis = data.draw(axes_of(x))
    inputs = [x, random.integers(-shape[axis], shape[axis], shape), sample(shape, dtype, 1)]
    assert_matches_onnxruntime("ScatterElements", 18, inputs, axis=axis, reduction=reduction)


@given(shapes, numbers, reductions | st.none(), generators, st.data())
def test_scatter_nd(shape, dtype, reduction, random, data):
    sizes = shape[: data.draw(st.integers(1, len(shape)))]
    if reduction:
        indices = coordinates(random, sizes, data.draw(index_shapes))
    else:
        indices = np.stack(np.unravel_index(random.permutation(math.prod(sizes))[:3], sizes), -1)
    updates = sample(indices.shape[:-1] + shape[len(sizes) :], dtype, 1)
    inputs = [sample(shape, dtype), indices, updates]
    assert_matches_onnxruntime("ScatterND", 18, inputs, reduction=reduction)


def test_scatter_accumulates_half_precision_in_float32():
    inputs = [np.float16([2048]), ints(0, 0), np.float16([1, 1])]
    assert_same(run_op("ScatterElements", 18, inputs, reduction="add"), [np.float16([2050])])


def test_an_empty_index_addresses_everything():
    inputs = [floats(1, 2), np.zeros((2, 0), np.int64), floats([1, 1], [2, 3])]
    assert_same(run_op("ScatterND", 18, inputs, reduction="add"), [floats(4, 6)])


@pytest.mark.skipif(NEWEST_OPSETS[""] < 29, reason="the mean reduction came with opset 29")
@pytest.mark.parametrize(
    ("x", "updates", "expected"),
    [
        (ints(2**62, 7), ints(2**62, 2**62 + 3), ints(2**62 + 1, 7)),
        (ints(-1, 7), ints(0, 0), ints(-1, 7)),
        (np.array([1.5e308, 7]), np.array([1.5e308] * 2), np.array([1.5e308, 7])),
    ],
)
def test_scatter_mean_does_not_overflow(x, updates, expected):
    results = run_op("ScatterElements", 29, [x, ints(0, -2), updates], reduction="mean")
    assert_same(results, [expected])


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("Gather", [floats(1), ints(1)], "out of bounds"),
        ("GatherElements", [floats(1), ints(-2)], "out of bounds"),
        ("GatherElements", [floats(1), ints([0])], "same rank"),
        ("GatherND", [floats(1), ints(0, 0)], "at most 1 coordinates"),
        ("ScatterElements", [floats(1, 2), ints(0, 1), floats(1)], "same shape"),
        ("ScatterND", [floats([1, 2]), ints([0]), floats(1)], r"shape \[1, 2\]"),
        ("TensorScatter", [floats([[1]]), floats([[2]]), ints(1)], "does not fit"),
    ],
)
def test_bad_input(name, inputs, message):
    with pytest.raises(RunError, match=message):
        run_op(name, 24, inputs)


@pytest.mark.parametrize(("width", "count"), [(0, 9), (1, 9), (64, 1500), (300, 9)])
@pytest.mark.parametrize(("reduction", "ufunc"), [("add", np.add), ("max", np.maximum)])
def test_scatter_nd_combines_repeated_rows_in_order(width, count, reduction, ufunc):
    data, updates = sample((width, 4, 3)).T, sample((count, width), seed=1)
    indices = np.random.default_rng(0).integers(-3, 3, (count, 2))
    expected = data.copy()
    ufunc.at(expected, tuple(indices.T), updates)
    results = run_op("ScatterND", 18, [data, indices, updates], reduction=reduction)
    assert_same(results, [expected], rtol=0, atol=0)
