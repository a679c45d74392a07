import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import assert_matches_onnxruntime, run_op

ATOMS = r"""
    a b K é ß \x20 - ] { {,2} . ^ $ (?i) (?s) (?m) \n \. \x61 \x{17f} \141 \Qa.\E
    \d \D \w \W \s \S \b \B \A \z \pL \PL \p{Lu} \p{^Ll} \p{Greek} \P{Latin} \p{Any}
    [ab] [^a] []a] [a-] [a-z] [^\W1] [\d-a] [[:alpha:]] [[:^upper:]] [[:space:]k] [a&&b] [[]
"""
GROUPS = st.sampled_from(["(", "(?:", "(?i:", "(?-i:", "(?sU:"])
COUNTS = st.sampled_from(["", "*", "+", "?", "*?", "{2}", "{0}", "{1,}", "{0,2}", "{2,3}?"])
PATTERNS = st.recursive(
    st.sampled_from(ATOMS.split()),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["", "|"]), inner).map("".join),
        st.tuples(GROUPS, inner, st.just(")"), COUNTS).map("".join),
    ),
    max_leaves=6,
)
LETTERS = "abAkK\u212asé\u1e9eßλ1\u0663 \n\v_-.]{"
TEXTS = ["", *LETTERS, *(a + b for a in LETTERS for b in LETTERS), "aaa", "aba", "a\nb", "a b"]


def matches(pattern, *texts):
    return run_op("RegexFullMatch", 20, [np.array(texts, object)], pattern=pattern)[0].tolist()


@given(PATTERNS)
def test_patterns_mean_what_they_do_in_onnxruntime(pattern):
    assert_matches_onnxruntime("RegexFullMatch", 20, [np.array(TEXTS, object)], pattern=pattern)


def test_where_python_would_differ():
    assert matches(r"\d\w", "1a", "\u0663a", "1é") == [True, False, False]
    assert matches("a$\n?", "a", "a\n") == [True, False]
    assert matches("a{,2}", "a", "a{,2}") == [False, True]
    assert matches(r"(?P<one>\p{Han})(?<two>[[:digit:]])", "字1", "a1") == [True, False]


def test_there_is_no_backtracking():
    assert matches("(a+)+b", "a" * 5000, "a" * 5000 + "b") == [False, True]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", r"missing \)"),
        ("[b-a]", "invalid character class range"),
        ("a{1001}", "invalid repetition size"),
        ("(?=a)", "invalid perl operator"),
        (r"(a)\1", "invalid escape sequence"),
    ],
)
def test_bad_patterns(pattern, message, capfd):
    with pytest.raises(RunError, match=f"the pattern is not valid: {message}"):
        matches(pattern, "a")
    assert not capfd.readouterr().err


def test_text_that_is_not_utf8():
    assert matches(".", "\udcff", "a") == [False, True]
    assert matches(r"\C", "\udcff", "é") == [True, False]


def test_the_tokenizer_counts_characters_and_not_bytes():
    options = {"mark": 0, "mincharnum": 2, "pad_value": "", "tokenexp": r"[^ ]*"}
    (y,) = run_op(
        "Tokenizer", 1, [np.array(["é 字字 ab 字"], object)], domain="com.microsoft", **options
    )
    assert y.tolist() == [["字字", "ab"]]
