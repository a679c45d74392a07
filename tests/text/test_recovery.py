"""Every syntax error is reported at once, and none that only follows from another."""

import pickle
import random

import pytest

import modelkit as mk
from tests.support.text import token_spans

SOUND = """\
<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
main (float[N,2] x, bool c) => (float[N,2] y) <
  float[2] w = {0.5, 2.0},
  int64[2] shape = {1, -1},
  string[2] words = {"a", "b"}
> {
  t = Mul(x, w)
  [pad] u = Pad(t, shape) <mode = "edge">
  k = Constant() <value = float[2] {1.0, 2.0}>
  v, z = Split(u) <axis = 1, num_outputs = 2>
  r = If(c) <
    then_branch = yes () => (float[N] p) {
      p = Neg(v)
    },
    else_branch = no () => (float[N] q) {
      q = Pad(z, shape) <mode = "wrap">
    }
  >
  y = my.Twice(r)
}

<domain: "my", opset_import: ["" : 21]>
Twice <scale = 2.0> (a) => (b) {
  b = Add(a, a)
}
"""


def error_lines(text):
    try:
        mk.text.parse_model(text)
    except mk.ParseError as error:
        return [problem.line for problem in error.problems]
    return []


def changed(*edits):
    text = SOUND
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    return text


FAULTS = [
    (1, "ir_version", "ir_verison"),
    (2, "bool c", "bol c"),
    (3, "{0.5, 2.0}", "{0.5}"),
    (4, "{1, -1}", "{1, -1.5}"),
    (5, '{"a", "b"}', '{"a" "b"}'),
    (7, "t = Mul(x, w)", "t Mul(x, w)"),
    (8, "[pad] u", "[pad u"),
    (9, "{1.0, 2.0}>", "{1.0, 2.0>"),
    (10, "Split(u)", "Split(u]"),
    (13, "Neg(v)", "Neg(v, 1)"),
    (16, '"wrap"', '"wrap'),
    (19, "Twice(r)", "Twice(r);"),
    (23, "scale = 2.0", "scale = two"),
    (24, "Add(a, a)", "Add(a a)"),
]


def test_any_faults_together_are_each_reported_once():
    generator = random.Random(0)
    for chosen in [FAULTS, *(sorted(generator.sample(FAULTS, 3)) for _ in range(60))]:
        text = changed(*[fault[1:] for fault in chosen])
        assert error_lines(text) == [fault[0] for fault in chosen], text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Mul(x, w)", "Mul(x, w"),
        ("Mul(x, w)", "Mul(x, w}"),
        ('"edge">', '"edge"'),
        ('"edge">', '"edge>'),
        ("{0.5, 2.0},", "{0.5, 2.0}"),
        ("{0.5, 2.0},", "0.5, 2.0},"),
        ("bool c)", "bool c"),
        ("=> (float[N,2] y)", "-> (float[N,2] y)"),
        ('"my" : 1]>', '"my" : 1]'),
        ("    },\n", "    ,\n"),
        ("p) {", "p)"),
        ("  t = ", "  // It's (a) comment.\n  t = "),
    ],
)
def test_a_missing_bracket_does_not_hide_a_later_fault(old, new):
    lines = error_lines(changed((old, new), ("Twice(r)", "Twice(r, 1)")))
    assert len(lines) == 2
    assert lines[1] == 19 + new.count("\n") - old.count("\n")


def test_a_body_that_is_not_closed_does_not_swallow_the_function_after_it():
    with pytest.raises(mk.ParseError, match=r"6:3: this '\{' is never closed") as caught:
        mk.parse(changed(("(r)\n}", "(r)\n"), ("Add(a, a)", "Add(a a)")))
    assert [problem.line for problem in caught.value.problems] == [6, 24]


def test_one_missing_or_stray_token_gives_one_error():
    generator = random.Random(0)
    for start, end in token_spans(SOUND):
        stray = generator.choice("$;'1\"()[],")
        for mutant in (SOUND[:start] + SOUND[end:], f"{SOUND[:start]} {stray} {SOUND[start:]}"):
            assert len(error_lines(mutant)) <= 1, mutant


def test_the_error_is_the_first_and_carries_the_rest():
    with pytest.raises(mk.ParseError) as caught:
        mk.parse("g (flaot x) => (y) { t = Relu(x, 1) y = Relu(t] }")
    error = pickle.loads(pickle.dumps(caught.value))
    assert [(p.line, p.column) for p in error.problems] == [(1, 4), (1, 34), (1, 47)]
    assert (error.line, error.column, str(error)) == (1, 4, error.problems[0].message)
    assert error.__notes__ == [problem.message for problem in error.problems[1:]]


@pytest.mark.parametrize("piece", ['"\\', "#@ a\n", "a,", '"a",', "[,", "{", "1", "\\"])
def test_recovery_is_linear_in_what_is_never_closed(piece):
    assert error_lines(f"g () => () {{ y = Op() <!{piece * 100_000}> }}")[0] == 1
