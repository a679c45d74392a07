"""TfIdfVectorizer, which counts n-grams."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from modelkit.engine.checks import check_size
from modelkit.engine.kernels.lookup import mapper
from modelkit.engine.kernels.ml_scores import as_rows, one_of
from modelkit.engine.registry import Run, kernel_factory
from modelkit.protos.elements import Array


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
