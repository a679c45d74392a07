import itertools
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit import op
from modelkit.passes.simplify import NAMES
from modelkit.passes.simplify.no_ops import RULES
from tests.passes.test_traps import on_onnxruntime
from tests.support.rewriting import floats, operators, parse

X = mk.float32["N", "S", 6]
END = 2**63 - 1


def weights(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 2, shape).astype(np.float32)


def simplified(model, **keywords):
    small = mk.simplify(model, **keywords)
    onnx.checker.check_model(small.proto, full_check=True)
    assert mk.simplify(small, **keywords).to_bytes() == small.to_bytes()
    assert mk.verify(small, model, trials=2).passed
    return small


def left(function, *types, opset=21):
    return operators(simplified(mk.trace(function, *(types or [X]), opset=opset)))


def measured(x, axis):
    return x.Shape().Gather(axis).Unsqueeze(axes=[0])


def heads(x):
    return x.Reshape(op.Concat(measured(x, 0), measured(x, 1), np.array([2, 3]), axis=0))


def cut(x, start, end, axis=0):
    return x.Slice(starts=[start], ends=[end], axes=[axis])


CASES = {
    "free sizes are copied": (heads, "Reshape"),
    "one free size is the rest": (lambda x: x.Reshape([x.shape[0] * x.shape[1], 6]), "Reshape"),
    "a fixed size is a constant": (lambda x: x * measured(x, 2).Cast(to=mk.float32), "Mul"),
    "a size is measured once": (
        lambda x: op.Concat(measured(x, 0), measured(x.Exp(), 0), axis=0),
        "Shape Concat",
    ),
    "an unnamed size is followed": (
        lambda x: (found := x.NonZero()).Expand(found.Shape()),
        "NonZero",
    ),
    "repeats": (lambda x: (x.Exp() + x) * (x + x.Exp()), "Exp Add Mul"),
    "arithmetic": (lambda x: ((x * 1 + 0 - 0) / 1).Neg().Neg().Relu().Relu(), "Relu"),
    "copies": (lambda x: x.Identity().Dropout().Expand([1]).Tile([1, 1, 1]).Exp(), "Exp"),
    "idle nodes": (lambda x: op.Sum(cut(x, 0, END).Pad(pads=[0] * 6)).Exp(), "Exp"),
    "reshapes": (lambda x: x.Flatten().Unsqueeze(axes=[0]).Reshape([-1, 3]), "Reshape"),
    "new axes": (lambda x: x.Unsqueeze(axes=[0]).Unsqueeze(axes=[2]), "Unsqueeze"),
    "transposes": (lambda x: x.Transpose(perm=[1, 0, 2]).Transpose(), "Transpose"),
    "transposes cancel": (lambda x: x.Transpose(perm=[1, 2, 0]).transpose(2, 0, 1).Exp(), "Exp"),
    "slices": (lambda x: cut(cut(cut(x, 1, END, 1), 0, -1, 1), 1, 4, 2), "Slice"),
    "casts": (lambda x: x.Cast(to=mk.float64).Cast(to=mk.float32).Exp(), "Exp"),
    "concats": (lambda x: op.Concat(op.Concat(x, x.Exp(), axis=0), x, axis=0), "Exp Concat"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    function, expected = CASES[name]
    assert left(function) == expected


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("name", ["free sizes are copied", "new axes", "slices", "arithmetic"])
def test_what_is_left_at_older_opsets(name, opset):
    function, expected = CASES[name]
    assert left(function, opset=opset) == expected


def test_shuffled_sizes_become_one_concat():
    def padded(x):
        pairs = op.Concat(measured(x, 0), np.array([0, 0, 1, 0, 2]), axis=0).Reshape([3, 2])
        return x.Pad(pairs.Transpose().Reshape([-1]))

    assert left(padded) == "Shape Concat Pad"


def test_the_rules_of_the_simplifier_pass_the_check_of_rules():
    def every(x, c):
        x = x.Mul(1).Div(1).Pow(1).Neg().Neg().Relu().Relu().Transpose().Transpose(perm=[1, 0, 2])
        x = x.Cast(to=mk.float64).Cast(to=mk.float16)
        return c.And(True).Or(False).Not().Not().Not().Where(x, x.Exp())

    counts = {}
    mk.rewrite(mk.trace(every, X, mk.bool_), itertools.chain(*RULES.values()), counts=counts)
    assert all(counts.values())


def normalized(y, channels):
    return y.BatchNormalization(*(weights(channels, seed=seed) for seed in range(4)))


@pytest.mark.parametrize(
    ("layer", "type", "expected"),
    [
        (lambda x: x.Conv(weights(6, 2, 3), group=2), mk.float32["N", 4, 5], "Conv"),
        (lambda x: x.Conv(weights(6, 4, 3)) + weights(6, 1), mk.float32["N", 4, 5], "Conv"),
        (
            lambda x: x.ConvTranspose(weights(4, 3, 2), weights(6), group=2),
            mk.float32["N", 4, 5],
            "ConvTranspose",
        ),
        (lambda x: x @ weights(4, 6) + weights(6), mk.float32["N", 4], "Gemm"),
        (
            lambda x: x.T.Gemm(weights(6, 4), weights(1), alpha=2.0, beta=3.0, transB=1) * 3,
            mk.float32[4, "N"],
            "Gemm",
        ),
    ],
)
def test_normalization_and_biases_fold_into_the_layer(layer, type, expected):
    assert left(lambda x: normalized(layer(x), 6), type) == expected


def test_a_normalization_in_training_stays():
    def training(x):
        statistics = [weights(2)] * 4
        return x.Conv(weights(2, 2, 1)).BatchNormalization(*statistics, training_mode=1)[0]

    assert left(training, mk.float32[3, 2, 4]) == "Conv BatchNormalization"


def test_folding_grows_a_model_only_within_the_bound():
    def filled(x):
        return x + x.graph.op.ConstantOfShape([100, 100], value=floats(2))

    model = mk.trace(filled, mk.float32)
    assert operators(simplified(model)) == "ConstantOfShape Add"
    assert operators(simplified(model, max_growth=40_000)) == "Add"
    assert left(lambda x: x + filled(x.graph.constant(1.0)).ReduceSum(), mk.float32) == "Add"


def test_a_weight_is_transposed_or_cut_but_not_stored_twice():
    def using(how):
        return lambda x: how(x, x.graph.constant(weights(100, 100)))

    row = mk.float32[100]
    assert left(using(lambda x, w: x @ w.T), row) == "MatMul"
    assert left(using(lambda x, w: x @ w.T @ w), row) == "Transpose MatMul MatMul"
    halves = using(lambda x, w: (cut(w, 0, 50).MatMul(x), cut(w, 50, 100).MatMul(x)))
    assert left(halves, row) == "MatMul MatMul"


def test_equal_weights_become_one_and_unused_ones_go():
    g = mk.Graph("g")
    a, b = (g.initializer(name, weights(40, 40)) for name in "ab")
    proto = g.output("y", g.input("x", mk.float32[40]) @ a @ b).build().proto
    proto.graph.initializer.append(mk.tensor(weights(3), name="unused"))
    proto.graph.node.append(mk.node("Neg", ["x"], ["dead"]))
    small = simplified(mk.Model(proto))
    assert (list(small.weights), operators(small)) == (["a"], "MatMul MatMul")


def test_packed_weights_are_equal_only_in_one_type():
    g, bits = mk.Graph("g"), np.arange(4096) % 8
    for name, type in (("a", mk.int4), ("b", mk.uint4), ("c", mk.int4)):
        weight = g.initializer(name, bits.astype(type.dtype))
        g.output(f"y{name}", weight.DequantizeLinear(g.input(f"s{name}", mk.float32)))
    assert list(simplified(g.build()).weights) == ["a", "b"]


@pytest.mark.parametrize(("opset", "expected"), [(8, "Identity"), (9, "")])
def test_a_constant_output_is_a_constant_node_where_the_opset_allows(opset, expected):
    model = parse("() => (bool y) <bool w = {0}> { y = Not(w) }", opset)
    assert operators(simplified(model)) == expected


def test_a_branch_that_cannot_run_goes():
    model = parse(
        """(float[N,2] x) => (float[N,2] y, float[N,2] r) <int64[1] two = {2}> {
          width = Shape<start=1>(x)
          is_two = Equal(width, two)
          y = If(is_two) <
            then_branch = t () => (float[N,2] s) <float k = {3}> { ["n"] r = Mul(x, k) s = Exp(r) },
            else_branch = e () => (float[N,2] s) { s = Abs(x) }>
          ["n"] r = Neg(x)
        }"""
    )
    small = simplified(model)
    assert sorted(operators(small).split()) == ["Exp", "Mul", "Neg"]
    assert mk.verify(small).passed


def test_a_loop_that_cannot_run_and_an_unread_result_go():
    def function(x):
        same = op.Loop(0, None, x, body=lambda i, going, state: (going, state.Exp()))
        return mk.cond(x > 0, lambda: (same.Neg(), x.Sin()), lambda: (x.Abs(), x.Cos()))[0]

    assert sorted(left(function, mk.float32).split()) == ["Abs", "Greater", "If", "Neg"]


def test_bodies_and_functions_are_simplified():
    @mk.function
    def layer(x):
        return heads(x * 1).Flatten(axis=2)

    def function(x):
        return mk.cond(x.sum() > 0, lambda: layer(x), lambda: layer(x.Neg().Neg()))

    assert left(function) == "ReduceSum Greater If layer layer Reshape"


def test_a_function_that_is_no_longer_called_goes():
    model = parse(
        """(float x) => (float y) <float w = {2}> { v = local.F(w) y = Mul(x, v) }
        FUNCTION F (x) => (y) { y = Neg(x) }"""
    )
    assert operators(simplified(model)) == "Mul"


@pytest.mark.parametrize(("fill", "expected"), [(0, "GRU"), (1, "Shape Concat Expand GRU")])
def test_a_first_state_of_zeros_is_left_out(fill, expected):
    def recurrent(x):
        state = op.Expand(
            floats(fill), op.Concat(np.array([1]), measured(x, 1), np.array([2]), axis=0)
        )
        return x.GRU(weights(1, 6, 6), weights(1, 6, 2), initial_h=state, hidden_size=2)

    assert left(recurrent) == expected


def test_values_of_unknown_type_are_simplified_as_far_as_is_safe():
    model = parse(
        """(float x) => (float y) <float one = {1}> {
          a = local.Unknown(x) b = Pow(a, one) c = Neg(b) d = Neg(c) y = Cast<to=1>(d) }"""
    )
    assert operators(mk.simplify(model)) == "Unknown Pow Cast"


def test_all_that_describes_a_model_is_kept():
    model = parse(
        """(float[2] x, float unused, float k) => (float[2] y) <float k = {1}, float one = {1}> {
          a = Mul(x, one)
          # The activation.
          ["act"] y = Relu(a)
        }"""
    ).with_metadata({"labels": "a b"})
    small = simplified(model)
    assert (small.inputs, small.metadata, small.opsets) == (
        model.inputs,
        model.metadata,
        model.opsets,
    )
    assert list(small.weights) == ["k"]
    assert "# The activation.\n  [act] y = Relu(x)" in small.to_text()


def test_an_old_file_lists_its_new_weights_as_inputs():
    text = (
        "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1,2}> { v = Neg(w) y = Mul(x, v) }"
    )
    small = simplified(parse(text, 8, 3))
    assert (small.ir_version, operators(small)) == (3, "Mul")
    assert [value.name for value in small.proto.graph.input] == ["x", "v"]


def test_a_fault_that_onnxruntime_tolerates_is_only_a_warning():
    model = parse(
        """(float[1,?] x) => (float[1,?,5,2] y) <int64 hop = {4}, int64 size = {8}, float[1,T] a> {
          a = Identity(x) y = STFT(a, hop, "", size) }"""
    )
    with pytest.warns(UserWarning, match="STFT needs signal to have rank 3"):
        assert operators(mk.simplify(model)) == "STFT"


def test_bad_input_is_refused():
    with pytest.raises(mk.CheckError, match="cycle"):
        mk.simplify(parse("(float[2] x) => (float[2] y) { t = Add(x, y)  y = Relu(t) }"))
    with pytest.raises(mk.BuildError, match="max_growth"):
        mk.simplify(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"), max_growth=-1)


IMAGE = mk.float32["N", 2, "H", 5]
AROUND = [0, 0, 1, 2, 0, 0, 3, 0]


@pytest.mark.parametrize(
    ("pad", "conv", "opset", "expected"),
    [
        *(({"pads": AROUND}, {}, opset, "Conv") for opset in (9, 11, 18)),
        ({"pads": AROUND}, {"pads": [1, 0, 0, 1], "strides": [2, 1]}, 21, "Conv"),
        ({"pads": AROUND, "constant_value": 0}, {"auto_pad": "VALID"}, 21, "Conv"),
        ({"pads": [1, 2, 3, 0], "axes": [-1, 2]}, {}, 21, "Conv"),
        ({"pads": AROUND}, {"auto_pad": "SAME_UPPER"}, 21, "Pad Conv"),
        ({"pads": AROUND, "mode": "edge"}, {}, 21, "Pad Conv"),
        ({"pads": AROUND, "constant_value": 1}, {}, 21, "Pad Conv"),
        ({"pads": AROUND, "value": 1.0}, {}, 9, "Pad Conv"),
        ({"pads": [1, 0, 1, 1, 0, 0, 1, 1]}, {}, 21, "Pad Conv"),
        ({"pads": [0, 0, 1, -1, 0, 0, 1, 1]}, {}, 21, "Pad Conv"),
    ],
)
def test_a_pad_of_zeros_folds_into_a_conv(pad, conv, opset, expected):
    def padded(x):
        return x.Pad(**pad).Conv(weights(3, 2, 2, 2), **conv)

    assert left(padded, IMAGE, opset=opset) == expected


BOUNDS = {
    "relu": lambda x: x.Relu(),
    "min": lambda x: op.Min(3, x),
    "max": lambda x: x.Max(np.full(1, 5, x.dtype)),
    "clip": lambda x: x.Clip(min=1, max=4),
    "crossed": lambda x: x.Clip(min=6, max=2),
    "open": lambda x: x.Clip(min=2),
}


@pytest.mark.parametrize(("dtype", "opset"), [("float32", 9), ("float16", 13), ("int32", 14)])
def test_bounds_in_a_row_become_one_clip(dtype, opset):
    special = [] if dtype == "int32" else [np.nan, np.inf, -np.inf]
    feeds = {"x": np.array([*range(-2, 9), *special], dtype)}
    # Before opset 11, onnxruntime does not load a Clip whose bounds cross.
    usable = [name for name in BOUNDS if name != "crossed" or opset >= 11]
    for names in itertools.permutations(usable, 2):
        g = mk.Graph("g", opset=opset)
        x = g.input("x", getattr(mk, dtype)["N"])
        model = g.output("y", BOUNDS[names[1]](BOUNDS[names[0]](x))).build()
        small = simplified(model)
        assert operators(small) == "Clip", names
        for run in (on_onnxruntime, lambda model, feeds: mk.Session(model).run(None, feeds)):
            np.testing.assert_array_equal(run(small, feeds)[0], run(model, feeds)[0], strict=True)


@pytest.mark.parametrize(
    ("function", "type", "opset"),
    [
        (lambda x: x.Max(1).Min(np.nan), mk.float32[3], 21),
        (lambda x: x.Clip(np.nan, 3).Min(2), mk.float32[3], 21),
        (lambda x: x.Max(1).Min(floats([2])), mk.float32[3], 21),
        (lambda x: x.Max(1).Min(floats(2, 3, 4)), mk.float32[3], 21),
        (lambda x: x.Max(1).Min(2), mk.float64[3], 11),
        (lambda x: x.Max(1).Min(2), mk.int16[3], 21),
        (lambda x: 1 / x.Max(0).Min(2), mk.float32[3], 21),
        (lambda x: (low := x.Max(1)).Min(2) + low, mk.float32[3], 21),
    ],
    ids=["nan", "clip_nan", "rank", "vector", "old", "no_kernel", "sign_of_zero", "shared"],
)
def test_bounds_stay_where_a_clip_would_differ_or_not_run(function, type, opset):
    model = mk.trace(function, type, opset=opset)
    assert operators(mk.simplify(model)) == operators(model)


def listed(x):
    empty = x.graph.op.SequenceEmpty(dtype=mk.float32)
    return empty.SequenceInsert(x).SequenceInsert(x.Exp(), 0).SequenceInsert(x.Neg(), -1)


def parts(x, *split, **keywords):
    pieces = x.SplitToSequence(*split, axis=-1, **keywords)
    return pieces.SequenceAt(0).ReduceSum() - pieces.SequenceAt(-1)


SEQUENCES = {
    "an item": (lambda x: op.SequenceConstruct(x.Neg(), x.Exp()).SequenceAt(-1), "Exp"),
    "an inserted item": (lambda x: listed(x).SequenceAt(1), "Neg"),
    "the length": (lambda x: x * listed(x).SequenceLength().Cast(to=mk.float32), "Mul"),
    "joined": (lambda x: listed(x).ConcatFromSequence(axis=1), "Exp Neg Concat"),
    "stacked": (
        lambda x: op.SequenceConstruct(x, x.Exp()).ConcatFromSequence(axis=-1, new_axis=1),
        "Exp Unsqueeze Unsqueeze Concat",
    ),
    "listed parts": (lambda x: parts(x, np.array([1, 5])), "Split ReduceSum Sub"),
    "equal parts": (lambda x: parts(x, np.array(4)), "Split ReduceSum Sub"),
    "single parts": (parts, "Split ReduceSum Sub"),
    "rows": (lambda x: parts(x, keepdims=0), "Gather ReduceSum Gather Sub"),
    "unknown parts": (lambda x: x.SplitToSequence().SequenceAt(0), "SplitToSequence SequenceAt"),
    "an unknown position": (
        lambda x: op.SequenceConstruct(x, x).SequenceAt(x.Shape().Gather(0).Mod(2)),
        "SequenceConstruct Shape Gather Mod SequenceAt",
    ),
}


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_that_is_only_taken_apart_goes(name, opset):
    function, expected = SEQUENCES[name]
    assert sorted(left(function, opset=opset).split()) == sorted(expected.split())


def test_a_sequence_that_is_needed_gains_no_nodes():
    def both(x):
        return (items := op.SequenceConstruct(x, x)), items.ConcatFromSequence(axis=0, new_axis=1)

    assert left(both) == "SequenceConstruct ConcatFromSequence"


def test_a_position_beyond_a_sequence_still_fails():
    for nodes in ("t = SequenceInsert(s, x, k) y = SequenceAt(t, z)", "y = SequenceAt(s, k)"):
        model = parse(f"""(float[2] x) => (float[2] y) <int64 k = {{-2}}, int64 z = {{0}}> {{
          s = SequenceConstruct(x) {nodes} }}""")
        assert operators(mk.simplify(model)) == operators(model)


def test_equal_things_are_spelt_one_way():
    assert left(lambda x: x.Reciprocal()) == left(lambda x: 1 / x) == "Div"
    for target, attributes in (([-1, 3], 0), ([0, 3], 1)):
        model = mk.trace(lambda x, t=target: x.Reshape(t, allowzero=1), mk.float32[None, 6])
        assert len(mk.simplify(model).proto.graph.node[0].attribute) == attributes


def test_a_spelling_adds_no_constant_node_to_a_function():
    model = parse("""(float[2] x) => (float[2] y) { y = local.F(x) }
      FUNCTION F (a) => (b) { b = Reciprocal(a) }""")
    assert operators(simplified(model)) == "F Reciprocal"


def twice(x):
    return x.Exp() + x.Exp()


EXAMPLES = {
    "constant_folding": lambda x: x + x.graph.constant([2, 3]).Neg().Cast(to=mk.float32).sum(),
    "shared_constants": parse("() => (float y) { a = Constant<value_float=2.0>() y = local.F(a) }"),
    "shape_folding": heads,
    "dead_code": parse("(float x) => (float y) { unused = Neg(x) y = Exp(x) }"),
    "no_ops": lambda x: (x.Identity() * 1 + 0).Tile([1, 1, 1]).Exp(),
    "common_subexpressions": twice,
    "merge_layout": lambda x: cut(cut(x, 1, 5), 1, 3).Transpose().Transpose(perm=[1, 0, 2]),
    "merge_casts": lambda x: x.Cast(to=mk.float64).Cast(to=mk.float16),
    "merge_clips": lambda x: x.Relu().Min(6),
    "fuse_scales": lambda x: x.Conv(weights(2, 3, 1)) * 2,
    "fuse_gemm": lambda x: x.Flatten(axis=2) @ weights(6, 2) + weights(2),
    "fuse_pads": lambda x: x.Pad([0, 0, 1, 0, 0, 1]).Conv(weights(2, 3, 1)),
    "sequences": lambda x: listed(x).SequenceAt(0),
    "spelling": lambda x: x.Reciprocal(),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_simplification_can_be_skipped(name):
    def nodes(model):
        return [node.op_type for node in model.proto.graph.node]

    example = EXAMPLES[name]
    model = example if isinstance(example, mk.Model) else mk.trace(example, X)
    assert nodes(mk.simplify(model)) != nodes(model)
    assert nodes(mk.simplify(model, skip=set(NAMES) - {name})) != nodes(model)
    assert nodes(mk.simplify(model, skip=NAMES)) == nodes(model)
    if name != "shape_folding":  # Others shorten a computation of sizes too.
        assert nodes(mk.simplify(model, skip=name)) == nodes(model)


def test_an_unknown_name_to_skip_is_refused():
    model = mk.trace(twice, X)
    with pytest.raises(ValueError, match="'constant_fold'; did you mean constant_folding"):
        mk.simplify(model, skip=["no_ops", "constant_fold"])
    with pytest.raises(mk.BuildError, match="no simplification is named 3"):
        mk.simplify(model, skip=3)


def test_the_manual_lists_the_names_of_the_simplifications():
    page = (Path(__file__).parents[2] / "docs" / "optimizing.md").read_text()
    table = page.split("| Name | What happens |")[1].split("\n\n")[0]
    assert tuple(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == NAMES
