from functools import partial

import numpy as np
import pytest

from modelkit.errors import RunError
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

run = partial(run_op, domain="ai.onnx.ml")
WORDS = np.array([["b", "?"], ["a", "b"]], object)


@pytest.mark.parametrize("shape", [[3], [4, 3]])
@pytest.mark.parametrize(
    ("op_type", "dtypes", "attributes"),
    [
        ("Binarizer", "f", {"threshold": 0.5}),
        ("Scaler", "fdqi", {"offset": [1.0, 2, 3], "scale": [0.5, -1, 2]}),
        ("Scaler", "f", {"offset": [1.0], "scale": [0.5]}),
        ("Normalizer", "fdqi", {"norm": "MAX"}),
        ("Normalizer", "fq", {"norm": "L1"}),
        ("Normalizer", "fq", {"norm": "L2"}),
        ("Imputer", "q", {"imputed_value_int64s": [7, 8, 9], "replaced_value_int64": 1}),
        ("OneHotEncoder", "fdq", {"cats_int64s": [1, 0, -2]}),
        ("FeatureVectorizer", "fdqi", {"inputdimensions": [2]}),
        ("FeatureVectorizer", "f", {"inputdimensions": [5]}),
        ("ZipMap", "f", {"classlabels_int64s": [5, 3, 4]}),
        ("ZipMap", "f", {"classlabels_strings": ["x", "y", "z"]}),
        ("CategoryMapper", "q", {"cats_int64s": [1, 0], "cats_strings": ["a", "b"]}),
        ("LabelEncoder", "q", {"classes_strings": ["a", "b"], "default_string": "?"}),
    ],
)
def test_numbers_match_onnxruntime(op_type, dtypes, attributes, shape):
    for dtype in dtypes:
        x = sample(shape, dtype)
        assert_matches_onnxruntime(op_type, 1, [x], domain="ai.onnx.ml", **attributes)


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", 1, [floats(1, 2, 3), ints([2], [0])], {}),
        ("ArrayFeatureExtractor", 1, [WORDS, np.array(1)], {}),
        ("Normalizer", 1, [floats([0, 0], [-1, -2], [0, -1])], {}),
        ("OneHotEncoder", 1, [WORDS], {"cats_strings": ["a", "b"]}),
        ("CategoryMapper", 1, [WORDS], {"cats_int64s": [2**62 + 1], "cats_strings": ["b"]}),
        ("LabelEncoder", 1, [WORDS], {"classes_strings": ["a", "b"]}),
        ("LabelEncoder", 2, [WORDS], {"keys_strings": ["b"], "values_floats": [0.1]}),
        ("LabelEncoder", 2, [np.array(3)], {"keys_int64s": [3], "values_strings": ["c"]}),
        ("LabelEncoder", 2, [floats(0.1, 2)], {"keys_floats": [0.1], "values_int64s": [4]}),
        (
            "LabelEncoder",
            4,
            [np.array([0.1, -np.nan, -0.0, 5])],
            {
                "keys_tensor": np.array([np.nan, 0.1, 0]),
                "values_tensor": ints(1, 2, 3),
                "default_tensor": ints(9),
            },
        ),
        (
            "Imputer",
            1,
            [floats([np.nan, 1], [2, np.nan])],
            {"imputed_value_floats": [7.0, 8.0], "replaced_value_float": np.nan},
        ),
    ],
)
def test_cases_match_onnxruntime(op_type, opset, inputs, attributes):
    assert_matches_onnxruntime(op_type, opset, inputs, domain="ai.onnx.ml", **attributes)


@pytest.mark.parametrize(("opset", "expected"), [(2, [1, -1, 2, -1, 3]), (4, [1, 1, 2, 2, 4])])
def test_label_encoder_compares_bits_only_before_opset_4(opset, expected):
    x = floats(0, -0.0, np.nan, -np.nan, 1)
    options = {"keys_floats": [0, np.nan, 1, 1], "values_int64s": [1, 2, 3, 4]}
    assert run("LabelEncoder", opset, [x], **options)[0].tolist() == expected


def scalars(entries, dtype):
    return {key: np.array(value, dtype) for key, value in entries.items()}


@pytest.mark.parametrize(
    ("entries", "dtype", "attributes", "expected"),
    [
        ({3: 1.5, 1: -2.5}, "f", {}, floats([-2.5, 1.5])),
        ({3: 1.5, 1: -2.5}, "f", {"cast_to": "TO_INT64"}, ints([-2, 1])),
        ({0: str(2**62 + 1)}, object, {"cast_to": "TO_INT64"}, ints([2**62 + 1])),
        ({1: "0.5"}, object, {"map_form": "SPARSE", "max_map": 3}, floats([0, 0.5, 0])),
        ({1: 0.5}, "f", {"cast_to": "TO_STRING"}, np.array([["0.500000"]], object)),
        (
            {1: "a"},
            object,
            {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 2},
            np.array([["0.f", "a"]], object),
        ),
        ({}, "f", {"cast_to": "TO_STRING"}, np.zeros((1, 0), object)),
    ],
)
def test_cast_map(entries, dtype, attributes, expected):
    assert_same(run("CastMap", 1, [scalars(entries, dtype)], **attributes), [expected])


def test_dict_vectorizer_has_the_type_of_the_values():
    entries = scalars({"a": 2**62 + 1, "c": 8, "other": 1}, np.int64)
    ours = run("DictVectorizer", 1, [entries], string_vocabulary=["c", "b", "a"])
    assert_same(ours, [ints([8, 0, 2**62 + 1])])
    ours = run("DictVectorizer", 1, [scalars({4: "x"}, object)], int64_vocabulary=[1, 4])
    assert_same(ours, [np.array([["", "x"]], object)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("ArrayFeatureExtractor", [floats(1), ints(-1)], {}, "index -1 is out of range"),
        ("Scaler", [floats(1, 2, 3)], {"scale": [1.0, 2]}, "one for each feature, not 2"),
        ("Imputer", [ints(1)], {"imputed_value_floats": [1.0]}, "imputed_value_int64s"),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["a", "b"], "zeros": 0}, r"\? is not one of"),
        ("LabelEncoder", [ints(1)], {"keys_floats": [1.0], "values_int64s": [1]}, "are of float"),
        ("LabelEncoder", [ints(1)], {"keys_int64s": [1]}, "must give the values"),
        ("ZipMap", [floats(1, 2)], {"classlabels_int64s": [1]}, "must have 1 columns, not 2"),
        ("CastMap", [scalars({1: 1}, "f")], {"map_form": "SPARSE"}, "from 0 to 0"),
    ],
)
def test_bad_input(op_type, inputs, attributes, message):
    with pytest.raises(RunError, match=message):
        run(op_type, 4, inputs, **attributes)


@pytest.mark.parametrize(
    "keys", [[5, -3, 5], [2**62, -(2**63), 2**62], [2**63 - 1, 2**63 - 2, 2**63 - 1]]
)
def test_integer_keys_near_and_far(keys):
    x = np.array([*keys[:2], 0, 6, -(2**63) + 1])
    options = {"keys_int64s": keys, "values_int64s": [1, 2, 3], "domain": "ai.onnx.ml"}
    assert run_op("LabelEncoder", 4, [x], **options)[0].tolist() == [3, 2, -1, -1, -1]
