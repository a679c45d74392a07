import numpy as np
import pytest

import modelkit as mk
from tests.support.verifying import failure

N = mk.float32["N"]
TABLE = np.random.default_rng(0).standard_normal((1000, 2)).astype(np.float32)
ONE_WRONG_ROW = TABLE + (np.arange(1000) == 617)[:, None].astype(np.float32)


def lookup(table):
    return lambda ids: mk.op.Gather(table, ids)


@pytest.mark.parametrize(
    ("ours", "theirs", "type", "words"),
    [
        (lookup(ONE_WRONG_ROW), lookup(TABLE), mk.int64["N"], "other sizes"),
        (lambda x: x.Min(np.int32(100_000)), lambda x: x + 0, mk.int32["N"], ""),
        (
            lambda x: x.Cast(to=mk.int16).Cast(to=mk.int32),
            lambda x: x + 0,
            mk.int32["N"],
            "large integers",
        ),
        (lambda x: x > 0.3, lambda x: x >= 0.3, mk.float32[()], "thresholds"),
        (lambda x: x.Abs() > 7000.5, lambda x: x.Abs() >= 7000.5, N, "thresholds"),
        (lambda x: x / (x.Abs() + 1e-12), lambda x: x / x.Abs(), N, "zeros"),
        (lambda x: (x / 100).Sin() * 100, lambda x: x + 0, N, "values up to"),
        (lambda x: x[:300].sum(), lambda x: x.sum(), N, "other sizes"),
    ],
)
def test_probes_show_what_ordinary_inputs_do_not(ours, theirs, type, words):
    report = failure(mk.trace(ours, type), mk.trace(theirs, type))
    assert report.mismatches and words in report.failure


def test_a_probe_stays_within_a_range():
    ours, theirs = mk.trace(lambda x: x.Clip(-5.0, 5.0), N), mk.trace(lambda x: x + 0, N)
    assert mk.verify(ours, theirs, ranges={"x": (-5, 5)}).probes
    assert failure(ours, theirs).mismatches


@pytest.mark.parametrize(
    "second",
    [lambda x: np.log(-1 - x * x), lambda x: np.exp(x * x + 500), lambda x: x.Compress(x * x < 0)],
)
def test_an_output_without_finite_elements_is_no_pass(second):
    model = mk.trace(lambda x: (x + 1, second(x)), N)
    assert "'output_1' was always empty, NaN or infinite" in failure(model, model).failure


def test_inputs_of_one_sign_are_tried_for_an_output_that_needs_them():
    ours, theirs = (mk.trace(lambda x, k=k: np.log(x).sum() * k, mk.float32[50]) for k in (2, 3))
    assert mk.verify(ours).passed and failure(ours, theirs).mismatches


def rarely(factor):
    def function(x):
        is_rare = (x * x).sum() * 1e-9 > 2
        return mk.cond(is_rare * 1.0 + x.sum() * 0 > 0.75, lambda: x * factor, lambda: x + 0)

    return mk.trace(function, N)


def test_a_branch_that_no_input_takes_is_compared_all_the_same():
    assert mk.verify(rarely(2)).passed and mk.verify(rarely(2), rarely(2)).passed
    assert "made to take then_branch" in failure(rarely(2), rarely(3)).failure


@pytest.mark.parametrize("peer", [lambda x: x, mk.trace(lambda x: x + 0, N)])
def test_a_branch_that_cannot_be_compared_is_named(peer):
    assert "then_branch of If node" in failure(rarely(2), peer).failure


def test_a_branch_of_the_peer_counts_too():
    assert (
        "in the other model, never ran" in failure(mk.trace(lambda x: x + 0, N), rarely(2)).failure
    )


CACHE = """step (float[B,S] x, float[B,past] cache, float[B,total] mask) => (float[B,total] y) {
    keys = Concat<axis = 1>(cache, x)  y = Mul(keys, mask) }"""


@pytest.mark.parametrize(
    "dims", [None, {"total": "past + S"}, {"total": "past + S", "past": [0, 9]}]
)
def test_a_mask_is_as_long_as_the_cache_and_the_new_tokens(dims):
    x, cache, mask = mk.verify(mk.parse(CACHE), dims=dims).inputs.values()
    assert mask.shape[1] == x.shape[1] + cache.shape[1]


def test_a_formula_of_an_unknown_name_is_refused():
    with pytest.raises(mk.BuildError, match=r"'pats'.*past"):
        mk.verify(mk.parse(CACHE), dims={"total": "pats + S"})


def test_a_reflecting_pad_gets_enough_to_reflect():
    text = """g (float[N,T] x) => (float[N,?] y) <int64[4] pads = {0, 12, 0, 0}> {
        y = Pad<mode = "reflect">(x, pads) }"""
    assert mk.verify(mk.parse(text)).inputs["x"].shape[1] > 12


def test_onnxruntime_does_not_vouch_for_float16():
    full = mk.trace(lambda x: (x * x).Sqrt(), N)
    half = mk.with_precision(full, mk.float16, tolerance=None)
    assert mk.verify(half, full, inputs={"x": [3]}, on="onnxruntime").passed
    assert (
        "on modelkit's engine" in failure(half, full, inputs={"x": [300]}, on="onnxruntime").failure
    )


def test_a_pole_that_is_never_picked_does_not_stop_the_probes():
    def with_logarithm(bend):
        return mk.trace(
            lambda x: (x > 0).Where(
                bend(x), x.Relu().Log().Cast(to=mk.int64).Cast(to=mk.float32) * 0
            ),
            N,
        )

    assert failure(
        with_logarithm(lambda x: x.Softsign() + x),
        with_logarithm(lambda x: x.Softsign() + (x / 200).Sin() * 200),
    ).mismatches


@pytest.mark.parametrize(
    ("type", "keys"),
    [("string", 'keys_strings = ["red", "blue"]'), ("int64", "keys_int64s = [404, 500]")],
)
def test_a_models_own_keys_are_fed(type, keys):
    def encoder(values):
        return mk.parse(f"""<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 4]>
        g ({type}[N] x) => (int64[N] y) {{
            y = ai.onnx.ml.LabelEncoder<{keys}, values_int64s = {values}>(x) }}""")

    assert failure(encoder([1, 2]), encoder([2, 1])).mismatches


def test_a_mask_that_was_exported_for_one_token_is_tried_with_several_unless_it_binds():
    formula = CACHE.replace("total", '"past + 1"')
    assert mk.verify(mk.parse(formula)).inputs["x"].shape[1] == 1
    label = formula.replace("past", "past_sequence_length")
    assert mk.verify(mk.parse(label)).inputs["x"].shape[1] > 1


def test_named_channels_are_those_of_the_weights():
    weights = np.ones((4, 11, 16, 16), np.float32)
    model = mk.trace(lambda x: x.Conv(weights), mk.float32["N", "C", "H", "W"])
    assert mk.verify(model).inputs["x"].shape[1] == 11
