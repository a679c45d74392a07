"""The operators that encode, scale, count and pack features."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from modelkit.engine.checks import check_size
from modelkit.engine.kernels.casts import cast
from modelkit.engine.kernels.ml_linear import as_rows, one_of
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.protos.elements import Array, element_code, element_name
from modelkit.protos.versions import ML

# Looking the elements of a tensor up in a table of keys and values.

Mapper = Callable[[Array], Array]


def mapper(keys: Array, values: Array, default: Any, *, by_bits: bool = False) -> Mapper:
    """A function that looks elements up. Of repeated keys the last counts."""
    if len(keys) != len(values):
        raise ValueError(f"there are {len(keys)} keys, but {len(values)} values")
    find = _finder(_comparable(keys, by_bits))
    table = np.append(values, np.array([default], values.dtype))

    def look_up(x: Array) -> Array:
        if x.dtype != keys.dtype:
            raise ValueError(f"the keys are of {element_name(element_code(keys.dtype))}")
        return table.take(find(_comparable(x.ravel(), by_bits))).reshape(x.shape)

    return look_up


def _comparable(x: Array, by_bits: bool) -> Array:
    """Floats as their bits, so that NaN finds NaN. Unless `by_bits`, any NaN or zero will do."""
    if x.dtype.kind == "f":
        x = (x if by_bits else np.where(np.isnan(x), np.nan, x + 0)).view(f"i{x.itemsize}")
    return x if x.dtype == object else x.astype(np.int64, copy=False)


def _finder(keys: Array) -> Mapper:
    """A function that gives the position of each element among the keys, or -1."""
    if keys.dtype == object or not len(keys):
        positions = {key: position for position, key in enumerate(keys.tolist())}
        return lambda x: np.fromiter(map(positions.get, x.tolist(), repeat(-1)), np.intp, len(x))
    ordered, from_back = np.unique(keys[::-1], return_index=True)
    places, low, high = len(keys) - 1 - from_back, ordered[0], ordered[-1]
    if int(high) - int(low) < max(8 * len(keys), 2**16):  # Few enough to have an entry each.
        dense = np.full(high - low + 1, -1)
        dense[ordered - low] = places
        return lambda x: np.where((x >= low) & (x <= high), dense.take(x - low, mode="clip"), -1)

    def search(x: Array) -> Array:
        nearest = ordered[:-1].searchsorted(x)
        return np.where(ordered[nearest] == x, places[nearest], -1)

    return search


# The operators of ai.onnx.ml that encode, scale and pack features.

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


# TfIdfVectorizer, which counts n-grams.


@kernel_factory("TfIdfVectorizer", since=9)
def prepare_tf_idf_vectorizer(
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None,
    pool_strings: list[str] | None,
    weights: list[float] | None,
) -> Run:
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError("the gram lengths must be positive and in order, and skips not negative")
    pool = one_of("pool", pool_int64s, pool_strings)
    code_of = mapper(pool, np.arange(1, len(pool) + 1), 0)
    tables = _by_length(code_of(pool), ngram_counts)
    total = sum(map(len, tables))
    if len(ngram_indexes) != total or min(ngram_indexes) < 0:
        raise ValueError(f"ngram_indexes must have a column for each of the {total} n-grams")
    if weights and len(weights) != total:
        raise ValueError(f"weights must have a value for each of the {total} n-grams")
    firsts = np.cumsum([0, *map(len, tables)])
    finders = {
        length: _gram_finder(grams, firsts[length - 1], len(pool) + 1)
        for length, grams in enumerate(tables, 1)
        if min_gram_length <= length <= max_gram_length and len(grams)
    }
    factors = np.array(weights if weights and mode != "TF" else [1] * total, np.float32)
    columns, width = np.array(ngram_indexes), max(ngram_indexes) + 1

    def vectorize(x: Array) -> Array:
        if (x.dtype == object) != bool(pool_strings):
            raise ValueError(f"the pool holds {'strings' if pool_strings else 'integers'}")
        rows = as_rows(np.atleast_1d(x))
        check_size([len(rows), width], np.float32)
        result = np.zeros((len(rows), width), np.float32)
        codes = code_of(rows if pool_strings else rows.astype(np.int64))
        seen = [np.empty(0, np.int64)]
        for length, find in finders.items():
            # Skips make no new 1-grams.
            strides = (
                min(max_skip_count + 1, (rows.shape[1] - 1) // (length - 1)) if length > 1 else 1
            )
            for stride in range(1, strides + 1):
                count = rows.shape[1] - (length - 1) * stride
                numbers = find([codes[:, i * stride : i * stride + count] for i in range(length)])
                seen.append((numbers + np.arange(len(rows))[:, None] * total)[numbers >= 0])
        found, counts = np.unique(np.concatenate(seen), return_counts=True)
        row, number = np.divmod(found, total)
        scores = factors[number] * (1 if mode == "IDF" else counts)
        np.add.at(result.ravel(), row * width + columns[number], scores.astype(np.float32))
        return result.reshape(*x.shape[:-1], width)

    return vectorize


def _by_length(pool: Array, starts: list[int]) -> list[Array]:
    """The pool holds all 1-grams, then all 2-grams, and so on. Each becomes a row."""
    tables = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts does not mark out whole {length}-grams in the pool")
        tables.append(pool[start:end].reshape(-1, length))
    return tables


def _gram_finder(grams: Array, first: int, base: int) -> Callable[[Sequence[Array]], Array]:
    """A function from the codes at each place of some n-grams to their numbers, or to -1.

    The code of a start and that of the next word make the code of a longer start. 0 is unknown.
    """
    steps, starts = [], grams[:, 0]
    for words in grams.T[1:]:
        steps.append(mapper(starts * base + words, np.arange(1, len(grams) + 1), 0))
        starts = steps[-1](starts * base + words)
    number_of = mapper(starts, first + np.arange(len(grams)), -1)

    def find(places: Sequence[Array]) -> Array:
        codes = places[0]
        for step, words in zip(steps, places[1:], strict=True):
            codes = step(codes * base + words)
        return number_of(codes)

    return find
