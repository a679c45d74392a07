"""The operators of ai.onnx.ml that encode, scale and pack features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkit.engine.checks import check_size
from modelkit.engine.kernels.casts import cast
from modelkit.engine.kernels.lookup import mapper
from modelkit.engine.kernels.ml_scores import as_rows, one_of
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.protos.elements import Array, element_code
from modelkit.protos.versions import ML

_CAST_TYPES = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}


@kernel("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    """A vector counts as one row, as converters expect."""
    rows = np.atleast_2d(x)
    outside = indices[(indices < 0) | (indices >= rows.shape[-1])]
    if outside.size:
        raise ValueError(f"index {outside[0]} is out of range for {rows.shape[-1]} features")
    return rows.take(indices.ravel(), -1)


@kernel("Binarizer", domain=ML)
def binarizer(x: Array, *, threshold: float) -> Any:
    return (x > threshold).astype(x.dtype)


@kernel("Scaler", domain=ML)
def scaler(x: Array, *, offset: list[float] | None, scale: list[float] | None) -> Any:
    values = x if x.dtype.kind == "f" else x.astype(np.float64)
    shifted = values - _per_feature(offset or [0], values, "offset")
    return (shifted * _per_feature(scale or [1], values, "scale")).astype(np.float32)


@kernel("Imputer", domain=ML)
def imputer(
    x: Array,
    *,
    imputed_value_floats: list[float] | None,
    imputed_value_int64s: list[int] | None,
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Array:
    is_float = x.dtype.kind == "f"
    name = "imputed_value_floats" if is_float else "imputed_value_int64s"
    imputed = imputed_value_floats if is_float else imputed_value_int64s
    replaced = replaced_value_float if is_float else replaced_value_int64
    missing = np.isnan(x) if math.isnan(replaced) else x == replaced
    return np.where(missing, _per_feature(imputed or [], x, name), x)


def _per_feature(values: Sequence[float], x: Array, name: str) -> Array:
    if len(values) != 1 and x.shape[-1:] != (len(values),):
        raise ValueError(f"{name} must have one value, or one for each feature, not {len(values)}")
    return np.array(values[0] if len(values) == 1 else values, x.dtype)


@kernel("Normalizer", domain=ML)
def normalizer(x: Array, *, norm: str) -> Array:
    rows = as_rows(x).astype(np.float64)
    if norm == "MAX":
        divisor = rows.max(1, keepdims=True, initial=-np.inf)
    else:
        divisor = np.linalg.norm(rows, int(norm[1]), 1, keepdims=True)
    return np.where(divisor == 0, rows, rows / divisor).astype(np.float32).reshape(x.shape)


@kernel("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Array, inputdimensions: list[int] | None) -> Array:
    """Each input is cut, or filled up with zeros, to its stated size."""
    tables = [np.atleast_2d(x) for x in inputs]
    tables = [x.reshape(len(x), math.prod(x.shape[1:])) for x in tables]
    widths = inputdimensions or [table.shape[1] for table in tables]
    if len(widths) != len(tables) or min(widths) < 0:
        raise ValueError(f"inputdimensions must give the size of each of the {len(tables)} inputs")
    check_size([len(tables[0]), sum(widths)], np.float32)
    parts = [
        np.pad(table[:, :width], [(0, 0), (0, max(width - table.shape[1], 0))])
        for table, width in zip(tables, widths, strict=True)
    ]
    return np.concatenate(parts, 1, dtype=np.float32)


@kernel_factory("OneHotEncoder", domain=ML)
def prepare_one_hot_encoder(
    *, cats_int64s: list[int] | None, cats_strings: list[str] | None, zeros: int
) -> Run:
    categories = one_of("cats", cats_int64s, cats_strings)
    position = mapper(categories, np.arange(len(categories)), -1)

    def encode(x: Array) -> Array:
        keys = x if x.dtype == object else x.astype(np.int64)
        hot = position(keys)
        if not zeros and (hot < 0).any():
            raise ValueError(f"{x[hot < 0][0]!s} is not one of the categories")
        check_size([*x.shape, len(categories)], np.float32)
        return np.asarray(hot[..., None] == np.arange(len(categories)), np.float32)

    return encode


@kernel_factory("CategoryMapper", domain=ML)
def prepare_category_mapper(
    *,
    cats_int64s: Sequence[int] | None,
    cats_strings: list[str] | None,
    default_int64: int,
    default_string: str,
) -> Run:
    numbers, names = np.array(cats_int64s or [], np.int64), np.array(cats_strings or [], object)
    to_number = mapper(names, numbers, default_int64)
    to_name = mapper(numbers, names, default_string)
    return lambda x: to_number(x) if x.dtype == object else to_name(x)


@kernel_factory("LabelEncoder", domain=ML, since=1)
def prepare_class_encoder(
    *, classes_strings: list[str] | None, default_int64: int, default_string: str
) -> Run:
    return prepare_category_mapper(
        cats_int64s=range(len(classes_strings or [])),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@kernel_factory("LabelEncoder", domain=ML, since=2)
def prepare_label_encoder(
    *,
    keys_floats: list[float] | None,
    keys_int64s: list[int] | None,
    keys_strings: list[str] | None,
    keys_tensor: Array | None,
    values_floats: list[float] | None,
    values_int64s: list[int] | None,
    values_strings: list[str] | None,
    values_tensor: Array | None,
    default_float: float,
    default_int64: int,
    default_string: str,
    default_tensor: Array | None,
    opset: int,
) -> Run:
    keys = one_of("keys", keys_floats, keys_int64s, keys_strings, keys_tensor).ravel()
    values = one_of("values", values_floats, values_int64s, values_strings, values_tensor).ravel()
    default = {"f": default_float, "i": default_int64, "O": default_string}[values.dtype.kind]
    if default_tensor is not None:
        if default_tensor.size != 1 or default_tensor.dtype != values.dtype:
            raise ValueError("default_tensor must hold one element, of the type of the values")
        default = default_tensor.item()
    if opset < 4:  # Nothing is said of repeated keys, and in onnxruntime the first counts.
        return mapper(keys[::-1], values[::-1], default, by_bits=True)
    return mapper(keys, values, default)


@kernel_factory("DictVectorizer", domain=ML)
def prepare_dict_vectorizer(
    *, int64_vocabulary: list[int] | None, string_vocabulary: list[str] | None
) -> Run:
    """The result is one row, and other keys are ignored: what scikit-learn's converter expects."""
    vocabulary = one_of("vocabulary", int64_vocabulary, string_vocabulary).tolist()

    def vectorize(entries: dict[Any, Any]) -> Array:
        if entries and isinstance(next(iter(entries)), str) != bool(string_vocabulary):
            raise ValueError("the keys of the map are not of the type of the vocabulary")
        return _row(entries, vocabulary)

    return vectorize


@kernel("CastMap", domain=ML)
def cast_map(entries: dict[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    keys = sorted(entries)
    values = _row(entries, keys)
    # The specification does not say how numbers are spelt. These spellings are onnxruntime's.
    if cast_to == "TO_STRING" and values.dtype != object:
        values = np.char.mod("%f", values).astype(object)
    values = cast(values, to=element_code(_CAST_TYPES[cast_to]), opset=1)
    if map_form == "DENSE":
        return values
    if keys and not 0 <= keys[0] <= keys[-1] < max_map:
        raise ValueError(f"the keys must be from 0 to {max_map - 1}")
    check_size([max_map], values.dtype)
    row = np.full((1, max_map), "0.f" if values.dtype == object else 0, values.dtype)
    row[:, keys] = values
    return row


def _row(entries: dict[Any, Any], keys: list[Any]) -> Array:
    """The values of some keys, with zero for those that are absent."""
    first = next(iter(entries.values()), None)
    dtype = getattr(first, "dtype", np.dtype(np.float32))  # ZipMap's values are plain floats.
    row = np.full((1, len(keys)), "" if dtype.kind == "O" else 0, dtype)
    for position, key in enumerate(keys):
        if key in entries:
            row[0, position] = np.asarray(entries[key]).item()
    return row


@kernel_factory("ZipMap", domain=ML)
def prepare_zip_map(
    *, classlabels_int64s: list[int] | None, classlabels_strings: list[str] | None
) -> Run:
    labels = one_of("classlabels", classlabels_int64s, classlabels_strings).tolist()
    return lambda x: [
        dict(zip(labels, row, strict=True)) for row in as_rows(x, len(labels)).tolist()
    ]
