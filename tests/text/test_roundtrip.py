"""The three rules: we read what upstream reads, lose nothing, and never mislead upstream."""

from functools import cache

import numpy as np
import onnx
import onnx.printer
import pytest

from modelkit.errors import ModelkitError, ParseError
from modelkit.protos.weights import to_bundle
from modelkit.text import parse_model, to_text
from modelkit.text.parser import Source
from modelkit.text.printer import model_chunks
from tests.support.node_cases import node_cases
from tests.support.roundtrip_cases import CASES
from tests.support.same_model import differences
from tests.support.text import (
    UPSTREAM_IS_CURRENT,
    assert_comes_back,
    assert_upstream_is_not_misled,
    upstream_reading,
)

WRITABLE = sorted(set(CASES) - {"names_not_utf8"})

NOT_PORTABLE = {
    "attribute_bytes_not_utf8": "not UTF-8",
    "attribute_nan_payload": "NaN with a payload",
    "attribute_sparse_tensor": "sparse tensor s",
    "attribute_tensor_list": "values, a list of tensors",
    "attribute_type_list": "kinds, a list of type_protos",
    "graph_sparse_initializer": "sparse tensor s",
    "model_training_info": "training info",
    "tensor_nan_payloads": "NaN with a payload",
    "tensor_strings_not_utf8": "not UTF-8",
}

READABLE_SMALL_NUMBERS = {
    f"tensor_{name}"
    for name in ("16_bit_floats", "8_bit_floats", "6_bit_floats", "4_bit_float", "4_bit_integers")
}


@cache
def node_models():
    """Older versions of onnx ship the cases as files."""
    cases = node_cases().items()
    return {name: case.model or onnx.load(f"{case.model_dir}/model.onnx") for name, case in cases}


@pytest.mark.parametrize("name", WRITABLE)
def test_hard_case_comes_back_and_does_not_mislead_upstream(name):
    model = CASES[name]()
    text = assert_comes_back(model)
    was_read = assert_upstream_is_not_misled(model, text)
    if UPSTREAM_IS_CURRENT:
        assert was_read == (name not in {*NOT_PORTABLE, *READABLE_SMALL_NUMBERS})
    for ending in ("\r\n", "\r"):
        assert differences(model, Source(text.replace("\n", ending)).model()) == []


@pytest.mark.parametrize("name", WRITABLE)
def test_portable_text_is_read_by_upstream_or_names_what_it_cannot_say(name):
    model = CASES[name]()
    if name in NOT_PORTABLE:
        with pytest.raises(ModelkitError, match=NOT_PORTABLE[name]):
            to_text(model, portable=True)
        return
    text = assert_comes_back(model, portable=True)
    assert assert_upstream_is_not_misled(model, text) or not UPSTREAM_IS_CURRENT


@pytest.mark.parametrize("name", ["", "a-b", "1st", "é", "map", "Inf", "nan_guard", "true", "a\r"])
def test_upstream_reads_a_model_whatever_its_subgraphs_and_constants_are_called(name):
    model = parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (bool c) => (float y) {
          y = If(c) <
            then_branch = a () => (r) { r = Constant() <value = float {1}> },
            else_branch = b () => (s) { s = Constant() <value = float {2}> }
          >
        }""")
    branch = model.graph.node[0].attribute[0].g
    branch.name = branch.node[0].attribute[0].t.name = name
    model.doc_string = "Written\r\non Windows."
    model.metadata_props.add(key="licence", value="One.\r\nTwo.")
    text = assert_comes_back(model)
    assert "\r" not in text
    assert assert_upstream_is_not_misled(model, text) or not UPSTREAM_IS_CURRENT


def test_small_initializers_are_spelt_together_as_they_are_alone():
    values = np.random.default_rng(0).normal(size=(60, 2, 3)).astype(np.float32) * 1e3
    values[7, 1] = np.nan, -np.inf, -0.0
    tensors = [onnx.numpy_helper.from_array(value, f"w/{i}") for i, value in enumerate(values)]
    tensors[3].doc_string = "Not plain."
    tensors[5:5] = [
        onnx.helper.make_tensor("scalar", onnx.TensorProto.FLOAT, [], [0.1]),
        onnx.helper.make_tensor("sizes", onnx.TensorProto.INT64, [2], [-(2**63), 1]),
    ]
    text = assert_comes_back(onnx.ModelProto(graph={"name": "g", "initializer": tensors}))
    for tensor in tensors:
        assert to_text(tensor).splitlines()[-1].replace(" {", " = {") in text


def test_a_name_that_is_not_utf8_is_refused():
    with pytest.raises(ModelkitError, match=r"name_\\xe9\\xff.*UTF-8"):
        to_text(CASES["names_not_utf8"]())


def test_every_node_case_comes_back_and_does_not_mislead_upstream():
    for name, model in node_models().items():
        text = to_text(model)
        back = parse_model(text)
        read = upstream_reading(text)
        assert to_text(back) == text, name
        assert differences(model, back) == [], name
        if read is not None and read != back:
            assert_upstream_is_not_misled(model, text)


def assert_same_but_for_old_faults(model, text, read):
    try:
        ours = parse_model(text)
    except ParseError:  # The printer left out a tensor's values, and the parser let that pass.
        assert read != model
    else:
        assert ours == read or all(path.endswith(".i[]") for path in differences(ours, read))


def test_upstreams_text_of_every_node_case_is_read_to_the_same_proto():
    compared = 0
    for name, model in node_models().items():
        text = onnx.printer.to_text(model)
        read = upstream_reading(text)
        if read is None:
            continue
        if UPSTREAM_IS_CURRENT:
            assert parse_model(text).SerializeToString() == read.SerializeToString(), name
        else:
            assert_same_but_for_old_faults(model, text, read)
        compared += 1
    assert compared > 0.9 * len(node_cases())


@pytest.mark.download
def test_published_minilm_comes_back(minilm_path):
    model = onnx.load(minilm_path)
    text = "".join(model_chunks(to_bundle(onnx.load(minilm_path))))
    assert differences(model, Source(text).model()) == []
