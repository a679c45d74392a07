import numpy as np
import pytest

from modelkit.errors import RunError
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
    session,
    text_model,
)

ITEMS = [floats(1), floats(2, 3), floats()]


@pytest.mark.parametrize("position", [None, -3, -1, 0, 2])
def test_editing_matches_onnxruntime(position):
    at = None if position is None else np.array(position)
    assert_matches_onnxruntime("SequenceInsert", 11, [ITEMS, floats(9), at])
    assert_matches_onnxruntime("SequenceErase", 11, [ITEMS, at])
    assert_matches_onnxruntime("SequenceAt", 11, [ITEMS, np.array(position or 0, np.int32)])


@pytest.mark.parametrize("split", [None, np.array(2), np.array(9), ints(1, 0, 4)])
@pytest.mark.parametrize("axis", [0, -1])
def test_split_matches_onnxruntime(split, axis):
    inputs = [sample([5, 5]), split]
    assert_matches_onnxruntime("SplitToSequence", 11, inputs, axis=axis, keepdims=split is not None)


def test_split_ignores_keepdims_when_given_sizes():
    [parts] = run_op("SplitToSequence", 11, [floats(1, 2), np.array(1)], keepdims=0)
    assert_same(parts, [floats(1), floats(2)])


def test_split_of_a_vector_into_scalars():
    [parts] = run_op("SplitToSequence", 11, [np.array(["a", "b"], object)], keepdims=0)
    assert_same(parts, [np.array("a", object), np.array("b", object)])


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (-1, 0), (2, 1), (-3, 1)])
def test_concat_matches_onnxruntime(axis, new_axis):
    items = [sample([2, 3], seed=seed) for seed in range(4)]
    assert_matches_onnxruntime("ConcatFromSequence", 11, [items], axis=axis, new_axis=new_axis)


def test_an_empty_sequence_is_an_element():
    assert run_op("OptionalHasElement", 18, [None])[0].item() is False
    assert run_op("OptionalHasElement", 18, [[]])[0].item() is True


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("SequenceAt", [ITEMS, np.array(3)], "position 3 is out of range for a sequence of 3"),
        ("SequenceInsert", [ITEMS, floats(1), np.array(-4)], "position -4"),
        ("SequenceInsert", [ITEMS, ints(1)], "int64 cannot join a sequence of float"),
        ("SplitToSequence", [floats(1, 2), ints(1, 2)], "do not split an axis of 2"),
        ("SplitToSequence", [floats(1, 2), np.array(0)], "must be positive"),
        ("Optional", [], "either an input or the attribute type"),
    ],
)
def test_bad_input(op_type, inputs, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 21, inputs)


def test_appending_leaves_every_earlier_sequence_as_it_was():
    ready = session(
        text_model(
            """g (a, b, c) => (one, two, other, shorter, longer, mapped, joined, last, own)
            <int64 back = {-1}> {
                none = SequenceEmpty()
                one = SequenceInsert(none, a)
                two = SequenceInsert(one, b)
                other = SequenceInsert(one, c)
                shorter = SequenceErase(two)
                longer = SequenceInsert(two, c, back)
                mapped = SequenceMap(one) <body = f (x) => (y) { y = Neg(x) }>
                joined = ConcatFromSequence<axis = 0>(one)
                last = SequenceAt(one, back)
                own = my.Same(one)
            }"""
        ),
        kernels={("my", "Same"): lambda items: items + items},
    )
    a, b, c = floats(1), floats(2), floats(3)
    for watch in (None, None, lambda event: None):
        results = ready.run(None, {"a": a, "b": b, "c": c}, watch=watch)
        assert_same(results, [[a], [a, b], [a, c], [a], [a, c, b], [-a], a, a, [a, a]])
        assert type(results[1]) is list and results[1][0].flags.writeable
