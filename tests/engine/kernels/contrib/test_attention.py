import numpy as np
import pytest

from tests.support.engine import assert_same, ints
from tests.support.engine_contrib import assert_refused, codes, compare, int32, normal, run


def masks(total):
    ones = np.arange(total) < np.array([[total], [2]])
    square = np.tri(3, total, 1)[None].repeat(2, 0)
    return [None, int32([total, 2]), int32([total, 3, 1, 0]), int32(ones), int32(square)]


@pytest.mark.parametrize("mask", range(5))
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"unidirectional": 1, "scale": 0.3, "mask_filter_value": -2.0}]
)
def test_attention(mask, past, options):
    x, w, bias, state, added = normal([2, 3, 6], [6, 24], [24], [2, 2, 2, past, 4], [1, 2, 3, 3])
    inputs = [x, w, bias, masks(3 + past)[mask], *([state] if past else [None, added])]
    compare("Attention", inputs, num_heads=2, outputs=2, **options)


def test_attention_with_wider_values():
    inputs = normal([2, 3, 6], [6, 28], [28])
    compare("Attention", inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 12], constant=[1, 2])


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("constant", [(), (1, 4, 7)])
def test_quantized_attention(columns, constant):
    bias, past, scale = normal([24], [2, 2, 2, 1, 4], columns)
    inputs = [codes([2, 3, 6]), codes([6, 24], np.int8), bias, np.array(0.02, np.float32)]
    inputs += [np.array(abs(scale) / 90), int32([4, 2]), np.array(60, np.uint8)]
    inputs += [codes(columns, np.int8), past]
    compare("QAttention", inputs, num_heads=2, unidirectional=1, outputs=2, constant=constant)


@pytest.mark.parametrize("mask", [0, 1, 3, 4])
@pytest.mark.parametrize("past", [None, 2])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(mask, past, unidirectional):
    total, cache = 3 + (past or 0), past and [2, 2, past, 4]
    q, k, v, bias, *rest = normal(*[[2, 3, 8]] * 3, [24], [2, 1, 3, total], cache, cache)
    inputs = [q, k, v, bias, masks(total)[mask], *rest]
    compare("MultiHeadAttention", inputs, num_heads=2, unidirectional=unidirectional, outputs=4)


@pytest.mark.parametrize(
    "shapes", [([2, 5, 8], [2, 5, 12], [28]), ([2, 2, 5, 4], [2, 2, 5, 4], [24])]
)
def test_cross_attention(shapes):
    compare("MultiHeadAttention", normal([2, 3, 8], *shapes), num_heads=2)


def test_packed_inputs_mean_what_separate_ones_do():
    q, k, v = normal(*[[2, 3, 8]] * 3)
    expected = compare("MultiHeadAttention", [q, k, v], num_heads=2)
    together = np.stack([x.reshape(2, 3, 2, 4) for x in (q, k, v)], 3)
    for inputs in ([together], [q, together[:, :, :, 1:]]):
        assert_same(run("MultiHeadAttention", inputs, num_heads=2), expected)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [ints(2), ints([0, 1, 2], [5, 3, 3])])
@pytest.mark.parametrize(
    ("shape", "pairs", "options"),
    [
        ([2, 3, 16], 4, {}),
        ([2, 4, 3, 8], 4, {}),
        ([2, 3, 16], 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(shape, pairs, options, positions, interleaved):
    x, cos, sin = normal(shape, [6, pairs], [6, pairs])
    compare("RotaryEmbedding", [x, positions, cos, sin], interleaved=interleaved, **options)


def grouped(count, past, ends, total, *, is_packed=False, rest=()):
    """Four query heads and two key heads, of size 16."""
    batch = len(ends)
    widths = [128, None, None] if is_packed else [64, 32, 32]
    cache = None if past is None else [batch, 2, past, 16]
    inputs = normal(*(width and [batch, count, width] for width in widths), cache, cache)
    return [*inputs, int32(ends) - 1, int32(total), *rest]


HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "constant": [6]}
STEPS = {
    "prompt": (3, None, [3, 3], 3),
    "prompt after an empty past": (3, 0, [3], 3),
    "padded prompt": (3, 0, [3, 2], 3),
    "token": (1, 4, [5, 3], 5),
    "chunk": (2, 3, [5], 5),
    "token in a long buffer": (1, 8, [5, 2], 5),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1, "scale": 0.1, "softcap": 0.7},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2, "smooth_softmax": 1},
        {"causal": 0},
    ],
)
def test_group_query_attention(step, options):
    caches = normal([8, 8], [8, 8]) if "do_rotary" in options else []
    inputs = grouped(*STEPS[step], is_packed="scale" in options, rest=caches)
    compare("GroupQueryAttention", inputs, **HEADS, **options)


@pytest.mark.parametrize("step", ["prompt", "token", "chunk"])
@pytest.mark.parametrize("qk_output", [1, 2])
def test_group_query_attention_with_positions_bias_and_sinks(step, qk_output):
    count, _, ends, total = STEPS[step]
    cos, sin, bias, sink = normal([9, 8], [9, 8], [1, 4, count, total], [4])
    positions = 2 + np.arange(len(ends) * count).reshape(-1, count)
    inputs = grouped(*STEPS[step], rest=[cos, sin, positions, bias, sink])
    compare(
        "GroupQueryAttention", inputs, **HEADS | {"outputs": 4}, do_rotary=1, qk_output=qk_output
    )


def test_a_padded_chunk_gives_what_its_tokens_alone_do():
    padded = grouped(3, 4, [6], 8, rest=[*normal([9, 8], [9, 8]), *[None] * 7, int32([2])])
    alone = [*(x[:, :2] for x in padded[:3]), *padded[3:6], int32(6), *padded[7:9]]
    y, k, v = run("GroupQueryAttention", padded, **HEADS, do_rotary=1)
    expected = compare("GroupQueryAttention", alone, **HEADS, do_rotary=1)
    assert_same([y[:, :2], k[:, :, :6], v[:, :, :6]], expected, atol=1e-5)


def test_queries_and_keys_are_normalized_before_they_are_rotated():
    cos, sin, *weights = normal([8, 8], [8, 8], [16], [16])
    inputs = grouped(*STEPS["token"], rest=[cos, sin])
    fused = run("GroupQueryAttention", [*inputs, *[None] * 5, *weights], **HEADS, do_rotary=1)
    for position, weight in enumerate(weights):
        x = inputs[position].reshape(2, 1, -1, 16)
        inputs[position] = (x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight).reshape(
            2, 1, -1
        )
    assert_same(fused, compare("GroupQueryAttention", inputs, **HEADS, do_rotary=1), atol=1e-5)


def test_group_query_attention_in_half_precision():
    inputs = grouped(*STEPS["token"], rest=normal([8, 8], [8, 8]))
    halves = [x.astype(np.float16) if x.dtype == np.float32 else x for x in inputs]
    compare("GroupQueryAttention", halves, **HEADS, do_rotary=1, atol=5e-3)


TOKEN = grouped(*STEPS["token"])


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("Attention", normal([2, 3, 6], [6, 24]), {"num_heads": 3}, "size of 8 into 3 heads"),
        (
            "Attention",
            normal([2, 3, 6], [5, 24]),
            {"num_heads": 2},
            r"weights to have the shape \[6,",
        ),
        ("Attention", normal([2, 3, 6], [6, 24]), {"num_head": 2}, "did you mean num_heads"),
        (
            "Attention",
            [*normal([2, 3, 6], [6, 24], None), int32([3])],
            {"num_heads": 2},
            "mask_index",
        ),
        ("MultiHeadAttention", normal([1, 3, 8], [1, 4, 8], [1, 5, 8]), {"num_heads": 2}, "value"),
        ("GroupQueryAttention", TOKEN, HEADS | {"kv_num_heads": 3}, "cannot share 3 key heads"),
        ("GroupQueryAttention", TOKEN, HEADS | {"do_rotary": 1}, "needs cos_cache and sin_cache"),
        ("GroupQueryAttention", [*TOKEN[:4], None, *TOKEN[5:]], HEADS, "past_value together"),
        ("RotaryEmbedding", [*normal([1, 1, 2, 4]), ints(0), *normal([4, 4], [4, 4])], {}, "pairs"),
    ],
)
def test_faults_that_shapes_and_attributes_show(op_type, inputs, options, message):
    assert_refused(op_type, inputs, message, **options)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (grouped(1, 4, [6], 5), {}, "values below total_sequence_length"),
        (grouped(1, 2, [5], 5), {}, "implies 4 past tokens, but there are 2"),
        (grouped(1, 4, [5], 5, rest=normal([4, 8], [4, 8])), {"do_rotary": 1}, "position 4 is out"),
        (TOKEN, {"sliding_window_cache": 1}, "not supported, other than as 0"),
    ],
)
def test_faults_that_only_a_run_shows(inputs, options, message):
    assert_refused("GroupQueryAttention", inputs, message, by_check=False, **HEADS, **options)


def test_an_unsupported_attribute_may_have_its_default():
    compare("GroupQueryAttention", TOKEN, **HEADS, sliding_window_cache=0, k_quant_type="NONE")
