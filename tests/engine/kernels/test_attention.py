import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from modelkit.errors import RunError
from modelkit.ops.schemas import find_operator
from tests.support.engine import assert_matches_onnxruntime, assert_same, ints, run_op, sample
from tests.support.windows import lists_of, quick

FLAGS = st.integers(0, 1)
PREVIEW = "ai.onnx.preview"


def needs(op_type, since, domain=""):
    operator = find_operator(domain, op_type, since)
    is_missing = operator is None or operator.since < since
    return pytest.mark.skipif(is_missing, reason=f"this onnx has no {op_type}-{since}")


def packed(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def naive_attention(q, k, v, sees=lambda entry, query, key: True):
    y, share = np.zeros((*q.shape[:3], v.shape[3]), np.float32), q.shape[1] // k.shape[1]
    for entry, head, query in np.ndindex(q.shape[:3]):
        keys = [key for key in range(k.shape[2]) if sees(entry, query, key)]
        weights = np.exp(k[entry, head // share, keys] @ q[entry, head, query] / q.shape[3] ** 0.5)
        y[entry, head, query] = weights / weights.sum() @ v[entry, head // share, keys]
    return y


def qkv(queries=2, keys=3, heads=2, share=2):
    shapes = [(2, heads * share, queries, 4), (2, heads, keys, 4), (2, heads, keys, 3)]
    return [sample(shape, seed=seed) / 3 for seed, shape in enumerate(shapes)]


@quick
@given(lists_of(4, 1, 3), lists_of(3, 0, 1), st.sampled_from([None, bool, np.float32]), st.data())
def test_attention_matches_onnxruntime(sizes, flags, mask_type, data):
    (queries, keys, heads, share), (is_packed, has_past, is_causal) = sizes, flags
    # onnxruntime lets a single query with a past see all the new keys.
    assume(not (is_causal and has_past and queries == 1 < keys))
    inputs, past = qkv(*sizes), qkv(1, 2, heads)[1:] * has_past
    options = {"is_causal": is_causal, "outputs": 1 + 3 * has_past}
    options["scale"] = data.draw(st.sampled_from([None, 0.3]))
    options["softcap"] = data.draw(st.sampled_from([None, 0.5]))
    options["qk_matmul_output_mode"] = data.draw(st.sampled_from([0, 1, 3]))
    if is_packed:
        inputs = list(map(packed, inputs))
        options |= {"q_num_heads": heads * share, "kv_num_heads": heads}
    leading = data.draw(st.sampled_from([(), (2, 1), (1, heads * share)]))
    mask = mask_type and sample((*leading, queries, keys + 2 * has_past), mask_type)
    assert_matches_onnxruntime("Attention", 23, [*inputs, mask, *past], atol=1e-5, **options)


@needs("Attention", 25)
@quick
@given(lists_of(2, 0, 4), lists_of(2, -1, 2), FLAGS, st.data())
def test_windows_and_lengths_match_the_definition(sizes, window, is_causal, data):
    (queries, keys), (left, right) = sizes, window
    lengths = data.draw(lists_of(2, 0, keys))

    def sees(entry, query, key):
        ahead = key - (query + lengths[entry] - queries)
        in_window = (left < 0 or ahead >= -left) and (right < 0 or ahead <= right)
        return key < lengths[entry] and in_window and not (is_causal and ahead > 0)

    inputs, short_mask = qkv(*sizes), np.ones(max(lengths), bool)
    options = {"left_window_size": left, "right_window_size": right, "is_causal": is_causal}
    outputs = run_op("Attention", 25, [*inputs, short_mask, None, None, ints(*lengths)], **options)
    assert_same(outputs, [naive_attention(*inputs, sees)], atol=1e-5)


def test_head_counts_do_not_change_the_rank():
    outputs = run_op("Attention", 23, qkv(), q_num_heads=4, kv_num_heads=2)
    assert_same(outputs, [naive_attention(*qkv())])


def test_a_negative_scale_a_scalar_mask_and_values_of_another_type():
    q, k, v = qkv()
    outputs = run_op("Attention", 23, [-q, k, v.astype(np.float64), np.array(True)], scale=-0.5)
    assert_same(outputs, [naive_attention(q, k, v)])


@pytest.mark.parametrize("sizes", [(0, 3), (2, 0)])
def test_empty_sequences(sizes):
    inputs = qkv(*sizes)
    outputs = run_op("Attention", 23, list(map(packed, inputs)), q_num_heads=4, kv_num_heads=2)
    assert_same(outputs, [packed(naive_attention(*inputs))])


@quick
@given(lists_of(3, 0, 1), st.sampled_from([0, 4, 8]), st.integers(0, 3))
def test_rotary_embedding_matches_onnxruntime(flags, width, length):
    is_packed, has_positions, interleaved = flags
    x, half = sample((2, 3, length, 8)), (width or 8) // 2
    shape = (5, half) if has_positions else (2, length, half)
    inputs = [packed(x) if is_packed else x, sample(shape, seed=1), sample(shape, seed=2)]
    inputs += [np.arange(2 * length).reshape(2, length) % 5] * has_positions
    options = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 3}
    assert_matches_onnxruntime("RotaryEmbedding", 23, inputs, atol=1e-5, **options)


@needs("CausalConvWithState", 29)
@quick
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 6))
def test_causal_conv_gives_the_same_in_two_chunks(kernel, dilation, cut):
    x, w, bias = sample((2, 3, 6)), sample((3, 1, kernel)), sample(3)
    options = {"dilation": dilation, "outputs": 2}
    first, state = run_op("CausalConvWithState", 29, [x[..., :cut], w, bias], **options)
    second, _ = run_op("CausalConvWithState", 29, [x[..., cut:], w, bias, state], **options)
    window = {"group": 3, "dilations": [dilation], "pads": [(kernel - 1) * dilation, 0]}
    expected = run_op("Conv", 22, [x, w, bias], **window)
    assert_same([np.concatenate([first, second], 2)], expected, atol=1e-4)


@needs("LinearAttention", 27)
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("decays", [1, 4])
def test_the_body_of_linear_attention_matches_the_definition(rule, steps, decays):
    (q, k, v), past = qkv(steps, steps), sample((2, 2, 4, 3))
    decay, beta = -abs(sample((2, 2, steps, decays))), sample((2, 2, steps, 1)) / 4
    y, state = np.zeros((2, 4, steps, 3), np.float32), past.copy()
    for entry, head, t in np.ndindex(2, 2, steps):
        s, key, value = state[entry, head], k[entry, head, t], v[entry, head, t]
        s *= np.exp(decay[entry, head, t])[:, None] if "gated" in rule else 1
        s += np.outer(key, beta[entry, head, t] * (value - key @ s) if "delta" in rule else value)
        y[entry, 2 * head : 2 * head + 2, t] = q[entry, 2 * head : 2 * head + 2, t] @ s / 2
    inputs = [*map(packed, (q, k, v)), past, packed(decay) if "gated" in rule else None]
    inputs.append(packed(beta) if "delta" in rule else None)
    options = {"update_rule": rule, "q_num_heads": 4, "kv_num_heads": 2, "outputs": 2}
    assert_same(run_op("LinearAttention", 27, inputs, **options), [packed(y), state], atol=1e-4)


@needs("FlexAttention", 1, PREVIEW)
@pytest.mark.parametrize("queries", [0, 2])
def test_the_body_of_flex_attention_matches_the_definition(queries):
    inputs = qkv(queries)
    assert_same(run_op("FlexAttention", 1, inputs, domain=PREVIEW), [naive_attention(*inputs)])


@pytest.mark.parametrize(
    ("op_type", "shapes", "message"),
    [
        ("Attention", [(1, 2, 4)] * 3, "needs a q_num_heads"),
        ("Attention", [(1, 3, 2, 4), (1, 2, 2, 4), (1, 2, 2, 4)], "3 query heads cannot share 2"),
        ("Attention", [(1, 2, 2, 4), (1, 2, 2, 4), (1, 2, 3, 4)], "do not fit together"),
        ("Attention", [(1, 2, 2, 4)] * 3 + [(3, 2)], "attn_mask of shape"),
        ("Attention", [(1, 2, 2, 4)] * 3 + [(2, 4), (1, 2, 2, 4)], "given together"),
        ("RotaryEmbedding", [(1, 2, 2, 4), (1, 2, 3), (1, 2, 3)], "a cache must have shape"),
        ("RotaryEmbedding", [(1, 2, 2, 3), (1, 2, 1), (1, 2, 1)], "must be even"),
    ],
)
def test_bad_input_is_refused(op_type, shapes, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 23, list(map(sample, shapes)))
