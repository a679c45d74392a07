import itertools
import math

import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from tests.support.rewriting import floats, operators, parse

GELU = mk.Rule(lambda x: x * 0.5 * (1 + (x / 2**0.5).Erf()), lambda x: x.Gelu(), name="gelu")
NEGATION = mk.Rule(lambda x: op.Neg(-x), lambda x: x)
X = mk.float32["N", 4]


def rewritten(function, rules, *types, opset=21):
    model = mk.trace(function, *(types or [X]), opset=opset)
    result = mk.rewrite(model, rules)
    result.check()
    return operators(result)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("is_left", [True, False])
def test_a_product_matches_in_any_order_and_grouping(order, is_left):
    def gelu(x):
        x = x * x  # The parameter is itself a product.
        factors = [x, x.graph.constant(0.5), (x / math.sqrt(2)).Erf() + 1]
        a, b, c = (factors[i] for i in order)
        return (a * b) * c if is_left else a * (b * c)

    assert rewritten(gelu, GELU) == "Mul Gelu"


def test_a_product_may_have_other_factors_among_those_of_the_pattern():
    def gated(x, y):
        return (x * y) * (0.5 * (1 + (x / 2**0.5).Erf()))

    assert rewritten(gated, GELU, X, X) == "Gelu Mul"


@pytest.mark.parametrize("type", [mk.float16, mk.float64, mk.bfloat16])
def test_one_rule_serves_every_float_type(type):
    assert rewritten(lambda x: x * 0.5 * (1 + (x / 2**0.5).Erf()), GELU, type["N"]) == "Gelu"


@pytest.mark.parametrize(
    ("root", "does_match"),
    [(np.nextafter(np.float32(2**0.5), 2), True), (1.414214, False), (1.4142, False)],
)
def test_a_constant_matches_within_rounding_and_no_further(root, does_match):
    result = rewritten(lambda x: x * 0.5 * (1 + (x / float(root)).Erf()), GELU)
    assert (result == "Gelu") == does_match


@pytest.mark.parametrize(
    ("constant", "left"),
    [(floats(0, 0, 0, 0), "Relu"), (floats(1e-9), "Add Relu"), (floats([[0]], [[0]]), "Add Relu")],
)
def test_a_number_matches_a_tensor_of_it_unless_that_broadcasts(constant, left):
    assert rewritten(lambda x: (x + constant).Relu(), mk.Rule(lambda x: x + 0, lambda x: x)) == left


def test_a_default_is_no_constant():
    model = parse("(float x, float c) => (float y) <float c = {2}> { y = Mul(x, c) }")
    assert operators(mk.rewrite(model, mk.Rule(lambda x: x * 2, lambda x: x + x))) == "Mul"


def test_an_inner_value_that_is_read_elsewhere_stays():
    def both(x):
        erf = (x / 2**0.5).Erf()
        return x * 0.5 * (1 + erf), erf

    assert rewritten(both, GELU) == "Div Erf Gelu"


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_a_keyword_is_an_attribute_or_an_input_as_the_opset_has_it(opset):
    seen = []
    rule = mk.Rule(
        lambda x, *, axes, keep: (x * x).ReduceSum(axes=axes, keepdims=keep),
        lambda x, *, axes, keep: x.ReduceSumSquare(axes=axes, keepdims=keep),
        where=lambda x, *, axes, keep: not seen.append((axes, keep)),
    )
    assert rewritten(lambda x: (x * x).ReduceSum(axes=[1]), rule, opset=opset) == "ReduceSumSquare"
    assert seen == [([1], 1)]


def test_keywords_may_be_strings_types_and_numbers_in_arithmetic():
    rule = mk.Rule(
        lambda x, *, mode, to, shift: (x.Gelu(approximate=mode) + shift).Cast(to=to),
        lambda x, *, mode, to, shift: op.Sum(x.Gelu(approximate=mode), shift).Cast(to=to),
    )
    result = rewritten(lambda x: (0.25 + x.Gelu(approximate="tanh")).Cast(to=mk.float64), rule)
    assert result == "Gelu Sum Cast"


@pytest.mark.parametrize("opset", [11, 21])
def test_a_number_or_an_axis_may_go_through_numpy(opset):
    rule = mk.Rule(
        lambda x, *, power, axis: (x**power).sum(axis=axis),
        lambda x, *, power, axis: x.ReduceSumSquare(axes=axis, keepdims=0),
        where=lambda x, *, power, axis: power == 2,
    )
    assert rewritten(lambda x: (x**2).sum(axis=0), rule, opset=opset) == "ReduceSumSquare"
    assert rewritten(lambda x: (x**3).sum(axis=0), rule, opset=opset) == "Pow ReduceSum"


def test_attributes_are_compared_by_what_they_mean():
    rule = mk.Rule(lambda x: x.Softmax().Log(), lambda x: x.LogSoftmax(), exact=False)
    assert rewritten(lambda x: x.Softmax(axis=1).Log(), rule) == "LogSoftmax"
    assert rewritten(lambda x: x.Softmax(axis=0).Log(), rule) == "Softmax Log"


def test_a_parameter_with_the_default_none_matches_an_omitted_input():
    rule = mk.Rule(lambda x, w, b=None: -(-x).Conv(w, b), lambda x, w, b: x.Conv(w, b and -b))
    weights = np.ones((2, 1, 3), np.float32)
    result = rewritten(lambda x: -(-x).Conv(weights, strides=[1]), rule, mk.float32["N", 1, 5])
    assert result == "Conv"


def test_parameters_may_have_different_types_and_ranks():
    swap = mk.Rule(lambda c, a, b: np.where(~c, a, b), lambda c, a, b: np.where(c, b, a))
    assert rewritten(lambda c, x: op.Where(~c, x, 1.0), swap, mk.bool_[4], X) == "Where"
    gemm = mk.Rule(lambda x, w, b: x @ w.T + b, lambda x, w, b: x.Gemm(w, b, transB=1))
    types = X, mk.float32[3, 4], mk.float32[3]
    assert rewritten(lambda x, w, b: b + x @ w.T, gemm, *types) == "Gemm"
    late = mk.Rule(lambda x, i: x.Relu().Gather(i), lambda x, i: x.Gather(i).Relu())
    assert rewritten(lambda x, i: x.Relu().Gather(i), late, X, mk.int64[2]) == "Gather Relu"


@pytest.mark.parametrize("batch", ["N", 2])
def test_a_pattern_may_read_sizes(batch):
    def flat(x):
        return x.Reshape([x.shape[0], -1])

    assert (
        rewritten(flat, mk.Rule(flat, lambda x: x.Flatten()), mk.float32[batch, 2, 3]) == "Flatten"
    )


def test_a_pattern_may_return_several_outputs_of_its_last_node():
    rule = mk.Rule(
        lambda x: (-x).Split(outputs=2), lambda x: tuple(-part for part in x.Split(outputs=2))
    )
    assert rewritten(lambda x: (-x).Split(outputs=2), rule, mk.float32[4]) == "Split Neg Neg"


def test_where_sees_each_order_of_the_operands():
    rule = mk.Rule(
        lambda x, c: x * c, lambda x, c: x / (1 / c), where=lambda x, c: c.const_value is not None
    )
    assert rewritten(lambda x: (4 * x) * x, rule).count("Div") == 2


def test_rules_feed_each_other_but_not_themselves():
    subtraction = mk.Rule(lambda a, b: a - b, lambda a, b: a + -b)
    assert rewritten(lambda x: x - -x, [NEGATION, subtraction]) == "Add"
    counts = {}
    there = mk.Rule(lambda a, b: a + b, lambda a, b: b - -a)
    mk.rewrite(mk.trace(lambda x: x + x.Relu(), X), [there, subtraction], counts=counts)
    assert counts == {there: 1, subtraction: 1}


def test_names_notes_and_the_interface_are_kept():
    model = parse(
        """(float[N] x) => (float[N] y, float[N] z) {
          # Twice.
          ["double"] a = Add(x, x)
          y = Relu(a)
          n = Neg(x)
          z = Neg(n)
        }"""
    ).with_metadata({"k": "v"})
    result = mk.rewrite(model, [mk.Rule(lambda x: x + x, lambda x: x * 2), NEGATION])
    first = result.proto.graph.node[0]
    assert (first.op_type, first.name, first.output) == ("Mul", "double", ["a"])
    assert (result.inputs, result.outputs) == (model.inputs, model.outputs)
    assert result.metadata == {"k": "v"}


def test_rules_reach_into_bodies():
    def looped(x):
        minus = -x
        return mk.cond(x.sum() > 0, lambda: (-minus).Relu(), lambda: op.Neg(-x.Exp()))

    assert sorted(rewritten(looped, NEGATION).split()) == [
        "Exp",
        "Greater",
        "If",
        "ReduceSum",
        "Relu",
    ]


CALLS = """(float[2] x, double[3] w) => (float[2] y, double[3] z) {
  y = local.F<alpha = 1.0>(x)
  z = local.F<alpha = %s>(w)
}
FUNCTION F <alpha> (x) => (y) {
  a = Neg(x)
  b = Neg(a)
  c = LeakyRelu<alpha: float = @alpha>(b)
  y = Abs(c)
}"""


@pytest.mark.parametrize(("alpha", "left"), [("1.0", "F F Abs"), ("0.5", "F F LeakyRelu Abs")])
def test_a_function_changes_only_as_holds_for_every_call(alpha, left):
    model, counts = parse(CALLS % alpha), {}
    linear = mk.Rule(lambda x: x.LeakyRelu(alpha=1.0), lambda x: x)
    result = mk.rewrite(model, [NEGATION, linear], counts=counts)
    assert operators(result) == left
    assert counts == {NEGATION: 1, linear: int(alpha == "1.0")}
    assert mk.verify(result, model).passed


def test_a_replacement_may_call_a_function_from_a_function():
    @mk.function(domain="mine")
    def magnitude(x):
        return np.maximum(x, -x)

    model = parse(CALLS % "0.5")
    result = mk.rewrite(model, mk.Rule(lambda x: x.Abs(), lambda x: magnitude(x)))
    assert "Abs" not in operators(result)
    assert mk.verify(result, model).passed


def test_an_old_file_keeps_its_weights_as_constants():
    text = "(float[2] x, float w) => (float[2] y) <float w = {2}> { y = Mul(x, w) }"
    result = mk.rewrite(parse(text, 8, 3), mk.Rule(lambda x: x * 2, lambda x: x / 0.5))
    assert (result.ir_version, list(result.inputs), operators(result)) == (3, ["x"], "Div")


@pytest.mark.parametrize(
    ("pattern", "replacement", "type"),
    [
        (lambda x: (x * x).Sqrt(), lambda x: x, X),
        (lambda x: (x * x).Sqrt(), lambda x: x, mk.float32),
        (lambda x: x / x, lambda x: np.ones_like(x), X),
        (lambda x: x.Exp().Log(), lambda x: x, X),
        (lambda x: x + 1e-9, lambda x: x, X),
        (lambda x: x.Clip(-1e6, 1e6), lambda x: x, X),
        (lambda x: x.Floor(), lambda x: x, X),
        (lambda x: x.Div(2) * 2, lambda x: x, mk.int64[3]),
        (lambda x: (x * 2).Div(2), lambda x: x, mk.int32[3]),
        (lambda x: x.Abs(), lambda x: x, mk.int64),
        (lambda x: x.Relu(), lambda x: x.Relu()[:1], X),
        (lambda x: x.Relu(), lambda x: x.Relu().astype(np.float64), X),
        (lambda x: x.ReduceMax(axes=[0]).Squeeze([0]), lambda x: x[1], X),
    ],
)
def test_a_rule_that_changes_the_result_raises_with_the_inputs(pattern, replacement, type):
    model = mk.trace(pattern, type)
    with pytest.raises(mk.VerificationError, match=r"changes the result where x") as caught:
        mk.rewrite(model, mk.Rule(pattern, replacement))
    assert list(caught.value.report.inputs) == ["x"]


def test_a_size_of_one_is_tried():
    model = mk.trace(lambda x, y: x + y * 0, mk.float32["N"], mk.float32["M"])
    with pytest.raises(mk.VerificationError, match="shape differs"):
        mk.rewrite(model, mk.Rule(lambda x, y: x + y * 0, lambda x, y: x))


def test_rounding_is_no_change_even_where_it_is_amplified():
    rule = mk.Rule(lambda x: (x * 3.3 * 1.7).Sin(), lambda x: (x * (3.3 * 1.7)).Sin())
    assert rewritten(lambda x: (x * 3.3 * 1.7).Sin(), rule) == "Mul Sin"


def test_each_match_is_checked_with_its_own_constants():
    rule = mk.Rule(lambda x, c: x.Pow(c), lambda x, c: x * x)
    assert rewritten(lambda x: x**2, rule) == "Mul"
    with pytest.raises(mk.VerificationError):
        rewritten(lambda x: x**2 + x**3, rule)


def test_an_inexact_rule_is_applied_unchecked():
    rule = mk.Rule(lambda x: x.Relu(), lambda x: x.Softplus(), exact=False)
    assert rewritten(lambda x: x.Relu(), rule) == "Softplus"


def test_an_inexact_rule_may_change_an_inner_type_but_not_an_output():
    rule = mk.Rule(lambda x: x.Relu(), lambda x: x.astype(np.float64), exact=False)
    assert rewritten(lambda x: x.Relu().Exp().ArgMax(), rule) == "Cast Exp ArgMax"
    with pytest.raises(mk.BuildError, match=r"would be double\[N,4\]$"):
        rewritten(lambda x: x.Relu().Exp(), rule)


def test_random_draws_cannot_be_checked():
    def noise(x):
        return x.RandomNormalLike() - x.RandomNormalLike()

    with pytest.raises(mk.VerificationError, match="draws random numbers"):
        rewritten(noise, mk.Rule(noise, lambda x: x * 0))


def test_an_operator_that_cannot_be_run_needs_exact_false():
    def fused(x):
        return op.custom("Fast", x, domain="mine", types=x.type)

    model = mk.trace(lambda x: x.Relu(), X)
    with pytest.raises(mk.VerificationError, match="cannot be checked; exact=False"):
        mk.rewrite(model, mk.Rule(lambda x: x.Relu(), fused))
    result = mk.rewrite(model, mk.Rule(lambda x: x.Relu(), fused, exact=False))
    back = mk.rewrite(result, mk.Rule(fused, lambda x: x.Relu(), exact=False))
    assert (operators(result), operators(back)) == ("Fast", "Relu")


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: x * 0.5 * (1 + (x / 2**0.5).Erf()), "gelu matches at Mul node"),
        (lambda x: x * 0.5 * (1 + (x / 1.4).Erf()), "is 1.4, not 1.4142135"),
        (lambda x: x * 0.5 * (1 + (x / 2**0.5).Tanh()), "has Erf where Tanh node"),
        (lambda x: x.Relu() * 0.5 * (1 + (x / 2**0.5).Erf()), "x would be both x and Relu"),
        (lambda x: x.Relu(), "has Mul where Relu node"),
    ],
)
def test_a_rule_says_why_it_does_not_match(function, said):
    model = mk.trace(function, X)
    assert said in GELU.explain(model, *model.outputs)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda: mk.Rule(lambda x: -x, lambda: 1), r"replacement must take \(x\)"),
        (lambda: mk.Rule("Neg", lambda x: x), "pattern is a function"),
        (lambda: mk.Rule(lambda x, y: -x, lambda x, y: x), "does not use y"),
        (lambda: mk.Rule(lambda x: x, lambda x: x), "of one operator"),
        (lambda: mk.Rule(lambda x: x.Rleu(), lambda x: x), "did you mean Relu"),
        (lambda: mk.Rule(lambda x, *, a: x * (a + 1), lambda x, *, a: x), "hand a straight"),
        (lambda: mk.Rule(lambda x: -x, lambda x: None), "must return 1 value"),
        (lambda: mk.Rule(lambda x: -x, lambda x: x.Gelu()), "at Neg node .* Gelu needs opset 20"),
        (lambda: lambda x: -x, "expected an mk.Rule"),
    ],
)
def test_a_mistake_in_a_rule_is_named(rule, message):
    with pytest.raises(mk.BuildError, match=message):
        mk.rewrite(mk.trace(lambda x: -x, X, opset=13), rule())


def test_a_pattern_of_a_later_opset_matches_nothing():
    rule = mk.Rule(lambda x: x.Gelu(), lambda x: x)
    assert rewritten(lambda x: -x, rule, opset=13) == "Neg"


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (lambda x: x.Tanh() * 1e-6, lambda x: x.Tanh() * 2e-6),
        (lambda x: x.IsNaN().Where(0.0, x), lambda x: x.Identity()),
        (lambda x: x.IsInf().Where(0.0, x), lambda x: x.Identity()),
        (lambda x: x > 0.7, lambda x: x >= 0.7),
        (lambda x: x[:64].sum(), lambda x: x.sum()),
    ],
)
def test_an_exact_rule_is_held_to_small_results_nans_thresholds_and_long_inputs(
    pattern, replacement
):
    with pytest.raises(mk.VerificationError, match="changes the result"):
        mk.rewrite(mk.trace(pattern, mk.float32["N"]), mk.Rule(pattern, replacement))


def test_a_fused_operator_need_not_overflow_where_its_pattern_does():
    def pattern(x):
        return x * (x + 3).Clip(0.0, 6.0) / 6

    fused = mk.rewrite(
        mk.trace(pattern, mk.float16["N"]), mk.Rule(pattern, lambda x: x.HardSwish())
    )
    assert operators(fused) == "HardSwish"


def test_a_pattern_can_become_a_call_of_a_function_that_is_the_pattern():
    def silu(x):
        return x * x.Sigmoid()

    rule = mk.Rule(silu, mk.function(silu, domain="my"))
    once = mk.rewrite(mk.trace(silu, mk.float32["N"]), rule)
    for model in (once, mk.rewrite(once, rule)):
        [call], [function] = model.proto.graph.node, model.proto.functions
        assert call.domain == "my" and [n.op_type for n in function.node] == ["Sigmoid", "Mul"]


def test_a_product_in_a_pattern_matches_one_with_a_vector():
    rule = mk.Rule(lambda a, b: (a @ b).Neg(), lambda a, b: a.MatMul(b.Neg()))
    model = mk.trace(lambda a, b: a.MatMul(b).Neg(), mk.float32[2, 3], mk.float32[3])
    assert [node.op_type for node in mk.rewrite(model, rule).proto.graph.node] == ["Neg", "MatMul"]
