import pickle

import numpy as np
import onnx
import pytest
from parameterized import parameterized

import modelkit as mk
from modelkit import op
from tests.support.building import op_types, refused, run_both
from tests.support.engine import floats, sample


def start(type=mk.float32["N", 4], **options):
    g = mk.Graph("g", **options)
    return g, g.input("x", type)


@parameterized.expand([(11, 6), (13, 7), (18, 8), (21, 10)])
def test_one_program_at_several_opsets(opset, ir_version):
    g, x = start(opset=opset)
    left, right = (x @ sample((4, 6)) + 1).Relu().Split(axis=1, outputs=2)
    values, _ = (left * right).Clip(min=0.5).TopK(k=2)
    g.output("y", values.ReduceMean(axes=[1], keepdims=0).Unsqueeze(axes=0).Pad(pads=[0, 1, 0, 0]))
    model = g.build()
    assert (model.ir_version, model.opsets) == (ir_version, {"": opset})
    assert run_both(model, x=sample((3, 4))).shape == (1, 4)


@parameterized.expand([(6,), (9,), (21,)])
def test_moved_arguments_go_by_position_or_keyword_at_any_opset(opset):
    g, x = start(mk.float32[2, 4], opset=opset)
    assert x.Unsqueeze([0]).type == mk.float32[1, 2, 4]
    assert x.Slice(starts=[1], ends=[3], axes=[1]).type == mk.float32[2, 2]
    assert x.Pad(pads=[1, 0, 0, 0], value=1.5).type == mk.float32[3, 4]
    assert [part.type for part in x.Split(split=[1, 3], axis=1)] == [
        mk.float32[2, 1],
        mk.float32[2, 3],
    ]
    assert g.op.TopK(x, K=[1])[1].type == mk.int64[2, 1]


MISTAKES = [
    (lambda g, x: x + g.value("i"), ["float[N,4]", "int64[4]", "astype"]),
    (lambda g, x: x @ np.ones((4, 2)), ["double[4,2]", "astype"]),
    (lambda g, x: g.value("i") * 0.5, ["0.5", "int64", "astype"]),
    (lambda g, x: x @ sample((3, 2)), ["float[N,4]", "float[3,2]", "4 is not 3"]),
    (lambda g, x: x.Rleu(), ["did you mean Relu?"]),
    (lambda g, x: op.Sofmax(x), ["did you mean Softmax?"]),
    (lambda g, x: x.Softmax(axs=1), ["axs", "did you mean axis?", "float[N,4]"]),
    (lambda g, x: x.Cast(), ["required attribute to", "float[N,4]"]),
    (lambda g, x: x.MatMul(), ["required input B", "float[N,4]"]),
    (lambda g, x: x.Gelu(), ["needs opset 20", "float[N,4]"]),
    (lambda g, x: x.Upsample([1.0, 2.0]), ["deprecated", "opset=9"]),
    (lambda g, x: x.Pad([0] * 4, mode="reflet"), ["did you mean reflect?"]),
    (lambda g, x: x.LeakyRelu(alpha="a"), ["FLOAT", "STRING"]),
    (lambda g, x: x.Softmax(1), ["attributes go by keyword"]),
    (lambda g, x: x.Softmax(axis=g.value("i")), ["is an attribute"]),
    (lambda g, x: x.Split(), ["outputs=n"]),
    (lambda g, x: x.Relu(outputs=2), ["has 1 output, not 2"]),
    (lambda g, x: x + start()[1], ["two graphs", "float[N,4]"]),
    (lambda g, x: g.input("x", mk.int8), ["'x' is already used", "float[N,4]"]),
    (lambda g, x: g.output("i", x), ["'i' is already used"]),
    (lambda g, x: g.output("y", x, mk.int8[2]), ["declared int8[2]", "float[N,4]"]),
    (lambda g, x: g.input("d", mk.float32[2], default=[1, 2, 3]), ["float[3]", "float[2]"]),
    (lambda g, x: op.custom("Roll", x, domain="my"), ["types="]),
    (lambda g, x: bool(x), ["mk.script"]),
    (lambda g, x: mk.cond(x.sum() > 0, lambda: x + 1, lambda: x > 1), ["float[N,4]", "bool[N,4]"]),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES)
def test_a_mistake_is_reported_and_leaves_the_graph_usable(mistake, words):
    def build(with_mistake):
        g, x = start(opset=18)
        g.input("i", mk.int64[4])
        x.sum() > 0  # noqa: B015
        if with_mistake:
            with refused(*words):
                mistake(g, x)
        return g.output("y", (x @ sample((4, 2)) + 1).Relu()).build().proto

    assert build(True) == build(False)


def test_literals_take_their_type_from_the_schema():
    g, half = start(mk.float16[2])
    double = g.input("d", mk.float64[2])
    assert (
        (half * 0.5).type == op.Where(half > 0, half, 0).type == half.Clip(0, 6).type == half.type
    )
    assert half.QuantizeLinear(0.5, 128).type == mk.uint8[2]
    assert half.QuantizeLinear(0.5, -1).type == mk.int8[2]
    assert g.op.Range(0, 3, 0.5).type == mk.float32[6]
    assert half.Cast(to=mk.int64).dtype == half.Cast(to=np.int64).dtype == np.int64
    model = g.output("y", double.Pow(0.1)).build()
    result = model.run({"x": np.ones(2, np.float16), "d": np.array([2.0, 3.0])})["y"]
    np.testing.assert_allclose(result, np.array([2.0, 3.0]) ** 0.1, rtol=1e-15)


def test_names_are_readable_and_scoped():
    g, x = start()
    with g.scope("block"), g.scope("0"):
        first, second = x.Relu(), x.Relu()
    assert (first.name, second.name, x.Relu().name) == (
        "block/0/Relu_0",
        "block/0/Relu_1",
        "Relu_0",
    )
    logits = (first + second).named("logits")
    model = g.output("y", logits).output("same", x).output("Relu_0", first).build()
    assert list(model.outputs) == ["y", "same", "Relu_0"]
    assert model.run({"x": -np.ones((1, 4), np.float32)}, "logits")["logits"].tolist() == [[0] * 4]


def test_constants_are_shared_only_when_equal_bit_for_bit():
    g, x = start()
    big = sample((4, 400))
    nearly = big.copy()
    nearly[1, 1] += 1
    g.output("a", 1 / (x * 0.0)).output("b", 1 / (x * -0.0)).output("c", x + 0.0)
    g.output("d", x @ big + x @ big.copy() + x @ nearly)
    model = g.build()
    assert len(model.proto.graph.initializer) == 5
    results = model.run({"x": np.ones((1, 4), np.float32)})
    assert (results["a"][0, 0], results["b"][0, 0]) == (np.inf, -np.inf)
    assert (g.constant(7).named("p").name, g.constant(7).named("q").name) == ("p", "q")


def test_an_array_is_copied_unless_nothing_can_write_to_it(tmp_path):
    g, x = start()
    changing, frozen = np.ones((4, 400), np.float32), np.full((4, 2**17), 3, np.float32)
    frozen = np.frombuffer(frozen.tobytes(), np.float32).reshape(frozen.shape)
    np.save(tmp_path / "w.npy", frozen + 1)
    mapped = np.load(tmp_path / "w.npy", mmap_mode="r")
    g.output("a", x @ changing).output("b", x @ frozen + x @ g.initializer("m", mapped))
    changing[:] = 2
    model = g.output("c", x @ changing).build()
    results = model.run({"x": np.ones((1, 4), np.float32)})
    assert (results["a"][0, 0], results["c"][0, 0]) == (4, 8)
    for array in (frozen, mapped):
        assert any(np.shares_memory(array, held) for held in model.bundle.weights.values())


def test_build_drops_dead_nodes_and_can_be_repeated():
    g, x = start()
    x.Exp() @ sample((4, 4))
    op.ml.Binarizer(x)
    first = g.output("y", x.Neg()).build(doc="d", metadata={"k": "v"}, producer="me")
    assert (op_types(first), first.opsets, first.metadata) == (["Neg"], {"": 21}, {"k": "v"})
    assert (first.proto.doc_string, first.proto.producer_name) == ("d", "me")
    assert not first.proto.graph.initializer
    assert op_types(g.output("z", x.Abs()).build()) == ["Neg", "Abs"]
    assert op_types(first) == ["Neg"]


def test_features_raise_the_ir_version():
    g, x = start(opset=13)
    g.output("y", x.Relu())
    assert g.build().ir_version == 7
    g.input("o", mk.optional_of(mk.float32[1]))
    assert g.build().ir_version == 8
    g.input("q", mk.int4[2])
    assert (g.build().ir_version, g.build(ir_version=11).ir_version) == (10, 11)
    with pytest.raises(ValueError, match="element type int4 needs IR version 10"):
        g.build(ir_version=9)


def test_sparse_initializers_defaults_and_containers():
    g, x = start(mk.float32[2])
    sparse = g.initializer("s", mk.sparse_tensor([5.0], [1], [2]))
    bias = g.input("bias", mk.float32[2], default=[1, 2])
    items, maybe = g.input("items", "seq(float[2])"), g.input("maybe", "optional(float[2])")
    g.output("y", x + sparse + bias + items.SequenceAt(-1) + maybe.OptionalGetElement())
    model, one = g.build(), floats(1, 1)
    assert run_both(model, x=one, items=[one], maybe=one).tolist() == [4, 10]
    assert model.with_weights({"s": floats(1, 0)}).weights["s"].tolist() == [1, 0]


def test_other_domains_are_imported_at_the_versions_that_they_need():
    g, x = start(opset=13)
    table = g.input("table", mk.map_of(mk.string, mk.float32))
    g.output("v", op.ml.DictVectorizer(table, string_vocabulary=["a", "b"]), "float[1,2]")
    g.output("l", op.ml.LabelEncoder(x, keys_floats=[1.0], values_int64s=[7]))
    g.output("y", op.custom("Gelu", x, domain="com.microsoft", types=x.type).Neg())
    model = g.build()
    assert (model.opsets, model.ir_version) == ({"": 13, "ai.onnx.ml": 2, "com.microsoft": 1}, 7)
    assert run_both(model, x=np.ones((1, 4), np.float32), table={"b": 2.0})[0].tolist() == [[0, 2]]
    with refused("no version of ai.onnx.ml has both"):
        op.ml.TreeEnsemble(x)


def test_unknown_rank_builds_and_runs():
    g, x = start(mk.float32[...])
    model = g.output("y", x * 2).build()
    assert model.outputs == {"y": mk.float32[...]}
    assert model.run({"x": floats(1, 2)})["y"].tolist() == [2, 4]
    with refused("rank of x"):
        x.shape  # noqa: B018


def test_a_model_never_changes():
    g, x = start()
    model = g.output("y", x @ sample((4, 400))).build()
    proto = model.proto
    before = proto.SerializeToString()
    wrapped = mk.Model(proto)
    assert wrapped.rename({"x": "z"}).with_metadata(k="v").metadata == {"k": "v"}
    assert proto.SerializeToString() == before
    proto.graph.name = "changed"
    again = pickle.loads(pickle.dumps(wrapped))
    assert again.proto.SerializeToString() == model.proto.SerializeToString() == before
    onnx.checker.check_model(again.proto, full_check=True)


def test_a_notebook_shows_names_as_text():
    g = mk.Graph("<b>")
    page = g.output("y", g.input("<script>", mk.float32).Neg()).build()._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page


def test_a_long_chain_meets_no_recursion_limit():
    g, x = start(mk.float32[1])
    for _ in range(5000):
        x = x.Neg()
    edited = mk.Graph.from_model(g.output("y", x).build())
    edited.replace("x", edited.value("x") + 1)
    assert edited.build().run({"x": floats(1)})["y"] == 2


def test_a_float64_scalar_compares_from_either_side():
    g, x = start(mk.float32[2])
    model = g.output("less", np.float64(2) < x).output("same", np.float64(3) == x).build()
    assert [y.tolist() for y in run_both(model, x=floats(2, 3))] == [[False, True]] * 2


def test_a_literal_base_takes_the_type_of_a_float_exponent():
    g, x = start(mk.float32[1])
    assert run_both(g.output("y", op.Pow(4, x)).build(), x=floats(-0.5)).tolist() == [0.5]


def test_a_sequence_is_indexed_by_position():
    g, items = start("seq(float[2])")
    model = g.output("y", items[-1] - items[g.input("i", mk.int32)]).build()
    feeds = {"x": [floats(1, 2), floats(5, 7)], "i": np.array(0, np.int32)}
    assert model.run(feeds)["y"].tolist() == [4, 5]
    with refused("a position in a sequence must be an integer"):
        items[1:]


def test_hasattr_is_false_for_what_a_type_does_not_say():
    g, items = start("seq(float)")
    unranked = g.input("u", mk.float32[...])
    assert not any([hasattr(items, "dtype"), hasattr(items, "shape"), hasattr(unranked, "shape")])
    with pytest.raises(mk.BuildError, match="the rank of u"):
        _ = unranked.shape


@parameterized.expand(
    [
        (lambda x: np.arange(x.shape[0]), "assume={'N': (1, None)} makes it True"),
        (lambda x: max(x.shape[0], 1), "N < 1"),
        (lambda x: op.Relu([x, x]), "use np.stack"),
        (lambda x: op.Concat(axis=0), "takes one or more"),
        (lambda x: x.Softmax(1), "takes 1 input (input), not 2; attributes go by keyword"),
        (lambda x: op.LabelEncoder(x), "call op.ml.LabelEncoder"),
        (lambda x: op.custom("F", x, domain="my", types=x.type, outputs=2), "leave out outputs="),
    ]
)
def test_a_mistake_comes_with_its_remedy(mistake, remedy):
    with refused(remedy):
        mistake(start()[1])


def test_typed_adds_to_the_inferred_type_and_is_declared():
    g = mk.Graph("g")
    x = g.input("x", mk.float32[None])
    rows = x.Reshape(g.input("s", mk.int64[None])).named("rows").typed("float[R,4]")
    assert rows.Neg().type == mk.float32["R", 4]
    with pytest.raises(mk.BuildError, match="cannot be declared as"):
        rows.typed(mk.float32["R", 5])
    assert x.typed(mk.float32[8]).type == mk.float32[8]
    model = g.output("y", rows.Neg()).output("z", x).build()
    assert model.inputs["x"] == mk.float32[None] and model.outputs["z"] == mk.float32[8]
    assert "float[R,4] rows" in str(model)
