import re

import numpy as np
import pytest
from onnx import TensorProto, defs
from onnx.reference import ReferenceEvaluator

from modelkit.errors import RunError
from tests.support.engine import assert_same, node_model, run_op, run_ours

if not defs.has("DequantizePacked"):
    pytest.skip("this onnx has no DequantizePacked", allow_module_level=True)

FORMATS = re.findall(
    r"\| (gguf:\w+) \| \w+ \| (\d+) \| (\d+) \|", defs.get_schema("DequantizePacked").doc
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "elements", "size"), FORMATS)
def test_random_bytes_decode_as_in_onnx(name, elements, size):
    """onnxruntime lacks this operator. So many blocks reach every row of the codebooks."""
    data = np.random.default_rng(0).integers(0, 256, 800 * int(size), np.uint8)
    shape = [400, 2 * int(elements)]
    model, feeds = node_model("DequantizePacked", 29, [data], format=name, shape=shape)
    assert_same(run_ours(model, feeds), ReferenceEvaluator(model).run(None, feeds), rtol=0, atol=0)


def test_a_block_worked_out_by_hand():
    data = np.frombuffer(np.float16(0.5).tobytes() + bytes([0xF0] + [0x88] * 15), np.uint8)
    options = {"format": "gguf:q4_0", "shape": [2, 16 * 2], "output_dtype": TensorProto.DOUBLE}
    [y] = run_op("DequantizePacked", 29, [np.tile(data, 2)], **options)
    assert_same(y, np.array([[-4, *[0] * 15, 3.5, *[0] * 15]] * 2))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("gguf:Q4_0", [32], "did you mean gguf:q4_0"),
        ("gguf:q4_0", [2, 16], "whole blocks of 32"),
        ("gguf:q4_0", [64], "a vector of 36 bytes"),
    ],
)
def test_bad_input(name, shape, message):
    with pytest.raises(RunError, match=message):
        run_op("DequantizePacked", 29, [np.zeros(18, np.uint8)], format=name, shape=shape)
