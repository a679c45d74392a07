import ml_dtypes
import numpy as np
import onnx
import pytest
import scipy.sparse
from onnx import AttributeProto, checker, helper, numpy_helper
from parameterized import parameterized

import modelkit as mk
from modelkit.protos.nodes import KIND_NAMES
from modelkit.protos.types import SCALAR_TYPES


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("name", SCALAR_TYPES)
def test_every_element_type_in_both_storages(name, raw):
    type = getattr(mk, name)
    values = {"string": ["a", "é", ""], "float8_e8m0fnu": [1, 2, 0.5]}.get(name, [1, 0, 1])
    proto = mk.tensor(values, type, name="t", raw=raw)
    checker.check_tensor(proto)
    assert proto.HasField("raw_data") == (raw and name != "string")
    assert numpy_helper.to_array(proto).tolist() == mk.to_value(proto).tolist() == values
    assert mk.to_value(mk.tensor(values[0], type, raw=raw)).shape == ()
    assert mk.to_value(mk.tensor([], type, shape=[0, 2], raw=raw)).dtype == type.dtype


@parameterized.expand(
    [
        ([1.5], np.float32),
        ([[1], [2]], np.int64),
        ([1, 2.5], np.float32),
        (True, np.bool_),
        (np.float64(1), np.float64),
        (np.arange(3, dtype=">i2"), np.int16),
        (np.array(["a"]), object),
    ]
)
def test_default_element_types(values, dtype):
    array = mk.to_value(mk.tensor(values))
    assert array.dtype == dtype
    np.testing.assert_array_equal(array, values)


@parameterized.expand(
    [
        (50000, mk.float8_e4m3fn, 448),
        (50000, mk.float8_e4m3fnuz, 240),
        (50000, mk.float8_e5m2, 49152),
        (-50000, mk.float8_e5m2fnuz, -49152),
        (1 + 2**-8, mk.bfloat16, 1),
        (1 + 3 * 2**-8, mk.bfloat16, 1 + 2**-6),
        (1 + 2**-8 + 2**-40, mk.bfloat16, 1 + 2**-7),
        (2**64 - 1, mk.uint64, 2**64 - 1),
        (2.0, mk.int8, 2),
    ]
)
def test_rounding(value, type, expected):
    assert mk.to_value(mk.tensor(value, type)).item() == expected


@parameterized.expand(
    [
        (300, mk.int8),
        (np.array([300]), mk.int8),
        (1.7, mk.int64),
        (-9, mk.int4),
        ([-1], mk.uint64),
        (np.array([2.0**63]), mk.int64),
        ([2**63], None),
        ([np.nan], mk.int32),
        (2, mk.bool_),
        (1e39, mk.float32),
        (1j, mk.float32),
        (np.nan, mk.float4_e2m1fn),
    ]
)
def test_a_value_that_does_not_fit_is_refused(values, type):
    with pytest.raises(ValueError, match="does not fit"):
        mk.tensor(values, type)


@parameterized.expand(
    [
        (lambda: mk.tensor([[1], [1, 2]]), "equally long"),
        (lambda: mk.tensor([1, "a"]), "mix strings and numbers"),
        (lambda: mk.tensor(["1"], mk.int8), "not strings"),
        (lambda: mk.tensor([None]), "NoneType"),
        (lambda: mk.tensor([1, 2, 3], shape=[2, 2]), "do not fill"),
        (lambda: mk.tensor(b"\0\0\0", mk.int16, shape=[2]), "takes 4 bytes, not 3"),
        (lambda: mk.tensor(np.ma.array([1, 2], mask=[0, 1])), "masked"),
        (lambda: mk.sparse_tensor([1, 2], [3, 3], [4]), "duplicate index 3"),
        (lambda: mk.sparse_tensor([1], [[0, 2]], [2, 2]), "out of range"),
        (lambda: mk.sparse_tensor([1], [-1], [2]), "out of range"),
        (lambda: mk.sparse_tensor([1, 2], [0], [4]), "n values"),
        (lambda: mk.sequence([[1], [1.5]]), "float and int64"),
        (lambda: mk.mapping({1: 1, "a": 2}), "all integers or all strings"),
        (lambda: mk.attribute("a", []), "needs a kind"),
        (lambda: mk.attribute("a", 1.5, "INT"), "INT, not FLOAT"),
        (lambda: mk.attribute("a", 1, AttributeProto.INTS), "INTS, not INT"),
        (lambda: mk.attribute("a", [1, "b"]), "int and str"),
        (lambda: mk.attribute("a", 2**63), "does not fit"),
    ]
)
def test_bad_input_names_its_cause(make, words):
    with pytest.raises(mk.ModelkitError, match=words):
        make()


def test_sub_byte_types_pack():
    proto = mk.tensor([-8, 7, 1], mk.int4)
    assert proto.raw_data == b"\x78\x01"
    assert mk.tensor(proto.raw_data, ml_dtypes.int4, shape=[3]) == proto


def test_strings_keep_every_byte():
    proto = mk.tensor(["a\0", b"\xff"])
    assert list(proto.string_data) == [b"a\0", b"\xff"]
    assert mk.tensor(mk.to_value(proto)) == proto


@parameterized.expand(
    [
        (lambda: mk.sparse_tensor([2.0, 1.0], [5, 1], [2, 3]),),
        (lambda: mk.sparse_tensor([2.0, 1.0], [[1, 2], [0, 1]], [2, 3]),),
        (lambda: mk.sparse_tensor(mk.tensor([1.0, 2.0]), mk.tensor([1, 5]), [2, 3]),),
        (lambda: mk.sparse_tensor([[0, 1.0, 0], [0, 0, 2]]),),
        (lambda: mk.sparse_tensor(scipy.sparse.csc_array([[0, 1.0, 0], [0, 0, 2]])),),
    ]
)
def test_sparse_tensors(make):
    proto = make()
    checker.check_sparse_tensor(proto)
    assert mk.to_value(proto).tolist() == [[0, 1, 0], [0, 0, 2]]


def test_containers_nest():
    proto = mk.optional(mk.sequence([{"a": [1, 2]}, {"b": [3]}]), name="o")
    [first, second] = mk.to_value(proto)
    assert (proto.name, first["a"].tolist(), second["b"].tolist()) == ("o", [1, 2], [3])
    assert mk.to_value(mk.optional(None)) is None
    assert mk.to_value(mk.sequence([])) == []
    assert mk.to_value(mk.sequence([None, 1.5])) == [None, 1.5]
    assert mk.to_value(mk.sequence([[np.ones(1)], [np.ones(1)] * 2])) == [[1], [1, 1]]
    assert mk.to_value(mk.mapping({3: 0.5})) == {3: 0.5}


def test_all_kinds_of_attribute_are_inferred():
    graph = helper.make_graph([], "g", [], [])
    singles = [1.5, 1, "a", np.ones(2), graph, mk.sparse_tensor([0, 1]), mk.float32[2]]
    protos = [mk.attribute("a", value) for single in singles for value in (single, [single])]
    assert {proto.type for proto in protos} == set(KIND_NAMES)
    for proto in protos:
        checker.check_attribute(proto)
        again = mk.attribute("a", helper.get_attribute_value(proto), proto.type)
        assert again == proto
    assert mk.to_value(mk.attribute("a", [1, 2.5])) == [1.0, 2.5]
    assert mk.attribute("a", [], "ints", doc="d") == AttributeProto(
        name="a", type="INTS", doc_string="d"
    )
    assert mk.attribute("a", 1, "FLOAT").f == 1


def test_nodes_and_value_infos():
    x = mk.value_info("x", mk.float32[2])
    node = mk.node(
        "Clip", [x, None, "high"], "y", name="n", doc="d", extra=mk.attribute("domain", 1)
    )
    checker.check_value_info(x)
    assert node == onnx.NodeProto(
        op_type="Clip",
        input=["x", "", "high"],
        output=["y"],
        name="n",
        doc_string="d",
        attribute=[helper.make_attribute("domain", 1)],
    )
