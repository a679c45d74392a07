"""Operators on text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from modelkit.engine.checks import check_size
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.elements import Array
from modelkit.protos.tensors import decode_text, encode_text

# Regular expressions. The specifications ask for RE2, which also matches in linear time.


class Regex:
    """It works on UTF-8, since RE2 would encode a `str` again for each search."""

    def __init__(self, pattern: str) -> None:
        self._compiled = _compiled(pattern)

    def find_all(self, text: str, shortest: int) -> list[str]:
        """The leftmost, longest matches that have some least length and do not overlap."""
        data = encode_text(text)
        return [decode_text(data[start:end]) for start, end in self._spans(data, shortest)]

    def split(self, text: str) -> list[str]:
        """What lies between the matches that are not empty."""
        data = encode_text(text)
        edges = [0, *(edge for span in self._spans(data, 1) for edge in span), len(data)]
        return [decode_text(data[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]

    def _spans(self, data: bytes, shortest: int) -> Iterator[tuple[int, int]]:
        position: int | None = 0
        while position is not None:
            matches, position = self._compiled.finditer(data, position), None
            for match in matches:
                start, end = match.span()
                if start == end:
                    continue
                if shortest > 1 and len(decode_text(data[start:end])) < shortest:
                    position = start + 1  # No match begins inside a character.
                    break
                yield start, end


def full_matcher(pattern: str) -> Callable[[str], bool]:
    """A set of one pattern answers several times sooner than `fullmatch`, which builds a match."""
    import re2

    patterns = re2.Set.FullMatchSet(_compiled(pattern).options)
    patterns.Add(encode_text(pattern))
    try:
        patterns.Compile()
    except re2.error:
        raise ValueError("the pattern is too large") from None
    return lambda text: patterns.Match(encode_text(text)) is not None


def _compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.longest_match = options.never_capture = True
    options.log_errors = False
    try:
        return re2.compile(encode_text(pattern), options)
    except re2.error as error:
        raise ValueError(f"the pattern is not valid: {decode_text(error.args[0])}") from None


@kernel("StringConcat", since=20)
def string_concat(a: Array, b: Array) -> Array:
    return np.asarray(a + b, object)


@kernel("StringSplit", since=20)
def string_split(x: Array, *, delimiter: str | None, maxsplit: int | None) -> tuple[Array, Array]:
    """An empty string has no parts, whatever the delimiter."""
    limit = -1 if maxsplit is None else maxsplit
    texts = [text if delimiter else text.strip() for text in x.flat]
    parts: list[list[str]] = [
        text.split(delimiter or None, limit) if text else [] for text in texts
    ]
    return _padded(parts, x.shape, ""), np.array(list(map(len, parts)), np.int64).reshape(x.shape)


def _padded(lists: list[list[str]], shape: tuple[int, ...], filler: str) -> Array:
    size = (len(lists), max(map(len, lists), default=0))
    check_size(size, object)
    table = np.full(size, np.array(filler, object))
    for row, items in zip(table, lists, strict=True):
        row[: len(items)] = items
    return table.reshape(*shape, size[1])


@kernel_factory("StringNormalizer", since=10)
def prepare_string_normalizer(
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str | None,
    stopwords: list[str] | None,
) -> Run:
    # Only in Turkish and Azerbaijani does a single letter change case in another way.
    has_dotless_i = (locale or "")[:2] in ("tr", "az")
    lower = _by_letter(str.lower, {"İ": "i", "I": "\u0131" if has_dotless_i else "i"})
    upper = _by_letter(str.upper, {"i": "İ" if has_dotless_i else "I"})
    change = {"LOWER": lower, "UPPER": upper, "NONE": str}[case_change_action]
    key = str if is_case_sensitive else lower
    stopped = set(map(key, stopwords or []))

    def normalize(x: Array) -> Array:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ValueError("the input must have shape [C] or [1, C]")
        kept = [change(text) for text in x.flat if not stopped or key(text) not in stopped]
        return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)

    return normalize


def _by_letter(convert: Callable[[str], str], special: dict[str, str]) -> Callable[[str], str]:
    """A change of case as a C locale makes it: one letter for one, whatever its neighbours."""

    def letter(old: str) -> str:
        new = special.get(old) or convert(old)
        return new if len(new) == 1 else old

    return lambda text: "".join(map(letter, text))


@kernel_factory("RegexFullMatch", since=20)
def prepare_regex_full_match(*, pattern: str | None) -> Run:
    if pattern is None:
        raise ValueError("the attribute pattern is needed")
    matches = full_matcher(pattern)
    return lambda x: np.fromiter(map(matches, x.flat), bool, x.size).reshape(x.shape)


@kernel_factory("Tokenizer", domain=MICROSOFT)
def prepare_tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: list[str] | None,
    tokenexp: str | None,
) -> Run:
    """The text pipelines that skl2onnx writes begin with this operator of onnxruntime's."""
    if bool(separators) == bool(tokenexp):
        raise ValueError("exactly one of separators and tokenexp is needed")
    if mincharnum < 1:
        raise ValueError(f"mincharnum must be positive, not {mincharnum}")
    if separators == [""] or tokenexp == ".":
        separators, tokenexp = None, "(?s)."
    token = Regex(tokenexp) if tokenexp else None
    gaps = list(map(Regex, separators or []))

    def tokens_of(text: str) -> list[str]:
        tokens = token.find_all(text, mincharnum) if token else [text]
        for gap in gaps:
            tokens = [part for t in tokens for part in gap.split(t) if len(part) >= mincharnum]
        return tokens

    def tokenize(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError(f"the input must have rank 1 or 2, not {x.ndim}")
        lists = list(map(tokens_of, x.flat))
        if mark and any(lists):
            lists = [["\x02", *tokens, "\x03"] for tokens in lists]
        return _padded(lists, x.shape, pad_value) if x.size else x

    return tokenize
