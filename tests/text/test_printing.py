"""How the text is laid out, for each kind of proto, and how it is shortened."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

from modelkit.errors import ParseError
from modelkit.protos.tensors import from_array
from modelkit.protos.types import from_proto
from modelkit.protos.weights import Bundle, store
from modelkit.text import parse_function, parse_graph, parse_model, parse_node, parse_type, to_text
from modelkit.text.printer import model_chunks

LAID_OUT = """\
<
  ir_version: 10,
  opset_import: ["" : 21],
  producer_name: "a producer",
  metadata_props: ["license": "Apache-2.0", "author": "someone"]
>
main (
  int64[batch,sequence] input_ids,
  int64[batch,sequence] attention_mask,
  bool flag
) => (float[batch,384] y) <
  float[2] "layer.0/w" = {0.5, -1.0},
  float[batch] t
> {
  [cast] t = Cast(input_ids) <to = 1>
  = Sink(t, "")
  y = If(flag) <
    then_branch = first () => (r) {
      r = Constant() <value = int64[2] {1, 2}>
    },
    else_branch = other () => ("float") {}
  >
}
"""


def test_layout():
    assert to_text(parse_model(" ".join(LAID_OUT.split()))) == LAID_OUT


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_graph, '#@ doc_string: "d"\ng (x) => (x) {}'),
        (
            parse_function,
            '<domain: "d">\nF <a, b = [1]> (x) => (y) {\n  y = Op(x) <c: int = @a>\n}',
        ),
        (parse_node, '#@ doc_string: "d"\n[n] y = "my-domain"."Op.1":v(x) <a: ints = []>'),
        (parse_type, '#@ denotation: "IMAGE"\nfloat[N,3]'),
        (lambda text: parse_node(f"= Op() <{text}>").attribute[0], 'mode = "edge"'),
        (lambda text: parse_node(f"= Op() <a = {text}>").attribute[0].t, "int8[2] w {1, 2}"),
        (lambda text: parse_graph(f"g ({text}) => () {{}}").input[0], "float[2] x"),
    ],
)
def test_each_kind_of_proto_prints(parse, text):
    assert to_text(parse(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "?",
        "float",
        "undefined[]",
        'int64[N,?,3,"a + \\"b\\""]',
        "seq(map(string, optional(?)))",
        "sparse_tensor(float[2])",
        "opaque(a.b,c)",
        "opaque(c)",
        'opaque("a-b",)',
    ],
)
def test_str_of_a_type_is_its_text(text):
    type = from_proto(parse_type(text))
    assert str(type) == to_text(type) == text


def model_with(tensor):
    return helper.make_model(onnx.GraphProto(name="g", initializer=[tensor]))


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "complex64", "int4", "bool", "object"])
def test_shortened_text_is_refused_and_names_to_text(dtype, raw):
    values = np.full(1000, "a", object) if dtype == "object" else np.ones(1000, dtype)
    model = model_with(from_array(values, "w", raw=raw))
    text = "".join(model_chunks(Bundle(model, {}), shorten=True))
    assert ", ... 992 more in to_text()}" in text
    assert len(text) < 300
    with pytest.raises(ParseError, match=r"to_text\(\) gives the whole text"):
        parse_model(text)


def test_a_held_tensor_is_read_only_as_far_as_it_is_shown():
    weights = {}
    tensor = store(np.broadcast_to(np.float32(1), (10**6, 10**6)), "w", weights)
    bundle = Bundle(model_with(tensor), weights)
    tracemalloc.start()
    try:
        assert "999999999992 more" in "".join(model_chunks(bundle, shorten=True))
        chunks = model_chunks(bundle)
        assert next(chunks).endswith("w = {")
        assert next(chunks).startswith("1.0, 1.0")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_control_characters_are_escaped():
    node = helper.make_node("Op", ["\x1b[2J"], ["\u202e"], doc_string="\x07", a="\r")
    assert to_text(node).split("\n") == [
        r'#@ doc_string: "\x07"',
        r'b"\xe2\x80\xae" = Op(b"\x1b[2J") <a = b"\r">',
    ]
