"""Generated models with awkward names and values, and mutations of valid text."""

import contextlib
import math
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import AttributeProto, TensorProto, helper

from modelkit.errors import BuildValueError, ParseError
from modelkit.protos.elements import DTYPES, byte_count
from modelkit.text import parse_model, to_text
from modelkit.text.parser import Source
from modelkit.text.read_models import Parser
from modelkit.text.scanner import Document
from tests.support.same_model import differences
from tests.support.text import (
    UPSTREAM_IS_CURRENT,
    assert_comes_back,
    assert_upstream_is_not_misled,
    upstream_reading,
)

WORDS = (
    "x b float seq map inf NaN inf_ true list unpacked values training_info TensorProto "
    'AttributeProto ValueInfoProto ModelProto a.b . 7 -1 ? #@ a,b => \\ " \\n'
)
names = st.sampled_from([*WORDS.split(), "", " ", "a, b", "\n", "\r\n", "\0"]) | st.text(max_size=4)
docs = st.just("") | names
blobs = st.binary(max_size=4) | names.map(str.encode)
int64s = st.integers(-(2**63), 2**63 - 1)
floats = st.floats(width=32)
codes = st.sampled_from(sorted(DTYPES))


def few(items, least=0):
    return st.lists(items, min_size=least, max_size=2)


@st.composite
def tensors(draw):
    code, dims = draw(codes), draw(few(st.integers(0, 3)))
    tensor = TensorProto(name=draw(names), doc_string=draw(docs), data_type=code, dims=dims)
    count = math.prod(dims)
    if code == TensorProto.STRING:
        tensor.string_data.extend(draw(blobs) for _ in range(count))
    else:
        size = byte_count(code, count)
        data = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
        tensor.raw_data = (data & 1 if code == TensorProto.BOOL else data).tobytes()
    return tensor


sparse_tensors = st.builds(helper.make_sparse_tensor, tensors(), tensors(), few(st.integers(0, 9)))
shapes = st.none() | few(st.none() | int64s | names)
types = st.recursive(
    st.builds(helper.make_tensor_type_proto, codes, shapes)
    | st.builds(helper.make_sparse_tensor_type_proto, codes, shapes)
    | st.builds(
        onnx.TypeProto, opaque_type=st.builds(onnx.TypeProto.Opaque, domain=names, name=names)
    )
    | st.builds(onnx.TypeProto, denotation=docs),
    lambda inner: (
        st.builds(helper.make_sequence_type_proto, inner)
        | st.builds(helper.make_optional_type_proto, inner)
        | st.builds(helper.make_map_type_proto, codes, inner)
    ),
    max_leaves=2,
)
infos = st.builds(onnx.ValueInfoProto, name=names, type=types, doc_string=docs)


def attributes(subgraphs):
    kinds = [
        ("FLOAT", "f", "floats", floats),
        ("INT", "i", "ints", int64s),
        ("STRING", "s", "strings", blobs),
        ("TENSOR", "t", "tensors", tensors()),
        ("SPARSE_TENSOR", "sparse_tensor", "sparse_tensors", sparse_tensors),
        ("TYPE_PROTO", "tp", "type_protos", types),
        ("GRAPH", "g", "graphs", subgraphs),
    ]
    return st.one_of(
        st.builds(AttributeProto, name=names, doc_string=docs, type=st.just(kind), **{field: value})
        for one, single, plural, item in kinds
        for kind, field, value in [
            (one, single, item),
            (one + "S", plural, few(item)),
            (one, "ref_attr_name", names),
        ]
    )


def nodes(subgraphs):
    texts = dict.fromkeys(["name", "op_type"], names)
    texts |= dict.fromkeys(["domain", "overload", "doc_string"], docs)
    lists = {"input": few(names), "output": few(names), "attribute": few(attributes(subgraphs))}
    return st.builds(onnx.NodeProto, **texts, **lists)


def graphs(subgraphs):
    return st.builds(
        onnx.GraphProto,
        name=names,
        doc_string=docs,
        node=few(nodes(subgraphs)),
        initializer=few(tensors()),
        sparse_initializer=st.just([]) | few(sparse_tensors),
        **dict.fromkeys(["input", "output", "value_info"], few(infos)),
    )


leaves = st.builds(onnx.GraphProto, name=names, doc_string=docs, output=few(infos))
functions = st.builds(
    onnx.FunctionProto,
    node=few(nodes(leaves)),
    attribute_proto=few(attributes(leaves)),
    value_info=few(infos),
    **dict.fromkeys(["name", "domain", "overload", "doc_string"], docs),
    **dict.fromkeys(["input", "output", "attribute"], few(names)),
)
small_graphs = st.builds(onnx.GraphProto, node=few(nodes(leaves), 1))
models = st.builds(
    onnx.ModelProto,
    graph=small_graphs | graphs(leaves | small_graphs),
    functions=st.just([]) | few(functions),
    doc_string=docs,
    opset_import=few(st.builds(helper.make_opsetid, names, int64s)),
)


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
@settings(max_examples=100)
@given(models)
def test_generated_model_comes_back_and_does_not_mislead_upstream(model):
    assert_upstream_is_not_misled(model, assert_comes_back(model))
    with contextlib.suppress(BuildValueError):
        assert_upstream_is_not_misled(model, assert_comes_back(model, portable=True))


PIECES = [
    *"(){}[]<>,:=@?.#\"\\\n -+e0b'\0\ud800\u00a0",
    *WORDS.split(),
    *["#@ ", "...", "1e999", "9" * 5000, "nan(0x1)", "1e-" + "9" * 30, "int4", "0.5", "-0", '""'],
]


def mutations(count):
    texts = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.onnxtxt"))]
    assert texts
    generator = random.Random(0)
    for _ in range(count):
        text = generator.choice(texts)
        for _ in range(generator.choice([1, 1, 2, 3])):
            start, other = generator.randrange(len(text)), generator.randrange(len(text))
            new = generator.choice(["", generator.choice(PIECES), text[other : other + 12]])
            text = text[:start] + new + text[start + generator.choice([0, 1, 1, 4, 12]) :]
        yield text


def test_mutated_text_is_read_or_is_a_parse_error():
    count, read = 3000, 0
    for text in mutations(count):
        try:
            model = parse_model(text)
        except ParseError as error:
            assert 1 <= error.line <= text.count("\n") + 1
            assert 1 <= error.column <= len(text.split("\n")[error.line - 1]) + 1
            continue
        read += 1
        # Recording places turns off the fast path for nodes.
        slowly = Parser(Document(text), places={}).model()
        assert slowly.SerializeToString() == model.SerializeToString()
        assert to_text(parse_model(to_text(model))) == to_text(model)
        Source(text).model()
        if UPSTREAM_IS_CURRENT and "#@" not in text and text.isascii() and "\0" not in text:
            theirs = upstream_reading(text)
            assert theirs is None or differences(theirs, model) == []
    assert count / 20 < read < count
