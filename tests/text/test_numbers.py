"""Floats print shortest and read back exactly, and each fast path agrees with the plain one."""

from decimal import Decimal

import numpy as np
import pytest
from onnx import TensorProto

from modelkit.errors import ParseError
from modelkit.protos.elements import DTYPES, bit_width, byte_count, element_name, kind_of
from modelkit.protos.tensors import from_array, to_array
from modelkit.protos.weights import to_bundle
from modelkit.text import parse_model, parse_node, to_text
from modelkit.text.floats import format_floats, join_floats
from modelkit.text.parser import Source
from tests.support.text import assert_comes_back

NUMERIC = [code for code in DTYPES if code != TensorProto.STRING]
SMALL_FLOATS = [c for c in NUMERIC if kind_of(DTYPES[c]) == "f" and bit_width(c) <= 16]


def read(text):
    return to_array(parse_node(f"= Op() <a = {text}>").attribute[0].t)


def float32_samples():
    generator = np.random.default_rng(0)
    patterns = np.arange(0, 2**16, 7, dtype=np.uint16)
    scales = 10.0 ** generator.integers(-6, 17, 20_000)
    yield generator.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    yield (generator.standard_normal(20_000) * scales).astype(np.float32)
    yield patterns.view(np.float16).astype(np.float32)  # Few bits give exact ties.
    yield (patterns.astype(np.uint32) << 16).view(np.float32)
    yield np.array([f"{m}e{e}" for m in (1, 5, 25, 999, 1000001) for e in range(-50, 33)], "f")
    yield np.arange(2**24 - 500, 2**26, 9973).astype(np.float32)


@pytest.mark.parametrize("values", list(float32_samples()))
def test_a_run_of_float32_is_spelt_as_each_value_alone(values):
    assert join_floats(values).split(", ") == format_floats(values)
    assert read(to_text(from_array(values))).tobytes() == values.tobytes()


@pytest.mark.parametrize("kind", ["", ": floats"])
@pytest.mark.parametrize("words", ["1, -20", "1, 2.5", "0.1, 1e-45, -0.0", "1e5, 3"])
def test_a_long_list_in_an_attribute_is_read_as_by_token(kind, words):
    text = f"= Op() <a{kind} = [{', '.join([words] * 50)}]>"
    by_token = parse_node(text.replace(", ", ", #\n"))
    assert parse_node(text).SerializeToString() == by_token.SerializeToString()


def test_floats_print_shortest():
    values = np.array([0.1, 1 / 3, 16777216, 1e-45, 1e20, -0.0, 1e-4], np.float32)
    expected = "float[7] {0.1, 0.33333334, 16777216.0, 1e-45, 1e+20, -0.0, 0.0001}"
    assert to_text(from_array(values)) == expected
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    shortest = (repr(float(np.format_float_scientific(half))) for half in halves)
    assert all(len(a) <= len(b) for a, b in zip(format_floats(halves), shortest, strict=True))


@pytest.mark.parametrize("code", SMALL_FLOATS, ids=element_name)
def test_every_bit_pattern_of_a_small_float_comes_back(code):
    values = np.arange(2 ** bit_width(code), dtype=f"u{DTYPES[code].itemsize}").view(DTYPES[code])
    assert read(to_text(from_array(values))).tobytes() == values.tobytes()


@pytest.mark.parametrize(("name", "bits"), [("float", 24), ("float16", 11), ("bfloat16", 8)])
@pytest.mark.parametrize("count", [1, 50])
def test_a_literal_next_to_a_tie_is_rounded_once(name, bits, count):
    tie = f"{Decimal(1 + 2.0**-bits)}"
    for word, expected in [(tie, 1), (tie + "0" * 20 + "1", 1 + 2.0 ** (1 - bits))]:
        values = read(f"{name}[{count}] {{{', '.join([word] * count)}}}")
        assert values.astype(float).tolist() == [expected] * count


@pytest.mark.parametrize("code", NUMERIC, ids=element_name)
def test_a_large_tensor_is_the_same_held_typed_or_read_by_token(code):
    count = 17_001 if bit_width(code) < 128 else 9_001  # Over one block, and an odd number.
    data = np.random.default_rng(code).integers(0, 2 if code == 9 else 256, byte_count(code, count))
    values = to_array(TensorProto(data_type=code, dims=[count], raw_data=bytes(data.tolist())))
    model = parse_model("<ir_version: 11, opset_import: []> g () => () {}")
    model.graph.initializer.append(from_array(values, "w"))
    text = assert_comes_back(model)
    bundle = to_bundle(Source(text).model())
    assert bundle.weights
    assert to_text(bundle) == text
    by_token = parse_model(text.replace(", ", ", #\n")).graph.initializer[0]
    assert to_array(by_token).tobytes() == values.tobytes()
    if bit_width(code) <= 16:
        assert_comes_back(model, portable=True)


@pytest.mark.parametrize("code", NUMERIC, ids=element_name)
@pytest.mark.parametrize("portable", [False, True])
def test_many_small_tensors_are_written_and_read_as_each_alone(code, portable):
    model = parse_model("<ir_version: 11, opset_import: []> g () => () {}")
    for count in range(0, 400, 7):
        values = (np.arange(count) % 2 + (code != TensorProto.BOOL)).astype(DTYPES[code])
        model.graph.initializer.append(from_array(values, f"w{count}"))
    text = assert_comes_back(model, portable=portable)
    for tensor in model.graph.initializer:
        assert to_text(tensor, portable=portable).replace(tensor.name, f"{tensor.name} =") in text
    assert parse_model(text) == parse_model(text.replace("= ", "=  "))


def test_a_fault_among_many_small_tensors_keeps_its_line():
    lines = [f"float[2] w{i} = {{0.123456, 1.5}}," for i in range(20)]
    lines[7], lines[12] = "float[2] a = {1e99, 1},", "float[2] b = {1},"
    with pytest.raises(ParseError) as caught:
        parse_model("\n".join(["g () => () <", *lines, "> {}"]))
    assert [problem.line for problem in caught.value.problems] == [9, 14]
