import copy

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from modelkit.export import diff as diff_module
from modelkit.export.diff import diff
from modelkit.model import Model, parse
from tests.support.models import weighted
from tests.support.same_model import differences

TEXT = """<ir_version: 10, opset_import: ["" : 21, "my" : 1], metadata_props: ["k" : "v"]>
g (float[N,2] x, bool c) => (float[N,2] y) <float[2] w = {1, 2}, float[N,2] a> {
    a = Add(x, w)
    b = LeakyRelu<alpha = 0.5>(a)
    d = my.F<axes = [0, 1]>(b)
    y = If(c) <then_branch = t () => (float[N,2] p) { p = Neg(d) },
               else_branch = e () => (float[N,2] q) { q = Abs(d) }>
}
<domain: "my", opset_import: ["" : 21]>
F <axes> (i) => (o) { o = Sin(i) }"""


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("ir_version: 10", "ir_version: 9", ["ir_version changed from 10 to 9"]),
        ('21, "my"', '20, "my"', ["opset: version changed from 21 to 20"]),
        ('"v"', '"\x1b"', ["metadata 'k': value changed from 'v' to '\\x1b'"]),
        (
            "g (float[N,2]",
            "g (float[1,2]",
            ["input 'x': type changed from float[N,2] to float[1,2]"],
        ),
        ("bool c)", "bool c, int8 z)", ["input 'z' (int8) was added"]),
        ("g (", "h (", ["graph: name changed from 'g' to 'h'"]),
        (
            "0.5",
            "0.1",
            ["LeakyRelu node for 'b': attribute 'alpha': value changed from 0.5 to 0.1"],
        ),
        ("<alpha = 0.5>", "", ["LeakyRelu node for 'b': attribute 'alpha' (0.5) was removed"]),
        ("[0, 1]", "[1]", ["F node for 'd': attribute 'axes': value changed from [0, 1] to [1]"]),
        (
            "Add(x, w)",
            "Add(w, x)",
            ["Add node for 'a': input changed from ['x', 'w'] to ['w', 'x']"],
        ),
        (
            "Neg(d)",
            "Exp(d)",
            [
                "If node for 'y': attribute 'then_branch': "
                "Neg node for 'p': op_type changed from 'Neg' to 'Exp'"
            ],
        ),
        ("Sin", "Cos", ["function 'my.F': Sin node for 'o': op_type changed from 'Sin' to 'Cos'"]),
        (
            "{1, 2}",
            "{1.25, 4}",
            [
                "initializer 'w': 2 of 2 values changed; "
                "the largest difference is 2 at [1], from 2.0 to 4.0"
            ],
        ),
        (
            "a = Add(x, w)",
            "r = Relu(x)\n a = Add(r, w)",
            ["Relu node for 'r' was added before Add node for 'a'"],
        ),
        (
            "b = LeakyRelu<alpha = 0.5>(a)\n    d = my.F<axes = [0, 1]>(b)",
            "d = my.F<axes = [0, 1]>(a)",
            ["LeakyRelu node for 'b' was removed before F node for 'd'"],
        ),
    ],
)
def test_one_change_is_one_line(old, new, lines):
    assert diff(parse(TEXT), parse(TEXT.replace(old, new))) == lines


def test_a_renamed_value_is_told_once():
    model = parse(TEXT)
    assert diff(model, model.rename({"b": "B"})) == [
        "LeakyRelu node for 'b': output changed from ['b'] to ['B']"
    ]


def test_order_counts():
    first = parse("g (float x) => (float a, float b) { a = Neg(x)\n b = Abs(x) }")
    second = parse("g (float x) => (float b, float a) { b = Abs(x)\n a = Neg(x) }")
    assert diff(first, second) == [
        "the order of the nodes changed, first at Neg node for 'a'",
        "the order changed, first at output 'a'",
    ]


def test_storage_does_not_count(tmp_path):
    Model(weighted()).save(tmp_path / "m.onnx", external_data=True)
    typed = weighted()
    typed.graph.initializer[0].CopyFrom(helper.make_tensor("w", 1, [1000], range(1000)))
    assert diff(tmp_path / "m.onnx", typed) == diff(Model(weighted()), weighted()) == []


def with_weight(array):
    model = weighted(size=1)
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), "t"))
    return model


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], None),
        ([0.0], [-0.0], "largest difference is 0 at [0], from 0.0 to -0.0"),
        ([1.0, 2.0], [1.0, np.nan], "1 of 2 values changed, first at [1], from 2.0 to nan"),
        ([1.0, 2.0], [3.0, np.nan], "is 2 at [0], from 1.0 to 3.0; 1 involve NaN"),
        ([1.0], [np.inf], "largest difference is inf"),
        ([2**62], [2**62 + 1], "largest difference is 1 at"),
        ([-(2**63)], [2**63 - 1], "largest difference is 1.84467e+19"),
        ([1j, 2j], [1j, 5j], "1 of 2 values changed; the largest difference is 3"),
        (True, False, "from True to False"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "from 'b' to 'c'"),
        ([1, 2], [1.0], "type changed from int64[2] to double[1]"),
    ],
)
def test_weights_are_compared_bit_for_bit(old, new, words):
    lines = diff(with_weight(old), with_weight(new))
    assert [words in line for line in lines] == [True] * (words is not None), lines


def test_the_largest_difference_is_found_across_chunks(monkeypatch):
    monkeypatch.setattr(diff_module, "_CHUNK", 64)
    old, new = np.zeros((2, 30, 40), np.float32)
    new[0, 1], new[20, 5], new[29, 39] = 1, -3, 2
    [line] = diff(with_weight(old), with_weight(new))
    assert "3 of 1,200 values changed; the largest difference is 3 at [20, 5]" in line


def test_malformed_tensors_and_unknown_fields_differ():
    broken = weighted()
    broken.graph.initializer[0].raw_data = b"123"
    assert diff(broken, broken) == []
    assert "malformed in the second" in diff(weighted(), broken)[0]
    newer = weighted()
    newer.graph.node[0].MergeFromString(b"\xf8\x07\x01")
    assert "does not know" in diff(weighted(), newer)[0]


def messages_in(message):
    yield message
    for field, content in message.ListFields():
        if field.message_type:
            for item in [content] if hasattr(content, "ListFields") else content:
                yield from messages_in(item)


@settings(max_examples=200)
@given(st.data())
def test_it_is_empty_exactly_when_the_models_are_the_same(data):
    old = parse(TEXT).proto
    new = copy.deepcopy(old)
    message = data.draw(st.sampled_from(list(messages_in(new))))
    fields = message.DESCRIPTOR.fields
    if isinstance(message, onnx.TensorProto):  # The oracle cannot read a malformed tensor.
        fields = [field for field in fields if field.name in ("name", "doc_string", "segment")]
    field = data.draw(st.sampled_from(list(fields)))
    content = getattr(message, field.name)
    samples = {
        field.TYPE_STRING: ["", "z"],
        field.TYPE_BYTES: [b"", b"z"],
        field.TYPE_FLOAT: [0.0, -0.0],
    }
    value = data.draw(st.sampled_from(samples.get(field.type, [0, 1])))
    if data.draw(st.booleans()):
        message.ClearField(field.name)
    elif hasattr(content, "SetInParent"):
        content.SetInParent()
    elif hasattr(content, "add"):
        content.add()
    elif hasattr(content, "append"):
        content.append(value)
    else:
        setattr(message, field.name, value)
    assert bool(diff(old, new)) == bool(diff(new, old)) == bool(differences(old, new))
