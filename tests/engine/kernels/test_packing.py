import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

from modelkit.errors import RunError
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import assert_same, run_op

pytestmark = pytest.mark.skipif(NEWEST_OPSETS[""] < 29, reason="this onnx has no opset 29")

GROUPINGS = [(2**bits, 1) for bits in range(1, 9)] + [(3, 5), (5, 3), (2, 62), (256, 7), (3, 39)]


def packed_row(row, radix, size, word_bits):
    """The whole row as one Python integer, cut into words."""
    width, groups = (radix**size - 1).bit_length(), -(-len(row) // size)
    whole = sum(code * radix ** (i % size) << i // size * width for i, code in enumerate(row))
    return [whole >> shift & 2**word_bits - 1 for shift in range(0, groups * width, word_bits)]


@given(st.sampled_from(GROUPINGS), st.integers(0, 70), st.sampled_from([8, 32]), st.booleans())
def test_pack_and_unpack(grouping, length, word_bits, by_column):
    radix, size = grouping
    rows = np.random.default_rng(length).integers(0, radix, (3, length)).astype(np.uint8)
    words = [packed_row(row, radix, size, word_bits) for row in rows.tolist()]
    words = np.array(words, f"uint{word_bits}")
    options = {"radix": radix, "group_size": size} if size > 1 else {"bits": radix.bit_length() - 1}
    if by_column:
        rows, words, options["axis"] = rows.T, words.T, 0
    storage = TensorProto.UINT8 if word_bits == 8 else TensorProto.UINT32
    assert_same(run_op("Pack", 29, [rows], output_type=storage, **options), [words])
    assert_same(run_op("Unpack", 29, [words, np.array(length)], **options), [rows])


@pytest.mark.parametrize(
    ("count", "attributes", "message"),
    [
        (None, {"bits": 3}, "the code 250 is not below 8"),
        (None, {"bits": 8, "radix": 256}, "either bits, or both"),
        (None, {"radix": 256, "group_size": 8}, "a positive int64"),
        (3, {"bits": 4}, "1 words do not hold exactly 3 codes"),
        (5, {"radix": 3, "group_size": 5}, "250 is not a group of 5 codes below 3"),
    ],
)
def test_bad_input(count, attributes, message):
    x = np.array([250], np.uint8)
    op_type, inputs = ("Pack", [x]) if count is None else ("Unpack", [x, np.array(count)])
    with pytest.raises(RunError, match=message):
        run_op(op_type, 29, inputs, **attributes)
