import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import assert_matches_onnxruntime, assert_same, floats, ints, run_op


def strings(*items):
    return np.array(items, object)


TEXTS = st.lists(st.text("abé, ", max_size=8), min_size=1, max_size=4).map(lambda t: strings(*t))


def test_concat_of_scalars_keeps_a_trailing_nul():
    ours = run_op("StringConcat", 20, [np.array("a", object), np.array("b\0", object)])
    assert_same(ours, [np.array("ab\0", object)])


@given(TEXTS, st.sampled_from([None, ",", "ab"]), st.none() | st.integers(0, 2))
def test_split_matches_onnxruntime(x, delimiter, maxsplit):
    options = {"delimiter": delimiter, "maxsplit": maxsplit}
    assert_matches_onnxruntime("StringSplit", 20, [x], outputs=2, **options)


def test_split_on_any_whitespace():
    ours = run_op("StringSplit", 20, [np.array("\ta\nb  c d ", object)], maxsplit=2, outputs=2)
    assert_same(ours, [strings("a", "b", "c d"), np.array(3)])


@pytest.mark.parametrize("action", ["LOWER", "UPPER", "NONE"])
@pytest.mark.parametrize("sensitive", [0, 1])
@pytest.mark.parametrize("x", [strings("Été", "straße", "", "ΟΔΟΣ", "été"), strings(["été"])])
def test_normalizer_matches_onnxruntime(action, sensitive, x):
    options = {"case_change_action": action, "is_case_sensitive": sensitive, "locale": "C.UTF-8"}
    assert_matches_onnxruntime("StringNormalizer", 10, [x], stopwords=["été"], **options)


def test_normalizer_in_turkish():
    options = {"case_change_action": "UPPER", "locale": "tr_TR.UTF-8"}
    assert run_op("StringNormalizer", 10, [strings("izmir")], **options)[0] == "İZMİR"


@given(
    TEXTS,
    st.sampled_from([r"[a-z]+", r"a|ab|abé", r"\b\w\w+\b", "^a", ".", [" "], [",", "a+"], [""]]),
    st.integers(1, 2),
    st.booleans(),
)
def test_tokenizer_matches_onnxruntime(x, rule, shortest, mark):
    options = {"separators" if isinstance(rule, list) else "tokenexp": rule, "mark": mark}
    options["mincharnum"] = 1 if rule in (".", [""]) else shortest
    assert_matches_onnxruntime(
        "Tokenizer", 1, [x], domain="com.microsoft", pad_value="#", **options
    )


@given(st.sampled_from(["TF", "IDF", "TFIDF"]), st.integers(0, 3), st.booleans(), st.data())
def test_tf_idf_matches_onnxruntime(mode, skips, is_text, data):
    grams = [
        data.draw(st.lists(st.tuples(*[st.integers(0, 2)] * n), min_size=n // 3, unique=True))
        for n in (1, 2, 3)
    ]
    parts = [[item for gram in some for item in gram] for some in grams]
    pool, count = [item for part in parts for item in part], sum(map(len, grams))
    shape = data.draw(st.sampled_from([[1], [9], [3, 12]]))
    x = np.random.default_rng(count).integers(0, 3, shape)
    shortest = data.draw(st.integers(1, 3))
    assert_matches_onnxruntime(
        "TfIdfVectorizer",
        9,
        [x.astype(str).astype(object) if is_text else x],
        mode=mode,
        max_skip_count=skips,
        min_gram_length=shortest,
        max_gram_length=data.draw(st.integers(shortest, 3)),
        ngram_counts=[0, len(parts[0]), len(parts[0]) + len(parts[1])],
        ngram_indexes=list(range(count)),
        weights=[0.5 + n for n in range(count)],
        **({"pool_strings": list(map(str, pool))} if is_text else {"pool_int64s": pool}),
    )


UNIGRAMS = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
UNIGRAMS |= {"mode": "TFIDF", "pool_int64s": [1, 2], "ngram_indexes": [1, 0]}


def test_tf_idf_weights_follow_the_pool_not_the_output():
    ours = run_op("TfIdfVectorizer", 9, [ints(1, 1, 2)], weights=[10.0, 100.0], **UNIGRAMS)
    assert_same(ours, [floats(100, 20)])


@pytest.mark.parametrize(
    ("op_type", "x", "attributes", "message"),
    [
        ("StringNormalizer", strings(["a"], ["b"]), {}, r"shape \[C\] or \[1, C\]"),
        ("StringNormalizer", strings("a"), {"case_change_action": "lower"}, "did you mean LOWER"),
        ("TfIdfVectorizer", strings("a"), UNIGRAMS, "the pool holds integers"),
        ("TfIdfVectorizer", ints(1), UNIGRAMS | {"ngram_counts": [0, 1]}, "whole 2-grams"),
    ],
)
def test_bad_input(op_type, x, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 20, [x], **attributes)
