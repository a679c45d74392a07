import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

from modelkit.errors import RunError
from modelkit.protos.tensors import sparse_tensor
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

tensors = st.builds(
    sample,
    array_shapes(max_dims=3, min_side=0, max_side=4),
    st.sampled_from([np.float32, np.int64, bool, object]),
)
X = sample((2, 3))


@given(tensors, st.sampled_from([9, 10, 11, 13]), st.sampled_from([np.int32, np.int64]), st.data())
def test_slice(x, opset, index_type, data):
    axes = data.draw(st.lists(st.integers(0, x.ndim - 1), min_size=1, unique=True))
    if opset > 10:
        axes = [axis - x.ndim * data.draw(st.booleans()) for axis in axes]

    def each(values):
        return data.draw(st.lists(values, min_size=len(axes), max_size=len(axes)))

    bounds = st.integers(-6, 6) | st.sampled_from([np.iinfo(index_type).min, 2**30])
    starts, ends, steps = each(bounds), each(bounds), each(st.sampled_from([1, 2, 5, -1, -2]))
    if opset < 10:
        assert_matches_onnxruntime("Slice", opset, [x], starts=starts, ends=ends, axes=axes)
    else:
        inputs = [np.array(values, index_type) for values in (starts, ends, axes, steps)]
        assert_matches_onnxruntime("Slice", opset, [x, *inputs])


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3))
def test_expand(shapes):
    x, shape = sample(shapes.input_shapes[0]), shapes.input_shapes[1]
    assert_same(run_op("Expand", 13, [x, ints(*shape)]), [x * np.ones(shape, np.float32)])


@settings(max_examples=30)
@given(tensors, st.data())
def test_axis_operators(x, data):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    assert_matches_onnxruntime("Flatten", 13, [x], axis=axis)
    assert_matches_onnxruntime("Concat", 13, [x, x], axis=axis)
    assert_matches_onnxruntime("Shape", 15, [x], start=axis, end=data.draw(st.integers(-5, 5)))
    assert_matches_onnxruntime("Transpose", 13, [x], perm=data.draw(st.permutations(range(x.ndim))))
    (wider,) = assert_matches_onnxruntime("Unsqueeze", 11, [x], axes=[axis])
    assert_matches_onnxruntime("Squeeze", 13, [wider, ints(axis)])
    assert_matches_onnxruntime("Squeeze", 11, [wider])
    first = data.draw(st.integers(0, x.shape[axis]))
    sizes = ints(first, x.shape[axis] - first)
    assert_matches_onnxruntime("Split", 13, [x, sizes], axis=axis, outputs=2)


@given(st.integers(-20, 20), st.integers(-20, 20), st.sampled_from([1, 2, 3, -1]))
@example(1, 4, 1)  # In float32 the length would be 4, and the limit would be in the range.
def test_the_length_of_a_float_range(start, limit, delta):
    inputs = [np.array(tenths / 10, np.float32) for tenths in (start, limit, delta)]
    assert_matches_onnxruntime("Range", 11, inputs, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "opset", "inputs", "attributes", "expected"),
    [
        ("Reshape", 1, [X], {"shape": [0, 1, -1]}, [X.reshape(2, 1, 3)]),
        ("Reshape", 13, [sample((0, 3, 4)), ints(0, -1, 2)], {}, [sample((0, 6, 2))]),
        ("Concat", 1, [X, X], {}, [np.hstack([X, X])]),
        ("Tile", 1, [X, floats(2), floats(1)], {}, [np.hstack([X, X])]),
        ("Tile", 13, [X, ints(0, 2)], {}, [sample((0, 6))]),
        ("Split", 1, [X], {"outputs": 2}, [X[:1], X[1:]]),
        ("Split", 1, [X, floats(1, 2)], {"outputs": 2, "axis": 1}, [X[:, :1], X[:, 1:]]),
        ("Split", 18, [ints(1, 2, 3)], {"outputs": 2, "num_outputs": 2}, [ints(1, 2), ints(3)]),
        ("Squeeze", 13, [floats([1, 2]), ints()], {}, [floats(1, 2)]),
        ("Constant", 13, [], {"value_string": "a"}, [np.array("a", object)]),
        ("Constant", 13, [], {"value_ints": [2**62 + 1]}, [ints(2**62 + 1)]),
        ("Constant", 13, [], {"sparse_value": sparse_tensor(floats(0, 2))}, [floats(0, 2)]),
        ("ConstantOfShape", 9, [ints()], {}, [np.zeros((), np.float32)]),
        ("Range", 11, list(ints(2**62, 2**62 + 3, 2)), {}, [ints(2**62, 2**62 + 2)]),
        ("Range", 11, list(np.int16([-30000, 30001, 30000])), {}, [np.int16([-30000, 0, 30000])]),
        ("Range", 11, list(floats(1, 0, 1)), {}, [floats()]),
    ],
)
def test_old_versions_and_corners(name, opset, inputs, attributes, expected):
    assert_same(run_op(name, opset, inputs, **attributes), expected)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("Reshape", [X, ints(-2, 3)], {}, "below -1"),
        ("Reshape", [X, ints(2, 3, 0)], {}, "does not have"),
        ("Reshape", [X, ints(4)], {}, "cannot reshape"),
        ("Transpose", [X], {"perm": [0, 0]}, "not a permutation"),
        ("Flatten", [X], {"axis": 3}, "out of range"),
        ("Unsqueeze", [X, ints(0, 0)], {}, "repeat"),
        ("Split", [X, ints(1, 2)], {"outputs": 2}, "does not split"),
        ("Slice", [X, ints(0), ints(1, 1)], {}, "equally long"),
        ("Slice", [X, ints(0), ints(1), None, ints(0)], {}, "step cannot be zero"),
        ("Expand", [X, ints(2)], {}, "does not broadcast"),
        ("Tile", [X, ints(2)], {}, "each of 2 axes"),
        ("ConstantOfShape", [ints(-1)], {}, "negative"),
        ("Constant", [], {}, "exactly one attribute"),
        ("Range", list(ints(0, 1, 0)), {}, "no range"),
    ],
)
def test_bad_input(name, inputs, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op(name, 21, inputs, **attributes)


def test_only_the_last_part_of_a_split_may_be_smaller():
    assert [y.size for y in run_op("Split", 18, [sample(6)], outputs=4, num_outputs=4)] == [
        2,
        2,
        2,
        0,
    ]
    with pytest.raises(RunError, match="5 does not split into 4 parts of 2"):
        run_op("Split", 18, [sample(5)], outputs=4, num_outputs=4)
