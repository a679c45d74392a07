import copy
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from parameterized import parameterized

import modelkit as mk
from modelkit.protos.types import SCALAR_TYPES, from_proto

SPELLINGS = [
    (mk.float32["N", 3, None], "float[N,3,?]"),
    (mk.float32, "float"),
    (mk.float64[()], "double"),
    (mk.float32[...], "float[]"),
    (mk.bool_[0], "bool[0]"),
    (mk.float8_e4m3fn["a b"], 'float8e4m3fn["a b"]'),
    (mk.sequence_of(mk.string[2]), "seq(string[2])"),
    (mk.optional_of(mk.sequence_of(mk.int4)), "optional(seq(int4))"),
    (mk.sparse_of(mk.float32[4, 4]), "sparse_tensor(float[4,4])"),
    (mk.map_of(np.int64, mk.float32), "map(int64, float)"),
]


@parameterized.expand(SPELLINGS)
def test_a_type_has_its_text_and_its_proto(type, text):
    assert str(type) == text
    assert mk.text.parse_type(text) == type.proto
    assert from_proto(type.proto) == pickle.loads(pickle.dumps(type)) == copy.deepcopy(type) == type
    assert len({type, from_proto(type.proto)}) == 1


def test_there_is_one_element_type_for_each_of_onnx():
    assert {getattr(mk, name).element for name in SCALAR_TYPES} == set(
        helper.get_all_tensor_dtypes()
    )
    assert np.zeros(1, mk.bfloat16).dtype == mk.bfloat16


def test_types_do_not_change():
    with pytest.raises(AttributeError):
        mk.float32.shape = (1,)
    mk.float32.proto.tensor_type.elem_type = TensorProto.INT8
    assert mk.float32.proto.tensor_type.elem_type == TensorProto.FLOAT


@parameterized.expand(
    [
        (lambda: mk.float32[-1], ValueError, "None or a name"),
        (lambda: mk.float32[2.5], TypeError, "2.5"),
        (lambda: mk.map_of(mk.float32, mk.float32), TypeError, "integers or strings"),
        (lambda: mk.sparse_of(mk.sequence_of(mk.float32)), TypeError, "only a tensor"),
        (lambda: mk.tensor([1], "flaot"), TypeError, "element type"),
    ]
)
def test_a_wrong_type_is_refused(make, kind, words):
    with pytest.raises(kind, match=words) as raised:
        make()
    assert isinstance(raised.value, mk.ModelkitError)


@parameterized.expand(
    [
        *(({"": opset}, ir) for opset, ir in [(1, 3), (3, 3), (9, 4), (10, 5), (11, 6), (14, 7)]),
        *(({"ai.onnx": opset}, ir) for opset, ir in [(15, 8), (18, 8), (19, 9), (21, 10)]),
        *(({"ai.onnx.ml": opset}, ir) for opset, ir in [(2, 6), (3, 8), (4, 9), (5, 10)]),
        ({"": 11, "ai.onnx.training": 1, "custom": 99}, 7),
    ]
)
def test_min_ir_version(opsets, ir_version):
    assert mk.min_ir_version(opsets) == ir_version


def test_an_unknown_standard_opset_is_refused():
    with pytest.raises(ValueError, match="opsets 1 to"):
        mk.min_ir_version({"": onnx.defs.onnx_opset_version() + 1})
