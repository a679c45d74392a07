import numpy as np
import pytest
from onnx import TensorProto

from tests.support.engine import assert_same
from tests.support.engine_contrib import assert_refused, codes, compare, int32, normal, run

IDS, SEGMENTS = int32([[1, 4, 2], [0, 3, 3]]), int32([[0, 0, 1], [1, 1, 0]])
MASK = int32([[1, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize("bias", [[1.0, -2.0, 3.0], [0.0, 0.0, 0.0]])
def test_image_scaler(bias):
    compare("ImageScaler", normal([2, 3, 4, 4]), domain="", opset=8, bias=bias, scale=0.5)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs"),
    [
        ("LayerNormalization", 3, 3),
        ("LayerNormalization", 2, 1),
        ("SimplifiedLayerNormalization", 2, 2),
    ],
)
def test_normalizations_of_the_default_domain(op_type, inputs, outputs, axis):
    values = normal((2, 3, 8), *[(2, 3, 8)[axis:]] * (inputs - 1))
    compare(op_type, values, domain="", opset=14, axis=axis, epsilon=0.1, outputs=outputs)


@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_the_result_has_the_type_of_the_scale(op_type):
    x, scale = normal([2, 8], [8])
    y, statistic = run(op_type, [x.astype(np.float16), scale], domain="", opset=14, outputs=2)
    assert (y.dtype, statistic.dtype) == (np.float32, np.float32)
    options = {"domain": "", "opset": 14, "outputs": 2, "stash_type": TensorProto.DOUBLE}
    assert run(op_type, [x, scale], **options)[1].dtype == np.float64


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("op_type", "vectors"),
    [("SkipLayerNormalization", n) for n in (1, 2, 3)]
    + [("SkipSimplifiedLayerNormalization", n) for n in (1, 2)],
)
def test_skip_normalizations(op_type, vectors, skip):
    compare(op_type, normal((2, 3, 8), skip, *[8] * vectors), epsilon=0.01, outputs=4)


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_normalizations_keep_their_statistics_in_float32(op_type):
    inputs = [x.astype(np.float16) for x in normal([1, 2, 4], [1, 2, 4], [4])]
    assert [y.dtype.char for y in run(op_type, inputs, outputs=4)] == [*"effe"]


@pytest.mark.parametrize("segments", [None, SEGMENTS])
@pytest.mark.parametrize("mask", [None, MASK])
@pytest.mark.parametrize("positions", [None, IDS, IDS[:1]])
def test_embed_layer_normalization(segments, mask, positions):
    tables = normal([5, 8], [6, 8], None if segments is None else [2, 8], [8], [8])
    compare("EmbedLayerNormalization", [IDS, segments, *tables, mask, positions], outputs=3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_embed_layer_normalization(dtype):
    shapes = [5, 8], [6, 8], [2, 8], [8], [8]
    tables = [codes(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    scales = [np.array(0.01 * n, np.float32) for n in range(1, 6)]
    zeros = [np.array(n, dtype) for n in range(5)]
    compare("QEmbedLayerNormalization", [IDS, SEGMENTS, *tables, MASK, *scales, *zeros], outputs=2)


def test_half_precision_is_rounded_once():
    tables = [x.astype(np.float16) for x in normal([5, 8], [6, 8], [2, 8], [8], [8])]
    [exact] = run("EmbedLayerNormalization", [IDS, SEGMENTS, *(x.astype("f") for x in tables)])
    [half] = run("EmbedLayerNormalization", [IDS, SEGMENTS, *tables])
    assert_same(half, exact.astype(np.float16), rtol=0, atol=0)


def test_bad_input():
    tables = normal([5, 8], [6, 8], None, [8], [8])
    name = "EmbedLayerNormalization"
    assert_refused(name, [-IDS, None, *tables], "index -1 is out of bounds", by_check=False)
    assert_refused(name, [IDS, SEGMENTS, *tables], "segment_ids and segment_embedding together")
    assert_refused(name, [IDS, None, *tables, MASK[:1]], r"mask to have the shape \[2,3\]")
    assert_refused("SkipSimplifiedLayerNormalization", normal([2, 8], [2, 8], [7]), "its gamma")
    options = {"domain": "", "opset": 8, "bias": [1.0, 2.0]}
    assert_refused("ImageScaler", normal([1, 3, 2, 2]), "a channel for each value", **options)
