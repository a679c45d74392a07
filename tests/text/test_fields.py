"""Every field of onnx.proto survives, as an annotation or a literal if the grammar lacks it."""

import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from onnx import AttributeProto, ModelProto, TensorProto

from modelkit.errors import ModelkitError
from modelkit.protos.walk import copy_of
from modelkit.text import parse_model, parse_node, to_text
from tests.support.same_model import differences, is_repeated
from tests.support.text import assert_comes_back

RICH = """
<ir_version: 11, opset_import: ["" : 21], metadata_props: ["k": "v"]>
g (float[2] x, seq(map(int64, optional(sparse_tensor(float[N])))) s, opaque(a,b) o) => (y) <
  float[1] w = {1},
  float[1] e = ["location": "e.bin"],
  sparse_tensor(float[4]) p = {values: float[1] {1}, indices: int64[1] {0}},
  float[2] t
> {
  y = Op(x) <
    f = 1.5, i = 1, s = "s", t = float {1}, g = g (a) => (b) {b = Op(a)}, tp = float[2], r = @r,
    st = sparse_tensor(float[4]) {values: float[1] {1}, indices: int64[1] {0}},
    fs = [1.5], is = [1], ss = ["s"], ts = list [float {1}], gs = list [g () => () {}],
    tps = list [float]
  >
}
<domain: "d", opset_import: ["" : 21]> F <a, b = 1> (x) => (y) <float x> { y = Op(x) }
training_info {initialization: i () => () {}, algorithm: a () => () {}, update_binding: ["a": "b"]}
"""


def all_fields():
    found, pending = {}, [ModelProto.DESCRIPTOR]
    while pending:
        for field in pending.pop().fields:
            if field.full_name not in found:
                found[field.full_name] = field
                pending += [field.message_type] if field.message_type else []
    return found


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for item in value if is_repeated(field) else [value]:
                yield from messages_in(item)


def fill(message, field, depth=0):
    """Give a field a value that it did not have, and fill all that lies a few levels inside it."""
    value = getattr(message, field.name)
    if field.message_type:
        inner = value.add() if is_repeated(field) else value
        inner.SetInParent()
        for inner_field in field.message_type.fields if depth < 4 else []:
            if not is_large(inner_field):
                fill(inner, inner_field, depth + 1)
        return
    sample = {
        Field.TYPE_STRING: 'a "b"\\n\n\r\x1bé#',
        Field.TYPE_BYTES: b'\xff\0"\n',
        Field.TYPE_FLOAT: 0.1,
        Field.TYPE_DOUBLE: 0.1,
        Field.TYPE_ENUM: 1 if is_repeated(field) or value != 1 else 0,
    }.get(field.type, 7)
    if is_repeated(field):
        value.append(sample)
    else:
        setattr(message, field.name, sample * 2 if sample == value else sample)


def is_large(field):
    return field.message_type is not None and field.message_type.name == "GraphProto"


def rich_model():
    model = parse_model(RICH)
    fill(model, ModelProto.DESCRIPTOR.fields_by_name["configuration"])
    fill(model.graph, model.graph.DESCRIPTOR.fields_by_name["quantization_annotation"])
    node = model.graph.node[0]
    fill(node, node.DESCRIPTOR.fields_by_name["device_configurations"])
    model.graph.initializer.add().segment.end = 1
    return model


def assert_same(model, back):
    try:
        assert differences(model, back) == []
    except (ValueError, TypeError, KeyError):  # A malformed tensor has no values to compare.
        assert malformed_tensors(model) == malformed_tensors(back) != []


def malformed_tensors(model):
    def is_malformed(tensor):
        try:
            differences(tensor, tensor)
        except (ValueError, TypeError, KeyError):
            return True
        return False

    return [m for m in messages_in(model) if isinstance(m, TensorProto) and is_malformed(m)]


@pytest.mark.parametrize("name", sorted(all_fields()))
def test_field_survives_wherever_its_message_is(name):
    field, base = all_fields()[name], rich_model()
    places = [i for i, m in enumerate(messages_in(base)) if m.DESCRIPTOR is field.containing_type]
    assert places
    for place in places[:: 1 + len(places) // 8]:
        model = copy_of(base)
        fill(list(messages_in(model))[place], field)
        text = to_text(model)
        assert text != to_text(base)
        assert_same(model, parse_model(text))
        assert to_text(parse_model(text)) == text


def test_unknown_fields_survive_in_every_message():
    model = rich_model()
    for message in list(messages_in(model)):
        message.MergeFromString(b"\xc0\x3e\x07")
    back = parse_model(assert_comes_back(model))
    assert all(m.SerializeToString().endswith(b"\xc0\x3e\x07") for m in messages_in(back))


@pytest.mark.parametrize(
    "tensor",
    [
        TensorProto(data_type=TensorProto.FLOAT, dims=[10**12], float_data=[1]),
        TensorProto(data_type=TensorProto.FLOAT, dims=[1], raw_data=b"\0"),
        TensorProto(data_type=TensorProto.FLOAT, dims=[-1]),
        TensorProto(data_type=TensorProto.INT8, int32_data=[300]),
        TensorProto(data_type=TensorProto.BOOL, raw_data=b"\2"),
        TensorProto(data_type=TensorProto.STRING, raw_data=b"a"),
        TensorProto(data_type=99, raw_data=b"a"),
        TensorProto(data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL),
        TensorProto(),
    ],
)
def test_a_malformed_tensor_is_kept_as_it_is(tensor):
    model = ModelProto(graph=onnx.GraphProto(initializer=[tensor]))
    assert parse_model(to_text(model)).graph.initializer[0] == tensor
    with pytest.raises(ModelkitError, match="portable text cannot hold"):
        to_text(model, portable=True)


def test_a_model_without_a_graph_comes_back():
    assert assert_comes_back(ModelProto(ir_version=3)).startswith("ModelProto {ir_version: 3}")


@pytest.mark.parametrize("wire", [b"\x15\x01\x00\x80\x7f", b"\x3d\x01\x00\x80\x7f" * 2])
@pytest.mark.parametrize("kind", [AttributeProto.FLOAT, AttributeProto.FLOATS])
def test_a_signalling_nan_in_an_attribute_keeps_its_bits(wire, kind):
    attribute = AttributeProto(name="a", type=kind)
    attribute.MergeFromString(wire)
    back = parse_node(f"= Op() <{to_text(attribute)}>").attribute[0]
    assert back.SerializeToString() == attribute.SerializeToString()
